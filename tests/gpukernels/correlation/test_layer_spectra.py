"""Two layers, against their true shifts and their true noise."""

import numpy as np
import pytest

from gpukernels.correlation.layer_spectra import Spectra, fit_two_layers
from tests.gpukernels.correlation.scenes import jitter, seen, steady_drift, texture

SHAPE = (96, 112)


def planes_of(frames, noise=0.05):
    return list((frames + np.random.default_rng(1).normal(0, noise, frames.shape)).astype("f4"))


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(
    "truth",
    [steady_drift(SHAPE, 10, (0.15, -0.1)), jitter(SHAPE, 10, pixels=3, degrees=0)],
    ids=["short drift", "jitter"],
)
def test_shifts_are_found_from_none_under_a_stronger_still_layer(truth, is_masked):
    fading = np.linspace(1, 0.7, 10)[:, None, None]
    frames = fading * seen(texture((130, 140), 4), truth, SHAPE) + texture(SHAPE, 1, 7)
    if is_masked:
        frames[:, 30:45, 20:50] = np.nan
    two = fit_two_layers(Spectra(planes_of(frames)), np.zeros((10, 2)))
    np.testing.assert_allclose(two.shifts, truth[:, :2, 2], atol=0.2)
    np.testing.assert_allclose(two.gains[:, 0], fading.ravel(), atol=0.1)


def test_what_one_layer_leaves_is_the_noise():
    truth = steady_drift(SHAPE, 10, (0.15, -0.1))
    spectra = Spectra(planes_of(seen(texture((130, 140), 3), truth, SHAPE), noise=0.5))
    left = spectra.noise_of_one_layer(truth[:, :2, 2])
    assert np.average(left, weights=spectra.counts) == pytest.approx(0.25, rel=0.05)
    assert np.average(spectra.noise_of_one_layer(), weights=spectra.counts) > 0.3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("plane", [np.zeros(SHAPE), np.full(SHAPE, np.nan), texture(SHAPE)])
def test_equal_planes_have_no_shifts(plane):
    two = fit_two_layers(Spectra([plane.astype("f4")] * 5), np.zeros((5, 2)))
    np.testing.assert_allclose(two.shifts, 0, atol=0.01)
