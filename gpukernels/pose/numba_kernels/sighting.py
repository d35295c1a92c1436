"""Find shapes in frames and cut windows around them. ``sighting.cu`` gives the same bits.

`limits` and `sizes` are the heights and the counts of `Rules`, in its order.
"""

from typing import Any

import numpy as np

from gpukernels._jit import lean_helper, lean_inline, lean_kernel

F = np.float32
#: In a patch, a part of the outline whose height is unknown.
HOLE = F(np.inf)
NAN, ZERO, HALF = F(np.nan), F(0), F(0.5)
_DOWN, _ACROSS = (0, 1, 1, 1), (1, 0, 1, -1)
_BELOW, _ABOVE, _HIDDEN = 0, 1, 2
_UNLABELLED = -2


@lean_kernel()
def bin_heights(
    frame: Any, top: int, left: int, binning: int, reading: Any, ground: Any, gain: Any, out: Any
) -> None:
    """A cell's height, from the mean of its valid pixels. `reading` is the unit and two blanks."""
    unit, blank, other_blank = reading[0], reading[1], reading[2]
    rows, cols = out.shape
    for row in range(rows):
        if binning == 1:  # vectorised
            line = frame[top + row, left:]
            for col in range(cols):
                value = F(line[col])
                valid = (abs(value) < HOLE) & (value != blank) & (value != other_blank)
                height = (value * unit - ground[row, col]) * gain[row, col]
                out[row, col] = height if valid else NAN
            continue
        for col in range(cols):
            total, count = ZERO, 0
            for down in range(binning):
                line = frame[top + row * binning + down, left + col * binning :]
                for across in range(binning):
                    value = F(line[across])
                    if abs(value) < HOLE and value != blank and value != other_blank:
                        total += value
                        count += 1
            height = (total / F(count) * unit - ground[row, col]) * gain[row, col]
            out[row, col] = height if count else NAN


@lean_inline()
def _ends_above(states: Any, row: int, col: int, down: int, across: int, reach: int) -> bool:
    for _ in range(reach):
        row, col = row + down, col + across
        if not (0 <= row < states.shape[0] and 0 <= col < states.shape[1]):
            return False
        if states[row, col] != _HIDDEN:
            return bool(states[row, col] == _ABOVE)
    return False


@lean_helper()
def _mark(heights: Any, scenery: Any, limits: Any, reach: int, states: Any, marks: Any) -> None:
    """Mark what is high enough, and what is hidden between two such cells."""
    least, level, ceiling = limits[0], limits[1], limits[2]
    rows, cols = heights.shape
    for row in range(rows):
        for col in range(cols):
            height = heights[row, col]
            above = (height >= level) & (height - scenery[row, col] > least)
            states[row, col] = np.uint8(above) if height <= ceiling else np.uint8(_HIDDEN)
    for row in range(rows):
        for col in range(cols):
            marks[row, col] = states[row, col] == _ABOVE
        for col in range(cols):
            if states[row, col] == _HIDDEN and scenery[row, col] < level:
                for way in range(4):
                    down, across = _DOWN[way], _ACROSS[way]
                    if _ends_above(states, row, col, down, across, reach) and _ends_above(
                        states, row, col, -down, -across, reach
                    ):
                        marks[row, col] = 1
                        break


@lean_inline()
def _in_disc(down: int, across: int, radius: int) -> bool:
    return down * down + across * across <= radius * radius + radius


@lean_inline()
def _fills_disc(marks: Any, row: int, col: int, radius: int) -> bool:
    for down in range(-radius, radius + 1):
        for across in range(-radius, radius + 1):
            if _in_disc(down, across, radius) and not marks[row + down, col + across]:
                return False
    return True


