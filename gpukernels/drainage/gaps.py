"""Which cells without ground are outside, which are voids that water crosses, and which are sea.

Heights come in with NaN for no data and +inf where a mask excludes them. They go out with NaN
outside, and -inf in a void, which makes it a pit.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from gpukernels._checks import real_number, whole_number
from gpukernels.device.arrays import HostArray
from gpukernels.drainage.board import Board, Join, Pass, Shelf, every, host_window, inner
from gpukernels.drainage.codes import offsets
from gpukernels.drainage.engine import Engine
from gpukernels.drainage.tiling import Tile, Tiling, border

DEFAULT_MAX_VOID = 10_000
LEAST_SEA_CELLS = 1000

_MOST_HEIGHT = 1e30
_EXCLUDED = -1
_BYTES_PER_RIM_CELL = 160


class _Fate(IntEnum):
    LAND = 0
    CROSSED = 1
    OUTSIDE = 2
    SEA = 3
    HOLLOW = 4  # an inner void that is too large to cross


@dataclass(frozen=True)
class GapRules:
    """How gaps are told apart.

    Attributes
    ----------
    nodata
        Further heights that are no data.
    """

    max_void: int = DEFAULT_MAX_VOID
    sea_level: float | None = 0.0
    nodata: tuple[float, ...] = ()

    @classmethod
    def checked(cls, max_void: int, sea_level: float | str | None) -> "GapRules":
        """From a user's values."""
        level = None
        if sea_level is not None and str(sea_level).lower() != "none":
            level = real_number("sea_level", sea_level, -_MOST_HEIGHT, _MOST_HEIGHT)
        return cls(whole_number("max_void", max_void, 0), level)


class Gaps(NamedTuple):
    """Counts of cells, and of the inner voids that are too large to cross."""

    void_cells: int = 0
    sea_cells: int = 0
    hollow_cells: int = 0
    hollows: int = 0
    outside_cells: int = 0  # the sea and the hollows among them


class _Patches:
    """The connected voids and levels at sea height in a tile with a halo of 1.

    Most are small and lie alone inside the tile. Only the `notable` others need the whole DEM.
    """

    def __init__(self, source: Shelf, tile: Tile, rules: GapRules) -> None:
        from scipy import ndimage

        self.heights = heights = host_window(source, "heights", tile, 1, np.inf)
        is_void = np.isnan(heights)
        for value in rules.nodata:
            is_void |= heights == np.float32(value)
        self.labels, n_voids = ndimage.label(is_void, np.ones((3, 3)))
        n_levels = 0
        if rules.sea_level is not None:
            is_level = (heights == np.float32(rules.sea_level)) & ~is_void
            levels, n_levels = ndimage.label(is_level, np.ones((3, 3)))
            np.add(levels, n_voids, out=self.labels, where=is_level)
        own = inner(self.labels, 1)
        self.sizes = np.bincount(own[own > 0], minlength=n_voids + n_levels + 1)
        self.is_void = np.arange(len(self.sizes)) <= n_voids
        self.is_void[0] = False
        self.labels[heights == np.inf] = _EXCLUDED

        rim = np.concatenate([border(heights.shape), tile.places(tile.rim(), 1)])
        self.seam = rim[self.labels.take(rim) > 0]
        touching = self._touching()
        self.at_edge = np.isin(np.arange(len(self.sizes)), touching[0, touching[1] == _EXCLUDED])
        self.notable = self.sizes >= np.where(self.is_void, rules.max_void + 1, LEAST_SEA_CELLS)
        self.notable[self.labels.take(self.seam)] = True
        self.notable |= self.at_edge & self.is_void
        shores = touching[:, touching[1] > 0]
        shores = np.where(self.is_void[shores[0]], shores, shores[::-1])
        self.shores = shores[:, self.notable[shores[1]]]
        self.notable[self.shores[0]] = True

    def _touching(self) -> HostArray:
        """``(2, n)``: each patch of the tile, and what else it touches besides land."""
        labels, width = self.labels.ravel(), self.labels.shape[1]
        is_own = np.pad(inner(self.labels, 1) > 0, 1).ravel()
        first, stop = width + 1, len(labels) - width - 1
        ours, found = labels[first:stop], []
        for offset in offsets(width):
            theirs = labels[first + offset : stop + offset]
            meet = is_own[first:stop] & (theirs != ours) & (theirs != 0)
            found.append(np.unique(np.stack([ours[meet], theirs[meet]]), axis=1))
        return np.concatenate(found, axis=1)


