"""The sums of a Gauss-Newton step, and the equations that are made of them."""

import numpy as np
from numpy import float32, uint64

from gpukernels._jit import helper, kernel, lean_inline, lean_kernel
from gpukernels._simd import WIDTH, fma, lane_numbers, load, select, spread, store, total
from gpukernels.correlation.geometry import (
    CELL,
    COUNT,
    CROSS_XX,
    CROSS_XY,
    CROSS_YY,
    OWN_XX,
    OWN_XY,
    OWN_YY,
    PULL_X,
    PULL_Y,
    THEIRS,
)
from gpukernels.device.arrays import HostArray

# How far each of a matrix's numbers moves a point across, and down: a sign, and powers of x and y.
_NONE = [(0, 0, 0)] * 3
_LINEAR = [(1, 1, 0), (1, 0, 1), (1, 0, 0)]
_SLOPES = np.array(
    [[*_LINEAR, *_NONE, (-1, 2, 0), (-1, 1, 1)], [*_NONE, *_LINEAR, (-1, 1, 1), (-1, 0, 2)]]
)
_HIGHEST_POWER = 4


@lean_kernel
def sum_products(fixed: HostArray, moved: HostArray, out: HostArray) -> None:
    """Fill (N_SUMS, rows, cols) for the cells. The planes must be more than CELL pixels wide."""
    height, width = fixed.shape
    for row in range(out.shape[1]):
        for col in range(out.shape[2]):
            zero = spread(float32(0))
            pull_x = pull_y = cross_xx = cross_xy = cross_yy = zero
            own_xx = own_xy = own_yy = theirs = count = zero
            # The first and last cells are read from further in, less what is their neighbours'.
            x = min(max(col * CELL, 1), width - CELL - 1)
            place = lane_numbers() + (x - col * CELL)
            is_ours = (place >= 0) & (place < CELL)
            for y in range(max(row * CELL, 1), min((row + 1) * CELL, height - 1)):
                t, a = load(fixed, (y, x)), load(moved, (y, x))
                tx = load(fixed, (y, x + 1)) - load(fixed, (y, x - 1))
                ty = load(fixed, (y + 1, x)) - load(fixed, (y - 1, x))
                ax = load(moved, (y, x + 1)) - load(moved, (y, x - 1))
                ay = load(moved, (y + 1, x)) - load(moved, (y - 1, x))
                every = (t + a) + (tx + ty) + (ax + ay)
                counts = is_ours & (every == every)
                t, tx, ty = select(counts, t, 0), select(counts, tx, 0), select(counts, ty, 0)
                a, ax, ay = select(counts, a, 0), select(counts, ax, 0), select(counts, ay, 0)
                pull_x, pull_y = pull_x + (a * tx - t * ax), pull_y + (a * ty - t * ay)
                cross_xx, cross_yy = fma(tx, ax, cross_xx), fma(ty, ay, cross_yy)
                cross_xy = fma(tx, ay, fma(ty, ax, cross_xy))
                own_xx, own_xy, own_yy = (
                    fma(tx, tx, own_xx),
                    fma(tx, ty, own_xy),
                    fma(ty, ty, own_yy),
                )
                theirs = fma(ax, ax, fma(ay, ay, theirs))
                count += select(counts, zero + 1, 0)
            # The differences span two pixels.
            out[PULL_X, row, col], out[PULL_Y, row, col] = total(pull_x) / 4, total(pull_y) / 4
            out[CROSS_XX, row, col] = total(cross_xx) / 4
            out[CROSS_XY, row, col] = total(cross_xy) / 8
            out[CROSS_YY, row, col] = total(cross_yy) / 4
            out[OWN_XX, row, col], out[OWN_YY, row, col] = total(own_xx) / 4, total(own_yy) / 4
            out[OWN_XY, row, col] = total(own_xy) / 4
            out[THEIRS, row, col], out[COUNT, row, col] = total(theirs) / 4, total(count)


