"""The commands that prepare a machine or a cluster."""

import argparse
import shlex

from gpuflow.jobs._arguments import Commands, add_command


def add_commands(commands: Commands) -> None:
    """Add ``devices`` and ``credentials``."""
    add_command(commands, "devices", _devices)
    parser = add_command(commands, "credentials", _credentials)
    parser.add_argument("folder", metavar="FOLDER", help="a new folder that every node can read")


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


def _credentials(arguments: argparse.Namespace) -> None:
    """Write throw-away TLS credentials for a cluster that you start yourself."""
    from gpuflow.runtime.cluster.security import write_credentials

    folder = shlex.quote(str(write_credentials(arguments.folder)))
    print(f"For the scheduler, the workers and the client: export DASK_CONFIG={folder}")
