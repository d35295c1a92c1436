"""The one way kernels are launched."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from operator import gt
from typing import Any

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import Stream, load_cupy
from gpukernels.device.signature import Parameter

Extent = int | tuple[int, ...]

#: In `Kernel.bind`, stands for an argument that each launch will give by name.
LATER = object()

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
        self._positions = {parameter.name: at for at, parameter in enumerate(parameters)}
        self._device_id = device_id
        self._current_device = load_cupy().cuda.runtime.getDevice
        self._limits = device_limits(device_id)
        self.max_block: int = min(self._limits.threads_per_block, function.max_threads_per_block)
        self.max_shared_bytes: int = self._limits.shared_bytes - function.shared_size_bytes
        # Opting in once, to the most, leaves no attribute for concurrent launches to race on.
        function.max_dynamic_shared_size_bytes = self.max_shared_bytes
        self._default_block = self.fitting_blocks(_DEFAULT_BLOCK)[0]

    def fitting_blocks(self, *sizes: int) -> list[int]:
        """`sizes` cut down to the whole warps this kernel can run, without repeats."""
        largest = self.max_block - self.max_block % self._limits.warp_size
        return list(dict.fromkeys(min(size, largest) for size in sizes))

    def launch(self, *arguments: Any, **options: Any) -> None:
        """Check and queue one launch. The parameters are those of `bind`."""
        self.bind(*arguments, **options)()

    def bind(
        self,
        *arguments: Any,
        stream: Stream,
        threads: Extent | None = None,
        blocks: Extent | None = None,
        block: Extent | None = None,
        shared_bytes: int = 0,
    ) -> "BoundLaunch":
        """Check the arguments and the launch shape once, for any number of launches on `stream`.

        Parameters
        ----------
        arguments
            Device arrays and numbers. Numbers are converted to the declared types. The result
            keeps the arrays alive, so give `LATER` for one that belongs to a caller.
        threads, blocks
            Give one: the threads needed, rounded up to whole blocks, or the blocks themselves.
            A tuple is (x, y, z). An empty grid launches nothing.
        block
            Threads per block. The default suits a kernel with independent threads.
        shared_bytes
            Dynamic shared memory per block.
        """
        try:
            self._check_device()
            block = _xyz(self._default_block if block is None else block)
            checked, open_names = self._accept(arguments)
            self._check_block(block, shared_bytes)
            grid = self._grid(threads, blocks, block)
        except (TypeError, ValueError) as error:
            raise self._refusal(error) from None
        return BoundLaunch(self, checked, open_names, grid, block, shared_bytes, stream)

    def _run(self, bound: "BoundLaunch", stream: Stream, changes: dict[str, Any]) -> None:
        arguments = bound.arguments
        try:
            self._check_device()
            if changes or bound.open_names:
                arguments = self._changed(bound, changes)
        except (TypeError, ValueError) as error:
            raise self._refusal(error) from None
        if 0 not in bound.grid:
            with stream:
                self._function(bound.grid, bound.block, arguments, shared_mem=bound.shared_bytes)

    def _refusal(self, error: Exception) -> Exception:
        return type(error)(f"Cannot launch {self.name}: {error}.")

    def _check_device(self) -> None:
        if (current := self._current_device()) != self._device_id:
            raise ValueError(f"it is loaded on GPU {self._device_id}, not GPU {current}")

    def _accept(self, arguments: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[str, ...]]:
        """The arguments as the kernel must receive them, and the names of those left open."""
        if len(arguments) != len(self._parameters):
            names = ", ".join(self._positions)
            raise TypeError(f"it takes ({names}) and got {len(arguments)} arguments")
        checked, open_names = [], []
        for parameter, value in zip(self._parameters, arguments, strict=True):
            if value is LATER:
                open_names.append(parameter.name)
            checked.append(value if value is LATER else parameter.accept(value, self._device_id))
        return tuple(checked), tuple(open_names)

    def _changed(self, bound: "BoundLaunch", changes: dict[str, Any]) -> tuple[Any, ...]:
        for name in bound.open_names:
            if name not in changes:
                raise TypeError(f"{name} was left for later and must be given by name")
        arguments = list(bound.arguments)
        for name, value in changes.items():
            if (at := self._positions.get(name)) is None:
                raise TypeError(f"it takes ({', '.join(self._positions)}) and no {name}")
            arguments[at] = self._parameters[at].accept(value, self._device_id)
        return tuple(arguments)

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
            grid = tuple(ceil_div(n, size) for n, size in zip(_xyz(threads), block, strict=True))
        elif blocks is not None and threads is None:
            grid = _xyz(blocks)
        else:
            raise TypeError("give either threads or blocks")
        if min(grid) < 0 or _exceeds(grid, self._limits.grid):
            raise ValueError(f"a grid of {grid} must lie within {self._limits.grid}")
        return grid


@dataclass(eq=False, slots=True)
class BoundLaunch:
    """A launch that has been checked. Get one from `Kernel.bind`, and drop it with its arrays.

    Attributes
    ----------
    open_names
        The parameters that were bound as `LATER`.
    """

    kernel: Kernel
    arguments: tuple[Any, ...]
    open_names: tuple[str, ...]
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    stream: Stream

    def __call__(self, stream: Stream | None = None, /, **changes: Any) -> None:
        """Queue the kernel, on `stream` if that is not the one bound.

        `changes` are arguments by parameter name. They alone are checked, and none is kept.
        """
        self.kernel._run(self, self.stream if stream is None else stream, changes)


def _xyz(extent: Extent) -> tuple[int, ...]:
    if not isinstance(extent, tuple):
        return int(extent), 1, 1
    if not 1 <= len(extent) <= 3:
        raise ValueError(f"{extent} must have one to three dimensions")
    return (*map(int, extent), 1, 1)[:3]


def _exceeds(sizes: Sequence[int], limits: Sequence[int]) -> bool:
    return any(map(gt, sizes, limits))
