"""The Numba kernel that fits an S-curve in each pixel. `scurve_shape` describes the parameters.

Fisher scoring, with the variances that the model itself gives, so that sparse counts bias
nothing. Steps of the scan go eight at a time; exp and erfc are polynomials, good to about 1e-10.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from gpukernels._jit import kernel, lean_helper, lean_inline
from gpukernels._simd import (
    WIDTH,
    Lanes,
    absolute,
    convert,
    fma,
    lane_numbers,
    load,
    maximum,
    minimum,
    select,
    spread,
    sqrt,
    store,
    total,
)
from gpukernels.device.arrays import HostArray
from gpukernels.histogram.numba_kernels.scurve_search import (
    FRAMES,
    N_ROWS,
    X,
    Y,
    find_edge,
    find_pulses,
    gather_steps,
    highest,
    steps_before_saturation,
    turn_to_rise,
)
from gpukernels.histogram.scurve_shape import (
    BACKGROUND,
    CLOUD,
    CLOUD_MODEL,
    CLOUD_SCALE,
    MAX_ITERATIONS,
    MAX_RESIDUAL,
    MAX_TRIMS,
    MIN_COUNTS,
    MIN_STEPS,
    MODEL_ERROR,
    MU,
    N_OUTPUTS,
    N_PARAMETERS,
    NEEDED_BASELINE,
    NEEDED_PLATEAU,
    PLATEAU,
    RAMP,
    REACH,
    SIGMA,
    STEP_MODEL,
    TOLERANCE,
    TRIM,
    VARIANCE_FLOOR,
    ScurveStatus,
)

# Further rows of the scratch: the model's derivative by each parameter, weights and residuals.
_SLOPES = N_ROWS
_WEIGHT, _RESIDUAL, SCRATCH_ROWS = range(_SLOPES + N_PARAMETERS, _SLOPES + N_PARAMETERS + 3)
# The rows of the state: two matrices, then vectors. `_SUMS` has chi2, dof and squared residuals.
_INFORMATION, _FACTOR = 0, N_PARAMETERS
_AT, _SCORE, _MOVE, _SUMS, _STATE_ROWS = range(2 * N_PARAMETERS, 2 * N_PARAMETERS + 5)
# The outputs.
_THRESHOLD, _NOISE, _PLATEAU, _SLOPE, _BEND, _BACKGROUND, _DIRECTION = range(7)
_THRESHOLD_ERROR, _NOISE_ERROR, _PLATEAU_ERROR, _SLOPE_ERROR, _CHI2, _DOF = range(7, N_OUTPUTS)

_MAX_U = 7.0
_INVERSE_ROOT_2PI = 1 / math.sqrt(2 * math.pi)


def _coefficients(
    function: Callable[[float], float], low: float, high: float, degree: int
) -> tuple[float, ...]:
    fitted = Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return tuple(fitted.convert(kind=Polynomial).coef[::-1].tolist())


def _mills_ratio(t: float) -> float:
    u = 4 / t - 4
    return math.erfc(u / math.sqrt(2)) / 2 * math.exp(u * u / 2) / _INVERSE_ROOT_2PI


_ROOT_32_OF_GAUSS = _coefficients(lambda square: math.exp(-square / 64), 0, _MAX_U**2, 8)
_MILLS_RATIO = _coefficients(_mills_ratio, 4 / (4 + _MAX_U), 1, 10)


@kernel
def fit_pixels(
    counts: HostArray,
    frames: HostArray,
    values: HostArray,
    order: HostArray,
    free: int,
    saturation: float,
    results: HostArray,
    status: HostArray,
) -> None:
    """Fit each row of float64 `counts`. `frames` has as many rows, or one for all."""
    rows = np.zeros((SCRATCH_ROWS, len(values) + WIDTH))
    state = np.zeros((_STATE_ROWS, N_PARAMETERS))
    for pixel in range(len(counts)):
        n = gather_steps(counts[pixel], frames[pixel % len(frames)], values, order, rows)
        outcome = _fit(rows, n, free, saturation, state, results[pixel])
        status[pixel] = outcome.value
        if outcome != ScurveStatus.OK:
            for output in range(N_OUTPUTS):
                results[pixel, output] = np.nan


@lean_helper
def _fit(
    rows: HostArray, n: int, free: int, saturation: float, state: HostArray, result: HostArray
) -> ScurveStatus:
    if n < MIN_STEPS:
        return ScurveStatus.TOO_FEW_STEPS
    top, most = highest(rows, n)
    if most < MIN_COUNTS:
        return ScurveStatus.TOO_FEW_COUNTS
    direction = turn_to_rise(rows, n, top)
    n, at = steps_before_saturation(rows, n, top, saturation), state[_AT]
    reach = find_edge(rows, n, at) if n >= MIN_STEPS else math.nan
    if math.isnan(reach):
        return ScurveStatus.NO_EDGE
    pulses, plateau_end = find_pulses(rows, n, at)
    if pulses < math.inf:
        free, reach = STEP_MODEL, min(plateau_end, at[MU] + REACH * at[SIGMA])
    first, stop = 0, n
    while stop > MIN_STEPS and rows[X, stop - 1] > reach:
        stop -= 1
    while stop - first > MIN_STEPS and rows[X, first] < at[MU] - REACH * at[SIGMA]:
        first += 1

    trims = 0
    while True:
        converged = _maximise(rows, first, stop, free, pulses, state)
        if converged and free == CLOUD_MODEL and _propose(state, free | 1 << RAMP) > 9:
            free |= 1 << RAMP
            continue
        # An excess in the last step is the foot of the noise edge.
        excess = rows[_RESIDUAL, stop - 1] * math.sqrt(rows[_WEIGHT, stop - 1])
        reach = rows[X, stop - 1] - TRIM * at[SIGMA]
        has_room = stop - first > MIN_STEPS and reach > at[MU] + NEEDED_PLATEAU * at[SIGMA]
        if not (excess > 2.5 and has_room and trims < MAX_TRIMS):
            break
        trims += 1
        while stop - first > MIN_STEPS and rows[X, stop - 1] > reach:
            stop -= 1
    _report(state, free, direction, result)
    outcome: ScurveStatus = _judge(rows, first, stop, state, result, pulses, converged)
    return outcome


@lean_inline
def _horner(coefficients: tuple[float, ...], x: Lanes) -> Lanes:
    value = spread(0.0)
    for coefficient in coefficients:
        value = fma(value, x, coefficient)
    return value


@lean_helper
def _evaluate(rows: HostArray, first: int, stop: int, pulses: float, state: HostArray) -> None:
    """The score, the information and the sums at the present parameters."""
    mu, per_sigma, per_pulse = state[_AT, MU], 1 / state[_AT, SIGMA], 1 / pulses
    plateau, background = state[_AT, PLATEAU], state[_AT, BACKGROUND]
    of_cloud, of_ramp = state[_AT, CLOUD], state[_AT, RAMP]
    chi2 = dof = squares = spread(0.0)
    for at in range(first, stop, WIDTH):
        # Lanes beyond the last step hold other pixels' values, which must reach no sum.
        inside = convert(lane_numbers(), np.float64) < stop - at
        u = select(inside, maximum((load(rows, (X, at)) - mu) * per_sigma, -_MAX_U), 0.0)
        far = minimum(absolute(u), _MAX_U)
        gauss = _horner(_ROOT_32_OF_GAUSS, far * far)
        for _ in range(5):
            gauss = gauss * gauss
        gauss = gauss * _INVERSE_ROOT_2PI
        tail = gauss * _horner(_MILLS_RATIO, 4.0 / (far + 4.0))
        step = select(u < 0.0, tail, 1.0 - tail)
        ramp = fma(u, step, gauss)
        root = sqrt(step * ramp)
        cloud = root * CLOUD_SCALE
        cloud_slope = (gauss * ramp + step * step) / root * (CLOUD_SCALE / 2)
        f = step * plateau + cloud * of_cloud + ramp * of_ramp + background
        by_mu = (gauss * plateau + cloud_slope * of_cloud + step * of_ramp) * -per_sigma
        frames = select(inside, load(rows, (FRAMES, at)), 0.0)
        variance = frames * maximum(f * (1.0 - f * per_pulse), 0.0)
        share = 1.0 / (variance + VARIANCE_FLOOR)
        weight, residual = frames * frames * share, select(inside, load(rows, (Y, at)) - f, 0.0)
        store(rows, (_SLOPES + MU, at), by_mu)
        store(rows, (_SLOPES + SIGMA, at), by_mu * u)
        store(rows, (_SLOPES + PLATEAU, at), step)
        store(rows, (_SLOPES + BACKGROUND, at), spread(1.0))
        store(rows, (_SLOPES + CLOUD, at), cloud)
        store(rows, (_SLOPES + RAMP, at), ramp)
        store(rows, (_WEIGHT, at), weight)
        store(rows, (_RESIDUAL, at), residual)
        squares = fma(residual, residual, squares)
        chi2, dof = fma(weight * residual, residual, chi2), fma(variance, share, dof)
    state[_SUMS, 0], state[_SUMS, 1], state[_SUMS, 2] = total(chi2), total(dof), total(squares)
    for row in range(N_PARAMETERS):
        for column in range(-1, row + 1):
            other, products = _RESIDUAL if column < 0 else _SLOPES + column, spread(0.0)
            for at in range(first, stop, WIDTH):
                weighted = load(rows, (_WEIGHT, at)) * load(rows, (_SLOPES + row, at))
                products = fma(weighted, load(rows, (other, at)), products)
            if column < 0:
                state[_SCORE, row] = total(products)
            else:
                state[_INFORMATION + row, column] = total(products)


@lean_helper
def _factorise(state: HostArray, free: int) -> None:
    """L D L', with 1 / D on the diagonal. That is 0 for a parameter that is held."""
    for row in range(N_PARAMETERS):
        pivot = state[_INFORMATION + row, row] * (1 + 1e-10)
        for column in range(row):
            entry = state[_INFORMATION + row, column]
            for inner in range(column):
                entry -= state[_FACTOR + inner, row] * state[_FACTOR + column, inner]
            state[_FACTOR + column, row] = entry  # L D, above the diagonal
            state[_FACTOR + row, column] = entry * state[_FACTOR + column, column]
            pivot -= entry * state[_FACTOR + row, column]
        state[_FACTOR + row, row] = 1 / pivot if free >> row & 1 else 0.0


