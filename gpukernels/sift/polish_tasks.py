"""What both back ends of the polish are given. `polishing` describes the method."""

from typing import NamedTuple

from gpukernels.device.arrays import Array
from gpukernels.sift.fitting import Floats

#: Per pixel.
POLISH_TERMS = 9
MAX_STEPS = 20


class PolishTask(NamedTuple):
    """Two prepared planes, the matrix to start from, and how far a corner may move from that."""

    reference: Array
    image: Array
    start: Floats
    max_shift: float
