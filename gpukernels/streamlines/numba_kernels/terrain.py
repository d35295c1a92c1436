"""From heights to the vectors and cells that lines are traced on.

All rasters here have one shape. What a cell gets depends on no cell further off than `REACH`, so
a window that is built alone equals that part of the whole.
"""

import math

import numpy as np

from gpukernels._jit import kernel, lean_helper, lean_inline
from gpukernels.device.arrays import HostArray
from gpukernels.streamlines.layout import (
    DOWN_SHIFT,
    FAR,
    GUIDED,
    LEVEL,
    NEGLIGIBLE,
    NO_WAY,
    REACH,
    TO_EXIT,
    TO_HIGHER,
    TO_LOWER,
    UP_SHIFT,
    WAY_BITS,
)

# Contours in whole metres are staircases. Their direction is averaged over this many cells around.
_SMOOTHING = 3
# A step across a flat falls by 2 for nearing the lower ground, and by 1 for leaving the higher.
_TILT_PER_STEP = 3
# Terraces that are fewer steps wide than this need no tilt, since their edges are in sight.
_NARROW = 3
# Whole heights that differ by no more than this between neighbours are smoothed like terraces.
_MOST_STEPS = 2
# A shortcut spans at most this many cells of a path, and passes this close to their centres.
_LONGEST_SHORTCUT, _MOST_DETOUR = 4, 0.75
# A cell is a valley's floor if the unit vectors on its two sides close in by more than this.
_MOST_CONVERGENCE = 0.7
# The cosine of the angle between a cell's vector and its way, below which the vector misleads.
_LEAST_AGREEMENT = 0.3
# A summit with fewer cells than this above its saddle is a speck.
_LARGEST_SPECK = 100
# It is also low, or a spike: no higher above its saddle than a few times above its neighbours.
_LOW_SPECK, _SPIKE = 1.0, 2.0
_WIDEST_LEVEL_SPECK = 7
# A neighbour is 4 * (row + 1) + column + 1.
_ITSELF = 5
# Scaled by this and rounded, a unit vector is the nearest of the eight directions.
_TO_NEIGHBOUR = 0.5 / math.sin(math.pi / 8)


@kernel
def find_vectors(
    heights: HostArray, flats: HostArray, sides: HostArray, vectors: HostArray, cells: HostArray
) -> None:
    """Write each cell's unit vector, its ordered height and `LEVEL`, but for the outer ring."""
    rows, cols = heights.shape
    bits = heights.view(np.int32)
    falls = np.zeros((rows, cols, 2), np.int8)
    for row in range(1, rows - 1):
        for col in range(1, cols - 1):
            key = bits[row, col]
            cells[row, col, 0] = key if key >= 0 else -(2**31) - key
            if _is_level(heights, flats, row, col):
                cells[row, col, 1] = LEVEL
            for axis in range(2):
                i, j = axis, 1 - axis
                fall = _step_down(heights, flats, row, col, row + i, col + j)
                fall -= _step_down(heights, flats, row, col, row - i, col - j)
                is_one_sided = math.isnan(heights[row + i, col + j] - heights[row - i, col - j])
                falls[row, col, axis] = 2 * fall if is_one_sided else fall

    for row in range(1, rows - 1):
        dx, dy = sides[row, 0], sides[row, 1]
        for col in range(1, cols - 1):
            height = np.float64(heights[row, col])
            u = _fall(heights[row, col - 1], height, heights[row, col + 1])
            v = _fall(heights[row - 1, col], height, heights[row + 1, col])
            if cells[row, col, 1]:
                u, v = _mean_fall(falls, row, col)
            u, v = u / (dx * dx), v / (dy * dy)
            norm = math.sqrt(u * u + v * v)
            vectors[row, col, 0] = u / norm if abs(u) > NEGLIGIBLE * norm else 0.0
            vectors[row, col, 1] = v / norm if abs(v) > NEGLIGIBLE * norm else 0.0


@kernel
def find_ways(
    heights: HostArray,
    flats: HostArray,
    sides: HostArray,
    vectors: HostArray,
    sign: int,
    skips_specks: bool,
    cells: HostArray,
) -> None:
    """Add each cell's way down, or with a `sign` of -1 up, to the cells `REACH` from the border."""
    rows, cols = heights.shape
    receivers = np.full((rows, cols), _ITSELF, np.uint8)
    for row in range(1, rows - 1):
        for col in range(1, cols - 1):
            receivers[row, col] = _receiver(heights, flats, sides, vectors, sign, row, col)

    path = np.empty((_LONGEST_SHORTCUT, 2), np.int64)
    seen = np.empty((2 * REACH + 1, 2 * REACH + 1), np.bool_)
    shore = np.empty((seen.size, 2), np.int64)
    for row in range(REACH, rows - REACH):
        for col in range(REACH, cols - REACH):
            down, across = _shortcut(heights, receivers, row, col, path)
            is_summit = not (down or across or math.isnan(heights[row, col]))
            if skips_specks and is_summit and flats[TO_LOWER, row, col] <= _WIDEST_LEVEL_SPECK:
                down, across = _past_speck(heights, flats[TO_HIGHER], row, col, seen, shore)
            way = NO_WAY + (down << WAY_BITS) + across
            if way == NO_WAY:
                is_guided = not cells[row, col, 1] & LEVEL
            else:
                # Near the outside, a flat's way up leads to what higher ground the DEM has left.
                to_higher = flats[TO_HIGHER, row, col]
                is_sure = sign > 0 or to_higher & 1 == 1 or to_higher in (0, FAR)
                is_guided = is_sure and _misleads(heights, vectors, sign, row, col, down, across)
            if is_guided:
                way |= GUIDED
            cells[row, col, 1] |= way << (DOWN_SHIFT if sign > 0 else UP_SHIFT)


