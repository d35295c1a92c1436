"""Drainage by the textbook, a cell at a time, sharing nothing with the kernels."""

import heapq
from collections import deque
from itertools import pairwise

import numpy as np
from scipy import ndimage

AROUND = [(0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1)]
STEP_OF_CODE = {1 << k: step for k, step in enumerate(AROUND)}
EIGHT = np.ones((3, 3))


def random_dem(seed, shape=None):
    """Hills with pits. By its seed, it has terraces, voids, or a ragged edge."""
    rng = np.random.default_rng(seed)
    shape = shape or tuple(rng.integers(18, 40, 2))
    hills = ndimage.gaussian_filter(rng.normal(size=shape), rng.uniform(0.5, 3))
    heights = 50 + 3 * hills / hills.std() + rng.normal(0, 0.1, shape)
    if seed % 2:
        heights = np.rint(heights / rng.uniform(1, 4))
    if seed % 3:
        heights[ndimage.gaussian_filter(rng.normal(size=shape), 1) > 0.45] = np.nan
    return heights.astype(np.float32)


def neighbours(cell, heights):
    for step in AROUND:
        other = (cell[0] + step[0], cell[1] + step[1])
        is_inside = 0 <= other[0] < heights.shape[0] and 0 <= other[1] < heights.shape[1]
        if is_inside and not np.isnan(heights[other]):
            yield other


def valid_cells(heights):
    return list(map(tuple, np.argwhere(~np.isnan(heights)).tolist()))


def is_on_edge(cell, heights):
    return len(list(neighbours(cell, heights))) < 8


def with_voids_as_pits(heights, max_void):
    labels, count = ndimage.label(np.pad(np.isnan(heights), 1, constant_values=True), EIGHT)
    is_void = np.bincount(labels.ravel(), minlength=count + 1) <= max_void
    is_void[[0, labels[0, 0]]] = False
    return np.where(is_void[labels[1:-1, 1:-1]], -np.inf, heights).astype(np.float32)


def priority_flood(heights):
    filled = heights.copy()
    queue = [(filled[cell], cell) for cell in valid_cells(heights) if is_on_edge(cell, heights)]
    seen = {cell for _, cell in queue}
    heapq.heapify(queue)
    while queue:
        level, cell = heapq.heappop(queue)
        for other in set(neighbours(cell, heights)) - seen:
            seen.add(other)
            filled[other] = max(filled[other], level)
            heapq.heappush(queue, (filled[other], other))
    return filled


def flat_distances(filled):
    flats = {
        cell
        for cell in valid_cells(filled)
        if not is_on_edge(cell, filled)
        and all(filled[other] >= filled[cell] for other in neighbours(cell, filled))
    }

    def count_from(starts):
        steps = np.zeros(filled.shape, np.int32)
        queue = deque(c for c in flats if any(starts(c, o) for o in neighbours(c, filled)))
        for cell in queue:
            steps[cell] = 1
        while queue:
            cell = queue.popleft()
            for other in neighbours(cell, filled):
                if other in flats and not steps[other]:
                    steps[other] = steps[cell] + 1
                    queue.append(other)
        return steps

    to_outlet = count_from(lambda cell, other: other not in flats and filled[other] == filled[cell])
    return to_outlet, count_from(lambda cell, other: filled[other] > filled[cell])


def way_down(receiver, cell):
    """The cells from this one to where its water leaves."""
    way = [cell]
    while code := receiver[way[-1]]:
        step = STEP_OF_CODE[code]
        way.append((way[-1][0] + step[0], way[-1][1] + step[1]))
        assert len(way) <= receiver.size
    return way


def length_of(way, sides):
    return sum(np.hypot(*(np.subtract(b, a)[::-1] * sides[a[0]])) for a, b in pairwise(way))


def strahler(cell, donors):
    above = sorted((strahler(donor, donors) for donor in donors[cell]), reverse=True)
    return above[0] + (above[1:2] == above[:1]) if above else 1
