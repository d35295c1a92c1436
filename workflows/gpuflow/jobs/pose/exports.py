"""Poses, keypoints and measures in the formats that labs analyse.

A track is exported by the name of the file, or by ``format``:

========  ==============================  ======================================================
Format    Name                            Holds, for each frame
========  ==============================  ======================================================
poses     any other ``.csv``              The fitted parameters, cost, misfit and status
joints    ``.csv`` with "joint"           The joints' x, y and z in mm, cost, misfit and status
measures  ``.csv`` with the word          Time, status, centre, heading, speed, length, width,
          "measures"                      height, area, rearing, IoU and confidence
dlc       ``.csv`` with the word "dlc"    DeepLabCut's table: each keypoint's x and y in the
          or "deeplabcut"                 source's pixels (y down, from the first pixel's
                                          centre), and a likelihood
nwb       ``.nwb``, with gpuflow[nwb]     ndx-pose: the keypoints' x, y and z in mm with their
                                          times and skeleton, and the measures and status
mp4       ``.mp4``, with gpuflow[video]   The source's frame and a close-up, with the arena, the
                                          fit's outline, the spine and the status
========  ==============================  ======================================================

A folder gets the four tables. A result without keypoints gives its joints instead. The likelihood
is the lesser of the IoU and the confidence of head against tail. An untracked frame is NaN, except
in poses and joints, where it holds the last tracked pose.
"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuflow.errors import InputError
from gpuflow.io.exporters.tables import write_columns
from gpuflow.io.exporters.target import Target, Writer
from gpuflow.io.readers import SourceLike
from gpuflow.io.result import flag_names
from gpuflow.jobs.pose import stored_track
from gpuflow.jobs.pose.nwb import write_nwb
from gpuflow.jobs.pose.results import stored_rig, stored_view
from gpukernels.device.arrays import HostArray
from gpukernels.pose import forward_kinematics
from gpukernels.pose.projection import to_pixels

if TYPE_CHECKING:
    import xarray as xr

# The columns that say which row this is, the poses, and the columns that follow them.
Rows = tuple[dict[str, Any], HostArray, dict[str, Any]]

_TABLES = ("poses", "joints", "measures", "dlc")
_FILES = {**{kind: f"{kind}.csv" for kind in _TABLES}, "nwb": "track.nwb", "mp4": "track.mp4"}
_WORDS = {"dlc": "dlc", "deeplabcut": "dlc", "measures": "measures"}
_SCORER = "gpuflow"


def export_scores(result: "xr.Dataset", target: Target) -> None:
    """The best poses of each frame. A file gets their joints if its name says so."""
    if target.suffix not in ("", ".csv"):
        raise target.unknown_format(".csv", "")
    if target.suffix:
        files = {"joints" if "joint" in target.path.stem.lower() else "poses": target.file()}
    else:
        files = {kind: target.file(_FILES[kind]) for kind in ("poses", "joints")}
    for kind, path in files.items():
        _write_poses(_best_rows, kind, result, path)


def export_track(
    result: "xr.Dataset",
    target: Target,
    format: str | None = None,
    source: SourceLike | None = None,
) -> None:
    """One of the formats above, or a folder of tables.

    Parameters
    ----------
    source
        For the movie: the video, if it has moved or was an array in memory.
    """
    writers: dict[str, Writer] = {
        "poses": partial(_write_poses, _tracked_rows, "poses"),
        "joints": partial(_write_poses, _tracked_rows, "joints"),
        "measures": _write_measures,
        "dlc": _write_deeplabcut,
        "nwb": write_nwb,
        "mp4": partial(_write_movie, source),
    }
    kinds = _kinds(target, format)
    files = [target.file(None if target.suffix else _FILES[kind]) for kind in kinds]
    for kind, path in zip(kinds, files, strict=True):
        writers[kind](result, path)


def _kinds(target: Target, format: str | None) -> tuple[str, ...]:
    if target.suffix not in ("", ".csv", ".nwb", ".mp4"):
        raise target.unknown_format(".csv", ".nwb", ".mp4", "")
    named = str(format or "csv").lower().lstrip(".")
    if named == "csv" and not target.suffix:
        return _TABLES
    if named == "csv" and target.suffix == ".csv":
        return (_table_named(target.path.stem),)
    kind = _WORDS.get(named, named) if format else target.suffix[1:]
    if kind not in (*_FILES, "csv"):
        raise InputError(f"A track has no format {format!r}; choose from {', '.join(_FILES)}.")
    if target.suffix not in ("", suffix := Path(_FILES.get(kind, "a.csv")).suffix):
        raise InputError(f"The format {format} does not suit {target.path}; end it with {suffix}.")
    return (kind,)


def _table_named(stem: str) -> str:
    if "joint" in stem.lower():
        return "joints"
    words = re.findall("[a-z]+", stem.replace("DLC", " dlc ").lower())
    return next((_WORDS[word] for word in words if word in _WORDS), "poses")


def _tracked_rows(result: "xr.Dataset") -> Rows:
    after = {name: result[name].to_numpy() for name in ("cost", "misfit")}
    after["status"] = flag_names(result["status"])
    return {"frame": result["frame"].to_numpy()}, result["pose"].to_numpy(), after


def _best_rows(result: "xr.Dataset") -> Rows:
    index, cost = result["best_index"].to_numpy(), result["best_cost"].to_numpy()
    frame, rank = np.indices(index.shape).reshape(2, -1)
    poses = result["best_pose"].to_numpy().reshape(index.size, -1)
    return {"frame": frame, "rank": rank}, poses, {"index": index.ravel(), "cost": cost.ravel()}


def _write_poses(
    rows: Callable[["xr.Dataset"], Rows], kind: str, result: "xr.Dataset", path: Path
) -> None:
    rig, (before, poses, after) = stored_rig(result), rows(result)
    names, values = rig.parameter_names, poses
    if kind == "joints":
        joints = stored_track.distinct_names(rig.joint_names)
        names = [f"{joint}_{axis}" for joint in joints for axis in "xyz"]
        values = forward_kinematics(rig, poses, device="cpu").joints.reshape(len(poses), -1)
    write_columns(path, before | dict(zip(names, values.T, strict=True)) | after)


def _write_measures(result: "xr.Dataset", path: Path) -> None:
    columns = {"frame": result["frame"].to_numpy()}
    if (times := stored_track.times(result)) is not None:
        columns["time_s"] = times
    columns["status"] = flag_names(result["status"])
    columns["x_mm"], columns["y_mm"] = stored_track.centres(result).T
    for name, measure in stored_track.MEASURES.items():
        if name in result:
            columns[measure.column] = stored_track.where_tracked(result, name)
    write_columns(path, columns)


def _write_deeplabcut(result: "xr.Dataset", path: Path) -> None:
    marks, (likelihood, _) = stored_track.landmarks(result), stored_track.likelihoods(result)
    pixels = to_pixels(marks.positions, stored_view(result)[0]).astype(np.float32)
    columns = {("scorer", "bodyparts", "coords"): result["frame"].to_numpy()}
    for name, (x, y) in zip(marks.names, pixels.transpose(1, 2, 0), strict=True):
        for coordinate, values in (("x", x), ("y", y), ("likelihood", likelihood)):
            columns[_SCORER, name, coordinate] = values
    write_columns(path, columns)


def _write_movie(source: SourceLike | None, result: "xr.Dataset", path: Path) -> None:
    from gpuflow.jobs.pose.movie import write_movie  # A table needs no Pillow.

    write_movie(result, path, source)
