"""Exports and pictures of drainage."""

import json

import numpy as np
import pandas as pd
import pytest
import rasterio
import rasterio.features
import rasterio.warp

import gpuflow
from gpuflow.io.exporters import geotiff
from gpuflow.jobs.terrain import drainage_features, drainage_overview
from tests.gpuflow.jobs.terrain.terrain import DEM, PLACE, QUIET, loaded

RASTERS = [
    "area",
    "sca",
    "channel",
    "order",
    "basin",
    "receiver",
    "elevation",
    "fill_depth",
    "link_id",
    "distance_to_outlet",
    "height_above_channel",
]
SOUTH_UP = rasterio.Affine(2, 0, 500_000, 0, 3, 4_000_000)
pytestmark = pytest.mark.filterwarnings("ignore::gpuflow.GpuflowWarning")


def drained(folder, dem=DEM, **options):
    return loaded(gpuflow.measure_drainage(dem, folder / "out.zarr", **options, **QUIET))


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    place = {"transform": SOUTH_UP[:6], "crs": PLACE["crs"]}
    return drained(tmp_path_factory.mktemp("drained"), channel_area=40, max_void=0, **place)


@pytest.fixture(scope="module")
def valley(tmp_path_factory):
    """In degrees at 60 north and south-up, falling to the south, with an outlet off the map."""
    row, col = np.mgrid[:30, :21]
    place = {"transform": (0.001, 0, 10, 0, 0.001, 60), "crs": "EPSG:4326", "channel_area": 1e5}
    outlets = [(10.0105, 60.0055), (0, 0), (10.0105, 60.0155)]
    folder = tmp_path_factory.mktemp("valley")
    return drained(folder, 1.0 + row + 20 * abs(col - 10), outlets=outlets, **place)


def features_of(result, path, **options):
    gpuflow.export(result, path, **options)
    return json.loads(path.read_text())["features"]


def on_map(feature):
    return rasterio.warp.transform_geom("EPSG:4326", PLACE["crs"], feature["geometry"])


def test_a_folder_holds_everything_with_its_own_values(result, tmp_path):
    files = {file.name for file in gpuflow.export(result, tmp_path)}
    layers = {"links.geojson", "links.csv", "basins.geojson"}
    assert files == {f"{name}.tif" for name in RASTERS} | layers
    assert files == {file.name for file in tmp_path.iterdir()}
    for name in RASTERS:
        with rasterio.open(tmp_path / f"{name}.tif") as file:
            assert (file.transform, file.crs) == (SOUTH_UP, PLACE["crs"])
            assert file.dtypes[0] == result[name].dtype.name.replace("bool", "uint8")
            np.testing.assert_array_equal(file.read(1), result[name])
            is_masked = file.read_masks(1) == 0
        if name in ("channel", "order", "link_id"):
            np.testing.assert_array_equal(is_masked, ~result.channel)
        elif name != "height_above_channel":
            np.testing.assert_array_equal(is_masked, np.isnan(DEM))
    table = pd.read_csv(tmp_path / "links.csv", converters={"link_length": float})
    for name in ("link", "link_to", "link_length"):
        np.testing.assert_array_equal(table[name], result[name])


@pytest.mark.parametrize(
    ("arrays", "dtype"),
    [
        (None, "float64"),
        (["sca", "basin"], "float64"),
        (["order", "receiver"], "uint8"),
        (["order", "link_id"], "int32"),
    ],
)
def test_bands_share_a_type_that_holds_them_all(result, tmp_path, arrays, dtype):
    gpuflow.export(result, tmp_path / "x.tif", arrays=arrays)
    inside = ~np.isnan(DEM)
    with rasterio.open(tmp_path / "x.tif") as file:
        assert (list(file.descriptions), file.dtypes[0]) == (arrays or ["area"], dtype)
        for band, name in zip(file.read(), file.descriptions, strict=True):
            np.testing.assert_array_equal(band[inside], result[name].values[inside])
        np.testing.assert_array_equal(file.read_masks(1) > 0, inside)


def test_links_follow_their_cells_and_end_where_the_next_begins(result, tmp_path):
    features = features_of(result, tmp_path / "x.geojson")
    assert len(features) == result.sizes["link"] > 10
    for number, feature in enumerate(features):
        said, points = feature["properties"], np.array(on_map(feature)["coordinates"])
        assert (said["link"], said["link_order"]) == (number, result.link_order[number])
        length = np.hypot(*np.diff(points, axis=0).T).sum()
        assert length == pytest.approx(said["link_length"], abs=0.01)  # Positions are rounded.
        cells = rasterio.transform.rowcol(SOUTH_UP, *points[:-1].T)
        assert (result.link_id.values[cells] == number).all()
        if said["link_to"] >= 0:
            start = features[said["link_to"]]["geometry"]["coordinates"][0]
            assert feature["geometry"]["coordinates"][-1] == start


