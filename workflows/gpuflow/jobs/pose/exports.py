"""Poses and joint positions as CSV."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuflow.io.exporters.tables import write_columns
from gpuflow.io.exporters.target import Target
from gpuflow.io.result import flag_names
from gpuflow.jobs.pose.results import stored_rig
from gpukernels.device.arrays import HostArray
from gpukernels.pose import forward_kinematics

if TYPE_CHECKING:
    import xarray as xr

# The columns that say which row this is, the poses, and the columns that follow them.
Rows = tuple[dict[str, Any], HostArray, dict[str, Any]]


def export_scores(result: "xr.Dataset", target: Target) -> None:
    """The best poses of each frame."""
    _export(_best_rows, result, target)


def export_track(result: "xr.Dataset", target: Target) -> None:
    """The pose in each frame."""
    _export(_tracked_rows, result, target)


def _tracked_rows(result: "xr.Dataset") -> Rows:
    after = {name: result[name].to_numpy() for name in ("cost", "misfit")}
    after["status"] = flag_names(result["status"])
    return {"frame": result["frame"].to_numpy()}, result["pose"].to_numpy(), after


def _best_rows(result: "xr.Dataset") -> Rows:
    index, cost = result["best_index"].to_numpy(), result["best_cost"].to_numpy()
    frame, rank = np.indices(index.shape).reshape(2, -1)
    poses = result["best_pose"].to_numpy().reshape(index.size, -1)
    return {"frame": frame, "rank": rank}, poses, {"index": index.ravel(), "cost": cost.ravel()}


def _export(rows: Callable[["xr.Dataset"], Rows], result: "xr.Dataset", target: Target) -> None:
    """A folder gets poses.csv and joints.csv. A file gets joints if its name says so."""
    if target.suffix not in ("", ".csv"):
        raise target.unknown_format(".csv", "")
    if target.suffix:
        files = {"joints" if "joint" in target.path.stem.lower() else "poses": target.file()}
    else:
        files = {kind: target.file(f"{kind}.csv") for kind in ("poses", "joints")}
    rig, (before, poses, after) = stored_rig(result), rows(result)
    for kind, path in files.items():
        names, values = rig.parameter_names, poses
        if kind == "joints":
            distinct = len(set(rig.joint_names)) == rig.n_joints
            joints = rig.joint_names if distinct else [f"j{j}" for j in range(rig.n_joints)]
            names = [f"{joint}_{axis}" for joint in joints for axis in "xyz"]
            values = forward_kinematics(rig, poses, device="cpu").joints.reshape(len(poses), -1)
        write_columns(path, before | dict(zip(names, values.T, strict=True)) | after)
