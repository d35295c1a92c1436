"""Dask workers that start on any host, whatever its sockets, MIG slices and driver."""

import os
from collections.abc import Iterable
from typing import Any

import dask.config

from gpuflow.runtime.cluster.cores import own_cores, place
from gpuflow.runtime.cluster.dask_internals import (
    Unseen,
    turn_off_a_failing_monitor,
    without_cpu_affinity,
)
from gpukernels.device.discovery import cores_near, find_gpus

MONITOR_SETTING = "distributed.diagnostics.nvml"


class CpuWorker(Unseen):
    """A worker that the host's GPUs cannot stop."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        turn_off_a_failing_monitor()
        super().__init__(*arguments, **settings)


class GpuWorker(Unseen):
    """A worker for dask-cuda to start, with ``--worker-class gpuflow.runtime.GpuWorker``.

    dask-cuda lists the GPUs of all its workers in ``CUDA_VISIBLE_DEVICES``, this one's first.
    With `monitor`, Dask watches this one's if it can, even where the nanny was told not to.
    """

    def __init__(
        self, *arguments: Any, plugins: Iterable[Any] = (), monitor: bool = True, **settings: Any
    ) -> None:
        if gpus := find_gpus():
            os.sched_setaffinity(0, place(own_cores(), [cores_near(gpu) for gpu in gpus])[0])
            if any(gpu.is_slice for gpu in gpus):
                # CUDA may prefer any slice in the list to a whole card at its head.
                os.environ["CUDA_VISIBLE_DEVICES"] = gpus[0].selector
        with dask.config.set({MONITOR_SETTING: monitor}):
            turn_off_a_failing_monitor()
        # Results are host arrays, so Dask's own store, which spills to disk, is all that they need.
        settings["data"] = None
        super().__init__(*arguments, plugins=without_cpu_affinity(plugins), **settings)
