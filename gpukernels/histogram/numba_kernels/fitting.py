"""The Numba kernel that fits a peak in each pixel. `model` describes the parameters.

The Poisson likelihood is maximised by Fisher scoring with Levenberg-Marquardt damping. A
parameter that reaches its bound is held there for the step. Nearly all the time goes into
evaluating the model, so that is done in loops over bins that vectorise: exp, erfc and log are
polynomials here, good to about 1e-10, because calls to libm would not.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy import uint64
from numpy.polynomial import Chebyshev, Polynomial

from gpukernels._jit import REORDER, kernel, lean_inline
from gpukernels.device.arrays import HostArray
from gpukernels.histogram.model import (
    AMPLITUDE,
    FLOOR,
    HIGH,
    LEAST_DAMPING,
    LOW,
    MAX_COUNTS,
    MAX_EVALUATIONS,
    MIN_CONTRAST,
    MIN_COUNTS,
    MIN_SIGMA_BINS,
    MIN_SIGNIFICANCE,
    MU,
    N_OUTPUTS,
    N_PARAMETERS,
    PLAIN_CONTRAST,
    SIGMA,
    STEP,
    TOLERANCE,
    FitStatus,
)

_over_bins = lean_inline(fastmath=REORDER)
# Loops over six parameters would only lose by being vectorised.
_scalar = lean_inline(fastmath={"contract"})

_MAX_U = 9.0
_TAIL_SCALE = 0.25
_INVERSE_ROOT_2PI = 1 / math.sqrt(2 * math.pi)
# The rows of the scratch array: first the model's derivative by each parameter.
_U, _WEIGHT, SCRATCH_ROWS = range(N_PARAMETERS, N_PARAMETERS + 3)


def _polynomial(
    function: Callable[[float], float], low: float, high: float, degree: int
) -> tuple[float, ...]:
    """Coefficients for Horner's rule."""
    fitted = Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return tuple(fitted.convert(kind=Polynomial).coef[::-1].tolist())


def _tail_over_gauss(t: float) -> float:
    u = (1 / t - 1) / _TAIL_SCALE
    return math.erfc(u / math.sqrt(2)) / 2 * math.exp(u * u / 2)


_ROOT_32_OF_GAUSS = _polynomial(lambda square: math.exp(-square / 64), 0, _MAX_U**2, 9)
_TAIL_OVER_GAUSS = _polynomial(_tail_over_gauss, 1 / (1 + _TAIL_SCALE * _MAX_U), 1, 11)
_ATANH_SERIES = tuple(2 / odd for odd in range(17, 0, -2))
_BITS_OF_ROOT_HALF = int(np.float64(math.sqrt(0.5)).view(np.int64))
_LOG_2 = math.log(2)


@kernel(fastmath=REORDER)
def fit_pixels(
    counts: HostArray,
    n_free: int,
    first_center: float,
    bin_width: float,
    results: HostArray,
    status: HostArray,
) -> None:
    """Fit each row of float64 `counts` into a row of `results` and an entry of `status`."""
    n_bins = counts.shape[1]
    scratch, running = np.empty((SCRATCH_ROWS, n_bins)), np.zeros(n_bins + 1)
    for index in range(n_bins):
        scratch[HIGH, index] = index / (n_bins - 1)
        scratch[LOW, index] = 1 - scratch[HIGH, index]
    vectors = np.zeros((4, N_PARAMETERS))
    matrices = np.zeros((2, N_PARAMETERS, N_PARAMETERS))
    fitted, information, factor = vectors[0], matrices[0], matrices[1]
    for pixel in range(len(counts)):
        spectrum, result = counts[pixel], results[pixel]
        outcome, contrast = FitStatus.TOO_FEW_COUNTS, 0.0
        if _accumulate(spectrum, running):
            outcome, contrast = FitStatus.NO_PEAK, _guess(running, n_free, fitted)
        if contrast >= MIN_CONTRAST**2:
            converged = _maximise(spectrum, n_free, scratch, vectors, information, factor, result)
            _factorise(information, (1 << n_free) - 1, 0.0, factor)
            _report(fitted, factor, n_bins, first_center, bin_width, vectors[1], result)
            outcome = _judge(fitted, result, n_bins, converged)
            if outcome != FitStatus.OK and contrast < PLAIN_CONTRAST**2:
                outcome = FitStatus.NO_PEAK
        status[pixel] = outcome.value
        if outcome != FitStatus.OK:
            for output in range(N_OUTPUTS):
                result[output] = np.nan


