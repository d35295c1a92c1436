"""The search for spots against SciPy's filters and trees."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial import KDTree

from gpukernels.sift import spots


def test_smoothing_reflects_at_the_edge():
    plane, weights = np.random.default_rng(0).random((9, 70)), np.hanning(29)
    bell = np.outer(weights, weights) / weights.sum() ** 2
    expected = ndimage.correlate(np.pad(plane, 14, "symmetric"), bell)[14:-14, 14:-14]
    np.testing.assert_allclose(spots._smoothed(plane, weights), expected, atol=1e-5)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_the_nearest_points(count):
    points, among = np.random.default_rng(0).random((2, 200, 2))
    expected = KDTree(among).query(points, k=range(1, count + 1))
    np.testing.assert_allclose(spots._nearest(points, among, count), expected)


def test_spots_are_placed_and_those_near_an_edge_or_a_hole_are_left_out():
    places = np.array([[20.3, 30.6], [70.5, 12.2], [55.0, 44.8], [1.5, 20], [40, 14]])
    y, x = np.indices((60, 90))
    bells = (np.exp(-((x - a) ** 2 + (y - b) ** 2) / 4) for a, b in places)
    plane = np.float32(sum((9 - rank) * bell for rank, bell in enumerate(bells)))
    plane[11:13, 42:50] = np.nan
    np.testing.assert_allclose(spots.find_spots(plane, 1.5), places[:3], atol=0.05)


def test_a_pattern_is_found_when_half_of_its_points_are_strangers():
    rng, turn = np.random.default_rng(0), np.array([[0.6, -0.8], [0.8, 0.6]])
    shared, ours, theirs = rng.uniform(-200, 200, (3, 75, 2))
    fit = spots.fit_pattern(np.r_[shared, ours], np.r_[theirs, shared] @ turn.T + 7, "rigid")
    np.testing.assert_allclose(fit.matrix[:2], np.c_[turn, [7, 7]], atol=1e-3)