@lean_helper
def _solve(state: HostArray) -> float:
    """Multiply the row `_MOVE` by the covariance. Returns its product with what it was."""
    product = 0.0
    for row in range(N_PARAMETERS):
        for column in range(row):
            state[_MOVE, row] -= state[_FACTOR + row, column] * state[_MOVE, column]
        product += state[_MOVE, row] ** 2 * state[_FACTOR + row, row]
    for row in range(N_PARAMETERS - 1, -1, -1):
        state[_MOVE, row] *= state[_FACTOR + row, row]
        for column in range(row + 1, N_PARAMETERS):
            state[_MOVE, row] -= state[_FACTOR + column, row] * state[_MOVE, column]
    return product


@lean_helper
def _propose(state: HostArray, free: int) -> float:
    """The next move, holding at zero what would go below. Returns its squared length in errors."""
    while True:
        _factorise(state, free)
        for index in range(N_PARAMETERS):
            state[_MOVE, index] = state[_SCORE, index]
        length, held = _solve(state), 0
        for index in range(PLATEAU, N_PARAMETERS):
            if state[_AT, index] == 0 and state[_MOVE, index] < 0:
                held = 1 << index
        if not held & free:
            return float(length)
        free &= ~held


@lean_helper
def _maximise(
    rows: HostArray, first: int, stop: int, free: int, pulses: float, state: HostArray
) -> bool:
    """Returns whether it converged. The sums are those of the last parameters."""
    at, move = state[_AT], state[_MOVE]
    pace, last = 1.0, math.inf
    for _ in range(MAX_ITERATIONS):
        _evaluate(rows, first, stop, pulses, state)
        length = _propose(state, free)
        if not length >= TOLERANCE * max(1.0, state[_SUMS, 0] / (stop - first)):
            return bool(length >= 0)
        pace, last = max(pace / 2, 0.25) if length > 0.8 * last else pace, length
        scale = min(pace, at[SIGMA] / max(abs(move[MU]), 2 * abs(move[SIGMA])))
        # A move ends where it meets a bound, since the parameters stand in for each other.
        bound = -1
        for index in range(PLATEAU, N_PARAMETERS):
            if index != BACKGROUND and at[index] + scale * move[index] < 0:
                scale, bound, last = -at[index] / move[index], index, math.inf
        for index in range(N_PARAMETERS):
            at[index] += scale * move[index]
        at[BACKGROUND] = max(at[BACKGROUND], 0.0)
        if bound >= 0:
            at[bound] = 0.0
    return False


