"""The one way kernels are launched."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any

from gpukernels.device.arrays import Stream, load_cupy
from gpukernels.device.signature import Parameter

Extent = int | tuple[int, ...]

_DEFAULT_BLOCK = 256


@dataclass(frozen=True)
class DeviceLimits:
    """What one GPU allows a launch."""

    multiprocessors: int
    warp_size: int
    threads_per_block: int
    block: tuple[int, ...]
    grid: tuple[int, ...]
    shared_bytes: int


@cache
def device_limits(device_id: int) -> DeviceLimits:
    """Ask CUDA for the limits of one device."""
    attributes = load_cupy().cuda.Device(device_id).attributes
    return DeviceLimits(
        multiprocessors=attributes["MultiProcessorCount"],
        warp_size=attributes["WarpSize"],
        threads_per_block=attributes["MaxThreadsPerBlock"],
        block=tuple(attributes[f"MaxBlockDim{axis}"] for axis in "XYZ"),
        grid=tuple(attributes[f"MaxGridDim{axis}"] for axis in "XYZ"),
        shared_bytes=attributes["MaxSharedMemoryPerBlockOptin"],
    )


class Kernel:
    """A compiled kernel instance on one device. Get one from `CudaModule.kernel`.

    Attributes
    ----------
    max_block
        The most threads a block may have, given the device and the kernel's registers.
    max_shared_bytes
        The most dynamic shared memory a block may ask for.
    """

    def __init__(
        self, name: str, function: Any, parameters: Sequence[Parameter], device_id: int
    ) -> None:
        self.name = name
        self._function = function
        self._parameters = parameters
        self._device_id = device_id
        self._limits = device_limits(device_id)
        self.max_block: int = min(self._limits.threads_per_block, function.max_threads_per_block)
        self.max_shared_bytes: int = self._limits.shared_bytes - function.shared_size_bytes
        # Opting in once, to the most, leaves no attribute for concurrent launches to race on.
        function.max_dynamic_shared_size_bytes = self.max_shared_bytes

    def fitting_blocks(self, *sizes: int) -> list[int]:
        """`sizes` cut down to the whole warps this kernel can run, without repeats."""
        largest = self.max_block - self.max_block % self._limits.warp_size
        return list(dict.fromkeys(min(size, largest) for size in sizes))

    def launch(
        self,
        *arguments: Any,
        stream: Stream,
        threads: Extent | None = None,
        blocks: Extent | None = None,
        block: Extent | None = None,
        shared_bytes: int = 0,
    ) -> None:
        """Check the arguments and the launch shape, then queue the kernel on `stream`.

        Parameters
        ----------
        arguments
            Device arrays and numbers. Numbers are converted to the declared types.
        threads, blocks
            Give one: the threads needed, rounded up to whole blocks, or the blocks themselves.
            A tuple is (x, y, z). An empty grid launches nothing.
        block
            Threads per block. The default suits a kernel with independent threads.
        shared_bytes
            Dynamic shared memory per block.
        """
        try:
            if (current := load_cupy().cuda.runtime.getDevice()) != self._device_id:
                raise ValueError(f"it is loaded on GPU {self._device_id}, not GPU {current}")
            block = _xyz(self.fitting_blocks(_DEFAULT_BLOCK)[0] if block is None else block)
            checked = self._accept(arguments)
            self._check_block(block, shared_bytes)
            grid = self._grid(threads, blocks, block)
        except (TypeError, ValueError) as error:
            raise type(error)(f"Cannot launch {self.name}: {error}.") from None
        if prod(grid):
            with stream:
                self._function(grid, block, checked, shared_mem=shared_bytes)

    def _accept(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        if len(arguments) != len(self._parameters):
            names = ", ".join(parameter.name for parameter in self._parameters)
            raise TypeError(f"it takes ({names}) and got {len(arguments)} arguments")
        pairs = zip(self._parameters, arguments, strict=True)
        return tuple(parameter.accept(value, self._device_id) for parameter, value in pairs)

    def _check_block(self, block: tuple[int, ...], shared_bytes: int) -> None:
        if min(block) < 1 or prod(block) > self.max_block or _exceeds(block, self._limits.block):
            raise ValueError(
                f"a block of {block} must have 1 to {self.max_block} threads "
                f"and lie within {self._limits.block}"
            )
        if not 0 <= shared_bytes <= self.max_shared_bytes:
            raise ValueError(
                f"shared memory must be 0 to {self.max_shared_bytes} bytes, not {shared_bytes}"
            )

    def _grid(
        self, threads: Extent | None, blocks: Extent | None, block: tuple[int, ...]
    ) -> tuple[int, ...]:
        if threads is not None and blocks is None:
            grid = tuple(-(-n // size) for n, size in zip(_xyz(threads), block, strict=True))
        elif blocks is not None and threads is None:
            grid = _xyz(blocks)
        else:
            raise TypeError("give either threads or blocks")
        if min(grid) < 0 or _exceeds(grid, self._limits.grid):
            raise ValueError(f"a grid of {grid} must lie within {self._limits.grid}")
        return grid


def _xyz(extent: Extent) -> tuple[int, ...]:
    sizes = extent if isinstance(extent, tuple) else (extent,)
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"{extent} must have one to three dimensions")
    return (*map(int, sizes), 1, 1)[:3]


def _exceeds(sizes: Sequence[int], limits: Sequence[int]) -> bool:
    return any(size > limit for size, limit in zip(sizes, limits, strict=True))
