"""Which bin a sample falls in, on both back ends."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from gpukernels.histogram import Axis, PixelHistogram, SaturationWarning
from gpukernels.histogram.axis import nearest_edge_scale, shift_rule, slot_table
from tests.gpukernels.histogram.reference import (
    DTYPE_PAIRS,
    assert_counts,
    edges_of,
    filled,
    noise,
    on_and_beside,
)


def one_pixel(values, dtype):
    return np.array(values, dtype).reshape(-1, 1, 1)


def ones_at(n_bins, *bins):
    return [int(index in bins) for index in range(n_bins)]


@pytest.mark.parametrize(
    ("values", "dtype", "axis", "bins", "outside"),
    [
        ([0, 0.5, 1, 3.999, 4, -1, np.nan, np.inf], "f8", (4, 0, 4), [2, 1, 0, 1], [1, 2, 1]),
        (range(98), "u2", (2, 0, 98), [49, 49], [0, 0, 0]),
        (range(98), "f8", (2, 0, 98), [49, 49], [0, 0, 0]),
        (range(100), "u1", (100, 0, 100), [1] * 100, [0, 0, 0]),
        (range(100), "f4", (100, 0, 100), [1] * 100, [0, 0, 0]),
        ([1.0], "f8", (10, 0.9, 1.1), ones_at(10, 5), [0, 0, 0]),
        ([0.7], "f4", (10, 0, 1), ones_at(10, 6), [0, 0, 0]),
        ([-60, -1, 10, 63], "i1", (4, -60, 64), [1] * 4, [0, 0, 0]),
        ([-32768, 0, 32766], "i2", (100, -32768, 32767), ones_at(100, 0, 50, 99), [0, 0, 0]),
    ],
)
def test_worked_examples(device, values, dtype, axis, bins, outside):
    histogram = filled(one_pixel(values, dtype), *axis, device=device)
    assert histogram.device == device
    assert histogram.values()[0, 0].tolist() == bins
    found = histogram.underflow(), histogram.overflow(), histogram.invalid()
    assert [count.item() for count in found] == outside


def test_300_ones_stop_at_255(device):
    histogram = filled(one_pixel([1] * 300, "u2"), 2, 0, 2, storage_dtype="uint8", device=device)
    with pytest.warns(SaturationWarning, match="45 samples .* uint8"):
        assert histogram.values()[0, 0].tolist() == [0, 255]


def test_edges_and_centres():
    histogram = PixelHistogram(1, 1, 7, 0.1, 0.9, device="cpu")
    edges = edges_of(7, 0.1, 0.9)
    np.testing.assert_array_equal(histogram.bin_edges(), edges, strict=True)
    np.testing.assert_array_equal(histogram.bin_centers(), (edges[:-1] + edges[1:]) / 2)


@pytest.mark.parametrize(("dtype", "storage"), DTYPE_PAIRS)
def test_every_dtype_up_to_its_limits(device, dtype, storage):
    frames = noise((40, 3, 13), dtype, -20, 120)
    limits = np.finfo(dtype) if frames.dtype.kind == "f" else np.iinfo(dtype)
    frames[0], frames[1] = limits.min, limits.max
    axes = [(37, -7.3, 101.9)]
    if frames.dtype.kind != "f":
        axes.append((5, int(limits.min), int(limits.max)))
    for axis in axes:
        assert_counts(filled(frames, *axis, storage_dtype=storage, device=device), frames)


@settings(max_examples=20)
@given(
    pair=st.sampled_from(DTYPE_PAIRS),
    shape=st.sampled_from([(1, 1), (1, 7), (2, 4), (3, 3), (31, 1), (4, 8), (3, 11), (1, 127)])
    | st.sampled_from([(8, 16), (3, 43), (1, 257)]),
    n_bins=st.integers(1, 70),
    pieces=st.lists(st.integers(0, 20), min_size=1, max_size=4),
    batch_size=st.integers(1, 40),
    read_between=st.booleans(),
)
def test_any_shape_and_batching(device, pair, shape, n_bins, pieces, batch_size, read_between):
    frames = noise((sum(pieces), *shape), pair[0], -5, 60, seed=n_bins)
    histogram = PixelHistogram(
        *shape, n_bins, 1.5, 50, storage_dtype=pair[1], batch_size=batch_size, device=device
    )
    for piece in np.split(frames, np.cumsum(pieces)[:-1]):
        histogram.fill_histogram(piece)
        if read_between:
            assert_counts(histogram, frames[: histogram.n_frames])
    assert_counts(histogram, frames)


@settings(max_examples=30)
@given(
    dtype=st.sampled_from(["float32", "float64"]),
    n_bins=st.integers(1, 200),
    xmin=(st.floats(-1e9, 1e9) | st.floats(-2, 2)).filter(lambda x: x == 0 or abs(x) > 1e-300),
    width=st.floats(1e-3, 1e3) | st.floats(1e-3, 1e300),
)
def test_values_on_and_beside_the_edges(device, dtype, n_bins, xmin, width):
    frames = on_and_beside(edges_of(n_bins, xmin, xmin + width), dtype)
    if dtype == "float64":
        frames[np.abs(frames) < np.finfo(dtype).tiny] = 0  # denormals have their own test
    assert_counts(filled(frames, n_bins, xmin, xmin + width, device=device), frames)


@settings(max_examples=10)
@given(n_bins=st.integers(4, 60), xmin=st.floats(1, 1.9), exponent=st.integers(-100, 100))
def test_bins_a_few_steps_of_float64_wide(device, n_bins, xmin, exponent):
    xmin *= 2.0**exponent
    steps = n_bins + n_bins // 3
    xmax = xmin + steps * np.spacing(xmin)
    assume(nearest_edge_scale(Axis(n_bins, xmin, xmax)) == 0)  # so that the kernels bisect
    values = xmin + np.arange(-2, steps + 3) * np.spacing(xmin)
    frames = one_pixel([*values, np.nan, np.inf, -np.inf], "f8")
    assert_counts(filled(frames, n_bins, xmin, xmax, device=device), frames)


@pytest.mark.parametrize("xmax", [1, 16 * 5e-324], ids=["wide", "too narrow to invert"])
def test_float64_denormals_are_not_zero(device, xmax):
    frames = one_pixel(np.arange(-2, 20) * 5e-324, "f8")
    assert_counts(filled(frames, 4, 0, xmax, device=device), frames)


@pytest.mark.parametrize("axis", [(2, -1, 1), (4, 0, 1), (9, -1e-38, 1e-38), (6, -4e-45, 4e-45)])
def test_float32_denormals_are_not_zero(device, axis):
    tiny = np.uint32([0, 1, 2, 3, 0x400000, 0x7FFFFF, 0x800000]).view(np.float32)
    frames = one_pixel([*tiny, *-tiny], "f4")
    assert_counts(filled(frames, *axis, device=device), frames)


@pytest.mark.parametrize("batch_size", [None, 70_000])
def test_more_frames_in_one_bin_than_16_bits_hold(device, batch_size):
    # Two neighbouring bins, so that a carry between packed counters would show, and overflow.
    frames = np.broadcast_to(np.uint16([[1, 2, 9]]), (66_000, 1, 3)).copy()
    assert_counts(filled(frames, 4, 0, 4, batch_size=batch_size, device=device), frames)


def test_more_frames_than_16_bits_hold_with_the_longest_cpu_pass():
    frames = np.ones((2 * 65_535 + 1, 1, 1), np.uint16)
    assert_counts(filled(frames, 40_000, 0, 40_000, device="cpu"), frames)


def test_more_bins_than_shared_memory_holds(device):
    frames = noise((600, 1, 3), high=9000)
    assert_counts(filled(frames, 8000, 0, 8000, device=device), frames)


@pytest.mark.parametrize(("dtype", "storage"), DTYPE_PAIRS)
def test_batches_far_shorter_than_the_axis(device, dtype, storage):
    frames = noise((11, 2, 5), dtype, -5, 120)
    histogram = filled(frames, 500, 3, 100, storage_dtype=storage, batch_size=3, device=device)
    assert_counts(histogram, frames)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_threads_change_no_count(monkeypatch, dtype, threads):
    monkeypatch.setattr("gpukernels.histogram.cpu._SAMPLES_WORTH_A_THREAD", 1)
    frames = noise((30, 23, 57), dtype)
    assert_counts(filled(frames, 16, 2, 20, threads=threads, device="cpu"), frames)


@pytest.mark.parametrize(
    ("dtype", "axis", "by_shift"),
    [
        ("u2", (1000, -0.5, 999.5), True),
        ("u2", (100, -10.5, 89.5), True),
        ("u2", (64, 1000, 1256), True),
        ("u2", (2, 0, 65_536), True),
        ("u2", (1, 0, 65_536), True),
        ("u2", (4, 70_000, 70_004), True),
        ("u2", (65_533, 1, 65_534), True),
        ("u2", (65_536, 0, 65_536), False),
        ("u2", (100, 0, 300), False),
        ("i2", (512, -1024, 1024), True),
        ("i2", (3, -40_000, -39_000), True),
        ("i2", (100, -32_768, 32_767), False),
        ("i1", (16, -64, 64), True),
        ("u1", (300, -20, 280), True),
        ("u1", (512, 0, 256), False),
    ],
)
def test_every_small_integer_by_shift_and_by_table(dtype, axis, by_shift):
    limits, bins = np.iinfo(dtype), Axis(*axis)
    frames = one_pixel(np.arange(limits.min, limits.max + 1), dtype)
    assert (shift_rule(slot_table(bins, frames.dtype), frames.dtype) is not None) == by_shift
    assert_counts(filled(frames, *axis, device="cpu"), frames)
