"""Points, lines and polygons as GeoJSON, after RFC 7946."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gpuflow.io.exporters.antimeridian import Points, crosses, cut_line, cut_polygon
from gpuflow.io.grids import Grid, load_rasterio
from gpuflow.io.projections import Projection

Geometry: TypeAlias = dict[str, Any]
Feature: TypeAlias = tuple[Mapping[str, Any], Geometry | None]

_WORLD = "EPSG:4326"
# Of degrees: about a millimetre, and finer for cells of less than a metre.
_DECIMALS = 8
_POINTS_PER_TRANSFORM = 1 << 18


def write_features(path: Path, features: Iterable[Feature]) -> None:
    """Write the properties and geometry of each, as they come."""
    encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
    with path.open("w", encoding="utf-8") as file:
        file.write('{"type":"FeatureCollection","features":[')
        for number, (properties, geometry) in enumerate(features):
            text = encode({"type": "Feature", "properties": properties, "geometry": geometry})
            file.write(f"{',' if number else ''}\n{text}")
        file.write("\n]}\n")


class Geometries:
    """Makes geometries from `positions`.

    Those are longitude and latitude if the grid lies on the Earth, and otherwise its x and y.
    """

    def __init__(self, grid: Grid) -> None:
        self._crs = grid.crs if grid.crs and _is_on_earth(Projection(grid.crs)) else None
        if self._crs:
            self._warp = load_rasterio("Writing GeoJSON").warp
            metres = grid.ground_sides()[grid.shape[0] // 2].min()
            self._decimals = _DECIMALS + max(0, -round(np.log10(metres)))
        else:
            self._decimals = 4 - int(np.floor(np.log10(min(grid.pixel_sides))))

    def positions(self, points: Points) -> Points:
        """From ``(n, 2)`` map x and y. A call is slow, so give many at once."""
        found = np.array(points)
        if self._crs:
            for start in range(0, len(found), _POINTS_PER_TRANSFORM):
                some = found[start : start + _POINTS_PER_TRANSFORM]
                some.T[:] = self._warp.transform(self._crs, _WORLD, *some.T.tolist())
            is_beyond = np.abs(found[:, 0]) > 180
            found[is_beyond, 0] = (found[is_beyond, 0] + 180) % 360 - 180
        return found.round(self._decimals)

    def point(self, position: Points) -> Geometry:
        """A Point."""
        return {"type": "Point", "coordinates": position.tolist()}

    def line(self, positions: Points) -> Geometry:
        """A LineString, or its parts on each side of the antimeridian."""
        # A line string needs two positions, even if it has no length.
        line = positions if len(positions) > 1 else positions[[0, 0]]
        if not (self._crs and crosses(line)):
            return {"type": "LineString", "coordinates": line.tolist()}
        parts = [part.round(self._decimals).tolist() for part in cut_line(line)]
        return {"type": "MultiLineString", "coordinates": parts}

    def polygons(self, parts: Sequence[Sequence[Points]]) -> Geometry:
        """A Polygon or MultiPolygon. Each part is a shell and its holes, all closed."""
        polygons = [
            [_turned(ring, is_shell=not number).tolist() for number, ring in enumerate(rings)]
            for part in parts
            for rings in self._pieces(part)
        ]
        if len(polygons) == 1:
            return {"type": "Polygon", "coordinates": polygons[0]}
        return {"type": "MultiPolygon", "coordinates": polygons}

    def _pieces(self, rings: Sequence[Points]) -> Sequence[Sequence[Points]]:
        if not (self._crs and crosses(rings[0])):
            return [rings]
        pieces = cut_polygon(rings, 10.0**-self._decimals)
        return [[ring.round(self._decimals) for ring in piece] for piece in pieces]


def _is_on_earth(projection: Projection) -> bool:
    return (projection.is_projected or projection.is_geographic) and projection.is_on_earth


def _turned(ring: Points, is_shell: bool) -> Points:
    """Shells run anticlockwise, and holes clockwise."""
    x, y = (ring - ring[0]).T
    is_anticlockwise = x[:-1] @ y[1:] > x[1:] @ y[:-1]
    return ring if is_anticlockwise == is_shell else ring[::-1]
