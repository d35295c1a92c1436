"""Jobs whose steps each write their own output, so that nothing is merged."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpuflow.io.result import ResultStore
from gpuflow.runtime.api.frames import FrameJob
from gpuflow.runtime.api.job import Accumulator, Arrays, Context, Job, Load, Units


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
