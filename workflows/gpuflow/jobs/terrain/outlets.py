"""A user's outlets: a table, GeoJSON points, or an array."""

import json
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.grids import Grid, load_rasterio
from gpuflow.io.tables import column_names, read_table
from gpuflow.io.text import read_text

_MOST_BYTES = 256 << 20
_LONGITUDE_LATITUDE = "OGC:CRS84"
_MAP_COLUMNS = (("x", "y"), ("easting", "northing"), ("east", "north"), ("point_x", "point_y"))
_GLOBE_COLUMNS = (("longitude", "latitude"), ("lon", "lat"), ("long", "lat"), ("lng", "lat"))


def open_outlets(outlets: Any, grid: Grid) -> NDArray[np.float64]:
    """``(n, 2)`` columns and rows on `grid`."""
    if not isinstance(outlets, str | os.PathLike):
        try:
            points = np.atleast_2d(np.array(outlets, np.float64))
        except (TypeError, ValueError):
            raise InputError("outlets must be a file, or pairs of numbers, x and y.") from None
        if points.ndim != 2 or points.shape[1] != 2:
            raise InputError(f"The outlets have shape {points.shape}; give (n, 2) map x and y.")
        return grid.to_pixels(points)
    path = os.fspath(outlets)
    if path.lower().endswith((".shp", ".gpkg", ".kml", ".kmz")):
        raise InputError(f"{path} is not read; save its points as GeoJSON, or as CSV with x and y.")
    is_json = path.lower().endswith((".geojson", ".json"))
    return grid.to_pixels(_from_geojson(path, grid) if is_json else _from_table(path, grid))


def _from_table(path: str, grid: Grid) -> NDArray[np.float64]:
    names = set(column_names(path, ("x", "y")) or ())
    columns = next((c for c in (*_MAP_COLUMNS, *_GLOBE_COLUMNS) if names >= set(c)), ("x", "y"))
    points = read_table(path, columns).to_numpy()
    return _onto(grid, points, _LONGITUDE_LATITUDE, path) if columns in _GLOBE_COLUMNS else points


def _from_geojson(path: str, grid: Grid) -> NDArray[np.float64]:
    text = read_text(path, limit=_MOST_BYTES)
    try:
        content = json.loads(text)
        points = np.array([point[:2] for point in _points_in(content, path)], np.float64)
        points = points.reshape(len(points), 2)
        crs = content.get("crs") and content["crs"]["properties"]["name"]
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError(f"{path} is not valid GeoJSON; save the points again.") from None
    if not len(points):
        raise InputError(f"{path} has no points; give at least one outlet.")
    if crs and grid.crs:
        return _onto(grid, points, crs, path)
    # The standard has longitude and latitude, but many programs write map coordinates.
    if grid.crs and (np.abs(points) <= (360, 90)).all():
        on_globe = _onto(grid, points, _LONGITUDE_LATITUDE, path)
        return max(on_globe, points, key=lambda reading: _count_on(grid, reading))
    return points


def _points_in(content: Any, path: str) -> list[Any]:
    match content and content["type"]:
        case "FeatureCollection":
            return [point for part in content["features"] for point in _points_in(part, path)]
        case "Feature":
            return _points_in(content["geometry"], path)
        case "MultiPoint":
            return list(content["coordinates"])
        case "Point":
            return [content["coordinates"]]
        case None:
            raise InputError(f"{path} has a feature with no place; delete it or give it one.")
        case other:
            raise InputError(f"{path} holds a {str(other)[:40]}; give points only.")


def _onto(grid: Grid, points: NDArray[np.float64], crs: str, path: str) -> NDArray[np.float64]:
    if not grid.crs:
        raise InputError(
            f"{path} has longitudes and latitudes, but the DEM has no CRS; "
            "give --crs, or the outlets' x and y."
        )
    rasterio = load_rasterio("Placing outlets")
    try:
        with rasterio.Env():
            moved = np.column_stack(rasterio.warp.transform(crs, grid.crs, *points.T))
    except Exception as error:  # GDAL's errors have no public base.
        raise InputError(
            f"The points of {path} cannot be put on the DEM ({error}); give them in its CRS."
        ) from None
    if grid.units.startswith("degree"):  # A DEM's longitudes may run from 0 to 360.
        middle = grid.corner[0] + grid.shape[1] * grid.pixel_size[0] / 2
        moved[:, 0] += 360 * np.rint((middle - moved[:, 0]) / 360)
    return moved


def _count_on(grid: Grid, points: NDArray[np.float64]) -> int:
    cells = grid.to_pixels(points) + 0.5
    return int(((cells >= 0) & (cells <= grid.shape[::-1])).all(axis=1).sum())