@_scalar
def _accumulate(spectrum: HostArray, running: HostArray) -> bool:
    """Running sums from 0. Returns whether the spectrum can be fitted."""
    total, lowest = 0.0, 0.0
    for index in range(len(spectrum)):
        total += spectrum[index]
        lowest = min(lowest, spectrum[index])
        running[index + 1] = total
    return MIN_COUNTS <= total < MAX_COUNTS and lowest == 0


@_scalar
def _excess(inside: float, n_inside: int, beside: float, n_beside: int) -> float:
    """The signed square of how many standard errors one box of bins stands above another."""
    lead = inside * n_beside - beside * n_inside
    return lead * abs(lead) / ((inside + beside + 1) * n_inside * n_beside)


@_scalar
def _guess(running: HostArray, n_free: int, guess: HostArray) -> float:
    """Start from the box of bins that stands out most from both neighbours; return its excess."""
    n_bins = len(running) - 1
    best, begin, size = -np.inf, 1, 1
    width = 2 * n_bins // 3
    while width:
        for start in range(1, n_bins - width, 1 + width // 4):
            stop = start + width
            inside = running[stop] - running[start]
            if inside <= best:  # No excess is larger, so wide boxes rule out most narrow ones.
                continue
            before, after = max(start - width, 0), min(stop + width, n_bins)
            score = min(
                _excess(inside, width, running[start] - running[before], start - before),
                _excess(inside, width, running[after] - running[stop], after - stop),
            )
            if score > best:
                best, begin, size = score, start, width
        width = 2 * width // 3
    below, above = max(begin - size // 2, 1), min(begin + size + size // 2, n_bins - 1)
    left, right = running[below] / below, (running[n_bins] - running[above]) / (n_bins - above)
    inside = (running[begin + size] - running[begin]) / size
    if n_free < N_PARAMETERS:
        left = right = 0.0
    guess[MU], guess[SIGMA] = begin + (size - 1) / 2, max(size / 3.0, 1.5 * MIN_SIGMA_BINS)
    guess[AMPLITUDE] = 1.4 * max(inside - (left + right) / 2, 0.1 * inside + FLOOR)
    guess[STEP], guess[LOW], guess[HIGH] = max(left - right, 0.0), right, min(left, right)
    return best


@_scalar
def _horner(coefficients: tuple[float, ...], x: float) -> float:
    total = 0.0
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@_scalar
def _gauss(u: float) -> float:
    value: float = _horner(_ROOT_32_OF_GAUSS, u * u)
    for _ in range(5):
        value *= value
    return value


@_scalar
def _log(value: float) -> float:
    """For positive, normal numbers. It is exact at 1 and keeps its relative error near there."""
    bits = np.float64(value).view(np.int64)
    exponent = (bits - _BITS_OF_ROOT_HALF) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    s = (mantissa - 1) / (mantissa + 1)
    return float(np.int32(exponent) * _LOG_2 + s * _horner(_ATANH_SERIES, s * s))


@_over_bins
def _deviance(spectrum: HostArray, at: HostArray, scratch: HostArray) -> float:
    """Twice the log-likelihood ratio to a perfect model. Leaves what `_score` needs in scratch."""
    n_bins, mu, inverse_sigma = uint64(len(spectrum)), at[MU], 1 / at[SIGMA]
    amplitude, step, low, high = at[AMPLITUDE], at[STEP], at[LOW], at[HIGH]
    for index in range(n_bins):
        u = max(-_MAX_U, min(_MAX_U, (np.int32(index) - mu) * inverse_sigma))
        scratch[_U, index], scratch[AMPLITUDE, index] = u, _gauss(u)
    for index in range(n_bins):
        u, gauss = scratch[_U, index], scratch[AMPLITUDE, index]
        tail = gauss * _horner(_TAIL_OVER_GAUSS, 1 / (1 + _TAIL_SCALE * abs(u)))
        scratch[STEP, index] = tail if u > 0 else 1 - tail
    total = 0.0
    for index in range(n_bins):
        model = amplitude * scratch[AMPLITUDE, index] + step * scratch[STEP, index]
        model += low * scratch[LOW, index] + high * scratch[HIGH, index] + FLOOR
        scratch[_WEIGHT, index] = 1 / model
        total += model - spectrum[index]
    for index in range(n_bins):
        ratio = spectrum[index] * scratch[_WEIGHT, index]
        total += spectrum[index] * _log(max(ratio, 1e-300))
    return 2 * total


@_over_bins
def _score(
    spectrum: HostArray, at: HostArray, scratch: HostArray, score: HostArray, information: HostArray
) -> None:
    """The log-likelihood's gradient and Fisher's matrix, after `_deviance`."""
    n_bins = uint64(len(spectrum))
    peak, step = at[AMPLITUDE] / at[SIGMA], at[STEP] / at[SIGMA] * _INVERSE_ROOT_2PI
    for index in range(n_bins):
        u = scratch[_U, index]
        by_mu = scratch[AMPLITUDE, index] * (peak * u + step)
        scratch[MU, index], scratch[SIGMA, index] = by_mu, by_mu * u
    for row in range(uint64(N_PARAMETERS)):
        slope = a = b = c = d = e = f = 0.0
        for index in range(n_bins):
            weighted = scratch[row, index] * scratch[_WEIGHT, index]
            slope += weighted * spectrum[index] - scratch[row, index]
            a += weighted * scratch[0, index]
            b += weighted * scratch[1, index]
            c += weighted * scratch[2, index]
            d += weighted * scratch[3, index]
            e += weighted * scratch[4, index]
            f += weighted * scratch[5, index]
        score[row] = slope
        for column, total in enumerate((a, b, c, d, e, f)):
            information[row, column] = total


@_scalar
def _factorise(information: HostArray, free: int, damping: float, factor: HostArray) -> None:
    """Cholesky factor over the parameters in the bit mask `free`, with its diagonal inverted.

    The others, and any that the data cannot tell from those before it, get a column of zeros.
    """
    for column in range(N_PARAMETERS):
        rest = information[column, column] * (1 + damping)
        for inner in range(column):
            rest -= factor[column, inner] ** 2
        is_known = free >> column & 1 and rest > 1e-12 * information[column, column]
        factor[column, column] = inverse = 1 / math.sqrt(rest) if is_known else 0.0
        for row in range(column + 1, N_PARAMETERS):
            rest = information[row, column]
            for inner in range(column):
                rest -= factor[row, inner] * factor[column, inner]
            factor[row, column] = rest * inverse


@_scalar
def _whiten(factor: HostArray, vector: HostArray) -> float:
    """Forward substitution in place. Returns the vector's squared length under the covariance."""
    length = 0.0
    for row in range(N_PARAMETERS):
        rest = vector[row]
        for inner in range(row):
            rest -= factor[row, inner] * vector[inner]
        vector[row] = rest * factor[row, row]
        length += vector[row] ** 2
    return length


@_scalar
def _solve(
    information: HostArray,
    score: HostArray,
    at: HostArray,
    n_free: int,
    damping: float,
    factor: HostArray,
    step: HostArray,
) -> float:
    """The step from `at`. Returns the fall in deviance that the quadratic model expects of it.

    A parameter that the gradient presses against zero is held there. So is the first that the step
    would take below zero, and then the others are solved for again.
    """
    free = (1 << n_free) - 1
    for row in range(STEP, n_free):
        if at[row] == 0 and score[row] < 0:
            free &= ~(1 << row)
    while True:
        _factorise(information, free, damping, factor)
        for row in range(N_PARAMETERS):
            step[row] = score[row]
        for held in range(STEP, N_PARAMETERS):
            if at[held] and not free >> held & 1:
                for row in range(N_PARAMETERS):
                    step[row] += information[held, row] * at[held]
        _whiten(factor, step)
        for row in range(N_PARAMETERS - 1, -1, -1):
            rest = step[row]
            for outer in range(row + 1, N_PARAMETERS):
                rest -= factor[outer, row] * step[outer]
            step[row] = rest * factor[row, row]
        first, soonest = 0, 1.0
        for row in range(STEP, n_free):
            if not free >> row & 1:
                step[row] = -at[row]
            elif at[row] + soonest * step[row] < 0:
                first, soonest = row, at[row] / -step[row]
        if not first:
            break
        free &= ~(1 << first)
    fall = 0.0
    for row in range(N_PARAMETERS):
        rest = 2 * score[row]
        for column in range(N_PARAMETERS):
            rest -= information[row, column] * step[column]
        fall += step[row] * rest
    return fall


@_scalar
def _maximise(
    spectrum: HostArray,
    n_free: int,
    scratch: HostArray,
    vectors: HostArray,
    information: HostArray,
    factor: HostArray,
    result: HostArray,
) -> bool:
    """Move ``vectors[0]`` to the optimum, leaving `information` there and chi2 in `result`."""
    fitted, trial, score, step = vectors[0], vectors[1], vectors[2], vectors[3]
    last_bin = len(spectrum) - 1.0
    deviance, expected, damping = np.inf, 0.0, 0.0
    for row in range(N_PARAMETERS):
        trial[row] = fitted[row]
    for _ in range(MAX_EVALUATIONS):
        reached = _deviance(spectrum, trial, scratch)
        fall = deviance - reached
        if fall > expected / 4:
            damping = damping / 4 if damping > LEAST_DAMPING else 0.0
        else:
            damping = max(4 * damping, LEAST_DAMPING)
        if fall > 0:
            deviance = reached
            result[N_OUTPUTS - 1] = max(deviance, 0.0)
            for row in range(N_PARAMETERS):
                fitted[row] = trial[row]
            _score(spectrum, fitted, scratch, score, information)
            expected = _solve(information, score, fitted, n_free, 0.0, factor, step)
            if abs(expected) < TOLERANCE:
                return True
            if fitted[SIGMA] == MIN_SIGMA_BINS / 2 or not 0 < fitted[MU] < last_bin:
                return False
        if damping:
            expected = _solve(information, score, fitted, n_free, damping, factor, step)
        for row in range(N_PARAMETERS):
            trial[row] = max(fitted[row] + step[row], 0.0)
        sigma = fitted[SIGMA]
        trial[MU] = min(trial[MU], fitted[MU] + 2 * sigma, last_bin)
        trial[MU] = max(trial[MU], fitted[MU] - 2 * sigma)
        trial[SIGMA] = max(min(trial[SIGMA], 2 * sigma, last_bin), sigma / 2, MIN_SIGMA_BINS / 2)
        trial[AMPLITUDE] = max(trial[AMPLITUDE], fitted[AMPLITUDE] / 4)
    return False


@_scalar
def _report(
    fitted: HostArray,
    factor: HostArray,
    n_bins: int,
    first_center: float,
    bin_width: float,
    gradient: HostArray,
    result: HostArray,
) -> None:
    """The public parameters, and their errors by propagating the covariance."""
    sharing, per_span = fitted[STEP] / fitted[AMPLITUDE], 1 / ((n_bins - 1) * bin_width)
    p1, spans_to_zero = (fitted[LOW] - fitted[HIGH]) * per_span, first_center * per_span
    # Each depends on two fitted parameters at most: its value, then each with its derivative.
    public = (
        (first_center + fitted[MU] * bin_width, MU, bin_width, SIGMA, 0.0),
        (fitted[SIGMA] * bin_width, SIGMA, bin_width, MU, 0.0),
        (fitted[AMPLITUDE], AMPLITUDE, 1.0, MU, 0.0),
        (sharing, STEP, 1 / fitted[AMPLITUDE], AMPLITUDE, -sharing / fitted[AMPLITUDE]),
        (fitted[LOW] + p1 * first_center, LOW, 1 + spans_to_zero, HIGH, -spans_to_zero),
        (p1, LOW, per_span, HIGH, -per_span),
    )
    for output in range(N_PARAMETERS):
        value, one, by_one, other, by_other = public[output]
        for row in range(N_PARAMETERS):
            gradient[row] = by_one if row == one else by_other if row == other else 0.0
        result[output] = value
        result[N_PARAMETERS + output] = math.sqrt(_whiten(factor, gradient))


@_scalar
def _judge(fitted: HostArray, result: HostArray, n_bins: int, converged: bool) -> FitStatus:
    mu, sigma = fitted[MU], fitted[SIGMA]
    if sigma < MIN_SIGMA_BINS:
        return FitStatus.UNRESOLVED
    if mu - sigma < -0.5 or mu + sigma > n_bins - 0.5:
        return FitStatus.AT_EDGE
    if not fitted[AMPLITUDE] > MIN_SIGNIFICANCE * result[N_PARAMETERS + AMPLITUDE] > 0:
        return FitStatus.NO_PEAK
    return FitStatus.OK if converged else FitStatus.NOT_CONVERGED
