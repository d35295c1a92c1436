"""Operations on one float32 plane, in which NaN marks the pixels that do not count."""

from math import isqrt
from typing import Any, NamedTuple

import numpy as np

from gpukernels.correlation.geometry import (
    B_SPLINE,
    CATMULL_ROM,
    Floats,
    on_level,
    translation,
)
from gpukernels.correlation.numba_kernels import backgrounds, planes
from gpukernels.correlation.numba_kernels.resampling import resample
from gpukernels.device.arrays import HostArray

#: A blur leans to one side at an edge, which would pass for a shift.
LEAST_BLUR_WEIGHT = 0.7
NO_FIELD = np.empty((0, 0, 2), np.float32)
_RGB_WEIGHTS = (0.299, 0.587, 0.114)
_SAMPLES_FOR_SCALE = 1 << 12
# Where nearly all pixels are equal, the spread is this many standard deviations.
_DEVIATIONS_IN_A_SPREAD = 6
# So that sums of squares fit in float32.
_FARTHEST_SPREADS = 1e12
_RIM = 2
_FINE_CELL, _WIDE_CELL = 4, 8


class Cleaned(NamedTuple):
    """A frame as ``(value - centre) / spread``. A blank one has no spread."""

    plane: HostArray
    centre: float
    spread: float


def clean(frame: HostArray, ground: HostArray | None) -> Cleaned:
    """Grey, less `ground`, scaled and without hot pixels."""
    with np.errstate(all="ignore"):
        grey = _grey(frame)
        if frame.dtype.kind == "f":
            grey[np.isinf(grey)] = np.nan
        if ground is not None:
            grey -= ground
        centre, spread = _centre_and_spread(grey)
        padded = np.full((grey.shape[0] + 2, grey.shape[1] + 2), np.nan, np.float32)
        grey -= centre
        grey /= spread
        np.clip(grey, -_FARTHEST_SPREADS, _FARTHEST_SPREADS, out=padded[1:-1, 1:-1])
    plane = np.empty(grey.shape, np.float32)
    planes.despike(padded, plane)
    return Cleaned(plane, centre, spread)


def halved(plane: HostArray) -> HostArray:
    """The next level."""
    out = np.empty((plane.shape[0] // 2, plane.shape[1] // 2), np.float32)
    planes.halve(plane, out)
    return out


def blurred(
    plane: HostArray, taps: HostArray = backgrounds.BINOMIAL, least: float = 0.0
) -> HostArray:
    """NaN where the pixels that count have no more than the weight `least`."""
    out = np.empty_like(plane)
    planes.blur(plane, taps, least, np.zeros((2, plane.shape[1] + 4), np.float32), out)
    return out


def fine_detail(plane: HostArray) -> HostArray:
    """What a blur takes away. It is NaN beside an edge or a hole."""
    return plane - blurred(plane, least=0.99)


def ratio(totals: HostArray, counts: HostArray) -> HostArray:
    """0 where there is nothing."""
    return np.divide(totals, counts, out=np.zeros_like(totals), where=counts > 0)


def without_background(plane: HostArray, cell: int) -> HostArray:
    """Less its local means."""
    detail = plane.copy()
    backgrounds.apply_cells(backgrounds.local_means(detail, cell), cell, False, detail)
    return detail


def whitened(plane: HostArray) -> HostArray:
    """Its detail over the local contrast, so that area counts and not brightness. NaN become 0.

    The means of rows and columns are taken off, since a sensor's unrelated frames agree in them.
    That comes last, lest one bright object leave streaks across the plane.
    """
    return np.asarray(backgrounds.whiten(plane, _FINE_CELL, _WIDE_CELL))


def resampled(
    plane: HostArray,
    matrix: Floats,
    level: int = 0,
    field: HostArray = NO_FIELD,
    spacing: float = 1.0,
    cubic: HostArray = B_SPLINE,
    shape: tuple[int, ...] | None = None,
) -> HostArray:
    """``plane(matrix @ (p + field(p)))``, for the plane of a level."""
    shifts = np.ascontiguousarray(field / 2**level, np.float32) if field.size else NO_FIELD
    local, nodes = on_level(np.asarray(matrix, float), level), node_places(level, spacing)
    return np.asarray(resample(plane, local, shifts, nodes, cubic, shape or plane.shape))


def moved(
    plane: HostArray, matrix: Floats, field: HostArray = NO_FIELD, spacing: float = 1.0
) -> HostArray:
    """Like `resampled` at level 0, but sharp, and right up to the plane's edge."""
    padded = np.pad(plane, _RIM, "reflect", reflect_type="odd")
    inner = translation((_RIM, _RIM)) @ matrix
    return resampled(padded, inner, 0, field, spacing, CATMULL_ROM, plane.shape)


def node_places(level: int, spacing: float) -> tuple[float, float]:
    """Pixel x of a level lies at the node ``first * x + second``."""
    return 2**level / spacing, (2**level - 1) / 2 / spacing


def median(values: HostArray) -> float:
    """The upper one of two."""
    return float(np.partition(values.ravel(), values.size // 2)[values.size // 2])


def _grey(frame: HostArray) -> HostArray:
    """A copy, in a float type that loses nothing."""
    kind: Any = np.float32 if frame.dtype.itemsize <= 2 else np.float64
    if frame.shape[2:] in ((), (1,)):
        return frame.reshape(frame.shape[:2]).astype(kind)
    red, green, blue = (frame[..., k].astype(kind) * _RGB_WEIGHTS[k] for k in range(3))
    return np.asarray(red + green + blue)


def _centre_and_spread(grey: HostArray) -> tuple[float, float]:
    """The median of a sample, and the distance between its percentiles 5 and 95."""
    step = isqrt(grey.size // _SAMPLES_FOR_SCALE) | 1
    sample = grey[::step, ::step]
    sample = np.sort(sample[~np.isnan(sample)])
    if len(sample) and (spread := _between(sample, 0.05)):
        # The tails of noiseless spots on a flat ground differ by next to nothing.
        return float(sample[len(sample) // 2]), max(spread, 1e-3 * _between(sample, 0.002))
    values = grey[~np.isnan(grey)]
    if not len(values) or values.min() == values.max():
        return 0.0, 0.0
    return median(values), _DEVIATIONS_IN_A_SPREAD * float(values.std(dtype=float))


def _between(ordered: HostArray, share: float) -> float:
    """The range of sorted values, without this share of them at each end."""
    skipped = int(share * len(ordered))
    return float(ordered[-1 - skipped] - ordered[skipped])
