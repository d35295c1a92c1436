"""The links, basins and outlets of a drainage result, as tables and as GeoJSON features.

A link or a basin may cross any number of blocks. So each block's cells go to disk, and come back
in batches of whole links or basins.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from gpuflow.io.exporters.geojson import Feature, Geometries
from gpuflow.io.exporters.geotiff import blocks
from gpuflow.io.grids import Grid
from gpuflow.io.result import values_of
from gpukernels.drainage.outlines import block_edges, trace_outlines

_RECORDS_PER_BATCH = 1 << 19
_CHANNEL_CELL = np.dtype([("label", "i4"), ("area", "f8"), ("col", "i4"), ("row", "i4")])
_COLUMNS = {
    "link": ("to", "order", "length", "drop", "area", "basin", "x", "y"),
    "outlet": ("x", "y", "moved", "area"),
}


def table_of(result: xr.Dataset, dim: str) -> pd.DataFrame:
    """The arrays along ``link`` or ``outlet``, after the rows' own numbers."""
    names = [f"{dim}_{column}" for column in _COLUMNS[dim]]
    columns = {name: values_of(result[name]) for name in (dim, *names)}
    return pd.DataFrame(columns, copy=False)


def link_features(result: xr.Dataset, scratch: Path) -> Iterator[Feature]:
    """Through the centres of each link's cells, and on to the first of the next link."""
    grid, table = Grid.of_result(result), table_of(result, "link")
    geometries = Geometries(grid)
    for cells in _in_batches(_channel_cells(result), len(table), scratch):
        cells = cells[np.lexsort((cells["area"], cells["label"]))]  # Area grows downstream.
        links = table.iloc[cells["label"][0] : cells["label"][-1] + 1]
        points = grid.to_map(np.column_stack([cells["col"], cells["row"]]))
        to, ends = links["link_to"].to_numpy(), np.searchsorted(cells["label"], links.link, "right")
        heads = np.column_stack([table[name].to_numpy()[to] for name in ("link_x", "link_y")])
        points = geometries.positions(np.insert(points, ends[to >= 0], heads[to >= 0], axis=0))
        bounds = pairwise([0, *(ends + np.cumsum(to >= 0)).tolist()])
        for row, (start, stop) in zip(links.itertuples(index=False), bounds, strict=True):
            yield row._asdict(), geometries.line(points[start:stop])


def basin_features(result: xr.Dataset, scratch: Path) -> Iterator[Feature]:
    """Along the sides of each basin's cells, with their area on the ground."""
    grid = Grid.of_result(result)
    geometries, cell_areas = Geometries(grid), grid.ground_sides().prod(axis=1)
    n_labels = result.sizes.get("outlet", result.attrs["summary"]["basins"]) + 1
    for edges in _in_batches(_basin_edges(result["basin"]), n_labels, scratch):
        found = trace_outlines(edges, grid.shape[1], cell_areas)
        points = geometries.positions(grid.to_map(found.corners - 0.5))
        labels, firsts = np.unique(found.labels, return_index=True)
        areas = np.add.reduceat(found.areas, firsts).tolist()
        spans = pairwise([*firsts.tolist(), len(found.labels)])
        for label, area, span in zip(labels.tolist(), areas, spans, strict=True):
            parts: list[list[NDArray[np.float64]]] = []
            for ring in range(*span):
                if found.is_shell[ring]:
                    parts.append([])
                parts[-1].append(points[found.bounds[ring] : found.bounds[ring + 1]])
            yield {"basin": label, "area": area}, geometries.polygons(parts)


def outlet_features(result: xr.Dataset) -> Iterator[Feature]:
    """On their channels. One that found none has no geometry."""
    geometries, table = Geometries(Grid.of_result(result)), table_of(result, "outlet")
    points = table[["outlet_x", "outlet_y"]].dropna()
    places = dict(zip(points.index, geometries.positions(points.to_numpy()), strict=True))
    for index, row in enumerate(table.itertuples(index=False)):
        properties = {
            key: None if np.isnan(value) else value for key, value in row._asdict().items()
        }
        yield properties, geometries.point(places[index]) if index in places else None


def _channel_cells(result: xr.Dataset) -> Iterator[NDArray[Any]]:
    for rows, cols in blocks(Grid.of_result(result).shape):
        links = values_of(result["link_id"][rows, cols])
        at = np.divmod(np.flatnonzero(links >= 0), links.shape[1])
        if at[0].size:
            cells = np.empty(at[0].size, _CHANNEL_CELL)
            cells["label"], cells["area"] = links[at], values_of(result["area"][rows, cols])[at]
            cells["row"], cells["col"] = at[0] + rows.start, at[1] + cols.start
            yield cells


def _basin_edges(basin: xr.DataArray) -> Iterator[NDArray[Any]]:
    n_rows, n_cols = basin.shape
    # The row above a block and the column before it are kept, to spare reading their chunks again.
    above, before = np.zeros(n_cols + 2, basin.dtype), np.zeros(0, basin.dtype)
    for rows, cols in blocks((n_rows, n_cols)):
        padding = (1, int(rows.stop == n_rows)), (1, int(cols.stop == n_cols))
        labels = np.pad(values_of(basin[rows, cols]), padding)
        span = slice(cols.start + 1, cols.start + labels.shape[1])
        labels[0, 1:], labels[:, 0] = above[span], before if cols.start else 0
        above[span], before = labels[-1, 1:], labels[:, -1].copy()
        yield block_edges(labels, rows.start, cols.start, n_cols)


def _in_batches(
    pieces: Iterable[NDArray[Any]], n_labels: int, scratch: Path
) -> Iterator[NDArray[Any]]:
    """The records of `pieces` again, by rising ``label``, with each label's in one batch."""
    with TemporaryDirectory(dir=scratch) as folder:
        counts, files = np.zeros(n_labels, np.int64), []
        for number, records in enumerate(pieces):
            np.add.at(counts, records["label"], 1)
            files.append(Path(folder, f"{number}.npy"))
            np.save(files[-1], records[np.argsort(records["label"])])
        labels = np.flatnonzero(counts)
        batches = (np.cumsum(counts) - counts)[labels] // _RECORDS_PER_BATCH
        limits = np.append(labels[np.unique(batches, return_index=True)[1]], n_labels)
        cuts = [np.searchsorted(np.load(file)["label"], limits) for file in files]
        for batch in range(len(limits) - 1):
            yield np.concatenate(
                [
                    np.array(np.load(file, mmap_mode="r")[cut[batch] : cut[batch + 1]])
                    for file, cut in zip(files, cuts, strict=True)
                ]
            )