@lean_inline
def _is_level(heights: HostArray, flats: HostArray, row: int, col: int) -> bool:
    """Whether the cell is on a flat, or on a slope so gentle that whole metres make it steps."""
    height = heights[row, col]
    equal, stepped = 0, True
    for i in range(row - 1, row + 2):
        for j in range(col - 1, col + 2):
            there = heights[i, j]
            equal += there == height
            stepped &= (abs(there - height) <= _MOST_STEPS) & (there == np.floor(there))
    return stepped or (equal > 1 and flats[TO_LOWER, row, col] | flats[TO_HIGHER, row, col] > 1)


@lean_inline
def _step_down(heights: HostArray, flats: HostArray, row: int, col: int, i: int, j: int) -> int:
    """The fall to a neighbour, if a step in height is worth one step across a flat."""
    fall = np.float64(heights[row, col]) - heights[i, j]
    if fall != 0:
        steps = _MOST_STEPS if abs(fall) >= _MOST_STEPS else 1
        return _TILT_PER_STEP * steps * (int(fall > 0) - int(fall < 0))
    to_lower, to_higher = flats[TO_LOWER, row, col], flats[TO_HIGHER, row, col]
    if (to_lower >> 1) + (to_higher >> 1) < _NARROW:
        return 0
    leading = _leading(flats, row, col)
    nearer = (flats[leading, row, col] >> 1) - (flats[leading, i, j] >> 1)
    if leading == TO_LOWER and not to_higher & 1:
        return int(_TILT_PER_STEP * nearer)
    return int(2 * nearer + (flats[TO_HIGHER, i, j] >> 1) - (to_higher >> 1))


@lean_inline
def _leading(flats: HostArray, row: int, col: int) -> int:
    """The distance that leads down from a cell. No path returns from the second to the first."""
    return TO_LOWER if flats[TO_LOWER, row, col] & 1 else TO_EXIT


@lean_inline
def _mean_fall(falls: HostArray, row: int, col: int) -> tuple[np.float64, np.float64]:
    u = v = 0
    for i in range(max(0, row - _SMOOTHING), min(falls.shape[0], row + _SMOOTHING + 1)):
        for j in range(max(0, col - _SMOOTHING), min(falls.shape[1], col + _SMOOTHING + 1)):
            weight = (_SMOOTHING + 1 - abs(i - row)) * (_SMOOTHING + 1 - abs(j - col))
            u += weight * falls[i, j, 0]
            v += weight * falls[i, j, 1]
    return np.float64(u), np.float64(v)


@lean_inline
def _fall(before: float, here: np.float64, after: float) -> np.float64:
    """Minus the difference per cell: central, or one-sided beside the outside."""
    if math.isnan(here) or (math.isnan(before) and math.isnan(after)):
        return np.float64(0)
    if math.isnan(before):
        return here - after
    if math.isnan(after):
        return before - here
    return (np.float64(before) - after) / 2


@lean_inline
def _receiver(
    heights: HostArray,
    flats: HostArray,
    sides: HostArray,
    vectors: HostArray,
    sign: int,
    row: int,
    col: int,
) -> int:
    """Outside if the vector points there; else the steepest; else nearer the flat's end."""
    dx, dy = sides[row, 0], sides[row, 1]
    height = np.float64(heights[row, col])
    u, v = sign * vectors[row, col, 0], sign * vectors[row, col, 1]
    i, j = round(v * _TO_NEIGHBOUR), round(u * _TO_NEIGHBOUR)
    if math.isnan(heights[row + i, col + j]):
        # The shortest way out is across a side.
        if i and j and math.isnan(heights[row, col + j]):
            i = 0
        elif i and j and math.isnan(heights[row + i, col]):
            j = 0
        return int(_ITSELF + 4 * i + j)

    # The vector breaks ties, so that a mirrored DEM has mirrored ways.
    best, steepest, best_score = _ITSELF, 0.0, np.inf
    for i in range(-1, 2):
        for j in range(-1, 2):
            fall = sign * (height - heights[row + i, col + j])
            slope = fall * abs(fall) / (i * i * dy * dy + j * j * dx * dx)
            score = u * j + v * i
            if slope > steepest or (slope == steepest and score > best_score):
                best, steepest, best_score = _ITSELF + 4 * i + j, slope, score
    if best != _ITSELF:
        return best

    layer = _leading(flats, row, col) if sign > 0 else TO_HIGHER
    best_score = -np.inf
    for i in range(-1, 2):
        for j in range(-1, 2):
            there = heights[row + i, col + j]
            score = (u * j + v * i) * (math.sqrt(0.5) if i and j else 1.0)
            if there == height and flats[layer, row + i, col + j] == flats[layer, row, col] - 2:
                score += 4 if i and j else 8  # more than any direction is worth
            elif not (math.isnan(there) and (u or v)):
                continue
            if score > best_score:
                best, best_score = _ITSELF + 4 * i + j, score
    return best


