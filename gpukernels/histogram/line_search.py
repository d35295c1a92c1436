"""Find the X-ray lines in a sample of spectra, whichever of them was fitted."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpukernels.histogram.axis import Axis
from gpukernels.histogram.response import Floats
from gpukernels.histogram.spectra import SpectrumFit, Survey
from gpukernels.histogram.spectrum_layout import CLEARANCE

_CELLS_PER_SIGMA = 3
# In cells: the filter has died away there.
_REACH = 4 * _CELLS_PER_SIGMA
# In photons of the fitted line: how far up to look, and the widest filter.
_HIGHEST, _WIDEST = 8.0, 0.05
# Pixels whose own peak is further from the typical one may have fitted another line.
_ALIKE = 0.1
# K-beta lies at most this far above K-alpha.
_K_BETA_REACH = 1.13
# K-beta and shared charge move the peak of pile-up by up to this share.
_PILED_WITHIN = 0.04
# A weaker line is taken for an impurity or an escape peak.
_LEAST_STRENGTH = 0.1
_SIGNIFICANCE = 6.0


class FoundLines(NamedTuple):
    """On the axis of the typical pixel: its zero, and the lines' distances from that, rising."""

    zero: float
    distances: list[float]


class _Peak(NamedTuple):
    place: float
    height: float


def find_lines(counts: ArrayLike, axis: Axis, survey: Survey, fit: SpectrumFit) -> FoundLines:
    """The lines that are not the K-beta or pile-up of another. `fit` is that of these `counts`."""
    is_fitted = (fit.peak.status == 0) & np.isfinite(fit.distance)
    if not is_fitted.any():
        return FoundLines(np.nan, [])
    typical = float(np.quantile(fit.distance[is_fitted], 0.5, method="lower"))
    chosen = is_fitted & (np.abs(fit.distance / typical - 1) < _ALIKE)
    zeros = (fit.peak.mu - fit.distance)[chosen]
    # A fit across two lines is too wide to show them, and a filter within a bin shows its edges.
    width = min(survey.response.width, survey.response.zero_width, _WIDEST)
    width = max(width, (axis.xmax - axis.xmin) / axis.n_bins / typical)
    spectra = np.asarray(counts, np.float64)[chosen]
    at, pooled, is_covered = _pool(spectra, axis, zeros, fit.distance[chosen], width)
    is_usable = np.convolve(~is_covered, np.ones(_REACH + 1), "same") == 0
    if survey.search.has_zero:
        is_usable &= at > CLEARANCE * survey.response.zero_width

    lines: list[float] = []
    before = _Peak(0.0, 0.0)
    for peak in _peaks(at, pooled, is_usable):
        is_k_beta = (
            peak.place < before.place * _K_BETA_REACH + width and peak.height < before.height
        )
        if not (is_k_beta or any(_is_multiple(peak.place, line, width) for line in lines)):
            lines.append(peak.place)
        before = peak
    return FoundLines(float(np.median(zeros)), [typical * line for line in lines])


def _is_multiple(place: float, line: float, width: float) -> bool:
    piled = round(place / line) * line
    return abs(place - piled) < _PILED_WITHIN * piled + width


def _pool(
    spectra: Floats, axis: Axis, zeros: Floats, distances: Floats, width: float
) -> tuple[Floats, Floats, NDArray[np.bool_]]:
    """Positions in photons, the sum over pixels, and whether all of them have bins there."""
    edges = np.arange(0, _HIGHEST, width / _CELLS_PER_SIGMA)
    own_edges, running = axis.edges(), np.pad(spectra.cumsum(axis=1), ((0, 0), (1, 0)))
    pooled = np.zeros(len(edges) - 1)
    for below, zero, distance in zip(running, zeros, distances, strict=True):
        pooled += np.diff(np.interp(zero + distance * edges, own_edges, below))
    low, high = np.max((axis.xmin - zeros) / distances), np.min((axis.xmax - zeros) / distances)
    return (edges[:-1] + edges[1:]) / 2, pooled, (edges[:-1] >= low) & (edges[1:] <= high)


def _peaks(at: Floats, pooled: Floats, is_usable: NDArray[np.bool_]) -> list[_Peak]:
    """The top of each clear stretch of downward curvature. Slopes and tails have none."""
    sigmas = np.arange(-_REACH, _REACH + 1) / _CELLS_PER_SIGMA
    weights = (1 - sigmas**2) * np.exp(-(sigmas**2) / 2)
    weights -= weights.mean()
    heights = np.convolve(pooled, weights, "same") * is_usable
    errors = np.sqrt(np.convolve(pooled, weights**2, "same") + 1)
    stretches = np.flatnonzero(np.diff(heights > 0, prepend=False, append=False)).reshape(-1, 2)
    tops = [int(start + heights[start:stop].argmax()) for start, stop in stretches]
    least = np.maximum(_LEAST_STRENGTH * heights.max(), _SIGNIFICANCE * errors)
    return [_Peak(float(at[top]), float(heights[top])) for top in tops if heights[top] > least[top]]
