"""Fit the shared `Response` to the sum over pixels, where a misfit shows that no pixel's does.

The cloud's width, the second line's share, pile-up and drift are always fitted. Sharing of any part
with equal chance, and a flat background, are added only if the data call for them.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukernels.histogram import response as shapes
from gpukernels.histogram import spectrum_layout as layout
from gpukernels.histogram.response import PHOTON, ZERO, Floats, Response

_CELLS_PER_SIGMA = 3
_VALLEY_SIGMAS = 5.5
_ZERO_WEIGHT = 0.5
# In photons: how well the pixels' own fits place a peak that is cut off.
_CUT_PEAK_ERROR = 3e-4
# Each shape parameter's bounds, and the value and spread expected of it where the data say little.
_PRIORS = {
    "cloud": (1e-4, 0.4, 0.08, 0.3),
    "flat": (0.0, 0.99, 0.0, 1.0),
    "pile_up": (0.0, 3.0, 0.05, 2.0),
    "background": (0.0, 100.0, 0.0, 10.0),
    "second_share": (0.0, 0.45, 0.06, 0.08),
    "second_ratio": (1.07, 1.14, 1.11, 0.015),
    "shoulder": (0.0, 10.0, 0.05, 5.0),
    "drift": (0.0, 0.85, 0.0, 1.0),
}
_K_BETA_SHARE = (0.0, 0.45, 0.12, 0.03)
# A chi2 this many standard deviations above its mean is a misfit.
_MISFIT = 4.0
_BINS_IN_A_RUN = 16
#: These are no part of a sensor, so the data must call for them by `NEEDED` in chi2.
EXTRAS = ("flat", "background")
NEEDED = 9.0


class SecondLine(NamedTuple):
    """Its energy over the main line's, if known, and whether the source is known to emit it."""

    ratio: float | None = None
    is_expected: bool = False


class Pool(NamedTuple):
    """One peak of many pixels, by position in photons. `exposure` times the response is expected.

    `spread` is how much the pixels' widths differ, relative to their mean.
    """

    plane: int
    at: Floats
    counts: Floats
    exposure: Floats
    spread: float
    #: Whether much of the peak is underflow, which places it in a pixel's fit but is not pooled.
    is_cut: bool = False


class PooledFit(NamedTuple):
    """`shift` is by how many photons the pixels' fits were low; `error` is that of all alike."""

    response: Response
    shift: float
    error: float
    chi2_per_bin: float
    is_misfit: bool
    chi2: float
    #: Which of `EXTRAS` the data do not call for.
    needless: tuple[str, ...]


def pool(
    plane: int, counts: Floats, places: tuple[Floats, Floats], peak: Floats, zero: Floats,
    distance: Floats,
) -> Pool:  # fmt: skip
    """Sum the fitted bins. Each goes whole into one cell, so the sums stay Poisson."""
    bins = np.arange(counts.shape[1])
    pixel, column = np.nonzero(
        (peak[layout.FIRST, :, None] <= bins) & (bins < peak[layout.STOP, :, None])
    )
    at = (places[0][pixel, column] - zero[pixel]) / distance[pixel]
    exposure = places[1][pixel, column] * peak[layout.SCALE, pixel]
    widths, errors = peak[layout.WIDTH] / distance, peak[layout.WIDTH_ERROR] / distance
    cell = ((at - at.min()) * _CELLS_PER_SIGMA / widths.mean()).astype(np.intp)
    exposed, moments, totals = (
        np.asarray(np.bincount(cell, each), np.float64)
        for each in (exposure, exposure * at, counts[pixel, column])
    )
    used = exposed > 0
    spread = math.sqrt(max(0.0, widths.var() - np.mean(errors**2))) / widths.mean()
    return Pool(
        plane,
        moments[used] / exposed[used],
        totals[used],
        exposed[used],
        float(spread),
    )


def doubt(chi2: Floats, n_bins: Floats) -> Floats:
    """The variance that a misfit adds to a position, as a multiple of the statistical one.

    It is 0 while chi2 is within chance. Beyond that, misses come in runs and do not average out.
    """
    excess = np.maximum(0, chi2 - n_bins - _MISFIT * np.sqrt(2 * n_bins))
    return np.asarray(_BINS_IN_A_RUN * excess / n_bins)


