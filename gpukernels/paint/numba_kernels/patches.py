"""The optical flow's pyramid and its patches. ``flow.cu`` rounds in the same order.

Pictures are float32 with a `BORDER`; flows and shifts are (rows, cols, 2), x first. A row of a
patch is one vector.
"""

import numpy as np
from numpy import float32, int32, int64, uint64

from gpukernels._jit import lean_inline, lean_kernel
from gpukernels._simd import Lanes, absolute, load, maximum, spread, store, total
from gpukernels.device.arrays import HostArray
from gpukernels.paint.tables import BANDS, BORDER, PATCH, STRIDE

_DESCENTS = 12
_LEAST_DETERMINANT = float32(0.001)
_PER_PIXEL = float32(1 / PATCH**2)
_ZERO, _ONE, _TWO = float32(0), float32(1), float32(2)
_NEXT = uint64(1)


@lean_kernel
def halve(source: HostArray, half: HostArray, picture: HostArray) -> None:
    """The rounded means of 2 x 2 bytes, as bytes and as a picture."""
    side = len(half)
    for y in range(uint64(side)):
        for x in range(uint64(side)):
            top, left = y + y, x + x
            upper = source[top, left] + source[top, left + _NEXT]
            half[y, x] = (
                upper + source[top + _NEXT, left] + source[top + _NEXT, left + _NEXT] + 2 >> 2
            )
    for y in range(len(picture)):
        row = uint64(min(max(y - BORDER, 0), side - 1))
        for x in range(BORDER):
            picture[y, x], picture[y, BORDER + side + x] = half[row, 0], half[row, side - 1]
        for x in range(uint64(side)):
            picture[uint64(y), uint64(BORDER) + x] = half[row, x]


@lean_kernel
def find_slopes(picture: HostArray, slopes: HostArray) -> None:
    """Sobel's gradients, x and y, as if the picture were mirrored in its outermost pixels.

    `slopes` runs on for `PATCH` columns.
    """
    side = slopes.shape[1]
    for y in range(side):
        up, here, down = BORDER + abs(y - 1), BORDER + y, BORDER + side - 1 - abs(side - 2 - y)
        for x in range(0, side, PATCH):
            left, middle, right = BORDER + x - 1, BORDER + x, BORDER + x + 1
            falling = load(picture, (down, right)) - load(picture, (up, left))
            rising = load(picture, (up, right)) - load(picture, (down, left))
            across = load(picture, (here, right)) - load(picture, (here, left))
            along = load(picture, (down, middle)) - load(picture, (up, middle))
            store(slopes, (0, y, x), falling + rising + across * 2)
            store(slopes, (1, y, x), falling - rising + along * 2)
        for x, inner in ((0, 1), (side - 1, side - 2)):
            edge = picture[down, BORDER + x] + picture[down, BORDER + inner]
            edge -= picture[up, BORDER + x] + picture[up, BORDER + inner]
            slopes[0, y, x], slopes[1, y, x] = _ZERO, _TWO * edge


@lean_kernel
def search_patches(
    origin: HostArray, goal: HostArray, slopes: HostArray, shifts: HostArray, state: HostArray
) -> None:
    """Improve the shift of each patch. `state` is scratch: (`BANDS`, `N_STATES`).

    A descent is a chain of dependent steps. The bands' chains are independent, and take turns so
    that the processor overlaps them.
    """
    n = len(shifts)
    height = (n + BANDS - 1) // BANDS
    for way in (1, -1):
        for place in range(height * n):
            down, along = place // n, place % n
            column = along if way > 0 else n - 1 - along
            active = 0
            for band in range(BANDS):
                first, stop = band * height, min(band * height + height, n)
                if first + down < stop:
                    row = first + down if way > 0 else stop - 1 - down
                    beside, above = column - way * min(along, 1), row - way * min(down, 1)
                    _begin(origin, goal, slopes, shifts, row, column, above, beside, state, band)
                    active |= 1 << band
            for descent in range(_DESCENTS):
                for band in range(BANDS):
                    if active >> band & 1:
                        row = band * height + down
                        if way < 0:
                            row = min(band * height + height, n) - 1 - down
                        if not _descend(origin, goal, slopes, row, column, state, band) or (
                            descent == _DESCENTS - 1
                        ):
                            active ^= 1 << band
                            _settle(shifts, uint64(row), uint64(column), state, band)
                if not active:
                    break


# Columns of a band's state: the shift, its cost, the inverse Hessian, and the mean gradient.
_U, _V, _COST, _XX, _XY, _YY, _MEAN_X, _MEAN_Y, N_STATES = range(9)


@lean_inline
def _begin(
    origin: HostArray,
    goal: HostArray,
    slopes: HostArray,
    shifts: HostArray,
    row: int,
    column: int,
    above: int,
    beside: int,
    state: HostArray,
    band: int,
) -> None:
    top, left = STRIDE * row, STRIDE * column
    least, best_u, best_v = float32(np.inf), _ZERO, _ZERO
    for y, x in ((row, column), (row, beside), (above, column)):
        u, v = shifts[uint64(y), uint64(x), 0], shifts[uint64(y), uint64(x), 1]
        cost = _compare(origin, goal, slopes, top, left, u, v)[0]
        if cost < least:
            least, best_u, best_v = cost, u, v
    shifts[uint64(row), uint64(column), 0], shifts[uint64(row), uint64(column), 1] = best_u, best_v

    xx = xy = yy = sum_x = sum_y = spread(_ZERO)
    for y in range(top, top + PATCH):
        gx, gy = load(slopes, (0, y, left)), load(slopes, (1, y, left))
        xx, xy, yy, sum_x, sum_y = xx + gx * gx, xy + gx * gy, yy + gy * gy, sum_x + gx, sum_y + gy
    a, b, c = total(xx), total(xy), total(yy)
    determinant = a * c - b * b
    if abs(determinant) < _LEAST_DETERMINANT:
        determinant = _LEAST_DETERMINANT
    at = uint64(band)
    state[at, _U], state[at, _V], state[at, _COST] = best_u, best_v, np.inf
    state[at, _XX], state[at, _XY] = c / determinant, -b / determinant
    state[at, _YY] = a / determinant
    state[at, _MEAN_X], state[at, _MEAN_Y] = total(sum_x) * _PER_PIXEL, total(sum_y) * _PER_PIXEL


