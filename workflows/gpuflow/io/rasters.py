"""DEMs and masks, with their place on the map: from GeoTIFF, Zarr, arrays and other files."""

import os
import shlex
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
import zarr
from numpy.typing import NDArray

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.grids import GRID_MAPPING, Grid, load_rasterio
from gpuflow.io.paths import absolute, filesystem, is_local
from gpuflow.io.readers import SourceLike, listing, open_frames
from gpuflow.io.readers.files import FileSource, reading
from gpuflow.io.readers.layout import stack_layout
from gpuflow.io.readers.zarr_store import ZarrSource
from gpuflow.io.source import Region, Source, Stamp
from gpukernels.streamlines.checks import pixel_sides
from gpukernels.streamlines.heights import as_heights

_GEOTIFF_SUFFIXES = (".tif", ".tiff", ".gtiff")
_DEGREE_NAMES = {"lon", "lat", "longitude", "latitude"}
# Places that differ by less than this part of a pixel are the same.
_SLACK = 0.01


@dataclass(frozen=True)
class _Header:
    """What a raster says about itself."""

    transform: Sequence[float] | None = None
    crs: Any = None
    nodata: float | None = None
    scale: float = 1.0
    offset: float = 0.0
    in_degrees: bool = False


class Raster(Source):
    """One band as a single frame of float32, NaN wherever it has no data.

    Attributes
    ----------
    grid
        Where it lies.
    """

    def __init__(self, stored: Source, grid: Grid, header: _Header) -> None:
        self._stored, self.grid = stored, grid
        self._nodata, self._scale, self._offset = header.nodata, header.scale, header.offset
        self.location, self.shape, self.chunks = stored.location, stored.shape, stored.chunks
        self.dtype, self.warnings = np.dtype(np.float32), stored.warnings

    def block(self, rows: slice, cols: slice) -> NDArray[np.float32]:
        """The values in these rows and columns."""
        values = self._stored.fetch((slice(0, 1), rows, cols))[0]
        heights = as_heights(
            values.view(np.uint8) if values.dtype == bool else values, self._nodata
        )
        if (self._scale, self._offset) != (1, 0):
            heights = as_heights(
                np.where(np.isnan(heights), np.nan, values * self._scale + self._offset)
            )
        return heights

    def read(self, region: Region, out: NDArray[Any]) -> None:
        """Fill `out` with `region`."""
        out[...] = self.block(region[1], region[2])

    def stamps(self, region: Region) -> Iterator[Stamp]:
        """Those of the stored array."""
        return self._stored.stamps(region)

    def fingerprint(self) -> dict[str, Any]:
        """Adds what attributes or files beside the raster may have said."""
        meaning = {"nodata": self._nodata, "scale": self._scale, "offset": self._offset}
        return self._stored.fingerprint() | meaning | {"grid": asdict(self.grid)}

    def local_paths(self) -> list[str]:
        """Those of the stored array."""
        return self._stored.local_paths()

    def shared_through(self, folder: str) -> "Raster":
        """The same raster over a stored array that other processes can read."""
        header = _Header(nodata=self._nodata, scale=self._scale, offset=self._offset)
        return Raster(self._stored.shared_through(folder), self.grid, header)


def open_dem(
    source: SourceLike,
    *,
    transform: Sequence[float] | None = None,
    pixel_size: float | Sequence[float] | None = None,
    crs: Any = None,
    nodata: float | None = None,
) -> Raster:
    """Open a DEM without reading its cells. The options replace what it says about itself.

    Parameters
    ----------
    source
        A GeoTIFF, or one frame of anything that `open_frames` reads. Zarr and xarray inputs are
        placed by their grid mapping, by ``transform`` and ``crs`` attributes, or by coordinates.
    transform
        A rasterio ``Affine``, or its first six numbers.
    pixel_size
        In place of `transform`: one number or ``(dx, dy)``. The first cell's centre is at 0, 0.
    crs
        Anything that rasterio understands, such as ``"EPSG:32610"``.
    nodata
        The value of cells that are outside.
    """
    stored, header = _open(source, "DEM")
    if min(stored.shape[1:]) < 2:
        raise InputError(
            f"{stored.location} has {stored.shape[1]} x {stored.shape[2]} cells; "
            "a DEM needs at least 2 each way."
        )
    if transform is not None and pixel_size is not None:
        raise InputError("Give either transform or pixel_size, not both.")
    if pixel_size is not None:
        with as_input_errors():
            dx, dy = pixel_sides(pixel_size)
        header = replace(header, transform=_centred(dx, dy), crs=None, in_degrees=False)
    if transform is not None:
        header = replace(header, transform=transform, in_degrees=False)
    if crs is not None:
        if header.transform is None:
            raise InputError("A CRS cannot place a raster alone; give its transform as well.")
        header = replace(header, crs=crs)
    if nodata is not None:
        header = replace(header, nodata=_number("nodata", nodata))
    raster = Raster(stored, _grid(stored, header), header)
    if header.transform is None and isinstance(stored, _GeoTiff):
        unplaced = (
            f"{stored.location} has no transform, so lengths are in pixels; see --pixel-size."
        )
        raster.warnings = [*raster.warnings, unplaced]
    return raster


