"""From heights to the vectors and cells that lines are traced on."""

import math

import numpy as np

from gpukernels._jit import kernel
from gpukernels.device.arrays import HostArray
from gpukernels.streamlines.layout import NEGLIGIBLE, NO_NEIGHBOUR, UP_SHIFT


@kernel
def describe_terrain(
    heights: HostArray, dx: float, dy: float, vectors: HostArray, cells: HostArray
) -> None:
    """Write each cell's unit vector, ordered height and steepest neighbours.

    `heights` is float32, NaN outside, and has one more cell on every side than the outputs.
    """
    diagonal = 1 / math.hypot(dx, dy)
    per_distance = (
        (diagonal, 1 / dy, diagonal),
        (1 / dx, 0.0, 1 / dx),
        (diagonal, 1 / dy, diagonal),
    )
    bits = heights.view(np.int32)
    for row in range(vectors.shape[0]):
        for col in range(vectors.shape[1]):
            height = np.float64(heights[row + 1, col + 1])
            u = _fall(heights[row + 1, col], height, heights[row + 1, col + 2]) / (dx * dx)
            v = _fall(heights[row, col + 1], height, heights[row + 2, col + 1]) / (dy * dy)
            norm = math.sqrt(u * u + v * v)
            vectors[row, col, 0] = u / norm if abs(u) > NEGLIGIBLE * norm else 0.0
            vectors[row, col, 1] = v / norm if abs(v) > NEGLIGIBLE * norm else 0.0

            down = up = NO_NEIGHBOUR
            lowest = highest = 0.0
            for i in range(3):
                for j in range(3):
                    slope = (heights[row + i, col + j] - height) * per_distance[i][j]
                    down, lowest = (4 * i + j, slope) if slope < lowest else (down, lowest)
                    up, highest = (4 * i + j, slope) if slope > highest else (up, highest)
            key = bits[row + 1, col + 1]
            cells[row, col, 0] = key if key >= 0 else -(2**31) - key
            cells[row, col, 1] = down | up << UP_SHIFT


@kernel
def _fall(before: float, here: np.float64, after: float) -> np.float64:
    """Minus the difference per cell: central, or one-sided beside the outside."""
    if math.isnan(here) or (math.isnan(before) and math.isnan(after)):
        return np.float64(0)
    if math.isnan(before):
        return here - after
    if math.isnan(after):
        return before - here
    return (np.float64(before) - after) / 2
