"""A rodent built from a few numbers, for examples, tests and benchmarks."""

import numpy as np

from gpukernels._checks import whole_number
from gpukernels.device.arrays import HostArray
from gpukernels.pose.rig import Rig

# Cross-sections from rump to nose, in mm: x, half-width, lowest z, highest z.
_PROFILE = np.array(
    [
        (-45, 0, 12, 12),
        (-43, 7, 5, 21),
        (-35, 14, 2, 31),
        (-22, 17, 1, 37),
        (-6, 15, 2, 34),
        (8, 11.5, 5, 28),
        (17, 9.5, 8, 25),
        (25, 10.5, 8, 27),
        (34, 7, 9, 22),
        (42, 2.8, 10.5, 16),
        (45, 0, 13, 13),
    ]
)
_JOINTS = {"rump": -38.0, "hips": -24.0, "back": -6.0, "shoulders": 10.0, "head": 22.0}
_SPINE_HEIGHT = 17.0
# Landmarks on the skin: x, and degrees round the body from its left side over its back.
_KEYPOINTS = {
    "nose": (45, 90),
    "left_ear": (24, 45),
    "right_ear": (24, 135),
    "neck": (15, 90),
    "spine": (-14, 90),
    "tail_base": (-45, 90),
}
#: The landmarks of `rodent_keypoints`.
KEYPOINTS = tuple(_KEYPOINTS)
_BLEND_LENGTH = 9.0
_WEIGHTS = 4


def make_rodent(rings: int = 27, sides: int = 18) -> Rig:
    """A closed, mouse-like rig, 90 mm long at scale 1, with its nose towards +x.

    Five joints run from rump to head. At each, y bends the body sideways and z lifts it.

    Parameters
    ----------
    rings, sides
        The mesh has ``rings * sides + 2`` vertices and ``2 * rings * sides`` faces.

    Examples
    --------
    >>> make_rodent()
    <Rig: 488 vertices, 972 faces, 5 joints>
    """
    rings, sides = whole_number("rings", rings, 2, 1000), whole_number("sides", sides, 3, 1000)
    return _on_skeleton(_vertices(rings, sides), _faces(rings, sides))


def rodent_keypoints(rig: Rig) -> Rig | None:
    """A rig whose vertices are the `KEYPOINTS`, if `rig` is one of `make_rodent`'s."""
    x, degrees = np.transpose(list(_KEYPOINTS.values()))
    points = _on_skeleton(_skin_at(x, np.radians(degrees)), np.empty((0, 3), int))
    is_rodent = (
        rig.joint_names == points.joint_names
        and np.allclose(rig.inverse_bind, points.inverse_bind)
        and np.allclose(rig.vertices[-2:], points.vertices[[-1, 0]])
    )
    return points if is_rodent else None


def _on_skeleton(vertices: HostArray, faces: HostArray) -> Rig:
    along = np.array(list(_JOINTS.values()))
    world = np.tile(np.eye(4), (len(along), 1, 1))
    world[:, :3, :3] = [(1, 0, 0), (0, 0, -1), (0, 1, 0)]
    world[:, 0, 3], world[:, 2, 3] = along, _SPINE_HEIGHT
    inverse_bind = np.linalg.inv(world)
    rest_local = np.concatenate([world[:1], inverse_bind[:-1] @ world[1:]])

    middles = (along + np.append(along[1:], _PROFILE[-1, 0])) / 2
    weights = np.exp(-(((vertices[:, :1] - middles) / _BLEND_LENGTH) ** 2) / 2)
    joint_index = np.argsort(-weights, axis=1, kind="stable")[:, :_WEIGHTS]
    return Rig(
        vertices,
        faces,
        np.arange(len(along)) - 1,
        rest_local,
        inverse_bind,
        joint_index,
        np.take_along_axis(weights, joint_index, axis=1),
        list(_JOINTS),
    )


def _skin_at(x: HostArray, angle: HostArray) -> HostArray:
    from scipy.interpolate import PchipInterpolator  # It takes a while to import.

    sections = PchipInterpolator(_PROFILE[:, 0], _PROFILE[:, 1:])(x)
    half_width, low, high = np.moveaxis(sections, -1, 0)
    y, z = half_width * np.cos(angle), (high + low + (high - low) * np.sin(angle)) / 2
    return np.stack(np.broadcast_arrays(x, y, z), axis=-1)


def _vertices(rings: int, sides: int) -> HostArray:
    even = np.linspace(-1, 1, rings + 2)
    x = _PROFILE[-1, 0] * (even + np.sin(even * np.pi / 2)) / 2  # closer together at the ends
    grid = _skin_at(x[:, None], np.arange(sides) * 2 * np.pi / sides)
    return np.concatenate([grid[1:-1].reshape(-1, 3), grid[[0, -1], 0]])


def _faces(rings: int, sides: int) -> HostArray:
    here = np.arange(rings * sides).reshape(rings, sides)
    beside = np.roll(here, -1, axis=1)
    rump, nose = np.full(sides, here.size), np.full(sides, here.size + 1)
    strips = [
        (rump, beside[0], here[0]),
        (here[:-1], beside[:-1], beside[1:]),
        (here[:-1], beside[1:], here[1:]),
        (here[-1], beside[-1], nose),
    ]
    return np.concatenate([np.stack(corners, axis=-1).reshape(-1, 3) for corners in strips])
