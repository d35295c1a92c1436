"""Exports and pictures of streamlines."""

import json

import numpy as np
import pandas as pd
import pytest
import rasterio

import gpuflow
from gpuflow import streamline_paths, streamline_summary, trace_streamlines
from gpuflow.jobs.terrain import plots
from tests.gpuflow.jobs.terrain.terrain import DEM, QUIET, loaded, write_geotiff

EASTWARD = -np.tile(np.arange(40.0), (4, 1))


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    folder = tmp_path_factory.mktemp("presenting")
    dem = write_geotiff(folder / "dem.tif", DEM)
    return loaded(trace_streamlines(dem, folder / "out.zarr", n_paths=9, **QUIET))


def features_of(folder, **options):
    result = trace_streamlines(EASTWARD, folder / "out.zarr", direction="down", **options, **QUIET)
    gpuflow.export(result, folder / "lines.geojson")
    collection = json.loads((folder / "lines.geojson").read_text())
    assert collection.keys() == {"type", "features"}
    return collection["features"]


def test_a_folder_holds_everything_and_its_rasters_overlay_the_dem(result, tmp_path):
    files = gpuflow.export(result, tmp_path / "gis")
    rasters = [
        f"{a}_{b}.tif" for a in ("sca", "mean_length", "flow_length") for b in ("down", "up")
    ]
    others = ["elevation.tif", "lines.geojson", "lines.csv", "summary.csv"]
    assert sorted(file.name for file in files) == sorted(rasters + others)
    dem = rasterio.open(result.attrs["input"]["location"])
    with dem, rasterio.open(tmp_path / "gis/sca_up.tif") as ours:
        assert (ours.transform, ours.crs, ours.shape) == (dem.transform, dem.crs, dem.shape)
        np.testing.assert_array_equal(ours.read(1), result.sca.sel(direction="up"))
        np.testing.assert_array_equal(ours.read_masks(1) == 0, np.isnan(DEM))

    lines = pd.read_csv(
        tmp_path / "gis/lines.csv", converters={"length": float, "end_x": float, "end_y": float}
    )
    up = lines[lines.direction == "up"]
    np.testing.assert_array_equal(up[["x", "y"]], result.seeds)
    np.testing.assert_array_equal(up[["end_x", "end_y"]], result.end[1])
    np.testing.assert_array_equal(up.length, result.length[1])
    summary = pd.read_csv(tmp_path / "gis/summary.csv", index_col="direction")
    pd.testing.assert_frame_equal(summary, streamline_summary(result), check_index_type=False)
    assert (up.status == "peak").sum() == summary.peak["up"] > 0
    features = json.loads((tmp_path / "gis/lines.geojson").read_text())["features"]
    assert [f["properties"]["seed"] for f in features] == 2 * result.path_seed.values.tolist()
    assert all(
        len(f["geometry"]["coordinates"]) == max(2, f["properties"]["steps"] + 1) for f in features
    )


def test_one_geotiff_has_a_band_for_each_raster_and_direction(result, tmp_path):
    gpuflow.export(result, tmp_path / "maps.tif", arrays=["elevation", "sca"])
    with rasterio.open(tmp_path / "maps.tif") as file:
        assert file.descriptions == ("elevation", "sca_down", "sca_up")
        np.testing.assert_array_equal(file.read([2, 3]), result.sca)


def test_geojson_is_in_longitude_and_latitude(tmp_path):
    """Zone 10's central meridian, 123 W, is at x = 500 km. There a metre is 1 / 0.9996 m."""
    place = {"transform": (1, 0, 499_999.5, 0, -1, 0.5), "crs": "EPSG:32610"}
    with pytest.warns(gpuflow.GpuflowWarning, match="outside"):
        line, bad = features_of(tmp_path, seeds=[(500_000, 0), (np.nan, 0)], **place)
    points = line["geometry"]["coordinates"]
    east = np.degrees(39.5 / 0.9996 / 6_378_137)
    np.testing.assert_allclose(
        [points[0], points[-1]], [(-123, 0), (-123 + east, 0)], rtol=0, atol=1e-8
    )
    expected = {"direction": "down", "seed": 0, "length": 39.5, "steps": 79, "status": "edge"}
    assert line["properties"] == expected
    assert (bad["geometry"], bad["properties"]["status"]) == (None, "bad_seed")


def test_geojson_is_cut_at_the_antimeridian(tmp_path):
    place = {"transform": (100, 0, 832_000, 0, -100, 1000), "crs": "EPSG:32660"}
    (line,) = features_of(tmp_path, seeds=[(832_100, 900)], **place)
    assert line["geometry"]["type"] == "MultiLineString"
    west, east = line["geometry"]["coordinates"]
    assert west[0][0] < west[-1][0] == 180 == -east[0][0] > -east[-1][0]
    assert west[-1][1] == east[0][1] == pytest.approx(west[-2][1], abs=1e-6)


def test_geojson_without_a_crs_keeps_map_coordinates(tmp_path):
    (line,) = features_of(tmp_path, seeds=[(76, 2)], pixel_size=2)
    assert line["geometry"]["coordinates"] == [[76, 2], [77, 2], [78, 2], [79, 2]]


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("out.shp", {}, "choose from .tif"),
        ("out", {"format": "shp"}, "choose from tif, geojson, csv"),
        ("out.tif", {"arrays": ["length"]}, "no raster 'length'"),
        ("out.csv", {"arrays": ["sca"]}, "only GeoTIFF"),
    ],
)
def test_bad_exports_are_refused(result, tmp_path, name, options, words):
    with pytest.raises(gpuflow.InputError, match=words):
        gpuflow.export(result, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_lines_that_were_not_kept_cannot_be_exported(result, tmp_path):
    with pytest.raises(gpuflow.InputError, match="--n-paths"):
        gpuflow.export(result.drop_vars("path_deltas"), tmp_path / "lines.geojson")
    with pytest.raises(gpuflow.InputError, match="no direction 'across'"):
        streamline_paths(result, "across")


def test_the_picture_has_the_lines_and_sca_in_their_place(result, tmp_path):
    lines, down, _ = gpuflow.plot(result, tmp_path / "map.png").axes[:3]
    drawn = lines.collections[-1].get_segments()
    for ours, theirs in zip(drawn, streamline_paths(result, "down"), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert list(down.images[1].get_extent()) == [500_000, 500_054, 3_999_934, 4_000_000]
    assert down.get_ylim() == (3_999_934, 4_000_000)
    np.testing.assert_array_equal(down.images[1].get_array().filled(0), result.sca[0].fillna(0))


def test_a_large_raster_is_shrunk_by_its_maximum(result, monkeypatch):
    monkeypatch.setattr(plots, "_MOST_CELLS_A_SIDE", 10)
    shown = gpuflow.plot(result.chunk()).axes[1].images[1].get_array()
    assert (shown.shape, shown.max()) == ((8, 9), result.sca[0].max())


@pytest.mark.parametrize("dy", [-1, 1])
def test_the_light_comes_from_the_north_west_however_rows_run(tmp_path, dy):
    row, col = np.mgrid[-4:5, -4:5]
    options = {"pixel_size": (1, dy), "direction": "up", "n_paths": 0, **QUIET}
    hill = trace_streamlines(-np.hypot(row, col), tmp_path / "out.zarr", **options)
    shade = gpuflow.plot(hill).axes[0].images[0].get_array()
    north, west = np.unravel_index(shade.argmax(), shade.shape)
    assert (np.sign(hill.y[north] - hill.y[4]), np.sign(west - 4)) == (1, -1)
