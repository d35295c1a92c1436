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
        names = {
            2: "MemoryAllocation",
            100: "NoDevice",
            700: "IllegalAddress",
            803: "SystemDriverMismatch",
        }
        super().__init__(f"cudaError{names.get(status, status)}")
        self.status = status

    def __reduce__(self):
        return type(self), (self.status,)


class CUDADriverError(RuntimeError):
    def __init__(self, status):
        names = {2: "OUT_OF_MEMORY", 700: "ILLEGAL_ADDRESS"}
        super().__init__(f"CUDA_ERROR_{names.get(status, status)}")
        self.status = status

    def __reduce__(self):
        return type(self), (self.status,)


def total_memory():
    return int(os.environ.get("GPU_EMULATOR_MEMORY", 8 << 30))


def accesses_per_millisecond():
    return float(os.environ.get("GPU_EMULATOR_SPEED", 1e9))


def uuid(index):
    return f"GPU-{index + 1:x}eee0000-0000-4000-8000-00000000000{index}"


def slice_uuids(index):
    """The MIG slices of a card, which has none unless it is in MIG mode."""
    count = int(_setting_of_gpu("GPU_EMULATOR_SLICES", index) or 0)
    return [f"MIG-{index + 1:x}{n}ee0000-0000-5000-8000-000000000000" for n in range(count)]


def cores_near(index):
    """The cores of a card's socket, whether or not this process may use them."""
    socket = _setting_of_gpu("GPU_EMULATOR_SOCKETS", index) or f"0-{os.cpu_count() - 1}"
    first, last = map(int, socket.split("-"))
    return range(first, last + 1)


def _setting_of_gpu(variable, index):
    return dict(enumerate(os.environ.get(variable, "").split(","))).get(index)


def driver_is_stale():
    return os.environ.get("GPU_EMULATOR_DRIVER") == "stale"


def visible_gpus():
    """The physical index of each device that CUDA numbers."""
    cards = range(N_GPUS)
    visible = []
    for entry in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, cards))).split(","):
        named = [index for index in cards if _is_named(index, entry)]
        if len(named) != 1:
            break
        visible += named
    # Given a slice, CUDA sees nothing else.
    return [index for index in visible if slice_uuids(index)][:1] or visible


def _is_named(index, entry):
    if entry.startswith(("GPU-", "MIG-")):
        return any(name.startswith(entry) for name in (uuid(index), *slice_uuids(index)))
    return entry == str(index)


def current_device():
    if driver_is_stale():
        raise CUDARuntimeError(803)
    if not visible_gpus():
        raise CUDARuntimeError(100)
    return getattr(_thread, "device", 0)


def set_current_device(device):
    _thread.device = device


def is_broken(device):
    return str(visible_gpus()[device]) in os.environ.get("GPU_EMULATOR_BROKEN", "").split(",")
