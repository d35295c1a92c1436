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
    from gpuflow.io.rigs import load_rig
    from gpuflow.jobs.custom import map_frames, reduce_frames
    from gpuflow.jobs.histogram import fit_peaks, measure_pedestal, pixel_histogram
    from gpuflow.jobs.ingest import ingest
    from gpuflow.jobs.paint import label_regions, paint_frames
    from gpuflow.jobs.pose import score_poses, track_pose
    from gpuflow.jobs.sift import align_stack, find_keypoints, frame_keypoints, warp_stack
    from gpuflow.jobs.streamlines import (
        measure_hillslopes,
        streamline_paths,
        streamline_summary,
        trace_streamlines,
    )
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
    "align_stack",
    "export",
    "find_keypoints",
    "fit_peaks",
    "frame_keypoints",
    "ingest",
    "label_regions",
    "load_rig",
    "map_frames",
    "measure_hillslopes",
    "measure_pedestal",
    "open_frames",
    "open_result",
    "paint_frames",
    "pixel_histogram",
    "plot",
    "reduce_frames",
    "score_poses",
    "streamline_paths",
    "streamline_summary",
    "submit",
    "trace_streamlines",
    "track_pose",
    "warp_stack",
]

# Imported when first used: Dask, Numba and xarray take seconds that `gpuflow --help` should not.
_MODULES = {
    "export": "io.exporters",
    "open_frames": "io.readers",
    "open_result": "io.result",
    "load_rig": "io.rigs",
    "map_frames": "jobs.custom",
    "reduce_frames": "jobs.custom",
    "fit_peaks": "jobs.histogram",
    "measure_pedestal": "jobs.histogram",
    "pixel_histogram": "jobs.histogram",
    "ingest": "jobs.ingest",
    "label_regions": "jobs.paint",
    "paint_frames": "jobs.paint",
    "score_poses": "jobs.pose",
    "track_pose": "jobs.pose",
    "align_stack": "jobs.sift",
    "find_keypoints": "jobs.sift",
    "frame_keypoints": "jobs.sift",
    "warp_stack": "jobs.sift",
    "measure_hillslopes": "jobs.streamlines",
    "streamline_paths": "jobs.streamlines",
    "streamline_summary": "jobs.streamlines",
    "trace_streamlines": "jobs.streamlines",
    "plot": "plots",
    "Plan": "runtime",
    "RunOptions": "runtime",
    "Submission": "runtime.submission",
    "submit": "runtime.submission",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'gpuflow' has no attribute {name!r}")
        return getattr(import_module(f"gpuflow.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
