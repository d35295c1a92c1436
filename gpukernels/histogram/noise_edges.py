"""Tell the S-curve of noise from that of a signal, by what the counts do beyond the edge.

Noise makes a bell, or an edge that looks like any other. Only the pixels that show two edges can
say where that one lies. All arrays are on the host.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukernels.histogram.scurve_shape import CLOUD_SCALE, MIN_STEPS, ScurveStatus
from gpukernels.histogram.scurves import ScurveFit

Floats = NDArray[np.float64]

# Counts have left the plateau at these multiples of it, and this many standard deviations.
_RISEN, _FALLEN, _SIGNIFICANCE = 1.5, 0.25, 4.0
# In sigmas from the threshold: where the plateau starts, and how soon a bell has fallen.
_PLATEAU_START, _BELL_REACH = 2.0, 8.0
# Fewer pixels with two edges may all be faulty.
_FEWEST_WITNESSES, _LEAST_SHARE = 4, 0.01
# A scan that reaches the noise does so in many lit pixels. Shared charge rises as far in a few.
_LEAST_SHARE_OF_LIT = 1 / 3
# As a share of the way from the noise edge to the signal's.
_NEAR = 0.25
# Standard errors of a slope that only shared charge can have made.
_SURE_SLOPE = 5.0
# How many times as high and as steep the photons' plateau is as pile-up's, at the least.
_STEEPER = 2.0


class NoiseEdge(NamedTuple):
    """Of the pixels that see a signal.

    Attributes
    ----------
    limit
        The scan value at which the signal's range ends and the noise's begins.
    direction
        As in `ScurveFit`.
    lit_counts
        Counts per frame halfway up their edge.
    """

    limit: float
    direction: float
    lit_counts: float


class SecondEdge(NamedTuple):
    """Where two edges usually lie. If the second `is_signal`, the first is pile-up's."""

    first: float
    second: float
    is_signal: bool


def find_noise_edge(
    counts: Floats, values: Floats, n_frames: Floats, fit: ScurveFit
) -> NoiseEdge | None:
    """From a sample of pixels, or None if too few have a second edge. `values` must rise."""
    rises_at, _ = _beyond_the_plateau(counts, values, n_frames, fit)
    has_two, direction = _witnesses(rises_at, fit)
    if not has_two.any():
        return None
    limit = float(np.median((fit.threshold + direction * (1 - _NEAR) * rises_at)[has_two]))
    n_lit = np.count_nonzero((limit - fit.threshold) * direction > 0)
    if np.count_nonzero(has_two) < _LEAST_SHARE_OF_LIT * n_lit:
        return None
    halfway = fit.background + fit.plateau / 2
    return NoiseEdge(limit, direction, float(np.median(halfway[has_two])))


def steps_past_the_first_edge(
    counts: Floats, values: Floats, n_frames: Floats, fit: ScurveFit
) -> slice | None:
    """From halfway to a second edge, if enough pixels have one. `values` must rise."""
    rises_at, _ = _beyond_the_plateau(counts, values, n_frames, fit)
    has_two, direction = _witnesses(rises_at, fit)
    if not has_two.any():
        return None
    halfway = np.median((fit.threshold + direction * rises_at / 2)[has_two])
    cut = int(np.searchsorted(values, halfway))
    steps = slice(cut, len(values)) if direction > 0 else slice(0, cut)
    return steps if steps.stop - steps.start >= MIN_STEPS else None


def judge_second_edge(first: ScurveFit, second: ScurveFit) -> SecondEdge | None:
    """From the fits of a sample without and with `steps_past_the_first_edge`.

    Shared charge tilts the plateau of photons, however little, and that of noise only as much as
    the one before it. Many pixels together show a tilt that one cannot.
    """
    has_two = (first.threshold - second.threshold) * first.direction < -_BELL_REACH * first.noise
    if not _are_enough(has_two, first):
        return None
    tilt_before = max(0, np.median((first.slope / second.plateau)[has_two]))
    has_slope = second.slope_error > 0
    steeper = (second.slope - _STEEPER * tilt_before * second.plateau)[has_slope]
    steeper /= second.slope_error[has_slope]
    is_signal = len(steeper) > 0 and np.median(steeper) * np.sqrt(len(steeper)) > _SURE_SLOPE
    is_signal &= np.median((second.plateau / first.plateau)[has_two]) > _STEEPER
    earlier, later = (float(np.median(fit.threshold[has_two])) for fit in (first, second))
    return SecondEdge(earlier, later, bool(is_signal))


def without_noise_edges(
    counts: Floats, values: Floats, n_frames: Floats, fit: ScurveFit, edge: NoiseEdge | None
) -> ScurveFit:
    """`fit`, failed with `NOISE_ONLY` where its edge is the noise's. `values` must rise."""
    rises_at, falls_at = _beyond_the_plateau(counts, values, n_frames, fit)
    is_noise = falls_at < _BELL_REACH * fit.noise
    if edge:
        is_beyond = (fit.threshold - edge.limit) * edge.direction > 0
        # The others' first edge may be pile-up's, which this pixel then has as its background.
        is_unlit = fit.background < edge.lit_counts
        is_noise |= is_beyond & is_unlit & ~(fit.slope > _SURE_SLOPE * fit.slope_error)
    is_noise &= np.isinf(rises_at)
    maps = (np.where(is_noise, np.nan, column) for column in fit[:-1])
    status = np.where(is_noise, np.uint8(ScurveStatus.NOISE_ONLY), fit.status)
    return ScurveFit._make((*maps, status))


def _witnesses(rises_at: Floats, fit: ScurveFit) -> tuple[NDArray[np.bool_], float]:
    """The pixels that have two edges, or none if too few have; and their direction."""
    has_two = np.isfinite(rises_at)
    direction = 1.0 if fit.direction[has_two].sum() > 0 else -1.0
    has_two &= fit.direction == direction
    return has_two & _are_enough(has_two, fit), direction


def _are_enough(chosen: NDArray[np.bool_], fit: ScurveFit) -> bool:
    n_fitted = np.count_nonzero(fit.status == ScurveStatus.OK)
    return bool(np.count_nonzero(chosen) >= max(_FEWEST_WITNESSES, _LEAST_SHARE * n_fitted))


def _beyond_the_plateau(
    counts: Floats, values: Floats, n_frames: Floats, fit: ScurveFit
) -> tuple[Floats, Floats]:
    """How far from its threshold each pixel's counts first rise again, and fall; or infinity.

    Two steps in a row must agree, since a lone one may be a glitch.
    """
    first = np.full((2, *fit.status.shape), np.inf)
    before = np.zeros(first.shape, bool)
    level, start = fit.background + fit.plateau, _PLATEAU_START * fit.noise
    # The cloud's curve stays below its tangent at four sigmas.
    intercept = level + CLOUD_SCALE * fit.noise * fit.slope
    for value, found, frames in zip(values, counts, n_frames, strict=True):
        beyond = (value - fit.threshold) * fit.direction
        expected = intercept + fit.slope * beyond
        has_risen = (found > _RISEN * expected) & (
            (found - expected) ** 2 * frames > _SIGNIFICANCE**2 * expected
        )
        now = np.stack([has_risen, found < _FALLEN * level]) & (beyond > start)
        np.minimum(first, beyond, out=first, where=now & before)
        before = now
    return first[0], first[1]
