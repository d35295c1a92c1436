"""Moves a result's chunks straight to and from their files.

Zarr's own pipeline passes every chunk through one event loop, and copies it three times.
"""

import uuid
from collections.abc import Iterator, Sequence
from itertools import product
from operator import floordiv
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
import zarr
from numcodecs import blosc  # type: ignore[import-untyped]
from numpy.typing import NDArray
from zarr.codecs import BloscCodec, Crc32cCodec

from gpuflow.io.source import Region
from gpuflow.io.zarr_internals import chunk_key
from gpukernels._arithmetic import ceil_div
from gpukernels.codecs.cpu import decode_blosc

_LEVEL = 5
CHECKSUM_BYTES = 4
# The CRC32C of any bytes that are followed by their own.
_CHECKSUM_RESIDUE = 0x48674BC7


def codecs(*, shuffled: bool) -> tuple[BloscCodec, Crc32cCodec]:
    """Those of a result's array."""
    shuffle: Any = "bitshuffle" if shuffled else "noshuffle"
    return BloscCodec(cname="lz4", clevel=_LEVEL, shuffle=shuffle), Crc32cCodec()


class Cell(NamedTuple):
    """One chunk under a write: its place in the grid, and its part of the array and the values."""

    place: tuple[int, ...]
    in_array: Region
    in_values: Region

    def share(self, values: Any) -> Any:
        """A view of its values, which is an array even if they have no axes."""
        return values[(*self.in_values, ...)]


def cells(array: "zarr.Array[Any]", region: Region, shape: tuple[int, ...]) -> list[Cell] | None:
    """The chunks that values of `shape` fill, or None unless they are numbers in whole chunks."""
    if array.dtype.kind not in "biufc" or not isinstance(region, tuple) or len(region) > array.ndim:
        return None
    if not all(isinstance(cut, slice) and cut.step in (None, 1) for cut in region):
        return None
    region = (*region, *(slice(None),) * (array.ndim - len(region)))
    spans = [range(n)[cut] for n, cut in zip(array.shape, region, strict=True)]
    axes = list(zip(spans, array.chunks, array.shape, strict=True))
    if shape != tuple(map(len, spans)) or any(
        span.start % size or (span.stop % size and span.stop != n) for span, size, n in axes
    ):
        return None
    found = []
    for corner in product(*(span[::size] for span, size, _ in axes)):
        sides = zip(corner, spans, array.chunks, strict=True)
        in_array = tuple(slice(at, min(at + size, span.stop)) for at, span, size in sides)
        in_values = tuple(
            slice(cut.start - span.start, cut.stop - span.start)
            for cut, span in zip(in_array, spans, strict=True)
        )
        found.append(Cell(tuple(map(floordiv, corner, array.chunks)), in_array, in_values))
    return found


def write_chunk(folder: str, array: "zarr.Array[Any]", cell: Cell, values: NDArray[Any]) -> None:
    """Store the cell's share of `values` in the array's local `folder`, whole or not at all."""
    dtype, share = array.dtype.newbyteorder("<"), cell.share(values)
    if share.shape == array.chunks:
        chunk = np.ascontiguousarray(share, dtype)
    else:  # A chunk at the edge is stored at full size.
        chunk = np.zeros(array.chunks, dtype)
        chunk[tuple(map(slice, share.shape))] = share
    codec: Any = array.compressors[0]
    is_plain = codec.to_dict()["configuration"]["shuffle"] == "noshuffle"
    encode_to(Path(folder, chunk_key(array, cell.place)), chunk, shuffled=not is_plain)


def encode_to(path: Path, chunk: NDArray[Any], *, shuffled: bool) -> None:
    """Write the file of a full, contiguous, little-endian chunk."""
    stored = blosc.compress(
        chunk, b"lz4", _LEVEL, blosc.BITSHUFFLE if shuffled else blosc.NOSHUFFLE
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("wb") as file:
            file.write(stored)
            file.write(google_crc32c.value(stored).to_bytes(CHECKSUM_BYTES, "little"))
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def read_chunks(folder: str, array: "zarr.Array[Any]", spans: Sequence[range]) -> NDArray[Any]:
    """The numbers of a local array that lie in consecutive `spans`, one for each axis."""
    values = np.empty(tuple(map(len, spans)), array.dtype)
    chunk = np.empty(array.chunks, array.dtype.newbyteorder("<"))
    for place in places_under(spans, array.chunks):
        in_chunk, in_values = [], []
        for index, span, size in zip(place, spans, array.chunks, strict=True):
            low, high = max(span.start, index * size), min(span.stop, (index + 1) * size)
            in_chunk.append(slice(low - index * size, high - index * size))
            in_values.append(slice(low - span.start, high - span.start))
        content = Path(folder, chunk_key(array, place)).read_bytes()
        if not is_sound(content):
            raise ValueError("a checksum does not match")
        decode_blosc(np.frombuffer(content, np.uint8)[:-CHECKSUM_BYTES], chunk)
        values[tuple(in_values)] = chunk[tuple(in_chunk)]
    return values


def is_sound(content: bytes) -> bool:
    """Whether a chunk's file ends in the checksum of the rest."""
    return len(content) > CHECKSUM_BYTES and google_crc32c.value(content) == _CHECKSUM_RESIDUE


def places_under(spans: Sequence[range], chunks: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Of the chunks that these spans touch."""
    touched = (
        range(span.start // size, ceil_div(span.stop, size)) if span else range(0)
        for span, size in zip(spans, chunks, strict=True)
    )
    return product(*touched)
