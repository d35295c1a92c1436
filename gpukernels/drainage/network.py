"""Links, their order, basins and distances.

A tile is boiled down to *nodes*: the ends of its links, its outlets, the cells where water leaves,
and its rim. Each leads to the next downstream. That forest is solved whole, and each cell then
takes its values from the first node on its way.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.drainage.board import (
    Board,
    Join,
    Pass,
    Piece,
    Shelf,
    every,
    inner,
    joined,
    own,
    window,
)
from gpukernels.drainage.codes import (
    CHANNEL,
    HEAD,
    LEAVES,
    NOWHERE,
    STEP_KINDS,
    STOP,
    TAIL,
    offsets,
)
from gpukernels.drainage.engine import Engine
from gpukernels.drainage.ground import Ground
from gpukernels.drainage.tiling import Tiling

_BYTES_PER_NODE = 240


@dataclass(frozen=True)
class Drained:
    """The shelves of ``elevation``, of ``direction``, and of ``area`` and ``channel``."""

    filled: Shelf
    routes: Shelf
    areas: Shelf
    ground: Ground


@dataclass
class _Nodes(Pass):
    drained: Drained
    outlets: HostArray | None

    name = "links"
    host_bytes_per_cell = 40
    gpu_bytes_per_cell = 36

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        tile, drained = self.tiling[step], self.drained
        direction = window(drained.routes, "direction", tile, 2, NOWHERE, engine)
        channel = window(drained.areas, "channel", tile, 2, False, engine)
        ends, end_kinds = engine.link_ends(direction, channel)
        direction, channel = engine.plain(inner(direction, 2)), engine.plain(inner(channel, 2))
        ends = tile.cells(ends, 2)
        stops = [ends, tile.cells(engine.find(direction, LEAVES))]
        if self.outlets is not None:
            stops.append(self.outlets[tile.holds(self.outlets)])
        if len(self.tiling) > 1:
            rim = tile.rim()
            stops.append(rim[engine.take(direction, tile.places(rim)) != NOWHERE])
        cells = np.sort(np.concatenate(stops))
        cells = cells[np.diff(cells, prepend=-1) > 0]
        places = tile.places(cells)
        codes = engine.take(direction, places)
        kinds = engine.take(channel, places) * np.uint8(CHANNEL)
        kinds[np.searchsorted(cells, ends)] |= end_kinds

        # A step out of the tile ends on a node. All other ways are walked.
        to = np.where(codes == LEAVES, -1, cells + offsets(tile.whole[1])[codes & 7])
        lengths = drained.ground.lengths[cells // tile.whole[1], STEP_KINDS[codes & 7]] * (to >= 0)
        in_channel = np.where(kinds & CHANNEL, places, -1)
        walks = (to >= 0) & tile.holds(to)
        engine.put(direction, places, codes | STOP)
        stop, lengths[walks], in_channel[walks] = engine.walk(
            direction, channel, drained.ground.lengths[tile.rows], places[walks]
        )
        to[walks] = tile.cells(stop)

        heights = own(drained.filled, "elevation", tile, engine)
        bases = np.where(in_channel < 0, np.nan, engine.take(heights, in_channel.clip(0)))
        areas = engine.take(own(drained.areas, "area", tile, engine), places)
        nodes = {"cell": cells, "to": to, "length": lengths, "kind": kinds}
        out.save(step, nodes | {"area": areas, "base": bases})
        out.save(f"count-{step}", {"nodes": np.array(len(cells))})


@dataclass
class _Solve(Join):
    nodes: Shelf
    n_nodes: int
    ground: Ground
    outlets: HostArray | None

    name = "network"

    def host_bytes(self) -> int:
        return self.n_nodes * _BYTES_PER_NODE

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        from gpukernels.drainage.numba_kernels import graphs

        tiles = every(self.nodes, self.tiling)
        starts = np.cumsum([0, *(len(tile["cell"]) for tile in tiles)])
        nodes = joined(tiles)
        del tiles
        by_cell = np.argsort(nodes["cell"], kind="stable")
        cells, kinds = nodes["cell"][by_cell], nodes["kind"]
        to = np.where(nodes["to"] < 0, -1, by_cell[np.searchsorted(cells, nodes["to"])])
        order = graphs.upstream_first(to)
        distances = nodes["length"]
        graphs.sum_upstream(order, to, distances)

        numbers = np.zeros(len(to), np.int32)
        if self.outlets is None:
            mouths = by_cell[to[by_cell] < 0]
            mouths = mouths[np.argsort(-nodes["area"][mouths], kind="stable")]
            numbers[mouths] = np.arange(1, len(mouths) + 1)
        else:
            outlets, first = np.unique(self.outlets, return_index=True)
            numbers[by_cell[np.searchsorted(cells, outlets[outlets >= 0])]] = (
                first[outlets >= 0] + 1
            )
        outlet = graphs.first_downstream(order, to, numbers > 0)
        bases = nodes["base"][graphs.first_downstream(order, to, ~np.isnan(nodes["base"]))]

        heads = by_cell[kinds[by_cell] & HEAD > 0]
        links = np.full(len(to), -1, np.int32)
        links[heads] = np.arange(len(heads))
        strahler = graphs.order_links(order, to, kinds, links)
        values = np.column_stack([numbers[outlet], strahler, links])
        solved = {"cell": nodes["cell"], "values": values, "base": bases}
        solved["distance"] = distances - distances[outlet]
        for number in range(len(self.tiling)):
            ours = slice(starts[number], starts[number + 1])
            out.save(number, {key: column[ours] for key, column in solved.items()})

        tails = np.flatnonzero(kinds & TAIL)
        tails = tails[np.argsort(links[tails])]
        ends = np.where(to[tails] < 0, tails, to[tails])
        table = {
            "link_to": np.where(to[tails] < 0, -1, links[ends]),
            "link_order": strahler[heads].astype(np.uint8),
            "link_length": (distances[heads] - distances[ends]) * self.ground.length_unit,
            "link_drop": nodes["base"][heads].astype(np.float64) - nodes["base"][ends],
            "link_area": nodes["area"][tails],
            "link_basin": numbers[outlet[tails]],
            "link_cell": nodes["cell"][heads],
        }
        out.save("links", table)
        totals = {
            "links": len(heads),
            "networks": np.count_nonzero(to[tails] < 0),
            "highest_order": strahler.max(initial=0),
            "channel_length": table["link_length"].sum(),
            "basins": np.count_nonzero(numbers),
            "stranded": len(to) - len(order),
        }
        out.save("totals", {key: np.array(value) for key, value in totals.items()})


@dataclass
class Basins(Pass):
    """Writes what each cell takes from the network, and its direction in `compass` codes."""

    drained: Drained
    solved: Shelf
    compass: HostArray

    name = "basins"
    host_bytes_per_cell = 20
    gpu_bytes_per_cell = 24

    def rasters(self) -> Mapping[str, str]:
        """See `Engine.inherit`."""
        return {"basin": "int32", "order": "uint8", "link_id": "int32", "receiver": "uint8"}

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        """Label one tile."""
        tile, nodes = self.tiling[step], self.solved.load(step, "cell", "values")
        direction = own(self.drained.routes, "direction", tile, engine)
        channel = own(self.drained.areas, "channel", tile, engine)
        labels = engine.inherit(direction, channel, tile.places(nodes["cell"]), nodes["values"])
        receivers = engine.recode(direction, self.compass)
        for name, values in zip(self.rasters(), (*labels, receivers), strict=True):
            out.write(name, tile, values)


@dataclass
class Distances(Pass):
    """Writes how far each cell is from its outlet, and how high above its channel."""

    drained: Drained
    solved: Shelf

    name = "distances"
    host_bytes_per_cell = 32
    gpu_bytes_per_cell = 36

    def rasters(self) -> Mapping[str, str]:
        """See `Engine.measure`."""
        return {"distance_to_outlet": "float32", "height_above_channel": "float32"}

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        """Measure one tile."""
        tile, drained = self.tiling[step], self.drained
        rasters = (
            own(drained.routes, "direction", tile, engine),
            own(drained.areas, "channel", tile, engine),
            own(drained.filled, "elevation", tile, engine),
        )
        nodes = self.solved.load(step, "cell", "distance", "base")
        known = tile.places(nodes["cell"]), nodes["distance"], nodes["base"]
        lengths, unit = drained.ground.lengths[tile.rows], drained.ground.length_unit
        measures = engine.measure(rasters, lengths, unit, known)
        for name, values in zip(self.rasters(), measures, strict=True):
            out.write(name, tile, values)


def solve_network(
    board: Board, tiling: Tiling, drained: Drained, outlets: Piece | None = None
) -> Shelf:
    """The shelf for `Basins` and `Distances`. It also has the pieces ``links`` and ``totals``."""
    cells = None if outlets is None else outlets["cell"]
    nodes = board.run(_Nodes(tiling, drained, cells))
    n_nodes = sum(int(nodes.load(f"count-{number}")["nodes"]) for number in range(len(tiling)))
    return board.run(_Solve(tiling, nodes, n_nodes, drained.ground, cells))
