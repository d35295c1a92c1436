"""Separate what stays put, such as a sensor's pattern or dust, from a sample that moves under it.

Frames less their mean have no still layer, so they show roughly how the other one moves. Both
layers are then fitted by alternating means, and the motion is found again without the still one.
A crawling cell is a moving layer too, so the layer must fill most of the frame to count as the
sample. This is done on the host, for a few frames.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from gpukernels.correlation.correlator import Correlator
from gpukernels.correlation.cpu_planes import clean, halved, local_means, moved, ratio, whitened
from gpukernels.correlation.geometry import Floats, Geometry, drift, from_level, to_level
from gpukernels.correlation.links import Links, unmoved
from gpukernels.device.arrays import HostArray
from gpukernels.sift import AlignStatus

_ROUNDS, _ALTERNATIONS = 4, 4
_FEWEST_MOVING = 2
_LEAST_MOTION_PIXELS = 3
_CELL, _LEAST_PRODUCT, _LEAST_AREA = 8, 0.08, 0.6
_SIDE_FOR_A_COARSER_LOOK = 160


def find_pattern(correlator: Correlator, frames: Sequence[HostArray]) -> HostArray | None:
    """The still layer in the frames' units, or None if no sample moves under one."""
    geometry = correlator.geometry
    planes = [plane * spread for plane, _, spread in (clean(f, correlator.ground) for f in frames)]
    pattern = _mean(planes)
    for _ in range(_ROUNDS):
        first = correlator.prepare((planes[0] - pattern)[None], is_template=True)
        others = (correlator.prepare((p - pattern)[None], is_template=True) for p in planes[1:])
        links = np.concatenate([unmoved(geometry), *(correlator.search(first, b) for b in others)])
        good = np.flatnonzero(links["status"] == AlignStatus.OK)
        moving = [k for k in good if _has_moved(geometry, links[k])]
        areas = [
            _shared_area(geometry, planes[0] - pattern, planes[k] - pattern, links["matrix"][k])
            for k in moving
        ]
        if np.count_nonzero(np.greater_equal(areas, _LEAST_AREA)) < _FEWEST_MOVING:
            return None
        pattern = _still_layer([planes[k] for k in good], links["matrix"][good])
    return pattern if 2 * len(good) > len(links) else None


def _has_moved(geometry: Geometry, link: Links) -> bool:
    x, y, _ = drift(link["matrix"], geometry.shape)
    return bool(np.hypot(x, y) >= _LEAST_MOTION_PIXELS * 2 ** geometry.score_levels[0])


def _shared_area(geometry: Geometry, ours: HostArray, theirs: HostArray, matrix: Floats) -> float:
    """The share of their overlap in which two planes are alike, at the scale that shows most."""
    shares = []
    for level in range(geometry.score_levels[-1] + 1):
        if level in geometry.score_levels:
            local = to_level(level) @ matrix @ from_level(level)
            products = local_means(whitened(ours) * moved(whitened(theirs), local), _CELL)
            shares.append(
                np.mean(products[products != 0] > _LEAST_PRODUCT) if products.any() else 0
            )
            if min(ours.shape) < _SIDE_FOR_A_COARSER_LOOK:
                break
        ours, theirs = halved(ours), halved(theirs)
    return float(max(shares))


def _still_layer(planes: list[HostArray], matrices: Floats) -> HostArray:
    """It starts from nothing, so what could be of either layer goes to the sample."""
    pattern, backs = np.zeros_like(planes[0]), np.asarray(np.linalg.inv(matrices), float)
    for _ in range(_ALTERNATIONS):
        sample = _mean(moved(p - pattern, m) for p, m in zip(planes, matrices, strict=True))
        pattern = _mean(p - moved(sample, back) for p, back in zip(planes, backs, strict=True))
    return pattern


def _mean(planes: Iterable[HostArray]) -> HostArray:
    """0 where all are NaN."""
    total = count = np.float32(0)
    for plane in planes:
        total, count = total + np.nan_to_num(plane), count + ~np.isnan(plane)
    return ratio(np.asarray(total), np.asarray(count))
