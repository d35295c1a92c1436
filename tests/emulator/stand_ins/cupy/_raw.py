"""Raw modules and kernels, with the checks that CuPy leaves out."""

from math import prod

import numpy as np
from gpu_emulator import machine, timeline
from gpu_emulator.execute import Buffer, NativeKernel
from gpu_emulator.machine import ATTRIBUTES, CUDADriverError, EmulatorError

from cupy import cuda
from cupy._array import ndarray

_REGISTERS_PER_BLOCK = 65_536


class RawModule:
    def __init__(self, code=None, *, options=(), name_expressions=None):
        if not isinstance(options, tuple):
            raise TypeError("options must be a tuple")
        self._code, self._options, self._expressions = code, options, name_expressions or ()

    def get_function(self, name):
        if name not in self._expressions:
            raise EmulatorError(f"{name} is not among name_expressions")
        timeline.raise_errors(CUDADriverError)
        kernel = object.__new__(RawKernel)
        kernel._native = NativeKernel(self._code, self._options, name)
        kernel._allowed_shared = {}
        return kernel


class RawKernel:
    shared_size_bytes = property(lambda self: self._native.usage.shared_bytes)

    @property
    def max_threads_per_block(self):
        usage = self._native.usage
        # Registers are handed out in eights, to warps in fours.
        by_registers = _REGISTERS_PER_BLOCK // (-(-usage.registers // 8) * 8) // 128 * 128
        return min(by_registers, usage.launch_bound or ATTRIBUTES["MaxThreadsPerBlock"])

    @property
    def max_dynamic_shared_size_bytes(self):
        default = machine.DEFAULT_SHARED_BYTES - self.shared_size_bytes
        return self._allowed_shared.get(machine.current_device(), default)

    @max_dynamic_shared_size_bytes.setter
    def max_dynamic_shared_size_bytes(self, size):
        timeline.raise_errors(CUDADriverError)
        if size + self.shared_size_bytes > ATTRIBUTES["MaxSharedMemoryPerBlockOptin"]:
            raise EmulatorError(f"invalid launch: cannot opt in to {size} bytes of shared memory")
        self._allowed_shared[machine.current_device()] = size

    def __call__(self, grid, block, args, *, shared_mem=0):
        native = self._native
        grid, block = (*grid, 1, 1)[:3], (*block, 1, 1)[:3]
        self._check_shape(grid, block, shared_mem)
        if len(args) != len(native.parameters):
            raise EmulatorError(f"{len(args)} arguments for {len(native.parameters)} parameters")
        arguments = [_argument(n, *pair) for n, pair in enumerate(zip(args, native.parameters))]  # noqa: B905
        if machine.is_broken(machine.current_device()):
            raise CUDADriverError(700)
        timeline.raise_errors(CUDADriverError)
        touches = [
            array._touch(argument.writable)
            for array, argument in zip(args, arguments, strict=True)
            if isinstance(argument, Buffer)
        ]
        speed = machine.accesses_per_millisecond()

        def run():
            return native.run(grid, block, shared_mem, arguments) / speed

        cuda.get_current_stream()._current_queue().submit(native.name, touches, run)

    def _check_shape(self, grid, block, shared_mem):
        for name, sizes in (("Grid", grid), ("Block", block)):
            for axis, size in zip("XYZ", sizes, strict=True):
                if not 1 <= size <= ATTRIBUTES[f"Max{name}Dim{axis}"]:
                    raise EmulatorError(f"invalid launch: {name.lower()} {sizes}")
        if prod(block) > self.max_threads_per_block:
            raise EmulatorError(f"invalid launch: {prod(block)} threads in a block")
        if shared_mem > self.max_dynamic_shared_size_bytes:
            raise EmulatorError(f"invalid launch: {shared_mem} bytes of shared memory")


def _argument(position, value, parameter):
    passing, kind, size = parameter
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if isinstance(value, ndarray) != (passing != "="):
        raise EmulatorError(f"argument {position}: an array and a number are mixed up")
    if passing == "=":
        value = np.asarray(value)[()]  # as in CuPy, an int is int64 and a float is float64
    if kind != "V" and value.dtype != np.dtype(f"{kind}{size}"):
        raise EmulatorError(
            f"argument {position} is {value.dtype}, not {np.dtype(f'{kind}{size}')}"
        )
    if passing == "=":
        if value.nbytes != size:
            raise EmulatorError(f"argument {position} has {value.nbytes} bytes, not {size}")
        return value
    if not value.flags.c_contiguous:
        raise EmulatorError(f"argument {position} is strided")
    if value.device.id != machine.current_device():
        raise EmulatorError(f"argument {position} is on another GPU")
    return Buffer(value._memory._storage, value.data.ptr, value.nbytes, passing == "w")
