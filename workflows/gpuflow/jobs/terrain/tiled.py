"""Tracing on a field that does not fit a worker, and the choice between the two ways.

A task follows its own seeds from tile to tile, so no task waits for another. The sums that it
leaves behind are sparse, since lines merge. They are saved as pieces, sorted by the chunk of the
rasters that they belong to, and a second stage adds up each chunk.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.jobs.terrain.seeds import MOST_SEEDS_PER_CHUNK, STEPS_WANTED
from gpuflow.jobs.terrain.terrain import CHUNK, TerrainJob, spans
from gpuflow.jobs.terrain.tracing import (
    WRITING_BYTES_PER_CELL,
    LineWriter,
    TraceJob,
    Tracing,
)
from gpuflow.runtime import (
    PENDING,
    Accumulator,
    Arrays,
    Context,
    Job,
    MapJob,
    Memory,
    Output,
    ResultStore,
    Setting,
)
from gpukernels.device import Backend
from gpukernels.streamlines.layout import LARGEST_WINDOW
from gpukernels.streamlines.lines import SUMS_BYTES_PER_CELL

_TILE_SIZES = (8192, 4096, 2048, 1024, 512, 256)
_CELLS_PER_SEED = 16
# A row of a piece: a cell's number within its chunk, and its two sums.
_ENTRY_BYTES = 24
_ENTRIES_PER_PIECE = 1 << 20
# Entries are collected, joined and written; and later read and made an array.
_COPIES_TO_SAVE, _COPIES_TO_LOAD = 3, 2


def fitted(tracing: Tracing, fits: Callable[[Job], bool]) -> Tracing:
    """`tracing` in the tiles that it names; else whole if that fits, or in the largest that do."""
    if tracing.tile_size:
        return _in_tiles(tracing, tracing.tile_size)
    if max(tracing.terrain.grid.shape) <= LARGEST_WINDOW and fits(TraceJob(tracing)):
        return tracing
    tiled = [_in_tiles(tracing, size) for size in _TILE_SIZES]
    return next((choice for choice in tiled if fits(trace_job(choice))), tiled[-1])


def _in_tiles(tracing: Tracing, size: int) -> Tracing:
    """Every step builds its tiles anew, so steps are long: their lines weigh as much as a tile."""
    seeds = tracing.seeds
    wanted = min(size**2 // _CELLS_PER_SEED, seeds.count // STEPS_WANTED, MOST_SEEDS_PER_CHUNK)
    seeds = replace(seeds, chunks_per_step=max(1, wanted // seeds.chunk))
    return replace(tracing, seeds=seeds, tile_size=size)


def trace_job(tracing: Tracing) -> TraceJob:
    """The job that traces."""
    return TiledTraceJob(tracing) if tracing.tile_size and tracing.sums else TraceJob(tracing)


def outline_tracing(tracing: Tracing) -> list[Job]:
    """The stages of `conduct_tracing`."""
    job = trace_job(tracing)
    return [job, GatherJob(tracing, PENDING)] if isinstance(job, TiledTraceJob) else [job]


def conduct_tracing(
    tracing: Tracing, run: Callable[[Job], ResultStore]
) -> tuple[ResultStore, ResultStore]:
    """Run the stages with `run`. Returns the stores of the lines and of the rasters."""
    job = trace_job(tracing)
    lines = run(job)
    rasters = run(GatherJob(tracing, lines)) if isinstance(job, TiledTraceJob) else lines
    return lines, rasters


class TiledTraceJob(TraceJob):
    """In place of sums it merges ``index``: the step, piece and chunk of all that was saved."""

    def batch_steps(self, parts: range, backend: Backend) -> int:
        """A piece must hold one step alone, or a retry in other batches would count twice."""
        return 1

    def memory(self, parts: range, setting: Setting) -> Memory:
        """Also the piece that is being collected."""
        needs = super().memory(parts, setting)
        piece = _COPIES_TO_SAVE * (_ENTRIES_PER_PIECE + CHUNK**2) * _ENTRY_BYTES
        return replace(needs, host={**needs.host, "sums to save": piece})

    def start(self, parts: range, context: Context) -> Accumulator:
        return _SpillingWriter(self.tracing, parts.start, context)

    def merge(self, earlier: Arrays, later: Arrays) -> Arrays:
        index = np.concatenate([earlier["index"], later["index"]])
        return {**super().merge(earlier, later), "index": index}


class _SpillingWriter(LineWriter):
    def __init__(self, tracing: Tracing, part: int, context: Context) -> None:
        super().__init__(tracing, part, context, self._collect)
        self._across = len(spans(tracing.terrain.grid.shape[1]))
        self._index = [np.empty((0, 3), np.int64)]
        self._entries: dict[int, list[NDArray[np.uint64]]] = defaultdict(list)
        self._n_entries = self._step = self._piece = 0

    def add(self, steps: range, batch: NDArray[np.float64]) -> None:
        self._step, self._piece = steps.start, 0
        super().add(steps, batch)
        self._save()

    def snapshot(self) -> Sequence[Arrays]:
        return [{**super().snapshot()[0], "index": np.concatenate(self._index)}]

    def _collect(self, top: int, left: int, sums: NDArray[np.uint64]) -> None:
        rows = range(top // CHUNK * CHUNK, top + sums.shape[0], CHUNK)
        cols = range(left // CHUNK * CHUNK, left + sums.shape[1], CHUNK)
        for row, col in product(rows, cols):
            first_row, first_col = max(row, top), max(col, left)
            part = sums[first_row - top : row + CHUNK - top, first_col - left : col + CHUNK - left]
            i, j = np.nonzero(part[..., 0])
            if len(i):
                cells = ((i + first_row - row) * CHUNK + j + first_col - col).astype(np.uint64)
                chunk = row // CHUNK * self._across + col // CHUNK
                self._entries[chunk].append(np.column_stack([cells, part[i, j]]))
                self._n_entries += len(i)
            if self._n_entries >= _ENTRIES_PER_PIECE:
                self._save()

    def _save(self) -> None:
        if self._entries:
            arrays = {str(chunk): np.concatenate(found) for chunk, found in self._entries.items()}
            self._result.pieces.save(_piece_name(self._part, self._step, self._piece), arrays)
            self._index.append(np.array([(self._step, self._piece, c) for c in self._entries]))
            self._entries.clear()
            self._n_entries, self._piece = 0, self._piece + 1


class GatherJob(TerrainJob, MapJob):
    """Adds up the pieces of a `TiledTraceJob`. Each step is one chunk of one direction."""

    name = "gather sums"
    item = "chunks"
    uses_gpu = False

    def __init__(self, tracing: Tracing, traced: ResultStore) -> None:
        super().__init__(tracing.terrain)
        self._tracing, self._pieces = tracing, traced.pieces
        self._rows, self._cols = map(spans, tracing.terrain.grid.shape)
        self._n_chunks = len(self._rows) * len(self._cols)
        self.n_steps = len(tracing.stops) * self._n_chunks

    def outputs(self) -> Sequence[Output]:
        return self._tracing.raster_outputs()

    def memory(self, parts: range, setting: Setting) -> Memory:
        chunk = CHUNK**2 * (SUMS_BYTES_PER_CELL + WRITING_BYTES_PER_CELL)
        piece = _COPIES_TO_LOAD * _ENTRIES_PER_PIECE * _ENTRY_BYTES
        return Memory({"a chunk": chunk, "a piece": piece})

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        """Each step reads just its own arrays of the pieces."""
        indexes = [self._pieces.load(direction)["index"] for direction in self._tracing.directions]

        def gather(steps: range, batch: None) -> None:
            part, chunk = divmod(steps.start, self._n_chunks)
            sums = self._add_up(part, chunk, indexes[part])
            down, across = divmod(chunk, len(self._cols))
            rows, cols = self._rows[down], self._cols[across]
            on_raster = sums[: rows.stop - rows.start, : cols.stop - cols.start]
            self._tracing.write_rasters(context.result, part, (rows, cols), on_raster)

        return gather

    def _add_up(self, part: int, chunk: int, index: NDArray[np.int64]) -> NDArray[np.uint64]:
        name = str(chunk)
        sums = np.zeros((CHUNK * CHUNK, 2), np.uint64)
        steps, pieces, chunks = index.T
        for step, piece in zip(steps[chunks == chunk], pieces[chunks == chunk], strict=True):
            entries = self._pieces.load(_piece_name(part, step, piece), name.__eq__)[name]
            cells, lengths, moments = entries.T
            np.add.at(sums[:, 0], cells, lengths)
            np.add.at(sums[:, 1], cells, moments)
        return sums.reshape(CHUNK, CHUNK, 2)


def _piece_name(part: int, step: int, piece: int) -> str:
    return f"sums-{part}-{step}-{piece}"
