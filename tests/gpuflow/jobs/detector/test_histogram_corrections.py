"""Dark runs, and histograms with maps, selections and drift tracking."""

from contextlib import nullcontext

import h5py
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuflow
from gpuflow import measure_pedestal, pixel_histogram
from gpuflow.jobs.detector import counting, selection
from gpukernels.histogram import Drift
from tests.gpuflow.helpers import assert_histogram, files_under, random_frames, write_zarr
from tests.gpuflow.io.raw_sets import write_raw_set
from tests.gpukernels.histogram.reference import corrected, tracked

BINS = {"n_bins": 9, "xmin": -8.0, "xmax": 10.0}
FRAMES, DARKS = random_frames((40, 6, 10)), random_frames((12, 6, 10), seed=1)
MEAN = DARKS.mean(axis=0)
GAIN = np.random.default_rng(2).uniform(0.5, 2, (6, 10))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(selection, "_MIN_TILE_PIXELS", 4)
    monkeypatch.setattr(selection, "CHUNK_BYTES", 600)


def histogram(source=FRAMES, out="out.zarr", **options):
    return pixel_histogram(source, out, **{**BINS, "quiet": True, "overwrite": True, **options})


def pedestal(source=DARKS, out="dark.zarr", **options):
    return measure_pedestal(source, out, quiet=True, **options)


def test_pedestal_equals_numpy(device):
    result = pedestal(write_zarr("in.zarr", DARKS, (5, 6, 10)), device=device)
    np.testing.assert_array_equal(result.pedestal, MEAN)
    np.testing.assert_allclose(result.noise, DARKS.std(axis=0), rtol=1e-14)
    np.testing.assert_array_equal(result.total, DARKS.sum(axis=0))
    assert (result.n_samples == 12).all()
    assert result.summary["median_pedestal"] == np.median(MEAN)


def test_a_tree_of_merges_changes_no_bit_of_a_float_pedestal(threaded_cluster, small_tiles):
    darks = (FRAMES * np.logspace(-9, 9, 40)[:, None, None]).astype("float32")
    whole = pedestal(darks, "whole.zarr")
    with threaded_cluster(3) as client:
        merged = pedestal(write_zarr("in.zarr", darks, (2, 6, 10)), client=client)
    assert merged.merge_levels >= 1
    xr.testing.assert_equal(merged, whole)
    np.testing.assert_allclose(whole.noise, darks.std(axis=0, dtype=float), rtol=1e-8)


def test_the_worked_jungfrau_example_from_files(command, device):
    def frames(*values):
        return np.broadcast_to(np.uint16(values)[:, None, None], (len(values), 5, 6))

    np.save("darks.npy", frames(999, 1001, 0x4000 + 1000, 0xC000 + 2000))
    np.save("frames.npy", frames(1400, 0x4000 + 900, 0xC000 + 1900, 0x8000))
    np.repeat([40, -2, -0.125, 100], 30).astype("<f8").tofile("gains.bin")
    assert (
        command("pedestal", "darks.npy", "dark.zarr", "--gain-stages", "--device", device)[0] == 0
    )
    assert gpuflow.open_result("dark.zarr").noise[:, 0, 0].values.tolist() == [1, 0, 0]
    for extra, first in (((), 10), (("--hg0",), 4)):
        status, _, _ = command(
            *("histogram", "frames.npy", "out.zarr", "--bins", 1000, "--range", 0, 1000, *extra),
            *("--pedestal", "dark.zarr", "--gain", "gains.bin", "--device", device, "--overwrite"),
        )
        result = gpuflow.open_result("out.zarr")
        assert (status, result.bin.units) == (0, "keV")
        assert result.counts.values[4, 5].nonzero()[0].tolist() == [first, 50, 800]
        assert (result.invalid == 1).all()


def test_a_stage_without_darks_is_reported():
    with pytest.warns(gpuflow.GpuflowWarning, match="No sample is in gain stage [12]"):
        result = pedestal(gain_stages=True)
    assert result.pedestal[1:].isnull().all()
    assert_histogram(histogram(pedestal=result), FRAMES - MEAN, **BINS)


def test_maps_in_every_form():
    dark, mask = pedestal(), GAIN > 1.8
    np.save("mean.npy", MEAN), np.save("mask.npy", mask), tifffile.imwrite("gain.tif", GAIN)
    with h5py.File("maps.h5", "w") as file:
        file["mean"], file["gain"] = MEAN, GAIN
    for maps in [
        ("dark.zarr", "gain.tif", "mask.npy"),
        (dark, GAIN.tolist(), mask),
        (dark.pedestal, np.ma.array(GAIN, mask=mask), None),
        ("mean.npy", "maps.h5::/gain", mask.astype(int)),
        ("dark.zarr::pedestal", np.where(mask, 0, GAIN), None),
    ]:
        result = histogram(**dict(zip(("pedestal", "gain", "mask"), maps, strict=True)))
        assert_histogram(result, np.where(mask, np.nan, (FRAMES - MEAN) / GAIN), **BINS)
    assert_histogram(histogram(pedestal=7, gain=-2), (FRAMES - 7.0) / -2, **BINS)


