"""Register fields of beads or stars, which all look alike, by the pattern that they form."""

from itertools import combinations

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.sift.fitting import Fit, Floats, Model, consensus, refit, transform_points
from gpukernels.sift.numba_kernels.spots import fill_nearest, mark_peaks, smooth

MOST_SPOTS = 150
#: Spots are sought at each of these sizes.
SPOT_SIGMAS = (1.5, 3.5)
_ABOVE_NOISE = 6
_SHARE_OF_BRIGHT = 0.03
_NEIGHBOURS = 4
_SHAPE_TOLERANCE = 0.06
_THRESHOLD_PIXELS = 1.0
# Unrelated patterns agree in a few points by chance, but never in this share of them.
_LEAST_SHARE = 0.3
# Suggestions are twice as many as points, so this needs a third of those to be paired rightly.
_LEAST_SHARE_OF_SUGGESTIONS = 0.05


def find_spots(plane: HostArray, sigma: float) -> Floats:
    """The (n, 2) x and y of the brightest spots, in a plane that is free of hot pixels.

    NaN marks pixels that do not count. Spots that they or the edge would bias are left out.
    """
    unused = ~np.isfinite(plane)
    if unused.all():
        return np.empty((0, 2))
    reach = int(4 * sigma + 0.5)
    bell = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2)
    heights = _smoothed(np.where(unused, _typical(plane[~unused]), plane), bell)
    heights -= _smoothed(heights, np.ones(2 * int(5 * sigma) + 1))
    noise = 1.4826 * _typical(np.abs(heights[~unused]))
    is_peak, least = np.zeros(plane.shape, bool), max(_ABOVE_NOISE * float(noise), 1e-4)
    mark_peaks(heights, least, np.ascontiguousarray(unused), max(2, int(2 * sigma)), is_peak)
    y, x = np.nonzero(is_peak)
    if not len(x):
        return np.empty((0, 2))
    order = np.argsort(-heights[y, x], kind="stable")[:MOST_SPOTS]
    y, x = y[order], x[order]
    bright = heights[y, x] >= _SHARE_OF_BRIGHT * heights[y, x][min(2, len(x) - 1)]
    return distinct(_summits(heights, y[bright], x[bright]))


def distinct(points: Floats) -> Floats:
    """`points` without those that repeat an earlier one to within two pixels."""
    places = points @ [1, 1j]
    return np.asarray(points[~np.tril(np.abs(places[:, None] - places) <= 2, -1).any(axis=1)])


def fit_pattern(source: Floats, target: Floats, model: Model) -> Fit | None:
    """The transform between two sets of points with no known pairs, or None if they do not agree.

    Each point forms triangles with its nearest neighbours. Triangles of the same shape suggest
    pairs for a first fit, under which all points are then paired by distance.
    """
    if min(len(source), len(target)) < 3:
        return None
    (ours, our_shapes), (theirs, their_shapes) = _triangles(source), _triangles(target)
    gaps, twins = _nearest(our_shapes, their_shapes, 2)
    alike, rank = np.nonzero(gaps < _SHAPE_TOLERANCE)
    suggested = np.column_stack([ours[alike].ravel(), theirs[twins[alike, rank]].ravel()])
    pairs, votes = np.unique(suggested, axis=0, return_counts=True)
    pairs = pairs[np.argsort(-votes, kind="stable")[: 2 * min(len(source), len(target))]]
    ends = source[pairs[:, 0]], target[pairs[:, 1]]
    start = consensus(*ends, model, _THRESHOLD_PIXELS, 0, _LEAST_SHARE_OF_SUGGESTIONS)
    fit = refit(*ends, start, model, _THRESHOLD_PIXELS)
    if not fit.inliers.any():
        return None
    nearest = _nearest(transform_points(fit.matrix, source), target, 1)[1][:, 0]
    fit = refit(source, target[nearest], fit.matrix, model, _THRESHOLD_PIXELS)
    agreeing = len(np.unique(nearest[fit.inliers]))
    return fit if agreeing >= _LEAST_SHARE * min(len(source), len(target)) else None


def _smoothed(plane: HostArray, weights: Floats) -> HostArray:
    padded = np.pad(np.ascontiguousarray(plane, np.float32), len(weights) // 2, "symmetric")
    out, line = np.empty(plane.shape, np.float32), np.empty(padded.shape[1], np.float32)
    smooth(padded, np.float32(weights / weights.sum()), line, out)
    return out


def _nearest(points: Floats, among: Floats, count: int) -> tuple[Floats, HostArray]:
    """Distances and numbers, (points, count)."""
    squares, numbers = np.empty((len(points), count)), np.empty((len(points), count), np.int64)
    fill_nearest(np.ascontiguousarray(points), np.ascontiguousarray(among), squares, numbers)
    return np.sqrt(squares), numbers


def _typical(values: HostArray) -> HostArray:
    return np.asarray(np.median(values[:: len(values) // 10_000 + 1]))


def _summits(heights: HostArray, y: HostArray, x: HostArray) -> Floats:
    """Fit a Gaussian through each peak and its neighbours, along each axis."""
    offsets = []
    for down, right in ((0, 1), (1, 0)):
        three = heights[y + down * np.c_[-1:2], x + right * np.c_[-1:2]].astype(float)
        before, top, after = np.log(np.maximum(three, 1e-3 * three[1]))
        offsets.append(0.5 * (after - before) / np.maximum(2 * top - before - after, 1e-12))
    return np.column_stack([x + offsets[0], y + offsets[1]])


def _triangles(points: Floats) -> tuple[HostArray, Floats]:
    """Corners (a point, a nearer and a farther neighbour), and shapes that survive a similarity."""
    count = min(_NEIGHBOURS, len(points) - 1)
    nearest = _nearest(points, points, count + 1)[1]
    ranks = [(0, *pair) for pair in combinations(range(1, count + 1), 2)]
    corners = nearest[:, ranks].reshape(-1, 3)
    apex, nearer, farther = (points @ [1, 1j])[corners].T
    ratio = (nearer - apex) / (farther - apex)
    return corners, np.column_stack([ratio.real, ratio.imag])
