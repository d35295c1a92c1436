"""DEMs in GDAL's formats, in archives and in tiles."""

import gzip
import os
import pickle
import shutil
import struct
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import fsspec
import h5py
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import xarray as xr
from matplotlib.cbook import get_sample_data

import gpuflow
from gpuflow.jobs.terrain.inputs import open_dem, open_mask
from tests.gpuflow.jobs.terrain.terrain import QUIET, write_geotiff

ROW, COL = np.mgrid[:40, :60]
STORED = np.where((ROW == 3) & (COL < 9), -9999, 100 + 7 * ROW + COL).astype(np.int16)
HEIGHTS = np.where(STORED == -9999, np.nan, STORED)
TRANSFORM = (10, 0, 500_000, 0, -10, 4_000_000)
FORMATS = {
    "dem.asc": "AAIGrid",
    "dem.bil": "EHdr",
    "dem.dat": "ENVI",
    "dem.img": "HFA",
    "dem.nc": "netCDF",
    "dem.sdat": "SAGA",
    "dem.gpkg": "GPKG",
    "dem.vrt": "VRT",
}
HEADER = "ncols 3\nnrows 2\nxllcorner 500000\nyllcorner 3999980\ncellsize 10\nNODATA_value -9999\n"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tile(path, rows=slice(0, 40), cols=slice(0, 60), values=STORED, driver=None, **profile):
    Path(path).parent.mkdir(exist_ok=True)
    place = (10, 0, 500_000 + 10 * cols.start, 0, -10, 4_000_000 - 10 * rows.start)
    profile = {"transform": place, "nodata": -9999} | profile
    write_geotiff("source.tif" if driver else path, values[rows, cols], **profile)
    if driver:
        rasterio.shutil.copy("source.tif", path, driver=driver)
    return path


def halves(**east):
    return tile("tiles/west.tif", cols=slice(0, 30)), tile(
        "tiles/east.tif", cols=slice(30, 60), **east
    )


def vrt(*sources, band=""):
    parts = "".join(
        f'<SimpleSource><SourceFilename relativeToVRT="1">{name}</SourceFilename>'
        '<SrcRect xOff="0" yOff="0" xSize="30" ySize="40"/>'
        f'<DstRect xOff="{30 * at}" yOff="0" xSize="30" ySize="40"/></SimpleSource>'
        for at, name in enumerate(sources)
    )
    Path("dem.vrt").write_text(
        '<VRTDataset rasterXSize="60" rasterYSize="40"><SRS>EPSG:32610</SRS>'
        "<GeoTransform>500000, 10, 0, 4000000, 0, -10</GeoTransform>"
        f'<VRTRasterBand dataType="Int16" band="1">{band}{parts}</VRTRasterBand></VRTDataset>'
    )
    return "dem.vrt"


def values_of(source):
    dem = pickle.loads(pickle.dumps(open_dem(source)))
    return dem.fetch(dem.whole)[0]


def assert_is_the_dem(source, heights=HEIGHTS):
    dem = open_dem(source)
    np.testing.assert_array_equal(values_of(source), heights)
    np.testing.assert_array_equal(dem.block(slice(2, 31), slice(7, 44)), heights[2:31, 7:44])
    assert (dem.grid.transform, dem.grid.units, list(dem.warnings)) == (TRANSFORM, "m", [])
    assert rasterio.CRS.from_wkt(dem.grid.crs).to_epsg() == 32610


def state_of(source):
    dem = open_dem(source)
    return dem.fingerprint(), list(dem.stamps(dem.whole))


@pytest.mark.parametrize("path", FORMATS)
def test_a_format_alone_and_in_its_folder(path):
    assert_is_the_dem(tile(f"in/{path}", driver=FORMATS[path]))
    assert_is_the_dem("in")
    before = {str(file.resolve()) for file in Path("in").iterdir() if file.suffix != ".xml"}
    assert before <= set(open_dem(f"in/{path}").local_paths())
    assert open_mask(f"in/{path}", open_dem("source.tif"), "mask").shape == (1, 40, 60)


