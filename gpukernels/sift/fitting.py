"""Fit a transform to point pairs, some of them wrong. ``fitting.cu`` follows it step for step."""

from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from gpukernels._checks import positive_number, require_choice
from gpukernels.device.arrays import to_host
from gpukernels.sift.records import on_host

Model = Literal["translation", "rigid", "similarity", "affine", "homography"]
Floats = NDArray[np.float64]

#: The pairs that fix each model.
MINIMAL_PAIRS = dict(zip(get_args(Model), (1, 2, 2, 3, 4), strict=True))

_CONFIDENCE = 0.9999
MAX_TRIALS = 20_000
_RESIDUALS_AT_A_TIME = 1 << 16
_REFITS = 5
# Points nearly on a line, or a map that nearly flattens the plane, fix nothing.
_DEGENERATE = 1e-6


class Fit(NamedTuple):
    """A fitted transform. If the pairs fix none, it is the identity, with no inliers.

    Attributes
    ----------
    matrix
        (3, 3) float64. It maps ``(x, y, 1)`` of the source to the target.
    inliers
        For each pair, whether it lies within the threshold.
    rms
        The root mean square distance of the inliers, in pixels; NaN if there are none.
    source, target
        The (n, 2) points.
    distances
        Of each target from where the matrix puts its source.
    """

    matrix: Floats
    inliers: NDArray[np.bool_]
    rms: float
    source: Floats
    target: Floats
    distances: Floats


class FitSummary(NamedTuple):
    """A `Fit` without its points. `median` and `rms` are of the inliers' distances."""

    matrix: Floats
    matches: int
    inliers: int
    rms: float
    median: float

    @classmethod
    def of(cls, fit: Fit) -> "FitSummary":
        """The summary of `fit`."""
        near = fit.distances[fit.inliers]
        median = float(np.median(near)) if len(near) else float("nan")
        return cls(fit.matrix, len(fit.inliers), len(near), fit.rms, median)

    @property
    def standard_error(self) -> float:
        """Roughly how far off the matrix is, in pixels. It needs an inlier."""
        return float(self.median / np.sqrt(self.inliers))


def fit_transform(
    source: Any, target: Any, model: Model = "rigid", *, threshold: float = 3.0, seed: int = 0
) -> Fit:
    """Find the transform that takes most of `source` to `target`.

    RANSAC finds the inliers. Five refits follow, in which a pair at distance r has the weight
    ``1 / (1 + (r / median r)**2)``.

    Parameters
    ----------
    source, target
        Corresponding points: keypoints, or (n, 2) arrays of x and y.
    model
        ``"translation"``, ``"rigid"``, ``"similarity"``, ``"affine"`` or ``"homography"``.
    threshold
        The largest distance of an inlier, in pixels of the target.
    seed
        Chooses RANSAC's samples.

    Returns
    -------
    Fit
        The matrix, and which pairs agree with it.

    Examples
    --------
    >>> fit = fit_transform([(0, 0), (9, 0), (0, 9), (5, 5)], [(2, 1), (11, 1), (2, 10), (40, 7)])
    >>> fit.matrix[:2, 2].round(6), fit.inliers
    (array([2., 1.]), array([ True,  True,  True, False]))
    """
    source, target = positions(source), positions(target)
    if len(source) != len(target):
        raise ValueError(
            f"Give a target for each source point, not {len(target)} for {len(source)}."
        )
    require_choice("model", model, MINIMAL_PAIRS)
    threshold = positive_number("threshold", threshold)
    matrix = consensus(source, target, model, threshold, seed)
    return refit(source, target, matrix, model, threshold)


def refit(source: Floats, target: Floats, matrix: Floats, model: Model, threshold: float) -> Fit:
    """Improve `matrix` on the pairs within `threshold` of it."""
    with np.errstate(all="ignore"):
        distances = np.sqrt(_squared_distances(matrix[None], source, target)[0])
        for _ in range(_REFITS):
            inliers = distances < threshold
            if inliers.sum() < MINIMAL_PAIRS[model]:
                break
            near = distances[inliers]
            weights = 1 / (1 + (near / max(np.median(near), 1e-6)) ** 2)
            better = _solve(source[None, inliers], target[None, inliers], weights[None], model)
            if not np.isfinite(better).all():
                break
            matrix, distances = better[0], np.sqrt(_squared_distances(better, source, target)[0])
    inliers = distances < threshold
    if inliers.sum() < MINIMAL_PAIRS[model]:
        unmoved = np.hypot(*(target - source).T)
        return Fit(np.eye(3), np.zeros_like(inliers), float("nan"), source, target, unmoved)
    rms = float(np.sqrt(np.mean(distances[inliers] ** 2)))
    return Fit(matrix, inliers, rms, source, target, distances)


def transform_points(matrix: Any, points: Any) -> Floats:
    """Where a 3 x 3 `matrix` takes keypoints or (n, 2) positions."""
    matrix = np.asarray(matrix, float)
    mapped = positions(points) @ matrix[:, :2].T + matrix[:, 2]
    return np.asarray(mapped[:, :2] / mapped[:, 2:])


