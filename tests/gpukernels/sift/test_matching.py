"""Matching against brute force, and fits against known transforms."""

import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from gpukernels.sift import fit_transform, match, transform_points
from tests.gpukernels.sift.scenes import corner_error, motion

SHAPE = (400, 500)
TRUTHS = {
    "translation": motion(SHAPE, shift=(31.2, -7.7)),
    "rigid": motion(SHAPE, 170, (31.2, -7.7)),
    "similarity": motion(SHAPE, -95, (3, 4), scale=0.6),
    "affine": np.array([[-1.1, 0.3, 500], [0.1, 0.8, -9], [0, 0, 1]]),
    "homography": np.array([[0.9, 0.2, 12], [-0.1, 1.1, 30], [4e-4, -2e-4, 1]]),
}


def related_sets(n_ours, n_theirs):
    """Noisy copies, with ties, and with the extremes that test float32's range."""
    random = np.random.default_rng(n_ours)
    theirs = random.integers(256, size=(n_theirs, 128))
    theirs[0], theirs[-1], theirs[n_theirs // 2] = 255, 0, theirs[1]
    noise = random.normal(size=(n_ours, 128)) * random.uniform(0, 150, (n_ours, 1))
    ours = np.clip(theirs[random.integers(n_theirs, size=n_ours)] + noise, 0, 255)
    ours[-2:], ours[0] = 0, 254
    return ours.astype(np.uint8), theirs.astype(np.uint8)


@pytest.mark.parametrize("mutual", [False, True])
@pytest.mark.parametrize(("n_ours", "n_theirs"), [(1, 3), (70, 131), (7, 530)])
def test_matches_are_those_of_brute_force(device, n_ours, n_theirs, mutual):
    ours, theirs = related_sets(n_ours, n_theirs)
    distances = cdist(ours, theirs)
    nearest, second = np.sort(distances)[:, :2].T
    best = distances.argmin(axis=1)
    passes = nearest < 0.8 * second
    if mutual:
        passes &= distances.argmin(axis=0)[best] == np.arange(n_ours)
    found = match(ours, theirs, mutual=mutual, device=device)
    assert passes.any()
    np.testing.assert_array_equal(
        found.pairs, np.column_stack([np.flatnonzero(passes), best[passes]])
    )
    np.testing.assert_array_equal(found.distances, nearest[passes].astype(np.float32))


@pytest.mark.cuda
def test_more_queries_than_two_rounds_of_one_block():
    test_matches_are_those_of_brute_force("gpu", 2100, 9, mutual=False)


def test_the_ratio_is_strict_and_needs_two_candidates(device):
    theirs = np.eye(2, 128, dtype=np.uint8) * np.uint8([[4], [5]])
    origin = np.zeros((1, 128), np.uint8)
    assert match(origin, theirs, 0.81, device=device).pairs.tolist() == [[0, 0]]
    for sets in [(origin, theirs), (origin, theirs[:1]), (origin[:0], theirs)]:
        pairs, distances = match(*sets, 0.8, mutual=True, device=device)
        assert (pairs.shape, distances.shape) == ((0, 2), (0,))


def test_matching_takes_memory_for_the_sets_and_not_their_product():
    ours, theirs = related_sets(4000, 4000)
    expected = match(ours.astype(np.float32), theirs, device="cpu", threads=3)
    tracemalloc.start()
    found = match(ours, theirs, device="cpu", threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < ours.nbytes + theirs.nbytes
    np.testing.assert_array_equal(found.pairs, expected.pairs)


def test_bad_descriptors_and_ratios_are_refused():
    good = np.zeros((3, 128), np.uint8)
    for arguments, words in [
        ((good[:, :64], good), "points must be"),
        ((good, good + 0.5), "others must be bytes"),
        ((good, good, 1.2), "ratio"),
    ]:
        with pytest.raises(ValueError, match=words):
            match(*arguments)


@pytest.mark.parametrize("model", TRUTHS)
def test_each_model_is_found_among_many_outliers(model):
    random = np.random.default_rng(0)
    source = random.uniform(0, 400, (500, 2))
    lifted = np.column_stack([source, np.ones(500)]) @ TRUTHS[model].T
    exact = lifted[:, :2] / lifted[:, 2:]
    np.testing.assert_allclose(transform_points(TRUTHS[model], source), exact)
    np.testing.assert_allclose(fit_transform(source, exact, model).matrix, TRUTHS[model], atol=1e-8)

    target = exact + random.normal(0, 0.1, exact.shape)
    target[150:170] += 1.5  # Inliers, which the weights must all but ignore.
    target[170:] = random.uniform(0, 400, (330, 2))
    fit = fit_transform(source, target, model)
    assert corner_error(fit.matrix, TRUTHS[model], SHAPE) < 0.1
    assert fit.inliers[:170].all()
    assert fit.inliers[170:].sum() <= 1
    assert fit.rms == pytest.approx(np.sqrt(0.02 + 4.5 * 20 / 170), rel=0.1)
    assert fit.matrix.tobytes() == fit_transform(source, target, model).matrix.tobytes()


@pytest.mark.parametrize(
    ("model", "points"),
    [
        ("translation", []),
        ("rigid", [(1, 2)]),
        ("similarity", [(1, 2)] * 5),
        ("affine", [(k, 2 * k) for k in range(9)]),
        ("homography", [(k, 2 * k) for k in range(9)]),
    ],
)
def test_pairs_that_fix_nothing_give_no_inliers(model, points):
    fit = fit_transform(points, points, model)
    assert not fit.inliers.any()
    assert np.isnan(fit.rms)
    np.testing.assert_array_equal(fit.matrix, np.eye(3))


def test_bad_points_and_models_are_refused():
    two = [(0, 0), (1, 1)]
    for arguments, words in [
        ((two, two[:1]), "for each source"),
        ((two, [(0, 0), (1, np.nan)]), "finite"),
        ((two, two, "elastic"), "translation, rigid"),
    ]:
        with pytest.raises(ValueError, match=words):
            fit_transform(*arguments)