def test_another_map_is_never_taken_for_the_last_and_none_is_overwritten(tmp_path):
    dark = pedestal()
    first = histogram(pedestal=dark, gain=GAIN)
    assert histogram(pedestal="dark.zarr", gain=GAIN, overwrite=False).finished == first.finished
    for changed in ({"gain": GAIN + 1e-9}, {"pedestal": dark + 1}, {"frames": (0, 39)}):
        with pytest.raises(gpuflow.ResultConflictError):
            histogram(**{"pedestal": dark, "gain": GAIN, **changed}, overwrite=False)
    before = files_under(tmp_path / "dark.zarr")
    with pytest.raises(gpuflow.GpuflowError, match="input"):
        histogram(out="dark.zarr", pedestal="dark.zarr")
    assert files_under(tmp_path / "dark.zarr") == before


def spans(length):
    return st.lists(st.integers(0, length), min_size=2, max_size=2, unique=True).map(sorted)


@settings(max_examples=12)
@given(
    chunks=st.tuples(st.integers(2, 9), st.integers(2, 6), st.integers(3, 10)),
    cuts=st.tuples(spans(40), spans(6), spans(10)),
)
def test_frames_and_roi_with_any_chunking(tmp_path_factory, small_tiles, chunks, cuts):
    store = write_zarr(tmp_path_factory.mktemp("roi") / "in.zarr", FRAMES, chunks)
    region = tuple(slice(*cut) for cut in cuts)
    result = histogram(store, pedestal=MEAN, gain=GAIN[region[1:]], frames=cuts[0], roi=region[1:])
    assert_histogram(result, ((FRAMES - MEAN) / GAIN)[region], **BINS)
    assert result.col.values.tolist() == [*range(*cuts[2])]


def test_a_result_is_matched_to_the_roi_by_its_coordinates(threaded_cluster):
    with threaded_cluster(2) as client:
        dark = pedestal(roi=((1, 5), (-7, None)), frames=(2, -1), client=client)
    result = histogram(pedestal=dark, roi=((2, 4), (3, 9)))
    assert_histogram(result, (FRAMES - DARKS[2:-1].mean(axis=0))[:, 2:4, 3:9], **BINS)
    with pytest.raises(gpuflow.InputError, match="pedestal does not cover rows 0 to 5"):
        histogram(pedestal=dark)


def test_lost_packets_are_not_data(tmp_path, command):
    frames = random_frames((4, 8, 1024))
    master = write_raw_set(tmp_path, frames, lost=[(0, 2, 1)])
    valid = frames.astype(float)
    valid[2, 4:] = np.nan
    gpuflow.ingest(master, "in.zarr", quiet=True)
    for source in (master, "in.zarr"):
        assert_histogram(histogram(source), valid, **BINS)
    np.testing.assert_array_equal(pedestal(master).pedestal, np.nanmean(valid, axis=0))
    for value, n_invalid in [("none", 0), ("max", 4096), ("0x3", 4096 + np.sum(valid == 3))]:
        options = ("--bins", 2, "--range", 0, 9, "--invalid-value", value, "--overwrite")
        assert command("histogram", "in.zarr", "out.zarr", *options)[0] == 0
        assert gpuflow.open_result("out.zarr").invalid.sum() == n_invalid


def assert_tracked(result, frames=FRAMES, n_sigma=1.5):
    drift = Drift(DARKS.sum(axis=0), 12, DARKS.std(axis=0), n_sigma)
    residuals, total = tracked(frames, drift)
    assert_histogram(result, residuals, **BINS)
    np.testing.assert_array_equal(result.pedestal, total * (1 / 12))


def test_drift_tracking(device):
    store = write_zarr("in.zarr", FRAMES, (7, 6, 10))
    result = histogram(store, pedestal=pedestal(), track_drift=True, frames=(3, 38), device=device)
    assert_tracked(result, FRAMES[3:38], n_sigma=1)


def test_drift_tracking_from_plain_maps_with_gain_stages():
    frames, means = FRAMES | (FRAMES == 3).astype("uint16") << 14, np.stack([MEAN] * 3)
    plain = {"pedestal": means, "noise": GAIN, "n_darks": 4}
    result = histogram(frames, track_drift=True, **plain)
    residuals, _ = tracked(np.where(FRAMES == 3, np.nan, FRAMES), Drift(MEAN * 4, 4, GAIN))
    expected = np.where(FRAMES == 3, corrected(frames, means, gain_stages=True), residuals)
    assert_histogram(result, expected, **BINS)


