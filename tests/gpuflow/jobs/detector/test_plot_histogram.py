import threading
import weakref

import dask
import numpy as np
import pytest
from matplotlib.colors import to_rgba

from gpuflow.errors import InputError
from gpuflow.jobs.detector.plots.counts import plot_histogram
from tests.gpuflow.jobs.detector.results import histogram_result

pytestmark = pytest.mark.filterwarnings("error")


def panel(figure, name):
    return next(axes for axes in figure.axes if axes.get_label() == name)


def map_of(figure, name):
    return panel(figure, name).images[0].get_array().filled(np.nan)


def legend(figure):
    return panel(figure, "spectra").get_legend_handles_labels()[1]


@pytest.fixture
def frames():
    """Pixel (r, c) has the mean 20 + 5r + c."""
    return 20 + np.arange(15).reshape(3, 5) + np.array([-2, 0, 0, 1, 1])[:, None, None]


@pytest.mark.parametrize(
    ("dtype", "chunks"), [("uint8", {"row": 2, "col": 3, "bin": 23}), ("float32", None)]
)
def test_maps_and_spectra_show_the_frames(frames, dtype, chunks):
    result = histogram_result(frames, 100, -0.5, 99.5, dtype, chunks)
    figure = plot_histogram(result if chunks else result.compute(), [(0, 4), (2, 1)])
    np.testing.assert_array_equal(map_of(figure, "counts"), np.full((3, 5), 5))
    np.testing.assert_allclose(map_of(figure, "mean"), frames.mean(axis=0))
    spectra = panel(figure, "spectra")
    for index, (row, col) in enumerate([(0, 4), (2, 1)]):
        steps = spectra.patches[index]
        values, edges, _ = steps.get_data()
        np.testing.assert_array_equal(values, np.bincount(frames[:, row, col], minlength=100))
        np.testing.assert_array_equal(edges, np.arange(101) - 0.5)
        for name in ("counts", "mean"):
            ring = panel(figure, name).lines[index]
            assert ring.get_xydata().tolist() == [[col, row]]
            assert to_rgba(ring.get_color()) == steps.get_edgecolor()
    low, high = spectra.get_xlim()
    assert 20.5 < low < 21.5 < 32.5 < high < 33.5
    assert spectra.get_yscale() == "linear"


def test_default_pixels_are_telling_and_never_empty(frames):
    frames[:, 0, 0] = frames[:, 2, 4] = 500
    figure = plot_histogram(histogram_result(frames, 100, -0.5, 99.5))
    assert legend(figure) == ["(1, 2) typical", "(0, 1) lowest mean", "(2, 3) highest mean"]
    assert np.argwhere(np.isnan(map_of(figure, "mean"))).tolist() == [[0, 0], [2, 4]]


def test_title_accounts_for_lost_samples_and_a_wide_range_is_logarithmic():
    values = np.repeat([-1, 0, 1, 9, np.nan], [10, 355, 1, 100, 534]).reshape(1000, 1, 1)
    figure = plot_histogram(histogram_result(values, 2, 0, 2, "uint8"))
    assert figure.get_suptitle().splitlines() == [
        "1,000 frames of 1 \N{MULTIPLICATION SIGN} 1 pixels",
        "64.4% of samples outside the bins (underflow 1%, overflow 10%, invalid 53.4%)",
        "10% of samples lost to saturated bins",
    ]
    assert map_of(figure, "counts").tolist() == [[256]]
    assert panel(figure, "spectra").get_yscale() == "log"


def test_a_hot_pixel_does_not_stretch_the_colours():
    frames = np.random.default_rng(0).integers(10, 20, (1, 20, 20))
    frames[0, 3, 3] = 99
    figure = plot_histogram(histogram_result(frames, 100, -0.5, 99.5))
    assert panel(figure, "mean").images[0].get_clim() == (10, 19)


@pytest.mark.parametrize(
    ("frames", "n_bins", "mean", "notes"),
    [
        (np.zeros((0, 1, 2)), 4, [[np.nan, np.nan]], ["No frames"]),
        (np.full((3, 1, 2), 9), 4, [[np.nan, np.nan]], ["No samples in the bins"]),
        (np.ones((3, 1, 1)), 1, [[2]], []),
        (np.arange(300).reshape(1, 1, 300) % 4, 4, [np.arange(300) % 4 + 0.5], []),
    ],
    ids=["no frames", "all out of range", "one pixel and one bin", "one row"],
)
def test_degenerate_results_are_drawn(frames, n_bins, mean, notes):
    figure = plot_histogram(histogram_result(frames, n_bins, 0, 4))
    figure.draw_without_rendering()
    np.testing.assert_array_equal(map_of(figure, "mean"), mean)
    assert [text.get_text() for text in panel(figure, "spectra").texts] == notes
    assert panel(figure, "mean").get_position().width > 0.25


@pytest.mark.parametrize("pixel", [(3, 0), (0, 5), (-1, 0)])
def test_a_pixel_outside_the_frame_is_refused(frames, pixel):
    with pytest.raises(InputError, match="outside the 3 x 5 frame"):
        plot_histogram(histogram_result(frames, 4, 0, 4), [pixel])


@pytest.mark.parametrize("pixels", [(1, 2), [(1, 2, 3)], [(0.5, 1)]])
def test_pixels_must_be_pairs_of_whole_numbers(frames, pixels):
    with pytest.raises(InputError, match="pairs of whole numbers"):
        plot_histogram(histogram_result(frames, 4, 0, 4), pixels)


def test_counts_stream_by_once_whatever_the_default_scheduler():
    result = histogram_result(np.ones((2, 60, 2)), 4, 0, 4, chunks={"row": 1})
    reads, held, lock = [], [], threading.Lock()

    def read(block, block_id):
        block = block.copy()
        with lock:
            reads.append((block_id[0], weakref.ref(block)))
            held.append(sum(alive() is not None for _, alive in reads))
        return block

    counts = result["counts"]
    counts.data = counts.data.map_blocks(read, meta=np.empty((0, 0, 0), counts.dtype))
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("the default scheduler was used")):
        plot_histogram(result, [(7, 1)])
    assert sorted(row for row, _ in reads) == sorted([*range(60), 7])
    assert max(held) <= 16
