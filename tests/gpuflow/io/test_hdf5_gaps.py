"""Virtual datasets of any pattern, and HDF5 files that were not written to the end."""

import subprocess
import sys
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuflow.errors import InputError
from gpuflow.io.readers import open_frames
from tests.gpuflow.io.test_read_arrays import assert_holds

FRAMES = np.random.default_rng(3).integers(0, 4, (12, 6, 10), "u2")
TOP = 65535


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def virtual(path, shape, mappings, dtype="u2", prefix=""):
    """Each mapping has where it is placed, its source's samples, and what is taken of them."""
    layout = h5py.VirtualLayout(shape, dtype)
    for k, (placed, samples, taken) in enumerate(mappings):
        with h5py.File(path.parent / f"w{k}.h5", "w") as file:
            file["data"] = samples
        layout[placed] = h5py.VirtualSource(f"{prefix}w{k}.h5", "data", samples.shape)[taken]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("data", layout, fillvalue=np.iinfo(dtype).max)
    return path


@st.composite
def patterns(draw, length):
    block = draw(st.sampled_from([n for n in (1, 2, 3) if length % n == 0]))
    start, stride = draw(st.integers(0, 2)), block + draw(st.integers(0, 2))
    return h5py.MultiBlockSlice(start, stride, length // block, block)


@settings(max_examples=40, deadline=None)
@given(st.data())
def test_any_moved_pattern_reads_as_hdf5_reads_it_in_place(tmp_path_factory, data):
    folder, mappings = tmp_path_factory.mktemp("virtual"), []
    for k in range(2):
        lengths = [data.draw(st.sampled_from([1, 2, 3, 4])) for _ in range(3)]
        placed, taken = (tuple(data.draw(patterns(n)) for n in lengths) for _ in range(2))
        mappings.append((placed, np.arange(14**3, dtype="u2").reshape(14, 14, 14) + k, taken))
    with h5py.File(virtual(folder / "a.h5", (14, 14, 14), mappings)) as file:
        expected = file["data"][...]
    expected = expected[: np.flatnonzero((expected != TOP).any(axis=(1, 2)))[-1] + 1]
    source = open_frames(virtual(folder / "b.h5", (14, 14, 14), mappings, prefix="raw/"))
    np.testing.assert_array_equal(source.fetch(source.whole), expected)
    region = tuple(slice(data.draw(st.integers(0, n - 1)), n) for n in expected.shape)
    np.testing.assert_array_equal(source.fetch(region), expected[region])


def test_moved_runs_that_are_folded_into_a_scan():
    mappings = [(np.s_[:2], FRAMES[:8], ...), (np.s_[2], FRAMES[8:], ...)]
    source = open_frames(virtual(Path("a.h5"), (3, 4, 6, 10), mappings, prefix="raw/"))
    assert_holds(source, FRAMES)
    assert list(source.description.scan.values()) == [3, 4]
    assert "moved sources of a virtual dataset" in source.fingerprint()["meaning"]


def test_samples_are_clipped_to_a_virtual_type_as_hdf5_clips_them():
    wide = FRAMES.astype("u4") * 0x55555555
    with h5py.File(virtual(Path("a.h5"), wide.shape, [(..., wide, ...)], "i4")) as file:
        assert_holds(open_frames("a.h5"), file["data"][...])


def test_a_pattern_that_only_hdf5_can_read_is_refused_once_moved():
    samples = np.arange(2 * 151 * 149, dtype="u2").reshape(2, 151, 149)
    mappings = [(..., samples, ...)]
    assert_holds(
        open_frames(virtual(Path("a.h5"), (2, 149, 151), mappings)), samples.reshape(2, 149, 151)
    )
    with pytest.raises(InputError, match=r"w0\.h5, a moved"):
        open_frames(virtual(Path("b.h5"), (2, 149, 151), mappings, prefix="raw/"))


@pytest.mark.parametrize("fill", [None, 0])
@pytest.mark.parametrize("length", [1, 4])
def test_an_aborted_run_ends_with_its_last_frame(length, fill):
    with h5py.File("a.h5", "w") as file:
        options = {"chunks": (length, 6, 10), "fillvalue": fill, **hdf5plugin.Bitshuffle()}
        file.create_dataset("data", (10**9, 6, 10), "u2", **options)[:6] = FRAMES[:6]
    source = open_frames("a.h5")
    assert_holds(source, FRAMES[:6])
    assert (source.invalid_value, bool(source.packing)) == (None, True)
    assert "were never written" in source.warnings[0]
    assert source.fingerprint()["meaning"]


@pytest.mark.parametrize(
    ("dtype", "read_as", "mark"), [("u2", "u2", TOP), ("u1", "i2", 32767), ("f4", "f4", np.nan)]
)
@pytest.mark.parametrize("maxshape", [None, (12, None, 10)])
def test_unwritten_chunks_are_invalid_and_written_values_are_not(dtype, read_as, mark, maxshape):
    frames = FRAMES * 85
    with h5py.File("a.h5", "w", libver="latest") as file:
        data = file.create_dataset(
            "data", frames.shape, dtype, chunks=(1, 3, 10), maxshape=maxshape
        )
        data[:4], data[5, 3:], data[6:] = frames[:4], frames[5, 3:], frames[6:]
    expected = frames.astype(read_as)
    expected[4], expected[5, :3] = mark, mark
    source = open_frames("a.h5")
    assert_holds(source, expected)
    assert source.invalid_value == (None if dtype == "f4" else mark)


@pytest.mark.parametrize(("fill", "expected"), [(0, 0), (9, 9), (-1, 32767)])
def test_tiles_left_out_on_purpose_hold_the_fill_value(fill, expected):
    with h5py.File("a.h5", "w") as file:
        data = file.create_dataset("data", FRAMES.shape, "i2", chunks=(1, 3, 10), fillvalue=fill)
        data[:, :3] = FRAMES[:, :3]
    frames = FRAMES.astype("i2")
    frames[:, 3:] = expected
    assert_holds(open_frames("a.h5"), frames)


@pytest.mark.parametrize("swmr", [True, False])
def test_a_file_that_its_writer_left_open(swmr):
    writer = f"""
import os, h5py
file = h5py.File("a.h5", "w", libver="latest")
data = file.create_dataset("data", (0, 6, 10), "u2", maxshape=(None, 6, 10), chunks=(1, 6, 10))
if {swmr}:
    file.swmr_mode = True
data.resize(12, axis=0)
data[:9] = 5
file.flush()
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", writer], check=True)
    if swmr:
        assert_holds(open_frames("a.h5"), np.full((9, 6, 10), 5, "u2"))
    else:
        with pytest.raises(InputError, match="h5clear"):
            open_frames("a.h5")
