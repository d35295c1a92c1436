"""Planning, scheduling, merging, resuming and progress, written once for every job.

To add a workflow, subclass `FrameJob` (or `Job`) and call `run`. See docs/architecture.md.
"""

from gpuflow.io.result import Output, ResultStore
from gpuflow.runtime import _frame_sampling
from gpuflow.runtime.frames import FrameJob
from gpuflow.runtime.job import Accumulator, Arrays, Context, Job, Load, Memory, Setting, Units
from gpuflow.runtime.options import RunOptions
from gpuflow.runtime.plan import Plan
from gpuflow.runtime.runner import run

__all__ = [
    "Accumulator",
    "Arrays",
    "Context",
    "FrameJob",
    "Job",
    "Load",
    "Memory",
    "Output",
    "Plan",
    "ResultStore",
    "RunOptions",
    "Setting",
    "Units",
    "run",
]

# Here, because clients, schedulers and workers all import this package to run a job.
_frame_sampling.make_safe()
