"""Jobs whose steps each write their own output, so that nothing is merged."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpuflow.io.result import Output, ResultStore
from gpuflow.io.source import Region
from gpuflow.runtime.api.frames import FrameJob
from gpuflow.runtime.api.job import (
    Accumulator,
    Arrays,
    Context,
    Job,
    Load,
    Share,
    Units,
    matching_chunk,
)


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

    def units_behind(self, output: Output, chunk: Region) -> Share:
        """The step with the chunk's number."""
        steps = range(self.units().n_steps)
        parts = range(self.units().groups[-1].stop)
        return Share(parts, matching_chunk(output, chunk, steps))

    def steps_behind(self, piece: str) -> range:
        """The step whose number ends the piece's name."""
        steps, number = range(self.units().n_steps), piece.rpartition("-")[2]
        return (number.isdecimal() and steps[int(number) :][:1]) or steps


class FrameMap(FrameJob, MapJob):
    """A `MapJob` over runs of frames. Chunk its outputs by `step_frames`, or by a divisor."""

    def units_behind(self, output: Output, chunk: Region) -> Share:
        """The bands over the chunk's pixels, for the steps over its frames."""
        parts, steps = super().units_behind(output, chunk)
        if output.shape[:1] == self.source.shape[:1]:
            return Share(parts, self.steps_over(chunk[0]))
        return Share(parts, matching_chunk(output, chunk, steps))


@dataclass
class _Passing:
    mapper: Callable[[range, Any], None]
    n_parts: int

    def add(self, steps: range, batch: Any) -> None:
        self.mapper(steps, batch)

    def snapshot(self) -> list[Arrays]:
        return [{} for _ in range(self.n_parts)]
