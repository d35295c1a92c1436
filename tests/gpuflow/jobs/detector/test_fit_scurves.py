"""``fit-scurves``, from each kind of scan to its picture and export."""

import warnings

import numpy as np
import pytest
import xarray as xr
from scipy.special import ndtr

import gpuflow
from gpuflow import BadPixel
from gpuflow.cli import main
from gpuflow.simulate import CountingDetector
from gpukernels.histogram import ScurveStatus, fit_scurves
from tests.gpuflow.helpers import write_zarr

DETECTOR = CountingDetector(9, 12)
VALUES = np.arange(0.0, 90, 1.5)
FRAMES = DETECTOR.scan(VALUES, noise_counts=1e5)
REPEATED = DETECTOR.scan(VALUES.repeat(3), photons=400)
DIMS = ("frame", "row", "col")
RNG = np.random.default_rng

pytestmark = pytest.mark.filterwarnings("error::gpuflow.GpuflowWarning")


@pytest.fixture
def fit(tmp_path):
    numbers = iter(range(99))

    def fit(source, **options):
        options = {"quiet": True, "workers": 0, "device": "cpu", **options}
        return gpuflow.fit_scurves(source, tmp_path / f"{next(numbers)}.zarr", **options).compute()

    return fit


def fit_quietly(fit, frames, **options):
    with pytest.warns(gpuflow.GpuflowWarning, match="The fit failed"):
        return fit(frames, **options)


def labelled(frames, values, **attrs):
    return xr.DataArray(frames, {"scan_value": ("frame", values)}, DIMS, attrs=attrs)


def by_step():
    steps = REPEATED.reshape(len(VALUES), 3, 9, 12)
    dims = ("key", "row", "col")
    return xr.Dataset(
        {"total": (dims, steps.sum(1, "f8")), "n_samples": (dims, np.full(FRAMES.shape, 3, "u8"))},
        {
            "key": ("key", np.arange(len(VALUES)), {"long_name": "scan_step"}),
            "scan_value": ("key", VALUES),
            "row": np.arange(9) + 100,
            "col": np.arange(12),
        },
    )


def assert_same(result, expected):
    for name in expected.data_vars:
        np.testing.assert_array_equal(result[name], expected[name], name)


def test_a_scan_gives_the_kernels_maps_which_cover_the_truth(fit, device):
    result = fit(FRAMES, values=(0, 1.5), device=device)
    for name, expected in fit_scurves(FRAMES, VALUES, device=device)._asdict().items():
        np.testing.assert_array_equal(result[name], expected, name)
    assert (abs(result.threshold - DETECTOR.threshold) < 4 * result.threshold_error).all()
    assert not result.bad_pixels.any()
    np.testing.assert_array_equal(result["mean"], FRAMES)
    np.testing.assert_array_equal(result.scan_value, VALUES)


def test_every_way_to_give_a_scan_of_repeated_frames_gives_the_same(fit):
    values, steps = VALUES.repeat(3), np.arange(len(VALUES)).repeat(3)
    expected = fit(labelled(REPEATED, values))
    np.testing.assert_array_equal(expected["mean"], by_step().total / 3)
    shuffled = np.random.default_rng(0).permutation(len(values))
    assert_same(fit(labelled(REPEATED[shuffled], values[shuffled])), expected)
    assert_same(fit(REPEATED, values=(0, 1.5), repeats=3), expected)
    assert_same(fit(REPEATED, values=values), expected)
    numbered = xr.DataArray(REPEATED, {"scan_step": ("frame", steps)}, DIMS)
    assert_same(fit(numbered, values=VALUES), expected)
    assert_same(pooled := fit(by_step()), expected)
    assert pooled.row[0] == 100


def test_a_missing_step_shifts_no_other(fit):
    gapped = by_step().drop_vars("scan_value").drop_sel(key=[3, 40])
    np.testing.assert_array_equal(
        fit(gapped, values=(0, 1.5)).scan_value, np.delete(VALUES, [3, 40])
    )


