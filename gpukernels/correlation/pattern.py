"""Separate what stays put, such as a sensor's pattern or dust, from a sample that moves under it.

Frames less their mean have no still layer, so they show roughly how the other one moves. Both
layers are then fitted by alternating means, and the motion is found again without the still one.
A crawling cell is a moving layer too, so the layer must reach across the frame to count as the
sample. This is done on the host, for a few frames.
"""

from collections.abc import Callable, Iterable
from itertools import repeat
from typing import NamedTuple

import numpy as np

from gpukernels.correlation.correlator import Correlator
from gpukernels.correlation.cpu_planes import (
    blurred,
    halved,
    moved,
    whitened,
    without_background,
)
from gpukernels.correlation.geometry import Floats, Geometry, drift, on_level
from gpukernels.correlation.links import Links, unmoved
from gpukernels.correlation.numba_kernels.backgrounds import local_means
from gpukernels.correlation.verdict import is_still
from gpukernels.device.arrays import HostArray
from gpukernels.sift import AlignStatus

_ROUNDS, _ALTERNATIONS = 4, 4
_FEWEST_MOVING, FEWEST_IN_A_PATTERN = 2, 4
_LEAST_MOTION_PIXELS = 3
_CELL, _LEAST_PRODUCT, _LEAST_AREA = 8, 0.08, 0.6
_SPOT_PRODUCT, _LEAST_SPREAD = 0.3, 0.55
_SIDE_FOR_A_COARSER_LOOK = 160


class Layers(NamedTuple):
    """Whether a sample moves under a still layer, and that layer if it could be separated."""

    has_moving_sample: bool
    pattern: HostArray | None = None
    #: Whether something moves that is too small, or not rigid enough, to count as the sample.
    has_crawler: bool = False


def find_layers(correlator: Correlator, planes: Iterable[HostArray]) -> Layers:
    """The pattern is in the planes' units. Each plane is compared with the first."""
    geometry = correlator.geometry
    planes = [plane for plane in planes if np.nan_to_num(plane).any()]
    # A scene that only trembles leaves its gradient behind, which might pass for a second layer.
    trembling = _to_the_first(correlator, planes.__getitem__, len(planes))["matrix"]
    steadying = {k: trembling[k] for k in np.flatnonzero(is_still(geometry, trembling)).tolist()}
    pattern = np.zeros_like(planes[0])

    def rest(k: int) -> HostArray:
        return (moved(planes[k], steadying[k]) if k in steadying else planes[k]) - pattern

    pattern = mean_of(map(rest, range(len(planes))))
    for done in range(_ROUNDS):
        links = _to_the_first(correlator, rest, len(planes))
        good = np.flatnonzero(links["status"] == AlignStatus.OK).tolist()
        moving = (k for k in good if _has_moved(geometry, links[k]))
        n_wide = sum(_is_wide(geometry, rest(0), rest(k), links["matrix"][k]) for k in moving)
        if n_wide < _FEWEST_MOVING:
            return Layers(has_moving_sample=done > 0)
        pattern = still_layer([planes[k] for k in good], links["matrix"][good], _ALTERNATIONS)
        steadying = {}
    return Layers(True, pattern if len(good) >= FEWEST_IN_A_PATTERN else None)


def _to_the_first(correlator: Correlator, plane: Callable[[int], HostArray], count: int) -> Links:
    first = correlator.prepare(plane(0)[None], is_template=True)
    others = (correlator.prepare(plane(k)[None], is_template=True) for k in range(1, count))
    links = (correlator.search(first, other) for other in others)
    return np.concatenate([unmoved(correlator.geometry), *links])


def _has_moved(geometry: Geometry, link: Links) -> bool:
    x, y, _ = drift(link["matrix"], geometry.shape)
    return bool(np.hypot(x, y) >= _LEAST_MOTION_PIXELS * 2 ** geometry.score_levels[0])


def _is_wide(geometry: Geometry, ours: HostArray, theirs: HostArray, matrix: Floats) -> bool:
    """Whether two planes are alike over most of their overlap, or in spots all across it."""
    for level in range(geometry.score_levels[-1] + 1):
        if level in geometry.score_levels:
            white, other = whitened(ours), whitened(theirs)
            overlap = white * np.nan_to_num(moved(other, on_level(matrix, level)))
            if overlap.sum() < -(white * other).sum():  # Only the rim of a trough at no shift.
                return False
            products = local_means(overlap, _CELL)
            places, values = np.argwhere(products), products[products != 0]
            spots = places[values > _SPOT_PRODUCT]
            if len(places) and np.mean(values > _LEAST_PRODUCT) >= _LEAST_AREA:
                return True
            if (
                len(spots)
                and spots.var(axis=0).sum() >= _LEAST_SPREAD**2 * places.var(axis=0).sum()
            ):
                return True
            if min(ours.shape) < _SIDE_FOR_A_COARSER_LOOK:
                break
        ours, theirs = halved(ours), halved(theirs)
    return False


def still_layer(
    planes: list[HostArray], matrices: Floats, alternations: int, *, is_hastened: bool = False
) -> HostArray:
    """It starts from nothing, so what could be of either layer goes to the sample.

    Small motions part the layers slowly. If it `is_hastened`, each step carries on the last one.
    """
    backs = np.asarray(np.linalg.inv(matrices), float)
    gains = _gains(planes, matrices)
    frames = list(zip(planes, gains, matrices, backs, strict=True))
    weights = [(gain / max(gains)) ** 2 for gain in gains]  # or a dark frame makes it diverge
    pattern = last = np.zeros_like(planes[0])
    for done in range(alternations):
        guess = pattern + done / (done + 3) * (pattern - last) if is_hastened else pattern
        views = (moved(plane - guess, matrix) / gain for plane, gain, matrix, _ in frames)
        sample = mean_of(views, weights=weights)
        last = pattern
        pattern = mean_of(plane - gain * moved(sample, back) for plane, gain, _, back in frames)
    return pattern


def coarse_detail(plane: HostArray) -> HostArray:
    """What is left of a plane without a sensor's pattern and without uneven light."""
    return without_background(blurred(blurred(plane)), _CELL)


def _gains(planes: list[HostArray], matrices: Floats) -> list[float]:
    """The sample's contrast in each plane over that in the first, since it may bleach."""
    first, gains = coarse_detail(planes[0]), []
    for plane, matrix in zip(planes, matrices, strict=True):
        other = moved(coarse_detail(plane), matrix)
        ours, theirs = np.nansum((first + 0 * other) ** 2), np.nansum((other + 0 * first) ** 2)
        gains.append(float(np.sqrt(theirs / ours)) if ours and theirs else 1.0)
    return gains


def mean_of(
    planes: Iterable[HostArray], unknown: float = 0.0, weights: Iterable[float] | None = None
) -> HostArray:
    """It is `unknown` where all are NaN."""
    total: HostArray = np.zeros((), np.float32)
    count = total
    for plane, weight in zip(planes, weights or repeat(1.0), strict=False):
        total = total + weight * np.nan_to_num(plane)
        count = count + np.float32(weight) * ~np.isnan(plane)
    return np.divide(total, count, out=np.full_like(total, unknown), where=count > 0)
