"""Warping, as in ``warping.cu``. Each kernel fills the rows from `start` to `stop` of `out`.

Integers have a `ceiling` above 0, and floats 0.
"""

from math import floor, isfinite
from typing import Any, TypeAlias

import numpy as np
from numpy import float32, float64, inf, int16, int32, int64, rint, uint8, uint16, uint64

from gpukernels import _simd as simd
from gpukernels._jit import lean_helper, lean_inline, lean_kernel
from gpukernels._simd import WIDTH, Lanes, convert, load, select, store
from gpukernels.device.arrays import HostArray
from gpukernels.sift.resampling import HAIR, SNAP, SPLINE_RADIUS

#: One frame's matrix and field, the spacing of its nodes, and the margin.
Motion: TypeAlias = tuple[HostArray, HostArray, float, int]

# The source of a turned tile stays in the cache, where that of a whole row would not.
_TILE_ROWS, _TILE_COLS = 64, 128
_ROWS_AHEAD = 2
_ALL_LANES = (1 << WIDTH) - 1
# Lanes hold the index of a pixel as int32.
_MOST_PIXELS_IN_LANES = 1 << 31
# The weights of a spline's four coefficients: polynomials in the fraction, highest power first.
_BASIS = np.array([[-1, 3, -3, 1], [3, -6, 3, 0], [-3, 0, 3, 0], [1, 4, 1, 0]]) / 6


def new_scratch(cols: int) -> HostArray:
    """Five rows of numbers, enough for any kernel that fills rows of `cols` pixels."""
    return simd.aligned_zeros((5, max(_TILE_COLS, cols + -cols % WIDTH)), float64)


@lean_kernel
def nearest_rows(
    image: HostArray,
    fill: HostArray,
    motion: Motion,
    start: int,
    stop: int,
    places: HostArray,
    out: HostArray,
) -> None:
    """Halfway between two pixels, the later one is taken."""
    height, width = image.shape
    for row in range(start, stop):
        _locate(motion, row, 0, out.shape[1], places)
        for column in range(out.shape[1]):
            x, y = places[0, column], places[1, column]
            if _is_inside(x, width) and _is_inside(y, height):
                left, top = int(x + (0.5 + SNAP)), int(y + (0.5 + SNAP))
                out[row, column] = image[uint64(top), uint64(left)]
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
    places: HostArray,
    out: HostArray,
) -> None:
    """A run of pixels takes two passes: one is too long a chain of steps for the CPU to overlap."""
    matrix, (height, width), cols = motion[0], image.shape, out.shape[1]
    blank = fill[0]
    corners, masks = places[2].view(int32), places[2].view(int32)[_TILE_COLS:]
    # While a tile is sampled, the next one's source and target are fetched.
    step = int(matrix[0, 0] * _TILE_COLS) + width * int(matrix[1, 0] * _TILE_COLS)
    next_source = int64(image.ctypes.data) + image.itemsize * step
    next_target = int64(out.ctypes.data) + out.itemsize * _TILE_COLS
    for band in range(start, stop, _TILE_ROWS):
        for left in range(0, cols, _TILE_COLS):
            count = min(_TILE_COLS, cols - left)
            for row in range(band, min(band + _TILE_ROWS, stop)):
                is_plain = _find_corners(
                    motion, row, left, count, height, width, places, corners, masks
                )
                target = out[row, left:]
                ahead = next_target + out.itemsize * (row * cols + left)
                if is_plain:
                    for first in range(0, count, WIDTH):
                        simd.prefetch(uint64(next_source + image.itemsize * corners[uint64(first)]))
                        simd.prefetch(uint64(ahead + out.itemsize * first))
                        store(target, first, _sample_lanes(image, places, corners, first, ceiling))
                    continue
                for first in range(0, count, WIDTH):
                    inner, singles = masks[uint64(first)], masks[uint64(first + 1)]
                    if inner:
                        values = _sample_lanes(image, places, corners, first, ceiling)
                        if inner != _ALL_LANES:
                            values = select((inner >> simd.lane_numbers()) & 1 != 0, values, blank)
                        store(target, first, values)
                    elif first + WIDTH <= count:
                        store(target, first, blank)
                    while singles:
                        at = first + simd.lowest_bit(singles)
                        target[at] = _sample(image, places[3, at], places[4, at], fill, ceiling)
                        singles &= singles - 1


