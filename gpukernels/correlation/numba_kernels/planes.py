"""Cleaning, binning and blurring."""

import numpy as np
from numpy import float32, uint64

from gpukernels._jit import lean_kernel
from gpukernels.device.arrays import HostArray

# A hot pixel lies outside its neighbours' range by this many times that range, and by a share of
# the frame's spread. Among equal neighbours it must be higher, lest lone photons be taken for hot.
_SPIKE_RANGES, _SPIKE_SPREADS, _LONE_SPIKE_SPREADS = 4, 0.25, 2
_NEIGHBOURS_OF_A_HOLE = 6


@lean_kernel
def despike(padded: HostArray, out: HostArray) -> None:
    """Give hot pixels and small holes the middle of their neighbours' range.

    That range leaves out the highest and the lowest, so hot pairs go too. `padded` has a rim of
    one NaN, and a spread of 1.
    """
    one, two = uint64(1), uint64(2)
    for y in range(len(out)):
        above, here, below, target = padded[y], padded[y + 1], padded[y + 2], out[y]
        for x in range(uint64(len(target))):
            lowest = low = float32(np.inf)
            highest = high = float32(-np.inf)
            count = float32(0)
            upper = (above[x], above[x + one], above[x + two], here[x])
            for value in (*upper, here[x + two], below[x], below[x + one], below[x + two]):
                lesser = highest if value > highest else value
                greater = lowest if value < lowest else value
                high, low = lesser if lesser > high else high, greater if greater < low else low
                highest = value if value > highest else highest
                lowest = value if value < lowest else lowest
                count += float32(1) if value == value else float32(0)
            own = here[x + one]
            least = float32(_SPIKE_SPREADS) if high > low else float32(_LONE_SPIKE_SPREADS)
            slack = float32(_SPIKE_RANGES) * (high - low) + least
            is_spike = (high >= low) & ((own > high + slack) | (own < low - slack))
            is_hole = (own != own) & (count >= float32(_NEIGHBOURS_OF_A_HOLE))
            target[x] = float32(0.5) * (low + high) if is_spike | is_hole else own


@lean_kernel
def halve(plane: HostArray, out: HostArray) -> None:
    """The mean of what there is in each 2 x 2 block."""
    one, two = uint64(1), uint64(2)
    for y in range(len(out)):
        upper, lower, target = plane[2 * y], plane[2 * y + 1], out[y]
        for x in range(uint64(len(target))):
            total = count = float32(0)
            left, right = two * x, two * x + one
            for value in (upper[left], upper[right], lower[left], lower[right]):
                total += value if value == value else float32(0)
                count += float32(1) if value == value else float32(0)
            target[x] = total / count


@lean_kernel
def blur(plane: HostArray, taps: HostArray, least: float, rows: HostArray, out: HostArray) -> None:
    """The weighted mean of what there is under five `taps` each way, or NaN if under `least`.

    `rows` is zeroed scratch of (2, width + 4).
    """
    height, width = plane.shape
    totals, weights = rows[0], rows[1]
    two = uint64(2)
    for y in range(height):
        for x in range(uint64(width)):
            totals[x + two] = weights[x + two] = 0
        for k in range(max(0, 2 - y), min(5, height + 2 - y)):
            source, tap = plane[y + k - 2], taps[k]
            for x in range(uint64(width)):
                value = source[x]
                totals[x + two] += tap * value if value == value else float32(0)
                weights[x + two] += tap if value == value else float32(0)
        target, five = out[y], (taps[0], taps[1], taps[2], taps[3], taps[4])
        for x in range(uint64(width)):
            total = weight = float32(0)
            for k in range(5):
                total += five[k] * totals[x + uint64(k)]
                weight += five[k] * weights[x + uint64(k)]
            target[x] = total / weight if weight > float32(least) else float32(np.nan)
