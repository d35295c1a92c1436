"""The few runtime calls in use."""

from gpu_emulator import machine, memory
from gpu_emulator.machine import CUDARuntimeError

__all__ = [
    "CUDARuntimeError",
    "getDevice",
    "getDeviceCount",
    "getDeviceProperties",
    "hostRegister",
    "hostUnregister",
]


def getDevice():
    return machine.current_device()


def getDeviceCount():
    """Zarr's pytest plugin asks for this."""
    return len(machine.visible_gpus())


def getDeviceProperties(device):
    return {"name": machine.NAME.encode()}


def hostRegister(ptr, size, flags):
    memory.register_host(ptr, size)


def hostUnregister(ptr):
    memory.unregister_host(ptr)
