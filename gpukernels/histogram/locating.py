"""A first look at a sample of pixels: is there a zero peak, and how far above it are photons?"""

import math

import numpy as np
from numpy.typing import NDArray

from gpukernels.histogram.response import Floats
from gpukernels.histogram.spectrum_layout import (
    CLEARANCE,
    LEAST_INSIDE,
    NEAR,
    ORIGIN,
    SLOPE_PENALTY,
    TALL,
    UNDER,
    Search,
)

_HALF_WIDTH_IN_SIGMAS = math.sqrt(2 * math.log(2))
# Squared standard errors. Many places and widths are tried.
_MIN_POOLED_FALL = 25.0
# Boxes are tried up to this share of their distance from zero, or this many zero sigmas.
_WIDEST_BOX = 0.25
_BOX_IN_SIGMAS = 2.0
# A fall at a half, a third... of the distance, with this share of the best score,
# makes the best one pile-up.
_SINGLE_SHARE = 0.3
_MOST_PILED = 4
_PILED_WITHIN = 0.16
# Counts in a pixel's tallest bin.
_TALL_ENOUGH = 10


def locate(
    counts: Floats, inputs: Floats, window: slice | None, nought: float
) -> tuple[Search, float]:
    """Where the kernels should start, and the share of these pixels that hold a zero peak.

    `nought` is where 0 lies in bins, for spectra that have neither a zero peak nor an origin.
    """
    n_bins = counts.shape[1]
    first, stop = (0, n_bins) if window is None else (window.start, window.stop)
    search = Search(True, 1.0, 1.0, 2.0 * n_bins, 0.0, 0.0, window is not None, first, stop)
    if not len(counts):
        return search, 1.0
    origins, zero_sigma = inputs[:, ORIGIN], _tallest_sigma(counts)
    zeros = _lowest_peaks(counts, inputs, zero_sigma)
    held = np.isfinite(zeros)
    search = search._replace(zero_sigma=zero_sigma, sigma=zero_sigma)
    if held.any():
        fall = _pooled_fall(counts, np.where(held, zeros, origins), search)
        shifts = (zeros - origins)[held & np.isfinite(origins)]
        shift = float(np.median(shifts)) if len(shifts) else math.nan
        is_alone = fall is None and not abs(shift) <= CLEARANCE * zero_sigma
        is_stray = is_alone or (fall is not None and abs(shift / fall.distance - 1) < NEAR)
        # Spectra of chosen events have no zero peak, and their lowest peak is the one asked for.
        # Above it is nothing, or its pile-up.
        is_asked_for = window is not None and np.median(zeros[held]) > first and is_stray
        if not is_asked_for and (fall or held.mean() > 0.5):
            return fall or search, float(held.mean())
    search = search._replace(has_zero=False, zero_sigma=0.0)
    return _pooled_fall(counts, np.nan_to_num(origins, nan=nought), search) or search, 0.0


def _aligned(counts: Floats, anchors: Floats) -> tuple[Floats, int]:
    """The pixels' sum by whole bins from their anchors, where half have bins; its first offset."""
    shifts = np.rint(anchors).astype(np.intp)
    typical = int(np.median(shifts))
    n_bins = counts.shape[1]
    columns = np.arange(n_bins) + (shifts - typical)[:, None]
    inside = (columns >= 0) & (columns < n_bins)
    taken = np.take_along_axis(counts, columns.clip(0, n_bins - 1), axis=1) * inside
    return taken.sum(axis=0) * len(counts) / inside.sum(axis=0).clip(1), -typical


