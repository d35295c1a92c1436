"""Distances across flats (Barnes, Lehman and Mulla, Computers & Geosciences 62, 2014), in tiles.

Each tile keeps the flats that reach its rim. In rounds, a tile counts across those again whenever
a neighbour's rim has come nearer to an outlet or to higher ground.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.drainage.board import Board, Pass, Shelf, inner, joined, window
from gpukernels.drainage.engine import Engine, Known
from gpukernels.drainage.flat_steps import NOTHING_KNOWN, steps_across, steps_from
from gpukernels.drainage.tiling import Tiling

#: Whether a cell of the halo is flat depends on one more.
HALO = 2


@dataclass(frozen=True)
class Rims:
    """For each tile, the shelf with the latest distances of the flat cells on its rim."""

    tiling: Tiling
    shelves: Mapping[int, Shelf]

    def known(self, number: int) -> Known:
        """Those just beyond a tile."""
        if not self.shelves:
            return NOTHING_KNOWN
        others = self.tiling.around(number).tolist()
        rims = joined(self.shelves[other].load(other, "cells", "steps") for other in others)
        tile = self.tiling[number]
        is_near = tile.holds(rims["cells"], 1)
        return Known(tile.places(rims["cells"][is_near], HALO), rims["steps"][is_near])


def _count(
    tiling: Tiling, number: int, flats: HostArray, borders: HostArray, known: Known
) -> tuple[HostArray, HostArray]:
    """The flat cells on a tile's rim, and their distances."""
    tile = tiling[number]
    places = np.intersect1d(tile.places(tile.rim(), HALO), flats, assume_unique=True)
    distances = steps_across(tile.shape(HALO), flats, borders, known)
    return tile.cells(places, HALO), np.stack([each.take(places) for each in distances], axis=1)


@dataclass
class _FirstRound(Pass):
    filled: Shelf

    name = "flats"
    host_bytes_per_cell = 44
    gpu_bytes_per_cell = 15

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        tile = self.tiling[step]
        heights = window(self.filled, "elevation", tile, HALO, np.nan, engine)
        flats, borders = engine.flat_cells(heights)
        del heights
        at_rim = np.intersect1d(tile.places(tile.rim(), HALO), flats, assume_unique=True)
        is_open = steps_from(tile.shape(HALO), flats, at_rim).take(flats) > 0
        flats, borders = flats[is_open], borders[is_open]
        out.save(f"flats-{step}", {"places": flats.astype(np.int32), "borders": borders})
        cells, steps = _count(self.tiling, step, flats, borders, NOTHING_KNOWN)
        wake = self.tiling.beside(step, cells[steps.any(axis=1)])
        out.save(step, {"cells": cells, "steps": steps, "wake": wake})


@dataclass
class _LaterRound(Pass):
    first: Shelf
    rims: Rims
    awake: Sequence[int]

    name = "flats across tiles"
    host_bytes_per_cell = 44

    def steps(self) -> Sequence[int]:
        return self.awake

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        flats = self.first.load(f"flats-{step}")
        places = flats["places"].astype(np.int64)
        cells, steps = _count(self.tiling, step, places, flats["borders"], self.rims.known(step))
        has_changed = (steps != self.rims.shelves[step].load(step, "steps")["steps"]).any(axis=1)
        wake = self.tiling.beside(step, cells[has_changed])
        out.save(step, {"cells": cells, "steps": steps, "wake": wake})


def settle_rims(board: Board, tiling: Tiling, filled: Shelf) -> Rims:
    """Exchange rims until none changes."""
    if len(tiling) == 1:
        return Rims(tiling, {})
    latest = first = board.run(_FirstRound(tiling, filled))
    awake: Sequence[int] = range(len(tiling))
    shelves: dict[int, Shelf] = {}
    while True:
        shelves = shelves | dict.fromkeys(awake, latest)
        wakes = (latest.load(number, "wake")["wake"].tolist() for number in awake)
        if not (awake := sorted(set().union(*wakes))):
            return Rims(tiling, shelves)
        latest = board.run(_LaterRound(tiling, first, Rims(tiling, shelves), awake))


@dataclass
class FlatDistances(Pass):
    """Writes the rasters that `flat_distances` returns, for those who route by themselves."""

    filled: Shelf
    rims: Rims

    name = "flat distances"
    host_bytes_per_cell = 44
    gpu_bytes_per_cell = 18

    def rasters(self) -> Mapping[str, str]:
        """Both are 0 off flats."""
        return {"to_outlet": "int32", "from_rim": "int32"}

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        """Count across one tile."""
        tile = self.tiling[step]
        heights = window(self.filled, "elevation", tile, HALO, np.nan, engine)
        distances = engine.flat_distances(heights, self.rims.known(step))
        for name, values in zip(self.rasters(), distances, strict=True):
            out.write(name, tile, inner(values, HALO))
