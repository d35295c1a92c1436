"""The pictures that the optical flow compares, and how well a flow fits the lines."""

import numpy as np
from numpy import float32, int32, int64, uint8, uint64

from gpukernels._jit import lean_inline, lean_kernel
from gpukernels.device.arrays import HostArray
from gpukernels.paint.tables import DIAGONAL, FINE_BITS, HIT, KNIGHT, STRAIGHT
from gpukernels.regions.tables import FLAGS, LABEL, STOP

#: Distances are worked out within a frame of this width, which a knight's move does not leave.
FRAME = 2
_ONE, _TWO, _THREE, _FOUR = uint64(1), uint64(2), uint64(3), uint64(4)
_FINE = 1 << FINE_BITS


@lean_kernel
def mark_lines(
    row_starts: HostArray, runs: HostArray, ys: HostArray, xs: HostArray, framed: HostArray
) -> None:
    """Zero the distance where each line pixel is seen: at `ys` and `xs`, unless one is -1."""
    for y in range(uint64(len(ys))):
        start = uint64(0)
        for run in range(uint64(row_starts[y]), uint64(row_starts[y + _ONE])):
            stop = uint64(runs[run, STOP])
            if runs[run, FLAGS] and ys[y] >= 0:
                for x in range(start, stop):
                    if xs[x] >= 0:
                        framed[uint64(ys[y] + FRAME), uint64(xs[x] + FRAME)] = 0
            start = stop


@lean_kernel
def sweep(framed: HostArray, step: int, row: HostArray) -> None:
    """Carry chamfer distances down and right if `step` is 1, or up and left if it is -1.

    `row` is scratch, so that the compiler sees no overlap with the rows that are read.
    """
    side = len(row)
    first = 0 if step > 0 else side - 1
    for count in range(side):
        y = FRAME + first + step * count
        here, near, far = uint64(y), uint64(y - step), uint64(y - 2 * step)
        for x in range(uint64(side)):
            knight = min(
                min(framed[near, x], framed[near, x + _FOUR]),
                min(framed[far, x + _ONE], framed[far, x + _THREE]),
            )
            diagonal = min(framed[near, x + _ONE], framed[near, x + _THREE])
            row[x] = min(
                min(int32(knight + KNIGHT), int32(diagonal + DIAGONAL)),
                min(int32(framed[near, x + _TWO] + STRAIGHT), framed[here, x + _TWO]),
            )
        # Less the way come so far, the distance is a running minimum: one instruction a pixel.
        least = int64(row[first])
        for along in range(side):
            x = uint64(first + step * along)
            least = min(least, row[x] - along * STRAIGHT)
            framed[here, x + _TWO] = least + along * STRAIGHT


@lean_kernel
def shade(
    row_starts: HostArray,
    runs: HostArray,
    ys: HostArray,
    xs: HostArray,
    framed: HostArray,
    weights: HostArray,
    fade: HostArray,
    distances: HostArray,
    pictures: HostArray,
) -> None:
    """Fill a view whose pixels come from the rows `ys` and the ascending columns `xs`."""
    for y in range(uint64(len(ys))):
        run = uint64(row_starts[uint64(ys[y])])
        for x in range(uint64(len(xs))):
            while runs[run, STOP] <= xs[x]:
                run += _ONE
            distance = distances[y, x] = framed[y + _TWO, x + _TWO]
            glow = _faded(fade, distance)
            mass = weights[uint64(runs[run, LABEL])] + float32(0.3) * glow
            pictures[0, y, x] = uint8(int32(float32(255) * glow))
            pictures[1, y, x] = uint8(int32(float32(255) * mass))


@lean_kernel
def sum_hits(
    points: HostArray,
    owners: HostArray,
    frames: HostArray,
    flow: HostArray,
    distances: HostArray,
    fade: HostArray,
    sums: HostArray,
) -> None:
    """Carry each point (x, y), and add how near a line it lands, and 1, to its owner's sums."""
    last = len(flow) - 1.0
    from_x, from_y, from_scale = frames[0, 0], frames[0, 1], frames[0, 2]
    to_x, to_y, to_scale = frames[1, 0], frames[1, 1], frames[1, 2]
    back = 1 / to_scale
    for point in range(uint64(len(points))):
        x, y = (points[point, 0] - from_x) * from_scale, (points[point, 1] - from_y) * from_scale
        row, column = _nearest(y, last), _nearest(x, last)
        x, y = to_x + (x + flow[row, column, 0]) * back, to_y + (y + flow[row, column, 1]) * back
        row, column = _nearest((y - to_y) * to_scale, last), _nearest((x - to_x) * to_scale, last)
        owner = uint64(owners[point])
        sums[owner, 0] += int64(_faded(fade, distances[row, column]) * float32(HIT))
        sums[owner, 1] += 1


@lean_inline
def _faded(fade: HostArray, distance: int) -> float32:
    return float32(
        fade[uint64(distance & _FINE - 1)] * fade[uint64(_FINE + (distance >> FINE_BITS))]
    )


@lean_inline
def _nearest(at: float, last: float) -> uint64:
    """NaN gives 0."""
    return uint64(int64(np.rint(min(at, last) if at > 0 else 0.0)))
