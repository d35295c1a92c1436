"""Gauss-Newton steps on the CPU, for a matrix and for a field.

With t the reference and a the resampled frame, each less its background within their overlap, the
pull (a grad t - t grad a) / 2 vanishes at the answer whatever the local gain. It and the Hessian
grad t grad a multiply one image by the other, so that noise biases neither. Cells are weighted by
the inverse of their misfit, which allows for shot noise and for things that move by themselves.
"""

from collections.abc import Callable

import numpy as np

from gpukernels.correlation import steps
from gpukernels.correlation.cpu_planes import node_places, resampled
from gpukernels.correlation.geometry import DIRECTIONS, Floats, Geometry
from gpukernels.correlation.numba_kernels import fitting, stepping
from gpukernels.device.arrays import HostArray

#: Gives the smoothed plane of a level.
Levels = Callable[[int], HostArray]


def refine(geometry: Geometry, fixed: Levels, moving: Levels, matrix: Floats) -> Floats:
    """Descend the levels, until one has so much noise that it would spoil the answer."""
    variance, matrix = np.inf, np.array(matrix, float)
    model = DIRECTIONS[geometry.model], geometry.model == "rigid"
    units = geometry.to_unit, geometry.from_unit
    for level in geometry.refine_levels:
        better, agreement = stepping.settle(
            fixed(level), moving(level), level, matrix, *units, *model
        )
        if agreement > 0:
            # A level has a quarter of the samples of the next, each of them twice as wide.
            own = (1 / agreement**2 - 1 + 1e-6) * 16**level
            if own > steps.WORSE * variance:
                break
            matrix, variance = better, min(own, variance)
    return matrix


def bend(geometry: Geometry, fixed: Levels, moving: Levels, matrix: Floats) -> HostArray:
    """The field that goes with `matrix`."""
    field, spacing = np.zeros(geometry.field_shape), geometry.node_spacing
    for level in geometry.bend_levels:
        for _ in range(steps.MOST_BENDING_STEPS):
            moved = resampled(moving(level), matrix, level, field, spacing)
            cells = stepping.compare(fixed(level), moved)
            _, _, agreement, _ = cells
            if not agreement > 0:
                break
            step = _field_step(cells, node_places(level, spacing), field / 2**level)
            field += step.clip(-1, 1) * 2**level
            if np.abs(step).mean() < steps.BEND_SETTLED:
                break
    return field.astype(np.float32)


def _field_step(cells: stepping.Cells, nodes: tuple[float, float], field: Floats) -> Floats:
    """By conjugate gradients. A node has too few pixels for the cross Hessian to be positive."""
    sums, weights, agreement, gain = cells
    hessian, pull = np.zeros((*field.shape[:2], 3, 3, 3)), np.zeros_like(field)
    fitting.node_equations(sums, weights, nodes, hessian, pull)
    hessian *= gain / steps.FIRST_STRIDE
    diagonal = hessian[:, :, 1, 1, ::2].mean()
    stiffness = steps.LEAST_STIFFNESS + steps.NOISE_STIFFNESS * (1 - agreement)
    penalties = min(stiffness, steps.MOST_STIFFNESS) * diagonal, steps.ANCHORING * diagonal
    step, force = np.zeros_like(field), np.empty_like(field)
    fitting.node_forces(np.zeros_like(hessian), *penalties, field, force)
    residual = -pull - force
    direction, size = residual.copy(), (residual**2).sum()
    enough = 1e-6 * size
    for _ in range(steps.CONJUGATE_STEPS):
        if not size > enough:
            break
        fitting.node_forces(hessian, *penalties, direction, force)
        length = size / (direction * force).sum()
        step += length * direction
        residual -= length * force
        size, before = (residual**2).sum(), size
        direction = residual + size / before * direction
    return step
