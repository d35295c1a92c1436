"""CBF, EDF, SMV, Bruker, mar345, MRC and MIB, and knowing a file by its first bytes."""

import bz2
import gzip
import os
import sys
import zlib
from datetime import UTC, datetime
from pathlib import Path

import fsspec
import numpy as np
import pytest
import tifffile

from gpuflow.errors import DamagedDataError, InputError, MissingExtraError
from gpuflow.io.description import PixelSize
from gpuflow.io.readers import formats, open_frames
from tests.gpuflow.io.detector_files import edf_frame, mib_bytes, mrc_bytes, write_cbf
from tests.gpuflow.io.test_read_arrays import assert_holds, noise, read

FRAMES = noise((6, 9, 11)) // 16
# mar345 is square. Both it and Bruker keep high values in a table.
PLATE = noise((1, 16, 16), "u4") // 4 + 70_000 * np.eye(16, dtype="u4")


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def by_fabio(kind, frames, **header):
    def write(path):
        import fabio

        image = fabio.factory(f"{kind}image")
        image.header.update(header)
        image.data = frames[0]
        if kind == "mar345":
            image.byteorder = "<"
        for frame in frames[1:]:
            image.append_frame(data=frame)
        image.write(path)

    return write, frames


def by_mrcfile(path, frames=FRAMES, **header):
    import mrcfile

    with mrcfile.new(path, frames, overwrite=True) as file:
        file.voxel_size = (1.5, 2.5, 4)
        file.set_extended_header(np.zeros(100, "V1"))
        for key, value in header.items():
            file.header[key] = value


WRITERS = {
    "cbf": (lambda path: write_cbf(path, FRAMES[0].astype("i4")), FRAMES[:1].astype("i4")),
    "edf": by_fabio("edf", FRAMES),
    "smv": by_fabio("dtrek", FRAMES[:1], BYTE_ORDER="big_endian"),
    "gfrm": by_fabio("bruker", PLATE, NOVERFL=int((PLATE >= 255).sum())),
    "sfrm": by_fabio("bruker100", PLATE.astype("i4")),
    "mar2300": by_fabio("mar345", PLATE),
    "mrcs": (by_mrcfile, FRAMES),
    "mib": (lambda path: Path(path).write_bytes(mib_bytes(FRAMES)), FRAMES),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_route_gives_the_same(suffix, tmp_path):
    write, frames = WRITERS[suffix]
    write(path := f"a.{suffix}")
    content, url = Path(path).read_bytes(), f"memory://{tmp_path.name}/{path}"
    fsspec.filesystem("memory").pipe_file(url, content)
    Path("folder").mkdir()
    copies = {
        f"{path}.gz": gzip.compress(content),
        "b.bz2": bz2.compress(content),
        "folder/a.0001": content,
        "misnamed.tif": content,
    }
    for name, copy in copies.items():
        Path(name).write_bytes(copy)
    for given in (path, url, "folder", "folder/*", *copies):
        assert_holds(source := open_frames(given), frames)
        assert source.description == open_frames(path).description


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_cut_file_never_gives_other_frames(suffix):
    write, frames = WRITERS[suffix]
    write(path := f"a.{suffix}")
    size, refused = Path(path).stat().st_size, 0
    for cut in [*range(size - 1, size - 200, -13), *range(size - 200, 0, -size // 20), 0]:
        os.truncate(path, cut)
        try:
            found = read(source := open_frames(path))
        except DamagedDataError:
            refused += 1
        else:
            np.testing.assert_array_equal(found, frames[: len(found)])
            assert len(found) == len(frames) or "cut short" in source.warnings[0]
    assert refused


@pytest.mark.parametrize("suffix", ["cbf", "edf", "sfrm", "mar2300", "mrcs"])
def test_the_missing_extra_is_named(suffix, monkeypatch):
    WRITERS[suffix][0](f"a.{suffix}")
    module, extra = ("mrcfile", "mrc") if suffix == "mrcs" else ("fabio", "fabio")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=rf"gpuflow\[{extra}\]"):
        open_frames(f"a.{suffix}")


def test_a_pilatus_scan_keeps_its_header_and_marks():
    frames = FRAMES.astype("i4")
    frames[:, 4], frames[:, 1, 1] = -1, -2
    for number, frame in enumerate(frames):
        write_cbf(f"a_{number}.cbf", frame, number)
    source = open_frames(".")
    said = source.description
    assert_holds(source, np.where(frames < 0, source.invalid_value, frames))
    assert (said.saturation, said.exposure) == (1048500, 0.0977)
    assert said.pixel_size == PixelSize(172e-6, 172e-6, "m")
    assert (said.facts["threshold_ev"], said.facts["wavelength_m"]) == (6331, 0.9795e-10)
    start = datetime(2021, 3, 4, 5, 6, 0, 250_000, UTC).timestamp()
    assert said.per_frame["time"].tolist() == [start + second for second in range(6)]
    assert said.per_frame["angle_deg"].tolist() == [step / 4 for step in range(6)]


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        (b"\x0c\x1a\x04\xd5\x80", b"\x0c\x1a\x04\xd5\x7f", DamagedDataError, "MD5"),
        (b"x-CBF_BYTE_OFFSET", b"x-CBF_PACKED", InputError, "CBF_PACKED"),
        (b"Second-Dimension: 9", b"Second-Dimension: 9000000000", DamagedDataError, "claims"),
    ],
)
def test_a_cbf_that_cannot_be_trusted(old, new, error, message):
    write_cbf("a.cbf", FRAMES[0].astype("i4") + 200)
    Path("a.cbf").write_bytes(Path("a.cbf").read_bytes().replace(old, new))
    with pytest.raises(error, match=message):
        read(open_frames("a.cbf"))


