"""A description from attributes and coordinates, as CF, xarray and gpuflow's own results have them.

Zarr, HDF5 and xarray objects all come through here, so that the route changes nothing.
"""

import base64
import json
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.description import Description, PixelSize, Place, Span, in_seconds, marks
from gpuflow.io.placing import (
    Spacing,
    are_degrees,
    spacing_of,
    stated_crs,
    stated_transform,
    transform_of,
)
from gpuflow.io.readers.layout import Layout

#: The coordinate that holds the CRS and transform, as GDAL and rioxarray look for them.
GRID_MAPPING = "spatial_ref"
MASK = "pixel_mask"


class Coordinate(NamedTuple):
    """A labelled array beside the frames. Its values are read only if they are of use."""

    dims: tuple[str, ...]
    attrs: Mapping[str, Any]
    read: Callable[[], NDArray[Any]]


def coordinate_names(dims: Sequence[object], *attributes: Mapping[str, Any]) -> list[str]:
    """The arrays that may be coordinates, given the attributes of the frames and their group."""
    listed = [name for each in attributes for name in str(each.get("coordinates", "")).split()]
    mapping = str(attributes[0].get("grid_mapping", GRID_MAPPING))
    return list(dict.fromkeys([*(str(dim) for dim in dims if dim), *listed, mapping]))


def labelled(
    location: str,
    layout: Layout,
    attrs: Mapping[str, Any],
    coordinates: Mapping[str, Coordinate] = {},
) -> Description:
    """All that the attributes of an array and its coordinates say."""
    try:
        return _labelled(layout, attrs, coordinates)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"An attribute or a coordinate of {location} cannot be understood ({error}); "
            "correct it or remove it."
        ) from error


def as_attributes(description: Description) -> dict[str, Any]:
    """The reverse of `labelled`, but for the arrays and the packing."""
    found: dict[str, Any] = {}
    if spans := description.invalid:
        found["invalid_value"] = spans[0][0]
        if spans != marks(spans[0][0]):
            found["invalid_ranges"] = [end for span in spans for end in span]
    found |= scan_attributes(description)
    if description.mask_is_applied:
        found["pixel_mask_applied"] = 1
    if description.facts:
        found["source_facts"] = json.dumps(description.facts)
    known = {
        "channel_names": list(description.channels) or None,
        "saturation_value": description.saturation,
        "exposure_s": description.exposure,
    }
    return found | {k: v for k, v in known.items() if v is not None} | pixel_attributes(description)


def scan_attributes(description: Description) -> dict[str, Any]:
    """Those that hold for any array along the same frames."""
    scan = description.scan
    return {"scan_axes": list(scan), "scan_shape": list(scan.values())} if scan else {}


def pixel_attributes(description: Description) -> dict[str, Any]:
    """Those that also hold for a map of the same pixels."""
    found: dict[str, Any] = {}
    if size := description.pixel_size:
        found |= {"pixel_size": [size.rows, size.cols], "pixel_size_unit": size.unit}
    if place := description.place:
        found |= {"transform": list(place.transform)} if place.transform else {}
        found |= {"crs": place.crs} if place.crs else {}
        found |= {"transform_unit": "degree"} if place.in_degrees else {}
    return found


def _labelled(
    layout: Layout, attrs: Mapping[str, Any], coordinates: Mapping[str, Coordinate]
) -> Description:
    plain = layout.described()
    along = [{} if axis is None else _along(layout, axis, coordinates) for axis in layout.axes]
    scan = dict(zip(_texts(attrs.get("scan_axes")), _numbers(attrs, "scan_shape"), strict=True))
    channels = tuple(_texts(attrs.get("channel_names")))
    for coordinate in along[3].values() if len(along) == 4 and not channels else ():
        if (values := coordinate.read()).dtype.kind in "OSUT":
            channels = tuple(_texts(values))
    if "".join(name[:1] for name in channels).lower() in ("rgb", "rgba") and not plain.channels:
        channels = ()
    is_whole_scan = scan and np.prod(list(scan.values())) == layout.shape[0]
    place = _place(layout, attrs, coordinates, along)
    return replace(
        plain,
        scan={name: int(length) for name, length in scan.items()} if is_whole_scan else plain.scan,
        channels=channels if (len(channels),) == layout.shape[3:] else plain.channels,
        scale=_number(attrs, "scale_factor", 1.0),
        offset=_number(attrs, "add_offset", 0.0),
        invalid=tuple(dict.fromkeys(_invalid(attrs))),
        mask=_mask(layout, coordinates.get(MASK)),
        mask_is_applied=bool(attrs.get("pixel_mask_applied")) and MASK in coordinates,
        saturation=next(iter(_numbers(attrs, "saturation_value")), None),
        pixel_size=_pixel_size(attrs, along),
        place=place,
        exposure=next(iter(_numbers(attrs, "exposure_s")), None),
        per_frame=dict(_per_frame(layout, coordinates, [f"scan_{name}" for name in scan])),
        facts=json.loads(attrs.get("source_facts", "{}")),
    )


def _along(layout: Layout, axis: int, found: Mapping[str, Coordinate]) -> dict[str, Coordinate]:
    """The coordinates of one stored axis, first that of its own name."""
    dim = layout.names[axis] if layout.names else ""
    names = [n for n, each in found.items() if dim and [d.lower() for d in each.dims] == [dim]]
    return {name: found[name] for name in sorted(names, key=lambda name: name.lower() != dim)}


def _texts(value: Any) -> list[str]:
    items = [] if value is None else np.ravel(value).tolist()
    return [item.decode() if isinstance(item, bytes) else str(item) for item in items]


