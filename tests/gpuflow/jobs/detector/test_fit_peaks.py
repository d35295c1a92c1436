"""The whole chain, on simulated frames with known gains and faults."""

from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr

import gpuflow
import gpukernels.histogram as kernels
from gpuflow import BadPixel, fit_peaks, measure_pedestal, pixel_histogram
from gpuflow.jobs.detector import selection
from gpukernels.histogram.bad_pixels import Limits, find_bad_pixels
from gpukernels.histogram.simulation import CU_K_ALPHA, Detector
from tests.gpuflow.helpers import flip_a_bit

CORNER = ((3, 9), (20, 31))


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """2,000 photons a pixel."""
    folder, detector = tmp_path_factory.mktemp("chain"), Detector(40, 50)
    frames, options = detector.frames(10_000), {"device": "cpu", "quiet": True}
    dark = measure_pedestal(detector.darks(1000), folder / "dark.zarr", **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "CHUNK_BYTES", 400_000)
        counts = pixel_histogram(
            frames, folder / "counts.zarr", n_bins=200, xmin=-50, xmax=350, pedestal=dark, **options
        )
    result = fit(counts, folder / "fit.zarr", device="cpu")
    return SimpleNamespace(detector=detector, frames=frames, dark=dark, counts=counts, fit=result)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit(source, out="fit.zarr", **options):
    defaults = {"window": (90, 210), "energy": CU_K_ALPHA, "quiet": True}
    return fit_peaks(source, out, **{**defaults, **options})


def corner_histogram(chain, out="counts.zarr", **options):
    return pixel_histogram(chain.frames, out, roi=CORNER, quiet=True, **options)


def gain_pulls(result, detector):
    result = result.compute()
    pixels = np.ix_(result.row, result.col)
    pulls = (result.gain.values - detector.gain[pixels]) / result.gain_error.values
    return pulls[detector.faults[pixels] == 0]


def test_gains_are_accurate_and_their_errors_honest(chain):
    healthy, pulls = chain.detector.faults == 0, gain_pulls(chain.fit, chain.detector)
    misses = chain.fit.mu.values / (chain.detector.gain * CU_K_ALPHA) - 1
    assert np.sqrt(np.mean(misses[healthy] ** 2)) < 0.0025
    # 2,000 pulls know their mean to 0.022 and their width to 0.016.
    assert abs(pulls.mean()) < 0.1
    assert 0.94 < pulls.std() < 1.06


def test_planted_faults_are_found_and_no_others(chain):
    faults, bad = chain.detector.faults, chain.fit.bad_pixels.values
    assert np.count_nonzero(faults) == 15
    np.testing.assert_array_equal(bad & faults, faults)
    assert not bad[faults == 0].any()
    np.testing.assert_array_equal(bad & BadPixel.FAILED != 0, chain.fit.mu.isnull())
    assert chain.fit.summary["good_pixels"] == 1985
    assert chain.fit.bad_pixels.flag_meanings == "dead hot noisy failed masked"


def test_noise_in_electrons(chain):
    expected = chain.dark.noise / chain.fit.gain / 0.00362
    np.testing.assert_allclose(chain.fit.noise_electrons, expected, rtol=1e-15)
    true = np.hypot(chain.detector.noise, 12**-0.5) / chain.detector.gain / 0.00362
    assert np.nanmean(chain.fit.noise_electrons.values / true) == pytest.approx(1, abs=0.003)


def test_tiles_and_workers_change_no_bit(chain, threaded_cluster):
    with threaded_cluster(2) as client:
        spread = fit(chain.counts.encoding["source"], client=client, device="cpu")
    in_one_piece = fit(chain.counts.compute().chunk(-1), "whole.zarr", device="cpu")
    assert spread.units == 5
    xr.testing.assert_equal(spread, chain.fit)
    xr.testing.assert_equal(in_one_piece, chain.fit)
    plain = fit(chain.counts, "plain.zarr", model="charge-sharing", device="cpu")
    direct = kernels.fit_peaks(chain.counts.counts.values, kernels.Axis(200, -50, 350), (90, 210))
    np.testing.assert_array_equal(plain.sigma, direct.sigma)


def test_part_of_a_histogram_on_either_back_end(chain, device):
    part = {"row": slice(3, 7), "col": slice(20, 26)}
    result = fit(chain.counts.isel(part), device=device)
    assert result.backend == device
    on_cpu = fit(chain.counts.isel(part), "cpu.zarr", device="cpu")
    xr.testing.assert_allclose(result.gain, on_cpu.gain, rtol=1e-9)
    # The shared shape now comes from these pixels alone.
    assert (abs(result.gain - chain.fit.gain.isel(part)) < result.gain_error / 2).all()


