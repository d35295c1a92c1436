"""The stages of tracking: fit the scale, track segments side by side, and join them."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import prod
from typing import Any

import numpy as np

from gpuflow.errors import as_input_errors
from gpuflow.io.pieces import Pieces
from gpuflow.io.source import Source, Stamp
from gpuflow.jobs._digest import digest
from gpuflow.jobs.pose.depth import Conversion, run_length, runs
from gpuflow.jobs.pose.results import pose_coordinates
from gpuflow.jobs.pose.scene import SECONDS_PER_FACE
from gpuflow.runtime import Arrays, Context, Load, MapJob, Memory, Output, Setting, flag_attributes
from gpuflow.runtime.api.feed import Feed
from gpuflow.runtime.api.job import Demand
from gpukernels._arithmetic import ceil_div
from gpukernels.device import Backend
from gpukernels.device.threads import default_threads
from gpukernels.pose import HeightCamera, TrackStatus, forward_kinematics
from gpukernels.pose.engines import scratch_bytes
from gpukernels.pose.foreground import Clip, Finder
from gpukernels.pose.ranking import pose_bytes
from gpukernels.pose.segments import Joiner, Segments, concatenate
from gpukernels.pose.tracker import Fits, Tracker
from gpukernels.pose.tracking import estimate_scale, sample_frames

# A GPU needs thousands of poses in each launch; a core needs one segment.
_GPU_SEGMENTS = 128
_CPU_SEGMENTS = 8
_FRAMES_PER_CHUNK = 4096
_COPIES_WHILE_READING = 4
_FINDING_BYTES_PER_PIXEL = 64


class _Stage(MapJob):
    def __init__(self, source: Source, conversion: Conversion, finder: Finder) -> None:
        self.source, self.conversion, self.finder = source, conversion, finder
        self.rig, self.settings = finder.freedom.rig, finder.freedom.settings
        self.segments = Segments(source.shape[0], self.settings)

    def parameters(self) -> dict[str, Any]:
        """What the client read of the input, or of an earlier stage."""
        return {"floor": digest(self.conversion.floor), "base": digest(self.finder.base)}

    def _search_seconds(self) -> float:
        n_poses = self.settings.population * self.settings.generations
        return n_poses * len(self.rig.faces) * SECONDS_PER_FACE

    def _memory(self, setting: Setting, n_readers: int, n_clips: int, **others: int) -> Memory:
        pixels, window = prod(self.source.shape[1:]), prod(self.finder.window.shape)
        run = run_length(self.source) * pixels * self.source.dtype.itemsize
        n_free, population = len(self.finder.freedom.free) + 3, self.settings.population
        search = population * pose_bytes(self.rig.pose_length) + 8 * n_free * (
            2 * n_free + population
        )
        searching = n_clips * (2 * search + 16 * window)
        searching += scratch_bytes(self.rig, self.finder.window, setting.backend, setting.threads)
        reading = n_readers * (_COPIES_WHILE_READING * run + _FINDING_BYTES_PER_PIXEL * pixels)
        host = {"reading": reading, "searching": searching, **others}
        return Memory(host, {"searching": searching} if setting.backend == "gpu" else {})

    def _clip_bytes(self) -> int:
        """One segment's windows and fits."""
        length = min(self.settings.segment + self.settings.overlap, self.source.shape[0])
        return length * (4 * prod(self.finder.window.shape) + 8 * (self.rig.pose_length + 12))


