"""Stands in for NVML, so that gpuflow, dask-cuda and the dashboard see the pretend GPUs.

A card's handle is its index, and a MIG slice's is its UUID. The caller has no privileges.
"""

import os
from types import SimpleNamespace

from gpu_emulator import machine

NVML_DEVICE_MIG_DISABLE, NVML_DEVICE_MIG_ENABLE = 0, 1
_MOST_SLICES = 7


class NVMLError(Exception): ...


class NVMLError_DriverNotLoaded(NVMLError): ...


class NVMLError_InvalidArgument(NVMLError): ...


class NVMLError_LibRmVersionMismatch(NVMLError): ...


class NVMLError_LibraryNotFound(NVMLError): ...


class NVMLError_NoPermission(NVMLError): ...


class NVMLError_NotFound(NVMLError): ...


class NVMLError_NotSupported(NVMLError): ...


class NVMLError_Unknown(NVMLError): ...


def nvmlInit():
    if machine.driver_is_stale():
        raise NVMLError_LibRmVersionMismatch("RM has detected an NVML/RM version mismatch.")


def nvmlSystemGetDriverVersion():
    return "580.0"


def nvmlSystemGetCudaDriverVersion():
    return 13000


def nvmlDeviceGetCount():
    return machine.N_GPUS


def nvmlDeviceGetHandleByIndex(index):
    if int(index) not in range(machine.N_GPUS):
        raise NVMLError_InvalidArgument
    return int(index)


def nvmlDeviceGetHandleByUUID(uuid):
    """Unlike CUDA, NVML takes no prefix."""
    name = os.fsdecode(uuid)
    for index in range(machine.N_GPUS):
        if name == machine.uuid(index):
            return index
        if name in machine.slice_uuids(index):
            return name
    raise NVMLError_NotFound


def nvmlDeviceGetIndex(handle):
    return _card(handle)


def nvmlDeviceGetUUID(handle):
    return handle if _is_slice(handle) else machine.uuid(handle)


def nvmlDeviceGetName(handle):
    return f"{machine.NAME} MIG 1g" if _is_slice(handle) else machine.NAME


def nvmlDeviceGetCudaComputeCapability(handle):
    _require_a_card(handle)
    return machine.CAPABILITY


def nvmlDeviceGetMemoryInfo(handle):
    if not _is_slice(handle) and machine.slice_uuids(handle):
        raise NVMLError_NoPermission
    return SimpleNamespace(total=machine.total_memory(), free=machine.total_memory(), used=0)


def nvmlDeviceGetUtilizationRates(handle):
    if _is_slice(handle) or machine.slice_uuids(handle):
        raise NVMLError_NotSupported
    return SimpleNamespace(gpu=0, memory=0)


def nvmlDeviceGetCpuAffinity(handle, cpuSetSize):
    _require_a_card(handle)
    mask = sum(1 << core for core in machine.cores_near(handle))
    return [mask >> 64 * word & (1 << 64) - 1 for word in range(cpuSetSize)]


def nvmlDeviceGetComputeRunningProcesses(handle):
    return []


def nvmlDeviceGetMigMode(device):
    _require_a_card(device)
    if not machine.slice_uuids(device):
        raise NVMLError_NotSupported
    return [NVML_DEVICE_MIG_ENABLE, NVML_DEVICE_MIG_ENABLE]


def nvmlDeviceGetMaxMigDeviceCount(device):
    return _MOST_SLICES


def nvmlDeviceGetMigDeviceHandleByIndex(device, index):
    if index >= len(machine.slice_uuids(device)):
        raise NVMLError_NotFound
    return machine.slice_uuids(device)[index]


def nvmlDeviceIsMigDeviceHandle(device):
    return _is_slice(device)


def nvmlDeviceGetDeviceHandleFromMigDeviceHandle(migDevice):
    if not _is_slice(migDevice):
        raise NVMLError_InvalidArgument
    return _card(migDevice)


def _is_slice(handle):
    return isinstance(handle, str)


def _require_a_card(handle):
    if _is_slice(handle):
        raise NVMLError_InvalidArgument


def _card(handle):
    if not _is_slice(handle):
        return handle
    return next(index for index in range(machine.N_GPUS) if handle in machine.slice_uuids(index))
