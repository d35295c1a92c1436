"""An array as TIFF, with its description where ImageJ, Bio-Formats and gpuflow look for it."""

from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuflow.errors import InputError, import_extra
from gpuflow.io.description import Description
from gpuflow.io.exporters.arrays import fill_mapped
from gpuflow.io.readers import tiff_note
from gpuflow.io.readers.dispatch import open_stored

if TYPE_CHECKING:
    import xarray as xr

_CLASSIC_TIFF_BYTES = 2**32 - 2**25
_BYTES_PER_PAGE = 512
_OME_TYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "float32", "float64")
# A resolution is a ratio of two 32-bit numbers.
_MOST_PER_CM = 2.0**31


def write_tiff(path: Path, array: "xr.DataArray") -> None:
    """One array, with a page for each map and for each channel that has a name.

    It is an OME-TIFF if there is anything to say in OME's header and OME has the array's type.
    """
    tifffile = import_extra("tifffile", "tiff", "Writing TIFF")
    if not {"row", "col"} <= set(array.dims) or not array.size:
        raise InputError(f"{array.name} holds no image for a TIFF; export it as npy or HDF5.")
    if array.sizes.get("channel") == 1:
        array = array.squeeze("channel")
    channel = [dim for dim in array.dims if dim == "channel"]
    array = array.transpose(..., "row", "col", *channel)
    source = open_stored(array)
    said, leading = source.description, array.shape[: -2 - len(channel)]
    if said.channels:
        array = array.transpose(..., "channel", "row", "col")
    if array.dtype == bool:
        array = array.astype(np.uint8)

    within = "CYX" if said.channels else "YXS" if channel else "YX"
    is_rgb = within == "YXS" and array.shape[-1] in (3, 4)
    shape = array.shape
    axes = "".join("T" if dim == "frame" else "Q" for dim in array.dims[: len(leading)])
    if len(leading) == 1 and list(said.scan) in (["t", "z"], ["time", "z"]):
        shape, axes = (*said.scan.values(), *shape[1:]), "TZ"
    header = _ome_header(said, source.shape[0])
    is_ome = bool(
        (header or axes == "TZ")
        and len(leading) <= 1
        and array.dtype.name in _OME_TYPES
        and (within != "YXS" or is_rgb)
    )
    note = tiff_note.as_note(said, source.shape)
    n_pages = prod(leading) * (len(said.channels) or 1)
    options = {
        "shape": shape,
        "dtype": array.dtype,
        "photometric": "rgb" if is_rgb else "minisblack",
        "planarconfig": "contig" if within == "YXS" else None,
        "bigtiff": array.nbytes + len(note) + _BYTES_PER_PAGE * n_pages > _CLASSIC_TIFF_BYTES,
        "ome": is_ome,
        "metadata": (
            {"axes": axes.replace("Q", "Z") + within, **header}
            if is_ome
            else {"axes": axes + within}
        ),
        "extratags": [(tiff_note.TAG, "s", 0, note, True)],
        **_resolution(said),
    }
    fill_mapped(path, array, lambda: tifffile.memmap(path, **options).reshape(array.shape))


def _resolution(said: Description) -> dict[str, Any]:
    """ImageJ shows this size without the help of Bio-Formats."""
    if not (size := said.pixel_size) or size.unit != "m":
        return {}
    per_cm = (0.01 / size.cols, 0.01 / size.rows)
    fits = all(1 / _MOST_PER_CM < each < _MOST_PER_CM for each in per_cm)
    return {"resolution": per_cm, "resolutionunit": "centimeter"} if fits else {}


def _ome_header(said: Description, n_frames: int) -> dict[str, Any]:
    """Lengths are in micrometres and times in seconds, as OME assumes."""
    header: dict[str, Any] = {}
    if (size := said.pixel_size) and size.unit == "m":
        for axis, side in (("Y", size.rows), ("X", size.cols)):
            header[f"PhysicalSize{axis}"] = float(f"{side * 1e6:.7g}")
    if said.channels:
        header["Channel"] = {"Name": list(said.channels)}
    planes, per_frame = {}, len(said.channels) or 1
    if (times := said.per_frame.get("time")) is not None and np.isfinite(times).all():
        planes["DeltaT"] = np.repeat(times - times[0], per_frame).tolist()
    if said.exposure is not None:
        planes["ExposureTime"] = [said.exposure] * (n_frames * per_frame)
    return header | ({"Plane": planes} if planes else {})
