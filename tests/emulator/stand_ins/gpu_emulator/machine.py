"""The pretend machine: its GPUs and their limits."""

import os
import threading

N_GPUS = 2
NAME = "Emulated GPU"
CAPABILITY = (8, 0)
DEFAULT_SHARED_BYTES = 48 << 10
ATTRIBUTES = {
    "MultiProcessorCount": 4,
    "WarpSize": 32,
    "MaxThreadsPerBlock": 1024,
    "MaxBlockDimX": 1024,
    "MaxBlockDimY": 1024,
    "MaxBlockDimZ": 64,
    "MaxGridDimX": 2**31 - 1,
    "MaxGridDimY": 65_535,
    "MaxGridDimZ": 65_535,
    "MaxSharedMemoryPerBlockOptin": 99 << 10,
}

_thread = threading.local()


class EmulatorError(Exception):
    """A mistake that a real GPU might let pass, or punish with a wrong answer."""


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        names = {2: "MemoryAllocation", 100: "NoDevice", 700: "IllegalAddress"}
        super().__init__(f"cudaError{names.get(status, status)}")
        self.status = status

    def __reduce__(self):
        return type(self), (self.status,)


def total_memory():
    return int(os.environ.get("GPU_EMULATOR_MEMORY", 8 << 30))


def accesses_per_millisecond():
    return float(os.environ.get("GPU_EMULATOR_SPEED", 1e9))


def uuid(index):
    return f"GPU-{index + 1:x}eee0000-0000-4000-8000-00000000000{index}"


def visible_gpus():
    """The physical index of each device that CUDA numbers."""
    known = {name: index for index in range(N_GPUS) for name in (str(index), uuid(index))}
    visible = []
    for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(","):
        if entry not in known:
            break
        visible.append(known[entry])
    return visible


def current_device():
    if not visible_gpus():
        raise CUDARuntimeError(100)
    return getattr(_thread, "device", 0)


def set_current_device(device):
    _thread.device = device


def is_broken(device):
    return str(visible_gpus()[device]) in os.environ.get("GPU_EMULATOR_BROKEN", "").split(",")
