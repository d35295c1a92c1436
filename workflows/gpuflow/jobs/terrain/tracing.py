"""Chunks of seeds in, lines out: on a field that fits a worker."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.jobs.terrain.seeds import Seeds
from gpuflow.jobs.terrain.statistics import merge_tallies, tally
from gpuflow.jobs.terrain.terrain import Stops, Terrain, TerrainJob, raster_output, spans
from gpuflow.runtime import (
    Accumulator,
    Arrays,
    Context,
    Load,
    Memory,
    Output,
    ResultStore,
    Setting,
    Units,
    flag_attributes,
)
from gpukernels._arithmetic import ceil_div
from gpukernels._needs import Needs
from gpukernels.device import Backend
from gpukernels.streamlines import Direction, LineStatus, Tracer, TraceSettings
from gpukernels.streamlines.lines import (
    RASTERS_BYTES_PER_CELL,
    largest_sides,
    raster_scales,
    rasters_from_sums,
)
from gpukernels.streamlines.tracer import SumsSink, memory_needed, sums_bytes

#: Turning sums into the two rasters, and then the heights that mask those and their encoding.
WRITING_BYTES_PER_CELL = RASTERS_BYTES_PER_CELL + 24

_STEPS_PER_CPU_SECOND = 80e6
_STEPS_PER_BATCH = {"cpu": 2e8, "gpu": 1e10}
_MOST_SEEDS_PER_BATCH = {"cpu": 1 << 18, "gpu": 1 << 22}
# Besides the kernels' share: two batches of seeds, the results in map units, and their encoding.
_BYTES_PER_SEED_HELD = 160
_BYTES_PER_SEED_STORED = 16
_GPU_MEMORY_SHARE = 0.5


@dataclass(frozen=True)
class Tracing:
    """What to trace.

    Attributes
    ----------
    stops
        For each direction, in order, what its lines end on.
    options
        Their direction is not used.
    tile_size
        None for the whole field at once.
    """

    terrain: Terrain
    seeds: Seeds
    stops: Mapping[Direction, Stops]
    options: TraceSettings
    sums: bool = True
    tile_size: int | None = None

    @property
    def directions(self) -> list[Direction]:
        """One for each part of a job."""
        return list(self.stops)

    @property
    def area_per_seed(self) -> float:
        """For a seed in the largest cell. The seeds share the valid cells equally."""
        dx, dy = largest_sides(self.terrain.row_sides)
        return self.terrain.n_valid / self.seeds.count * (dx * dy)

    def parameters(self) -> dict[str, Any]:
        """What tells one tracing stage from another."""
        return asdict(self.options) | {"stops": dict(self.stops), "tile_size": self.tile_size}

    def tracer(self, part: int, context: Context, sums: bool | SumsSink) -> Tracer:
        """A tracer for one direction, which closes with the task."""
        direction = self.directions[part]
        stops, terrain = self.stops[direction], self.terrain
        tracer = Tracer(
            terrain.lazy_field(stops) if self.tile_size else terrain.whole_field(stops),
            replace(self.options, direction=direction),
            sums=sums,
            tile_size=self.tile_size,
            device=context.backend,
            threads=context.threads,
            gpu_memory_share=_GPU_MEMORY_SHARE * context.gpu_share,
        )
        return context.resources.enter_context(tracer)

    def memory(self, n_seeds: int, setting: Setting, sums: bool) -> Needs:
        """What a tracer and a batch of its seeds take, on the host and on the GPU."""
        host, gpu = memory_needed(
            self.terrain.grid.shape,
            n_seeds,
            sums=sums,
            tile_size=self.tile_size,
            backend=setting.backend,
            threads=setting.threads,
        )
        host["lines"] += n_seeds * _BYTES_PER_SEED_HELD * (2 if self.tile_size else 1)
        return Needs(host, gpu)

    def raster_outputs(self) -> list[Output]:
        """``sca`` and ``mean_length``."""
        grid, n_directions = self.terrain.grid, len(self.stops)
        units = self.terrain.units
        described = {
            "sca": "specific catchment area: area per seed x line length in cell / cell area",
            "mean_length": "mean distance from the seed, weighted by line length in cell",
        }
        return [
            raster_output(name, grid, "float32", n_directions, long_name=text, units=units)
            for name, text in described.items()
        ]

    def write_rasters(
        self, result: ResultStore, part: int, block: tuple[slice, slice], sums: NDArray[np.uint64]
    ) -> None:
        """Store whole chunks of the two rasters."""
        sca_scales, mean_scale = raster_scales(self.terrain.row_sides, self.area_per_seed)
        inside = self.terrain.inside(*block)
        rasters = rasters_from_sums(sums, inside, sca_scales[block[0]], mean_scale)
        for name, values in zip(("sca", "mean_length"), rasters, strict=True):
            result.write(name, (slice(part, part + 1), *block), values[None])


class TraceJob(TerrainJob):
    """The parts are the directions, and the steps the chunks of seeds.

    Lines go straight to the store. Their sums and statistics are merged.
    """

    name = "trace"
    item = "lines"

    def __init__(self, tracing: Tracing) -> None:
        super().__init__(tracing.terrain)
        self.tracing = tracing

    def parameters(self) -> dict[str, Any]:
        return self.tracing.parameters()

    def cpu_seconds(self) -> float:
        lines = self.tracing.seeds.count * len(self.tracing.stops)
        return lines * self.terrain.steps_per_line(self.tracing.options) / _STEPS_PER_CPU_SECOND

    def outputs(self) -> Sequence[Output]:
        """The lines, and the rasters if this stage makes them."""
        seeds, units = self.tracing.seeds, self.terrain.grid.units
        n = len(self.tracing.directions)
        outputs = [
            Output.coordinate("direction", np.array(self.tracing.directions)),
            seeds.output(
                "length", "float64", n, long_name="planar length", units=self.terrain.units
            ),
            seeds.output("steps", "uint32", n, long_name="steps taken"),
            seeds.output("end", "float64", n, 2, long_name="where each line ends", units=units),
            seeds.output(
                "status", "uint8", n, long_name="why it ends", **flag_attributes(LineStatus)
            ),
        ]
        return outputs + self.tracing.raster_outputs() if self._merges_sums else outputs

    def units(self) -> Units:
        """Each direction, for each chunk of seeds."""
        groups = [range(part, part + 1) for part in range(len(self.tracing.stops))]
        return Units(groups, ceil_div(self.tracing.seeds.count, self.tracing.seeds.per_step))

    def load(self, parts: range, steps: range) -> Load:
        span = self.tracing.seeds.span(steps)
        n_seeds = span.stop - span.start
        return Load(n_seeds, n_seeds * _BYTES_PER_SEED_STORED)

    def batch_steps(self, parts: range, backend: Backend) -> int:
        """A few seconds of work."""
        seeds = _STEPS_PER_BATCH[backend] / self.terrain.steps_per_line(self.tracing.options)
        return max(1, int(min(seeds, _MOST_SEEDS_PER_BATCH[backend]) / self.tracing.seeds.per_step))

    def memory(self, parts: range, setting: Setting) -> Memory:
        """The field, the sums and a batch of lines."""
        n_seeds = setting.batch_steps * self.tracing.seeds.per_step
        host, gpu = self.tracing.memory(n_seeds, setting, self.tracing.sums)
        if not self._merges_sums:
            return Memory(host, gpu)
        host["writing rasters"] = self.terrain.band_bytes(WRITING_BYTES_PER_CELL)
        return Memory(host, gpu, sums_bytes(self.terrain.grid.shape))

    def reader(self, parts: range, context: Context) -> Callable[[range], NDArray[np.float64]]:
        """Seeds, as columns and rows."""
        seeds, grid = self.tracing.seeds, self.terrain.grid
        return lambda steps: grid.to_pixels(seeds.store.read("seeds", (seeds.span(steps),)))

    def start(self, parts: range, context: Context) -> Accumulator:
        return LineWriter(self.tracing, parts.start, context, self.tracing.sums)

    def merge(self, earlier: Arrays, later: Arrays) -> Arrays:
        """Sums are integers, so they add in any order."""
        sums = {"sums": earlier["sums"] + later["sums"]} if self._merges_sums else {}
        return merge_tallies(earlier, later) | sums

    def write(self, part: int, arrays: Arrays, result: ResultStore) -> None:
        """The rasters; and the rest as a piece, named by the direction."""
        if self._merges_sums:
            rows, cols = self.terrain.grid.shape
            for band in spans(rows):
                block = band, slice(0, cols)
                self.tracing.write_rasters(result, part, block, arrays["sums"][band])
        rest = {name: values for name, values in arrays.items() if name != "sums"}
        result.pieces.save(self.tracing.directions[part], rest)

    @property
    def _merges_sums(self) -> bool:
        return self.tracing.sums and self.tracing.tile_size is None


class LineWriter:
    """The accumulator of a `TraceJob`."""

    def __init__(
        self, tracing: Tracing, part: int, context: Context, sums: bool | SumsSink
    ) -> None:
        self._tracing, self._part, self._result = tracing, part, context.result
        self._tracer = tracing.tracer(part, context, sums)
        self._keeps_sums = sums is True
        self._pixel = float(tracing.terrain.row_sides.max())
        self._statistics = tally(None, self._pixel)

    def add(self, steps: range, batch: NDArray[np.float64]) -> None:
        """Trace some chunks of seeds, and store their lines."""
        span = self._tracing.seeds.span(steps)
        lines = self._tracer.trace(batch, span.start)
        self._statistics = merge_tallies(self._statistics, tally(lines, self._pixel))
        end = self._tracing.terrain.grid.to_map(lines.end)
        columns = {"length": lines.length, "steps": lines.steps, "end": end, "status": lines.status}
        for name, values in columns.items():
            self._result.write(name, (slice(self._part, self._part + 1), span), values[None])

    def snapshot(self) -> Sequence[Arrays]:
        """The statistics and sums so far."""
        return [self._statistics | ({"sums": self._tracer.sums()} if self._keeps_sums else {})]
