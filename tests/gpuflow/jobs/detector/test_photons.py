"""The jobs calibrate and clusters, against NumPy and SciPy, and against aare where it is there."""

import errno
import struct
from functools import partial
from itertools import count

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import gpuflow
from gpuflow.io.pieces import Pieces
from gpuflow.simulate import SmallPixelDetector
from tests.gpuflow.cases import assert_same_bits
from tests.gpuflow.helpers import write_zarr
from tests.gpuflow.io.raw_sets import write_raw_set

DIMS = ("frame", "row", "col")
DETECTOR = SmallPixelDetector(14, 18)
DARKS, FRAMES = DETECTOR.darks(60), DETECTOR.expose(23, rate=0.02).frames
FRAMES[[3, 3, 11], [5, 6, 0], [7, 7, 2]] = LOST = 0xFFFF
MASK = np.zeros(FRAMES.shape[1:], bool)
MASK[8, 9] = True
MAPS = {name: getattr(DETECTOR, name) for name in ("pedestal", "gain", "noise")}
OPTIONS = {**MAPS, "mask": MASK, "invalid_value": LOST}
ENERGY = (np.float32(FRAMES) - np.float32(DETECTOR.pedestal)) / np.float32(DETECTOR.gain)
ENERGY[(FRAMES == LOST) | MASK] = np.nan
THRESHOLD = np.float32(5 * DETECTOR.noise / DETECTOR.gain)
EXAMPLE = np.uint16([[[0, 0], [0, 0]], [[120, 40], [30, 10]]])
INVALID = -(2**31)
# The kernels' own tests try the emulator's other order of threads.
ONE_GPU = pytest.param("gpu", marks=pytest.mark.cuda)
both_devices = pytest.mark.parametrize("device", ["cpu", ONE_GPU], indirect=True)


@pytest.fixture
def run(tmp_path):
    """Runs a job into a new store."""
    outs = (tmp_path / f"out{number}" for number in count())
    return lambda job, source, **options: job(source, next(outs), quiet=True, **options)


@pytest.fixture
def calibrate(run):
    return partial(run, gpuflow.calibrate_frames)


@pytest.fixture
def clusters(run):
    return partial(run, gpuflow.find_clusters)


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    out = tmp_path_factory.mktemp("found")
    return gpuflow.find_clusters(FRAMES, out, device="cpu", quiet=True, **OPTIONS)


def brute_force(energy, threshold, size):
    """The centres as (frame, y, x), and their windows."""
    reach = size // 2
    padded = np.pad(np.nan_to_num(energy), ((0, 0), (reach, reach), (reach, reach)))
    windows = sliding_window_view(padded, (size, size), (1, 2))
    is_top = windows.reshape(*energy.shape, -1).argmax(axis=-1) == size**2 // 2
    total = windows.cumsum(axis=-2)[..., -1, :].cumsum(axis=-1)[..., -1]
    is_centre = is_top & ~np.isnan(energy) & ((energy > threshold) | (total > size * threshold))
    return np.argwhere(is_centre), windows[is_centre]


def assert_clusters(result, energy, threshold, size=3, origin=(0, 0, 0)):
    centres, windows = brute_force(energy, threshold, size)
    assert len(centres) > 10
    assert_array_equal(
        np.column_stack([result.cluster_frame, result.y, result.x]), centres + origin
    )
    assert_array_equal(result.patch, windows)
    counts = np.zeros(energy.shape)
    counts[tuple(centres.T)] = 1
    assert_array_equal(result.hits, counts.sum(axis=0))
    assert_array_equal(result.n_clusters, counts.sum(axis=(1, 2)))


def tracked(frames, dark, gate=2):
    """The signals, and the last pedestal, by the rule that the manual gives."""
    total, noise, signals = dark.total.values.copy(), np.float32(dark.noise), []
    for frame in frames:
        mean = total * (1 / len(DARKS))
        signals.append(np.float32(frame) - np.float32(mean))
        total += np.where(abs(signals[-1]) < np.float32(gate) * noise, frame - mean, 0)
    return np.array(signals), total * (1 / len(DARKS))


