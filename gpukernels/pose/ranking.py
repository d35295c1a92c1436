"""The best poses of each frame and the log-sum-exp of all, in a form that merges exactly.

Likelihoods span thousands of orders of magnitude, and a running float sum would depend on how
the poses were cut up. So each goes, in fixed point, into a bin of four octaves whose borders are
fixed. Only the sixteen bins from the best pose's down are kept, whatever the order of arrival.
"""

from typing import NamedTuple

import numpy as np

from gpukernels._needs import Needs
from gpukernels.device import Backend, Device
from gpukernels.device.arrays import Array, HostArray, to_host
from gpukernels.pose.cameras import Camera, view_of
from gpukernels.pose.engines import (
    deliver,
    observed_bytes,
    open_engine,
    pose_bytes,
    scratch_bytes,
    spans,
)
from gpukernels.pose.records import error_cap
from gpukernels.pose.rig import Rig, model_of

_OCTAVES_PER_BIN = 4
_N_BINS = 16
_ONE = 1 << 24
# The first passes are short, so that the long ones have a good pose to compare with.
_FIRST_PASS, _PASS_GROWTH = 256, 8
#: The working memory of a pass, which `Ranker.memory_needed` allows for.
RANKING_PASS_BYTES = {"cpu": 32 << 20, "gpu": 256 << 20}
# At worst, when every cost makes the shortlist.
_BYTES_PER_COST = 112
# The known and the fresh, both side by side, and the merged with its indices.
_RANKINGS_WHILE_MERGING = 6


class Ranking(NamedTuple):
    """For each frame, a summary of the poses scored so far.

    Attributes
    ----------
    best_index, best_cost, best_pose
        (frames, k) and (frames, k, P), the cheapest first and ties to the lower index. Places
        that no valid pose fills hold -1, infinity and NaN.
    bins
        (frames, 16): the summed likelihoods.
    """

    best_index: HostArray
    best_cost: HostArray
    best_pose: HostArray
    bins: HostArray
    n_invalid: HostArray

    @classmethod
    def empty(cls, n_frames: int, k: int, pose_length: int) -> "Ranking":
        """Before any pose."""
        return cls(
            np.full((n_frames, k), -1, np.int64),
            np.full((n_frames, k), np.inf),
            np.full((n_frames, k, pose_length), np.nan, np.float32),
            np.zeros((n_frames, _N_BINS), np.int64),
            np.zeros(n_frames, np.int64),
        )

    def merged(self, other: "Ranking", sigma: float) -> "Ranking":
        """The ranking of both sets of poses. This is associative and commutative."""
        index, cost, pose = (
            np.concatenate(pair, axis=1) for pair in zip(self[:3], other[:3], strict=True)
        )
        frames = np.arange(len(cost))[:, None]
        kept = frames, np.lexsort((index, cost))[:, : self.best_cost.shape[1]]
        top = _bin_of(cost[kept][:, 0], sigma)[0]
        bins = self._bins_below(top, sigma) + other._bins_below(top, sigma)
        return Ranking(index[kept], cost[kept], pose[kept], bins, self.n_invalid + other.n_invalid)

    def log_sum_exp(self, sigma: float) -> HostArray:
        """Per frame, ``log(sum(exp(-cost / sigma)))``, to about 1e-7."""
        weights = np.exp2(-_OCTAVES_PER_BIN * np.arange(_N_BINS)) / _ONE
        with np.errstate(divide="ignore"):
            rest = np.log((self.bins * weights).sum(axis=1))
        top = _bin_of(self.best_cost[:, 0], sigma)[0]
        return np.asarray(rest + top * _OCTAVES_PER_BIN * np.log(2))

    def _bins_below(self, top: HostArray, sigma: float) -> HostArray:
        drop = np.clip(top - _bin_of(self.best_cost[:, 0], sigma)[0], 0, _N_BINS).astype(int)
        padded = np.pad(self.bins, ((0, 0), (_N_BINS, 0)))
        return np.take_along_axis(padded, _N_BINS + np.arange(_N_BINS) - drop[:, None], axis=1)


