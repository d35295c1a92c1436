"""Dark runs on the CPU: batches and threads around the Numba kernels."""

from typing import Any

import numpy as np

from gpukernels.device.arrays import HostArray, read_only
from gpukernels.device.threads import for_each_span
from gpukernels.histogram.dark_sums import n_digits
from gpukernels.histogram.keys import Keys, frames_by_key
from gpukernels.histogram.numba_kernels import counting, summing
from gpukernels.histogram.stages import StageBits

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
        bits: StageBits,
        threads: int,
    ) -> None:
        self._terms, self._level, self._batch_frames = terms, level, batch_shape[0]
        self._dtype, self._invalid, self._threads = dtype, invalid, threads
        self._bits = bits

    def add(self, frames: HostArray, keys: Keys) -> None:
        """Add each frame to the sums of its key."""
        for key, chosen in frames_by_key(keys):
            sums = self._terms[key], self._level[key]
            if chosen[-1] - chosen[0] < len(chosen):
                self._sum(frames[chosen[0] : chosen[-1] + 1], *sums)
                continue
            for first in range(0, len(chosen), self._batch_frames):
                self._sum(frames[chosen[first : first + self._batch_frames]], *sums)

    def _sum(self, frames: HostArray, terms: HostArray, level: HostArray) -> None:
        # Frames that must be copied to be read are taken a batch at a time.
        step = min(self._batch_frames, summing.MAX_FRAMES_PER_CALL)
        if frames.flags.c_contiguous and frames.flags.aligned and frames.dtype.isnative:
            step = summing.MAX_FRAMES_PER_CALL
        settings = (self._invalid, n_digits(self._dtype), terms, level)
        for first in range(0, len(frames), step):
            piece = read_only(frames[first : first + step], self._dtype)
            samples = piece.reshape(len(piece), -1)

            def sum_pixels(start: int, stop: int, samples: HostArray = samples) -> None:
                if samples.dtype in (np.int64, np.uint64):
                    summing.sum_wide_darks(samples, start, stop, self._invalid, terms)
                    return
                if samples.dtype.kind == "f":
                    summing.raise_levels(samples, start, stop, *settings)
                summing.sum_darks(samples, start, stop, *settings, self._bits)

            threads = min(self._threads, 1 + samples.size // _SAMPLES_WORTH_A_THREAD)
            for_each_span(sum_pixels, samples.shape[1], counting.PANEL_PIXELS, threads)

    def read(self) -> tuple[HostArray, HostArray]:
        """Host copies of the terms and the levels."""
        return self._terms.copy(), self._level.copy()
