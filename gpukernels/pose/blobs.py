"""What the sighting kernels of both back ends are given, between their two steps."""

from typing import NamedTuple

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.pose.survey import Layout

#: The largest so many blobs of a frame get a window.
MOST_BLOBS = 4
BLOB_COLUMNS, N_SUMS, HEIGHT_BINS = 5, 7, 512

# Most of a body's upper surface is at about this share of its top.
_BULK = 0.7
# A plumb line moves this many cells across the image in a step.
_STRIDE, _MOST_STEPS = 0.4, 256


class Cuts(NamedTuple):
    """One row for each blob, in the order of the frames and then of falling area.

    Attributes
    ----------
    label, top, left
        The blob, and the first cell of the patch around it.
    on_floor
        False if its middle is over a wall.
    offset
        The centre of its window in the world.
    view, n_steps, drop
        With perspective: (3, 4) from the window's column, row, a height and 1 to the patch, and
        the steps in which heights are tried.
    """

    frame: HostArray
    label: HostArray
    top: HostArray
    left: HostArray
    on_floor: HostArray
    offset: HostArray
    view: HostArray
    n_steps: HostArray
    drop: HostArray


def kernel_numbers(layout: Layout) -> tuple[HostArray, HostArray, HostArray]:
    """The unit and the blanks, and the heights and the counts of the rules."""
    with np.errstate(over="ignore"):
        reading = np.array([layout.unit, *layout.blanks], np.float32)
    return reading, np.array(layout.rules[:5], np.float32), np.array(layout.rules[5:], np.int32)


def plan_cuts(layout: Layout, blobs: HostArray) -> Cuts:
    """Place a window on each of (frames, `MOST_BLOBS`, `BLOB_COLUMNS`) blobs that has an area.

    All is element by element, so that no bit depends on the other frames.
    """
    frame, rank = np.nonzero(blobs[..., 1])
    label, area, row_sum, col_sum, highest = blobs[frame, rank].T
    half, size, matrix = layout.side // 2, layout.pixel_size, layout.projection
    row, col = row_sum // area + 1, col_sum // area + 1
    # The two planes through the camera that hold this column and row meet the body's level.
    a, b = matrix[0] - col[:, None] * matrix[2], matrix[1] - row[:, None] * matrix[2]
    a_rest, b_rest = (plane[:, 2] * _BULK * highest + plane[:, 3] for plane in (a, b))
    determinant = a[:, 0] * b[:, 1] - a[:, 1] * b[:, 0]
    x = (a[:, 1] * b_rest - b[:, 1] * a_rest) / determinant
    y = (b[:, 0] * a_rest - a[:, 0] * b_rest) / determinant

    to_patch = np.stack([a + half * matrix[2], b + half * matrix[2], 0 * a + matrix[2]], axis=1)
    first_x, first_y = x[:, None] - (half - 0.5) * size, y[:, None] + (half - 0.5) * size
    view = to_patch * (size, -size, 1, 1)
    view[..., 3] += to_patch[..., 0] * first_x + to_patch[..., 1] * first_y
    distance = matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * highest + matrix[2, 3]
    slant = (np.abs(a[:, 2]) + np.abs(b[:, 2]) + half * abs(matrix[2, 2])) / np.abs(distance)
    n_steps = np.clip(np.ceil(slant * highest / _STRIDE), 4, _MOST_STEPS)
    return Cuts(
        frame=frame.astype(np.int32),
        label=label.astype(np.int32),
        top=(row - half).astype(np.int32),
        left=(col - half).astype(np.int32),
        on_floor=layout.floor[row - 1, col - 1],
        offset=np.column_stack([x, y]),
        view=view.astype(np.float32),
        n_steps=n_steps.astype(np.int32),
        drop=(highest / n_steps).astype(np.float32),
    )