def fit_response(
    start: Response, pools: list[Pool], second: SecondLine | None, without: tuple[str, ...] = ()
) -> PooledFit:
    """Fit the photon peak's pool, which comes first, and the zero peak's if there is one."""
    from scipy.optimize import least_squares
    from scipy.special import xlogy

    priors = dict(_PRIORS)
    if second is None:
        del priors["second_share"], priors["second_ratio"]
        start = replace(start, second_share=0.0)
    elif second.ratio is not None:
        del priors["second_ratio"]
        start = replace(start, second_ratio=second.ratio)
        if second.is_expected:
            priors["second_share"] = _K_BETA_SHARE
    for name in without:
        del priors[name]
        start = replace(start, **{name: 0.0})
    if len(pools) == 1:
        del priors["shoulder"]
    widths = ("width", "zero_width")[: len(pools)]
    for name in widths:
        width = getattr(start, name)
        priors[name] = (width / 5, width * 3, width, 10 * width)
    names, steps = list(priors), start.steps
    grid = shapes.positions(steps)
    # Each pool's shift follows the shape parameters.
    shifts = [(-0.35, 0.35, 0.0, _CUT_PEAK_ERROR if each.is_cut else 1.0) for each in pools]
    low, high, expected, spreads = np.array([*priors.values(), *shifts]).T

    def response_at(values: Floats) -> Response:
        found = replace(start, **dict(zip(names, values.tolist(), strict=False)))
        return found if len(pools) > 1 else replace(found, zero_width=found.width)

    def residuals(values: Floats) -> Floats:
        response, moved = response_at(values), values[len(names) :]
        zero = moved[1] if len(pools) > 1 else 0.0
        parts, misses = shapes.deposits(response, steps), []
        for each, name in zip(pools, widths, strict=True):
            mixed = getattr(response, name) * (1 + each.spread * np.array([-1, 1]))
            noise = shapes.blur(response, each.plane, mixed, steps).mean(axis=0)
            curve = np.add(*shapes.densities(response, each.plane, parts, noise, steps))
            at = (each.at - zero) / (1 + moved[0] - zero)
            model = each.exposure * np.interp(at, grid, curve)
            model *= max(each.counts.sum(), 1) / model.sum()
            deviance = 2 * (model - each.counts + xlogy(each.counts, each.counts / model))
            misses.append(np.sign(each.counts - model) * np.sqrt(deviance.clip(0)))
        return np.concatenate([*misses, (values - expected) / spreads])

    first = np.array([*(getattr(start, name) for name in names), *np.zeros(len(pools))])
    margin = 1e-6 * (high - low)
    best = least_squares(
        residuals, first.clip(low + margin, high - margin), bounds=(low, high), x_scale="jac",
        ftol=2e-3, max_nfev=40,
    )  # fmt: skip
    gradient = np.zeros(len(first))
    gradient[len(names) :] = (1, -1)[: len(pools)]
    covariance = np.linalg.pinv(best.jac.T @ best.jac, 1e-15, hermitian=True)
    sizes = np.array([len(each.at) for each in pools])
    *by_pool, _ = np.split(best.fun, sizes.cumsum())
    *pulls, _ = np.split(best.jac @ covariance @ gradient, sizes.cumsum())
    chi2 = np.array([misses @ misses for misses in by_pool])
    excess = doubt(chi2, sizes.astype(float))
    hidden = sum(more * (pull @ pull) for more, pull in zip(excess, pulls, strict=True))
    is_faint = dict(zip(names, best.x**2 < NEEDED * np.diag(covariance), strict=False))
    return PooledFit(
        response_at(best.x),
        float(gradient @ best.x),
        math.sqrt(gradient @ covariance @ gradient + hidden),
        float(chi2[0] / sizes[0]),
        bool(excess[0]),
        2 * best.cost,
        tuple(name for name in EXTRAS if is_faint.get(name)),
    )


def typical_pixels(
    results: Floats, status: Floats, distance: Floats, most: int
) -> NDArray[np.intp]:
    """The indices of up to `most` fitted pixels whose rate and widths are not extreme."""
    chosen = np.flatnonzero(status == 0)
    traits = (results[layout.RATE], results[layout.OF_ZERO + layout.WIDTH] / distance, distance)
    for trait, factor in zip(traits, (2.0, 1.2, 1.3), strict=True):
        values = trait[chosen]
        if np.isfinite(values).any():
            middle = np.nanquantile(values, 0.5, method="lower")
            chosen = chosen[~((values > middle * factor) | (values < middle / factor))]
    picks = np.linspace(0, len(chosen) - 1, min(most, len(chosen))).astype(np.intp)
    return np.asarray(chosen[picks])


def pools_of(
    counts: Floats, places: tuple[Floats, Floats], results: Floats, zero: Floats, with_valley: bool
) -> list[Pool]:
    """The photon peak of these pixels, and the zero peak of those that have one.

    Near the peak a wide cloud looks like even sharing; the valley down to zero tells them apart.
    """
    distance, photon = results[layout.POSITION] - zero, results[: layout.OF_ZERO].copy()
    if with_valley:
        sigma = np.fmax(results[layout.OF_ZERO + layout.WIDTH], photon[layout.WIDTH])
        photon[layout.FIRST] = np.minimum(photon[layout.FIRST], zero + _VALLEY_SIGMAS * sigma)
    pools = [pool(PHOTON, counts, places, photon, zero, distance)]
    if (held := np.isfinite(results[layout.OF_ZERO + layout.POSITION])).any():
        where = (places[0][held], places[1][held])
        peak = results[layout.OF_ZERO :, held]
        zeros = pool(ZERO, counts[held], where, peak, zero[held], distance[held])
        # It has far more counts than the gain needs, and its least flaw would outweigh the photons.
        weight = min(1.0, _ZERO_WEIGHT * pools[0].counts.sum() / max(zeros.counts.sum(), 1))
        is_cut = 2 * np.count_nonzero(peak[layout.FIRST] == 0) > peak.shape[1]
        pools.append(zeros._replace(counts=weight * zeros.counts, is_cut=bool(is_cut)))
    return pools
