"""Encodes a result's chunks straight to their files.

Zarr's own pipeline passes every chunk through one event loop, and copies it three times.
"""

import uuid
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

_LEVEL = 5
CODECS = (BloscCodec(cname="lz4", clevel=_LEVEL, shuffle="bitshuffle"), Crc32cCodec())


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
    stored = blosc.compress(chunk, b"lz4", _LEVEL, blosc.BITSHUFFLE)
    path = Path(folder, chunk_key(array, cell.place))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("wb") as file:
            file.write(stored)
            file.write(google_crc32c.value(stored).to_bytes(4, "little"))
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
