"""Tell whether a frame has moved in a way that the model cannot express, such as a zoom.

The pair is fitted again with a homography, and then with a bend on top of that. The model is at
fault if a freer one comes much nearer to that motion. None does for noise, or for a sample that
changes its shape. This is done on the host, for a few frames.
"""

from math import prod

import numpy as np

from gpukernels.correlation.binned import binned, refitted
from gpukernels.correlation.correlator import Correlator, correlator_memory
from gpukernels.correlation.cpu_planes import blurred, moved
from gpukernels.correlation.geometry import (
    CELL,
    SMALLEST_PATCH,
    Floats,
    Geometry,
    Model,
    on_level,
)
from gpukernels.correlation.links import Links, displaced, unmoved
from gpukernels.correlation.numba_kernels.backgrounds import local_means
from gpukernels.device.arrays import HostArray
from gpukernels.sift import AlignStatus

#: Each is freer than the one before.
MODELS: tuple[Model, ...] = ("translation", "rigid", "similarity", "affine", "homography")
# As a root mean square over the detail that the two frames share.
_HARMLESS_PIXELS = 0.3
# The share of the misfit that a freer model may leave. One that can shear takes up most of any
# smooth deformation, such as that of a scan, so it must take up nearly all.
_MOST_LEFT = {"rigid": 0.5, "similarity": 0.5, "affine": 0.1, "homography": 0.1}
_AS_GOOD = 0.1
_PATCHES_A_SIDE = 3
# The two planes, and the copies that `clean` makes of a frame in float64.
_WHOLE_BYTES_PER_PIXEL = 32


def model_needed(
    geometry: Geometry, ours: HostArray, theirs: HostArray, matrix: Floats
) -> Model | None:
    """The geometry's model, or else the simplest freer one that fits two cleaned planes.

    It is None if nothing can be told: they do not match near `matrix`, or no model fits them.
    """
    level, free = geometry.score_levels[0], _freest(geometry)
    ours, theirs, matrix = binned(ours, level), binned(theirs, level), on_level(matrix, level)
    judge = Correlator(free.shape, free.model, patch=free.patch, device="cpu", threads=1)
    pair = [judge.prepare(plane[None]) for plane in (ours, theirs)]
    best = judge.refine(pair[0], pair[1], matrix[None])
    if best["status"][0] != AlignStatus.OK:
        return None
    weights = _shared_detail(ours, moved(theirs, best["matrix"][0]))
    y, x = (np.indices(weights.shape) + 0.5) * CELL - 0.5
    points = np.stack([x, y], axis=-1)

    def distance(one: Links, other: Links) -> float:
        offsets = displaced(free, one, points) - displaced(free, other, points)
        return float(2**level * np.sqrt(np.average((offsets**2).sum(axis=-1), weights=weights)))

    def fit(model: Model) -> Links:
        link = unmoved(free)
        link["matrix"] = refitted(model, ours, theirs, matrix)
        return link

    # Fitted on these planes too, since binned and whole frames may disagree by themselves.
    own = fit(geometry.model)
    if not weights.any() or distance(own, best) < _HARMLESS_PIXELS:
        return geometry.model
    judge.bend(pair[0], pair[1], best)
    left = {
        model: distance(fit(model), best) / distance(own, best)
        for model in MODELS[MODELS.index(geometry.model) + 1 :]
    }
    left = {model: share for model, share in left.items() if share <= _MOST_LEFT[model]}
    return next((model for model in left if left[model] <= min(left.values()) + _AS_GOOD), None)


def misfit_bytes(geometry: Geometry) -> int:
    """The most that cleaning two frames and `model_needed` take."""
    pair = correlator_memory(_freest(geometry), 2, 1)
    return _WHOLE_BYTES_PER_PIXEL * prod(geometry.shape) + pair


def _freest(geometry: Geometry) -> Geometry:
    shape = geometry.level_shape(geometry.score_levels[0])
    return Geometry(shape, "homography", patch=max(max(shape) // _PATCHES_A_SIDE, SMALLEST_PATCH))


def _shared_detail(ours: HostArray, theirs: HostArray) -> HostArray:
    """For each cell, the product of the gradients. Elsewhere a fit is free to stray."""
    slopes = [np.gradient(blurred(plane)) for plane in (ours, theirs)]
    products = slopes[0][0] * slopes[1][0] + slopes[0][1] * slopes[1][1]
    return np.asarray(local_means(np.nan_to_num(products), CELL).clip(0))
