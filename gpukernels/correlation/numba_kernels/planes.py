"""Cleaning, binning, blurring and resampling."""

import numpy as np
from numpy import float32, int32, uint64

from gpukernels._jit import lean_inline, lean_kernel
from gpukernels._simd import (
    WIDTH,
    Lanes,
    bits,
    convert,
    floor,
    fma,
    gather,
    lane_numbers,
    largest,
    load,
    select,
    store,
)
from gpukernels.device.arrays import HostArray

# A hot pixel lies outside its neighbours' range by this many times that range, and by a share of
# the frame's spread. Among equal neighbours it must be higher, lest lone photons be taken for hot.
_SPIKE_RANGES, _SPIKE_SPREADS, _LONE_SPIKE_SPREADS = 4, 0.25, 2
_NEIGHBOURS_OF_A_HOLE = 6


@lean_kernel
def despike(padded: HostArray, out: HostArray) -> None:
    """Give hot pixels and small holes the middle of their neighbours' range.

    That range leaves out the highest and the lowest, so hot pairs go too. `padded` has a rim of
    one NaN, and a spread of 1.
    """
    one, two = uint64(1), uint64(2)
    for y in range(len(out)):
        above, here, below, target = padded[y], padded[y + 1], padded[y + 2], out[y]
        for x in range(uint64(len(target))):
            lowest = low = float32(np.inf)
            highest = high = float32(-np.inf)
            count = float32(0)
            upper = (above[x], above[x + one], above[x + two], here[x])
            for value in (*upper, here[x + two], below[x], below[x + one], below[x + two]):
                lesser = highest if value > highest else value
                greater = lowest if value < lowest else value
                high, low = lesser if lesser > high else high, greater if greater < low else low
                highest = value if value > highest else highest
                lowest = value if value < lowest else lowest
                count += float32(1) if value == value else float32(0)
            own = here[x + one]
            least = float32(_SPIKE_SPREADS) if high > low else float32(_LONE_SPIKE_SPREADS)
            slack = float32(_SPIKE_RANGES) * (high - low) + least
            is_spike = (high >= low) & ((own > high + slack) | (own < low - slack))
            is_hole = (own != own) & (count >= float32(_NEIGHBOURS_OF_A_HOLE))
            target[x] = float32(0.5) * (low + high) if is_spike | is_hole else own


@lean_kernel
def halve(plane: HostArray, out: HostArray) -> None:
    """The mean of what there is in each 2 x 2 block."""
    one, two = uint64(1), uint64(2)
    for y in range(len(out)):
        upper, lower, target = plane[2 * y], plane[2 * y + 1], out[y]
        for x in range(uint64(len(target))):
            total = count = float32(0)
            left, right = two * x, two * x + one
            for value in (upper[left], upper[right], lower[left], lower[right]):
                total += value if value == value else float32(0)
                count += float32(1) if value == value else float32(0)
            target[x] = total / count


@lean_kernel
def blur(plane: HostArray, taps: HostArray, least: float, rows: HostArray, out: HostArray) -> None:
    """The weighted mean of what there is under five `taps` each way, or NaN if under `least`.

    `rows` is zeroed scratch of (2, width + 4).
    """
    height, width = plane.shape
    totals, weights = rows[0], rows[1]
    two = uint64(2)
    for y in range(height):
        for x in range(uint64(width)):
            totals[x + two] = weights[x + two] = 0
        for k in range(max(0, 2 - y), min(5, height + 2 - y)):
            source, tap = plane[y + k - 2], taps[k]
            for x in range(uint64(width)):
                value = source[x]
                totals[x + two] += tap * value if value == value else float32(0)
                weights[x + two] += tap if value == value else float32(0)
        target, five = out[y], (taps[0], taps[1], taps[2], taps[3], taps[4])
        for x in range(uint64(width)):
            total = weight = float32(0)
            for k in range(5):
                total += five[k] * totals[x + uint64(k)]
                weight += five[k] * weights[x + uint64(k)]
            target[x] = total / weight if weight > float32(least) else float32(np.nan)


