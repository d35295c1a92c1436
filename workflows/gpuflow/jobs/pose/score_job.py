"""The job that ranks candidate poses for each frame."""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from gpuflow.io.source import COPIES_IN_CODECS, Source, Stamp
from gpuflow.jobs._digest import digest
from gpuflow.jobs.pose.depth import Conversion, converted_bytes
from gpuflow.jobs.pose.results import pose_coordinates
from gpuflow.jobs.pose.tiling import RUN_BYTES, Block, Tiling, as_slice
from gpuflow.runtime import (
    Accumulator,
    Arrays,
    Context,
    Job,
    Load,
    Memory,
    Output,
    ResultStore,
    Setting,
    Units,
)
from gpuflow.runtime.api.feed import Feed
from gpuflow.runtime.api.job import Demand
from gpukernels.device import Backend
from gpukernels.device.arrays import HostArray
from gpukernels.pose import Camera, Rig
from gpukernels.pose.cameras import view_of
from gpukernels.pose.ranking import RANKING_PASS_BYTES, Ranker, Ranking, ranking_bytes

# About a second on a core, or what is worth a trip to a GPU.
_POSE_RUNS_PER_BATCH = {"cpu": 4, "gpu": 256}


class Scoring(NamedTuple):
    """The options of `score_poses` that are not about the scene."""

    top_k: int
    tau: float
    sigma: float
    table: bool
    cull: bool


