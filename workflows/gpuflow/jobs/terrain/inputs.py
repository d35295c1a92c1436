"""DEMs and masks, with their place on the map: from GDAL's formats, tiles, Zarr and arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.description import Description, Place, marks
from gpuflow.io.georeferencing import (
    Header,
    as_number,
    centred,
    grid_of,
    header_from,
    labelled_header,
    looks_like_degrees,
    zarr_header,
)
from gpuflow.io.grids import Grid
from gpuflow.io.lazy_files import is_instance
from gpuflow.io.placing import SLACK
from gpuflow.io.projections import Projection, metres_in
from gpuflow.io.readers import SourceLike, listing
from gpuflow.io.readers.dispatch import open_stored
from gpuflow.io.readers.interpreting import interpreted, require_one_channel, with_nan
from gpuflow.io.readers.map_files import MapFile
from gpuflow.io.readers.mosaic import Mosaic
from gpuflow.io.readers.rasters import open_raster
from gpuflow.io.readers.zarr_store import ZarrSource
from gpuflow.io.source import Region, Source, Stamp
from gpukernels.drainage.suspects import is_lit_from_a_corner, is_shading
from gpukernels.streamlines.checks import pixel_sides
from gpukernels.streamlines.heights import as_heights

_SAMPLED_ROWS = 7
_SAMPLED_SIDE = 512


class Raster(Source):
    """One band as a single frame of float32, NaN wherever it has no data.

    Attributes
    ----------
    grid
        Where it lies.
    """

    def __init__(self, stored: Source, grid: Grid, header: Header) -> None:
        self._stored, self.grid = stored, grid
        self._header = replace(header, transform=None, crs=None, in_degrees=False)
        self.location, self.shape, self.chunks = stored.location, stored.shape, stored.chunks
        self.dtype, self.warnings = np.dtype(np.float32), stored.warnings

    @property
    def metres_per_height(self) -> float:
        """By the band's unit or the vertical CRS; else feet on a map in feet; else 1."""
        if stated := metres_in(self._header.height_unit):
            return stated
        return Projection(self.grid.crs).metres_per_height if self.grid.crs else 1.0

    def block(self, rows: slice, cols: slice) -> NDArray[np.float32]:
        """The values in these rows and columns."""
        values = self._stored.fetch((slice(0, 1), rows, cols))[0]
        if values.dtype == bool:
            values = values.view(np.uint8)
        heights = as_heights(values, self._header.nodata)
        scale, offset = self._header.scale, self._header.offset
        if (scale, offset) != (1, 0):
            heights = as_heights(np.where(np.isnan(heights), np.nan, values * scale + offset))
        return heights

    def read(self, region: Region, out: NDArray[Any]) -> None:
        out[...] = self.block(region[1], region[2])

    def stamps(self, region: Region) -> Iterator[Stamp]:
        return self._stored.stamps(region)

    def fingerprint(self) -> dict[str, Any]:
        """Adds what attributes or files beside the raster may have said."""
        meaning = {name: getattr(self._header, name) for name in ("nodata", "scale", "offset")}
        return self._stored.fingerprint() | meaning | {"grid": asdict(self.grid)}

    def local_paths(self) -> list[str]:
        return self._stored.local_paths()

    def shared_through(self, folder: str) -> "Raster":
        """The same raster over a stored array that other processes can read."""
        return Raster(self._stored.shared_through(folder), self.grid, self._header)


