"""`PixelHistogram`: the public interface and all validation, for both back ends."""

import threading
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from gpukernels._checks import optional_whole_number, whole_number
from gpukernels._closing import Closing
from gpukernels._needs import Needs
from gpukernels.device import Backend, Device, select_backend
from gpukernels.device.arrays import Array, HostArray, is_device_array
from gpukernels.device.threads import thread_count
from gpukernels.histogram.axis import Axis, binning_bytes, table_length
from gpukernels.histogram.corrections import (
    Corrections,
    Drift,
    kernel_maps,
    key_count,
    making_maps_bytes,
    maps_bytes,
    needs_maps,
)
from gpukernels.histogram.counts import (
    FRAME_DTYPES,
    INVALID,
    MAX_FRAMES_PER_PASS,
    OVERFLOW,
    STORAGE_DTYPES,
    UNDERFLOW,
    SaturationWarning,
    counter_dtype,
    counts_bytes,
    one_of,
)
from gpukernels.histogram.cuda import CudaCounter
from gpukernels.histogram.frames import accept_dtype, as_stack, invalid_sample, require_stage_bits
from gpukernels.histogram.keys import checked_keys
from gpukernels.histogram.stages import stage_bits

if TYPE_CHECKING:
    from gpukernels.histogram.cpu import CpuCounter

# The CPU sweeps all counts once per batch, so it wants them longer than the GPU does.
_BATCH_BYTES = {"cpu": 256 << 20, "gpu": 128 << 20}


