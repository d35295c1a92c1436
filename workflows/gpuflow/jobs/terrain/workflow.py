"""What the workflows that trace share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gpuflow.io.source import Source
from gpuflow.jobs.terrain.elevation import Preparation
from gpuflow.jobs.terrain.seeds import MOST_SEEDS_PER_CHUNK, Seeds
from gpuflow.jobs.terrain.statistics import status_counts
from gpuflow.jobs.terrain.terrain import Stops, Terrain
from gpuflow.jobs.terrain.tiled import fitted
from gpuflow.jobs.terrain.tracing import Tracing
from gpuflow.runtime import Job, ResultStore, Stages, Workflow
from gpukernels._checks import whole_number
from gpukernels.streamlines import Direction, TraceSettings
from gpukernels.streamlines.layout import LARGEST_WINDOW
from gpukernels.streamlines.seeds import MOST_DENSITY

_SMALLEST_TILE = 8
# Results without this key had lines that zigzag, on flats that the fill had tilted.
_METHOD = 2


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
        return self._preparation.parameters() | {
            "method": _METHOD,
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
        stops: Mapping[Direction, Stops],
        fits: Callable[[Job], bool],
        sums: bool = True,
        how: TraceSettings | None = None,
    ) -> Tracing:
        asked = Tracing(terrain, seeds, stops, how or self._how, sums, self._division.tile_size)
        return fitted(asked, fits)

    def _warn_of_dead_ends(self, stages: Stages, terrain: Terrain, lines: ResultStore) -> None:
        ends, gaps = status_counts(lines.pieces.load("down")), terrain.gaps
        if pits := ends["pit"]:
            stages.warn(f"{pits:,} downslope lines end in pits; fill the DEM to let them drain.")
        if gaps.hollows and ends["nodata"]:
            remedy = "raise --max-void" if terrain.is_filled else "fill the DEM"
            stages.warn(
                f"{ends['nodata']:,} of {ends['lines']:,} downslope lines end at nodata, which "
                f"includes voids inside the DEM ({gaps.hollows:,}, of {gaps.hollow_cells:,} cells "
                f"in all); {remedy} to let water cross them."
            )
