"""What the two back ends exchange with the rest of the package."""

from typing import NamedTuple

import numpy as np

from gpukernels._checks import positive_number
from gpukernels.device.arrays import Array

#: Errors are rounded to one part in this many. Their sums are then exact in any order.
TICKS_PER_UNIT = 1 << 20
_LARGEST_SUM = 1 << 62


class Observed(NamedTuple):
    """Frames, ready to be scored against.

    Attributes
    ----------
    depth
        (frames, pixels) float32, NaN where missing.
    empty_ticks
        Per frame, the cost of the empty scene. A pose corrects it where it is drawn.
    """

    depth: Array
    empty_ticks: Array
    n_valid: Array
    tau: np.float32


class Strategy(NamedTuple):
    """How searches explore, in D dimensions that drive some of a pose's P entries.

    Attributes
    ----------
    driver
        (P,): the dimension that sets each entry, or -1. One dimension may set several.
    entry, step
        (D,): an entry that each dimension sets, and its first standard deviation.
    weights
        Of the best samples of a generation, the best first.
    blend
        The share of the covariance that each generation replaces.
    """

    driver: Array
    entry: Array
    step: Array
    weights: Array
    blend: float
    population: int
    generations: int


class Searches(NamedTuple):
    """Independent searches that advance together.

    Attributes
    ----------
    start
        (searches, P) float32.
    limits
        (searches, D, 2): the lowest and highest value of each dimension.
    frame, boldness, key
        Per search: what it fits (int32), a factor on its steps, and its random stream (uint64).
    """

    start: Array
    limits: Array
    frame: Array
    boldness: Array
    key: Array


def error_cap(tau: float, shape: tuple[int, ...]) -> np.float32:
    """`tau`, lowered if need be so that a whole frame's ticks fit 64 bits."""
    highest = _LARGEST_SUM / TICKS_PER_UNIT / (shape[0] * shape[1])
    return np.float32(min(positive_number("tau", tau, may_be_infinite=True), highest))
