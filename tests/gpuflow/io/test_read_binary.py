"""npy, npz and headerless binary files, and finding a file at all."""

import os
import tracemalloc
import zipfile

import fsspec
import numpy as np
import pytest

from gpuflow.errors import DamagedDataError, InputError
from gpuflow.io.readers import binary, files, open_frames
from tests.gpuflow.io.test_read_arrays import assert_holds, noise, read, whole


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["u1", "<u2", ">i4", ">f8", "?"])
@pytest.mark.parametrize(("scratch", "gap"), [(1 << 20, 1 << 13), (1 << 20, 0), (40, 0), (450, 99)])
def test_npy_by_every_way_of_reading(tmp_path, monkeypatch, order, dtype, scratch, gap):
    monkeypatch.setattr(binary, "_SCRATCH_BYTES", scratch)
    monkeypatch.setattr(files, "LOCAL_GAP_BYTES", gap)
    frames = np.asarray(noise(dtype=dtype), order=order)
    np.save(tmp_path / "é 1.npy", frames)
    assert_holds(open_frames(tmp_path / "é 1.npy"), frames)


@pytest.mark.parametrize("version", [(2, 0), (3, 0)])
def test_npy_versions_without_a_suffix(tmp_path, version):
    with (tmp_path / "a").open("wb") as file:
        np.lib.format.write_array(file, noise(), version)
    assert_holds(open_frames(tmp_path / "a"), noise())


@pytest.mark.parametrize("order", "CF")
def test_a_band_of_rows_takes_little_memory(tmp_path, order):
    path = tmp_path / "a.npy"
    np.lib.format.open_memmap(path, "w+", ">u2", (64, 1024, 512), order == "F")  # 64 MB
    source = open_frames(path)
    tracemalloc.start()
    read(source, (slice(0, 64), slice(4, 8), slice(0, 512)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 << 20


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_npz(tmp_path, save, order):
    frames, path = np.asarray(noise(dtype=">u2"), order=order), tmp_path / "a.npz"
    save(path, dark=frames[0], notes=np.array([{}]), run=frames)
    assert_holds(open_frames(path), frames)
    assert_holds(open_frames(f"{path}::dark"), frames[:1])
    assert open_frames(path).parallel == (save is np.savez)


def test_npz_asks_which_array(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, dark=noise(), bright=noise())
    with pytest.raises(InputError, match=r"bright \(7, 9, 11\), dark .*a.npz::bright"):
        open_frames(path)
    with pytest.raises(InputError, match="no array called 'x'; choose from: bright, dark"):
        open_frames(f"{path}::x")
    np.savez(path, times=np.arange(3))
    with pytest.raises(InputError, match=r"no stack of frames \(it has times"):
        open_frames(path)


def test_a_compressed_member_is_decoded_once(tmp_path, monkeypatch):
    frames, decoded = noise((40, 30, 30)), []
    np.savez_compressed(tmp_path / "a.npz", frames)
    source, original = open_frames(tmp_path / "a.npz"), zipfile.ZipExtFile.read

    def counting(stream, count):
        decoded.append(original(stream, count))
        return decoded[-1]

    monkeypatch.setattr(zipfile.ZipExtFile, "read", counting)
    parts = [read(source, (slice(i, i + 2), *whole(source)[1:])) for i in range(0, 40, 2)]
    np.testing.assert_array_equal(np.concatenate(parts), frames)
    assert frames.nbytes <= sum(map(len, decoded)) < 1.1 * frames.nbytes


def test_a_damaged_compressed_member(tmp_path):
    path = tmp_path / "a.npz"
    np.savez_compressed(path, noise((40, 30, 30)))
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(DamagedDataError, match=r"a\.npz::arr_0"):
        read(open_frames(path))


def test_headerless_binary(tmp_path):
    frames = noise(dtype=">u2")
    for name in ("a1.raw", "a2.raw"):
        (tmp_path / name).write_bytes(b"II*\0!" + frames.tobytes())
    for name, expected in (("a1.raw", frames), ("a*.raw", np.concatenate([frames, frames]))):
        big, little = (
            open_frames(tmp_path / name, frame_shape=(9, 11), dtype=dtype, offset=5)
            for dtype in (">u2", "<u2")
        )
        assert_holds(big, expected)
        assert big.fingerprint() != little.fingerprint()
    (tmp_path / "empty").touch()
    assert open_frames(tmp_path / "empty", frame_shape=(2, 3, 3), dtype="u1").shape == (0, 2, 3, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": None}, "--shape ROWS COLS and --dtype"),
        ({"frame_shape": None}, "--shape ROWS COLS and --dtype"),
        ({"offset": 2}, "4 frames of 20 bytes and 18 bytes over"),
        ({"offset": -20}, "from 0 to 100"),
        ({"offset": 120}, "from 0 to 100"),
        ({"frame_shape": (0, 5)}, "positive whole numbers"),
        ({"frame_shape": 5}, "positive whole numbers"),
        ({"dtype": "unit16"}, "not a data type"),
        ({"dtype": "O"}, "not real numbers"),
    ],
)
def test_bad_binary_options(tmp_path, options, message):
    (tmp_path / "a.bin").write_bytes(bytes(100))
    with pytest.raises(InputError, match=message):
        open_frames(tmp_path / "a.bin", **{"frame_shape": (2, 5), "dtype": "u2", **options})


@pytest.mark.parametrize("option", [{"frame_shape": (9, 11)}, {"dtype": "u2"}, {"offset": 128}])
def test_binary_options_on_other_formats(tmp_path, option):
    np.save(tmp_path / "a.npy", noise())
    for source in (tmp_path / "a.npy", tmp_path, tmp_path / "*.npy", noise()):
        with pytest.raises(InputError, match="records its own shape"):
            open_frames(source, **option)


def test_changed_cut_and_deleted_files(tmp_path):
    path = tmp_path / "a.npy"
    np.save(path, noise())
    source = open_frames(path)
    assert source.local_paths() == [str(path)]
    (before,) = source.stamps(whole(source))
    os.utime(path, (1, 1))
    assert list(source.stamps(whole(source))) != [before]
    os.truncate(path, path.stat().st_size - 1)
    for action in (lambda: read(source), lambda: open_frames(path)):
        with pytest.raises(DamagedDataError, match=r"a\.npy \(it is cut short"):
            action()
    path.unlink()
    assert [stamp.version for stamp in source.stamps(whole(source))] == [None]
    with pytest.raises(DamagedDataError, match=r"a\.npy \(it is missing"):
        read(source)


def test_pickles_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[{}]]))
    with pytest.raises(InputError, match="object values"):
        open_frames(tmp_path / "a.npy")


