"""What the two back ends exchange with the rest of the package."""

from typing import NamedTuple

import numpy as np

from gpukernels._checks import positive_number
from gpukernels.device.arrays import Array, HostArray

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
        (D,): an entry that each dimension sets, and its usual change in a frame.
    weights
        Of the best samples of a generation, the best first.
    blend
        The share of the covariance that each generation replaces.
    home, near
        (D,): a value d away from home costs a search ``leaving * d**2 / (d**2 + near**2)``. So
        noise does not move it, and a real change is not held back.
    clearance, floor_weight
        (J,): the height under which each joint is too low, and the cost of each mm below it.
    """

    driver: Array
    entry: Array
    step: Array
    weights: Array
    blend: float
    population: int
    generations: int
    home: Array
    near: Array
    clearance: Array
    floor_weight: float


class Searches(NamedTuple):
    """Independent searches that advance together.

    Each minimises a pose's cost, plus ``stiffness * (value - likeliest)**2`` over its dimensions,
    plus the prices that its `Strategy` sets.

    Attributes
    ----------
    start
        (searches, P) float32.
    limits
        (searches, D, 2): the lowest and highest value of each dimension.
    likeliest, stiffness, leaving
        (searches, D).
    covariance
        (searches, D, D): of the first generation.
    frame, key
        Per search: what it fits (int32), and its random stream (uint64).
    """

    start: Array
    limits: Array
    likeliest: Array
    stiffness: Array
    leaving: Array
    covariance: Array
    frame: Array
    key: Array


class Found(NamedTuple):
    """Each search's best pose, its cost with the priors, and its cost without."""

    pose: HostArray
    objective: HostArray
    cost: HostArray


class Overlap(NamedTuple):
    """How drawings lie on their frames.

    Attributes
    ----------
    both, either
        The valid pixels that stand above a height in both images, and in either.
    top
        The drawing's greatest height.
    """

    both: HostArray
    either: HostArray
    top: HostArray


def error_cap(tau: float, shape: tuple[int, ...]) -> np.float32:
    """`tau`, lowered if need be so that a whole frame's ticks fit 64 bits."""
    highest = _LARGEST_SUM / TICKS_PER_UNIT / (shape[0] * shape[1])
    return np.float32(min(positive_number("tau", tau, may_be_infinite=True), highest))
