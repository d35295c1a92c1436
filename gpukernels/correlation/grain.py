"""Take a sensor's grain off: a fixed pattern that differs from each pixel to the next.

Its spectrum is flat, so the finest detail of the frames' mean tells how much of it lies at every
other frequency. Unlike the separations of `pattern` and `pull`, this needs no motion to start from,
and so works under noise and over a smooth sample. It is done on the host.
"""

from itertools import combinations
from math import ceil, comb
from typing import NamedTuple

import numpy as np

from gpukernels.correlation.binned import binned
from gpukernels.correlation.cpu_planes import blurred, ratio
from gpukernels.correlation.engine import SIGNIFICANT
from gpukernels.correlation.geometry import Floats, Geometry, drift, on_level
from gpukernels.correlation.links import Links
from gpukernels.correlation.pattern import FEWEST_IN_A_PATTERN, mean_of, still_layer
from gpukernels.correlation.pull import (
    COARSEST_LEVEL,
    by_level,
    detail_moved,
    motion_left_over,
    refined_without,
    share_of,
)
from gpukernels.correlation.sampling import Sampler, prepared
from gpukernels.device.arrays import HostArray
from gpukernels.sift import AlignStatus

# The power that white noise keeps in second and first differences along both axes, and in the
# gradient of its `blurred` plane.
_FINEST_GAIN, _COARSER_GAIN, _GRADIENT_GAIN = 36, 4, 0.045
_LEAST_FLAT = 1.2
# Of the sample's squared gradient. A fit is held back by about this share of a pixel.
_LEAST_PULL = 0.1
# Over that of a mean of independent products.
_SCATTER_OF_THE_MEDIAN = 2.4
_SIDE_LOOKED_AT = 256
_SAMPLES_PER_NOISE, _FEWEST_SAMPLES = 48, 16
# Frequencies a side whose power is pooled, and the excess that their scatter can explain.
_POOLED, _SCATTER = 9, 1.5
_MOST, _EVIDENCE_IF_MOST_MATCH = 0.75, 4.0
_ROUNDS, _ALTERNATIONS = 3, 16
# An error in the pattern is shared by all frames, so it costs more than as much noise would.
_CAUTION = 4


class _Guess(NamedTuple):
    """The grain, and at each frequency of its DCT the share that the sample hides."""

    grain: HostArray
    doubt: HostArray


