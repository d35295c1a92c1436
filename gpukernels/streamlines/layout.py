"""The number formats that the host code, the Numba kernels and ``streamlines.cu`` share.

Positions are fixed point, `ONE` to a pixel and measured from the raster's corner, so that a
position's cell is its integer part. Lengths are fixed point too, `ONE` to a pixel's longer side.
Nothing then depends on where a tile starts or on the order in which sums are added.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from gpukernels.device.arrays import HostArray

FRACTION_BITS = 16
ONE = 1 << FRACTION_BITS
HALF = ONE // 2
#: Cells around a window. A step that starts in the window reads no further.
HALO = 2
#: Kernels hold positions within a window as int32.
LARGEST_WINDOW = (1 << 31 - FRACTION_BITS) - 4 * HALO
#: Paths are kept in 1/128 pixel, so that a step of half a pixel fits an int8.
PATH_SHIFT = FRACTION_BITS - 7
#: Bits dropped from length x distance, which leaves a cell room for 4e15 square pixels.
MOMENT_SHIFT = 20
#: Smaller components of a vector are dropped, so that no denormal arises for CUDA to flush.
NEGLIGIBLE = 2.0**-24


class LineStatus(IntEnum):
    """Why a line ended."""

    EDGE = 0
    NODATA = 1
    PIT = 2
    PEAK = 3
    STOP_MASK = 4
    MAX_LENGTH = 5
    BAD_SEED = 6


RUNNING = -1

# A line is a row of int64: all that is needed to resume it in another launch or tile.
X, Y, LENGTH, STEPS, STATUS = range(5)
INDEX = 5  # of its seed, which keys the jitter
MARK = 6  # the lowest height at which it was checked
COUNTDOWN = 7  # steps until the next check; 0 during a rescue
AIM_X, AIM_Y = 8, 9  # what is left of the way to the cell centre that a rescue heads for
PATH, PATH_END = 10, 11  # where its steps go in the array of all paths
LINE_WORDS = 12

# A cell is two int32: its height as an ordered integer, and these bits. The lowest eight give
# the steepest neighbour down and then up, each as two bits of column + 1 and two of row + 1.
NO_NEIGHBOUR = 0b0101
UP_SHIFT = 4
BEYOND_EDGE, NO_DATA, STOP = 1 << 8, 1 << 9, 1 << 10
BLOCKED = BEYOND_EDGE | NO_DATA | STOP
BESIDE_SHIFT = 3  # moves those three to "one of the eight neighbours is"
BESIDE_BLOCKED = BLOCKED << BESIDE_SHIFT


class Window(NamedTuple):
    """A rectangle of a field, with `HALO` cells around it.

    Attributes
    ----------
    row, col
        Its first cell within the halo, in the whole raster.
    vectors, cells
        ``(rows + 4, cols + 4, 2)``, of float32 and int32.
    """

    row: int
    col: int
    vectors: HostArray
    cells: HostArray


NO_WINDOW = Window(0, 0, np.empty((0, 0, 2), np.float32), np.empty((0, 0, 2), np.int32))


class Rules(NamedTuple):
    """How lines advance, in the kernels' units."""

    step: np.float32
    sign: np.int32  # 1 down, -1 up
    check_interval: np.int32  # -1 on a field without heights
    x_scale: np.float32  # the sides of a pixel over the longer one
    y_scale: np.float32
    max_length: np.int64
    jitter: np.float32
    random_key: np.uint64
