"""Exports, read back by each format's own library."""

import json

import h5py
import numpy as np
import pytest
import tifffile

import gpuflow
from gpuflow import measure_pedestal
from gpuflow.jobs.detector import selection
from tests.gpuflow.helpers import brute_force, random_frames

FRAMES = random_frames((9, 5, 7))
EXPECTED = brute_force(FRAMES, 3, 2, 14)


@pytest.fixture(scope="module")
def histogram(tmp_path_factory):
    out = tmp_path_factory.mktemp("export") / "out.zarr"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "CHUNK_BYTES", 150)  # ragged chunks along rows and columns
        return gpuflow.pixel_histogram(
            FRAMES, out, n_bins=3, xmin=2, xmax=14, device="cpu", quiet=True
        )


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_hdf5_holds_everything(histogram):
    gpuflow.export(histogram, "all.h5")
    with h5py.File("all.h5") as file:
        for name, expected in EXPECTED.items():
            np.testing.assert_array_equal(file[name], expected)
        assert file["counts"].dtype == np.uint32
        assert file["counts"].attrs["units"] == "count"
        assert [axis.label for axis in file["counts"].dims] == ["row", "col", "bin"]
        assert file["counts"].dims[2][0][...].tolist() == [4, 8, 12]
        assert file["bin_edges"][...].tolist() == [2, 6, 10, 14]
        assert json.loads(file.attrs["parameters"])["n_bins"] == 3


def test_a_file_gets_the_main_array_or_the_one_named(histogram, command):
    location = histogram.encoding["source"]
    for dest, *options in (["a.npy"], ["a.TIFF"], ["b.tif", "--array", "overflow"]):
        assert command("export", location, dest, *options)[0] == 0
    np.testing.assert_array_equal(np.load("a.npy"), EXPECTED["counts"].astype("u4"), strict=True)
    with tifffile.TiffFile("a.TIFF") as tiff:
        assert len(tiff.pages) == 3
        np.testing.assert_array_equal(tiff.asarray(), EXPECTED["counts"].transpose(2, 0, 1))
    np.testing.assert_array_equal(tifffile.imread("b.tif"), EXPECTED["overflow"])


def test_a_folder_gets_a_file_for_each_array(histogram):
    names = {"counts", "underflow", "overflow", "invalid", "saturated"}
    assert {path.stem for path in gpuflow.export(histogram, "t", format="tif")} == names
    assert {p.stem for p in gpuflow.export(histogram, "n")} == {
        *names,
        "row",
        "col",
        "bin",
        "bin_edges",
    }
    np.testing.assert_array_equal(np.load("n/underflow.npy"), EXPECTED["underflow"])
    assert [path.name for path in gpuflow.export(histogram, "h", format="h5")] == ["histogram.h5"]


@pytest.mark.parametrize("dest", ["frames.h5", "frames.tif", "frames.npy"])
@pytest.mark.parametrize("shape", [(9, 5, 7), (3, 5, 7, 3), (3, 5, 7, 2)])
def test_ingested_frames_come_back_as_they_were(dest, shape):
    frames = random_frames(shape)
    gpuflow.export(gpuflow.ingest(frames, "in.zarr", chunks=(2, 3, 4), quiet=True), dest)
    source = gpuflow.open_frames(dest)
    np.testing.assert_array_equal(source.fetch(source.whole), frames, strict=True)


@pytest.mark.filterwarnings("ignore:No sample is in gain stage")
@pytest.mark.parametrize("dest", ["dark.tif", "dark.npy", "dark.h5::/pedestal"])
def test_an_exported_pedestal_serves_as_one(dest):
    dark = measure_pedestal(FRAMES, "dark.zarr", gain_stages=True, quiet=True)
    gpuflow.export(dark, dest.partition("::")[0])
    result = gpuflow.pixel_histogram(
        FRAMES, "out", n_bins=3, xmin=-6, xmax=6, pedestal=dest, quiet=True
    )
    expected = brute_force(FRAMES - FRAMES.mean(axis=0), 3, -6, 6)
    np.testing.assert_array_equal(result.counts, expected["counts"])


def test_no_frames():
    result = gpuflow.ingest(FRAMES[:0], "in.zarr", quiet=True)
    gpuflow.export(result, "none.npy"), gpuflow.export(result, "none.h5")
    assert np.load("none.npy").shape == (0, 5, 7)


@pytest.mark.parametrize(
    ("dest", "options", "message"),
    [
        ("a.csv", {}, "choose from .h5, .tif, .npy, a folder"),
        ("a", {"format": "png"}, "choose from h5, tif and npy"),
        ("a.npy", {"format": "tif"}, "by its suffix"),
        ("a.npy", {"arrays": ["counts", "invalid"]}, "holds one array"),
        ("a.h5", {"arrays": ["gain"]}, "no array 'gain'; choose from bin, "),
        ("a", {"arrays": ["counts", "bin"], "format": "tif"}, "bin holds no image"),
    ],
)
def test_a_refused_export_leaves_nothing(histogram, tmp_path, dest, options, message):
    with pytest.raises(gpuflow.InputError, match=message):
        gpuflow.export(histogram, dest, **options)
    assert not list(tmp_path.iterdir())
