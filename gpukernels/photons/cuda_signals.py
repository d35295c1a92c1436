"""What calibrating and finding clusters share on the GPU: the host side of ``signals.cu``."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gpukernels.device import Workspace
from gpukernels.device.arrays import Array, DeviceArray, HostArray, Stream, is_device_array, to_host
from gpukernels.device.launcher import LATER, BoundLaunch
from gpukernels.device.modules import CudaModule
from gpukernels.device.signature import cuda_type
from gpukernels.device.transfers import to_device
from gpukernels.device.uploader import BatchUploader
from gpukernels.histogram.counts import FRAME_DTYPES
from gpukernels.histogram.keys import Keys
from gpukernels.photons.signals import SignalMaps, pedestal_dtype

_TYPES = [(cuda_type(name), cuda_type(pedestal_dtype(np.dtype(name)))) for name in FRAME_DTYPES]
MODULE = CudaModule(
    Path(__file__).with_name("signals.cu"),
    {"calibrate_frames": _TYPES, "fill_planes": _TYPES, "hand_out": [()]},
)

# Kernels count a batch's clusters, lines and blocks in 32 bits.
_MOST_SAMPLES_A_LAUNCH = 1 << 30

#: Fetches the results of a batch, on the stream given.
Collect: TypeAlias = Callable[[Stream], None]
#: Queues the kernels for a batch, given its keys and its place among the frames.
Launch: TypeAlias = Callable[[DeviceArray, DeviceArray, slice, Stream], Collect]


class CudaStream:
    """Holds the maps in device memory, and takes frames through the kernels in batches."""

    def __init__(
        self, maps: SignalMaps, batch_shape: tuple[int, ...], dtype: np.dtype[Any], threads: int
    ) -> None:
        self._workspace = workspace = Workspace()
        self._n_pixels = maps.gain.shape[1]
        self._has_keys = len(maps.gain) > maps.n_stages
        self._types = cuda_type(dtype), cuda_type(maps.pedestal.dtype)
        self._maps = maps._replace(
            pedestal=workspace.upload(maps.pedestal, "the pedestal"),
            gain=workspace.upload(maps.gain, "the gain"),
            total=workspace.upload(maps.total, "the tracked pedestal"),
            gate=workspace.upload(maps.gate, "the gate of the tracked pedestal"),
        )
        self._no_keys = workspace.zeros((1,), np.int32, "the keys")
        self._uploader = BatchUploader(workspace, batch_shape, dtype, threads)
        self._batch_size = max(1, min(batch_shape[0], _MOST_SAMPLES_A_LAUNCH // self._n_pixels))
        self._collecting = workspace.new_stream()
        self._launched = workspace.new_event()

    def running_total(self) -> HostArray:
        """A copy of the tracked pedestal's total, (pixels,)."""
        with self._workspace.callers_stream():
            return to_host(self._maps.total)

    def close(self) -> None:
        """Wait for the GPU. Its memory is released with this object."""
        self._workspace.close()

    def _bind(self, name: str, *more: Any) -> BoundLaunch:
        """A kernel of ``signals.cu``, with `frames`, `n_frames`, `keys` and `signs` left open."""
        with self._workspace.device:
            return MODULE.kernel(name, *self._types).bind(
                *(LATER, LATER, LATER, self._has_keys, self._n_pixels, *self._maps, LATER, *more),
                threads=self._n_pixels,
                block=128,
                stream=self._workspace.stream,
            )

    def _in_batches(self, frames: Array, keys: Keys, launch: Launch) -> None:
        """Each batch is collected before the next is launched, so they can share their buffers.

        By then the next is on its way from the host, and the link is busy in both directions.
        """
        waiting: list[tuple[Collect, Stream]] = []
        n_launched = 0

        def collect() -> None:
            if waiting:
                fetch, stream = waiting.pop()
                stream.wait_event(self._launched)
                fetch(stream)

        def consume(arrived: DeviceArray, stream: Stream) -> None:
            nonlocal n_launched
            for first in range(0, len(arrived), self._batch_size):
                batch = arrived[first : first + self._batch_size]
                part = slice(n_launched, n_launched + len(batch))
                collect()
                with stream:
                    its_keys = to_device(keys[part]) if self._has_keys else self._no_keys
                fetch = launch(batch, its_keys, part, stream)
                self._launched.record(stream)
                waiting.append((fetch, stream if is_device_array(frames) else self._collecting))
                n_launched = part.stop
            if is_device_array(frames):
                collect()  # while the uploader still orders the caller's stream with ours

        with self._workspace.device:
            self._uploader.put(frames, consume)
            self._uploader.flush(consume)
            collect()
