"""Dark runs on the CPU: batches and threads around the Numba kernels."""

from typing import Any

import numpy as np

from gpukernels.device.arrays import HostArray, read_only
from gpukernels.device.threads import for_each_span
from gpukernels.histogram.dark_sums import n_digits
from gpukernels.histogram.numba_kernels import counting, summing

_SAMPLES_WORTH_A_THREAD = 1 << 21


class CpuSummer:
    """Holds the sums in host memory."""

    def __init__(
        self,
        terms: HostArray,
        level: HostArray,
        batch_shape: tuple[int, ...],
        dtype: np.dtype[Any],
        invalid: float,
        threads: int,
    ) -> None:
        self._terms, self._level, self._batch_frames = terms, level, batch_shape[0]
        self._dtype, self._invalid, self._threads = dtype, invalid, threads

    def add(self, frames: HostArray) -> None:
        """Add a stack of frames to the sums."""
        # Frames that must be copied to be read are taken a batch at a time.
        step = min(self._batch_frames, summing.MAX_FRAMES_PER_CALL)
        if frames.flags.c_contiguous and frames.flags.aligned and frames.dtype.isnative:
            step = summing.MAX_FRAMES_PER_CALL
        settings = (self._invalid, n_digits(self._dtype), self._terms, self._level)
        for first in range(0, len(frames), step):
            piece = read_only(frames[first : first + step], self._dtype)
            samples = piece.reshape(len(piece), -1)

            def sum_pixels(start: int, stop: int, samples: HostArray = samples) -> None:
                if samples.dtype in (np.int64, np.uint64):
                    summing.sum_wide_darks(samples, start, stop, self._invalid, self._terms)
                    return
                if samples.dtype.kind == "f":
                    summing.raise_levels(samples, start, stop, *settings)
                summing.sum_darks(samples, start, stop, *settings)

            threads = min(self._threads, 1 + samples.size // _SAMPLES_WORTH_A_THREAD)
            for_each_span(sum_pixels, samples.shape[1], counting.PANEL_PIXELS, threads)

    def read(self) -> tuple[HostArray, HostArray]:
        """Host copies of the terms and the levels."""
        return self._terms.copy(), self._level.copy()
