"""Raw depth frames as heights above the floor."""

from dataclasses import dataclass
from math import prod

import numpy as np

from gpuflow.io.source import CHUNK_BYTES, Source
from gpukernels.device.arrays import HostArray

_MOST_BYTES_PER_READ = 4 * CHUNK_BYTES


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


def converted_bytes(source: Source, n_frames: int) -> int:
    """The memory for some frames as stored, as float32, and as a mask of what is missing."""
    return n_frames * prod(source.shape[1:]) * (source.dtype.itemsize + 4 + 1)


def most_frames_per_read(source: Source) -> int:
    """A chunk that has more is read in several runs."""
    return max(1, _MOST_BYTES_PER_READ // source.frame_nbytes)
