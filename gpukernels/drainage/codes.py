"""The numbers that the host code, the Numba kernels and the CUDA kernels share."""

import numpy as np

from gpukernels.device.arrays import HostArray

# A cell's direction is 0 to 7, clockwise from the next column if rows run down the page, so even
# ones are straight. Ties go to the lowest.
ROW_STEPS = np.array([0, 1, 1, 1, 0, -1, -1, -1])
COL_STEPS = np.array([1, 1, 0, -1, -1, -1, 0, 1])
LEAVES = 8  # beside the outside, with no lower neighbour
FLAT = 9  # has no lower neighbour, and is yet to be routed
NOWHERE = 10  # outside
BEYOND = 11  # belongs to another tile
STOP = 16  # added to a direction where walks end

# What starts at a flat cell.
BESIDE_OUTLET, BESIDE_RIM = 1, 2
# What a node of the network is.
CHANNEL, HEAD, TAIL = 1, 2, 4

# A share of s sends |s| / 128 of a cell's flow to the next direction, clockwise if s > 0.
SHARE_BITS = 7
# Columns of a table with an entry for each kind of step.
ALONG_ROW, ALONG_COLUMN, DIAGONAL = 0, 1, 2
STEP_KINDS = np.array([0, 2, 1, 2, 0, 2, 1, 2])

# Sums are integers, so that their order changes nothing.
AREA_BITS = 24  # the largest cell has 2 ** 24 units
LENGTH_BITS = 24  # and so has the longest side
DEPTH_BITS = 20  # to a unit of height
MOST_DEPTH = 2.0**20

# A breach's key is its digging above its length, both in 1/64 of a cell's longer side.
BREACH_LENGTH_BITS = 20
BREACH_STEPS_PER_SIDE = 64
DIGS_PER_HEIGHT, MOST_DIG = 1024, 2.0**24

#: Smaller heights are taken as 0, so that no slope is a denormal for CUDA to flush.
NEGLIGIBLE = 1e-20


def offsets(width: int) -> HostArray:
    """For each direction, the step to that neighbour in a flattened raster."""
    steps: HostArray = ROW_STEPS * width + COL_STEPS
    return steps


def compass_codes(east: int, south: int) -> HostArray:
    """For each direction, its code in a GIS: 1 east, 2 south-east, up to 128; 0 leaves.

    `east` and `south` are 1 if columns and rows run that way, and otherwise -1.
    """
    powers = {step: 1 << k for k, step in enumerate(zip(ROW_STEPS, COL_STEPS, strict=True))}
    codes = np.full(STOP, 255, np.uint8)
    codes[:LEAVES] = [powers[row * south, col * east] for row, col in powers]
    codes[LEAVES] = 0
    return codes
