"""Find a fixed pattern that holds the fitted motion back, however small that is, and remove it.

One layer moves alike at all scales. A sensor's pattern is finer than the sample, so under it the
finest detail stays put, and binned frames move further than whole ones. Their motion starts a fit
of both layers. This is done on the host, for a few frames.
"""

import numpy as np

from gpukernels.correlation.binned import binned, refitted
from gpukernels.correlation.correlator import Correlator
from gpukernels.correlation.cpu_planes import blurred, fine_detail, resampled
from gpukernels.correlation.engine import SIGNIFICANT
from gpukernels.correlation.geometry import Floats, Geometry, drift, on_level
from gpukernels.correlation.pattern import FEWEST_IN_A_PATTERN, Layers, coarse_detail, still_layer
from gpukernels.correlation.sampling import Sampler, prepared
from gpukernels.device.arrays import HostArray
from gpukernels.sift import AlignStatus

_TILES_A_SIDE = 16
# The evidence that takes more tiles than a cell of half the frame's width covers.
_ALL_OVER = 5.5
# Of the finest detail. Less can come of frames that were resampled before.
_LEAST_STILL_SHARE = 0.2
# A white pattern moves the fit by up to a third of its `_pull`, in pixels.
_LEAST_PULL = 0.15
COARSEST_LEVEL = 3
_ROUNDS, _ALTERNATIONS = 5, 16
_HARMLESS_PIXELS, _SETTLED_PIXELS = 0.1, 0.05
# Shares of a coarser level's motion.
_NEARLY_ALL, _MOST, _HALF = 0.92, 0.85, 0.5


def find_pull(sampler: Sampler, seems_still: bool) -> Layers:
    """Unless the scene `seems_still`, a stack without a pattern costs a look at three frames."""
    is_pulled = _is_pulled(sampler)
    if not (is_pulled or seems_still):
        return Layers(has_moving_sample=False)
    geometry, frames = sampler.geometry, sampler.near_and_far()
    links = sampler.between([(sampler.first, k) for k in frames])
    good = np.flatnonzero(links["status"] == AlignStatus.OK)
    if len(good) < 2 or good[0]:
        return Layers(has_moving_sample=False)
    planes, fitted = [sampler.plane(frames[k]) for k in good], links["matrix"][good]
    motions = by_level(geometry, planes, fitted)
    coarse = motions[0]
    is_held_back = is_pulled
    if share_of(geometry, fitted, coarse) < _HALF:
        # Noise alone can part the levels, and what moves may be a cell on a still dish.
        has_pattern = _evidence(fine_detail(planes[0]) * fine_detail(planes[-1])) >= SIGNIFICANT
        is_sample = _moves_on_all_over(geometry, planes, fitted, coarse)
        is_held_back = has_pattern and is_sample and _falls_short(geometry, fitted, coarse)
    if not is_held_back:
        return Layers(has_moving_sample=False)
    if sampler.correlator.method == "features":  # Keypoints are found on the frames as they are.
        return Layers(has_moving_sample=_falls_short(geometry, fitted, coarse))
    # If the motion still grows with the last binning, the pattern is as coarse as the sample.
    if len(planes) < FEWEST_IN_A_PATTERN or _falls_short(geometry, motions[:2][-1], coarse):
        return Layers(has_moving_sample=True)
    return Layers(True, separated(sampler, planes, _best_start(geometry, motions), coarse))


def _is_pulled(sampler: Sampler) -> bool:
    others = sampler.others
    links = sampler.between([(sampler.first, probe) for probe in others])
    good = np.flatnonzero(links["status"] == AlignStatus.OK)
    if not len(good):
        return False
    first = sampler.plane(sampler.first)
    return any(
        _pull(first, sampler.plane(others[k]), links["matrix"][k]) >= _LEAST_PULL
        for k in good[_telling(sampler.geometry, links["matrix"][good])]
    )


