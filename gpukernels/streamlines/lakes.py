"""Which flats are lakes: those that are large, wide and nearly enclosed by higher ground.

A terrace of a DEM in whole metres has as much lower ground along its edge as higher, and a filled
pit on a slope is small or narrow. Each tile measures its flats, and one step joins those on seams.

At a height that is a whole number, a lake's outlet must also be about half its width or less.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.drainage.board import Board, Join, Pass, Shelf, every, host_window, inner
from gpukernels.drainage.engine import Engine
from gpukernels.drainage.tiling import Tile, Tiling, border

_LEAST_CELLS = 100
# Steps from the shore to the middle, so a lake is somewhere 7 cells wide.
_LEAST_RADIUS = 3
_LEAST_SHORE_PER_OPENING = 2.5
_BYTES_PER_RIM_CELL = 160

_SUMS = ("cells", "shore", "outlet", "at_outside")
_MAXIMA = ("radius", "is_whole")


def find_lakes(board: Board, tiling: Tiling, source: Shelf, flats: Shelf) -> Shelf:
    """From ``elevation`` and the shelf of `measure_flats` to the mask ``lake``."""
    seams = None
    if len(tiling) > 1:
        seams = board.run(_Decide(tiling, board.run(_Survey(tiling, source, flats))))
    return board.run(MarkLakes(tiling, source, flats, seams))


def _is_lake(flat: Mapping[str, HostArray]) -> HostArray:
    is_large = (flat["cells"] >= _LEAST_CELLS) & (flat["radius"] >= _LEAST_RADIUS)
    is_enclosed = flat["shore"] > _LEAST_SHORE_PER_OPENING * (flat["outlet"] + flat["at_outside"])
    # Between steep banks, a valley's floor in whole metres spills over its whole width.
    spill = np.where(flat["outlet"] > 0, flat["outlet"], flat["at_outside"])
    is_terrace = (flat["is_whole"] > 0) & (spill > flat["radius"] + 2)
    is_lake: HostArray = is_large & is_enclosed & ~is_terrace
    return is_lake


class _Flats:
    """The patches without a lower neighbour in a tile with a halo of 1. Each is of one height."""

    def __init__(self, source: Shelf, flats: Shelf, tile: Tile) -> None:
        from scipy import ndimage

        to_lower = host_window(flats, "to_lower", tile, 1, 0) >> 1
        self.labels, count = ndimage.label(to_lower > 0, np.ones((3, 3)))
        is_flat = inner(self.labels, 1) > 0
        labels = inner(self.labels, 1)[is_flat]
        heights = host_window(source, "elevation", tile, 1, np.nan)
        at_outside = ndimage.maximum_filter(np.isnan(heights), 3)
        to_higher = flats.read("to_higher", tile.rows, tile.cols)[is_flat] >> 1
        counted = (
            slice(None),
            to_higher == 0,
            inner(to_lower, 1)[is_flat] == 1,
            inner(at_outside, 1)[is_flat],
        )
        self.measures = {
            name: np.bincount(labels[which], minlength=count + 1)
            for name, which in zip(_SUMS, counted, strict=True)
        }
        is_whole = (inner(heights, 1)[is_flat] % 1 == 0).astype(np.int32)
        for name, values in zip(_MAXIMA, (to_higher, is_whole), strict=True):
            self.measures[name] = _largest(labels, values, count + 1)

        rim = np.concatenate([border(heights.shape), tile.places(tile.rim(), 1)])
        self.seam = rim[self.labels.take(rim) > 0]
        self.on_seam, self.seam_patches = np.unique(
            self.labels.take(self.seam), return_inverse=True
        )


def _largest(labels: HostArray, values: HostArray, count: int) -> HostArray:
    largest = np.zeros(count, np.int32)
    np.maximum.at(largest, labels, values)
    return largest


@dataclass
class _Survey(Pass):
    source: Shelf
    flats: Shelf

    name = "measuring flats"
    host_bytes_per_cell = 44

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        tile = self.tiling[step]
        found = _Flats(self.source, self.flats, tile)
        piece = {name: values[found.on_seam] for name, values in found.measures.items()}
        out.save(step, piece | {"seam": tile.cells(found.seam, 1), "patches": found.seam_patches})


@dataclass
class _Decide(Join):
    surveys: Shelf

    name = "joining flats"

    def host_bytes(self) -> int:
        return self.tiling.n_rim_cells * _BYTES_PER_RIM_CELL

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        from scipy.sparse import coo_array, csgraph

        tiles = every(self.surveys, self.tiling)
        starts = np.cumsum([0, *(len(tile["cells"]) for tile in tiles)])
        patches = np.concatenate([t["patches"] + at for t, at in zip(tiles, starts, strict=False)])
        column = {key: np.concatenate([tile[key] for tile in tiles]) for key in tiles[0]}
        _, first, same = np.unique(column["seam"], return_index=True, return_inverse=True)
        pairs = (np.ones(len(patches), bool), (patches, patches[first][same]))
        # One spare node, since a graph cannot be empty.
        graph = coo_array(pairs, shape=(starts[-1] + 1,) * 2)
        count, whole = csgraph.connected_components(graph, directed=False)
        whole = whole[:-1]
        measures = {name: np.bincount(whole, column[name], count) for name in _SUMS}
        measures |= {name: _largest(whole, column[name], count) for name in _MAXIMA}
        is_lake = _is_lake(measures)[whole]
        for number in range(len(self.tiling)):
            out.save(number, {"is_lake": is_lake[starts[number] : starts[number + 1]]})


@dataclass
class MarkLakes(Pass):
    """Judges a tile's own flats, and takes the word of `seams` for the others."""

    source: Shelf
    flats: Shelf
    seams: Shelf | None

    name = "lakes"
    host_bytes_per_cell = 44

    def rasters(self) -> Mapping[str, str]:
        """False outside."""
        return {"lake": "bool"}

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        """Mark one tile."""
        tile = self.tiling[step]
        found = _Flats(self.source, self.flats, tile)
        is_lake = _is_lake(found.measures)
        if self.seams is not None:
            is_lake[found.on_seam] = self.seams.load(step)["is_lake"]
        out.write("lake", tile, is_lake[inner(found.labels, 1)])
