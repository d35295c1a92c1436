"""One Gauss-Newton step of a matrix: the cells' misfits and weights, and the solution.

These are a few hundred numbers each, on which NumPy would spend its time holding the GIL.
"""

import math

import numpy as np
from numpy import float32, uint64

from gpukernels._jit import inline, kernel
from gpukernels.correlation.geometry import (
    CELL,
    COUNT,
    CROSS_XX,
    CROSS_YY,
    OWN_XX,
    OWN_YY,
    THEIRS,
)
from gpukernels.correlation.numba_kernels.backgrounds import apply_cells, local_means, softened
from gpukernels.correlation.numba_kernels.fitting import matrix_equations, sum_products
from gpukernels.device.arrays import HostArray


@kernel
def sum_overlap(fixed: HostArray, moved: HostArray, cell: int, sums: HostArray) -> None:
    """`sum_products` of the two, each less its background in their overlap. `moved` is used up."""
    ours = np.empty_like(fixed)
    for y in range(fixed.shape[0]):
        for x in range(uint64(fixed.shape[1])):
            t, a = fixed[y, x], moved[y, x]
            ours[y, x], moved[y, x] = t + float32(0) * a, a + float32(0) * t  # NaN spreads.
    apply_cells(local_means(ours, cell), cell, False, ours)
    apply_cells(local_means(moved, cell), cell, False, moved)
    sum_products(ours, moved, sums)


@kernel
def misfits(sums: HostArray, fewest: int, contrast_floor: float, out: HostArray) -> float:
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
    if count < fewest or not (ours > 0 and theirs > 0):
        return 0.0
    gain = math.sqrt(theirs / ours)
    least = contrast_floor * gain * ours / count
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


@kernel
def weigh(sums: HostArray, floor: float, outlying: float, cells: HostArray) -> tuple[float, float]:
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


@kernel
def matrix_step(
    sums: HostArray,
    weights: HostArray,
    own_scale: float,
    damping: float,
    to_unit: HostArray,
    directions: HostArray,
) -> HostArray:
    """The change of a matrix in unit coordinates, per pixel of the level.

    The reference's own Hessian, times `own_scale`, serves where the cross one is not positive.
    """
    n, change = len(directions), np.zeros((3, 3))
    for first, scale in ((CROSS_XX, 1.0), (OWN_XX, own_scale)):
        equations, system, trace = np.zeros((8, 9)), np.zeros((n, n + 1)), 0.0
        matrix_equations(sums, first, weights, to_unit, equations)
        for a in range(n):
            for i in range(8):
                system[a, n] += directions[a, i] * equations[i, 8]
                along = scale * directions[a, i]
                for b in range(n):
                    for j in range(8):
                        system[a, b] += along * equations[i, j] * directions[b, j]
            trace += system[a, a]
        for a in range(n):
            system[a, a] += damping * trace / n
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
