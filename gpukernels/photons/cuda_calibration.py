"""Calibrated frames on the GPU. Sums are made there, since energy is twice a raw frame's bytes."""

from typing import Any

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import (
    Array,
    DeviceArray,
    HostArray,
    Stream,
    copy_to_host,
    fill_with_zeros,
    is_device_array,
    load_cupy,
    to_host,
)
from gpukernels.device.launcher import LATER
from gpukernels.histogram.keys import Keys
from gpukernels.photons.check import N_SIGNS
from gpukernels.photons.cuda_signals import MODULE, Collect, CudaStream
from gpukernels.photons.signals import SignalMaps
from gpukernels.photons.sums import Summing


class CudaCalibrator(CudaStream):
    """Holds the sum under way in device memory. Kernels write results as their uint32 bits."""

    def __init__(
        self,
        maps: SignalMaps,
        summing: Summing,
        batch_shape: tuple[int, ...],
        dtype: np.dtype[Any],
        threads: int,
    ) -> None:
        super().__init__(maps, batch_shape, dtype, threads)
        self._summing, workspace = summing, self._workspace
        self._sums = workspace.empty((self._n_pixels,), np.float64, "the sums")
        self._n_invalid = workspace.zeros((self._n_pixels,), np.uint64, "the invalid samples")
        self._signs = workspace.empty((self._batch_size, N_SIGNS), np.uint32, "the signs")
        self._for_the_host: DeviceArray = None
        self._calibrate = self._bind(
            "calibrate_frames", *summing, LATER, self._sums, self._n_invalid, LATER
        )

    def convert(self, frames: Array, keys: Keys, pending: int) -> tuple[Array, HostArray]:
        """The (sums, pixels) that `frames` complete after `pending` others, and their signs."""
        n_summed, stays = self._summing.n_summed, is_device_array(frames)
        shape = ((pending + len(frames)) // n_summed, self._n_pixels)
        with self._workspace.device:
            out = (load_cupy().empty if stays else np.empty)(shape, np.uint32)
        signs = np.empty((len(frames), N_SIGNS), np.uint32)
        if not stays and self._for_the_host is None:
            shape = (ceil_div(self._batch_size, n_summed), self._n_pixels)
            self._for_the_host = self._workspace.empty(shape, np.uint32, "calibrated frames")

        def launch(batch: DeviceArray, keys: DeviceArray, part: slice, stream: Stream) -> Collect:
            done, place = divmod(pending + part.start, n_summed)
            ours = out[done : (pending + part.stop) // n_summed]
            target = ours if stays else self._for_the_host[: len(ours)]
            its_signs = self._signs[: len(batch)]
            fill_with_zeros(its_signs, stream)
            given = {"frames": batch, "n_frames": len(batch), "keys": keys, "signs": its_signs}
            self._calibrate(stream, **given, pending=place, out=target)

            def collect(stream: Stream) -> None:
                copy_to_host(signs[part], its_signs, stream)
                if len(ours) and not stays:
                    copy_to_host(ours, target, stream)

            return collect

        self._in_batches(frames, keys, launch)
        return out.view(self._summing.result_dtype()), signs.astype(np.int64)

    def finish(self, n_sums: int, on_device: bool) -> Array:
        """The sum under way as (1, pixels), or with no `n_sums`, as (0, pixels)."""
        with self._workspace.callers_stream() as stream:
            out = load_cupy().empty((n_sums, self._n_pixels), np.uint32)
            MODULE.kernel("hand_out").launch(
                *(self._sums, self._n_pixels, self._summing.photon_energy, out),
                threads=out.size,
                stream=stream,
            )
            return (out if on_device else to_host(out)).view(self._summing.result_dtype())

    def take_invalid(self) -> HostArray:
        """Each pixel's invalid samples, which are then counted afresh."""
        with self._workspace.callers_stream() as stream:
            taken = to_host(self._n_invalid)
            fill_with_zeros(self._n_invalid, stream)
        return taken
