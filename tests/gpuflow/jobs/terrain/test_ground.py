"""Cell sides and heights in metres on the ground."""

import shlex

import numpy as np
import pytest
import rasterio
import xarray as xr

import gpuflow
from gpuflow.io.grids import Grid
from gpuflow.jobs.terrain.inputs import open_dem
from tests.gpuflow.jobs.terrain.terrain import write_geotiff

HEIGHTS = np.add.outer(np.arange(5.0), 2 * np.arange(6.0))
SECOND = 1 / 3600


def placed(crs, cell, x, y, heights=HEIGHTS):
    """The first cell is centred on x, y."""
    return open_dem(heights, transform=(cell, 0, x - cell / 2, 0, -cell, y + cell / 2), crs=crs)


@pytest.mark.parametrize(("latitude", "area"), [(0, 949.774), (-45, 676.110), (60, 479.692)])
def test_the_area_of_an_arc_second(latitude, area):
    dem = placed("EPSG:4326", SECOND, 8, latitude)
    assert dem.grid.ground_sides()[0].prod() == pytest.approx(area, abs=1e-3)
    assert (dem.grid.units, dem.grid.ground_units, list(dem.warnings)) == ("degree", "m", [])


def test_the_cells_of_a_globe_add_up_to_it():
    grid = placed("EPSG:4326", 1, 0, 90, np.zeros((181, 360))).grid
    assert 360 * grid.ground_sides().prod(axis=1).sum() == pytest.approx(5.100656e14, rel=1e-4)


@pytest.mark.parametrize(
    ("crs", "cell", "x", "y", "sides"),
    [
        ("EPSG:3857", 10, 1e6, 8_399_737.89, (5.0126, 5.0042)),  # 60 degrees north
        ("EPSG:3857", 10, 20_037_500, 0, (10, 9.9331)),  # across the date line
        ("EPSG:3413", 10, 0, 0, (10.311, 10.311)),  # the pole, where the scale is 0.96986
        ("EPSG:6933", 10, 0, 0, (11.537, 8.6675)),  # equal-area, true at 30 degrees
        ("EPSG:4807", 0.01, 2, 0, (1001.89, 995.08)),  # grads on Clarke 1880
        ("IAU_2015:49900", 1, 10, 60, (29_637.3, 59_274.7)),  # Mars
        ("+proj=eqc +R=1737400", 10, 0, 1737400 * np.pi / 3, (5, 10)),  # the Moon
        ("EPSG:2227+6360", 10, 6e6, 2e6, (3.048006, 3.048006)),
        ('LOCAL_CS["mine",UNIT["foot",0.3048]]', 10, 0, 0, (3.048, 3.048)),
    ],
)
def test_sides_on_the_ground(crs, cell, x, y, sides):
    assert placed(crs, cell, x, y).grid.ground_sides()[0] == pytest.approx(sides, rel=1e-4)


@pytest.mark.parametrize(
    ("crs", "x", "y"),
    [
        ("EPSG:32610", 2e5, 4e6),
        ("EPSG:27700", 4e5, 3e5),
        ("EPSG:2056", 2.6e6, 1.2e6),
        ("EPSG:5070", 0, 1.6e6),
        ("EPSG:3035", 2.8e6, 2e6),
        ("EPSG:31467", 3.5e6, 5.5e6),
        ("+proj=utm +zone=32 +ellps=intl +towgs84=-87,-98,-121", 5e5, 5e6),
        (None, 5e5, 4e6),
    ],
)
def test_a_true_map_keeps_its_sides(crs, x, y):
    assert placed(crs, 1, x, y).grid.ground_sides().tolist() == [[1, 1]] * 5


def test_a_result_has_the_same_ground():
    grid = placed("EPSG:4326", 1, 8, 60).grid
    coords = {each.name: (each.dims, each.values, each.attrs) for each in grid.coordinates()}
    sides = Grid.of_result(xr.Dataset(coords=coords)).ground_sides()
    assert sides[[0, -1], 0] == pytest.approx([55_800, 62_393], abs=1)


@pytest.mark.parametrize(
    ("crs", "cell", "x", "y"), [("ESRI:54008", 500, 8e6, 5e6), ("EPSG:3413", 5e5, 0, 0)]
)
def test_a_distorted_map_is_refused_with_a_command(crs, cell, x, y):
    with pytest.raises(gpuflow.InputError, match="distorts") as refusal:
        placed(crs, cell, x, y)
    command = shlex.split(str(refusal.value).partition("with: ")[2])
    assert command[:2] == ["gdalwarp", "-t_srs"]
    assert rasterio.CRS.from_user_input(command[2])


def test_a_place_that_the_crs_does_not_have():
    with pytest.raises(gpuflow.InputError, match="beyond the pole"):
        placed("EPSG:4326", 10, 5e5, 4e6)
    with pytest.raises(gpuflow.InputError, match="where its projection is defined"):
        placed("EPSG:32610", 10, 5e9, 4e6)


@pytest.mark.parametrize(
    ("cell", "x", "y", "relief", "in_degrees"),
    [
        (SECOND, 8, 60, 1, True),
        (3 * SECOND, 0, 0, 0, True),
        (0.0001, -121, 36, 1, True),
        (0.25, 100, 30, 50, True),
        (0.001, 0, 0, 1, False),
        (0.001, 2, 1, 1, False),
        (0.001, 12, 20, 0.001, False),
        (0.0001, 5e5, 4e6, 1, False),
        (1, 8, 60, 100, False),
    ],
)
def test_degrees_without_a_crs(cell, x, y, relief, in_degrees):
    dem = placed(None, cell, x, y, HEIGHTS * relief)
    assert dem.grid.ground_units == ("m" if in_degrees else "map_unit")
    assert ["degrees" in text for text in dem.warnings] == ([True] if in_degrees else [])


def test_longitudes_and_latitudes_are_degrees():
    dem = open_dem(xr.DataArray(HEIGHTS[:2, :3], {"lat": [1, 0], "lon": [3, 4, 5]}))
    assert dem.grid.ground_sides()[1] == pytest.approx([111_319.5, 110_574.3])
    assert "degrees" in dem.warnings[0]


def test_a_crs_alone_completes_a_file(tmp_path):
    path = write_geotiff(tmp_path / "dem.tif", HEIGHTS, (SECOND, 0, 8, 0, -SECOND, 60), None)
    dem = open_dem(path, crs="EPSG:4258")
    assert (dem.grid.ground_units, list(dem.warnings)) == ("m", [])


@pytest.mark.parametrize(
    ("crs", "unit", "metres"),
    [
        ("EPSG:32610", None, 1),
        ("EPSG:32610", "ft", 0.3048),
        ("EPSG:32610", "Centimeters", 0.01),
        ("EPSG:26910+6360", None, 1200 / 3937),
        ("EPSG:2227", None, 1200 / 3937),
        ("EPSG:2227", "metre", 1),
        ("EPSG:2227+5703", None, 1),
    ],
)
def test_the_unit_of_heights(tmp_path, crs, unit, metres):
    with rasterio.open(write_geotiff(tmp_path / "dem.tif", HEIGHTS, crs=crs), "r+") as file:
        if unit:
            file.units = [unit]
    dem = open_dem(tmp_path / "dem.tif")
    assert dem.metres_per_height == pytest.approx(metres, rel=1e-9)
    assert open_dem(dem).metres_per_height == dem.metres_per_height
