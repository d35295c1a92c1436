"""Calibrated frames on the CPU: threads around the Numba kernel, each with its own pixels."""

import threading
from typing import Any

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.device.threads import for_each_span
from gpukernels.histogram.keys import Keys
from gpukernels.photons.check import N_SIGNS
from gpukernels.photons.cpu_signals import CpuStream
from gpukernels.photons.numba_kernels import signals
from gpukernels.photons.signals import SignalMaps
from gpukernels.photons.sums import Summing


class CpuCalibrator(CpuStream):
    """Holds the sum under way in host memory."""

    def __init__(
        self,
        maps: SignalMaps,
        summing: Summing,
        batch_shape: tuple[int, ...],
        dtype: np.dtype[Any],
        threads: int,
    ) -> None:
        super().__init__(maps, dtype, threads)
        self._summing, self._batch_size = summing, batch_shape[0]
        self._sums = np.empty(maps.gain.shape[1])
        self._n_invalid = np.zeros(len(self._sums), np.uint64)
        self._adding_signs = threading.Lock()

    def convert(self, frames: HostArray, keys: Keys, pending: int) -> tuple[HostArray, HostArray]:
        """The (sums, pixels) that `frames` complete after `pending` others, and their signs."""
        n_summed = self._summing.n_summed
        out = np.empty(((pending + len(frames)) // n_summed, len(self._sums)), np.float32)
        signs = np.zeros((len(frames), N_SIGNS), np.int64)
        # Frames that must be copied to be read are taken a batch at a time.
        is_plain = frames.flags.c_contiguous and frames.flags.aligned and frames.dtype.isnative
        step = max(1, len(frames)) if is_plain else self._batch_size
        for first in range(0, len(frames), step):
            part, (done, place) = slice(first, first + step), divmod(pending + first, n_summed)
            self._convert(self._samples(frames[part]), keys[part], place, out[done:], signs[part])
        return out.view(self._summing.result_dtype()), signs

    def finish(self, n_sums: int, on_device: bool) -> HostArray:
        """The sum under way as (1, pixels), or with no `n_sums`, as (0, pixels)."""
        out = np.empty((n_sums, len(self._sums)), np.float32)
        if n_sums:
            signals.hand_out(self._sums, self._summing.photon_energy, out[0])
        return out.view(self._summing.result_dtype())

    def take_invalid(self) -> HostArray:
        """Each pixel's invalid samples, which are then counted afresh."""
        taken, self._n_invalid = self._n_invalid, np.zeros(len(self._sums), np.uint64)
        return taken

    def _convert(
        self, samples: HostArray, keys: Keys, pending: int, out: HostArray, signs: HostArray
    ) -> None:
        def convert_pixels(start: int, stop: int) -> None:
            own_signs = np.zeros_like(signs)
            signals.calibrate_pixels(
                *(samples, keys, start, stop, self._maps, self._summing, pending),
                *(signals.new_scratch(), self._sums, out, self._n_invalid, own_signs),
            )
            with self._adding_signs:
                np.add(signs, own_signs, out=signs)

        for_each_span(convert_pixels, samples.shape[1], signals.TILE, self._threads_for(samples))
