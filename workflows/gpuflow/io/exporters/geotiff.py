"""Rasters as a GeoTIFF that any GIS opens, written a block at a time."""

from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from gpuflow.io.grids import Grid, load_rasterio
from gpuflow.io.result import values_of

if TYPE_CHECKING:
    import xarray as xr

_TILE = 512
_BLOCK = (2 * _TILE, 8 * _TILE)
# GDAL would otherwise keep up to a twentieth of the machine's memory.
_CACHE_BYTES = 64 << 20


def blocks(shape: tuple[int, int]) -> Iterator[tuple[slice, slice]]:
    """Rows and columns of a few million cells each, in whole tiles and whole chunks."""
    rows, cols = (
        [slice(start, min(start + size, length)) for start in range(0, length, size)]
        for length, size in zip(shape, _BLOCK, strict=True)
    )
    return product(rows, cols)


def common_dtype(*dtypes: DTypeLike) -> np.dtype[np.generic]:
    """The one that a file of such bands has."""
    return np.result_type(np.uint8, *dtypes)


def write_geotiff(
    path: Path, grid: Grid, bands: Mapping[str, "xr.DataArray"], nodata: int | None = None
) -> None:
    """Write named bands, each (y, x). `nodata` is for integers; that of floats is NaN."""
    rasterio = load_rasterio("Writing GeoTIFF")
    dtype = common_dtype(*(band.dtype for band in bands.values()))
    with (
        rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES),
        rasterio.open(
            path,
            "w",
            driver="GTiff",
            height=grid.shape[0],
            width=grid.shape[1],
            count=len(bands),
            dtype=dtype,
            crs=grid.crs,
            transform=rasterio.Affine(*grid.transform),
            nodata=np.nan if dtype.kind == "f" else nodata,
            tiled=True,
            blockxsize=_TILE,
            blockysize=_TILE,
            interleave="band",
            photometric="minisblack",
            compress="deflate",
            zlevel=1,
            # For float64 it would nearly double the time.
            predictor=3 if dtype == np.float32 else 1,
            num_threads="all_cpus",
            bigtiff="if_safer",
        ) as file,
    ):
        for number, (name, band) in enumerate(bands.items(), start=1):
            file.set_band_description(number, name)
            file.set_band_unit(number, band.attrs.get("units", ""))
            for rows, cols in blocks(grid.shape):
                values = values_of(band[rows, cols]).astype(dtype, copy=False)
                window = (rows.start, rows.stop), (cols.start, cols.stop)
                file.write(values[None], [number], window=window)
