"""The drainage job: files in, the ground's units, outlets, and what it tells the user."""

import json
from contextlib import chdir

import numpy as np
import pytest
import rasterio
import rasterio.warp

import gpuflow
from gpukernels.drainage import drain
from tests.gpukernels.drainage.reference import random_dem

HERE = {"workers": 0, "device": "cpu", "quiet": True}
ROW, COL = np.mgrid[:41, :60]
VALLEY = (100 + 2 * abs(ROW - 20) - 0.2 * COL).astype("f4")
UTM = {"crs": "EPSG:32610", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)}
# The centres of columns 30 and 59 of the valley's axis.
GAUGES = [(500_305.0, 3_999_795.0), (500_595.0, 3_999_795.0)]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path):
    with chdir(tmp_path):
        yield


def write(heights, **place):
    rows, cols = heights.shape
    with rasterio.open(
        "dem.tif", "w", "GTiff", cols, rows, 1, dtype="float32", **UTM | place
    ) as file:
        file.write(heights, 1)
    return "dem.tif"


def run(source, out="out", **options):
    return gpuflow.measure_drainage(source, out, **{"channel_area": 5000, **HERE, **options}).load()


def test_stages_on_a_cluster_give_what_the_kernels_do_in_one_piece(threaded_cluster):
    dem = random_dem(5, (40, 50))
    options = {"channel_area": 8, "breach": 2}
    whole = drain(dem, **options, device="cpu")
    with threaded_cluster(2) as client:
        result = gpuflow.measure_drainage(
            dem, "out", tile_size=26, client=client, device="cpu", quiet=True, **options
        )
    for name, values in (vars(whole) | whole.links).items():
        if isinstance(values, np.ndarray) and name != "link_cell":
            np.testing.assert_array_equal(result[name], values, name)
    assert result.summary["area_leaving"] == result.summary["valid_area"] == result.area.count()


@pytest.mark.parametrize(("latitude", "cell_area"), [(0, 949.774), (45, 676.110), (-60, 479.692)])
def test_an_arc_second_has_its_area_on_the_ground(latitude, cell_area):
    second = 1 / 3600
    place = rasterio.Affine(second, 0, 8, 0, -second, latitude + 20.5 * second)
    result = run(write(VALLEY, crs="EPSG:4326", transform=place), channel_area=None)
    assert result.area.max() == pytest.approx(VALLEY.size * cell_area, rel=1e-6)
    assert result.summary["channel_area"] == pytest.approx(1000 * cell_area, rel=1e-6)
    assert (result.area.units, result.warnings) == ("m2", [])


def test_feet_become_metres():
    place = rasterio.Affine(10, 0, 6_000_000, 0, -10, 2_000_000)
    result = run(write(VALLEY, crs="EPSG:2227", transform=place), channel_area=400)
    foot = 1200 / 3937
    assert result.area.max() == pytest.approx(VALLEY.size * (10 * foot) ** 2)
    assert result.link_length.values == pytest.approx([58 * 10 * foot])
    assert (result.link_drop / result.link_length).values == pytest.approx([0.02], rel=1e-4)


def test_receivers_are_by_the_compass_on_a_south_up_raster():
    north_up = run(write(VALLEY + np.float32(0.01) * ROW))
    place = rasterio.Affine(10, 0, 500_000, 0, 10, 3_999_590)
    south_up = run(write((VALLEY + np.float32(0.01) * ROW)[::-1], transform=place), "flipped")
    assert north_up.receiver[[5, 20, 35], 30].values.tolist() == [4, 1, 64]
    assert (south_up.receiver == north_up.receiver.reindex_like(south_up)).all()


def geojson(points, **more):
    features = [
        {"type": "Feature", "properties": {}, "geometry": {"type": "Point", "coordinates": point}}
        for point in np.asarray(points).tolist()
    ]
    return json.dumps({"type": "FeatureCollection", "features": features, **more})