@lean_kernel
def shifted_rows(
    image: HostArray,
    fill: HostArray,
    ceiling: float,
    motion: Motion,
    start: int,
    stop: int,
    scratch: HostArray,
    out: HostArray,
) -> None:
    """For a pure shift of numbers that float64 holds: no gathers, and each row serves twice."""
    (height, width), cols = image.shape, out.shape[1]
    right, down, across = motion[0][0, 2], motion[0][1, 2], scratch[2:]
    whole = floor(min(max(right + SNAP, -cols - 1.0), width + 1.0))
    # Columns from `low` to `high` are inside. Those from `begin` to `end` also go in lanes.
    low, high, begin, end = cols, cols, 0, 0
    for column in range(cols):
        x = column + right
        if _is_inside(x, width):
            low, high = min(low, column), column + 1
            if 0 <= column + whole < width - 1 and floor(x + SNAP) == column + whole:
                begin, end = begin if end == column else column, column + 1
    if end - begin < WIDTH:
        begin = end = low
    count = end - begin
    for at in range(count):
        fraction = (begin + at + right) - (begin + at + whole)
        across[1, at] = 0 if fraction < SNAP else fraction
        across[0, at] = 1 - across[1, at]
    ready = -1  # The row of the image that the scratch holds, moved sideways.
    for row in range(start, stop):
        y, target = row + down, out[row]
        is_inside = _is_inside(y, height)
        for column in range(uint64(low if is_inside else cols)):
            target[column] = fill[0]
        if not is_inside:
            continue
        top, fraction = _split(y, height)
        fraction = 0 if fraction < SNAP else fraction
        upper, lower = scratch[top & 1], scratch[~top & 1]
        above, below = image[top, begin + whole :], image[min(top + 1, height - 1), begin + whole :]
        for at in range(0, count if ready != top else 0, WIDTH):
            first = min(at, count - WIDTH)
            store(upper, first, _sideways(above, first, across))
        middle = target[begin:]
        source_ahead = int64(below.ctypes.data) + _ROWS_AHEAD * image.strides[0]
        target_ahead = int64(middle.ctypes.data) + _ROWS_AHEAD * out.strides[0]
        for first in range(0, count - WIDTH + 1, WIDTH):
            simd.prefetch(uint64(source_ahead + image.itemsize * first))
            simd.prefetch(uint64(target_ahead + image.itemsize * first))
            _shift_lanes(below, first, across, fraction, upper, lower, middle)
        if count % WIDTH:
            _shift_lanes(below, count - WIDTH, across, fraction, upper, lower, middle)
        ready = top + 1
        for edge, beyond in ((low, begin), (end, high)):
            for column in range(edge, beyond):
                target[column] = _sample(image, column + right, y, fill, ceiling)
        for column in range(uint64(high), uint64(cols)):
            target[column] = fill[0]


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
    places: HostArray,
    out: HostArray,
) -> None:
    """`out` has the linear values. They stay outside the image, on its pixels and beside gaps."""
    height, width = sides
    for row in range(start, stop):
        _locate(motion, row, 0, out.shape[1], places)
        for column in range(out.shape[1]):
            x, y = places[0, column], places[1, column]
            if not (_is_inside(x, width) and _is_inside(y, height)):
                continue
            (left, across), (top, down) = _split(x, width), _split(y, height)
            if across < SNAP and down < SNAP:
                continue
            weights = _spline_weights(down)
            sums = weights[0] * load(spline, (top, left), 4)
            for k in range(1, 4):
                sums += weights[k] * load(spline, (top + k, left), 4)
            value = simd.total(sums * _spline_lanes(across))
            if isfinite(value):
                out[row, column] = min(max(rint(value) if ceiling else value, least), most)


@lean_kernel
def filter_rows(
    values: HostArray, stride: int, taps: HostArray, out: HostArray, start: int, stop: int
) -> None:
    """Filter along samples `stride` apart. `values` is longer than `out` by the filter's reach."""
    for row in range(start, stop):
        for first in range(0, out.shape[1], WIDTH):
            centre = row * values.shape[1] + first + SPLINE_RADIUS * stride
            total = _filtered(values, centre, stride, taps, False)
            if simd.bits(simd.absolute(total) < inf) != _ALL_LANES:
                total = _filtered(values, centre, stride, taps, True)
            store(out, (row, first), total)


