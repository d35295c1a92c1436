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

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from gpukernels._checks import as_array, positive_number, require_choice
from gpukernels.device import Backend, Device, select_backend
from gpukernels.device.arrays import Array, to_host
from gpukernels.sift import checks
from gpukernels.sift.cuda_polishing import CudaPolisher
from gpukernels.sift.fitting import MINIMAL_PAIRS, Floats, Model
from gpukernels.sift.polish_tasks import POLISH_TERMS, PolishTask
from gpukernels.sift.warping import checked_matrices

if TYPE_CHECKING:
    from gpukernels.sift.cpu_polishing import CpuPolisher

_SHORTEST_SIDE = 10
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
    reference_plane, plane = map(polisher.prepare, images)
    return polisher.refine([PolishTask(reference_plane, plane, start, max_shift)])[0]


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
        basis = np.zeros((len(motions) + 2, POLISH_TERMS - 1))
        basis[:-2, :6], basis[-2:, 6:] = motions, np.eye(2)
        self._steps: CpuPolisher | CudaPolisher
        if backend == "gpu":
            self._steps = CudaPolisher(basis, model == "rigid", mask)
        else:
            from gpukernels.sift import cpu_polishing  # Numba takes a while to import.

            self._steps = cpu_polishing.CpuPolisher(basis, model == "rigid", mask)

    def prepare(self, image: Array) -> Array:
        """A float32 plane without hot pixels, whose bulk has mean 0 and deviation 1."""
        step = max(1, int((prod(image.shape[:2]) / _SAMPLES_FOR_SCALE) ** 0.5))
        return self._steps.prepare(image[..., 0] if image.shape[2:] == (1,) else image, step)

    def refine(self, tasks: Sequence[PolishTask]) -> list[Floats | None]:
        """`polish` for pairs of prepared planes. A GPU takes all of the same shapes at once."""
        by_shapes = defaultdict(list)
        for index, task in enumerate(tasks):
            shapes = (*task.reference.shape, *task.image.shape)
            if min(shapes) >= _SHORTEST_SIDE:
                by_shapes[shapes].append(index)
        found: dict[int, Floats | None] = {}
        for indices in by_shapes.values():
            found |= zip(indices, self._steps.refine([tasks[k] for k in indices]), strict=True)
        return [found.get(index) for index in range(len(tasks))]
