"""`Pedestal`: the mean and noise of each pixel over a dark run."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gpukernels._checks import optional_whole_number, whole_number
from gpukernels._closing import Closing
from gpukernels.device import Backend, CudaModule, Device, Workspace, select_backend
from gpukernels.device.arrays import (
    Array,
    DeviceArray,
    HostArray,
    Stream,
    is_device_array,
    load_cupy,
    to_host,
)
from gpukernels.device.signature import cuda_type
from gpukernels.device.threads import for_each_span, thread_count
from gpukernels.device.uploader import BatchUploader
from gpukernels.histogram.corrections import N_STAGES, invalid_sample, require_stage_bits
from gpukernels.histogram.counts import FRAME_DTYPES, one_of
from gpukernels.histogram.dark_sums import MAX_FRAMES, DarkSums, first_level, n_digits, term_digits
from gpukernels.histogram.frames import accept_dtype, as_stack

MODULE = CudaModule(
    Path(__file__).with_name("pedestal.cu"),
    {"sum_darks": [*((cuda_type(dtype), "1") for dtype in FRAME_DTYPES), ("u16", str(N_STAGES))]},
)

_BATCH_BYTES = 64 << 20
_SAMPLES_WORTH_A_THREAD = 1 << 21


class Pedestal(Closing):
    """The mean and the population standard deviation of each pixel, from a stream of frames.

    Sums are kept in integers, so results are the same on both back ends, however the frames are
    batched or ordered. They are exact for integer frames. Float samples are first cut off 32
    (float32) or 64 (float64) bits or more below their pixel's largest. NaN and infinities are
    left out.

    Results are CuPy arrays if the latest frames were, and NumPy arrays otherwise.

    Parameters
    ----------
    rows, cols, dtype, device, threads
        As for `PixelHistogram`.
    gain_stages
        Read uint16 samples as JUNGFRAU's, and count each towards its own stage. Results then
        have shape ``(3, rows, cols)``.
    invalid_value
        A raw value to leave out.
    batch_size
        Frames sent to a GPU at a time. The default fills each of two 64 MiB buffers.

    Examples
    --------
    >>> pedestal = Pedestal(rows=1, cols=2, invalid_value=0xFFFF)
    >>> pedestal.add(np.uint16([[[99, 7]], [[101, 0xFFFF]]]))
    >>> pedestal.mean(), pedestal.noise(), pedestal.count()
    (array([[100.,   7.]]), array([[1., 0.]]), array([[2, 1]], dtype=uint64))
    """

    def __init__(
        self,
        rows: int,
        cols: int,
        dtype: DTypeLike | None = None,
        *,
        gain_stages: bool = False,
        invalid_value: float | None = None,
        batch_size: int | None = None,
        device: Device = "auto",
        threads: int | None = None,
    ) -> None:
        self._frame_shape = (whole_number("rows", rows), whole_number("cols", cols))
        self._n_stages = N_STAGES if gain_stages else 1
        self._invalid_value = invalid_value
        self._threads = thread_count(threads)
        self._batch_size = optional_whole_number("batch_size", batch_size)
        self._backend = select_backend(device)
        self._dtype: np.dtype[Any] | None = None
        self._summer: _CpuSummer | _CudaSummer | None = None
        self._n_frames = 0
        self._is_closed = self._results_on_device = False
        self._lock = threading.RLock()
        if dtype is not None:
            self._prepare(one_of("dtype", dtype, FRAME_DTYPES))

    @property
    def device(self) -> Backend:
        """The back end that was chosen: ``"gpu"`` or ``"cpu"``."""
        return self._backend

    @property
    def n_frames(self) -> int:
        """The number of frames added."""
        return self._n_frames

    def add(self, frames: ArrayLike | Array) -> None:
        """Take in a stack ``(n, rows, cols)`` or one frame. It may be overwritten afterwards."""
        with self._lock:
            self._require_open()
            stack = as_stack(frames, self._frame_shape, self._backend)
            dtype = accept_dtype(stack.dtype, self._dtype, "pedestal")
            if self._n_frames + len(stack) > MAX_FRAMES:
                raise ValueError(f"A pedestal takes at most {MAX_FRAMES:,} frames.")
            (self._summer or self._prepare(dtype)).add(stack)
            self._n_frames += len(stack)
            self._results_on_device = is_device_array(stack)

    def sums(self) -> DarkSums:
        """A copy of the sums so far, on the host. Add those of other runs to it."""
        with self._lock:
            self._require_open()
            if self._summer is None:
                raise ValueError("This pedestal has no frames; add some, or give their dtype.")
            terms, level = self._summer.read()
        shape = self._frame_shape
        return DarkSums(terms.reshape(*terms.shape[:2], *shape), level.reshape(shape))

    def mean(self) -> Array:
        """The pedestal, as float64. It is NaN where no sample was valid."""
        return self._as_result(self.sums().statistics().mean)

    def noise(self) -> Array:
        """The population standard deviation, as float64. It is NaN where no sample was valid."""
        return self._as_result(self.sums().statistics().noise)

    def count(self) -> Array:
        """The number of valid samples, as uint64."""
        return self._as_result(self.sums().terms[:, 0].astype(np.uint64))

    def close(self) -> None:
        """Release the sums, device memory and pinned buffers."""
        with self._lock:
            summer, self._summer, self._is_closed = self._summer, None, True
            if isinstance(summer, _CudaSummer):
                summer.workspace.close()

    def _require_open(self) -> None:
        if self._is_closed:
            raise ValueError("This pedestal is closed; read its results before closing it.")

    def _prepare(self, dtype: np.dtype[Any]) -> "_CpuSummer | _CudaSummer":
        if self._n_stages > 1:
            require_stage_bits(dtype)
        invalid = invalid_sample(self._invalid_value, dtype)
        n_pixels = self._frame_shape[0] * self._frame_shape[1]
        terms = np.zeros((self._n_stages, len(term_digits(n_digits(dtype))), n_pixels), np.int64)
        level = np.full(n_pixels, first_level(dtype), np.int32)
        batch_size = self._batch_size or max(1, _BATCH_BYTES // (n_pixels * dtype.itemsize))
        batch_shape = (batch_size, *self._frame_shape)
        kind = _CudaSummer if self._backend == "gpu" else _CpuSummer
        self._summer = kind(terms, level, batch_shape, dtype, invalid, self._threads)
        self._dtype = dtype
        return self._summer

    def _as_result(self, maps: HostArray) -> Array:
        maps = maps if self._n_stages > 1 else maps[0]
        if self._results_on_device and isinstance(self._summer, _CudaSummer):
            with self._summer.workspace.device:
                return load_cupy().asarray(maps)
        return maps


class _CpuSummer:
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
        from gpukernels.histogram.numba_kernels import counting, summing  # slow to import

        # Frames that must be copied to be read are taken a batch at a time.
        step = min(self._batch_frames, summing.MAX_FRAMES_PER_CALL)
        if frames.flags.c_contiguous and frames.flags.aligned and frames.dtype.isnative:
            step = summing.MAX_FRAMES_PER_CALL
        settings = (self._invalid, n_digits(self._dtype), self._terms, self._level)
        for first in range(0, len(frames), step):
            piece = np.require(frames[first : first + step], self._dtype, ["C", "A", "E"])
            samples = piece.reshape(len(piece), -1)
            samples.flags.writeable = False  # one compiled version then serves all callers

            def sum_pixels(start: int, stop: int, samples: HostArray = samples) -> None:
                if samples.dtype.kind == "f":
                    summing.raise_levels(samples, start, stop, *settings)
                summing.sum_darks(samples, start, stop, *settings)

            threads = min(self._threads, 1 + samples.size // _SAMPLES_WORTH_A_THREAD)
            for_each_span(sum_pixels, samples.shape[1], counting.PANEL_PIXELS, threads)

    def read(self) -> tuple[HostArray, HostArray]:
        return self._terms.copy(), self._level.copy()


class _CudaSummer:
    def __init__(
        self,
        terms: HostArray,
        level: HostArray,
        batch_shape: tuple[int, ...],
        dtype: np.dtype[Any],
        invalid: float,
        threads: int,
    ) -> None:
        self.workspace = workspace = Workspace()
        self._terms = workspace.upload(terms, "the sums")
        self._level = workspace.upload(level, "the scale of the sums")
        self._invalid = invalid
        self._kernel = MODULE.kernel("sum_darks", cuda_type(dtype), str(len(terms)))
        self._uploader = BatchUploader(workspace, batch_shape, dtype, threads)

    def add(self, frames: Array) -> None:
        self._uploader.put(frames, self._sum)

    def read(self) -> tuple[HostArray, HostArray]:
        self._uploader.flush(self._sum)
        with self.workspace.callers_stream():
            return to_host(self._terms), to_host(self._level)

    def _sum(self, frames: DeviceArray, stream: Stream) -> None:
        n_pixels = self._level.size
        arguments = (frames, len(frames), n_pixels, self._invalid, self._terms, self._level)
        self._kernel.launch(*arguments, threads=n_pixels, block=128, stream=stream)
