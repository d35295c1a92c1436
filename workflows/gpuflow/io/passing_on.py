"""What a result keeps of its source's description."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpuflow.io.readers.labels import MASK, as_attributes, pixel_attributes, scan_attributes
from gpuflow.io.result import Output, as_json
from gpuflow.io.source import Source

# They describe how the source was stored, or are written anew from its description.
_NOT_COPIED = {
    *("creator", "coordinates", "grid_mapping", "scale_factor", "add_offset", "missing_value"),
    *("nodata", "invalid_value", "invalid_ranges", "pixel_mask_applied", "channel_names"),
    *("scan_axes", "scan_shape", "transform", "DIMENSION_LABELS", "CLASS", "NAME"),
}


def frame_attributes(source: Source) -> dict[str, Any]:
    """For an array that holds the source's frames: its description, and the user's attributes."""
    kept = {}
    for name, value in source.attrs.items():
        if not str(name).startswith("_") and name not in _NOT_COPIED:
            try:
                kept[str(name)] = as_json(value)
            except TypeError:  # Zarr holds only what JSON can.
                continue
    return kept | as_attributes(source.description)


def mask_outputs(source: Source) -> list[Output]:
    """The source's mask as a coordinate, if it has one."""
    if (mask := source.description.mask) is None:
        return []
    dims = ("row", "col", "channel")[: mask.ndim]
    output = Output.of(MASK, dims, mask, long_name="true where a pixel holds no data")
    return [replace(output, is_coordinate=True)]


def described(output: Output, source: Source) -> Output:
    """`output` with the pixel size, the place and the scan, as far as its axes are the source's."""
    sizes, said = dict(zip(output.dims, output.shape, strict=True)), source.description
    attrs: dict[str, Any] = {}
    if {"row", "col"} <= sizes.keys():
        is_same_grid = (sizes["row"], sizes["col"]) == source.shape[1:3]
        attrs |= pixel_attributes(said if is_same_grid else replace(said, place=None))
    if sizes.get("frame") == source.shape[0] and not output.is_coordinate:
        attrs |= scan_attributes(said)
    return replace(output, attrs=attrs | dict(output.attrs)) if attrs else output


def coordinates(source: Source, sizes: Mapping[str, int]) -> Iterator[Output]:
    """Times, frame numbers, places in a scan and channel names, for a result with these axes."""
    said = source.description
    if sizes.get("frame") == source.shape[0]:
        for name, values in said.per_frame.items():
            units = {"units": "s"} if name == "time" else {}
            if name.isidentifier() and name[0] != "_":
                yield Output.coordinate(name, np.asarray(values), dim="frame", **units)
        places = np.indices(list(said.scan.values())) if said.scan else ()
        for name, place in zip(said.scan, places, strict=True):
            if name.isidentifier():
                yield Output.coordinate(f"scan_{name}", place.ravel(), dim="frame")
    if said.channels and sizes.get("channel") == len(said.channels):
        yield Output.coordinate("channel", np.array(said.channels))
