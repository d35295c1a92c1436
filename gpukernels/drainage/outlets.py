"""A user's outlets, moved onto the channels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import HostArray, to_host
from gpukernels.drainage.board import Board, Pass, Piece, Shelf, joined
from gpukernels.drainage.engine import Engine
from gpukernels.drainage.ground import Ground
from gpukernels.drainage.tiling import Tiling

MOST_SNAP_CELLS = 1000
_OUTLETS_PER_STEP = 256
_BYTES_PER_CELL_SEARCHED = 64


@dataclass
class _Snap(Pass):
    areas: Shelf
    ground: Ground
    points: HostArray
    reach: int

    name = "outlets"

    def steps(self) -> Sequence[int]:
        return range(ceil_div(len(self.points), _OUTLETS_PER_STEP))

    def host_bytes(self) -> int:
        return (2 * self.reach + 1) ** 2 * _BYTES_PER_CELL_SEARCHED

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        points = self.points[step * _OUTLETS_PER_STEP :][:_OUTLETS_PER_STEP]
        cells, moved, areas = zip(*(self._nearest(col, row) for col, row in points), strict=True)
        out.save(step, {"cell": np.array(cells), "moved": np.array(moved), "area": np.array(areas)})

    def _nearest(self, col: float, row: float) -> tuple[int, float, float]:
        """Of channel cells that are equally near, the one that drains most."""
        own_row, own_col = int(np.floor(row + 0.5)), int(np.floor(col + 0.5))
        rows, cols = (
            slice(max(0, at - self.reach), min(length, at + self.reach + 1))
            for at, length in zip((own_row, own_col), self.tiling.shape, strict=True)
        )
        if rows.start >= rows.stop or cols.start >= cols.stop:
            return -1, np.nan, np.nan
        found = np.argwhere(to_host(self.areas.read("channel", rows, cols)))
        at = found + np.array([rows.start, cols.start])
        is_near = ((at - (own_row, own_col)) ** 2).sum(axis=1) <= self.reach**2
        if not is_near.any():
            return -1, np.nan, np.nan
        areas = to_host(self.areas.read("area", rows, cols))[tuple(found[is_near].T)]
        (rows_at, cols_at), sides = at[is_near].T, self.ground.steps[at[is_near, 0]]
        moved = np.hypot((cols_at - col) * sides[:, 0], (rows_at - row) * sides[:, 1])
        best = np.lexsort((-areas, moved))[0]
        return rows_at[best] * self.tiling.shape[1] + cols_at[best], moved[best], areas[best]


def snap_outlets(
    board: Board, tiling: Tiling, areas: Shelf, ground: Ground, points: HostArray, reach: int
) -> Piece:
    """For ``(n, 2)`` columns and rows: the ``cell`` or -1, the distance ``moved``, its ``area``."""
    work = _Snap(tiling, areas, ground, points, reach)
    shelf = board.run(work)
    return joined(shelf.load(step) for step in work.steps())
