"""A result as HDF5: its arrays in the root, and a NeXus entry that links to them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuflow.errors import import_extra
from gpuflow.io.exporters.arrays import MAIN_ARRAYS, blocks
from gpuflow.io.readers.labels import MASK
from gpuflow.io.result import as_json

if TYPE_CHECKING:
    import xarray as xr

_CHUNK_BYTES = 1 << 20
# These lists of a description are read back as lists, so they do not become JSON text.
_TEXT_LISTS = ("channel_names", "scan_axes")


def write_hdf5(path: Path, result: "xr.Dataset", names: Sequence[str]) -> None:
    """Some arrays, with the coordinates and all attributes."""
    h5py = import_extra("h5py", "hdf5", "Writing HDF5")
    everything = list(dict.fromkeys([*map(str, result.coords), *names]))
    with h5py.File(path, "w") as file:
        file.attrs.update(_plain(result.attrs))
        for name in everything:
            _write_array(h5py, file, name, result[name])
        for dim in result.indexes:
            file[dim].make_scale(dim)
        for name in everything:
            for axis, dim in zip(file[name].dims, result[name].dims, strict=True):
                if dim in result.indexes and dim != name:
                    axis.attach_scale(file[dim])
                if dim != name:
                    axis.label = dim
        for name in names:
            beside = [str(c) for c in result[name].coords if c not in result.indexes and c != name]
            if beside:
                file[name].attrs["coordinates"] = " ".join(beside)
        if arrays := [name for name in names if result[name].ndim]:
            _write_entry(file, result, arrays)


def _write_array(h5py: Any, file: Any, name: str, array: "xr.DataArray") -> None:
    attrs = _plain(array.attrs)
    attrs |= {key: list(array.attrs[key]) for key in _TEXT_LISTS if key in array.attrs}
    if "invalid_ranges" in attrs:  # JSON has no infinity.
        attrs["invalid_ranges"] = [
            end if isinstance(end, int) else float(end) for end in array.attrs["invalid_ranges"]
        ]
    if array.dtype.kind in "mM":
        is_date = array.dtype.kind == "M"
        attrs["units"] = "seconds since 1970-01-01" if is_date else "s"
        array = (array - np.datetime64(0, "s") if is_date else array) / np.timedelta64(1, "s")
    is_text = array.dtype.kind in "OUT"
    dtype = h5py.string_dtype() if is_text else array.dtype
    if name == MASK and array.dtype.kind == "b":  # To NeXus it is a field of bits.
        dtype = np.dtype(np.uint8)
    # Counts are mostly zeros, and gzip is the filter that every reader has.
    is_packed = name == "counts" and array.size
    storage = {"chunks": _spectra_chunk(array), "compression": 1} if is_packed else {}
    dataset = file.create_dataset(name, array.shape, dtype, **storage)
    for region, block in blocks(array):
        dataset[region] = np.asarray(block, dtype)
    dataset.attrs.update(attrs)


def _write_entry(file: Any, result: "xr.Dataset", names: list[str]) -> None:
    images = [name for name in names if result[name].ndim > 1]
    signal = next(name for name in (*MAIN_ARRAYS, *images, *names) if name in names)
    array = result[signal]
    entry_name = "entry"
    while entry_name in file:
        entry_name += "_"
    file.attrs["default"] = entry_name
    entry = _group(file, entry_name, "NXentry", default="data")
    axes = [str(dim) if dim in result.indexes and dim != signal else "." for dim in array.dims]
    data = _group(entry, "data", "NXdata", signal=signal, axes=axes)
    alike = [name for name in names if name != signal and result[name].dims == array.dims]
    if alike:
        data.attrs["auxiliary_signals"] = alike
    for name in dict.fromkeys([signal, *alike, *map(str, array.coords)]):
        data[name] = file[name]
        file[name].attrs["target"] = f"/{name}"
        if name in array.coords and name not in (MASK, signal) and result[name].dims:
            data.attrs[f"{name}_indices"] = array.get_axis_num(result[name].dims)
    if (fields := _detector_fields(array.attrs)) or MASK in data:
        detector = _group(_group(entry, "instrument", "NXinstrument"), "detector", "NXdetector")
        for name, (value, units) in fields.items():
            detector.create_dataset(name, data=value).attrs.update(
                {"units": units} if units else {}
            )
        if MASK in data and data[MASK].ndim == 2:
            detector[MASK] = file[MASK]


def _detector_fields(attrs: Mapping[Any, Any]) -> dict[str, tuple[float, str | None]]:
    """NXdetector's fields, each with its unit."""
    fields: dict[str, tuple[float, str | None]] = {}
    if attrs.get("pixel_size_unit") == "m" and "pixel_size" in attrs:
        sides = np.ravel(attrs["pixel_size"])
        fields |= {"y_pixel_size": (sides[0], "m"), "x_pixel_size": (sides[-1], "m")}
    if "exposure_s" in attrs:
        fields["count_time"] = attrs["exposure_s"], "s"
    if "saturation_value" in attrs:
        fields["saturation_value"] = attrs["saturation_value"], None
    return fields


def _group(parent: Any, name: str, nx_class: str, **attrs: Any) -> Any:
    group = parent.create_group(name)
    group.attrs.update(attrs, NX_class=nx_class)
    return group


def _spectra_chunk(counts: "xr.DataArray") -> tuple[int, ...] | bool:
    """Whole spectra of part of a row, so that one pixel is quick to read."""
    if counts.ndim != 3:
        return True
    _, cols, n_bins = counts.shape
    pixels = max(1, _CHUNK_BYTES // (n_bins * counts.dtype.itemsize))
    return (1, min(cols, pixels), n_bins)


def _plain(attributes: Mapping[Any, Any]) -> dict[str, Any]:
    """HDF5 attributes hold numbers, text and lists of numbers. The rest becomes JSON text."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, list):
            return bool(value) and all(isinstance(item, int | float) for item in value)
        return isinstance(value, str | int | float)

    return {k: v if is_plain(v) else json.dumps(v) for k, v in as_json(attributes).items()}
