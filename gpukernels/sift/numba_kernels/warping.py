"""Bilinear warping, as in ``warp.cu``."""

from numpy import rint, uint64

from gpukernels.device.arrays import HostArray
from gpukernels.sift.numba_kernels import exact_kernel, helper

# A place this near to a pixel centre is on it, so that a quarter turn is exact and keeps its edges.
_SNAP = 1e-9


@exact_kernel
def warp_rows(
    image: HostArray,
    matrix: HostArray,
    fill: HostArray,
    ceiling: float,
    start: int,
    stop: int,
    out: HostArray,
) -> None:
    """Fill rows of (rows, cols, channels) `out`. Integers have a `ceiling` above 0, floats 0."""
    height, width, channels = image.shape
    (xx, xy, xt), (yx, yy, yt), (wx, wy, wt) = _row(matrix, 0), _row(matrix, 1), _row(matrix, 2)
    is_affine = wx == 0 and wy == 0 and wt == 1
    one = uint64(1)
    for row in range(uint64(start), uint64(stop)):
        x0, y0, w0 = xy * row + xt, yy * row + yt, wy * row + wt
        for column in range(out.shape[1]):
            x, y = xx * column + x0, yx * column + y0
            if not is_affine:
                x, y = x / (wx * column + w0), y / (wx * column + w0)
            if not (-_SNAP < x < width - 1 + _SNAP and -_SNAP < y < height - 1 + _SNAP):
                for channel in range(channels):
                    out[row, column, channel] = fill[0]
                continue
            whole_x, whole_y = int(x + _SNAP), int(y + _SNAP)
            across, down = x - whole_x, y - whole_y
            left, top = uint64(whole_x), uint64(whole_y)
            for channel in range(channels):
                if across < _SNAP and down < _SNAP:
                    out[row, column, channel] = image[top, left, channel]
                    continue
                value = _along(image, top, left, channel, across)
                if down >= _SNAP:
                    value = (1 - down) * value + down * _along(
                        image, top + one, left, channel, across
                    )
                out[row, column, channel] = min(rint(value), ceiling) if ceiling else value


@helper
def _row(matrix: HostArray, row: int) -> tuple[float, float, float]:
    return matrix[row, 0], matrix[row, 1], matrix[row, 2]


@helper
def _along(image: HostArray, row: int, left: int, channel: int, across: float) -> float:
    """A neighbour of no weight is not read: it may be NaN, or outside."""
    value = 1.0 * image[row, left, channel]
    if across >= _SNAP:
        value = (1 - across) * value + across * image[row, left + uint64(1), channel]
    return float(value)
