"""Where the zero peak of each frame lies, from a grid of its pixels, beside a job's own work."""

from collections.abc import Callable
from math import isqrt, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.jobs.detector.signals import SignalJob
from gpuflow.runtime import Context
from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import Array, to_host
from gpukernels.histogram import Corrections
from gpukernels.photons import Calibrator
from gpukernels.photons.zero_peak import is_zero_peak_off

_MOST_PIXELS = 1024
_FRAMES_AT_A_TIME = 64
# The raw sample, its signal, and the float64 arrays that find the peak.
_BYTES_PER_SAMPLE = 8 + 4 + 6 * 8
# In keV. Softer light is not told from a shift unless the noise is known.
_LEAST_PHOTON = 0.5


def checking_bytes(job: SignalJob, n_frames: int) -> int:
    """The host memory of a `ZeroCheck` that is given `n_frames` at a time."""
    n_pixels = min(_MOST_PIXELS, prod(job.source.shape[1:]))
    return min(n_frames, _FRAMES_AT_A_TIME) * n_pixels * _BYTES_PER_SAMPLE


class ZeroCheck:
    """Calibrates its pixels again, since the job's own signals may be rounded or summed."""

    def __init__(
        self, job: SignalJob, corrections: Callable[[slice, slice], Corrections], context: Context
    ) -> None:
        self._grid = _grid(*job.source.shape[1:])
        rows, cols = (
            len(range(n)[cut]) for n, cut in zip(job.source.shape[1:], self._grid, strict=True)
        )
        calibrator = Calibrator(
            rows, cols, job.source.dtype, corrections(*self._grid), device="cpu", threads=1
        )
        self._calibrator = context.resources.enter_context(calibrator)
        # A pedestal moves by ADU, whatever each pixel's gain.
        self._to_adu = np.abs(self._on_grid(job.calibration.gain))
        self._noise, self._least_photon = None, 0.0
        if job.calibration.noise is not None:
            self._noise = _typical(self._on_grid(job.calibration.noise))
        gain = _typical(self._to_adu)
        # A gain of 1 is how to ask for ADU.
        if gain not in (None, 1) and (kev := job.calibration.kev_per_unit):
            self._least_photon = _LEAST_PHOTON / kev * gain

    def is_off(self, batch: Array, keys: NDArray[Any] | None) -> NDArray[np.bool_]:
        """For each frame. With a tracked pedestal, all must be given in order."""
        found = np.empty(len(batch), bool)
        for first in range(0, len(batch), _FRAMES_AT_A_TIME):
            frames = slice(first, first + _FRAMES_AT_A_TIME)
            raw = to_host(batch[frames, *self._grid])
            signals = self._calibrator.convert(raw, None if keys is None else keys[frames]).values
            in_adu = (signals * self._to_adu).reshape(len(raw), -1)
            found[frames] = is_zero_peak_off(in_adu, self._noise, self._least_photon)
        return found

    def _on_grid(self, planes: Any) -> NDArray[np.float64]:
        """Stage 0 of the first key, which is like the others'."""
        return np.asarray(planes[(0,) * (planes.ndim - 2) + self._grid])


def _grid(rows: int, cols: int) -> tuple[slice, slice]:
    """Strides are odd, so that they do not keep to one channel of the readout."""
    down = ceil_div(rows, max(isqrt(_MOST_PIXELS), _MOST_PIXELS // cols)) | 1
    across = ceil_div(cols, _MOST_PIXELS // ceil_div(rows, down)) | 1
    return slice(None, None, down), slice(None, None, across)


def _typical(values: NDArray[np.float64]) -> float | None:
    usable = values[np.isfinite(values) & (values > 0)]
    return float(np.median(usable)) if usable.size else None
