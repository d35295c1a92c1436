"""A drifting specimen whose motion is known exactly, to try the workflows on."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_PIXELS_PER_GRAIN = 150
_PIXELS_PER_HOT_PIXEL = 8000


def drifting_frames(
    n_frames: int = 40, shape: tuple[int, int] = (256, 256), *, seed: int = 0
) -> tuple[NDArray[np.uint16], NDArray[np.float64]]:
    """Frames of absorbing grains, with shot noise and hot pixels, and the true matrix of each.

    Each grain is drawn where the matrix puts it, so no interpolation blurs the truth.

    Examples
    --------
    >>> frames, matrices = drifting_frames(3, (48, 64))
    >>> frames.shape, matrices.shape
    ((3, 48, 64), (3, 3, 3))
    """
    random = np.random.default_rng(seed)
    size = np.array(shape[::-1])
    n_grains = 2 * size.prod() // _PIXELS_PER_GRAIN
    grains = random.uniform(-0.2, 1.2, (n_grains, 2)) * size
    sigmas = 1.5 + random.exponential(1.2, (n_grains, 1))
    depths = random.uniform(0.1, 0.6, (n_grains, 1))
    hot = random.integers(size.prod(), size=size.prod() // _PIXELS_PER_HOT_PIXEL)

    frames = np.empty((n_frames, *shape), np.uint16)
    matrices = _wandering(n_frames, size, random)
    for frame, matrix in zip(frames, matrices, strict=True):
        centres = grains @ matrix[:2, :2].T + matrix[:2, 2]
        across, down = (
            np.exp(-0.5 * np.minimum(((np.arange(n) - at[:, None]) / sigmas) ** 2, 100))
            for n, at in zip(size, centres.T, strict=True)
        )
        frame[...] = random.poisson(20_000 * np.exp(-(depths * down).T @ across))
        frame.flat[hot] = 65_535
    return frames, matrices


def _wandering(n_frames: int, size: NDArray[Any], random: np.random.Generator) -> NDArray[Any]:
    """A slow curve and turn about the centre, with jitter. The first matrix is the identity."""
    time = np.linspace(0, 1, n_frames)
    shifts = 0.06 * size.min() * np.column_stack([time, -0.7 * np.sin(3 * time)])
    shifts[1:] += random.normal(0, 0.5, (n_frames - 1, 2))
    cosine, sine = np.cos(0.1 * time**2), np.sin(0.1 * time**2)
    matrices = np.tile(np.eye(3), (n_frames, 1, 1))
    matrices[:, :2, :2] = np.array([[cosine, -sine], [sine, cosine]]).transpose(2, 0, 1)
    centre = (size - 1) / 2
    matrices[:, :2, 2] = centre + shifts - matrices[:, :2, :2] @ centre
    return matrices
