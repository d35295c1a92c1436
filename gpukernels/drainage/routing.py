"""The direction of each cell, and the area that drains through it.

Each tile says what leaves it, and where each cell of its rim leads. That graph gives what enters
every tile (after Barnes, Environmental Modelling & Software 92, 2017).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpukernels.device.arrays import Array
from gpukernels.drainage import flats
from gpukernels.drainage.board import (
    Board,
    Join,
    Pass,
    Shelf,
    every,
    host_window,
    inner,
    joined,
    window,
)
from gpukernels.drainage.codes import BEYOND, LEAVES, offsets
from gpukernels.drainage.engine import Engine
from gpukernels.drainage.ground import Ground, for_rows
from gpukernels.drainage.tiling import Tile, Tiling, border

_BYTES_PER_RIM_CELL = 120
_NONE = np.empty(0, np.int64)


@dataclass
class Route(Pass):
    """Writes each cell's ``direction``, and for `sca` its ``share``."""

    filled: Shelf
    ground: Ground
    rims: flats.Rims
    with_shares: bool

    name = "receivers"
    host_bytes_per_cell = 44
    gpu_bytes_per_cell = 16

    def rasters(self) -> Mapping[str, str]:
        """In the codes of `codes`."""
        return {"direction": "uint8"} | ({"share": "int8"} if self.with_shares else {})

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        """Route one tile."""
        tile = self.tiling[step]
        heights = window(self.filled, "elevation", tile, flats.HALO, np.nan, engine)
        steps = for_rows(self.ground.steps, tile.rows, flats.HALO)
        direction, shares = engine.route(heights, steps, self.rims.known(step), self.with_shares)
        out.write("direction", tile, inner(direction, flats.HALO))
        if shares is not None:
            out.write("share", tile, inner(shares, flats.HALO))


def _fenced(routes: Shelf, tile: Tile, engine: Engine) -> Array:
    direction = routes.read("direction", tile.rows, tile.cols)
    return engine.padded(direction, [(1, 1), (1, 1)], BEYOND)


@dataclass
class _Outflows(Pass):
    routes: Shelf
    ground: Ground

    name = "outflows"
    host_bytes_per_cell = 18
    gpu_bytes_per_cell = 26

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        tile = self.tiling[step]
        direction, areas = _fenced(self.routes, tile, engine), self.ground.areas
        totals = engine.accumulate(direction, for_rows(areas, tile.rows, 1), _NONE, _NONE)
        halo, rim = border(direction.shape), tile.rim()
        outflow = engine.take(totals, halo)
        ends = engine.exits(direction, tile.places(rim, 1))
        to = np.where(engine.take(direction, ends) == BEYOND, tile.cells(ends, 1), -1)
        entries = tile.cells(halo[outflow > 0], 1)
        out.save(step, {"rim": rim, "to": to, "entries": entries, "flow": outflow[outflow > 0]})


@dataclass
class _Inflows(Join):
    outflows: Shelf

    name = "joining outflows"

    def host_bytes(self) -> int:
        return self.tiling.n_rim_cells * _BYTES_PER_RIM_CELL

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        from gpukernels.drainage.numba_kernels.graphs import sum_downstream, upstream_first

        graph = joined(every(self.outflows, self.tiling))
        order = np.argsort(graph["rim"])
        cells, to = graph["rim"][order], graph["to"][order]
        to = np.where(to < 0, -1, np.searchsorted(cells, to))
        inflow = np.zeros(len(cells), np.int64)
        np.add.at(inflow, np.searchsorted(cells, graph["entries"]), graph["flow"])
        sum_downstream(upstream_first(to), to, inflow)
        for number in range(len(self.tiling)):
            out.save(number, {"inflow": inflow[np.searchsorted(cells, self.tiling[number].rim())]})


@dataclass
class _Areas(Pass):
    routes: Shelf
    ground: Ground
    channel_area: float
    inflows: Shelf | None
    hollows: Shelf | None

    name = "area"
    host_bytes_per_cell = 24
    gpu_bytes_per_cell = 26

    def rasters(self) -> Mapping[str, str]:
        return {"area": "float64", "channel": "bool"}

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        tile, ground = self.tiling[step], self.ground
        direction, entries, inflow = _fenced(self.routes, tile, engine), _NONE, _NONE
        if self.inflows is not None:
            entries, inflow = tile.places(tile.rim(), 1), self.inflows.load(step)["inflow"]
        totals = engine.accumulate(direction, for_rows(ground.areas, tile.rows, 1), entries, inflow)
        area, channel = engine.areas(totals, ground.area_unit, self.channel_area)
        out.write("area", tile, area)
        out.write("channel", tile, channel)
        ends = engine.find(direction, LEAVES)
        leaving, lost = engine.take(totals, ends), _NONE
        if self.hollows is not None:
            hollow = host_window(self.hollows, "hollow", tile, 1, False)
            lost = leaving[hollow.take(ends[:, None] + offsets(hollow.shape[1])).any(axis=1)]
        out.save(step, {"sums": np.array([leaving.sum(), lost.sum(), leaving.max(initial=0)])})


class Balance(NamedTuple):
    """In the units of `Ground.areas`: all that leaves, what of it into hollows, and the most."""

    leaving: int
    lost: int
    largest: int


def sum_areas(
    board: Board,
    tiling: Tiling,
    routes: Shelf,
    ground: Ground,
    channel_area: float,
    hollows: Shelf | None = None,
) -> Shelf:
    """From ``direction`` to ``area`` and ``channel``."""
    inflows = None
    if len(tiling) > 1:
        inflows = board.run(_Inflows(tiling, board.run(_Outflows(tiling, routes, ground))))
    return board.run(_Areas(tiling, routes, ground, channel_area, inflows, hollows))


def balance(areas: Shelf, tiling: Tiling) -> Balance:
    """What `sum_areas` has seen leave."""
    leaving, lost, largest = np.array([tile["sums"] for tile in every(areas, tiling)]).T
    return Balance(int(leaving.sum()), int(lost.sum()), int(largest.max()))
