"""The layout of the tables that both back ends read, and the flags of a guide."""

from typing import NamedTuple

from gpukernels.device.arrays import Array, HostArray

LINE = 1
ORIGINAL_LINE = 2
UNDECIDED = 4
CONFIRMED = 8

INT32_MAX = 2**31 - 1

# A word of a frame has four words of links. Bit x of each says whether two pixels may join:
#   LEFT (y, x) and (y, x - 1)    FALLING (y, x) and (y - 1, x - 1)
#   UP   (y, x) and (y - 1, x)    RISING  (y, x - 1) and (y - 1, x)
LEFT, UP, FALLING, RISING = range(N_LINKS := 4)
# Columns of a region's sums: of its pixels' places, and of their values in three parts.
SUM_X, SUM_Y, HIGH, MIDDLE, LOW = range(N_SUMS := 5)

# Columns of a guide's runs. VALUE is the rank of the value in the guide's sorted palette.
STOP, VALUE, LABEL, FLAGS = range(4)
# Columns of a batch's requests.
FIRST_RUN, LAST_RUN, DY, DX, IGNORE, REQUIRE, BY_LABEL = range(7)
N_FIELDS = 9
NO_WINNER = -1

# The shift search in integers: a mean of 1 is 5 points a pixel and 1,000 units of merit.
POINTS_ON, POINTS_BESIDE = 5, 4
GAIN_PER_POINT, COST_PER_PIXEL = 200, 3


class GuideTables(NamedTuple):
    """A guide as the kernels read it, on the host or on a GPU."""

    row_starts: Array  # (rows + 1,) int32: the first run of each row
    runs: Array  # (n, 4) int32
    areas: Array  # (labels,) int64


class Batch(NamedTuple):
    """Requests as the kernels read them."""

    runs: HostArray  # (n, 3) int32: all masks, one after another
    requests: HostArray  # (m, 7) int64
