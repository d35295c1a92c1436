"""GeoJSON polygons that cross the antimeridian."""

import numpy as np
import pytest
from rasterio.crs import CRS

from gpuflow.io.exporters.geojson import Geometries
from gpuflow.io.grids import Grid


def signed_areas(*rings, crs=4326):
    """Of each ring of each part, in square degrees."""
    geometries = Geometries(Grid((1, 1), (0, 0), (0.1, -0.1), CRS.from_epsg(crs).to_wkt(), ""))
    shape = geometries.polygons([[geometries.positions(np.float64([*r, r[0]])) for r in rings]])
    parts = [shape["coordinates"]] if shape["type"] == "Polygon" else shape["coordinates"]
    areas = []
    for part in parts:
        assert all(ring[0] == ring[-1] and np.abs(ring).max() <= 180 for ring in part)
        areas.append([round(-np.trapezoid(*np.transpose(ring)[::-1]), 4) for ring in part])
    return sorted(areas)


def box(west, east, south, north):
    return [(west, south), (west, north), (east, north), (east, south)]


def test_holes_stay_in_their_part_or_are_cut_with_it():
    holes = box(179, 181, 1, 2), box(183, 184, 1, 3)
    assert signed_areas(box(178, 185, 0, 4), *holes) == [[7], [19, -2]]


def test_a_polygon_that_crosses_twice_has_three_parts():
    arms = [(178, 0), (182, 0), (182, 1), (179, 1), (179, 2), (183, 2), (183, 3), (178, 3)]
    assert signed_areas(arms) == [[2], [3], [5]]


@pytest.mark.parametrize("west", [178, 180, -180, -182])
def test_a_polygon_that_only_touches_it_is_whole(west):
    assert signed_areas(box(west, west + 2, 0, 1)) == [[2]]


@pytest.mark.parametrize("crs", [3031, 3995])
def test_a_polygon_round_a_pole_reaches_it(crs):
    turns = np.linspace(0.1, 0.1 + 2 * np.pi, 40, endpoint=False)
    one_degree = 108_655 * np.column_stack([np.cos(turns), np.sin(turns)])
    assert signed_areas(one_degree, crs=crs) == [[pytest.approx(360, rel=1e-3)]]