def test_the_worked_example_as_energy_and_as_photons(calibrate):
    raw, maps = np.uint16([[[756, 920, 1076, 1080, 1400, 9]]]), {"pedestal": 1000, "gain": 20}
    energy = calibrate(raw, invalid_value=9, **maps).energy
    assert_array_equal(energy[0, 0], np.float32([-12.2, -4, 3.8, 4, 20, np.nan]))
    photons = calibrate(raw, invalid_value=9, photon_energy=8, **maps).photons
    assert photons.values.tolist() == [[[-2, 0, 0, 1, 3, INVALID]]]
    assert (energy.units, photons.invalid_value, photons.dtype) == ("keV", INVALID, "int32")


@pytest.mark.parametrize(("chunks", "step_bytes"), [((5, 6, 7), 1 << 25), ((2, 14, 18), 700)])
def test_sums_of_chosen_samples(calibrate, tmp_path, monkeypatch, chunks, step_bytes):
    """With the shorter steps, a sum's frames are read in pieces."""
    monkeypatch.setattr("gpuflow.jobs.detector.energies._STEP_BYTES", step_bytes)
    source, energy = write_zarr(tmp_path / "in", FRAMES, chunks), ENERGY[1:, 2:13, 1:]
    options = {**OPTIONS, "frames": (1, None), "roi": ((2, 13), (1, 18))}
    with pytest.warns(gpuflow.GpuflowWarning, match="last sum has only 2 of 5"):
        result = calibrate(source, sum=5, **options).compute()
    groups = np.split(energy, range(5, 22, 5))
    assert_array_equal(result.energy, np.float32([each.sum(0, dtype="f8") for each in groups]))
    assert_array_equal(result.invalid, np.isnan(energy).sum(axis=0))
    assert_array_equal(result.below, [(e < 0).sum() / (abs(e) > 0).sum() for e in groups])
    assert result.frame.values.tolist() == [1, 6, 11, 16, 21]
    assert result.n_summed.values.tolist() == [5, 5, 5, 5, 2]


def test_a_result_is_a_source_and_exports_as_frames(calibrate, run, tmp_path):
    import tifffile

    times = {"time": ("frame", np.arange(22) / 4, {"units": "s"})}
    array = xr.DataArray(FRAMES[:22], times, DIMS, attrs={"exposure_s": 0.1})
    result = calibrate(array, photon_energy=2, sum=2, roi=((2, 13), (1, 18)), **OPTIONS)
    counts = np.floor(ENERGY[:22, 2:13, 1:] / np.float32(2) + np.float32(0.5))
    counts = counts[::2] + counts[1::2]
    assert_array_equal(result.photons, np.nan_to_num(counts, nan=INVALID))

    gpuflow.export(result, tmp_path / "photons.tif")
    assert_array_equal(tifffile.imread(tmp_path / "photons.tif"), result.photons)
    gpuflow.export(result, tmp_path / "photons.h5")
    for source in (result, result.encoding["source"], tmp_path / "photons.h5"):
        said = gpuflow.open_frames(source).description
        assert (said.per_frame["time"][:2].tolist(), said.exposure) == ([0, 0.5], 0.2)
    again = run(gpuflow.pixel_histogram, tmp_path / "photons.h5", n_bins=2, xmin=0, xmax=2)
    assert_array_equal(again.invalid, np.isnan(counts).sum(axis=0))
    assert (again.row[0], again.col[0]) == (2, 1)


