"""How the table of frames by candidates is cut into work units.

Every number here decides the units, so a change to one makes unfinished runs start again.
"""

from math import prod
from typing import NamedTuple

from gpuflow.io.readers.zarr_store import ZarrSource
from gpuflow.io.source import Region, Source
from gpuflow.jobs.pose.depth import most_frames_per_read
from gpuflow.jobs.pose.scene import SECONDS_PER_COMPARISON, SECONDS_PER_FACE
from gpuflow.runtime import Units
from gpukernels._arithmetic import ceil_div
from gpukernels.pose import Rig
from gpukernels.pose.ranking import ranking_bytes

#: The most that a run of frames holds, and a run or a batch of poses.
RUN_BYTES = 64 << 20

# A shared pose is drawn once for this many frames, if they fit, so that drawing is a small share.
_FRAMES_PER_DRAWING = 128
_MOST_FRAME_RUNS = 256
# Runs of poses are short and many, to keep all workers busy on one frame, but worth a launch.
_POSE_RUN_SECONDS, _FEWEST_POSE_RUNS, _FEWEST_POSES = 0.25, 16, 256
# With this many runs of frames, each this quick, nothing is gained by also splitting the poses.
_MANY_FRAME_RUNS, _QUICK_SECONDS = 64, 5.0


class Block(NamedTuple):
    """Some of the table: frame numbers, and candidate numbers."""

    frames: range
    poses: range


class Tiling:
    """Parts are runs of frames, and steps are runs of candidates, unless it `streams_frames`.

    Attributes
    ----------
    run_frames, run_poses
        The lengths of the runs.
    streams_frames
        For a long video, with far fewer tasks: there is one part, and a step is a run of frames
        with all the candidates.
    column_bytes, column_seconds
        For one candidate number in one run of frames: its poses as stored and its costs if they
        are kept, and the time to score it on one core.
    """

    def __init__(
        self, source: Source, candidates: Source, rig: Rig, top_k: int, keeps_costs: bool
    ) -> None:
        n_frames, n_poses = source.shape[0], candidates.shape[1]
        self.whole = Block(range(n_frames), range(n_poses))
        self.is_shared = candidates.shape[0] == 1
        self.pose_bytes = rig.pose_length * candidates.dtype.itemsize
        self._pose_length = rig.pose_length
        # Of sources, only Zarr arrays cannot be read in part without decoding more.
        self.stored = candidates.chunks[:2] if isinstance(candidates, ZarrSource) else (1, 1)
        self.run_frames = self._choose_run_frames(source, ranking_bytes(top_k, rig.pose_length))

        lists = 1 if self.is_shared else self.run_frames
        self.column_bytes = lists * self.pose_bytes + (8 * self.run_frames if keeps_costs else 0)
        drawing = SECONDS_PER_FACE * len(rig.faces)
        self.column_seconds = lists * drawing + self.run_frames * SECONDS_PER_COMPARISON
        self.run_poses = self._choose_run_poses()

        self.n_frame_runs = ceil_div(n_frames, self.run_frames)
        is_quick = n_poses * self.column_seconds <= _QUICK_SECONDS
        self.streams_frames = self.n_frame_runs >= _MANY_FRAME_RUNS and is_quick

    def units(self) -> Units:
        """The work units."""
        if self.streams_frames:
            return Units([range(1)], self.n_frame_runs)
        parts = [range(part, part + 1) for part in range(self.n_frame_runs)]
        return Units(parts, ceil_div(len(self.whole.poses), self.run_poses))

    def block(self, parts: range, steps: range) -> Block:
        """What some units cover."""
        frames, poses = self.whole
        if self.streams_frames:
            return Block(_runs(frames, steps, self.run_frames), poses)
        return Block(_runs(frames, parts, self.run_frames), _runs(poses, steps, self.run_poses))

    def candidates_of(self, block: Block) -> Region:
        """Where a block's poses lie in the candidates."""
        lists = range(1) if self.is_shared else block.frames
        return as_slice(lists), as_slice(block.poses), slice(0, self._pose_length)

    def _choose_run_frames(self, source: Source, ranking: int) -> int:
        """Whole chunks if one fits, and else equal shares of one."""
        frame_bytes = 4 * prod(source.shape[1:]) + ranking
        if not self.is_shared:
            frame_bytes += self.stored[1] * self.pose_bytes
        most = max(1, RUN_BYTES // frame_bytes)
        chunk = min(source.chunks[0], most_frames_per_read(source))
        if most < chunk:
            return min(ceil_div(chunk, ceil_div(chunk, most)), source.shape[0])
        fewest = _FRAMES_PER_DRAWING if self.is_shared else 1
        wanted = max(fewest, source.shape[0] // _MOST_FRAME_RUNS)
        return min(min(ceil_div(wanted, chunk), most // chunk) * chunk, source.shape[0])

    def _choose_run_poses(self) -> int:
        """Whole chunks if one fits."""
        n_poses, chunk = len(self.whole.poses), self.stored[1]
        most = max(1, RUN_BYTES // self.column_bytes)
        in_time = int(_POSE_RUN_SECONDS / self.column_seconds)
        wanted = max(_FEWEST_POSES, min(in_time, ceil_div(n_poses, _FEWEST_POSE_RUNS)))
        return min(max(1, wanted // chunk) * chunk, most, n_poses)


def as_slice(numbers: range) -> slice:
    """Consecutive numbers as a slice."""
    return slice(numbers.start, numbers.stop)


def _runs(whole: range, runs: range, length: int) -> range:
    return whole[runs.start * length : runs.stop * length]