@lean_helper
def _variance(state: HostArray, chosen: int) -> float:
    """That of the sum of the parameters whose bits are set."""
    for index in range(N_PARAMETERS):
        state[_MOVE, index] = chosen >> index & 1
    return float(_solve(state))


@lean_helper
def _report(state: HostArray, free: int, direction: float, result: HostArray) -> None:
    """Fill in the fields of `ScurveFit`."""
    at = state[_AT]
    sigma, slope, chi2, dof = at[SIGMA], at[CLOUD] + at[RAMP], state[_SUMS, 0], state[_SUMS, 1]
    for index in range(N_PARAMETERS):
        dof -= index != BACKGROUND and free >> index & 1
    dof = max(dof, 1.0)
    widening = max(1.0, chi2 / dof)
    _factorise(state, free)
    # A plateau that came out too high by chance must not make the model seem safe.
    whole = max(at[PLATEAU] - math.sqrt(_variance(state, 1 << PLATEAU)), 0.0)
    in_tail = CLOUD_SCALE * math.sqrt(3.0) * at[CLOUD] + 3 * at[RAMP]
    shared = in_tail / (in_tail + whole) if in_tail > 0 else 0.0
    doubt = MODEL_ERROR * shared / (1.1 - shared)
    result[_THRESHOLD], result[_NOISE], result[_PLATEAU] = direction * at[MU], sigma, at[PLATEAU]
    result[_SLOPE], result[_BEND] = slope / sigma, at[CLOUD] / slope if slope > 0 else 0.0
    result[_BACKGROUND], result[_DIRECTION] = at[BACKGROUND], direction
    result[_THRESHOLD_ERROR] = math.sqrt(
        widening * _variance(state, 1 << MU) + (doubt * sigma) ** 2
    )
    result[_NOISE_ERROR] = math.sqrt(
        widening * _variance(state, 1 << SIGMA) + (doubt * sigma / 4) ** 2
    )
    result[_PLATEAU_ERROR] = math.sqrt(
        widening * _variance(state, 1 << PLATEAU) + (doubt * at[PLATEAU] / 2) ** 2
    )
    result[_SLOPE_ERROR] = math.sqrt(widening * _variance(state, 1 << CLOUD | 1 << RAMP)) / sigma
    result[_CHI2], result[_DOF] = chi2, dof


