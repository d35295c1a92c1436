"""The exact fill, in tiles (after Barnes, Computers & Geosciences 96, 2016).

Neighbouring windows share a row or column, the *seam*. Each is boiled down to the passes between
its seam cells. Those graphs together give the level of water at every seam cell, and with its
seam at that level, each window can be filled alone.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpukernels.device.arrays import Array, HostArray
from gpukernels.drainage.board import Board, Join, Pass, Shelf, every, own
from gpukernels.drainage.codes import DEPTH_BITS
from gpukernels.drainage.engine import Engine
from gpukernels.drainage.ground import Ground
from gpukernels.drainage.tiling import Tile, Tiling, border

_BYTES_PER_RIM_CELL = 160


class FillReport(NamedTuple):
    """What filling has changed. Voids have no depth.

    Attributes
    ----------
    valid_by_row
        The cells that are not outside.
    volume
        In units of area times those of height.
    deepest_cell
        The row and column of the `largest_rise`, if any cell was raised.
    """

    valid_by_row: HostArray
    cells_raised: int
    volume: float
    largest_rise: float
    deepest_cell: tuple[int, int] | None


def _seamed(source: Shelf, tile: Tile, engine: Engine) -> Array:
    """A tile with the row above and the column before it, and NaN where the raster ends."""
    known, pads = [], []
    for cut, length in zip((tile.rows, tile.cols), tile.whole, strict=True):
        known.append(slice(max(0, cut.start - 1), cut.stop))
        pads.append((int(cut.start == 0), int(cut.stop == length)))
    return engine.padded(source.read("heights", *known), pads, np.nan)


@dataclass
class _Spills(Pass):
    source: Shelf

    name = "spills"
    host_bytes_per_cell = 36
    gpu_bytes_per_cell = 12

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        tile = self.tiling[step]
        heights = _seamed(self.source, tile, engine)
        seam = border(heights.shape)
        first, second, height = engine.spills(heights)
        pairs = np.minimum(first, second).astype(np.int64) << 32 | np.maximum(first, second)
        order = np.lexsort((height, pairs))
        lowest = order[np.diff(pairs[order], prepend=-1) > 0]
        # Seam cells are numbered in the raster with a rim around it, from 1. The outside is 0.
        rows, cols = np.divmod(seam, heights.shape[1])
        numbers = 1 + (rows + tile.rows.start) * (tile.whole[1] + 2) + cols + tile.cols.start
        is_valid = ~np.isnan(engine.take(heights, seam))
        passes = {"first": first[lowest], "second": second[lowest], "height": height[lowest]}
        out.save(step, {"nodes": np.append(0, numbers * is_valid), **passes})


@dataclass
class _Levels(Join):
    spills: Shelf

    name = "joining spills"

    def host_bytes(self) -> int:
        return self.tiling.n_rim_cells * _BYTES_PER_RIM_CELL

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        from gpukernels.drainage.numba_kernels.graphs import spill_levels

        tiles = every(self.spills, self.tiling)
        numbers = np.sort(np.concatenate([tile["nodes"] for tile in tiles]))
        nodes = [np.searchsorted(numbers, tile["nodes"]).astype(np.int32) for tile in tiles]
        first, second = (
            np.concatenate([ours[tile[end]] for ours, tile in zip(nodes, tiles, strict=True)])
            for end in ("first", "second")
        )
        heights = np.concatenate([tile["height"] for tile in tiles])
        levels, _ = spill_levels(len(numbers), 1, first, second, heights)
        levels[0] = np.nan
        for number, ours in enumerate(nodes):
            out.save(number, {"levels": levels[ours[1:]]})


@dataclass
class Fill(Pass):
    """Fills each window, with its seam at the `levels` if there are several."""

    source: Shelf
    original: Shelf
    levels: Shelf | None
    with_depth: bool

    name = "fill"
    host_bytes_per_cell = 36
    gpu_bytes_per_cell = 13

    def rasters(self) -> Mapping[str, str]:
        """Both are NaN outside."""
        names = ("elevation", "fill_depth") if self.with_depth else ("elevation",)
        return dict.fromkeys(names, "float32")

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        """Fill one tile."""
        tile = self.tiling[step]
        heights = _seamed(self.source, tile, engine)
        if self.levels is not None:
            engine.put(heights, border(heights.shape), self.levels.load(step)["levels"])
        rows, cols = tile.shape()
        filled = engine.plain(engine.fill(heights)[1 : rows + 1, 1 : cols + 1])
        del heights
        depths, rises = engine.rises(filled, own(self.original, "heights", tile, engine))
        out.write("elevation", tile, filled)
        if self.with_depth:
            out.write("fill_depth", tile, depths)
        out.save(step, rises._asdict())


def fill_tiles(
    board: Board, tiling: Tiling, source: Shelf, original: Shelf, with_depth: bool
) -> Shelf:
    """From ``heights`` to ``elevation``, and its ``fill_depth`` above the `original` ones."""
    levels = None
    if len(tiling) > 1:
        levels = board.run(_Levels(tiling, board.run(_Spills(tiling, source))))
    return board.run(Fill(tiling, source, original, levels, with_depth))


def fill_report(filled: Shelf, tiling: Tiling, ground: Ground) -> FillReport:
    """Add up what `fill_tiles` has noted for each row of each tile."""
    valid, totals = np.zeros((2, tiling.shape[0]), np.int64)
    raised, deepest = 0, []
    for number in range(len(tiling)):
        tile, rises = tiling[number], filled.load(number)
        valid[tile.rows] += rises["valid"]
        totals[tile.rows] += rises["total"]
        raised += int(rises["raised"].sum())
        row = int(rises["deepest"].argmax())
        col = int(rises["deepest_col"][row]) + tile.cols.start
        deepest.append((-float(rises["deepest"][row]), row + tile.rows.start, col))
    depth, row, col = min(deepest)
    volume = float((totals * ground.cell_areas).sum()) / 2**DEPTH_BITS
    return FillReport(valid, raised, volume, abs(depth), (row, col) if raised else None)