@lean_inline
def _filtered(
    values: HostArray, centre: int, stride: int, taps: HostArray, has_gaps: bool
) -> Lanes:
    """The last finite value on the way out stands in for a gap, which so stays its size."""
    before = after = load(values, (0, centre))
    total = taps[0] * before
    for k in range(1, SPLINE_RADIUS + 1):
        earlier, later = (
            load(values, (0, centre - k * stride)),
            load(values, (0, centre + k * stride)),
        )
        before = select(simd.absolute(earlier) < inf, earlier, before) if has_gaps else earlier
        after = select(simd.absolute(later) < inf, later, after) if has_gaps else later
        total += taps[k] * (before + after)
    return total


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
def _locate(motion: Motion, row: int, left: int, count: int, places: HostArray) -> None:
    """Put x and y in the image, of `count` pixels from `left` on, in the first two rows."""
    matrix, field, _, _ = motion
    xx, xy, xt = matrix[0, 0], matrix[0, 1], matrix[0, 2]
    yx, yy, yt = matrix[1, 0], matrix[1, 1], matrix[1, 2]
    wx, wy, wt = matrix[2, 0], matrix[2, 1], matrix[2, 2]
    is_affine = wx == 0 and wy == 0 and wt == 1
    if len(field):
        _bend(motion, row, left, count, places)
    columns = convert(simd.lane_numbers(), float64) + left
    for first in range(0, count, WIDTH):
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
def _bend(motion: Motion, row: int, left: int, count: int, shifts: HostArray) -> None:
    """The field at each pixel, from one column of nodes to the next."""
    _, field, spacing, margin = motion
    last_row, last_col, per_pixel = field.shape[0] - 1, field.shape[1] - 1, 1 / spacing
    v = min(max((row - margin) * per_pixel, 0.0), last_row)
    top, bottom = int(v), min(int(v) + 1, last_row)
    done = 0
    while done < count:
        node = int(min(max((left + done - margin) * per_pixel, 0.0), last_col))
        stop = (
            count if node == last_col else int(min((node + 1) * spacing + margin - left + 1, count))
        )
        stop, later = max(stop, done + 1), min(node + 1, last_col)
        for axis in range(2):
            here, there = float64(field[top, node, axis]), float64(field[top, later, axis])
            here += (v - top) * (field[bottom, node, axis] - here)
            there += (v - top) * (field[bottom, later, axis] - there)
            for at in range(uint64(done), uint64(stop)):
                across = max((float64(at) + (left - margin)) * per_pixel - node, 0.0)
                shifts[axis, at] = here + across * (there - here)
        done = stop


@lean_inline
def _find_corners(
    motion: Motion,
    row: int,
    left: int,
    count: int,
    height: int,
    width: int,
    places: HostArray,
    corners: HostArray,
    masks: HostArray,
) -> bool:
    """Each pixel's upper left corner, and in rows 0 and 1 of `places` its fractions beyond that.

    True if all pixels can go in lanes. Otherwise each eight have two masks: of those that can, and
    of those to be sampled singly, whose x and y are in rows 3 and 4.
    """
    matrix, field, _, _ = motion
    xx, x0 = matrix[0, 0], matrix[0, 1] * row + matrix[0, 2]
    yx, y0 = matrix[1, 0], matrix[1, 1] * row + matrix[1, 2]
    is_straight = not (len(field) or matrix[2, 0] or matrix[2, 1]) and matrix[2, 2] == 1
    in_lanes = count - count % WIDTH if height * width <= _MOST_PIXELS_IN_LANES else 0
    is_plain = is_straight and in_lanes == count
    for end in (left, left + count - 1):
        is_plain &= 0 <= xx * end + x0 < width - 1 - HAIR and 0 <= yx * end + y0 < height - 1 - HAIR
    if not is_straight:
        _locate(motion, row, left, count, places)
    columns = convert(simd.lane_numbers(), float64) + left
    for first in range(0, count, WIDTH):
        if is_straight:
            x, y = simd.fma(columns, xx, x0), simd.fma(columns, yx, y0)
        else:
            x, y = load(places, (0, first)), load(places, (1, first))
        columns += WIDTH
        column, top = simd.floor(x + SNAP), simd.floor(y + SNAP)
        corner = simd.fma(top, width, column)
        if not is_plain:
            inner = (column >= 0) & (column < width - 1) & (top >= 0) & (top < height - 1)
            lanes, singles = simd.bits(inner) if first < in_lanes else 0, 0
            if lanes != _ALL_LANES:
                inside = (
                    (x > -HAIR) & (x < width - 1 + HAIR) & (y > -HAIR) & (y < height - 1 + HAIR)
                )
                is_last = first + WIDTH > count
                singles = (1 << count - first) - 1 if is_last else simd.bits(inside) & ~lanes
                corner = select(inner, corner, 0) if lanes else simd.spread(0.0)
                store(places, (3, first), x)
                store(places, (4, first), y)
            masks[uint64(first)], masks[uint64(first + 1)] = lanes, singles
        store(corners, first, convert(corner, int32))
        store(places, (0, first), x - column)
        store(places, (1, first), y - top)
    return is_plain


