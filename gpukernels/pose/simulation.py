"""A simulated depth video with known poses, for examples, tests and benchmarks."""

import numpy as np
from numpy.typing import ArrayLike

from gpukernels.device.arrays import HostArray
from gpukernels.pose.cameras import HeightCamera
from gpukernels.pose.rendering import render
from gpukernels.pose.rig import FIRST_JOINT, YAW, Rig

_FRAME_RATE = 30
_FREQUENCIES = (0.3, 1.0)


def simulate_video(
    rig: Rig,
    camera: HeightCamera,
    n_frames: int,
    *,
    scale: ArrayLike = 1.0,
    roam: float = 0.0,
    noise: float = 1.5,
    missing: float = 0.05,
    seed: int = 0,
) -> tuple[HostArray, HostArray]:
    """Height frames of a fidgeting animal at 30 frames a second, and its true poses.

    Parameters swing as sinusoids of 0.3 to 1 Hz: by 10 mm in x and y, 2 mm in z, 60 degrees of
    yaw about a random heading, and 20 and 12 degrees about y and z of joints 1 to 4.

    Parameters
    ----------
    rig, camera, n_frames
        The model, what sees it, and for how long.
    scale
        Of the rig: one factor or three.
    roam
        The animal also walks round a circle of this radius, at 150 mm a second.
    noise, missing
        The standard deviation of each height, and the share of pixels that are NaN.
    seed
        Chooses the motion and the noise.

    Returns
    -------
    frames, poses
        (n_frames, rows, cols) float32 and (n_frames, 9 + 3J) float64.
    """
    rng = np.random.default_rng(seed)
    amplitude = np.zeros(rig.pose_length)
    amplitude[[0, 1, 2, YAW]] = 10, 10, 2, 60
    amplitude[FIRST_JOINT:].reshape(-1, 3)[1:5] = 0, 20, 12
    seconds = np.arange(n_frames) / _FRAME_RATE
    frequencies = rng.uniform(*_FREQUENCIES, len(amplitude))
    cycles = np.outer(seconds, frequencies) + rng.random(len(amplitude))
    poses = rig.rest_pose(scale) + amplitude * np.sin(2 * np.pi * cycles)
    poses[:, YAW] += (heading := rng.uniform(-180, 180))
    if roam:
        bearing = np.radians(heading - 90) + 150 * seconds / roam
        poses[:, :2] += roam * np.column_stack([np.cos(bearing), np.sin(bearing)])
        poses[:, YAW] += np.degrees(150 * seconds / roam)
    frames = render(rig, poses, camera, device="cpu")
    for frame in frames:
        frame += noise * rng.standard_normal(frame.shape, np.float32)
        frame[rng.random(frame.shape, np.float32) < missing] = np.nan
    return frames, poses
