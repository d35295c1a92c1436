"""Finding the ends of strokes, and looking ahead from them. Points are complex numbers, x + iy."""

import numpy as np

from gpukernels._jit import lean_inline, lean_kernel
from gpukernels.device.arrays import HostArray


@lean_kernel
def trace_outlines(
    lines: HostArray, is_seen: HostArray, points: HostArray, is_last: HostArray
) -> int:
    """List the pixels round each 8-connected piece of ink, and round its holes. Gives their number.

    The walk keeps the ink on its left. `is_seen` marks the pixels whose left side it has passed.
    """
    rows, cols = lines.shape
    n = 0
    for first_y in range(rows):
        row, before = lines[first_y], 0
        for first_x in range(np.uint64(cols)):
            is_edge, before = row[first_x] != 0 and before == 0, row[first_x]
            if not is_edge or is_seen[first_y, first_x]:
                continue
            x, y, out_x, out_y, first = np.int64(first_x), first_y, -1, 0, n
            while not (out_x == -1 and is_seen[y, x]):
                is_seen[y, x] |= out_x == -1
                next_x, next_y = x + out_y, y - out_x
                if _is_ink(lines, next_x + out_x, next_y + out_y):
                    x, y, out_x, out_y = next_x + out_x, next_y + out_y, -out_y, out_x
                elif _is_ink(lines, next_x, next_y):
                    x, y = next_x, next_y
                else:
                    out_x, out_y = out_y, -out_x
                    continue
                points[n] = complex(x, y)
                n += 1
            if n > first:
                is_last[n - 1] = True
    return n


@lean_inline
def _is_ink(lines: HostArray, x: int, y: int) -> bool:
    return bool(0 <= y < lines.shape[0] and 0 <= x < lines.shape[1] and lines[y, x] != 0)


@lean_kernel
def find_turns(
    points: HostArray,
    stops: HostArray,
    steps: int,
    bluntest: float,
    is_free: HostArray,
    depths: HostArray,
    outward: HostArray,
) -> None:
    """Mark where an outline turns most sharply round ink, and take the stretch near it as used.

    A turn is the triangle of a point and those `steps` before and after it. `outward` gets the
    vector from the middle of its base, which may be `bluntest` times as long as that vector.
    """
    first = 0
    for stop in stops:
        n = stop - first
        span = min(steps, n // 4 + 1)
        for at in range(n if n > 4 else 0):
            before = points[first + (at - span if at >= span else at - span + n)]
            after = points[first + (at + span if at + span < n else at + span - n)]
            out, base = points[first + at] - (before + after) * 0.5, after - before
            depth = np.sqrt(out.real * out.real + out.imag * out.imag)
            is_sharp = depth > span / 2 and abs(base) < bluntest * depth
            if is_sharp and is_free[first + at] and (out.conjugate() * base).imag <= depth:
                depths[first + at], outward[first + at] = depth, out
        for at in range(first, stop):
            if not depths[at]:
                continue
            for step in range(-span, span + 1):
                near = first + (at - first + step) % n
                if depths[near] > depths[at] or (depths[near] == depths[at] and near > at):
                    outward[at] = 0
            for step in range(-span, span + 1 if outward[at] else -span):
                is_free[first + (at - first + step) % n] = False
        first = stop


@lean_kernel
def first_ink(lines: HostArray, start: complex, heading: complex, reach: float) -> complex:
    """The pixel at which a ray out of a stroke meets ink again, or leaves the drawing; else NaN.

    It steps through the sides of pixels, so it cannot slip through a thin slanted line.
    """
    x, y = int(start.real), int(start.imag)
    step_x, step_y = (1 if heading.real > 0 else -1), (1 if heading.imag > 0 else -1)
    per_x, per_y = 1 / abs(heading.real), 1 / abs(heading.imag)
    next_x, next_y, is_out = per_x / 2, per_y / 2, False
    while min(next_x, next_y) <= reach:
        last = complex(x, y)
        if next_x < next_y:
            x, next_x = x + step_x, next_x + per_x
        else:
            y, next_y = y + step_y, next_y + per_y
        if not (0 <= y < lines.shape[0] and 0 <= x < lines.shape[1]):
            return last if is_out else complex(np.nan)
        if lines[y, x] and is_out:
            return complex(x, y)
        # The first steps may graze the stroke's own ragged end.
        is_out |= not lines[y, x] and abs(complex(x, y) - start) > 1.5
    return complex(np.nan)


@lean_kernel
def look_ahead(
    lines: HostArray,
    starts: HostArray,
    headings: HostArray,
    turns: HostArray,
    reach: float,
    found: HostArray,
) -> None:
    """For each start the nearest `first_ink` over the `turns`, with a liking for straight on."""
    for end in range(len(starts)):
        best, found[end] = reach, complex(np.nan)
        for turn in turns:
            met = first_ink(lines, starts[end], headings[end] * turn, best * turn.real)
            cost = abs(met - starts[end]) / turn.real
            if cost < best:
                best, found[end] = cost, met


@lean_kernel
def give_the_gap(
    territories: HostArray,
    lines: HostArray,
    start: complex,
    stop: complex,
    path: HostArray,
    inward: complex,
    pen: int,
) -> None:
    """Give a bridge's `inward` side the paper that the missing piece of line would have covered.

    So a figure keeps its silhouette, with no notch where its outline is broken.
    """
    middle = path[len(path) // 2]
    inner = _region_at(territories, lines, middle + inward)
    outer = _region_at(territories, lines, middle - inward * (pen + 2))
    if min(inner, outer) < 0:
        return  # A side that is so thin has no paper to spare.
    length = abs(stop - start)
    first = min(_ink_beside(lines, start - (stop - start) * (1 / length), -inward, pen), pen)
    last = _ink_beside(lines, stop + (stop - start) * (1 / length), -inward, pen)
    growth = (last - first) / length if last <= pen else 0.0  # A line met side on tells nothing.
    for point in path:
        for offset in range(min(round(first + growth * abs(point - start)), pen) + 1):
            at = point - inward * offset
            if _region_at(territories, lines, at) == outer:
                territories[int(at.imag), int(at.real)] = inner


@lean_inline
def _region_at(territories: HostArray, lines: HostArray, pixel: complex) -> int:
    """-1 on ink and beyond the border."""
    x, y = int(pixel.real), int(pixel.imag)
    is_paper = 0 <= y < lines.shape[0] and 0 <= x < lines.shape[1] and lines[y, x] == 0
    return int(territories[y, x]) if is_paper else -1


@lean_inline
def _ink_beside(lines: HostArray, point: complex, step: complex, pen: int) -> int:
    """How many steps from the point stay on ink, up to one more than `pen`."""
    for steps in range(pen + 1):
        at = point + step * (steps + 1)
        if not _is_ink(lines, round(at.real), round(at.imag)):
            return steps
    return pen + 1