@lean_inline
def _sample_lanes(
    image: HostArray, fractions: HostArray, corners: HostArray, first: int, ceiling: float
) -> Lanes:
    nearest, beside = simd.gather(image, load(corners, first), 0, 2)
    below, diagonal = simd.gather(image, load(corners, first), image.shape[1], 2)
    across, down = load(fractions, (0, first)), load(fractions, (1, first))
    # Short integers have no NaN, and no digits to lose.
    if isinstance(image[0, 0], (uint8, uint16, int16)):  # type: ignore[misc]
        upper, lower = _fused(nearest, beside, across), _fused(below, diagonal, across)
        return _as_samples(simd.fma(down, lower - upper, upper), image)
    upper = _between(convert(nearest, float64), convert(beside, float64), across)
    lower = _between(convert(below, float64), convert(diagonal, float64), across)
    value = _between(upper, lower, down)
    # Float64 would round a larger integer that is only to be copied.
    if isinstance(image[0, 0], (int64, uint64)):  # type: ignore[misc]
        rounded = _as_samples(simd.minimum(value, ceiling), image)
        return select((across < SNAP) & (down < SNAP), nearest, rounded)
    return _as_samples(value, image)


@lean_inline
def _fused(first: Lanes, second: Lanes, fraction: Lanes) -> Lanes:
    step = convert(second, int32) - convert(first, int32)
    return simd.fma(fraction, convert(step, float64), convert(first, float64))


@lean_inline
def _as_samples(values: Lanes, image: HostArray) -> Lanes:
    return convert(values if _holds_floats(image) else simd.round_to_even(values), image.dtype)


@lean_inline
def _shift_lanes(
    below: HostArray,
    first: int,
    across: HostArray,
    down: float,
    upper: HostArray,
    lower: HostArray,
    target: HostArray,
) -> None:
    moved = _sideways(below, first, across)
    store(lower, first, moved)
    value = _weighted(load(upper, first), moved, simd.spread(1 - down), simd.spread(down), target)
    store(target, first, _as_samples(value, target))


@lean_inline
def _sideways(row: HostArray, first: int, across: HostArray) -> Lanes:
    here, beside = convert(load(row, first), float64), convert(load(row, first + 1), float64)
    return _weighted(here, beside, load(across, (0, first)), load(across, (1, first)), row)


@lean_inline
def _weighted(first: Lanes, second: Lanes, rest: Lanes, fraction: Lanes, image: HostArray) -> Lanes:
    """Unfused, so that a shift by tenths rounds its ties as `_sample` does."""
    value = rest * first + fraction * second
    return select(fraction == 0, first, value) if _holds_floats(image) else value


@lean_inline
def _holds_floats(image: HostArray) -> bool:
    return isinstance(image.dtype.type(0), (float32, float64))  # type: ignore[misc]


@lean_inline
def _between(first: Lanes, second: Lanes, fraction: Lanes) -> Lanes:
    """A neighbour of no weight does not count: it may be NaN."""
    return select(fraction < SNAP, first, simd.fma(fraction, second, (1 - fraction) * first))


@lean_inline
def _is_inside(place: float, length: int) -> bool:
    return -HAIR < place < length - 1 + HAIR


@lean_inline
def _split(place: float, length: int) -> tuple[int, float]:
    """The pixel at or before a place inside the image, and how far beyond it that lies."""
    place = min(max(place, 0.0), length - 1.0)
    return int(place + SNAP), place - int(place + SNAP)


@lean_inline
def _sample(image: HostArray, x: float, y: float, fill: HostArray, ceiling: float) -> Any:
    """One pixel. No neighbour beyond the edge is read."""
    if not (_is_inside(x, image.shape[1]) and _is_inside(y, image.shape[0])):
        return fill[0]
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
