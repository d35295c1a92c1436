"""Three distances across level ground, which give a flat its direction.

``TO_LOWER`` and ``TO_HIGHER`` lead to the nearest lower and higher ground. A step between
8-neighbours counts 2, and a distance is even if that ground is near the outside, where nearer
ground may be missing from the DEM. ``TO_EXIT`` leads to lower ground or the outside, with a head
start for exits that are far from the higher ground, so a plain runs straight on over its edge.
The distances of `gpukernels.drainage` would draw it sideways to the nearest edge.

In rounds, a tile counts again whenever the rim of a neighbour has changed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.drainage.board import (
    Board,
    MemoryBoard,
    MemoryShelf,
    Pass,
    Shelf,
    host_window,
    inner,
    joined,
)
from gpukernels.drainage.engine import Engine, engine_for
from gpukernels.drainage.tiling import Tiling, border
from gpukernels.streamlines.checks import raster_shape
from gpukernels.streamlines.heights import as_heights
from gpukernels.streamlines.layout import FAR, N_DISTANCES, TO_EXIT

#: The rasters of `measure_flats`, in the order of the distances.
DISTANCES = ("to_lower", "to_higher", "to_exit")

# How near to the outside is near.
_HALO = 2


def level_distances(heights: Any, is_filled: bool = True) -> list[HostArray]:
    """The three int32 rasters that lead a `LazyField` across the flats of `heights`.

    NaN, infinite and masked cells are outside. A DEM of one height drains only if it `is_filled`.
    """
    raster_shape(np.shape(heights))
    heights = as_heights(heights)
    board = MemoryBoard(engine_for("cpu"))
    source = MemoryShelf(board.engine, {"elevation": heights})
    found = measure_flats(board, Tiling(heights.shape, max(heights.shape)), source, is_filled)
    return [found.read(name, slice(None), slice(None)) for name in DISTANCES]


def measure_flats(board: Board, tiling: Tiling, source: Shelf, is_filled: bool) -> Shelf:
    """From ``elevation`` to the `DISTANCES`, as `level_distances` gives them."""
    rims: dict[int, Shelf] = {}
    # The way to an exit starts from the final distance to higher ground.
    for with_exit in (False, True) if len(tiling) > 1 else ():
        awake: Sequence[int] = range(len(tiling))
        while awake:
            latest = board.run(_Round(tiling, source, is_filled, rims, with_exit, awake))
            rims = rims | dict.fromkeys(awake, latest)
            wakes = (latest.load(number, "wake")["wake"].tolist() for number in awake)
            awake = sorted(set().union(*wakes))
    return board.run(CountAcrossFlats(tiling, source, is_filled, rims))


@dataclass
class CountAcrossFlats(Pass):
    """Writes the `DISTANCES`. `rims` has, for each tile, the shelf with those of its rim."""

    source: Shelf
    is_filled: bool
    rims: Mapping[int, Shelf]

    name = "level ground"
    # The heights and the distances; a search's queue, its sources and their order.
    host_bytes_per_cell = 4 + 4 * N_DISTANCES + 4 + 24

    def rasters(self) -> Mapping[str, str]:
        """They mean nothing outside."""
        return dict.fromkeys(DISTANCES, "int32")

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        """Count across one tile."""
        _, distances = self._count(step, with_exit=True)
        for name, values in zip(DISTANCES, distances, strict=True):
            out.write(name, self.tiling[step], inner(values, 1))

    def _count(self, number: int, with_exit: bool) -> tuple[HostArray, HostArray]:
        """Heights and distances, with a halo of 1."""
        from gpukernels.streamlines.numba_kernels import flats  # Numba takes a while to import.

        tile = self.tiling[number]
        heights = host_window(self.source, "elevation", tile, _HALO, np.nan)
        distances = np.full((N_DISTANCES, *tile.shape(1)), FAR, np.int32)
        flats.start(heights, distances)
        heights = inner(heights, _HALO - 1).copy()
        if self.rims:
            others = self.tiling.around(number).tolist()
            rims = joined(self.rims[other].load(other, "cells", "distances") for other in others)
            is_near = tile.holds(rims["cells"], 1)
            places = tile.places(rims["cells"][is_near], 1)
            distances.reshape(N_DISTANCES, -1)[:, places] = rims["distances"][is_near].T
        for layer in range(TO_EXIT):
            _spread(heights, distances[layer])
        if with_exit:
            flats.start_to_exit(heights, distances, bool(self.is_filled))
            _spread(heights, distances[TO_EXIT])
        return heights, distances


@dataclass
class _Round(CountAcrossFlats):
    with_exit: bool
    awake: Sequence[int]

    name = "level ground across tiles"

    def rasters(self) -> Mapping[str, str]:
        return {}

    def steps(self) -> Sequence[int]:
        return self.awake

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        tile = self.tiling[step]
        heights, distances = self._count(step, self.with_exit)
        cells = tile.rim()
        places = tile.places(cells, 1)
        ours = distances.reshape(N_DISTANCES, -1)[:, places].T
        before = self.rims[step].load(step, "distances")["distances"] if self.rims else FAR
        goes_on = np.isin(heights.take(places), heights.take(border(heights.shape)))
        wake = self.tiling.beside(step, cells[goes_on & (ours != before).any(axis=1)])
        out.save(step, {"cells": cells, "distances": ours, "wake": wake})


def _spread(heights: HostArray, distances: HostArray) -> None:
    from gpukernels.streamlines.numba_kernels import flats

    queue: HostArray = np.empty(heights.size, np.uint32 if heights.size < 2**32 else np.int64)
    sources = queue[: flats.find_sources(heights, distances, queue)]
    sources = sources[np.argsort(distances.take(sources))]
    flats.spread(heights, distances, sources, distances.take(sources), queue)