class Ranker:
    """Scores poses against fixed frames. Only costs that can still matter leave the device."""

    def __init__(
        self,
        rig: Rig,
        camera: Camera,
        frames: HostArray,
        *,
        top_k: int,
        tau: float,
        sigma: float,
        cull: bool,
        device: Device,
        threads: int,
        pass_bytes: int,
    ) -> None:
        self._engine = open_engine(device, model_of(rig), view_of(camera, cull), threads)
        self._observed = self._engine.observe(frames, None, 1.0, error_cap(tau, camera.shape))
        self._sigma, self._pass_bytes = sigma, pass_bytes
        self._n_seen = 0
        self.ranking = Ranking.empty(len(frames), top_k, rig.pose_length)
        self.n_valid = to_host(self._observed.n_valid)

    @staticmethod
    def memory_needed(
        rig: Rig,
        camera: Camera,
        n_frames: int,
        batch: tuple[int, int],
        top_k: int,
        backend: Backend,
        threads: int,
    ) -> Needs:
        """The most bytes on the host and on a GPU, to add `batch`es of (lists, poses)."""
        n_lists, n_poses = batch
        column = _column_bytes(n_lists, n_frames, rig.pose_length)
        scoring = {"scoring": min(n_poses * column, max(column, RANKING_PASS_BYTES[backend]))}
        engine = {
            "observed frames": observed_bytes(n_frames, camera),
            "drawing": scratch_bytes(rig, camera, backend, threads),
        }
        rankings = _RANKINGS_WHILE_MERGING * n_frames * ranking_bytes(top_k, rig.pose_length)
        host = scoring | {"the best poses": rankings}
        return Needs(host, scoring | engine) if backend == "gpu" else Needs(host | engine, {})

    def add(self, poses: HostArray, first: int, table: HostArray | None = None) -> None:
        """Take in (1 or frames, n, P) poses numbered from `first`. `table` gets their costs."""
        n_frames, done = len(self.ranking.bins), 0
        column_bytes = _column_bytes(len(poses), n_frames, poses.shape[2])
        while done < poses.shape[1]:
            wanted = min(poses.shape[1] - done, max(_FIRST_PASS, _PASS_GROWTH * self._n_seen))
            length = next(spans(wanted, column_bytes, self._pass_bytes)).stop
            some = poses[:, done : done + length]
            cost = self._engine.score(self._engine.floats(some), self._observed)
            if table is not None:
                deliver(table[:, done : done + length], cost)
            self._take(some, first + done, cost)
            done, self._n_seen = done + length, self._n_seen + length

    def _take(self, poses: HostArray, first: int, all_costs: Array) -> None:
        known, sigma = self.ranking, self._sigma
        reach = sigma * np.log(2) * _OCTAVES_PER_BIN * (_N_BINS + 1)
        cutoff = np.maximum(known.best_cost[:, -1], known.best_cost[:, 0] + reach)
        at, cost, n_invalid = self._engine.shortlist(all_costs, cutoff)
        frame, column = np.divmod(at, poses.shape[1])
        fresh = Ranking.empty(*known.best_pose.shape)._replace(n_invalid=n_invalid)

        best = np.flatnonzero(cost <= known.best_cost[frame, -1])
        best = best[np.lexsort((column[best], cost[best], frame[best]))]
        rank = np.arange(len(best)) - np.searchsorted(frame[best], frame[best])
        best, rank = (values[rank < known.best_cost.shape[1]] for values in (best, rank))
        place = frame[best], rank
        fresh.best_index[place], fresh.best_cost[place] = first + column[best], cost[best]
        fresh.best_pose[place] = poses[frame[best] % len(poses), column[best]]
        self.ranking = merged = known.merged(fresh, sigma)

        bins, value = _bin_of(cost, sigma)
        depth = _bin_of(merged.best_cost[:, 0], sigma)[0][frame] - bins
        kept = depth < _N_BINS
        np.add.at(
            merged.bins.reshape(-1), frame[kept] * _N_BINS + depth[kept].astype(int), value[kept]
        )


def ranking_bytes(top_k: int, pose_length: int) -> int:
    """The size of one frame's `Ranking`, with its count of valid pixels."""
    index, cost, pose, count = 8, 8, 4 * pose_length, 8
    return top_k * (index + cost + pose) + (_N_BINS + 2) * count


def _column_bytes(n_lists: int, n_frames: int, pose_length: int) -> int:
    """The working memory for one pose of each list, and its cost in each frame."""
    return n_lists * pose_bytes(pose_length) + n_frames * _BYTES_PER_COST


def _bin_of(cost: HostArray, sigma: float) -> tuple[HostArray, HostArray]:
    """Each likelihood's bin, as a whole float, and its fixed-point value within that."""
    octaves = np.minimum(cost, 1e100) * (-1 / (sigma * np.log(2)))
    bins = np.floor(octaves / _OCTAVES_PER_BIN)
    return bins, np.rint(np.exp2(octaves - bins * _OCTAVES_PER_BIN) * _ONE).astype(np.int64)
