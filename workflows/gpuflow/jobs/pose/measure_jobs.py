"""The stages from fits to the result's arrays."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpuflow.io.pieces import Pieces
from gpuflow.io.result import ResultStore
from gpuflow.io.source import COPIES_IN_CODECS, Source
from gpuflow.jobs.pose.results import pose_coordinates
from gpuflow.jobs.pose.track_jobs import FRAMES_PER_CHUNK, PathStage, Recording, Stage
from gpuflow.runtime import Arrays, Context, Memory, Output, Setting, flag_attributes
from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import HostArray
from gpukernels.pose import TrackStatus
from gpukernels.pose.clips import Fits, clip_bytes, concatenate
from gpukernels.pose.engines import pose_bytes
from gpukernels.pose.heading import velocities
from gpukernels.pose.measures import CROP_SIDE, Evidence, Finisher, crops
from gpukernels.pose.priors import Body
from gpukernels.pose.rodent import KEYPOINTS, rodent_keypoints
from gpukernels.pose.segments import Segments

_CROPS_PER_CHUNK = 256
# As they are read, those that are tracked, their heights and weights, and both once turned.
_COPIES_IN_CROPPING = 6


class JoinJob(Stage):
    """Goes through the segments in order, a chunk of the result at a time."""

    name = "join segments"
    item = "chunks"
    sequential = True

    def __init__(
        self,
        source: Source,
        recording: Recording,
        body: Body,
        headings: ResultStore,
        pieces: Pieces,
    ) -> None:
        super().__init__(source, recording, body)
        self.headings, self.pieces = headings, pieces
        self.segments = Segments(self.n_frames, self.settings)
        self.step_segments = max(1, FRAMES_PER_CHUNK // self.settings.segment)
        self.n_steps = ceil_div(len(self.segments), self.step_segments)
        self._chunk_frames = min(self.step_segments * self.settings.segment, self.n_frames)

    def outputs(self) -> Sequence[Output]:
        rig, column = self.rig, partial(self.column, chunk_frames=self._chunk_frames)
        parameters, joints = {"parameter": rig.pose_length}, {"joint": rig.n_joints, "axis": 3}
        outputs = [
            *pose_coordinates(rig, self.n_frames),
            Output.coordinate("xy", np.array(["x", "y"])),
            column("pose", "float64", axes=parameters, long_name="mm, degrees and factors"),
            column("joints", "float32", axes=joints, units="mm"),
            column("cost", "float64", units="mm", long_name="sum of clipped errors"),
            column("misfit", "float64", long_name="share of the animal left unexplained"),
            column("iou", "float64", long_name="intersection over union of fit and outline"),
            column("status", "uint8", **flag_attributes(TrackStatus)),
            column("evaluations", "int64", long_name="poses scored"),
            column("centre", "float64", axes={"xy": 2}, units="mm", long_name="of the outline"),
            column("heading", "float64", units="degrees", long_name="tail to nose, from +x to +y"),
            column("confidence", "float64", long_name="of head against tail"),
            column("length", "float64", units="mm", long_name="of the body, along its spine"),
            column("width", "float64", units="mm", long_name="of the body"),
            column("height", "float64", units="mm", long_name="of the body's highest point"),
            column("area", "float64", units="mm2", long_name="of the outline"),
            column("rearing", "bool"),
        ]
        if rodent_keypoints(rig) is not None:
            axes = {"keypoint": len(KEYPOINTS), "axis": 3}
            outputs.append(Output.coordinate("keypoint", np.array(KEYPOINTS)))
            outputs.append(column("keypoints", "float32", axes=axes, units="mm"))
        return outputs

    def memory(self, parts: range, setting: Setting) -> Memory:
        """A chunk with its copies."""
        track = {
            "track": (1 + COPIES_IN_CODECS) * self._chunk_frames * pose_bytes(self.rig.pose_length)
        }
        return Memory(track, track if setting.backend == "gpu" else {})

    def start(self, parts: range, context: Context) -> "_Joining":
        """Carry on from a checkpoint if there is one."""
        return _Joining(self, context)

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        """The accumulator, without its snapshots."""
        return self.start(parts, context).add


class _Joining:
    def __init__(self, job: JoinJob, context: Context) -> None:
        self._job, self._result = job, context.result
        self._finisher = Finisher(job.priors(), context.backend, 1)
        if context.saved:
            self._finisher.state = dict(context.saved[0])

    def add(self, steps: range, batch: None) -> None:
        job, seen = self._job, self._job.recording
        segments = range(len(job.segments))[
            steps.start * job.step_segments : steps.stop * job.step_segments
        ]
        frames = job.segments.own_frames(segments)
        fits = concatenate([Fits(**job.pieces.load(str(segment))) for segment in segments])
        heading, confidence = (
            job.headings.read(name, (frames,)) for name in ("heading", "confidence")
        )
        outline = seen.read("centre", frames), seen.read("area", frames)
        evidence = Evidence(*outline, heading, confidence, seen.time(frames))
        for name, values in self._finisher.add(fits, evidence).items():
            self._result.write(name, (frames,), values)

    def snapshot(self) -> list[Arrays]:
        return [self._finisher.state]


class SpeedJob(PathStage):
    """Measures the speed between the frames that were tracked."""

    name = "measure speed"

    def outputs(self) -> Sequence[Output]:
        return [
            self.column("speed", "float64", units="mm/s", long_name="of the centre, over 0.2 s")
        ]

    def along(self, frames: slice, result: ResultStore) -> Mapping[str, HostArray]:
        centre = result.read("centre", (frames,))
        velocity = velocities(centre, self.recording.time(frames), np.isfinite(centre[:, 0]))
        return {"speed": np.abs(velocity)}


class CropsJob(Stage):
    """Turns each window so that the nose points right."""

    name = "cut crops"
    item = "chunks"

    def __init__(self, source: Source, recording: Recording) -> None:
        super().__init__(source, recording)
        self.n_steps = ceil_div(self.n_frames, _CROPS_PER_CHUNK)

    def outputs(self) -> Sequence[Output]:
        axes = {"crop_row": CROP_SIDE, "crop_col": CROP_SIDE}
        about = {"units": "mm", "pixel_size_mm": self.recording.sightings.pixel_size}
        return [self.column("crop", "uint8", _CROPS_PER_CHUNK, axes=axes, **about)]

    def memory(self, parts: range, setting: Setting) -> Memory:
        n = _COPIES_IN_CROPPING * min(_CROPS_PER_CHUNK, self.n_frames)
        windows = {"windows": clip_bytes(n, max(CROP_SIDE, self.recording.sightings.side))}
        return Memory(windows, windows if setting.backend == "gpu" else {})

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        def cut(steps: range, batch: None) -> None:
            stop = min(steps.stop * _CROPS_PER_CHUNK, self.n_frames)
            seen, frames = self.recording, slice(steps.start * _CROPS_PER_CHUNK, stop)
            centre = seen.read("centre", frames) - seen.read("offset", frames)
            heading = context.result.read("heading", (frames,))
            how = seen.sightings.pixel_size, context.backend, context.threads
            context.result.write(
                "crop", (frames,), crops(seen.read("window", frames), centre, heading, *how)
            )

        return cut