@both_devices
def test_a_raw_set_with_stages_and_storage_cells(calibrate, clusters, run, tmp_path, device):
    cells = np.arange(23) % 2 * 15
    offsets = np.uint16(20 * cells)[:, None, None]
    stages = np.random.default_rng(0).choice(3, FRAMES.shape, p=(0.96, 0.02, 0.02))
    raw = np.where(FRAMES == LOST, 2000, FRAMES) + offsets
    words = raw | np.uint16([0, 1 << 14, 3 << 14])[stages]
    master = write_raw_set(tmp_path, words, daq_info=cells << 8, per_file=10)
    planes = DETECTOR.pedestal + np.reshape([0, 7, -9], (3, 1, 1))
    pedestal = xr.DataArray([planes, planes + 300], {"key": [0, 15]}, ("key", "s", *DIMS[1:]))
    gain = DETECTOR.gain * np.reshape([1, -0.9, -0.8], (3, 1, 1))
    maps = {"pedestal": pedestal, "gain": gain, "device": device}
    own = (np.float32(np.choose(stages, planes) + offsets), np.float32(np.choose(stages, gain)))
    energy = (np.float32(raw) - own[0]) / own[1]

    result = calibrate(master, **maps)
    assert_array_equal(result.energy, energy)
    assert_clusters(clusters(master, noise=DETECTOR.noise, **maps), energy, THRESHOLD)
    # The cells no longer differ, so later jobs have nothing to say about them.
    assert not run(gpuflow.pixel_histogram, result, n_bins=2, xmin=0, xmax=9).attrs["warnings"]


