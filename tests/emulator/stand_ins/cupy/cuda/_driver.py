"""The error of the driver API, through which CuPy loads, configures and launches kernels."""

from gpu_emulator.machine import CUDADriverError

__all__ = ["CUDADriverError"]
