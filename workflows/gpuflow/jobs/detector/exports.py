"""Clusters as a ``.clust`` file for aare, as a table or as HDF5, a chunk at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.exporters.clust import MAX_FRAME, MAX_PIXEL, Block, write_clust
from gpuflow.io.exporters.datasets import export_arrays
from gpuflow.io.exporters.hdf5 import write_hdf5
from gpuflow.io.exporters.tables import write_numbers
from gpuflow.io.exporters.target import Target
from gpuflow.io.result import values_of
from gpuflow.jobs.detector.results import CLUSTER, cluster_blocks

if TYPE_CHECKING:
    import xarray as xr

_TABLE = ("cluster_frame", "x", "y", "total", "eta_x", "eta_y", "corner", "incomplete")
_OWN_FORMATS = ("clust", "csv")
_OTHER_FORMATS = ("h5", "hdf5", "tif", "tiff", "npy")


def export_clusters(
    result: "xr.Dataset",
    target: Target,
    arrays: Sequence[str] | None = None,
    format: str | None = None,
) -> None:
    """A folder gets a ``.clust`` file and HDF5, unless `format` names another."""
    names = [arrays] if isinstance(arrays, str) else list(dict.fromkeys(arrays or ()))
    asked = str(format or "").lower().lstrip(".")
    kind = target.suffix[1:] or asked
    if kind in _OTHER_FORMATS:
        if kind.startswith("tif") and not names:
            names = ["hits"]
        export_arrays(result, target, names, format)
    elif target.suffix and kind not in _OWN_FORMATS:
        raise target.unknown_format(".clust", ".csv", ".h5", ".tif", ".npy", "")
    elif asked and (asked != kind or asked not in _OWN_FORMATS):
        raise InputError(
            f"Cannot write {target.path} as {format!r}; choose from clust, csv, h5, tif and npy, "
            "and for a file, by its suffix."
        )
    elif kind == "csv":
        _write_csv(result, target.file(None if target.suffix else "clusters.csv"), names or _TABLE)
    elif kind == "clust":
        if names:
            raise InputError("A .clust file always holds x, y and patch; leave out --array.")
        _write_clust(result, target.file(None if target.suffix else "clusters.clust"))
    elif names:
        export_arrays(result, target, names)
    else:
        clust, hdf5 = target.file("clusters.clust"), target.file("clusters.h5")
        write_hdf5(hdf5, result, [str(name) for name in result.data_vars])
        _write_clust(result, clust)


def _write_csv(result: "xr.Dataset", path: Path, names: Sequence[str]) -> None:
    blocks = cluster_blocks(result, names)
    header = [
        "_".join([name, *map(str, place)])
        for name in names
        for place in np.ndindex(result[name].transpose(CLUSTER, ...).shape[1:])
    ]
    write_numbers(path, header, (list(_columns(block)) for block in blocks))


def _columns(arrays: Sequence[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    for array in arrays:
        numbers = array.view(np.uint8) if array.dtype.kind == "b" else array
        yield from numbers.reshape(len(array), -1).T


def _write_clust(result: "xr.Dataset", path: Path) -> None:
    blocks = cluster_blocks(result, ("x", "y", "patch"))
    frames = np.atleast_1d(values_of(result["frame"]))
    last_pixel = max(int(result[dim].max()) for dim in ("row", "col"))
    if last_pixel > MAX_PIXEL or frames.max(initial=0) > MAX_FRAME:
        raise InputError(
            f"A .clust file counts pixels only to {MAX_PIXEL:,} and frames to {MAX_FRAME:,}; "
            "export to .h5 or .csv."
        )
    counts = _counts(result, frames)
    dtype = "int32" if result["patch"].attrs.get("units") == "ADU" else "float32"
    pairs = zip(map(int, frames), map(int, counts), strict=True)
    write_clust(path, pairs, (Block(*block) for block in blocks), dtype)
    shape = result["patch"].transpose(CLUSTER, ...).shape[1:]
    print(
        f"A .clust file does not say so itself: read it with cluster_size={shape}, dtype={dtype}."
    )


def _counts(result: "xr.Dataset", frames: NDArray[Any]) -> NDArray[np.int64]:
    """Counted afresh, since ``n_clusters`` does not know of a user's cuts."""
    counts, latest = np.zeros(len(frames), np.int64), 0
    for (numbers,) in cluster_blocks(result, ["cluster_frame"]):
        places = np.searchsorted(frames, numbers)
        is_listed = (places < len(frames)).all() and (frames[places] == numbers).all()
        if not is_listed or (np.diff(places, prepend=latest) < 0).any():
            raise InputError(
                "A .clust file lists clusters frame by frame; sort them by cluster_frame, and "
                "drop those whose frames you have left out."
            )
        found, n_found = np.unique(places, return_counts=True)
        counts[found] += n_found
        latest = places[-1]
    return counts