@lean_kernel()
def find_blobs(
    heights: Any,
    scenery: Any,
    limits: Any,
    sizes: Any,
    flags: Any,
    queue: Any,
    labels: Any,
    blobs: Any,
) -> None:
    """Label the opened marks by their first cell, and list the largest that have a fitting area.

    A row of `blobs` is the label, the area, the sums of rows and columns, and the top in whole mm.
    """
    radius, smallest, largest = sizes[0], sizes[3], sizes[4]
    rows, cols = heights.shape
    marks = flags[1]
    _mark(heights, scenery, limits, sizes[2], flags[0], marks)
    for row in range(rows):
        for col in range(cols):
            labels[row, col] = -1
    for row in range(radius, rows - radius):
        for col in range(radius, cols - radius):
            if marks[row, col] and _fills_disc(marks, row, col, radius):
                for down in range(-radius, radius + 1):
                    for across in range(-radius, radius + 1):
                        if _in_disc(down, across, radius):
                            labels[row + down, col + across] = _UNLABELLED

    for first_row in range(rows):
        for first_col in range(cols):
            if labels[first_row, first_col] != _UNLABELLED:
                continue
            label = first_row * cols + first_col
            labels[first_row, first_col] = queue[0] = label
            area, done, row_sum, col_sum, top = 1, 0, 0, 0, 0
            while done < area:
                row, col = queue[done] // cols, queue[done] % cols
                done, row_sum, col_sum = done + 1, row_sum + row, col_sum + col
                if heights[row, col] <= limits[2]:
                    top = max(top, int(heights[row, col]) + 1)
                for r, c in ((row - 1, col), (row + 1, col), (row, col - 1), (row, col + 1)):
                    if 0 <= r < rows and 0 <= c < cols and labels[r, c] == _UNLABELLED:
                        labels[r, c], queue[area] = label, r * cols + c
                        area += 1
            place = len(blobs)
            while smallest <= area <= largest and place and blobs[place - 1, 1] < area:
                place -= 1
                if place + 1 < len(blobs):
                    for column in range(5):
                        blobs[place + 1, column] = blobs[place, column]
            if place < len(blobs):
                blobs[place, 0], blobs[place, 1], blobs[place, 4] = label, area, top
                blobs[place, 2], blobs[place, 3] = row_sum, col_sum


@lean_inline()
def _is_cable(heights: Any, row: int, col: int, limits: Any, apart: int) -> bool:
    height = heights[row, col]
    rows, cols = heights.shape
    if height > limits[2]:
        return True
    if height > limits[3] and apart <= row < rows - apart and apart <= col < cols - apart:
        for way in range(4):
            down, across = apart * _DOWN[way], apart * _ACROSS[way]
            one, other = heights[row + down, col + across], heights[row - down, col - across]
            if not (height - one <= limits[4] or height - other <= limits[4]):
                return True
    return False


