"""Between points in the world and places in a camera's image."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpukernels.device.arrays import HostArray
from gpukernels.pose.cameras import Camera, HeightCamera, PinholeCamera


def to_pixels(points: ArrayLike, camera: Camera) -> HostArray:
    """The column and row (..., 2) of points (..., 3), with the first pixel's centre at (0, 0).

    A point behind the camera is NaN.

    Examples
    --------
    >>> to_pixels([3, 1, 20], HeightCamera((2, 4), pixel_size=2.0))
    array([3., 0.])
    """
    matrix = _matrix(camera)
    seen = np.asarray(points, np.float64) @ matrix[:, :3].T + matrix[:, 3]
    return _divided(seen)


def to_floor(pixels: ArrayLike, camera: Camera) -> HostArray:
    """The x and y (..., 2) at which columns and rows (..., 2) see z = 0, or NaN if they do not."""
    matrix = np.linalg.pinv(_matrix(camera)[:, [0, 1, 3]])
    return _divided(np.asarray(pixels, np.float64) @ matrix[:, :2].T + matrix[:, 2])


def over_level_floor(camera: Camera) -> Camera:
    """The same camera, whose background is the plane z = 0."""
    if isinstance(camera, HeightCamera):
        return camera
    floor = to_floor(np.moveaxis(np.indices(camera.shape)[::-1], 0, -1), camera)
    depth = floor @ camera.world_to_camera[2, :2] + camera.world_to_camera[2, 3]
    arguments: dict[str, Any] = {**vars(camera), "background": depth}
    return PinholeCamera(**arguments)


def _matrix(camera: Camera) -> HostArray:
    """From x, y, z and 1 to a column and a row, times the third."""
    if isinstance(camera, HeightCamera):
        (rows, cols), gain = camera.shape, 1 / camera.pixel_size
        return np.array([[gain, 0, 0, (cols - 1) / 2], [0, -gain, 0, (rows - 1) / 2], [0, 0, 0, 1]])
    lens = np.array([[camera.fx, 0, camera.cx], [0, camera.fy, camera.cy], [0, 0, 1]])
    return np.asarray(lens @ camera.world_to_camera[:3])


def _divided(values: HostArray) -> HostArray:
    return np.asarray(values[..., :2] / np.where(values[..., 2:] > 0, values[..., 2:], np.nan))
