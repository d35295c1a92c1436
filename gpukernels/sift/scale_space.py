"""The method's constants and the layout of the Gaussian pyramid, shared by both back ends."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, prod, sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpukernels._arithmetic import ceil_div

SIGMA = 1.6
SCALES = 3
LEVELS = SCALES + 3
BORDER = 5
MAX_MOVES = 5
#: A peak midway between samples sends the fit round in circles. It then settles on the sample with
#: the least offset, if that is below this.
NEARLY_SETTLED = 0.6
ORIENTATION_BINS = 36
MAX_ANGLES = ORIENTATION_BINS // 2
DESCRIPTOR_LENGTH = 128
MAX_RADIUS = 13

#: A refined extremum, in the pixels of its octave. `cell` is the index in the pyramid of the
#: sample it settled on, which identifies it and breaks ties in sorting.
EXTREMUM = np.dtype(
    [
        ("cell", "i8"),
        *((name, "f4") for name in ("x", "y", "sigma", "response")),
        *((name, "i4") for name in ("octave", "level")),
    ]
)

_CAMERA_BLUR = 0.5
_SMALLEST_SIDE = 13
# Fine, dense texture has about one keypoint in 150 pixels.
_PIXELS_PER_KEYPOINT = 128


class Buffer(NamedTuple):
    """An array that a plan allocates. Memory estimates add up the same lists as allocation uses."""

    shape: tuple[int, ...]
    dtype: DTypeLike

    @property
    def nbytes(self) -> int:
        """Its size."""
        return prod(self.shape) * np.dtype(self.dtype).itemsize


class Octave(NamedTuple):
    """`LEVELS` planes of `height` rows, `pitch` floats apart, from `offset` in the pyramid."""

    offset: int
    height: int
    width: int
    pitch: int

    @property
    def plane(self) -> int:
        """Floats from one level to the next."""
        return self.height * self.pitch


@dataclass(frozen=True)
class Settings:
    """All that a plan fixes, already validated. `value_range` is None for percentiles."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    upsample: bool
    root_sift: bool
    max_keypoints: int | None
    value_range: tuple[float, float] | None
    contrast_threshold: float
    edge_threshold: float
    batch_size: int
    capacity: int | None

    @property
    def zoom(self) -> int:
        """Pixels of the first octave per input pixel."""
        return 2 if self.upsample else 1

    @property
    def min_peak(self) -> float:
        """The weakest difference of Gaussians to keep, in grey levels."""
        return 255 * self.contrast_threshold / SCALES

    @property
    def max_curvature(self) -> float:
        """The limit on trace squared over determinant of the spatial Hessian."""
        return (self.edge_threshold + 1) ** 2 / self.edge_threshold

    @property
    def first_capacity(self) -> int:
        """Keypoints per frame that there is room for at first."""
        pixels = prod(self.shape[:2]) * self.zoom**2
        return self.capacity or max(64, pixels // _PIXELS_PER_KEYPOINT)

    @cached_property
    def octaves(self) -> tuple[Octave, ...]:
        """The octaves, largest first. A tiny frame has none."""
        height, width = (side * self.zoom for side in self.shape[:2])
        octaves, offset = [], 0
        while min(height, width) >= _SMALLEST_SIDE:
            # Room for whole vectors, and an odd number of cache lines: with a power of two, the
            # rows under a vertical blur would all compete for one cache set.
            octaves.append(Octave(offset, height, width, ceil_div(width, 32) * 32 + 16))
            offset += LEVELS * octaves[-1].plane
            height, width = height // 2, width // 2
        return tuple(octaves)

    @property
    def pyramid_size(self) -> int:
        """Floats in one frame's pyramid."""
        return sum(LEVELS * octave.plane for octave in self.octaves)

    def taps(self) -> list[NDArray[np.float32]]:
        """For each level, the taps that make it from the one before, from the centre outwards."""
        sigmas = SIGMA * 2 ** (np.arange(LEVELS) / SCALES)
        first = sqrt(SIGMA**2 - (_CAMERA_BLUR * self.zoom) ** 2)
        return [half_gaussian(step) for step in (first, *np.sqrt(np.diff(sigmas**2)))]


def half_gaussian(sigma: float) -> NDArray[np.float32]:
    """The centre and one side of a Gaussian that reaches four sigma and sums to 1."""
    taps = np.exp(-0.5 * (np.arange(ceil(8 * sigma + 1) // 2 + 1) / sigma) ** 2)
    return np.asarray(taps / (2 * taps.sum() - taps[0]), np.float32)
