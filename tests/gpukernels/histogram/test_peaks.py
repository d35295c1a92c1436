"""The peak fit, against known spectra and SciPy."""

import re

import numpy as np
import pytest
from scipy.optimize import least_squares
from scipy.special import erfc, xlogy

from gpukernels.device.arrays import load_cupy
from gpukernels.histogram import Axis, FitStatus, fit_peaks, model, peak_model
from gpukernels.histogram.cuda_peaks import MODULE

AXIS = Axis(100, 100, 200)
X = AXIS.centers()
NAMES = ("mu", "sigma", "amplitude", "sharing", "p0", "p1")


def expected_counts(x, mu, sigma, amplitude, sharing=0, p0=0, p1=0):
    u = (x - mu) / sigma
    return p0 - p1 * x + amplitude * (np.exp(-u * u / 2) + sharing * erfc(u / 2**0.5) / 2)


def simulated(n_pixels, photons=2000, sigma=8, sharing=0.2, background=0):
    rng = np.random.default_rng(0)
    mu = rng.normal(150, 4, (n_pixels, 1))
    shape = expected_counts(X, mu, sigma, 1, sharing)
    counts = rng.poisson(photons * shape / shape.sum(axis=1, keepdims=True) + background)
    return counts.astype("uint32"), mu[:, 0]


def test_worked_model_values():
    values = peak_model([150, 160], mu=150, sigma=10, amplitude=100, sharing=0.2)
    np.testing.assert_allclose(values, [110, 63.82617], atol=5e-6)


def test_an_exact_spectrum_gives_its_parameters_back(device):
    truth = (151.3, 7.5, 4e9, 0.25, 9e8, 3e6)
    axis = Axis(130, -20, 240)
    fit = fit_peaks(expected_counts(axis.centers(), *truth), axis, (100, 220), device=device)
    assert fit.status.shape == ()
    np.testing.assert_allclose(fit[:6], truth, rtol=2e-6)  # a tenth of the errors, at most
    assert fit.chi2 < 0.01


@pytest.mark.parametrize(("name", "n_free"), [("charge-sharing", 6), ("gaussian", 3)])
def test_optimum_errors_and_chi2_match_scipy(device, name, n_free):
    truth = np.array([150, 8, 300, 0.3, 40, 0.1][:n_free])
    counts = np.random.default_rng(1).poisson(expected_counts(X, *truth), (4, 100)).astype("uint32")
    fit = fit_peaks(counts, AXIS, model=name, device=device)
    for pixel, y in enumerate(counts):

        def deviance_residuals(scaled, y=y):
            f = expected_counts(X, *scaled * truth) + model.FLOOR
            return np.sign(y - f) * np.sqrt(2 * (f - y + xlogy(y, y / f)))

        best = least_squares(deviance_residuals, np.ones(n_free), ftol=1e-12)
        at = best.x * truth
        steps = np.diag(1e-6 * truth)
        slopes = [expected_counts(X, *at + h) - expected_counts(X, *at - h) for h in steps]
        slopes = np.array(slopes) / (2e-6 * truth[:, None])
        fisher = slopes / (expected_counts(X, *at) + model.FLOOR) @ slopes.T
        errors = np.sqrt(np.diag(np.linalg.inv(fisher)))
        ours = np.array([column[pixel] for column in fit[:12]])
        assert (np.abs(ours[:n_free] - at) < 0.05 * errors).all()
        np.testing.assert_allclose(ours[6:][:n_free], errors, rtol=0.01)
        assert not ours[n_free:6].any()
        assert fit.chi2[pixel] == pytest.approx(2 * best.cost, abs=0.003)


@pytest.mark.parametrize(
    "spectrum",
    [{}, {"background": 3}, {"background": 0.05}, {"photons": 200}, {"sigma": 1, "sharing": 0.02}],
    ids=str,
)
def test_quoted_errors_match_the_scatter(spectrum):
    counts, mu = simulated(3000, **spectrum)
    fit = fit_peaks(counts, AXIS, device="cpu", threads=2)
    assert not fit.status.any()
    pulls = (fit.mu - mu) / fit.mu_error
    # 3000 pulls know their mean to 0.018 and their width to 0.013.
    assert abs(pulls.mean()) < 0.1
    assert 0.94 < pulls.std() < 1.08