@pytest.mark.parametrize("path", ["dem.asc", "dem.bil", "dem.img"])
def test_zipped_and_remote(path):
    tile(f"in/{path}", driver=FORMATS[path])
    assert_is_the_dem(shutil.make_archive("dem", "zip", ".", "in"))
    fsspec.filesystem("memory").put("in/", f"/formats/{path}/", recursive=True)
    assert_is_the_dem(f"memory://formats/{path}/{path}")


@pytest.mark.parametrize(("path", "driver"), [("in/dem.asc", "AAIGrid"), ("in/dem.tif", None)])
def test_gzipped_and_nothing_is_written_beside(path, driver):
    plain = Path(tile(path, driver=driver))
    Path(f"{path}.gz").write_bytes(gzip.compress(plain.read_bytes()))
    plain.unlink()
    before = set(Path("in").iterdir())
    assert_is_the_dem(f"{path}.gz")
    assert set(Path("in").iterdir()) == before


def test_srtm_tiles_share_their_rims():
    heights = (np.add.outer(np.arange(1201), np.arange(2401)) % 3000).astype(">i2")
    heights[5, 5] = -32768
    Path("srtm").mkdir()
    heights[:, :1201].tofile("srtm/N36W122.hgt")
    with zipfile.ZipFile("srtm/N36W121.SRTMGL3.hgt.zip", "w") as archive:
        archive.writestr("N36W121.hgt", heights[:, 1200:].tobytes())
    np.testing.assert_array_equal(values_of("srtm"), np.where(heights < 0, np.nan, heights))
    assert open_dem("srtm").grid.to_map(np.zeros((1, 2)))[0] == pytest.approx([-122, 37])


def test_an_arcinfo_folder():
    """One uncompressed block of floats, as the format's public description lays it out."""
    Path("grid").mkdir()
    values = np.arange(8, dtype=">f4").reshape(2, 4)
    header = bytearray(b"GRID1.2".ljust(308, b"\0"))
    header[16:24] = struct.pack(">2i", 2, 1)
    header[256:308] = struct.pack(">4d5i", 10, 10, 0, 0, 1, 1, 4, 1, 2)
    Path("grid/hdr.adf").write_bytes(header)
    Path("grid/dblbnd.adf").write_bytes(struct.pack(">4d", 1000, 2000, 1040, 2020))
    Path("grid/sta.adf").write_bytes(struct.pack(">4d", 0, 7, 3.5, 2))
    for name, body in (("", b"\0\x10" + values.tobytes()), ("x", struct.pack(">2i", 50, 16))):
        start = b"\0\0\x27\x0a\xff\xff\xfc\x14".ljust(24, b"\0") + struct.pack(
            ">i", 50 + len(body) // 2
        )
        Path(f"grid/w001001{name}.adf").write_bytes(start.ljust(100, b"\0") + body)
    for source in ("grid", "grid/w001001.adf", "."):
        np.testing.assert_array_equal(values_of(source), values)
        assert str(Path("grid/w001001x.adf").resolve()) in open_dem(source).local_paths()


def test_a_picture_with_a_world_file():
    tile("dem.png", values=np.abs(STORED).astype(np.uint16), driver="PNG", nodata=None)
    Path("dem.png.aux.xml").unlink()
    Path("dem.pgw").write_text("10\n0\n0\n-10\n500005\n3999995\n")
    np.testing.assert_array_equal(values_of("dem.png"), np.abs(STORED))
    assert open_dem("dem.png", crs="EPSG:32610").grid.transform == TRANSFORM


def test_netcdf_with_plain_x_and_y():
    coords = {"y": 3_999_995.0 - 10 * ROW[:, 0], "x": 500_005.0 + 10 * COL[0]}
    xr.DataArray(HEIGHTS, coords, ("y", "x"), "z").to_netcdf("dem.nc", engine="scipy")
    np.testing.assert_array_equal(values_of("dem.nc"), HEIGHTS)
    assert open_dem("dem.nc").grid.transform == TRANSFORM


