"""Cut a video into segments that are tracked side by side."""

from dataclasses import dataclass

from gpukernels._arithmetic import ceil_div
from gpukernels.pose.clips import Clip, Fits, take
from gpukernels.pose.settings import TrackSettings
from gpukernels.pose.tracker import Tracker


@dataclass(frozen=True)
class Segments:
    """The segments of a video. They depend on its length and the settings alone."""

    n_frames: int
    settings: TrackSettings

    def __len__(self) -> int:
        return ceil_div(self.n_frames, self.settings.segment)

    def own_frames(self, segments: range) -> slice:
        """The frames whose fits some consecutive segments give."""
        length = self.settings.segment
        return slice(segments.start * length, min(segments.stop * length, self.n_frames))

    def frames(self, segments: range) -> slice:
        """What they track: a lead-in, then their own frames."""
        own = self.own_frames(segments)
        return slice(max(0, own.start - self.settings.overlap), own.stop)

    def follow(self, tracker: Tracker, clip: Clip, segments: range) -> list[Fits]:
        """The fits of each segment's own frames. `clip` holds at least their `frames`."""
        first = int(clip.number[0])
        spans = [self.frames(range(at, at + 1)) for at in segments]
        tracks = tracker.follow(clip, [slice(s.start - first, s.stop - first) for s in spans])
        lead_ins = (self.settings.overlap if at else 0 for at in segments)
        return [take(fits, slice(n, None)) for fits, n in zip(tracks, lead_ins, strict=True)]
