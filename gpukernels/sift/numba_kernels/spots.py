"""Filters and searches for `gpukernels.sift.spots`. SciPy's take longer to import than to run."""

import numpy as np
from numpy import uint64

from gpukernels._jit import lean_kernel
from gpukernels.device.arrays import HostArray


@lean_kernel
def smooth(padded: HostArray, taps: HostArray, line: HostArray, out: HostArray) -> None:
    """Apply `taps` down and across. `line` is scratch for a row of `padded`."""
    for y in range(len(out)):
        target = out[y]
        for x in range(uint64(len(line))):
            line[x] = 0
        for k in range(len(taps)):
            source, tap = padded[y + k], taps[k]
            for x in range(uint64(len(line))):
                line[x] += tap * source[x]
        for x in range(uint64(len(target))):
            target[x] = 0
        for k in range(len(taps)):
            source, tap = line[k:], taps[k]
            for x in range(uint64(len(target))):
                target[x] += tap * source[x]


@lean_kernel
def mark_peaks(
    heights: HostArray, least: float, unused: HostArray, margin: int, out: HostArray
) -> None:
    """Those over `least` that are highest within 2 pixels, and have `margin` usable ones around."""
    for y in range(margin, heights.shape[0] - margin):
        for x in range(margin, heights.shape[1] - margin):
            own = heights[y, x]
            if not (own > least and own >= heights[y, x - 1] and own >= heights[y, x + 1]):
                continue
            is_peak = True
            for down in range(-margin, margin + 1):
                for across in range(-margin, margin + 1):
                    is_near = abs(down) <= 2 and abs(across) <= 2
                    is_peak &= not (is_near and heights[y + down, x + across] > own)
                    is_peak &= not unused[y + down, x + across]
            out[y, x] = is_peak


@lean_kernel
def fill_nearest(points: HostArray, among: HostArray, squares: HostArray, out: HostArray) -> None:
    """For each point, the squared distances and the numbers of the nearest, in order."""
    for at in range(len(points)):
        least, numbers = squares[at], out[at]
        for rank in range(len(least)):
            least[rank], numbers[rank] = np.inf, 0
        for other in range(len(among)):
            square = (among[other, 0] - points[at, 0]) ** 2 + (among[other, 1] - points[at, 1]) ** 2
            rank = len(least) - 1
            if square < least[rank]:
                while rank and square < least[rank - 1]:
                    least[rank], numbers[rank] = least[rank - 1], numbers[rank - 1]
                    rank -= 1
                least[rank], numbers[rank] = square, other
