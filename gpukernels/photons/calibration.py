"""Frames as energy or as photon counts, alone or in sums."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from gpukernels._checks import real_number, whole_number
from gpukernels._needs import Needs
from gpukernels.device import Backend, Device, select_backend
from gpukernels.device.arrays import Array, gpu_holding, is_device_array
from gpukernels.histogram.corrections import Corrections, kernel_maps
from gpukernels.histogram.stages import GainStages
from gpukernels.photons.check import N_SIGNS, frame_status, share_below
from gpukernels.photons.signals import (
    SignalStream,
    as_frames,
    as_map,
    batch_frames,
    preparing_bytes,
    signal_maps,
    signal_maps_bytes,
)
from gpukernels.photons.sums import MAX_SUMMED, Summing

# The running sum, the count of invalid samples, and the copy of it that is handed out.
_STATE_BYTES = 3 * 8
_ENERGIES = (1e-30, 1e30)


def calibrate(
    frames: ArrayLike | Array,
    pedestal: ArrayLike | Array | None,
    gain: ArrayLike | Array | None = None,
    *,
    photon_energy: float | None = None,
    mask: ArrayLike | Array | None = None,
    invalid_value: float | None = None,
    gain_stages: GainStages = False,
    keys: ArrayLike | None = None,
    device: Device = "auto",
    threads: int | None = None,
) -> Array:
    """Each sample's signal, ``(float32(value) - float32(pedestal)) / float32(gain)``.

    Samples wider than 16 bits are subtracted in float64. Signals below 1.6e-30 are zero. Both
    back ends give the same bits.

    Parameters
    ----------
    frames
        ``(n, rows, cols)`` or one frame, of integers, float32 or float64.
    pedestal, gain, mask, invalid_value, gain_stages
        As for `gpukernels.histogram.Corrections`. One number stands for a whole map.
    photon_energy, keys, device, threads
        As for `Calibrator`, which also sums frames and prepares its maps only once.

    Returns
    -------
    array
        Shaped like `frames`, and on the GPU if they are: float32 with NaN where invalid, or with
        `photon_energy`, int32 with `INVALID_COUNT`.

    Examples
    --------
    >>> raw = np.uint16([[756, 920, 1076, 1080, 1400]])
    >>> calibrate(raw, 1000, 20)
    array([[-12.2,  -4. ,   3.8,   4. ,  20. ]], dtype=float32)
    >>> calibrate(raw, 1000, 20, photon_energy=8)
    array([[-2,  0,  0,  1,  3]], dtype=int32)
    """
    stack = as_frames(frames)
    rows, cols = stack.shape[-2:]
    n_frames = len(stack) if stack.ndim == 3 else 1
    maps = (as_map(pedestal, stack), as_map(gain, stack))
    with (
        gpu_holding(stack),
        Calibrator(
            rows,
            cols,
            stack.dtype,
            Corrections(*maps, mask, invalid_value, gain_stages),
            photon_energy=photon_energy,
            batch_size=max(1, min(n_frames, batch_frames(max(1, rows * cols), stack.dtype))),
            device=select_backend(device, stack),
            threads=threads,
        ) as calibrator,
    ):
        return calibrator.convert(stack, keys).values.reshape(stack.shape)


def calibrating_memory(
    n_pixels: int,
    dtype: np.dtype[Any],
    *,
    map_stages: int,
    n_frames: int,
    n_summed: int = 1,
    backend: Backend,
    threads: int,
) -> Needs:
    """What a `Calibrator` allocates, with one result.

    It is given `n_frames` at a time, C-contiguous. On a GPU they are pinned, and are its batch.
    `map_stages` counts the gain stages of all keys.
    """
    results = 4 * n_pixels * (n_frames // n_summed + 1)
    host = {
        "the kernel's maps": preparing_bytes(n_pixels, dtype, map_stages),
        "calibrated frames": results + 8 * N_SIGNS * n_frames * (threads + 1),
        "sums and invalid samples": _STATE_BYTES * n_pixels,
    }
    if backend == "cpu":
        from gpukernels.photons.numba_kernels.signals import SCRATCH_BYTES

        return Needs({**host, "kernel scratch": threads * SCRATCH_BYTES}, {})
    gpu = {
        "the kernel's maps": signal_maps_bytes(n_pixels, dtype, map_stages),
        "two batches of frames": 2 * n_frames * n_pixels * dtype.itemsize,
        "calibrated frames": results + 4 * (N_SIGNS + 1) * n_frames,
        "sums and invalid samples": _STATE_BYTES * n_pixels,
    }
    return Needs(host, gpu)


class Calibrated(NamedTuple):
    """What `Calibrator.convert` returns.

    Attributes
    ----------
    values
        ``(sums, rows, cols)``: the sums that these frames completed. CuPy's if the frames were.
    signs
        ``(frames, 3)`` on the host, for `share_below` and `frame_status`. They add up.
    """

    values: Array
    signs: NDArray[np.int64]

    @property
    def below(self) -> NDArray[np.float64]:
        """Each frame's share of negative signals."""
        return share_below(self.signs)

    @property
    def status(self) -> NDArray[np.uint8]:
        """Each frame's `FrameStatus`."""
        return frame_status(self.signs, sparse=False)


