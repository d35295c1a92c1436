"""The interface between every reader and the runtime."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.description import Description
from gpukernels._arithmetic import ceil_div
from gpukernels.codecs import Codec

# A slice, with explicit start and stop and no step, for each axis of a source.
Region = tuple[slice, ...]

CHUNK_BYTES = 16 << 20
#: Blosc's limit.
MAX_CHUNK_BYTES = 2**31 - 32
#: While a chunk is decoded or encoded it exists as stored, without its checksum, and unpacked.
COPIES_IN_CODECS = 3
_MIN_CHUNKS = 16


@dataclass(frozen=True)
class Stamp:
    """The state of one stored object: a chunk or a file.

    `version` is its size with its modification time or ETag, or None if it does not exist.
    """

    name: str
    version: str | None


class Packing(NamedTuple):
    """How a source's chunks are stored, if a GPU can decode them. `shape` has the source's axes."""

    codec: Codec
    shape: tuple[int, ...]


class PackedChunk(NamedTuple):
    """Where a chunk's bytes lie, which of its samples a region takes, and where it puts them.

    `size` is None for a chunk that is a whole file.
    """

    file: str
    offset: int
    size: int | None
    checksummed: bool
    taken: Region
    placed: Region


class Source(ABC):
    """A stack of frames that workers read for themselves.

    Sources are pickled into tasks, so they hold paths and no open files. `read` may be called
    from several threads at once.

    Attributes
    ----------
    location
        An absolute path or URL, or a description of an array in memory.
    shape
        ``(frame, row, col)``, or ``(frame, row, col, channel)`` for colour images.
    dtype
        In native byte order.
    description
        What the samples mean.
    chunks
        The block that is decoded as a whole. Reading along its borders does no work twice.
    """

    location: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...]

    #: False if `read` should get long regions, in order, from one thread.
    parallel = True
    description = Description()
    #: The one value that stands for every sample that is not data, if any can be. So does NaN.
    invalid_value: float | None = None
    #: Sentences about the input that a job's user should see.
    warnings: Sequence[str] = ()
    #: The user's own attributes of the stored array.
    attrs: Mapping[str, Any] = {}
    #: Set if `packed_chunks` can give the chunks as they are stored.
    packing: Packing | None = None
    #: JSON data, by subject, of what is read otherwise than version 0.1 read it.
    meaning: Mapping[str, Any] = {}

    @abstractmethod
    def read(self, region: Region, out: NDArray[Any]) -> None:
        """Fill `out`, which has the region's shape and may be strided.

        Raises `DamagedDataError`, naming the object, if it is missing or cannot be decoded.
        """

    @abstractmethod
    def stamps(self, region: Region) -> Iterator[Stamp]:
        """The present state of each object that `region` is read from, in a fixed order."""

    def packed_chunks(self, region: Region) -> list[PackedChunk] | None:
        """The chunks under `region`, or None if any of it must be left to `read`."""
        return None

    def fingerprint(self) -> dict[str, Any]:
        """JSON data that, with `stamps`, tells this input from any other.

        Results store it. Give a new key only where the input is read otherwise than before it.
        """
        plain = {"location": self.location, "shape": list(self.shape), "dtype": self.dtype.name}
        return plain | ({"meaning": dict(self.meaning)} if self.meaning else {})

    def with_stored_marks(self) -> "Source":
        """The same frames, in which what is not data keeps the value that the file has there."""
        return self

    def local_paths(self) -> list[str]:
        """The local files and folders that hold the data, so that no output replaces them."""
        return []

    def shared_through(self, folder: str) -> "Source":
        """A source that other processes can read. Data held in memory is written to `folder`."""
        return self

    @property
    def whole(self) -> Region:
        """The region that holds everything."""
        return tuple(slice(0, n) for n in self.shape)

    def fetch(self, region: Region) -> NDArray[Any]:
        """Read a region into a new array. Axes that it leaves out are taken whole."""
        region = (*region, *self.whole[len(region) :])
        out = np.empty([cut.stop - cut.start for cut in region], self.dtype)
        self.read(region, out)
        return out

    def frame(self, index: int = 0) -> NDArray[Any]:
        """Read one frame into a new array."""
        return np.asarray(self.fetch((slice(index, index + 1),))[0])

    def frame_stamps(self, start: int, stop: int | None = None) -> Iterator[Stamp]:
        """The `stamps` of one whole frame, or of those up to `stop`."""
        return self.stamps((slice(start, start + 1 if stop is None else stop), *self.whole[1:]))

    @property
    def nbytes(self) -> int:
        """The decoded size."""
        return prod(self.shape) * self.dtype.itemsize

    @property
    def frame_nbytes(self) -> int:
        """The decoded size of one frame."""
        return prod(self.shape[1:]) * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.location}: {self.shape} {self.dtype}>"


def whole_frame_chunks(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, ...]:
    """Chunks for a source that has none: about 16 MB, or less so that a small stack splits."""
    frame_bytes = max(1, prod(shape[1:]) * dtype.itemsize)
    return (max(1, min(CHUNK_BYTES // frame_bytes, ceil_div(shape[0], _MIN_CHUNKS))), *shape[1:])
