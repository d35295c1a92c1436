"""Choosing, comparing and summing the pixels of one frame. ``measuring.cu`` gives the same bits.

A sum is three integers, of which each counts 2**31 of the next. Floats are first scaled so that
the largest of their region just fits the first, and so no order of adding changes the total.
"""

import numpy as np
from numpy import float64, int32, int64, uint64

from gpukernels._jit import kernel, lean_inline
from gpukernels._simd import bits, load
from gpukernels.device.arrays import HostArray
from gpukernels.regions.numba_kernels.labelling import WORD
from gpukernels.regions.tables import FALLING, HIGH, LEFT, LOW, MIDDLE, RISING, SUM_X, SUM_Y, UP

_LIMB = 31
_LIMB_MASK, _LIMB_SIZE = 2**_LIMB - 1, 2.0**_LIMB
# Exponents are biased, as a float64 stores them. Below the least, the scale would overflow.
_BIAS, _LEAST_EXPONENT, _INFINITE = 1023, _LIMB - 1, 2047
#: With this exponent, the last part of a sum counts ones.
EXPONENT_OF_INTEGERS = _BIAS + 3 * _LIMB - 1


@kernel
def brightness(
    samples: HostArray, channels: int, white: float, marked: bool, invalid: float, out: HostArray
) -> None:
    """The mean of each pixel's colours over white, or NaN if a sample is `invalid`. All is flat."""
    # Constant strides let each loop be vectorised.
    if channels == 2:
        for pixel in range(len(out)):
            out[pixel] = _over_white(float64(samples[2 * pixel]), samples[2 * pixel + 1], white)
    elif channels == 3:
        for pixel in range(len(out)):
            out[pixel] = _mean(samples, 3 * pixel)
    else:
        for pixel in range(len(out)):
            out[pixel] = _over_white(_mean(samples, 4 * pixel), samples[4 * pixel + 3], white)
    if marked:
        for sample in range(len(samples)):
            if samples[sample] == invalid:
                out[sample // channels] = np.nan


@lean_inline
def _mean(samples: HostArray, at: int) -> float:
    red, green, blue = samples[uint64(at)], samples[uint64(at + 1)], samples[uint64(at + 2)]
    return (float64(red) + float64(green) + float64(blue)) / 3


@lean_inline
def _over_white(grey: float, alpha: float, white: float) -> float:
    return white + (grey - white) * (float64(alpha) / white)


@kernel
def select(
    values: HostArray, bounds: HostArray, inside: bool, marked: bool, mask: HostArray
) -> None:
    """Fill the flat `mask`. `bounds` are low, high and, if `marked`, the value that is not data."""
    low, high, invalid = bounds[0], bounds[1], bounds[2]
    for pixel in range(len(values)):
        value = values[pixel]
        is_lost = (value != value) | (marked & (value == invalid))
        mask[pixel] = (((low <= value) & (value <= high)) == inside) & (not is_lost)


@kernel
def unlink_unequal(padded: HostArray, cols: int, links: HostArray) -> None:
    """`padded` is a flat plane, after a row and one sample and before a word of any values.

    Links that leave the frame get any value, since the pixel at their other end is never open.
    """
    for y in range(len(links)):
        for column in range(links.shape[1]):
            at = y * cols + column * WORD
            corner, above = load(padded, at, WORD), load(padded, at + 1, WORD)
            left, here = load(padded, at + cols, WORD), load(padded, at + cols + 1, WORD)
            links[y, column, LEFT] &= uint64(bits(here == left))
            links[y, column, UP] &= uint64(bits(here == above))
            links[y, column, FALLING] &= uint64(bits(here == corner))
            links[y, column, RISING] &= uint64(bits(left == above))


@kernel
def sum_integers(
    values: HostArray, runs: HostArray, run_labels: HostArray, sums: HostArray
) -> None:
    """Add each run's pixels to its region. For a narrow type the higher parts compile away."""
    for run in range(len(runs)):
        y, region = uint64(runs[run, 0]), run_labels[run]
        high = middle = low = int64(0)
        for x in range(uint64(runs[run, 1]), uint64(runs[run, 2])):
            value = values[y, x]
            high += int64(value >> 2 * _LIMB)
            middle += int64(value) >> _LIMB & _LIMB_MASK
            low += int64(value) & _LIMB_MASK
        sums[region, HIGH] += high
        sums[region, MIDDLE] += middle
        sums[region, LOW] += low


@kernel
def sum_reals(
    values: HostArray, runs: HostArray, run_labels: HostArray, exponents: HostArray, sums: HostArray
) -> None:
    """Find each region's largest exponent, then add its pixels.

    A region with an infinity counts those of each sign instead, in its first two parts.
    """
    for run in range(len(runs)):
        y, region = uint64(runs[run, 0]), run_labels[run]
        exponent = int64(exponents[region])
        for x in range(uint64(runs[run, 1]), uint64(runs[run, 2])):
            exponent = max(exponent, float64(values[y, x]).view(int64) >> 52 & _INFINITE)
        exponents[region] = exponent
    for run in range(len(runs)):
        y, region = uint64(runs[run, 0]), run_labels[run]
        scale = _scale(exponents[region])
        high = middle = low = int64(0)
        if exponents[region] == _INFINITE:
            for x in range(uint64(runs[run, 1]), uint64(runs[run, 2])):
                high += values[y, x] == np.inf
                middle += values[y, x] == -np.inf
        else:
            for x in range(uint64(runs[run, 1]), uint64(runs[run, 2])):
                first = float64(values[y, x]) * scale
                second = (first - int32(first)) * _LIMB_SIZE
                high += int32(first)
                middle += int32(second)
                low += int32((second - int32(second)) * _LIMB_SIZE)
        sums[region, HIGH] += high
        sums[region, MIDDLE] += middle
        sums[region, LOW] += low


@lean_inline
def _scale(exponent: int) -> float:
    """The power of two that brings numbers of this exponent to just under 2**31."""
    return int64(2 * _BIAS + _LIMB - 1 - max(exponent, _LEAST_EXPONENT) << 52).view(float64)


@kernel
def finish(
    runs: HostArray,
    run_labels: HostArray,
    areas: HostArray,
    exponents: HostArray,
    sums: HostArray,
    centroids: HostArray,
    intensities: HostArray,
) -> None:
    """Sum the places of the runs' pixels, and turn all sums into floats. Label 0 gets zeros."""
    for run in range(len(runs)):
        x0, x1, region = int64(runs[run, 1]), int64(runs[run, 2]), run_labels[run]
        sums[region, SUM_X] += (x0 + x1 - 1) * (x1 - x0) >> 1
        sums[region, SUM_Y] += runs[run, 0] * (x1 - x0)
    centroids[0, 0] = centroids[0, 1] = intensities[0] = 0
    for region in range(1, len(areas)):
        centroids[region, 0] = sums[region, SUM_X] / areas[region]
        centroids[region, 1] = sums[region, SUM_Y] / areas[region]
        high, middle, low = sums[region, HIGH], sums[region, MIDDLE], sums[region, LOW]
        if exponents[region] == _INFINITE:
            intensities[region] = np.nan if high and middle else np.inf if high else -np.inf
            continue
        middle += low >> _LIMB
        high += middle >> _LIMB
        total = (high * _LIMB_SIZE + (middle & _LIMB_MASK)) * _LIMB_SIZE + (low & _LIMB_MASK)
        intensities[region] = total / _LIMB_SIZE**2 / _scale(exponents[region])
