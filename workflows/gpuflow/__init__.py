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
    from gpuflow import simulate
    from gpuflow.io.exporters import export
    from gpuflow.io.readers import open_frames
    from gpuflow.io.result import open_result
    from gpuflow.jobs.alignment import align_stack, find_keypoints, frame_keypoints, warp_stack
    from gpuflow.jobs.detector import BadPixel, fit_peaks, measure_pedestal, pixel_histogram
    from gpuflow.jobs.frames import map_frames, reduce_frames
    from gpuflow.jobs.frames.ingest import ingest
    from gpuflow.jobs.paint import Doubt, label_regions, paint_frames
    from gpuflow.jobs.pose import score_poses, track_pose
    from gpuflow.jobs.pose.rigs import load_rig
    from gpuflow.jobs.terrain import (
        HillslopeStatus,
        measure_hillslopes,
        streamline_paths,
        streamline_summary,
        trace_streamlines,
    )
    from gpuflow.presenting import plot
    from gpuflow.runtime import Plan, RunOptions
    from gpuflow.runtime.submission import Submission, submit
    from gpukernels.device import DeviceError

__all__ = [
    "BadPixel",
    "ClusterError",
    "DamagedDataError",
    "DeviceError",
    "Doubt",
    "GpuflowError",
    "GpuflowWarning",
    "HillslopeStatus",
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
    "simulate",
    "streamline_paths",
    "streamline_summary",
    "submit",
    "trace_streamlines",
    "track_pose",
    "warp_stack",
]

# Imported when first used: Dask, Numba and xarray take seconds that `gpuflow --help` should not.
_LAZY = {
    "gpuflow.io.exporters": ["export"],
    "gpuflow.io.readers": ["open_frames"],
    "gpuflow.io.result": ["open_result"],
    "gpuflow.jobs.pose.rigs": ["load_rig"],
    "gpuflow.jobs.frames": ["map_frames", "reduce_frames"],
    "gpuflow.jobs.detector": ["BadPixel", "fit_peaks", "measure_pedestal", "pixel_histogram"],
    "gpuflow.jobs.frames.ingest": ["ingest"],
    "gpuflow.jobs.paint": ["Doubt", "label_regions", "paint_frames"],
    "gpuflow.jobs.pose": ["score_poses", "track_pose"],
    "gpuflow.jobs.alignment": ["align_stack", "find_keypoints", "frame_keypoints", "warp_stack"],
    "gpuflow.jobs.terrain": [
        "HillslopeStatus",
        "measure_hillslopes",
        "streamline_paths",
        "streamline_summary",
        "trace_streamlines",
    ],
    "gpuflow.presenting": ["plot"],
    "gpuflow.runtime": ["Plan", "RunOptions"],
    "gpuflow.runtime.submission": ["Submission", "submit"],
    "gpukernels.device": ["DeviceError"],
}


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "simulate":
            return import_module("gpuflow.simulate")
        for module, names in _LAZY.items():
            if name in names:
                return getattr(import_module(module), name)
        raise AttributeError(f"module 'gpuflow' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
