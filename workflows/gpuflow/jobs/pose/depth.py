"""Raw depth frames as heights above the floor."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from gpuflow.io.source import CHUNK_BYTES, Region, Source
from gpukernels.device.arrays import HostArray

Fetch = Callable[[Region], HostArray]


@dataclass(frozen=True)
class Conversion:
    """How stored frames become float32 in mm, with NaN where missing.

    Attributes
    ----------
    floor
        The distance of the floor in mm, if the frames are distances that must become heights.
    mask
        True where pixels are valid.
    invalid_value
        The source's own mark of lost data.
    """

    unit: float = 1.0
    floor: HostArray | None = None
    mask: HostArray | None = None
    invalid_value: float | None = None

    def __call__(self, frames: HostArray) -> HostArray:
        """Convert one frame or a stack."""
        with np.errstate(over="ignore"):
            values: HostArray = np.multiply(frames, self.unit, dtype=np.float32)
        if self.floor is not None:
            np.subtract(self.floor, values, out=values)
            np.copyto(values, np.nan, where=frames == 0)
        if self.invalid_value is not None:
            values[frames == self.invalid_value] = np.nan
        if self.mask is not None:
            np.copyto(values, np.nan, where=~self.mask)
        return values

    def stream(
        self, source: Source, frames: range, fetch: Fetch | None = None
    ) -> Iterator[HostArray]:
        """Converted frames, one at a time. `fetch` stands in for the source's own."""
        for run in runs(source, frames):
            yield from map(self, (fetch or source.fetch)((slice(run.start, run.stop),)))


def run_length(source: Source) -> int:
    """How many frames to read at once: a chunk, unless that is huge."""
    frame_bytes = source.shape[1] * source.shape[2] * source.dtype.itemsize
    return max(1, min(source.chunks[0], 4 * CHUNK_BYTES // frame_bytes))


def runs(source: Source, frames: range) -> list[range]:
    """`frames`, cut at the multiples of `run_length`."""
    length = run_length(source)
    starts = range(frames.start - frames.start % length, frames.stop, length)
    return [range(max(at, frames.start), min(at + length, frames.stop)) for at in starts]
