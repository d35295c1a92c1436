"""The polish on the CPU: Gauss-Newton steps around the Numba kernels."""

from collections.abc import Sequence

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import Array, HostArray, to_host
from gpukernels.sift import contrast
from gpukernels.sift.fitting import Floats, transform_points
from gpukernels.sift.numba_kernels import polishing
from gpukernels.sift.polish_tasks import MAX_STEPS, POLISH_TERMS, PolishTask

_SETTLED_PIXELS = 1e-3
_FEWEST_PIXELS = 100
_LEAST_CORRELATION = 0.25
_TUKEY = 5.0
_LONGEST_STRIDE = 20


class CpuPolisher:
    """Works on float32 planes, in which NaN marks the pixels that do not count.

    The rows of `basis` are the directions in the terms that a step may take.
    """

    def __init__(self, basis: Floats, is_rigid: bool, mask: Array | None) -> None:
        self._basis, self._is_rigid = basis, is_rigid
        self._unused = None if mask is None else to_host(mask) == 0

    def prepare(self, image: HostArray, step: int) -> HostArray:
        """The plane of an image, scaled by the bulk of every `step`-th row and column."""
        sample = contrast.grey(to_host(image[::step, ::step])).astype(float)
        sample = np.sort(sample[np.isfinite(sample)])
        if not len(sample):
            return self.despike(image, 0.0, 1.0)
        bulk = sample.clip(sample[len(sample) // 20], sample[-1 - len(sample) // 20])
        is_flat = bulk[0] == bulk[-1]
        return self.despike(image, bulk.mean(), 1.0 if is_flat else 1 / bulk.std())

    def despike(self, image: HostArray, centre: float, scale: float) -> HostArray:
        """The plane of ``(image - centre) * scale``, without hot pixels."""
        levels = contrast.grey(image)
        with np.errstate(over="ignore", invalid="ignore"):
            levels -= centre
            levels *= scale
            levels = np.ascontiguousarray(levels, np.float32)
        plane = np.full_like(levels, np.nan)
        polishing.despike(levels, plane)
        if self._unused is not None:
            plane[self._unused] = np.nan
        return plane

    def refine(self, tasks: Sequence[PolishTask]) -> list[Floats | None]:
        """The matrix that each pair settles on, if it does."""
        return [self._refine(*task) for task in tasks]

    def _refine(
        self, reference: HostArray, image: HostArray, start: Floats, max_shift: float
    ) -> Floats | None:
        height, width = reference.shape
        corners = [(0, 0), (width - 1, 0), (0, height - 1), (width - 1, height - 1)]
        fixed = resample(reference, reference.shape, np.eye(3))
        matrix, gain, offset, noise = start, 1.0, 0.0, 1.0
        stride, last_travel = 1.0, np.zeros(8)
        for done in range(MAX_STEPS):
            sums = sum_products(
                fixed, resample(image, reference.shape, matrix), gain, offset, noise
            )
            solution = self._solve(sums + np.triu(sums, 1).T)
            if solution is None:
                return None
            step, deviation, gained = solution
            change = -step[:6].reshape(2, 3)
            travel = (
                transform_points(self._motion(change, (height, width)), corners) - corners
            ).ravel()
            if done > 1:
                # Noise in the gradients shortens every step alike. Two in a row show by how much.
                left_over = float(travel @ last_travel / (last_travel @ last_travel))
                stride = np.clip(stride / max(1 - left_over, 0.25), 1, _LONGEST_STRIDE)
            matrix, last_travel = matrix @ self._motion(stride * change, (height, width)), travel
            gain, offset, noise = gain + step[6], offset + step[7], max(_TUKEY * deviation, 1e-3)
            so_far = transform_points(matrix, corners) - transform_points(start, corners)
            if gain <= 0 or np.abs(so_far).max() > max_shift:
                return None
            is_lost_in_noise = done > 1 and stride * gained < deviation**2
            if is_lost_in_noise or (done and stride * np.abs(travel).max() < _SETTLED_PIXELS):
                return matrix if _correlation(sums, gain) > _LEAST_CORRELATION else None
        return None

    def _solve(self, sums: Floats) -> tuple[Floats, float, float] | None:
        """The step, the deviation of the residuals after it, and the fall in their squares."""
        normal, right = self._basis @ sums[:-1, :-1] @ self._basis.T, self._basis @ sums[:-1, -1]
        weight, scales = sums[-2, -2], np.sqrt(np.diag(normal))
        if not (weight > _FEWEST_PIXELS and np.isfinite(sums).all() and scales.all()):
            return None
        scaled = normal / np.outer(scales, scales)
        if np.linalg.cond(scaled) > 1e6:  # Stripes, say, fix the motion in only one direction.
            return None
        step = np.linalg.solve(scaled, right / scales) / scales
        gained = float(step @ right)
        return step @ self._basis, float(np.sqrt(max(sums[-1, -1] - gained, 0) / weight)), gained

    def _motion(self, change: Floats, shape: tuple[int, int]) -> Floats:
        """The matrix of a small change about the centre."""
        motion, centre = np.eye(3), (np.array(shape[::-1]) - 1) / 2
        motion[:2] += change
        if self._is_rigid:
            motion[:2, :2] /= np.hypot(*motion[0, :2])
        motion[:2, 2] += centre - motion[:2, :2] @ centre
        return motion


def _correlation(sums: Floats, gain: float) -> float:
    """Of the two images, over the pixels that counted. It is near 0 if only noise did."""
    of_sum = 4 * gain**2 * (sums[6, 6] - sums[6, 7] ** 2 / sums[7, 7])
    return float((of_sum - sums[8, 8]) / (of_sum + sums[8, 8]))


def resample(plane: HostArray, shape: tuple[int, int], matrix: Floats) -> HostArray:
    """``out(p) = plane(matrix @ p)``, smoothed."""
    out = np.empty(shape, np.float32)
    polishing.resample(plane, np.ascontiguousarray(matrix), np.empty(8, np.float32), out)
    return out


def sum_products(fixed: HostArray, moved: HostArray, *levels: float) -> Floats:
    """The upper triangle of the summed products. `levels` are the gain, offset and noise."""
    terms = np.zeros((POLISH_TERMS, ceil_div(fixed.shape[1], 32) * 32), np.float32)
    sums = np.zeros((POLISH_TERMS, POLISH_TERMS))
    polishing.sum_products(fixed, moved, *levels, terms, sums)
    return sums
