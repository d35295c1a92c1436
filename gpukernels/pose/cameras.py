"""The two cameras. Images are [row, column], and pixels are sampled at their centres."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from gpukernels._checks import real_number, whole_number
from gpukernels.device.arrays import HostArray
from gpukernels.pose.rig import affine_array

#: Vertices snap to this fraction of a pixel.
SUBPIXELS = 256
#: A pose with a vertex further than this many pixels from the image's corner is invalid.
MAX_COORDINATE = 16_384
#: The depth behind a pinhole camera's model, unless it is told.
NO_BACKGROUND = 10_000.0
_MAX_PIXELS = 1 << 27
_FRAMING_PIXELS = 160


class View(NamedTuple):
    """A camera as the kernels read it.

    Attributes
    ----------
    lens
        fx, fy, cx, cy in subpixels from the image's corner, then the near plane.
    transform
        (3, 4), world to camera.
    background
        (rows, cols), what the empty scene shows.
    """

    pinhole: bool
    cull: bool
    lens: HostArray
    transform: HostArray
    background: HostArray


class HeightCamera:
    """Looks straight down, without perspective, and sees height above the floor at z = 0.

    The world's origin is at the centre of the image, with x to the right and y up.

    Parameters
    ----------
    shape
        Rows and columns.
    pixel_size
        Millimetres a pixel.
    """

    def __init__(self, shape: tuple[int, int], pixel_size: float) -> None:
        self.shape = _image_shape(shape)
        self.pixel_size = magnitude("pixel_size", pixel_size)

    def __repr__(self) -> str:
        return f"HeightCamera(shape={self.shape}, pixel_size={self.pixel_size})"


class PinholeCamera:
    """OpenCV's camera, without distortion. It sees z along its axis, not the length of a ray.

    Parameters
    ----------
    shape
        Rows and columns.
    fx, fy, cx, cy
        In pixels, with the centre of the first pixel at (0, 0).
    world_to_camera
        (4, 4). The camera looks along +z, with y down. The default is the identity.
    background
        The depth where the model is not: one number or an image. Where an image has 0 or NaN the
        background is unknown, and takes its largest value.
    near
        A pose with a vertex nearer than this is invalid.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        fx: float,
        fy: float,
        cx: float,
        cy: float,
        world_to_camera: ArrayLike | None = None,
        background: ArrayLike = NO_BACKGROUND,
        near: float = 1.0,
    ) -> None:
        self.shape = _image_shape(shape)
        self.fx, self.fy = magnitude("fx", fx), magnitude("fy", fy)
        self.cx, self.cy = real_number("cx", cx, -1e9, 1e9), real_number("cy", cy, -1e9, 1e9)
        matrix = np.eye(4) if world_to_camera is None else world_to_camera
        self.world_to_camera = affine_array("world_to_camera", matrix, (4, 4))
        if np.linalg.det(self.world_to_camera) <= 0:
            raise ValueError("world_to_camera mirrors or flattens the scene; give a rigid motion.")
        self.background = _background(background, self.shape)
        self.near = magnitude("near", near)

    def __repr__(self) -> str:
        return (
            f"PinholeCamera(shape={self.shape}, fx={self.fx}, fy={self.fy}, "
            f"cx={self.cx}, cy={self.cy}, ...)"
        )


Camera: TypeAlias = HeightCamera | PinholeCamera


def view_of(camera: Camera, cull: bool = False) -> View:
    """The kernels' form of `camera`."""
    if isinstance(camera, HeightCamera):
        rows, cols = camera.shape
        lens = [1 / camera.pixel_size, -1 / camera.pixel_size, cols / 2, rows / 2]
        near, transform, background = 0.0, np.eye(4), np.zeros(camera.shape, np.float32)
    elif isinstance(camera, PinholeCamera):
        lens = [camera.fx, camera.fy, camera.cx + 0.5, camera.cy + 0.5]
        near, transform = camera.near, camera.world_to_camera
        background = np.full(camera.shape, camera.background, np.float32)
    else:
        raise TypeError(
            f"camera must be a HeightCamera or a PinholeCamera, not {type(camera).__name__}."
        )
    return View(
        isinstance(camera, PinholeCamera),
        bool(cull),
        np.array([*(SUBPIXELS * value for value in lens), near], np.float32),
        transform[:3].astype(np.float32),
        background,
    )


def framing(vertices: HostArray) -> tuple[HeightCamera, HostArray]:
    """A small camera, and the shift that makes a mesh fill its view and stand on its floor."""
    low, high = vertices.min(axis=0).astype(np.float64), vertices.max(axis=0).astype(np.float64)
    if not (length := float((high - low).max())) > 0:
        raise ValueError("The rig's mesh has no finite size; check its vertices and its scale.")
    camera = HeightCamera((_FRAMING_PIXELS, _FRAMING_PIXELS), length / (0.8 * _FRAMING_PIXELS))
    return camera, np.append(-(low + high)[:2] / 2, camera.pixel_size - low[2])


def magnitude(name: str, value: object) -> float:
    """A length or a factor that is above 0, with room to multiply it in float32."""
    return real_number(name, value, 1e-12, 1e12)


def _image_shape(shape: tuple[int, int]) -> tuple[int, int]:
    if np.shape(shape) != (2,):
        raise ValueError(f"shape must be (rows, columns), not {shape!r}.")
    rows, cols = (whole_number("Each side of shape", side, 1, MAX_COORDINATE) for side in shape)
    if rows * cols > _MAX_PIXELS:
        raise ValueError(f"shape {shape} has over {_MAX_PIXELS:,} pixels; crop or bin the frames.")
    return rows, cols


def _background(values: ArrayLike, shape: tuple[int, int]) -> HostArray:
    depth = np.array(values, np.float32)
    if depth.shape not in ((), shape):
        raise ValueError(f"background must be a number or have shape {shape}, not {depth.shape}.")
    known = np.isfinite(depth) & (depth > 0)
    if not known.any():
        raise ValueError("background must be a finite depth above 0.")
    return np.where(known, depth, depth[known].max())
