"""Stands in for NVML, so that gpuflow, dask-cuda and the dashboard see the pretend GPUs.

A handle is a GPU's index.
"""

import os
from types import SimpleNamespace

from gpu_emulator import machine

NVML_DEVICE_MIG_DISABLE, NVML_DEVICE_MIG_ENABLE = 0, 1


class NVMLError(Exception): ...


class NVMLError_DriverNotLoaded(NVMLError): ...


class NVMLError_LibraryNotFound(NVMLError): ...


class NVMLError_NoPermission(NVMLError): ...


class NVMLError_NotFound(NVMLError): ...


class NVMLError_NotSupported(NVMLError): ...


class NVMLError_Unknown(NVMLError): ...


def nvmlInit(): ...


def nvmlSystemGetDriverVersion():
    return "580.0"


def nvmlSystemGetCudaDriverVersion():
    return 13000


def nvmlDeviceGetCount():
    return machine.N_GPUS


def nvmlDeviceGetHandleByIndex(index):
    if int(index) not in range(machine.N_GPUS):
        raise NVMLError_NotFound
    return int(index)


def nvmlDeviceGetHandleByUUID(uuid):
    uuids = [machine.uuid(index) for index in range(machine.N_GPUS)]
    if os.fsdecode(uuid) not in uuids:
        raise NVMLError_NotFound
    return uuids.index(os.fsdecode(uuid))


def nvmlDeviceGetIndex(handle):
    return handle


def nvmlDeviceGetUUID(handle):
    return machine.uuid(handle)


def nvmlDeviceGetName(handle):
    return machine.NAME


def nvmlDeviceGetCudaComputeCapability(handle):
    return machine.CAPABILITY


def nvmlDeviceGetMemoryInfo(handle):
    return SimpleNamespace(total=machine.total_memory(), free=machine.total_memory(), used=0)


def nvmlDeviceGetUtilizationRates(handle):
    return SimpleNamespace(gpu=0, memory=0)


def nvmlDeviceGetCpuAffinity(handle, cpuSetSize):
    mask = sum(1 << core for core in os.sched_getaffinity(0))
    return [mask >> 64 * word & (1 << 64) - 1 for word in range(cpuSetSize)]


def nvmlDeviceGetComputeRunningProcesses(handle):
    return []


def nvmlDeviceGetMigMode(device):
    raise NVMLError_NotSupported


def nvmlDeviceIsMigDeviceHandle(device):
    return False
