"""Prove that a GPU works by running a small kernel on it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpukernels._errors import GpuUnavailableError, is_out_of_memory
from gpukernels.device.arrays import copy_to_host, load_cupy
from gpukernels.device.discovery import why_no_gpu
from gpukernels.device.modules import CudaModule
from gpukernels.device.workspace import Workspace

MODULE = CudaModule(Path(__file__).with_suffix(".cu"), {"add_squared_index": [()]})


@dataclass(frozen=True)
class WorkingGpu:
    """The GPU that ran the probe, as CUDA sees it. `free_memory` is in bytes."""

    name: str
    pci_bus_id: str
    free_memory: int


def probe_gpu() -> WorkingGpu:
    """Compile, run and check a kernel on the current GPU. This creates a CUDA context.

    Raises
    ------
    GpuUnavailableError
        With the cause, if there is no GPU or any step fails.
    """
    if reason := why_no_gpu():
        raise GpuUnavailableError(reason)
    values = np.arange(300, dtype=np.uint32)
    answer = np.empty_like(values)
    try:
        with Workspace() as workspace:
            on_device = workspace.upload(values, "the test kernel's input")
            MODULE.kernel("add_squared_index").launch(
                on_device, len(values), threads=len(values), stream=workspace.stream
            )
            copy_to_host(answer, on_device, workspace.stream)
            device = workspace.device
        name = load_cupy().cuda.runtime.getDeviceProperties(device.id)["name"].decode()
        gpu = WorkingGpu(name, device.pci_bus_id, device.mem_info[0])
    except Exception as error:  # Import, compiler, driver and runtime errors share no base class.
        cause = " ".join(str(error).split())
        raise GpuUnavailableError(f"a test kernel failed on the GPU ({cause})") from error
    if not np.array_equal(answer, values + values**2):
        raise GpuUnavailableError("a test kernel gave a wrong answer on the GPU")
    return gpu


def raise_if_the_gpu_is_lost() -> None:
    """After a fault such as an illegal address, every CUDA call in this process fails.

    A GPU that is merely full is not lost.
    """
    try:
        probe_gpu()
    except GpuUnavailableError as error:
        if not is_out_of_memory(error.__cause__):
            raise
