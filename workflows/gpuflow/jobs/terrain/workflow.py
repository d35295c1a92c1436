"""What the workflows that trace share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gpuflow.io.source import Source
from gpuflow.jobs.terrain.elevation import Preparation
from gpuflow.jobs.terrain.seeds import MOST_SEEDS_PER_CHUNK, Seeds
from gpuflow.jobs.terrain.statistics import status_counts
from gpuflow.jobs.terrain.terrain import Terrain
from gpuflow.jobs.terrain.tiled import fitted
from gpuflow.jobs.terrain.tracing import Tracing
from gpuflow.runtime import Job, ResultStore, Stages, Workflow
from gpukernels._checks import whole_number
from gpukernels.streamlines import Direction, TraceSettings
from gpukernels.streamlines.layout import LARGEST_WINDOW
from gpukernels.streamlines.seeds import MOST_DENSITY

_SMALLEST_TILE = 8


@dataclass(frozen=True)
class Division:
    """How densely to seed, and how to divide the work."""

    density: int
    seed_chunk: int | None
    tile_size: int | None

    @classmethod
    def checked(cls, density: int, seed_chunk: int | None, tile_size: int | None) -> "Division":
        """From a user's values."""
        if seed_chunk is not None:
            seed_chunk = whole_number("seed_chunk", seed_chunk, 1, MOST_SEEDS_PER_CHUNK)
        if tile_size is not None:
            tile_size = whole_number("tile_size", tile_size, _SMALLEST_TILE, LARGEST_WINDOW)
        return cls(whole_number("density", density, 1, MOST_DENSITY), seed_chunk, tile_size)


class TracingWorkflow(Workflow):
    """Holds the DEM, and how it is traced."""

    def __init__(self, preparation: Preparation, how: TraceSettings, division: Division) -> None:
        self.source, self._preparation = preparation.dem, preparation
        self._how, self._division = how, division

    def parameters(self) -> dict[str, Any]:
        """Not the chunks or the tiles, which change nothing."""
        how = self._how
        return {
            "fill": self._preparation.fill,
            "step": float(how.step),
            "max_length": how.max_length and float(how.max_length),
            "density": self._division.density,
            "jitter": float(how.jitter),
            "rng_seed": how.rng_seed,
        }

    def other_sources(self) -> Mapping[str, Source]:
        return self._preparation.masks

    def _tracing(
        self,
        terrain: Terrain,
        seeds: Seeds,
        stops: Mapping[Direction, str | None],
        fits: Callable[[Job], bool],
        sums: bool = True,
    ) -> Tracing:
        asked = Tracing(terrain, seeds, stops, self._how, sums, self._division.tile_size)
        return fitted(asked, fits)

    def _warn_of_pits(self, stages: Stages, lines: ResultStore) -> None:
        if pits := status_counts(lines.pieces.load("down"))["pit"]:
            stages.warn(f"{pits:,} downslope lines end in pits; fill the DEM to let them drain.")
