"""The line shift search, by branch and bound.

Lines are thin, so a packed word holds only a few of their pixels and AND with popcount wastes most
of its width. Here each line pixel adds the points round it to a *patch* of 4 x 32 shifts, which is
held in four vectors. The same sum over the maxima of 4 x 4 points bounds 16 shifts at once. Patches
are tried from the highest bound down until none can reach the best so far, so the answer is that
of an exhaustive search.
"""

from numpy import int64, uint8, uint32, uint64

from gpukernels._jit import lean_helper, lean_kernel
from gpukernels._simd import convert, load, store
from gpukernels.device.arrays import HostArray
from gpukernels.regions.tables import COST_PER_PIXEL, GAIN_PER_POINT, POINTS_BESIDE, POINTS_ON

#: The rows of a patch, which is also the side of a square of shifts with one bound; its columns.
POOL, VECTOR = 4, 32
# Pixels whose points are summed as bytes before they are widened.
_GROUP = 255 // POINTS_ON
_ONE, _TWO, _THREE, _FOUR = uint64(1), uint64(2), uint64(3), uint64(4)


@lean_kernel
def map_points(
    ys: HostArray, xs: HostArray, rows: int, cols: int, reach: int, points: HostArray
) -> None:
    """Write what a line pixel scores near the guide's, within a frame of `reach` zeros."""
    for pixel in range(uint64(len(ys))):
        y, x = ys[pixel], xs[pixel]
        left, right = uint64(max(x - 1, 0) + reach), uint64(min(x + 1, cols - 1) + reach)
        for near in (max(y - 1, 0), y, min(y + 1, rows - 1)):
            row = uint64(near + reach)
            points[row, left] = points[row, uint64(x + reach)] = points[row, right] = POINTS_BESIDE
    for pixel in range(uint64(len(ys))):
        points[uint64(ys[pixel] + reach), uint64(xs[pixel] + reach)] = POINTS_ON