def _numbers(attrs: Mapping[str, Any], name: str) -> list[float]:
    value = attrs.get(name)
    if name == "_FillValue" and isinstance(value, str) and value.endswith("="):
        return list(struct.unpack("<d", base64.b64decode(value)))  # as xarray writes a float
    try:
        items = [] if value is None else np.ravel(value).tolist()
        return [item if isinstance(item, int) else float(item) for item in items]
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a number, not {value!r}.") from None


def _number(attrs: Mapping[str, Any], name: str, default: float) -> float:
    return float(next(iter(_numbers(attrs, name)), default))


def _invalid(attrs: Mapping[str, Any]) -> Iterator[Span]:
    if ends := _numbers(attrs, "invalid_ranges"):
        yield from zip(ends[::2], ends[1::2], strict=True)
    elif not isinstance(attrs.get("invalid_value"), bool | str):
        yield from marks(*_numbers(attrs, "invalid_value"))
    for name in ("nodata", "_FillValue", "missing_value"):
        yield from marks(*_numbers(attrs, name))


def _mask(layout: Layout, coordinate: Coordinate | None) -> NDArray[np.bool_] | None:
    if coordinate is None or not layout.names:
        return None
    order = [layout.names[axis] for axis in layout.axes[1:] if axis is not None]
    dims = [dim.lower() for dim in coordinate.dims]
    if sorted(dims) not in (sorted(order), sorted(order[:2])):
        return None
    return np.asarray(coordinate.read().transpose([dims.index(d) for d in order if d in dims]) != 0)


def _per_frame(
    layout: Layout, coordinates: Mapping[str, Coordinate], skipped: Sequence[str]
) -> Iterator[tuple[str, NDArray[Any]]]:
    lone = [
        axis for axis, n in enumerate(layout.stored_shape) if n == 1 and axis not in layout.axes
    ]
    axes = layout.frame_axes or lone[:1]
    lengths = [layout.stored_shape[axis] for axis in axes]
    for at, axis in enumerate(axes):
        for name, coordinate in _along(layout, axis, coordinates).items():
            if name in skipped:
                continue
            values, name = _as_seconds(coordinate, name)
            is_a_count = name == "frame" and np.array_equal(values, np.arange(len(values)))
            if values.dtype.kind in "iuf" and values.shape == (lengths[at],) and not is_a_count:
                spread = values.reshape([-1 if each == at else 1 for each in range(len(axes))])
                name = "frame_number" if name == "frame" else name
                yield name, np.broadcast_to(spread, lengths).ravel()


def _as_seconds(coordinate: Coordinate, name: str) -> tuple[NDArray[Any], str]:
    """Dates become seconds since 1970, whether or not xarray has decoded them."""
    values, units = coordinate.read(), str(coordinate.attrs.get("units", ""))
    if values.dtype.kind in "mM":
        start = np.datetime64(0, "s") if values.dtype.kind == "M" else np.timedelta64(0, "s")
        return (values - start) / np.timedelta64(1, "s"), "time" if name.lower() == "t" else name
    seconds = in_seconds(values, units) if values.dtype.kind in "iuf" else None
    if seconds is None:
        # A time of no known unit must not pass for seconds.
        return values, "time_as_stored" if name == "time" else name
    if since := units.partition(" since ")[2].strip().removesuffix("UTC").strip().rstrip("Z"):
        with suppress(ValueError):
            seconds += (np.datetime64(since) - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return seconds, "time" if name.lower() == "t" else name


def _spacing(along: Mapping[str, Coordinate]) -> Spacing | None:
    first = next(iter(along.values()), None)
    return first and spacing_of(first.read(), "".join(_texts(first.attrs.get("units"))))


def _pixel_size(
    attrs: Mapping[str, Any], along: Sequence[Mapping[str, Coordinate]]
) -> PixelSize | None:
    rows, cols = _spacing(along[1]), _spacing(along[2])
    is_measured = rows and cols and rows[2] == cols[2]
    if (
        rows
        and cols
        and is_measured
        and (size := PixelSize.of(abs(rows[1]), abs(cols[1]), rows[2]))
    ):
        return size
    if "pixel_size_unit" not in attrs or len(sides := _numbers(attrs, "pixel_size")) not in (1, 2):
        return None
    # An array that was thinned out still has the attribute, but its pixel numbers tell.
    steps = [abs(side[1]) if side and side[2] == "pixel" else 1 for side in (rows, cols)]
    return PixelSize.of(sides[0] * steps[0], sides[-1] * steps[1], str(attrs["pixel_size_unit"]))


def _place(
    layout: Layout,
    attrs: Mapping[str, Any],
    coordinates: Mapping[str, Coordinate],
    along: Sequence[Mapping[str, Coordinate]],
) -> Place | None:
    """From the grid mapping, the attributes or the coordinates."""
    mapping = coordinates.get(str(attrs.get("grid_mapping", GRID_MAPPING)))
    said = {**attrs, **(mapping.attrs if mapping else {})}
    crs, transform = stated_crs(said), None
    with suppress(TypeError, ValueError):  # Other fields use the word for other things.
        transform = stated_transform(said)
    rows, cols = _spacing(along[1]), _spacing(along[2])
    names = [
        layout.names[axis] if layout.names else "" for axis in layout.axes[1:3] if axis is not None
    ]
    in_degrees = said.get("transform_unit") == "degree" or are_degrees(names, rows, cols)
    if crs is None and transform is None and not in_degrees:
        return None
    if rows and cols and "pixel" not in (rows[2], cols[2]):
        transform = transform_of(rows, cols, layout.shape[1:3], transform)
    return Place(transform, None if crs is None else str(crs), in_degrees)
