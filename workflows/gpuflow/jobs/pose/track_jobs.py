"""The stages from sightings to fits: the animal's build, its head's end, and the segments."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpuflow.errors import as_input_errors
from gpuflow.io.result import ResultStore
from gpuflow.io.source import COPIES_IN_CODECS, Source, Stamp
from gpuflow.jobs.pose.scene import SECONDS_PER_FACE
from gpuflow.jobs.pose.sighting import Sightings
from gpuflow.runtime import Context, Load, MapJob, Memory, Output, Setting
from gpukernels._arithmetic import ceil_div
from gpukernels.device import Backend
from gpukernels.device.arrays import HostArray
from gpukernels.device.threads import default_threads
from gpukernels.pose import HeightCamera
from gpukernels.pose.calibration import N_FRAMES, calibrate, calibration_frames
from gpukernels.pose.clips import Clip, clip_bytes, concatenate, fits_bytes, take
from gpukernels.pose.heading import (
    DECIDING_BYTES_PER_FRAME,
    Outlines,
    Votes,
    decide,
    probe_stride,
    probed_frames,
    vote,
)
from gpukernels.pose.priors import Body, Priors
from gpukernels.pose.segments import Segments
from gpukernels.pose.settings import Freedom
from gpukernels.pose.tracker import SEARCHES_AT_ONCE, Tracker, searching_bytes

#: Of the arrays that hold a number or two for each frame.
FRAMES_PER_CHUNK = 4096
_FRAMES_PER_VOTING_STEP = 256
_CPU_SEGMENTS = 8
# One batch is tracked while the next is read.
_BATCHES_OF_WINDOWS = 2
# Windows are decoded a few chunks at a time, besides the clip that they go into.
_WINDOWS_IN_CODECS = 128
# In whole searches: both ways round at half the effort, then three refinements.
_SEARCHES_PER_CALIBRATION = 4
_COPIES_IN_CALIBRATION = 8
# At 30 frames a second, 9.7 hours and 2.4 more on either side.
_FRAMES_PER_PATH, _FRAMES_AROUND_A_PATH = 1 << 20, 1 << 18


@dataclass(frozen=True)
class Recording:
    """What all these stages work from.

    Attributes
    ----------
    times
        Of the frames in seconds, or None if they come at `frame_rate`.
    """

    sightings: Sightings
    freedom: Freedom
    times: HostArray | None
    frame_rate: float

    @property
    def window(self) -> HeightCamera:
        """The camera that sees just a window."""
        return HeightCamera((self.sightings.side,) * 2, self.sightings.pixel_size)

    def numbers(self, frames: slice) -> HostArray:
        """Those of some frames."""
        return np.arange(*frames.indices(self.sightings.n_frames))

    def time(self, frames: slice) -> HostArray:
        """In seconds."""
        return self.numbers(frames) / self.frame_rate if self.times is None else self.times[frames]

    def read(self, name: str, frames: slice) -> HostArray:
        """One of the sightings' arrays."""
        return self.sightings.store.read(name, (frames,))

    def outlines(self, frames: slice) -> Outlines:
        """Without their windows."""
        seen = {name: self.read(name, frames) for name in ("found", "centre", "axis", "elongation")}
        return Outlines(**seen, time=self.time(frames))

    def clip(self, frames: slice, heading: HostArray) -> Clip:
        """Some frames, with these headings."""
        seen = {
            name: self.read(name, frames)
            for name in ("window", "offset", "centre", "elongation", "height")
        }
        return Clip(**seen, heading=heading, number=self.numbers(frames), time=self.time(frames))


class Stage(MapJob):
    """A job that reads sightings and no frames."""

    def __init__(self, source: Source, recording: Recording, body: Body | None = None) -> None:
        self.source, self.recording, self.body = source, recording, body
        self.rig, self.settings = recording.freedom.rig, recording.freedom.settings
        self.n_frames = source.shape[0]

    def parameters(self) -> dict[str, Any]:
        """The workflow's own, and the stages before, decide everything."""
        return {}

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        """The stages that find the animal watch the input."""
        return ()

    def cpu_seconds(self) -> float:
        return 0.0

    def column(
        self, name: str, dtype: str, chunk_frames: int = FRAMES_PER_CHUNK, **more: Any
    ) -> Output:
        """An array along the frames."""
        return Output.per_frame(
            name, dtype, self.n_frames, min(chunk_frames, self.n_frames), **more
        )

    def priors(self) -> Priors:
        """Those of the body."""
        assert self.body is not None
        return Priors(self.recording.freedom, self.body, self.recording.sightings.pixel_size)

    def _tracker(self, context: Context) -> Tracker:
        return Tracker(self.priors(), self.recording.window, context.backend, context.threads)

    def _search_seconds(self) -> float:
        n_poses = self.settings.population * self.settings.generations
        return n_poses * len(self.rig.faces) * SECONDS_PER_FACE

    def _memory(self, setting: Setting, n_searches: int, n_windows: int, **others: int) -> Memory:
        freedom, window = self.recording.freedom, self.recording.window
        searching = searching_bytes(freedom, window, n_searches, setting.backend, setting.threads)
        n_windows += COPIES_IN_CODECS * min(_WINDOWS_IN_CODECS, self.n_frames)
        host = {"windows": clip_bytes(n_windows, window.shape[0]), "searching": searching, **others}
        return Memory(host, {"searching": searching} if setting.backend == "gpu" else {})


