"""Find an animal's build from a few unrelated frames."""

import numpy as np

from gpukernels.device import Device
from gpukernels.device.arrays import HostArray
from gpukernels.pose.anatomy import Anatomy
from gpukernels.pose.cameras import HeightCamera
from gpukernels.pose.clips import Clip
from gpukernels.pose.priors import MOUSE_AREA, Body, Priors
from gpukernels.pose.rig import SCALE
from gpukernels.pose.settings import Freedom
from gpukernels.pose.tracker import LEAST_IOU, Tracker

#: The build is fitted on so many frames.
N_FRAMES = 15
# Assumed until the first fits are in.
_FIRST_SPREAD, _FIRST_MISMATCH = 0.1, 0.2
_REFINEMENTS = range(5, 8)  # as the numbers of their random streams
_LEAST_MISMATCH = 0.01
# A rig misses about this share of a real animal's outline. Noise alone costs under 0.01.
_REAL_MISS = 0.1
# An axis keeps the common scale if it is this near. From above, a taller animal is hard to tell
# from one that is lifted.
_SAME_SCALE = np.array([0.02, 0.02, 0.08])


def calibrate(
    freedom: Freedom,
    frames: Clip,
    window: HeightCamera,
    area: float,
    scale: HostArray | None,
    stretch: bool,
    device: Device,
    threads: int | None,
) -> Body:
    """The build of the animal in `frames`, whose outline typically has this `area`.

    Without a `scale` it raises `ValueError` if the rig fits none of them.
    """
    unscaled = Anatomy(freedom.rig, freedom.base)
    guess = np.full(3, np.sqrt(area / unscaled.area)) if scale is None else scale
    size = float(np.sqrt(area / MOUSE_AREA))
    body = Body(guess, guess, _FIRST_SPREAD * guess, size, _FIRST_MISMATCH)
    if scale is None:
        freedom = freedom.with_free_scale()
    poses, fitting = np.empty(0), np.zeros(0, bool)
    for attempt in _REFINEMENTS if len(frames.number) else ():
        tracker = Tracker(Priors(freedom, body, window.pixel_size), window, device, threads)
        if not len(poses):
            along, against = tracker.both_ways(frames)
            poses = np.where((along.cost <= against.cost)[:, None], along.pose, against.pose)
        fits = tracker.refined(frames, poses, attempt)
        poses, fitting = fits.pose, fits.iou > LEAST_IOU
        if not fitting.any():
            break
        missed = 1 - np.median(fits.iou[fitting])
        mismatch = float(np.clip((missed / _REAL_MISS) ** 2, _LEAST_MISMATCH, 1))
        shape = np.median(poses[fitting, SCALE], axis=0)
        body = body._replace(shape=shape, mismatch=mismatch)
    if not fitting.any():
        if scale is not None:
            return body
        raise ValueError(
            f"The rig fits nothing above {freedom.settings.min_height:g} mm in the sampled "
            "frames; check the floor, the unit and the pixel size, or give the scale."
        )
    if scale is None:
        scale = shape if stretch else np.full(3, np.sqrt(shape[0] * shape[1]))
    shape = np.where(np.abs(shape / scale - 1) < _SAME_SCALE, scale, shape)
    seen = np.sqrt(np.mean(np.square(poses[fitting, SCALE] - shape), axis=0))
    return Body(scale, shape, seen, size, mismatch)


def sample_frames(n_frames: int) -> list[int]:
    """Up to `N_FRAMES` evenly spaced frames."""
    return [int(at) for at in np.linspace(0, n_frames - 1, min(n_frames, N_FRAMES)).round()]


def calibration_frames(found: HostArray) -> HostArray:
    """The numbers of evenly spaced frames among those that show the animal."""
    numbers = np.flatnonzero(found)
    return numbers[sample_frames(len(numbers))]
