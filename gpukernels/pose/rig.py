"""A skinned mesh with its skeleton, and the layout of a pose."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpukernels.device.arrays import HostArray

#: Where the parts of a pose lie. Three angles a joint follow them.
TRANSLATION, SCALE = slice(0, 3), slice(6, 9)
YAW = 5
FIRST_JOINT = 9

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Model(NamedTuple):
    """A rig as the kernels read it.

    Attributes
    ----------
    rest_local, inverse_bind
        (J, 3, 4).
    influence_joint, influence_point
        (K, V) and (K, V, 4). A point is ``weight * (x, y, z, 1)``, so skinning is one sum.
    """

    parents: HostArray
    rest_local: HostArray
    inverse_bind: HostArray
    influence_joint: HostArray
    influence_point: HostArray
    faces: HostArray


class Rig:
    """A triangle mesh bound to a tree of joints. Column vectors, z up.

    A pose of this rig is ``9 + 3 * n_joints`` numbers: translation, rotation, scale, then three
    angles for each joint as offsets from rest. Angles are degrees about fixed x, y and z, as in
    SciPy's ``from_euler("xyz")``.

    Parameters
    ----------
    vertices, faces
        (V, 3) positions and (F, 3) vertex numbers, anticlockwise seen from outside.
    parents
        (J,). -1 for a root. A parent comes before its children.
    rest_local, inverse_bind
        (J, 4, 4). Each joint's rest transform in its parent, and the transform from the mesh
        into the joint.
    joint_index, joint_weight
        (V, K). The joints that move each vertex. Weights are normalised.
    joint_names
        Optional. The default is ``j0``, ``j1``, ...

    Raises
    ------
    ValueError
        Naming the array and the index at fault.
    """

    def __init__(
        self,
        vertices: ArrayLike,
        faces: ArrayLike,
        parents: ArrayLike,
        rest_local: ArrayLike,
        inverse_bind: ArrayLike,
        joint_index: ArrayLike,
        joint_weight: ArrayLike,
        joint_names: Sequence[str] | HostArray | None = None,
    ) -> None:
        self.vertices = finite_array("vertices", vertices, ("V", 3))
        if not len(self.vertices):
            raise ValueError("vertices is empty; a rig needs a mesh.")
        self.faces = index_array("faces", faces, ("F", 3), 0, len(self.vertices))
        if not np.size(parents):
            raise ValueError("parents is empty, so the rig has no skin; give at least one joint.")
        self.parents = index_array("parents", parents, ("J",), -1, np.size(parents))
        _check_tree(self.parents)
        self.rest_local = affine_array("rest_local", rest_local, (self.n_joints, 4, 4))
        self.inverse_bind = affine_array("inverse_bind", inverse_bind, (self.n_joints, 4, 4))
        self.joint_index = index_array(
            "joint_index", joint_index, (len(self.vertices), "K"), 0, self.n_joints
        )
        self.joint_weight = _normalised(joint_weight, self.joint_index.shape)
        self.joint_names = _names(joint_names, self.n_joints)

    @property
    def n_joints(self) -> int:
        """J."""
        return len(self.parents)

    @property
    def pose_length(self) -> int:
        """``9 + 3 * n_joints``."""
        return FIRST_JOINT + 3 * self.n_joints

    @property
    def parameter_names(self) -> list[str]:
        """``tx ty tz rx ry rz sx sy sz j0.x j0.y j0.z j1.x ...``: the entries of a pose."""
        prefixes = ["t", "r", "s", *(f"j{joint}." for joint in range(self.n_joints))]
        return [prefix + axis for prefix in prefixes for axis in "xyz"]

    def parameter_index(self, name: str) -> int:
        """Where an entry lies in a pose. A joint goes by its number (``j2.y``) or its name."""
        names = self.parameter_names
        if name in names:
            return names.index(name)
        joint, _, axis = str(name).rpartition(".")
        if self.joint_names.count(joint) == 1 and axis in ("x", "y", "z"):
            return FIRST_JOINT + 3 * self.joint_names.index(joint) + "xyz".index(axis)
        raise ValueError(
            f"This rig has no parameter {name!r}; choose from {', '.join(names[:FIRST_JOINT])} "
            f"and j0.x to {names[-1]}."
        )

    def rest_pose(self, scale: ArrayLike = 1.0) -> HostArray:
        """The pose that only scales the rig, by one factor or three."""
        pose = np.zeros(self.pose_length)
        pose[SCALE] = scale
        return pose

    def arrays(self) -> dict[str, HostArray]:
        """The constructor's arguments, as for ``np.savez(path, **rig.arrays())``."""
        names = (
            "vertices faces parents rest_local inverse_bind joint_index joint_weight joint_names"
        )
        return {name: np.asarray(getattr(self, name)) for name in names.split()}

    def __reduce__(self) -> tuple[Any, ...]:
        # The models stay behind: Dask would deliver them read-only, and Numba compile again.
        return Rig, tuple(self.arrays().values())

    def __repr__(self) -> str:
        return (
            f"<Rig: {len(self.vertices)} vertices, {len(self.faces)} faces, {self.n_joints} joints>"
        )

    @cached_property
    def _model(self) -> Model:
        heaviest_first = np.argsort(-self.joint_weight, axis=1, kind="stable")
        used = heaviest_first[:, : np.count_nonzero(self.joint_weight, axis=1).max()]
        weights = np.take_along_axis(self.joint_weight, used, axis=1).T
        points = weights[..., None] * np.column_stack([self.vertices, np.ones(len(used))])
        return Model(
            self.parents.copy(),
            np.ascontiguousarray(self.rest_local[:, :3], np.float32),
            np.ascontiguousarray(self.inverse_bind[:, :3], np.float32),
            np.ascontiguousarray(np.take_along_axis(self.joint_index, used, axis=1).T),
            np.ascontiguousarray(points, np.float32),
            self.faces.copy(),
        )

    @cached_property
    def _welded_model(self) -> Model:
        model = self._model
        rows = np.dstack([model.influence_point, model.influence_joint]).swapaxes(0, 1)
        _, kept, twin = np.unique(rows, axis=0, return_index=True, return_inverse=True)
        order = np.argsort(kept)  # keeps neighbours together
        return model._replace(
            influence_joint=np.ascontiguousarray(model.influence_joint[:, kept[order]]),
            influence_point=np.ascontiguousarray(model.influence_point[:, kept[order]]),
            faces=np.argsort(order).astype(np.int32)[twin.ravel()][model.faces],
        )