def test_no_bit_depends_on_the_chunks(fit, tmp_path):
    frames = np.tile(FRAMES[:, :8], (1, 8, 4)) / 3 + 0.01
    one, other = (
        fit(write_zarr(tmp_path / f"in{chunks[0]}", frames, chunks), values=VALUES // 3 * 3)
        for chunks in ((1, 64, 48), (25, 10, 16))
    )
    assert_same(one, other)


def test_marks_masks_saturation_channels_and_pixel_size(fit):
    frames = FRAMES.clip(0, 3000).astype("u2")
    frames[38, 1], frames[:, 2, 2], frames[:, 3, 3] = (
        9999,
        9999,
        (8 * frames[:, 3, 3]).clip(0, 3000),
    )
    mask = np.zeros((9, 12), bool)
    mask[4, 4] = True
    attrs = {"invalid_value": 9999, "saturation_value": 3000}
    array = labelled(frames, VALUES, **attrs, pixel_size=75, pixel_size_unit="um")
    array = array.assign_coords(pixel_mask=(DIMS[1:], mask)).expand_dims(channel=["a", "b"], axis=1)
    with pytest.raises(gpuflow.InputError, match="--channel"):
        fit(array)
    result = fit(array, channel="b")
    assert result.n_samples[38, 1].sum() == 0
    assert result.bad_pixels[2, 2] == result.bad_pixels[4, 4] == BadPixel.MASKED
    assert np.argwhere(result.status.values).tolist() == [[2, 2], [3, 3], [4, 4]]
    assert np.nanmax(abs(result.threshold - DETECTOR.threshold) / result.threshold_error) < 4
    assert result.threshold.attrs["pixel_size"] == [75e-6, 75e-6]


def test_bad_pixels_are_named(fit):
    frames = FRAMES.copy()
    frames[:, 1, 1], frames[:, 3, 3], frames[:, 5, 5] = 0, 8 * frames[:, 3, 3], 700
    frames[:, 7, 7] = CountingDetector(1, 1, 55, 8, cloud=0.01).scan(VALUES)[:, 0, 0]
    bad = fit(frames, values=VALUES).bad_pixels.values
    expected = [BadPixel.DEAD | BadPixel.FAILED, BadPixel.HOT, BadPixel.FAILED, BadPixel.NOISY]
    assert bad[bad != 0].tolist() == expected
    assert np.argwhere(bad).tolist() == [[at, at] for at in (1, 3, 5, 7)]


@pytest.mark.parametrize(("noise_counts", "sign"), [(1e3, 1), (1e5, -1)])
def test_the_edge_of_noise_is_no_threshold(fit, noise_counts, sign):
    """Most of the detector is in shadow, and one lit pixel has a third of the others' gain."""
    values, is_dark = np.arange(-20.0, 90), np.indices((9, 12))[1] < 8
    frames = DETECTOR.scan(values) * ~is_dark
    frames[:, 4, 10] = CountingDetector(1, 1, 20, 2, cloud=0.02).scan(values)[:, 0, 0]
    noise = noise_counts * ndtr(-values / 2)[:, None, None]
    result = fit_quietly(fit, frames + RNG(0).poisson(noise, frames.shape), values=sign * values)
    np.testing.assert_array_equal(result.status, is_dark * ScurveStatus.NOISE_ONLY)
    np.testing.assert_array_equal(result.threshold.isnull(), is_dark)
    np.testing.assert_array_equal(result.bad_pixels, is_dark * (BadPixel.DEAD | BadPixel.FAILED))


def test_the_top_of_a_bell_of_noise_is_no_plateau(fit):
    values = np.arange(-20.0, 90)
    frames = CountingDetector(16, 25).scan(values, photons=0, noise_counts=100)
    assert (fit_scurves(frames, values, device="cpu").status == 0).sum() > 5
    assert fit_quietly(fit, frames, values=values).status.all()


@pytest.mark.parametrize(("cloud", "photons"), [(0.02, 10_000), (0.1, 200)])
def test_pile_up_and_shared_charge_are_not_taken_for_noise(fit, cloud, photons):
    values = np.arange(30.0, 150)
    bright = CountingDetector(2, 12, cloud=cloud, pile_up=0.02)
    dim = CountingDetector(8, 12, cloud=cloud, pile_up=0.002)
    frames = np.concatenate([bright.scan(values, 10 * photons), dim.scan(values, photons)], axis=1)
    result = fit(frames, values=values)
    assert ScurveStatus.NOISE_ONLY not in result.status
    assert (result.status == 0).sum() >= (
        fit_scurves(frames, values, device="cpu").status == 0
    ).sum()
    misses = result.threshold - np.concatenate([bright.threshold, dim.threshold])
    assert abs(misses / result.threshold_error).max() < 5


def unevenly_lit(cloud, photons, values):
    bright = CountingDetector(4, 12, cloud=cloud, pile_up=0.03)
    dim = CountingDetector(8, 12, cloud=cloud, pile_up=0.001)
    frames = [bright.scan(values, photons), dim.scan(values, photons / 30)]
    return np.concatenate(frames, axis=1), np.concatenate([bright.threshold, dim.threshold])


@pytest.mark.parametrize(("cloud", "photons", "sign"), [(0.01, 10_000, 1), (0.02, 1000, -1)])
def test_the_edge_of_pile_up_is_no_threshold_where_little_charge_is_shared(
    fit, tmp_path, cloud, photons, sign
):
    values = np.arange(30.0, 150)
    frames, truth = unevenly_lit(cloud, photons, values)
    assert np.nanmax(fit_scurves(frames, values, device="cpu").threshold) > 110
    result = fit(frames, values=500 + sign * values)
    assert (result.status == 0).mean() > 0.85
    assert abs(result.threshold - (500 + sign * truth)).max() < 3  # One sigma of the noise.
    assert abs(result.attrs["summary"]["edge_left_out"] - 500) == pytest.approx(120, abs=6)
    again = gpuflow.fit_scurves(frames, tmp_path / "0.zarr", values=500 + sign * values, quiet=True)
    assert again.attrs["finished"] == result.attrs["finished"]


def test_two_level_plateaus_at_twice_the_value_are_both_named(fit):
    values = np.arange(30.0, 150)
    frames = unevenly_lit(0.0001, 3000, values)[0][:, :4]
    with pytest.warns(gpuflow.GpuflowWarning, match=r"edge at 1[12]\d.* one at [56]\d.*--window"):
        fit(frames, values=values)


def test_a_window_that_misses_the_edge_is_reported(fit, tmp_path):
    with pytest.warns(gpuflow.GpuflowWarning, match="The fit failed in 108 of 108"):
        result = fit(FRAMES, values=VALUES, window=(76, 90))
    assert (result.status == ScurveStatus.TOO_FEW_COUNTS).all()
    assert gpuflow.plot(result).axes
    np.save(scan := tmp_path / "scan.npy", FRAMES)
    options = ["--values", "0", "1.5", "--window", "76", "90", "--workers", "0"]
    with warnings.catch_warnings(action="ignore"):
        assert main(["fit-scurves", str(scan), str(tmp_path / "out"), *options]) == 1


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (FRAMES, {}, "give --values"),
        (FRAMES, {"values": (1, 2, 3)}, "each of the 60 steps"),
        (FRAMES, {"values": (1, 0)}, "1 different values"),
        (FRAMES, {"values": (0, 1), "repeats": 7}, "check --repeats"),
        (FRAMES, {"values": (0, 1), "window": (9, 3)}, "low end first"),
        (FRAMES, {"values": (0, 1), "model": "erf"}, "model"),
        (by_step().isel(key=0), {}, "--by scan_step"),
    ],
)
def test_refusals(fit, source, options, message):
    with pytest.raises(gpuflow.InputError, match=message):
        fit(source, **options)


