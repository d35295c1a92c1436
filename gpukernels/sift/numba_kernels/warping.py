"""Bilinear warping, as in ``warping.cu``. Eight pixels go together, except at the frame's edge."""

from typing import Any

from numpy import float64, int32, rint, uint64

from gpukernels import _simd as simd
from gpukernels._jit import lean_inline, lean_kernel
from gpukernels._simd import WIDTH, Lanes, convert, load, select, store
from gpukernels.device.arrays import HostArray

# A place this near to a pixel centre is on it, so that a quarter turn is exact and keeps its edges.
_SNAP = 1e-9
# Lanes hold the index of a pixel as int32.
_MOST_PIXELS_IN_LANES = 1 << 31
# Float64 would round a larger integer that is only to be copied.
_EXACT_INTEGERS = 2.0**53


def new_scratch(cols: int) -> tuple[HostArray, HostArray]:
    """For one row of output: each pixel's x and y in the image, and its upper left corner."""
    padded = -(-cols // WIDTH) * WIDTH
    return simd.aligned_zeros((2, padded), float64), simd.aligned_zeros((padded,), int32)


@lean_kernel
def warp_rows(
    image: HostArray,
    matrix: HostArray,
    fill: HostArray,
    ceiling: float,
    start: int,
    stop: int,
    places: HostArray,
    corners: HostArray,
    out: HostArray,
) -> None:
    """Fill rows of `out`. Integers have a `ceiling` above 0, floats 0.

    A row takes two passes: in one, the chain of dependent steps is too long for the CPU to overlap.
    """
    (height, width), cols = image.shape, out.shape[1]
    cols_in_lanes = cols if image.size <= _MOST_PIXELS_IN_LANES else 0
    for row in range(start, stop):
        _locate(matrix, row, height, width, places, corners)
        for first in range(0, cols, WIDTH):
            if first + WIDTH <= cols_in_lanes and corners[uint64(first)] >= 0:
                store(out, (row, first), _sample_lanes(image, places, corners, first, ceiling))
                continue
            for column in range(uint64(first), uint64(min(first + WIDTH, cols))):
                x, y = places[0, column], places[1, column]
                inside = -_SNAP < x < width - 1 + _SNAP and -_SNAP < y < height - 1 + _SNAP
                out[row, column] = _sample(image, x, y, ceiling) if inside else fill[0]


@lean_inline
def _locate(
    matrix: HostArray, row: int, height: int, width: int, places: HostArray, corners: HostArray
) -> None:
    """Fill the scratch. Unless all eight pixels have four neighbours, their corners are -1."""
    xx, yx, wx = matrix[0, 0], matrix[1, 0], matrix[2, 0]
    x0, y0 = matrix[0, 1] * row + matrix[0, 2], matrix[1, 1] * row + matrix[1, 2]
    w0 = matrix[2, 1] * row + matrix[2, 2]
    is_affine = wx == 0 and w0 == 1
    columns = convert(simd.lane_numbers(), float64)
    for first in range(0, len(corners), WIDTH):
        x, y = xx * columns + x0, yx * columns + y0
        if not is_affine:
            x, y = x / (wx * columns + w0), y / (wx * columns + w0)
        columns += WIDTH
        left, top = simd.floor(x + _SNAP), simd.floor(y + _SNAP)
        inner = (x > -_SNAP) & (left < width - 1) & (y > -_SNAP) & (top < height - 1)
        store(places, (0, first), x)
        store(places, (1, first), y)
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
    across, down = x - simd.floor(x + _SNAP), y - simd.floor(y + _SNAP)
    upper = _between(convert(nearest, float64), convert(beside, float64), across)
    lower = _between(convert(below, float64), convert(diagonal, float64), across)
    value = _between(upper, lower, down)
    if ceiling:
        value = simd.minimum(simd.round_to_even(value), ceiling)
    if ceiling < _EXACT_INTEGERS:
        return convert(value, image.dtype)
    return select((across < _SNAP) & (down < _SNAP), nearest, convert(value, image.dtype))


@lean_inline
def _between(first: Lanes, second: Lanes, fraction: Lanes) -> Lanes:
    """A neighbour of no weight does not count: it may be NaN."""
    return select(fraction < _SNAP, first, (1 - fraction) * first + fraction * second)


@lean_inline
def _sample(image: HostArray, x: float, y: float, ceiling: float) -> Any:
    """One pixel, with the arithmetic of `_sample_lanes`. No neighbour beyond the edge is read."""
    left, top = int(x + _SNAP), int(y + _SNAP)
    across, down = x - left, y - top
    if across < _SNAP and down < _SNAP:
        return image[top, left]
    value = _along_row(image, top, left, across)
    if down >= _SNAP:
        lower = _along_row(image, min(top + 1, len(image) - 1), left, across)
        value = (1 - down) * value + down * lower
    return image.dtype.type(min(rint(value), ceiling) if ceiling else value)


@lean_inline
def _along_row(image: HostArray, row: int, left: int, across: float) -> float64:
    right = min(left + 1, image.shape[1] - 1)
    first, second = float64(image[row, left]), float64(image[row, right])
    return first if across < _SNAP else (1 - across) * first + across * second
