"""What a job has to run on, and the choice between GPU and CPU."""

import runpy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from gpuflow.errors import InputError
from gpukernels.device import Backend, Device, GpuUnavailableError, find_gpus, probe_gpu, why_no_gpu
from gpukernels.device.threads import default_threads

# Every worker holds its own accumulator, so a few with several threads beat many with one.
_CORES_PER_CPU_WORKER = 4


@dataclass(frozen=True)
class Resources:
    """The workers of a job. Sizes are those of the smallest.

    Attributes
    ----------
    devices
        Each worker's GPU, or ``"CPU"``.
    fallback
        Why ``device="auto"`` took the CPU.
    gpu_passed_over
        Whether it did so although there is a GPU.
    """

    backend: Backend
    devices: Sequence[str]
    threads: int
    host_memory: int
    gpu_memory: int | None = None
    in_process: bool = False
    fallback: str | None = None
    gpu_passed_over: bool = False

    def __str__(self) -> str:
        counts = Counter(self.devices).items()
        devices = ", ".join(name if n == 1 else f"{n} x {name}" for name, n in counts)
        workers = "this process" if self.in_process else counted(len(self.devices), "worker")
        each = "" if len(self.devices) == 1 else " each"
        return f"{workers} ({devices}; {counted(self.threads, 'thread')}{each})"


def counted(number: int, noun: str) -> str:
    """Such as ``2 workers``."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def in_bytes(size: int) -> str:
    """Such as ``1.50 GiB``."""
    from dask.utils import format_bytes

    return format_bytes(size)


@cache
def machine_memory() -> int:
    """Dask's figure, which heeds cgroups. Importing its package would be a fifth of a small job."""
    package = find_spec("distributed")
    assert package is not None
    module = Path(str(package.origin)).with_name("system.py")
    return int(runpy.run_path(str(module))["MEMORY_LIMIT"])


def refuse_or_fall_back(device: Device, reason: str) -> str:
    """Return `reason` as the cause of a fall-back, or raise if the GPU was required."""
    if device == "gpu":
        raise GpuUnavailableError(f"Cannot run on the GPU: {reason}; fix that or use --device cpu.")
    return reason


def local_resources(
    device: Device, workers: int | None, memory_limit: int | None, *, probe: bool = False
) -> Resources:
    """What this machine offers `workers` local workers, or this process if that is 0.

    Only with `probe` is CUDA started, to make sure that this process's GPU works.
    """
    gpus = [] if device == "cpu" else find_gpus()
    gpu_memory = min((gpu.free_memory for gpu in gpus if gpu.free_memory is not None), default=None)
    names = [gpu.name for gpu in gpus]
    problem = None if device == "cpu" else why_no_gpu()
    if gpus and not problem and probe:
        try:
            working = probe_gpu()
            names, gpu_memory = [working.name], working.free_memory
        except GpuUnavailableError as error:
            problem = str(error)
    fallback = problem and refuse_or_fall_back(device, problem)
    on_gpu = bool(gpus) and not fallback

    cores = default_threads()
    if workers is None:
        workers = len(gpus) if on_gpu else min(cores, max(2, cores // _CORES_PER_CPU_WORKER))
    if on_gpu and workers > len(gpus):
        raise InputError(
            f"Each worker needs a GPU and only {len(gpus)} can be seen; "
            f"ask for at most {counted(len(gpus), 'worker')}, or use --device cpu."
        )
    processes = max(1, workers)
    return Resources(
        backend="gpu" if on_gpu else "cpu",
        devices=names[:processes] if on_gpu else ["CPU"] * processes,
        threads=max(1, cores // processes),
        host_memory=memory_limit or machine_memory() // processes,
        gpu_memory=gpu_memory if on_gpu else None,
        in_process=workers == 0,
        fallback=fallback,
        gpu_passed_over=bool(gpus and fallback),
    )
