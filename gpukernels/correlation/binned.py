"""Fits between binned planes, on the host, for the checks of a few frames."""

import numpy as np

from gpukernels.correlation.cpu_planes import LEAST_BLUR_WEIGHT, blurred, halved
from gpukernels.correlation.engine import engine_for
from gpukernels.correlation.geometry import Floats, Geometry, Model
from gpukernels.device.arrays import HostArray


def binned(plane: HostArray, level: int) -> HostArray:
    """The plane of a level, blurred on the way lest sharp spots alias."""
    for _ in range(level):
        plane = halved(blurred(plane, least=LEAST_BLUR_WEIGHT))
    return plane


def refitted(model: Model, ours: HostArray, theirs: HostArray, start: Floats) -> Floats:
    """The matrix between two planes, from one that is nearly right."""
    engine = engine_for("cpu", Geometry((ours.shape[0], ours.shape[1]), model), 1)
    reference, frame = (engine.prepare(plane[None], None) for plane in (ours, theirs))
    return np.asarray(engine.refine(reference, frame, start[None])[0])