class BodyJob(Stage):
    """Fits the animal's build on a few frames."""

    name = "fit the body"
    item = "fits"
    n_steps = 1

    def __init__(
        self, source: Source, recording: Recording, scale: HostArray | None, stretch: bool
    ) -> None:
        super().__init__(source, recording)
        self._scale, self._stretch = scale, stretch

    def cpu_seconds(self) -> float:
        return _SEARCHES_PER_CALIBRATION * min(N_FRAMES, self.n_frames) * self._search_seconds()

    def outputs(self) -> Sequence[Output]:
        return [Output(name, ("axis",), (3,), "float64", (3,)) for name in Body._fields]

    def memory(self, parts: range, setting: Setting) -> Memory:
        n = min(N_FRAMES, self.n_frames)
        return self._memory(setting, 2 * n, _COPIES_IN_CALIBRATION * n, frames=9 * self.n_frames)

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        def fit(steps: range, batch: None) -> None:
            seen = self.recording
            numbers = calibration_frames(seen.read("found", slice(None))).tolist()
            spans = [slice(at, at + 1) for at in numbers] or [slice(0, 0)]
            frames = concatenate([seen.clip(span, seen.read("axis", span)) for span in spans])
            known = seen.window, seen.sightings.area, self._scale, self._stretch
            with as_input_errors():
                body = calibrate(seen.freedom, frames, *known, context.backend, context.threads)
            for name, values in body._asdict().items():
                context.result.write(name, (slice(0, 3),), np.full(3, values))

        return fit

    @staticmethod
    def result(store: ResultStore) -> Body:
        """What it has stored."""
        scale, shape, spread, size, mismatch = map(store.read, Body._fields)
        return Body(scale, shape, spread, float(size[0]), float(mismatch[0]))


class VoteJob(Stage):
    """Fits some frames both ways round, and looks for their tails."""

    name = "try both ends"
    item = "chunks"
    fills_batches = True

    def __init__(self, source: Source, recording: Recording, body: Body) -> None:
        super().__init__(source, recording, body)
        self.n_steps = ceil_div(self.n_frames, _FRAMES_PER_VOTING_STEP)
        self._stride = probe_stride(self.n_frames)

    def cpu_seconds(self) -> float:
        return self.n_frames / self._stride * self._search_seconds()

    def outputs(self) -> Sequence[Output]:
        return [self.column(name, "float64", _FRAMES_PER_VOTING_STEP) for name in Votes._fields]

    def batch_steps(self, parts: range, backend: Backend) -> int:
        """Enough frames to fill a GPU."""
        return (
            SEARCHES_AT_ONCE * self._stride // _FRAMES_PER_VOTING_STEP or 1
            if backend == "gpu"
            else 1
        )

    def memory(self, parts: range, setting: Setting) -> Memory:
        """At worst the animal comes and goes, and every frame votes."""
        n = min(setting.batch_steps * _FRAMES_PER_VOTING_STEP, self.n_frames)
        searches = 2 * min(n, self._at_once(setting.backend, setting.threads))
        return self._memory(setting, searches, 2 * _BATCHES_OF_WINDOWS * n)

    def reader(self, parts: range, context: Context) -> Callable[[range], Clip]:
        return lambda steps: concatenate([self._voters(step) for step in steps])

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        seen, at_once = self.recording.sightings, self._at_once(context.backend, context.threads)
        ask = partial(vote, self._tracker(context), pixel_size=seen.pixel_size, length=seen.length)

        def collect(steps: range, voters: Clip) -> None:
            frames = self._frames(steps)
            votes = np.full((len(Votes._fields), frames.stop - frames.start), np.nan)
            for start in range(0, len(voters.number), at_once):
                some = take(voters, slice(start, start + at_once))
                votes[:, some.number - frames.start] = ask(some)
            for name, values in zip(Votes._fields, votes, strict=True):
                context.result.write(name, (frames,), values)

        return collect

    @staticmethod
    def _at_once(backend: Backend, threads: int) -> int:
        return SEARCHES_AT_ONCE if backend == "gpu" else 4 * threads

    def _frames(self, steps: range) -> slice:
        stop = min(steps.stop * _FRAMES_PER_VOTING_STEP, self.n_frames)
        return slice(steps.start * _FRAMES_PER_VOTING_STEP, stop)

    def _voters(self, step: int) -> Clip:
        seen, own = self.recording, self._frames(range(step, step + 1))
        with_last = slice(max(0, own.start - 1), own.stop)
        outlines, lead = seen.outlines(with_last), own.start - with_last.start
        numbers = seen.numbers(with_last)
        probed = probed_frames(outlines, numbers, self.n_frames, seen.sightings.length)
        return take(seen.clip(own, outlines.axis[lead:]), probed[lead:])


