"""Each part of a source's description, through every job: it is used, or the job refuses."""

import json
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import xarray as xr
from scipy import ndimage

import gpuflow
from gpuflow.io.result import open_unchunked
from gpukernels.pose import HeightCamera, make_rodent, render
from tests.gpuflow.helpers import write_zarr

pytestmark = pytest.mark.filterwarnings("ignore::gpuflow.GpuflowWarning")

_NOISE = ndimage.gaussian_filter(np.random.default_rng(1).normal(size=(48, 56)), 2)
_SCENE = np.uint16(20 + 200 * (_NOISE - _NOISE.min()) / np.ptp(_NOISE))
FRAMES = np.stack([np.roll(_SCENE, shift, axis=1) for shift in range(4)])
DIMS = ("frame", "row", "col")
HOLE = np.zeros(FRAMES.shape[1:], bool)
HOLE[20:24, 30:35] = True
RIG = make_rodent()
SHIFTS = np.tile([[1, 0, 0.5], [0, 1, 0], [0, 0, 1]], (4, 1, 1))
DEPTH = {"rig": RIG, "pixel_size": 2, "floor": 230}
# A void that water crosses would look like the junk in it, once that is filled.
VOIDS = {"max_void": 0}


class Job(NamedTuple):
    function: object
    n_frames: int = 4
    keeps_channels: bool = False


JOBS = {
    "ingest": Job(gpuflow.ingest, keeps_channels=True),
    "map": Job(partial(gpuflow.map_frames, function=lambda f: f * 2.0), keeps_channels=True),
    "reduce": Job(partial(gpuflow.reduce_frames, function=lambda f: f.sum(0)), keeps_channels=True),
    "pedestal": Job(gpuflow.measure_pedestal),
    "histogram": Job(partial(gpuflow.pixel_histogram, n_bins=8, xmin=0, xmax=256)),
    "calibrate": Job(partial(gpuflow.calibrate_frames, pedestal=20, gain=2)),
    "clusters": Job(partial(gpuflow.find_clusters, pedestal=100, noise=2)),
    "keypoints": Job(gpuflow.find_keypoints),
    "align": Job(partial(gpuflow.align_stack, model="translation")),
    "warp": Job(partial(gpuflow.warp_stack, transforms=SHIFTS), keeps_channels=True),
    "label": Job(partial(gpuflow.label_regions, threshold=100)),
    "paint": Job(partial(gpuflow.paint_frames, keys={1: np.full((48, 56, 3), 200, "u1")}), 2),
    "score-poses": Job(partial(gpuflow.score_poses, poses=RIG.rest_pose(), **DEPTH)),
    "track-pose": Job(partial(gpuflow.track_pose, scale=1, generations=2, **DEPTH)),
    "drainage": Job(partial(gpuflow.measure_drainage, channel_area=20, **VOIDS), 1),
    "streamlines": Job(partial(gpuflow.trace_streamlines, n_paths=0, direction="down", **VOIDS), 1),
    "hillslopes": Job(partial(gpuflow.measure_hillslopes, threshold=20, **VOIDS), 1),
}
each_job = pytest.mark.parametrize("name", JOBS)


@pytest.fixture
def run(name, tmp_path, monkeypatch):
    """Runs the job on a labelled array that is stored as it is, and given by its path."""
    if name == "track-pose":  # It refuses frames without an animal.
        poses = RIG.rest_pose() + np.outer(range(4), np.eye(RIG.pose_length)[1])
        heights = render(RIG, poses, HeightCamera(HOLE.shape, 2), device="cpu")
        monkeypatch.setitem(globals(), "FRAMES", np.uint16(230.5 - heights))
    numbers = iter(range(99))

    def run(array, **options):
        folder, job = tmp_path / str(next(numbers)), JOBS[name]
        array = array if isinstance(array, xr.DataArray) else xr.DataArray(array, dims=DIMS)
        array = array.isel(frame=slice(job.n_frames), missing_dims="ignore")
        array.to_dataset(name="frames").to_zarr(folder / "in", consolidated=False)
        job.function(folder / "in", folder / "out", quiet=True, **options)
        return open_unchunked(folder / "out").load()

    return run


@pytest.fixture(scope="module")
def plain_results():
    return {}


@pytest.fixture
def plain(run, name, plain_results):
    """The job's result for frames that have no description."""
    if name not in plain_results:
        plain_results[name] = run(FRAMES)
    return plain_results[name]


def assert_same_values(result, expected):
    assert set(result.data_vars) == set(expected.data_vars)
    for name in expected.data_vars:
        np.testing.assert_array_equal(result[name], expected[name], name)