@lean_inline
def _descend(
    origin: HostArray,
    goal: HostArray,
    slopes: HostArray,
    row: int,
    column: int,
    state: HostArray,
    band: int,
) -> bool:
    """Take a step. False if the one before it had not helped."""
    at = uint64(band)
    u, v, before = state[at, _U], state[at, _V], state[at, _COST]
    cost, offset, x, y = _compare(origin, goal, slopes, STRIDE * row, STRIDE * column, u, v)
    x, y = x - offset * state[at, _MEAN_X], y - offset * state[at, _MEAN_Y]
    state[at, _U] = u - (state[at, _XX] * x + state[at, _XY] * y)
    state[at, _V] = v - (state[at, _XY] * x + state[at, _YY] * y)
    state[at, _COST] = cost
    return bool(cost < before)


@lean_inline
def _settle(shifts: HostArray, row: uint64, column: uint64, state: HostArray, band: int) -> None:
    """A descent that went farther than a patch is wide has run away."""
    u, v = state[uint64(band), _U], state[uint64(band), _V]
    dx, dy = u - shifts[row, column, 0], v - shifts[row, column, 1]
    if dx * dx + dy * dy <= float32(PATCH**2):
        shifts[row, column, 0], shifts[row, column, 1] = u, v


@lean_inline
def _compare(
    origin: HostArray, goal: HostArray, slopes: HostArray, top: int, left: int, u: float, v: float
) -> tuple[float, float, float, float]:
    """Of a patch's differences: the squares about their mean, their sum, and that times slopes."""
    (row, down), (column, right) = locate(top, v, goal), locate(left, u, goal)
    upper = _between(goal, row, column, right)
    squares = plain = by_x = by_y = spread(_ZERO)
    for y in range(PATCH):
        lower = _between(goal, row + y + 1, column, right)
        difference = (
            upper + (lower - upper) * down - load(origin, (BORDER + top + y, BORDER + left))
        )
        squares, plain, upper = squares + difference * difference, plain + difference, lower
        by_x += difference * load(slopes, (0, top + y, left))
        by_y += difference * load(slopes, (1, top + y, left))
    offset = total(plain)
    return total(squares) - offset * offset * _PER_PIXEL, offset, total(by_x), total(by_y)


@lean_inline
def locate(start: int, shift: float, picture: HostArray) -> tuple[int, float]:
    """The pixel of a picture before a shifted place, and the way on from it."""
    place = float32(start + BORDER) + shift
    place = min(max(place, _ONE), float32(len(picture) - BORDER - 1))
    whole = int32(place)
    return int64(whole), place - float32(whole)


@lean_inline
def _between(picture: HostArray, row: int, column: int, right: float) -> Lanes:
    first = load(picture, (row, column))
    return first + (load(picture, (row, column + 1)) - first) * right


@lean_kernel
def blend_patches(origin: HostArray, goal: HostArray, shifts: HostArray, sums: HostArray) -> None:
    """Add each patch's weighted shift, and its weight, to the three planes of `sums`."""
    for row in range(len(shifts)):
        for column in range(len(shifts)):
            top, left = STRIDE * row, STRIDE * column
            u, v = shifts[uint64(row), uint64(column), 0], shifts[uint64(row), uint64(column), 1]
            (first, down), (x, right) = locate(top, v, goal), locate(left, u, goal)
            upper = _between(goal, first, x, right)
            for y in range(top, top + PATCH):
                lower = _between(goal, first + y - top + 1, x, right)
                ours = load(origin, (BORDER + y, BORDER + left))
                weight = _ONE / maximum(absolute(upper + (lower - upper) * down - ours), _ONE)
                store(sums, (0, y, left), load(sums, (0, y, left)) + weight * u)
                store(sums, (1, y, left), load(sums, (1, y, left)) + weight * v)
                store(sums, (2, y, left), load(sums, (2, y, left)) + weight)
                upper = lower


@lean_kernel
def enlarge(flow: HostArray, larger: HostArray) -> None:
    """Double a flow's size, and so its lengths."""
    last = len(flow) - 1
    for y in range(len(larger)):
        near, far = uint64(y >> 1), uint64(min(max((y >> 1) + 2 * (y & 1) - 1, 0), last))
        for axis in range(2):
            here = before = float32(1.5) * flow[near, 0, axis] + float32(0.5) * flow[far, 0, axis]
            for x in range(len(flow)):
                right, at = uint64(min(x + 1, last)), uint64(2 * x)
                after = (
                    float32(1.5) * flow[near, right, axis] + float32(0.5) * flow[far, right, axis]
                )
                larger[uint64(y), at, axis] = float32(0.75) * here + float32(0.25) * before
                larger[uint64(y), at + _NEXT, axis] = float32(0.75) * here + float32(0.25) * after
                before, here = here, after
