"""The Numba kernel that fits a tabulated response to each pixel's zero peak and photon peak.

A peak's area follows from its position and width, so Fisher scoring of the Poisson likelihood has
two parameters. Looking the table up is scalar; the sums over bins vectorise.
"""

import math

import numpy as np
from numpy import uint64

from gpukernels._jit import REORDER, kernel, lean_inline
from gpukernels.device.arrays import HostArray
from gpukernels.histogram.model import MIN_COUNTS, MIN_SIGMA_BINS, FitStatus
from gpukernels.histogram.numba_kernels.fitting import _accumulate, _excess, _log
from gpukernels.histogram.response import BELOW, HIGHEST, LOWEST, PHOTON, SPAN, START, ZERO
from gpukernels.histogram.spectrum_layout import (
    BOX,
    CHI2,
    CLEARANCE,
    COUNTS,
    DIVISOR,
    FIRST,
    HITS,
    LAST_STEP,
    LEAST_INSIDE,
    MAX_OCCUPANCY,
    MAX_RELATIVE_RATE,
    MAX_STEPS,
    MIN_FALL,
    MIN_STRAY_FALL,
    N_RESULTS,
    NEAR,
    OF_ZERO,
    OFFSET,
    ORIGIN,
    OVER,
    POSITION,
    POSITION_ERROR,
    RATE,
    SAMPLES,
    SCALE,
    SLOPE_PENALTY,
    STOP,
    TALL,
    UNDER,
    WIDTH,
    WIDTH_ERROR,
    WINDOW_HIGH,
    WINDOW_LOW,
    ZERO_REACH,
    Search,
)

_over_bins = lean_inline(fastmath=REORDER)
_scalar = lean_inline(fastmath={"contract"})
# Edges must round as they did when the samples were counted.
_exact = lean_inline()

# The rows of the scratch array. A column is a bin of the peak that is being fitted.
_X, _SHARE, _COUNT, _VALUE, _BY_POSITION, _BY_WIDTH, SCRATCH_ROWS = range(7)


@kernel()
def fit_pixels(
    counts: HostArray,
    inputs: HostArray,
    limits: tuple[float, float],
    search: Search,
    table: HostArray,
    widths: tuple[float, float],
    results: HostArray,
    status: HostArray,
) -> None:
    """Fit each row of float64 `counts` into a row of `results` and an entry of `status`."""
    n_bins = counts.shape[1]
    scratch, running = np.empty((SCRATCH_ROWS, n_bins + 1)), np.zeros(n_bins + 1)
    for pixel in range(len(counts)):
        status[pixel] = _fit_pixel(
            counts[pixel], inputs[pixel], limits, search, table, widths, running, scratch,
            results[pixel],
        ).value  # fmt: skip


@kernel()
def place_bins(inputs: HostArray, limits: tuple[float, float], places: HostArray) -> None:
    """Fill (pixel, 2, bin) with where each bin's values lie, and its share of a bin's worth."""
    n_bins = places.shape[2]
    for pixel in range(len(inputs)):
        _place(inputs[pixel], limits, n_bins, 0, n_bins, places[pixel])


@_exact
def _first_whole(edge: float, offset: float, divisor: float) -> float:
    """The lowest whole number that was counted at or above `edge`."""
    near = edge * divisor + offset
    whole = np.ceil(near - 1e-6)
    if whole - near < 1e-6 and (whole - offset) / divisor < edge:
        whole += 1
    return float(whole)


@_exact
def _place(
    given: HostArray, limits: tuple[float, float], n_bins: int, first: int, stop: int,
    scratch: HostArray,
) -> None:  # fmt: skip
    """A bin holds a few whole numbers, which need not be centred in it or as many as the next's."""
    offset, divisor, xmin, span = given[OFFSET], given[DIVISOR], limits[0], limits[1] - limits[0]
    if not divisor > 0:
        for index in range(stop - first):
            scratch[_X, index], scratch[_SHARE, index] = first + index, 1.0
        return
    per_whole, start = n_bins / (span * divisor), xmin * divisor + offset
    low = _first_whole(xmin + (first * span) / n_bins, offset, divisor)
    for index in range(stop - first):
        high = _first_whole(xmin + ((first + index + 1) * span) / n_bins, offset, divisor)
        scratch[_X, index] = ((low + high - 1) / 2 - start) * per_whole - 0.5
        scratch[_SHARE, index] = (high - low) * per_whole
        low = high