@dataclass
class _Survey(Pass):
    source: Shelf
    rules: GapRules

    name = "voids"
    host_bytes_per_cell = 36

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        tile = self.tiling[step]
        patches = _Patches(self.source, tile, self.rules)
        notable = patches.notable
        numbers = np.cumsum(notable) - 1
        piece = {
            "sizes": patches.sizes[notable],
            "is_void": patches.is_void[notable],
            "at_edge": patches.at_edge[notable],
            "seam_cells": tile.cells(patches.seam, 1),
            "seam_patches": numbers[patches.labels.take(patches.seam)],
            "shores": numbers[patches.shores],
            "small_void_cells": np.array([patches.sizes[patches.is_void & ~notable].sum()]),
        }
        out.save(step, piece)


@dataclass
class _Decide(Join):
    surveys: Shelf
    rules: GapRules

    name = "joining voids"

    def host_bytes(self) -> int:
        return self.tiling.n_rim_cells * _BYTES_PER_RIM_CELL

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        tiles = every(self.surveys, self.tiling)
        starts = np.cumsum([0, *(len(tile["sizes"]) for tile in tiles)])

        def column(key: str, numbers_patches: bool = False) -> HostArray:
            parts = [tile[key] for tile in tiles]
            if numbers_patches:
                parts = [part + start for part, start in zip(parts, starts, strict=False)]
            return np.concatenate(parts, axis=-1)

        seam_cells, seam_patches = column("seam_cells"), column("seam_patches", True)
        _, first, same = np.unique(seam_cells, return_index=True, return_inverse=True)
        whole = _components(starts[-1], np.stack([seam_patches, seam_patches[first][same]]))
        sizes = np.bincount(whole, column("sizes")).astype(np.int64)
        is_void = np.bincount(whole, column("is_void")) > 0
        is_open = is_void | (sizes >= LEAST_SEA_CELLS)
        shores = whole[column("shores", True)]
        waters = _components(len(sizes), shores[:, is_open[shores[1]]])
        at_edge = np.bincount(whole, column("at_edge")) > 0
        is_outside = is_open & np.isin(waters, waters[at_edge])
        fates = np.select(
            [is_outside & is_void, is_outside, ~is_void, sizes <= self.rules.max_void],
            [_Fate.OUTSIDE, _Fate.SEA, _Fate.LAND, _Fate.CROSSED],
            _Fate.HOLLOW,
        )
        for number in range(len(self.tiling)):
            out.save(number, {"fates": fates[whole[starts[number] : starts[number + 1]]]})
        gaps = Gaps(
            void_cells=sizes[fates == _Fate.CROSSED].sum() + column("small_void_cells").sum(),
            sea_cells=sizes[fates == _Fate.SEA].sum(),
            hollow_cells=sizes[fates == _Fate.HOLLOW].sum(),
            hollows=int(np.count_nonzero(fates == _Fate.HOLLOW)),
        )
        out.save("gaps", {"counts": np.array(gaps)})


@dataclass
class _Mark(Pass):
    source: Shelf
    rules: GapRules
    decisions: Shelf

    name = "marking voids"
    host_bytes_per_cell = 36

    def rasters(self) -> Mapping[str, str]:
        return {"heights": "float32", "hollow": "bool"}

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        tile = self.tiling[step]
        patches = _Patches(self.source, tile, self.rules)
        # The last entry is for the excluded cells.
        fates = np.append(np.where(patches.is_void, _Fate.CROSSED, _Fate.LAND), _Fate.OUTSIDE)
        fates[:-1][patches.notable] = self.decisions.load(step)["fates"]
        fate = fates.astype(np.uint8)[inner(patches.labels, 1)]
        heights = inner(patches.heights, 1)
        heights[fate == _Fate.CROSSED] = -np.inf
        heights[fate > _Fate.CROSSED] = np.nan
        out.write("heights", tile, engine.plain(heights))
        out.write("hollow", tile, engine.plain(fate == _Fate.HOLLOW))
        out.save(step, {"outside": np.array(np.count_nonzero(fate > _Fate.CROSSED))})


def _components(n_nodes: int, pairs: HostArray) -> HostArray:
    from scipy.sparse import coo_array, csgraph

    if not n_nodes:
        return np.empty(0, np.int64)
    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(n_nodes, n_nodes))
    labels: HostArray = csgraph.connected_components(graph, directed=False)[1]
    return labels


def mark_gaps(board: Board, tiling: Tiling, source: Shelf, rules: GapRules) -> tuple[Shelf, Gaps]:
    """From a shelf of ``heights`` to one of marked ``heights``, and ``hollow``."""
    decisions = board.run(_Decide(tiling, board.run(_Survey(tiling, source, rules)), rules))
    gaps = Gaps(*decisions.load("gaps")["counts"].tolist())
    marked = board.run(_Mark(tiling, source, rules, decisions))
    outside = sum(int(tile["outside"]) for tile in every(marked, tiling))
    return marked, gaps._replace(outside_cells=outside)