@lean_inline
def _shortcut(
    heights: HostArray, receivers: HostArray, row: int, col: int, path: HostArray
) -> tuple[int, int]:
    """The rows and columns to the furthest cell that the receivers reach in a straight line."""
    down = across = 0
    for n in range(_LONGEST_SHORTCUT):
        receiver = int(np.int64(receivers[row + down, col + across]))
        i, j = down + (receiver >> 2) - 1, across + (receiver & 3) - 1
        if receiver == _ITSELF or (n and i * i + j * j <= down * down + across * across):
            break
        widest = 0
        for k in range(n):
            widest = max(widest, abs(path[k, 0] * j - path[k, 1] * i))
        if widest * widest > _MOST_DETOUR**2 * (i * i + j * j):
            break
        # A shortcut must not clip the outside on its way from one cell of the path to the next.
        if n and (
            math.isnan(heights[row + i, col + j])
            or math.isnan(heights[row + down, col + j])
            or math.isnan(heights[row + i, col + across])
        ):
            break
        path[n, 0], path[n, 1] = down, across = i, j
    return down, across


@lean_inline
def _misleads(
    heights: HostArray, vectors: HostArray, sign: int, row: int, col: int, down: int, across: int
) -> bool:
    """Whether the field is too coarse here: on a valley's floor, or where it leaves the way."""
    along = sign * (vectors[row, col, 0] * across + vectors[row, col, 1] * down)
    if along <= 0 or along * along < _LEAST_AGREEMENT**2 * (across * across + down * down):
        return True
    height, converges = sign * heights[row, col], False
    for i, j in ((0, 1), (1, 0), (1, 1), (1, -1)):
        u = vectors[row - i, col - j, 0] - vectors[row + i, col + j, 0]
        v = vectors[row - i, col - j, 1] - vectors[row + i, col + j, 1]
        closing = sign * (u * j + v * i) * (math.sqrt(0.5) if i and j else 1.0)
        converges |= (
            (closing > _MOST_CONVERGENCE)
            & (sign * heights[row - i, col - j] >= height)
            & (sign * heights[row + i, col + j] >= height)
        )
    return converges


@lean_helper
def _past_speck(
    heights: HostArray, to_higher: HostArray, row: int, col: int, seen: HostArray, shore: HostArray
) -> tuple[int, int]:
    """The way from a small summit to the higher ground beyond its saddle; none from a large one.

    The summit is uncovered from the top, as by falling water. `shore` lists the cells beside it.
    """
    box = slice(row - REACH, row + REACH + 1), slice(col - REACH, col + REACH + 1)
    around, onward = heights[box], to_higher[box]
    height, rise = np.float64(heights[row, col]), 0.0
    for i in range(row - 1, row + 2):
        for j in range(col - 1, col + 2):
            rise += (height - heights[i, j]) / 8 if heights[i, j] < height else 0.0
    lowest_saddle = height - max(_LOW_SPECK, _SPIKE * rise)
    seen[:] = False
    seen[REACH, REACH] = True
    y = x = REACH
    n = 0
    for _ in range(_LARGEST_SPECK):
        for i in range(max(0, y - 1), min(len(seen), y + 2)):
            for j in range(max(0, x - 1), min(len(seen), x + 2)):
                if not seen[i, j] and not math.isnan(around[i, j]):
                    seen[i, j], shore[n, 0], shore[n, 1] = True, i, j
                    n += 1
        if not n:
            break
        highest = 0
        for k in range(1, n):
            i, j, y, x = shore[k, 0], shore[k, 1], shore[highest, 0], shore[highest, 1]
            if (around[i, j], -onward[i, j]) > (around[y, x], -onward[y, x]):
                highest = k
        y, x = shore[highest, 0], shore[highest, 1]
        if around[y, x] < lowest_saddle:
            break
        if around[y, x] > height or (around[y, x] == height and onward[y, x] != FAR):
            return y - REACH, x - REACH
        n -= 1
        shore[highest, 0], shore[highest, 1] = shore[n, 0], shore[n, 1]
    return 0, 0
