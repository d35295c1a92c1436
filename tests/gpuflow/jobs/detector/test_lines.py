"""Which line `fit-peaks` takes, and where it puts it."""

import re

import numpy as np
import pytest

import gpuflow

RUN = {"device": "cpu", "workers": 0, "quiet": True}
GAIN = 20
# K-alpha 1, K-alpha 2 and K-beta in keV, and their shares of the photons.
IRON, COPPER, MOLYBDENUM = (6.404, 6.391, 7.058), (8.048, 8.028, 8.905), (17.479, 17.374, 19.608)
SHARES = np.array([0.88 * 2 / 3, 0.88 / 3, 0.12])


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def histogram(elements, top=400, gain=None):
    """`elements` gives each one's share of the photons, a quarter of which share their charge."""
    rng, shape = np.random.default_rng(0), (10_000, 4, 8)
    kev = rng.choice(np.ravel(list(elements)), shape, p=np.outer([*elements.values()], SHARES).flat)
    kev *= np.minimum(4 * rng.random(shape), 1) * (rng.random(shape) < 0.2)
    frames = np.rint(rng.normal(1000 + GAIN * kev, 6)).astype("u2")
    bins = {"n_bins": (top + 50) // 2, "xmin": -50 / (gain or 1), "xmax": top / (gain or 1)}
    return gpuflow.pixel_histogram(
        frames, "counts", **bins, pedestal=1000, noise=6, gain=gain, **RUN
    )


def bias(fit):
    return fit.gain.values.mean() / GAIN - 1


def test_a_source_stands_for_the_mean_of_its_doublet():
    """K-alpha 1 alone would make the gain 0.2% low."""
    fit = gpuflow.fit_peaks(histogram({MOLYBDENUM: 1}, top=500), "fit", lines="Mo", **RUN)
    assert abs(bias(fit)) < 0.0005


@pytest.mark.filterwarnings("ignore:The model misses")
@pytest.mark.parametrize(("other", "place"), [(IRON, 1), (MOLYBDENUM, 0)])
def test_a_stronger_line_is_not_taken_for_the_named_one(other, place):
    counts = histogram({COPPER: 0.3, other: 0.7})
    with pytest.raises(gpuflow.InputError, match="which one was named") as refusal:
        gpuflow.fit_peaks(counts, "fit", lines="Cu", **RUN)
    numbers = np.array(re.findall(r"\d[\d.]*\d", str(refusal.value)), float)
    np.testing.assert_allclose(numbers[:2] / GAIN, sorted([COPPER[0], other[0]]), rtol=0.02)
    fit = gpuflow.fit_peaks(
        counts, "fit", lines="Cu", window=numbers[2:].reshape(2, 2)[place], **RUN
    )
    assert abs(bias(fit)) < 0.005


def test_an_impurity_needs_no_window():
    fit = gpuflow.fit_peaks(histogram({COPPER: 0.98, IRON: 0.02}), "fit", lines="Cu", **RUN)
    assert abs(bias(fit)) < 0.003


def test_bins_in_kev_show_which_line_was_named():
    counts = histogram({COPPER: 0.7, MOLYBDENUM: 0.3}, gain=GAIN)
    assert abs(bias(gpuflow.fit_peaks(counts, "fit", lines="Cu", **RUN))) < 0.003
    with pytest.raises(gpuflow.InputError, match="which one was named"):
        gpuflow.fit_peaks(counts, "other", lines="Mo", **RUN)
