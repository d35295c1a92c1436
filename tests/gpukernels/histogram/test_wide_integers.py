"""64-bit samples, against Python's integers, which compare and add exactly."""

from bisect import bisect_right
from fractions import Fraction
from math import sqrt

import numpy as np
import pytest

from gpukernels.histogram import Corrections, Pedestal, PixelHistogram


def samples_of(dtype):
    """Each pixel has the neighbours of one value, which float64 mostly cannot tell apart."""
    limits = np.iinfo(dtype)
    centres = [limits.min, -(2**62), -(2**61), 0, 2**32, 2**53, 2**61, 2**62, 2**63, limits.max]
    steps = (-1025, -2, -1, 0, 0, 1, 2, 3, 513)
    rows = [[min(max(c + step, limits.min), limits.max) for c in centres] for step in steps]
    return np.array(rows, dtype)[:, None]


def marks_of(dtype):
    return None, 2, 2**62, np.iinfo(dtype).min, np.iinfo(dtype).max


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_each_sample_falls_in_its_exact_bin(device, dtype):
    frames = samples_of(dtype)
    for mark in marks_of(dtype):
        options = {"corrections": Corrections(invalid_value=mark), "device": device}
        histogram = PixelHistogram(1, 10, 6, -(2.0**62), 2.0**63, **options)
        histogram.fill_histogram(frames)
        edges, expected = histogram.bin_edges().tolist(), np.zeros((10, 9), int)
        for (_, _, pixel), sample in np.ndenumerate(frames):
            expected[pixel, 8 if int(sample) == mark else bisect_right(edges, int(sample))] += 1
        np.testing.assert_array_equal(histogram.values()[0], expected[:, 1:7])
        outside = [histogram.underflow()[0], histogram.overflow()[0], histogram.invalid()[0]]
        np.testing.assert_array_equal(outside, expected.T[[0, 7, 8]])


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_a_pedestal_is_subtracted(device, dtype):
    frames = np.array([2**40, 2**40 + 1, 2**40 + 1, np.iinfo(dtype).max], dtype).reshape(4, 1, 1)
    corrections = Corrections(pedestal=[[2.0**40]], invalid_value=np.iinfo(dtype).max)
    histogram = PixelHistogram(1, 1, 2, 0, 2, corrections=corrections, device=device)
    histogram.fill_histogram(frames)
    assert (histogram.values().ravel().tolist(), histogram.invalid().item()) == ([1, 2], 1)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_dark_sums_are_exact(device, dtype):
    frames = samples_of(dtype)
    for mark in marks_of(dtype):
        pedestal = Pedestal(1, 10, invalid_value=mark, device=device)
        pedestal.add(frames)
        found = pedestal.sums().statistics()
        for pixel, column in enumerate(frames[:, 0].T.tolist()):
            valid = [sample for sample in column if sample != mark]
            assert found.count[0, 0, pixel] == len(valid)
            if valid:
                mean = Fraction(sum(valid), len(valid))
                noise = sqrt(sum((sample - mean) ** 2 for sample in valid) / len(valid))
                assert (found.mean[0, 0, pixel], found.noise[0, 0, pixel]) == (float(mean), noise)


@pytest.mark.parametrize("mark", [2**53 + 1, np.int64(2**63 - 2)])
def test_a_mark_that_is_no_float_is_refused(mark):
    with pytest.raises(ValueError, match="cannot tell the invalid_value"):
        Pedestal(1, 1, "int64", invalid_value=mark, device="cpu")
