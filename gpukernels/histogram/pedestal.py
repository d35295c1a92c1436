"""`Pedestal`: the mean and noise of each pixel over a dark run."""

import threading
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gpukernels._checks import optional_whole_number, whole_number
from gpukernels._closing import Closing
from gpukernels._needs import Needs
from gpukernels.device import Backend, Device, select_backend
from gpukernels.device.arrays import Array, HostArray, is_device_array
from gpukernels.device.threads import thread_count
from gpukernels.device.transfers import to_device
from gpukernels.histogram.counts import FRAME_DTYPES, one_of
from gpukernels.histogram.cuda_pedestal import CudaSummer
from gpukernels.histogram.dark_sums import (
    MAX_FRAMES,
    DarkSums,
    first_level,
    n_digits,
    sums_bytes,
    term_digits,
)
from gpukernels.histogram.frames import (
    N_STAGES,
    accept_dtype,
    as_stack,
    invalid_sample,
    require_stage_bits,
)
from gpukernels.histogram.keys import checked_keys
from gpukernels.histogram.stages import GainStages, stage_bits

if TYPE_CHECKING:
    from gpukernels.histogram.cpu_pedestal import CpuSummer

_BATCH_BYTES = 64 << 20


def summing_memory(
    n_pixels: int,
    dtype: np.dtype[Any],
    n_stages: int,
    *,
    n_frames: int,
    backend: Backend,
    threads: int,
    n_keys: int = 1,
) -> Needs:
    """What a `Pedestal` allocates, with the copy that `sums` returns.

    It is given `n_frames` at a time, C-contiguous. On a GPU they are pinned, and are its batch.
    """
    sums = n_keys * sums_bytes(n_pixels, dtype, n_stages)
    if backend == "gpu":
        batches = 2 * n_frames * n_pixels * dtype.itemsize
        return Needs({"a copy of the sums": sums}, {"sums": sums, "two batches of frames": batches})
    from gpukernels.histogram.numba_kernels import summing

    digits = n_digits(dtype)
    scratch = threads * summing.scratch_bytes(n_stages, len(term_digits(digits)), digits)
    if n_keys > 1:
        scratch += n_frames * n_pixels * dtype.itemsize  # a copy of one key's frames
    return Needs({"sums": sums, "a copy of the sums": sums, "kernel scratch": scratch}, {})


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
        Read uint16 samples as JUNGFRAU's, or as ``"gotthard2"``'s, and count each towards its
        own stage. Results then have shape ``(3, rows, cols)``.
    first_stage_only
        With `gain_stages`, leave out the samples of stages 1 and 2, and give ``(rows, cols)``.
    n_keys
        Keep this many sets of sums, for storage cells or the steps of a scan. `add` then takes
        the frames' keys, and results have a leading axis of keys.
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
        gain_stages: GainStages = False,
        first_stage_only: bool = False,
        n_keys: int | None = None,
        invalid_value: float | None = None,
        batch_size: int | None = None,
        device: Device = "auto",
        threads: int | None = None,
    ) -> None:
        self._frame_shape = (whole_number("rows", rows), whole_number("cols", cols))
        self._bits = stage_bits(gain_stages)
        self._n_stages = N_STAGES if gain_stages and not first_stage_only else 1
        self._n_keys = optional_whole_number("n_keys", n_keys)
        self._invalid_value = invalid_value
        self._threads = thread_count(threads)
        self._batch_size = optional_whole_number("batch_size", batch_size)
        self._backend = select_backend(device)
        self._dtype: np.dtype[Any] | None = None
        self._summer: CpuSummer | CudaSummer | None = None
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

    def add(self, frames: ArrayLike | Array, keys: ArrayLike | None = None) -> None:
        """Take in a stack ``(n, rows, cols)`` or one frame. It may be overwritten afterwards.

        With `n_keys`, `keys` has a number from 0 for each frame, or -1 to leave it out.
        """
        with self._lock:
            self._require_open()
            stack = as_stack(frames, self._frame_shape, self._backend)
            dtype = accept_dtype(stack.dtype, self._dtype, "pedestal")
            if self._n_frames + len(stack) > MAX_FRAMES:
                raise ValueError(f"A pedestal takes at most {MAX_FRAMES:,} frames.")
            numbers = checked_keys(keys, len(stack), self._n_keys, least=-1)
            (self._summer or self._prepare(dtype)).add(stack, numbers)
            self._n_frames += len(stack)
            self._results_on_device = is_device_array(stack)

    def sums(self) -> DarkSums:
        """A copy of the sums so far, on the host. Add those of other runs to it.

        With `n_keys`, they have an axis of keys before that of the rows.
        """
        with self._lock:
            self._require_open()
            if self._summer is None:
                raise ValueError("This pedestal has no frames; add some, or give their dtype.")
            terms, level = self._summer.read()
        shape = (self._n_keys, *self._frame_shape) if self._n_keys else self._frame_shape
        by_stage = np.moveaxis(terms, 0, 2)
        return DarkSums(by_stage.reshape(*by_stage.shape[:2], *shape), level.reshape(shape))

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
            if isinstance(summer, CudaSummer):
                summer.workspace.close()

    def _require_open(self) -> None:
        if self._is_closed:
            raise ValueError("This pedestal is closed; read its results before closing it.")

    def _prepare(self, dtype: np.dtype[Any]) -> "CpuSummer | CudaSummer":
        if self._bits.adc_range:
            require_stage_bits(dtype)
        invalid = invalid_sample(self._invalid_value, dtype)
        n_pixels = self._frame_shape[0] * self._frame_shape[1]
        n_keys, n_terms = self._n_keys or 1, len(term_digits(n_digits(dtype)))
        terms = np.zeros((n_keys, self._n_stages, n_terms, n_pixels), np.int64)
        level = np.full((n_keys, n_pixels), first_level(dtype), np.int32)
        batch_size = self._batch_size or max(1, _BATCH_BYTES // (n_pixels * dtype.itemsize))
        batch_shape = (batch_size, *self._frame_shape)
        setup = (terms, level, batch_shape, dtype, invalid, self._bits, self._threads)
        if self._backend == "gpu":
            self._summer = CudaSummer(*setup)
        else:
            from gpukernels.histogram import cpu_pedestal  # Numba takes a while to import.

            self._summer = cpu_pedestal.CpuSummer(*setup)
        self._dtype = dtype
        return self._summer

    def _as_result(self, maps: HostArray) -> Array:
        if self._n_keys:
            maps = maps.swapaxes(0, 1).copy()
        if self._n_stages == 1:
            maps = maps.squeeze(-3)
        if self._results_on_device and isinstance(self._summer, CudaSummer):
            with self._summer.workspace.device:
                return to_device(maps)
        return maps