class ScaleJob(_Stage):
    """Fits the scale on a few frames. `finder`'s own scale only sizes the plan."""

    name = "fit the scale"
    item = "fits"
    n_steps = 1

    def __init__(
        self, source: Source, conversion: Conversion, finder: Finder, stretch: bool
    ) -> None:
        super().__init__(source, conversion, finder)
        self._stretch, self._frames = stretch, sample_frames(source.shape[0])

    def cpu_seconds(self) -> float:
        """Five searches a frame."""
        return 5 * len(self._frames) * self._search_seconds()

    def outputs(self) -> Sequence[Output]:
        """The scale."""
        return [Output("scale", ("axis",), (3,), "float64", (3,))]

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        """The sampled frames'."""
        return (stamp for at in self._frames for stamp in self.source.frame_stamps(at))

    def memory(self, parts: range, setting: Setting) -> Memory:
        """The sampled frames, and windows that are at most as large."""
        frames = 12 * len(self._frames) * prod(self.source.shape[1:])
        return self._memory(setting, 1, len(self._frames), frames=frames)

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        """Fit."""

        def fit(steps: range, batch: None) -> None:
            frames = [self.conversion(self.source.frame(at)) for at in self._frames]
            camera = HeightCamera(frames[0].shape, self.finder.window.pixel_size)
            how = self._stretch, context.backend, context.threads
            with as_input_errors():
                scale = estimate_scale(self.finder.freedom, frames, camera, *how)
            context.result.write("scale", (slice(0, 3),), scale)

        return fit