@_scalar
def _bin_from(x: float, n_bins: int) -> int:
    """The first bin whose centre is at or above `x`."""
    return int(np.ceil(max(0.0, min(x, float(n_bins)))))


@_scalar
def _find_zero(running: HostArray, underflow: float, origin: float, sigma: float) -> float:
    """Roughly where the lowest tall peak is, or NaN if it lies below the bins."""
    n_bins = len(running) - 1
    box = max(1, min(int(2 * sigma + 0.5), n_bins))
    stride, last, tallest = 1 + box // 4, n_bins - box, 0.0
    for start in range(0, last + 1, stride):
        tallest = max(tallest, running[start + box] - running[start])
    begin = 0
    if underflow >= TALL * tallest:
        if running[box] < LEAST_INSIDE * underflow or origin < -CLEARANCE * sigma:
            return np.nan
        if running[box] < 1.5 * underflow:
            return -0.5
    else:
        while running[begin + box] - running[begin] < TALL * tallest:
            begin += stride
    best, found = -1.0, begin
    for start in range(begin, min(begin + 2 * box, last) + 1):
        if running[start + box] - running[start] > best:
            best, found = running[start + box] - running[start], start
    return found + (box - 1) / 2


@_scalar
def _find_fall(
    running: HostArray, box: int, floor: int, first: int, last: int
) -> tuple[float, int]:
    """The score and the first bin after the best fall from `first` to `last`.

    A box of bins must stand above the next. What it stands below the one before counts against it,
    which rules out the zero peak's shoulder. Bins below `floor` are not looked at.
    """
    best, found, stop = 0.0, first, len(running) - 1
    for edge in range(
        max(first, floor + box + (box + 1) // 2), min(last, stop - 1) + 1, 1 + box // 5
    ):
        inside = running[edge] - running[edge - box]
        if inside <= best:
            continue
        before, after = max(edge - 2 * box, floor), min(edge + box, stop)
        score = _excess(inside, box, running[after] - running[edge], after - edge)
        rise = _excess(inside, box, running[edge - box] - running[before], edge - box - before)
        score += SLOPE_PENALTY * min(rise, 0.0)
        if score > best:
            best, found = score, edge
    return best, found


@_scalar
def _look_up(
    table: HostArray, plane: int, row: int, between: float, rate: float, place: float
) -> tuple[float, float, float]:
    """The value, and its change per grid point and per row."""
    place = max(0.0, min(place, table.shape[2] - 2.0))
    at = uint64(np.int64(place))
    after, part = at + uint64(1), place - np.int64(place)
    narrow, wide = table[uint64(plane), uint64(row)], table[uint64(plane), uint64(row + 1)]
    left = narrow[at, 0] + rate * narrow[at, 1]
    slope = narrow[after, 0] + rate * narrow[after, 1] - left
    wide_left = wide[at, 0] + rate * wide[at, 1]
    wide_slope = wide[after, 0] + rate * wide[after, 1] - wide_left
    value = left + part * slope
    by_row = wide_left + part * wide_slope - value
    return value + between * by_row, slope + between * (wide_slope - slope), by_row


@_over_bins
def _newton(scratch: HostArray, n: int) -> tuple[float, float, float, float, float, float, float]:
    """The counts, the curve's sum, the score by position and by width, and Fisher's matrix."""
    total = area = score_a = score_b = a = b = aa = ab = bb = 0.0
    for index in range(uint64(n)):
        count, inverse = scratch[_COUNT, index], 1 / scratch[_VALUE, index]
        weight = scratch[_VALUE, index] * scratch[_SHARE, index]
        by_a, by_b = scratch[_BY_POSITION, index] * inverse, scratch[_BY_WIDTH, index] * inverse
        total += count
        area += weight
        score_a += count * by_a
        score_b += count * by_b
        a += weight * by_a
        b += weight * by_b
        aa += weight * by_a * by_a
        ab += weight * by_a * by_b
        bb += weight * by_b * by_b
    scale = total / area
    return (
        total, area, score_a - scale * a, score_b - scale * b,
        scale * (aa - a * a / area), scale * (ab - a * b / area), scale * (bb - b * b / area),
    )  # fmt: skip


@_over_bins
def _deviance(scratch: HostArray, n: int, scale: float) -> float:
    total = 0.0
    for index in range(uint64(n)):
        expected = max(scale * scratch[_VALUE, index] * scratch[_SHARE, index], 1e-100)
        total += scratch[_COUNT, index] * _log(max(scratch[_COUNT, index] / expected, 1e-100))
    return 2 * total


@_scalar
def _fit_peak(
    table: HostArray, widths: tuple[float, float], plane: int, rate: float, zero: float,
    distance: float, sigma: float, underflow: float, n: int, scratch: HostArray, peak: HostArray,
) -> bool:  # fmt: skip
    """Fit the `n` bins in `scratch`, and `underflow` unless negative. True if it converges."""
    steps, last_row = table.shape[2] / SPAN, table.shape[1] - 1.000001
    level = max(0.0, min((math.log(sigma / distance) - widths[0]) / widths[1], last_row))
    n_all = n + 1 if underflow >= 0 else n
    for iteration in range(MAX_STEPS):
        row, per_bin = int(level), 1 / distance
        for index in range(uint64(n)):
            photons = (scratch[_X, index] - zero) * per_bin
            value, slope, by_row = _look_up(
                table, plane, row, level - row, rate, (photons - START) * steps
            )
            lever = photons if plane == PHOTON else 1.0
            scratch[_VALUE, index], scratch[_BY_WIDTH, index] = value, by_row
            scratch[_BY_POSITION, index] = -slope * steps * per_bin * lever
        if underflow >= 0:
            edge = scratch[_X, 0] - scratch[_SHARE, 0] / 2
            value, slope, by_row = _look_up(
                table, BELOW, row, level - row, rate, ((edge - zero) * per_bin - START) * steps
            )
            scratch[_COUNT, n], scratch[_SHARE, n], scratch[_VALUE, n] = underflow, distance, value
            scratch[_BY_POSITION, n], scratch[_BY_WIDTH, n] = -slope * steps * per_bin, by_row
        total, area, score_a, score_b, aa, ab, bb = _newton(scratch, n_all)
        determinant = aa * bb - ab * ab
        if not determinant > 0:
            return False
        move = (bb * score_a - ab * score_b) / determinant
        widen = (aa * score_b - ab * score_a) / determinant
        fall = move * score_a + widen * score_b
        sigma = distance * math.exp(widths[0] + level * widths[1])
        reach = max(abs(move) / sigma, 2 * abs(widen) * widths[1])
        # Where the model is poor, whole steps may swing about the optimum.
        length = 1 / max(reach, 1.0 + iteration // 8)
        if plane == PHOTON:
            distance = max(distance + length * move, distance / 2)
        else:
            zero += length * move
        level = max(0.0, min(level + length * widen, last_row))
        peak[POSITION] = zero + distance if plane == PHOTON else zero
        peak[WIDTH] = distance * math.exp(widths[0] + level * widths[1])
        if fall < LAST_STEP or reach < 1e-3:
            peak[POSITION_ERROR] = math.sqrt(bb / determinant)
            peak[WIDTH_ERROR] = math.sqrt(aa / determinant) * widths[1] * peak[WIDTH]
            peak[SCALE], peak[COUNTS] = total / area, total
            peak[CHI2] = max(_deviance(scratch, n_all, total / area) - fall, 0.0)
            return True
    return False


@_scalar
def _fit_pixel(
    spectrum: HostArray, given: HostArray, limits: tuple[float, float], search: Search,
    table: HostArray, widths: tuple[float, float], running: HostArray, scratch: HostArray,
    result: HostArray,
) -> FitStatus:  # fmt: skip
    n_bins, underflow, origin = len(spectrum), given[UNDER], given[ORIGIN]
    for output in range(N_RESULTS):
        result[output] = np.nan
    is_sound = _accumulate(spectrum, running)
    through = running[n_bins] + given[OVER]
    result[SAMPLES], result[HITS] = through + underflow, through - running[search.first]
    if not is_sound:
        for index in range(n_bins):
            if spectrum[index] < 0:
                result[SAMPLES] = result[HITS] = np.nan
        return FitStatus.TOO_FEW_COUNTS
    zero = _find_zero(running, underflow, origin, search.zero_sigma) if search.has_zero else np.nan
    holds_zero = zero == zero
    if not holds_zero:
        zero = origin
    if zero != zero:
        return FitStatus.NO_PEAK

    box = max(2, int(BOX * search.sigma + 0.5))
    floor, clear = _bin_from(zero, n_bins), zero + CLEARANCE * search.zero_sigma
    lowest, last = max(search.first + box // 2, _bin_from(clear, n_bins) + 1), search.stop
    usual, near = zero + search.distance + search.lead, NEAR * search.distance
    low_edge, high_edge = _bin_from(usual - near, n_bins), _bin_from(usual + near, n_bins)
    score, edge = _find_fall(running, box, floor, max(lowest, low_edge), min(last, high_edge))
    stray, stray_edge = _find_fall(running, box, floor, lowest, last)
    if stray > max(2 * score, MIN_STRAY_FALL):
        score, edge = stray, stray_edge
    distance = edge - 0.5 - search.lead - zero
    is_found = score >= MIN_FALL and distance > 0
    if not is_found:
        distance = search.distance
    above = through - running[_bin_from(zero + distance / 2, n_bins)]
    result[RATE] = -math.log1p(-min(above / result[SAMPLES], MAX_OCCUPANCY))
    rate = min(result[RATE] / search.rate, MAX_RELATIVE_RATE) if search.rate > 0 else 1.0

    outcome = FitStatus.OK
    for plane in range(ZERO if holds_zero else PHOTON, PHOTON + 1):
        below, peak, sigma = -1.0, result[:OF_ZERO], search.sigma
        if plane == ZERO:
            peak, sigma = result[OF_ZERO:], search.zero_sigma
            reach = max(min(ZERO_REACH * sigma, -LOWEST * distance), 2.1)
            first, stop = _bin_from(zero - reach, n_bins), _bin_from(zero + reach, n_bins)
            if zero - reach < -1:
                below = underflow
        else:
            low, high = clear, zero + HIGHEST * distance
            if not search.has_window:
                low = max(low, zero + min(WINDOW_LOW * distance, distance - CLEARANCE * sigma))
                high = min(high, zero + max(WINDOW_HIGH * distance, distance + CLEARANCE * sigma))
            first = max(search.first, _bin_from(low, n_bins))
            stop = max(first, min(search.stop, _bin_from(high, n_bins)))
            result[HITS] = through - running[first]
        peak[FIRST], peak[STOP] = first, stop
        if plane == PHOTON and running[stop] - running[first] < MIN_COUNTS:
            return FitStatus.TOO_FEW_COUNTS
        if plane == PHOTON and not is_found:
            return FitStatus.NO_PEAK
        _place(given, limits, n_bins, first, stop, scratch)
        for index in range(stop - first):
            scratch[_COUNT, index] = spectrum[first + index]
        converged = stop > first and _fit_peak(
            table, widths, plane, rate, zero, distance, sigma, below, stop - first, scratch, peak
        )
        position, width = peak[POSITION], peak[WIDTH]
        if plane == PHOTON:
            if width < MIN_SIGMA_BINS:
                return FitStatus.UNRESOLVED
            if position - width < first - 0.5 or position + width > stop - 0.5:
                return FitStatus.AT_EDGE
            if not converged:
                outcome = FitStatus.NOT_CONVERGED
        elif converged and width >= MIN_SIGMA_BINS and position + 1.5 * width > -0.5:
            distance = max(distance + zero - position, distance / 2)
            zero, clear = position, position + CLEARANCE * width
        else:
            # The pedestal may stand in for a peak that the bins cannot show, but for no other.
            is_hidden = below >= 0 or width < MIN_SIGMA_BINS or sigma < MIN_SIGMA_BINS
            peak[POSITION] = np.nan
            if is_hidden and origin == origin:
                distance = max(distance + zero - origin, distance / 2)
                zero = origin
            else:
                outcome = FitStatus.NOT_CONVERGED
    return outcome
