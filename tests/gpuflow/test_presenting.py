import numpy as np
import pytest
import xarray as xr

from gpuflow.errors import InputError
from gpuflow.presenting import plot
from tests.gpuflow.jobs.detector.results import histogram_result, ingest_result

pytestmark = pytest.mark.filterwarnings("error")


def shown(figure):
    return {axes.get_title(): axes.images[0].get_array() for axes in figure.axes if axes.images}


def test_real_dark_frames_are_saved_with_their_known_mean(sample_data, tmp_path):
    dark = np.load(sample_data("histogram/ccd_dark_bright.npz"))["dark"]
    figure = plot(histogram_result(dark, 32, -0.5, 31.5), tmp_path / "dark.PNG", pixels=[(0, 0)])
    assert shown(figure)["Mean value"][0, 0] == pytest.approx(14.44)
    assert (tmp_path / "dark.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("n_frames", "chosen"), [(7, [0, 3, 6]), (2, [0, 1]), (0, [])])
def test_first_middle_and_last_frames_share_a_scale(n_frames, chosen):
    frames = np.arange(n_frames * 6, dtype=np.int16).reshape(n_frames, 2, 3)
    figure = plot(ingest_result(frames))
    assert list(shown(figure)) == [f"Frame {index}" for index in chosen]
    for axes, index in zip(figure.axes, chosen, strict=False):
        np.testing.assert_array_equal(axes.images[0].get_array(), frames[index])
        assert axes.images[0].get_clim() == (0, frames.max())


@pytest.mark.parametrize(
    ("pixel", "expected"),
    [
        (np.uint8([10, 20, 30]), [10, 20, 30]),
        (np.uint16([0, 1000, 4000, 65535]), [0, 0.25, 1, 1]),
        (np.uint8([7, 255]), 7),
    ],
)
def test_frames_with_channels(pixel, expected, tmp_path):
    figure = plot(ingest_result(pixel.reshape(1, 1, 1, -1)), tmp_path / "frames.svg")
    np.testing.assert_array_equal(shown(figure)["Frame 0"][0, 0], expected)
    assert "<svg" in (tmp_path / "frames.svg").read_text()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("picture.txt", "no picture format"),
        ("picture", "no picture format"),
        ("missing/picture.png", "does not exist"),
        ("folder.png", "Cannot write"),
    ],
)
def test_a_bad_path_is_refused(name, message, tmp_path):
    (tmp_path / "folder.png").mkdir()
    with pytest.raises(InputError, match=message):
        plot(ingest_result(np.zeros((0, 2, 2))), tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["folder.png"]


@pytest.mark.parametrize("attrs", [{}, {"workflow": "empty"}])
def test_a_dataset_with_no_picture_is_refused(attrs):
    with pytest.raises(InputError, match="give the result of a gpuflow command"):
        plot(xr.Dataset(attrs=attrs))
