"""Storing what a function gives for each frame, in chunks that are worth a file."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.source import Region, Source
from gpuflow.jobs.frames.blocks import COPIES_WHILE_WRITING, BlocksJob
from gpuflow.jobs.frames.code import Code, Entry
from gpuflow.runtime import Arrays, Context, Memory, Output, ResultStore, Setting
from gpuflow.runtime.api.job import Share
from gpukernels.device.arrays import Array, to_host

_SMALL_CHUNK_BYTES = 1 << 20
# For the plan: the tasks of a short job on a large cluster, and the input of each further one.
_USUAL_TASKS, _BYTES_PER_TASK = 128, 4 << 30


class MapFramesJob(BlocksJob):
    """A chunk holds the entries of as many blocks as fill about a megabyte.

    A task writes the chunks that lie within its steps. Its share of the chunk at either end goes
    into its partial, under ``FIRST FRAME/name``, and those chunks are written last.
    """

    def __init__(
        self, source: Source, code: Code, entries: Mapping[str, Entry], gathers: bool = True
    ) -> None:
        super().__init__(source, code, entries)
        self.chunk_frames = {}
        for name, entry in entries.items():
            fitting = _SMALL_CHUNK_BYTES // max(1, self.step_frames * entry.nbytes)
            blocks = max(1, min(fitting, self.units().n_steps)) if gathers else 1
            self.chunk_frames[name] = blocks * self.step_frames

    def outputs(self) -> Sequence[Output]:
        n_frames = self.source.shape[0]
        return [
            Output.per_frame(name, e.dtype, n_frames, self.chunk_frames[name], self._axes(name))
            for name, e in self._entries.items()
        ]

    def memory(self, parts: range, setting: Setting) -> Memory:
        """A block's output with its copies while it is written, and the chunks that tasks share."""
        sizes = {name: entry.nbytes for name, entry in self._entries.items()}
        gathered = [name for name in sizes if self.chunk_frames[name] > self.step_frames]
        chunks = sum(self.chunk_frames[name] * sizes[name] for name in gathered)
        shared = min(
            chunks * (_USUAL_TASKS + self.source.nbytes // _BYTES_PER_TASK),
            sum(self.source.shape[0] * sizes[name] for name in gathered),
        )
        writing = COPIES_WHILE_WRITING * (self.step_frames * self._entry_bytes + chunks)
        memory = self._memory(parts, setting, writing + shared)
        return Memory(memory.host, memory.gpu, partial=2 * chunks)

    def start(self, parts: range, context: Context) -> "_Gathering":
        return _Gathering(self, context)

    def merge(self, earlier: Arrays, later: Arrays) -> Arrays:
        return {**earlier, **later}

    def write(self, part: int, arrays: Arrays, result: ResultStore) -> None:
        chunks: defaultdict[tuple[str, int], dict[int, NDArray[Any]]] = defaultdict(dict)
        for key, values in arrays.items():
            first, _, name = key.partition("/")
            chunks[name, int(first) // self.chunk_frames[name]][int(first)] = values
        for (name, _), shares in chunks.items():
            values = np.concatenate([shares[start] for start in sorted(shares)])
            result.write(name, (slice(min(shares), min(shares) + len(values)),), values, copy=False)

    def units_behind(self, output: Output, chunk: Region) -> Share:
        return Share(range(1), self.steps_over(chunk[0]))


class _Gathering:
    def __init__(self, job: MapFramesJob, context: Context) -> None:
        self._job, self._context = job, context
        self._ends: dict[str, NDArray[Any]] = {}
        self._open: dict[str, tuple[int, list[NDArray[Any]]]] = {}

    def add(self, steps: range, batch: Array) -> None:
        for step, outcome in self._job.outcomes(steps, batch, self._context):
            for name, values in outcome.items():
                self._put(name, step * self._job.step_frames, values)

    def snapshot(self) -> list[Arrays]:
        waiting = self._open.items()
        return [self._ends | {f"{at}/{name}": np.concatenate(v) for name, (at, v) in waiting}]

    def _put(self, name: str, first: int, values: Array) -> None:
        length, stop = self._job.chunk_frames[name], first + len(values)
        if length == self._job.step_frames:
            self._context.result.write(name, (slice(first, stop),), values)
            return
        start, blocks = self._open.setdefault(name, (first, []))
        blocks.append(np.array(to_host(values)))  # A view of the block would be overwritten.
        if stop % length == 0 or stop == self._job.source.shape[0]:
            del self._open[name]
            if start % length:
                self._ends[f"{start}/{name}"] = np.concatenate(blocks)
            else:
                region = (slice(start, stop),)
                self._context.result.write(name, region, np.concatenate(blocks), copy=False)
