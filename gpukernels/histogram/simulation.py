"""A simulated X-ray detector with known gains and faults, for demos, examples and tests."""

import numpy as np
from numpy.typing import NDArray

from gpukernels.histogram.bad_pixels import BadPixel

#: In keV.
CU_K_ALPHA = 8.048

_PEDESTAL_ADU = 1000.0
_PHOTON_ADU = 150.0
_NOISE_ADU = 6.0
_PHOTONS_PER_FRAME = 0.2
_SHARED_CHARGE_FRACTION = 0.3
_COLUMNS_PER_ADC = 16
_PIXELS_PER_FAULT = 400
_HOT_PHOTONS_PER_FRAME = 2.0
_NOISY_FACTOR = 3.0
_SAMPLES_AT_A_TIME = 1 << 20


class Detector:
    """A charge-integrating detector under Cu K-alpha light, about 0.2 photons a pixel a frame.

    Each pixel has its own pedestal, gain and noise, and each block of columns shares an offset
    in all three. Photons may pile up, and some leave only part of their charge in the pixel,
    which fills the valley below the peak. One pixel in 400 is dead, one hot and one noisy.

    Attributes
    ----------
    pedestal, noise
        In ADU, before rounding to whole ADU.
    gain
        In ADU/keV.
    faults
        The `BadPixel` flag that was planted in each pixel.

    Examples
    --------
    >>> Detector(rows=20, cols=30).frames(100).shape
    (100, 20, 30)
    """

    def __init__(self, rows: int, cols: int, seed: int = 0) -> None:
        self._rng = rng = np.random.default_rng(seed)

        def varied(mean: float, by_block: float, by_pixel: float) -> NDArray[np.float64]:
            blocks = rng.normal(mean, by_block, cols // _COLUMNS_PER_ADC + 1)
            return rng.normal(blocks.repeat(_COLUMNS_PER_ADC)[:cols], by_pixel, (rows, cols))

        self.pedestal = varied(_PEDESTAL_ADU, 30, 15)
        self.gain = varied(_PHOTON_ADU, 3, 2) / CU_K_ALPHA
        self.noise = varied(_NOISE_ADU, 0.3, 0.15)
        y, x = np.ogrid[-1 : 1 : rows * 1j, -1 : 1 : cols * 1j]
        self._rate = _PHOTONS_PER_FRAME * (1.2 - 0.3 * (x * x + y * y))

        self.faults = np.zeros((rows, cols), np.uint8)
        kinds = np.repeat(
            [BadPixel.DEAD, BadPixel.HOT, BadPixel.NOISY], rows * cols // _PIXELS_PER_FAULT
        )
        self.faults.flat[rng.choice(rows * cols, len(kinds), replace=False)] = kinds
        self._rate[self.faults == BadPixel.DEAD] = 0
        self._rate[self.faults == BadPixel.HOT] = _HOT_PHOTONS_PER_FRAME
        self.noise[self.faults == BadPixel.NOISY] *= _NOISY_FACTOR

    def darks(self, n_frames: int) -> NDArray[np.uint16]:
        """A new run without light."""
        return self._run(n_frames, 0 * self._rate, 0.0)

    def frames(self, n_frames: int, drift: float = 0.0) -> NDArray[np.uint16]:
        """A new run with light, over which the pedestal rises steadily by `drift` ADU."""
        return self._run(n_frames, self._rate, drift)

    def _run(self, n_frames: int, rate: NDArray[np.float64], drift: float) -> NDArray[np.uint16]:
        rng, n_pixels = self._rng, rate.size
        frames = np.empty((n_frames, *rate.shape), np.uint16)
        noise, pedestal = self.noise.astype(np.float32), self.pedestal.astype(np.float32)
        step = max(1, _SAMPLES_AT_A_TIME // n_pixels)
        for start in range(0, n_frames, step):
            block = frames[start : start + step]
            values = rng.standard_normal(block.shape, np.float32)
            values *= noise
            values += pedestal
            values += np.float32(drift / n_frames) * np.arange(
                start, start + len(block), dtype=np.float32
            ).reshape(-1, 1, 1)
            # Drawing each photon's frame is quicker than drawing each frame's photons.
            pixel = np.arange(n_pixels).repeat(rng.poisson(rate.ravel() * len(block)))
            share = np.minimum(rng.random(len(pixel)) / _SHARED_CHARGE_FRACTION, 1)
            signal = (share * CU_K_ALPHA * self.gain.ravel()[pixel]).astype(np.float32)
            frame = rng.integers(len(block), size=len(pixel))
            np.add.at(values.reshape(-1), frame * n_pixels + pixel, signal)
            block[...] = np.rint(values)
        return frames
