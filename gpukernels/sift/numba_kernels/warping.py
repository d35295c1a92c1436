"""Bilinear warping, as in ``warp.cu``."""

from numpy import float64, floor, int32, rint, uint64

from gpukernels._jit import lean_kernel
from gpukernels.device.arrays import HostArray

# A place this near to a pixel centre is on it, so that a quarter turn is exact and keeps its edges.
_SNAP = 1e-9


@lean_kernel
def warp_rows(
    pixels: HostArray,
    shape: tuple[int, int],
    matrix: HostArray,
    fill: HostArray,
    ceiling: float,
    start: int,
    stop: int,
    places: HostArray,
    corners: HostArray,
    out: HostArray,
) -> None:
    """Fill rows of `out` from flat `pixels`. Integers have a `ceiling` above 0, floats 0.

    Each row takes three passes, so that all but the gathering vectorises. `places` is scratch of
    three float64 rows, and `corners` of four in the pixels' dtype.
    """
    width, last, one, outside = uint64(shape[1]), uint64(len(pixels) - 1), uint64(1), fill[0]
    starts, acrosses, downs = places[0], places[1], places[2]
    upper_left, upper_right, lower_left, lower_right = (
        corners[0],
        corners[1],
        corners[2],
        corners[3],
    )
    for row in range(start, stop):
        _locate(matrix, row, shape, places)
        target = out[row]
        for k in range(len(target)):
            at = min(uint64(int(starts[k])), last)
            upper_left[k], upper_right[k] = pixels[at], pixels[min(at + one, last)]
            lower_left[k] = pixels[min(at + width, last)]
            lower_right[k] = pixels[min(at + width + one, last)]
        for k in range(len(target)):
            across, down, nearest = acrosses[k], downs[k], upper_left[k]
            upper = _between(nearest, upper_right[k], across)
            value = _between(upper, _between(lower_left[k], lower_right[k], across), down)
            rounded = rint(value)
            rounded = rounded if rounded < ceiling else ceiling
            blended = out.dtype.type(rounded if ceiling else value)
            inside = nearest if (across < _SNAP) & (down < _SNAP) else blended
            target[k] = outside if starts[k] < 0 else inside


@lean_kernel
def _between(first: float, second: float, fraction: float) -> float64:
    """A neighbour of no weight does not count: it may be NaN, or from the next row."""
    blended = (1 - fraction) * first + fraction * second
    return float64(first) if fraction < _SNAP else float64(blended)


@lean_kernel
def _locate(matrix: HostArray, row: int, shape: tuple[int, int], places: HostArray) -> None:
    """For each column: the index of its upper left pixel, or -1 outside, and the two fractions."""
    height, width = shape
    starts, acrosses, downs = places[0], places[1], places[2]
    xx, yx, wx = matrix[0, 0], matrix[1, 0], matrix[2, 0]
    x0, y0 = matrix[0, 1] * row + matrix[0, 2], matrix[1, 1] * row + matrix[1, 2]
    w0 = matrix[2, 1] * row + matrix[2, 2]
    is_affine = wx == 0 and w0 == 1
    for column in range(len(starts)):
        step = float64(int32(column))
        x, y = xx * step + x0, yx * step + y0
        if not is_affine:
            x, y = x / (wx * step + w0), y / (wx * step + w0)
        inside = (x > -_SNAP) & (x < width - 1 + _SNAP) & (y > -_SNAP) & (y < height - 1 + _SNAP)
        left, top = floor(x + _SNAP), floor(y + _SNAP)
        starts[column] = top * width + left if inside else -1.0
        acrosses[column], downs[column] = x - left, y - top
