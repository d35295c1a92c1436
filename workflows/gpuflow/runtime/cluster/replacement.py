"""For tasks that can go on without their GPU: when they should fail instead."""

import sys

from gpukernels.device.probe import raise_if_the_gpu_is_lost


def make_way_if_the_gpu_is_lost() -> None:
    """Fail a task whose GPU is lost, so that its worker leaves the run or is replaced.

    A job in the client's own process has nobody to make way for, and goes on.
    """
    if "distributed" not in sys.modules:
        return
    from distributed import get_worker

    from gpuflow.runtime.cluster import dask_internals
    from gpuflow.runtime.cluster.worker import RunPlugin

    try:
        worker = get_worker()
    except ValueError:
        return
    if any(isinstance(plugin, RunPlugin) for plugin in dask_internals.plugins(worker).values()):
        raise_if_the_gpu_is_lost()
