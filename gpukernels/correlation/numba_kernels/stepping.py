"""Gauss-Newton steps of a matrix: the cells' misfits and weights, and the solution.

These are a few hundred numbers each, on which NumPy would spend its time holding the GIL.
"""

import math
from typing import TypeAlias

import numpy as np
from numpy import float32, uint64

from gpukernels._jit import helper, inline, kernel
from gpukernels.correlation import steps
from gpukernels.correlation.geometry import (
    B_SPLINE,
    CELL,
    COUNT,
    CROSS_XX,
    CROSS_YY,
    N_SUMS,
    OWN_XX,
    OWN_YY,
    THEIRS,
)
from gpukernels.correlation.numba_kernels.backgrounds import apply_cells, local_means, softened
from gpukernels.correlation.numba_kernels.fitting import matrix_equations, sum_products
from gpukernels.correlation.numba_kernels.ranking import middle_of
from gpukernels.correlation.numba_kernels.resampling import resample
from gpukernels.device.arrays import HostArray

#: The sums and the weights of cells, the correlation of the two gradients, and their regression.
#: Those two are NaN if the planes have nothing to compare.
Cells: TypeAlias = tuple[HostArray, HostArray, float, float]


@kernel
def settle(
    fixed: HostArray,
    moving: HostArray,
    level: int,
    matrix: HostArray,
    to_unit: HostArray,
    from_unit: HostArray,
    directions: HostArray,
    is_rigid: bool,
) -> tuple[HostArray, float]:
    """The matrix, and the agreement before the last step. That is 0 if there was no overlap."""
    from_level, to_level = _scaling(float(1 << level)), _scaling(1 / (1 << level))
    level_to_unit = _product(to_unit, from_level)
    pixel, no_field = level_to_unit[0, 0], np.empty((0, 0, 2), float32)
    stride, last, agreement = steps.FIRST_STRIDE, np.zeros(8), 0.0
    for done in range(steps.MOST_STEPS):
        local = _product(_product(to_level, matrix), from_level)
        moved = resample(moving, local, no_field, (1.0, 0.0), B_SPLINE.copy(), moving.shape)
        sums, weights, agreement, gain = compare(fixed, moved)
        if agreement != agreement:
            return matrix, 0.0
        own_scale = gain / agreement if agreement else 1.0
        change = _matrix_step(sums, weights, own_scale, level_to_unit, directions)
        longest, left_over = _travel(change, to_unit, last)
        if not longest > 0:
            break
        if done:  # What is left of the last step shows by how much the Hessian is off.
            stride = max(stride / max(1 - left_over, 0.5), steps.LEAST_STRIDE)
        stride = min(stride, steps.MOST_STRIDE, 1 / longest)
        motion = _motion(change, stride * pixel, is_rigid)
        matrix = _product(_product(_product(matrix, from_unit), motion), to_unit)
        if longest < (steps.ROUGHLY_SETTLED if level else steps.SETTLED):
            break
    return matrix, agreement


@helper
def _scaling(size: float) -> HostArray:
    """As `from_level`."""
    out = np.zeros((3, 3))
    out[0, 0] = out[1, 1] = size
    out[0, 2] = out[1, 2] = (size - 1) / 2
    out[2, 2] = 1
    return out


@helper
def _product(a: HostArray, b: HostArray) -> HostArray:
    """Of two motions, with a last number of 1. Numba's own would need SciPy's BLAS."""
    out, last = np.empty((3, 3)), a[2, 0] * b[0, 2] + a[2, 1] * b[1, 2] + a[2, 2] * b[2, 2]
    for i in range(3):
        for j in range(3):
            out[i, j] = (a[i, 0] * b[0, j] + a[i, 1] * b[1, j] + a[i, 2] * b[2, j]) / last
    return out


@helper
def _travel(change: HostArray, to_unit: HostArray, last: HostArray) -> tuple[float, float]:
    """The corners' longest move, and the share of their `last` moves in it. Those are updated."""
    longest = shared = before = 0.0
    for corner in range(4):
        # The frame's centre is half a pixel short of half its side.
        x = to_unit[0, 2] if corner & 1 else to_unit[0, 0] - to_unit[0, 2]
        y = to_unit[1, 2] if corner & 2 else to_unit[1, 1] - to_unit[1, 2]
        depth = change[2, 0] * x + change[2, 1] * y
        for axis in range(2):
            move = change[axis, 0] * x + change[axis, 1] * y + change[axis, 2]
            move -= (y if axis else x) * depth
            if move != move:
                return 0.0, 0.0
            earlier, last[2 * corner + axis] = last[2 * corner + axis], move
            longest, shared = max(longest, abs(move)), shared + move * earlier
            before += earlier * earlier
    return longest, shared / before


@helper
def _motion(change: HostArray, length: float, is_rigid: bool) -> HostArray:
    out = np.empty((3, 3))
    for i in range(3):
        for j in range(3):
            out[i, j] = (i == j) + length * change[i, j]
    size = math.sqrt(out[0, 0] ** 2 + out[0, 1] ** 2) if is_rigid else 1.0
    for i in range(2):
        for j in range(2):
            out[i, j] /= size
    return out