EDF_LAYOUTS = {
    "big-endian": lambda n, frame: edf_frame(frame.astype(">u2")),
    "headers of several lengths": lambda n, frame: edf_frame(frame, 512 * (1 + n % 3)),
    "compressed": lambda n, frame: edf_frame(
        frame, body=zlib.compress(frame.tobytes()), Compression="ZCompression"
    ),
}


@pytest.mark.parametrize("kind", EDF_LAYOUTS)
def test_edf_layouts_are_read_as_fabio_reads_them(kind):
    import fabio

    Path("a.edf").write_bytes(b"".join(EDF_LAYOUTS[kind](*each) for each in enumerate(FRAMES)))
    with fabio.open("a.edf") as image:
        np.testing.assert_array_equal([frame.data for frame in image.frames()], FRAMES)
    assert_holds(open_frames("a.edf"), FRAMES)


def test_edf_dummies_sizes_and_times():
    frames = FRAMES.astype("f4")
    frames[:, 0, :3] = -10, -10.05, -10.5
    header = {"Dummy": -10, "DDummy": 0.1, "PSize_1": 1e-4, "PSize_2": 2e-4}
    records = [edf_frame(frame, time_of_frame=n / 2, **header) for n, frame in enumerate(frames)]
    Path("a.edf").write_bytes(b"".join(records))
    frames[:, 0, :2] = np.nan
    assert_holds(source := open_frames("a.edf"), frames)
    assert source.description.pixel_size == PixelSize(2e-4, 1e-4, "m")
    assert source.description.per_frame["time"].tolist() == [0, 0.5, 1, 1.5, 2, 2.5]
    Path("a.edf").write_bytes(edf_frame(0 * FRAMES, Dummy=0, DDummy=0.1))
    assert_holds(source := open_frames("a.edf"), 0 * FRAMES)
    assert source.invalid_value is None
    Path("a.edf").write_bytes(edf_frame(FRAMES[0]) + edf_frame(FRAMES[0, :5]))
    with pytest.raises(InputError, match="Frame 2 of the EDF"):
        open_frames("a.edf")


def test_an_adsc_header():
    text = (
        "{\nHEADER_BYTES=  512;\nDIM=2;\nBYTE_ORDER=little_endian;\nTYPE=unsigned_short;\n"
        "SIZE1=11;\nSIZE2=9;\nPIXEL_SIZE=0.1026;\nTIME=2.0;\nCCD_IMAGE_SATURATION=65535;\n}\f"
    )
    Path("a.img").write_bytes(text.ljust(512).encode() + FRAMES[0].tobytes())
    assert_holds(source := open_frames("a.img"), FRAMES[:1])
    said = source.description
    assert (said.pixel_size.rows, said.exposure, said.saturation) == (102.6e-6, 2, 65535)


@pytest.mark.parametrize("dtype", ["i1", ">i2", "f2", ">f4"])
def test_mrc_types_and_voxel_size(dtype):
    by_mrcfile("a.mrc", frames := (FRAMES.astype("i2") % 200 - 100).astype(dtype))
    assert_holds(source := open_frames("a.mrc"), frames)
    assert source.description.pixel_size == PixelSize(2.5e-10, 1.5e-10, "m")


def test_mrc_axes():
    by_mrcfile("a.mrc", mapc=3, mapr=1, maps=2)
    assert_holds(open_frames("a.mrc"), np.moveaxis(FRAMES, 2, 0))
    by_mrcfile("a.mrc", FRAMES.reshape(2, 3, 9, 11))
    assert_holds(source := open_frames("a.mrc"), FRAMES)
    assert source.description.scan == {"volume": 2, "z": 3}


@pytest.mark.parametrize(
    ("fields", "dtype"),
    [
        ({}, "u1"),
        ({"version": (108, "i", 20140)}, "i1"),
        ({"range": (76, "2f", -100, 100)}, "i1"),
        ({"version": (108, "i", 20140), "range": (76, "2f", 0, 255)}, "u1"),
        ({"imod": (152, "2i", 1146047817, 0)}, "u1"),
        ({"imod": (152, "2i", 1146047817, 1)}, "i1"),
    ],
)
def test_the_sign_of_mrc_bytes(fields, dtype):
    frames = noise(dtype=dtype)
    Path("a.mrc").write_bytes(mrc_bytes(frames.shape, 0, frames.tobytes(), ">", **fields))
    assert_holds(source := open_frames("a.mrc"), frames)
    assert source.description.pixel_size is None