def test_nan_in_netcdf4_without_a_fill_value():
    with h5py.File("dem.nc", "w") as file:
        file["z"] = HEIGHTS
        for axis, (name, values) in enumerate({"y": -ROW[:, 0], "x": COL[0]}.items()):
            file[name] = 500_000 + 10.0 * values
            file[name].make_scale(name)
            file["z"].dims[axis].attach_scale(file[name])
    np.testing.assert_array_equal(values_of("dem.nc"), HEIGHTS)


def test_a_link_finds_the_sidecars_of_its_target():
    Path("link.bil").symlink_to(tile("in/dem.bil", driver="EHdr"))
    assert_is_the_dem("link.bil")


def test_a_variable_of_a_netcdf_file():
    coords = {"lat": 60 - ROW[:, 0] / 100, "lon": 8 + COL[0] / 100}
    both = xr.Dataset(dict.fromkeys(("error", "z"), (("lat", "lon"), HEIGHTS)), coords)
    both.lat.attrs["units"], both.lon.attrs["units"] = "degrees_north", "degrees_east"
    both.z.attrs["units"] = "feet"
    both.to_netcdf("two.nc", engine="scipy")
    with pytest.raises(gpuflow.InputError, match=r"error, z.*two\.nc::error"):
        open_dem("two.nc")
    np.testing.assert_array_equal(values_of("two.nc::z"), HEIGHTS)
    dem = open_dem("two.nc::z")
    assert (dem.grid.units, dem.metres_per_height) == ("degree", 0.3048)


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "1 2 3\n4 -9999 1234.5625",
        "\ufeff"
        + HEADER.upper().replace("\n", "\r\n")
        + " 1\t2\r\n3 4 -9999.0\r\n1234,5625\r\n\x1a",
        HEADER.replace("corner 500000", "center 500005") + "1 2 3 4 nan 1.2345625e3\n",
        "north: 4000000\nsouth: 3999980\neast: 500030\nwest: 500000\nrows: 2\ncols: 3\n"
        "1 2 3\n4 * 1234.5625\n",
    ],
)
def test_ascii_grids_as_they_are_written(text):
    Path("dem.txt").write_bytes(text.encode())
    Path("dem.prj").write_text("Projection UTM\nZone 10\nDatum WGS84\nUnits METERS\nParameters\n")
    np.testing.assert_array_equal(values_of("dem.txt"), [[1, 2, 3], [4, np.nan, 1234.5625]])
    assert (open_dem("dem.txt").grid.transform, open_dem("dem.txt").grid.units) == (TRANSFORM, "m")


def test_windows_of_a_wide_ascii_grid_equal_gdals():
    heights = np.random.default_rng(0).normal(0, 999, (50, 1300)).astype(np.float32)
    dem = open_dem(tile("dem.asc", slice(0, 50), slice(0, 1300), heights, "AAIGrid"))
    with rasterio.open("dem.asc") as file:
        expected = file.read(1)
    for window in np.s_[0:50, 0:1300], np.s_[7:49, 255:513], np.s_[49:50, 1299:1300]:
        np.testing.assert_array_equal(dem.block(*window), expected[window])


def test_tiles_overlap_leave_gaps_and_have_their_own_nodata():
    holed = np.where((STORED == -9999) | (COL == 31), -1, STORED)
    tile("tiles/b.tif", slice(0, 21), slice(0, 32), holed, nodata=-1)
    tile("tiles/a.asc", slice(0, 21), slice(29, 60), driver="AAIGrid")
    with rasterio.open(tile("tiles/c.tif", slice(20, 40), slice(0, 50), STORED * 2), "r+") as file:
        file.scales = [0.5]
        file.write_mask(ROW[20:, :50] != 39)
    for name in ("readme.txt", "index.shp", "b.tif.xml", "preview.jpg", "LICENSE", "._b.tif"):
        Path("tiles", name).write_text("Not a tile.")
    expected = np.where((ROW == 39) | ((ROW > 20) & (COL >= 50)), np.nan, HEIGHTS)
    listed = ["tiles/c.tif", "tiles/a.asc", "tiles/a.prj", "tiles/b.tif"]
    for source in ("tiles", "tiles/*", listed, shutil.make_archive("all", "zip", "tiles")):
        assert_is_the_dem(source, expected)
    assert state_of(listed) == state_of(listed[::-1])


