"""The pictures of pedestals and fits."""

import shutil

import numpy as np
import pytest
from matplotlib.image import imread

import gpuflow
from gpuflow import fit_peaks, measure_pedestal, pixel_histogram
from gpukernels.histogram.simulation import Detector


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A region of interest from row 4 and column 10, with a dead pixel at (6, 12)."""
    folder, detector = tmp_path_factory.mktemp("calibration"), Detector(12, 30)
    frames, options = detector.frames(3000), {"device": "cpu", "quiet": True}
    frames[:, 6, 12] = detector.darks(3000)[:, 6, 12]
    dark = measure_pedestal(detector.darks(200), folder / "dark", **options)
    chosen = {"roi": ((4, 12), (10, 30)), "frames": (500, 3000), "pedestal": dark}
    pixel_histogram(frames, folder / "counts", n_bins=100, xmin=0, xmax=300, **chosen, **options)
    fit_peaks(folder / "counts", folder / "fit", window=(90, 210), energy=8.048, **options)
    return folder


def panels(figure):
    return {axes.get_label(): axes for axes in figure.axes}


def texts(axes):
    return " ".join(text.get_text() for text in axes.texts)


def test_pedestal_and_noise_of_each_stage(tmp_path):
    darks = np.uint16([7, 9, 0x4000 + 50])[:, None, None] + np.uint16([[0, 1], [2, 3]])
    with pytest.warns(gpuflow.GpuflowWarning, match="stage 2"):
        result = measure_pedestal(darks, tmp_path / "dark", gain_stages=True, quiet=True)
    shown = panels(gpuflow.plot(result))
    assert shown["pedestal 1"].images[0].get_array().tolist() == [[50, 51], [52, 53]]
    assert shown["noise 0"].get_title() == "Stage 0 noise: median 1"
    assert texts(shown["noise 2"]) == "No valid samples"


def test_the_fit_shows_its_maps_and_the_curve_follows_the_counts(folder, tmp_path):
    result = gpuflow.open_result(folder / "fit")
    shown = panels(gpuflow.plot(result, tmp_path / "fit.png", pixels=[(5, 20), (6, 12)]))

    assert imread(tmp_path / "fit.png").std() > 0
    for name in ("gain", "noise_electrons"):
        np.testing.assert_array_equal(shown[name].images[0].get_array().data, result[name])
        assert shown[name].get_xlim() == (9.5, 29.5)
    (dead,) = shown["bad_pixels"].lines
    assert (dead.get_label(), dead.get_xydata().tolist()) == ("1 dead", [[12, 6]])

    spectrum = shown["spectrum 0"]
    counts, edges, _ = spectrum.patches[-1].get_data()
    stored = gpuflow.open_result(folder / "counts").counts.sel(row=5, col=20)
    np.testing.assert_array_equal(counts, stored)
    x, curve = spectrum.lines[0].get_data()
    assert np.trapezoid(curve, x) / 3 == pytest.approx(counts[30:70].sum(), rel=0.01)
    assert abs(x[curve.argmax()] - edges[30:70][counts[30:70].argmax()]) < 6
    assert texts(shown["spectrum 1"]) == "No fit: too few counts"


def test_a_region_of_interest_keeps_the_detectors_coordinates(folder):
    figure = gpuflow.plot(folder / "counts", pixels=[(6, 12)])
    assert figure.get_suptitle().startswith("2,500 frames of 8")
    assert panels(figure)["mean"].lines[0].get_xydata().tolist() == [[12, 6]]
    with pytest.raises(gpuflow.InputError, match="row from 4 to 11 and a column from 10 to 29"):
        gpuflow.plot(folder / "fit", pixels=[(0, 0)])


def test_a_histogram_that_has_moved(folder, tmp_path):
    shutil.copytree(folder / "counts", tmp_path / "counts")
    result = fit_peaks(tmp_path / "counts", tmp_path / "fit", window=(90, 210), quiet=True)
    shutil.rmtree(tmp_path / "counts")
    shown = panels(gpuflow.plot(result))
    assert "mu" in shown
    assert "The histogram is gone" in texts(shown["spectrum 2"])
    assert "gone" not in texts(panels(gpuflow.plot(result, source=folder / "counts"))["spectrum 2"])
    with pytest.raises(gpuflow.InputError, match="give the histogram of this fit"):
        gpuflow.plot(result, source=folder / "dark")
