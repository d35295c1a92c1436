"""Choose between the CUDA and the Numba back end."""

import logging
from functools import cache
from typing import Literal, get_args

from gpukernels._errors import GpuUnavailableError
from gpukernels.device.arrays import is_device_array
from gpukernels.device.discovery import find_gpus, why_no_gpu
from gpukernels.device.probe import probe_gpu

Device = Literal["auto", "gpu", "cpu"]
Backend = Literal["gpu", "cpu"]

logger = logging.getLogger("gpukernels")


def select_backend(device: Device, *inputs: object) -> Backend:
    """Resolve a ``device=`` argument, given the arrays that the kernel will get.

    ``"gpu"`` uses the GPU or raises `GpuUnavailableError`. ``"auto"`` takes a GPU that works and
    logs, once, why it took the CPU instead: as a warning if there is a GPU it cannot use.
    """
    if device not in get_args(Device):
        raise ValueError(f"device must be 'auto', 'gpu' or 'cpu', not {device!r}.")
    if any(is_device_array(array) for array in inputs):
        if device == "cpu":
            raise TypeError("device='cpu' cannot read a CuPy array; pass array.get() instead.")
        return "gpu"
    if device == "cpu":
        return "cpu"
    try:
        if reason := why_no_gpu():
            raise GpuUnavailableError(reason)
        _probe_until_it_works()
    except GpuUnavailableError as error:
        if device == "gpu":
            raise GpuUnavailableError(
                f"device='gpu' cannot be used: {error}; fix that or use device='cpu'."
            ) from error.__cause__
        _log_once(logging.WARNING if find_gpus() else logging.INFO, f"Using the CPU: {error}.")
        return "cpu"
    _log_once(logging.INFO, "Using the GPU.")
    return "gpu"


_probe_until_it_works = cache(probe_gpu)
_log_once = cache(logger.log)
