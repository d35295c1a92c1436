"""From fits to a track: check each step, fill the gaps, and measure the body."""

from typing import NamedTuple

import numpy as np

from gpukernels.device import Device
from gpukernels.device.arrays import HostArray
from gpukernels.pose.clips import USUAL_RATE, Fits, on_floor, wrapped
from gpukernels.pose.heading import are_leaps
from gpukernels.pose.priors import Priors
from gpukernels.pose.rendering import forward_kinematics, skin
from gpukernels.pose.rig import SCALE, YAW, Rig
from gpukernels.pose.rodent import rodent_keypoints
from gpukernels.pose.tracker import TrackStatus

#: Rows and columns of a crop.
CROP_SIDE = 80
_SHARPEST_TURN = 120.0  # degrees in 1/30 s
# An animal rears if the line from its rump to its nose climbs by so many degrees, and it stands so
# many times as high as usual.
_REARING_DEGREES, _REARING_HEIGHT = 25.0, 1.2


class Evidence(NamedTuple):
    """What is known of frames besides their fits: of the outline, and from `decide`."""

    centre: HostArray
    area: HostArray
    heading: HostArray
    confidence: HostArray
    time: HostArray


class Finisher:
    """Takes a recording's fits in order. How they are cut into calls changes nothing.

    Attributes
    ----------
    state
        All that it remembers: the last tracked pose, and where, facing how and when the last fit
        was. It is NaN at first.
    """

    def __init__(self, priors: Priors, device: Device, threads: int | None) -> None:
        self._priors, self._rig = priors, priors.freedom.rig
        self._device: Device = device
        self._threads = threads
        self._ends = _some_vertices(self._rig, priors.anatomy.ends)
        self._keypoints = rodent_keypoints(self._rig)
        self.state = {
            "held": np.full(self._rig.pose_length, np.nan),
            "centre": np.full((1, 2), np.nan),
            "heading": np.full(1, np.nan),
            "time": np.full(1, np.nan),
        }

    def add(self, fits: Fits, evidence: Evidence) -> dict[str, HostArray]:
        """The arrays of the next frames, by name. Measures are NaN unless a frame is tracked."""
        rump, nose = self._skinned(self._ends, fits.pose).astype(np.float64).swapaxes(0, 1)
        along = on_floor(nose - rump)
        # Rounded, since NumPy's last bit may depend on an element's place in its array.
        heading = np.degrees(np.angle(along)).round(4)
        status = self._checked(fits.status, evidence, heading)
        is_tracked = status == TrackStatus.TRACKED
        pose = self._held(fits.pose, is_tracked)

        anatomy, base = self._priors.anatomy, self._priors.base
        stretch = pose[:, SCALE] / base[SCALE]
        climbs = (nose - rump)[:, 2] > np.tan(np.radians(_REARING_DEGREES)) * np.abs(along)
        is_high = fits.top > _REARING_HEIGHT * (anatomy.top - anatomy.bottom)
        # The decision was for the outline's axis, which a round body need not lie along.
        agreement = np.clip(2 - np.abs(wrapped(heading - evidence.heading)) / 45, 0, 1)
        measures = {
            "centre": evidence.centre,
            "heading": heading,
            "confidence": evidence.confidence * agreement,
            "length": anatomy.length * stretch[:, anatomy.lengthwise],
            "width": anatomy.width * stretch[:, 1 - anatomy.lengthwise],
            "height": fits.top,
            "area": evidence.area,
        }
        if self._keypoints is not None:
            measures["keypoints"] = self._skinned(self._keypoints, pose)
        skeleton = forward_kinematics(self._rig, pose, device=self._device, threads=self._threads)
        return {
            **{name: np.where(is_tracked, values.T, np.nan).T for name, values in measures.items()},
            **{name: getattr(fits, name) for name in ("cost", "misfit", "iou", "evaluations")},
            "rearing": is_tracked & climbs & is_high,
            "status": status,
            "pose": pose,
            "joints": skeleton.joints.copy(),
        }

    def _skinned(self, rig: Rig, poses: HostArray) -> HostArray:
        return np.asarray(skin(rig, poses, device=self._device, threads=self._threads))

    def _checked(self, status: HostArray, evidence: Evidence, heading: HostArray) -> HostArray:
        """Mark the fits that no animal could have reached from the fit before."""
        fitted = np.flatnonzero(status == TrackStatus.TRACKED)
        new = {"centre": evidence.centre, "heading": heading, "time": evidence.time}
        path = {name: np.concatenate([self.state[name], new[name][fitted]]) for name in new}
        self.state |= {name: values[-1:].copy() for name, values in path.items()}
        frames = np.maximum(np.diff(path["time"]) * USUAL_RATE, 1)
        spins = np.abs(wrapped(np.diff(path["heading"]))) > _SHARPEST_TURN * frames
        leaps = are_leaps(path["centre"], path["time"], self._priors.anatomy.length)[1:]
        status = status.copy()
        status[fitted[spins | leaps]] = TrackStatus.JUMPED
        return status

    def _held(self, poses: HostArray, is_tracked: HostArray) -> HostArray:
        """With the yaw unwrapped, and the last tracked pose in every other frame."""
        poses = np.vstack([self.state["held"], poses])
        known = np.append(np.isfinite(poses[0, YAW]), is_tracked)
        yaw = poses[known, YAW]
        poses[known, YAW] = yaw - 360 * np.cumsum(np.rint(np.diff(yaw, prepend=yaw[:1]) / 360))
        poses = poses[np.maximum.accumulate(np.arange(len(poses)) * known)]
        self.state["held"] = poses[-1].copy()
        return poses[1:]


def crops(
    windows: HostArray,
    centre: HostArray,
    heading: HostArray,
    pixel_size: float,
    device: Device,
    threads: int | None,
) -> HostArray:
    """(n, 80, 80) uint8 heights in mm about each `centre`, with the nose to the right.

    Centres are in mm from the windows' own. A crop is 0 where the heading is NaN.
    """
    from gpukernels.sift import warp_batch  # It takes a while to import.

    result = np.zeros((len(windows), CROP_SIDE, CROP_SIDE), np.uint8)
    if not (known := np.isfinite(heading)).any():
        return result
    # As column + i row, with rows running down.
    turn = np.exp(-1j * np.radians(heading[known])).round(9)
    middle = (windows.shape[1] - 1) / 2 * (1 + 1j) + on_floor(centre[known]).conj() / pixel_size
    corner = middle - turn * (CROP_SIDE - 1) / 2 * (1 + 1j)
    columns = np.column_stack([turn, 1j * turn, corner]).round(6)
    matrices = np.stack([columns.real, columns.imag, np.broadcast_to([0, 0, 1], columns.shape)], 1)

    def turned(images: HostArray) -> HostArray:
        shape = CROP_SIDE, CROP_SIDE
        return np.asarray(warp_batch(images, matrices, shape=shape, device=device, threads=threads))

    # A missing pixel takes its neighbours' height, rather than pulling them down to 0.
    heights, weights = (
        turned(np.nan_to_num(windows[known])),
        turned(np.float32(1) * np.isfinite(windows[known])),
    )
    heights /= np.maximum(weights, np.float32(1e-3))
    result[known] = np.rint(heights, out=heights).clip(0, 255)
    return result


def _some_vertices(rig: Rig, vertices: list[int]) -> Rig:
    own = {
        name: getattr(rig, name)[vertices] for name in ("vertices", "joint_index", "joint_weight")
    }
    return Rig(**rig.arrays() | own | {"faces": np.empty((0, 3), int)})
