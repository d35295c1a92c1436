"""Simulated detector frames, for the demo."""

import numpy as np
from numpy.typing import NDArray

_PEDESTAL_ADU = 80.0
_PHOTON_ADU = 150.0
_NOISE_ADU = 6.0
_SHARED_CHARGE_FRACTION = 0.3
_COLUMNS_PER_ADC = 16
_FRAMES_AT_A_TIME = 100


def photon_frames(shape: tuple[int, int, int], seed: int = 0) -> NDArray[np.uint16]:
    """Frames of a charge-integrating X-ray detector that sees faint powder rings.

    Each pixel has its own pedestal and gain, and each block of columns its own offset. Some
    photons share their charge with a neighbour, which fills the valley between the peaks.
    """
    n_frames, rows, cols = shape
    rng = np.random.default_rng(seed)
    y, x = np.ogrid[-1 : 1 : rows * 1j, -1 : 1 : cols * 1j]
    rings = ((0.3, 0.9), (0.6, 0.5), (0.85, 0.25))
    rate = 0.02 + sum(peak * np.exp(-(((np.hypot(x, y) - at) / 0.06) ** 2)) for at, peak in rings)
    adc_offset = rng.normal(0, 5, cols // _COLUMNS_PER_ADC + 1).repeat(_COLUMNS_PER_ADC)[:cols]
    pedestal = rng.normal(_PEDESTAL_ADU + adc_offset, 3, (rows, cols))
    gain = rng.normal(_PHOTON_ADU, 4, (rows, cols))

    frames = np.empty(shape, np.uint16)
    for start in range(0, n_frames, _FRAMES_AT_A_TIME):
        block = frames[start : start + _FRAMES_AT_A_TIME]
        photons = rng.poisson(rate, block.shape)
        lost = np.maximum(0, 1 - rng.random(block.shape, np.float32) / _SHARED_CHARGE_FRACTION)
        signal = gain * np.maximum(0, photons - lost)
        noise = _NOISE_ADU * rng.standard_normal(block.shape, np.float32)
        block[...] = np.maximum(0, np.rint(pedestal + signal + noise))
    return frames
