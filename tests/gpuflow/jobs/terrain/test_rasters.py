"""DEMs and masks, with their place on the map."""

import pickle

import fsspec
import numpy as np
import pytest
import rasterio
import xarray as xr
import zarr

import gpuflow
from gpuflow.jobs.terrain.inputs import open_dem, open_mask
from tests.gpuflow.jobs.terrain.terrain import PLACE, QUIET, write_geotiff

STORED = np.array([[5, 0, -3], [-32768, 7, 32767]], np.int16)
HEIGHTS = np.where(STORED == -32768, np.nan, STORED)
UTM = rasterio.CRS.from_epsg(32610)


def values_of(raster):
    return pickle.loads(pickle.dumps(raster)).fetch(raster.whole)[0]


def assert_placed(raster, heights=HEIGHTS):
    np.testing.assert_array_equal(values_of(raster), heights)
    assert raster.grid.transform == PLACE["transform"]
    assert (rasterio.CRS.from_wkt(raster.grid.crs), raster.grid.units) == (UTM, "m")


def labelled(**attrs):
    coords = {"y": [3_999_998.5, 3_999_995.5], "x": [500_001.0, 500_003, 500_005]}
    coords["spatial_ref"] = ((), 0, {"crs_wkt": UTM.to_wkt()})
    return xr.DataArray(STORED, coords, ("y", "x"), "z", {"_FillValue": -32768, **attrs})


def test_geotiff_from_a_path_or_url(tmp_path):
    path = write_geotiff(tmp_path / "dem.TIF", STORED, nodata=-32768)
    assert_placed(open_dem(path))
    fsspec.filesystem("memory").pipe_file("/rasters/dem.tif", path.read_bytes())
    assert_placed(open_dem("memory://rasters/dem.tif"))
    np.testing.assert_array_equal(open_dem(path).block(slice(1, 2), slice(1, 3)), [[7, 32767]])


def test_geotiff_with_a_mask_band_scale_and_offset(tmp_path):
    with rasterio.open(write_geotiff(tmp_path / "dem.tif", STORED), "r+") as file:
        file.write_mask(STORED != -32768)
        file.scales, file.offsets = [0.5], [100]
    assert_placed(open_dem(tmp_path / "dem.tif"), HEIGHTS / 2 + 100)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_a_plain_tiff_is_in_pixels_and_says_so(tmp_path):
    dem = open_dem(write_geotiff(tmp_path / "dem.tif", STORED, transform=None, crs=None))
    assert dem.grid.to_map(np.array([[2, 1]])).tolist() == [[2, 1]]
    assert "lengths are in pixels" in dem.warnings[0]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_xarray_in_memory_and_in_zarr(tmp_path, zarr_format):
    assert_placed(open_dem(labelled()))
    labelled().to_dataset().to_zarr(tmp_path / "dem.zarr", zarr_format=zarr_format)
    assert_placed(open_dem(tmp_path / "dem.zarr"))
    assert_placed(open_dem(xr.open_zarr(tmp_path / "dem.zarr").z))


def test_a_cut_array_is_placed_by_its_coordinates():
    cut = labelled(transform=PLACE["transform"])[:, 1:]
    assert open_dem(cut).grid.corner == (500_002, 4_000_000)


def test_a_zarr_array_with_attributes(tmp_path):
    zarr.create_array(tmp_path / "dem.zarr", data=STORED, attributes=PLACE | {"nodata": -32768})
    assert_placed(open_dem(tmp_path / "dem.zarr"))


def test_arrays_take_options():
    transform = rasterio.Affine(*PLACE["transform"])
    assert_placed(open_dem(STORED, transform=transform, crs=UTM, nodata=-32768))
    assert_placed(open_dem(np.ma.masked_equal(STORED, -32768), **PLACE))
    assert open_dem(STORED, pixel_size=(2, -5)).grid.transform == (2, 0, -1, 0, -5, 2.5)
    assert open_dem(STORED, transform=transform, crs="EPSG:2227").grid.units == "US survey foot"


def test_a_raster_of_a_result_is_a_placed_input(tmp_path):
    out = tmp_path / "out.zarr"
    heights = HEIGHTS.clip(max=9)  # A run would take 32767 for nodata.
    gpuflow.trace_streamlines(heights, out, direction="up", n_paths=0, **PLACE, **QUIET)
    assert_placed(open_dem(f"{out}::elevation"), heights)


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (STORED, {"transform": (1, 0.2, 0, 0.2, -1, 0)}, "rotated.*gdalwarp"),
        (STORED, {"transform": (0, 0, 0, 0, -1, 0)}, "unusable"),
        (STORED, {"transform": (1, 2)}, "six finite numbers"),
        (STORED, {"pixel_size": 0}, "not 0"),
        (STORED, {"pixel_size": 1, **PLACE}, "not both"),
        (STORED, {"pixel_size": 1, "crs": "the moon"}, "not a coordinate reference system"),
        (STORED, {"crs": UTM}, "give its transform"),
        (STORED, {"nodata": "none"}, "must be a number"),
        (STORED[:1], {}, "at least 2"),
        (np.zeros((2, 5, 5)), {}, "one band"),
        (labelled().T, {}, "transpose"),
        (labelled().assign_coords(x=[0, 1, 5]), {}, "not evenly spaced"),
        ("missing.tif", {}, "missing.tif"),
    ],
)
def test_bad_dems_are_refused(source, options, words):
    with pytest.raises(gpuflow.InputError, match=words):
        open_dem(source, **options)


def test_bad_geotiffs_are_refused(tmp_path):
    with pytest.raises(gpuflow.InputError, match="2 bands"):
        open_dem(write_geotiff(tmp_path / "two.tif", np.stack([STORED] * 2)))
    path = write_geotiff(tmp_path / "cut.tif", np.ones((100, 100), np.float32))
    path.write_bytes(path.read_bytes()[:20_000])
    with pytest.raises(gpuflow.DamagedDataError, match=r"cut\.tif"):
        values_of(open_dem(path))


def test_a_mask_must_lie_on_the_dem(tmp_path):
    dem = open_dem(STORED, **PLACE)
    np.testing.assert_array_equal(values_of(open_mask(STORED > 0, dem, "mask")), STORED > 0)
    shifted = write_geotiff(tmp_path / "mask.tif", STORED, (2, 0, 500_001, 0, -3, 4_000_000))
    with pytest.raises(gpuflow.InputError, match="different places"):
        open_mask(shifted, dem, "mask")
