"""Saturation, float storage, merging and resetting."""

import warnings

import numpy as np
import pytest

from gpukernels.histogram import PixelHistogram, SaturationWarning, add_saturating
from tests.gpukernels.histogram.reference import assert_counts, counted_many_times, filled, noise


@pytest.mark.parametrize(("n_bins", "batch_size"), [(3, None), (3, 100), (3000, 50)])
def test_saturated_samples_are_reported_and_complete_the_sum(device, n_bins, batch_size):
    frames = noise((700, 2, 3), "int16", -1, 4)
    frames[:, 0, 0], frames[:600, 1, 1], frames[:, 1, 2] = 1, 2, -1
    histogram = filled(
        frames, n_bins, 0, n_bins, storage_dtype="uint8", batch_size=batch_size, device=device
    )
    with pytest.warns(SaturationWarning, match="wider storage_dtype"):
        assert_counts(histogram, frames)
    with pytest.warns(SaturationWarning):
        total = histogram.values().sum(axis=-1)
    total += histogram.underflow() + histogram.overflow() + histogram.invalid()
    assert (total + histogram.saturated() == 700).all()


@pytest.mark.filterwarnings("error")
def test_a_bin_that_is_just_full_gives_no_warning(device):
    frames = np.int16([0] * 255 + [1] * 255).reshape(-1, 1, 1)
    assert_counts(filled(frames, 2, 0, 2, storage_dtype="uint8", device=device), frames)


def test_merges_saturate(device):
    frames = np.ones((200, 1, 2), np.int16)
    frames[100:, 0, 1] = 0
    first, second = (filled(frames, 2, 0, 2, storage_dtype="u1", device=device) for _ in range(2))
    with pytest.warns(SaturationWarning, match="145 samples"):
        assert_counts(first.merge(second), np.concatenate([frames, frames]))


@pytest.mark.parametrize(("dtype", "storage"), [("uint32", "uint16"), ("uint16", "uint32")])
def test_wide_counters_stop_at_their_maximum(device, dtype, storage):
    top, frame = np.iinfo(storage).max, np.array([[1, 5]], dtype)
    histogram = counted_many_times(frame, top - 2, storage_dtype=storage, device=device)
    with warnings.catch_warnings(action="error"):
        assert histogram.values().tolist() == [[[0, top - 2], [0, 0]]]
    histogram.fill_histogram(np.stack([frame] * 5))
    with pytest.warns(SaturationWarning, match="^3 samples"):
        assert histogram.values().tolist() == [[[0, top], [0, 0]]]
    histogram.merge(histogram)
    assert histogram.saturated().tolist() == [[top + 6, 0]]
    assert histogram.overflow().tolist() == [[0, 2 * top + 6]]


@pytest.mark.parametrize("storage", ["uint64", "float32", "float64"])
def test_the_widest_storage_counts_past_32_bits(device, storage):
    times = 2**33 + 2**10 + 1
    histogram = counted_many_times(np.int32([[1]]), times, storage_dtype=storage, device=device)
    expected = np.uint64([[[0, times]]]).astype(storage)
    np.testing.assert_array_equal(histogram.values(), expected, strict=True)


def test_float32_storage_does_not_stall(device):
    histogram = counted_many_times(np.int32([[1]]), 2**24, storage_dtype="f4", device=device)
    for _ in range(4):
        histogram.fill_histogram(np.int32([[1]]))
        latest = histogram.values(copy=False)
    assert latest.tolist() == [[[0, 2**24 + 4]]]


def test_merge_adds_and_leaves_the_other_alone(device):
    frames = noise((50, 3, 5), "float32")
    first = filled(frames[:7], 9, 2, 20, device=device)
    second = filled(frames[7:], 9, 2, 20, device=device)
    assert first.merge(second) is first
    assert_counts(second, frames[7:])
    second.close()
    assert_counts(first, frames)


def test_merge_with_itself_doubles(device):
    frames = noise((9, 3, 5), "float32")
    histogram = filled(frames, 9, 2, 20, device=device)
    assert_counts(histogram.merge(histogram), np.concatenate([frames, frames]))


@pytest.mark.parametrize("order", [1, -1], ids=["into-gpu", "into-cpu"])
def test_merge_across_back_ends_in_several_transfers(gpu, monkeypatch, order):
    monkeypatch.setattr("gpukernels.histogram.cuda._BYTES_PER_TRANSFER", 200)
    monkeypatch.setattr("gpukernels.histogram.cpu._COUNTERS_PER_MERGE_STEP", 40)
    frames = noise((30, 3, 5), "float32")
    ours, theirs = (gpu, "cpu")[::order]
    histogram = filled(frames[:11], 9, 2, 20, device=ours)
    histogram.merge(filled(frames[11:], 9, 2, 20, device=theirs))
    assert histogram.device == ours
    assert_counts(histogram, frames)


@pytest.mark.parametrize(
    "change",
    [{"rows": 3, "cols": 2}, {"n_bins": 5}, {"xmin": -1}, {"xmax": 5}, {"storage_dtype": "u2"}],
    ids=str,
)
def test_unlike_histograms_do_not_merge(change):
    options = {"rows": 2, "cols": 3, "n_bins": 4, "xmin": 0, "xmax": 4, "device": "cpu"}
    with pytest.raises(ValueError, match="merge only with one"):
        PixelHistogram(**options).merge(PixelHistogram(**options | change))


def test_only_histograms_merge():
    with pytest.raises(TypeError, match="not ndarray"):
        PixelHistogram(1, 1, 1, 0, 1, device="cpu").merge(np.zeros((1, 1, 1)))


def test_reset_also_drops_a_half_gathered_batch(device):
    frames = noise((40, 3, 5), "float32")
    histogram = filled(frames[:16], 9, 2, 20, batch_size=8, device=device)
    histogram.fill_histogram(frames[16:19])
    histogram.reset()
    histogram.fill_histogram(frames[19:])
    assert_counts(histogram, frames[19:])
    histogram.reset()
    assert_counts(histogram, frames[:0])


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
def test_add_saturating_agrees_with_python_integers(dtype):
    top = np.iinfo(dtype).max
    values = np.array([0, 1, top // 2, top // 2 + 1, top - 1, top], dtype)
    first, second = np.repeat(values, 6), np.tile(values, 6)
    expected = [min(int(a) + int(b), top) for a, b in zip(first, second, strict=True)]
    assert add_saturating(first, second).tolist() == expected
    assert (first == np.repeat(values, 6)).all()


@pytest.mark.parametrize("dtypes", [("u1", "u2"), ("i4", "i4"), ("f4", "f4")])
def test_add_saturating_takes_one_unsigned_dtype(dtypes):
    with pytest.raises(TypeError, match="one unsigned dtype"):
        add_saturating(*(np.ones(1, dtype) for dtype in dtypes))
