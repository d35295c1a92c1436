"""Follow an animal through clips, all of them advancing together one frame at a time."""

from collections.abc import Sequence
from enum import IntEnum
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpukernels.device import Backend, Device
from gpukernels.device.arrays import HostArray, to_host
from gpukernels.pose.cameras import view_of
from gpukernels.pose.engines import observed_bytes, open_engine, pose_bytes, scratch_bytes
from gpukernels.pose.foreground import Clip, Finder
from gpukernels.pose.records import TICKS_PER_UNIT, Searches, error_cap
from gpukernels.pose.rig import SCALE, YAW, model_of

_COLD_BOLDNESS = 3.0
# A misfit above the usual one times the first, plus the second, is a jump.
_JUMP_FACTOR, _JUMP_MARGIN = 1.25, 0.02
_USUAL_MEMORY = 0.9
# Only the root coasts. Joint angles trade off against each other, so their changes are noisy.
_MOMENTUM, _ROOT_ENTRIES = 0.9, 6
#: One fit replaces another only if it explains this much more of the animal.
CLEAR_GAIN = 0.01
_PLACED = [0, 1, 2, YAW]


class TrackStatus(IntEnum):
    """What became of a frame. Unless it was tracked, it holds the last tracked pose."""

    TRACKED = 0
    LOST = 1
    EMPTY = 2


class Fits(NamedTuple):
    """The outcome for each frame of a clip. The pose is NaN unless the frame was tracked."""

    pose: HostArray
    cost: HostArray
    misfit: HostArray
    status: HostArray
    evaluations: HostArray

    def take(self, frames: slice) -> "Fits":
        """Some of the frames."""
        return Fits(*(column[frames] for column in self))


class _Memory:
    """What each clip's past says about its next frame."""

    def __init__(self, n_clips: int, pose_length: int, start: HostArray | None) -> None:
        self._latest = np.full((n_clips, pose_length), np.nan if start is None else start)
        self._velocity = np.zeros((n_clips, pose_length))
        self._usual_misfit = np.full(n_clips, np.nan)
        self._interrupted = np.zeros(n_clips, bool)

    def predicted(self, clips: HostArray) -> HostArray:
        """NaN if nothing has been tracked yet."""
        return np.asarray(self._latest[clips] + _MOMENTUM * self._velocity[clips])

    def tolerated(self, clips: HostArray) -> HostArray:
        """The misfit above which a cold start is tried too."""
        jump = np.nan_to_num(_JUMP_FACTOR * self._usual_misfit[clips] + _JUMP_MARGIN, nan=np.inf)
        return np.where(self._interrupted[clips], -np.inf, jump)

    def interrupt(self, clips: HostArray) -> None:
        self._interrupted[clips], self._velocity[clips] = True, 0
        self._usual_misfit[clips] = np.nan

    def learn(self, clips: HostArray, fits: Fits, restarted: HostArray) -> None:
        tracked = fits.status == TrackStatus.TRACKED
        self.interrupt(clips[~tracked])
        clips, pose, misfit = clips[tracked], fits.pose[tracked], fits.misfit[tracked]
        moved = (pose - self._latest[clips])[:, :_ROOT_ENTRIES]
        self._velocity[clips, :_ROOT_ENTRIES] = np.where(restarted[tracked, None], 0, moved)
        usual = _USUAL_MEMORY * self._usual_misfit[clips] + (1 - _USUAL_MEMORY) * misfit
        self._usual_misfit[clips] = np.where(np.isnan(usual), misfit, usual)
        self._latest[clips], self._interrupted[clips] = pose, False


