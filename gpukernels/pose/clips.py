"""Frames as the tracker takes them: a window about the animal, and what its outline says."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.pose.sighting import Sighted

#: Steps are given for this many frames a second, which is also assumed where times are unknown.
USUAL_RATE = 30.0


class Clip(NamedTuple):
    """Some frames. Lengths are in mm.

    Attributes
    ----------
    window, offset
        (frames, side, side) heights of the animal alone, and (frames, 2) the window's centre.
    centre, elongation, height
        Of the outline.
    heading
        Degrees from +x to the head's end of the outline's long axis. NaN without an animal.
    number, time
        In the recording, and in seconds.
    """

    window: HostArray
    offset: HostArray
    centre: HostArray
    elongation: HostArray
    height: HostArray
    heading: HostArray
    number: HostArray
    time: HostArray


class Fits(NamedTuple):
    """The outcome for each frame of a clip. The pose is NaN unless it fits.

    Attributes
    ----------
    top
        The greatest height of the fitted body.
    """

    pose: HostArray
    cost: HostArray
    misfit: HostArray
    iou: HostArray
    top: HostArray
    status: HostArray
    evaluations: HostArray


Columns = TypeVar("Columns", Clip, Fits)


def clip_of(sighted: Sighted, heading: HostArray, numbers: HostArray, time: HostArray) -> Clip:
    """Sighted frames, with these headings."""
    outline = sighted.centre, sighted.elongation, sighted.height
    return Clip(sighted.window, sighted.offset, *outline, heading, numbers, time)


def take(columns: Columns, rows: slice | HostArray) -> Columns:
    """Some of the frames."""
    return type(columns)(*(column[rows] for column in columns))


def concatenate(pieces: Sequence[Columns]) -> Columns:
    """One track or clip from consecutive ones."""
    return type(pieces[0])(*map(np.concatenate, zip(*pieces, strict=True)))


def clip_bytes(n_frames: int, side: int) -> int:
    """The size of a `Clip`."""
    return n_frames * (4 * side * side + 8 * (len(Clip._fields) + 1))


def fits_bytes(n_frames: int, pose_length: int) -> int:
    """The size of `Fits`."""
    return n_frames * 8 * (pose_length + len(Fits._fields) - 1)


def on_floor(points: HostArray) -> HostArray:
    """(..., 2 or more) points as x + iy."""
    return np.asarray(points[..., 0] + 1j * points[..., 1])


def wrapped(degrees: HostArray, period: float = 360.0) -> HostArray:
    """The same angles, within half a period of 0."""
    return np.asarray(degrees - period * np.rint(degrees / period))
