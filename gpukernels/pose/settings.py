"""What the tracker may change, and how hard it tries."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from gpukernels._checks import positive_number, whole_number
from gpukernels.device.arrays import HostArray
from gpukernels.pose.anatomy import Anatomy
from gpukernels.pose.cameras import framing, magnitude
from gpukernels.pose.rendering import render, skin
from gpukernels.pose.rig import FIRST_JOINT, SCALE, TRANSLATION, YAW, Rig, finite_array
from gpukernels.pose.scoring import score

_SHIFT_STEPS, _TURN_STEPS = (1.5, 1.5, 0.5), (3.0, 3.0, 4.0)
_SCALES = range(SCALE.start, SCALE.stop)
_PITCHES = 4, 3  # ry for a body that lies along x, and rx for one along y
_JOINT_STEP = 3.0
_JOINT_LIMIT = 60.0
# By default: at most so many joints, whose bends change the image by this share of the most.
_DEFAULT_JOINTS, _FAINTEST, _TRIAL_DEGREES = 6, 0.05, 10
_MAX_DIMENSIONS = 512


@dataclass(frozen=True)
class TrackSettings:
    """The tracker's options. Lengths are in mm and angles in degrees.

    Attributes
    ----------
    free
        The names of the parameters to fit; see `Rig.parameter_index`. By default ``tx``, ``ty``,
        ``tz``, the pitch, ``rz``, the three scales, and the two bending axes of the six joints
        that show most from above.
    fixed
        Values for parameters that are not free. The rest stay at 0.
    steps
        By name, how far a parameter typically moves in 1/30 s. The defaults are 4 for ``rz`` and
        3 for other angles; for a mouse, 1.5 for ``tx`` and ``ty`` and 0.5 for ``tz``.
    limits
        By name, ``(lowest, highest)``. Joints are kept within 60 degrees unless told.
    tau, cull
        As for `score`. By default `tau` is 10 for a mouse and more for a larger animal. A closed
        mesh is always culled.
    population, generations
        A search scores their product of poses. The population is a multiple of 4.
    min_height
        What stands higher than this is the animal, not the floor.
    max_misfit
        A frame is lost if the best fit leaves more than this share of the animal unexplained.
    segment, overlap
        The video is cut into runs of `segment` frames that are tracked side by side. Each starts
        `overlap` frames early, so that it has settled by its own first frame.
    seed
        Chooses the random numbers, which otherwise depend only on the frame's number.
    """

    free: Sequence[str] | None = None
    fixed: Mapping[str, float] = field(default_factory=dict)
    steps: Mapping[str, float] = field(default_factory=dict)
    limits: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    tau: float | None = None
    cull: bool = False
    population: int = 64
    generations: int = 32
    min_height: float = 6.0
    max_misfit: float = 0.6
    segment: int = 128
    overlap: int = 8
    seed: int = 0

    def __post_init__(self) -> None:
        if self.tau is not None:
            positive_number("tau", self.tau, may_be_infinite=True)
        positive_number("min_height", self.min_height)
        positive_number("max_misfit", self.max_misfit, may_be_infinite=True)
        if whole_number("population", self.population, 4, 1024) % 4:
            raise ValueError(f"population must be a multiple of 4, not {self.population}.")
        whole_number("generations", self.generations, 1, 10_000)
        whole_number("overlap", self.overlap, 1, whole_number("segment", self.segment, 1, 100_000))
        whole_number("seed", self.seed, 0)


class Freedom:
    """`TrackSettings` resolved for one rig, as arrays over the entries of a pose.

    Attributes
    ----------
    free
        The entries that are fitted, in order.
    base
        The fixed values, with a scale of 1.
    pitch
        The entry that tilts the body's long axis.
    """

    def __init__(self, rig: Rig, settings: TrackSettings) -> None:
        self.rig, self.settings = rig, settings
        names = settings.free.split(",") if isinstance(settings.free, str) else settings.free
        self.pitch = _PITCHES[Anatomy(rig, rig.rest_pose()).lengthwise]
        if names is None:
            fixed = set(map(rig.parameter_index, settings.fixed))
            default = [0, 1, 2, self.pitch, YAW, *_SCALES, *_clearest_bends(rig)]
            self.free = [entry for entry in default if entry not in fixed]
        else:
            self.free = sorted({rig.parameter_index(name.strip()) for name in names})
        whole_number("The number of free parameters", len(self.free), 1, _MAX_DIMENSIONS)

        self.base = rig.rest_pose()
        for name, value in settings.fixed.items():
            entry = rig.parameter_index(name)
            if entry in self.free or entry in _SCALES:
                raise ValueError(f"{name} is free or a scale, so it cannot be among the fixed.")
            self.base[entry] = finite_array(f"The fixed {name}", [value], (1,))[0]

        self._given_steps = np.full(rig.pose_length, np.nan)
        for name, step in settings.steps.items():
            self._given_steps[self._free_entry(name)] = positive_number(f"The step of {name}", step)

        self.limits = np.tile([-_JOINT_LIMIT, _JOINT_LIMIT], (rig.pose_length, 1))
        self.limits[:FIRST_JOINT] = -np.inf, np.inf
        for name, pair in settings.limits.items():
            if np.shape(pair) != (2,) or not (isinstance(pair[0], Real) and pair[0] < pair[1]):
                raise ValueError(f"The limits of {name} must be (lowest, highest), not {pair!r}.")
            self.limits[self._free_entry(name)] = pair

    def length_at(self, scale: HostArray | None) -> float | None:
        """The rig's length in mm, if its scale is known."""
        if scale is None:
            return None
        pose = self.base.copy()
        pose[SCALE] = scale
        return Anatomy(self.rig, pose).length

    def with_free_scale(self) -> "Freedom":
        """A copy that also fits the three scales."""
        other = copy(self)
        other.free = sorted({*self.free, *_SCALES})
        return other

    def steps(self, size: float, scale_steps: HostArray) -> HostArray:
        """(P,): each entry's usual change in a frame, for an animal of `size` mice in length."""
        steps = np.full(len(self.base), _JOINT_STEP)
        steps[:FIRST_JOINT] = *np.multiply(_SHIFT_STEPS, size), *_TURN_STEPS, *scale_steps
        return np.where(np.isnan(self._given_steps), steps, self._given_steps)

    def _free_entry(self, name: str) -> int:
        if (entry := self.rig.parameter_index(name)) not in self.free:
            raise ValueError(f"{name} has a step or limits but is not free; add it to free.")
        return entry


