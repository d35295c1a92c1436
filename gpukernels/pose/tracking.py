"""Track a video that is in memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpukernels._checks import real_array
from gpukernels.device import Device
from gpukernels.device.arrays import HostArray, to_host
from gpukernels.pose.cameras import HeightCamera
from gpukernels.pose.engines import spans
from gpukernels.pose.foreground import Finder, find_blob, silhouette
from gpukernels.pose.rendering import forward_kinematics
from gpukernels.pose.rig import SCALE, Rig, model_of
from gpukernels.pose.segments import Joiner, Segments, concatenate
from gpukernels.pose.settings import Freedom, TrackSettings
from gpukernels.pose.tracker import Tracker

_SCALE_FRAMES = 15
_CLIP_BYTES = 512 << 20


class Track(NamedTuple):
    """One row for each frame.

    Attributes
    ----------
    pose, joints
        (frames, 9 + 3J) with the yaw unwrapped, and (frames, J, 3). A frame that was not tracked
        holds the last that was; before the first, they are NaN.
    cost
        Of the best fit, over a window of one and a half body lengths. NaN in an empty frame.
    misfit
        The share of the animal's pixels' cost that the fit leaves. Noise sets its lower bound.
    status
        A `TrackStatus`.
    evaluations
        The poses scored, which is more where the tracker started afresh.
    """

    pose: HostArray
    joints: HostArray
    cost: HostArray
    misfit: HostArray
    status: HostArray
    evaluations: HostArray


def track(
    rig: Rig,
    frames: ArrayLike,
    camera: HeightCamera,
    *,
    scale: ArrayLike | None = None,
    settings: TrackSettings | None = None,
    device: Device = "auto",
    threads: int | None = None,
) -> Track:
    """Fit a rig to each frame of a video of one animal, starting from no known pose.

    Parameters
    ----------
    rig, camera
        The model, and what sees it.
    frames
        (frames, rows, cols) heights above the floor, with NaN where missing. The arena may be of
        any size. The animal is found on the host, so results are NumPy arrays.
    scale
        One factor or three. By default it comes from `fit_scale`.
    settings
        What to fit, and how hard to try.
    device, threads
        As for `forward_kinematics`.

    Returns
    -------
    Track
        The pose, joints, cost and status of each frame.

    Examples
    --------
    >>> from gpukernels.pose import make_rodent, render
    >>> rig, camera = make_rodent(), HeightCamera((64, 64), pixel_size=2.0)
    >>> poses = np.tile(rig.rest_pose(), (3, 1))
    >>> poses[:, rig.parameter_index("rz")] = 100, 105, 110
    >>> found = track(rig, render(rig, poses, camera), camera, scale=1, device="cpu")
    >>> bool(np.abs(found.joints - forward_kinematics(rig, poses).joints).max() < 1)
    True
    """
    video, settings = _checked_video(rig, frames, camera), settings or TrackSettings()
    freedom, segments = Freedom(rig, settings), Segments(len(video), settings)
    if scale is None:
        scale = fit_scale(rig, video, camera, settings=settings, device=device, threads=threads)
    finder = Finder(freedom, camera, scale)
    tracker = Tracker(finder, device, threads)

    def read(which: range) -> Iterator[HostArray]:
        return (np.asarray(video[frame], np.float32) for frame in which)

    tracks = []
    clip_bytes = finder.clip_bytes(settings.segment + settings.overlap)
    for batch in spans(max(1, len(segments)), clip_bytes, _CLIP_BYTES):
        ranges = [segments.frames(segment) for segment in range(batch.start, batch.stop)]
        tracks += tracker.follow([finder.cut(read(r), len(r)) for r in ranges], ranges)
    joiner = Joiner(tracker, segments, read, tracks[0], np.full(rig.pose_length, np.nan))
    pose, *rest = concatenate([joiner.release(*pair) for pair in enumerate([*tracks[1:], None])])
    return Track(pose, forward_kinematics(rig, pose, device=device).joints.copy(), *rest)


def fit_scale(
    rig: Rig,
    frames: ArrayLike,
    camera: HeightCamera,
    *,
    stretch: bool = False,
    settings: TrackSettings | None = None,
    device: Device = "auto",
    threads: int | None = None,
) -> HostArray:
    """The three scale factors that fit the animal: the median over up to 15 evenly spaced frames.

    They are equal unless `stretch` is set. The rest is as for `track`.
    """
    video, settings = _checked_video(rig, frames, camera), settings or TrackSettings()
    sample = [np.asarray(video[frame], np.float32) for frame in sample_frames(len(video))]
    return estimate_scale(Freedom(rig, settings), sample, camera, stretch, device, threads)


def estimate_scale(
    freedom: Freedom,
    frames: Sequence[HostArray],
    camera: HeightCamera,
    stretch: bool,
    device: Device,
    threads: int | None,
) -> HostArray:
    """The median scale over unrelated `frames`: first from areas, then fitted with the pose."""
    min_height, fitted = freedom.settings.min_height, np.empty((0, 3))
    blobs = [find_blob(frame, min_height) for frame in frames]
    areas = np.array([blob.area * camera.pixel_size**2 for blob in blobs if blob])
    if len(areas):
        # Specks in frames without the animal must not drag the median down.
        area = np.median(areas[areas > np.quantile(areas, 0.8) / 3])
        finder = Finder(
            freedom, camera, np.sqrt(area / silhouette(freedom.rig, freedom.base)[1].area)
        )
        axes = range(SCALE.start, SCALE.stop)
        tracker = Tracker(finder, device, threads, [[axis] for axis in axes] if stretch else [axes])
        # Each frame twice: a cold start, then a refinement.
        clips = [finder.cut([frame] * 2, 2) for frame in frames]
        results = tracker.follow(clips, [range(2 * i, 2 * i + 2) for i in range(len(clips))])
        fitted = np.array([fits.pose[-1, SCALE] for fits in results])
    if not np.isfinite(fitted).any():
        raise ValueError(
            f"The rig fits nothing above {min_height:g} mm in {len(frames)} sampled frames; check "
            "the floor, the unit and the pixel size, or give the scale."
        )
    return np.asarray(np.nanmedian(fitted, axis=0))


def sample_frames(n_frames: int) -> list[int]:
    """The frames that the scale is fitted on."""
    return [int(at) for at in np.linspace(0, n_frames - 1, min(n_frames, _SCALE_FRAMES)).round()]


def _checked_video(rig: Rig, frames: ArrayLike, camera: HeightCamera) -> HostArray:
    model_of(rig)
    if not isinstance(camera, HeightCamera):
        raise TypeError(f"Tracking needs a HeightCamera, not {type(camera).__name__}.")
    video = to_host(real_array("frames", frames))
    if video.shape[1:] != camera.shape:
        raise ValueError(
            f"frames has shape {video.shape}, but must be a stack of the camera's {camera.shape}."
        )
    return video