def test_basins_cover_their_cells(result, tmp_path):
    features = features_of(result, tmp_path / "x.geojson", arrays=["basin"])
    shapes = [(on_map(feature), feature["properties"]["basin"]) for feature in features]
    burnt = rasterio.features.rasterize(shapes, DEM.shape, transform=SOUTH_UP)
    np.testing.assert_array_equal(burnt, result.basin)
    at_mouths = np.sort(result.area.values[result.receiver.values == 0])[::-1]
    assert [feature["properties"]["area"] for feature in features] == at_mouths.tolist()


def test_blocks_and_batches_change_no_layer(result, tmp_path, monkeypatch):
    names = ("links.geojson", "basins.geojson")
    whole = [features_of(result, tmp_path / name) for name in names]
    monkeypatch.setattr(geotiff, "_BLOCK", (11, 10))
    monkeypatch.setattr(drainage_features, "_RECORDS_PER_BATCH", 40)
    assert [features_of(result, tmp_path / name, overwrite=True) for name in names] == whole


def test_outlets_in_degrees_and_one_that_found_no_channel(valley, tmp_path):
    lower, lost, upper = features_of(valley, tmp_path / "outlets.geojson")
    assert lower["geometry"] == {"type": "Point", "coordinates": [10.0105, 60.0055]}
    assert (lost["geometry"], lost["properties"]["outlet_area"]) == (None, None)
    basins = [each["properties"] for each in features_of(valley, tmp_path / "basins.geojson")]
    assert [basin["basin"] for basin in basins] == [1, 3]
    whole = [outlet["properties"]["outlet_area"] for outlet in (lower, upper)]
    assert [basin["area"] for basin in basins] == pytest.approx([whole[0] - whole[1], whole[1]])
    gpuflow.export(valley, tmp_path / "x.csv", arrays="outlet")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "x.csv").outlet_area, valley.outlet_area)


def test_a_level_dem_with_no_crs_and_no_links(tmp_path):
    result = drained(tmp_path, np.ones((4, 5)), outlets=[(1, 1)])
    gpuflow.export(result, tmp_path / "gis")
    for name in ("links", "basins"):
        assert json.loads((tmp_path / f"gis/{name}.geojson").read_text())["features"] == []
    assert pd.read_csv(tmp_path / "gis/links.csv").shape == (0, 9)
    assert gpuflow.plot(result, tmp_path / "x.png").axes[0].get_title() == "No channels"


@pytest.mark.parametrize(
    ("dest", "options", "names"),
    [
        ("gis", {"arrays": ["basin"]}, ["basin.tif", "basins.geojson"]),
        ("gis", {"format": "csv"}, ["links.csv"]),
    ],
)
def test_part_of_a_folder(result, tmp_path, dest, options, names):
    assert [file.name for file in gpuflow.export(result, tmp_path / dest, **options)] == names


def test_a_file_named_after_a_raster_holds_it(result, tmp_path):
    gpuflow.export(result, tmp_path / "order.tif")
    with rasterio.open(tmp_path / "order.tif") as file:
        np.testing.assert_array_equal(file.read(1), result["order"])


@pytest.mark.parametrize(
    ("dest", "arrays", "words"),
    [
        ("x.tif", ["link_to"], "choose from area, basin"),
        ("x.geojson", ["area"], "choose from link, basin"),
        ("x.geojson", ["link", "basin"], "holds one layer"),
        ("outlets.csv", None, "run drainage with --outlets"),
        ("x.shp", None, "choose from .tif"),
    ],
)
def test_what_cannot_be_exported_is_refused(result, tmp_path, dest, arrays, words):
    with pytest.raises(gpuflow.InputError, match=words):
        gpuflow.export(result, tmp_path / dest, arrays=arrays)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("side", [1200, 10])
def test_the_picture_is_true_to_the_ground(valley, monkeypatch, side):
    monkeypatch.setattr(drainage_overview, "_MOST_CELLS_A_SIDE", side)
    on_map, graph = gpuflow.plot(valley).axes
    # At 60 degrees, a degree is 55.80 km to the east and 111.41 km to the north.
    assert on_map.get_box_aspect() == pytest.approx(30 * 111.41 / (21 * 55.80), rel=1e-3)
    lines = {line.get_label(): line.get_xydata() for line in on_map.lines}
    starts, ends = lines["order 1"][::3], lines["order 1"][1::3]
    np.testing.assert_allclose(starts[:, 0], 10.0105)
    np.testing.assert_allclose(ends[:, 1] - starts[:, 1], -0.001 if side > 30 else -0.003)
    assert sorted(text.get_text() for text in on_map.texts) == ["1", "3"]
    hillslopes, links = (np.array(dots.get_offsets()[:, 1]) for dots in graph.collections)
    assert np.median(hillslopes) == pytest.approx(20 / 55.8, rel=1e-3)
    assert links.tolist() == pytest.approx([1 / 111.41], rel=1e-3)
