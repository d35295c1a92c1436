"""Streamlines and hillslopes for a GIS: GeoTIFF rasters, GeoJSON lines and CSV tables."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.exporters.geojson import Feature, Geometries, write_features
from gpuflow.io.exporters.geotiff import write_geotiff
from gpuflow.io.exporters.tables import write_table
from gpuflow.io.exporters.target import Target
from gpuflow.io.grids import Grid
from gpuflow.io.result import flag_names
from gpuflow.jobs.terrain.results import streamline_paths, streamline_summary, whole_lengths

_FORMATS = {".tif": "tif", ".tiff": "tif", ".geojson": "geojson", ".json": "geojson", ".csv": "csv"}
_MAIN_RASTER = {"streamlines": "sca", "hillslopes": "hillslope_length"}
# A table is made in memory, and no spreadsheet or GIS opens a longer one anyway.
_MOST_ROWS = 20_000_000


def export_streamlines(
    result: xr.Dataset,
    target: Target,
    arrays: Sequence[str] | None = None,
    format: str | None = None,
) -> None:
    """Write one file, or a folder with every raster, the kept lines and the tables.

    `arrays` chooses rasters: the bands of a GeoTIFF, or the only files of a folder. `format`
    keeps only a folder's files of one kind.
    """
    rasters = [str(name) for name, array in result.data_vars.items() if "x" in array.dims]
    arrays = [arrays] if isinstance(arrays, str) else arrays
    if unknown := [name for name in arrays or () if name not in rasters]:
        raise InputError(f"There is no raster {unknown[0]!r}; choose from {', '.join(rasters)}.")
    kind = chosen_kind(result, target, format)
    if arrays and kind not in (None, "tif"):
        raise InputError("arrays chooses rasters, which only GeoTIFF holds; leave it out.")

    if not target.suffix:
        writers = _folder_writers(result, arrays or rasters, "tif" if arrays else kind)
        files = {name: target.file(name) for name in writers}
        for name, path in files.items():
            writers[name](path)
    elif kind == "tif":
        bands = _bands(result, arrays or [_MAIN_RASTER[result.attrs["workflow"]]])
        _write_geotiff(result, bands, target.file())
    elif kind == "geojson":
        _write_geojson(result, target.file())
    elif _has_lines(result):
        _write_lines_table(result, target.file())
    else:
        _write_cells_table(result, target.file())


def _has_lines(result: xr.Dataset) -> bool:
    return bool(result.attrs["workflow"] == "streamlines")


def chosen_kind(result: xr.Dataset, target: Target, format: str | None) -> str | None:
    """The kind of file that the target's suffix or else `format` asks for, if either does."""
    has_shapes = result.attrs["workflow"] != "hillslopes"
    offered = {s: kind for s, kind in _FORMATS.items() if kind != "geojson" or has_shapes}
    if target.suffix:
        if target.suffix not in offered:
            raise target.unknown_format(*offered, "")
        return offered[target.suffix]
    if not format:
        return None
    suffix = "." + format.lower().lstrip(".")
    if suffix not in offered:
        names = ", ".join(dict.fromkeys(offered.values()))
        raise InputError(f"This result cannot be exported as {format}; choose from {names}.")
    return offered[suffix]


def _folder_writers(
    result: xr.Dataset, rasters: Sequence[str], kind: str | None
) -> dict[str, Callable[[Path], None]]:
    """By file name. What cannot be written is left out, unless its `kind` was asked for."""
    writers: dict[str, Callable[[Path], None]] = {
        f"{name}.tif": partial(_write_geotiff, result, {name: band})
        for name, band in _bands(result, rasters).items()
    }
    if "path_deltas" in result or kind == "geojson":
        writers["lines.geojson"] = partial(_write_geojson, result)
    if _has_lines(result):
        summary = streamline_summary(result).reset_index()
        writers["summary.csv"] = partial(write_table, frame=summary)
        if kind == "csv" or result["length"].size <= _MOST_ROWS:
            writers["lines.csv"] = partial(_write_lines_table, result)
    elif kind == "csv":
        writers["cells.csv"] = partial(_write_cells_table, result)
    return {name: write for name, write in writers.items() if name.endswith(kind or "")}


def _bands(result: xr.Dataset, names: Sequence[str]) -> dict[str, xr.DataArray]:
    bands: dict[str, xr.DataArray] = {}
    for name in names:
        if "direction" in result[name].dims:
            bands |= {f"{name}_{band.direction.item()}": band for band in result[name]}
        else:
            bands[name] = whole_lengths(result, name)
    return bands


def _write_geotiff(result: xr.Dataset, bands: dict[str, xr.DataArray], path: Path) -> None:
    write_geotiff(path, Grid.of_result(result), bands)


def _write_geojson(result: xr.Dataset, path: Path) -> None:
    write_features(path, _features(result))


def _features(result: xr.Dataset) -> Iterator[Feature]:
    geometries = Geometries(Grid.of_result(result))
    for direction in result["direction"].to_numpy().tolist():
        paths, kept = streamline_paths(result, direction), result["path_seed"].to_numpy()
        table = _lines_table(result.sel(direction=[direction]).isel(seed=kept), kept)
        rows = table[["direction", "seed", "length", "steps", "status"]].itertuples(index=False)
        for row, points in zip(rows, paths, strict=True):
            is_bad = row.status == "bad_seed"
            yield row._asdict(), None if is_bad else geometries.line(geometries.positions(points))


def _lines_table(result: xr.Dataset, seeds: NDArray[np.int64]) -> pd.DataFrame:
    directions = result["direction"].to_numpy().tolist()
    start = np.tile(result["seeds"].to_numpy(), (len(directions), 1))
    end = result["end"].to_numpy().reshape(-1, 2)
    return pd.DataFrame(
        {
            "direction": np.repeat(np.array(directions, object), len(seeds)),
            "seed": np.tile(seeds, len(directions)),
            "x": start[:, 0],
            "y": start[:, 1],
            "end_x": end[:, 0],
            "end_y": end[:, 1],
            "length": result["length"].to_numpy().ravel(),
            "steps": result["steps"].to_numpy().ravel(),
            "status": flag_names(result["status"]).ravel(),
        }
    )


def _write_lines_table(result: xr.Dataset, path: Path) -> None:
    _require_short(result["length"].size)
    write_table(path, _lines_table(result, np.arange(result.sizes["seed"])))


def _write_cells_table(result: xr.Dataset, path: Path) -> None:
    _require_short(result["status"].size)
    status = flag_names(result["status"])
    rows, cols = np.nonzero(status != "outside")
    table = {"x": result["x"].to_numpy()[cols], "y": result["y"].to_numpy()[rows]}
    for name in ("hillslope_length", "distance_to_channel", "distance_to_divide"):
        table[name] = result[name].to_numpy()[rows, cols]
    write_table(path, pd.DataFrame(table | {"status": status[rows, cols]}))


def _require_short(n_rows: int) -> None:
    if n_rows > _MOST_ROWS:
        raise InputError(
            f"A CSV file takes at most {_MOST_ROWS:,} rows here, not {n_rows:,}; export the "
            "rasters as GeoTIFF, or read the result with xarray."
        )
