"""A plane through a matrix and a field, by a cubic."""

import numpy as np
from numpy import float32, int32, uint64

from gpukernels._jit import kernel, lean_helper, lean_inline
from gpukernels._simd import Lanes, bits, convert, floor, fma, load, lowest_bit, select, store
from gpukernels.device.arrays import HostArray

_LANES = 16
_LANE_NUMBERS = np.arange(_LANES, dtype=np.int32)
# The pixels under a run of lanes, in each of four rows.
_RUN = _LANES + 3


@kernel
def resample(
    plane: HostArray,
    matrix: HostArray,
    field: HostArray,
    nodes: tuple[float, float],
    cubic: HostArray,
    shape: tuple[int, int],
) -> HostArray:
    """``out(p) = plane(matrix @ (p + field(p)))``, or NaN where the plane lacks 4 x 4 pixels.

    Pixel x lies at node ``nodes[0] * x + nodes[1]``, and y likewise. `field` may be empty.
    """
    out, length = np.empty(shape, float32), shape[1] + _LANES
    shifts, parts = np.zeros((2, length), float32), np.empty((3, length), float32)
    corners, spare = np.empty(length, int32), np.zeros(4 * _RUN, float32)
    for row in range(shape[0]):
        if field.size:
            _spread_field(field, nodes, row, shifts)
        _locate(plane.shape, matrix, shifts, row, corners, parts)
        _interpolate(plane.reshape(-1), plane.shape[1], cubic, corners, parts, spare, out[row])
    return out


@lean_inline
def _spread_field(field: HostArray, nodes: tuple[float, float], row: int, out: HostArray) -> None:
    down = min(max(nodes[0] * row + nodes[1], 0.0), field.shape[0] - 1.0)
    top = int(down)
    bottom, lower = min(top + 1, field.shape[0] - 1), down - top
    for col in range(out.shape[1] - _LANES):
        across = min(max(nodes[0] * col + nodes[1], 0.0), field.shape[1] - 1.0)
        left = int(across)
        right, later = min(left + 1, field.shape[1] - 1), across - left
        for k in range(2):
            above = field[top, left, k] * (1 - later) + field[top, right, k] * later
            below = field[bottom, left, k] * (1 - later) + field[bottom, right, k] * later
            out[k, col] = above + lower * (below - above)


@lean_inline
def _locate(
    shape: tuple[int, ...],
    matrix: HostArray,
    shifts: HostArray,
    row: int,
    corners: HostArray,
    parts: HostArray,
) -> None:
    """The flat index of the first of each pixel's 4 x 4, or -1, and its fractions of x and y."""
    height, width = shape
    xx, xy, x1 = float32(matrix[0, 0]), float32(matrix[0, 1]), float32(matrix[0, 2])
    yx, yy, y1 = float32(matrix[1, 0]), float32(matrix[1, 1]), float32(matrix[1, 2])
    wx, wy, w1 = float32(matrix[2, 0]), float32(matrix[2, 1]), float32(matrix[2, 2])
    steps = convert(load(_LANE_NUMBERS, 0, _LANES), float32)
    for col in range(0, len(corners) - _LANES, _LANES):
        u, v = load(shifts, (0, col), _LANES) + (steps + col), load(shifts, (1, col), _LANES) + row
        scale = 1 / fma(u, wx, fma(v, wy, w1))
        x, y = fma(u, xx, fma(v, xy, x1)) * scale, fma(u, yx, fma(v, yy, y1)) * scale
        inside = (x >= 1) & (x < width - 2) & (y >= 1) & (y < height - 2)
        x, y = select(inside, x, 1), select(inside, y, 1)
        whole_x, whole_y = floor(x), floor(y)
        places = convert(whole_y, int32) * width + convert(whole_x, int32)
        store(corners, col, select(inside, places - (width + 1), -1))
        store(parts, (0, col), x - whole_x)
        store(parts, (1, col), y - whole_y)


@lean_inline
def _weights(cubic: HostArray, part: Lanes) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    first, second = _weight(cubic, 0, part), _weight(cubic, 1, part)
    return first, second, _weight(cubic, 2, part), _weight(cubic, 3, part)


@lean_inline
def _weight(cubic: HostArray, k: int, part: Lanes) -> Lanes:
    upper = fma(part, cubic[3, k], cubic[2, k])
    return fma(fma(upper, part, cubic[1, k]), part, cubic[0, k])


@lean_helper
def _interpolate(
    pixels: HostArray,
    width: int,
    cubic: HostArray,
    corners: HostArray,
    parts: HostArray,
    spare: HostArray,
    out: HostArray,
) -> None:
    """Lanes whose pixels lie side by side are done together. Under a small turn that is all."""
    numbers = load(_LANE_NUMBERS, 0, _LANES)
    for col in range(0, len(out), _LANES):
        across = _weights(cubic, load(parts, (0, col), _LANES))
        down = _weights(cubic, load(parts, (1, col), _LANES))
        places = load(corners, col, _LANES)
        due, values = bits(places >= 0), across[0] * np.nan
        while due:
            lane = lowest_bit(due)
            start = corners[uint64(col + lane)] - lane
            is_in_run = (places - numbers == start) & (places >= 0)
            source, gap = pixels, width
            if start < 0 or start + 3 * width + _RUN > len(pixels):
                for k in range(4 * _RUN):
                    at = start + k // _RUN * width + k % _RUN
                    spare[k] = pixels[min(max(at, 0), len(pixels) - 1)]
                source, start, gap = spare, 0, _RUN
            value = across[0] * 0
            for weight in down:
                a, b = load(source, start, _LANES), load(source, start + 1, _LANES)
                c, d = load(source, start + 2, _LANES), load(source, start + 3, _LANES)
                line = fma(a, across[0], fma(b, across[1], fma(c, across[2], d * across[3])))
                value, start = fma(line, weight, value), start + gap
            values, due = select(is_in_run, value, values), due & ~bits(is_in_run)
        if col + _LANES <= len(out):
            store(out, col, values)
        else:
            store(parts, 2, values)
            for k in range(len(out) - col):
                out[col + k] = parts[2, k]