class PathStage(Stage):
    """Sees a whole recording at once. One of many hours goes in long pieces that overlap."""

    item = "paths"
    uses_gpu = False

    def __init__(self, source: Source, recording: Recording, body: Body | None = None) -> None:
        super().__init__(source, recording, body)
        self.n_steps = ceil_div(self.n_frames, _FRAMES_PER_PATH)

    @abstractmethod
    def along(self, frames: slice, result: ResultStore) -> Mapping[str, HostArray]:
        """The outputs for these frames."""

    def memory(self, parts: range, setting: Setting) -> Memory:
        n = min(self.n_frames, _FRAMES_PER_PATH + 2 * _FRAMES_AROUND_A_PATH)
        return Memory({"outlines": DECIDING_BYTES_PER_FRAME * n})

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        def store(steps: range, batch: None) -> None:
            start = steps.start * _FRAMES_PER_PATH
            stop = min(steps.stop * _FRAMES_PER_PATH, self.n_frames)
            first = max(0, start - _FRAMES_AROUND_A_PATH)
            seen = slice(first, min(stop + _FRAMES_AROUND_A_PATH, self.n_frames))
            for name, values in self.along(seen, context.result).items():
                context.result.write(
                    name, (slice(start, stop),), values[start - first : stop - first]
                )

        return store


class HeadingJob(PathStage):
    """Decides which end is the head."""

    name = "tell head from tail"

    def __init__(
        self, source: Source, recording: Recording, body: Body, votes: ResultStore
    ) -> None:
        super().__init__(source, recording, body)
        self._votes, self._body = votes, body

    def outputs(self) -> Sequence[Output]:
        numbers = [self.column(name, "float64") for name in ("heading", "confidence")]
        return [*numbers, self.column("backwards", "bool")]

    def along(self, frames: slice, result: ResultStore) -> Mapping[str, HostArray]:
        votes = Votes(*(self._votes.read(name, (frames,)) for name in Votes._fields))
        seen = self.recording
        return decide(seen.outlines(frames), votes, seen.sightings.length, self._body)._asdict()


class SegmentsJob(Stage):
    """Tracks each segment from a cold start, and saves it as a piece."""

    name = "track segments"
    fills_batches = True

    def __init__(
        self, source: Source, recording: Recording, body: Body, headings: ResultStore
    ) -> None:
        super().__init__(source, recording, body)
        self._headings, self.segments = headings, Segments(self.n_frames, self.settings)
        self.n_steps = len(self.segments)

    def cpu_seconds(self) -> float:
        """A search a frame."""
        return self.n_frames * self._search_seconds()

    def load(self, parts: range, steps: range) -> Load:
        """Lead-ins are not counted."""
        own = self.segments.own_frames(steps)
        return Load(max(0, own.stop - own.start), 0)

    def batch_steps(self, parts: range, backend: Backend) -> int:
        """The segments of a batch advance together. A core needs just one."""
        return SEARCHES_AT_ONCE if backend == "gpu" else min(default_threads(), _CPU_SEGMENTS)

    def memory(self, parts: range, setting: Setting) -> Memory:
        length = setting.batch_steps * (self.settings.segment + self.settings.overlap)
        n = min(length, self.n_frames)
        fits = fits_bytes(length, self.rig.pose_length)
        return self._memory(setting, setting.batch_steps, _BATCHES_OF_WINDOWS * n, fits=fits)

    def reader(self, parts: range, context: Context) -> Callable[[range], Clip]:
        def read(steps: range) -> Clip:
            frames = self.segments.frames(steps)
            return self.recording.clip(frames, self._headings.read("heading", (frames,)))

        return read

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        tracker = self._tracker(context)

        def follow(steps: range, clip: Clip) -> None:
            for step, fits in zip(steps, self.segments.follow(tracker, clip, steps), strict=True):
                context.result.pieces.save(str(step), fits._asdict())

        return follow
