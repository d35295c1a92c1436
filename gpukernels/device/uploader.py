"""Stream host frames to the GPU, copying one batch while a kernel works on the last."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from gpukernels._stopwatch import timed
from gpukernels.device.arrays import (
    Array,
    DeviceArray,
    HostArray,
    Stream,
    copy_to_device,
    is_device_array,
    load_cupy,
    require_gpu,
)
from gpukernels.device.pinning import is_partly_pinned, is_pinned
from gpukernels.device.threads import threaded_copy
from gpukernels.device.workspace import Workspace

#: Takes a batch on the device, and must queue its work on the stream given.
Consumer: TypeAlias = Callable[[DeviceArray, Stream], None]


@dataclass
class _Buffer:
    on_device: DeviceArray
    copied: Any  # event: the batch has arrived, so `staging` is free
    consumed: Any  # event: the kernel has finished, so `on_device` is free
    staging: HostArray | None = None


class BatchUploader:
    """Hands frames to a kernel, in order. Host frames gather in two device buffers, used in turn.

    Those are allocated when first needed, and copies into them have a stream of their own.
    """

    def __init__(
        self, workspace: Workspace, batch_shape: tuple[int, ...], dtype: np.dtype[Any], threads: int
    ) -> None:
        self._workspace = workspace
        self._batch_shape = batch_shape
        self._dtype = dtype
        self._threads = threads
        self._buffers: list[_Buffer] = []
        self._filled = 0

    def put(self, frames: Array, consume: Consumer) -> None:
        """Send `frames`, which the caller may overwrite once this returns."""
        with self._workspace.device:
            if is_device_array(frames):
                self._put_from_device(frames, consume)
            else:
                self._put_from_host(frames, consume)

    def flush(self, consume: Consumer) -> None:
        """Hand over the batch gathered so far."""
        if not self._filled:
            return
        buffer, filled = self._buffers[0], self._filled
        self._buffers.reverse()
        self._filled = 0
        stream = self._workspace.stream
        with self._workspace.device:
            buffer.copied.record(self._copy_stream)
            stream.wait_event(buffer.copied)
            consume(buffer.on_device[:filled], stream)
            buffer.consumed.record(stream)

    def _put_from_device(self, frames: DeviceArray, consume: Consumer) -> None:
        require_gpu("the frames", frames, self._workspace.device.id)
        self.flush(consume)
        # Strided frames are copied first, so take those a batch at a time.
        step = max(1, len(frames)) if frames.flags.c_contiguous else self._batch_shape[0]
        with self._workspace.callers_stream() as stream:
            for start in range(0, len(frames), step):
                consume(load_cupy().ascontiguousarray(frames[start : start + step]), stream)

    def _put_from_host(self, frames: HostArray, consume: Consumer) -> None:
        if not self._buffers:
            self._allocate()
        direct = frames.dtype == self._dtype and is_pinned(frames)
        batch_size = self._batch_shape[0]
        while len(frames):
            piece, frames = np.split(frames, [batch_size - self._filled])
            buffer = self._buffers[0]
            place = slice(self._filled, self._filled + len(piece))
            if not self._filled:
                self._copy_stream.wait_event(buffer.consumed)
                if direct:  # We wait for the copy anyway; this part is the kernel's time.
                    buffer.consumed.synchronize()
            source = piece if direct else self._stage(buffer, place, piece)
            copy_to_device(buffer.on_device[place], source, self._copy_stream)
            self._filled = place.stop
            if self._filled == batch_size:
                self.flush(consume)
        if direct:
            with timed("copying"):
                self._copy_stream.synchronize()

    def _allocate(self) -> None:
        workspace, purpose = self._workspace, "two batches of frames (see batch_size)"
        # One allocation, so that a refusal leaves no half of it charged to the budget.
        both = workspace.empty((2, *self._batch_shape), self._dtype, purpose)
        self._copy_stream = workspace.new_stream()
        self._buffers = [
            _Buffer(both[half], workspace.new_event(), workspace.new_event()) for half in range(2)
        ]

    def _stage(self, buffer: _Buffer, place: slice, piece: HostArray) -> HostArray:
        if buffer.staging is None and not self._workspace.pin_refusal:
            staging = self._workspace.pinned_empty(self._batch_shape, self._dtype)
            buffer.staging = staging if is_pinned(staging) else None
        if buffer.staging is None:  # CUDA stages pageable memory itself, before the call returns.
            plain = np.ascontiguousarray(piece, self._dtype)
            return plain.copy() if is_partly_pinned(plain) else plain
        buffer.copied.synchronize()
        with timed("copying"):
            threaded_copy(buffer.staging[place], piece, self._threads)
        return buffer.staging[place]
