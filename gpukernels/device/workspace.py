"""The GPU resources of one computation, released together."""

import logging
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpukernels._closing import Closing
from gpukernels._errors import DeviceError, GpuMemoryError, is_out_of_memory
from gpukernels._stopwatch import timed
from gpukernels.device import pinning
from gpukernels.device.arrays import (
    DeviceArray,
    HostArray,
    Stream,
    copy_to_device,
    fill_with_zeros,
    load_cupy,
)

logger = logging.getLogger("gpukernels")


class Workspace(Closing):
    """Device memory within a budget, pinned buffers and streams, on the current GPU.

    Memory comes straight from the driver rather than from CuPy's pool, so it returns to the
    card once the workspace is closed and its arrays are dropped.

    Parameters
    ----------
    budget
        The most bytes of device memory to hold at once. None allows all that is free.

    Attributes
    ----------
    device
        The GPU, as a context manager that makes it current.
    stream
        The stream that orders this workspace's kernels.
    used
        Bytes of device memory held.
    pin_refusal
        Why memory was left unpinned, if any was.
    """

    _has_told_of_refusal = False  # once for the process

    def __init__(self, budget: int | None = None) -> None:
        self._cupy = load_cupy()
        self.device = self._cupy.cuda.Device()
        self.budget = budget
        self.used = 0
        self.pin_refusal: str | None = None
        self._streams: list[Stream] = []
        self._pins: list[tuple[range, HostArray]] = []
        # Also runs on garbage collection: pinned memory must be unpinned before it is freed.
        self._release = weakref.finalize(self, _release, self.device, self._streams, self._pins)
        self.stream = self.new_stream()

    def new_stream(self) -> Stream:
        """A stream that runs beside all others, the default stream included."""
        self._require_open()
        with self.device:
            self._streams.append(self._cupy.cuda.Stream(non_blocking=True))
        return self._streams[-1]

    def new_event(self) -> Any:
        """An event for ordering streams."""
        with self.device:
            return self._cupy.cuda.Event(disable_timing=True)

    def wait(self) -> None:
        """Sleep until `stream` has done its work. Synchronising it would keep a core spinning."""
        with self.device:
            self.stream.record(self._cupy.cuda.Event(block=True, disable_timing=True)).synchronize()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike, purpose: str) -> DeviceArray:
        """An uninitialised device array. `purpose` names it if it does not fit."""
        self._require_open()
        n_bytes = prod(shape) * np.dtype(dtype).itemsize
        with self.device:
            memory = self._cupy.cuda.MemoryPointer(self._allocate(n_bytes, purpose), 0)
            array = self._cupy.ndarray(shape, dtype, memptr=memory)
        self.used += n_bytes
        return array

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike, purpose: str) -> DeviceArray:
        """A device array, cleared on `stream`."""
        array = self.empty(shape, dtype, purpose)
        with self.device:
            fill_with_zeros(array, self.stream)
        return array

    def upload(self, array: HostArray, purpose: str) -> DeviceArray:
        """A device copy of `array`, complete on return."""
        copy = self.empty(array.shape, array.dtype, purpose)
        contiguous = np.ascontiguousarray(array)
        if pinning.is_partly_pinned(contiguous):
            contiguous = contiguous.copy()
        with self.device, timed("copying"):
            copy_to_device(copy, contiguous, self.stream)
            self.stream.synchronize()
        return copy

    @contextmanager
    def borrow(self, array: HostArray, purpose: str) -> Iterator[DeviceArray]:
        """Like `upload`, with the bytes returned to the budget after the block."""
        copy = self.upload(array, purpose)
        try:
            yield copy
        finally:
            self.used -= copy.nbytes
            self.stream.synchronize()

    def pinned_empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> HostArray:
        """An uninitialised host array, given to `pin`."""
        array = pinning.page_aligned_empty(shape, dtype)
        self.pin(array)
        return array

    def pin(self, array: HostArray, *, warn: bool = True) -> None:
        """Pin `array` and keep it alive until the workspace closes, if the system allows it.

        Without `warn`, the caller reports `pin_refusal`.
        """
        self._require_open()
        if not array.size:
            return
        with self.device:
            try:
                self._pins.append((pinning.pin(array), array))
            except pinning.PinningRefusedError as refusal:
                self.stream.synchronize()  # If the GPU is lost, this raises the true cause.
                self.pin_refusal = str(refusal)
                if warn and not Workspace._has_told_of_refusal:
                    logger.warning("%s", refusal)
                Workspace._has_told_of_refusal = True

    @contextmanager
    def callers_stream(self) -> Iterator[Stream]:
        """Yield CuPy's current stream, ordered after `stream` and before its later work.

        Work on a caller's arrays belongs here: they may overwrite or free them at once,
        and the host never waits.
        """
        with self.device:
            callers = self._cupy.cuda.get_current_stream()
            callers.wait_event(self.stream.record())
            try:
                yield callers
            finally:
                self.stream.wait_event(callers.record())

    def close(self) -> None:
        """Wait for queued work, then release the streams and unpin the buffers."""
        self._release()
        self.stream = None
        self.used = 0

    def _require_open(self) -> None:
        if not self._release.alive:
            raise DeviceError("This workspace is closed; create a new one.")

    def _allocate(self, n_bytes: int, purpose: str) -> Any:
        if self.budget is not None and self.used + n_bytes > self.budget:
            raise GpuMemoryError(
                f"No room for {purpose}: {n_bytes:,} bytes on top of {self.used:,} exceed the GPU "
                f"memory budget of {self.budget:,}; raise it or work on less at a time."
            )
        # Only trying tells: the driver rounds sizes up, and other processes share the card.
        memory = self._try_to_allocate(n_bytes)
        if memory is None:
            self._cupy.get_default_memory_pool().free_all_blocks()
            memory = self._try_to_allocate(n_bytes)
        if memory is None:
            raise GpuMemoryError(
                f"No room for {purpose}: {n_bytes:,} bytes are needed and the GPU has "
                f"{self.device.mem_info[0]:,} free; work on less at a time or use device='cpu'."
            )
        return memory

    def _try_to_allocate(self, n_bytes: int) -> Any | None:
        try:
            return self._cupy.cuda.Memory(n_bytes)
        except self._cupy.cuda.runtime.CUDARuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return None


def _release(device: Any, streams: list[Stream], pins: list[tuple[range, HostArray]]) -> None:
    # After a fault every CUDA call fails. That error has been raised already; do not bury it.
    failure = load_cupy().cuda.runtime.CUDARuntimeError
    with suppress(failure), ExitStack() as current:
        with suppress(failure):
            current.enter_context(device)
            for stream in streams:
                stream.synchronize()
        for addresses, _ in pins:
            with suppress(failure):
                pinning.unpin(addresses)
    streams.clear()
    pins.clear()
