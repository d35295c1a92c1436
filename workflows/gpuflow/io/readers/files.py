"""What the readers of plain files share."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from gpuflow.errors import DamagedDataError, GpuflowError, InputError
from gpuflow.io.paths import filesystem, is_local, version_of
from gpuflow.io.readers.layout import Layout, StoredSource
from gpuflow.io.source import Region, Stamp

DEFLATE_RATIO = 1032
LOCAL_GAP_BYTES = 8 << 10
_REMOTE_GAP_BYTES = 1 << 20
_MAX_AHEAD_BYTES = 16 << 20


class _RemoteFile(io.RawIOBase):
    """Fetches just the bytes asked for; fsspec's own files read far ahead or share a position."""

    def __init__(self, location: str) -> None:
        self._system, self._path = filesystem(location)
        self._size = int(self._system.size(self._path))
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readall(self) -> bytes:
        return self._fetch(self._size)

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self._fetch(len(target))
        target[: len(data)] = data
        return len(data)

    def _fetch(self, count: int) -> bytes:
        end = min(self._position + count, self._size)
        if end <= self._position:
            return b""
        data: bytes = self._system.cat_file(self._path, start=self._position, end=end)
        self._position += len(data)
        return data


def open_file(location: str, ahead: int = 1 << 16) -> BinaryIO:
    """A file, open for reading. A short read of a remote one fetches `ahead` bytes."""
    if is_local(location):
        return Path(location).open("rb")
    return cast(BinaryIO, io.BufferedReader(_RemoteFile(location), min(ahead, _MAX_AHEAD_BYTES)))


def gap_bytes(location: str) -> int:
    """Reading through a gap of this size costs about as much as one more request."""
    return LOCAL_GAP_BYTES if is_local(location) else _REMOTE_GAP_BYTES


def size_of(file: BinaryIO) -> int:
    """The length of an open file."""
    position = file.tell()
    size = file.seek(0, io.SEEK_END)
    file.seek(position)
    return size


def damaged(name: str, cause: object) -> DamagedDataError:
    """The error for an object that cannot be read."""
    reason = " ".join(str(cause).split()).rstrip(".") or type(cause).__name__
    return DamagedDataError(f"Cannot read {name} ({reason}); restore it or write it again.")


def check_holds(name: str, claimed: int, stored: int, ratio: int | None = None) -> None:
    """Refuse a header that claims more bytes than the `stored` ones can unpack to.

    `ratio` is the most that the compression can achieve. Without it only the absurd is refused,
    because some codecs store any blank image in a few bytes.
    """
    if claimed > (stored * ratio if ratio else max(64 << 20, stored << 17)):
        raise damaged(name, f"its header claims {claimed} bytes, more than its {stored} can hold")


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Name the object in whatever a decoder raises: each library has errors of its own."""
    try:
        yield
    except (GpuflowError, MemoryError):
        raise
    except PermissionError as error:
        raise InputError(
            f"Permission to read {name} was denied; check its access rights."
        ) from error
    except FileNotFoundError as error:
        raise damaged(name, "it is missing") from error
    except Exception as error:
        raise damaged(name, error) from error


class FileSource(StoredSource):
    """An array that lies in one file."""

    def __init__(
        self, file: str, layout: Layout, dtype: np.dtype[Any], member: str | None = None
    ) -> None:
        super().__init__(file if member is None else f"{file}::{member}", layout, dtype)
        self.file = file

    @cached_property
    def _filesystem(self) -> tuple[Any, str]:
        return filesystem(self.file)

    def stamps(self, region: Region) -> Iterator[Stamp]:
        """The state of the file."""
        yield Stamp(self.file, version_of(*self._filesystem))

    def local_paths(self) -> list[str]:
        """The file, if it is local."""
        return [self.file] if is_local(self.file) else []
