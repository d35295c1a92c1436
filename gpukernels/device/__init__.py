"""Finds GPUs, picks the back end and launches kernels. The only code that imports CuPy."""

from gpukernels._errors import DeviceError, GpuMemoryError, GpuUnavailableError
from gpukernels.device.backend import Backend, Device, select_backend
from gpukernels.device.discovery import Gpu, cuda_install_command, find_gpus, why_no_gpu
from gpukernels.device.probe import WorkingGpu, probe_gpu
from gpukernels.device.workspace import Workspace

__all__ = [
    "Backend",
    "Device",
    "DeviceError",
    "Gpu",
    "GpuMemoryError",
    "GpuUnavailableError",
    "WorkingGpu",
    "Workspace",
    "cuda_install_command",
    "find_gpus",
    "probe_gpu",
    "select_backend",
    "why_no_gpu",
]
