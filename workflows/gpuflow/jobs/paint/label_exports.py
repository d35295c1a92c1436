"""The regions of `label` as CSV, and their labels as npy."""

from pathlib import Path

import xarray as xr

from gpuflow.io.exporters.arrays import write_npy
from gpuflow.io.exporters.tables import write_columns
from gpuflow.io.exporters.target import Target
from gpuflow.io.result import values_of
from gpuflow.jobs.paint.results import box_columns


def export_regions(result: xr.Dataset, target: Target) -> None:
    """The region table as CSV, and the labels as npy. A folder gets both."""
    target.write(result, {"regions.csv": _write_regions, "labels.npy": _write_labels})


def _write_regions(result: xr.Dataset, path: Path) -> None:
    columns = {"frame": "region_frame", "label": "region_label", "area": "area"}
    table = {name: values_of(result[array]) for name, array in columns.items()}
    write_columns(path, table | box_columns(result["box"]))


def _write_labels(result: xr.Dataset, path: Path) -> None:
    write_npy(path, result["labels"])
