"""Scoring: the planes to correlate, and the search for other peaks than the answer's."""

import math

from numpy import float32, uint64

from gpukernels._jit import lean_kernel
from gpukernels.device.arrays import HostArray

# Along a straight edge there is a ridge and no second peak. Its height this far out counts in part.
_RIDGE_SAMPLES, _RIDGE_SHARE = 8, 0.8
# Noise makes bumps on a broad peak. Another peak lies beyond a dip, or is much the higher.
_DIP = 0.8


@lean_kernel
def other_peaks(
    c: HostArray, u: HostArray, significant: float, box: tuple[int, int, int, int]
) -> tuple[float, float, float]:
    """The highest peak of `c` over a sample from the middle, `u` there, and the lopsidedness.

    That is the greatest c(d) - c(-d) where `u` is over `significant`. Only the rows and columns
    of `box` (top, bottom, left, right) count, and it must leave out the rim.
    """
    middle_y, middle_x = c.shape[0] // 2, c.shape[1] // 2
    centre = c[middle_y, middle_x]
    rival = rival_u = lopsided = 0.0
    for y in range(box[0], box[1]):
        for x in range(box[2], box[3]):
            value = c[y, x]
            if value <= rival and u[y, x] <= significant:
                continue
            distance = max(abs(y - middle_y), abs(x - middle_x))
            if distance <= 1:
                continue
            if u[y, x] > significant:
                lopsided = max(lopsided, value - c[2 * middle_y - y, 2 * middle_x - x])
            halfway = c[(y + middle_y) // 2, (x + middle_x) // 2]
            is_peak = value > rival and (halfway < _DIP * value or _DIP * value > centre)
            for k in range(9):
                is_peak &= value >= c[y + k // 3 - 1, x + k % 3 - 1]
            if is_peak:
                rival, rival_u = value, u[y, x]
            elif distance >= _RIDGE_SAMPLES and _RIDGE_SHARE * value > rival:
                rival, rival_u = _RIDGE_SHARE * value, u[y, x]
    return rival, rival_u, lopsided


@lean_kernel(fastmath={"reassoc", "nsz"})
def lay_out(ours: HostArray, theirs: HostArray, padded: HostArray) -> float:
    """Put `theirs` and its square in the zeroed `padded`, and return the most that they share."""
    own = other = 0.0
    for y in range(len(theirs)):
        own_row = other_row = zero = float32(0)
        for x in range(uint64(theirs.shape[1])):
            t, a = ours[y, x], theirs[y, x]
            a = a if a == a else zero
            padded[0, y, x], padded[1, y, x] = a, a * a
            own_row += t * t if a != 0 else zero
            other_row += a * a if t != 0 else zero
        own, other = own + float(own_row), other + float(other_row)
    return math.sqrt(own * other)
