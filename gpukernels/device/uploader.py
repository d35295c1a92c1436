"""Stream host frames to the GPU, copying one batch while a kernel works on the last."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpukernels._stopwatch import timed
from gpukernels.device.arrays import DeviceArray, HostArray, copy_to_device
from gpukernels.device.pinning import is_pinned
from gpukernels.device.threads import threaded_copy
from gpukernels.device.workspace import Workspace


@dataclass
class _Buffer:
    on_device: DeviceArray
    copied: Any  # event: the batch has arrived, so `staging` is free
    consumed: Any  # event: the kernel has finished, so `on_device` is free
    staging: HostArray | None = None


class BatchUploader:
    """Gathers frames into two device buffers, used in turn.

    Copies have a stream of their own. Each method takes `consume`, which is called with a batch
    on the device and must queue its work on the workspace's stream.
    """

    def __init__(
        self, workspace: Workspace, batch_shape: tuple[int, ...], dtype: np.dtype[Any], threads: int
    ) -> None:
        self._workspace = workspace
        self._batch_shape = batch_shape
        self._dtype = dtype
        self._threads = threads
        # One allocation, so that a refusal leaves no half of it charged to the budget.
        both = workspace.empty((2, *batch_shape), dtype, "two batches of frames (see batch_size)")
        self._buffers = [
            _Buffer(both[half], workspace.new_event(), workspace.new_event()) for half in range(2)
        ]
        self._copy_stream = workspace.new_stream()
        self._filled = 0

    def put(self, frames: HostArray, consume: Callable[[DeviceArray], None]) -> None:
        """Send `frames`, which the caller may overwrite once this returns."""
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

    def flush(self, consume: Callable[[DeviceArray], None]) -> None:
        """Hand over the batch gathered so far."""
        if not self._filled:
            return
        buffer, filled = self._buffers[0], self._filled
        self._buffers.reverse()
        self._filled = 0
        stream = self._workspace.stream
        buffer.copied.record(self._copy_stream)
        stream.wait_event(buffer.copied)
        consume(buffer.on_device[:filled])
        buffer.consumed.record(stream)

    def _stage(self, buffer: _Buffer, place: slice, piece: HostArray) -> HostArray:
        if buffer.staging is None:
            buffer.staging = self._workspace.pinned_empty(self._batch_shape, self._dtype)
        buffer.copied.synchronize()
        with timed("copying"):
            threaded_copy(buffer.staging[place], piece, self._threads)
        return buffer.staging[place]