class SegmentsJob(_Stage):
    """Tracks each segment from a cold start, and saves it as a piece."""

    name = "track segments"

    def __init__(self, source: Source, conversion: Conversion, finder: Finder) -> None:
        super().__init__(source, conversion, finder)
        self.n_steps = len(self.segments)

    def cpu_seconds(self) -> float:
        """A search a frame."""
        return super().cpu_seconds() + self.source.shape[0] * self._search_seconds()

    def outputs(self) -> Sequence[Output]:
        """There are only pieces."""
        return []

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        """The segment's frames'."""
        frames = self.segments.frames(step)
        return self.source.frame_stamps(frames.start, frames.stop)

    def load(self, parts: range, steps: range) -> Load:
        """Lead-ins are not counted."""
        n_frames, length = self.source.shape[0], self.settings.segment
        own = len(range(n_frames)[steps.start * length : steps.stop * length])
        return Load(own, own * (self.source.nbytes // n_frames))

    def batch_steps(self, parts: range, backend: Backend) -> int:
        """The segments of a batch advance together."""
        return _GPU_SEGMENTS if backend == "gpu" else min(default_threads(), _CPU_SEGMENTS)

    def memory(self, parts: range, setting: Setting) -> Memory:
        """Frames stream through, and only their windows stay."""
        windows = 3 * setting.batch_steps * self._clip_bytes()
        return self._memory(setting, setting.threads, setting.batch_steps, windows=windows)

    def frame_demand(self, parts: range, setting: Setting) -> Demand:
        """A run of frames for each thread."""
        return Demand((run_length(self.source), *self.source.shape[1:]), setting.threads)

    def reader(self, parts: range, context: Context) -> Callable[[range], list[Clip]]:
        """Decode chunks and find the animal in them, side by side."""
        feed = Feed(self.source, self.frame_demand(parts, context), context)
        pool = ThreadPoolExecutor(context.threads if self.source.parallel else 1, "gpuflow-find")
        context.resources.enter_context(pool)

        def cut(frames: range) -> Clip:
            converted = self.conversion.stream(self.source, frames, feed.fetch)
            return self.finder.cut(converted, len(frames))

        def read(steps: range) -> list[Clip]:
            spans = [self.segments.frames(step) for step in steps]
            first = spans[0].start
            whole = concatenate(
                list(pool.map(cut, runs(self.source, range(first, spans[-1].stop))))
            )
            return [whole.take(slice(span.start - first, span.stop - first)) for span in spans]

        return read

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        """Track."""
        tracker = Tracker(self.finder, context.backend, context.threads)

        def follow(steps: range, clips: list[Clip]) -> None:
            tracks = tracker.follow(clips, [self.segments.frames(step) for step in steps])
            for step, fits in zip(steps, tracks, strict=True):
                context.result.pieces.save(str(step), fits._asdict())

        return follow


class JoinJob(_Stage):
    """Goes through the segments in order, a chunk of the result at a time."""

    name = "join segments"
    item = "chunks"
    sequential = True

    def __init__(
        self, source: Source, conversion: Conversion, finder: Finder, pieces: Pieces
    ) -> None:
        super().__init__(source, conversion, finder)
        self.pieces = pieces
        self.step_segments = max(1, _FRAMES_PER_CHUNK // self.settings.segment)
        self.n_steps = ceil_div(len(self.segments), self.step_segments)

    def cpu_seconds(self) -> float:
        """Copying is cheap."""
        return 0.0

    def outputs(self) -> Sequence[Output]:
        """The track."""
        n_frames, rig = self.source.shape[0], self.rig
        chunk = min(self.step_segments * self.settings.segment, n_frames)

        def per_frame(name: str, dtype: str, attrs: dict[str, Any], **axes: int) -> Output:
            shape, chunks = (n_frames, *axes.values()), (chunk, *axes.values())
            return Output(name, ("frame", *axes), shape, dtype, chunks, attrs)

        return [
            *pose_coordinates(rig, n_frames),
            per_frame(
                "pose",
                "float64",
                {"long_name": "mm, degrees and factors"},
                parameter=rig.pose_length,
            ),
            per_frame("joints", "float32", {"units": "mm"}, joint=rig.n_joints, axis=3),
            per_frame("cost", "float64", {"units": "mm", "long_name": "sum of clipped errors"}),
            per_frame("misfit", "float64", {"long_name": "share of the animal left unexplained"}),
            per_frame("status", "uint8", flag_attributes(TrackStatus)),
            per_frame("evaluations", "int64", {"long_name": "poses scored"}),
        ]

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        """The frames that may be tracked again."""
        length = self.step_segments * self.settings.segment
        stop = min((step + 1) * length + self.settings.segment, self.source.shape[0])
        return self.source.frame_stamps(step * length, stop)

    def memory(self, parts: range, setting: Setting) -> Memory:
        """A chunk with its copies, and one segment to track again."""
        n_frames = min(self.step_segments * self.settings.segment, self.source.shape[0])
        track = 4 * n_frames * pose_bytes(self.rig.pose_length)
        needs = self._memory(setting, 1, 1, windows=self._clip_bytes(), track=track)
        return Memory(needs.host, {**needs.gpu, "track": track} if needs.gpu else {})

    def start(self, parts: range, context: Context) -> "_Joining":
        """Carry on from a checkpoint if there is one."""
        return _Joining(self, context)

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        """The accumulator, without its snapshots."""
        return self.start(parts, context).add


class _Joining:
    def __init__(self, job: JoinJob, context: Context) -> None:
        self._job, self._context = job, context
        state = dict(context.saved[0]) if context.saved else job.pieces.load("0")
        held = state.pop("held", np.full(job.rig.pose_length, np.nan))
        tracker = Tracker(job.finder, context.backend, context.threads)
        read = partial(job.conversion.stream, job.source)
        self._joiner = Joiner(tracker, job.segments, read, Fits(**state), held)

    def add(self, steps: range, batch: None) -> None:
        job, context, n_segments = self._job, self._context, len(self._job.segments)
        segments = range(n_segments)[
            steps.start * job.step_segments : steps.stop * job.step_segments
        ]
        released = []
        for segment in segments:
            following = (
                Fits(**job.pieces.load(str(segment + 1))) if segment + 1 < n_segments else None
            )
            released.append(self._joiner.release(segment, following))
        fits, first = concatenate(released), segments.start * job.settings.segment
        joints = forward_kinematics(job.rig, fits.pose, device=context.backend, threads=1).joints
        for name, values in (fits._asdict() | {"joints": joints}).items():
            context.result.write(name, (slice(first, first + len(values)),), values)

    def snapshot(self) -> list[Arrays]:
        return [self._joiner.waiting._asdict() | {"held": self._joiner.held}]