def outlet_files():
    globe = np.transpose(rasterio.warp.transform(UTM["crs"], "OGC:CRS84", *np.transpose(GAUGES)))
    named = {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::32610"}}
    return {
        "table.csv": "Name,Y,X\n" + "".join(f"weir,{y},{x}\n" for x, y in GAUGES),
        "globe.csv": "lat,lon\n" + "".join(f"{y},{x}\n" for x, y in globe),
        "standard.geojson": geojson(globe),
        "named.geojson": geojson(GAUGES, crs=named),
        "map.json": geojson(GAUGES),
    }


@pytest.mark.parametrize("name", outlet_files())
def test_outlets_come_as_users_save_them(name, tmp_path):
    (tmp_path / name).write_text(outlet_files()[name])
    result = run(write(VALLEY), outlets=name)
    assert np.column_stack([result.outlet_x, result.outlet_y]).tolist() == np.array(GAUGES).tolist()
    assert result.outlet_area.values.tolist() == [41 * 31 * 100, 41 * 60 * 100]
    assert (result.basin == np.where(COL <= 30, 1, 2)).all()
    assert result.outlet_moved.max() < 0.01


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid GeoJSON"),
        ('{"type": "Point", "coordinates": [1]}', "not valid GeoJSON"),
        ('{"type": "FeatureCollection", "features": []}', "no points"),
        ('{"type": "Feature", "geometry": null}', "no place"),
        ('{"type": "LineString", "coordinates": []}', "holds a LineString"),
        (geojson(GAUGES, crs={"properties": {"name": "local"}}), "cannot be put on the DEM"),
    ],
)
def test_bad_outlets_are_named(text, message, tmp_path):
    (tmp_path / "gauges.geojson").write_text(text)
    with pytest.raises(gpuflow.InputError, match=f"gauges.geojson .*{message}"):
        run(write(VALLEY), outlets="gauges.geojson")


def test_outlets_without_a_basin_are_named():
    with pytest.warns(gpuflow.GpuflowWarning) as said:
        result = run(write(VALLEY), outlets=[GAUGES[0], (0, 0), GAUGES[0]])
    assert [str(each.message)[:60] for each in said] == [
        "No channel lies within 5 cells of outlet 2, so no basin does",
        "An earlier outlet has the cell, and so the basin, of outlet ",
    ]
    assert np.isnan(result.outlet_x.sel(outlet=2))
    assert set(np.unique(result.basin)) == {0, 1}


def test_a_large_void_is_warned_of_with_the_area_that_it_takes():
    dem = VALLEY.copy()
    dem[18:23, 30:35] = -9999
    assert run(write(dem, nodata=-9999)).area.max() == dem.size * 100
    with pytest.warns(gpuflow.GpuflowWarning, match="voids.*--max-void"):
        result = run("dem.tif", "lost", max_void=24)
    lost = (dem.size - 25) * 100 - result.area[20, -1].item()
    assert lost >= 41 * 30 * 100
    assert result.warnings[0].startswith(f"{lost:,.0f} m2")


def test_a_hole_in_the_mask_is_no_void():
    mask = (abs(ROW - 20) > 1) | (COL != 30)
    result = run(write(VALLEY), mask=mask)
    assert (result.area.notnull() == mask).all()
    assert result.warnings == []


def test_undeclared_nodata_and_the_sea_are_outside():
    dem = VALLEY.copy()
    dem[:, 30:], dem[:, :3] = 0, -32768
    with pytest.warns(gpuflow.GpuflowWarning) as said:
        result = run(write(dem))
    assert ("nodata" in str(said[0].message), "sea" in str(said[1].message)) == (True, True)
    assert (result.area.notnull() == (dem > 0)).all()


@pytest.mark.parametrize(("height", "message"), [(0, "--sea-level none"), (np.nan, "nodata")])
def test_a_dem_with_no_land_is_refused(height, message):
    with pytest.raises(gpuflow.InputError, match=f"no valid cell.*{message}"):
        run(write(np.full_like(VALLEY, height)))


def test_a_threshold_that_leaves_no_channel_is_warned_of():
    with pytest.warns(gpuflow.GpuflowWarning, match="no channels; the most is 246,000"):
        result = run(write(VALLEY), channel_area=1e6)
    assert result.sizes["link"] == 0


def test_the_command_prints_its_threshold_and_its_fill(command):
    dem = VALLEY.copy()
    dem[20, 10] -= 1.2
    status, _, said = command("drainage", write(dem), "out", "--sea-level", "none", "--workers", 0)
    assert status == 0
    assert "Channels begin at 100,000 m2: 1 link" in said
    assert "a volume of 100 m3; the most was 1, at 500105, 3999795." in said


def test_the_plan_takes_smaller_tiles_for_less_memory():
    import dask.array

    dem = dask.array.zeros((60_000, 60_000), dtype="f4", chunks=4096)
    plans = [
        gpuflow.measure_drainage(dem, "out", dry_run=True, memory_limit=limit, **HERE)
        for limit in ("2GB", "600MB")
    ]
    assert plans[1].n_units > 3 * plans[0].n_units