def positions(points: Any) -> Floats:
    """The (n, 2) x and y of keypoints, or of anything of that shape."""
    values = to_host(on_host(points))
    if values.dtype.names:
        values = np.column_stack([values["x"], values["y"]])
    values = values.astype(float) if values.size else np.empty((0, 2))
    if values.shape[1:] != (2,) or not np.isfinite(values).all():
        raise ValueError(f"Points must be finite, and of shape (n, 2); these have {values.shape}.")
    return values


@np.errstate(all="ignore")  # Degenerate samples give NaN, and so no inliers.
def consensus(
    source: Floats, target: Floats, model: Model, threshold: float, seed: int, share: float = 0
) -> Floats:
    """The best of many minimal fits, by the sum of squared distances cut off at the threshold.

    A fit to less than `share` of the pairs is of no use, and is not searched for.
    """
    size, n_pairs, random = MINIMAL_PAIRS[model], len(source), np.random.default_rng(seed)
    best, lowest = np.full((3, 3), np.nan), n_pairs * threshold**2
    done, needed = 0, min(MAX_TRIALS, 10 * n_pairs**size) if n_pairs >= size else 0
    needed = min(needed, _trials_for(share**size))
    while done < needed:
        at_once = max(16, min(done, _RESIDUALS_AT_A_TIME // n_pairs))
        samples = random.integers(n_pairs, size=(at_once, size))
        matrices = _solve(source[samples], target[samples], np.ones(samples.shape), model)
        squares = _squared_distances(matrices, source, target)
        costs = np.fmin(squares, threshold**2).sum(axis=1)
        winner, done = np.argmin(costs), done + at_once
        if costs[winner] < lowest:
            best, lowest = matrices[winner], costs[winner]
            needed = min(needed, _trials_for(np.mean(squares[winner] < threshold**2) ** size))
    return best


def _trials_for(all_good: float) -> Any:
    """Given the chance that a sample has only inliers."""
    return np.log(1 - _CONFIDENCE) / np.log1p(-all_good) if all_good else np.inf


def _squared_distances(matrices: Floats, source: Floats, target: Floats) -> Floats:
    mapped = matrices.transpose(1, 0, 2) @ np.vstack([source.T, np.ones(len(source))])
    gaps = mapped[:2]
    gaps /= mapped[2]
    gaps -= np.ascontiguousarray(target.T)[:, None]
    gaps *= gaps
    return np.asarray(gaps[0] + gaps[1])


def _solve(source: Floats, target: Floats, weights: Floats, model: Model) -> Floats:
    """Weighted least squares for a stack of point sets. A set that fixes nothing gives NaN."""
    weights = (weights / weights.sum(axis=1, keepdims=True))[:, None]
    source_centre, target_centre = weights @ source, weights @ target
    source, target = source - source_centre, target - target_centre
    matrices = np.tile(np.eye(3), (len(source), 1, 1))
    if model == "homography":
        matrices = _centred_homography(source, target, weights)
    elif model != "translation":
        matrices[:, :2, :2] = _linear_part(source, target, weights, model)
    matrices[:, :2] += target_centre.mT * matrices[:, 2:]
    matrices[:, :, 2:] -= matrices[:, :, :2] @ source_centre.mT
    matrices /= matrices[:, 2:, 2:]
    matrices[~(np.abs(np.linalg.det(matrices)) > _DEGENERATE)] = np.nan
    return matrices


def _linear_part(source: Floats, target: Floats, weights: Floats, model: Model) -> Floats:
    cross, spread = (target.mT * weights) @ source, (source.mT * weights) @ source
    (xx, xy), (_, yy) = spread.transpose(1, 2, 0)
    if model == "affine":
        determinant = xx * yy - xy * xy
        determinant[determinant <= _DEGENERATE * (xx + yy) ** 2] = np.nan
        return np.asarray(cross @ (np.array([[yy, -xy], [-xy, xx]]) / determinant).T)
    cosine, sine = cross[:, 0, 0] + cross[:, 1, 1], cross[:, 1, 0] - cross[:, 0, 1]
    length = np.hypot(cosine, sine) if model == "rigid" else xx + yy
    length[xx + yy < _DEGENERATE] = np.nan
    return np.asarray(np.array([[cosine, -sine], [sine, cosine]]) / length).transpose(2, 0, 1)


def _centred_homography(source: Floats, target: Floats, weights: Floats) -> Floats:
    """The direct linear transform, on points scaled to unit spread."""
    source_size, target_size = (
        np.sqrt(weights @ (points**2).sum(axis=2, keepdims=True)) + _DEGENERATE
        for points in (source, target)
    )
    source, target = source / source_size, target / target_size
    lifted = np.concatenate([source, np.ones_like(source[..., :1])], axis=2)
    blank = np.zeros_like(lifted)
    for_x = np.concatenate([lifted, blank, -target[..., :1] * lifted], axis=2)
    for_y = np.concatenate([blank, lifted, -target[..., 1:] * lifted], axis=2)
    values, vectors = np.linalg.eigh((for_x.mT * weights) @ for_x + (for_y.mT * weights) @ for_y)
    matrices: Floats = vectors[:, :, 0].reshape(-1, 3, 3)
    matrices[values[:, 1] < _DEGENERATE**2] = np.nan
    matrices[:, :2] *= target_size
    matrices[:, :, :2] /= source_size
    return matrices
