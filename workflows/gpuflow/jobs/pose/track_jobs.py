"""The stages of tracking: fit the scale, track segments side by side, and join them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from gpuflow.errors import as_input_errors
from gpuflow.io.pieces import Pieces
from gpuflow.io.source import COPIES_IN_CODECS, Source, Stamp
from gpuflow.jobs._digest import digest
from gpuflow.jobs.pose.depth import Conversion, converted_bytes, most_frames_per_read
from gpuflow.jobs.pose.results import pose_coordinates
from gpuflow.jobs.pose.scene import SECONDS_PER_FACE
from gpuflow.runtime import (
    Arrays,
    Context,
    Load,
    MapJob,
    Memory,
    Output,
    Setting,
    flag_attributes,
    step_length,
)
from gpuflow.runtime.api.feed import Feed, cut
from gpuflow.runtime.api.job import Demand
from gpukernels._arithmetic import ceil_div
from gpukernels.device import Backend
from gpukernels.device.arrays import HostArray
from gpukernels.device.threads import default_threads
from gpukernels.pose import HeightCamera, TrackStatus, forward_kinematics
from gpukernels.pose.engines import pose_bytes
from gpukernels.pose.foreground import Clip, Finder
from gpukernels.pose.segments import Joiner, Segments, concatenate
from gpukernels.pose.tracker import Fits, Tracker, fits_bytes, searching_bytes
from gpukernels.pose.tracking import estimate_scale, sample_frames

# A GPU needs thousands of poses in each launch; a core needs one segment.
_GPU_SEGMENTS = 128
_CPU_SEGMENTS = 8
_FRAMES_PER_CHUNK = 4096
# While one is tracked, the next is cut in runs and then joined.
_BATCHES_OF_WINDOWS = 3


class _Stage(MapJob):
    def __init__(self, source: Source, conversion: Conversion, finder: Finder) -> None:
        self.source, self.conversion, self.finder = source, conversion, finder
        self.rig, self.settings = finder.freedom.rig, finder.freedom.settings
        self.segments = Segments(source.shape[0], self.settings)
        self.run_frames = step_length(source, most_frames_per_read(source))

    def parameters(self) -> dict[str, Any]:
        """What the client read of the input, or of an earlier stage."""
        return {"floor": digest(self.conversion.floor), "base": digest(self.finder.base)}

    def runs(self, frames: range) -> list[slice]:
        """`frames`, cut into runs that are read at once."""
        return cut(frames.start, frames.stop, self.run_frames) if frames else []

    def heights(self, frames: range) -> Iterator[HostArray]:
        """Converted frames, one at a time."""
        for run in self.runs(frames):
            yield from map(self.conversion, self.source.fetch((run,)))

    def _search_seconds(self) -> float:
        n_poses = self.settings.population * self.settings.generations
        return n_poses * len(self.rig.faces) * SECONDS_PER_FACE

    def _memory(self, setting: Setting, n_readers: int, n_clips: int, **others: int) -> Memory:
        run = self.run_frames * self.source.frame_nbytes
        finding = converted_bytes(self.source, 1) + self.finder.finding_bytes()
        reading = n_readers * ((1 + COPIES_IN_CODECS) * run + finding)
        searching = searching_bytes(self.finder, n_clips, setting.backend, setting.threads)
        host = {"reading": reading, "searching": searching, **others}
        return Memory(host, {"searching": searching} if setting.backend == "gpu" else {})

    def _segment_bytes(self) -> int:
        """One segment's windows and fits."""
        length = min(self.settings.segment + self.settings.overlap, self.source.shape[0])
        return self.finder.clip_bytes(length) + fits_bytes(length, self.rig.pose_length)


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
        return [Output("scale", ("axis",), (3,), "float64", (3,))]

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        return (stamp for at in self._frames for stamp in self.source.frame_stamps(at))

    def memory(self, parts: range, setting: Setting) -> Memory:
        """Each frame is cut out twice, in a window that may be as large as it is."""
        frames = converted_bytes(self.source, len(self._frames))
        return self._memory(setting, 1, len(self._frames), frames=frames, windows=2 * frames)

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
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

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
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
        windows = _BATCHES_OF_WINDOWS * setting.batch_steps * self._segment_bytes()
        return self._memory(setting, setting.threads, setting.batch_steps, windows=windows)

    def frame_demand(self, parts: range, setting: Setting) -> Demand:
        """A run of frames for each thread."""
        return Demand((self.run_frames, *self.source.shape[1:]), setting.threads)

    def reader(self, parts: range, context: Context) -> Callable[[range], list[Clip]]:
        """Decode chunks and find the animal in them, side by side."""
        feed = Feed(self.source, self.frame_demand(parts, context), context)
        pool = ThreadPoolExecutor(context.threads if self.source.parallel else 1, "gpuflow-find")
        context.resources.enter_context(pool)

        def clip_of(run: slice) -> Clip:
            frames = feed.fetch((run,))
            return self.finder.cut(map(self.conversion, frames), len(frames))

        def read(steps: range) -> list[Clip]:
            spans = [self.segments.frames(step) for step in steps]
            first = spans[0].start
            whole = concatenate(list(pool.map(clip_of, self.runs(range(first, spans[-1].stop)))))
            return [whole.take(slice(span.start - first, span.stop - first)) for span in spans]

        return read

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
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
        self._chunk_frames = min(self.step_segments * self.settings.segment, source.shape[0])

    def cpu_seconds(self) -> float:
        return 0.0

    def outputs(self) -> Sequence[Output]:
        n_frames, rig = self.source.shape[0], self.rig
        per_frame = partial(Output.per_frame, n_frames=n_frames, chunk_frames=self._chunk_frames)
        parameters, joints = {"parameter": rig.pose_length}, {"joint": rig.n_joints, "axis": 3}
        return [
            *pose_coordinates(rig, n_frames),
            per_frame("pose", "float64", axes=parameters, long_name="mm, degrees and factors"),
            per_frame("joints", "float32", axes=joints, units="mm"),
            per_frame("cost", "float64", units="mm", long_name="sum of clipped errors"),
            per_frame("misfit", "float64", long_name="share of the animal left unexplained"),
            per_frame("status", "uint8", **flag_attributes(TrackStatus)),
            per_frame("evaluations", "int64", long_name="poses scored"),
        ]

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        """The frames that may be tracked again."""
        length = self.step_segments * self.settings.segment
        stop = min((step + 1) * length + self.settings.segment, self.source.shape[0])
        return self.source.frame_stamps(step * length, stop)

    def memory(self, parts: range, setting: Setting) -> Memory:
        """A chunk with its copies, and one segment to track again."""
        track = (1 + COPIES_IN_CODECS) * self._chunk_frames * pose_bytes(self.rig.pose_length)
        needs = self._memory(setting, 1, 1, windows=self._segment_bytes(), track=track)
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
        self._joiner = Joiner(tracker, job.segments, job.heights, Fits(**state), held)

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
