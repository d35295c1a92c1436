"""What a TIFF says about its samples, read and written."""

import os
import struct
from pathlib import Path

import fsspec
import numpy as np
import pytest
import tifffile
import xarray as xr
from PIL import Image

from gpuflow.errors import DamagedDataError, InputError
from gpuflow.io.description import PixelSize
from gpuflow.io.exporters.tiff import write_tiff
from gpuflow.io.readers import open_frames
from tests.gpuflow.io.detector_files import PILATUS_HEADER
from tests.gpuflow.io.test_read_arrays import assert_holds, noise, read

TZCYX = noise((4, 3, 2, 6, 7))
FRAMES = np.moveaxis(TZCYX, 2, -1).reshape(12, 6, 7, 2)
NAMES = ("DAPI", "GFP \N{MICRO SIGN}")
HYPERSTACKS = {
    "imagej": {
        "imagej": True,
        "resolution": (4, 2),
        "metadata": {"unit": "\\u00B5m", "finterval": 500, "tunit": "ms", "Labels": [*NAMES] * 12},
    },
    "ome": {
        "ome": True,
        "metadata": {
            "PhysicalSizeX": 250,
            "PhysicalSizeXUnit": "nm",
            "PhysicalSizeY": 0.5,
            "TimeIncrement": 0.5,
            "Channel": {"Name": NAMES},
        },
    },
}


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("kind", HYPERSTACKS)
def test_hyperstacks(kind, compression):
    options = HYPERSTACKS[kind] | {"metadata": {"axes": "TZCYX", **HYPERSTACKS[kind]["metadata"]}}
    tifffile.imwrite("a.tif", TZCYX, compression=compression, **options)
    for given in ("a.tif", "."):
        assert_holds(source := open_frames(given), FRAMES)
        said = source.description
        assert (said.scan, said.channels) == ({"t": 4, "z": 3}, NAMES)
        assert said.pixel_size == PixelSize(5e-7, 2.5e-7, "m")
        assert said.per_frame["time"].tolist() == np.repeat([0, 0.5, 1, 1.5], 3).tolist()
    assert_holds(open_frames("a.tif", channel="dapi"), FRAMES[..., 0])


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"ome": True}])
def test_channels_of_one_image_are_no_frames(options):
    image, options = TZCYX[0, :, 0], {"photometric": "minisblack", **options}
    tifffile.imwrite("a.tif", image, metadata={"axes": "CYX"}, **options)
    assert_holds(source := open_frames("a.tif"), np.moveaxis(image, 0, -1)[None])
    assert source.description.channels == ("0", "1", "2")
    assert "axes" in source.fingerprint()["meaning"]
    tifffile.imwrite("a.tif", image, metadata={"axes": "TYX"}, **options)
    assert_holds(source := open_frames("a.tif"), image)
    assert "meaning" not in source.fingerprint()


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}])
@pytest.mark.parametrize("axes", ["CTZYX", "TZYXC", "TYXZC", "CYXTZ"])
def test_the_axes_in_tifffiles_description(axes, options):
    stored = TZCYX.transpose(["TZCYX".index(axis) for axis in axes])
    tifffile.imwrite("a.tif", stored, photometric="minisblack", metadata={"axes": axes}, **options)
    assert_holds(source := open_frames("a.tif"), FRAMES)
    assert source.description.scan == {"t": 4, "z": 3}


def test_ome_in_another_order_and_with_several_images():
    with tifffile.TiffWriter("a.tif", ome=True) as tiff:
        tiff.write(TZCYX.transpose(2, 1, 0, 3, 4), metadata={"axes": "CZTYX"})
        tiff.write(colour := noise((5, 5, 3), "u1"), photometric="rgb")
    with pytest.raises(InputError, match=r"2 OME images .*a\.tif::0"):
        open_frames("a.tif")
    assert_holds(open_frames("a.tif::0"), FRAMES)
    assert_holds(open_frames("a.tif::1"), colour[None])


@pytest.mark.parametrize(
    ("c0", "c1", "expected"),
    [(-32768, 1, (TZCYX[0, 0, :1] - 32768.0).astype("i2")), (3, 0.5, 3 + TZCYX[0, 0, :1] / 2)],
)
def test_imagej_calibration(c0, c1, expected):
    calibration = {"cf": 0, "c0": c0, "c1": c1, "vunit": "Gray Value"}
    tifffile.imwrite("a.tif", TZCYX[0, 0, 0], imagej=True, metadata=calibration)
    assert_holds(open_frames("a.tif"), expected)
    tifffile.imwrite("a.tif", TZCYX[0, 0, 0], imagej=True, metadata=calibration | {"cf": 4})
    with pytest.raises(InputError, match="no straight line"):
        open_frames("a.tif")