def open_mask(source: SourceLike, dem: Raster, name: str) -> Raster:
    """Open a raster that must match `dem`. A cell of it is true unless zero or without data."""
    stored, header = _open(source, name)
    remedy = "resample it to the DEM's grid, as with 'rio warp --like'"
    if stored.shape != dem.shape:
        (rows, cols), (dem_rows, dem_cols) = stored.shape[1:], dem.shape[1:]
        raise InputError(
            f"The {name} has {rows} x {cols} cells and the DEM {dem_rows} x {dem_cols}; {remedy}."
        )
    if header.transform is not None and dem.grid.units != "pixel":
        ours, corners = _grid(stored, header), np.array([(0, 0), dem.grid.shape[::-1]])
        if np.abs(dem.grid.to_pixels(ours.to_map(corners)) - corners).max() > _SLACK:
            raise InputError(f"The {name} and the DEM lie in different places; {remedy}.")
    return Raster(stored, dem.grid, header)


def _open(source: Any, name: str) -> tuple[Source, _Header]:
    if isinstance(source, Raster):
        grid, stored = source.grid, source._stored
        transform = None if grid.units == "pixel" else grid.transform
        return stored, _Header(transform, grid.crs, source._nodata, source._scale, source._offset)
    if isinstance(source, str | os.PathLike) and str(source).lower().endswith(_GEOTIFF_SUFFIXES):
        geotiff = _GeoTiff(absolute(source))
        return geotiff, geotiff.header
    if isinstance(source, np.ma.MaskedArray):
        source = np.ma.filled(source.astype(np.result_type(source.dtype, np.float32)), np.nan)
    stored, header = open_frames(source), _Header()
    if len(stored.shape) != 3 or stored.shape[0] != 1:
        raise InputError(f"The {name} has shape {stored.shape}; give one band of rows and columns.")
    if isinstance(source, xr.DataArray):
        header = _labelled_header(source)
    elif isinstance(stored, ZarrSource):
        header = _zarr_header(stored.location)
    elif isinstance(source, zarr.Array):
        header = _header_from(source.attrs, {})
    if header.nodata is None:
        header = replace(header, nodata=stored.invalid_value)
    return stored, header


class _GeoTiff(FileSource):
    """Read through GDAL, which knows the nodata value and any mask band."""

    def __init__(self, file: str) -> None:
        if listing.kind_of(file) != "file":
            raise listing.not_found(file)
        self.file = file
        with self._opened() as dataset:
            stored = np.dtype(dataset.dtypes[0].replace("complex_int16", "complex64"))
            bands = [kind.name for kind in dataset.colorinterp if kind.name != "alpha"]
            shape, transform = dataset.shape, dataset.transform
            self.header = _Header(
                None if transform.is_identity else tuple(transform),
                dataset.crs.to_wkt() if dataset.crs else None,
                scale=dataset.scales[0],
                offset=dataset.offsets[0],
            )
        if len(bands) != 1:
            raise InputError(
                f"{file} has {len(bands)} bands; extract one, as with 'rio stack --bidx 1'."
            )
        layout = stack_layout(file, shape, stored)
        super().__init__(file, layout, np.result_type(stored, np.float32))

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        rasterio = load_rasterio("Reading GeoTIFF")
        system, path = filesystem(self.file)
        opener = {} if is_local(self.file) else {"opener": system}
        with reading(self.file):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
                dataset = rasterio.open(path, driver="GTiff", **opener)
            with dataset:
                yield dataset

    def _read_stored(self, selection: Region, out: NDArray[Any]) -> None:
        window = tuple((cut.start, cut.stop) for cut in selection)
        with self._opened() as dataset:
            out[...] = dataset.read(1, window=window)
            out[dataset.read_masks(1, window=window) == 0] = np.nan


