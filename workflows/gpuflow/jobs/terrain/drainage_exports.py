"""Drainage for a GIS: GeoTIFF rasters, GeoJSON links, basins and outlets, and CSV tables."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import xarray as xr

from gpuflow.errors import InputError
from gpuflow.io.exporters.geojson import write_features
from gpuflow.io.exporters.geotiff import common_dtype, write_geotiff
from gpuflow.io.exporters.tables import write_table
from gpuflow.io.exporters.target import Target
from gpuflow.io.grids import Grid
from gpuflow.jobs.terrain.drainage_features import (
    basin_features,
    link_features,
    outlet_features,
    table_of,
)
from gpuflow.jobs.terrain.exports import chosen_kind

_OUTSIDE = 255
# What each raster of integers holds where it has nothing to say.
_NODATA = {"channel": 0, "order": 0, "basin": 0, "link_id": -1, "receiver": _OUTSIDE}
_LAYERS = {"links": "link", "basins": "basin", "outlets": "outlet"}


def export_drainage(
    result: xr.Dataset,
    target: Target,
    arrays: Sequence[str] | None = None,
    format: str | None = None,
) -> None:
    """Write one file, or a folder with every raster, layer and table.

    `arrays` chooses the bands of a GeoTIFF, the layer of a GeoJSON or CSV file (``link``,
    ``basin`` or ``outlet``), or the files of a folder. Without it, a file that is named after a
    raster or layer holds that, and any other holds ``area`` or the links. `format` keeps only a
    folder's files of one kind.
    """
    kind = chosen_kind(result, target, format)
    asked = [arrays] if isinstance(arrays, str) else arrays or ()
    names = list(dict.fromkeys(_LAYERS.get(name, name) for name in asked))
    offered = _offered(result)
    kinds = [kind] if kind else list(offered)
    choices = list(dict.fromkeys(name for each in kinds for name in offered[each]))
    if target.suffix and not names:
        stem = _LAYERS.get(target.path.stem.lower(), target.path.stem.lower())
        names = [stem if stem in choices or stem in _LAYERS.values() else choices[0]]
    for name in names:
        if name == "outlet" and "outlet" not in result.dims:
            raise InputError("This result has no outlets; run drainage with --outlets.")
        if name not in choices:
            raise InputError(
                f"There is no {name!r} to export{f' as {kind}' if kind else ''}; "
                f"choose from {', '.join(choices)} with --array."
            )

    if not target.suffix:
        writers = {
            f"{name}{'' if each == 'tif' else 's'}.{each}": partial(_write, each, name)
            for each in kinds
            for name in offered[each]
            if name in (names or choices)
        }
        target.write(result, writers)
    elif kind == "tif":
        _write_rasters(result, names, target.file())
    elif len(names) > 1:
        raise InputError(f"{target.path} holds one layer; give one --array, or a folder.")
    else:
        _write(kinds[0], names[0], result, target.file())


def _offered(result: xr.Dataset) -> dict[str, list[str]]:
    """What each kind of file can hold, its default first."""
    rasters = [str(name) for name, array in result.data_vars.items() if "x" in array.dims]
    outlets = ["outlet"] if "outlet" in result.dims else []
    return {
        "tif": sorted(rasters, key=lambda name: name != "area"),
        "geojson": ["link", "basin", *outlets],
        "csv": ["link", *outlets],
    }


def _write(kind: str, name: str, result: xr.Dataset, path: Path) -> None:
    if kind == "tif":
        _write_rasters(result, [name], path)
    elif kind == "csv":
        write_table(path, table_of(result, name))
    elif name == "outlet":
        write_features(path, outlet_features(result))
    else:
        features = link_features if name == "link" else basin_features
        write_features(path, features(result, scratch=path.parent))


def _write_rasters(result: xr.Dataset, names: Sequence[str], path: Path) -> None:
    """A file has one nodata value. Bands that disagree on it get it where cells are outside."""
    bands = {name: result[name] for name in names}
    own = {_NODATA.get(name) for name in names}
    if len(own) == 1:
        nodata = own.pop()
    else:
        dtype = common_dtype(*(band.dtype for band in bands.values()))
        nodata = {"u": _OUTSIDE, "i": -1}.get(dtype.kind)
        blank = np.array(np.nan if nodata is None else nodata, dtype)
        for name in bands.keys() & _NODATA.keys():
            bands[name] = bands[name].astype(dtype).where(result["receiver"] != _OUTSIDE, blank)
    write_geotiff(path, Grid.of_result(result), bands, nodata)
