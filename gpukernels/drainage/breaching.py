"""Cuts through dams. A cut depends on the heights near its pit alone, so a halo is enough."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil

import numpy as np

from gpukernels.drainage.board import Pass, Shelf, inner, window
from gpukernels.drainage.engine import Engine
from gpukernels.drainage.ground import Ground, for_rows

MOST_BREACH_CELLS = 250


def breach_margin(reach: float, ground: Ground) -> int:
    """The cells from a pit to the far side of a dam of this length."""
    sides = ground.steps[:, :2]
    if reach > MOST_BREACH_CELLS * sides.max():
        raise ValueError(
            f"breach can be at most {MOST_BREACH_CELLS} cells, here "
            f"{MOST_BREACH_CELLS * sides.max():g}, not {reach:g}."
        )
    # Towards a pole, cells become slivers.
    return min(ceil(((reach + sides.max(axis=1)) / sides.min(axis=1)).max()), 2 * MOST_BREACH_CELLS)


@dataclass
class Breach(Pass):
    """Lowers ``heights``."""

    source: Shelf
    ground: Ground
    reach: float

    name = "breach"
    host_bytes_per_cell = 20
    gpu_bytes_per_cell = 30

    def rasters(self) -> Mapping[str, str]:
        """In place of the source's."""
        return {"heights": "float32"}

    def halo(self) -> int:
        """The pits that can reach the tile, and all that those can reach."""
        return 2 * breach_margin(self.reach, self.ground) + 1

    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        """Cut one tile."""
        tile, halo = self.tiling[step], self.halo()
        heights = window(self.source, "heights", tile, halo, np.nan, engine)
        steps = for_rows(self.ground.steps, tile.rows, halo)
        out.write(
            "heights", tile, inner(engine.breach(heights, steps, self.reach, halo // 2), halo)
        )