def default_batch_size(frame_bytes: int, backend: Backend) -> int:
    """Frames per batch, unless the caller chooses."""
    return min(max(1, _BATCH_BYTES[backend] // frame_bytes), MAX_FRAMES_PER_PASS)


def counting_memory(
    n_pixels: int,
    n_bins: int,
    dtype: np.dtype[Any],
    storage_dtype: np.dtype[Any],
    *,
    map_stages: int,
    n_frames: int,
    backend: Backend,
    threads: int,
) -> Needs:
    """What a `PixelHistogram` allocates, with maps of `map_stages` planes (keys x stages), or 0.

    It is given `n_frames` at a time, C-contiguous. On a GPU they are pinned, and are its batch.
    """
    counts = counts_bytes(n_pixels, n_bins, storage_dtype)
    table_entries = 0 if map_stages else table_length(dtype)
    host = {"bin tables": binning_bytes(n_bins, table_entries)}
    if map_stages:
        host["working copies of the maps"] = making_maps_bytes(n_pixels, map_stages)
    if backend == "cpu":
        from gpukernels.histogram.numba_kernels import counting

        scratch = threads * counting.scratch_bytes(n_frames, n_bins)
        keys = 2 * 4 * n_frames  # those of the frames given, and of a gathered batch
        return Needs({"counts": counts, **host, "kernel scratch": scratch + keys}, {})
    gpu = {
        "counts": counts,
        "two batches of frames": 2 * n_frames * n_pixels * dtype.itemsize,
        "bin tables": 8 * (n_bins + 1) + 4 * max(1, table_entries),
    }
    if map_stages:
        gpu["correction maps"] = maps_bytes(n_pixels, map_stages)
    return Needs(host, gpu)


class PixelHistogram(Closing):
    """One histogram per pixel, filled from a stream of frames.

    A value is widened to float64 and falls in bin i if ``edges[i] <= value < edges[i + 1]``, so
    `xmax` itself is overflow. Infinities are underflow or overflow, and NaN is invalid. For each
    pixel, the bins, `underflow`, `overflow`, `invalid` and `saturated` add up to `n_frames`.
    Results are the same on both back ends, however the frames are batched. 64-bit integers are
    rounded down to float64, so each falls in its exact bin unless a pedestal or gain is applied.

    Results are CuPy arrays if the latest frames were, and NumPy arrays otherwise. Methods may
    be called from several threads, and release the GIL while they count.

    Parameters
    ----------
    rows, cols
        The shape of a frame.
    n_bins, xmin, xmax
        Equal bins on ``[xmin, xmax)``.
    dtype
        The frames' dtype: an integer of 8 to 64 bits, float32 or float64. By default, that of
        the first frames. Frames of any other dtype are refused, never converted.
    corrections
        A pedestal, gain, mask or invalid value to apply while counting. See `Corrections`.
    storage_dtype
        The dtype of `values`: uint8, uint16, uint32, uint64, float32 or float64. Integer counts
        stop at their maximum. Float counts are kept as uint64 and rounded when read.
    batch_size
        Frames gathered for each pass over the counts. The default fills 256 MiB on the CPU and
        each of two 128 MiB buffers on the GPU.
    device
        ``"gpu"`` for CuPy's current GPU, ``"cpu"``, or ``"auto"`` for a GPU if one works.
    threads
        CPU threads. The default is ``NUMBA_NUM_THREADS``.
    gpu_memory_limit
        The most bytes of device memory to hold.

    Examples
    --------
    >>> histogram = PixelHistogram(rows=1, cols=2, n_bins=4, xmin=0, xmax=4, dtype="uint16")
    >>> histogram.fill_histogram(np.uint16([[[0, 3]], [[1, 3]], [[1, 4]]]))
    >>> histogram.values()
    array([[[1, 2, 0, 0],
            [0, 0, 0, 2]]], dtype=uint32)
    >>> histogram.overflow()
    array([[0, 1]], dtype=uint64)
    """

    def __init__(
        self,
        rows: int,
        cols: int,
        n_bins: int,
        xmin: float,
        xmax: float,
        dtype: DTypeLike | None = None,
        *,
        corrections: Corrections | None = None,
        storage_dtype: DTypeLike = "uint32",
        batch_size: int | None = None,
        device: Device = "auto",
        threads: int | None = None,
        gpu_memory_limit: int | None = None,
    ) -> None:
        self._frame_shape = (whole_number("rows", rows), whole_number("cols", cols))
        self._axis = Axis(n_bins, xmin, xmax)
        self._dtype = None if dtype is None else one_of("dtype", dtype, FRAME_DTYPES)
        self._storage_dtype = one_of("storage_dtype", storage_dtype, STORAGE_DTYPES)
        self._batch_size = optional_whole_number("batch_size", batch_size)
        threads = thread_count(threads)
        gpu_memory_limit = optional_whole_number("gpu_memory_limit", gpu_memory_limit)
        if not isinstance(corrections, Corrections | None):
            raise TypeError(f"corrections must be Corrections, not {type(corrections).__name__}.")
        self._corrections = wanted = corrections or Corrections()
        maps = kernel_maps(wanted, self._frame_shape) if needs_maps(wanted) else None
        self._bits = maps.bits if maps else stage_bits(wanted.gain_stages)
        self._n_keys = key_count(wanted)
        if self._dtype is not None:
            self._accept_dtype(self._dtype)
        self._backend = select_backend(device)
        self._n_frames = 0
        self._is_prepared = self._results_on_device = False
        self._lock = threading.RLock()

        layout = (self._frame_shape[0] * self._frame_shape[1], self._axis)
        counters = counter_dtype(self._storage_dtype)
        self._open_counter: CpuCounter | CudaCounter | None
        if self._backend == "gpu":
            self._open_counter = CudaCounter(*layout, counters, maps, threads, gpu_memory_limit)
        else:
            from gpukernels.histogram import cpu  # Numba takes a while to import.

            self._open_counter = cpu.CpuCounter(*layout, counters, maps, threads)

    @property
    def shape(self) -> tuple[int, int, int]:
        """``(rows, cols, n_bins)``."""
        return (*self._frame_shape, self._axis.n_bins)

    @property
    def axis(self) -> Axis:
        """The bins: ``n_bins``, ``xmin`` and ``xmax``."""
        return self._axis

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """The frames' dtype, or None while it is still open."""
        return self._dtype

    @property
    def storage_dtype(self) -> np.dtype[Any]:
        """The dtype of `values`."""
        return self._storage_dtype

    @property
    def device(self) -> Backend:
        """The back end that was chosen: ``"gpu"`` or ``"cpu"``."""
        return self._backend

    @property
    def n_frames(self) -> int:
        """The number of frames counted, merged ones included."""
        return self._n_frames

    def bin_edges(self) -> NDArray[np.float64]:
        """The ``n_bins + 1`` edges."""
        return self._axis.edges()

    def bin_centers(self) -> NDArray[np.float64]:
        """The midpoint of each bin."""
        return self._axis.centers()

    def fill_histogram(self, frames: ArrayLike | Array, keys: ArrayLike | None = None) -> None:
        """Count a stack ``(n, rows, cols)`` or one frame ``(rows, cols)``.

        The frames may be read-only, strided, memory-mapped or of either byte order, and may be
        overwritten as soon as this returns. With maps by key, `keys` has the number of each
        frame's maps.

        Raises
        ------
        TypeError
            If their dtype is not `dtype`.
        ValueError
            If their shape is wrong.
        """
        with self._lock:
            counter = self._counter
            stack = self._as_stack(frames)
            dtype = self._accept_dtype(stack.dtype)
            numbers = checked_keys(keys, len(stack), self._n_keys)
            if not self._is_prepared:
                frame_bytes = self._frame_shape[0] * self._frame_shape[1] * dtype.itemsize
                batch_size = self._batch_size or default_batch_size(frame_bytes, self._backend)
                invalid = invalid_sample(self._corrections.invalid_value, dtype)
                counter.prepare((batch_size, *self._frame_shape), dtype, invalid, self._bits)
                self._dtype, self._is_prepared = dtype, True
            if len(stack):
                counter.add(stack, numbers)
            self._n_frames += len(stack)
            self._results_on_device = is_device_array(stack)

    def values(self, out: Array | None = None, *, copy: bool = True) -> Array:
        """The counts, ``(rows, cols, n_bins)`` of `storage_dtype`.

        Warns with `SaturationWarning` if any bin has stopped counting.

        Parameters
        ----------
        out
            An array of that shape and dtype to fill and return.
        copy
            False allows a read-only view of the live counts, where they are in host memory
            and need no rounding. Use it before the next fill, merge or reset.
        """
        with self._lock:
            if out is not None:
                self._check_output(out)
            live = self._counter.totals()[0].reshape(self.shape)
            if lost := int(self._lost_samples().sum()):
                warnings.warn(
                    f"{lost:,} samples are missing from bins that reached the maximum of "
                    f"{self._storage_dtype}; use a wider storage_dtype.",
                    SaturationWarning,
                    stacklevel=2,
                )
            on_host = self._backend == "cpu"
            if out is None and not copy and on_host and live.dtype == self._storage_dtype:
                live.flags.writeable = False
                return live
            return self._read(live, self._storage_dtype, out)

    def underflow(self) -> Array:
        """Samples below `xmin`, as ``(rows, cols)`` uint64."""
        return self._outside(UNDERFLOW)

    def overflow(self) -> Array:
        """Samples at or above `xmax`, as ``(rows, cols)`` uint64."""
        return self._outside(OVERFLOW)

    def invalid(self) -> Array:
        """Samples that were NaN or that `corrections` ruled out, as ``(rows, cols)`` uint64."""
        return self._outside(INVALID)

    def saturated(self) -> Array:
        """Samples that a full bin could not take, as ``(rows, cols)`` uint64."""
        with self._lock:
            lost = self._lost_samples()
            gpu = self._gpu_for_results()
            return gpu.as_result(lost) if gpu else lost

    def drift(self) -> Drift:
        """The tracked pedestal as it stands. Another histogram can carry on from it."""
        with self._lock:
            if self._corrections.drift is None:
                raise ValueError("No pedestal is tracked; pass Corrections(drift=...).")
            total = self._counter.running_total().reshape(self._frame_shape)
            return replace(self._corrections.drift, total=total)

    def pedestal_mean(self) -> Array:
        """The tracked pedestal, as ``(rows, cols)`` float64. It is NaN for invalid pixels."""
        with self._lock:
            drift = self.drift()
            mean = np.asarray(drift.total) * (1 / drift.n_darks)
            gpu = self._gpu_for_results()
            return gpu.as_result(mean) if gpu else mean

    def merge(self, other: "PixelHistogram") -> Self:
        """Add the counts of `other`, which is left as it is and may be on either back end.

        The corrections may differ, as between runs with their own darks. Ours stay as they are.

        Raises
        ------
        ValueError
            If the frame shape, the bins or the storage dtype differ.
        """
        if not isinstance(other, PixelHistogram):
            raise TypeError(f"Only a PixelHistogram can be merged, not {type(other).__name__}.")
        for name in ("axis", "shape", "storage_dtype"):
            ours, theirs = getattr(self, name), getattr(other, name)
            if ours != theirs:
                raise ValueError(f"Histograms merge only with one {name}: {ours} is not {theirs}.")
        first, second = sorted((self._lock, other._lock), key=id)  # a fixed order cannot deadlock
        with first, second:
            counts, outside = other._counter.totals()
            self._counter.absorb(counts, outside, other._n_frames)
            self._n_frames += other._n_frames
        return self

    def reset(self) -> None:
        """Set every count to zero, and a tracked pedestal to its start. Buffers are kept."""
        with self._lock:
            self._counter.reset()
            self._n_frames = 0

    def register_input_buffer(self, buffer: HostArray) -> None:
        """Pin a C-contiguous array, so that frames in it go to the GPU with no staging copy.

        It is kept alive and pinned until `close`. On the CPU it is only checked.
        """
        with self._lock:
            _check_buffer(buffer)
            self._accept_dtype(self._as_stack(buffer).dtype)
            self._counter.pin(buffer)

    def register_output_buffer(self, buffer: HostArray) -> None:
        """Pin a C-contiguous array, so that ``values(out=buffer)`` runs at the link's rate.

        It is kept alive and pinned until `close`. On the CPU it is only checked.
        """
        with self._lock:
            _check_buffer(buffer)
            self._check_output(buffer)
            self._counter.pin(buffer)

    def close(self) -> None:
        """Release the counts, device memory and pinned buffers."""
        with self._lock:
            counter, self._open_counter = self._open_counter, None
            if counter is not None:
                counter.close()

    def __repr__(self) -> str:
        rows, cols, n_bins = self.shape
        return (
            f"<PixelHistogram {rows} x {cols}, {n_bins} bins on [{self._axis.xmin:g}, "
            f"{self._axis.xmax:g}), {self._n_frames} frames, {self._backend}>"
        )

    @property
    def _counter(self) -> "CpuCounter | CudaCounter":
        if self._open_counter is None:
            raise ValueError("This histogram is closed; read its results before closing it.")
        return self._open_counter

    def _as_stack(self, frames: Any) -> Array:
        return as_stack(frames, self._frame_shape, self._backend)

    def _accept_dtype(self, given: np.dtype[Any]) -> np.dtype[Any]:
        dtype = accept_dtype(given, self._dtype, "histogram")
        invalid_sample(self._corrections.invalid_value, dtype)
        if self._bits.adc_range:
            require_stage_bits(dtype)
        return dtype

    def _check_output(self, out: Array) -> None:
        if is_device_array(out):
            select_backend(self._backend, out)
        elif not isinstance(out, np.ndarray):
            raise TypeError(f"The output must be an array, not {type(out).__name__}.")
        elif not out.flags.writeable:
            raise ValueError("The output array is read-only; pass a writeable one.")
        if out.dtype != self._storage_dtype:
            raise TypeError(f"The output must hold {self._storage_dtype}, not {out.dtype}.")
        if out.shape != self.shape:
            raise ValueError(f"The output must have shape {self.shape}, not {out.shape}.")

    def _outside(self, kind: int) -> Array:
        with self._lock:
            live = self._counter.totals()[1][kind].reshape(self._frame_shape)
            return self._read(live, live.dtype)

    def _read(self, live: Array, dtype: np.dtype[Any], out: Array | None = None) -> Array:
        if out is None:
            gpu = self._gpu_for_results()
            out = gpu.new_result(live.shape, dtype) if gpu else np.empty(live.shape, dtype)
        self._counter.read(live, out)
        return out

    def _gpu_for_results(self) -> CudaCounter | None:
        counter = self._counter
        return counter if self._results_on_device and isinstance(counter, CudaCounter) else None

    def _lost_samples(self) -> HostArray:
        counter = self._counter
        if self._n_frames <= np.iinfo(counter_dtype(self._storage_dtype)).max:
            return np.zeros(self._frame_shape, np.uint64)
        return np.uint64(self._n_frames) - counter.samples_kept().reshape(self._frame_shape)


def _check_buffer(buffer: object) -> None:
    if not isinstance(buffer, np.ndarray):
        raise TypeError(f"Only a NumPy array can be registered, not {type(buffer).__name__}.")
    if not buffer.flags.c_contiguous:
        raise ValueError("Only a C-contiguous array can be registered; register the whole array.")