def find_grain(sampler: Sampler) -> HostArray | None:
    """It is in the sampler's unit, and None unless the whole sample moves under it."""
    if len(sampler.probes) < FEWEST_IN_A_PATTERN or (noise := _noise_over_grain(sampler)) is None:
        return None
    frames = sampler.samples(max(ceil(_SAMPLES_PER_NOISE * noise), _FEWEST_SAMPLES))
    halves = frames[: len(frames) // 2], frames[len(frames) // 2 :]
    guess = _white_part(*(mean_of(map(sampler.plane, half), np.nan) for half in halves))
    planes = list(map(sampler.plane, sampler.near_and_far()))
    links, grain, first = _links_without(sampler, planes, guess.grain), guess.grain, planes[0]
    pairs = list(zip(planes, links["matrix"], strict=True))[:0:-1]
    if any(abs(detail_moved(_finest(first), _finest(p), m)) >= SIGNIFICANT for p, m in pairs):
        return None  # It is the texture of a sample that trembles.
    good = np.flatnonzero(links["status"] == AlignStatus.OK)
    least = _EVIDENCE_IF_MOST_MATCH if len(good) >= _MOST * len(links) else SIGNIFICANT
    if not any(_motion(sampler.geometry, first - grain, p - grain, m) >= least for p, m in pairs):
        return None
    if len(good) < FEWEST_IN_A_PATTERN or good[0]:
        return grain
    return _improved(sampler, [planes[k] for k in good], links["matrix"][good], guess, noise)


def _noise_over_grain(sampler: Sampler) -> float | None:
    """In power. It is None unless a pattern is beyond chance, white, and able to pull a fit."""
    top, left = (max(0, (side - _SIDE_LOOKED_AT) // 2) for side in sampler.geometry.shape)
    middle = np.s_[top : top + _SIDE_LOOKED_AT, left : left + _SIDE_LOOKED_AT]
    planes = [sampler.plane(probe, middle) for probe in sampler.probes]
    details = [np.nan_to_num(_finest(plane)) for plane in planes]
    still = _shared(details)
    whole = np.median([np.sum(a * a, dtype=float) for a in details])
    n_products = comb(len(details), 2) * max(map(np.count_nonzero, details))
    if not still * np.sqrt(n_products) > SIGNIFICANT * _SCATTER_OF_THE_MEDIAN * whole:
        return None
    coarser = _shared([np.nan_to_num(np.diff(np.diff(plane), axis=0)) for plane in planes])
    if coarser * _FINEST_GAIN / _COARSER_GAIN > _LEAST_FLAT * still:
        return None
    gradient = np.median([np.nansum(np.square(np.gradient(blurred(plane)))) for plane in planes])
    sample = gradient * _FINEST_GAIN / _GRADIENT_GAIN - whole
    return max(0.0, float(whole / still) - 1) if still > _LEAST_PULL * sample else None


def _shared(details: list[HostArray]) -> float:
    """The covariance of a usual pair, since some frames may lie at the same place."""
    return float(np.median([np.sum(a * b, dtype=float) for a, b in combinations(details, 2)]))


def _finest(plane: HostArray) -> HostArray:
    return np.diff(np.diff(plane, 2, axis=0), 2, axis=1)


def _white_part(early: HostArray, late: HostArray) -> _Guess:
    """Of two means, by Wiener's filter."""
    from scipy.fft import dctn, idctn
    from scipy.ndimage import distance_transform_edt, uniform_filter

    mean = (early + late) / 2
    floor, noise = (np.nanmean(_finest(plane) ** 2) for plane in (mean, early - mean))
    if (holes := np.isnan(mean)).any():  # A step would have power at all frequencies.
        mean = mean[tuple(distance_transform_edt(holes, None, False, True))]
    spectrum = dctn(mean, norm="ortho")
    # Amplitudes are pooled, since a few high powers would rule a steep spectrum.
    excess = uniform_filter(abs(spectrum), _POOLED) ** 2 * (np.pi / 2 * _FINEST_GAIN / floor)
    is_flat = excess < _SCATTER
    excess[is_flat] = uniform_filter(excess.clip(max=_SCATTER), 2 * _POOLED + 1)[is_flat].clip(1)
    # Frames less their own mean's noise repel each other. Enough grain is left to balance that.
    noisy = min(1.0, float(noise / floor))
    spectrum *= np.where(is_flat, np.float32(1 - noisy**0.5), np.float32(1 - noisy)) / excess
    return _Guess(idctn(spectrum, norm="ortho"), 1 - 1 / excess)


def _links_without(sampler: Sampler, planes: list[HostArray], grain: HostArray) -> Links:
    """From the first plane. A noisy pair may fail the search, and still be refined."""
    correlator, links = sampler.correlator, []
    first = prepared(correlator, [planes[0] - grain])
    for plane in planes:
        other = prepared(correlator, [plane - grain])
        link = correlator.search(first, other)
        if link["status"][0] == AlignStatus.NO_MATCH:
            link = correlator.refine(first, other, np.eye(3)[None])
        links.append(link)
    return np.concatenate(links)


def _motion(geometry: Geometry, ours: HostArray, theirs: HostArray, matrix: Floats) -> float:
    """The evidence for it. A cell that crawls over a grainy dish covers too little to give much."""
    return max(
        motion_left_over(binned(ours, k), binned(theirs, k), np.eye(3), on_level(matrix, k))
        for k in range(min(geometry.coarsest_level, COARSEST_LEVEL) + 1)
    )


def _improved(
    sampler: Sampler, planes: list[HostArray], matrices: Floats, guess: _Guess, noise: float
) -> HostArray:
    """A fit of both layers, where the sample hid the grain and noise does not.

    Small motions can be made longer and their layer fainter at no cost to that fit. The coarsest
    level has little grain, so it sets their scale.
    """
    from scipy.fft import dctn, idctn

    geometry, pattern = sampler.geometry, guess.grain
    coarse = by_level(geometry, planes, matrices)[0]
    x, y, _ = drift(matrices, geometry.shape)
    down, across = (np.linspace(0, np.pi, side, False, dtype="f4") ** 2 for side in geometry.shape)
    # The layers part only at frequencies where the motion smears the mean.
    smeared = -np.expm1(-np.add.outer(down * float(y.var()), across * float(x.var())))
    gain = (guess.doubt + 1e-3) * smeared
    trust = ratio(gain, gain + _CAUTION * noise / len(planes))
    for done in range(_ROUNDS):
        if done:
            matrices = refined_without(sampler.correlator, planes, pattern, matrices)
        scaled = np.eye(3) + share_of(geometry, coarse, matrices) * (matrices - np.eye(3))
        change = still_layer(planes, scaled, _ALTERNATIONS, is_hastened=True) - guess.grain
        pattern = guess.grain + idctn(dctn(change, norm="ortho") * trust, norm="ortho")
    return pattern
