"""Kinematics and skinning, eight poses at a time.

A matrix is three rows and a row is four lanes values, as tuples. In memory it is (12, lane).
"""

from typing import Any

import numpy as np

from gpukernels._jit import lean_inline, lean_kernel
from gpukernels._simd import (
    WIDTH,
    Lanes,
    absolute,
    floor,
    fma,
    load,
    round_to_even,
    select,
    spread,
    store,
)
from gpukernels.device.arrays import HostArray
from gpukernels.pose.rig import FIRST_JOINT, Model

Row = tuple[Lanes, Lanes, Lanes, Lanes]


@lean_kernel
def pose_joints(
    model: Model, poses: HostArray, first: int, pose: HostArray, world: HostArray, skin: HostArray
) -> None:
    """Fill `world` and `skin` (J, 12, lane) for the poses from `first` on; NaN if invalid.

    `pose` (P, lane) is scratch. The last pose fills any spare lanes.
    """
    for lane in range(WIDTH):
        source = min(first + lane, len(poses) - 1)
        for entry in range(poses.shape[1]):
            pose[entry, lane] = poses[source, entry]
    sx, sy, sz = load(pose, 6), load(pose, 7), load(pose, 8)
    valid = (sx > 0) & (sy > 0) & (sz > 0)
    for entry in range(len(pose)):
        valid &= absolute(load(pose, entry)) < np.inf
    sx = select(valid, sx, np.nan)  # reaches every element below

    x, y, z = _rotation(pose, 3)
    root = (
        (x[0] * sx, x[1] * sy, x[2] * sz, load(pose, 0)),
        (y[0] * sx, y[1] * sy, y[2] * sz, load(pose, 1)),
        (z[0] * sx, z[1] * sy, z[2] * sz, load(pose, 2)),
    )
    for joint in range(len(model.parents)):
        parent = model.parents[joint]
        rest, bind = _constant(model.rest_local, joint), _constant(model.inverse_bind, joint)
        turn = _rotation(pose, FIRST_JOINT + 3 * joint)
        for r in range(3):
            row = root[r] if parent < 0 else _load_row(world, parent, r)
            row = _times(_times(row, rest), turn)
            bound = _times(row, bind)
            for c in range(4):
                store(world, (joint, 4 * r + c), row[c])
                store(skin, (joint, 4 * r + c), bound[c])


@lean_kernel
def skin_vertices(model: Model, skin: HostArray, points: HostArray) -> None:
    """Fill `points` (V, 3, lane) from the matrices `skin` (J, 12, lane)."""
    joints, weighted = model.influence_joint, model.influence_point
    for vertex in range(joints.shape[1]):
        x = y = z = spread(np.float32(0))
        for k in range(len(joints)):
            at = joints[k, vertex] * 12 * WIDTH
            for c in range(4):
                factor = weighted[k, vertex, c]
                x = fma(load(skin, (0, 0, at + c * WIDTH)), factor, x)
                y = fma(load(skin, (0, 0, at + (4 + c) * WIDTH)), factor, y)
                z = fma(load(skin, (0, 0, at + (8 + c) * WIDTH)), factor, z)
        store(points, (vertex, 0), x)
        store(points, (vertex, 1), y)
        store(points, (vertex, 2), z)


@lean_inline
def _sine_and_cosine(degrees: Lanes) -> tuple[Lanes, Lanes]:
    """Taylor series around the nearest right angle, so those are exact."""
    quarters = round_to_even(degrees * (1 / 90))
    x = fma(quarters, -90.0, degrees) * (np.pi / 180)
    xx = x * x
    sine = fma(fma(fma(fma(xx, 1 / 362880, -1 / 5040), xx, 1 / 120), xx, -1 / 6), xx * x, x)
    cosine = fma(fma(fma(fma(xx, 1 / 40320, -1 / 720), xx, 1 / 24), xx, -0.5), xx, 1.0)
    quadrant = fma(floor(quarters * 0.25), -4.0, quarters)
    odd = (quadrant == 1) | (quadrant == 3)
    sine, cosine = select(odd, cosine, sine), select(odd, 0 - sine, cosine)
    return select(quadrant >= 2, 0 - sine, sine), select(quadrant >= 2, 0 - cosine, cosine)


@lean_inline
def _rotation(pose: HostArray, at: int) -> tuple[Row, Row, Row]:
    sx, cx = _sine_and_cosine(load(pose, at))
    sy, cy = _sine_and_cosine(load(pose, at + 1))
    sz, cz = _sine_and_cosine(load(pose, at + 2))
    zero = spread(np.float32(0))
    return (
        (cz * cy, cz * sy * sx - sz * cx, cz * sy * cx + sz * sx, zero),
        (sz * cy, sz * sy * sx + cz * cx, sz * sy * cx - cz * sx, zero),
        (zero - sy, cy * sx, cy * cx, zero),
    )


@lean_inline
def _constant(matrices: HostArray, j: int) -> Any:
    m = matrices
    return (
        (m[j, 0, 0], m[j, 0, 1], m[j, 0, 2], m[j, 0, 3]),
        (m[j, 1, 0], m[j, 1, 1], m[j, 1, 2], m[j, 1, 3]),
        (m[j, 2, 0], m[j, 2, 1], m[j, 2, 2], m[j, 2, 3]),
    )


@lean_inline
def _load_row(matrices: HostArray, joint: int, r: int) -> Row:
    return (
        load(matrices, (joint, 4 * r)),
        load(matrices, (joint, 4 * r + 1)),
        load(matrices, (joint, 4 * r + 2)),
        load(matrices, (joint, 4 * r + 3)),
    )


@lean_inline
def _times(row: Row, matrix: Any) -> Row:
    x, y, z, w = row
    a, b, c = matrix
    return (
        fma(z, c[0], fma(y, b[0], x * a[0])),
        fma(z, c[1], fma(y, b[1], x * a[1])),
        fma(z, c[2], fma(y, b[2], x * a[2])),
        fma(z, c[3], fma(y, b[3], fma(x, a[3], w))),
    )