class Calibrator(SignalStream):
    """`calibrate` for a stream of frames. No bit depends on how they are batched.

    Parameters
    ----------
    rows, cols, dtype
        Of the raw frames.
    corrections
        The maps, the invalid samples and any drift.
    photon_energy
        Count photons, ``floor(signal / photon_energy + 0.5)`` in float32. Negative counts stay.
        Counts and their sums stop at 2**31 - 1 on either side.
    n_summed
        Add this many frames in order, in float64, and round the sum once. Photons are counted in
        each frame first. One invalid sample makes its sum invalid.
    batch_size
        Frames sent to a GPU at a time. The default fills each of two 32 MiB buffers.
    device, threads
        As for `gpukernels.histogram.PixelHistogram`.

    Examples
    --------
    >>> in_kev = Corrections(pedestal=[[1000]], gain=[[20]])
    >>> calibrator = Calibrator(1, 1, "uint16", in_kev, photon_energy=8, n_summed=2)
    >>> calibrator.convert(np.uint16([1080, 1400, 756]).reshape(3, 1, 1)).values
    array([[[4]]], dtype=int32)
    >>> calibrator.finish()
    array([[[-2]]], dtype=int32)
    """

    _taker = "calibrator"

    def __init__(
        self,
        rows: int,
        cols: int,
        dtype: DTypeLike,
        corrections: Corrections,
        *,
        photon_energy: float | None = None,
        n_summed: int = 1,
        batch_size: int | None = None,
        device: Device = "auto",
        threads: int | None = None,
    ) -> None:
        super().__init__(rows, cols, dtype, corrections, batch_size, device, threads)
        energy = 0.0
        if photon_energy is not None:
            energy = real_number("photon_energy", photon_energy, *_ENERGIES)
        self._summing = Summing(whole_number("n_summed", n_summed, 1, MAX_SUMMED), energy)
        self._pending = 0
        self._results_on_device = False
        maps = kernel_maps(corrections, self._frame_shape)
        prepared = signal_maps(maps, self._dtype, corrections.invalid_value)
        setup = (prepared, self._summing, self._batch_shape, self._dtype, self._threads)
        if self._backend == "gpu":
            from gpukernels.photons.cuda_calibration import CudaCalibrator

            self._engine = CudaCalibrator(*setup)
        else:
            from gpukernels.photons.cpu_calibration import CpuCalibrator

            self._engine = CpuCalibrator(*setup)

    @property
    def n_pending(self) -> int:
        """The frames in the sum that is not yet complete."""
        return self._pending

    def convert(self, frames: ArrayLike | Array, keys: ArrayLike | None = None) -> Calibrated:
        """Take a stack ``(n, rows, cols)`` or one frame. It may be overwritten afterwards.

        With maps by key, `keys` has a number from 0 for each frame.
        """
        with self._lock:
            engine = self._open_engine()
            stack, numbers = self._accept(frames, keys)
            values, signs = engine.convert(stack, numbers, self._pending)
            self._pending = (self._pending + len(stack)) % self._summing.n_summed
            self._results_on_device = is_device_array(stack)
        return Calibrated(values.reshape(len(values), *self._frame_shape), signs)

    def finish(self) -> Array:
        """End the sum that is under way. The result has it as its one frame, or is empty."""
        with self._lock:
            values = self._open_engine().finish(int(self._pending > 0), self._results_on_device)
            self._pending = 0
        return values.reshape(len(values), *self._frame_shape)

    def take_invalid(self) -> NDArray[np.uint64]:
        """Each pixel's invalid samples since this was last called, on the host."""
        with self._lock:
            counts: NDArray[np.uint64] = self._open_engine().take_invalid()
        return counts.reshape(self._frame_shape)
