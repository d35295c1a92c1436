"""Cut a video into overlapping segments, and join their tracks into one."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import HostArray
from gpukernels.pose.foreground import Clip
from gpukernels.pose.rig import YAW
from gpukernels.pose.settings import TrackSettings
from gpukernels.pose.tracker import CLEAR_GAIN, Fits, Tracker, TrackStatus

Columns = TypeVar("Columns", Fits, Clip)


@dataclass(frozen=True)
class Segments:
    """The segments of a video. They depend on its length and the settings alone."""

    n_frames: int
    settings: TrackSettings

    def __len__(self) -> int:
        return ceil_div(self.n_frames, self.settings.segment)

    def frames(self, segment: int) -> range:
        """What a segment tracks: its lead-in, then its own frames."""
        start, length = segment * self.settings.segment, self.settings.segment
        return range(start - self.lead_in(segment), min(start + length, self.n_frames))

    def lead_in(self, segment: int) -> int:
        """How many of its frames belong to the segment before."""
        return self.settings.overlap if segment else 0


@dataclass
class Joiner:
    """Takes the tracks of segments in order, and gives out final ones, a segment behind.

    Attributes
    ----------
    read
        Gives height frames by number, for the rare segment that must be tracked again.
    waiting
        The track of the next segment to be given out.
    held
        The last tracked pose given out, or NaN.
    """

    tracker: Tracker
    segments: Segments
    read: Callable[[range], Iterable[HostArray]]
    waiting: Fits
    held: HostArray

    def release(self, segment: int, following: Fits | None) -> Fits:
        """The final track of `segment`'s own frames, given the next one's if there is one."""
        fits = self.waiting
        if following is not None:
            fits, self.waiting = self._reconciled(segment, fits, following)
        fits = fits.take(slice(self.segments.lead_in(segment), None))
        poses = np.vstack([self.held, fits.pose])
        known = np.isfinite(poses[:, YAW])
        yaw = poses[known, YAW]
        poses[known, YAW] = yaw - 360 * np.cumsum(np.rint(np.diff(yaw, prepend=yaw[:1]) / 360))
        poses = poses[np.maximum.accumulate(np.arange(len(poses)) * known)]
        self.held = poses[-1]
        return fits._replace(pose=poses[1:])

    def _reconciled(self, segment: int, earlier: Fits, later: Fits) -> tuple[Fits, Fits]:
        """If the two face opposite ways in their overlap, track one again from the other."""
        overlap = self.segments.settings.overlap
        tail, head = earlier.take(slice(-overlap, None)), later.take(slice(overlap))
        both = np.flatnonzero(np.maximum(tail.status, head.status) == TrackStatus.TRACKED)
        turns = np.radians(tail.pose[both, YAW] - head.pose[both, YAW])
        if not len(both) or np.cos(turns[-1]) >= 0:
            return earlier, later
        if np.mean(tail.misfit[both] - head.misfit[both]) > CLEAR_GAIN:
            return self._again(segment, earlier, head.pose[both[-1]], -1), later
        return earlier, self._again(segment + 1, later, tail.pose[both[0]], 1)

    def _again(self, segment: int, first_try: Fits, start: HostArray, direction: int) -> Fits:
        frames, order = self.segments.frames(segment), slice(None, None, direction)
        clip = self.tracker.finder.cut(self.read(frames), len(frames)).take(order)
        fits = self.tracker.follow([clip], [frames[order]], start)[0].take(order)
        return fits._replace(evaluations=fits.evaluations + first_try.evaluations)


def concatenate(pieces: Sequence[Columns]) -> Columns:
    """One track or clip from consecutive ones."""
    return type(pieces[0])(*map(np.concatenate, zip(*pieces, strict=True)))