def test_every_command_that_reads_frames_is_here():
    from gpuflow.jobs import families

    # A scan needs more frames than these; test_fit_scurves.py has its descriptions.
    fits = {"fit-peaks", "fit-scurves"}
    assert {name for family in families() for name in family.workflows} - set(JOBS) == fits


@each_job
def test_the_names_of_the_axes(run, plain):
    assert_same_values(run(xr.DataArray(FRAMES, dims=DIMS).transpose(..., "frame")), plain)


@each_job
def test_channels(run, name, plain):
    both = np.stack([255 - FRAMES, FRAMES], axis=1)
    array = xr.DataArray(both, {"channel": ["DAPI", "GFP"]}, ("frame", "channel", "row", "col"))
    chosen = run(array, channel="GFP")
    # That one channel steers an alignment, which moves both.
    assert_same_values(chosen.sel(channel="GFP") if name == "align" else chosen, plain)
    if JOBS[name].keeps_channels:
        assert run(array)["channel"].values.tolist() == ["DAPI", "GFP"]
    else:
        with pytest.raises(gpuflow.InputError, match=r"2 channels \(DAPI, GFP\).*--channel"):
            run(array)


@each_job
def test_packing(run):
    attrs = {"scale_factor": 0.5, "add_offset": -10.0}
    packed = xr.DataArray(2 * (FRAMES + 10), dims=DIMS, attrs=attrs)
    assert_same_values(run(packed), run(FRAMES.astype("f8")))


@each_job
def test_what_is_not_data_changes_nothing_else(run, name):
    def with_hole(junk, **description):
        frames = np.where(HOLE, np.resize(junk, HOLE.shape), FRAMES).astype("i4")
        return xr.DataArray(frames, dims=DIMS, **description)

    marks = {"attrs": {"invalid_ranges": [-2, -1, 5000, 6000]}}
    mask = {"coords": {"pixel_mask": (DIMS[1:], HOLE)}}
    others = [with_hole([5000, -2, 5500], **part) for part in (marks, mask)]
    if name == "paint":
        for other in others:
            with pytest.raises(gpuflow.InputError, match="marks samples as missing"):
                run(other)
    elif name in ("map", "reduce"):
        expected = run(np.where(HOLE, np.nan, FRAMES))
        for other in others:
            with pytest.raises(gpuflow.InputError, match="not data"):
                run(other)
            assert_same_values(run(other, invalid="nan"), expected)
    elif name == "ingest":
        for other in others:
            copy = run(other)
            np.testing.assert_array_equal(copy.frames, other)
            reopened = gpuflow.open_frames(copy)
            is_invalid = reopened.fetch(()) == reopened.invalid_value
            assert is_invalid.all(axis=0).tolist() == HOLE.tolist()
    else:
        result = run(with_hole([-1], **marks))
        assert_same_values(run(others[0]), result)
        # Moved frames keep the hole, and a mask gives no value to mark it with.
        masked = run(with_hole([-1], **mask)) if name in ("align", "warp") else result
        assert_same_values(run(others[1]), masked)
        unmarked = run(others[0].values)
        assert not all(result[each].equals(unmarked[each]) for each in result.data_vars)


@each_job
def test_pixel_size_times_and_the_rest_are_passed_on(run, name):
    attrs = {"pixel_size": [30, 30], "pixel_size_unit": "m", "exposure_s": 0.01}
    attrs |= {"crs": "EPSG:32610", "transform": [30, 0, 5e5, 0, -30, 4e6], "saturation_value": 200}
    times = ("frame", [0, 20, 40, 70], {"units": "ms"})
    result = run(xr.DataArray(FRAMES, {"time": times}, DIMS, attrs=attrs))
    if JOBS[name].n_frames == 1:
        assert (result.x[1], result.y[0]) == (5e5 + 45, 4e6 - 15)
        return
    said = result.attrs["description"]
    assert (said["exposure"], said["saturation"], said["place"]["crs"]) == (0.01, 200, "EPSG:32610")
    images = [each for each in result.data_vars.values() if {"row", "col"} <= set(each.dims)]
    assert all(each.attrs["pixel_size"] == [30, 30] for each in images)
    if "frame" in result.dims:
        np.testing.assert_allclose(result.time, [0, 0.02, 0.04, 0.07][: JOBS[name].n_frames])


@each_job
def test_a_scan_keeps_its_shape(run, name):
    scan = xr.DataArray(FRAMES.reshape(2, 2, 48, 56), dims=("y", "x", "row", "col"))
    if JOBS[name].n_frames == 1:
        with pytest.raises(gpuflow.InputError, match=r"shape \(4, 48, 56\)"):
            run(scan)
        return
    result = run(scan)
    assert result.attrs["description"]["scan"] == [["y", 2], ["x", 2]]
    if "frame" in result.dims:
        assert (result.scan_y.values.tolist(), result.scan_x.values.tolist()) == (
            [0, 0, 1, 1],
            [0, 1, 0, 1],
        )


