"""Looking ahead from the ends of strokes. Points are complex numbers, x + iy."""

import numpy as np

from gpukernels._jit import kernel
from gpukernels.device.arrays import HostArray


@kernel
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


@kernel
def look_ahead(
    lines: HostArray, starts: HostArray, headings: HostArray, turns: HostArray, reach: float
) -> HostArray:
    """For each start the nearest `first_ink` over the `turns`, with a liking for straight on."""
    found = np.full(len(starts), complex(np.nan))
    for end in range(len(starts)):
        best = reach
        for turn in turns:
            met = first_ink(lines, starts[end], headings[end] * turn, best * turn.real)
            cost = abs(met - starts[end]) / turn.real
            if cost < best:
                best, found[end] = cost, met
    return found
