"""Poses on the CPU: scratch, lane layout and threads around the Numba kernels."""

from collections.abc import Callable
from math import prod

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels._simd import WIDTH, aligned_zeros
from gpukernels.device.arrays import HostArray
from gpukernels.device.threads import for_each_span
from gpukernels.pose.cameras import View
from gpukernels.pose.numba_kernels import posing, raster, scoring
from gpukernels.pose.numba_kernels.search import search
from gpukernels.pose.records import TICKS_PER_UNIT, Found, Observed, Overlap, Searches, Strategy
from gpukernels.pose.rig import Model

_POSES_WORTH_A_THREAD = 256
_FRAMES_WORTH_A_DRAWING = 16


class CpuEngine:
    """Runs each operation on host arrays. Poses and points must have come through `floats`."""

    def __init__(self, model: Model | None, view: View | None, threads: int) -> None:
        self._threads = threads
        if model is not None:
            self._model = model
        if view is not None:
            self._rows, self._cols = view.background.shape
            background = self._padded(view.background[None], 0.0).reshape(self._rows, -1)
            self._view = view._replace(background=background)

    def floats(self, array: HostArray) -> HostArray:
        """`array` as the kernels take it."""
        with np.errstate(over="ignore"):  # too large a value makes its pose invalid
            return np.require(array, np.float32, ["C", "A", "W", "E"])

    def kinematics(self, poses: HostArray) -> tuple[HostArray, HostArray]:
        """The world and skinning matrices, each (n, J, 3, 4)."""
        n_joints = len(self._model.parents)
        matrices = np.empty((2, len(poses), n_joints, 12), np.float32)

        def pose_span(start: int, stop: int) -> None:
            bones = scoring.new_bones(n_joints)
            for first in range(start, stop, WIDTH):
                posing.pose_joints(self._model, poses, first, *bones)
                _from_lanes(bones.world, matrices[0, first:])
                _from_lanes(bones.skin, matrices[1, first:])

        self._spread(pose_span, len(poses))
        world, skinning = matrices.reshape(2, len(poses), n_joints, 3, 4)
        return world, skinning

    def skin(self, skinning: HostArray) -> HostArray:
        """The vertices, (n, V, 3)."""
        vertices = np.empty((len(skinning), self._n_vertices, 3), np.float32)

        def skin_span(start: int, stop: int) -> None:
            matrices = scoring.new_bones(skinning.shape[1]).skin
            points = aligned_zeros((self._n_vertices, 3, WIDTH), np.float32)
            for first in range(start, stop, WIDTH):
                _to_lanes(skinning[first:], matrices)
                posing.skin_vertices(self._model, matrices, points)
                _from_lanes(points, vertices[first:])

        self._spread(skin_span, len(skinning))
        return vertices

    def rasterize(self, vertices: HostArray, faces: HostArray) -> HostArray:
        """The images, (n, rows, cols)."""
        images = np.empty((len(vertices), self._view.background.size), np.float32)

        def draw_span(start: int, stop: int) -> None:
            canvas = raster.new_canvas(vertices.shape[1], self._view)
            for first in range(start, stop, WIDTH):
                _to_lanes(vertices[first:], canvas.points)
                raster.draw(faces, self._view, self._cols, canvas)
                scoring.copy_images(self._view, canvas, images[first : first + WIDTH])

        self._spread(draw_span, len(vertices))
        return images.reshape(-1, *self._view.background.shape)[..., : self._cols]

    def observe(
        self, frames: HostArray, mask: HostArray | None, unit: float, tau: np.float32
    ) -> Observed:
        """Get (n, rows, cols) `frames` ready. `mask` has one image, or one for each."""
        with np.errstate(over="ignore"):
            depth = self._padded(frames, np.nan)
            depth *= np.float32(unit)
        missing = ~np.isfinite(depth)
        if self._view.pinhole:
            missing |= depth == 0
        if mask is not None:
            missing |= self._padded(mask, 0) == 0
        depth[missing] = np.nan
        ticks = np.empty((len(depth), 1))
        scoring.sum_errors(self._view.background.reshape(1, -1), depth, tau, ticks)
        n_valid = depth.shape[1] - np.count_nonzero(missing, axis=1)
        return Observed(depth, ticks.ravel(), n_valid, tau)

    def compare(self, images: HostArray, observed: Observed) -> HostArray:
        """The (frames, n) costs of (groups, n, rows, cols) `images`."""
        n_groups, n = images.shape[:2]
        cost = np.empty((n_groups, len(observed.depth) // n_groups, n))
        depth = observed.depth.reshape(n_groups, cost.shape[1], -1)
        for group, drawn in enumerate(images):
            scoring.sum_errors(self._padded(drawn, 0.0), depth[group], observed.tau, cost[group])
        invalid = np.isnan(images[:, None]).any(axis=(3, 4))
        return np.where(invalid, np.inf, cost / TICKS_PER_UNIT).reshape(-1, n)

    def score(self, poses: HostArray, observed: Observed) -> HostArray:
        """The (frames, n) costs of (groups, n, P) `poses`. Each group has its share of frames."""
        n_groups, n = poses.shape[:2]
        share = len(observed.depth) // n_groups
        cost = np.empty((len(observed.depth), n))

        def score_span(start: int, stop: int) -> None:
            scene, scratch = (self._model, self._view, self._cols), self._new_scratch()
            for group in range(start // n, ceil_div(stop, n)):
                first, last = max(start - group * n, 0), min(stop - group * n, n)
                frames = group * share, (group + 1) * share
                output = cost[slice(*frames)], first
                some = poses[group, first:last]
                scoring.score_poses(*scene, some, observed, frames, *output, *scratch)

        self._spread(score_span, n_groups * n, 1 + share // _FRAMES_WORTH_A_DRAWING)
        return cost

    def shortlist(self, cost: HostArray, cutoff: HostArray) -> tuple[HostArray, ...]:
        """The flat places and values of finite costs up to each frame's `cutoff`, in any order,
        and each frame's count of infinite ones."""
        at = np.flatnonzero(cost <= np.minimum(cutoff, np.finfo(float).max)[:, None])
        return at, cost.ravel()[at], np.count_nonzero(cost == np.inf, axis=1)

    def search(self, observed: Observed, strategy: Strategy, searches: Searches) -> Found:
        """The best pose that each search finds."""
        best, costs = searches.start.copy(), np.empty((2, len(searches.start)))
        searches = searches._replace(covariance=searches.covariance.copy())
        n_dimensions = len(strategy.step)

        def search_span(start: int, stop: int) -> None:
            task = self._model, self._view, self._cols, observed, strategy
            samples = np.empty((strategy.population, best.shape[1]), np.float32)
            cost, scratch = np.empty((2, strategy.population)), self._new_scratch()
            elite = np.empty(len(strategy.weights), np.int64)
            for at in range(start, stop):
                own = [column[at] for column in searches[1:]]
                state = np.zeros((n_dimensions + 2, n_dimensions))
                costs[:, at] = search(*task, *own, best[at], samples, cost, elite, state, *scratch)

        for_each_span(search_span, len(best), 1, self._threads)
        return Found(best, *costs)

    def overlap(self, skinning: HostArray, observed: Observed, above: float) -> Overlap:
        """Draw one pose for each frame, and count the pixels that are higher than `above`."""
        images = self._padded(self.rasterize(self.skin(skinning), self._model.faces), 0.0)
        counts = np.empty((len(images), 3))
        scoring.count_overlap(images, observed.depth, np.float32(above), counts)
        return Overlap(*counts.T)

    @property
    def _n_vertices(self) -> int:
        return int(self._model.influence_joint.shape[1])

    def _new_scratch(self) -> tuple[scoring.Bones, raster.Canvas]:
        canvas = raster.new_canvas(self._n_vertices, self._view)
        return scoring.new_bones(len(self._model.parents)), canvas

    def _spread(self, work: Callable[[int, int], None], n_poses: int, effort: int = 1) -> None:
        grain = WIDTH * max(1, _POSES_WORTH_A_THREAD // (WIDTH * effort))
        for_each_span(work, n_poses, grain, self._threads)

    def _padded(self, images: HostArray, filler: float) -> HostArray:
        """A float32 (n, pixels) copy whose rows are whole runs."""
        shape = (len(images), self._rows, raster.padded_width(self._cols))
        padded = aligned_zeros(shape, np.float32)
        padded[..., : self._cols] = images
        padded[..., self._cols :] = filler
        return padded.reshape(len(images), prod(shape[1:]))


def _to_lanes(items: HostArray, lanes: HostArray) -> None:
    count = min(WIDTH, len(items))
    lanes.reshape(-1, WIDTH)[:, :count] = items[:count].reshape(count, -1).T


def _from_lanes(lanes: HostArray, items: HostArray) -> None:
    count = min(WIDTH, len(items))
    items[:count] = np.moveaxis(lanes[..., :count], -1, 0)
