"""Warping, as in ``warping.cu``. Each kernel fills the rows from `start` to `stop` of `out`.

Integers have a `ceiling` above 0, and floats 0.
"""

from math import isfinite
from typing import Any, TypeAlias

import numpy as np
from numpy import float64, inf, int32, rint, uint64

from gpukernels import _simd as simd
from gpukernels._arithmetic import ceil_div
from gpukernels._jit import lean_helper, lean_inline, lean_kernel
from gpukernels._simd import WIDTH, Lanes, convert, load, select, store
from gpukernels.device.arrays import HostArray
from gpukernels.sift.resampling import HAIR, SNAP

#: One frame's matrix and field, the spacing of its nodes, and the margin.
Motion: TypeAlias = tuple[HostArray, HostArray, float, int]
#: For one row of output: each pixel's x and y in the image, and its upper left corner.
Scratch: TypeAlias = tuple[HostArray, HostArray]

# Lanes hold the index of a pixel as int32.
_MOST_PIXELS_IN_LANES = 1 << 31
# Float64 would round a larger integer that is only to be copied.
_EXACT_INTEGERS = 2.0**53


def new_scratch(cols: int) -> Scratch:
    """For rows of this length."""
    padded = ceil_div(cols, WIDTH) * WIDTH
    return simd.aligned_zeros((2, padded), float64), simd.aligned_zeros((padded,), int32)


@lean_kernel
def nearest_rows(
    image: HostArray,
    fill: HostArray,
    motion: Motion,
    start: int,
    stop: int,
    scratch: Scratch,
    out: HostArray,
) -> None:
    """Halfway between two pixels, the later one is taken."""
    places, (height, width) = scratch[0], image.shape
    for row in range(start, stop):
        _locate(motion, row, places)
        for column in range(out.shape[1]):
            x, y = places[0, column], places[1, column]
            if _is_inside(x, width) and _is_inside(y, height):
                out[row, column] = image[
                    uint64(int(y + (0.5 + SNAP))), uint64(int(x + (0.5 + SNAP)))
                ]
            else:
                out[row, column] = fill[0]


@lean_kernel
def linear_rows(
    image: HostArray,
    fill: HostArray,
    ceiling: float,
    motion: Motion,
    start: int,
    stop: int,
    scratch: Scratch,
    out: HostArray,
) -> None:
    """A row takes passes: one would be too long a chain of steps for the CPU to overlap."""
    (places, corners), (height, width), cols = scratch, image.shape, out.shape[1]
    cols_in_lanes = cols if image.size <= _MOST_PIXELS_IN_LANES else 0
    for row in range(start, stop):
        _locate(motion, row, places)
        _find_corners(places, height, width, corners)
        for first in range(0, cols, WIDTH):
            if first + WIDTH <= cols_in_lanes and corners[uint64(first)] >= 0:
                store(out, (row, first), _sample_lanes(image, places, corners, first, ceiling))
                continue
            for column in range(uint64(first), uint64(min(first + WIDTH, cols))):
                x, y = places[0, column], places[1, column]
                inside = _is_inside(x, width) and _is_inside(y, height)
                out[row, column] = _sample(image, x, y, ceiling) if inside else fill[0]


@lean_kernel
def cubic_rows(
    spline: HostArray,
    sides: tuple[int, int],
    least: float,
    most: float,
    ceiling: float,
    motion: Motion,
    start: int,
    stop: int,
    scratch: Scratch,
    out: HostArray,
) -> None:
    """`out` has the linear values. They stay outside the image, on its pixels and beside gaps."""
    places, (height, width) = scratch[0], sides
    for row in range(start, stop):
        _locate(motion, row, places)
        for column in range(out.shape[1]):
            x, y = places[0, column], places[1, column]
            if not (_is_inside(x, width) and _is_inside(y, height)):
                continue
            (left, across), (top, down) = _split(x, width), _split(y, height)
            if across < SNAP and down < SNAP:
                continue
            first, second, third, fourth = _spline_weights(down)
            sums = first * load(spline, (top, left), 4) + second * load(spline, (top + 1, left), 4)
            sums += third * load(spline, (top + 2, left), 4) + fourth * load(
                spline, (top + 3, left), 4
            )
            value = simd.total(sums * _spline_lanes(across))
            if isfinite(value):
                out[row, column] = min(max(rint(value) if ceiling else value, least), most)


@lean_kernel
def filter_rows(
    values: HostArray, stride: int, taps: HostArray, out: HostArray, start: int, stop: int
) -> None:
    """Filter along samples `stride` apart. `values` is longer than `out` by the filter's reach.

    The last finite value on the way out stands in for one that is not, so a gap stays its size.
    """
    for row in range(start, stop):
        for first in range(0, out.shape[1], WIDTH):
            centre = first + (len(taps) - 1) * stride
            before = after = load(values, (row, centre))
            total = taps[0] * before
            for k in range(1, len(taps)):
                earlier = load(values, (row, centre - k * stride))
                later = load(values, (row, centre + k * stride))
                before = select(simd.absolute(earlier) < inf, earlier, before)
                after = select(simd.absolute(later) < inf, later, after)
                total += taps[k] * (before + after)
            store(out, (row, first), total)


# The weights of four coefficients, as polynomials in the fraction from the highest power down.
_BASIS = np.array([[-1, 3, -3, 1], [3, -6, 3, 0], [-3, 0, 3, 0], [1, 4, 1, 0]]) / 6


@lean_inline
def _spline_lanes(t: float) -> Lanes:
    return ((load(_BASIS, 0, 4) * t + load(_BASIS, 1, 4)) * t + load(_BASIS, 2, 4)) * t + load(
        _BASIS, 3, 4
    )


