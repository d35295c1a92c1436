"""Filling by the pits that cells drain to, and the passes between those."""

from typing import Any

import numpy as np

from gpukernels._jit import inline, kernel
from gpukernels.device.arrays import HostArray
from gpukernels.drainage.codes import DEPTH_BITS, LEAVES, MOST_DEPTH, NEGLIGIBLE

_RECENT_PASSES = 1 << 14


@kernel
def clean(heights: HostArray, sea_level: np.float32, out: HostArray) -> tuple[int, int]:
    """On flat arrays. Returns the cells that are NaN, and those at sea level."""
    n_void = n_level = 0
    for i in range(len(heights)):
        height = heights[i]
        height = np.float32(0) if abs(height) < np.float32(NEGLIGIBLE) else height
        height = height if abs(height) < np.float32(np.inf) else np.float32(np.nan)
        n_void += height != height
        n_level += height == sea_level
        out[i] = height
    return n_void, n_level


@inline
def _lower(height: Any, code: int, lowest: Any, best: Any) -> tuple[Any, Any]:
    is_lower = height < lowest
    return (height if is_lower else lowest), (np.uint8(code) if is_lower else best)


@inline
def _no_higher(height: Any, code: int, lowest: Any, best: Any) -> tuple[Any, Any]:
    is_lower = height <= lowest
    return (height if is_lower else lowest), (np.uint8(code) if is_lower else best)


@kernel
def point_down(heights: HostArray, direction: HostArray, labels: HostArray) -> None:
    """Point each inner cell to its lowest neighbour. `labels` is 0 at and beside NaN, else -1.

    Of equal heights the earlier in the raster counts as lower, so a flat makes few pits.
    """
    for row in range(1, len(heights) - 1):
        above, here, below = heights[row - 1], heights[row], heights[row + 1]
        codes, marks = direction[row, 1:], labels[row, 1:]
        for col in range(len(here) - 2):
            lowest, best = here[col + 1], np.uint8(LEAVES)
            lowest, best = _no_higher(here[col], 4, lowest, best)
            lowest, best = _no_higher(above[col + 2], 7, lowest, best)
            lowest, best = _no_higher(above[col + 1], 6, lowest, best)
            lowest, best = _no_higher(above[col], 5, lowest, best)
            lowest, best = _lower(here[col + 2], 0, lowest, best)
            lowest, best = _lower(below[col], 3, lowest, best)
            lowest, best = _lower(below[col + 1], 2, lowest, best)
            lowest, best = _lower(below[col + 2], 1, lowest, best)
            outside = False
            for k in range(3):
                outside |= np.isnan(above[col + k]) | np.isnan(here[col + k])
                outside |= np.isnan(below[col + k])
            codes[col] = best
            marks[col] = 0 if outside else -1


@kernel
def label_downstream(
    direction: HostArray, offsets: HostArray, labels: HostArray, next_label: int
) -> int:
    """Give each cell labelled -1 the first label downstream, or a new one if it ends without.

    On flat arrays. Returns the next label that is free. Until a cell has its label, it holds the
    complement of a place further down. A sweep each way, with no branch to mispredict, follows
    every stretch of a path that runs its way, and leaves few jumps for the last.
    """
    for at in range(len(labels)):
        place, code, label = np.uint64(at), direction[at], labels[at]
        if label < 0 and code >= LEAVES:
            labels[place] = next_label
            next_label += 1
        elif label < 0:
            below = at + offsets[code]
            further = labels[np.uint64(min(below, at))]
            labels[place] = further if below < at else ~below
    for at in range(len(labels) - 1, -1, -1):
        label = labels[np.uint64(at)]
        labels[np.uint64(at)] = labels[np.uint64(~label if label < 0 else at)]
    for at in range(len(labels)):
        ahead = label = labels[at]
        while label < 0:
            label = labels[np.uint32(~label)]
        labels[at] = label
        while ahead < 0:
            place = np.uint64(~ahead)
            ahead, labels[place] = labels[place], label
    return next_label


@kernel
def find_passes(heights: HostArray, labels: HostArray) -> tuple[HostArray, HostArray, HostArray]:
    """The lowest crossing between each pair of labels. A few pairs come more than once."""
    n_rows, n_cols = heights.shape
    room = 8 * n_cols
    pairs, lowest = np.empty((room, 2), np.int32), np.empty(room, np.float32)
    recent = np.full(_RECENT_PASSES, -1, np.int32)
    n_passes = 0
    for row in range(n_rows):
        if n_passes + 4 * n_cols > len(lowest):
            pairs, lowest = np.concatenate((pairs, pairs)), np.concatenate((lowest, lowest))
        below = min(row + 1, n_rows - 1)
        rows = (labels[row], labels[below], heights[row], heights[below])
        n_passes = _passes_of_row(*rows, pairs, lowest, recent, n_passes)
    return pairs[:n_passes, 0].copy(), pairs[:n_passes, 1].copy(), lowest[:n_passes].copy()


@kernel(_nrt=False)
def _passes_of_row(
    labels: HostArray,
    labels_below: HostArray,
    heights: HostArray,
    heights_below: HostArray,
    pairs: HostArray,
    lowest: HostArray,
    recent: HostArray,
    n_passes: int,
) -> int:
    last = len(labels) - 1
    for col in range(last + 1):
        left, right = np.uint64(max(col - 1, 0)), np.uint64(min(col + 1, last))
        label = labels[col]
        others = (labels[right], labels_below[left], labels_below[col], labels_below[right])
        if (
            not (label ^ others[0])
            | (label ^ others[1])
            | (label ^ others[2])
            | (label ^ others[3])
        ):
            continue
        beside = (heights[right], heights_below[left], heights_below[col], heights_below[right])
        for k in range(4):
            if others[k] == label:
                continue
            height = np.fmax(heights[col], beside[k])
            low, high = min(label, others[k]), max(label, others[k])
            slot = np.uint64((low * 40503 + high) & (_RECENT_PASSES - 1))
            known = recent[slot]
            if known >= 0 and pairs[known, 0] == low and pairs[known, 1] == high:
                lowest[known] = min(lowest[known], height)
            else:
                pairs[n_passes, 0], pairs[n_passes, 1], lowest[n_passes] = low, high, height
                recent[slot] = n_passes
                n_passes += 1
    return n_passes


@kernel
def raise_to(heights: HostArray, labels: HostArray, levels: HostArray) -> None:
    """On flat arrays."""
    for i in range(len(heights)):
        level = levels[np.uint32(labels[i])]
        heights[i] = level if level > heights[i] else heights[i]


@kernel
def measure_rises(
    filled: HostArray, heights: HostArray, depths: HostArray, counts: HostArray, deepest: HostArray
) -> None:
    """`counts` has a row for each integer of `Rises`."""
    for row in range(len(filled)):
        tops, bottoms, out = filled[row], heights[row], depths[row]
        n_valid = n_raised = np.int64(0)
        for col in range(len(tops)):
            depth = tops[col] - bottoms[col]
            depth = np.float32(0) if depth < 0 else depth
            depth = depth if abs(bottoms[col]) < np.float32(np.inf) else np.float32(np.nan)
            out[col] = depth
            n_valid += tops[col] == tops[col]
            n_raised += depth > 0
        counts[0, row], counts[1, row] = n_valid, n_raised
        for col in range(len(tops) if n_raised else 0):
            if out[col] > 0:
                counts[2, row] += np.int64(np.rint(min(out[col], MOST_DEPTH) * 2.0**DEPTH_BITS))
                if out[col] > deepest[row]:
                    deepest[row], counts[3, row] = out[col], col