def test_edited_counts_are_what_is_fitted(chain):
    result = fit(chain.counts.assign(counts=chain.counts.counts * np.uint32(4)))
    assert np.nanmedian(result.amplitude / chain.fit.amplitude) == pytest.approx(4, rel=0.005)


@pytest.mark.parametrize("xmin", [1000, 999.5])
def test_a_raw_histogram_takes_its_pedestal_here(chain, command, xmin):
    corner_histogram(chain, n_bins=300, xmin=xmin, xmax=xmin + 300)
    line = ("fit-peaks", "counts.zarr", "fit.zarr", "--window", 1090, 1290, "--energy", CU_K_ALPHA)
    status, _, message = command(*line)
    assert (status, "give --pedestal" in message) == (2, True)
    assert command(*line, "--pedestal", chain.dark.encoding["source"])[0] == 0
    result = gpuflow.open_result("fit.zarr")
    # Whole numbers at the low edges of their bins would be 1.8 errors off, if taken for centres.
    assert abs(gain_pulls(result, chain.detector).mean()) < 0.5
    assert "noise_electrons" in result


def test_a_pedestal_is_not_subtracted_twice(chain):
    xr.testing.assert_equal(fit(chain.counts, pedestal=chain.dark).gain, chain.fit.gain)


def test_a_fit_calibrates_and_masks_the_next_histogram(chain):
    maps = {"pedestal": chain.dark, "gain": chain.fit, "mask": chain.fit}
    counts = pixel_histogram(
        chain.frames, "kev.zarr", n_bins=60, xmin=0, xmax=15, quiet=True, **maps
    )
    again = fit(counts, window=(5, 11)).compute()
    is_bad = chain.fit.bad_pixels.values != 0
    np.testing.assert_array_equal(again.bad_pixels, is_bad * BadPixel.MASKED)
    assert (again.mu.units, again.mu.mean().item()) == ("keV", pytest.approx(8.048, abs=0.003))
    assert (again.gain / chain.fit.gain).mean().compute() == pytest.approx(1, abs=4e-4)


def test_tracking_removes_a_drift():
    detector = Detector(6, 16)
    dark = measure_pedestal(detector.darks(100), "dark.zarr", quiet=True)
    frames, bias = detector.frames(10_000, drift=12), {}
    for name, tracking in {"fixed": {}, "tracked": {"track_drift": True, "n_sigma": 2}}.items():
        bins = {"n_bins": 200, "xmin": -50, "xmax": 350}
        counts = pixel_histogram(frames, name, pedestal=dark, quiet=True, **bins, **tracking)
        result = fit(counts, f"{name}.fit")
        bias[name] = np.mean(result.mu.values / CU_K_ALPHA / detector.gain) - 1
        assert np.mean(result.gain.values / detector.gain) == pytest.approx(1, abs=0.001)
    assert bias["fixed"] == pytest.approx(6 / 150, abs=0.003)
    assert abs(bias["tracked"]) < 0.003


def test_without_an_energy_or_a_dark_run(chain):
    counts = corner_histogram(chain, n_bins=200, xmin=0, xmax=400, pedestal=chain.detector.pedestal)
    result = fit(counts, energy=None, model="gaussian", window=(135, 175))
    assert not {"gain", "noise_electrons"} & set(result)
    assert not result.sharing.fillna(0).any()
    with pytest.warns(gpuflow.GpuflowWarning, match="no noise in electrons"):
        assert "gain" in fit(counts, "gain.zarr")


def test_doubtful_fits_are_pointed_out(chain):
    with pytest.warns(gpuflow.GpuflowWarning, match="failed in .* mostly with 'no_peak'"):
        fit(chain.counts, window=(40, 100))
    uneven = corner_histogram(chain, n_bins=200, xmin=0, xmax=300, pedestal=chain.dark)
    with pytest.warns(gpuflow.GpuflowWarning, match="Bins 1.5 ADU wide hold uneven shares"):
        fit(uneven, "uneven.zarr")


def test_a_damaged_histogram_is_named(chain, tmp_path):
    corner_histogram(chain, n_bins=200, xmin=0, xmax=400, pedestal=chain.dark)
    flip_a_bit(tmp_path / "counts.zarr/counts/c/0/0/0")
    with pytest.raises(gpuflow.DamagedDataError, match="counts/c/0/0/0"):
        fit("counts.zarr")