def open_dem(
    source: SourceLike,
    *,
    transform: Sequence[float] | None = None,
    pixel_size: float | Sequence[float] | None = None,
    crs: Any = None,
    nodata: float | None = None,
) -> Raster:
    """Open a DEM, reading at most a sample. The options replace what it says about itself.

    Parameters
    ----------
    source
        A raster that GDAL reads; a folder, pattern, list or zip file of tiles on one grid; or one
        frame of anything that `open_frames` reads. Zarr and xarray inputs are placed by their grid
        mapping, by ``transform`` and ``crs`` attributes, or by coordinates.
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
        header = replace(header, transform=centred(dx, dy), crs=None, in_degrees=False)
    if transform is not None:
        header = replace(header, transform=transform, in_degrees=False)
    if crs is not None:
        if header.transform is None:
            raise InputError("A CRS cannot place a raster alone; give its transform as well.")
        header = replace(header, crs=crs)
    if nodata is not None:
        header = replace(header, nodata=as_number("nodata", nodata))
    raster = Raster(stored, _traceable_grid(stored, header), header)
    if header.transform is None and isinstance(stored, MapFile):
        unplaced = (
            f"{stored.location} has no transform, so lengths are in pixels; see --pixel-size."
        )
        raster.warnings = [*raster.warnings, unplaced]
    may_be_degrees = pixel_size is None and raster.grid.units == "map_unit" and not raster.grid.crs
    if may_be_degrees and (
        header.in_degrees or looks_like_degrees(raster.grid, partial(_typical_step, raster))
    ):
        raster.grid = grid_of(stored, replace(header, crs="EPSG:4326"))
        assumed = (
            f"{stored.location} has no CRS, and its coordinates are taken as degrees on WGS 84; "
            "if they are not, give --crs or --pixel-size."
        )
        raster.warnings = [*raster.warnings, assumed]
    raster.grid.ground_sides()  # It refuses what cannot be measured.
    if isinstance(stored, MapFile | Mosaic) and stored.is_8_bit and header.scale == 1:
        _check_is_no_picture(raster, stored.has_palette)
    return raster


def _check_is_no_picture(dem: Raster, has_palette: bool) -> None:
    """8 bits can hold the heights of low country, but more often hold a picture of them."""
    remedy = "give the DEM that it was made from"
    if has_palette:
        raise InputError(f"{dem.location} is a colour picture, not heights; {remedy}.")
    half = _SAMPLED_SIDE // 2
    middle = (slice(max(0, n // 2 - half), min(n, n // 2 + half)) for n in dem.grid.shape)
    block = dem.block(*middle)
    is_named, is_rough = "shade" in listing.name_of(dem.location).lower(), is_shading(block)
    if is_rough and (is_named or is_lit_from_a_corner(block)):
        raise InputError(
            f"{dem.location} is an 8-bit hillshade, not heights; {remedy}. If it does hold "
            "heights, convert it with 'gdal_translate -ot Float32'."
        )
    if is_named or is_rough:
        doubt = f"{dem.location} has 8 bits and looks like a hillshade; if so, {remedy}."
        dem.warnings = [*dem.warnings, doubt]


def _typical_step(dem: Raster) -> float:
    """The median change in height between neighbours that differ, along a few rows."""
    rows, cols = dem.grid.shape
    sampled = np.unique(np.linspace(0, rows - 2, _SAMPLED_ROWS, dtype=int)).tolist()
    steps = []
    for row in sampled:
        pair = dem.block(slice(row, row + 2), slice(0, cols)).astype(np.float64)
        steps += [np.diff(pair[0]), pair[1] - pair[0]]
    sizes = np.abs(np.concatenate(steps))
    return float(np.median(sizes[sizes > 0])) if (sizes > 0).any() else 0.0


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
        ours = _traceable_grid(stored, header)
        corners = np.array([(0, 0), dem.grid.shape[::-1]])
        if np.abs(dem.grid.to_pixels(ours.to_map(corners)) - corners).max() > SLACK:
            raise InputError(f"The {name} and the DEM lie in different places; {remedy}.")
    return Raster(stored, dem.grid, header)


def _traceable_grid(stored: Source, header: Header) -> Grid:
    grid = grid_of(stored, header)
    try:
        pixel_sides(grid.pixel_size)
    except ValueError as error:
        raise InputError(f"The transform of {stored.location} is unusable: {error}") from None
    return grid


def _open(source: Any, name: str) -> tuple[Source, Header]:
    if isinstance(source, Raster):
        grid, stored = source.grid, source._stored
        transform = None if grid.units == "pixel" else grid.transform
        return stored, replace(source._header, transform=transform, crs=grid.crs)
    if raster := open_raster(source):
        return raster, raster.header
    if is_instance(source, "xarray", "Dataset") and "frames" in source:
        mapping = source["frames"].attrs.get("grid_mapping")
        source = source.set_coords([mapping] if mapping in source else [])["frames"]
    if isinstance(source, np.ma.MaskedArray):
        source = np.ma.filled(source.astype(np.result_type(source.dtype, np.float32)), np.nan)
    stored, header = require_one_channel(open_stored(source)), Header()
    if len(stored.shape) != 3 or stored.shape[0] != 1:
        raise InputError(f"The {name} has shape {stored.shape}; give one band of rows and columns.")
    if is_instance(source, "xarray", "DataArray"):
        header = labelled_header(source)
    elif isinstance(stored, ZarrSource):
        header = zarr_header(stored.location)
    elif isinstance(source, zarr.Array):
        header = header_from(source.attrs, {})
    else:
        header = replace(_header_of(stored.description), height_unit=stored.attrs.get("units"))
    if header.nodata is None:
        header = replace(header, nodata=stored.invalid_value)
    said = stored.description
    known = marks() if header.nodata is None else marks(header.nodata)
    if (said.mask is not None and not said.mask_is_applied) or set(said.invalid) - set(known):
        stored = with_nan(interpreted(stored))
        header = replace(header, nodata=None, scale=1.0, offset=0.0)
    return stored, header


def _header_of(said: Description) -> Header:
    place, size = said.place or Place(), said.pixel_size
    transform = place.transform
    if transform is None and size and size.unit == "m":
        transform = centred(size.cols, size.rows)
    return Header(transform, place.crs, None, said.scale, said.offset, place.in_degrees)
