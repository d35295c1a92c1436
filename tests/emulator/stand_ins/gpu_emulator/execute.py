"""Call the native scheduler for one launch."""

import ctypes
import os
from ctypes import c_char, c_size_t, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

import numpy as np

from gpu_emulator import build
from gpu_emulator.machine import EmulatorError
from gpu_emulator.memory import Storage, untouched_zeros

_HISTORY_BYTES = 32  # sizeof(History)


class _Region(ctypes.Structure):
    _fields_ = (
        ("start", c_void_p),
        ("size", c_size_t),
        ("written", c_void_p),
        ("history", c_void_p),
        ("writable", c_size_t),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("entry", c_void_p),
        ("arguments", ctypes.POINTER(c_void_p)),
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("dynamic_shared_bytes", c_size_t),
        ("regions", ctypes.POINTER(_Region)),
        ("n_regions", c_size_t),
        ("image_start", c_void_p),
        ("image_end", c_void_p),
        ("descending", c_size_t),
        ("n_accesses", c_uint64),
        ("fault_address", c_void_p),
        ("fault", c_char * 512),
    )


class Buffer(NamedTuple):
    """An array argument. The kernel may touch these bytes and no others."""

    storage: Storage
    address: int
    size: int
    writable: bool


class NativeKernel:
    def __init__(self, source, options, expression):
        self.name = expression
        self._path, self.usage = build.build_kernel(source, options, expression)
        self._library = ctypes.CDLL(self._path)
        self._library.emu_image.restype = c_void_p
        text = ctypes.create_string_buffer(1024)
        self._library.emu_describe(text)
        code = text.value.decode("latin-1")
        self.parameters = [
            (passing, kind, ord(size) - ord("0"))
            for passing, kind, size in zip(code[::3], code[1::3], code[2::3], strict=True)
        ]

    def run(self, grid, block, shared_bytes, arguments):
        """Run with `Buffer`s and NumPy scalars. Returns the number of memory accesses."""
        buffers = [argument for argument in arguments if isinstance(argument, Buffer)]
        histories = {
            buffer.storage: untouched_zeros(_HISTORY_BYTES * len(buffer.storage.bytes))
            for buffer in buffers
            if buffer.writable
        }
        regions = [_region(buffer, histories.get(buffer.storage)) for buffer in buffers]
        values = [np.array(a.address if isinstance(a, Buffer) else a) for a in arguments]
        launch = _Launch(
            entry=ctypes.cast(self._library.emu_entry, c_void_p),
            arguments=(c_void_p * len(values))(*(value.ctypes.data for value in values)),
            grid=grid,
            block=block,
            dynamic_shared_bytes=shared_bytes,
            regions=(_Region * len(regions))(*regions),
            n_regions=len(regions),
            image_start=self._library.emu_image(0),
            image_end=self._library.emu_image(1),
            descending=os.environ.get("GPU_EMULATOR_ORDER") == "descending",
        )
        build.scheduler().emu_run(ctypes.byref(launch))
        if launch.fault:
            offset = (launch.fault_address or 0) - launch.image_start
            line = build.source_line(self._path, offset) if offset > 0 else ""
            raise EmulatorError(f"{self.name}: {launch.fault.decode()}{line}")
        return launch.n_accesses


def _region(buffer, history):
    offset = buffer.address - buffer.storage.start
    return _Region(
        buffer.address,
        buffer.size,
        buffer.storage.written.ctypes.data + offset,
        None if history is None else history.ctypes.data + _HISTORY_BYTES * offset,
        buffer.writable,
    )