@lean_inline
def _weight(cubic: HostArray, k: int, part: Lanes) -> Lanes:
    upper = fma(part, cubic[3, k], cubic[2, k])
    return fma(fma(upper, part, cubic[1, k]), part, cubic[0, k])


@lean_kernel
def resample(
    plane: HostArray,
    matrix: HostArray,
    field: HostArray,
    nodes: tuple[float, float],
    cubic: HostArray,
    rows: HostArray,
    out: HostArray,
) -> None:
    """``out(p) = plane(matrix @ (p + field(p)))``. The plane must have 4 x 4 pixels or more.

    Pixel x lies at node ``nodes[0] * x + nodes[1]``, and y likewise. `field` may be empty. `rows`
    is zeroed scratch of (3, width + WIDTH).
    """
    height, width = plane.shape
    xx, xy, x1 = float32(matrix[0, 0]), float32(matrix[0, 1]), float32(matrix[0, 2])
    yx, yy, y1 = float32(matrix[1, 0]), float32(matrix[1, 1]), float32(matrix[1, 2])
    wx, wy, w1 = float32(matrix[2, 0]), float32(matrix[2, 1]), float32(matrix[2, 2])
    steps = convert(lane_numbers(), float32)
    for row in range(out.shape[0]):
        if field.size:
            down = min(max(nodes[0] * row + nodes[1], 0.0), field.shape[0] - 1.0)
            top = int(down)
            bottom, lower = min(top + 1, field.shape[0] - 1), down - top
            for col in range(out.shape[1]):
                across = min(max(nodes[0] * col + nodes[1], 0.0), field.shape[1] - 1.0)
                left = int(across)
                right, later = min(left + 1, field.shape[1] - 1), across - left
                for k in range(2):
                    above = field[top, left, k] * (1 - later) + field[top, right, k] * later
                    below = field[bottom, left, k] * (1 - later) + field[bottom, right, k] * later
                    rows[k, col] = above + lower * (below - above)
        for col in range(0, out.shape[1], WIDTH):
            u, v = load(rows, (0, col)) + (steps + col), load(rows, (1, col)) + row
            scale = 1 / fma(u, wx, fma(v, wy, w1))
            x, y = fma(u, xx, fma(v, xy, x1)) * scale, fma(u, yx, fma(v, yy, y1)) * scale
            inside = (x >= 1) & (x < width - 2) & (y >= 1) & (y < height - 2)
            x, y = select(inside, x, 1), select(inside, y, 1)
            whole_x, whole_y = floor(x), floor(y)
            places = convert(whole_y, int32) * width + convert(whole_x, int32)
            x, y = x - whole_x, y - whole_y
            first, second = _weight(cubic, 0, x), _weight(cubic, 1, x)
            third, fourth = _weight(cubic, 2, x), _weight(cubic, 3, x)
            value = x * 0
            # Under a small turn most lanes' pixels lie side by side, and need no gather.
            start = largest(select(inside, places - lane_numbers(), -1))
            is_run = bits(inside & (places - lane_numbers() != start)) == 0
            is_run &= (start > width) & (start + 2 * width + 2 + WIDTH <= plane.size)
            for k in range(4):
                offset = (k - 1) * width - 1
                if is_run:
                    at = start + offset
                    a, b = load(plane, (0, at)), load(plane, (0, at + 1))
                    c, d = load(plane, (0, at + 2)), load(plane, (0, at + 3))
                else:
                    a, b, c, d = gather(plane, places, offset, 4)
                line = fma(a, first, fma(b, second, fma(c, third, d * fourth)))
                value = fma(line, _weight(cubic, k, y), value)
            store(rows, (2, col), select(inside, value, np.nan))
        source, target = rows[2], out[row]
        for col in range(uint64(len(target))):
            target[col] = source[col]