def write_set(places, n_times=4, companion=False):
    """TZCYX's first slice. `places` gives the file of each (t, c), in the order of their pages."""
    files = list(dict.fromkeys(places.values()))
    pages = {file: [plane for plane in places if places[plane] == file] for file in files}
    planes = "".join(
        f'<TiffData FirstT="{t}" FirstC="{c}" IFD="{pages[file].index((t, c))}">'
        f'<UUID FileName="{file}">urn:uuid:{file}</UUID></TiffData>'
        for (t, c), file in places.items()
    )
    whole = (
        '<Image><Pixels DimensionOrder="XYCZT" Type="uint16" SizeX="7" SizeY="6" SizeZ="1" '
        f'SizeC="{1 + max(c for _, c in places)}" SizeT="{n_times}" TimeIncrement="2">{planes}'
        "</Pixels></Image>"
    )
    start = '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"'
    if companion:
        Path("a.companion.ome").write_text(f"{start}>{whole}</OME>")
        whole = '<BinaryOnly MetadataFile="a.companion.ome"/>'
    for file in files:
        stack = np.stack([TZCYX[t, 0, c] for t, c in pages[file]])
        header = f'{start} UUID="urn:uuid:{file}">{whole}</OME>'
        options = {"metadata": None, "ome": False, "photometric": "minisblack"}
        tifffile.imwrite(file, stack, description=header, **options)
    return files


SETS = {
    "by time": {(t, 0): f"{t // 2}.ome.tif" for t in range(4)},
    "by time, named out of order": {(t, 0): f"{9 - t // 2}.ome.tif" for t in range(4)},
    "by channel": {(t, c): f"{c}.ome.tif" for t in range(4) for c in range(2)},
    "by plane": {(t, c): f"{c}_{t}.ome.tif" for t in range(4) for c in range(2)},
}


@pytest.mark.parametrize("companion", [False, True])
@pytest.mark.parametrize("kind", SETS)
def test_a_set_is_read_whole_or_the_shortfall_named(kind, companion, tmp_path):
    files = write_set(SETS[kind], companion=companion)
    for file in Path().iterdir():
        fsspec.filesystem("memory").put_file(file, f"/{tmp_path.name}/{file}")
    frames = FRAMES[::3, ..., 0] if "time" in kind else FRAMES[::3]
    for given in (files[0], files[-1], ".", "*.tif", files, f"memory://{tmp_path.name}"):
        assert_holds(source := open_frames(given), frames)
        assert source.description.per_frame["time"].tolist() == [0, 2, 4, 6]
        assert {Path(stamp.name).name for stamp in source.stamps(source.whole)} == set(files)
    assert ("meaning" in open_frames(".").fingerprint()) == (kind != "by time")
    Path(files[-1]).unlink()
    for given in (files[0], "."):
        with pytest.raises(DamagedDataError, match=f"{files[-1]} cannot be found"):
            open_frames(given)


def test_planes_that_were_never_written_are_no_frames():
    write_set({(t, c): "a.tif" for t in range(3) for c in range(2) if (t, c) != (2, 1)}, 100)
    Path("a.tif").rename("renamed.tif")
    assert_holds(source := open_frames("renamed.tif"), FRAMES[:6:3])
    assert "5 of the 200 planes" in source.warnings[0]
    write_set({(0, 0): "a.tif", (2, 0): "a.tif"})
    with pytest.raises(InputError, match=r"2 of the 4 planes .* gaps"):
        open_frames("a.tif")


def test_colours_are_those_that_pillow_gives():
    grey = noise((6, 7), "u1")
    reversed_greys = np.tile(257 * np.arange(256, dtype="u2")[::-1], (3, 1))
    for pixels, options, mode in (
        (grey, {"photometric": "miniswhite"}, "L"),
        (grey > 99, {"photometric": "miniswhite", "software": "A scanner"}, "1"),
        (grey, {"colormap": reversed_greys}, "L"),
        (grey, {"colormap": reversed_greys[:, ::-1]}, "L"),
        (noise((6, 7, 4), "u1"), {"photometric": "separated"}, "RGB"),
    ):
        tifffile.imwrite("a.tif", pixels, **options)
        with Image.open("a.tif") as image:
            assert_holds(source := open_frames("a.tif"), np.asarray(image.convert(mode))[None])
        assert "colours" in source.fingerprint()["meaning"]


