"""The pixel work of the polish; polishing.py describes it. NaN marks pixels that do not count."""

import numpy as np
from numpy import float32, uint64

from gpukernels._jit import lean_kernel
from gpukernels._simd import Lanes, lane_numbers, load, select, store, total
from gpukernels.device.arrays import HostArray
from gpukernels.sift.numba_kernels import fast_inline, fast_kernel
from gpukernels.sift.polish_tasks import POLISH_TERMS

_SPIKE = 4
_GAIN_SLACK = 0.4
# Row p holds the coefficients of fraction**p for the pixels from -2 to 3: a cubic B-spline,
# blurred by [1 2 1].
_SPLINE = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6
_WEIGHTS = np.array([np.convolve(row, [0.25, 0.5, 0.25, 0, 0]) for row in _SPLINE], float32)


@lean_kernel
def despike(image: HostArray, out: HostArray) -> None:
    """Flatten the pixels that stand far outside the range of their neighbours. Skips the rim."""
    one, two = uint64(1), uint64(2)
    for y in range(1, len(image) - 1):
        above, here, below, target = image[y - 1], image[y], image[y + 1], out[y]
        for x in range(uint64(max(len(here) - 2, 0))):
            low = high = here[x]
            others = (above[x], above[x + one], above[x + two], here[x + two])
            for value in (*others, below[x], below[x + one], below[x + two]):
                low, high = value if value < low else low, value if value > high else high
            own, slack = here[x + one], float32(_SPIKE) * (high - low)
            is_spike = (own > high + slack) | (own < low - slack)
            target[x + one] = float32(0.5) * (low + high) if is_spike else own


@fast_inline
def _weights(fraction: float) -> Lanes:
    upper = load(_WEIGHTS, 2) + load(_WEIGHTS, 3) * fraction
    return load(_WEIGHTS, 0) + (load(_WEIGHTS, 1) + upper * fraction) * fraction


@fast_kernel
def resample(plane: HostArray, matrix: HostArray, scratch: HostArray, out: HostArray) -> None:
    """``out(p) = plane(matrix @ p)``, smoothed. `scratch` holds 8 floats."""
    height, width = plane.shape
    for row in range(out.shape[0]):
        x0, y0 = matrix[0, 1] * row + matrix[0, 2], matrix[1, 1] * row + matrix[1, 2]
        for column in range(out.shape[1]):
            x, y = matrix[0, 0] * column + x0, matrix[1, 0] * column + y0
            # The rim is NaN, so stopping short of it loses nothing and keeps the loads in bounds.
            if not (2 <= x < width - 4 and 2 <= y < height - 4):
                out[row, column] = np.nan
                continue
            left, top = int(x), int(y)
            store(scratch, 0, _weights(float32(y - top)))
            columns = load(plane, (top - 2, left - 2)) * scratch[0]
            for k in range(1, 6):
                columns += load(plane, (top - 2 + k, left - 2)) * scratch[k]
            weighted = columns * _weights(float32(x - left))
            out[row, column] = total(select(lane_numbers() < 6, weighted, 0))  # the rest may be NaN


@fast_kernel
def sum_products(
    reference: HostArray,
    moved: HostArray,
    gain: float,
    offset: float,
    noise: float,
    terms: HostArray,
    sums: HostArray,
) -> None:
    """Add the weighted products of each pixel's terms to the upper triangle of `sums`.

    `terms` is scratch for one row: (POLISH_TERMS, width rounded up to 32), and starts as zeros.
    """
    height, width = reference.shape
    for y in range(1, height - 1):
        _row_terms(reference, moved, y, float32(gain), float32(offset), float32(noise), terms)
        for i in range(POLISH_TERMS):
            for j in range(i, POLISH_TERMS):
                products = load(terms, i, 32) * load(terms, j, 32)
                for x in range(32, width, 32):
                    products += load(terms, (i, x), 32) * load(terms, (j, x), 32)
                sums[i, j] += total(products)


@fast_inline
def _row_terms(
    reference: HostArray,
    moved: HostArray,
    y: int,
    gain: float,
    offset: float,
    noise: float,
    terms: HostArray,
) -> None:
    height, width = reference.shape
    half, one, two, zero = float32(0.5), uint64(1), uint64(2), float32(0)
    above, ours, below = reference[y - 1], reference[y], reference[y + 1]
    over, theirs, under = moved[y - 1], moved[y], moved[y + 1]
    gx, gy, level, weight, residual = terms[2], terms[5], terms[6], terms[7], terms[8]
    count = uint64(max(width - 2, 0))
    # Several short loops, because LLVM will not vectorise one over so many arrays.
    for x in range(count):
        ax = half * gain * (ours[x + two] - ours[x])
        ay = half * gain * (below[x + one] - above[x + one])
        bx, by = half * (theirs[x + two] - theirs[x]), half * (under[x + one] - over[x + one])
        gx[x], gy[x] = half * (ax + bx), half * (ay + by)
        a, b = ax * ax + ay * ay, bx * bx + by * by
        disagreement = (ax - bx) * (ax - bx) + (ay - by) * (ay - by)
        weight[x] = noise * noise + (a if a < b else b) - half * disagreement
    for x in range(count):
        expected, seen = gain * ours[x + one], theirs[x + one] - offset
        a, b = expected * expected, seen * seen
        limit = weight[x] + float32(_GAIN_SLACK**2) * (a if a < b else b)
        difference = seen - expected
        counts = difference * difference < limit  # False for any NaN
        root = float32(1) - difference * difference / limit
        weight[x], residual[x] = root if counts else zero, root * difference if counts else zero
    for x in range(count):
        counts = weight[x] > 0
        gx[x], gy[x] = weight[x] * gx[x] if counts else zero, weight[x] * gy[x] if counts else zero
        level[x] = weight[x] * ours[x + one] + half / gain * residual[x] if counts else zero
    down = float32(y) - half * float32(height - 1)
    for axis in (0, 3):
        slopes, by_x, by_y = terms[axis + 2], terms[axis], terms[axis + 1]
        for x in range(count):
            by_x[x] = slopes[x] * (float32(np.int32(x)) - half * float32(width - 3))
            by_y[x] = slopes[x] * down