@lean_inline
def _spline_weights(t: float) -> tuple[float, float, float, float]:
    s = 1 - t
    return (
        s * s * s * (1 / 6),
        2 / 3 - t * t * (1 - t / 2),
        2 / 3 - s * s * (1 - s / 2),
        t * t * t * (1 / 6),
    )


@lean_helper
def _locate(motion: Motion, row: int, places: HostArray) -> None:
    """The place in the image of each pixel of a row."""
    matrix, field, _, _ = motion
    (xx, xy, xt), (yx, yy, yt), (wx, wy, wt) = (
        _three(matrix, 0),
        _three(matrix, 1),
        _three(matrix, 2),
    )
    is_affine = wx == 0 and wy == 0 and wt == 1
    if len(field):
        _bend(motion, row, places)
    columns = convert(simd.lane_numbers(), float64)
    for first in range(0, places.shape[1], WIDTH):
        p, q = columns, simd.spread(float64(row))
        if len(field):
            p, q = p + load(places, (0, first)), q + load(places, (1, first))
        x, y = xx * p + (xy * q + xt), yx * p + (yy * q + yt)
        if not is_affine:
            w = wx * p + (wy * q + wt)
            x, y = x / w, y / w
        store(places, (0, first), x)
        store(places, (1, first), y)
        columns += WIDTH


@lean_inline
def _three(matrix: HostArray, row: int) -> tuple[float, float, float]:
    return matrix[row, 0], matrix[row, 1], matrix[row, 2]


@lean_inline
def _bend(motion: Motion, row: int, shifts: HostArray) -> None:
    """The field at each pixel of a row, from one node to the next."""
    _, field, spacing, margin = motion
    node_rows, node_cols, per_pixel = field.shape[0], field.shape[1], 1 / spacing
    v = min(max((row - margin) * per_pixel, 0.0), node_rows - 1.0)
    top, bottom = int(v), min(int(v) + 1, node_rows - 1)
    for axis in range(2):
        done, last = 0, 0.0
        for node in range(node_cols):
            upper = float64(field[top, node, axis])
            here = upper + (v - top) * (field[bottom, node, axis] - upper)
            last = last if node else here
            stop = int(min(node * spacing + margin + 1, shifts.shape[1]))
            for column in range(uint64(done), uint64(stop)):
                across = (float64(column) - margin) * per_pixel - (node - 1)
                shifts[axis, column] = last + across * (here - last)
            done, last = stop, here
        for column in range(uint64(done), uint64(shifts.shape[1])):
            shifts[axis, column] = last


@lean_inline
def _find_corners(places: HostArray, height: int, width: int, corners: HostArray) -> None:
    """Unless all eight pixels have four neighbours, their corners are -1."""
    for first in range(0, len(corners), WIDTH):
        x, y = load(places, (0, first)), load(places, (1, first))
        left, top = simd.floor(x + SNAP), simd.floor(y + SNAP)
        inner = (x > -SNAP) & (left < width - 1) & (y > -SNAP) & (top < height - 1)
        if simd.bits(inner) == (1 << WIDTH) - 1:
            store(corners, first, convert(top * width + left, int32))
        else:
            store(corners, first, -1)


@lean_inline
def _sample_lanes(
    image: HostArray, places: HostArray, corners: HostArray, first: int, ceiling: float
) -> Lanes:
    nearest, beside = simd.gather(image, load(corners, first), 0, 2)
    below, diagonal = simd.gather(image, load(corners, first), image.shape[1], 2)
    x, y = load(places, (0, first)), load(places, (1, first))
    across, down = x - simd.floor(x + SNAP), y - simd.floor(y + SNAP)
    upper = _between(convert(nearest, float64), convert(beside, float64), across)
    lower = _between(convert(below, float64), convert(diagonal, float64), across)
    value = _between(upper, lower, down)
    if ceiling:
        value = simd.minimum(simd.round_to_even(value), ceiling)
    if ceiling < _EXACT_INTEGERS:
        return convert(value, image.dtype)
    return select((across < SNAP) & (down < SNAP), nearest, convert(value, image.dtype))


@lean_inline
def _between(first: Lanes, second: Lanes, fraction: Lanes) -> Lanes:
    """A neighbour of no weight does not count: it may be NaN."""
    return select(fraction < SNAP, first, (1 - fraction) * first + fraction * second)


@lean_inline
def _is_inside(place: float, length: int) -> bool:
    return -HAIR < place < length - 1 + HAIR


@lean_inline
def _split(place: float, length: int) -> tuple[int, float]:
    """The pixel at or before a place inside the image, and how far beyond it that lies."""
    place = min(max(place, 0.0), length - 1.0)
    return int(place + SNAP), place - int(place + SNAP)


@lean_inline
def _sample(image: HostArray, x: float, y: float, ceiling: float) -> Any:
    """One pixel, with the arithmetic of `_sample_lanes`. No neighbour beyond the edge is read."""
    (left, across), (top, down) = _split(x, image.shape[1]), _split(y, image.shape[0])
    if across < SNAP and down < SNAP:
        return image[top, left]
    value = _along_row(image, top, left, across)
    if down >= SNAP:
        value = (1 - down) * value + down * _along_row(image, top + 1, left, across)
    return image.dtype.type(min(rint(value), ceiling) if ceiling else value)


@lean_inline
def _along_row(image: HostArray, row: int, left: int, across: float) -> float64:
    first = float64(image[row, left])
    return first if across < SNAP else (1 - across) * first + across * float64(image[row, left + 1])
