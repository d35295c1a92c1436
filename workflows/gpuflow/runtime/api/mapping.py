"""Jobs whose steps each write their own output, so that nothing is merged."""

from abc import abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from gpuflow.io.pieces import Pieces
from gpuflow.io.result import Output, ResultStore
from gpuflow.io.source import Source, Stamp
from gpuflow.runtime.api.frames import FrameJob
from gpuflow.runtime.api.job import Accumulator, Arrays, Context, Job, Load, Memory, Setting, Units


class MapJob(Job):
    """Independent steps that write to ``context.result``, each to chunks or pieces of its own.

    Attributes
    ----------
    n_steps
        How many there are. One step puts work that cannot be split on a worker.
    """

    n_steps: int

    @abstractmethod
    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        """A function that takes steps and what `reader` gave for them, and writes their output.

        It gets one step at a time unless `batch_steps` says otherwise.
        """

    def units(self) -> Units:
        """The steps."""
        return Units([range(1)], self.n_steps)

    def load(self, parts: range, steps: range) -> Load:
        """Each step is one item."""
        return Load(len(steps), 0)

    def reader(self, parts: range, context: Context) -> Callable[[range], Any]:
        """Nothing is read ahead."""
        return lambda steps: None

    def start(self, parts: range, context: Context) -> Accumulator:
        """Batches go straight to the mapper."""
        return _Passing(self.mapper(parts, context), len(parts))

    def merge(self, earlier: Arrays, later: Arrays) -> Arrays:
        """There is nothing to merge."""
        return {}

    def write(self, part: int, arrays: Arrays, result: ResultStore) -> None:
        """There is nothing left to write."""


class FrameMap(FrameJob, MapJob):
    """A `MapJob` over runs of frames. Chunk its outputs by `step_frames`, or by a divisor."""


@dataclass
class _Passing:
    mapper: Callable[[range, Any], None]
    n_parts: int

    def add(self, steps: range, batch: Any) -> None:
        self.mapper(steps, batch)

    def snapshot(self) -> list[Arrays]:
        return [{} for _ in range(self.n_parts)]


class Concatenation(MapJob):
    """Joins the ragged pieces of an earlier stage into flat columns.

    Parameters
    ----------
    lengths
        The name and the number of rows of each piece, in order. Empty ones need not exist.
    columns
        Each is filled from the pieces' arrays of its name. They share their first dimension,
        which is as long as all the pieces, and its chunk length.
    """

    name = "concatenate"
    item = "chunks"
    uses_gpu = False

    def __init__(
        self, source: Source, pieces: Pieces, lengths: Mapping[str, int], columns: Sequence[Output]
    ) -> None:
        self.source, self._pieces, self._columns = source, pieces, columns
        self._names = [name for name, length in lengths.items() if length]
        self._starts = [0, *accumulate(int(lengths[name]) for name in self._names)]
        self._chunk = max(1, columns[0].chunks[0])
        layouts = {(column.shape[0], max(1, column.chunks[0])) for column in columns}
        if layouts != {(self._starts[-1], self._chunk)}:
            raise ValueError(f"Columns need {self._starts[-1]} rows and one chunk length.")
        self.n_steps = -(-self._starts[-1] // self._chunk)

    def parameters(self) -> dict[str, Any]:
        """The earlier stage decides everything."""
        return {}

    def cpu_seconds(self) -> float:
        """Copying is cheap."""
        return 0.0

    def outputs(self) -> Sequence[Output]:
        """The columns."""
        return self._columns

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        """No input is read."""
        return ()

    def memory(self, parts: range, setting: Setting) -> Memory:
        """The longest piece, and a chunk with its copies while it is encoded."""
        row = sum(prod(c.shape[1:]) * np.dtype(c.dtype).itemsize for c in self._columns)
        longest = int(np.diff(self._starts).max(initial=0))
        return Memory({"a piece": 2 * longest * row, "writing": 4 * self._chunk * row})

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        """Fill one chunk of every column from the pieces that overlap it."""
        names = {column.name for column in self._columns}

        def fill(steps: range, batch: None) -> None:
            start = steps.start * self._chunk
            stop = min(steps.stop * self._chunk, self._starts[-1])
            chunk = {c.name: np.empty((stop - start, *c.shape[1:]), c.dtype) for c in self._columns}
            for i in range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop)):
                first = self._starts[i]
                low, high = max(start, first), min(stop, self._starts[i + 1])
                piece = self._pieces.load(self._names[i], names.__contains__)
                for name, values in chunk.items():
                    values[low - start : high - start] = piece[name][low - first : high - first]
            for name, values in chunk.items():
                context.result.write(name, (slice(start, stop),), values)

        return fill