@pytest.mark.parametrize("size", [3, 9])
def test_clusters_of_chosen_samples_count_in_the_whole_input(clusters, tmp_path, size):
    source = write_zarr(tmp_path / "in", FRAMES, (5, 6, 7))
    chosen = {"frames": (2, 22), "roi": ((1, 13), (2, 18))}
    result = clusters(source, size=size, **chosen, **OPTIONS).compute()
    assert_clusters(result, ENERGY[2:22, 1:13, 2:], THRESHOLD[1:13, 2:], size, (2, 1, 2))
    assert (result.frame[0], result.row[0], result.col[0], result.dx[0]) == (2, 1, 2, -(size // 2))


def test_the_noise_alone_may_have_keys(clusters):
    factors = np.reshape([1, 16], (2, 1, 1))
    noise = (DETECTOR.noise * factors)[:, None]
    result = clusters(FRAMES[:8], by=2, **OPTIONS | {"noise": noise})
    assert_clusters(result, ENERGY[:8], np.tile(THRESHOLD * factors, (4, 1, 1)))


def test_workers_and_chunks_change_no_bit(found, clusters, calibrate, tmp_path, threaded_cluster):
    source = write_zarr(tmp_path / "in", FRAMES, (3, 14, 18))
    with threaded_cluster(2) as client:
        shared = clusters(source, client=client, **OPTIONS)
        converted = calibrate(source, client=client, **OPTIONS)
    assert min(shared.attrs["tasks"], converted.attrs["tasks"]) > 2
    assert_same_bits(shared.encoding["source"], found.encoding["source"])
    assert_array_equal(converted.energy, ENERGY)
    assert_array_equal(converted.below, found.below)
    assert_array_equal(converted.invalid, np.isnan(ENERGY).sum(axis=0))


@both_devices
def test_both_jobs_track_a_drift(calibrate, clusters, run, tmp_path, device):
    dark = run(gpuflow.measure_pedestal, DARKS)
    frames = SmallPixelDetector(14, 18).expose(30, drift=3).frames
    source = write_zarr(tmp_path / "in", frames, (7, 14, 18))
    signals, last = tracked(frames, dark)
    result = clusters(source, pedestal=dark, track_drift=True, device=device).compute()
    assert_clusters(result, signals, np.float32(5 * dark.noise))
    assert_array_equal(result.pedestal, last)
    result = calibrate(
        source, pedestal=dark, gain=1, track_drift=True, drift_sigma=1, device=device
    )
    assert_array_equal(result.energy, tracked(frames, dark, gate=1)[0])


@pytest.mark.usefixtures("gpu_wins")
@pytest.mark.parametrize("gpu", [ONE_GPU], indirect=True)
def test_the_gpu_decodes_for_both(calibrate, clusters, run, monkeypatch, gpu):
    source = run(gpuflow.ingest, FRAMES[:8], chunks=2).encoding["source"]
    results = [clusters(source, device="gpu", **OPTIONS)]
    assert_clusters(results[0], ENERGY[:8], THRESHOLD)
    for step_bytes in (1 << 25, 1100):
        monkeypatch.setattr("gpuflow.jobs.detector.energies._STEP_BYTES", step_bytes)
        with pytest.warns(gpuflow.GpuflowWarning, match="last sum"):
            results.append(calibrate(source, sum=5, device="gpu", **OPTIONS))
        sums = np.add.reduceat(ENERGY[:8], [0, 5], dtype="f8")
        assert_array_equal(results[-1].energy, np.float32(sums))
    assert all(each.decoded_bytes == {"gpu": FRAMES[:8].nbytes} for each in results)


@pytest.mark.filterwarnings("ignore::gpuflow.GpuflowWarning")
@pytest.mark.parametrize(
    ("job", "statuses"),
    [("calibrate", [0, 1, 1, 2]), ("calibrate --sum 2", [1, 2]), ("clusters", [0, 1, 1, 2])],
)
def test_flagged_frames_are_counted(command, tmp_path, job, statuses):
    frames = DARKS[:4] + np.reshape([0, -9, 9, np.nan], (4, 1, 1))
    np.save(tmp_path / "in.npy", frames - DETECTOR.pedestal)
    name, *more = job.split()
    maps = ("--pedestal", 0, "--gain", 1, "--noise", 8)
    status, _, said = command(name, tmp_path / "in.npy", tmp_path / "out", *maps, *more)
    result = gpuflow.open_result(tmp_path / "out")
    assert result.status.values.tolist() == statuses
    assert ": {} sound, {} pedestal_off, {} no_data.".format(*np.bincount(statuses)) in said
    assert (status, "No frame is sound" in said) == ((0, False) if 0 in statuses else (1, True))


def test_clusters_that_cannot_be_saved_fail_the_run(clusters, monkeypatch):
    save = Pieces.save

    def fail_at_the_last(pieces, name, arrays):
        if name == "2":
            raise OSError(errno.ENOSPC, "No space left on device")
        save(pieces, name, arrays)

    monkeypatch.setattr(Pieces, "save", fail_at_the_last)
    with pytest.raises(OSError, match="No space left"):
        clusters(FRAMES[:3], **OPTIONS)


def test_a_run_without_photons_is_sound_and_has_a_picture_and_files(clusters, tmp_path):
    result = clusters(DARKS[:3], n_sigma=9, **MAPS)
    assert (result.sizes["cluster"], result.attrs["warnings"]) == (0, [])
    assert [len(each) for each in gpuflow.photon_positions(result)] == [0, 0]
    assert "0 clusters" in gpuflow.plot(result).get_suptitle()
    clust, _ = gpuflow.export(result, tmp_path / "files")
    assert clust.read_bytes() == struct.pack("<6i", 0, 0, 1, 0, 2, 0)
    assert pd.read_csv(*gpuflow.export(result, tmp_path / "none.csv")).shape == (0, 8)


def in_stage(stage):
    return np.where(np.arange(3)[:, None, None] == stage, DETECTOR.pedestal, np.nan)


@pytest.mark.parametrize(
    ("job", "options", "words"),
    [
        ("calibrate", {"pedestal": None}, "no pedestal"),
        ("calibrate", {"gain": None}, "no gain"),
        ("calibrate", {"sum": 0}, "sum must"),
        ("calibrate", {"photon_energy": -8}, "photon_energy must"),
        ("calibrate", {"gain": np.ones((3, 4))}, r"shape \(3, 4\), but the gain"),
        ("calibrate", {"pedestal": in_stage(1)}, "only for gain stage 1, and the gain only for 0"),
        ("clusters", {"pedestal": in_stage(2)}, "pedestal has a map only for gain stage 2"),
        ("clusters", {"noise": None}, "without the noise"),
        ("clusters", {"size": 4}, "3, 5, 7 or 9"),
        ("clusters", {"n_sigma": 0}, "n_sigma must"),
        ("clusters", {"drift_sigma": 1}, "drift_sigma and n_darks"),
    ],
)
def test_refusals(request, tmp_path, job, options, words):
    with pytest.raises(gpuflow.InputError, match=words):
        request.getfixturevalue(job)(FRAMES, **MAPS | options)
    assert not list(tmp_path.iterdir())


def test_the_pedestal_of_another_detector_is_refused_by_name(clusters, run):
    dark = run(gpuflow.measure_pedestal, np.tile(DARKS, (1, 2, 1)))
    with pytest.raises(gpuflow.InputError, match=r"out0 is from a detector of shape \(28, 18\)"):
        clusters(FRAMES, pedestal=dark)


def test_the_worked_example_as_a_clust_file(clusters, command, tmp_path):
    out = clusters(EXAMPLE, pedestal=0, noise=10).encoding["source"]
    status, said, _ = command("export", out, tmp_path / "a.clust")
    assert (status, "cluster_size=(3, 3), dtype=int32" in said) == (0, True)
    patch = (0, 0, 0, 0, 120, 40, 0, 30, 10)
    assert (tmp_path / "a.clust").read_bytes() == struct.pack("<4i2H9i", 0, 0, 1, 1, 0, 0, *patch)


def test_whole_numbers_are_rounded_half_away_from_zero(clusters, tmp_path):
    values = np.float32([[[0.49999997, 0.5, 2.5], [-0.5, 3e9, -2.5], [1.4, -1.6, 0]]])
    gpuflow.export(clusters(values, pedestal=0, noise=10), tmp_path / "a.clust")
    stored = np.fromfile(tmp_path / "a.clust", "<i4", offset=12)
    assert stored.tolist() == [0, 1, 3, -1, 2**31 - 1, -3, 1, -2, 0]


def test_exports_follow_a_users_cuts_across_chunks(found, tmp_path):
    cut = found.isel(cluster=found.total.values > 7.5).chunk(cluster=16)
    whole, expected = cut.compute(), b""
    for frame in range(len(FRAMES)):
        ours = whole.isel(cluster=whole.cluster_frame.values == frame)
        expected += struct.pack("<iI", frame, ours.sizes["cluster"])
        for x, y, patch in zip(ours.x.values, ours.y.values, ours.patch.values, strict=True):
            expected += struct.pack("<2H9f", x, y, *patch.flat)
    assert gpuflow.export(cut, tmp_path / "a.clust")[0].read_bytes() == expected

    table = pd.read_csv(*gpuflow.export(cut, tmp_path / "a.csv"))
    assert list(table)[:4] == ["cluster_frame", "x", "y", "total"]
    for name, column in table.items():
        assert_array_equal(column.astype(whole[name].dtype), whole[name])
    table = pd.read_csv(*gpuflow.export(cut, tmp_path / "b.csv", arrays=["x", "patch"]))
    assert_array_equal(np.float32(table["patch_0_2"]), whole.patch[:, 0, 2])
    for wrong in (whole.sortby("total"), whole.isel(frame=slice(5))):
        with pytest.raises(gpuflow.InputError, match="frame by frame"):
            gpuflow.export(wrong, tmp_path / "b.clust")


def test_positions_are_the_ranks_of_eta_in_the_flat_run(found):
    flat = found.compute().isel(cluster=slice(40, None))
    x, y = gpuflow.photon_positions(found.chunk(cluster=30), flat)
    for placed, centre, eta, is_second in (
        (x, found.x, "eta_x", found.corner % 2),
        (y, found.y, "eta_y", found.corner // 2),
    ):
        even, ours = flat[eta].values[~flat.incomplete.values], found[eta].values[:, None]
        # A bin is 0.0025 wide, and the ranks within one are not known.
        least, most = ((even < ours + margin).mean(axis=1) for margin in (-0.0025, 0.0025))
        share = placed - (centre - 1 + is_second).values
        assert ((least - 1e-9 <= share) & (share <= most + 1e-9)).all()
    with pytest.raises(gpuflow.InputError, match="no complete cluster"):
        gpuflow.photon_positions(found, flat.isel(cluster=flat.incomplete.values))


def test_the_pictures_show_the_result(found, calibrate):
    panels = {axes.get_label(): axes for axes in gpuflow.plot(found).axes}
    assert_array_equal(panels["hits"].images[0].get_array(), found.hits)
    assert panels["total"].patches[0].get_data().values.sum() == (~found.incomplete).sum()
    result = calibrate(FRAMES[:22], sum=2, **OPTIONS)
    panels = {axes.get_label(): axes for axes in gpuflow.plot(result, frames=[3]).axes}
    assert_array_equal(panels["frame 2"].images[0].get_array().filled(np.nan), result.energy[1])
    with pytest.raises(gpuflow.InputError, match="from 0 to 21"):
        gpuflow.plot(result, frames=[22])


def test_a_real_camera_is_sound_in_the_dark_and_too_bright_in_light(run, clusters, sample_data):
    with np.load(sample_data("histogram/ccd_dark_bright.npz")) as real:
        darks, bright = real["dark"], real["bright"]
    dark = run(gpuflow.measure_pedestal, darks[:40])
    result = clusters(darks[40:], pedestal=dark, n_sigma=3).compute()
    signals = np.float32(darks[40:]) - np.float32(dark.pedestal)
    assert_clusters(result, signals, np.float32(3 * dark.noise))
    assert not result.status.any()
    with pytest.warns(gpuflow.GpuflowWarning, match="No frame is sound.*Too much light"):
        clusters(bright[:3], pedestal=dark)


@pytest.mark.parametrize(("size", "gain", "dtype"), [(3, None, "int32"), (7, 1, "float32")])
def test_aare_reads_the_export_and_finds_the_same_clusters(clusters, tmp_path, size, gain, dtype):
    aare = pytest.importorskip("aare")
    detector = SmallPixelDetector(60, 70)
    darks, frames = detector.darks(200), detector.expose(20, rate=0.004).frames
    shape = {"cluster_size": (size, size), "dtype": np.dtype(dtype).type}

    def in_aare(frame):
        finder = aare.ClusterFinder(frame.shape, min_pedestal_samples=len(darks), **shape)
        for dark in darks:
            finder.push_pedestal_frame(dark)
        finder.update_threshold()
        finder.find_clusters(frame)
        return np.array(finder.steal_clusters())

    dark = gpuflow.measure_pedestal(darks, tmp_path / "dark", quiet=True)
    result = clusters(frames, pedestal=dark, gain=gain, size=size)
    (path,) = gpuflow.export(result, tmp_path / "a.clust")
    with aare.ClusterFile(path, **shape) as file:
        stored = [(each.frame_number, np.array(each)) for each in file.frames()]
    assert [number for number, _ in stored] == list(range(len(frames)))
    assert sum(len(ours) for _, ours in stored) == result.sizes["cluster"] > 200
    for (_, ours), frame in zip(stored, frames, strict=True):
        theirs = in_aare(frame)
        assert_array_equal(ours[["x", "y"]], theirs[["x", "y"]])
        # aare subtracts in float64, which may round the other way.
        np.testing.assert_allclose(ours["data"], theirs["data"], atol=1 if gain is None else 1e-3)
