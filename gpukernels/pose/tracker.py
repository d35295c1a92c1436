"""Follow an animal through clips, all of them advancing together one frame at a time."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device import Backend, Device
from gpukernels.device.arrays import HostArray, to_host
from gpukernels.pose.cameras import HeightCamera, view_of
from gpukernels.pose.clips import USUAL_RATE, Clip, Fits, clip_bytes, take, wrapped
from gpukernels.pose.engines import observed_bytes, open_engine, pose_bytes, scratch_bytes
from gpukernels.pose.priors import TIP_ENTRIES, Priors
from gpukernels.pose.records import TICKS_PER_UNIT, Found, Observed, Searches, error_cap
from gpukernels.pose.rig import YAW, model_of
from gpukernels.pose.settings import Freedom

#: A fit must share more than this with the outline, as intersection over union.
LEAST_IOU = 0.5
_OUTLINE_LEVEL = 0.3  # of the body's height
#: So many searches, of 64 poses a launch, fill a GPU.
SEARCHES_AT_ONCE = 128
_COLD_BOLDNESS, _SECOND_BOLDNESS = 3.0, 2.0
# A misfit above the usual one times the first, plus the second, is a jump.
_JUMP_FACTOR, _JUMP_MARGIN = 1.3, 0.05
_USUAL_MEMORY = 0.9
# So much of a change that the outline did not foretell is expected again.
_MOMENTUM = 0.5
# An outline that is rounder than this has no axis to speak of.
_ROUND = 1.3
# Steps grow with the root of the time between frames, within these multiples of 1/30 s.
_ELAPSED_RANGE = 0.25, 9.0


class TrackStatus(IntEnum):
    """What became of a frame. Unless it was tracked, it holds the last tracked pose."""

    TRACKED = 0
    LOST = 1
    EMPTY = 2
    UNDER_FLOOR = 3
    JUMPED = 4


class Tracker:
    """Fits a rig to clips whose windows `window` sees. No frame's or clip's fit depends on
    which others are fitted with it."""

    def __init__(
        self, priors: Priors, window: HeightCamera, device: Device, threads: int | None
    ) -> None:
        self._priors, self._settings = priors, priors.freedom.settings
        view = view_of(window, self._settings.cull or priors.anatomy.is_closed)
        self._engine = open_engine(device, model_of(priors.anatomy.with_tips()), view, threads)
        self._tau = error_cap(priors.tau, window.shape)
        self._full = priors.strategy(self._settings.generations)
        self._brief = priors.strategy(ceil_div(self._settings.generations, 2))

    def both_ways(self, frames: Clip) -> tuple[Fits, Fits]:
        """Rough fits to unrelated frames, along their headings and against them. Poses are kept
        whatever their status."""
        n = len(frames.number)
        twice = take(frames, np.tile(np.arange(n), 2))
        twice.heading[n:] += 180
        observed, rows = self._observe(twice), np.arange(2 * n)
        start = self._priors.placed(twice)
        found = self._search(
            observed, twice, rows, start, _COLD_BOLDNESS, 1 + (rows >= n), brief=True
        )
        fits = self._judged(observed, twice, found, np.zeros(2 * n, np.int64))
        return take(fits, slice(n)), take(fits, slice(n, None))

    def refined(self, frames: Clip, poses: HostArray, attempt: int) -> Fits:
        """Better fits to unrelated frames. Poses are kept whatever their status."""
        observed, rows = self._observe(frames), np.arange(len(poses))
        found = self._search(observed, frames, rows, poses, 1.0, attempt)
        return self._judged(observed, frames, found, np.zeros(len(rows), np.int64))

    def follow(self, frames: Clip, spans: Sequence[slice]) -> list[Fits]:
        """Track each of these runs of `frames` from a cold start."""
        first, stop = np.array([(span.start, span.stop) for span in spans]).T
        ends = np.cumsum(stop - first)
        origin = ends - (stop - first)
        results = blank_fits(ends[-1], len(self._priors.base))
        last = np.full((len(spans), len(self._priors.base)), np.nan)
        drift, usual_misfit = np.zeros(last.shape), np.full(len(spans), np.nan)
        for time in range((stop - first).max()):
            runs = np.flatnonzero(first + time < stop)
            is_seen = np.isfinite(frames.heading[first[runs] + time])
            last[runs[~is_seen]] = np.nan
            if not len(runs := runs[is_seen]):
                continue
            at = first[runs] + time
            now, before = take(frames, at), _outlines(frames, np.maximum(at - 1, first[runs]))
            carried = self._priors.carried(last[runs], before, now)
            elapsed = np.clip((now.time - before.time) * USUAL_RATE, *_ELAPSED_RANGE)
            start = self._priors.allowed(carried + _MOMENTUM * drift[runs])
            fits = self._fit(now, start, elapsed, usual_misfit[runs])
            fits.pose[fits.status != TrackStatus.TRACKED] = np.nan
            for column, values in zip(results, fits, strict=True):
                column[origin[runs] + time] = values
            change = fits.pose - carried
            change[:, YAW] = wrapped(change[:, YAW])
            went_on = fits.evaluations == self._full.generations * self._full.population
            drift[runs] = np.where(went_on[:, None], np.nan_to_num(change), 0)
            usual = _USUAL_MEMORY * usual_misfit[runs] + (1 - _USUAL_MEMORY) * fits.misfit
            usual_misfit[runs] = np.where(np.isnan(usual + last[runs, YAW]), fits.misfit, usual)
            last[runs] = fits.pose
        return [take(results, slice(*pair)) for pair in zip(origin, ends, strict=True)]

    def _fit(self, now: Clip, start: HostArray, elapsed: HostArray, usual: HostArray) -> Fits:
        """Fit one frame of each run: from `start`, and afresh if that is NaN or goes badly."""
        observed, n = self._observe(now), len(start)
        best = Found(self._priors.placed(now), np.full(n, np.inf), np.full(n, np.inf))
        generations = np.zeros(n, np.int64)
        is_warm = np.isfinite(start).all(axis=1) & ~self._is_reversed(now, start)
        expected = np.where(is_warm[:, None], start, np.nan)

        def attempt(
            rows: HostArray, poses: HostArray, boldness: HostArray | float, number: int
        ) -> None:
            past = expected[rows], elapsed[rows]
            found = self._search(observed, now, rows, poses, boldness, number, past=past)
            generations[rows] += self._full.generations
            wins = found.objective < best.objective[rows]
            for column, values in zip(best, found, strict=True):
                column[rows[wins]] = values[wins]

        fresh = best.pose.copy()
        if len(rows := np.flatnonzero(is_warm)):
            attempt(rows, start[rows], np.sqrt(elapsed[rows]), 0)
        tolerated = np.fmin(_JUMP_FACTOR * usual + _JUMP_MARGIN, self._settings.max_misfit)
        is_bad = ~is_warm | (_misfit(observed, best.cost) > tolerated)
        if len(rows := np.flatnonzero(is_bad)):
            rough = self._search(observed, now, rows, fresh[rows], _COLD_BOLDNESS, 3, brief=True)
            generations[rows] += self._brief.generations
            attempt(rows, rough.pose, 1.0, 4)
        # Later frames build on this one, and it has had no help from earlier ones.
        if len(rows := np.flatnonzero(~is_warm)):
            attempt(rows, best.pose[rows], _SECOND_BOLDNESS, 1)
            attempt(rows, best.pose[rows], 1.0, 2)
        return self._judged(observed, now, best, generations * self._full.population)

    def _is_reversed(self, now: Clip, poses: HostArray) -> HostArray:
        turn, is_free = self._priors.off_axis(poses, now), YAW in self._priors.free
        return np.asarray(is_free & (now.elongation > _ROUND) & (np.abs(turn) > 90))

    def _observe(self, frames: Clip) -> Observed:
        return self._engine.observe(frames.window, None, 1.0, self._tau)

    def _search(
        self,
        observed: Observed,
        frames: Clip,
        rows: HostArray,
        start: HostArray,
        boldness: HostArray | float,
        attempt: HostArray | int,
        *,
        brief: bool = False,
        past: tuple[HostArray, HostArray] | None = None,
    ) -> Found:
        priors, shift = self._priors, _shifts(frames.offset[rows], start.shape[1])
        past = past or (np.full(start.shape, np.nan), np.ones(len(rows)))
        outlines = _outlines(frames, rows)
        likeliest, stiffness = priors.springs(outlines, start, *past)
        searches = Searches(
            _with_tips(start - shift),
            np.ascontiguousarray((priors.freedom.limits - shift[..., None])[:, priors.free]),
            np.ascontiguousarray(likeliest),
            np.ascontiguousarray(stiffness),
            np.ascontiguousarray(priors.leaving(outlines)),
            priors.covariances(start, np.broadcast_to(boldness, len(rows))),
            rows.astype(np.int32),
            _keys(self._settings.seed, frames.number[rows], attempt),
        )
        found = self._engine.search(observed, self._brief if brief else self._full, searches)
        pose = np.tile(priors.base, (len(rows), 1))
        pose[:, priors.free] = found.pose[:, priors.free] + shift[:, priors.free]
        return found._replace(pose=pose)

    def _judged(
        self, observed: Observed, frames: Clip, found: Found, evaluations: HostArray
    ) -> Fits:
        """Check fits against their outlines and the floor."""
        engine, settings = self._engine, self._settings
        in_window = found.pose - _shifts(frames.offset, found.pose.shape[1])
        world, skinning = engine.kinematics(engine.floats(_with_tips(in_window)))
        anatomy = self._priors.anatomy
        level = max(settings.min_height, _OUTLINE_LEVEL * (anatomy.top - anatomy.bottom))
        overlap = engine.overlap(skinning, observed, level)
        iou, misfit = overlap.both / np.maximum(overlap.either, 1), _misfit(observed, found.cost)
        inner = np.flatnonzero(np.isfinite(anatomy.clearance[:-2]))
        status = np.select(
            [
                ~((iou > LEAST_IOU) & (misfit <= settings.max_misfit)),
                (to_host(world)[:, inner, 2, 3] < 0).any(axis=1),
            ],
            [TrackStatus.LOST, TrackStatus.UNDER_FLOOR],
            TrackStatus.TRACKED,
        )
        return Fits(
            found.pose, found.cost, misfit, iou, overlap.top, status.astype(np.uint8), evaluations
        )


def searching_bytes(
    freedom: Freedom, window: HeightCamera, n_searches: int, backend: Backend, threads: int
) -> int:
    """The most that a `Tracker` holds on one device, besides the clips and their fits."""
    rig, population, n_free = freedom.rig, freedom.settings.population, len(freedom.free) + 3
    state = 8 * n_free * (4 * n_free + population)
    search = population * pose_bytes(rig.pose_length + TIP_ENTRIES) + state + 12 * len(rig.vertices)
    # The frames, and the fits that are drawn on them.
    images = clip_bytes(n_searches, window.shape[0]) + 2 * observed_bytes(n_searches, window)
    return n_searches * search + images + scratch_bytes(rig, window, backend, threads)


def _outlines(frames: Clip, rows: HostArray) -> Clip:
    """Some frames, without a copy of their pixels."""
    return take(frames._replace(window=frames.window[:, :0]), rows)


def blank_fits(n: int, pose_length: int) -> Fits:
    """Those of empty frames."""
    cost, misfit, iou, top = np.full((4, n), np.nan)
    status = np.full(n, TrackStatus.EMPTY, np.uint8)
    pose = np.full((n, pose_length), np.nan)
    return Fits(pose, cost, misfit, iou, top, status, np.zeros(n, np.int64))


def _misfit(observed: Observed, cost: HostArray) -> HostArray:
    """The windows hold nothing but the animal, so the empty scene's cost is all its own."""
    return np.asarray(cost * TICKS_PER_UNIT / np.maximum(to_host(observed.empty_ticks), 1))


def _with_tips(poses: HostArray) -> HostArray:
    return np.pad(poses.astype(np.float32), ((0, 0), (0, TIP_ENTRIES)))


def _shifts(offset: HostArray, pose_length: int) -> HostArray:
    """Searches work about the window's centre."""
    return np.pad(offset, ((0, 0), (0, pose_length - 2)))


def _keys(seed: int, frames: HostArray, attempt: HostArray | int) -> HostArray:
    """An unrelated random stream for each try at each frame."""
    key = np.full(len(frames), seed, np.uint64)
    for word in 0, 8 * frames + attempt:
        key = (key + np.asarray(word, np.uint64)) * np.uint64(0xBF58476D1CE4E5B9) + np.uint64(1)
        key = (key ^ key >> 31) * np.uint64(0x94D049BB133111EB)
        key ^= key >> 29
    return key
