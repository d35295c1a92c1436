"""What calibrating and finding clusters share on the CPU."""

from typing import Any

import numpy as np

from gpukernels.device.arrays import HostArray, read_only
from gpukernels.photons.signals import SignalMaps

_SAMPLES_WORTH_A_THREAD = 1 << 20


class CpuStream:
    """Holds the maps, and the tracked pedestal among them."""

    def __init__(self, maps: SignalMaps, dtype: np.dtype[Any], threads: int) -> None:
        self._maps, self._dtype, self._threads = maps, dtype, threads

    def running_total(self) -> HostArray:
        """A copy of the tracked pedestal's total, (pixels,)."""
        return np.array(self._maps.total)

    def close(self) -> None:
        """Nothing is held but ordinary arrays."""

    def _samples(self, frames: HostArray) -> HostArray:
        return read_only(frames, self._dtype).reshape(len(frames), -1)

    def _threads_for(self, frames: HostArray) -> int:
        return min(self._threads, 1 + frames.size // _SAMPLES_WORTH_A_THREAD)
