"""Pixels whose values stay close together, which the CPU counts with bit planes."""

import numpy as np
import pytest

from tests.gpukernels.histogram.reference import assert_counts, filled


def spanning(n_frames, lowest, spans):
    """Each pixel takes both ends of its span."""
    frames = lowest + np.random.default_rng(0).integers(spans, size=(n_frames, 1, len(lowest)))
    frames[0], frames[-1] = lowest, lowest + spans - 1
    return frames


@pytest.mark.parametrize("n_frames", [4, 15, 16, 17, 128, 255, 256, 1031])
@pytest.mark.parametrize("span", [1, 4, 31, 32, 33])
def test_every_place_in_the_window_and_both_ends_of_the_axis(n_frames, span):
    frames = spanning(n_frames, np.arange(131), span).astype("u2")
    assert_counts(filled(frames, 60, 40, 100, device="cpu"), frames)


def test_narrow_groups_beside_wide_ones_and_invalid_samples():
    spans = np.full(300, 9)
    spans[[3, 40, 299]] = 70
    frames = spanning(200, np.arange(300) % 90, spans).astype("f4")
    frames[::7, 0, 80:95] = np.nan
    assert_counts(filled(frames, 96, 0, 96, device="cpu"), frames)


def test_the_longest_pass_with_more_slots_than_16_bits_hold():
    spans = np.array([1, 2, 32, 5, 1, 1, 1, 1])
    frames = spanning(65_535, np.arange(65_520, 65_528), spans).astype("f4")
    assert_counts(filled(frames, 70_000, 0, 70_000, batch_size=65_535, device="cpu"), frames)
