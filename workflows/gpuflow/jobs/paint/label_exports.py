"""The regions of `label` as CSV, and their labels as npy or TIFF."""

from pathlib import Path

import xarray as xr

from gpuflow.io.exporters.arrays import write_npy
from gpuflow.io.exporters.tables import write_columns
from gpuflow.io.exporters.target import Target, Writer
from gpuflow.io.exporters.tiff import write_tiff
from gpuflow.io.result import values_of
from gpuflow.jobs.paint.results import box_columns

# Results of version 0.1 have none of these.
_MEASURES = ("centroid_x", "centroid_y", "intensity")


def export_regions(result: xr.Dataset, target: Target) -> None:
    """The region table as CSV, and the labels as npy or TIFF. A folder gets the first two."""
    writers: dict[str, Writer] = {"regions.csv": _write_regions, "labels.npy": _write_labels}
    if target.suffix:
        writers["labels.tif"] = _write_pages
    target.write(result, writers)


def _write_regions(result: xr.Dataset, path: Path) -> None:
    columns = {"frame": "region_frame", "label": "region_label", "area": "area"}
    table = {name: values_of(result[array]) for name, array in columns.items()}
    measures = {name: values_of(result[name]) for name in _MEASURES if name in result}
    write_columns(path, table | box_columns(result["box"]) | measures)


def _write_labels(result: xr.Dataset, path: Path) -> None:
    write_npy(path, result["labels"])


def _write_pages(result: xr.Dataset, path: Path) -> None:
    write_tiff(path, result["labels"])