def checked_scale(scale: ArrayLike) -> HostArray:
    """One factor or three, as three."""
    if np.shape(scale) not in ((), (1,), (3,)):
        raise ValueError(f"scale must be one number or three, not {scale!r}.")
    return np.array([magnitude("scale", s) for s in np.broadcast_to(scale, 3).tolist()])


def _clearest_bends(rig: Rig) -> list[int]:
    carried = np.bincount(rig.joint_index.ravel(), rig.joint_weight.ravel(), rig.n_joints)
    for joint in reversed(np.flatnonzero(rig.parents >= 0)):
        carried[rig.parents[joint]] += carried[joint]
    # A joint that carries the whole mesh would only repeat the root's rotation.
    joints = np.flatnonzero((carried > 0) & (carried < 0.95 * len(rig.vertices)))
    rest = rig.rest_pose()
    camera, rest[TRANSLATION] = framing(skin(rig, rest, device="cpu"))
    vertices, image = skin(rig, rest, device="cpu"), render(rig, rest, camera, device="cpu")
    visibility = {}
    for joint in joints.tolist():
        first = FIRST_JOINT + 3 * joint
        turned = rest + _TRIAL_DEGREES * np.eye(3, rig.pose_length, first)
        motion = np.square(skin(rig, turned, device="cpu") - vertices).sum(axis=(1, 2))
        bends = np.argsort(motion, kind="stable")[1:]  # the least is the twist
        change = score(rig, turned[bends], image, camera, tau=np.inf, device="cpu").cost
        visibility[tuple((first + bends).tolist())] = change.sum()
    # What the camera cannot see, such as a leg under the body, would only drift.
    clearest = sorted(visibility, key=visibility.__getitem__, reverse=True)[:_DEFAULT_JOINTS]
    chosen = [pair for pair in clearest if visibility[pair] > _FAINTEST * visibility[clearest[0]]]
    return sorted(entry for pair in chosen for entry in pair)
