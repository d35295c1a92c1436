"""Gauss-Newton steps on the CPU, for a matrix and for a field.

With t the reference and a the resampled frame, each less its background within their overlap, the
pull (a grad t - t grad a) / 2 vanishes at the answer whatever the local gain. It and the Hessian
grad t grad a multiply one image by the other, so that noise biases neither. Cells are weighted by
the inverse of their misfit, which allows for shot noise and for things that move by themselves.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.correlation import cpu_planes
from gpukernels.correlation.cpu_planes import median, resampled
from gpukernels.correlation.geometry import (
    CELL,
    COUNT,
    DIRECTIONS,
    N_SUMS,
    Floats,
    Geometry,
    from_level,
)
from gpukernels.correlation.numba_kernels import fitting, stepping
from gpukernels.device.arrays import HostArray

#: Gives the smoothed plane of a level.
Levels = Callable[[int], HostArray]

BACKGROUND_CELL = 4
MOST_STEPS, MOST_BENDING_STEPS, CONJUGATE_STEPS = 30, 8, 60
#: In pixels of the level: at the finest, at the others, and of a field's mean step.
SETTLED, ROUGHLY_SETTLED, BEND_SETTLED = 0.002, 0.01, 0.01
FIRST_STRIDE, LEAST_STRIDE, MOST_STRIDE = 0.9, 0.4, 3.0
FEWEST_PIXELS = 64
#: A coarser level's answer is kept if the finer one's variance is this many times as large.
WORSE = 2.0
#: Of the Hessian's mean diagonal.
DAMPING, ANCHORING = 1e-6, 1e-3
#: Likewise, the penalty on curvature: with no noise, per unit of disagreement, and at most.
LEAST_STIFFNESS, NOISE_STIFFNESS, MOST_STIFFNESS = 0.03, 6.0, 1.5
#: A cell's weight halves at these multiples of the median misfit, and of the usual one.
FLOOR, OUTLYING = 4.0, 12.0
#: The least misfit, as a share of the mean contrast.
CONTRAST_FLOOR = 1e-4
_CORNERS = np.array([[0, 1, 0, 1], [0, 0, 1, 1], [1, 1, 1, 1]], float)


class _Cells(NamedTuple):
    """`agreement` is the correlation of the two gradients, and `gain` their regression."""

    sums: HostArray
    weights: HostArray
    agreement: float
    gain: float


def refine(geometry: Geometry, fixed: Levels, moving: Levels, matrix: Floats) -> Floats:
    """Descend the levels, until one has so much noise that it would spoil the answer."""
    variance = np.inf
    for level in geometry.refine_levels:
        better, agreement = _settle(geometry, fixed(level), moving(level), level, matrix)
        if agreement > 0:
            # A level has a quarter of the samples of the next, each of them twice as wide.
            own = (1 / agreement**2 - 1 + 1e-6) * 16**level
            if own > WORSE * variance:
                break
            matrix, variance = better, min(own, variance)
    return matrix


def bend(geometry: Geometry, fixed: Levels, moving: Levels, matrix: Floats) -> HostArray:
    """The field that goes with `matrix`."""
    field, spacing = np.zeros(geometry.field_shape), geometry.node_spacing
    for level in geometry.bend_levels:
        for _ in range(MOST_BENDING_STEPS):
            cells = _compare(fixed(level), resampled(moving(level), matrix, level, field, spacing))
            if cells is None or cells.agreement <= 0:
                break
            step = _field_step(cells, cpu_planes.node_places(level, spacing), field / 2**level)
            field += step.clip(-1, 1) * 2**level
            if np.abs(step).mean() < BEND_SETTLED:
                break
    return field.astype(np.float32)


def _settle(
    geometry: Geometry, fixed: HostArray, moving: HostArray, level: int, matrix: Floats
) -> tuple[Floats, float]:
    """The matrix, and the agreement before the last step. That is 0 if there was no overlap."""
    to_unit, from_unit = geometry.to_unit @ from_level(level), geometry.from_unit
    pixel = to_unit[0, 0]
    corners = geometry.to_unit @ (_CORNERS * [[geometry.shape[1]], [geometry.shape[0]], [1]])
    stride, last, agreement = FIRST_STRIDE, None, 0.0
    for _ in range(MOST_STEPS):
        cells = _compare(fixed, resampled(moving, matrix, level))
        if cells is None:
            return matrix, 0.0
        agreement = cells.agreement
        change = pixel * _matrix_step(cells, to_unit, DIRECTIONS[geometry.model])
        moved = change @ corners
        travel = (moved[:2] - corners[:2] * moved[2]).ravel() / pixel
        if not (longest := np.abs(travel).max()) > 0:
            break
        if last is not None:
            # What is left of the last step shows by how much the Hessian is off.
            left_over = travel @ last / (last @ last)
            stride = min(max(stride / max(1 - left_over, 0.5), LEAST_STRIDE), MOST_STRIDE)
        stride, last = min(stride, 1 / longest), travel
        motion = np.eye(3) + stride * change
        if geometry.model == "rigid":
            motion[:2, :2] /= np.hypot(*motion[0, :2])
        matrix = matrix @ from_unit @ motion @ geometry.to_unit
        matrix /= matrix[2, 2]
        if longest < (ROUGHLY_SETTLED if level else SETTLED):
            break
    return matrix, agreement


def _compare(fixed: HostArray, moved: HostArray) -> _Cells | None:
    if fixed.shape[1] < CELL + 2:
        return None
    sums = np.empty((N_SUMS, *(ceil_div(side, CELL) for side in fixed.shape)), np.float32)
    stepping.sum_overlap(fixed, moved, BACKGROUND_CELL, sums)
    cells = np.empty_like(sums[COUNT])
    if not (usual := stepping.misfits(sums, FEWEST_PIXELS, CONTRAST_FLOOR, cells)):
        return None
    floor = FLOOR * median(cells[sums[COUNT] > 0])
    return _Cells(sums, cells, *stepping.weigh(sums, floor, OUTLYING * usual, cells))


def _matrix_step(cells: _Cells, to_unit: Floats, directions: Floats) -> Floats:
    own_scale = cells.gain / cells.agreement if cells.agreement else 1.0
    step = stepping.matrix_step(cells.sums, cells.weights, own_scale, DAMPING, to_unit, directions)
    return np.asarray(step)


def _field_step(cells: _Cells, nodes: tuple[float, float], field: Floats) -> Floats:
    """By conjugate gradients. A node has too few pixels for the cross Hessian to be positive."""
    hessian, pull = np.zeros((*field.shape[:2], 3, 3, 3)), np.zeros_like(field)
    fitting.node_equations(cells.sums, cells.weights, nodes, hessian, pull)
    hessian *= cells.gain / FIRST_STRIDE
    diagonal = hessian[:, :, 1, 1, ::2].mean()
    stiffness = min(LEAST_STIFFNESS + NOISE_STIFFNESS * (1 - cells.agreement), MOST_STIFFNESS)
    penalties = stiffness * diagonal, ANCHORING * diagonal
    step, force = np.zeros_like(field), np.empty_like(field)
    fitting.node_forces(np.zeros_like(hessian), *penalties, field, force)
    residual = -pull - force
    direction, size = residual.copy(), (residual**2).sum()
    enough = 1e-6 * size
    for _ in range(CONJUGATE_STEPS):
        if not size > enough:
            break
        fitting.node_forces(hessian, *penalties, direction, force)
        length = size / (direction * force).sum()
        step += length * direction
        residual -= length * force
        size, before = (residual**2).sum(), size
        direction = residual + size / before * direction
    return step
