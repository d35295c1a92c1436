"""Whether the pedestal still fits a frame. Noise is symmetric, and photons only add.

Kernels give each frame's *signs*: how many of its valid signals are negative, how many are
positive, and how many there are. The signs of bands of rows, or of frames, add up.
"""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

N_SIGNS = 3
NEGATIVE, POSITIVE, VALID = range(N_SIGNS)

_LEAST_EXCESS = 0.2
# Five standard deviations of the share of heads in n tosses, times sqrt(n).
_CHANCE_EXCESS = 2.5


class FrameStatus(IntEnum):
    """The values of a frame's ``status``."""

    OK = 0
    PEDESTAL_OFF = 1
    NO_DATA = 2


def share_below(signs: NDArray[np.int64]) -> NDArray[np.float64]:
    """The negative share of the valid signals that are not zero, or NaN if there are none.

    Examples
    --------
    >>> share_below(np.array([[1, 3, 9], [0, 0, 9]]))
    array([0.25,  nan])
    """
    with np.errstate(invalid="ignore"):
        return signs[:, NEGATIVE] / (signs[:, NEGATIVE] + signs[:, POSITIVE])


def frame_status(signs: NDArray[np.int64], *, sparse: bool) -> NDArray[np.uint8]:
    """A `FrameStatus` for each frame. In `sparse` light, too few negative signals are a fault too.

    Examples
    --------
    >>> frame_status(np.array([[50, 50, 100], [90, 10, 100], [9, 91, 100], [0, 0, 0]]), sparse=True)
    array([0, 1, 1, 2], dtype=uint8)
    """
    n_signed = signs[:, NEGATIVE] + signs[:, POSITIVE]
    # From whole numbers, so that a share of exactly 0.3 or 0.7 is not rounded over the limit.
    excess = (signs[:, NEGATIVE] - signs[:, POSITIVE]) / (2 * np.maximum(n_signed, 1))
    limit = np.maximum(_LEAST_EXCESS, _CHANCE_EXCESS / np.sqrt(np.maximum(n_signed, 1)))
    status = np.full(len(signs), FrameStatus.OK, np.uint8)
    status[(np.abs(excess) if sparse else excess) > limit] = FrameStatus.PEDESTAL_OFF
    status[signs[:, VALID] == 0] = FrameStatus.NO_DATA
    return status
