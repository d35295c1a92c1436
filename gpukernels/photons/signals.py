"""A sample's signal, ``(float32(value) - float32(pedestal)) / float32(gain)``, and its maps.

Samples wider than 16 bits are subtracted in float64. Nothing is fused or replaced by a reciprocal.
"""

import threading
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gpukernels._checks import as_array, optional_whole_number, whole_number
from gpukernels._closing import Closing
from gpukernels.device import Backend, Device, select_backend
from gpukernels.device.arrays import Array, HostArray, is_device_array
from gpukernels.device.threads import thread_count
from gpukernels.histogram.corrections import (
    Corrections,
    Drift,
    Maps,
    key_count,
    making_maps_bytes,
)
from gpukernels.histogram.counts import FRAME_DTYPES, one_of
from gpukernels.histogram.frames import accept_dtype, as_stack, invalid_sample, require_stage_bits
from gpukernels.histogram.keys import Keys, checked_keys

#: A difference or quotient below this (1.6e-30) is zero. CuPy has GPUs flush denormals, and sums
#: of larger numbers are never denormal, so the back ends agree.
NEGLIGIBLE = np.float32(2.0**-99)
LEAST_NORMAL = np.finfo(np.float32).smallest_normal

_BATCH_BYTES = 32 << 20


class SignalMaps(NamedTuple):
    """The histogram's `Maps`, in the precision that signals are computed in.

    Attributes
    ----------
    pedestal, gain
        (keys * stages, pixels). NaN in `pedestal` marks the invalid.
    total, gate
        (pixels,) when tracking, which `weight` tells. Kernels update `total`.
    """

    pedestal: Array
    gain: Array
    total: Array
    gate: Array
    weight: float
    invalid: float
    adc_range: int
    top_code: int
    n_stages: int
    has_gain: bool


def signal_maps(maps: Maps, dtype: np.dtype[Any], invalid_value: float | None) -> SignalMaps:
    """`maps` for frames of `dtype`. Where float32 cannot hold a gain, samples are invalid."""
    if maps.bits.adc_range:
        require_stage_bits(dtype)
    with np.errstate(over="ignore"):
        pedestal = maps.pedestal.astype(pedestal_dtype(dtype))
        gain, gate = maps.gain.astype(np.float32), maps.gate.astype(np.float32)
    gate[(gate > 0) & (gate < LEAST_NORMAL)] = LEAST_NORMAL
    unusable = np.isinf(pedestal) | np.isinf(gain) | (np.abs(gain) < LEAST_NORMAL)
    pedestal[unusable] = np.nan
    if dtype.itemsize <= 2:  # It could show only in a negligible difference.
        pedestal[np.abs(pedestal) < NEGLIGIBLE] = 0
    total = np.where(unusable[0], np.nan, maps.pedestal[0]) if maps.weight else np.zeros(1)
    marks = (invalid_sample(invalid_value, dtype), *maps.bits)
    return SignalMaps(
        pedestal, gain, total, gate, maps.weight, *marks, maps.n_stages, maps.has_gain
    )


def signal_maps_bytes(n_pixels: int, dtype: np.dtype[Any], map_stages: int) -> int:
    """The most that `SignalMaps` hold. `map_stages` counts the stages of all keys."""
    per_stage = pedestal_dtype(dtype).itemsize + 4
    return n_pixels * (max(1, map_stages) * per_stage + 8 + 4)


def preparing_bytes(n_pixels: int, dtype: np.dtype[Any], map_stages: int) -> int:
    """The most host memory that the maps take, which is while they are made."""
    made = signal_maps_bytes(n_pixels, dtype, map_stages)
    return made + making_maps_bytes(n_pixels, max(1, map_stages))


def batch_frames(n_pixels: int, dtype: np.dtype[Any]) -> int:
    """The default `batch_size`."""
    return max(1, _BATCH_BYTES // (n_pixels * dtype.itemsize))


def as_frames(frames: Any) -> Array:
    """A stack or one frame, as an array."""
    array = as_array("frames", frames)
    if array.ndim not in (2, 3):
        raise ValueError(
            f"Frames must have shape (n, rows, cols) or (rows, cols), not {array.shape}."
        )
    return array


def as_map(values: Any, frames: Array) -> Any:
    """One number stands for a whole map."""
    is_number = values is not None and not is_device_array(values) and np.ndim(values) == 0
    return np.full(frames.shape[-2:], values) if is_number else values


class SignalStream(Closing):
    """What `Calibrator` and `ClusterFinder` share: the checks of frames, and the drift."""

    _taker: str
    _engine: Any = None

    def __init__(
        self,
        rows: int,
        cols: int,
        dtype: DTypeLike,
        corrections: Corrections,
        batch_size: int | None,
        device: Device,
        threads: int | None,
    ) -> None:
        self._frame_shape = (whole_number("rows", rows), whole_number("cols", cols))
        self._dtype = one_of("The frames' dtype", dtype, FRAME_DTYPES)
        self._n_keys = key_count(corrections)
        self._first_drift = corrections.drift
        self._threads = thread_count(threads)
        given = optional_whole_number("batch_size", batch_size)
        self._batch_shape = (given or batch_frames(rows * cols, self._dtype), *self._frame_shape)
        self._backend = select_backend(device)
        self._lock = threading.RLock()

    @property
    def device(self) -> Backend:
        """The back end that was chosen: ``"gpu"`` or ``"cpu"``."""
        return self._backend

    def drift(self) -> Drift:
        """The tracked pedestal after the frames so far. Put it in `Corrections` to carry on."""
        if self._first_drift is None:
            raise ValueError("No pedestal is tracked; give Corrections a drift.")
        with self._lock:
            total: HostArray = self._open_engine().running_total()
        return replace(self._first_drift, total=total.reshape(self._frame_shape))

    def close(self) -> None:
        """Release the maps, device memory and pinned buffers."""
        with self._lock:
            engine, self._engine = self._engine, None
            if engine is not None:
                engine.close()

    def _accept(self, frames: ArrayLike | Array, keys: ArrayLike | None) -> tuple[Array, Keys]:
        stack = as_stack(frames, self._frame_shape, self._backend)
        accept_dtype(stack.dtype, self._dtype, self._taker)
        return stack, checked_keys(keys, len(stack), self._n_keys)

    def _open_engine(self) -> Any:
        if self._engine is None:
            raise ValueError(f"This {self._taker} is closed; create a new one.")
        return self._engine


def pedestal_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """What samples of `dtype` are subtracted in."""
    return np.dtype(np.float32 if dtype.itemsize <= 2 else np.float64)
