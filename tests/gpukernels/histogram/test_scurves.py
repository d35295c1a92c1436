"""The S-curve fit, against SciPy and a simulator that knows nothing of its model."""

import re

import numpy as np
import pytest
from scipy.optimize import least_squares
from scipy.special import ndtr, xlogy

from gpukernels.device.arrays import load_cupy
from gpukernels.histogram import ScurveStatus, fit_scurves, scurve_model, scurve_shape
from gpukernels.histogram.cuda_scurves import MODULE
from gpukernels.histogram.scan_simulation import CountingDetector

NEAR, WIDE = np.arange(25.0, 90), np.arange(-20.0, 140)
DETECTOR = CountingDetector(16, 25)
RNG = np.random.default_rng


def assert_covered(fit, detector=DETECTOR, *, fitted=0.99, sign=1):
    """Enough pixels are fitted, and those lie within their errors of the truth."""
    ok = fit.status == 0
    assert ok.mean() >= fitted
    assert np.isnan(fit.threshold[~ok]).all()
    for name, truth in (("threshold", sign * detector.threshold), ("noise", detector.noise)):
        pulls = ((getattr(fit, name) - truth) / getattr(fit, f"{name}_error"))[ok]
        assert (np.abs(pulls) < 5).all()
        assert ok.sum() < 100 or 0.15 < np.sqrt(np.mean(pulls**2)) < 1.3


def on_cpu(*arguments, **options):
    return fit_scurves(*arguments, device="cpu", **options)


@pytest.mark.parametrize("direction", [-1, 1])
@pytest.mark.parametrize(("model", "bend"), [("cloud", 1), ("cloud", 0.4), ("linear", 0)])
def test_an_exact_curve_gives_its_parameters_back(device, direction, model, bend):
    truth = (57.3, 2.6, 4e9, 9e7, bend, 1e6, direction)
    fit = fit_scurves(scurve_model(NEAR, *truth), NEAR, model=model, device=device)
    assert fit.status.shape == ()
    np.testing.assert_allclose(fit[:7], truth, rtol=1e-4)  # well within the errors
    assert fit.chi2 < 0.01
    expected = on_cpu(scurve_model(NEAR, *truth), NEAR, model=model)
    np.testing.assert_allclose(fit[7:11], expected[7:11], rtol=1e-3)


def test_the_slope_is_the_mean_from_two_to_six_sigma():
    for bend in (0, 1):
        near, far = scurve_model([44, 32], 50, 3, plateau=0, slope=7, bend=bend)
        assert (far - near) / 12 == pytest.approx(7, rel=0.003)


def test_optimum_errors_and_chi2_match_scipy(device):
    x = np.linspace(-4.5, 4.5, 40)

    def curve(at):
        return at[2] * ndtr((x - at[0]) / at[1]) + at[3]

    truth = np.array([0, 1, 5000, 200])
    scans = RNG(1).poisson(curve(truth)[:, None], (40, 4))
    fit = fit_scurves(scans, x, model="step", device=device)
    for pixel, y in enumerate(scans.T):

        def deviance_residuals(at, y=y):
            f = curve(at)
            return np.sign(y - f) * np.sqrt(2 * (f - y + xlogy(y, y / f)))

        best = least_squares(deviance_residuals, truth, ftol=1e-12, x_scale="jac")
        errors = np.sqrt(np.linalg.inv(best.jac.T @ best.jac).diagonal())[:3]
        ours = np.array([column[pixel] for column in fit[:-1]])
        assert (np.abs(ours[:3] - best.x[:3]) < 0.05 * errors).all()  # where iterations stop
        chi2 = ((y - curve(best.x)) ** 2 / curve(best.x)).sum()
        assert fit.chi2[pixel] == pytest.approx(chi2, rel=0.01)
        widening = np.sqrt(max(1, chi2 / fit.dof[pixel]))
        np.testing.assert_allclose(ours[7:10], errors * widening, rtol=0.02)


@pytest.mark.parametrize("cloud", [0.001, 0.05, 0.1])
@pytest.mark.parametrize("photons", [1000, 100_000])
def test_errors_cover_the_truth_for_a_charge_cloud(cloud, photons):
    detector = CountingDetector(16, 25, cloud=cloud)
    fit = on_cpu(detector.scan(NEAR, photons), NEAR)
    assert_covered(fit, detector, fitted=0.97)
    assert abs(np.nanmean(fit.threshold - detector.threshold)) < 0.005 * detector.energy


def _with_noise(counts=1e6):
    return DETECTOR.scan(WIDE, noise_counts=counts)


def _level_noise():
    return DETECTOR.scan(WIDE) + RNG(0).poisson(1e5 * ndtr(-WIDE / 3)[:, None, None], (160, 16, 25))


def _with_gaps():
    counts = DETECTOR.scan(WIDE).astype("f4")
    counts[RNG(0).random(counts.shape) < 0.1] = np.nan
    counts[70] = -1
    return counts


