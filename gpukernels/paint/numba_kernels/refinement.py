"""The optical flow's variational refinement. ``flow.cu`` rounds in the same order.

`work` is (rows + 2, planes, 2, pitch), with a frame of zeros. A row keeps its even and its odd
columns apart, so that the pixels of one colour of the chequerboard fill whole vectors.
"""

import numpy as np
from numpy import float32, uint64

from gpukernels._jit import lean_inline, lean_kernel
from gpukernels._simd import Lanes, load, select, sqrt, store
from gpukernels.device.arrays import HostArray
from gpukernels.paint.numba_kernels.patches import locate
from gpukernels.paint.tables import BORDER

LANES = 16
# Planes: the flow and the change to it; the pictures' mean and derivatives, with T between them;
# whether there is a pixel to the right and below, and the bond with it; the two equations.
U, V, DU, DV, MEAN, X, Y, T, XX, XY, YY, XT, YT = range(13)
HAS_RIGHT, HAS_BELOW, RIGHT, BELOW, UU, VV, UV, FOR_U, FOR_V, N_PLANES = range(13, 23)
#: In this order: a plane, and where its two derivatives go. UV is not in use yet.
DERIVATIVES = (MEAN, X, Y), (T, XT, YT), (X, XX, XY), (Y, UV, YY)

_ROUNDS, _HALF_SWEEPS = 5, 10
_SMOOTHNESS, _BRIGHTNESS, _GRADIENTS = float32(10), float32(2.5), float32(5)
_FLAT, _SMALL, _OVERSHOOT = float32(0.01), float32(1e-4), float32(1.6)
# Flows are rounded to this, since a GPU takes the tiniest floats for zero and a CPU does not.
_STEPS_IN_A_PIXEL = float32(1 << 16)
_ONE, _HALF = float32(1), float32(0.5)
_NEXT = uint64(1)


@lean_kernel
def warp(origin: HostArray, goal: HostArray, sums: HostArray, work: HostArray) -> None:
    """Start from the blended patches, and look where that leads in the goal.

    The last rows and columns may be under no patch, and follow their neighbours.
    """
    side, last = len(work) - 2, sums.shape[1] - 1
    for y in range(side):
        line, at_y, our_y = uint64(y + 1), uint64(min(y, last)), uint64(y + BORDER)
        for x in range(side):
            at_x, odd, place = uint64(min(x, last)), uint64(x & 1), uint64(LANES + (x >> 1))
            weight = sums[2, at_y, at_x]
            u, v = sums[0, at_y, at_x] / weight, sums[1, at_y, at_x] / weight
            (top, down), (left, right) = locate(y, v, goal), locate(x, u, goal)
            upper, lower = goal[top, left], goal[top + _NEXT, left]
            upper += (goal[top, left + _NEXT] - upper) * right
            lower += (goal[top + _NEXT, left + _NEXT] - lower) * right
            theirs, ours = upper + (lower - upper) * down, origin[our_y, uint64(x + BORDER)]
            work[line, U, odd, place], work[line, V, odd, place] = u, v
            work[line, MEAN, odd, place] = _HALF * (theirs + ours)
            work[line, T, odd, place] = theirs - ours


