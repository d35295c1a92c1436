"""Scoring as a reduction: parts are runs of frames, and steps are runs of candidates."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from gpuflow.io.readers.zarr_store import ZarrSource
from gpuflow.io.source import COPIES_IN_CODECS, Region, Source, Stamp
from gpuflow.jobs._digest import digest
from gpuflow.jobs.pose.depth import Conversion, run_length
from gpuflow.jobs.pose.results import pose_coordinates
from gpuflow.jobs.pose.scene import SECONDS_PER_COMPARISON, SECONDS_PER_FACE
from gpuflow.runtime import (
    Accumulator,
    Arrays,
    Context,
    Job,
    Load,
    MapJob,
    Memory,
    Output,
    ResultStore,
    Setting,
    Units,
)
from gpuflow.runtime.api.feed import Feed
from gpuflow.runtime.api.job import Demand
from gpukernels._arithmetic import ceil_div
from gpukernels.device import Backend
from gpukernels.device.arrays import HostArray, to_host
from gpukernels.pose import Camera, Rig
from gpukernels.pose.cameras import view_of
from gpukernels.pose.engines import open_engine, scratch_bytes
from gpukernels.pose.ranking import BYTES_PER_COST, N_BINS, Ranker, Ranking, pose_bytes
from gpukernels.pose.records import error_cap
from gpukernels.pose.rig import model_of

# A shared pose is drawn once for this many frames, if they fit, so that drawing is a small share.
_FRAMES_PER_DRAWING = 128
_PART_BYTES, _MOST_PARTS = 64 << 20, 256
_FEWEST_STEPS, _SHORTEST_STEP, _STEP_SECONDS = 16, 256, 0.25
_STEP_BYTES = 64 << 20
_BATCH_STEPS = {"cpu": 4, "gpu": 256}
_PASS_BYTES = {"cpu": 32 << 20, "gpu": 256 << 20}
# With this many parts, each this quick, nothing is gained by also splitting the candidates.
_MANY_PARTS, _QUICK_PART_SECONDS = 64, 5.0


class Scoring(NamedTuple):
    """The options of `score_poses` that are not about the scene."""

    top_k: int
    tau: float
    sigma: float
    table: bool
    cull: bool


class ScoreJob(Job):
    """Ranks (1 or frames, n, P) `candidates` for each frame."""

    name = "score-poses"
    item = "scores"

    def __init__(
        self,
        source: Source,
        candidates: Source,
        rig: Rig,
        camera: Camera,
        conversion: Conversion,
        scoring: Scoring,
    ) -> None:
        self.source, self.candidates, self.conversion = source, candidates, conversion
        self.rig, self.camera, self.scoring = rig, camera, scoring
        self.is_shared = candidates.shape[0] == 1
        self._pose_bytes = rig.pose_length * candidates.dtype.itemsize
        self._ranking_bytes = scoring.top_k * (16 + 4 * rig.pose_length) + 8 * (N_BINS + 2)
        # Of sources, only Zarr arrays cannot be read in part without decoding more.
        self._stored_poses = candidates.chunks[:2] if isinstance(candidates, ZarrSource) else (1, 1)
        self.part_frames = self._choose_part_frames()
        self.step_poses = self._choose_step_poses()
        self.n_parts = ceil_div(source.shape[0], self.part_frames)
        self.pose_steps = range(ceil_div(candidates.shape[1], self.step_poses))

    def suits_a_map(self) -> bool:
        """Whether `ScoreMapJob` would do the same with far fewer tasks."""
        seconds = self.candidates.shape[1] * self._column_seconds()
        return self.n_parts >= _MANY_PARTS and seconds <= _QUICK_PART_SECONDS

    def parameters(self) -> dict[str, Any]:
        """What the client read of the input."""
        return {"floor": digest(self.conversion.floor, view_of(self.camera).background)}

    def cpu_seconds(self) -> float:
        """Drawing and comparing."""
        n_columns = self.n_parts * self.candidates.shape[1]
        return super().cpu_seconds() + n_columns * self._column_seconds()

    def outputs(self) -> Sequence[Output]:
        """The best of each frame, and perhaps the table."""
        n_frames, k, n = self.source.shape[0], self.scoring.top_k, self.candidates.shape[1]

        def per_frame(name: str, dtype: str, meaning: str, **axes: int) -> Output:
            shape, chunks = (n_frames, *axes.values()), (self.part_frames, *axes.values())
            attrs = {"long_name": meaning} | ({"units": "mm"} if "cost" in name else {})
            return Output(name, ("frame", *axes), shape, dtype, chunks, attrs)

        outputs = [
            *pose_coordinates(self.rig, n_frames),
            Output.coordinate("rank", np.arange(k)),
            per_frame("best_index", "int64", "number of the candidate, or -1 for none", rank=k),
            per_frame("best_cost", "float64", "sum of clipped errors", rank=k),
            per_frame("best_pose", "float32", "the pose", rank=k, parameter=self.rig.pose_length),
            per_frame("log_sum_exp", "float64", "log of the sum of exp(-cost / sigma)"),
            per_frame("n_valid", "int64", "valid pixels"),
            per_frame("n_invalid", "int64", "invalid poses"),
        ]
        if self.scoring.table:
            chunks, dims = (self.part_frames, self.step_poses), ("frame", "candidate")
            outputs.append(Output("cost", dims, (n_frames, n), "float64", chunks, {"units": "mm"}))
        return outputs

    def units(self) -> Units:
        """Every run of frames, for every run of candidates."""
        return Units([range(part, part + 1) for part in range(self.n_parts)], len(self.pose_steps))

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        """The candidates' objects, and with the first step the frames'."""
        if step == 0:
            yield from self.source.frame_stamps(self.frames(group).start, self.frames(group).stop)
        yield from self.candidates.stamps(self.poses(group, range(step, step + 1)))

    def load(self, parts: range, steps: range) -> Load:
        """Each pose counts once for each frame."""
        n_frames = _length(self.frames(parts))
        lists, n = map(_length, self.poses(parts, steps)[:2])
        frame_bytes = self.source.nbytes // self.source.shape[0] * (0 in steps)
        return Load(n_frames * n, lists * n * self._pose_bytes + n_frames * frame_bytes)

    def batch_steps(self, parts: range, backend: Backend) -> int:
        """A second on a core, or what is worth a trip to a GPU."""
        step_bytes = self.step_poses * self._column_bytes()
        return max(1, min(_BATCH_STEPS[backend], _STEP_BYTES // step_bytes))

    def memory(self, parts: range, setting: Setting) -> Memory:
        """Frames stay for the whole task, while candidates stream through."""
        n_frames, n = _length(self.frames(parts)), self.candidates.shape[1]
        pixels, n_batch = (
            n_frames * prod(self.camera.shape),
            min(setting.batch_steps * self.step_poses, n),
        )
        column = (1 if self.is_shared else n_frames) * pose_bytes(self.rig.pose_length)
        column += n_frames * BYTES_PER_COST
        scoring = min(n_batch * column, max(column, _PASS_BYTES[setting.backend]))
        chunks = (
            prod(self.source.chunks) * self.source.dtype.itemsize,
            prod(self._stored_poses) * self._pose_bytes,
        )
        drawing = scratch_bytes(self.rig, self.camera, setting.backend, setting.threads)
        host = {
            "frames": pixels * (self.source.dtype.itemsize + 12),
            "two batches of poses": 2 * n_batch * self._column_bytes(),
            "decoding": COPIES_IN_CODECS * (sum(chunks) + n_batch * self._column_bytes()),
            "scoring": scoring + drawing * (setting.backend == "cpu"),
            "the best poses": 6 * n_frames * self._ranking_bytes,
        }
        gpu = {"frames": 8 * pixels, "scoring": scoring + drawing}
        return Memory(host, gpu if setting.backend == "gpu" else {}, n_frames * self._ranking_bytes)

    def reader(self, parts: range, context: Context) -> Callable[[range], HostArray]:
        """Read runs of candidates."""
        return lambda steps: self.candidates.fetch(self.poses(parts, steps))

    def start(self, parts: range, context: Context) -> Accumulator:
        """Load the frames."""
        return _Accumulator(self, parts, self.frame_reader(context)(parts), context)

    def frame_demand(self, parts: range, setting: Setting) -> Demand:
        """The frames of one part."""
        return Demand((self.part_frames, *self.source.shape[1:]))

    def frame_reader(self, context: Context) -> Callable[[range], HostArray]:
        """A function that gives the frames of a part, in mm."""
        feed = Feed(self.source, self.frame_demand(range(1), context), context)
        return lambda parts: self.conversion(feed.fetch((self.frames(parts),)))

    def merge(self, earlier: Arrays, later: Arrays) -> Arrays:
        """Merge two rankings of the same frames."""
        merged = _ranking(earlier).merged(_ranking(later), self.scoring.sigma)
        return merged._asdict() | {"n_valid": earlier["n_valid"]}

    def write(self, part: int, arrays: Arrays, result: ResultStore) -> None:
        """Store a run of frames."""
        values = {**arrays, "log_sum_exp": _ranking(arrays).log_sum_exp(self.scoring.sigma)}
        for name in values.keys() - {"bins"}:
            result.write(name, (self.frames(range(part, part + 1)),), values[name])

    def frames(self, parts: range) -> slice:
        """The frames of some parts."""
        return _span(parts, self.part_frames, self.source.shape[0])

    def poses(self, parts: range, steps: range) -> Region:
        """Where some units' candidates lie."""
        lists = slice(0, 1) if self.is_shared else self.frames(parts)
        return (
            lists,
            _span(steps, self.step_poses, self.candidates.shape[1]),
            self.candidates.whole[2],
        )

    def _choose_part_frames(self) -> int:
        frame_bytes = 4 * prod(self.camera.shape) + self._ranking_bytes
        if not self.is_shared:
            frame_bytes += self._stored_poses[1] * self._pose_bytes
        most, chunk = max(1, _PART_BYTES // frame_bytes), run_length(self.source)
        fewest = _FRAMES_PER_DRAWING if self.is_shared else 1
        wanted = ceil_div(max(fewest, self.source.shape[0] // _MOST_PARTS), chunk) * chunk
        fitting = most // chunk * chunk if most >= chunk else ceil_div(chunk, ceil_div(chunk, most))
        return min(wanted, fitting, self.source.shape[0])

    def _choose_step_poses(self) -> int:
        n, stored = self.candidates.shape[1], self._stored_poses[1]
        most = max(1, _STEP_BYTES // self._column_bytes())
        wanted = min(int(_STEP_SECONDS / self._column_seconds()), ceil_div(n, _FEWEST_STEPS))
        wanted = max(wanted, _SHORTEST_STEP)
        return min(max(1, wanted // stored) * stored, most, n)

    def _column_bytes(self) -> int:
        """Of one candidate number in one part: its poses as stored, and its costs if kept."""
        lists = 1 if self.is_shared else self.part_frames
        return lists * self._pose_bytes + 8 * self.part_frames * self.scoring.table

    def _column_seconds(self) -> float:
        drawings = 1 if self.is_shared else self.part_frames
        drawing = SECONDS_PER_FACE * len(self.rig.faces)
        return drawings * drawing + self.part_frames * SECONDS_PER_COMPARISON


class ScoreMapJob(MapJob):
    """For a long video: each step is one of a `ScoreJob`'s parts, with all its candidates."""

    name, item = ScoreJob.name, ScoreJob.item

    def __init__(self, job: ScoreJob) -> None:
        self._job, self.source, self.n_steps = job, job.source, job.n_parts

    def parameters(self) -> dict[str, Any]:
        """The job's."""
        return self._job.parameters()

    def cpu_seconds(self) -> float:
        """The job's."""
        return self._job.cpu_seconds()

    def outputs(self) -> Sequence[Output]:
        """The job's."""
        return self._job.outputs()

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        """The frames' and the candidates' objects."""
        job, part = self._job, range(step, step + 1)
        yield from job.source.frame_stamps(job.frames(part).start, job.frames(part).stop)
        if step == 0 or not job.is_shared:
            yield from job.candidates.stamps(job.poses(part, job.pose_steps))

    def load(self, parts: range, steps: range) -> Load:
        """Each pose counts once for each frame."""
        return self._job.load(steps, self._job.pose_steps)

    def memory(self, parts: range, setting: Setting) -> Memory:
        """As for a part, and the next one's frames."""
        job = self._job
        inner = replace(setting, batch_steps=job.batch_steps(parts, setting.backend))
        needs, ahead = job.memory(parts, inner), 4 * job.part_frames * prod(job.camera.shape)
        return Memory({**needs.host, "the next frames": 2 * ahead}, needs.gpu)

    def frame_demand(self, parts: range, setting: Setting) -> Demand:
        """The job's."""
        return self._job.frame_demand(parts, setting)

    def reader(self, parts: range, context: Context) -> Callable[[range], HostArray]:
        """Read runs of frames."""
        return self._job.frame_reader(context)

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        """Rank all candidates for a run of frames, and store them."""
        job = self._job
        length = job.batch_steps(parts, context.backend)

        def rank(part: range, frames: HostArray) -> None:
            accumulator = _Accumulator(job, part, frames, context)
            for first in job.pose_steps[::length]:
                steps = job.pose_steps[first : first + length]
                accumulator.add(steps, job.candidates.fetch(job.poses(part, steps)))
            job.write(part.start, accumulator.snapshot()[0], context.result)

        return rank


class _Accumulator:
    def __init__(self, job: ScoreJob, parts: range, frames: HostArray, context: Context) -> None:
        self._job, self._parts, self._result = job, parts, context.result
        scoring, view = job.scoring, view_of(job.camera, job.scoring.cull)
        engine = open_engine(context.backend, model_of(job.rig), view, context.threads)
        observed = engine.observe(frames, None, 1.0, error_cap(scoring.tau, job.camera.shape))
        self._n_valid = to_host(observed.n_valid)
        ranking = Ranking.empty(len(frames), scoring.top_k, job.rig.pose_length)
        pass_bytes = int(_PASS_BYTES[context.backend] * context.gpu_share)
        self._ranker = Ranker(engine, observed, ranking, scoring.sigma, pass_bytes)

    def add(self, steps: range, batch: HostArray) -> None:
        columns = self._job.poses(self._parts, steps)[1]
        table = np.empty((len(self._n_valid), batch.shape[1])) if self._job.scoring.table else None
        self._ranker.add(batch, columns.start, table)
        if table is not None:
            self._result.write("cost", (self._job.frames(self._parts), columns), table)

    def snapshot(self) -> list[Arrays]:
        return [self._ranker.ranking._asdict() | {"n_valid": self._n_valid}]


def _ranking(arrays: Arrays) -> Ranking:
    return Ranking(*(arrays[name] for name in Ranking._fields))


def _span(units: range, size: int, end: int) -> slice:
    return slice(min(units.start * size, end), min(units.stop * size, end))


def _length(span: slice) -> int:
    return int(span.stop - span.start)
