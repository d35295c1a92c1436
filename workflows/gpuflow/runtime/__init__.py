"""Planning, scheduling, merging, resuming and progress, written once for every job.

To add a workflow, subclass `FrameJob`, `FrameMap`, `RowMap`, `Job` or `Workflow`, and call `run`.
See docs/writing-a-job.md.
"""

from typing import TYPE_CHECKING

import lazy_loader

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
from gpuflow.runtime.planning.plan import Plan
from gpuflow.runtime.runner import run

if TYPE_CHECKING:
    from gpuflow.runtime.cluster.dask_internals import turn_off_a_failing_monitor
    from gpuflow.runtime.cluster.gate import dashboard_link
    from gpuflow.runtime.cluster.hosts import GpuWorker
else:  # These import Dask, which a job in this process does without.
    __getattr__, *_ = lazy_loader.attach(
        __name__,
        submod_attrs={
            "cluster.dask_internals": ["turn_off_a_failing_monitor"],
            "cluster.gate": ["dashboard_link"],
            "cluster.hosts": ["GpuWorker"],
        },
    )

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