@pytest.mark.parametrize(
    ("east", "words"),
    [
        ({"crs": "EPSG:32611"}, "different CRSs"),
        ({"crs": None}, "both have a CRS"),
        ({"transform": (5, 0, 500_300, 0, -5, 4e6)}, "cell sizes"),
        ({"transform": (10, 0, 500_305, 0, -10, 4e6)}, "not aligned, by 0.50"),
        ({"transform": TRANSFORM}, "same ground"),
    ],
)
def test_tiles_that_disagree(east, words):
    halves(**east)
    with pytest.raises(gpuflow.InputError, match=rf"east\.tif.*{words}"):
        open_dem("tiles")


def test_what_is_among_tiles_and_is_none():
    np.save("more.npy", STORED)
    with pytest.raises(gpuflow.InputError, match=r"more\.npy is not"):
        open_dem([*halves(), "more.npy"])
    tile("tiles/sliver.tif", cols=slice(57, 60))
    assert_is_the_dem("tiles")
    tile("tiles/merged.tif")
    with pytest.raises(gpuflow.InputError, match=r"merged\.tif cover the same ground"):
        open_dem("tiles")


def test_a_damaged_tile_is_not_a_gap():
    Path(halves()[1]).write_bytes(b"")
    with pytest.raises(gpuflow.DamagedDataError, match=r"east\.tif"):
        open_dem("tiles")


def test_a_gap_in_a_vrt_is_not_zero():
    heights = values_of(vrt(halves()[0]))
    np.testing.assert_array_equal(heights, np.where(COL < 30, STORED, np.nan))


def test_a_vrt_needs_its_files():
    dem = open_dem(vrt(*halves()))
    Path("tiles/east.tif").unlink()
    with pytest.raises(gpuflow.DamagedDataError, match=r"east\.tif"):
        dem.fetch(dem.whole)
    with pytest.raises(gpuflow.InputError, match=r"east\.tif, which is missing"):
        open_dem("dem.vrt")
    with pytest.raises(gpuflow.InputError, match="itself"):
        open_dem(vrt("dem.vrt"))


def test_a_vrt_runs_no_code():
    with pytest.raises(gpuflow.InputError, match="Python"):
        open_dem(vrt(band="<PixelFunctionLanguage>Python</PixelFunctionLanguage>"))


def test_a_local_file_fetches_nothing():
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET  # noqa: N815

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/dem.tif"
        service = (
            f"<WCS_GDAL><ServiceURL>{url}?</ServiceURL><CoverageName>z</CoverageName></WCS_GDAL>"
        )
        Path("service.xml").write_text(service)
        try:
            for name in (url, f"/vsicurl/{url}", "service.xml"):
                with pytest.raises(gpuflow.InputError):
                    open_dem(vrt(name))
            Path(f"{tile('dem.tif')}.msk").write_text(service)
            assert_is_the_dem("dem.tif")
        finally:
            server.shutdown()
    assert not asked


@pytest.mark.parametrize("source", ["tiles", "dem.vrt"])
@pytest.mark.parametrize("changed", ["a.bil", "a.hdr", "a.prj", "b.asc", "b.prj"])
def test_every_file_is_stamped_and_spared(source, changed):
    vrt(
        tile("tiles/a.bil", cols=slice(0, 30), driver="EHdr"),
        tile("tiles/b.asc", cols=slice(30, 60), driver="AAIGrid"),
    )
    before, file = state_of(source), Path("tiles", changed).resolve()
    os.utime(file, (0, 1))
    assert state_of(source) != before
    assert str(file) in open_dem(source).local_paths()


