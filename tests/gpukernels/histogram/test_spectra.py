"""The fit of zero and photon peaks, against photons simulated carrier by carrier."""

import re
from functools import cache

import numpy as np
import pytest

from gpukernels.device.arrays import load_cupy
from gpukernels.histogram import Axis, FitStatus, model, response, spectrum_layout
from gpukernels.histogram.cuda_spectra import MODULE
from gpukernels.histogram.lines import lines_of, second_ratio
from gpukernels.histogram.spectra import PixelFacts, SecondLine, fit_spectra, survey_spectra
from tests.gpukernels.histogram.photons import K_ALPHA, K_BETA, Sensor

AXIS = Axis(200, -50, 350)
COPPER = SecondLine(K_BETA / K_ALPHA)


def counted(frames, axis, pedestal=0.0, gain=1.0, origin=0.0):
    slots = np.searchsorted(axis.edges(), (frames - pedestal) / gain, side="right")
    pixels = np.arange(frames[0].size).reshape(frames.shape[1:]) * (axis.n_bins + 2)
    tally = np.bincount((slots + pixels).ravel(), minlength=pixels.size * (axis.n_bins + 2))
    tally = tally.reshape(*pixels.shape, -1).astype("uint32")
    facts = PixelFacts(tally[..., 0], tally[..., -1], origin, pedestal, gain)
    return tally[..., 1:-1].copy(), facts


def fitted(counts, facts, axis=AXIS, window=None):
    survey = survey_spectra(counts, axis, window, facts=facts, second=COPPER)
    return survey, fit_spectra(counts, axis, survey, facts=facts, device="cpu")