def test_the_command_its_picture_and_its_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("scan.npy", FRAMES[::-1])
    assert (
        main(["fit-scurves", "scan.npy", "out", "--values", "88.5", "-1.5", "--workers", "0"]) == 0
    )
    assert main(["export", "out", "threshold.npy"]) == 0
    np.testing.assert_allclose(np.load("threshold.npy"), DETECTOR.threshold, atol=1.5)
    panels = {axes.get_label(): axes for axes in gpuflow.plot("out", pixels=[(2, 5)]).axes}
    points, curve = panels["curve 0"].lines[:2]
    np.testing.assert_array_equal(points.get_ydata(), FRAMES[:, 2, 5])
    counts = np.interp(curve.get_xdata(), VALUES, FRAMES[:, 2, 5])
    np.testing.assert_allclose(curve.get_ydata(), counts, atol=150)  # 4 standard deviations


def test_a_raw_set_knows_its_scan(fit, tmp_path):
    from tests.gpuflow.io.receivers import Run

    detector = CountingDetector(1, 1280)
    frames = detector.scan(np.arange(90.0, 0, -2).repeat(2), photons=1000)
    scan = "[enabled\ndac vth1\nstart 90\nstop 2\nstep -2\nsettleTime 1ms\n]"
    entries = {"Scan Parameters": scan, "Counter Mask": "0x1"}
    master = Run("Mythen3", frames[None], (1, 1), 2560, 32, entries).write(tmp_path)
    result = fit(master)
    assert (result.status == ScurveStatus.OK).mean() > 0.99
    assert not (abs(result.threshold - detector.threshold) > 4 * result.threshold_error).any()
    means = gpuflow.measure_pedestal(master, tmp_path / "means", by="scan_step", quiet=True)
    np.testing.assert_array_equal(fit(means).threshold, result.threshold)
