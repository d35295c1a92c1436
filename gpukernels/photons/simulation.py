"""A simulated detector whose photons share their charge, for demos, examples and tests."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpukernels.histogram.simulation import CU_K_ALPHA

Floats: TypeAlias = NDArray[np.float64]
#: The share of the photons at each x and y that an object lets through.
Transmission: TypeAlias = Callable[[Floats, Floats], NDArray[np.floating | np.bool_]]

_PEDESTAL_ADU, _PHOTON_ADU = 2000.0, 480.0
_SAMPLES_AT_A_TIME = 1 << 20


class Exposure(NamedTuple):
    """Frames, and each photon's frame and place. Pixel centres are at whole numbers."""

    frames: NDArray[np.uint16]
    frame: NDArray[np.intp]
    x: Floats
    y: Floats


class SmallPixelDetector:
    """Like MOENCH under Cu K-alpha light: each photon leaves a Gaussian cloud of charge.

    Parameters
    ----------
    cloud
        The cloud's standard deviation, in pixels.
    signal_to_noise
        A photon's whole charge over one pixel's noise.

    Attributes
    ----------
    pedestal, noise
        In ADU, before rounding to whole ADU.
    gain
        In ADU/keV.

    Examples
    --------
    >>> SmallPixelDetector(rows=20, cols=30).expose(100).frames.shape
    (100, 20, 30)
    """

    def __init__(
        self,
        rows: int,
        cols: int,
        *,
        cloud: float = 0.3,
        signal_to_noise: float = 60,
        seed: int = 0,
    ) -> None:
        self._rng, self._cloud = np.random.default_rng(seed), cloud
        self.pedestal = self._rng.normal(_PEDESTAL_ADU, 60, (rows, cols))
        self.gain = self._rng.normal(1, 0.03, (rows, cols)) * _PHOTON_ADU / CU_K_ALPHA
        self.noise = self.gain * CU_K_ALPHA / signal_to_noise

    def darks(self, n_frames: int) -> NDArray[np.uint16]:
        """A new run without light."""
        return self.expose(n_frames, rate=0).frames

    def expose(
        self,
        n_frames: int,
        *,
        rate: float = 0.01,
        through: Transmission | None = None,
        drift: float = 0.0,
    ) -> Exposure:
        """A new run of `rate` photons a pixel a frame, as the pedestal rises by `drift` ADU."""
        rng, (rows, cols) = self._rng, self.pedestal.shape
        n_photons = rng.poisson(rate * n_frames * rows * cols)
        x, y = (rng.uniform(-0.5, n - 0.5, n_photons) for n in (cols, rows))
        if through is not None:
            passes = rng.random(n_photons) < through(x, y)
            x, y = x[passes], y[passes]
        frame = np.sort(rng.integers(n_frames, size=len(x)))

        frames = np.empty((n_frames, rows, cols), np.uint16)
        step = max(1, _SAMPLES_AT_A_TIME // (rows * cols))
        for start in range(0, n_frames, step):
            block = frames[start : start + step]
            ours = slice(*np.searchsorted(frame, (start, start + step)))
            values = self._energy(len(block), frame[ours] - start, x[ours], y[ours]) * self.gain
            values += self.pedestal + self.noise * rng.standard_normal(block.shape, np.float32)
            values += drift / n_frames * np.arange(start, start + len(block)).reshape(-1, 1, 1)
            block[...] = np.rint(values)
        return Exposure(frames, frame, x, y)

    def _energy(self, n_frames: int, frame: NDArray[np.intp], x: Floats, y: Floats) -> Floats:
        """In keV. Charge beyond the frame's edge is lost."""
        (rows, down), (cols, across) = map(self._shares, (y, x), self.pedestal.shape)
        energy = np.zeros((n_frames, *self.pedestal.shape))
        places = (frame[:, None, None], rows[:, :, None], cols[:, None, :])
        np.add.at(energy, places, CU_K_ALPHA * down[:, :, None] * across[:, None, :])
        return energy

    def _shares(self, at: Floats, length: int) -> tuple[NDArray[np.intp], Floats]:
        """Along one axis, the pixels around each photon and their shares of its charge."""
        from scipy.special import ndtr

        reach = int(np.ceil(3 * self._cloud))
        pixels = np.rint(at).astype(np.intp)[:, None] + np.arange(-reach, reach + 1)
        near, far = ((pixels + side - at[:, None]) / self._cloud for side in (-0.5, 0.5))
        inside = pixels.clip(0, length - 1)
        return inside, (ndtr(far) - ndtr(near)) * (inside == pixels)
