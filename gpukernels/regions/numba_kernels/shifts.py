"""The line shift search.

Lines are thin, so a packed word holds only a few of their pixels and AND with popcount wastes most
of its width. Here each line pixel adds the window of points around it to the table of all shifts,
32 shifts to a vector instruction.
"""

import numpy as np
from numpy import uint8, uint64

from gpukernels._jit import kernel
from gpukernels.device.arrays import HostArray
from gpukernels.regions.tables import COST_PER_PIXEL, GAIN_PER_POINT, POINTS_BESIDE, POINTS_ON

# Pixels whose points are summed as bytes before they are widened.
_GROUP = 8
_VECTOR = 32


@kernel
def map_points(lines: HostArray, reach: int) -> HostArray:
    """What a line pixel scores at each place, inside a frame of `reach` pixels of zeros.

    Further zeros follow below, where the pixels that fill up a group can point.
    """
    rows, cols = lines.shape
    points = np.zeros((rows + 4 * reach + 2, cols + 2 * reach + _VECTOR), np.uint8)
    for y in range(rows):
        for x in range(cols):
            if lines[y, x]:
                for near_y in range(max(y - 1, 0) + reach, min(y + 2, rows) + reach):
                    for near_x in range(max(x - 1, 0) + reach, min(x + 2, cols) + reach):
                        points[near_y, near_x] = max(points[near_y, near_x], POINTS_BESIDE)
                points[y + reach, x + reach] = POINTS_ON
    return points


@kernel
def best_shifts(
    ys: HostArray,
    xs: HostArray,
    points: HostArray,
    windows: HostArray,
    reach: int,
    shifts: HostArray,
    scores: HostArray,
) -> None:
    """Search each window (x0, y0, x1, y1), given all line pixels in raster order."""
    side, pitch = 2 * reach + 1, points.shape[1]
    totals = np.empty((side, -(-side // _VECTOR) * _VECTOR), np.uint32)
    corners = np.empty(len(ys) + _GROUP, np.uint64)
    for number in range(len(windows)):
        n = 0
        for pixel in range(len(ys)):
            corners[n] = ys[pixel] * pitch + xs[pixel]
            in_columns = (windows[number, 0] <= xs[pixel]) & (xs[pixel] < windows[number, 2])
            n += in_columns & (windows[number, 1] <= ys[pixel]) & (ys[pixel] < windows[number, 3])
        corners[n : n + _GROUP] = (len(points) - side) * pitch
        totals[:] = 0
        for first in range(0, n, _GROUP):
            _add_group(points.reshape(-1), uint64(pitch), corners[first:], totals)

        best, best_distance, best_y, best_x = np.int64(-1), 0, 0, 0
        for row in range(side):
            for column in range(side):
                distance = abs(row - reach) + abs(column - reach)
                merit = GAIN_PER_POINT * np.int64(totals[row, column])
                merit += COST_PER_PIXEL * n * (2 * reach - distance)
                if merit > best or (merit == best and distance < best_distance):
                    best, best_distance, best_y, best_x = merit, distance, row, column
        shifts[number, 0], shifts[number, 1] = best_y - reach, best_x - reach
        scores[number] = totals[best_y, best_x] / (POINTS_ON * max(n, 1))


@kernel
def _add_group(points: HostArray, pitch: np.uint64, corners: HostArray, totals: HostArray) -> None:
    a, b, c, d = corners[0], corners[1], corners[2], corners[3]
    e, f, g, h = corners[4], corners[5], corners[6], corners[7]
    for row in range(uint64(len(totals))):
        for column in range(uint64(totals.shape[1])):
            at = row * pitch + column
            half = uint8(points[a + at] + points[b + at] + points[c + at] + points[d + at])
            rest = uint8(points[e + at] + points[f + at] + points[g + at] + points[h + at])
            totals[row, column] += uint8(half + rest)