@pytest.mark.parametrize("workers", [0, 3])
def test_tracking_resumes_where_it_stopped(threaded_cluster, small_tiles, monkeypatch, workers):
    store = write_zarr("in.zarr", FRAMES, (4, 6, 10))
    options = {"pedestal": pedestal(), "track_drift": True, "n_sigma": 1.5, "overwrite": False}
    add, failures = counting._Counter.add, [3, 7]

    def add_or_fail(counter, steps, batch):
        if failures and failures[0] in steps:
            raise OSError("hiccup")
        add(counter, steps, batch)

    monkeypatch.setattr(counting.HistogramJob, "batch_steps", lambda *_: 1)
    monkeypatch.setattr(counting._Counter, "add", add_or_fail)
    while failures:
        with pytest.raises(OSError, match="hiccup"):
            histogram(store, checkpoint_every=1e-9, **options)
        del failures[0]
    with threaded_cluster(workers) if workers else nullcontext() as client:
        result = histogram(store, client=client, **options)
    assert (result.units_reused, result.merge_levels) == (0.7 * result.units, 0)
    assert_tracked(result)


def test_a_run_with_nothing_valid_says_so():
    with (
        pytest.warns(gpuflow.GpuflowWarning, match="Every sample is invalid"),
        pytest.warns(gpuflow.GpuflowWarning, match="The mask removes 60 of 60"),
    ):
        histogram(mask=np.ones((6, 10)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pedestal": MEAN.T}, r"shape \(10, 6\), but the pedestal must be one map of \(6, 10\)"),
        ({"pedestal": DARKS}, "run 'gpuflow pedestal' on dark frames"),
        ({"pedestal": "absent.npy"}, "absent.npy"),
        ({"gain": "short.bin"}, "not 1, 3 or 4 planes of 6 x 10 float64"),
        ({"gain": xr.Dataset()}, "holds no 'gain'.*fit-peaks --energy"),
        ({"gain": GAIN * 1j}, "real numbers"),
        ({"mask": np.ones((3, 6, 10))}, "mask must be one map"),
        ({"gain": GAIN, "hg0": True}, "fourth plane"),
        ({"source": FRAMES.astype("int16"), "gain_stages": True}, "raw uint16"),
        ({"pedestal": MEAN, "track_drift": True}, "starts from a dark run"),
        ({"pedestal": MEAN, "noise": 1, "n_darks": 1, "track_drift": True}, "at least 2 dark"),
        ({"n_sigma": 2}, "add --track-drift"),
        ({"invalid_value": -1}, "uint16 frames cannot hold"),
        ({"invalid_value": "most"}, "must be a number, 'auto'"),
        ({"frames": (0, 41)}, "Cannot take frames 0 to 41 of 40"),
        ({"frames": (5, 5)}, "give a start below the stop"),
        ({"frames": slice(0, 9, 2)}, r"whole numbers \(start, stop\)"),
        ({"roi": (0, 2, 0, 2)}, "Give roi as"),
        ({"roi": ((0, 2), (9, 11))}, "Cannot take columns 9 to 11 of 10"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, message):
    np.zeros(59).tofile("short.bin")
    with pytest.raises(gpuflow.InputError, match=message):
        histogram(**options)
    assert [path.name for path in tmp_path.iterdir()] == ["short.bin"]


def test_a_map_file_is_cut_to_the_roi():
    np.save("mean.npy", MEAN)
    result = histogram(pedestal="mean.npy", roi=((2, 4), (3, 9)))
    assert_histogram(result, (FRAMES - MEAN)[:, 2:4, 3:9], **BINS)


def test_maps_too_large_to_hold_are_refused():
    zarr.create_array("vast.zarr", shape=(1, 10**5, 10**5), dtype="u2", chunks=(1, 4000, 4000))
    with pytest.raises(gpuflow.InputError, match="100,000 x 100,000 exceed the limit"):
        histogram("vast.zarr", pedestal=0)


def test_a_dark_run_needs_frames():
    with pytest.raises(gpuflow.InputError, match="has 0 frames"):
        pedestal(DARKS[:0])


@pytest.mark.parametrize("flag", ["--n-sigma", "--drift-sigma"])
def test_the_drift_gate_also_has_the_name_that_calibrate_gives_it(flag, tmp_path, command):
    frames, out = tmp_path / "frames.npy", tmp_path / "out.zarr"
    np.save(frames, np.full((50, 2, 2), 103, "uint16"))  # outside the default gate
    maps = ["--pedestal", 100, "--noise", 1, "--track-drift", "--n-darks", 2]

    status, _, _ = command("histogram", frames, out, "--bins", 1, "--range", 0, 9, *maps, flag, 4)

    assert status == 0
    assert np.allclose(gpuflow.open_result(out).pedestal, 103)
