"""The ``devices`` command."""

import argparse

from gpuflow.cli.arguments import Commands, add_command


def add_commands(commands: Commands) -> None:
    """Add ``devices``."""
    add_command(commands, "devices", _devices)


def _devices(arguments: argparse.Namespace) -> None:
    """List the GPUs and CPU cores that jobs would use."""
    from gpukernels.device import GpuUnavailableError, find_gpus, probe_gpu
    from gpukernels.device.threads import default_threads

    for gpu in find_gpus():
        memory = "memory shared with the host"
        if gpu.free_memory is not None and gpu.total_memory is not None:
            memory = f"{gpu.free_memory / 2**30:.1f} of {gpu.total_memory / 2**30:.1f} GiB free"
        capability = ".".join(map(str, gpu.capability))
        print(f"GPU {gpu.selector}: {gpu.name}, compute capability {capability}, {memory}")
    print(f"CPU: {default_threads()} threads")
    try:
        print(f"Jobs will use GPUs: a test kernel ran on {probe_gpu().name}.")
    except GpuUnavailableError as error:
        print(f"Jobs will use the CPU: {error}.")