def test_white_is_zero_is_only_display_in_imagej_and_in_tifffiles_masks():
    grey = noise((6, 7), "u1")
    options = {"photometric": "miniswhite", "description": "ImageJ=1.54f\n", "metadata": None}
    tifffile.imwrite("a.tif", grey, **options)
    assert_holds(open_frames("a.tif"), grey[None])
    tifffile.imwrite("a.tif", grey > 99)
    assert_holds(open_frames("a.tif"), grey[None] > 99)


def test_pilatus():
    frame = noise((6, 7), "i4")
    frame[2], frame[4, 4] = -1, -2
    header = PILATUS_HEADER.format(second=0, angle=0)
    tifffile.imwrite("a.tif", frame, description=header, metadata=None)
    source = open_frames("a.tif")
    np.testing.assert_array_equal(read(source)[0] == source.invalid_value, frame < 0)
    assert source.description.saturation == 1048500


@pytest.mark.parametrize("compression", [None, "lzw"])
def test_fei_caption_and_pixel_size(compression):
    text = (
        "[Scan]\r\nPixelWidth=2e-9\r\nPixelHeight=3e-9\r\n[Image]\r\nResolutionX=7\r\nResolutionY=4"
    )
    tags = [(34682, "s", 0, text, True)]
    tifffile.imwrite("a.tif", TZCYX[0, 0, 0], extratags=tags, compression=compression)
    assert_holds(source := open_frames("a.tif"), TZCYX[0, 0, :1, :4])
    assert source.description.pixel_size == PixelSize(3e-9, 2e-9, "m")


@pytest.mark.parametrize(
    "text",
    ["0\r\nAP_IMAGE_PIXEL_SIZE\r\nImage Pixel Size = 4.0 nm\r\n", "0\r\n0\r\n0\r\n8e-009\r\n"],
)
def test_zeiss_pixel_size(text):
    tifffile.imwrite("a.tif", noise((2, 2048), "u1"), extratags=[(34118, "s", 0, text, True)])
    assert open_frames("a.tif").description.pixel_size == PixelSize(4e-9, 4e-9, "m")


@pytest.mark.parametrize(
    ("per_unit", "unit", "metres"),
    [(300, 2, None), (118.11, 3, None), (1, 3, None), (2e4, 3, 5e-7)],
)
def test_a_print_size_is_no_pixel_size(per_unit, unit, metres):
    tifffile.imwrite("a.tif", noise(), resolution=(per_unit, per_unit), resolutionunit=unit)
    size = open_frames("a.tif").description.pixel_size
    assert (size and size.rows) == metres


def test_one_series_of_pages_that_differ():
    with tifffile.TiffWriter("a.tif") as tiff:
        for frame in noise():
            tiff.write(frame, metadata=None)
            tiff.write(frame[:4].astype("u1"), metadata=None)
    with pytest.raises(InputError, match=r"a\.tif::0"):
        open_frames("a.tif")
    assert_holds(open_frames("a.tif::0"), noise())
    assert_holds(open_frames("a.tif::1"), noise()[:, :4].astype("u1"))
    with pytest.raises(InputError, match=r"no series 2 \(::0 is 7 x \(9, 11\)"):
        open_frames("a.tif::2")


@pytest.mark.parametrize("interleave", ["pixel", "band"])
def test_geotiff(interleave, tmp_path):
    import rasterio

    bands = noise((2, 6, 7), "i2") // 8
    bands[:, 0, 0] = -9999
    place = {"crs": "EPSG:32610", "transform": rasterio.Affine(30, 0, 5e5, 0, -20, 4e6)}
    options = {"dtype": "int16", "nodata": -9999, "interleave": interleave, **place}
    with rasterio.open("a.geotiff", "w", "GTiff", 7, 6, 2, **options) as file:
        file.write(bands)
        file.scales, file.offsets, file.descriptions = (0.5, 0.5), (7, 7), ("ground", "canopy")
    fsspec.filesystem("memory").put_file("a.geotiff", url := f"memory://{tmp_path.name}/a")
    for given in ("a.geotiff", ".", url):
        source = open_frames(given, channel="canopy")
        assert_holds(source, np.where(bands == -9999, np.nan, 7 + bands / 2)[1:])
        assert source.description.place.transform == (30, 0, 5e5, 0, -20, 4e6)
        assert rasterio.CRS.from_wkt(source.description.place.crs).to_epsg() == 32610
        assert source.description.pixel_size == PixelSize(20, 30, "m")