@kernel
def compare(fixed: HostArray, moved: HostArray) -> Cells:
    """Each is taken less its background in their overlap. `moved` is used up."""
    height, width = fixed.shape
    sums = np.empty((N_SUMS, -(-height // CELL), -(-width // CELL)), float32)
    cells, cell = np.empty_like(sums[COUNT]), np.int64(steps.BACKGROUND_CELL)
    if width < CELL + 2:
        return sums, cells, np.nan, np.nan
    ours = np.empty_like(fixed)
    for y in range(height):
        for x in range(uint64(width)):
            t, a = fixed[y, x], moved[y, x]
            ours[y, x], moved[y, x] = t + float32(0) * a, a + float32(0) * t  # NaN spreads.
    apply_cells(local_means(ours, cell), cell, False, ours)
    apply_cells(local_means(moved, cell), cell, False, moved)
    sum_products(ours, moved, sums)
    usual = _misfits(sums, cells)
    if not usual:
        return sums, cells, np.nan, np.nan
    present, count = np.empty(cells.size, float32), 0
    for row in range(cells.shape[0]):
        for col in range(cells.shape[1]):
            present[count] = cells[row, col]
            count += sums[COUNT, row, col] > 0
    floor = steps.FLOOR * middle_of(present[:count], count)
    agreement, gain = _weigh(sums, floor, steps.OUTLYING * usual, cells)
    return sums, cells, agreement, gain


@helper
def _misfits(sums: HostArray, out: HostArray) -> float:
    """Fill `out` for each cell, and return the misfit that is usual, or 0 if nothing compares.

    That is taken where the two agree, and by area, so that nothing bright can rule it.
    """
    n_rows, n_cols = out.shape
    ours = theirs = count = 0.0
    for row in range(n_rows):
        for col in range(n_cols):
            ours += sums[OWN_XX, row, col] + sums[OWN_YY, row, col]
            theirs += sums[THEIRS, row, col]
            count += sums[COUNT, row, col]
    if count < steps.FEWEST_PIXELS or not (ours > 0 and theirs > 0):
        return 0.0
    gain = math.sqrt(theirs / ours)
    least = steps.CONTRAST_FLOOR * gain * ours / count
    energy, shared = np.empty_like(out), np.empty_like(out)
    for row in range(n_rows):
        for col in range(n_cols):
            own = sums[OWN_XX, row, col] + sums[OWN_YY, row, col]
            energy[row, col] = gain * own + sums[THEIRS, row, col] / gain
            shared[row, col] = 2 * (sums[CROSS_XX, row, col] + sums[CROSS_YY, row, col])
    energy, shared, counts = softened(energy), softened(shared), softened(sums[COUNT])
    logs = votes = 0.0
    for row in range(n_rows):
        for col in range(n_cols):
            both, near = energy[row, col], counts[row, col]
            misfit = (max((both - shared[row, col]) / near, 0.0) if near > 0 else 0.0) + least
            agreement = max(shared[row, col] / (both + least * CELL**2), 0.0)
            vote = agreement**4 * sums[COUNT, row, col] + 1e-12
            out[row, col], logs, votes = misfit, logs + vote * math.log(misfit), votes + vote
    return math.exp(logs / votes)


@helper
def _weigh(sums: HostArray, floor: float, outlying: float, cells: HostArray) -> tuple[float, float]:
    """Turn misfits into weights, and return the gradients' correlation and regression."""
    ours = theirs = cross = 0.0
    for row in range(cells.shape[0]):
        for col in range(cells.shape[1]):
            misfit = cells[row, col]
            weight = cells[row, col] = 1 / ((misfit + floor) * (1 + misfit / outlying))
            ours += weight * (sums[OWN_XX, row, col] + sums[OWN_YY, row, col])
            theirs += weight * sums[THEIRS, row, col]
            cross += weight * (sums[CROSS_XX, row, col] + sums[CROSS_YY, row, col])
    return min(cross / math.sqrt(ours * theirs), 1.0), cross / ours


@helper
def _matrix_step(
    sums: HostArray,
    weights: HostArray,
    own_scale: float,
    to_unit: HostArray,
    directions: HostArray,
) -> HostArray:
    """The change of a matrix in unit coordinates, per pixel of the level.

    The reference's own Hessian, times `own_scale`, serves where the cross one is not positive.
    """
    n, change = len(directions), np.zeros((3, 3))
    for first, scale in ((CROSS_XX, 1.0), (OWN_XX, own_scale)):
        equations = matrix_equations(sums, first, weights, to_unit)
        system, trace = np.zeros((n, n + 1)), 0.0
        for a in range(n):
            for i in range(8):
                system[a, n] += directions[a, i] * equations[i, 8]
                along = scale * directions[a, i]
                for b in range(n):
                    for j in range(8):
                        system[a, b] += along * equations[i, j] * directions[b, j]
            trace += system[a, a]
        for a in range(n):
            system[a, a] += steps.DAMPING * trace / n
        if _solve_if_positive(system):
            for a in range(n):
                for i in range(8):
                    change[i // 3, i % 3] -= system[a, n] * directions[a, i]
            break
    return change


@inline
def _solve_if_positive(system: HostArray) -> bool:
    """Eliminate in place. A symmetric matrix is positive definite if all its pivots are."""
    n = len(system)
    for a in range(n):
        pivot = system[a, a]
        if not pivot > 0:
            return False
        for column in range(n + 1):
            system[a, column] /= pivot
        for b in range(n):
            factor = 0.0 if b == a else system[b, a]
            for column in range(n + 1):
                system[b, column] -= factor * system[a, column]
    return True
