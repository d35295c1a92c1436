"""Specific catchment area, from flow that each cell splits between two neighbours.

A split is rounded, so it must be made once, of a cell's whole flow, for the tiles to change no
bit. Each tile does the cells that need nothing from outside it, and keeps the others as a list.
Rounds then pass flow on across the seams. A task takes as many lists as `NODES_PER_TASK` allows,
so once they have shrunk to the main rivers, one task ends it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.drainage.board import Board, Pass, Piece, Shelf, joined, window
from gpukernels.drainage.codes import DIAGONAL, LEAVES, NOWHERE, SHARE_BITS, STEP_KINDS, offsets
from gpukernels.drainage.engine import Engine
from gpukernels.drainage.ground import Ground, for_rows
from gpukernels.drainage.tiling import Tiling

NODES_PER_TASK = 1 << 21
_BYTES_PER_NODE = 112


def _post(out: Shelf, step: int, tiling: Tiling, mail: Piece, n_left: Sequence[int]) -> None:
    """Save what is sent to other tiles, and what the next round is planned by."""
    out.save(f"mail-{step}", mail)
    out.save(step, {"to": np.unique(tiling.owners(mail["cells"])), "n_left": np.array(n_left)})


@dataclass
class SpreadWithinTiles(Pass):
    """Does the cells that need nothing from another tile."""

    routes: Shelf
    ground: Ground

    name = "sca"
    host_bytes_per_cell = 64
    gpu_bytes_per_cell = 28

    def rasters(self) -> Mapping[str, str]:
        """With one tile, that is all of them."""
        return {"sca" if len(self.tiling) == 1 else "partial_sca": "float32"}

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        """Spread within one tile."""
        tile, (name,) = self.tiling[step], self.rasters()
        direction = window(self.routes, "direction", tile, 1, NOWHERE, engine)
        shares = window(self.routes, "share", tile, 1, 0, engine)
        flow, donors = engine.spread(direction, shares, for_rows(self.ground.areas, tile.rows, 1))
        scales = for_rows(self.ground.per_width, tile.rows, 1)
        out.write(name, tile, engine.per_width(flow, direction, shares, scales))
        places = engine.waiting(donors)
        counts = engine.take(donors, places)
        left, sent = places[counts > 0], places[counts < 0]
        rasters = {"flow": flow, "donors": donors, "direction": direction, "share": shares}
        nodes = {key: engine.take(values, left) for key, values in rasters.items()}
        out.save(f"left-{step}", {"cells": tile.cells(left, 1), **nodes})
        mail = {"flow": engine.take(flow, sent), "donors": -counts[counts < 0]}
        _post(out, step, self.tiling, {"cells": tile.cells(sent, 1), **mail}, [len(left)])


@dataclass
class _Backlog:
    """Between rounds: each tile's list and its length, its mail, and its finished cells."""

    lists: dict[int, Shelf] = field(default_factory=dict)
    n_left: dict[int, int] = field(default_factory=dict)
    mail: dict[int, list[tuple[Shelf, int]]] = field(default_factory=dict)
    finished: dict[int, list[Shelf]] = field(default_factory=lambda: defaultdict(list))

    def update(self, shelf: Shelf, groups: Mapping[int, Sequence[int]]) -> None:
        self.mail = defaultdict(list)
        for step, numbers in groups.items():
            news = shelf.load(step)
            self.lists |= dict.fromkeys(numbers, shelf)
            self.n_left.update(zip(numbers, news["n_left"].tolist(), strict=True))
            for number in news["to"].tolist():
                self.mail[number].append((shelf, step))

    def groups(self) -> Iterator[list[int]]:
        group: list[int] = []
        size = 0
        for number, n_left in self.n_left.items():
            if group and n_left and size + n_left > NODES_PER_TASK:
                yield group
                group, size = [], 0
            if n_left:
                group.append(number)
                size += n_left
        yield group


