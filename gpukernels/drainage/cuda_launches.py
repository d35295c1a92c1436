"""What the parts of the CUDA back end share. All work is queued on CuPy's current stream."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpukernels.device.arrays import DeviceArray, load_cupy, to_host
from gpukernels.device.launcher import BoundLaunch, device_limits
from gpukernels.device.modules import CudaModule
from gpukernels.drainage import codes

#: Marks a flat cell, above the bits of what it borders.
IS_FLAT = 4
#: The links that one launch of pointer jumping follows.
JUMP = 8

_NUMBERS = {"IS_FLAT": IS_FLAT, "JUMP": JUMP} | {
    name: value
    for name, value in vars(codes).items()
    if name.isupper() and isinstance(value, int | float)
}
# Numba fuses no multiply-add, and the bits must be the same.
_OPTIONS = ["--fmad=false", *(f"-D{name}={value!r}" for name, value in _NUMBERS.items())]
_MOST_TURNS_PER_WAIT = 256


class Kernels(CudaModule):
    """One ``.cu`` file of this folder."""

    def __init__(self, file: str, *names: str) -> None:
        super().__init__(Path(__file__).with_name(file), {name: [()] for name in names}, _OPTIONS)

    def bind(self, name: str, *arguments: Any, **shape: int) -> BoundLaunch:
        """See `Kernel.bind`."""
        stream = load_cupy().cuda.get_current_stream()
        return self.kernel(name).bind(*arguments, stream=stream, **shape)

    def launch(self, name: str, *arguments: Any, **shape: int) -> None:
        """Queue a kernel once."""
        self.bind(name, *arguments, **shape)()


def empty(shape: int | tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
    """From CuPy's pool, which reuses memory without a wait."""
    return load_cupy().empty(shape, dtype)


def zeros(shape: int | tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
    """The same, cleared."""
    return load_cupy().zeros(shape, dtype)


def set_all_bits(array: DeviceArray) -> DeviceArray:
    """Fill with -1, or with the largest number if `array` is unsigned."""
    array.data.memset_async(0xFF, array.nbytes, load_cupy().cuda.get_current_stream())
    return array


def multiprocessors() -> int:
    """Those of the current GPU."""
    return device_limits(load_cupy().cuda.runtime.getDevice()).multiprocessors


class Worklist:
    """The host's side of that in ``cells.cuh``. The kernel that first fills it is turn 0.

    Attributes
    ----------
    arguments
        Its ``items``, ``counts`` and ``capacity``.
    """

    def __init__(self, capacity: int) -> None:
        self._counts = zeros(3, np.uint32)
        self.arguments = empty((2, capacity), np.int32), self._counts, capacity

    def finish(self, take_turn: BoundLaunch) -> None:
        """Launch until nothing is listed. Idle turns are cheap, so the waits thin out."""
        turn = 1
        while to_host(self._counts)[turn % 3]:
            for _ in range(min(turn + 1, _MOST_TURNS_PER_WAIT)):
                take_turn(turn=turn)
                turn += 1