def test_noise_is_not_taken_for_a_peak():
    flat = np.random.default_rng(0).poisson([[[0.5]], [[7]]], (2, 4000, 100))
    assert (fit_peaks(flat, AXIS, device="cpu").status == FitStatus.NO_PEAK).all()


def awkward_spectra():
    rng = np.random.default_rng(2)
    peak = expected_counts(X, 150, 8, 100, 0.2)
    return {
        FitStatus.OK: [rng.poisson(peak), rng.poisson(peak / 10) + (X > 199)],
        FitStatus.TOO_FEW_COUNTS: [
            0 * X,
            9 * (X == 150.5),
            *(np.where(X < 101, spoiled, peak) for spoiled in (np.nan, np.inf, -1)),
        ],
        FitStatus.NO_PEAK: [0 * X + 20, rng.poisson(20, 100), 1000 * np.exp((100 - X) / 10)],
        FitStatus.AT_EDGE: [expected_counts(X, 195, 6, 1e6)],
        FitStatus.UNRESOLVED: [1000 * (X == 150.5)],
    }


def test_each_failure_is_named_and_gives_nan(device):
    cases = awkward_spectra()
    fit = fit_peaks(np.concatenate([*cases.values()]), AXIS, device=device)
    assert fit.status.tolist() == [status for status in cases for _ in cases[status]]
    for column in fit[:-1]:
        np.testing.assert_array_equal(np.isnan(column), fit.status != 0)


def test_a_pixel_does_not_depend_on_the_others():
    counts = np.concatenate([*awkward_spectra().values(), simulated(700)[0]])
    forwards = fit_peaks(counts, AXIS, device="cpu", threads=1)
    backwards = fit_peaks(counts[::-1], AXIS, device="cpu", threads=2)
    np.testing.assert_array_equal(forwards, np.array(backwards)[:, ::-1])


@pytest.mark.parametrize("on_device", [False, True])
def test_the_back_ends_agree(gpu, on_device):
    cupy = load_cupy()
    counts = np.concatenate([simulated(45, photons)[0] for photons in (100, 2000)])
    counts = counts.reshape(2, 45, 100)
    given = cupy.asarray(counts) if on_device else counts
    fit = fit_peaks(given, AXIS, (110, 195), device=gpu, batch_size=70)
    assert all(isinstance(column, type(given)) for column in fit)
    ours = np.array([column.get() if on_device else column for column in fit])
    theirs = np.array(fit_peaks(counts, AXIS, (110, 195), device="cpu"))
    np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-7)


def test_no_pixels(device):
    assert fit_peaks(np.zeros((0, 100), "uint32"), AXIS, device=device).mu.shape == (0,)


def test_cuda_repeats_the_constants():
    written = dict(re.findall(r"\b([A-Z_]+) = ([\d.e-]+)[;,]", MODULE.source))
    shared = {name: float(written[name]) for name in written if hasattr(model, name)}
    assert len(shared) == 10
    assert shared == {name: getattr(model, name) for name in shared}
    assert f"{{ {', '.join(status.name for status in FitStatus)} }}" in MODULE.source


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"window": (150, 155)}, ValueError, "holds 5 of the bins .* needs 8"),
        ({"window": (190, 110)}, ValueError, "low end first"),
        ({"window": (np.nan, 190)}, ValueError, "holds 0"),
        ({"window": 5}, TypeError, "two numbers"),
        ({"model": "lorentzian"}, ValueError, "charge-sharing, gaussian"),
        ({"counts": np.ones(99)}, ValueError, r"\(\.\.\., 100\)"),
        ({"counts": np.ones(100, complex)}, TypeError, "dtype of counts"),
        ({"axis": X}, TypeError, "must be an Axis"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        fit_peaks(**{"counts": np.ones(100), "axis": AXIS, **change})
