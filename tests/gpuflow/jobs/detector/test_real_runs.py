"""What a run says of itself: gain stages, keys, its place on the detector; and maps that fit it."""

import json

import h5py
import numpy as np
import pytest
import tifffile
import xarray as xr

import gpuflow
from gpuflow import InputError
from gpuflow.jobs.detector import selection, stages
from gpuflow.jobs.detector.maps import MapReader
from tests.gpuflow.helpers import assert_histogram
from tests.gpuflow.io.raw_sets import write_raw_set
from tests.gpuflow.io.receivers import Run

BINS = {"n_bins": 20, "xmin": -10.0, "xmax": 30.0}
RNG = np.random.default_rng(0)
NOISE = RNG.integers(0, 20, (24, 6, 8))
STAGE = np.repeat([0, 1, 2], 8)[:, None, None]
LEVELS = np.array([3000, 14_000, 15_000])
STEPPED = (np.array([0, 0x4000, 0xC000])[STAGE] + LEVELS[STAGE] + NOISE).astype("u2")
CELLS = np.tile([15, 0, 1], 8)
BY_CELL = (3000 + 100 * CELLS[:, None, None] + NOISE).astype("u2")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_of(frames, detector="JUNGFRAU", attrs=(), per_frame=(), **facts):
    attrs = {"source_facts": json.dumps({"detector": detector, **facts}), **dict(attrs)}
    coords = {name: ("frame", values) for name, values in dict(per_frame).items()}
    return xr.DataArray(frames, coords, ("frame", "row", "col"), attrs=attrs)


def pedestal(source, out="dark.zarr", **options):
    return gpuflow.measure_pedestal(source, out, quiet=True, overwrite=True, **options)


def histogram(source, **options):
    options = {**BINS, "quiet": True, "overwrite": True, **options}
    return gpuflow.pixel_histogram(source, "out.zarr", **options)


def stage_means():
    return LEVELS[:, None, None] + NOISE.reshape(3, 8, 6, 8).mean(axis=1)


def test_stages_come_from_the_file_also_after_ingest(tmp_path, command):
    master = write_raw_set(tmp_path, STEPPED)
    gpuflow.ingest(master, "in.zarr", quiet=True)
    for source in (master, "in.zarr"):
        dark = pedestal(source)
        np.testing.assert_array_equal(dark.pedestal, stage_means())
        first_only = np.where(STAGE == 0, NOISE, np.nan)
        assert_histogram(histogram(source, pedestal=3000), first_only, **BINS)
    assert command("pedestal", master, "raw.zarr", "--no-gain-stages")[0] == 0
    np.testing.assert_array_equal(gpuflow.open_result("raw.zarr").pedestal, STEPPED.mean(axis=0))


def test_a_run_in_stage_0_gives_plain_maps_without_its_stray_samples(device):
    frames = (3000 + NOISE).astype("u2")
    frames[5, 2, 3], frames[:, 0, 0] = 0x4000 + 900, 0xC000
    dark = pedestal(run_of(frames), device=device)
    valid = np.ma.masked_greater_equal(frames, 0x4000)
    np.testing.assert_array_equal(dark.pedestal, valid.mean(axis=0).filled(np.nan))


def test_switched_frames_that_the_first_look_missed_are_left_out_and_named(monkeypatch):
    monkeypatch.setattr(stages, "_LOOK_BYTES", 1)
    frames = (3000 + NOISE).astype("u2")
    frames[5] |= 0x4000
    with pytest.warns(gpuflow.GpuflowWarning, match="give --gain-stages"):
        dark = pedestal(run_of(frames))
    np.testing.assert_array_equal(dark.pedestal, np.delete(frames, 5, 0).mean(axis=0))


def test_gotthard2_has_12_bits(command):
    frames = (np.array([0, 0x1000, 0x3000])[STAGE] + 500 * STAGE + NOISE).astype("u2")
    dark = pedestal(run_of(frames, "GOTTHARD2"))
    means = stage_means() - LEVELS[:, None, None]
    np.testing.assert_allclose(dark.pedestal, means + 500 * np.arange(3)[:, None, None])
    expected = (frames & 0xFFF) - dark.pedestal.values[STAGE[:, 0, 0]]
    assert_histogram(histogram(run_of(frames, "GOTTHARD2"), pedestal=dark), expected, **BINS)
    np.save("in.npy", frames)
    assert command("pedestal", "in.npy", "told.zarr", "--gain-stages-of", "gotthard2")[0] == 0
    xr.testing.assert_equal(gpuflow.open_result("told.zarr"), dark)
    with pytest.raises(InputError, match=r"dark.zarr was measured with GOTTHARD2"):
        histogram(run_of(frames), pedestal=dark)