def _telling(geometry: Geometry, matrices: Floats) -> list[int]:
    """The longest motion, and a middling one."""
    order = _lengths(geometry, matrices).argsort().tolist()
    return sorted({order[len(order) // 2], order[-1]})


def _pull(ours: HostArray, theirs: HostArray, matrix: Floats) -> float:
    """The covariance of the finest detail that stays put, over the squared gradient.

    What the fit leaves over is like that detail moved ahead, and unlike it moved back. It is 0
    where chance could explain it, or the detail is a small share of all.
    """
    detail = fine_detail(ours)
    own, change = resampled(detail, np.eye(3)), _change(detail, matrix)
    products = (resampled(fine_detail(theirs), matrix) - own) * change
    if abs(_evidence(products)) < SIGNIFICANT:
        return 0.0
    still, smooth = np.nanmean(products), blurred(ours - detail)
    if abs(still) < _LEAST_STILL_SHARE * np.nanmean((resampled(detail, matrix) - own) * change):
        return 0.0
    gradient = sum(np.nanmean(np.diff(smooth, axis=axis) ** 2) for axis in (0, 1))
    return float(still / gradient) if gradient > 0 else 0.0


def _moves_on_all_over(
    geometry: Geometry, planes: list[HostArray], fitted: Floats, coarse: Floats
) -> bool:
    """Whether, across the frame, the fit that falls shortest leaves motion over."""
    k = int(_lengths(geometry, np.linalg.inv(fitted) @ coarse).argmax())
    return motion_left_over(planes[0], planes[k], fitted[k], coarse[k]) >= _ALL_OVER


def motion_left_over(ours: HostArray, theirs: HostArray, fitted: Floats, whole: Floats) -> float:
    """The `_evidence` that a `fitted` matrix leaves over what the rest of the `whole` one would."""
    ours = resampled(coarse_detail(ours), np.eye(3))
    theirs = resampled(coarse_detail(theirs), fitted)
    return _evidence((ours - theirs) * _change(ours + theirs, np.linalg.inv(fitted) @ whole))


def detail_moved(ours: HostArray, theirs: HostArray, matrix: Floats) -> float:
    """The `_evidence` that one plane is more like the other moved ahead than moved back."""
    return _evidence(ours * _change(theirs, matrix))


def _change(plane: HostArray, matrix: Floats) -> HostArray:
    """Between the plane moved back and moved ahead, which resampling blurs alike."""
    return resampled(plane, matrix) - resampled(plane, np.asarray(np.linalg.inv(matrix), float))


def _evidence(products: HostArray) -> float:
    """Their sum over the scatter of its tiles. That is at most the root of the tiles that count."""
    sums = np.nan_to_num(products).astype(float)
    for axis, side in enumerate(products.shape):
        starts = np.unique(np.arange(_TILES_A_SIDE) * side // _TILES_A_SIDE)
        sums = np.add.reduceat(sums, starts, axis)
    return float(sums.sum() / size) if (size := np.sqrt((sums**2).sum())) else 0.0


def by_level(geometry: Geometry, planes: list[HostArray], fitted: Floats) -> list[Floats]:
    """The motions that each level shows, from the coarsest to those that were `fitted`."""
    motions = [fitted]
    for level in range(1, min(geometry.coarsest_level, COARSEST_LEVEL) + 1):
        first, starts = binned(planes[0], level), on_level(motions[0], level)
        found = [
            refitted(geometry.model, first, binned(plane, level), start)
            for plane, start in zip(planes, starts, strict=True)
        ]
        motions.insert(0, on_level(np.array(found), -level))
    return motions


def _best_start(geometry: Geometry, motions: list[Floats]) -> Floats:
    """A finer level has less noise, and takes its scale from the coarsest."""
    matrices = motions[0]
    for finer in motions[1:-1]:
        if (share := share_of(geometry, finer, motions[0])) >= _MOST:
            matrices = finer.copy()
            matrices[:, :2, 2] += _shifts(geometry, finer)[:, :2] * (1 / share - 1)
    return matrices


def separated(
    sampler: Sampler, planes: list[HostArray], start: Floats, whole: Floats
) -> HostArray | None:
    """The pattern, if frames without it settle from `start` on the `whole` motion."""
    geometry, correlator, matrices = sampler.geometry, sampler.correlator, start
    for _ in range(_ROUNDS):
        pattern = still_layer(planes, matrices, _ALTERNATIONS, is_hastened=True)
        before, matrices = matrices, refined_without(correlator, planes, pattern, matrices)
        steps = _lengths(geometry, matrices @ np.linalg.inv(before))
        if np.sqrt(np.mean(steps**2)) < _SETTLED_PIXELS:
            # A pattern that fades with the light is left in some frames, and reversed in others.
            is_left = any(
                _pull(planes[0] - pattern, planes[k] - pattern, matrices[k]) < -_LEAST_PULL
                for k in _telling(geometry, matrices)
            )
            return None if is_left or _falls_short(geometry, matrices, whole) else pattern
    return None


def refined_without(
    correlator: Correlator, planes: list[HostArray], pattern: HostArray, starts: Floats
) -> Floats:
    """The matrices from the first plane to each, once the pattern is off them."""
    first = prepared(correlator, [planes[0] - pattern])
    links = [
        correlator.refine(first, prepared(correlator, [plane - pattern]), start[None])
        for plane, start in zip(planes, starts, strict=True)
    ]
    return np.asarray(np.concatenate(links)["matrix"])


def _shifts(geometry: Geometry, matrices: Floats) -> Floats:
    """(n, 3): of the centre, and along the turn at a usual distance from it."""
    x, y, degrees = drift(matrices, geometry.shape)
    return np.column_stack([x, y, np.radians(degrees) * min(geometry.shape) / 3])


def _lengths(geometry: Geometry, matrices: Floats) -> Floats:
    return np.asarray(np.linalg.norm(_shifts(geometry, matrices), axis=1))


def share_of(geometry: Geometry, part: Floats, whole: Floats) -> float:
    """How much of one set of motions the other has, by least squares."""
    ours, theirs = _shifts(geometry, part), _shifts(geometry, whole)
    return float((ours * theirs).sum() / size) if (size := (theirs**2).sum()) else 1.0


def _falls_short(geometry: Geometry, part: Floats, whole: Floats) -> bool:
    share = share_of(geometry, part, whole)
    missing = (1 - share) * _lengths(geometry, whole).max()
    return bool(share < _NEARLY_ALL and missing > _HARMLESS_PIXELS)
