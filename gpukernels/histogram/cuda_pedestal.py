"""Dark runs on the GPU: the host side of ``pedestal.cu``."""

from pathlib import Path
from typing import Any

import numpy as np

from gpukernels.device import Workspace
from gpukernels.device.arrays import Array, DeviceArray, HostArray, Stream, to_host
from gpukernels.device.launcher import LATER, BoundLaunch
from gpukernels.device.modules import CudaModule
from gpukernels.device.signature import cuda_type
from gpukernels.device.uploader import BatchUploader
from gpukernels.histogram.counts import FRAME_DTYPES
from gpukernels.histogram.frames import N_STAGES
from gpukernels.histogram.keys import KeyQueue, Keys, even_runs
from gpukernels.histogram.stages import StageBits

MODULE = CudaModule(
    Path(__file__).with_name("pedestal.cu"),
    {"sum_darks": [*((cuda_type(dtype), "1") for dtype in FRAME_DTYPES), ("u16", str(N_STAGES))]},
)


class CudaSummer:
    """Holds the sums in device memory."""

    def __init__(
        self,
        terms: HostArray,
        level: HostArray,
        batch_shape: tuple[int, ...],
        dtype: np.dtype[Any],
        invalid: float,
        bits: StageBits,
        threads: int,
    ) -> None:
        self.workspace = workspace = Workspace()
        self._terms = workspace.upload(terms, "the sums")
        self._level = workspace.upload(level, "the scale of the sums")
        self._keys = KeyQueue()
        self._kernel = MODULE.kernel("sum_darks", cuda_type(dtype), str(terms.shape[1]))
        self._reading = (invalid, *bits)
        self._bound: dict[tuple[int, int], BoundLaunch] = {}
        self._uploader = BatchUploader(workspace, batch_shape, dtype, threads)

    def add(self, frames: Array, keys: Keys) -> None:
        """Add each frame to the sums of its key."""
        self._keys.put(keys)
        self._uploader.put(frames, self._sum)

    def read(self) -> tuple[HostArray, HostArray]:
        """Host copies of the terms and the levels."""
        self._uploader.flush(self._sum)
        with self.workspace.callers_stream():
            return to_host(self._terms), to_host(self._level)

    def _sum(self, frames: DeviceArray, stream: Stream) -> None:
        for key, run in even_runs(self._keys.take(len(frames))):
            span = frames[run.start : run.stop]
            if (key, run.step) not in self._bound:
                self._bound[key, run.step] = self._bind(key, run.step)
            self._bound[key, run.step](stream, frames=span, n_frames=len(span))

    def _bind(self, key: int, step: int) -> BoundLaunch:
        n_pixels = self._level.shape[1]
        return self._kernel.bind(
            *(LATER, LATER, step, n_pixels, *self._reading, self._terms[key], self._level[key]),
            threads=n_pixels,
            block=128,
            stream=self.workspace.stream,
        )
