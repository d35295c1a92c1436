"""Planning, scheduling, merging, resuming and progress, written once for every job.

To add a workflow, subclass `FrameJob`, `FrameMap`, `RowMap`, `Job` or `Workflow`, and call `run`.
See docs/writing-a-job.md.
"""

from gpuflow.io.result import Output, ResultStore, flag_attributes
from gpuflow.io.source import Source, Stamp
from gpuflow.runtime.api.foresight import PENDING
from gpuflow.runtime.api.frames import FrameJob, step_length
from gpuflow.runtime.api.job import (
    Accumulator,
    Arrays,
    Context,
    Job,
    Load,
    Memory,
    Setting,
    Stages,
    Units,
    Workflow,
)
from gpuflow.runtime.api.mapping import FrameMap, MapJob
from gpuflow.runtime.api.options import RunOptions
from gpuflow.runtime.api.rows import Concatenation, RowMap
from gpuflow.runtime.cluster import dask_internals
from gpuflow.runtime.cluster.dask_internals import turn_off_a_failing_monitor
from gpuflow.runtime.cluster.gate import dashboard_link
from gpuflow.runtime.cluster.hosts import GpuWorker
from gpuflow.runtime.planning.plan import Plan
from gpuflow.runtime.runner import run

__all__ = [
    "PENDING",
    "Accumulator",
    "Arrays",
    "Concatenation",
    "Context",
    "FrameJob",
    "FrameMap",
    "GpuWorker",
    "Job",
    "Load",
    "MapJob",
    "Memory",
    "Output",
    "Plan",
    "ResultStore",
    "RowMap",
    "RunOptions",
    "Setting",
    "Source",
    "Stages",
    "Stamp",
    "Units",
    "Workflow",
    "dashboard_link",
    "flag_attributes",
    "run",
    "step_length",
    "turn_off_a_failing_monitor",
]

# Here, because clients, schedulers and workers all import this package to run a job.
dask_internals.make_the_profiler_safe()
