"""Planning, scheduling, merging, resuming and progress, written once for every job.

To add a workflow, subclass `FrameJob`, `FrameMap`, `Job` or `Workflow`, and call `run`.
See docs/architecture.md.
"""

from gpuflow.io.result import Output, ResultStore, flag_attributes
from gpuflow.io.source import Source, Stamp
from gpuflow.runtime.api.frames import FrameJob
from gpuflow.runtime.api.job import Accumulator, Arrays, Context, Job, Load, Memory, Setting, Units
from gpuflow.runtime.api.mapping import Concatenation, FrameMap, MapJob
from gpuflow.runtime.api.options import RunOptions
from gpuflow.runtime.api.workflow import PENDING, Stages, Workflow
from gpuflow.runtime.cluster import _frame_sampling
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
    "Job",
    "Load",
    "MapJob",
    "Memory",
    "Output",
    "Plan",
    "ResultStore",
    "RunOptions",
    "Setting",
    "Source",
    "Stages",
    "Stamp",
    "Units",
    "Workflow",
    "flag_attributes",
    "run",
]

# Here, because clients, schedulers and workers all import this package to run a job.
_frame_sampling.make_safe()