@lean_kernel
def differentiate(work: HostArray, source: int, along: int, down: int) -> None:
    """Central differences of a plane, in which a border pixel is its own outer neighbour."""
    side = len(work) - 2
    for y in range(1, side + 1):
        above, below = max(y - 1, 1), min(y + 1, side)
        for odd in range(2):
            for x in range(LANES, LANES + side // 2, LANES):
                here = load(work, (y, source, odd, x), LANES)
                has_left = load(work, (y, HAS_RIGHT, 1 - odd, x + odd - 1), LANES) > 0
                has_right = load(work, (y, HAS_RIGHT, odd, x), LANES) > 0
                left = select(has_left, load(work, (y, source, 1 - odd, x + odd - 1), LANES), here)
                right = select(has_right, load(work, (y, source, 1 - odd, x + odd), LANES), here)
                upper = load(work, (above, source, odd, x), LANES)
                store(work, (y, down, odd, x), load(work, (below, source, odd, x), LANES) - upper)
                store(work, (y, along, odd, x), right - left)


@lean_kernel
def refine(work: HostArray, flow: HostArray) -> None:
    """Solve for the change by over-relaxation, with new weights in each round.

    Each half-sweep follows a row behind the one before, so that the rows stay in the cache. The
    change is left at zero again.
    """
    side = len(flow)
    stop = LANES + side // 2
    for _ in range(_ROUNDS):
        for front in range(1, side + _HALF_SWEEPS + 1):
            if front <= side:
                for odd in range(2):
                    for x in range(LANES, stop, LANES):
                        _bond(work, front, odd, x)
                for odd in range(2):
                    for x in range(LANES, stop, LANES):
                        _set_up(work, front, odd, x)
            for sweep in range(max(0, front - 1 - side), min(_HALF_SWEEPS, front - 1)):
                row = front - 1 - sweep
                for x in range(LANES, stop, LANES):
                    _relax(work, row, (row - 1 + sweep) & 1, x)
    for y in range(side):
        line = uint64(y + 1)
        for x in range(side):
            half, place = uint64(x & 1), uint64(LANES + (x >> 1))
            for axis in range(2):
                found = work[line, U + axis, half, place] + work[line, DU + axis, half, place]
                steps = np.rint(found * _STEPS_IN_A_PIXEL)
                flow[uint64(y), uint64(x), axis] = steps / _STEPS_IN_A_PIXEL
                work[line, DU + axis, half, place] = 0


@lean_inline
def _bond(work: HostArray, y: int, odd: int, x: int) -> None:
    """Pixels hold together less where the flow already breaks."""
    has_right = load(work, (y, HAS_RIGHT, odd, x), LANES)
    has_below = load(work, (y, HAS_BELOW, odd, x), LANES)
    squares = has_right * 0 + _SMALL
    for axis in range(2):
        here = _so_far(work, y, axis, odd, x)
        across = (_so_far(work, y, axis, 1 - odd, x + odd) - here) * has_right
        down = (_so_far(work, y + 1, axis, odd, x) - here) * has_below
        squares = squares + (across * across + down * down)
    bond = _SMOOTHNESS / sqrt(squares)
    store(work, (y, RIGHT, odd, x), bond * has_right)
    store(work, (y, BELOW, odd, x), bond * has_below)


@lean_inline
def _so_far(work: HostArray, y: int, axis: int, odd: int, x: int) -> Lanes:
    return load(work, (y, U + axis, odd, x), LANES) + load(work, (y, DU + axis, odd, x), LANES)


@lean_inline
def _set_up(work: HostArray, y: int, odd: int, x: int) -> None:
    """The equations, from three constraints that count less the more they are broken."""
    du, dv = load(work, (y, DU, odd, x), LANES), load(work, (y, DV, odd, x), LANES)
    gx, gy = load(work, (y, X, odd, x), LANES), load(work, (y, Y, odd, x), LANES)
    gt, xy = load(work, (y, T, odd, x), LANES), load(work, (y, XY, odd, x), LANES)
    xx, yy = load(work, (y, XX, odd, x), LANES), load(work, (y, YY, odd, x), LANES)
    xt, yt = load(work, (y, XT, odd, x), LANES), load(work, (y, YT, odd, x), LANES)
    a, off = _ONE / (gx * gx + gy * gy + _FLAT), gt + gx * du + gy * dv
    b, off_x = _ONE / (xx * xx + xy * xy + _FLAT), xt + xx * du + xy * dv
    c, off_y = _ONE / (xy * xy + yy * yy + _FLAT), yt + xy * du + yy * dv
    a = a * (_BRIGHTNESS / sqrt(off * off * a + _SMALL))
    trust = _GRADIENTS / sqrt(off_x * off_x * b + off_y * off_y * c + _SMALL)
    b, c = b * trust, c * trust

    left, right, above, below = _bonds(work, y, odd, x)
    held = left + right + above + below + _FLAT
    store(work, (y, UU, odd, x), _ONE / (a * gx * gx + b * xx * xx + c * xy * xy + held))
    store(work, (y, VV, odd, x), _ONE / (a * gy * gy + b * xy * xy + c * yy * yy + held))
    store(work, (y, UV, odd, x), a * gx * gy + b * xx * xy + c * xy * yy)
    for axis in range(2):
        here = load(work, (y, U + axis, odd, x), LANES)
        pull = _pull(work, y, U + axis, odd, x, here)
        if axis:
            store(work, (y, FOR_V, odd, x), pull - (a * gy * gt + b * xy * xt + c * yy * yt))
        else:
            store(work, (y, FOR_U, odd, x), pull - (a * gx * gt + b * xx * xt + c * xy * yt))


@lean_inline
def _relax(work: HostArray, y: int, odd: int, x: int) -> None:
    coupling, other = load(work, (y, UV, odd, x), LANES), load(work, (y, DV, odd, x), LANES)
    for axis in range(2):
        old = load(work, (y, DU + axis, odd, x), LANES)
        wanted = _pull(work, y, DU + axis, odd, x, old * 0)
        wanted = wanted + load(work, (y, FOR_U + axis, odd, x), LANES) - other * coupling
        other = old + (wanted * load(work, (y, UU + axis, odd, x), LANES) - old) * _OVERSHOOT
        store(work, (y, DU + axis, odd, x), other)


@lean_inline
def _bonds(work: HostArray, y: int, odd: int, x: int) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    return (
        load(work, (y, RIGHT, 1 - odd, x + odd - 1), LANES),
        load(work, (y, RIGHT, odd, x), LANES),
        load(work, (y - 1, BELOW, odd, x), LANES),
        load(work, (y, BELOW, odd, x), LANES),
    )


@lean_inline
def _pull(work: HostArray, y: int, plane: int, odd: int, x: int, here: Lanes) -> Lanes:
    """The four neighbours of a plane, less `here`, each times its bond."""
    left, right, above, below = _bonds(work, y, odd, x)
    across = left * (load(work, (y, plane, 1 - odd, x + odd - 1), LANES) - here)
    across = across + right * (load(work, (y, plane, 1 - odd, x + odd), LANES) - here)
    along = above * (load(work, (y - 1, plane, odd, x), LANES) - here)
    return across + (along + below * (load(work, (y + 1, plane, odd, x), LANES) - here))
