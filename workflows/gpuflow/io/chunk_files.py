"""Moves a result's chunks straight to and from their files.

Zarr's own pipeline passes every chunk through one event loop, and copies it three times.
"""

import struct
import uuid
from collections.abc import Iterator, Sequence
from functools import reduce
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

from gpuflow.io.bulk_writes import write_in_bulk, write_plainly
from gpuflow.io.source import Region
from gpuflow.io.zarr_internals import chunk_key
from gpukernels._arithmetic import ceil_div
from gpukernels.codecs.cpu import Content, decode_blosc

_LEVEL = 5
CHECKSUM_BYTES = 4
# A small array is soon read again, and a small file would spend its time waiting for the disk.
_BYTES_WORTH_CACHING, LEAST_BULK_FILE = 256 << 20, 768 << 10
_SAMPLED_RUNS, _SAMPLED_RUN_BYTES, _WORTH_IT = 13, 4096, 0.85
# Versions, flags, and the sizes of an item, the values, a block and the whole.
_BLOSC_HEADER, _STORED_AS_IT_IS = struct.Struct("<4B3I"), (2, 1, 0b100010)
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
    number = 0
    for index, length, size in zip(cell.place, array.shape, chunk.shape, strict=False):
        number = number * ceil_div(length, size) + index
    encode_to(folder, chunk_key(array, cell.place), chunk, number, shuffled=not is_plain)


def encode_to(folder: str, name: str, chunk: NDArray[Any], number: int, *, shuffled: bool) -> None:
    """Write the file of a full, contiguous, little-endian chunk, the `number`th of its array."""
    parts = _encoded(chunk.reshape(-1), blosc.BITSHUFFLE if shuffled else blosc.NOSHUFFLE)
    parts.append(reduce(google_crc32c.extend, parts, 0).to_bytes(CHECKSUM_BYTES, "little"))
    size = sum(map(len, parts))
    path = Path(folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        if size >= LEAST_BULK_FILE and number * size >= _BYTES_WORTH_CACHING:
            write_in_bulk(draft, parts, folder)
        else:
            write_plainly(draft, parts)
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def _encoded(values: NDArray[Any], shuffle: int) -> list[Content]:
    """Noise is stored as it is, which spares Blosc a vain attempt and a copy."""
    if LEAST_BULK_FILE <= values.nbytes <= blosc.MAX_BUFFERSIZE:
        length, gap = _SAMPLED_RUN_BYTES // values.itemsize, len(values) // _SAMPLED_RUNS
        sample = values[: _SAMPLED_RUNS * gap].reshape(_SAMPLED_RUNS, gap)[:, :length].copy()
        if len(blosc.compress(sample, b"lz4", _LEVEL, shuffle)) > _WORTH_IT * sample.nbytes:
            sizes = values.nbytes, sample.nbytes, values.nbytes + _BLOSC_HEADER.size
            header = _BLOSC_HEADER.pack(*_STORED_AS_IT_IS, values.itemsize, *sizes)
            return [header, values.view(np.uint8)]
    return [blosc.compress(values, b"lz4", _LEVEL, shuffle)]


def read_chunks(folder: str, array: "zarr.Array[Any]", spans: Sequence[range]) -> NDArray[Any]:
    """The numbers of a local array that lie in consecutive `spans`, one for each axis."""
    values, shape = np.empty(tuple(map(len, spans)), array.dtype), array.chunks
    dtype = values.dtype.newbyteorder("<")
    for place in places_under(spans, shape):
        in_chunk, in_values = [], []
        for index, span, size in zip(place, spans, shape, strict=True):
            low, high = max(span.start, index * size), min(span.stop, (index + 1) * size)
            in_chunk.append(slice(low - index * size, high - index * size))
            in_values.append(slice(low - span.start, high - span.start))
        content = Path(folder, chunk_key(array, place)).read_bytes()
        if not is_sound(content):
            raise ValueError("a checksum does not match")
        stored = np.frombuffer(content, np.uint8)[:-CHECKSUM_BYTES]
        view: Any = (*in_values, ...)  # It is an array even if there are no axes.
        decode_part(stored, shape, dtype, tuple(in_chunk), values[view])
    return values


def decode_part(
    stored: Content, shape: tuple[int, ...], dtype: np.dtype[Any], part: Region, out: NDArray[Any]
) -> None:
    """Fill `out` with `part` of a Blosc chunk."""
    if (out.shape, out.dtype) == (shape, dtype) and out.flags.carray:
        decode_blosc(stored, out)
    else:
        chunk = np.empty(shape, dtype)
        decode_blosc(stored, chunk)
        out[...] = chunk[part]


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
