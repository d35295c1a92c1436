"""The layout of the tables that both back ends read. The ``.cu`` files repeat these numbers."""

from typing import NamedTuple

from gpukernels.device.arrays import HostArray
from gpukernels.regions.tables import GuideTables

# Columns of the hash table of contacts. CODE is owner << 32 | other << 8 | kind, or 0 in a free
# slot; the rest are sums over the owner's pixels along the seam, and over their steps across it.
CODE, LENGTH, X, Y, DX, DY = range(6)
N_COLUMNS = 6
HASH = 0x1E3779B97F4A7C15
MOST_PROBES = 32

# Distances are sums of these three moves: those of OpenCV's 5 x 5 chamfer mask, as integers.
STRAIGHT, DIAGONAL, KNIGHT = 10_000, 14_000, 21_969
# exp(-distance) is the product of two entries of a table, for the low bits and for the others,
# since the exponentials of a GPU and a CPU differ in their last bit.
FINE_BITS = 10
# A point that lands on a line. Hits are integers, so that the order of their sum is free.
HIT = 1 << 30

# The optical flow. Square patches lie on a grid, and are searched in bands of its rows.
PATCH, STRIDE, BANDS = 8, 3, 8
# A picture is kept with copies of its edge round it, as far as a patch can overhang.
BORDER = PATCH


class Sight(NamedTuple):
    """A drawing, and how a view of it is scaled."""

    drawing: GuideTables
    seen_ys: HostArray  # int32: for each row of the drawing that of the view, or -1
    seen_xs: HostArray
    source_ys: HostArray  # int32: for each row of the view that of the drawing
    source_xs: HostArray
    weights: HostArray  # float32: what each region adds to the picture of masses
    fade: HostArray  # float32: see FINE_BITS
