"""What the tracker can tell of any rig from its mesh: its ends, its size and how it moves."""

import re
from functools import cached_property

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.pose.cameras import framing
from gpukernels.pose.rendering import forward_kinematics, rasterize, skin
from gpukernels.pose.rig import SCALE, Rig, model_of

_HEAD = re.compile("head|skull|nose|snout", re.IGNORECASE)
# Of the body's height. A joint below the first is a foot or a handle, and may touch the floor.
_LOWEST_INNER_JOINT, _CLEARANCE = 0.05, 0.11
# Skin whose normal points further down than this is hidden from a camera above.
_HIDDEN = -0.2
_NUDGE = 0.01  # of the length, of the scale, or of a radian


class Anatomy:
    """A rig in a pose, seen from above. Lengths are in mm, about the pose's own origin.

    Attributes
    ----------
    centre, area
        Of the silhouette. The centre is x + iy.
    forward
        Degrees from +x to the head: the end with a joint of that name, or else the one towards +x
        (or +y, if the body lies that way).
    length, width, bottom, top
        Along the body, across it, and its lowest and highest z.
    ends
        The rearmost and foremost vertices.
    lengthwise
        0 if the body lies along the rig's x, and 1 if along its y.
    clearance
        (J + 2,): how far each joint, and then each end, keeps above the floor. It is -inf for
        those that touch it at rest.
    """

    def __init__(self, rig: Rig, pose: HostArray) -> None:
        self._rig, self._pose = rig, np.concatenate([np.zeros(3), pose[3:]])
        skeleton = forward_kinematics(rig, self._pose, device="cpu")
        self._vertices = vertices = skin(rig, skeleton, device="cpu").astype(np.float64)
        camera, shift = framing(vertices)
        rows, cols = np.nonzero(rasterize(vertices + shift, rig.faces, camera, device="cpu"))
        if not len(rows):
            raise ValueError("The rig covers nothing seen from above; check that its z is up.")
        middle = (camera.shape[0] - 1) / 2
        points = camera.pixel_size * (cols - middle + 1j * (middle - rows)) - complex(*shift[:2])
        self.centre, self.area = complex(points.mean()), len(points) * camera.pixel_size**2

        along = np.exp(0.5j * np.angle(np.mean((points - self.centre) ** 2)))
        self.lengthwise = int(abs(along.imag) > abs(along.real))
        heads = [bool(_HEAD.search(name)) for name in rig.joint_names]
        ahead = (1, 1j)[self.lengthwise]
        if any(heads):
            ahead = complex(*skeleton.joints[heads, :2].mean(axis=0)) - self.centre
        along *= -1 if (ahead / along).real < 0 else 1
        self.forward = float(np.degrees(np.angle(along)))

        flat = (vertices[:, 0] + 1j * vertices[:, 1]) / along
        self.length, self.width = float(np.ptp(flat.real)), float(np.ptp(flat.imag))
        self.ends = [int(flat.real.argmin()), int(flat.real.argmax())]
        self.bottom, self.top = float(vertices[:, 2].min()), float(vertices[:, 2].max())
        height = self.top - self.bottom
        raised = np.append(skeleton.joints[:, 2], vertices[self.ends, 2]) - self.bottom
        is_inner = raised > _LOWEST_INNER_JOINT * height
        self.clearance = np.where(is_inner, np.minimum(_CLEARANCE * height, raised / 2), -np.inf)

    @cached_property
    def is_closed(self) -> bool:
        """Whether the mesh has no gap and faces outwards, so that its back faces never show."""
        faces = model_of(self._rig).faces
        edges = np.column_stack([faces.ravel(), np.roll(faces, -1, axis=1).ravel()])
        there, back = np.unique(edges, axis=0), np.unique(edges[:, ::-1], axis=0)
        return len(there) == len(edges) and np.array_equal(there, back) and self._volume() > 0

    def with_tips(self) -> Rig:
        """The rig with two more joints, at its `ends`. They move no skin."""
        rig, tips = self._rig, np.tile(np.eye(4), (2, 1, 1))
        parents = rig.joint_index[self.ends, rig.joint_weight[self.ends].argmax(axis=1)]
        points = np.column_stack([rig.vertices[self.ends], np.ones(2)])
        tips[..., 3] = np.einsum("tij,tj->ti", rig.inverse_bind[parents], points)
        more = {"parents": parents, "rest_local": tips, "inverse_bind": tips}
        longer = {name: np.concatenate([getattr(rig, name), more[name]]) for name in more}
        names = np.arange(rig.n_joints + 2).astype(str)
        return Rig(**rig.arrays() | longer | {"joint_names": names})

    def motions(self, entries: HostArray) -> HostArray:
        """(entries, V, 3): how fast each vertex moves with each of these entries of the pose."""
        nudges = np.full(len(self._pose), np.degrees(_NUDGE))
        nudges[:3], nudges[SCALE] = _NUDGE * self.length, _NUDGE * self._pose[SCALE]
        poses = np.tile(self._pose, (len(entries), 1))
        poses[np.arange(len(entries)), entries] += nudges[entries]
        moved = skin(self._rig, poses, device="cpu") - self._vertices
        return np.asarray(moved / nudges[entries, None, None])

    def visibility(self, motions: HostArray) -> HostArray:
        """The matrix M for which a change d moves the skin in view outwards by sqrt(d M d), rms."""
        corners = self._vertices[self._rig.faces]
        normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
        normals *= -1 if self._volume() < 0 else 1
        areas = np.linalg.norm(normals, axis=1)
        shown = normals[:, 2] > _HIDDEN * areas
        if not shown.any():
            shown = areas > 0
        outwards = (motions[:, self._rig.faces[shown]].mean(axis=2) * normals[shown]).sum(axis=2)
        summed = np.einsum("if,jf->ij", outwards, outwards / areas[shown])
        return np.asarray(summed / areas[shown].sum())

    def _volume(self) -> float:
        corners = (self._vertices - self._vertices.mean(axis=0))[self._rig.faces]
        return float((corners[:, 0] * np.cross(corners[:, 1], corners[:, 2])).sum() / 6)