def _tallest_sigma(counts: Floats) -> float:
    """From the half width of the tallest peak, on its wider side since it may be cut off."""
    anchors = counts.argmax(axis=1)
    is_sparse = np.median(counts.max(axis=1)) < _TALL_ENOUGH
    if is_sparse:  # The tallest bin is then a matter of chance.
        anchors = np.argmax(counts.cumsum(axis=1) >= counts.sum(axis=1)[:, None] / 2, axis=1)
    pooled, offset = _aligned(counts, anchors.astype(float))
    sides = []
    for side in (pooled[-offset:], pooled[-offset::-1]):
        # Aligning on a bin heaps its noise up, so its neighbour may stand for the top.
        top = side[1] if len(side) > 1 and (is_sparse or side[1] > side[0] / 3) else side[0]
        past = int(np.argmax(side < top / 2))
        if past:
            sides.append(past - (top / 2 - side[past]) / (side[past - 1] - side[past]))
    return float(max(sides, default=1.0)) / _HALF_WIDTH_IN_SIGMAS


def _lowest_peaks(counts: Floats, inputs: Floats, sigma: float) -> Floats:
    """As the kernels find zero peaks, for all pixels at once."""
    box = max(1, min(int(2 * sigma + 0.5), counts.shape[1]))
    running = np.pad(counts.cumsum(axis=1), ((0, 0), (1, 0)))
    boxes, underflow = running[:, box:] - running[:, :-box], inputs[:, UNDER]
    tall = TALL * boxes.max(axis=1)
    is_cut = underflow >= tall
    begin = np.where(is_cut, 0, np.argmax(boxes >= tall[:, None], axis=1))
    near = np.arange(boxes.shape[1]) <= begin[:, None] + 2 * box
    zeros = np.argmax(boxes * near, axis=1) + (box - 1) / 2
    zeros[is_cut & (boxes[:, 0] < 1.5 * underflow)] = -0.5
    is_below = (boxes[:, 0] < LEAST_INSIDE * underflow) | (inputs[:, ORIGIN] < -CLEARANCE * sigma)
    return np.where(is_cut & is_below, np.nan, zeros)


def _excess(inside: Floats, n_inside: int, beside: Floats, n_beside: NDArray[np.intp]) -> Floats:
    lead = inside * n_beside - beside * n_inside
    return np.asarray(lead * np.abs(lead) / ((inside + beside + 1) * n_inside * n_beside))


def _pooled_fall(counts: Floats, zeros: Floats, search: Search) -> Search | None:
    """`search` with the most distinct fall of the pooled spectrum, or None if it has none."""
    known = np.isfinite(zeros)
    if not known.any():
        return None
    pooled, offset = _aligned(counts[known], zeros[known])
    running, n_bins = np.append(0, pooled.cumsum()), len(pooled)
    floor = min(max(0, -offset), n_bins)
    distances = np.arange(n_bins) + offset - 0.5
    scores, boxes = np.zeros(n_bins), np.zeros(n_bins, int)
    box = max(2, int(_BOX_IN_SIGMAS * search.zero_sigma))
    widest = np.maximum(_WIDEST_BOX * distances, box)
    allowed = distances > CLEARANCE * search.zero_sigma
    while box < n_bins:
        lowest = max(floor + box + (box + 1) // 2, search.first + box // 2)
        edges = np.arange(lowest, min(search.stop, n_bins))
        edges = edges[allowed[edges] & (box <= widest[edges])]
        before, after = np.maximum(edges - 2 * box, floor), np.minimum(edges + box, n_bins)
        inside = running[edges] - running[edges - box]
        rise = _excess(inside, box, running[edges - box] - running[before], edges - box - before)
        score = _excess(inside, box, running[after] - running[edges], after - edges)
        score += SLOPE_PENALTY * np.minimum(rise, 0)
        better = score > scores[edges]
        scores[edges[better]], boxes[edges[better]] = score[better], box
        box = max(box + 1, box * 4 // 3)
    best = int(scores.argmax())
    if scores[best] < _MIN_POOLED_FALL:
        return None
    for n_photons in range(_MOST_PILED, 1, -1):
        single = scores * (np.abs(n_photons * distances / distances[best] - 1) < _PILED_WITHIN)
        if single.max() > max(_SINGLE_SHARE * scores[best], _MIN_POOLED_FALL):
            best = int(single.argmax())
            break
    sigma = max(search.zero_sigma, float(boxes[best]) / 4)
    return search._replace(sigma=sigma, lead=sigma, distance=max(float(distances[best]) - sigma, 1))