def model_of(rig: Rig, weld: bool = True) -> Model:
    """The kernels' form of `rig`. Welding merges the twin vertices that exporters leave."""
    if not isinstance(rig, Rig):
        raise TypeError(f"rig must be a Rig, not {type(rig).__name__}; try Rig(**np.load(path)).")
    return rig._welded_model if weld else rig._model


def finite_array(name: str, values: ArrayLike, shape: tuple[int | str, ...]) -> HostArray:
    """A read-only float64 copy. A letter in `shape` stands for any length."""
    array = _shaped(name, values, shape).astype(np.float64)
    _refuse(name, array, ~(np.abs(array) <= _FLOAT32_MAX), "it must be finite in float32")
    return _frozen(array)


def index_array(
    name: str, values: ArrayLike, shape: tuple[int | str, ...], lowest: int, stop: int
) -> HostArray:
    """A read-only int32 copy of whole numbers from `lowest` up to `stop`."""
    array = _shaped(name, values, shape)
    allowed = (array >= lowest) & (array < stop) & (array == np.floor(array))
    _refuse(name, array, ~allowed, f"it must be a whole number from {lowest} to {stop - 1}")
    return _frozen(np.array(array, np.int32, order="C"))


def affine_array(name: str, values: ArrayLike, shape: tuple[int, ...]) -> HostArray:
    """Like `finite_array`, for 4 x 4 transforms."""
    array = finite_array(name, values, shape)
    wrong = np.zeros(shape, bool)
    wrong[..., 3, :] = np.abs(array[..., 3, :] - (0, 0, 0, 1)) > 1e-5
    _refuse(name, array, wrong, "the last row must be 0 0 0 1, so transpose a row-vector matrix")
    return array


def _shaped(name: str, values: ArrayLike, shape: tuple[int | str, ...]) -> HostArray:
    array = np.asarray(values)
    if array.dtype.kind not in "iuf":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}.")
    if array.ndim != len(shape) or any(
        isinstance(wanted, int) and size != wanted
        for size, wanted in zip(array.shape, shape, strict=True)
    ):
        raise ValueError(
            f"{name} must have shape ({', '.join(map(str, shape))}), not {array.shape}."
        )
    return array


def _refuse(name: str, array: HostArray, wrong: Any, rule: str) -> None:
    if wrong.any():
        index = np.unravel_index(wrong.argmax(), wrong.shape)
        raise ValueError(f"{name}[{', '.join(map(str, index))}] is {array[index]}; {rule}.")


def _frozen(array: HostArray) -> HostArray:
    array.flags.writeable = False
    return array


def _check_tree(parents: HostArray) -> None:
    for joint in np.flatnonzero(parents >= np.arange(len(parents)))[:1]:
        ancestor = joint
        for _ in parents:
            ancestor = parents[ancestor] if ancestor >= 0 else -1
        fault = "leads into a cycle" if ancestor >= 0 else "puts a child before its parent"
        raise ValueError(
            f"parents[{joint}] is {parents[joint]}, which {fault}; "
            "every joint needs an earlier joint as its parent, or -1."
        )


def _normalised(values: ArrayLike, shape: tuple[int, ...]) -> HostArray:
    weights = finite_array("joint_weight", values, shape)
    _refuse("joint_weight", weights, weights < 0, "weights cannot be negative")
    sums = weights.sum(axis=1)
    _refuse("joint_weight", weights, sums == 0, "every vertex needs some weight")
    # Sums that are 1 already are left alone, so that saving and loading changes no bit.
    return _frozen(weights / np.where(np.abs(sums - 1) < 1e-12, 1, sums)[:, None])


def _names(names: Sequence[str] | HostArray | None, n_joints: int) -> tuple[str, ...]:
    if names is None:
        return tuple(f"j{joint}" for joint in range(n_joints))
    if np.shape(names) != (n_joints,):
        raise ValueError(f"joint_names must have shape ({n_joints},), not {np.shape(names)}.")
    return tuple(np.asarray(names).astype(str).tolist())