@lean_helper
def _judge(
    rows: HostArray,
    first: int,
    stop: int,
    state: HostArray,
    result: HostArray,
    pulses: float,
    converged: bool,
) -> ScurveStatus:
    mu, sigma = state[_AT, MU], state[_AT, SIGMA]
    noise_error, plateau_error = result[_NOISE_ERROR], result[_PLATEAU_ERROR]
    chi2, dof = result[_CHI2], result[_DOF]
    has_foot = has_shoulder = False
    for at in range(first, stop):
        has_foot |= -2 * sigma < rows[X, at] - mu <= 0
        has_shoulder |= 0 < rows[X, at] - mu < 2 * sigma
    if not (has_foot and has_shoulder):
        return ScurveStatus.UNRESOLVED
    # A high background may be the middle of a wider edge, unless it is seen to be flat.
    baseline = REACH if 10 * state[_AT, BACKGROUND] > state[_AT, PLATEAU] else NEEDED_BASELINE
    if rows[X, stop - 1] < mu + NEEDED_PLATEAU * sigma or rows[X, 0] > mu - baseline * sigma:
        return ScurveStatus.AT_EDGE
    if not converged:
        return ScurveStatus.NOT_CONVERGED
    top = rows[Y, stop - 1] - rows[_RESIDUAL, stop - 1] - state[_AT, BACKGROUND]
    is_large = state[_SUMS, 2] > (stop - first) * (MAX_RESIDUAL * top) ** 2
    if is_large and chi2 > dof + 6 * math.sqrt(2 * dof) + 10:
        return ScurveStatus.MISFIT
    # No flux varies between test pulses. This is the noise edge, cut off by a full counter.
    if pulses < math.inf and chi2 > 5 * dof + 30:
        return ScurveStatus.MISFIT
    if not plateau_error < state[_AT, PLATEAU]:
        return ScurveStatus.NO_EDGE
    return ScurveStatus.OK if noise_error < sigma / 2 else ScurveStatus.UNRESOLVED
