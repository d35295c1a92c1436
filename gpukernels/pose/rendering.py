"""From poses to images: each stage alone, and all three together."""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpukernels.device import Device
from gpukernels.device.arrays import Array, to_host
from gpukernels.pose.cameras import Camera, view_of
from gpukernels.pose.engines import PASS_BYTES, deliver, new_result, numbers, open_engine, spans
from gpukernels.pose.rig import Rig, index_array, model_of


class Skeleton(NamedTuple):
    """Posed joints, as float32. All are NaN for a pose that is not finite or has a scale <= 0.

    Attributes
    ----------
    world
        (..., J, 3, 4): from each joint to the world.
    skinning
        (..., J, 3, 4): from the mesh to the world, for what each joint moves.
    """

    world: Array
    skinning: Array

    @property
    def joints(self) -> Array:
        """(..., J, 3): where the joints are."""
        return self.world[..., 3]


def forward_kinematics(
    rig: Rig, poses: ArrayLike, *, device: Device = "auto", threads: int | None = None
) -> Skeleton:
    """Pose the joints.

    Parameters
    ----------
    rig
        The model.
    poses
        (..., 9 + 3J); see `Rig`. A CuPy array gives CuPy results.
    device
        ``"gpu"`` for CuPy's current GPU, ``"cpu"``, or ``"auto"`` for a GPU if one works.
    threads
        CPU threads. The default is ``NUMBA_NUM_THREADS``.

    Returns
    -------
    Skeleton
        With the leading axes of `poses`.
    """
    model, given = model_of(rig), checked_poses(rig, poses)
    engine = open_engine(device, model, None, threads, given)
    shapes = [(rig.n_joints, 3, 4)] * 2
    return Skeleton(
        *_in_passes(lambda some: engine.kinematics(engine.floats(some)), given, 1, shapes)
    )


def skin(
    rig: Rig, poses: ArrayLike | Skeleton, *, device: Device = "auto", threads: int | None = None
) -> Array:
    """The (..., V, 3) float32 vertices of the mesh, by linear blend skinning.

    `poses` may also be a `Skeleton`. The options are those of `forward_kinematics`.
    """
    if not isinstance(poses, Skeleton):
        poses = forward_kinematics(rig, poses, device=device, threads=threads)
    model, matrices = model_of(rig, weld=False), numbers("skinning", poses.skinning)
    if matrices.shape[-3:] != (rig.n_joints, 3, 4):
        raise ValueError(
            f"skinning must have shape (..., {rig.n_joints}, 3, 4), not {matrices.shape}."
        )
    engine = open_engine(device, model, None, threads, matrices)
    shapes = [rig.vertices.shape]
    return _in_passes(lambda some: [engine.skin(engine.floats(some))], matrices, 3, shapes)[0]


def rasterize(
    vertices: ArrayLike,
    faces: ArrayLike,
    camera: Camera,
    *,
    cull: bool = False,
    device: Device = "auto",
    threads: int | None = None,
) -> Array:
    """Draw meshes as (..., rows, cols) float32 depth images.

    Vertices snap to 1/256 pixel and edges follow the top-left rule, so faces that share an edge
    cover each pixel once. An image is NaN if a vertex is not finite, is nearer than the near
    plane, or lies beyond 16,384 pixels.

    Parameters
    ----------
    vertices, faces
        (..., V, 3) in the world, and (F, 3) vertex numbers.
    camera
        What sees them.
    cull
        Skip the faces that the camera sees clockwise. Only a closed mesh looks the same.
    device, threads
        As for `forward_kinematics`.

    Examples
    --------
    >>> from gpukernels.pose import HeightCamera
    >>> corners = [(-2, -1, 4), (2, -1, 4), (-2, 1, 8)]
    >>> rasterize(corners, [(0, 1, 2)], HeightCamera((2, 4), pixel_size=1.0))
    array([[7., 0., 0., 0.],
           [5., 5., 5., 0.]], dtype=float32)
    """
    view, points = view_of(camera, cull), numbers("vertices", vertices)
    if points.ndim < 2 or points.shape[-1] != 3 or not points.shape[-2]:
        raise ValueError(f"vertices must have shape (..., V, 3), not {points.shape}.")
    corners = index_array("faces", to_host(faces), ("F", 3), 0, points.shape[-2]).copy()
    engine = open_engine(device, None, view, threads, points)
    return _in_passes(
        lambda some: [engine.rasterize(engine.floats(some), corners)], points, 2, [camera.shape]
    )[0]


def render(
    rig: Rig,
    poses: ArrayLike,
    camera: Camera,
    *,
    cull: bool = False,
    device: Device = "auto",
    threads: int | None = None,
) -> Array:
    """Draw (..., 9 + 3J) poses as (..., rows, cols) float32 depth images.

    This is `forward_kinematics`, `skin` and `rasterize`, which describe the options. The image
    of an invalid pose is NaN.
    """
    model, given = model_of(rig), checked_poses(rig, poses)
    engine = open_engine(device, model, view_of(camera, cull), threads, given)

    def draw(some: Array) -> list[Array]:
        _, skinning = engine.kinematics(engine.floats(some))
        return [engine.rasterize(engine.skin(skinning), model.faces)]

    scratch = rig.vertices.size + 24 * rig.n_joints
    return _in_passes(draw, given, 1, [camera.shape], scratch)[0]


def checked_poses(rig: Rig, poses: ArrayLike) -> Array:
    """`poses` as an array whose last axis suits `rig`."""
    array = numbers("poses", poses)
    if array.shape == (0,):
        return array.reshape(0, rig.pose_length)
    if array.shape[-1:] != (rig.pose_length,):
        raise ValueError(
            f"poses has shape {array.shape}, but a pose of this rig has {rig.pose_length} numbers: "
            f"9, and 3 for each of its {rig.n_joints} joints."
        )
    return array


def _in_passes(
    compute: Callable[[Array], Sequence[Array]],
    items: Array,
    item_ndim: int,
    shapes: Sequence[tuple[int, ...]],
    scratch: int = 0,
) -> list[Array]:
    """Map `compute` over the leading axes of `items`. Each item gives float32 of `shapes`."""
    leading, item_shape = items.shape[:-item_ndim], items.shape[-item_ndim:]
    flat = items.reshape(prod(leading), *item_shape)
    results = [new_result((len(flat), *shape), np.float32, items) for shape in shapes]
    item_bytes = 4 * (sum(map(prod, [item_shape, *shapes])) + scratch)
    for span in spans(len(flat), item_bytes, PASS_BYTES):
        for result, values in zip(results, compute(flat[span]), strict=True):
            deliver(result[span], values)
    return [result.reshape((*leading, *result.shape[1:])) for result in results]
