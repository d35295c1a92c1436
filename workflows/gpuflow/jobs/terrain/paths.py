"""Retrace some of the lines, and keep every step of them."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.jobs.terrain.seeds import take
from gpuflow.jobs.terrain.terrain import TerrainJob, spans
from gpuflow.jobs.terrain.tracing import Tracing
from gpuflow.runtime import (
    Arrays,
    Concatenation,
    Context,
    Load,
    MapJob,
    Memory,
    Output,
    ResultStore,
    Setting,
    Stages,
)
from gpukernels.streamlines import Tracer
from gpukernels.streamlines.paths import BYTES_PER_STEP
from gpukernels.streamlines.seeds import bytes_to_choose, choose

#: The client holds a few numbers for each kept line.
MOST_PATHS = 20_000_000

_STEPS_PER_PIECE = 1 << 24
_DELTAS_PER_CHUNK = 1 << 20
# A whole chunk of seeds is decoded to take some of them.
_BYTES_PER_SEED_READ = 64


class PathsJob(TerrainJob, MapJob):
    """Each step saves a piece with the paths of some seeds in one direction.

    Parameters
    ----------
    lines
        Where the lines' steps are stored.
    most_steps
        Those of the longest line.
    """

    name = "paths"
    item = "lines"

    def __init__(self, tracing: Tracing, lines: ResultStore, count: int, most_steps: int) -> None:
        super().__init__(tracing.terrain)
        self._tracing, self._lines, self._count = tracing, lines, count
        self._most_steps = max(1, most_steps)
        self._groups = spans(count, max(1, _STEPS_PER_PIECE // self._most_steps))
        self.n_steps = len(tracing.stops) * len(self._groups)

    def load(self, parts: range, steps: range) -> Load:
        return Load(self._count * len(steps) / len(self._groups), 0)

    def memory(self, parts: range, setting: Setting) -> Memory:
        """The field and one piece."""
        n_lines = self._groups[0].stop
        host, gpu = self._tracing.memory(n_lines, setting, sums=False)
        paths = n_lines * self._most_steps * BYTES_PER_STEP
        host["paths"] = 2 * paths  # as traced, and as saved
        seeds = self._tracing.seeds
        reading = seeds.chunk * _BYTES_PER_SEED_READ
        host["choosing seeds"] = reading + bytes_to_choose(seeds.count, self._count)
        if setting.backend == "gpu":
            gpu["paths"] = paths
        return Memory(host, gpu)

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        """Steps come in order, so a task changes direction once at most."""
        seeds, grid = self._tracing.seeds, self.terrain.grid
        held = context.resources.enter_context(ExitStack())
        tracers: dict[int, Tracer] = {}

        def retrace(steps: range, batch: None) -> None:
            part, group = divmod(steps.start, len(self._groups))
            if part not in tracers:
                held.close()
                tracers[part] = self._tracing.tracer(part, replace(context, resources=held), False)
            kept = self._kept[self._groups[group]]
            points = take(lambda span: seeds.store.read("seeds", (span,)), kept, seeds.chunk)
            n_steps = take(partial(self._read_steps, part), kept, seeds.chunk)
            paths = tracers[part].paths(grid.to_pixels(points), kept, n_steps)
            piece: Arrays = {"path_deltas": paths.deltas, "start": paths.start, "steps": n_steps}
            context.result.pieces.save(str(steps.start), piece)

        return retrace

    def conduct_with(self, stages: Stages) -> None:
        """Run this job, and join its pieces in the result."""
        pieces, grid = stages.scratch(self).pieces, self.terrain.grid
        self.terrain.release()
        found = [pieces.load(str(i), {"start", "steps"}.__contains__) for i in range(self.n_steps)]
        lengths = {str(i): int(piece["steps"].sum()) for i, piece in enumerate(found)}
        ends = np.cumsum(np.concatenate([[0], *(piece["steps"] for piece in found)]))
        firsts = range(0, len(ends) - 1, self._count)
        offsets = np.stack([ends[first : first + self._count + 1] for first in firsts])
        start = grid.to_map(np.concatenate([p["start"] for p in found[: len(self._groups)]]))
        stages.store(
            Output.of("path_seed", ("path",), self._kept, long_name="index of the seed"),
            Output.of("path_start", ("path", "xy"), start, units=grid.units),
            Output.of("path_offsets", ("direction", "path_bound"), offsets),
        )
        n_deltas = int(ends[-1])
        shape, chunks = (n_deltas, 2), (min(n_deltas, _DELTAS_PER_CHUNK), 2)
        attrs = {"long_name": "each step along columns and rows, in 1/128 pixel"}
        deltas = Output("path_deltas", ("path_step", "xy"), shape, "int8", chunks, attrs)
        stages.compute(Concatenation(self.source, pieces, lengths, [deltas]))

    @cached_property
    def _kept(self) -> NDArray[np.int64]:
        return choose(self._tracing.seeds.count, self._count, self._tracing.options.rng_seed)

    def _read_steps(self, part: int, span: slice) -> NDArray[Any]:
        steps: NDArray[Any] = self._lines.read("steps", (slice(part, part + 1), span))[0]
        return steps
