"""Distances across level ground. They have a halo of one cell, which is only read."""

import math

import numpy as np

from gpukernels._jit import kernel
from gpukernels.device.arrays import HostArray
from gpukernels.streamlines.layout import FAR, TO_EXIT, TO_HIGHER, TO_LOWER

# More than any distance within a flat.
_LONG_WAY = 1 << 29


@kernel
def start(heights: HostArray, distances: HostArray) -> None:
    """1 beside the ground that is sought, or 0 if also near the outside; else `FAR`.

    `heights` have a halo of 2 here, and elsewhere of 1.
    """
    for row in range(heights.shape[0] - 4):
        for col in range(heights.shape[1] - 4):
            height = heights[row + 2, col + 2]
            lower = higher = is_open = math.isnan(height)
            for i in range(1, 4):
                for j in range(1, 4):
                    lower |= heights[row + i, col + j] < height
                    higher |= heights[row + i, col + j] > height
            for i in range(5):
                for j in range(5):
                    is_open |= math.isnan(heights[row + i, col + j])
            distances[TO_LOWER, row + 1, col + 1] = int(not is_open) if lower else FAR
            distances[TO_HIGHER, row + 1, col + 1] = int(not is_open) if higher else FAR


@kernel
def start_to_exit(heights: HostArray, distances: HostArray, filled: bool) -> None:
    """A flat with no higher ground leaves by the outside only as a last resort."""
    for row in range(1, heights.shape[0] - 1):
        for col in range(1, heights.shape[1] - 1):
            drains, is_open = distances[TO_LOWER, row, col] <= 1, False
            for i in range(row - 1, row + 2):
                for j in range(col - 1, col + 2):
                    is_open |= math.isnan(heights[i, j])
            to_higher, first = distances[TO_HIGHER, row, col], FAR
            if to_higher != FAR:
                if drains or is_open:
                    first = _LONG_WAY - (to_higher & ~1)
            elif drains:
                first = 0
            elif is_open and filled:
                first = _LONG_WAY
            distances[TO_EXIT, row, col] = first


@kernel
def find_sources(heights: HostArray, distances: HostArray, found: HostArray) -> int:
    """List the cells that can shorten a neighbour's distance. Returns how many."""
    rows, cols = heights.shape
    n = 0
    for row in range(rows):
        for col in range(cols):
            height, offer, helps = heights[row, col], distances[row, col] + 2, False
            for i in range(max(1, row - 1), min(rows - 1, row + 2)):
                for j in range(max(1, col - 1), min(cols - 1, col + 2)):
                    helps |= (heights[i, j] == height) & (distances[i, j] > offer)
            if helps:
                found[n] = row * cols + col
                n += 1
    return n


@kernel
def spread(
    heights: HostArray,
    distances: HostArray,
    sources: HostArray,
    starts: HostArray,
    queue: HostArray,
) -> None:
    """Search breadth first among equal heights. `sources` are in order of their `starts`."""
    rows, cols = heights.shape
    flat = distances.reshape(-1)
    taken = head = tail = 0
    while taken < len(sources) or head < tail:
        if head == tail or (taken < len(sources) and starts[taken] <= flat[queue[head]]):
            cell = np.int64(sources[taken])
            taken += 1
        else:
            cell = np.int64(queue[head])
            head += 1
        row, col = divmod(cell, cols)
        height, offer = heights[row, col], flat[cell] + 2
        for i in range(max(1, row - 1), min(rows - 1, row + 2)):
            for j in range(max(1, col - 1), min(cols - 1, col + 2)):
                if heights[i, j] == height and distances[i, j] > offer:
                    distances[i, j], queue[tail] = offer, i * cols + j
                    tail += 1
