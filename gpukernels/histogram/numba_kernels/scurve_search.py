"""Prepare one pixel's scan for the fit: its valid steps, its direction, and the edge to fit.

A scan may hold several edges: pile-up's, the photons', and the noise's, which explodes,
saturates or is a bell. All of this works on the first rows of the kernel's scratch.
"""

import math

from gpukernels._jit import lean_helper, lean_inline
from gpukernels.device.arrays import HostArray
from gpukernels.histogram.scurve_shape import (
    BACKGROUND,
    CLOUD,
    MAX_COUNTS,
    MIN_COUNTS,
    MU,
    NOISE_MARGIN,
    PLATEAU,
    PLATEAU_RATIO,
    RAMP,
    REACH,
    SIGMA,
)

# The rows: the scan's value, counts per frame, frames, and the most counts so far.
X, Y, FRAMES, ENVELOPE, N_ROWS = range(5)

# Counts at which a lone step cannot be blank, or five times its neighbours, by chance.
_GLITCH_COUNTS = 30.0
# A plateau of fewer counts in all may be a chance pause on the edge.
_SURE_COUNTS = 200.0
# How unlikely a run of equal counts must be for Poisson's law to be given up.
_CHANCE = 1e-6


@lean_helper
def gather_steps(
    counts: HostArray, frames: HostArray, values: HostArray, order: HostArray, rows: HostArray
) -> int:
    """Copy the steps that are valid and no glitch, by rising value. Returns their number."""
    n = 0
    for step in order:
        if 0 <= counts[step] < MAX_COUNTS and 0 < frames[step] < MAX_COUNTS:
            rows[X, n], rows[Y, n], rows[FRAMES, n] = values[step], counts[step], frames[step]
            n += 1
    kept = min(n, 1)
    for at in range(1, n):
        y, weight = rows[Y, at], rows[FRAMES, at]
        if at < n - 1:
            before, after = rows[Y, kept - 1], rows[Y, at + 1]
            is_blank = y == 0 and min(before, after) * weight > _GLITCH_COUNTS
            if is_blank or (y - 5 * max(before, after)) * weight > _GLITCH_COUNTS:
                continue
        rows[X, kept], rows[Y, kept], rows[FRAMES, kept] = rows[X, at], y, weight
        kept += 1
    return kept


@lean_helper
def highest(rows: HostArray, n: int) -> tuple[float, float]:
    """The most counts per frame, and the most in a step."""
    top = most = 0.0
    for at in range(n):
        top, most = max(top, rows[Y, at]), max(most, rows[Y, at] * rows[FRAMES, at])
    return top, most