@lean_helper()
def _is_attached(
    heights: Any,
    labels: Any,
    scenery: Any,
    least: Any,
    label: int,
    row: int,
    col: int,
    way: tuple[int, int],
    reach: int,
) -> bool:
    """Whether a straight way leads to the blob without touching the floor, as from a low head."""
    n_steps = max(abs(way[0]), abs(way[1]))
    for step in range(1, min(n_steps, reach) + 1):
        r = min((2 * (row * n_steps + step * way[0]) + n_steps) // (2 * n_steps), len(labels) - 1)
        c = (2 * (col * n_steps + step * way[1]) + n_steps) // (2 * n_steps)
        c = min(c, labels.shape[1] - 1)
        if labels[r, c] >= 0:
            return bool(labels[r, c] == label)
        if heights[r, c] - scenery[r, c] <= HALF * least:
            return False
    return False


@lean_kernel()
def cut_patch(
    heights: Any,
    labels: Any,
    scenery: Any,
    limits: Any,
    sizes: Any,
    label: int,
    top: int,
    left: int,
    patch: Any,
) -> None:
    """The heights of one blob, its margin and its low parts. All else that is seen is 0."""
    least, margin, side = limits[0], sizes[1], len(patch)
    rows, cols = heights.shape
    for r in range(side):
        for c in range(side):
            patch[r, c] = 0
    for row in range(max(0, top - margin), min(rows, top + side + margin)):
        for col in range(max(0, left - margin), min(cols, left + side + margin)):
            if labels[row, col] == label:
                for r in range(max(0, row - top - margin), min(side, row - top + margin + 1)):
                    for c in range(max(0, col - left - margin), min(side, col - left + margin + 1)):
                        if _in_disc(r + top - row, c + left - col, margin):
                            patch[r, c] = 1
    for r in range(side):
        for c in range(side):
            row, col = top + r, left + c
            if not (0 <= row < rows and 0 <= col < cols):
                patch[r, c] = NAN
                continue
            height, behind, own = heights[row, col], scenery[row, col], labels[row, col] == label
            is_near = own or (labels[row, col] < 0 and patch[r, c] != 0)
            if not is_near and labels[row, col] < 0:
                to_middle = side // 2 - r, side // 2 - c
                is_near = _is_attached(
                    heights, labels, scenery, least, label, row, col, to_middle, sizes[2]
                )
            if np.isnan(height):
                patch[r, c] = HOLE if own else (ZERO if behind >= least else NAN)
            elif not is_near or (behind >= least and not height - behind > least):
                patch[r, c] = 0
            elif _is_cable(heights, row, col, limits, sizes[0] + (1 if own else 3)):
                patch[r, c] = HOLE if own else NAN
            else:
                patch[r, c] = height


@lean_kernel()
def reproject(patch: Any, view: Any, n_steps: int, drop: Any, limits: Any, window: Any) -> None:
    """Let a plumb line down over each pixel, `drop` mm at a time, until it meets the patch.

    `view` is (3, 4), from the window's column, row, a height and 1 to the patch.
    """
    side = len(patch)
    for r in range(side):
        for c in range(side):
            u = view[0, 0] * F(c) + view[0, 1] * F(r) + view[0, 3]
            v = view[1, 0] * F(c) + view[1, 1] * F(r) + view[1, 3]
            w = view[2, 0] * F(c) + view[2, 1] * F(r) + view[2, 3]
            found, behind, in_hole = NAN, ZERO, False
            for step in range(n_steps, -1, -1):
                z = F(step) * drop
                inverse = F(1) / (w + view[2, 2] * z)
                col, row = (u + view[0, 2] * z) * inverse, (v + view[1, 2] * z) * inverse
                seen = ZERO
                if ZERO <= row < F(side) and ZERO <= col < F(side):
                    seen = patch[int(row), int(col)]
                if seen == HOLE:
                    in_hole = in_hole or limits[1] <= z <= limits[3]
                elif seen >= z or step == 0:
                    # A surface far above the plumb line only hides it from the camera. What
                    # shows just behind tells whether the hidden place is on the body.
                    if seen - z <= drop + HALF * limits[4]:
                        found = min(seen, z + drop)
                    elif behind >= limits[1]:
                        found = HOLE
                    break
                else:
                    behind = seen
            window[r, c] = HOLE if in_hole and not found >= limits[1] else found


@lean_kernel()
def measure_window(window: Any, limits: Any, counts: Any, sums: Any) -> None:
    """Turn holes into NaN, and sum 1, r, c, rr, rc and cc over the outline.

    The last sum is the bin of its heights' 90th percentile, of `counts` bins up to the ceiling.
    """
    per_mm, n_known = F(len(counts)) / limits[2], 0
    for level in range(len(counts)):
        counts[level] = 0
    for r in range(len(window)):
        for c in range(len(window)):
            height = window[r, c]
            if height >= limits[1]:
                for column, term in enumerate((1, r, c, r * r, r * c, c * c)):
                    sums[column] += term
                if height == HOLE:
                    window[r, c] = NAN
                else:
                    counts[min(int(height * per_mm), len(counts) - 1)] += 1
                    n_known += 1
    level, below = 0, counts[0]
    while 10 * below < 9 * n_known:
        level += 1
        below += counts[level]
    sums[6] = level
