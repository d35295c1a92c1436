"""The number formats that the host code, the Numba kernels and ``streamlines.cu`` share.

Positions are fixed point, `ONE` to a pixel and measured from the raster's corner, so that a
position's cell is its integer part. Lengths are fixed point too, `ONE` to the longest side of a
pixel. Nothing then depends on where a tile starts or on the order in which sums are added.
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
#: Cells around those that decide what they hold.
REACH = 10
#: The distances across level ground, which flats.py describes.
TO_LOWER, TO_HIGHER, TO_EXIT, N_DISTANCES = range(4)
#: The distance to ground that a flat does not touch.
FAR = 1 << 30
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
MARK = 6  # the lowest height that it has reached
COUNTDOWN = 7  # what it may spend before it must be lower; 0 while it follows the cells' ways
AIM_X, AIM_Y = 8, 9  # what is left of the way to the cell centre that it heads for
PATH, PATH_END = 10, 11  # where its steps go in the array of all paths
WEIGHT = 12  # the area of its seed's cell, `ONE` to the largest
DOUBLINGS = 13  # of its weight and its limit, one for each thinning that it has survived
LINE_WORDS = 14
MOST_DOUBLINGS = 24
#: What a step takes from the countdown. On level ground, where no line can get lower, it takes 1.
STEP_COST = 1024

# A cell is two int32: its height as an ordered integer, and these bits.
BEYOND_EDGE, NO_DATA, STOP = 1, 2, 4
BLOCKED = BEYOND_EDGE | NO_DATA | STOP
BESIDE_SHIFT = 3  # moves those three to "one of the eight neighbours is"
BESIDE_BLOCKED = BLOCKED << BESIDE_SHIFT
BESIDE_OUTSIDE = (BEYOND_EDGE | NO_DATA) << BESIDE_SHIFT
LEVEL = 1 << 6
# Then come its ways down and up. A way leads straight to a cell further along the path of steepest
# neighbours: `WAY_BITS` of columns, then of rows, each plus `WAY_ZERO`.
DOWN_SHIFT, UP_SHIFT = 8, 19
WAY_BITS = 5
WAY_ZERO, WAY_MASK = 1 << WAY_BITS - 1, (1 << WAY_BITS) - 1
NO_WAY = WAY_ZERO << WAY_BITS | WAY_ZERO
GUIDED = 1 << 2 * WAY_BITS  # Lines take the way and not the field; with none, to the cell's centre.


class Window(NamedTuple):
    """A rectangle of a field, with `HALO` cells around it.

    Attributes
    ----------
    row, col
        Its first cell within the halo, in the whole raster.
    vectors, cells
        ``(rows + 4, cols + 4, 2)``, of float32 and int32.
    scales
        ``(rows + 4, 2)`` float32: the sides of each row's pixels, over the longest of the raster.
    """

    row: int
    col: int
    vectors: HostArray
    cells: HostArray
    scales: HostArray


NO_WINDOW = Window(
    0,
    0,
    np.empty((0, 0, 2), np.float32),
    np.empty((0, 0, 2), np.int32),
    np.empty((0, 2), np.float32),
)


class Rules(NamedTuple):
    """How lines advance, in the kernels' units."""

    step: np.float32
    sign: np.int32  # 1 down, -1 up
    check_interval: np.int32  # -1 on a field without heights
    least_sum: np.float32  # Heun's two samples must add up to this, squared
    weight_scale: np.float32  # from the product of a row's scales to its seeds' weight
    max_length: np.int64
    thins: np.bool_
    jitter: np.float32
    random_key: np.uint64
