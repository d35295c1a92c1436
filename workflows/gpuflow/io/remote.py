"""File systems behind URLs, which fail in one way whatever their library."""

import glob
import inspect
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from gpuflow.errors import GpuflowError, StorageError

# These are answers, which callers act on.
_ANSWERS = (FileExistsError, NotADirectoryError, IsADirectoryError, io.UnsupportedOperation)
_UPLOADS = ("pipe", "put", "write")
_OTHER_CHANGES = ("rm", "mv", "copy", "cp", "makedirs", "mkdir")
_LONGEST_REASON = 300


class _Guarded:
    """Stands for an object, and turns the failures of its methods into `StorageError`s."""

    def __init__(self, inner: Any, location: str, is_upload: bool = False) -> None:
        self._inner, self._location, self._is_upload = inner, location, is_upload

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._inner, self._location, self._is_upload)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._inner, name)
        return self._guarded(name, found) if inspect.isroutine(found) else found

    def _guarded(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def blocking(*arguments: Any, **options: Any) -> Any:
            with self._explained(name):
                return method(*arguments, **options)

        async def awaited(*arguments: Any, **options: Any) -> Any:
            with self._explained(name):
                return await method(*arguments, **options)

        return awaited if inspect.iscoroutinefunction(method) else blocking

    @contextmanager
    def _explained(self, method: str) -> Iterator[None]:
        is_upload = self._is_upload or method.lstrip("_").startswith(_UPLOADS)
        try:
            yield
        except (GpuflowError, MemoryError, *_ANSWERS):
            raise
        except Exception as error:  # Each library has errors of its own.
            # What an upload does not find is its bucket.
            if isinstance(error, FileNotFoundError) and not is_upload:
                raise
            is_change = is_upload or method.lstrip("_").startswith(_OTHER_CHANGES)
            raise _failure("write" if is_change else "read", self._location, error) from error


class RemoteFiles(_Guarded):
    """An fsspec file system, blocking or not."""

    @property
    def sync_fs(self) -> Any:
        """The file system within, under the name that fsspec's own wrapper gives it."""
        return getattr(self._inner, "sync_fs", self._inner)

    def rm(self, path: str, *, recursive: bool) -> None:
        """Delete just this. fsspec takes ``run[1]`` for a pattern, and would delete ``run1``."""
        with self._explained("rm"):
            if not glob.has_magic(path):
                self._inner.rm(path, recursive=recursive)
                return
            for file in self._inner.find(path) if recursive else [path]:
                self._inner.rm_file(file)

    def open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        """A file that fails in the same way."""
        with self._explained("open"):
            return _File(self._inner.open(path, mode, **options), self._location, "r" not in mode)


class _File(_Guarded):
    def __enter__(self) -> Self:
        self._inner.__enter__()
        return self

    def __exit__(self, *failure: object) -> None:
        with self._explained("close"):
            self._inner.__exit__(*failure)


def _failure(verb: str, location: str, error: Exception) -> StorageError:
    said = getattr(error, "strerror", None) or str(error)
    reason = " ".join(said.split()).rstrip(".")[:_LONGEST_REASON] or type(error).__name__
    if isinstance(error, PermissionError):
        remedy = "check your credentials and your access to it"
    elif isinstance(error, FileNotFoundError):
        remedy = "create its bucket, or choose another output"
    else:
        remedy = "check the URL, your credentials and the server, and run the same command again"
    failure = StorageError(f"Cannot {verb} {location} ({reason}); {remedy}.")
    failure.strerror = reason
    return failure