def test_bad_pixels_are_judged_against_their_surroundings():
    rng = np.random.default_rng(0)
    hits = rng.poisson(np.geomspace(100, 10_000, 60), (30, 60)).astype(float)
    samples, noise = np.full((30, 60), 1e5), rng.normal(5, 0.2, (30, 60))
    expected = np.zeros((30, 60), np.uint8)
    hits[10:20, 20:30], expected[10:20, 20:30] = 0, BadPixel.DEAD
    hits[:, 50], expected[:, 50] = 40, BadPixel.DEAD
    hits[15, 25], expected[15, 25] = 700, 0  # alive amid the dead
    hits[0, 59], expected[0, 59] = 40_000, BadPixel.HOT
    hits[3, 3], noise[3, 3], expected[3, 3] = 1e5, 0, BadPixel.HOT | BadPixel.DEAD  # stuck high
    noise[25, 5], expected[25, 5] = 11, BadPixel.NOISY
    hits[27, 40] /= 20
    samples[27, 40] /= 20  # its packets were lost
    hits[5, 40], samples[5, 40], noise[5, 40], expected[5, 40] = 0, 0, np.nan, BadPixel.MASKED
    found = find_bad_pixels(hits, samples, noise, np.zeros((30, 60), bool), Limits(0.1, 3, 2))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda chain: {"source": chain.dark}, "dark.zarr holds no histograms"),
        (lambda chain: {"source": chain.counts.counts.values}, "This ndarray holds no histograms"),
        (lambda chain: {"source": "absent.zarr"}, "does not exist"),
        (lambda chain: {"source": chain.counts.isel(bin=slice(50))}, "choose bins with the window"),
        (lambda chain: {"window": (400, 500)}, "holds 0 of the bins"),
        (lambda chain: {"model": "voigt"}, "model must be one of"),
        (lambda chain: {"energy": 0}, "energy must be a positive number"),
        (lambda chain: {"pair_energy": np.nan}, "pair_energy must be a positive number"),
        (lambda chain: {"dead_below": 1}, "dead_below must be a number from 0 to below 1"),
        (lambda chain: {"hot_above": "3"}, "hot_above must be a number above 1"),
        (lambda chain: {"noise": np.ones((3, 3))}, r"noise must be one map of \(40, 50\)"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(chain, tmp_path, change, message):
    with pytest.raises(gpuflow.InputError, match=message):
        fit(**{"source": chain.counts, **change(chain)})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("level", "photon", "window", "peak"),
    [
        (0, 0, (-30, 30), 0),
        (-40, 0, (-70, -10), -40),
        (0, 150, (-30, 30), 0),
        (0, 30, (18, 55), 30),
    ],
)
def test_a_window_may_hold_any_peak(level, photon, window, peak):
    rng, shape = np.random.default_rng(0), (10_000, 4, 6)
    frames = np.rint(rng.normal(level, 6, shape) + photon * (rng.random(shape) < 0.3))
    counts = pixel_histogram(frames, "any", n_bins=300, xmin=-80.5, xmax=219.5, quiet=True)
    result = gpuflow.fit_peaks(counts, "any.fit", window=window, quiet=True)
    assert not result.status.values.any()
    assert result.mu.values.mean() == pytest.approx(peak, abs=0.3)
    with pytest.warns(gpuflow.GpuflowWarning):
        gain = gpuflow.fit_peaks(counts, "gain", window=window, energy=2, pedestal=0).gain.values
    assert np.isnan(gain).all() if peak <= 0 else gain.mean() == pytest.approx(15, abs=0.2)


def test_runs_that_are_added_in_kev_keep_their_gain_and_noise():
    detector = Detector(rows=6, cols=8, seed=3)
    dark = measure_pedestal(detector.darks(500), "dark", quiet=True)
    options = {"n_bins": 200, "xmin": -4, "xmax": 16, "pedestal": dark, "gain": 20, "quiet": True}
    counts = pixel_histogram(detector.frames(5000), "kev", **options)
    one, three = (
        gpuflow.fit_peaks(each, name, lines="Cu", quiet=True).compute().median()
        for name, each in {"one": counts, "three": counts + counts + counts}.items()
    )
    for name in ("gain", "noise_electrons"):
        assert three[name].item() == pytest.approx(one[name].item(), rel=0.003)
