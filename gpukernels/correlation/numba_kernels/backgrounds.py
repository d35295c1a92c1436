"""Local means of a plane, and taking them out of it."""

import numpy as np
from numpy import float32, uint64

from gpukernels._jit import kernel, lean_kernel
from gpukernels.correlation.numba_kernels.planes import blur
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
    """For each cell, the mean around it under a bell whose sigma is about a cell, or else 0."""
    height, width = plane.shape
    sums = np.empty((2, -(-height // cell), -(-width // cell)), float32)
    _sum_cells(plane, cell, np.empty((2, width), float32), sums)
    means: HostArray = softened(sums[0])
    counts = softened(sums[1])
    for row in range(means.shape[0]):
        for col in range(uint64(means.shape[1])):
            means[row, col] = means[row, col] / counts[row, col] if counts[row, col] > 0 else 0
    return means


@lean_kernel
def _sum_cells(plane: HostArray, cell: int, rows: HostArray, out: HostArray) -> None:
    """The sum and the count of what there is in each cell. `rows` is scratch of (2, width)."""
    height, width = plane.shape
    totals, counts = rows[0], rows[1]
    for row in range(out.shape[1]):
        for x in range(uint64(width)):
            totals[x] = counts[x] = 0
        for y in range(row * cell, min((row + 1) * cell, height)):
            source = plane[y]
            for x in range(uint64(width)):
                value = source[x]
                totals[x] += value if value == value else float32(0)
                counts[x] += float32(1) if value == value else float32(0)
        for col in range(out.shape[2]):
            total = count = float32(0)
            for x in range(uint64(col * cell), uint64(min((col + 1) * cell, width))):
                total += totals[x]
                count += counts[x]
            out[0, row, col], out[1, row, col] = total, count


@kernel
def apply_cells(grid: HostArray, cell: int, multiplies: bool, plane: HostArray) -> None:
    """Subtract `grid` from `plane`, or multiply by it: bilinear between centres, level beyond."""
    n_rows, n_cols = grid.shape
    height, width = plane.shape
    lefts, parts = np.empty(width, np.uint32), np.empty(width, float32)
    for x in range(width):
        place = min(max((x + 0.5) / cell - 0.5, 0.0), n_cols - 1.0)
        lefts[x], parts[x] = int(place), place - int(place)
    wide, last, n_widened = np.empty((2, width), float32), uint64(n_cols - 1), 0
    for y in range(height):
        place = min(max((y + 0.5) / cell - 0.5, 0.0), n_rows - 1.0)
        top = int(place)
        bottom, part = min(top + 1, n_rows - 1), float32(place - top)
        while n_widened <= bottom:
            source, target = grid[n_widened], wide[n_widened & 1]
            for x in range(uint64(width)):
                left = source[lefts[x]]
                target[x] = left + parts[x] * (source[min(lefts[x] + uint64(1), last)] - left)
            n_widened += 1
        _apply_row(wide[top & 1], wide[bottom & 1], part, multiplies, plane[y])


@lean_kernel
def _apply_row(
    upper: HostArray, lower: HostArray, part: float32, multiplies: bool, row: HostArray
) -> None:
    for x in range(uint64(len(row))):
        value = upper[x] + part * (lower[x] - upper[x])
        row[x] = row[x] * value if multiplies else row[x] - value


@kernel
def detail_and_energy(plane: HostArray, fine: int, wide: int) -> tuple[HostArray, HostArray]:
    """The softened plane less its means in `fine` cells, and its mean square in `wide` ones."""
    detail, squares = softened(plane), np.empty_like(plane)
    apply_cells(local_means(plane, fine), fine, False, detail)
    for y in range(plane.shape[0]):
        for x in range(uint64(plane.shape[1])):
            value = detail[y, x] if plane[y, x] == plane[y, x] else float32(np.nan)
            detail[y, x], squares[y, x] = value, value * value
    return detail, local_means(squares, wide)


@kernel(fastmath={"reassoc", "nsz"})
def remove_streaks(plane: HostArray) -> None:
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
