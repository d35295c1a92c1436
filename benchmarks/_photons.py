"""Frames for the photon benchmarks."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

NOISE = 10
_PHOTON_ADU = 600
_CLOUD_PIXELS = 0.3


class Run(NamedTuple):
    """Raw frames and their maps."""

    frames: NDArray[np.uint16]
    pedestal: NDArray[np.float64]
    gain: NDArray[np.float64] | None = None


def sparse_run(n_frames: int, side: int, n_photons: int) -> Run:
    """Photons whose charge spreads over neighbouring pixels, as in MOENCH."""
    rng = np.random.default_rng(0)
    pedestal = rng.normal(1000, 30, (side, side)).round()
    frames = np.empty((n_frames, side, side), np.uint16)
    for frame in frames:
        places = rng.uniform(1, side - 2, (2, n_photons, 1))
        pixels = places.round().astype(int) + np.arange(-1, 2)
        offsets = (pixels - places) / _CLOUD_PIXELS
        down, across = ndtr(offsets + 0.5 / _CLOUD_PIXELS) - ndtr(offsets - 0.5 / _CLOUD_PIXELS)
        signal = pedestal + rng.normal(0, NOISE, pedestal.shape)
        charge = _PHOTON_ADU * down[:, :, None] * across[:, None, :]
        np.add.at(signal, (pixels[0][:, :, None], pixels[1][:, None, :]), charge)
        frame[...] = signal.round()
    return Run(frames, pedestal)


def staged_run(n_frames: int, rows: int, cols: int) -> Run:
    """JUNGFRAU's samples, of which one in ten has switched its gain."""
    rng = np.random.default_rng(0)
    codes = np.array([0] * 18 + [1 << 14, 3 << 14], np.uint16)
    frames = rng.integers(1 << 14, size=(n_frames, rows, cols), dtype=np.uint16)
    for frame in frames:
        frame |= rng.choice(codes, frame.shape)
    pedestal = rng.normal(3000, 100, (3, rows, cols))
    gain = rng.normal(1, 0.03, pedestal.shape) * np.reshape([40, -1.5, -0.1], (3, 1, 1))
    return Run(frames, pedestal, gain)