@cache
def run(cloud=0.1, rate=0.2):
    sensor = Sensor(12, 16, cloud)
    return sensor, sensor.frames(int(3000 / rate) // 2, rate, shift=-5, drift=8)


def assert_true_peaks(fit, truth):
    assert not fit.peak.status.any()
    assert abs(np.mean(fit.distance / truth) - 1) < 0.003
    pulls = (fit.distance - truth) / np.hypot(fit.peak.mu_error, fit.zero_error)
    assert 0.7 < np.sqrt(np.mean(pulls**2)) < 1.3


@pytest.mark.parametrize(("cloud", "rate"), [(0.05, 0.2), (0.1, 0.2), (0.2, 0.2), (0.1, 1.0)])
def test_gains_are_unbiased_and_their_errors_honest(cloud, rate):
    sensor, frames = run(cloud, rate)
    survey, fit = fitted(*counted(frames, AXIS, sensor.pedestal))
    assert_true_peaks(fit, sensor.gain * K_ALPHA)
    assert survey.response.cloud == pytest.approx(cloud, abs=0.005)
    assert survey.response.pile_up == pytest.approx(rate, rel=0.1)
    # The widest cloud leaves no peak, and K-beta only a slight step.
    assert survey.response.second_share == pytest.approx(0.12, abs=0.02 if cloud < 0.2 else 0.06)
    assert not survey.is_misfit


def test_raw_values_with_a_pedestal_of_their_own_in_each_pixel():
    (sensor, frames), axis = run(), Axis(350, 800, 1500)
    _, fit = fitted(*counted(frames, axis, origin=np.nan), axis)
    assert_true_peaks(fit, sensor.gain * K_ALPHA)
    np.testing.assert_allclose(fit.zero, sensor.pedestal - 1, atol=0.5)


def test_a_window_that_also_holds_a_shifted_zero_peak():
    sensor, frames = run()
    _, fit = fitted(*counted(frames + 40, AXIS, sensor.pedestal), window=(-20, 280))
    assert_true_peaks(fit, sensor.gain * K_ALPHA)


def test_the_tallest_peak_is_of_three_photons():
    rng, axis = np.random.default_rng(0), Axis(400, -50, 1150)
    frames = np.rint(rng.normal(150 * rng.poisson(3, (10_000, 6, 8)), 6))
    assert_true_peaks(fitted(*counted(frames, axis), axis)[1], 150)


def test_a_zero_peak_that_is_mostly_underflow():
    (sensor, frames), axis = run(), Axis(150, 0, 300)
    assert_true_peaks(
        fitted(*counted(frames, axis, sensor.pedestal), axis)[1], sensor.gain * K_ALPHA
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_bins_that_hold_uneven_shares_of_whole_numbers(sign):
    (sensor, frames), axis = run(), Axis(160, -1.5, 10.5)
    counts, facts = counted(
        sign * frames.astype(int),
        axis,
        sign * 1000.0 + sign * (sensor.pedestal - 1000).round(),
        sign * 20.0,
    )
    _, fit = fitted(counts, facts, axis)
    assert_true_peaks(fit, sensor.gain * K_ALPHA / 20)
    assert np.median(fit.peak.chi2 / ((fit.window_high - fit.window_low) / 0.075)) < 1.2


def test_pixels_far_from_the_usual_gain_or_rate_are_not_taken_for_pile_up():
    sensor, rate = Sensor(8, 8, 0.08), np.full((8, 8), 0.2)
    sensor.gain[1, 1] /= 2
    sensor.gain[2, 5] *= 1.8
    rate[5, 5] = 1.5
    _, fit = fitted(*counted(sensor.frames(8000, rate), AXIS, sensor.pedestal))
    np.testing.assert_allclose(fit.distance, sensor.gain * K_ALPHA, rtol=0.025)


def test_an_unknown_line_shows_in_the_sum_and_widens_the_errors():
    sensor, frames = run()
    extra = 0.85 * K_ALPHA * sensor.gain * (np.random.default_rng(0).random(frames.shape) < 0.03)
    survey, fit = fitted(*counted(np.rint(frames + extra), AXIS, sensor.pedestal))
    assert survey.is_misfit
    assert abs(np.nanmean(fit.distance / sensor.gain / K_ALPHA) - 1) < survey.shared_error


def awkward(counts):
    counts = counts.astype(float)
    counts[0, 0], counts[0, 1, 45:], counts[0, 2, 7], counts[0, 3, 9] = 0, 0, np.nan, -1
    counts[0, 4, 45:] = 5
    return counts


def test_failures_are_named_and_give_nan():
    sensor, frames = run()
    counts, facts = counted(frames, AXIS, sensor.pedestal)
    _, fit = fitted(awkward(counts), facts)
    assert fit.peak.status[0, :6].tolist() == [
        *[FitStatus.TOO_FEW_COUNTS] * 4,
        FitStatus.NO_PEAK,
        0,
    ]
    for column in fit.peak[:-1]:
        np.testing.assert_array_equal(np.isnan(column), fit.peak.status != 0)


@pytest.mark.parametrize(
    ("on_device", "axis", "window"),
    [(False, AXIS, None), (True, Axis(130, 0, 300), (90, 210)), (False, AXIS, (90, 162))],
)
def test_the_back_ends_agree(gpu, on_device, axis, window):
    sensor, frames = run()
    counts, facts = counted(frames[:, :3], axis, sensor.pedestal[:3])
    counts, facts = awkward(counts), facts._replace(divisor=np.arange(16) % 2)
    survey, theirs = fitted(counts, facts, axis, window)
    given = load_cupy().asarray(counts) if on_device else counts
    ours = fit_spectra(given, axis, survey, facts=facts, device=gpu, batch_size=20)
    assert np.count_nonzero(ours.peak.status == 0) > 20
    np.testing.assert_allclose([*ours.peak, *ours[1:]], [*theirs.peak, *theirs[1:]], 1e-6, 1e-7)


def fitted_alike(counts, facts, axis):
    survey, theirs = fitted(counts, facts, axis)
    ours = fit_spectra(counts, axis, survey, facts=facts, device="gpu")
    np.testing.assert_allclose([*ours.peak, *ours[1:]], [*theirs.peak, *theirs[1:]], 1e-6, 1e-7)
    return ours


@pytest.mark.cuda
def test_whole_numbers_that_lie_a_rounding_error_below_an_edge():
    (sensor, frames), axis = run(), Axis(160, -1.5, 10.5)
    counts, facts = counted(frames[:, :2], axis, sensor.pedestal[:2].round(), 20.0)
    assert not fitted_alike(counts, facts, axis).peak.status.any()


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("axis", "status"), [(Axis(150, 0, 300), 0), (AXIS, FitStatus.NOT_CONVERGED)]
)
def test_the_pedestal_stands_in_for_an_unfitted_zero_peak_only_at_the_edge(axis, status):
    sensor, frames = run()
    signals = frames[:, :2] - sensor.pedestal[:2]
    squeezed = signals[:, 0, :4]
    squeezed[...] = np.where(squeezed < 30, 9 + squeezed / 10, squeezed)
    counts, facts = counted(signals, axis)
    fit = fitted_alike(counts, facts._replace(divisor=0), axis)
    assert np.flatnonzero(np.isnan(fit.zero)).tolist() == [0, 1, 2, 3]
    assert fit.peak.status[0, :5].tolist() == [status] * 4 + [0]


@pytest.mark.cuda
def test_a_peak_within_one_bin_is_unresolved():
    (sensor, frames), axis = run(), Axis(20, -60, 340)
    counts, facts = counted(frames[:, :2], axis, sensor.pedestal[:2])
    fit = fitted_alike(counts, facts._replace(divisor=0), axis)
    assert set(fit.peak.status.flat) == {0, FitStatus.UNRESOLVED}


@pytest.mark.cuda
def test_a_photon_peak_at_the_first_bins_is_no_zero_peak():
    (sensor, frames), axis = run(0.05, 1.0), Axis(150, 0, 300)
    lowered = np.zeros((2, 16))
    lowered[0, :4] = [0.94, 0.97, 1, 0.5] * sensor.gain[0, :4] * K_ALPHA
    origin = -lowered
    origin[0, 3] = np.nan  # Nothing then tells where its zero is.
    counts, facts = counted(frames[:, :2], axis, sensor.pedestal[:2] + lowered, origin=origin)
    fit = fitted_alike(counts, facts, axis)
    assert np.isnan(fit.zero[0, :4]).all()
    assert fit.peak.status[0, 3] == FitStatus.NO_PEAK


def test_no_pixels(device):
    counts = np.zeros((0, 200), "uint32")
    assert fit_spectra(counts, AXIS, survey_spectra(counts, AXIS), device=device).zero.shape == (0,)


def test_cuda_repeats_the_constants():
    known = vars(model) | vars(response) | vars(spectrum_layout)
    written = re.findall(r"\b([A-Z_]+) = (-?[\d.e]+)[;,]", MODULE.source)
    shared = {name: float(value) for name, value in written if name in known}
    assert len(shared) == 23
    assert shared == {name: known[name] for name in shared}


def test_sources_by_any_spelling():
    assert lines_of("fe-55") == lines_of("55Fe") == lines_of("Mn") != lines_of("Fe")
    assert second_ratio(8.04) == pytest.approx(K_BETA / K_ALPHA)
    assert second_ratio(12.4) is None
    with pytest.raises(ValueError, match="No lines are known for 'Xx'"):
        lines_of("Xx")
