"""Local means of a plane, and taking them out of it."""

import numpy as np
from numpy import float32, uint64

from gpukernels._jit import helper, kernel, lean_helper
from gpukernels._simd import WIDTH, gather, lane_numbers, load, permute, spread, store
from gpukernels.correlation.numba_kernels.planes import blur
from gpukernels.correlation.numba_kernels.ranking import middle_of
from gpukernels.device.arrays import HostArray

BINOMIAL = np.array([1, 4, 6, 4, 1], np.float32) / 16


@kernel
def softened(cells: HostArray) -> HostArray:
    """Under the binomial bell."""
    out = np.empty_like(cells)
    blur(cells, BINOMIAL.copy(), 0.0, np.zeros((2, cells.shape[1] + 4), float32), out)
    return out


@kernel
def local_means(plane: HostArray, cell: int) -> HostArray:
    """For each cell, the mean around it under a bell whose sigma is about a cell, or else 0.

    `cell` is a multiple of 4.
    """
    height, width = plane.shape
    sums = np.empty((2, -(-height // cell), -(-width // cell)), float32)
    _sum_cells(plane, cell, np.empty((2, width + WIDTH * cell), float32), sums)
    means: HostArray = softened(sums[0])
    counts = softened(sums[1])
    for row in range(means.shape[0]):
        for col in range(uint64(means.shape[1])):
            means[row, col] = means[row, col] / counts[row, col] if counts[row, col] > 0 else 0
    return means


@lean_helper
def _sum_cells(plane: HostArray, cell: int, rows: HostArray, out: HostArray) -> None:
    """The sum and the count of what there is in each cell. `rows` is scratch for two rows."""
    height, width = plane.shape
    totals, counts = rows[0], rows[1]
    for row in range(out.shape[1]):
        for x in range(uint64(len(totals))):
            totals[x] = counts[x] = 0
        for y in range(row * cell, min((row + 1) * cell, height)):
            source = plane[y]
            for x in range(uint64(width)):
                value = source[x]
                totals[x] += value if value == value else float32(0)
                counts[x] += float32(1) if value == value else float32(0)
        for k in range(2):
            columns, target = rows[k], out[k, row]
            for col in range(0, len(target), WIDTH):
                sums = spread(float32(0))
                for x in range(col * cell, (col + 1) * cell, 4):
                    a, b, c, d = gather(columns, lane_numbers() * cell, x, 4)
                    sums += (a + b) + (c + d)
                store(columns, col, sums)
            for col in range(uint64(len(target))):
                target[col] = columns[col]


@kernel
def apply_cells(grid: HostArray, cell: int, multiplies: bool, plane: HostArray) -> None:
    """Subtract `grid` from `plane`, or multiply by it: bilinear between centres, level beyond."""
    n_cols, length = grid.shape[1], plane.shape[1] + WIDTH
    lefts, parts = np.empty(length, np.int32), np.empty(length, float32)
    for x in range(length):
        place = min(max((x + 0.5) * (1 / cell) - 0.5, 0.0), n_cols - 1.0)
        lefts[x], parts[x] = int(place), place - int(place)
    wide, line = np.empty((2, length), float32), np.empty(n_cols + WIDTH, float32)
    _apply_rows(grid, cell, bool(multiplies), lefts, parts, line, wide, plane)


@lean_helper
def _apply_rows(
    grid: HostArray,
    cell: int,
    multiplies: bool,
    lefts: HostArray,
    parts: HostArray,
    line: HostArray,
    wide: HostArray,
    plane: HostArray,
) -> None:
    n_rows, n_cols = grid.shape
    n_widened = 0
    for y in range(len(plane)):
        place = min(max((y + 0.5) / cell - 0.5, 0.0), n_rows - 1.0)
        top = int(place)
        bottom, part = min(top + 1, n_rows - 1), float32(place - top)
        while n_widened <= bottom:
            for col in range(uint64(n_cols)):
                line[col] = grid[n_widened, col]
            line[n_cols] = line[n_cols - 1]
            for x in range(0, plane.shape[1], WIDTH):
                near, order = load(line, lefts[x]), load(lefts, x) - lefts[x]
                left, right = permute(near, order), permute(near, order + 1)
                store(wide, (n_widened & 1, x), left + load(parts, x) * (right - left))
            n_widened += 1
        upper, lower, row = wide[top & 1], wide[bottom & 1], plane[y]
        for x in range(uint64(len(row))):
            value = upper[x] + part * (lower[x] - upper[x])
            row[x] = row[x] * value if multiplies else row[x] - value


@kernel
def whiten(plane: HostArray, fine: int, wide: int) -> HostArray:
    """The softened plane less its means in `fine` cells, over its contrast in `wide` ones."""
    detail: HostArray = softened(plane)
    apply_cells(local_means(plane, fine), fine, False, detail)
    squares = np.empty_like(plane)
    for y in range(plane.shape[0]):
        for x in range(uint64(plane.shape[1])):
            value = detail[y, x] if plane[y, x] == plane[y, x] else float32(np.nan)
            detail[y, x], squares[y, x] = value, value * value
    cells = local_means(squares, wide)
    energy, present, count, total = cells.reshape(-1), np.empty(cells.size, float32), 0, 0.0
    for value in energy:
        present[count] = value
        count, total = count + (value > 0), total + value
    if not count:
        return np.zeros_like(plane)
    floor = float32(middle_of(present[:count], count) + 0.01 * total / count)
    for at in range(uint64(len(energy))):
        energy[at] = float32(1) / np.sqrt(energy[at] + floor)
    apply_cells(cells, wide, True, detail)
    _remove_streaks(detail)
    return detail


@helper(fastmath={"reassoc", "nsz"}, forceinline=True)
def _remove_streaks(plane: HostArray) -> None:
    """Take off the mean of each row, and then of each column. NaN become 0."""
    height, width = plane.shape
    totals, counts = np.zeros(width, float32), np.zeros(width, float32)
    zero, one = float32(0), float32(1)
    for y in range(height):
        total = count = zero
        for x in range(uint64(width)):
            value = plane[y, x]
            total += value if value == value else zero
            count += one if value == value else zero
        mean = total / count
        for x in range(uint64(width)):
            value = plane[y, x] = plane[y, x] - mean
            totals[x] += value if value == value else zero
            counts[x] += one if value == value else zero
    for x in range(uint64(width)):
        totals[x] /= counts[x]
    for y in range(height):
        for x in range(uint64(width)):
            value = plane[y, x] - totals[x]
            plane[y, x] = value if value == value else zero
