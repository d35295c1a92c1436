"""What a raster says about its place on the map, in the several conventions for that."""

import os
import shlex
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import zarr
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.grids import Grid, load_rasterio
from gpuflow.io.paths import zarr_store_at
from gpuflow.io.placing import (
    SLACK,
    Spacing,
    are_degrees,
    spacing_of,
    stated_crs,
    stated_transform,
    transform_of,
)
from gpuflow.io.projections import metres_in
from gpuflow.io.readers.labels import GRID_MAPPING
from gpuflow.io.source import Source

if TYPE_CHECKING:
    import xarray as xr

_MOST_DEGREES_PER_CELL = 0.5
_OPEN_SEA = (8.5, 4.5)
_STEEPEST_GROUND = 20


@dataclass(frozen=True)
class Header:
    """What a raster says about itself."""

    transform: Sequence[float] | None = None
    crs: Any = None
    nodata: float | None = None
    scale: float = 1.0
    offset: float = 0.0
    in_degrees: bool = False
    height_unit: str | None = None


def zarr_header(location: str) -> Header:
    """That of the array at `location`, with the help of its group."""
    import xarray as xr

    parent, _, name = location.rpartition("/")
    # An array that stands alone, or whose group xarray cannot read, has only its attributes.
    absent = (FileNotFoundError, PermissionError, ValueError, KeyError, TypeError)
    with suppress(*absent), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        group = xr.open_zarr(
            zarr_store_at(parent, read_only=True), chunks=None, decode_cf=False, consolidated=False
        )
        mapping = group[name].attrs.get("grid_mapping", GRID_MAPPING)
        labelled = group.set_coords([mapping] if mapping in group else [])[name]
        return labelled_header(labelled)
    return header_from(zarr.open_array(zarr_store_at(location, read_only=True), mode="r").attrs, {})


def labelled_header(array: "xr.DataArray") -> Header:
    """From the grid mapping, the attributes or the coordinates."""
    name = array.attrs.get("grid_mapping", array.encoding.get("grid_mapping", GRID_MAPPING))
    header = header_from(array.attrs, array[name].attrs if name in array.coords else {})
    y, x = array.dims[-2:]
    if (y, x) in (("x", "y"), ("lon", "lat"), ("longitude", "latitude")):
        raise InputError(f"The raster's dimensions are ({y}, {x}); transpose it to ({x}, {y}).")
    if x not in array.coords or y not in array.coords or min(array.shape[-2:]) < 2:
        return header
    rows, cols = _spacing(array[y]), _spacing(array[x])
    transform = transform_of(rows, cols, array.shape[-2:], header.transform)
    return replace(header, transform=transform, in_degrees=are_degrees((y, x), rows, cols))


def header_from(attrs: Mapping[str, Any], mapping: Mapping[str, Any]) -> Header:
    """From an array's attributes, and those of its grid mapping."""
    said = {**attrs, **mapping}
    try:
        transform, crs = stated_transform(said), stated_crs(said)
    except (TypeError, ValueError) as error:
        raise InputError(f"The raster's transform must be six finite numbers ({error}).") from None
    marks = (attrs.get(key) for key in ("nodata", "_FillValue", "missing_value"))
    nodata = next((as_number("nodata", mark) for mark in marks if mark is not None), None)
    scale = as_number("scale_factor", attrs.get("scale_factor", 1))
    offset = as_number("add_offset", attrs.get("add_offset", 0))
    return Header(transform, crs, nodata, scale, offset, height_unit=attrs.get("units"))


def _spacing(coordinate: "xr.DataArray") -> Spacing:
    if spacing := spacing_of(coordinate.to_numpy(), str(coordinate.attrs.get("units"))):
        return spacing
    raise InputError(
        f"The coordinate {coordinate.name} is not evenly spaced; resample the raster to a grid."
    )


def as_number(name: str, value: Any) -> float:
    """`value` as a float."""
    try:
        return float(value)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a number, not {value!r}.") from None


def _six_numbers(transform: Any) -> NDArray[np.float64]:
    with suppress(TypeError, ValueError):
        numbers = np.array(list(transform), np.float64)
        if numbers.shape in ((6,), (9,)) and np.isfinite(numbers).all():
            return numbers[:6]
    raise InputError(f"A transform must be six finite numbers, not {transform!r}.")


def centred(dx: float, dy: float) -> tuple[float, ...]:
    """The transform that puts the centre of the first cell at 0, 0."""
    return dx, 0, -dx / 2, 0, dy, -dy / 2


def grid_of(stored: Source, header: Header) -> Grid:
    """The grid that a header describes, unless it is rotated."""
    given = centred(1, 1) if header.transform is None else header.transform
    dx, skew_x, left, skew_y, dy, top = _six_numbers(given).tolist()
    rows, cols = stored.shape[1:]
    name = stored.location if is_geotiff(stored.location) else "dem.tif"
    crs = None if header.crs is None else _parse_crs(header.crs)
    if abs(skew_x * rows) > SLACK * abs(dx) or abs(skew_y * cols) > SLACK * abs(dy):
        raise InputError(
            f"{stored.location} has a rotated transform; make it north-up with: gdalwarp "
            f"-r bilinear -dstnodata -9999 -ot Float32 {shlex.quote(name)} north_up.tif"
        )
    units = "pixel" if header.transform is None else "map_unit"
    if crs is None or header.transform is None:
        return Grid((rows, cols), (left, top), (dx, dy), None, units)
    unit = crs.units_factor[0].lower() if crs.is_geographic else crs.linear_units
    if unit != "unknown":
        units = "m" if metres_in(unit) == 1 else unit
    return Grid((rows, cols), (left, top), (dx, dy), crs.to_wkt(), units)


def _parse_crs(given: Any) -> Any:
    rasterio = load_rasterio("A coordinate reference system")
    try:
        return rasterio.crs.CRS.from_user_input(given)
    except (ValueError, TypeError):
        raise InputError(
            f"{str(given)[:60]!r} is not a coordinate reference system; give one like EPSG:32610."
        ) from None


def looks_like_degrees(grid: Grid, typical_step: Callable[[], float]) -> bool:
    """Whether a grid without a CRS can only be in degrees.

    `typical_step` gives the change in height from cell to cell. It is called only in doubt.
    """
    rows, cols = grid.shape
    x, y = np.abs(grid.to_map(np.array([(0, 0), (cols - 1, rows - 1)]))).T
    side = grid.pixel_sides[1]
    if x.max() > 360 + side or y.max() > 90 + side or side > _MOST_DEGREES_PER_CELL:
        return False
    seconds = side * 3600
    parts = 2 * max(seconds, 1 / seconds)
    is_round = np.isclose(side, float(f"{side:.3g}"), rtol=1e-6, atol=0)
    if not is_round and np.isclose(parts, round(parts), rtol=1e-5, atol=0):
        return True
    # A laboratory measures from its own corner, and on the globe there is only sea near 0, 0.
    starts_at_origin = x.min() <= 2 * grid.pixel_sides[0] and y.min() <= 2 * side
    if starts_at_origin or (x.max() < _OPEN_SEA[0] and y.max() < _OPEN_SEA[1]):
        return False
    return typical_step() > _STEEPEST_GROUND * side


def is_geotiff(given: object) -> bool:
    """Whether `given` is a path with a GeoTIFF's suffix."""
    is_path = isinstance(given, str | os.PathLike)
    return is_path and str(given).lower().endswith((".tif", ".tiff", ".gtiff", ".geotiff"))
