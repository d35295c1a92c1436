"""Clusters, their eta and their positions."""

from dataclasses import replace

import numpy as np
import pytest

from gpukernels.device.arrays import is_device_array, to_host
from gpukernels.device.transfers import to_device
from gpukernels.histogram import Corrections, Drift
from gpukernels.photons import (
    ClusterFinder,
    count_etas,
    find_clusters,
    most_clusters,
    place_photons,
)
from tests.gpukernels.photons import reference
from tests.gpukernels.photons.reference import NAMES, assert_same_bits
from tests.gpukernels.test_repeated_launches import checked  # noqa: F401


def joined(results):
    pieces = [result.arrays() for result in results]
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in NAMES}


def assert_same_clusters(found, expected):
    for name in NAMES:
        assert_same_bits(found[name], expected[name])


def brute_force(case, size, n_sigma):
    signal, _ = reference.signals(case.frames, case.corrections, case.keys)
    return signal, reference.clusters(signal, reference.thresholds(case, n_sigma), size)


def test_known_clusters(device):
    frames = np.zeros((5, 4, 4), np.uint16)
    frames[0, 1:3, 1:3] = [[120, 40], [30, 10]]
    frames[1, 1:3, 1:3] = [[40, 40], [45, 40]]
    frames[2, 1, 1:3] = 90
    frames[3:, 0, 3] = 50, 51
    found = find_clusters(frames, 0, 10, device=device)
    assert found.n_clusters.tolist() == [1, 1, 1, 0, 1]
    assert found.cluster_frame.tolist() == [0, 1, 2, 4]
    assert (found.y.tolist(), found.x.tolist()) == ([1, 2, 1, 0], [1, 1, 1, 3])
    assert found.total.tolist() == [200, 165, 180, 51]
    assert found.corner.tolist() == [3, 1, 1, 0]
    assert found.eta_x == pytest.approx([0.25, 0.4706, 0.5, 1], abs=5e-5)
    assert found.eta_y == pytest.approx([0.2, 0.5294, 1, 1], abs=5e-5)
    assert found.patch[0].tolist() == [[0, 0, 0], [0, 120, 40], [0, 30, 10]]
    assert found.incomplete.tolist() == [False, False, False, True]
    assert found.hits.tolist() == [[0, 0, 0, 1], [0, 2, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("seed", "shape", "size", "kind"),
    [
        (0, (5, 9, 35), 3, {}),
        (1, (4, 35, 17), 3, {"stages": True, "n_keys": 2}),
        (2, (5, 11, 16), 5, {"gain": False, "drift": True}),
        (3, (5, 10, 33), 7, {"dtype": "f4", "gain": False}),
        (4, (4, 12, 37), 9, {"n_keys": 3}),
        (5, (12, 2, 3), 9, {"stages": True, "drift": True}),
        (6, (6, 20, 1), 3, {}),
    ],
)
def test_any_batching_gives_the_brute_force(device, seed, shape, size, kind):
    case = reference.random_case(seed, shape, **kind)
    signal, expected = brute_force(case, size, 5)
    assert len(expected["x"]) > 3
    given = (*shape[1:], case.frames.dtype, case.corrections, np.asfortranarray(case.noise))
    with ClusterFinder(*given, size=size, batch_size=2, device=device) as finder:
        results = [finder.find(*batch) for batch in reference.batches(case, [0, 1], device)]
        assert_same_clusters(joined(results), expected)
    assert_same_bits(np.concatenate([each.signs for each in results]), reference.signs(signal))
    per_frame = np.bincount(expected["cluster_frame"], minlength=shape[0])
    assert_same_bits(np.concatenate([each.n_clusters for each in results]), per_frame)


@pytest.mark.parametrize("seed", range(10, 34))
def test_random_shapes_give_the_brute_force(seed):
    rng = np.random.default_rng(seed)
    shape, size = (2, rng.integers(1, 14), rng.integers(1, 50)), int(rng.choice([3, 5, 7, 9]))
    case = reference.random_case(seed, shape, gain=seed % 3 == 0)
    finder = ClusterFinder(*shape[1:], "u2", case.corrections, case.noise, size=size, device="cpu")
    assert_same_clusters(finder.find(case.frames).arrays(), brute_force(case, size, 5)[1])


def test_resumed_bands_find_what_the_whole_frame_does(device):
    case = reference.random_case(1, (4, 13, 12), gain=False, drift=True)
    signal, expected = brute_force(case, 5, 3)
    expected["x"] += 100
    results, signs = [], np.zeros((4, 3), np.int64)
    for start, stop in (0, 6), (6, 7), (7, 13):
        rows, whole = slice(max(0, start - 2), min(13, stop + 2)), case.corrections
        drift = replace(whole.drift, total=whole.drift.total[rows], noise=whole.drift.noise[rows])
        band = {"own_rows": (start - rows.start, stop - rows.start), "origin": (rows.start, 100)}
        for part in slice(0, 3), slice(3, 4):
            frames = case.frames[part, rows]
            corrections = replace(whole, mask=whole.mask[rows], drift=drift)
            given = (*frames.shape[1:], "u2", corrections, case.noise[rows])
            with ClusterFinder(
                *given, size=5, n_sigma=3, batch_size=3, device=device, **band
            ) as it:
                results.append(it.find(frames, first_frame=part.start))
                drift = it.drift()
            signs[part] += results[-1].signs
            assert results[-1].hits.shape == (stop - start, 12)
    found = joined(results)
    order = np.argsort(found["cluster_frame"], kind="stable")
    assert_same_clusters({name: array[order] for name, array in found.items()}, expected)
    assert_same_bits(signs, reference.signs(signal))


@pytest.mark.parametrize("shape", [(3, 1024, 1), (1, 1, 2100)], ids=["tall", "wide"])
def test_the_fullest_frames_lose_no_cluster(device, shape):
    """A GPU's scans of the rows, and of a row's marks, take three rounds, and then the total."""
    frames = np.zeros(shape, np.uint16)
    frames[:, ::2, ::2] = 100
    found = find_clusters(frames, 0, 1, device=device)
    assert found.n_clusters.tolist() == [most_clusters(*shape[1:], 3)] * shape[0]
    centres = np.column_stack([found.cluster_frame, found.y, found.x])
    np.testing.assert_array_equal(centres, np.argwhere(frames))
    assert (found.patch.sum(axis=(1, 2)) == 100).all()


def test_a_run_that_grows_brighter_loses_no_cluster():
    frames = np.zeros((20, 250, 250), np.uint16)
    for at, frame in enumerate(frames):
        frame[: at * at // 2 : 2, ::2] = 100
    for threads in 1, 2:
        found = find_clusters(frames, 0, 1, device="cpu", threads=threads)
        centres = np.column_stack([found.cluster_frame, found.y, found.x])
        np.testing.assert_array_equal(centres, np.argwhere(frames))
        assert (found.patch == np.pad([[100]], 1)).all()


def test_thresholds_are_strict_and_zero_sums_give_zero(device):
    frames = np.float32([[[49, 50, 0]], [[-60, 60, -70]], [[-np.inf, np.inf, 0]]])
    found = find_clusters(frames, 0, 10, device=device)
    assert found.cluster_frame.tolist() == [1, 2]
    assert (found.corner[0], found.eta_x[0]) == (0, 0)
    assert_same_bits(found.total, np.float32([-70, np.nan]))
    level = np.float32([[0, 0, 0], [0, 50, 25], [0, 25, 50]])
    just_more = level + np.float32([[1, 0, 0], [0, 0, 0], [0, 0, 0]])
    assert find_clusters([level, just_more], 0, 10, device=device).n_clusters.tolist() == [0, 1]


def test_clusters_of_frames_on_the_gpu_stay_there(gpu):
    case = reference.random_case(0, (5, 4, 6))
    with ClusterFinder(4, 6, "u2", case.corrections, case.noise, batch_size=2) as finder:
        found = finder.find(to_device(case.frames))
        assert len(finder.find(to_device(case.frames[:0]))) == 0
    assert all(is_device_array(getattr(found, name)) for name in NAMES)
    assert_same_clusters(found.arrays(), brute_force(case, 3, 5)[1])
    assert to_host(found.hits).sum() == len(found)


@pytest.mark.cuda
def test_a_later_batch_checks_only_what_changes(checked):  # noqa: F811
    frames = np.full((4, 2, 2), 100, np.uint16)
    with ClusterFinder(2, 2, "u2", Corrections(), np.ones((2, 2)), batch_size=1) as finder:
        assert len(finder.find(frames)) == 4
    assert (checked["frames"], checked["pedestals"], checked["thresholds"]) == (4, 1, 1)


@pytest.fixture(scope="module")
def planted():
    """Isolated photons of 60 times the noise, in clouds of 0.3 pixels, under even light."""
    rng, n_frames = np.random.default_rng(0), 160
    grid = np.mgrid[4:92:8, 4:92:8].reshape(2, 1, -1)
    y, x = grid + rng.uniform(-0.5, 0.5, (2, n_frames, grid.shape[-1]))
    pedestal = rng.normal(1000, 30, (90, 90))
    signal = 600 * reference.clouds(y, x, (90, 90), 0.3) + rng.normal(0, 10, (n_frames, 90, 90))
    return (pedestal + signal).round().astype(np.uint16), pedestal, y, x


def test_isolated_photons_are_all_found_and_placed(planted):
    frames, pedestal, true_y, true_x = planted
    found = find_clusters(frames, pedestal, 10, n_sigma=6, device="cpu", threads=2)
    assert (found.n_clusters == true_x.shape[1]).all()
    assert (found.status == 0).all()
    table = count_etas(found.eta_x, found.eta_y, found.incomplete)
    x, y = place_photons(found.x, found.y, found.corner, found.eta_x, found.eta_y, table)
    order = np.lexsort((found.x // 8, found.y // 8, found.cluster_frame))
    errors = np.array([x[order] - true_x.ravel(), y[order] - true_y.ravel()])
    assert (np.sqrt(np.mean(errors**2, axis=1)) < 0.05).all()
    assert (abs(errors.mean(axis=1)) < 0.005).all()


def test_a_wrong_pedestal_shows_in_the_status(planted):
    frames, pedestal, *_ = planted
    frames = frames[:4] + np.uint16([0, 0, 20, 0]).reshape(4, 1, 1)
    frames[1] -= 20
    frames[3] = 0
    found = find_clusters(frames, pedestal, 10, invalid_value=0, device="cpu")
    assert found.status.tolist() == [0, 1, 1, 2]
    assert found.below[1] > 0.9 > 0.1 > found.below[2]


def test_aare_finds_the_same_clusters(planted):
    aare = pytest.importorskip("aare")
    frame, pedestal = planted[0][0], planted[1].round()  # After one, aare's pedestal has moved.
    ours = find_clusters(frame, pedestal, 10, device="cpu")
    finder = aare.ClusterFinder((90, 90), cluster_size=(3, 3), dtype=np.float64)
    for step in np.tile([-10, 10], 500):
        finder.push_pedestal_frame((pedestal + step).astype(np.uint16))
    finder.find_clusters(frame)
    vector = finder.steal_clusters()
    theirs, etas = np.array(vector), aare.calculate_eta2(vector)
    assert (theirs["x"].tolist(), theirs["y"].tolist()) == (ours.x.tolist(), ours.y.tolist())
    np.testing.assert_array_equal(theirs["data"].reshape(-1, 3, 3), ours.patch)
    np.testing.assert_array_equal(etas["c"], ours.corner)
    np.testing.assert_allclose([etas["x"], etas["y"]], [ours.eta_x, ours.eta_y], atol=1e-6)


def test_the_eta_table_clips_and_interpolates():
    eta = np.float32([-3, 0.501, 0.501, 9, 0.7, np.nan])
    table = count_etas(eta, eta[::-1], [False, False, False, False, True, False])
    assert {at: n for at, n in enumerate(table[0]) if n} == {0: 1, 300: 2, 599: 1}
    etas = [-9, 0.25, 0.50125, 9]
    x, y = place_photons([5] * 4, [8] * 4, [0, 1, 2, 3], etas, [9] * 4, table)
    assert x == pytest.approx([4, 5.25, 4.5, 6])
    assert y.tolist() == [8, 8, 9, 9]
    with pytest.raises(ValueError, match="No complete cluster"):
        place_photons([5], [8], [0], [0.5], [0.5], 0 * table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 4}, "size must be 3, 5, 7 or 9"),
        ({"n_sigma": 0}, "n_sigma must be"),
        ({"noise": np.ones((4, 3))}, "noise must have shape"),
        ({"noise": np.ones((2, 1, 3, 4))}, "noise must have shape"),
        ({"own_rows": (1, 4)}, "own_rows"),
        ({"origin": (-1, 0)}, "origin"),
        ({"corrections": Corrections(np.ones((3, 4)), drift=Drift(0, 2, 0))}, "its own pedestal"),
    ],
)
def test_wrong_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ClusterFinder(
            3, 4, "u2", **{"corrections": Corrections(), "noise": np.ones((3, 4))} | options
        )
