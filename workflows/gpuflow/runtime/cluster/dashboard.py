"""The columns that a run adds to the dashboard's table of workers."""

import time
from collections.abc import Callable
from functools import partial

from distributed import Worker

from gpuflow.runtime.cluster.dask_internals import Metrics
from gpuflow.runtime.execution.tasks import ACTIVITIES, Tasks
from gpukernels.device import Backend, find_gpus


def columns(tasks: Tasks, item: str, backend: Backend) -> Metrics:
    """The rate in `item`s, the time in each activity, and a GPU's memory in use."""
    began = time.monotonic()

    def rate(worker: Worker) -> float:
        return round(tasks.items_done / max(1.0, time.monotonic() - began), 1)

    def seconds(activity: str, worker: Worker) -> float:
        return round(tasks.stopwatch.seconds.get(activity, 0.0), 1)

    found: dict[str, Callable[[Worker], float]] = {f"{item}/s": rate}
    found |= {f"{activity} s": partial(seconds, activity) for activity in ACTIVITIES}
    if backend == "gpu":
        found["GPU GiB"] = _gpu_gib_in_use
    return found


def _gpu_gib_in_use(worker: Worker) -> float:
    own = find_gpus()[:1]
    return round(sum((gpu.total_memory or 0) - (gpu.free_memory or 0) for gpu in own) / 2**30, 2)