def test_mrc_of_four_bits_and_of_complex_numbers():
    padded = noise((6, 9, 12), "u1") % 16
    body = (padded[..., ::2] + 16 * padded[..., 1::2]).tobytes()
    Path("a.mrc").write_bytes(mrc_bytes((6, 9, 11), 101, body))
    assert_holds(open_frames("a.mrc"), padded[..., :11])
    by_mrcfile("a.mrc", FRAMES.astype("c8"))
    with pytest.raises(InputError, match="MRC file of complex"):
        open_frames("a.mrc")


@pytest.mark.parametrize("lines", ["ScanX:\t3\r\nScanY:\t2", "Frames per Trigger (Number):\t3"])
def test_a_merlin_scan(lines):
    Path("a.hdr").write_text(f"HDR,\t\r\nFrames in Acquisition (Number):\t6\r\n{lines}\r\nEnd\t")
    Path("a.mib").write_bytes(mib_bytes(FRAMES))
    for given in ("a.mib", "a.hdr", "."):
        assert_holds(source := open_frames(given), FRAMES)
        said = source.description
        assert (said.scan, said.saturation, said.exposure) == ({"y": 2, "x": 3}, 4095, 0.001)
    start = datetime(2021, 10, 4, 16, 57, 48, tzinfo=UTC).timestamp()
    np.testing.assert_allclose(said.per_frame["time"] - start, np.arange(6) / 500, atol=1e-6)
    assert said.per_frame["frame_number"].tolist() == [1, 2, 3, 4, 5, 6]
    Path("a.mib").write_bytes(mib_bytes(FRAMES[:4]))
    assert not open_frames("a.mib").description.scan
    assert "4 of the 6 frames" in open_frames("a.mib").warnings[0]


def test_merlin_counters_are_channels_and_raw_is_refused():
    Path("a.mib").write_bytes(mib_bytes(FRAMES, counters=2))
    assert_holds(open_frames("a.mib", channel="counter_1"), FRAMES[1::2])
    assert open_frames("a.mib").description.facts["threshold_ev"] == [57_000, 90_000]
    Path("a.mib").write_bytes(mib_bytes(FRAMES, "R64"))
    with pytest.raises(InputError, match="R64"):
        open_frames("a.mib")


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("DM3", b"\0\0\0\3\0\0\x10\0\0\0\0\1\1\0\0\0\0\x0e"),
        ("DM4", b"\0\0\0\4" + (4096).to_bytes(8) + b"\0\0\0\1\1\0"),
        ("SER", b"II\x97\x01\x20\x02"),
        ("HDF4", b"\x0e\x03\x13\x01"),
        ("netCDF classic", b"CDF\1"),
        ("FITS", b"SIMPLE  =                    T"),
        ("CZI", b"ZISRAWFILE"),
        ("ND2", b"\xda\xce\xbe\x0a"),
        ("LIF", b"p\0\0\0\x10\0\0\0*\x05\0\0\0<\0L\0"),
        ("video", b"\0\0\0\x20ftypisom"),
    ],
)
@pytest.mark.parametrize("file", ["a.dat", "a.hdf", "a.tif"])
def test_a_refusal_names_the_format(name, start, file):
    Path(file).write_bytes(start.ljust(4096, b"\0"))
    for given in (file, ".", "*"):
        with pytest.raises(InputError, match=f"{name} format"):
            open_frames(given)


def test_a_shape_and_type_still_read_any_body():
    Path("a.mrc").write_bytes(mrc_bytes(FRAMES.shape, 6, FRAMES.tobytes()))
    assert_holds(open_frames("a.mrc", frame_shape=(9, 11), dtype="u2", offset=1024), FRAMES)


def test_one_sample_judges_an_unknown_suffix(monkeypatch):
    frames, sniffed, sniff = noise((120, 2, 5)), [], formats.format_by_content
    for number, frame in enumerate(frames):
        tifffile.imwrite(f"scan.{number:04}", frame)
    Path("notes.txt").write_text("A scan")
    monkeypatch.setattr(formats, "format_by_content", lambda f: sniffed.append(f) or sniff(f))
    np.testing.assert_array_equal(read(open_frames(".")), frames)
    assert [Path(file).name for file in sniffed] == ["scan.0000", "notes.txt"]


def test_a_mask_or_a_backup_beside_images_is_no_frame_and_a_preview_no_run():
    for number, frame in enumerate(FRAMES):
        tifffile.imwrite(f"{number}.tif", frame)
        tifffile.imwrite(f"{number}.tif.bak", frame)
    Path("mask.edf").write_bytes(edf_frame(FRAMES[0]))
    assert_holds(open_frames("."), FRAMES)
    for number, frame in enumerate(FRAMES):
        Path(f"{number}.edf").write_bytes(edf_frame(frame))
    with pytest.raises(InputError, match="mixes formats"):
        open_frames(".")