class Tracker:
    """Fits a rig to the clips that `finder` cuts.

    The entries of each of `also_free` are fitted too, as one number.
    """

    def __init__(
        self,
        finder: Finder,
        device: Device,
        threads: int | None,
        also_free: Sequence[Sequence[int]] = (),
    ) -> None:
        self.finder, self._base, self._freedom = finder, finder.base, finder.freedom
        self._settings = settings = finder.freedom.settings
        self._strategy = finder.freedom.strategy(finder.base[SCALE], also_free)
        self._search_size = settings.population * settings.generations
        view = view_of(finder.window, settings.cull)
        self._engine = open_engine(device, model_of(finder.freedom.rig), view, threads)
        self._tau = error_cap(settings.tau, finder.window.shape)

    def follow(
        self, clips: Sequence[Clip], numbers: Sequence[range], start: HostArray | None = None
    ) -> list[Fits]:
        """Track clips whose frames have these `numbers`, from a cold start or the pose `start`.

        No clip's result depends on the others.
        """
        results = [self._blank_fits(len(frames)) for frames in numbers]
        memory = _Memory(len(clips), len(self._base), start)
        for time in range(max(map(len, numbers))):
            seen = np.array([clip.evidence[time : time + 1].any() for clip in clips])
            memory.interrupt(np.flatnonzero(~seen))
            if not len(live := np.flatnonzero(seen)):
                continue
            now = Clip(*_stacked(list(compress(clips, seen)), time))
            which = np.array([frames[time] for frames in compress(numbers, seen)])
            fits = self._fit(now, which, memory.predicted(live), memory.tolerated(live))
            memory.learn(live, fits, fits.evaluations > self._search_size)
            for row, i in enumerate(live):
                for column, values in zip(results[i], fits, strict=True):
                    column[time] = values[row]
        return results

    def _blank_fits(self, n: int) -> Fits:
        pose, cost = np.full((n, len(self._base)), np.nan), np.full(n, np.nan)
        status = np.full(n, TrackStatus.EMPTY, np.uint8)
        return Fits(pose, cost, cost.copy(), status, np.zeros(n, np.int64))

    def _fit(
        self, now: Clip, numbers: HostArray, predicted: HostArray, tolerated: HostArray
    ) -> Fits:
        """Fit one frame of each clip: from the predicted pose, and afresh if that goes badly."""
        observed = self._engine.observe(now.windows, None, 1.0, self._tau)
        empty_cost = to_host(observed.empty_ticks) / TICKS_PER_UNIT
        fits = self._blank_fits(len(numbers))
        strategy, shift = self._strategy, np.zeros(predicted.shape)
        shift[:, :2] = now.offset  # searches work about the window's centre

        def search(
            rows: HostArray, start: HostArray, boldness: float, attempt: ArrayLike
        ) -> tuple[HostArray, HostArray]:
            np.add.at(fits.evaluations, rows, self._search_size)
            limits = self._freedom.limits - shift[rows, :, None]
            searches = Searches(
                (start - shift[rows]).astype(np.float32),
                np.ascontiguousarray(limits[:, strategy.entry]),
                rows.astype(np.int32),
                np.full(len(rows), boldness),
                _keys(self._settings.seed, numbers[rows], attempt),
            )
            pose, cost = self._engine.search(observed, strategy, searches)
            return np.where(strategy.driver < 0, self._base, pose + shift[rows]), cost

        def misfit() -> HostArray:
            return np.asarray(1 - (empty_cost - fits.cost) / now.evidence)

        fits.cost[:] = np.inf
        if len(rows := np.flatnonzero(np.isfinite(predicted[:, 0]))):
            fits.pose[rows], fits.cost[rows] = search(rows, predicted[rows], 1.0, 0)
        tolerated = np.minimum(tolerated, self._settings.max_misfit)
        if len(rows := np.flatnonzero((misfit() > tolerated) | np.isinf(fits.cost))):
            both, heading = rows.repeat(2), np.arange(2 * len(rows)) % 2
            rough, _ = search(
                both, self._guesses(now.guess[both], heading), _COLD_BOLDNESS, 1 + heading
            )
            pose, cost = search(both, rough, 1.0, 3 + heading)
            cheaper = 2 * np.arange(len(rows)) + cost.reshape(-1, 2).argmin(axis=1)
            wins = cost[cheaper] < fits.cost[rows] - CLEAR_GAIN * now.evidence[rows]
            fits.pose[rows[wins]], fits.cost[rows[wins]] = pose[cheaper[wins]], cost[cheaper[wins]]
        fits.misfit[:] = misfit()
        lost = (fits.misfit > self._settings.max_misfit) | np.isinf(fits.cost)
        fits.status[:] = np.where(lost, TrackStatus.LOST, TrackStatus.TRACKED)
        fits.pose[lost] = np.nan
        return fits

    def _guesses(self, blobs: HostArray, heading: HostArray) -> HostArray:
        """Poses that lay the model's silhouette on each blob, one way round or the other."""
        model = self.finder.outline
        x, y, height, angle = blobs.T
        turn = angle - model.angle + 180 * heading
        centre = (model.x + 1j * model.y) * np.exp(1j * np.radians(turn))
        poses = np.tile(self._base, (len(blobs), 1))
        placed = x - centre.real, y - centre.imag, height - np.median(model.heights), turn
        poses[:, _PLACED] += np.transpose(placed) * np.isin(_PLACED, self._freedom.free)
        poses[:, YAW] -= 360 * np.rint(poses[:, YAW] / 360)
        return np.asarray(np.clip(poses, *self._freedom.limits.T))


def searching_bytes(finder: Finder, n_clips: int, backend: Backend, threads: int) -> int:
    """The most that a `Tracker` holds on one device, besides the clips and their fits."""
    rig, population = finder.freedom.rig, finder.freedom.settings.population
    n_free = len(finder.freedom.free) + SCALE.stop - SCALE.start
    state = 8 * n_free * (2 * n_free + population)
    search = population * pose_bytes(rig.pose_length) + state
    headings = 2
    frames = finder.clip_bytes(n_clips) + observed_bytes(n_clips, finder.window)
    return (
        n_clips * headings * search + frames + scratch_bytes(rig, finder.window, backend, threads)
    )


def fits_bytes(n_frames: int, pose_length: int) -> int:
    """The size of `Fits`."""
    return n_frames * 8 * (pose_length + len(Fits._fields) - 1)


def _stacked(clips: Sequence[Clip], time: int) -> list[HostArray]:
    return [np.array([values[time] for values in column]) for column in zip(*clips, strict=True)]


def _keys(seed: int, frames: HostArray, attempt: ArrayLike) -> HostArray:
    """An unrelated random stream for each try at each frame."""
    key = np.full(len(frames), seed, np.uint64)
    for word in 0, 8 * frames + attempt:
        key = (key + np.asarray(word, np.uint64)) * np.uint64(0xBF58476D1CE4E5B9) + np.uint64(1)
        key = (key ^ key >> 31) * np.uint64(0x94D049BB133111EB)
        key ^= key >> 29
    return key
