"""Heavy imaging jobs on every GPU you have.

Each job is a function ``f(source, out, **options)`` that writes a Zarr result and returns it as
a lazy `xarray.Dataset`. `RunOptions` lists the options that they all take.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpuflow.errors import (
    ClusterError,
    DamagedDataError,
    GpuflowError,
    GpuflowWarning,
    InputError,
    MissingExtraError,
    PlanError,
    ResultConflictError,
)
from gpukernels import __version__

if TYPE_CHECKING:
    from gpuflow.io.exporters import export
    from gpuflow.io.readers import open_frames
    from gpuflow.io.result import open_result
    from gpuflow.jobs.custom import map_frames, reduce_frames
    from gpuflow.jobs.histogram import pixel_histogram
    from gpuflow.jobs.ingest import ingest
    from gpuflow.plots import plot
    from gpuflow.runtime import Plan, RunOptions
    from gpuflow.runtime.submission import Submission, submit

__all__ = [
    "ClusterError",
    "DamagedDataError",
    "GpuflowError",
    "GpuflowWarning",
    "InputError",
    "MissingExtraError",
    "Plan",
    "PlanError",
    "ResultConflictError",
    "RunOptions",
    "Submission",
    "__version__",
    "export",
    "ingest",
    "map_frames",
    "open_frames",
    "open_result",
    "pixel_histogram",
    "plot",
    "reduce_frames",
    "submit",
]

# Imported when first used: Dask, Numba and xarray take seconds that `gpuflow --help` should not.
_MODULES = {
    "Plan": "runtime",
    "RunOptions": "runtime",
    "Submission": "runtime.submission",
    "submit": "runtime.submission",
    "map_frames": "jobs.custom",
    "reduce_frames": "jobs.custom",
    "export": "io.exporters",
    "ingest": "jobs.ingest",
    "measure_pedestal": "jobs.histogram",
    "fit_peaks": "jobs.histogram",
    "score_poses": "jobs.pose",
    "track_pose": "jobs.pose",
    "trace_streamlines": "jobs.streamlines",
    "measure_hillslopes": "jobs.streamlines",
    "streamline_paths": "jobs.streamlines",
    "load_rig": "io.rigs",
    "streamline_summary": "jobs.streamlines",
    "find_keypoints": "jobs.sift",
    "frame_keypoints": "jobs.sift",
    "align_stack": "jobs.sift",
    "warp_stack": "jobs.sift",
    "label_regions": "jobs.paint",
    "paint_frames": "jobs.paint",
    "open_frames": "io.readers",
    "open_result": "io.result",
    "pixel_histogram": "jobs.histogram",
    "plot": "plots",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'gpuflow' has no attribute {name!r}")
        return getattr(import_module(f"gpuflow.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