@lean_helper
def turn_to_rise(rows: HostArray, n: int, top: float) -> float:
    """Put the quiet end first. Returns the direction, by which x has been multiplied."""
    first, last = rows[Y, 0] + rows[Y, 1], rows[Y, n - 2] + rows[Y, n - 1]
    rises, lit = last > first, max(first, last) / 2
    if 3 * lit < top:
        # Counts may stop beyond the noise. The plateau then lies to the quiet side of the top.
        logs = log_moment = total = moment = n_lit = 0.0
        for at in range(n):
            y = rows[Y, at]
            if y > 0:
                log = math.log(1 + y)
                logs, log_moment, n_lit = logs + log, log_moment + log * at, n_lit + 1
                total, moment = total + y, moment + y * at
        if 3 * lit < math.exp(logs / n_lit) or lit <= min(first, last):
            rises = log_moment * total < moment * logs
    if rises:
        return 1.0
    for row in range(ENVELOPE):
        sign = -1.0 if row == X else 1.0
        for at in range((n + 1) // 2):
            rows[row, at], rows[row, n - 1 - at] = (
                sign * rows[row, n - 1 - at],
                sign * rows[row, at],
            )
    return -1.0


@lean_helper
def steps_before_saturation(rows: HostArray, n: int, top: float, saturation: float) -> int:
    """Nothing beyond the first saturated step is of use."""
    is_full = 255 <= top < 2.0**53 and top == int(top) and int(top) & (int(top) + 1) == 0
    for at in range(n):
        y = rows[Y, at]
        if y >= saturation or (is_full and y == top and at + 1 < n and rows[Y, at + 1] == top):
            return at
    return n


@lean_inline
def _crossing(rows: HostArray, at: int, level: float) -> float:
    """Where the envelope reaches `level`, between a step and the one before."""
    share = (rows[ENVELOPE, at] - level) / (rows[ENVELOPE, at] - rows[ENVELOPE, at - 1])
    return float(rows[X, at] - share * (rows[X, at] - rows[X, at - 1]))


@lean_inline
def _fill_envelope(rows: HostArray, n: int) -> None:
    """The running maximum of the median of three steps."""
    level = rows[ENVELOPE, 0] = (rows[Y, 0] + rows[Y, 1]) / 2
    for at in range(1, n):
        a, b, c = rows[Y, at - 1], rows[Y, at], rows[Y, min(at + 1, n - 1)]
        level = rows[ENVELOPE, at] = max(level, max(min(a, b), min(max(a, b), c)))


@lean_helper
def find_edge(rows: HostArray, n: int, guess: HostArray) -> float:
    """Fill in starting values. Returns the x at which to stop fitting, or NaN without an edge.

    Of several plateaus the first is taken, unless a later one has the slope of shared charge,
    which that of noise has not. The first was then pile-up's or a harmonic's.
    """
    _fill_envelope(rows, n)
    base = rows[ENVELOPE, 0]
    eighth = half = 1
    stop, is_chosen, is_sure = math.nan, False, False
    start_height = mu = sigma = seen = 0.0
    for at in range(1, n):
        height, frames, x = rows[ENVELOPE, at] - base, rows[FRAMES, at], rows[X, at]
        excess = height * frames - MIN_COUNTS
        if excess < 0 or excess * excess < 36 * base * frames:
            continue
        while rows[ENVELOPE, eighth] < base + height / 8:
            eighth += 1
        while rows[ENVELOPE, half] < base + height / 2:
            half += 1
        middle = _crossing(rows, half, base + height / 2)
        width = middle - _crossing(rows, eighth, base + height / 8)
        if x - middle < PLATEAU_RATIO * width:
            continue
        is_next = height > 2.5 * start_height and middle > mu + 2 * sigma
        if is_next or (not is_sure and height > 1.25 * start_height):
            start_height, mu, sigma = height, middle, width / 1.15
            is_chosen, seen = False, 0.0
        seen += height * frames
        if not is_chosen and (not is_sure or height > 1.1 * start_height):
            is_chosen, is_sure = True, False
            guess[MU], guess[SIGMA], guess[PLATEAU] = mu, sigma, start_height
        if is_chosen:
            is_long = x - middle > 2.5 * width or height * frames > _SURE_COUNTS
            is_sure |= is_long and seen > _SURE_COUNTS
            stop = x
    guess[BACKGROUND], guess[CLOUD], guess[RAMP] = base, 0.0, 0.0
    if stop < rows[X, n - 1]:
        stop -= NOISE_MARGIN * guess[SIGMA]
    return stop if math.isnan(stop) else min(stop, guess[MU] + REACH * guess[SIGMA])


@lean_helper
def find_pulses(rows: HostArray, n: int, guess: HostArray) -> tuple[float, float]:
    """The number of test pulses and where their plateau ends, or infinity if counts scatter."""
    run = 0
    for at in range(1, n + 1):
        y = rows[Y, at - 1]
        if at < n and rows[Y, at] == y:
            run += 1
            continue
        # Poisson counts repeat with a chance of at most 0.4 / sqrt(counts).
        is_top = run > 1 and y == rows[ENVELOPE, at - 1] and y >= guess[PLATEAU]
        if is_top and (0.16 / (y * rows[FRAMES, at - 1])) ** run < _CHANCE**2:
            return y, rows[X, at - 1]
        if y > 1.5 * guess[PLATEAU] + guess[BACKGROUND]:
            break
        run = 0
    return math.inf, math.inf
