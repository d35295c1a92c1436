"""Track a video that is in memory."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpukernels._checks import real_array
from gpukernels.device import Device
from gpukernels.device.arrays import HostArray, to_host
from gpukernels.pose.calibration import calibrate, calibration_frames, sample_frames
from gpukernels.pose.cameras import HeightCamera
from gpukernels.pose.clips import USUAL_RATE, clip_of, concatenate, take
from gpukernels.pose.engines import spans
from gpukernels.pose.heading import Outlines, Votes, decide, probed_frames, vote
from gpukernels.pose.measures import Evidence, Finisher
from gpukernels.pose.priors import Priors
from gpukernels.pose.rig import Rig, model_of
from gpukernels.pose.sample import NoAnimalError
from gpukernels.pose.segments import Segments
from gpukernels.pose.settings import Freedom, TrackSettings, checked_scale
from gpukernels.pose.sighting import sight
from gpukernels.pose.survey import Layout, survey
from gpukernels.pose.tracker import SEARCHES_AT_ONCE, Tracker, blank_fits


class Track(NamedTuple):
    """One row for each frame.

    Attributes
    ----------
    pose, joints
        (frames, 9 + 3J) with the yaw unwrapped, and (frames, J, 3). A frame that was not tracked
        holds the last that was; before the first, they are NaN.
    cost
        Of the best fit, over a window that shows the animal alone. NaN in an empty frame.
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
        (frames, rows, cols) heights above the floor, at 30 a second, with NaN where missing. The
        arena may be of any size. Results are NumPy arrays.
    scale
        One factor or three, about which the body's shape varies. By default it is fitted, and a
        video without an animal raises `ValueError`.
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
    >>> from gpukernels.pose import forward_kinematics, make_rodent, render
    >>> rig, camera = make_rodent(), HeightCamera((64, 64), pixel_size=2.0)
    >>> poses = np.tile(rig.rest_pose(), (3, 1))
    >>> poses[:, rig.parameter_index("rz")] = 100, 105, 110
    >>> found = track(rig, render(rig, poses, camera), camera, scale=1, device="cpu")
    >>> bool(np.abs(found.joints - forward_kinematics(rig, poses).joints).max() < 1)
    True
    """
    video, settings = _checked_video(rig, frames, camera), settings or TrackSettings()
    freedom, given = Freedom(rig, settings), None if scale is None else checked_scale(scale)
    try:
        layout = _layout(freedom, video, camera, given)
    except NoAnimalError:
        if given is None:
            raise
        fits = blank_fits(len(video), rig.pose_length)
        joints = np.full((len(video), rig.n_joints, 3), np.nan, np.float32)
        return Track(fits.pose, joints, fits.cost, fits.misfit, fits.status, fits.evaluations)
    sighted, numbers = sight(layout, video, device=device, threads=threads), np.arange(len(video))
    clip = clip_of(sighted, sighted.axis, numbers, numbers / USUAL_RATE)
    window = HeightCamera((layout.side, layout.side), layout.pixel_size)
    sample = take(clip, calibration_frames(sighted.found))
    body = calibrate(freedom, sample, window, layout.area, given, False, device, threads)
    priors = Priors(freedom, body, layout.pixel_size)
    tracker = Tracker(priors, window, device, threads)

    outlines = Outlines(sighted.found, sighted.centre, sighted.axis, sighted.elongation, clip.time)
    votes = np.full((len(Votes._fields), len(video)), np.nan)
    probed = np.flatnonzero(probed_frames(outlines, numbers, len(video), layout.length))
    for batch in spans(len(probed), 1, SEARCHES_AT_ONCE):
        votes[:, probed[batch]] = vote(
            tracker, take(clip, probed[batch]), window.pixel_size, layout.length
        )
    heading, confidence, _ = decide(outlines, Votes(*votes), layout.length, body)

    clip, segments, tracks = clip._replace(heading=heading), Segments(len(video), settings), []
    for batch in spans(len(segments), 1, SEARCHES_AT_ONCE):
        tracks += segments.follow(tracker, clip, range(batch.start, batch.stop))
    evidence = Evidence(sighted.centre, sighted.area, heading, confidence, clip.time)
    columns = Finisher(priors, device, threads).add(concatenate(tracks), evidence)
    return Track(*(columns[name] for name in Track._fields))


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
    freedom, numbers = Freedom(rig, settings), np.array(sample_frames(len(video)), np.int64)
    layout = _layout(freedom, video, camera, None)
    sighted = sight(layout, video[numbers], device=device, threads=threads)
    sample = take(clip_of(sighted, sighted.axis, numbers, numbers / USUAL_RATE), sighted.found)
    window = HeightCamera((layout.side, layout.side), layout.pixel_size)
    return calibrate(freedom, sample, window, layout.area, None, stretch, device, threads).scale


def _layout(
    freedom: Freedom, video: HostArray, camera: HeightCamera, scale: HostArray | None
) -> Layout:
    if not len(video):
        raise NoAnimalError("There are no frames; give at least one, or the scale.")
    least, length = freedom.settings.min_height, freedom.length_at(scale)
    return survey(video.__getitem__, len(video), camera, min_height=least, length=length).layout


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