def test_saturated_samples_are_counted_apart_from_those_that_are_not_data(tmp_path, device):
    frames = np.where(HOLE, 65535, FRAMES).astype("u2")[:, 18:26, 28:36]
    array = xr.DataArray(frames, dims=DIMS, attrs={"invalid_value": 65535, "saturation_value": 110})
    options = {"n_bins": 4, "xmin": 0, "xmax": 256, "device": device}
    result = gpuflow.pixel_histogram(array, tmp_path, invalid_value=frames[0, 0, 0], **options)
    is_invalid = np.isin(frames, (65535, frames[0, 0, 0]))
    np.testing.assert_array_equal(result.invalid, is_invalid.sum(axis=0))
    np.testing.assert_array_equal(result.at_saturation, ((frames >= 110) & ~is_invalid).sum(axis=0))
    assert 0 < result.at_saturation.sum() < (~is_invalid).sum()


def test_a_fit_keeps_the_pixel_size(tmp_path):
    array = xr.DataArray(FRAMES, dims=DIMS, attrs={"pixel_size": 75, "pixel_size_unit": "um"})
    counts = gpuflow.pixel_histogram(array, tmp_path / "counts", n_bins=32, xmin=0, xmax=256)
    assert gpuflow.fit_peaks(counts, tmp_path / "fit").mu.attrs["pixel_size"] == [75e-6, 75e-6]


def test_a_released_result_of_a_misread_source_is_refused_as_that(tmp_path):
    import zarr

    store, out = write_zarr(tmp_path / "in", FRAMES, (1, 48, 56)), tmp_path / "out"
    gpuflow.measure_pedestal(store, out)
    zarr.open_array(store).attrs.update(pixel_size=1, pixel_size_unit="mm")
    with pytest.raises(gpuflow.ResultConflictError, match="described otherwise"):
        gpuflow.measure_pedestal(store, out)

    root = json.loads((out / "zarr.json").read_text())
    del root["attributes"]["description"]
    (out / "zarr.json").write_text(json.dumps(root))
    gpuflow.measure_pedestal(store, out)
    zarr.open_array(store).attrs["scale_factor"] = 2
    with pytest.raises(gpuflow.ResultConflictError, match="misread the input's packing"):
        gpuflow.measure_pedestal(store, out)


def test_info_prints_a_sources_description_as_text(tmp_path, command):
    attrs = {"scale_factor": 0.5, "invalid_value": 7, "pixel_size": 172, "pixel_size_unit": "um"}
    coordinates = {"channel": ["low\x1b[2J", "high"], "time": ("time", [0.0, 2.0], {"units": "s"})}
    array = xr.DataArray(FRAMES.reshape(2, 2, 48, 56), coordinates, ("time", "channel", "y", "x"))
    array.assign_attrs(attrs).to_dataset(name="frames").to_zarr(tmp_path, consolidated=False)
    status, text, _ = command("info", tmp_path, "--verify")
    assert status == 0
    for words in (
        "2 of 48 x 56 x 2 uint16, read as float64",
        r"0: low\x1b[2J, 1: high",
        "0 + 0.5 x",
    ):
        assert words in text
    assert all(words in text for words in ("Not data    7", "172 um between rows", "time 0 to 2 s"))


def test_a_gain_reference_multiplies_and_maps_come_in_any_format(tmp_path, command):
    import mrcfile

    from tests.gpuflow.io.detector_files import edf_frame

    reference = np.random.default_rng(2).uniform(0.5, 1.5, HOLE.shape).astype("f4")
    reference[0, 0] = 0
    mrcfile.write(tmp_path / "gain.mrc", reference)
    mrcfile.write(tmp_path / "movie.mrcs", FRAMES)
    (tmp_path / "mask.edf").write_bytes(edf_frame(HOLE.astype("u2")))
    maps = ("--gain-reference", tmp_path / "gain.mrc", "--mask", tmp_path / "mask.edf")
    job = ("histogram", tmp_path / "movie.mrcs", tmp_path / "out", "--bins", 40, "--range", 0, 400)
    assert command(*job, *maps)[0] == 0
    result = gpuflow.open_result(tmp_path / "out")
    bins = FRAMES * reference.astype("f8") // 10
    is_valid = ~HOLE & (reference != 0)
    expected = (bins[..., None] == np.arange(40)).sum(axis=0) * is_valid[..., None]
    np.testing.assert_array_equal(result.counts, expected)
    assert result.bin.attrs.get("units") != "keV"
    assert "give only one" in command(*job, *maps, "--gain", 2)[2]