def test_viewing_a_dem_does_not_change_it():
    before = state_of(tile("dem.tif"))
    with rasterio.open("dem.tif") as file:
        file.stats()
    assert Path("dem.tif.aux.xml").exists()
    assert state_of("dem.tif") == before
    band = '<PAMRasterBand band="1"><NoDataValue>100</NoDataValue></PAMRasterBand>'
    Path("dem.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    assert state_of("dem.tif") != before


def test_an_export_never_replaces_a_tile():
    result = gpuflow.trace_streamlines(
        vrt(*halves()), "out.zarr", direction="up", n_seeds=5, **QUIET
    )
    with pytest.raises(gpuflow.InputError, match="is an input"):
        gpuflow.export(result, "tiles/east.tif", overwrite=True)


@pytest.mark.parametrize("path", [*list(FORMATS)[:6], "dem.tif"])
def test_a_truncated_file(path):
    file = Path(tile(path, driver=FORMATS.get(path)))
    file.write_bytes(file.read_bytes()[:-1500])
    with pytest.raises(gpuflow.DamagedDataError, match=path):
        values_of(path)


@pytest.mark.parametrize(
    ("path", "text", "words"),
    [
        ("a.laz", "LASF", "point cloud"),
        ("a.xyz", "0.3 1.7 5\n8.21 3.3 6\n2.9 0.4 7\n5.13 9.2 1\n", "point cloud"),
        ("a.bil", "\0" * 99, r"no \.hdr"),
        ("N36W122.hgt", "\0" * 99, "SRTM"),
        ("a.doc", "A letter.", "not a raster"),
        ("a.asc", HEADER + "1 2 3 4 five 6", "five"),
        ("a.asc", HEADER + "1 2 3 4 5 6 7", "7 values"),
        ("a.asc", HEADER.replace("cellsize 10\n", "") + "1 2 3 4 5 6", "no cellsize"),
    ],
)
def test_what_is_no_dem(path, text, words):
    Path(path).write_text(text)
    with pytest.raises(gpuflow.GpuflowError, match=words):
        values_of(path)


def test_a_hillshade_is_refused_and_rough_heights_of_8_bits_are_not():
    heights = get_sample_data("jacksboro_fault_dem.npz")["elevation"].astype(float)
    for step, azimuth in ((1, 315), (3, 45)):
        coarse = heights[::step, ::step]
        south, east = np.gradient(coarse, 90 * step)
        towards = east * np.sin(np.radians(azimuth)) - south * np.cos(np.radians(azimuth))
        shade = 255 * np.sqrt(0.5) * (1 - towards) / np.sqrt(1 + east**2 + south**2)
        with pytest.raises(gpuflow.InputError, match="hillshade, not heights; give the DEM"):
            open_dem(write_geotiff("relief.tif", shade.astype(np.uint8)))
        # The second is a plateau at the very brightness of a hillshade.
        for low in ((coarse - 200) / 4, 175 + (coarse - coarse.mean()) / 10):
            stored = low.astype(np.uint8)
            assert np.array_equal(open_dem(write_geotiff("low.tif", stored)).frame(), stored)


def test_pictures_of_a_dem():
    row, col = np.mgrid[:90, :90]
    hills = (
        100 + 60 * np.sin(row / 17) * np.cos(col / 23) + np.random.default_rng(0).random(row.shape)
    )
    low = write_geotiff("low.tif", hills.astype(np.uint8))
    assert not open_dem(low).warnings
    lit = np.clip(180 + 25 * np.add(*np.gradient(hills)), 0, 255).astype(np.uint8)
    assert "hillshade" in open_dem(write_geotiff("lit.tif", lit)).warnings[0]
    with pytest.raises(gpuflow.InputError, match="hillshade, not heights"):
        open_dem(write_geotiff("hillshade.tif", lit))
    with rasterio.open(low, "r+") as file:
        file.write_colormap(1, {n: (n, 0, 0, 255) for n in range(256)})
    for picture in (low, write_geotiff("rgb.tif", np.stack([lit] * 3))):
        with pytest.raises(gpuflow.InputError, match="colour picture"):
            open_dem(picture)
    assert open_mask(low, open_dem("lit.tif"), "mask").shape == (1, 90, 90)
