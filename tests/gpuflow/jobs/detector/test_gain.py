"""Gains from ordinary runs, with default options."""

import numpy as np
import pytest
import xarray as xr

import gpuflow
from gpuflow import GpuflowWarning, fit_peaks, measure_pedestal, pixel_histogram
from tests.gpukernels.histogram.photons import K_ALPHA, PAIR_ENERGY, Sensor

RUN = {"device": "cpu", "quiet": True}
BINS = {"n_bins": 200, "xmin": -50, "xmax": 350}
SENSOR = Sensor(6, 8, cloud=0.12)
DARKS, FRAMES = SENSOR.frames(2000, rate=0), SENSOR.frames(15_000, rate=0.2, shift=6)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def dark(tmp_path_factory):
    return measure_pedestal(DARKS, tmp_path_factory.mktemp("gain") / "dark", **RUN)


def bias(fit):
    assert not fit.bad_pixels.values.any()
    return np.mean(fit.gain.values / SENSOR.gain) - 1


def test_a_source_is_all_that_a_raw_histogram_needs(dark, command):
    pixel_histogram(FRAMES, "raw", n_bins=300, xmin=800, xmax=1400, **RUN)
    noise = ("--noise", dark.encoding["source"])
    status, _, message = command("fit-peaks", "raw", "fit", "--source", "Cu", *noise)
    assert (status, "warning" in message) == (0, False)
    fit = gpuflow.open_result("fit")
    assert abs(bias(fit)) < 0.003
    np.testing.assert_allclose(fit.zero, SENSOR.pedestal + 6, atol=0.5)


def test_the_older_model_starts_from_the_zero_peak_and_admits_its_bias(dark):
    counts = pixel_histogram(FRAMES, "raw", n_bins=300, xmin=800, xmax=1400, **RUN)
    with pytest.warns(GpuflowWarning, match="charge-sharing model puts the peaks -"):
        fit = fit_peaks(counts, "fit", model="charge-sharing", lines="Cu", noise=dark, **RUN)
    assert -0.03 < bias(fit) < -0.005


def test_without_the_zero_peak_a_shift_cannot_be_seen(dark):
    counts = pixel_histogram(FRAMES, "counts", n_bins=100, xmin=60, xmax=260, pedestal=dark, **RUN)
    with pytest.warns(GpuflowWarning, match="48 pixels show no zero peak"):
        fit = fit_peaks(counts, "fit", energy=K_ALPHA, **RUN)
    assert bias(fit) == pytest.approx(6 / 150, abs=0.005)


@pytest.mark.parametrize("counts_its_runs", [False, True])
def test_added_runs_keep_the_maps_of_one(dark, counts_its_runs):
    maps = {"pedestal": dark, "gain": 0.5} if counts_its_runs else {"pedestal": dark}
    bins = {name: 2 * end for name, end in BINS.items()} if counts_its_runs else BINS
    runs = [
        pixel_histogram(frames, f"run{n}", **bins | {"n_bins": 200}, **maps, **RUN)
        for n, frames in enumerate(np.split(FRAMES, [4000, 9000]))
    ]
    runs = [run.drop_vars("n_runs", errors="ignore") for run in runs]
    if counts_its_runs:
        runs = [run.assign(n_runs=xr.ones_like(run.overflow)) for run in runs]
    fit = fit_peaks(runs[0] + runs[1] + runs[2], "fit", energy=K_ALPHA, **RUN)
    assert abs(bias(fit)) < 0.003
    electrons = SENSOR.noise / SENSOR.gain / PAIR_ENERGY
    assert np.mean(fit.noise_electrons.values / electrons) == pytest.approx(1, abs=0.01)


def test_a_comb_in_kev_is_named_and_allowed_for(dark):
    bins = {"n_bins": 200, "xmin": -2, "xmax": 13}
    counts = pixel_histogram(FRAMES, "kev", **bins, pedestal=dark, gain=20, **RUN)
    with pytest.warns(GpuflowWarning, match="Bins 1.5 ADU wide hold uneven"):
        assert abs(bias(fit_peaks(counts, "fit", energy=K_ALPHA, **RUN))) < 0.003


@pytest.mark.parametrize(("gate", "most_rms"), [(0, 0.03), (1, 0.12)])
def test_a_tracked_pedestal_that_hardly_moves_leaves_the_peaks_in_place(gate, most_rms):
    """Taking the samples to be at their bins' centres would miss by 0.2 to 0.3 ADU (rms)."""
    rng, n_darks = np.random.default_rng(0), 5000
    is_lit = rng.random((n_darks + 4000, 6, 8)) < 0.2
    is_lit[:n_darks] = False
    darks, frames = np.split(np.uint16(rng.normal(SENSOR.pedestal + 150 * is_lit, 6)), [n_darks])
    dark = measure_pedestal(darks, "dark", **RUN).compute()
    tracking = {"pedestal": dark, "track_drift": True, "n_sigma": gate}
    counts = pixel_histogram(frames, "counts", n_bins=250, xmin=-50, xmax=200, **tracking, **RUN)
    fit = fit_peaks(counts, "fit", energy=10, **RUN).compute()

    total, limit, residuals = dark.total.values.copy(), gate * dark.noise.values, []
    for frame in frames:
        residuals.append(frame - total / n_darks)
        total += residuals[-1] * (abs(residuals[-1]) < limit)
    for name, chosen in {"zero": ~is_lit[n_darks:], "mu": is_lit[n_darks:]}.items():
        misses = fit[name].values - np.mean(residuals, axis=0, where=chosen)
        assert np.sqrt(np.mean(misses**2)) < most_rms
        assert (abs(misses) < 3 * fit[f"{name}_error"]).all()
    # The offset cancels in the gain, whose error is that of 800 and 3,200 samples.
    assert 10 * fit.gain_error.mean() == pytest.approx(6 * np.hypot(800**-0.5, 3200**-0.5), rel=0.1)


def test_a_run_without_photons_exits_with_status_1(dark, command):
    pixel_histogram(DARKS, "counts", **BINS, pedestal=dark, **RUN)
    for _ in range(2):  # The second time, the result is there already.
        status, _, message = command("fit-peaks", "counts", "fit", "--energy", K_ALPHA)
        assert (status, "no pixel was fitted" in message) == (1, True)
    assert gpuflow.open_result("fit").gain.isnull().all()
    gpuflow.plot("fit", "fit.png")


@pytest.mark.parametrize("name", ["dark", "bright"])
def test_real_frames_without_single_photons_give_no_peak(sample_data, name):
    frames = np.load(sample_data("histogram/ccd_dark_bright.npz"))[name]
    low, high = int(frames.min()), int(frames.max()) + 1
    counts = pixel_histogram(frames, "counts", n_bins=high - low, xmin=low, xmax=high, **RUN)
    with pytest.warns(GpuflowWarning, match="The fit failed"):
        assert fit_peaks(counts, "fit", **RUN).summary["fitted_pixels"] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lines": "Unobtainium"}, "No lines are known"),
        ({"lines": "Mo", "energy": 8.048}, "main line of Mo is at 17.444"),
        ({"lines": "Am241"}, "give a --window"),
    ],
)
def test_a_doubtful_source_is_refused(options, message):
    with pytest.raises(gpuflow.InputError, match=message):
        fit_peaks("counts", "fit", **options)