def test_a_detector_without_stages_keeps_its_top_bits():
    np.testing.assert_array_equal(pedestal(run_of(STEPPED, "MOENCH")).pedestal, STEPPED.mean(0))
    with pytest.raises(InputError, match=r"each gain stage.*MOENCH"):
        histogram(run_of(STEPPED, "MOENCH"), pedestal=stage_means())


def test_stage_bits_are_noticed_in_the_data():
    with pytest.warns(gpuflow.GpuflowWarning, match="were read so"):
        np.testing.assert_array_equal(pedestal(STEPPED).pedestal, stage_means())
    with pytest.warns(gpuflow.GpuflowWarning, match="fell outside the bins"):
        histogram(STEPPED, pedestal=3000)
    with pytest.warns(gpuflow.GpuflowWarning, match="were read so"):
        wide = histogram(STEPPED, pedestal=3000, gain=4000)
    assert (wide.invalid == 16).all()


CAMERAS = {
    "bright": lambda: 50_000 + NOISE,
    "across a quarter": lambda: 16_375 + NOISE,
    "any value": lambda: RNG.integers(0, 2**16, NOISE.shape),
    "a ramp": lambda: np.linspace(1000, 60_000, 24)[:, None, None] + NOISE,
    "three exposures": lambda: RNG.poisson(np.array([100, 30_000, 62_000])[STAGE] + 0 * NOISE),
    "a shutter": lambda: np.array([1000, 20_000, 1000])[STAGE] + NOISE,
    "saturated": lambda: np.where(STAGE == 1, 0xFFFF, 1000 + NOISE),
    "a chart": lambda: np.array([1000, 30_000, 62_000, 500] * 2) + NOISE,
    "cosmic rays": lambda: np.where(NOISE == 0, RNG.exponential(15_000, NOISE.shape), 900),
}


@pytest.mark.parametrize("camera", CAMERAS)
def test_a_camera_has_no_stage_bits(camera):
    frames = CAMERAS[camera]().clip(0, 0xFFFF).astype("u2")
    assert stages.noticed_staging(selection.select(frames)) == stages.Staging()


def write_maps(name, planes, **others):
    with h5py.File(name, "w") as file:
        file.update(gains=np.multiply.outer(planes, np.ones((6, 8))), **others)


@pytest.mark.parametrize(("is_high", "plane"), [(False, 0), (True, 3)])
def test_the_files_of_jungfrau_utils_are_taken_as_they_are(is_high, plane):
    means, gains, spread = [3000, 14_000, 15_000, 2990], [2, -1, -0.5, 4], [5, 3, 2, 9]
    theirs, ours = np.zeros((2, 6, 8), "u4")
    theirs[1, 2], ours[3, 4] = 64, 1
    write_maps(
        "p.h5", means, gainsRMS=np.outer(spread, np.ones(48)).reshape(4, 6, 8), pixel_mask=theirs
    )
    write_maps("g.h5", gains)
    run = run_of(STEPPED, high_gain=is_high)
    result = histogram(run, pedestal="p.h5", gain="g.h5", mask=ours)
    used = np.array([plane, 1, 2])[STAGE]
    expected = ((STEPPED & 0x3FFF) - np.take(means, used)) / np.take(gains, used)
    assert_histogram(result, np.where(theirs | ours, np.nan, expected), **BINS)
    assert (result.dark_noise == spread[plane]).all()
    with pytest.raises(InputError, match=r"p\.h5 is a pedestal file"):
        histogram(run, pedestal="g.h5", gain="p.h5")


def test_maps_of_the_other_gain_mode_are_refused():
    write_maps("g.h5", [2, -1, -0.5])
    run = run_of(STEPPED, high_gain=True)
    with pytest.raises(InputError, match=r"g\.h5.* has no fourth plane"):
        histogram(run, gain="g.h5")
    assert (histogram(run, pedestal=3000, gain="g.h5", hg0=False).applied_gain == 2).all()
    with pytest.raises(InputError, match="measured with normal gain"):
        histogram(run, pedestal=pedestal(run_of(STEPPED, high_gain=False)))


def test_a_run_in_both_gain_modes_is_not_pooled():
    is_high = np.arange(24) // 12
    frames = (3000 - 500 * is_high[:, None, None] + NOISE).astype("u2")
    run = run_of(frames, per_frame={"high_gain": is_high})
    for job in (lambda: pedestal(run), lambda: histogram(run, pedestal=3000)):
        with pytest.raises(InputError, match="Only some frames"):
            job()
    dark = pedestal(run, by="high_gain")
    assert_histogram(histogram(run, pedestal=dark), frames - dark.pedestal.values[is_high], **BINS)


