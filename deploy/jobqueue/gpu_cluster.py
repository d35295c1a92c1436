"""GPU workers from Slurm on demand, for a notebook. Copy this file next to the notebook."""

import shlex
import socket
import sys
from pathlib import Path
from typing import Any

from dask_jobqueue import SLURMCluster

from gpuflow.runtime import turn_off_a_failing_monitor

_PROLOGUE = [
    'scratch=$(mktemp -d "${GPUFLOW_SCRATCH:-${SLURM_TMPDIR:-${TMPDIR:-/tmp}}}/gpuflow.XXXXXX")',
    "trap 'rm -rf \"$scratch\"' EXIT",
    # Dask handles the first SIGTERM. A second would end the worker while it saves its work.
    "trap '' TERM",
    'export DASK_TEMPORARY_DIRECTORY="$scratch"',
    'export CUPY_CACHE_DIR="${CUPY_CACHE_DIR:-$scratch/cupy}"',
    'export NUMBA_CACHE_DIR="${NUMBA_CACHE_DIR:-$scratch/numba}"',
    # Other users of a node could read the worker's own pages.
    "export DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'",
    # Otherwise every decoded chunk is paged in afresh.
    "export DASK_DISTRIBUTED__NANNY__PRE_SPAWN_ENVIRON__MALLOC_MMAP_THRESHOLD_=33554432",
    "export DASK_DISTRIBUTED__NANNY__PRE_SPAWN_ENVIRON__MALLOC_TRIM_THRESHOLD_=134217728",
    # Dask and dask-cuda would ask NVML what it refuses under MIG. GpuWorker does their part.
    "export DASK_DISTRIBUTED__DIAGNOSTICS__NVML=False DASK_CUDA_TEST_DISABLE_DEVICE_SPECIFIC=1",
]


class GpuSLURMCluster(SLURMCluster):
    """Deletes the workers' key on closing. dask-jobqueue leaves it to the garbage collector."""

    async def _close(self) -> None:
        try:
            await super()._close()
        finally:
            for name in ("_job_ca_file", "_job_cert", "_job_key"):
                if temporary_file := getattr(self, name, None):
                    temporary_file.close()


def gpu_cluster(
    *,
    account: str | None = None,
    partition: str | None = None,
    gres: str = "gpu:1",
    cpus: int = 4,
    memory: str = "16GiB",
    walltime: str = "01:00:00",
    interface: str | None = None,
    **options: Any,
) -> SLURMCluster:
    """A cluster, over TLS, in which each Slurm job is one worker with one GPU.

    It has no workers until ``scale(jobs=N)`` is called. The scheduler runs in this process.
    Its dashboard opens only from ``gpuflow.runtime.dashboard_link(client)``, which jobs print.

    Parameters
    ----------
    gres, cpus, memory, walltime
        What each job asks for. `gres` may name a model, as in ``gpu:a100:1``.
    interface
        The network interface that the workers and this machine share, such as ``ib0``. By default
        the scheduler listens on this machine's name.
    **options
        Passed to `dask_jobqueue.SLURMCluster`, in place of the settings here.
    """
    # The key is written here for the workers, readable by its owner alone, and removed on closing.
    keys = "~/.cache/gpuflow"
    Path(keys).expanduser().mkdir(mode=0o700, parents=True, exist_ok=True)
    listen = {"interface": interface} if interface else {"host": socket.gethostname()}
    settings = {
        "account": account,
        "queue": partition,
        "walltime": walltime,
        "job_name": "gpuflow",
        "job_cpu": cpus,
        "job_extra_directives": [f"--gres={gres}"],
        "job_script_prologue": _PROLOGUE,
        # One task at a time has the GPU. The job's other cores decode its input.
        "cores": 1,
        "processes": 1,
        "memory": memory,
        "python": shlex.quote(sys.executable),
        "worker_command": "dask cuda worker",
        "worker_extra_args": [
            "--no-dashboard",
            "--dashboard-address=127.0.0.1:0",
            "--worker-class=gpuflow.runtime.GpuWorker",
        ],
        "interface": interface,
        "security": True,
        "shared_temp_directory": keys,
        "scheduler_options": {
            **listen,
            "dashboard_address": "127.0.0.1:0",
            "preload": ["gpuflow.runtime.cluster.gate"],
        },
    }
    turn_off_a_failing_monitor()
    return GpuSLURMCluster(**settings | options)
