"""An array as TIFF, with its description where ImageJ, Bio-Formats and gpuflow look for it."""

from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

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
_DESCRIPTION_TAG = 270
_Z_STEP = "z_step_m"
# ImageJ ignores a header that names no version.
_IMAGEJ_VERSION = "1.54f"
_IMAGEJ_AXES = {"C": "channels", "Z": "slices", "T": "frames"}
# As a share of the interval.
_MOST_JITTER = 0.25


def write_tiff(path: Path, array: "xr.DataArray") -> None:
    """One array, with a page for each map and for each channel that has a name.

    It is an OME-TIFF if there is anything to say in OME's header and OME has the array's type.
    ImageJ's header then follows in a second description, as in Micro-Manager's files: OME readers
    take the first, and ImageJ the last.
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
    elif axes == "T" and _Z_STEP in said.facts and not said.scan:
        axes = "Z"
    header = _ome_header(said, source.shape[0], axes, shape)
    is_ome = bool(
        (header or axes in ("T", "TZ"))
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
        "ome": False,
        "metadata": {"axes": axes + within},
        "extratags": [(tiff_note.TAG, "s", 0, note, True)],
        **_resolution(said),
    }
    axes = axes.replace("Q", "Z") + within
    sizes = dict(zip(axes, shape, strict=True))
    if is_ome:
        xml = tifffile.OmeXml()
        stored = (n_pages, 1, 1, sizes["Y"], sizes["X"], sizes.get("S", 1))
        xml.addimage(array.dtype, shape, stored, axes=axes, **header)
        options["description"] = xml.tostring(declaration=True).encode()
    fill_mapped(path, array, lambda: tifffile.memmap(path, **options).reshape(array.shape))
    if is_ome:  # tifffile has put a description of its own in the second place.
        with tifffile.TiffFile(path, mode="r+") as tiff:
            second = tiff.pages.first.tags.get(_DESCRIPTION_TAG, index=1)
            second.overwrite(_imagej_header(said, sizes, header))


def _resolution(said: Description) -> dict[str, Any]:
    """ImageJ shows this size without the help of Bio-Formats."""
    if not (size := said.pixel_size) or size.unit != "m":
        return {}
    per_cm = (0.01 / size.cols, 0.01 / size.rows)
    fits = all(1 / _MOST_PER_CM < each < _MOST_PER_CM for each in per_cm)
    return {"resolution": per_cm, "resolutionunit": "centimeter"} if fits else {}


def _ome_header(
    said: Description, n_frames: int, axes: str, shape: tuple[int, ...]
) -> dict[str, Any]:
    """Lengths are in micrometres and times in seconds, as OME assumes."""
    header: dict[str, Any] = {}
    if (size := said.pixel_size) and size.unit == "m":
        for axis, side in (("Y", size.rows), ("X", size.cols)):
            header[f"PhysicalSize{axis}"] = float(f"{side * 1e6:.7g}")
    if "Z" in axes and _Z_STEP in said.facts:
        header["PhysicalSizeZ"] = float(f"{said.facts[_Z_STEP] * 1e6:.7g}")
    if said.channels:
        header["Channel"] = {"Name": list(said.channels)}
    planes, per_frame = {}, len(said.channels) or 1
    if (times := said.per_frame.get("time")) is not None and np.isfinite(times).all():
        planes["DeltaT"] = np.repeat(times - times[0], per_frame).tolist()
        if axes.startswith("T") and (interval := _interval(times[:: n_frames // shape[0]])):
            header["TimeIncrement"] = interval
    if said.exposure is not None:
        planes["ExposureTime"] = [said.exposure] * (n_frames * per_frame)
    return header | ({"Plane": planes} if planes else {})


def _interval(times: NDArray[Any]) -> float | None:
    """The time from one frame to the next, if the clock keeps to it but for some jitter."""
    if len(times) < 2:
        return None
    even, step = np.linspace(times[0], times[-1], len(times), retstep=True)
    return float(f"{step:.7g}") if abs(times - even).max() < _MOST_JITTER * step else None


def _imagej_header(said: Description, sizes: dict[str, int], ome: dict[str, Any]) -> str:
    """ImageJ converts resolution tags in centimetres if the unit here is ``um``."""
    counts = {name: sizes.get(axis, 1) for axis, name in _IMAGEJ_AXES.items()}
    lines: dict[str, Any] = {"ImageJ": _IMAGEJ_VERSION, "images": prod(counts.values())}
    lines |= {name: count for name, count in counts.items() if count > 1}
    if counts["channels"] > 1:
        lines |= {"hyperstack": "true", "mode": "composite"}
    elif min(counts["slices"], counts["frames"]) > 1:
        lines["hyperstack"] = "true"
    if _resolution(said):
        lines["unit"] = "um"
    if "PhysicalSizeZ" in ome:
        lines |= {"spacing": ome["PhysicalSizeZ"], "zunit": "um"}
    if "TimeIncrement" in ome:
        lines["finterval"] = ome["TimeIncrement"]
    return "".join(f"{name}={value}\n" for name, value in lines.items())
