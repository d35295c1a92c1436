"""From each pit, the path of least digging to lower ground."""

import heapq

import numpy as np

from gpukernels._jit import kernel, lean_helper
from gpukernels.device.arrays import HostArray
from gpukernels.drainage.codes import (
    BREACH_LENGTH_BITS,
    BREACH_STEPS_PER_SIDE,
    COL_STEPS,
    DIGS_PER_HEIGHT,
    MOST_DIG,
    ROW_STEPS,
    STEP_KINDS,
)

_UNSEEN = np.iinfo(np.int64).max


@lean_helper
def _is_pit(heights: HostArray, row: int, col: int) -> bool:
    """Of a level floor, only the cells at its walls are pits."""
    has_wall = False
    for k in range(8):
        beside = heights[row + ROW_STEPS[k], col + COL_STEPS[k]]
        if not beside >= heights[row, col] > -np.inf:
            return False
        has_wall |= beside > heights[row, col]
    return has_wall


@lean_helper
def _cost(height: float, floor: float, length: int) -> int:
    dig = np.int64(np.ceil(min(max(0.0, height - floor) * DIGS_PER_HEIGHT, MOST_DIG)))
    return int((dig * length << BREACH_LENGTH_BITS) + length)


@kernel
def breach(heights: HostArray, steps: HostArray, reach: float, margin: int, out: HostArray) -> None:
    """Lower `out` along a cut from each pit.

    Keys are whole numbers and ties go by place, so any order of search finds the same cut.
    """
    keys = np.full((2 * margin + 1, 2 * margin + 1), _UNSEEN)
    lengths = np.empty(8, np.int64)
    for row in range(margin + 1, len(heights) - margin - 1):
        longer = max(steps[row, 0], steps[row, 1])
        for k in range(8):
            lengths[k] = max(1, np.rint(steps[row, STEP_KINDS[k]] / longer * BREACH_STEPS_PER_SIDE))
        for col in range(margin + 1, heights.shape[1] - margin - 1):
            if _is_pit(heights, row, col):
                rows = slice(row - margin, row + margin + 1)
                cols = slice(col - margin, col + margin + 1)
                _cut(
                    heights[rows, cols], steps[row], lengths, reach + longer, keys, out[rows, cols]
                )


@kernel
def _cut(
    heights: HostArray,
    sides: HostArray,
    lengths: HostArray,
    radius: float,
    keys: HostArray,
    out: HostArray,
) -> None:
    """Dijkstra's search from the middle of a square."""
    side, middle = len(keys), len(keys) // 2
    floor = np.float64(heights[middle, middle])
    keys[middle, middle] = 0
    frontier, seen = [(0, middle, middle)], [(middle, middle)]
    while frontier:
        key, row, col = heapq.heappop(frontier)
        if key > keys[row, col]:
            continue
        if heights[row, col] < floor:
            if key >> BREACH_LENGTH_BITS:
                _lower_path(heights, lengths, keys, row, col, out)
            break
        for k in range(8):
            r, c = row + ROW_STEPS[k], col + COL_STEPS[k]
            if not (0 <= r < side and 0 <= c < side and heights[r, c] > -np.inf):
                continue
            x, y = (c - middle) * sides[0], (r - middle) * sides[1]
            further = key + _cost(np.float64(heights[r, c]), floor, lengths[k])
            if further < keys[r, c] and x * x + y * y <= radius * radius:
                keys[r, c] = further
                seen.append((r, c))
                heapq.heappush(frontier, (further, r, c))
    for row, col in seen:
        keys[row, col] = _UNSEEN


@lean_helper
def _lower_path(
    heights: HostArray, lengths: HostArray, keys: HostArray, row: int, col: int, out: HostArray
) -> None:
    side, middle, low_bits = len(keys), len(keys) // 2, (1 << BREACH_LENGTH_BITS) - 1
    floor = np.float64(heights[middle, middle])
    fall = (heights[row, col] - floor) / (keys[row, col] & low_bits)
    while keys[row, col]:
        for k in range(8):
            r, c = row + ROW_STEPS[k], col + COL_STEPS[k]
            before = keys[row, col] - _cost(np.float64(heights[row, col]), floor, lengths[k])
            if 0 <= r < side and 0 <= c < side and keys[r, c] == before:
                row, col = r, c
                break
        out[row, col] = min(out[row, col], np.float32(floor + fall * (keys[row, col] & low_bits)))
