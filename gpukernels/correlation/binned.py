"""Fits between binned planes, on the host, for the checks of a few frames."""

import numpy as np

from gpukernels.correlation.cpu_planes import blurred, halved
from gpukernels.correlation.engine import engine_for
from gpukernels.correlation.geometry import Floats, Geometry, Model, from_level, to_level
from gpukernels.device.arrays import HostArray

# A blur leans to one side at an edge, which would pass for a shift.
_LEAST_BLUR_WEIGHT = 0.7


def binned(plane: HostArray, level: int) -> HostArray:
    """The plane of a level, blurred on the way lest sharp spots alias."""
    for _ in range(level):
        plane = halved(blurred(plane, least=_LEAST_BLUR_WEIGHT))
    return plane


def on_level(matrices: Floats, level: int) -> Floats:
    """The same motions in the pixels of a level. A negative one leads back."""
    return np.asarray(to_level(level) @ matrices @ from_level(level))


def refitted(model: Model, ours: HostArray, theirs: HostArray, start: Floats) -> Floats:
    """The matrix between two planes, from one that is nearly right."""
    engine = engine_for("cpu", Geometry((ours.shape[0], ours.shape[1]), model), 1)
    reference, frame = (engine.prepare(plane[None], None) for plane in (ours, theirs))
    return np.asarray(engine.refine(reference, frame, start[None])[0])
