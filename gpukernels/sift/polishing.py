"""Refine a transform on the intensities of two images.

Both images lose their hot pixels, and are sampled through the same smooth kernel, whose blur does
not depend on the sub-pixel shift as bilinear interpolation's does. Gauss-Newton steps then fit the
motion with a gain and an offset. Each pixel has nine *terms*: the derivatives for the six affine
numbers, the gain and the offset, and last its residual. The derivatives are the mean of both
images', since noise in one alone would pull the gain towards zero.

Tukey's weight drops a pixel whose two gradients disagree, or whose residual is more than noise, a
shift of one pixel and a rough gain could explain. Noise alone would be too strict a limit on a dark
ground, where it would drop the very beads that tell the motion.
"""

from math import prod
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from gpukernels._checks import as_array, positive_number, require_choice
from gpukernels.device import Backend, Device, select_backend
from gpukernels.device.arrays import Array, to_host
from gpukernels.sift import checks, contrast
from gpukernels.sift.cuda_polishing import CudaPixels
from gpukernels.sift.fitting import MINIMAL_PAIRS, Floats, Model, transform_points
from gpukernels.sift.scale_space import POLISH_TERMS
from gpukernels.sift.warping import checked_matrices

if TYPE_CHECKING:
    from gpukernels.sift.cpu_polishing import CpuPixels

_MAX_STEPS = 20
_SETTLED_PIXELS = 1e-3
_FEWEST_PIXELS = 100
_LEAST_CORRELATION = 0.25
_TUKEY = 5.0
_LONGEST_STRIDE = 20
_SAMPLES_FOR_SCALE = 1 << 13
# Directions in the affine numbers (xx, xy, x shift, yx, yy, y shift) that each model may move in.
_SHIFTS = [(0, 0, 1, 0, 0, 0), (0, 0, 0, 0, 0, 1)]
_TURN, _GROWTH = (0, -1, 0, 1, 0, 0), (1, 0, 0, 0, 1, 0)
_DIRECTIONS: dict[str, ArrayLike] = {
    "translation": _SHIFTS,
    "rigid": [*_SHIFTS, _TURN],
    "similarity": [*_SHIFTS, _TURN, _GROWTH],
    "affine": np.eye(6),
}


def polish(
    reference: ArrayLike | Array,
    image: ArrayLike | Array,
    matrix: ArrayLike,
    model: Model = "rigid",
    *,
    mask: ArrayLike | Array | None = None,
    max_shift: float = 3.0,
    device: Device = "auto",
) -> Floats | None:
    """Refine `matrix`, which maps `reference` to `image` to within about a pixel.

    The two may differ in dtype, brightness and contrast. Hot and non-finite pixels are ignored.

    Parameters
    ----------
    reference, image
        Grey or RGB, of any real dtype.
    matrix
        (3, 3), with a last row of 0, 0, 1.
    model
        How the matrix may change. Any but ``"homography"``.
    mask
        Non-zero for the pixels to use, in both images.
    max_shift
        Give up once a corner has moved by this many pixels.
    device
        As for `SiftPlan`.

    Returns
    -------
    numpy.ndarray or None
        The better matrix, or None if the images do not settle on one.
    """
    require_polishable(model)
    start = checked_matrices(to_host(matrix)[None], 1)[0]
    if start[2].tolist() != [0, 0, 1]:
        raise ValueError(f"The last row of the matrix must be 0, 0, 1, not {start[2]}.")
    images = as_array("reference", reference), as_array("image", image)
    for each in images:
        checks.real_dtype(each.dtype)
        mask = checks.checked_mask(mask, checks.image_shape(each.shape))
    max_shift = positive_number("max_shift", max_shift)
    polisher = Polisher(model, mask, select_backend(device, *images))
    return polisher.refine(
        polisher.prepare(images[0]), polisher.prepare(images[1]), start, max_shift
    )


def require_polishable(model: str) -> None:
    """Refuse a model that the polish cannot move in."""
    require_choice("model", model, MINIMAL_PAIRS)
    if model not in _DIRECTIONS:
        raise ValueError(
            f"The polish needs one of the models {', '.join(_DIRECTIONS)}, not {model}."
        )


class Polisher:
    """The steps of `polish`, so that an image need be prepared only once."""

    def __init__(self, model: Model, mask: Array | None, backend: Backend) -> None:
        motions = np.array(_DIRECTIONS[model], float)
        self._basis = np.zeros((len(motions) + 2, POLISH_TERMS - 1))
        self._basis[:-2, :6], self._basis[-2:, 6:] = motions, np.eye(2)
        self._is_rigid = model == "rigid"
        self._pixels: CpuPixels | CudaPixels
        if backend == "gpu":
            self._pixels = CudaPixels(mask)
        else:
            from gpukernels.sift import cpu_polishing  # Numba takes a while to import.

            self._pixels = cpu_polishing.CpuPixels(mask)

    def prepare(self, image: Array) -> Array:
        """A float32 plane without hot pixels, whose bulk has mean 0 and deviation 1."""
        step = max(1, int((prod(image.shape[:2]) / _SAMPLES_FOR_SCALE) ** 0.5))
        plain = image[..., 0] if image.shape[2:] == (1,) else image
        sample = contrast.grey(to_host(plain[::step, ::step])).astype(float)
        sample = np.sort(sample[np.isfinite(sample)])
        if not len(sample):
            return self._pixels.despike(plain, 0.0, 1.0)
        bulk = sample.clip(sample[len(sample) // 20], sample[-1 - len(sample) // 20])
        is_flat = bulk[0] == bulk[-1]
        return self._pixels.despike(plain, bulk.mean(), 1.0 if is_flat else 1 / bulk.std())

    def refine(
        self, reference: Array, image: Array, start: Floats, max_shift: float
    ) -> Floats | None:
        """`polish` for two prepared planes."""
        height, width = reference.shape
        if min(*reference.shape, *image.shape) < 10:
            return None
        corners = [(0, 0), (width - 1, 0), (0, height - 1), (width - 1, height - 1)]
        fixed = self._pixels.resampler(reference, reference.shape)(np.eye(3))
        resample = self._pixels.resampler(image, reference.shape)
        sum_products = self._pixels.product_summer(fixed)
        matrix, gain, offset, noise = start, 1.0, 0.0, 1.0
        stride, last_travel = 1.0, np.zeros(8)
        for done in range(_MAX_STEPS):
            sums = sum_products(resample(matrix), gain, offset, noise)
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