@pytest.mark.parametrize("suffix", ["npy", "npz", "tif", "png"])
@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>"])
def test_files_that_are_not_what_they_say(tmp_path, suffix, content):
    (tmp_path / f"a.{suffix}").write_bytes(content)
    with pytest.raises(DamagedDataError, match=f"a.{suffix}"):
        open_frames(tmp_path / f"a.{suffix}")


@pytest.mark.parametrize(
    ("name", "save"), [("a.npy", np.save), ("a.npz", np.savez), ("c.npz", np.savez_compressed)]
)
def test_urls(tmp_path, name, save):
    url = f"memory://{tmp_path.name}/{name}"
    with fsspec.open(url, "wb") as file:
        save(file, noise())
    assert_holds(open_frames(url), noise())
    assert open_frames(url).local_paths() == []
    with pytest.raises(InputError, match=f"did you mean {url}"):
        open_frames(url + "x")


def test_a_url_into_an_archive(tmp_path):
    with pytest.raises(InputError, match="unpack it"):
        open_frames(f"zip://run.npy::{tmp_path}/a.zip")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("runs/drak.npy", "did you mean .*/runs/dark.npy"),
        ("rnus/dark.npy", "did you mean .*/runs/dark.npy"),
        ("elsewhere/dark.npy", "there is no folder .*/elsewhere"),
        ("runs/x.zarr", "x.zarr was not found; check the path"),
        ("runs/*.png", "No file matches"),
        ("runs/dark.npy::x", "leave out ::x"),
        (".", r"has no npy, TIFF.*\(found: runs\)"),
    ],
)
def test_mistyped_paths(tmp_path, path, message):
    (tmp_path / "runs").mkdir()
    np.save(tmp_path / "runs/dark.npy", noise())
    with pytest.raises(InputError, match=message):
        open_frames(f"{tmp_path}/{path}")
    assert sorted(file.name for file in tmp_path.rglob("*")) == ["dark.npy", "runs"]


def test_archives_are_refused(tmp_path):
    path = tmp_path / "a.zarr.zip"
    path.write_bytes(bytes(8))
    for source in (tmp_path, path, f"{path}::/entry/data"):
        with pytest.raises(InputError, match="unpack it"):
            open_frames(source, frame_shape=(2, 2), dtype="u2")