def _zarr_header(location: str) -> _Header:
    parent, _, name = location.rpartition("/")
    # An array that stands alone, or whose group xarray cannot read, has only its attributes.
    with suppress(OSError, ValueError, KeyError, TypeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        group = xr.open_zarr(parent, chunks=None, decode_cf=False, consolidated=False)
        mapping = group[name].attrs.get("grid_mapping", GRID_MAPPING)
        labelled = group.set_coords([mapping] if mapping in group else [])[name]
        return _labelled_header(labelled)
    return _header_from(zarr.open_array(location, mode="r").attrs, {})


def _labelled_header(array: xr.DataArray) -> _Header:
    name = array.attrs.get("grid_mapping", array.encoding.get("grid_mapping", GRID_MAPPING))
    header = _header_from(array.attrs, array[name].attrs if name in array.coords else {})
    y, x = array.dims[-2:]
    if (y, x) == ("x", "y"):
        raise InputError("The raster's dimensions are (x, y); transpose it to (y, x).")
    if x not in array.coords or y not in array.coords or min(array.shape[-2:]) < 2:
        return header
    in_degrees = any(
        str(dim).lower() in _DEGREE_NAMES or str(array[dim].attrs.get("units")).startswith("degree")
        for dim in (x, y)
    )
    (left, dx), (top, dy) = _spacing(array[x]), _spacing(array[y])
    transform: Sequence[float] = (dx, 0, left, 0, dy, top)
    # A stated transform is exact, but is out of date if the array has been cut since.
    if header.transform is not None:
        stated = _six_numbers(header.transform)
        scales = np.array([array.shape[-1], 1, 1, 1, array.shape[-2], 1])
        if np.abs((stated - transform) * scales).max() <= _SLACK * min(abs(dx), abs(dy)):
            transform = header.transform
    return replace(header, transform=transform, in_degrees=in_degrees)


def _header_from(attrs: Mapping[str, Any], mapping: Mapping[str, Any]) -> _Header:
    transform = attrs.get("transform", attrs.get("spatial:transform"))
    if "GeoTransform" in mapping:
        left, dx, skew_x, top, skew_y, dy = _six_numbers(str(mapping["GeoTransform"]).split())
        transform = (dx, skew_x, left, skew_y, dy, top)
    crs = mapping.get(
        "crs_wkt", mapping.get("spatial_ref", attrs.get("crs", attrs.get("proj:code")))
    )
    marks = (attrs.get(key) for key in ("nodata", "_FillValue", "missing_value"))
    nodata = next((_number("nodata", mark) for mark in marks if mark is not None), None)
    scale = _number("scale_factor", attrs.get("scale_factor", 1))
    return _Header(transform, crs, nodata, scale, _number("add_offset", attrs.get("add_offset", 0)))


def _spacing(coordinate: xr.DataArray) -> tuple[float, float]:
    """The outer edge of the first cell, and the step."""
    if coordinate.dtype.kind in "iuf":
        centres = coordinate.to_numpy().astype(np.float64)
        even, step = np.linspace(centres[0], centres[-1], len(centres), retstep=True)
        rounding = (
            np.spacing(np.abs(coordinate.to_numpy()).max()) if coordinate.dtype.kind == "f" else 0
        )
        if step and np.abs(centres - even).max() <= _SLACK * abs(step) + rounding:
            return float(centres[0] - step / 2), float(step)
    raise InputError(
        f"The coordinate {coordinate.name} is not evenly spaced; resample the raster to a grid."
    )


def _number(name: str, value: Any) -> float:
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


def _centred(dx: float, dy: float) -> tuple[float, ...]:
    return dx, 0, -dx / 2, 0, dy, -dy / 2


def _grid(stored: Source, header: _Header) -> Grid:
    given = _centred(1, 1) if header.transform is None else header.transform
    dx, skew_x, left, skew_y, dy, top = _six_numbers(given).tolist()
    rows, cols = stored.shape[1:]
    name = stored.location if isinstance(stored, _GeoTiff) else "dem.tif"
    crs = None if header.crs is None else _parse_crs(header.crs)
    if header.in_degrees if crs is None else crs.is_geographic:
        zone = _utm_zone(left + dx * cols / 2, top + dy * rows / 2)
        raise InputError(
            f"{stored.location} is in degrees, and slopes need the same unit both ways; reproject "
            f"it with: gdalwarp -t_srs {zone} -r bilinear -dstnodata -9999 -ot Float32 "
            f"{shlex.quote(name)} projected.tif"
        )
    if abs(skew_x * rows) > _SLACK * abs(dx) or abs(skew_y * cols) > _SLACK * abs(dy):
        raise InputError(
            f"{stored.location} has a rotated transform; make it north-up with: gdalwarp "
            f"-r bilinear -dstnodata -9999 -ot Float32 {shlex.quote(name)} north_up.tif"
        )
    try:
        pixel_sides((dx, dy))
    except ValueError as error:
        raise InputError(f"The transform of {stored.location} is unusable: {error}") from None
    units = "pixel" if header.transform is None else "map_unit"
    if crs is None or header.transform is None:
        return Grid((rows, cols), (left, top), (dx, dy), None, units)
    units = {"metre": "m", "meter": "m", "unknown": units}.get(crs.linear_units, crs.linear_units)
    return Grid((rows, cols), (left, top), (dx, dy), crs.to_wkt(), units)


def _parse_crs(given: Any) -> Any:
    rasterio = load_rasterio("A coordinate reference system")
    try:
        return rasterio.crs.CRS.from_user_input(given)
    except (ValueError, TypeError):
        raise InputError(
            f"{str(given)[:60]!r} is not a coordinate reference system; give one like EPSG:32610."
        ) from None


def _utm_zone(longitude: float, latitude: float) -> str:
    if not -80 <= latitude <= 84:  # the polar stereographic grids
        return "EPSG:3413" if latitude > 0 else "EPSG:3031"
    return f"EPSG:{(32600 if latitude >= 0 else 32700) + int((longitude + 180) % 360 // 6) + 1}"
