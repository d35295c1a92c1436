"""Local paths and fsspec URLs, treated alike."""

import os
import warnings
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import urlsplit

import fsspec

from gpuflow.errors import GpuflowWarning, InputError, MissingExtraError, import_extra
from gpuflow.io.remote import RemoteFiles

PathLike: TypeAlias = str | os.PathLike[str]

_LOCAL_FILES = fsspec.filesystem("file")
_ETAGS = ("ETag", "etag")
_TIMES = ("mtime", "LastModified", "last_modified", "updated", "created", "Last-Modified")


def is_local(location: str) -> bool:
    """Whether an `absolute` location is a path rather than a URL."""
    return "://" not in location


def absolute(path: PathLike) -> str:
    """One spelling of `path` that means the same in every working directory."""
    text = os.fspath(path).removeprefix("file://")
    if not text:
        raise InputError("A path is empty; give a file, a folder or a URL.")
    return str(Path(text).expanduser().resolve()) if is_local(text) else text.rstrip("/")


def is_http(location: str) -> bool:
    """Whether `location` is on a web server."""
    return location.startswith(("http://", "https://"))


def filesystem(location: str) -> tuple[Any, str]:
    """The fsspec file system of an `absolute` location, and the path within it.

    A remote one raises `StorageError`, except to say that something is or is not there.
    """
    if is_local(location):
        return _LOCAL_FILES, location
    # Listings are not cached: stamps must show what is there now.
    system, path = _connect(location, use_listings_cache=False)
    return RemoteFiles(system, location), path


def zarr_store_at(location: str, *, read_only: bool = False) -> Any:
    """What to give Zarr for an `absolute` location, so that it fails as `filesystem` does."""
    if is_local(location):
        return location
    from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
    from zarr.storage import FsspecStore

    system, path = _connect(location, asynchronous=True)
    if not system.async_impl:
        system = AsyncFileSystemWrapper(system, asynchronous=True)
    return FsspecStore(RemoteFiles(system, location), read_only=read_only, path=path)


def _connect(location: str, **options: Any) -> tuple[Any, str]:
    if is_http(location):
        import_extra("aiohttp_retry", "http", f"Reading {location}")
        from gpuflow.io.http import HttpFiles

        return HttpFiles(**options), location
    try:
        system, path = fsspec.url_to_fs(location, **options)
    except ImportError as error:
        raise MissingExtraError(f"Cannot open {location}: {error}.") from error
    except Exception as error:  # Some connect at once, and each has errors of its own.
        raise InputError(f"Cannot open {location} ({error}); check the URL.") from error
    return system, path


def version_of(system: Any, path: str) -> str | None:
    """The size and the ETag or modification time of an object, or None if it does not exist."""
    try:
        info = system.info(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    mark = next((info[name] for name in (*_ETAGS, *_TIMES) if info.get(name)), "")
    if not mark and is_http(path):
        warnings.warn(
            f"{urlsplit(path).hostname} gives its files neither an ETag nor a time, so a rerun "
            "notices a change only by their sizes and some of their bytes; use --overwrite if "
            "they may have changed.",
            GpuflowWarning,
            stacklevel=1,
        )
    return f"{info['size']}:{mark}"