def test_a_gain_file_for_each_module(command):
    modules = np.multiply.outer(np.outer([1, 1.1, 1.2], [40, -1.5, -0.1]), np.ones((512, 1024)))
    modules[1, 0, 511, 1] = 7
    for number, planes in enumerate(modules):
        planes.tofile(f"m{number}.bin")
    modules.tofile("joined.bin")
    modules.swapaxes(0, 1).tofile("planes.bin")
    np.save("in.npy", np.full((1, 1536, 1024), 400, "u2"))
    options = ("--bins", 2, "--range", 0, 20, "--roi", 1023, 1025, 0, 2)
    each = [word for number in range(3) for word in ("--gain", f"m{number}.bin")]
    for gains in (each, ("--gain", "planes.bin")):
        assert command("histogram", "in.npy", "out.zarr", *options, *gains, "--overwrite")[0] == 0
        assert gpuflow.open_result("out.zarr").applied_gain.values.tolist() == [[44, 7], [48, 48]]
    for gain, message in [
        ("m0.bin", r"m0\.bin holds the gain stages of one"),
        (["m0.bin", "m1.bin"], "has 3 modules"),
        ("joined.bin", "end to end"),
    ]:
        with pytest.raises(InputError, match=message):
            histogram("in.npy", gain=gain)


def test_a_result_of_another_detector_is_refused():
    frames = NOISE.astype("u2")
    for roi in (None, ((0, 3), (0, 4))):
        with pytest.raises(InputError, match=r"dark.zarr is from a detector of shape \(6, 8\)"):
            histogram(frames[:, :3, :4], pedestal=pedestal(frames, roi=roi))
    cut = pedestal(frames).isel(row=slice(3), col=slice(4))
    expected = (frames - frames.mean(axis=0))[:, :3, :4]
    assert_histogram(histogram(frames[:, :3, :4], pedestal=cut), expected, **BINS)
    fit = xr.Dataset({"gain": (("row", "col"), np.ones((6, 8)))})
    with pytest.raises(InputError, match=r"shape \(6, 8\)"):
        histogram(frames[:, :3, :4], gain=fit)


def test_a_cropped_readout_keeps_its_place_on_the_detector():
    frames, mean = NOISE.astype("u2"), NOISE.mean(axis=0)
    run = run_of(frames[:, 2:5, 1:7], origin=[2, 1], detector_shape=[6, 8])
    dark = pedestal(run, "cropped.zarr")
    assert (dark.row.values.tolist(), dark.col.values.tolist()) == ([2, 3, 4], [*range(1, 7)])
    np.save("whole.npy", mean)
    for given in (dark, pedestal(frames), mean, mean[2:5, 1:7], "whole.npy"):
        result = histogram(run, pedestal=given, roi=((3, 5), (2, -1)))
        assert_histogram(result, (frames - mean)[:, 3:5, 2:6], **BINS)
        read = MapReader.for_result(result).read("pedestal", given)
        np.testing.assert_array_equal(read[0], mean[3:5, 2:6])
    with pytest.raises(InputError, match="rows 2 to 5 were read out"):
        histogram(run, roi=((0, 3), None))


def cell_means():
    return np.stack([BY_CELL[cell == CELLS].mean(axis=0) for cell in (0, 1, 15)])


def test_storage_cells_are_kept_apart(tmp_path, device):
    master = write_raw_set(tmp_path, BY_CELL, daq_info=CELLS << 8)
    dark = pedestal(master, device=device)
    assert (dark.key.values.tolist(), dark.key.long_name) == ([0, 1, 15], "storage_cell")
    np.testing.assert_array_equal(dark.pedestal, cell_means())
    gain = xr.DataArray(np.ones((3, 6, 8)), {"key": [15, 1, 0]}, ("key", "row", "col"))
    gain[0] = 2
    result = histogram(master, pedestal=dark, gain=gain, frames=(2, 23), device=device)
    expected = (BY_CELL - cell_means()[CELLS.clip(max=2)]) / (1 + (CELLS == 15))[:, None, None]
    assert_histogram(result, expected[2:23], **BINS)
    np.testing.assert_allclose(result.dark_noise, np.sqrt((dark.noise**2).mean("key")))
    np.testing.assert_allclose(result.applied_pedestal, cell_means().mean(axis=0))