class ScoreJob(Job):
    """Ranks (1 or frames, n, P) `candidates` for each frame, a block of its `Tiling` at a time."""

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
        self.tiling = Tiling(source, candidates, rig, scoring.top_k, scoring.table)

    def parameters(self) -> dict[str, Any]:
        """What the client read of the input."""
        return {"floor": digest(self.conversion.floor, view_of(self.camera).background)}

    def cpu_seconds(self) -> float:
        n_columns = self.tiling.n_frame_runs * self.candidates.shape[1]
        return super().cpu_seconds() + n_columns * self.tiling.column_seconds

    def outputs(self) -> Sequence[Output]:
        n_frames, chunk = self.source.shape[0], self.tiling.run_frames

        def per_frame(
            name: str, dtype: str, axes: dict[str, int], meaning: str, **attrs: str
        ) -> Output:
            return Output.per_frame(name, dtype, n_frames, chunk, axes, long_name=meaning, **attrs)

        rank = {"rank": self.scoring.top_k}
        outputs = [
            *pose_coordinates(self.rig, n_frames),
            Output.coordinate("rank", np.arange(self.scoring.top_k)),
            per_frame("best_index", "int64", rank, "number of the candidate, or -1 for none"),
            per_frame("best_cost", "float64", rank, "sum of clipped errors", units="mm"),
            per_frame(
                "best_pose", "float32", rank | {"parameter": self.rig.pose_length}, "the pose"
            ),
            per_frame("log_sum_exp", "float64", {}, "log of the sum of exp(-cost / sigma)"),
            per_frame("n_valid", "int64", {}, "valid pixels"),
            per_frame("n_invalid", "int64", {}, "invalid poses"),
        ]
        if self.scoring.table:
            dims, shape = ("frame", "candidate"), (n_frames, self.candidates.shape[1])
            chunks = chunk, self.tiling.run_poses
            outputs.append(Output("cost", dims, shape, "float64", chunks, {"units": "mm"}))
        return outputs

    def units(self) -> Units:
        return self.tiling.units()

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        """What all the steps of a part share goes with the first."""
        tiling = self.tiling
        block = tiling.block(group, range(step, step + 1))
        if step == 0 or tiling.streams_frames:
            yield from self.source.frame_stamps(block.frames.start, block.frames.stop)
        if step == 0 or not (tiling.streams_frames and tiling.is_shared):
            yield from self.candidates.stamps(tiling.candidates_of(block))

    def load(self, parts: range, steps: range) -> Load:
        """Each pose counts once for each frame."""
        frames, poses = self.tiling.block(parts, steps)
        lists = 1 if self.tiling.is_shared else len(frames)
        nbytes = lists * len(poses) * self.tiling.pose_bytes
        if 0 in poses:
            nbytes += len(frames) * self.source.frame_nbytes
        return Load(len(frames) * len(poses), nbytes)

    def batch_steps(self, parts: range, backend: Backend) -> int:
        return 1 if self.tiling.streams_frames else self.pose_runs_per_batch(backend)

    def pose_runs_per_batch(self, backend: Backend) -> int:
        """How many runs of candidates to score at a time, memory permitting."""
        run_bytes = self.tiling.run_poses * self.tiling.column_bytes
        return max(1, min(_POSE_RUNS_PER_BATCH[backend], RUN_BYTES // run_bytes))

    def memory(self, parts: range, setting: Setting) -> Memory:
        """A run of frames stays while candidates stream through."""
        tiling, top_k = self.tiling, self.scoring.top_k
        n_frames = len(tiling.block(parts, range(1)).frames)
        frames = {"frames": converted_bytes(self.source, n_frames)}
        n_runs, partial = setting.batch_steps, n_frames * ranking_bytes(top_k, self.rig.pose_length)
        if tiling.streams_frames:
            frames["the next frames"] = frames["frames"]
            n_runs, partial = self.pose_runs_per_batch(setting.backend), 0
        n_poses = min(n_runs * tiling.run_poses, self.candidates.shape[1])
        batch = n_poses * tiling.column_bytes
        chunks = prod(self.source.chunks) * self.source.dtype.itemsize
        chunks += prod(tiling.stored) * tiling.pose_bytes
        own = {"two batches of poses": 2 * batch, "decoding": COPIES_IN_CODECS * (chunks + batch)}
        batch_shape = 1 if tiling.is_shared else n_frames, n_poses
        host, gpu = Ranker.memory_needed(
            self.rig, self.camera, n_frames, batch_shape, top_k, setting.backend, setting.threads
        )
        return Memory(frames | own | host, gpu, partial)

    def frame_demand(self, parts: range, setting: Setting) -> Demand:
        return Demand((self.tiling.run_frames, *self.source.shape[1:]))

    def reader(self, parts: range, context: Context) -> Callable[[range], HostArray]:
        read = self._frame_reader(parts, context) if self.tiling.streams_frames else self.read_poses
        return lambda steps: read(self.tiling.block(parts, steps))

    def start(self, parts: range, context: Context) -> Accumulator:
        if self.tiling.streams_frames:
            return _EachRunOfFrames(self, context)
        frames = self._frame_reader(parts, context)(self.tiling.block(parts, range(1)))
        return _OneRunOfFrames(self, parts, frames, context)

    def merge(self, earlier: Arrays, later: Arrays) -> Arrays:
        if self.tiling.streams_frames:
            return {}
        merged = _ranking(earlier).merged(_ranking(later), self.scoring.sigma)
        return merged._asdict() | {"n_valid": earlier["n_valid"]}

    def write(self, part: int, arrays: Arrays, result: ResultStore) -> None:
        if not self.tiling.streams_frames:
            self.store(self.tiling.block(range(part, part + 1), range(1)).frames, arrays, result)

    def store(self, frames: range, arrays: Arrays, result: ResultStore) -> None:
        """Write the finished ranking of a run of frames."""
        values = {**arrays, "log_sum_exp": _ranking(arrays).log_sum_exp(self.scoring.sigma)}
        for name in values.keys() - {"bins"}:
            result.write(name, (as_slice(frames),), values[name])

    def read_poses(self, block: Block) -> HostArray:
        """A block's candidates."""
        return self.candidates.fetch(self.tiling.candidates_of(block))

    def _frame_reader(self, parts: range, context: Context) -> Callable[[Block], HostArray]:
        feed = Feed(self.source, self.frame_demand(parts, context), context)
        return lambda block: self.conversion(feed.fetch((as_slice(block.frames),)))


class _OneRunOfFrames:
    """Takes batches of poses."""

    def __init__(self, job: ScoreJob, parts: range, frames: HostArray, context: Context) -> None:
        self._job, self._parts, self._result = job, parts, context.result
        self._ranker = Ranker(
            job.rig,
            job.camera,
            frames,
            top_k=job.scoring.top_k,
            tau=job.scoring.tau,
            sigma=job.scoring.sigma,
            cull=job.scoring.cull,
            device=context.backend,
            threads=context.threads,
            pass_bytes=int(RANKING_PASS_BYTES[context.backend] * context.gpu_share),
        )

    def add(self, steps: range, batch: HostArray) -> None:
        self.rank(self._job.tiling.block(self._parts, steps), batch)

    def rank(self, block: Block, poses: HostArray) -> None:
        table = np.empty((len(block.frames), len(block.poses))) if self._job.scoring.table else None
        self._ranker.add(poses, block.poses.start, table)
        if table is not None:
            self._result.write("cost", (as_slice(block.frames), as_slice(block.poses)), table)

    def snapshot(self) -> list[Arrays]:
        return [self._ranker.ranking._asdict() | {"n_valid": self._ranker.n_valid}]


class _EachRunOfFrames:
    """Takes runs of frames, and finishes each at once. So it leaves nothing to merge or write."""

    def __init__(self, job: ScoreJob, context: Context) -> None:
        self._job, self._context = job, context

    def add(self, steps: range, batch: HostArray) -> None:
        job, context = self._job, self._context
        frames, poses = job.tiling.block(range(1), steps)
        length = job.pose_runs_per_batch(context.backend) * job.tiling.run_poses
        run = _OneRunOfFrames(job, range(1), batch, context)
        for first in poses[::length]:
            block = Block(frames, poses[first : first + length])
            run.rank(block, job.read_poses(block))
        job.store(frames, run.snapshot()[0], context.result)

    def snapshot(self) -> list[Arrays]:
        return [{}]


def _ranking(arrays: Arrays) -> Ranking:
    return Ranking(*(arrays[name] for name in Ranking._fields))
