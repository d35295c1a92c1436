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
        ({"lines": "Mo", "energy": 8.048}, "main line of Mo is at 17.479"),
        ({"lines": "Am241"}, "give a --window"),
    ],
)
def test_a_doubtful_source_is_refused(options, message):
    with pytest.raises(gpuflow.InputError, match=message):
        fit_peaks("counts", "fit", **options)
