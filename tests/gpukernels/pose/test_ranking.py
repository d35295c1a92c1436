from functools import cache, reduce

import numpy as np
import pytest
from scipy.special import logsumexp

from gpukernels.device.arrays import load_cupy
from gpukernels.pose import HeightCamera, make_rodent, render, score
from gpukernels.pose.engines import open_engine
from gpukernels.pose.ranking import Ranker
from tests.gpukernels.pose.reference import random_poses

RIG, CAMERA = make_rodent(rings=3, sides=4), HeightCamera((10, 10), 10.0)


@cache
def frames():
    return render(RIG, random_poses(RIG, 3, seed=1), CAMERA, device="cpu")


def rank(poses, first, k, sigma, device, pass_bytes=1 << 20):
    options = {"top_k": k, "tau": 10, "sigma": sigma, "cull": False, "pass_bytes": pass_bytes}
    ranker = Ranker(RIG, CAMERA, frames(), device=device, threads=1, **options)
    ranker.add(poses[None], first)
    return ranker.ranking


@pytest.mark.parametrize("sigma", [1e-3, 1.0, 1e4])
def test_any_cut_and_any_merge_order_give_the_same_bits(sigma):
    poses = np.tile(random_poses(RIG, 400), (2, 1))
    poses[::50, 6] = 0
    cost = score(RIG, poses, frames(), CAMERA).cost
    whole = rank(poses, 0, 5, sigma, "cpu")
    assert np.array_equal(whole.best_index, np.argsort(cost, axis=1, kind="stable")[:, :5])
    assert np.array_equal(whole.best_pose, np.float32(poses)[whole.best_index])
    assert whole.n_invalid.tolist() == [16] * 3
    expected = logsumexp(-cost / sigma, axis=1)
    np.testing.assert_allclose(whole.log_sum_exp(sigma), expected, rtol=1e-14, atol=1e-7)
    cuts = [(300, 301), (0, 1), (301, 800), (1, 300)]
    parts = [rank(poses[a:b], a, 5, sigma, "cpu", 50_000) for a, b in cuts]
    for order in parts, parts[::-1]:
        merged = reduce(lambda a, b: a.merged(b, sigma), order)
        assert all(map(np.array_equal, merged, whole))


def test_the_shortlist_loses_nothing(device):
    poses = random_poses(RIG, 30)
    poses[7, 0] = np.nan
    cost = score(RIG, poses, frames(), CAMERA, device="cpu").cost
    found = rank(poses, 100, 2, 0.5, device, pass_bytes=14_000)
    assert np.array_equal(found.best_index, 100 + np.argsort(cost, axis=1)[:, :2])
    np.testing.assert_allclose(found.log_sum_exp(0.5), logsumexp(-cost / 0.5, axis=1), atol=1e-7)
    assert found.n_invalid.tolist() == [1] * 3


def test_each_frame_has_its_own_cutoff(device):
    cost = np.array([[1, 5, np.inf], [7, 3, 8], [np.inf, np.inf, 9]])
    engine = open_engine(device, None, None, 1)
    given = load_cupy().asarray(cost) if device == "gpu" else cost
    places, values, n_invalid = engine.shortlist(given, np.array([2, 7, np.inf]))
    assert dict(zip(places, values, strict=True)) == {0: 1, 3: 7, 4: 3, 8: 9}
    assert n_invalid.tolist() == [1, 0, 2]


def test_places_that_no_valid_pose_fills():
    poses = random_poses(RIG, 2)
    poses[0, 6] = -1
    assert rank(poses, 0, 3, 1.0, "cpu").best_index.tolist() == [[1, -1, -1]] * 3
    assert rank(poses[:1], 0, 3, 1.0, "cpu").log_sum_exp(1.0).tolist() == [-np.inf] * 3