def _with_glitches():
    counts = DETECTOR.scan(WIDE)
    counts[72], counts[90], counts[120] = 0, 50_000, 50_000
    return counts


AWKWARD = {
    "a bell of noise": _with_noise,
    "a full counter": lambda: _with_noise().clip(0, 4095),
    "a counter of an odd depth": lambda: _with_noise().clip(0, 11_810),
    "nothing beyond the noise": lambda: _with_noise() * (WIDE > -8)[:, None, None],
    "noise that levels off": _level_noise,
    "pile-up": lambda: CountingDetector(16, 25, pile_up=0.01).scan(WIDE),
    "a background": lambda: DETECTOR.scan(WIDE) + RNG(0).poisson(20, (160, 16, 25)),
    "a background on both sides of the noise": lambda: (
        _with_noise() * (WIDE > -8)[:, None, None] + RNG(0).poisson(300, (160, 16, 25))
    ),
    "gaps": _with_gaps,
    "glitches": _with_glitches,
    "a varying flux": lambda: DETECTOR.scan(WIDE, 1e5) * RNG(0).normal(1, 0.01, (160, 1, 1)),
    "test pulses": lambda: DETECTOR.pulse_scan(WIDE),
    "test pulses and noise": lambda: DETECTOR.pulse_scan(WIDE) + DETECTOR.scan(WIDE, 0, 1e5),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_scan_gives_the_truth_either_way_round_on_either_back_end(device, name):
    counts = AWKWARD[name]()
    fit = on_cpu(counts, WIDE)
    assert_covered(fit)
    assert np.nanmax(fit.direction) == -1
    turned = fit_scurves(counts[:, 0], -WIDE, device=device, batch_size=16)
    np.testing.assert_array_equal(turned.status, fit.status[0])
    np.testing.assert_allclose(turned.threshold, -fit.threshold[0], atol=1e-3)
    np.testing.assert_allclose(turned[7:13], np.array(fit[7:13])[:, 0], rtol=1e-3)


@pytest.mark.parametrize("lowest", [0, 8, 12, 16])
def test_a_scan_may_end_anywhere_on_the_noise_edge(lowest):
    detector, x = CountingDetector(16, 25, electronic_noise=4.5), np.arange(lowest, 100.0)
    assert_covered(on_cpu(detector.scan(x, noise_counts=1e6), x), detector)


def test_steps_may_be_uneven_and_in_any_order():
    x = RNG(0).permutation(np.r_[20:50:4.0, 50:70:0.7, 70:130:9.0])
    assert_covered(on_cpu(DETECTOR.scan(x), x))


def test_test_pulses_get_binomial_errors():
    fit = on_cpu(DETECTOR.pulse_scan(NEAR), NEAR)
    assert 0.85 < np.nanstd((fit.threshold - DETECTOR.threshold) / fit.threshold_error) < 1.1
    assert np.nanmax(fit.slope) == 0
    assert np.nanmax(np.abs(fit.plateau - 100)) < 1


def test_a_mean_of_frames_weighs_as_their_sum(device):
    counts = DETECTOR.scan(NEAR)[:, 0, :5]
    summed = on_cpu(counts, NEAR)
    for n_frames in (8, np.full(len(NEAR), 8), np.full(counts.shape, 8, "u4")):
        fit = fit_scurves(counts / 8, NEAR, n_frames, device=device, batch_size=2)
        np.testing.assert_allclose(fit.threshold_error, summed.threshold_error, rtol=1e-3)
        np.testing.assert_allclose(8 * fit.plateau, summed.plateau, rtol=1e-4)


@pytest.mark.parametrize(
    ("counts", "steps"),
    [
        (_with_noise, WIDE < 45),
        (_with_noise, WIDE < 58),
        (_with_noise, WIDE > 58),
        (_with_noise, abs(WIDE - 60) > 8),
        (_with_noise, WIDE % 15 == 0),
        (lambda: _with_noise().clip(0, 511), WIDE < 200),
        (lambda: DETECTOR.scan(WIDE, 0, 1e6), WIDE < 200),
        (lambda: DETECTOR.scan(WIDE, 0, 1e6), WIDE >= 0),
        (lambda: DETECTOR.scan(WIDE, 0, 1e6).clip(0, 4095), WIDE < 200),
        (lambda: DETECTOR.scan(WIDE, 0, 1e6).clip(0, 11_810), WIDE < 200),
    ],
)
def test_a_scan_that_hides_the_edge_gives_no_wrong_value(counts, steps):
    fit = on_cpu(counts()[steps], WIDE[steps])
    assert_covered(fit, fitted=0)
    assert (fit.status != 0).mean() > 0.8


def test_each_failure_has_its_status(device):
    good = scurve_model(NEAR, 57, 2.5, 1000)
    curves = {
        ScurveStatus.OK: good,
        ScurveStatus.TOO_FEW_COUNTS: 0 * good,
        ScurveStatus.NO_EDGE: 0 * good + 500,
        ScurveStatus.AT_EDGE: scurve_model(NEAR, 30.5, 2.5, 1000),
        ScurveStatus.UNRESOLVED: scurve_model(NEAR, 57.2, 0.2, 1000),
        ScurveStatus.MISFIT: 1e4 * np.exp(-((NEAR - 57) ** 2) / 30),
        ScurveStatus.TOO_FEW_STEPS: np.where(NEAR % 10 == 0, good, np.nan),
    }
    fit = fit_scurves(np.transpose(list(curves.values())), NEAR, device=device)
    assert fit.status.tolist() == list(curves)
    assert fit_scurves(good, NEAR, saturation=700, device=device).status


def test_what_lies_just_either_side_of_a_failure(device):
    near_the_end, pulses = scurve_model(NEAR, 80, 2.5, 1000), np.rint(100 * ndtr((57 - NEAR) / 2.5))
    curves = [
        (ScurveStatus.OK, near_the_end),
        (ScurveStatus.AT_EDGE, near_the_end + 200),  # A background needs a longer baseline.
        (ScurveStatus.OK, pulses),
        (ScurveStatus.MISFIT, pulses + 10 * (NEAR == 48)),  # Pulses never come in excess.
        (ScurveStatus.UNRESOLVED, scurve_model(NEAR, 56.8, 0.35, 1e7)),  # No step on its shoulder.
        (ScurveStatus.UNRESOLVED, scurve_model(NEAR, 57.5, 0.7, 10, 0.5)),  # Its noise is unsure.
        (ScurveStatus.NO_EDGE, scurve_model(NEAR, 57.5, 2.5, 3, 0.5)),  # So is its plateau.
    ]
    statuses, counts = zip(*curves, strict=True)
    assert fit_scurves(np.transpose(counts), NEAR, device=device).status.tolist() == list(statuses)
    x = np.linspace(47, 65, 8)
    fit = fit_scurves(scurve_model(x, 57, 2.5, 1e4), x, model="step", device=device)
    assert fit.threshold == pytest.approx(57, abs=0.01)


@pytest.mark.parametrize(
    ("count", "options"),
    [(250, {"saturation": 250}), (255, {}), (0, {"n_frames": 1 * (NEAR >= 47)})],
    ids=["right at the saturation", "a full byte", "no frames"],
)
def test_steps_that_tell_nothing_are_left_out(device, count, options):
    good = scurve_model(NEAR, 57, 2.5, 240)
    full, lacking = (np.where(NEAR < 47, each, good) for each in (count, np.nan))
    fit = fit_scurves(full, NEAR, **options, device=device)
    assert fit.status == 0
    np.testing.assert_array_equal(fit, fit_scurves(lacking, NEAR, device=device))


def test_three_equal_steps_are_enough_to_tell_a_million_pulses(device):
    counts = np.rint(1e6 * ndtr((57 - NEAR) / 2.5))
    assert NEAR[counts == 1e6].max() == 44
    short = fit_scurves(counts[NEAR >= 42], NEAR[NEAR >= 42], device=device)
    assert short.threshold_error == pytest.approx(on_cpu(counts, NEAR).threshold_error, rel=0.01)


def test_no_bit_depends_on_the_other_pixels():
    counts = _with_gaps().reshape(len(WIDE), -1)
    whole, backwards = on_cpu(counts, WIDE, threads=1), on_cpu(counts[:, ::-1], WIDE, threads=3)
    np.testing.assert_array_equal(whole, np.array(backwards)[:, ::-1])


def test_no_pixels(device):
    assert fit_scurves(np.zeros((10, 0, 3)), range(10), device=device).noise.shape == (0, 3)


def test_results_stay_on_the_gpu(gpu):
    cupy, counts = load_cupy(), DETECTOR.scan(NEAR)[:, :2, :3]
    fit = fit_scurves(cupy.asarray(counts), NEAR, cupy.asarray(0 * counts + 1), batch_size=4)
    np.testing.assert_allclose(fit.threshold.get(), on_cpu(counts, NEAR).threshold, atol=1e-3)


def test_both_kernels_have_the_same_constants():
    source = MODULE.path.read_text() + MODULE.path.with_name("scurve_search.cuh").read_text()
    found = dict(re.findall(r"\b([A-Z_]{4,}) = ([\d.e-]+)[,;]", source))
    shared = found.keys() & vars(scurve_shape).keys()
    assert len(shared) > 15
    assert all(float(found[name]) == getattr(scurve_shape, name) for name in shared)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((10, 2)), range(9)), "10 finite numbers"),
        ((np.ones(10), [np.nan, *range(9)]), "10 finite numbers"),
        ((np.ones(10), [0, *range(9)]), "must all differ"),
        ((np.ones(5), range(5)), "8 or more"),
        ((np.ones((10, 2)), range(10), np.ones(2)), "n_frames must"),
        ((3, []), "must have shape"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        fit_scurves(*arguments)
