"""Aligned stacks as TIFF, and transforms and keypoints as CSV."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuflow.errors import GpuflowWarning, InputError
from gpuflow.io.exporters.tables import write_columns
from gpuflow.io.exporters.target import Target, Writer
from gpuflow.io.exporters.tiff import write_tiff
from gpuflow.io.result import values_of
from gpuflow.jobs.alignment.transforms import (
    BEND_COLUMN,
    MARGIN_COLUMN,
    MATRIX_COLUMNS,
    SIZE_COLUMNS,
    margin_of,
    sides_of,
)

if TYPE_CHECKING:
    import xarray as xr

_FIGURES = ("status", "score", "reference", "matches", "inliers", "rms", "polished")
_DRIFT = ("shift_x", "shift_y", "rotation")
_KEYPOINT_COLUMNS = ("x", "y", "scale", "angle", "response")


def export_alignment(result: "xr.Dataset", target: Target) -> None:
    """The stack as ``.tif``, the transforms as ``.csv``, or both in a folder."""
    writers: dict[str, Writer] = {"transforms.csv": _write_transforms}
    if "aligned" in result:
        writers["aligned.tif"] = _write_stack
    elif target.suffix in (".tif", ".tiff"):
        raise InputError("This result holds transforms only; make the stack with gpuflow warp.")
    target.write(result, writers)


def export_keypoints(result: "xr.Dataset", target: Target) -> None:
    """A row for each keypoint as ``.csv``, all arrays as ``.npz``, or both in a folder."""
    target.write(result, {"keypoints.csv": _write_keypoints, "keypoints.npz": _write_arrays})


def _write_transforms(result: "xr.Dataset", path: Path) -> None:
    columns = {
        name: values_of(result[name]) for name in ("frame", *_FIGURES, *_DRIFT) if name in result
    }
    if "polished" in columns:
        columns["polished"] = columns["polished"].astype(int)
    matrices = values_of(result["matrix"]).reshape(-1, 9)
    columns |= dict(zip(MATRIX_COLUMNS, matrices.T, strict=True))
    shared = dict(zip(SIZE_COLUMNS, sides_of(result) or (), strict=False))
    shared[MARGIN_COLUMN] = margin_of(result)
    if "field" in result:
        shared[BEND_COLUMN] = 1
        warnings.warn(
            "A CSV cannot hold the bend that --patch found, so it has the matrices only; give "
            "gpuflow warp the result itself.",
            GpuflowWarning,
            stacklevel=5,
        )
    write_columns(path, columns | {name: np.full(len(matrices), n) for name, n in shared.items()})


def _write_keypoints(result: "xr.Dataset", path: Path) -> None:
    frames = np.repeat(values_of(result["frame"]), values_of(result["counts"]))
    write_columns(path, {"frame": frames, **{n: values_of(result[n]) for n in _KEYPOINT_COLUMNS}})


def _write_arrays(result: "xr.Dataset", path: Path) -> None:
    """NumPy converts the lazy arrays one at a time."""
    arrays: dict[str, Any] = {
        name: result[name] for name in ("offsets", *_KEYPOINT_COLUMNS, "desc")
    }
    with path.open("wb") as file:
        np.savez(file, **arrays)


def _write_stack(result: "xr.Dataset", path: Path) -> None:
    write_tiff(path, result["aligned"])
