"""Photon clusters as a ``.clust`` file, which PSI's aare reads.

It is little-endian, and has no header. Each frame has its number and its count of clusters, and
then each cluster its column, its row and its window's values by rows.
"""

import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

MAX_FRAME, MAX_PIXEL = np.iinfo(np.int32).max, np.iinfo(np.uint16).max
_FRAME_HEADER = struct.Struct("<iI")


class Block(NamedTuple):
    """Some clusters, which may begin and end within a frame."""

    x: NDArray[Any]
    y: NDArray[Any]
    patch: NDArray[Any]


def write_clust(
    path: Path, frames: Iterable[tuple[int, int]], blocks: Iterable[Block], dtype: DTypeLike
) -> None:
    """Write each frame, given by its number and its count, with the next clusters of `blocks`."""
    records = (_records(block, np.dtype(dtype)) for block in blocks)
    waiting: NDArray[Any] = np.empty(0)
    with path.open("wb") as file:
        for number, count in frames:
            file.write(_FRAME_HEADER.pack(number, count))
            n_left = count
            while n_left:
                if not len(waiting):
                    waiting = next(records)
                taken, waiting = waiting[:n_left], waiting[n_left:]
                file.write(taken.data)
                n_left -= len(taken)


def _records(block: Block, dtype: np.dtype[Any]) -> NDArray[Any]:
    patch = block.patch
    if dtype.kind == "i":
        # In float32, adding a half would itself round the value just below a half up to 1.
        wide, limits = patch.astype(np.float64), np.iinfo(dtype)
        patch = np.trunc(wide + np.copysign(0.5, wide)).clip(limits.min, limits.max)
    fields = [("x", "<u2"), ("y", "<u2"), ("patch", dtype.newbyteorder("<"), patch.shape[1:])]
    records = np.empty(len(patch), fields)
    records["x"], records["y"], records["patch"] = block.x, block.y, patch
    return records