@dataclass
class _AcrossTiles(Pass):
    ground: Ground
    backlog: _Backlog
    groups: Mapping[int, Sequence[int]]  # by their first tile

    name = "sca across tiles"

    def steps(self) -> Sequence[int]:
        return list(self.groups)

    def host_bytes(self) -> int:
        sizes = (sum(self.backlog.n_left[n] for n in group) for group in self.groups.values())
        return max(sizes) * _BYTES_PER_NODE

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        from gpukernels.drainage.numba_kernels.graphs import settle

        numbers = self.groups[step]
        nodes = joined(self.backlog.lists[number].load(f"left-{number}") for number in numbers)
        cells, flow, donors, shares = (nodes[key] for key in ("cells", "flow", "donors", "share"))
        find = _Finder(cells)
        senders = {(id(s), n): s for to in numbers for s, n in self.backlog.mail.get(to, ())}
        for (_, sender), shelf in senders.items():
            mail = shelf.load(f"mail-{sender}")
            to = find(mail["cells"])
            np.add.at(flow, to[to >= 0], mail["flow"][to >= 0])
            np.subtract.at(donors, to[to >= 0], mail["donors"][to >= 0])

        targets = self._targets(nodes)
        places = np.stack([find(each) for each in targets])
        settle(flow, donors, places, shares)
        is_done = donors < 0
        which, node = np.nonzero((targets >= 0) & (places < 0) & is_done)
        aside = flow[node] * abs(shares[node]) >> SHARE_BITS
        sent = {"flow": np.where(which, aside, flow[node] - aside)}
        sent |= {"cells": targets[which, node], "donors": np.ones(len(node), np.int8)}
        del targets, places, find

        n_left, start = [], 0
        for number in numbers:
            ours = np.arange(start, start := start + self.backlog.n_left[number])
            done, left = ours[is_done[ours]], ours[~is_done[ours]]
            out.save(f"done-{number}", {"cells": cells[done], "sca": self._sca(nodes, done)})
            out.save(f"left-{number}", {key: values[left] for key, values in nodes.items()})
            n_left.append(len(left))
        _post(out, step, self.tiling, sent, n_left)

    def _targets(self, nodes: Piece) -> HostArray:
        """``(2, n)``: the cells that each node sends to, or -1."""
        around, code = offsets(self.tiling.shape[1]), nodes["direction"].astype(np.int8)
        targets = np.stack([around[code & 7], around[code + np.sign(nodes["share"]) & 7]])
        targets += nodes["cells"]
        targets[0, code == LEAVES] = targets[1, nodes["share"] == 0] = -1
        return targets

    def _sca(self, nodes: Piece, which: HostArray) -> HostArray:
        """As `Engine.per_width`."""
        code = nodes["direction"][which].astype(np.int8)
        straight = code + (code & 1) * np.sign(nodes["share"][which]) & 7
        kinds = np.where(code == LEAVES, DIAGONAL, STEP_KINDS[straight])
        scales = self.ground.per_width[nodes["cells"][which] // self.tiling.shape[1], kinds]
        sca: HostArray = (nodes["flow"][which] * scales).astype(np.float32)
        return sca


class _Finder:
    """Where cells lie in a list, or -1."""

    def __init__(self, cells: HostArray) -> None:
        self._order = np.argsort(cells, kind="stable").astype(np.int32)
        self._sorted = cells[self._order]

    def __call__(self, cells: HostArray) -> HostArray:
        at = np.searchsorted(self._sorted, cells).clip(max=len(self._sorted) - 1)
        return np.where(self._sorted[at] == cells, self._order[at], np.int32(-1))


@dataclass
class _Complete(Pass):
    partial: Shelf
    finished: Mapping[int, Sequence[Shelf]]

    name = "completing sca"
    host_bytes_per_cell = 56

    def rasters(self) -> Mapping[str, str]:
        return {"sca": "float32"}

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        tile = self.tiling[step]
        sca = window(self.partial, "partial_sca", tile, 0, 0, engine)
        for shelf in self.finished.get(step, ()):
            done = shelf.load(f"done-{step}")
            engine.put(sca, tile.places(done["cells"]), done["sca"])
        out.write("sca", tile, sca)


def spread_flow(board: Board, tiling: Tiling, routes: Shelf, ground: Ground) -> Shelf:
    """From ``direction`` and ``share`` to ``sca``."""
    partial = board.run(SpreadWithinTiles(tiling, routes, ground))
    if len(tiling) == 1:
        return partial
    backlog = _Backlog()
    backlog.update(partial, {number: [number] for number in range(len(tiling))})
    while backlog.mail:
        groups = {group[0]: group for group in backlog.groups() if backlog.mail.keys() & group}
        shelf = board.run(_AcrossTiles(tiling, ground, backlog, groups))
        backlog.update(shelf, groups)
        for group in groups.values():
            for number in group:
                backlog.finished[number].append(shelf)
    if any(backlog.n_left.values()):
        raise RuntimeError("Flow runs in a circle; please report this with the DEM.")
    return board.run(_Complete(tiling, partial, dict(backlog.finished)))