@kernel
def matrix_equations(
    sums: HostArray, first: int, weights: HostArray, to_unit: HostArray
) -> HostArray:
    """The (8, 9) normal equations for a matrix's first eight numbers, in unit coordinates.

    The Hessian is of the three sums from `first` on. A cell moves as its centre does.
    """
    terms = (first, first + 1, first + 2, PULL_X, PULL_Y)
    xs, ys = _powers(to_unit, 0, sums.shape[2]), _powers(to_unit, 1, sums.shape[1])
    moments = np.zeros((len(terms), _HIGHEST_POWER + 1, WIDTH))  # By powers of y, and of x.
    for row in range(len(ys)):
        for k in range(len(terms)):
            along = spread(0.0)
            for col in range(uint64(len(xs))):
                along = fma(load(xs, col), weights[row, col] * sums[terms[k], row, col], along)
            for power in range(_HIGHEST_POWER + 1):
                store(moments, (k, power), fma(along, ys[row, power], load(moments, (k, power))))
    out = np.zeros((8, 9))
    for i in range(8):
        for axis in range(2):
            sign, x, y = _SLOPES[axis, i, 0], _SLOPES[axis, i, 1], _SLOPES[axis, i, 2]
            out[i, 8] += sign * moments[3 + axis, y, x]
            for j in range(8):
                for other in range(2):
                    slope = _SLOPES[other, j]
                    out[i, j] += sign * slope[0] * moments[axis + other, y + slope[2], x + slope[1]]
    return out


@helper
def _powers(to_unit: HostArray, axis: int, n_cells: int) -> HostArray:
    """Those of each cell's centre along an axis."""
    out = np.zeros((n_cells, WIDTH))
    for cell in range(n_cells):
        out[cell, 0] = 1
        centre = to_unit[axis, axis] * (CELL * cell + (CELL - 1) / 2) + to_unit[axis, 2]
        for power in range(_HIGHEST_POWER):
            out[cell, power + 1] = out[cell, power] * centre
    return out


@lean_kernel
def node_equations(
    sums: HostArray,
    weights: HostArray,
    nodes: tuple[float, float],
    hessian: HostArray,
    pull: HostArray,
) -> None:
    """Add up each node's pull, and its coupling (xx, xy, yy) to the 3 x 3 nodes around it.

    `nodes` is as for `resample`. There must be two or more each way.
    """
    n_rows, n_cols = pull.shape[:2]
    for row in range(sums.shape[1]):
        down = min(nodes[0] * (CELL * row + (CELL - 1) / 2) + nodes[1], n_rows - 1.0)
        top = min(int(down), n_rows - 2)
        for col in range(sums.shape[2]):
            across = min(nodes[0] * (CELL * col + (CELL - 1) / 2) + nodes[1], n_cols - 1.0)
            left = min(int(across), n_cols - 2)
            for one in range(4):
                i, j = top + one // 2, left + one % 2
                share = weights[row, col] * (1 - abs(down - i)) * (1 - abs(across - j))
                pull[i, j, 0] += share * sums[PULL_X, row, col]
                pull[i, j, 1] += share * sums[PULL_Y, row, col]
                for other in range(4):
                    m, n = top + other // 2, left + other % 2
                    both = share * (1 - abs(down - m)) * (1 - abs(across - n))
                    for k in range(3):
                        hessian[i, j, m - i + 1, n - j + 1, k] += both * sums[OWN_XX + k, row, col]


@lean_inline
def _penalise(field: HostArray, stiffness: float, out: HostArray) -> None:
    n_rows, n_cols = field.shape[:2]
    for i in range(n_rows):
        for j in range(n_cols):
            for down, across in ((1, 0), (0, 1)):
                if down <= i < n_rows - down and across <= j < n_cols - across:
                    for k in range(2):
                        sides = field[i - down, j - across, k] + field[i + down, j + across, k]
                        curve = stiffness * (sides - 2 * field[i, j, k])
                        out[i - down, j - across, k] += curve
                        out[i + down, j + across, k] += curve
                        out[i, j, k] -= 2 * curve


@lean_kernel
def node_forces(
    hessian: HostArray, stiffness: float, anchoring: float, field: HostArray, out: HostArray
) -> None:
    """The Hessian times `field`, plus the slopes of penalties on its curvature and on its size."""
    n_rows, n_cols = field.shape[:2]
    for i in range(n_rows):
        for j in range(n_cols):
            x, y = anchoring * field[i, j, 0], anchoring * field[i, j, 1]
            for m in range(max(i - 1, 0), min(i + 2, n_rows)):
                for n in range(max(j - 1, 0), min(j + 2, n_cols)):
                    coupling = hessian[i, j, m - i + 1, n - j + 1]
                    x += coupling[0] * field[m, n, 0] + coupling[1] * field[m, n, 1]
                    y += coupling[1] * field[m, n, 0] + coupling[2] * field[m, n, 1]
            out[i, j, 0], out[i, j, 1] = x, y
    _penalise(field, stiffness, out)
