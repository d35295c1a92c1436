"""Tiles on one grid, read as one raster."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.georeferencing import grid_of
from gpuflow.io.projections import load_rasterio, metres_in
from gpuflow.io.readers.layout import brief
from gpuflow.io.readers.map_files import MapFile
from gpuflow.io.source import Region, Source, Stamp

# In cells. Headers round the size of a cell, and the error adds up over many tiles.
_SLACK = 0.05
_REMEDY = "leave one of them out, or join the tiles with gdalwarp"


class Mosaic(Source):
    """NaN where no tile has data. Where several have, the one nearest the first cell counts."""

    def __init__(self, location: str, tiles: Sequence[MapFile]) -> None:
        tiles = sorted(tiles, key=lambda tile: tile.location)
        corners, size = _places(tiles)
        corner = (corners * np.sign(size)).min(axis=0) * np.sign(size)
        starts = np.rint((corners - corner) / size).astype(np.int64)[:, ::-1]
        boxes = np.hstack([starts, starts + [tile.shape[1:] for tile in tiles]])
        order = np.lexsort(boxes.T[::-1])
        self._tiles, self._boxes = [tiles[at] for at in order], boxes[order]
        _refuse_doubles(self._tiles, self._boxes)
        self.location, self.shape = location, (1, *boxes[:, 2:].max(axis=0).tolist())
        self.dtype = np.result_type(*{tile.dtype for tile in tiles})
        self.chunks = self._tiles[0].chunks
        self.warnings = brief([text for tile in tiles for text in tile.warnings])
        self.is_8_bit = all(tile.is_8_bit for tile in tiles)
        self.has_palette = all(tile.has_palette for tile in tiles)
        (left, top), (dx, dy) = corner.tolist(), size.tolist()
        self.header = replace(
            self._tiles[0].header,
            transform=(dx, 0.0, left, 0.0, dy, top),
            height_unit=_height_unit(tiles),
        )
        self._unpacks = len({(tile.header.scale, tile.header.offset) for tile in tiles}) > 1
        if self._unpacks:
            self.header = replace(self.header, scale=1.0, offset=0.0)

    def read(self, region: Region, out: NDArray[Any]) -> None:
        """Fill `out` from the tiles under `region`."""
        out[...] = np.nan
        for tile, taken, placed in self._under(region):
            values = tile.fetch(taken)
            if self._unpacks:
                values = values * tile.header.scale + tile.header.offset
            np.copyto(out[placed], values, where=~np.isfinite(out[placed]))

    def stamps(self, region: Region) -> Iterator[Stamp]:
        """Those of the tiles under `region`."""
        return (stamp for tile, taken, _ in self._under(region) for stamp in tile.stamps(taken))

    def fingerprint(self) -> dict[str, Any]:
        """Adds which tile lies where."""
        layout = repr(([tile.location for tile in self._tiles], self._boxes.tolist()))
        return super().fingerprint() | {"tiles": hashlib.sha256(layout.encode()).hexdigest()[:32]}

    def local_paths(self) -> list[str]:
        """The files of every tile."""
        return [path for tile in self._tiles for path in tile.local_paths()]

    def _under(self, region: Region) -> Iterator[tuple[MapFile, Region, Region]]:
        """Each tile that `region` meets, the part of it, and where in the region that lies."""
        frames, rows, cols = region
        origin = np.array([rows.start, cols.start])
        first = np.maximum(self._boxes[:, :2], origin)
        stop = np.minimum(self._boxes[:, 2:], (rows.stop, cols.stop))
        for at in np.flatnonzero((first < stop).all(axis=1)):
            taken, placed = (
                (frames, *map(slice, (first[at] - zero).tolist(), (stop[at] - zero).tolist()))
                for zero in (self._boxes[at, :2], origin)
            )
            yield self._tiles[at], taken, placed


def _places(tiles: Sequence[MapFile]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The x and y of each tile's corner, and the size of a cell. Refuses tiles that do not fit."""
    for tile in tiles:
        if tile.header.transform is None:
            raise InputError(
                f"{tile.location} has no place on the map, so it cannot be one of several tiles; "
                "give one raster, or tiles that are georeferenced."
            )
    grids = [grid_of(tile, replace(tile.header, crs=None)) for tile in tiles]
    # The commonest kind is the measure, so that the message starts with the odd one.
    kinds = [(tile.header.crs, grid.pixel_size) for tile, grid in zip(tiles, grids, strict=True)]
    usual = kinds.index(Counter(kinds).most_common(1)[0][0])
    crs, size = kinds[usual][0], np.array(kinds[usual][1])
    for tile, grid in zip(tiles, grids, strict=True):
        shift = np.subtract(grid.corner, grids[usual].corner) / size
        if not _is_same_crs(tile.header.crs, crs):
            cause = "have different CRSs" if tile.header.crs and crs else "do not both have a CRS"
        elif np.abs((grid.pixel_size / size - 1) * grid.shape[::-1]).max() > _SLACK:
            sizes = (f"{dx:.8g} x {-dy:.8g}" for dx, dy in (grid.pixel_size, size))
            cause = f"have different cell sizes ({' and '.join(sizes)})"
        elif (misfit := np.abs(shift - np.rint(shift)).max()) > _SLACK:
            cause = f"are not aligned, by {misfit:.2f} of a cell"
        else:
            continue
        raise InputError(
            f"The tiles {tile.location} and {tiles[usual].location} {cause}; {_REMEDY}."
        )
    return np.array([grid.corner for grid in grids]), size


def _refuse_doubles(tiles: Sequence[MapFile], boxes: NDArray[np.int64]) -> None:
    """Such as a hillshade beside its DEM, or a merged raster among its tiles."""
    top, left, bottom, right = boxes.T.copy()
    sides = boxes[:, 2:] - boxes[:, :2]
    # A sliver at the edge may well lie within the rim of its neighbour.
    for at in np.flatnonzero((2 * sides >= np.quantile(sides, 0.5, axis=0, method="lower")).all(1)):
        around = (
            (top <= top[at]) & (left <= left[at]) & (bottom >= bottom[at]) & (right >= right[at])
        )
        around[at] = False
        if around.any():
            inner, outer = tiles[int(at)].location, tiles[int(around.argmax())].location
            raise InputError(
                f"{inner} and {outer} cover the same "
                "ground, so they are not tiles; give one file, or a pattern in quotes."
            )


@lru_cache
def _is_same_crs(first: str | None, second: str | None) -> bool:
    if first == second or first is None or second is None:
        return first == second
    one, other = map(load_rasterio("Reading tiles").CRS.from_wkt, (first, second))
    # A .prj file has other names and another order of axes for the same system.
    return bool(
        one == other or one.to_wkt(version="WKT1_ESRI") == other.to_wkt(version="WKT1_ESRI")
    )


def _height_unit(tiles: Sequence[MapFile]) -> str | None:
    stated = {size: tile for tile in tiles if (size := metres_in(tile.header.height_unit))}
    if len(stated) > 1:
        first, second, *_ = (f"{t.location} ({t.header.height_unit})" for t in stated.values())
        raise InputError(f"The tiles {first} and {second} have different units; convert one.")
    return next((tile.header.height_unit for tile in stated.values()), None)
