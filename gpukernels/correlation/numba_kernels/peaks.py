"""The peaks of a correlation: the highest, and the figures that `verdict` describes."""

import math

import numpy as np
from numpy import float32, uint64

from gpukernels._jit import kernel, lean_helper, lean_kernel
from gpukernels._simd import WIDTH, bits, lane_numbers, load, maximum, permute, spread, total
from gpukernels.correlation.engine import LIKENESS, LOPSIDED, RIVAL, RIVAL_Z, SIGNIFICANT, Z
from gpukernels.correlation.numba_kernels.ranking import middle_of
from gpukernels.device.arrays import HostArray

# Along a straight edge there is a ridge and no second peak. Its height this far out counts in part.
_RIDGE_SAMPLES, _RIDGE_SHARE = 8, 0.8
# Noise makes bumps on a broad peak. Another peak lies beyond a dip, or is much the higher.
_DIP = 0.8
_DEVIATIONS_PER_MEDIAN = 1.4826
# The noise is judged from every third shift each way if there are many, and not at all from few.
_SHIFTS_PER_SAMPLE, _MANY_SHIFTS, _FEWEST_SHIFTS = 3, 100**2, 200


@kernel
def fill_figures(
    c: HostArray, v: HostArray, most: float, box: tuple[int, int, int, int], out: HostArray
) -> None:
    """Leaves `out` as it is if there is no answer to score. `v` is used up."""
    height, width = c.shape
    if not most > 0 or min(height, width) < 3:
        return
    widest, step = _largest(v.reshape(-1)), 1 if c.size < _MANY_SHIFTS else _SHIFTS_PER_SAMPLE
    floor, count = float32(0.1) * widest, 0
    sample = np.empty((height // step + 1) * (width // step + 1), float32)
    for y in range(0, height, step):
        for x in range(0, width, step):
            sample[count] = abs(c[y, x]) / np.sqrt(v[y, x] + floor)
            # Shifts at which nothing overlaps, as with a mask, would make any answer stand out.
            count += v[y, x] > 1e-4 * widest
    u = v
    for y in range(height):
        for x in range(uint64(width)):
            u[y, x] = c[y, x] / np.sqrt(v[y, x] + floor)
    answer = answer_u = 0.0
    for y in range(height // 2 - 1, height // 2 + 2):
        for x in range(width // 2 - 1, width // 2 + 2):
            answer, answer_u = max(answer, c[y, x]), max(answer_u, u[y, x])
    if count < _FEWEST_SHIFTS or not answer > 0:
        return
    noise = _DEVIATIONS_PER_MEDIAN * middle_of(sample[:count], count) + 1e-6
    rival, rival_u, lopsided = _other_peaks(c, u, SIGNIFICANT * noise, box)
    out[Z], out[LIKENESS], out[RIVAL] = answer_u / noise, answer / most, rival / answer
    out[RIVAL_Z], out[LOPSIDED] = rival_u / noise, lopsided / answer


@lean_helper
def _largest(values: HostArray) -> float32:
    most, whole = spread(values[0]), len(values) - len(values) % WIDTH
    for at in range(0, whole, WIDTH):
        most = maximum(load(values, at), most)
    for at in range(whole, len(values)):
        most = maximum(values[at], most)
    for bit in (1, 2, 4):
        most = maximum(permute(most, lane_numbers() ^ bit), most)
    return total(most) / float32(WIDTH)  # type: ignore[no-any-return]


@lean_helper
def _other_peaks(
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
        x = box[2] - 1
        while (x := x + 1) < box[3]:
            while x + WIDTH < box[3] and not bits(
                (load(c, (y, x)) > rival) | (load(u, (y, x)) > significant)
            ):
                x += WIDTH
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
def most_shared(ours: HostArray, theirs: HostArray) -> float:
    """The greatest that their product could sum to. `theirs` may have NaN."""
    own = other = 0.0
    for y in range(len(theirs)):
        own_row = other_row = zero = float32(0)
        for x in range(uint64(theirs.shape[1])):
            t, a = ours[y, x], theirs[y, x]
            a = a if a == a else zero
            own_row += t * t if a != 0 else zero
            other_row += a * a if t != 0 else zero
        own, other = own + float(own_row), other + float(other_row)
    return math.sqrt(own * other)