@lean_kernel
def pool_points(points: HostArray, row: HostArray, pooled: HostArray) -> None:
    """Fill `pooled` with the most points in the square that starts at each pixel.

    A row of it has every fourth column, from 0, 1, 2 and 3 in turn, so that the bounds of a pixel
    lie side by side. `row` is scratch: zeros, `POOL` longer than a row.
    """
    quarter = uint64(points.shape[1] // POOL)
    for y in range(uint64(len(points) - POOL)):
        for x in range(uint64(points.shape[1])):
            upper = max(points[y, x], points[y + _ONE, x])
            row[x] = max(upper, max(points[y + _TWO, x], points[y + _THREE, x]))
        for phase in range(_FOUR):
            for x in range(quarter):
                at = _FOUR * x + phase
                left = max(row[at], row[at + _ONE])
                pooled[y, phase * quarter + x] = max(left, max(row[at + _TWO], row[at + _THREE]))


@lean_kernel
def best_shifts(
    row_starts: HostArray,
    xs: HostArray,
    maps: HostArray,
    windows: HostArray,
    reach: int,
    corners: HostArray,
    totals: HostArray,
    bounds: HostArray,
    shifts: HostArray,
    scores: HostArray,
) -> None:
    """Search each window (x0, y0, x1, y1), given the columns of each row's line pixels.

    `maps` are the points and the pooled points. The next three are scratch: two places for each
    line pixel, a patch, and a number for each patch.
    """
    side, pitch, (patch_rows, patch_cols) = 2 * reach + 1, maps.shape[2], bounds.shape
    plain, pooled = int64(0), int64(1)  # Literals would compile the sum twice.
    for number in range(len(windows)):
        n = 0
        for y in range(windows[number, 1], windows[number, 3]):
            first = _first_from(xs, row_starts[y], row_starts[y + 1], windows[number, 0])
            for pixel in range(uint64(first), uint64(row_starts[y + 1])):
                x = xs[pixel]
                if x >= windows[number, 2]:
                    break
                corners[0, uint64(n)] = y * pitch + x
                corners[1, uint64(n)] = y * pitch + (x & 3) * (pitch >> 2) + (x >> 2)
                n += 1

        for top in range(0, side, POOL * POOL):
            for left in range(0, side, POOL * VECTOR):
                _sum_patch(
                    maps, corners, pooled, n, top * pitch + left // POOL, POOL * pitch, totals
                )
                for row in range(top, min(top + POOL * POOL, side), POOL):
                    for column in range(left, min(left + POOL * VECTOR, side), POOL):
                        total = totals[(row - top) >> 2, (column - left) >> 2]
                        nearness = (
                            2 * reach - _least_shift(row, reach) - _least_shift(column, reach)
                        )
                        bound = GAIN_PER_POINT * int64(total) + COST_PER_PIXEL * n * nearness
                        if column % VECTOR == 0 or bound > bounds[row >> 2, column // VECTOR]:
                            bounds[row >> 2, column // VECTOR] = bound

        best, best_order, best_total = 0, -1, 0
        while True:
            highest, top, left = -1, 0, 0
            for row in range(patch_rows):
                for column in range(patch_cols):
                    if bounds[uint64(row), uint64(column)] > highest:
                        highest, top, left = bounds[row, column], POOL * row, VECTOR * column
            if highest < best:
                break
            bounds[top // POOL, left // VECTOR] = -1
            _sum_patch(maps, corners, plain, n, top * pitch + left, pitch, totals)
            for row in range(top, min(top + POOL, side)):
                for column in range(left, min(left + VECTOR, side)):
                    total = totals[uint64(row - top), uint64(column - left)]
                    nearness = 2 * reach - abs(row - reach) - abs(column - reach)
                    merit = GAIN_PER_POINT * int64(total) + COST_PER_PIXEL * n * nearness
                    order = nearness << 16 | (255 - row) << 8 | 255 - column
                    if merit > best or (merit == best and order > best_order):
                        best, best_order, best_total = merit, order, int64(total)
        shifts[number, 0] = 255 - (best_order >> 8 & 255) - reach
        shifts[number, 1] = 255 - (best_order & 255) - reach
        scores[number] = best_total / (POINTS_ON * max(n, 1))


@lean_helper
def _first_from(xs: HostArray, first: int, stop: int, least: int) -> int:
    while first < stop:
        middle = (first + stop) >> 1
        first, stop = (middle + 1, stop) if xs[uint64(middle)] < least else (first, middle)
    return first


@lean_helper
def _least_shift(first: int, reach: int) -> int:
    return max(0, max(first - reach, reach - first - (POOL - 1)))


@lean_helper
def _sum_patch(
    maps: HostArray,
    corners: HostArray,
    which: int,
    n: int,
    start: int,
    step: int,
    totals: HostArray,
) -> None:
    """Sum 4 x 32 bytes of one map, rows `step` apart, from `start` past each of its corners."""
    for row in range(POOL):
        for column in range(VECTOR):
            totals[row, column] = 0
    for first in range(0, n, _GROUP):
        a = b = c = d = convert(load(totals, 0, VECTOR) & 0, uint8)
        for pixel in range(uint64(first), uint64(min(first + _GROUP, n))):
            at = start + corners[uint64(which), pixel]
            a += load(maps, (which, 0, at), VECTOR)
            b += load(maps, (which, 0, at + step), VECTOR)
            c += load(maps, (which, 0, at + 2 * step), VECTOR)
            d += load(maps, (which, 0, at + 3 * step), VECTOR)
        store(totals, 0, load(totals, 0, VECTOR) + convert(a, uint32))
        store(totals, 1, load(totals, 1, VECTOR) + convert(b, uint32))
        store(totals, 2, load(totals, 2, VECTOR) + convert(c, uint32))
        store(totals, 3, load(totals, 3, VECTOR) + convert(d, uint32))