def test_cells_need_their_own_pedestals(command):
    run = run_of(BY_CELL, per_frame={"storage_cell": CELLS})
    pooled = pedestal(run, by=None)
    for given in (pooled, 3000):
        with pytest.raises(InputError, match="no map for each storage cell"):
            histogram(run, pedestal=given)
    assert_histogram(histogram(run, pedestal=pooled, by=None), BY_CELL - BY_CELL.mean(0), **BINS)
    with pytest.raises(InputError, match="no map for storage cell 1,"):
        histogram(run, pedestal=pedestal(run, frames=(0, 2)))
    with pytest.raises(InputError, match="measured with storage cell 15"):
        histogram(run, pedestal=pedestal(run, frames=(0, 1)), frames=(1, 2))
    with pytest.raises(InputError, match="does not give its frames' own"):
        histogram(BY_CELL, pedestal=pedestal(run))
    with pytest.raises(InputError, match="leave out --track-drift"):
        histogram(run, pedestal=pedestal(run), track_drift=True)
    with pytest.warns(gpuflow.GpuflowWarning, match="share these histograms"):
        histogram(run)
    with pytest.warns(gpuflow.GpuflowWarning, match="averaged within each frame modulo 2"):
        pedestal(run, by=2)


def test_three_exported_cells_are_not_three_stages():
    run = run_of(BY_CELL, per_frame={"storage_cell": CELLS})
    dark = pedestal(run)
    gpuflow.export(dark, "dark.h5")
    expected = BY_CELL - cell_means()[CELLS.clip(max=2)]
    for given in ("dark.zarr::pedestal", "dark.h5::/pedestal", dark.pedestal):
        assert_histogram(histogram(run, pedestal=given), expected, **BINS)


def test_every_nth_frame_counts_the_frames_that_were_dropped(command):
    kept = np.delete(np.arange(24), 4)
    run = run_of(BY_CELL[kept], per_frame={"frame_number": kept + 7})
    dark = pedestal(run, by=3, frames=(1, None))
    assert dark.n_samples[:, 0, 0].values.tolist() == [7, 7, 8]
    np.testing.assert_array_equal(dark.pedestal[2], cell_means()[1])
    np.save("in.npy", BY_CELL)
    assert command("pedestal", "in.npy", "third.zarr", "--by", 3)[0] == 0
    expected = BY_CELL - cell_means()[CELLS.clip(max=2)]
    assert_histogram(histogram(BY_CELL, pedestal="third.zarr"), expected, **BINS)
    for by, message in [(0, "from 1"), ("-2", "from 1"), (1.5, "from 1"), ("cell", "each frame's")]:
        with pytest.raises(InputError, match=message):
            pedestal(BY_CELL, by=by)


def test_a_scan_on_a_cluster_in_bands(threaded_cluster, monkeypatch):
    monkeypatch.setattr(selection, "CHUNK_BYTES", 8000)
    steps = np.arange(24) // 3
    frames = (NOISE * 70_000).astype("u4")
    per_frame = {"scan_step": steps, "scan_value": 900 - 10 * steps}
    run = run_of(frames, "EIGER", {"saturation_value": 19 * 70_000}, per_frame)
    with threaded_cluster(2) as client:
        scan = pedestal(run, by="scan_step", client=client)
    assert scan.merge_levels >= 1
    assert len(scan.pedestal.chunks[1]) > 1
    np.testing.assert_array_equal(scan.pedestal, frames.reshape(8, 3, 6, 8).mean(axis=1))
    assert scan.scan_value.values.tolist() == [*range(900, 820, -10)]
    np.testing.assert_array_equal(scan.at_saturation, (NOISE == 19).sum(axis=0))
    masked = histogram(run, mask=np.eye(6, 8)).at_saturation
    np.testing.assert_array_equal(masked, scan.at_saturation * (np.eye(6, 8) == 0))


def test_keys_and_stages_are_plotted_and_exported():
    dark = pedestal(run_of(STEPPED, per_frame={"storage_cell": np.arange(24) % 2}))
    assert dark.pedestal.dims == ("key", "stage", "row", "col")
    curves = {axes.get_label(): axes for axes in gpuflow.plot(dark).axes}["pedestal by key"]
    medians = np.median(dark.pedestal, axis=(2, 3))
    np.testing.assert_allclose([line.get_ydata() for line in curves.lines], medians.T)
    for name, read in (("a.npy", np.load), ("a.tif", tifffile.imread)):
        gpuflow.export(dark, name)
        np.testing.assert_array_equal(read(name), dark.pedestal)


def test_a_pedestal_of_eigers_raw_set_is_refused_for_its_hdf5_form(tmp_path):
    sent = RNG.integers(0, 200, (2, 2, 256, 512))
    run = Run("Eiger", sent, (1, 2), 4096, entries={"Ten Giga": 1})
    raw = run.write(tmp_path)
    hdf5 = run.write_hdf5(tmp_path, (256, 1024), [np.s_[:, :512], np.s_[:, 512:]])
    histogram(hdf5, pedestal=pedestal(hdf5))
    with pytest.raises(InputError, match=r"rows of a raw set, but.*EIGER's HDF5"):
        histogram(hdf5, pedestal=pedestal(raw))
