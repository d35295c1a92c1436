"""Register fields of beads or stars, which all look alike, by the pattern that they form."""

from itertools import combinations

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from gpukernels.device.arrays import HostArray
from gpukernels.sift.fitting import Fit, Floats, Model, fit_transform, refit, transform_points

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


def find_spots(plane: HostArray, sigma: float) -> Floats:
    """The (n, 2) x and y of the brightest spots, in a plane that is free of hot pixels.

    NaN marks pixels that do not count. Spots that they or the edge would bias are left out.
    """
    unused = ~np.isfinite(plane)
    if unused.all():
        return np.empty((0, 2))
    smooth = ndimage.gaussian_filter(np.where(unused, _typical(plane[~unused]), plane), sigma)
    heights = smooth - ndimage.uniform_filter(smooth, 2 * int(5 * sigma) + 1)
    noise = 1.4826 * _typical(np.abs(heights[~unused]))
    is_peak = (heights > max(_ABOVE_NOISE * noise, 1e-4)) & (
        heights == ndimage.maximum_filter(heights, 5)
    )
    y, x = np.nonzero(
        is_peak
        & ~ndimage.maximum_filter(unused, 2 * int(2 * sigma) + 1, mode="constant", cval=True)
    )
    if not len(x):
        return np.empty((0, 2))
    order = np.argsort(-heights[y, x], kind="stable")[:MOST_SPOTS]
    y, x = y[order], x[order]
    bright = heights[y, x] >= _SHARE_OF_BRIGHT * heights[y, x][min(2, len(x) - 1)]
    return distinct(_summits(heights, y[bright], x[bright]))


def distinct(points: Floats) -> Floats:
    """`points` without those that repeat an earlier one to within two pixels."""
    return np.delete(points, KDTree(points).query_pairs(2, output_type="ndarray")[:, 1], axis=0)


def fit_pattern(source: Floats, target: Floats, model: Model) -> Fit | None:
    """The transform between two sets of points with no known pairs, or None if they do not agree.

    Each point forms triangles with its nearest neighbours. Triangles of the same shape suggest
    pairs for a first fit, under which all points are then paired by distance.
    """
    if min(len(source), len(target)) < 3:
        return None
    (ours, our_shapes), (theirs, their_shapes) = _triangles(source), _triangles(target)
    gaps, twins = KDTree(their_shapes).query(our_shapes, k=2)
    alike, rank = np.nonzero(gaps < _SHAPE_TOLERANCE)
    suggested = np.column_stack([ours[alike].ravel(), theirs[twins[alike, rank]].ravel()])
    pairs, votes = np.unique(suggested, axis=0, return_counts=True)
    pairs = pairs[np.argsort(-votes, kind="stable")[: 2 * min(len(source), len(target))]]
    fit = fit_transform(
        source[pairs[:, 0]], target[pairs[:, 1]], model, threshold=_THRESHOLD_PIXELS
    )
    if not fit.inliers.any():
        return None
    nearest = KDTree(target).query(transform_points(fit.matrix, source))[1]
    fit = refit(source, target[nearest], fit.matrix, model, _THRESHOLD_PIXELS)
    agreeing = len(np.unique(nearest[fit.inliers]))
    return fit if agreeing >= _LEAST_SHARE * min(len(source), len(target)) else None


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
    nearest = KDTree(points).query(points, k=count + 1)[1]
    ranks = [(0, *pair) for pair in combinations(range(1, count + 1), 2)]
    corners = nearest[:, ranks].reshape(-1, 3)
    apex, nearer, farther = (points @ [1, 1j])[corners].T
    ratio = (nearer - apex) / (farther - apex)
    return corners, np.column_stack([ratio.real, ratio.imag])
