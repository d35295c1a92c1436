"""Local paths and fsspec URLs, treated alike."""

import os
from pathlib import Path
from typing import Any, TypeAlias

import fsspec

from gpuflow.errors import InputError, MissingExtraError

PathLike: TypeAlias = str | os.PathLike[str]


def is_local(location: str) -> bool:
    """Whether an `absolute` location is a path rather than a URL."""
    return "://" not in location


def absolute(path: PathLike) -> str:
    """One spelling of `path` that means the same in every working directory."""
    text = os.fspath(path).removeprefix("file://")
    if not text:
        raise InputError("A path is empty; give a file, a folder or a URL.")
    return str(Path(text).expanduser().resolve()) if is_local(text) else text.rstrip("/")


def filesystem(location: str) -> tuple[Any, str]:
    """The fsspec file system of an `absolute` location, and the path within it."""
    if is_local(location):
        return fsspec.filesystem("file"), location
    try:
        # Listings are not cached: stamps must show what is there now.
        system, path = fsspec.url_to_fs(location, use_listings_cache=False)
    except ImportError as error:
        raise MissingExtraError(f"Cannot open {location}: {error}.") from error
    except ValueError as error:
        raise InputError(f"Cannot open {location} ({error}); check the URL.") from error
    return system, path


def version_of(system: Any, path: str) -> str | None:
    """The size and the ETag or modification time of an object, or None if it does not exist."""
    try:
        info = system.info(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    fields = ("ETag", "etag", "mtime", "LastModified", "last_modified", "updated", "created")
    return f"{info['size']}:{next((info[name] for name in fields if info.get(name)), '')}"
