"""Cutting a drawing into regions, as if its small gaps were closed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from gpukernels.paint.ink import MAIN, PAPER
from gpukernels.regions import Session

LARGEST_HOLE = 4
# Matching takes time and memory as the square of this. Beyond it, the smallest count as holes.
MOST_REGIONS = 1000
_TIP_RADIUS = 10


def find_territories(kinds: NDArray[np.uint8], gap: int, session: Session) -> NDArray[np.int32]:
    """Give every pixel to a region, numbered from 0. Lines and holes go to the nearest.

    Paper is cut wherever a square of side ``2 * gap + 1`` cannot slide through, and each piece
    then grows back to the lines. That seals slanted gaps too, which a plain closing misses.
    Holes are marked as main lines in `kinds`.
    """
    paper = kinds == PAPER
    areas = session.label(paper)
    is_kept = _largest(areas.areas, LARGEST_HOLE + 1)
    seeds = _numbered(is_kept)[areas.labels]
    kinds[paper & (seeds == 0)] = MAIN
    if gap and is_kept.any():
        seeds = _cut_at_gaps(seeds, gap, session)
    seeds = spread(seeds, kinds > MAIN)  # first, so that no trace line is taken across a main one
    return np.asarray(np.maximum(spread(seeds, np.ones_like(paper)) - 1, 0))


def _cut_at_gaps(areas: NDArray[np.int32], gap: int, session: Session) -> NDArray[np.int32]:
    """Share each area that has several cores among them. Both are numbered from 1."""
    paper, n_areas = areas > 0, int(areas.max())
    cores, parents = np.zeros_like(areas), np.zeros(1, np.intp)
    # A region too thin for the full square can still be cut off by the smallest.
    for radius in sorted({gap, 1}, reverse=True):
        found = session.label(ndimage.minimum_filter(paper, 2 * radius + 1))
        sizes, owners = found.areas.copy(), np.zeros(found.count + 1, np.intp)
        sizes[found.labels[cores > 0]] = 0
        owners[found.run_labels] = areas[found.runs[:, 0], found.runs[:, 1]]
        room = max(0, MOST_REGIONS - n_areas - len(parents))
        is_new = _largest(sizes, (2 * gap + 1) ** 2, room)
        cores += _numbered(is_new, len(parents) - 1)[found.labels]
        parents = np.r_[parents, owners[is_new]]
    is_cut = np.bincount(parents, minlength=n_areas + 1) > 1
    is_whole = ~is_cut & (np.arange(n_areas + 1) > 0)
    seeds = _numbered(is_whole)[areas] + _numbered(is_cut[parents], is_whole.sum())[cores]
    return spread(seeds, is_cut[areas])


def _numbered(is_chosen: NDArray[np.bool_], after: int = 0) -> NDArray[np.int32]:
    return np.where(is_chosen, after + np.cumsum(is_chosen), 0).astype(np.int32)


def spread(labels: NDArray[Any], allowed: NDArray[np.bool_]) -> NDArray[Any]:
    """Give each allowed pixel that is 0 the label that is the fewest steps away through them."""
    padded, waiting = np.pad(labels, 1), np.pad(allowed & (labels == 0), 1)
    flat, is_waiting = padded.reshape(-1), waiting.reshape(-1)
    steps = np.array([-1, 1, -padded.shape[1], padded.shape[1]])
    front = np.flatnonzero(is_waiting)
    while len(front):
        nearest = flat[front + steps[:, None]].max(axis=0)
        reached = front[nearest > 0]
        flat[reached], is_waiting[reached] = nearest[nearest > 0], False
        beside = (reached + steps[:, None]).ravel()
        front = np.unique(beside[is_waiting[beside]])
    return padded[1:-1, 1:-1]


def extend_lines(kinds: NDArray[np.uint8], reach: int) -> None:
    """Continue each line that ends within `reach` of a border, heading for it, as a main line."""
    drawn = kinds != PAPER
    for turns in range(4):
        lines, marks = np.rot90(drawn, turns), np.rot90(kinds, turns)
        for y, x, slope in _ends_facing_up(lines, reach):
            ys = np.arange(y - 1, -1, -1)
            xs = np.rint(x + slope * (y - ys)).astype(int)
            ys, xs = (at[(xs >= 0) & (xs < lines.shape[1])] for at in (ys, xs))
            if not lines[ys, xs].any():
                marks[ys, xs] = MAIN


def _ends_facing_up(lines: NDArray[np.bool_], reach: int) -> list[tuple[int, int, float]]:
    """Tips that one stroke leads up to, with the columns that it moves for each row."""
    r = _TIP_RADIUS
    strip = np.pad(lines[: reach + r + 1], r)
    has_line_above = np.roll(ndimage.maximum_filter1d(strip, 5, axis=1), 1, axis=0)
    tips, n_tips = ndimage.label(strip & ~has_line_above)
    ends = []
    for rows, cols in ndimage.find_objects(tips, n_tips):
        y, x = rows.start, (cols.start + cols.stop - 1) // 2
        near = ndimage.label(strip[y - r : y + r + 1, x - r : x + r + 1], np.ones((3, 3)))[0]
        leaving = near == near[r, r]
        leaving[1:-1, 1:-1] = False
        if y - r <= reach and ndimage.label(leaving)[1] == 1 and leaving.sum() <= r:
            dy, dx = np.argwhere(leaving).mean(axis=0) - r
            if abs(dx) <= dy:
                ends.append((y - r, x - r, -dx / dy))
    return ends


def _largest(areas: NDArray[np.int64], least: int, most: int = MOST_REGIONS) -> NDArray[np.bool_]:
    """Which labels have at least `least` pixels and are among the `most` largest."""
    is_chosen = np.zeros(len(areas), bool)
    is_chosen[1 + np.argsort(-areas[1:], kind="stable")[:most]] = True
    return is_chosen & (areas >= least)