def eer_stream(events):
    """Seven bits count the empty pixels before an electron, and four say where in its pixel."""
    codes, done = [], 0
    for place in [*np.flatnonzero(events).tolist(), events.size]:
        skips, rest = divmod(place - done, 127)
        codes += [(127, 7)] * skips + [(rest, 7)] + [(5, 4)] * (place < events.size)
        done = place + 1
    bits = "".join(f"{value:0{width}b}" for value, width in reversed(codes))
    return int(bits, 2).to_bytes(2 * (len(bits) // 16 + 1), "little")


def test_eer():
    events = noise((3, 32, 32)) < 600
    events[:, -1, -1] = False
    header = (
        b'<metadata><item name="sensorPixelSize.width" unit="m">1e-10</item>'
        b'<item name="sensorPixelSize.height" unit="m">1e-10</item></metadata>'
    )
    tags = [(65001, 7, len(header), header, True)]
    with tifffile.TiffWriter("a.eer", bigtiff=True) as tiff:
        tiff.write(events.sum(axis=0, dtype="u2"), extratags=tags, metadata=None)
        for frame in events:
            options = {"compression": "zlib", "rowsperstrip": 32, "metadata": None}
            tiff.write(iter([eer_stream(frame)]), shape=frame.shape, dtype="u1", **options)
    with tifffile.TiffFile("a.eer", mode="r+") as tiff:
        for page in list(tiff.pages)[1:]:
            page.tags["Compression"].overwrite(65001)
            page.tags["BitsPerSample"].overwrite(1)
    assert_holds(source := open_frames("a.eer"), events)
    assert source.description.pixel_size == PixelSize(1e-10, 1e-10, "m")


@pytest.mark.parametrize("dtype", ["u2", "i8", "f4"])
@pytest.mark.parametrize("channels", [0, 2, 3, "named"])
@pytest.mark.parametrize("scan", [(), ("t", "z"), ("y", "x")])
def test_an_export_keeps_the_description(dtype, channels, scan):
    count = 3 if channels == "named" else channels
    frames = noise((6, 5, 7, count) if count else (6, 5, 7), dtype)
    attrs = {"pixel_size": [0.5, 0.25], "pixel_size_unit": "um", "exposure_s": 0.1}
    attrs |= {"invalid_value": 9, "saturation_value": 4000, "source_facts": '{"threshold_ev": 5}'}
    attrs |= {"scan_axes": scan, "scan_shape": [2, 3]} if scan else {}
    attrs |= {"channel_names": [*NAMES, "<&>"]} if channels == "named" else {}
    coordinates = {
        "time": ("frame", 1.6e9 + np.arange(6) ** 2, {"units": "s"}),
        "pixel_mask": (("row", "col"), np.eye(5, 7, dtype=bool)),
    }
    dims = ("frame", "row", "col", "channel")[: frames.ndim]
    array = xr.DataArray(frames, coordinates, dims, "frames", attrs)
    write_tiff(Path("a.tif"), array.chunk(frame=4, row=3))
    assert_holds(source := open_frames("a.tif"), read(open_frames(array)))
    assert source.description == open_frames(array).description
    assert source.description.mask.sum() == 5
    with tifffile.TiffFile("a.tif") as tiff:
        page = tiff.pages.first
        assert (page.resolution, page.resolutionunit.name) == ((4e4, 2e4), "CENTIMETER")
        assert (page.photometric.name == "RGB") == (channels == 3)
        assert tiff.is_ome == (dtype != "i8" and channels != 2)
        is_ome, tag = tiff.is_ome, page.tags[65117].offset
    # Without gpuflow's own tag, there is what other programs see.
    with Path("a.tif").open("r+b") as file:
        os.pwrite(file.fileno(), struct.pack("<H", 65118), tag)
    public, said = open_frames("a.tif").description, source.description
    assert public.pixel_size == said.pixel_size
    if is_ome:
        assert (public.channels, public.exposure) == (said.channels, 0.1)
        assert public.per_frame["time"].tolist() == [0, 1, 4, 9, 16, 25]


@pytest.mark.parametrize("flavour", ["imagej", "ome"])
def test_many_pages_that_tifffile_called_channels_are_frames_with_a_warning(flavour):
    pages = np.arange(6 * 5 * 7, dtype="u2").reshape(6, 5, 7)
    tifffile.imwrite("a.tif", pages, **{flavour: True})
    source = open_frames("a.tif")
    np.testing.assert_array_equal(source.fetch(()), pages)
    assert "calls them channels" in source.warnings[0]
