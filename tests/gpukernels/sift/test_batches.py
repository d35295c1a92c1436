"""A GPU registers many pairs at once: as the CPU does, however they are batched, with few waits."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from gpukernels.device.arrays import load_cupy, to_host
from gpukernels.device.modules import CudaModule
from gpukernels.device.transfers import to_device
from gpukernels.sift import (
    KEYPOINT,
    Aligner,
    AlignStatus,
    DeviceKeypoints,
    View,
    cuda_matching,
    cuda_polishing,
    transform_points,
)
from gpukernels.sift.polish_tasks import PolishTask
from gpukernels.sift.polishing import Polisher
from tests.gpukernels.sift.scenes import beads, corner_error, motion, waves
from tests.gpukernels.sift.test_matching import SHAPE, TRUTHS

BLANK = np.zeros((4, 4))
# Both back ends work in float64, but add in different orders.
ROUNDING = 1e-8


def keypoints(places, descriptors):
    points = np.zeros(len(places), KEYPOINT)
    (points["x"], points["y"]), points["desc"] = np.reshape(places, (-1, 2)).T, descriptors
    points["response"][:1] = 1  # Only the first is strong, so there is no pattern to fall back on.
    return points


def view(points, device, image=BLANK):
    if device == "gpu":
        words = points.view(np.uint32).reshape(-1, KEYPOINT.itemsize // 4)
        points, image = DeviceKeypoints(to_device(words)), to_device(image)
    return View(image, points, Polisher("affine", None, device))


def matched(source, target):
    """Two sets whose descriptors pair each source with its target, the second shuffled."""
    random = np.random.default_rng(len(source))
    descriptors, order = (
        random.integers(256, size=(len(source), 128)),
        random.permutation(len(source)),
    )
    return keypoints(source, descriptors), keypoints(target, descriptors)[order]


def noisy_sets(truth, n_right, n_wrong):
    random = np.random.default_rng(n_right)
    source = random.uniform(0, 400, (n_right + n_wrong, 2))
    target = transform_points(truth, source) + random.normal(0, 0.1, source.shape)
    target[:n_wrong] = random.uniform(0, 400, (n_wrong, 2))
    return matched(source, target)


def fits(sets, *arguments, **options):
    """The CPU's fit and the GPU's, which must be the same."""
    cpu, gpu = (
        Aligner(*arguments, device=device, **options).fit(*(view(each, device) for each in sets))
        for device in ("cpu", "gpu")
    )
    for name in ("source", "target", "inliers"):
        np.testing.assert_array_equal(getattr(gpu, name), getattr(cpu, name))
    for name in ("matrix", "rms", "distances"):
        np.testing.assert_allclose(getattr(gpu, name), getattr(cpu, name), ROUNDING, ROUNDING)
    return gpu


def same_bits(ours, theirs):
    return [np.r_[each.matrix.flat, each[1:]].tobytes() for each in ours] == [
        np.r_[each.matrix.flat, each[1:]].tobytes() for each in theirs
    ]


@pytest.mark.cuda
@pytest.mark.parametrize("model", TRUTHS)
def test_each_model_is_fitted_as_on_the_cpu(model):
    fit = fits(noisy_sets(TRUTHS[model], 30 + len(model), 27), model)
    assert fit.inliers.tolist() == [False] * 27 + [True] * (30 + len(model))
    assert corner_error(fit.matrix, TRUTHS[model], SHAPE) < 0.3


def rivals(count, n_rivals):
    """Motions that fit their pairs about as well, so that the samples decide which wins."""
    random, (place, rival) = np.random.default_rng(0), np.divmod(np.arange(count), n_rivals)
    source, noise = random.uniform(0, 400, (count, 2)), random.normal(0, 1, (count, 2))
    return matched(source, source + 40 * rival[:, None] + noise[place] * (1 + rival[:, None] / 1e3))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("model", "count", "n_rivals"), [("translation", 60, 6), ("homography", 48, 3)]
)
def test_the_samples_are_those_of_the_cpu(model, count, n_rivals):
    found = [fits(rivals(count, n_rivals), model, seed=seed) for seed in range(3)]
    assert len({fit.inliers.argmax() for fit in found}) > 1


def test_of_samples_that_cost_the_same_the_first_wins(gpu):
    source = np.column_stack([10 * np.arange(12), np.arange(12) ** 2])
    sets = matched(source, source + 40 * (np.arange(12) % 4)[:, None])
    for seed in range(3):
        assert fits(sets, "translation", seed=seed).inliers.sum() == 3


def test_ranks_among_ties_and_neighbouring_floats(gpu):
    neighbours = 1 + np.arange(5) * 2.0**-52
    values = np.random.default_rng(0).permutation([*neighbours, *-neighbours, *[3] * 3, 0, np.inf])
    module = CudaModule(Path(__file__).with_name("ranks.cu"), {"find_ranks": [()]})
    found, stream = to_device(np.zeros((len(values), 2))), load_cupy().cuda.get_current_stream()
    module.kernel("find_ranks").launch(
        to_device(values), len(values), found, blocks=len(values), block=64, stream=stream
    )
    np.testing.assert_array_equal(to_host(found), list(pairwise([*np.sort(values), np.nan])))


@pytest.mark.cuda
def test_a_word_that_numpy_skips_as_biased_is_skipped():
    seed, count = 285_262, 114  # It is the fourth word.
    words = np.random.default_rng(seed).integers(1 << 32, size=8)
    assert (np.random.default_rng(seed).integers(count, size=8) != words * count >> 32).any()
    fits(rivals(count, 3), "rigid", seed=seed)


@pytest.mark.cuda
def test_a_place_counts_once_among_more_matches_than_a_block_has_threads():
    ours, theirs = noisy_sets(TRUTHS["rigid"], 270, 30)
    for axis in "xy":
        ours[axis][5:200:13] = ours[axis][299:284:-1]
    ours["x"][20:24] = ours["x"][19]
    assert len(fits((ours, theirs)).source) == 300 - 15


@pytest.mark.cuda
@pytest.mark.parametrize("model", ["similarity", "affine", "homography"])
def test_points_that_fix_nothing_give_no_inliers(model):
    line = np.outer(np.arange(4), (3, 5))
    assert not fits(matched(line, line * (model != "similarity")), model).inliers.any()


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("model", "points"),
    [
        ("rigid", [(0, 0), (1e-4, 0), (0, 2e-4)]),
        ("homography", [(0, 0), (100, 2**-17), (200, 0), (50, 90)]),
    ],
)
def test_points_that_all_but_fix_nothing_give_no_inliers(model, points):
    assert not fits(matched(points, points), model).inliers.any()


@pytest.mark.cuda
@pytest.mark.parametrize(("model", "aside"), [("affine", 2**-2), ("homography", 2**-12)])
def test_a_samples_fit_stands_if_all_inliers_together_are_too_near_a_line(model, aside):
    source = np.column_stack([10.0 * np.arange(40), np.zeros(40)])
    source[[12, 25], 1] = aside
    sets = matched(source, source * 2 + (7, 0))
    fit = Aligner(model, device="gpu").fit(*(view(each, "gpu") for each in sets))
    assert fit.inliers.all()
    np.testing.assert_allclose(fit.matrix, [[2, 0, 7], [0, 2, 0], [0, 0, 1]], atol=ROUNDING)


@pytest.mark.cuda
def test_a_fit_does_not_depend_on_its_batch_or_on_where_its_keypoints_are():
    large, small = noisy_sets(TRUTHS["rigid"], 60, 10), noisy_sets(TRUTHS["rigid"], 9, 2)
    none, one = large[0][:0], large[1][:1]
    sets = [small, (none, large[1]), large, (small[0], one), small[::-1], (small[0], none)]
    aligner = Aligner(device="gpu")
    views = {id(each): view(each, "gpu") for pair in sets for each in pair}
    together = aligner.register_batch((views[id(a)], views[id(b)]) for a, b in sets)
    alone = [aligner.register(view(a, "cpu"), view(b, "cpu")) for a, b in sets]
    assert same_bits(together, alone)
    assert [each.inliers for each in together] == [9, 0, 60, 0, 9, 0]
    assert [each.status for each in together] == [0, 2, 0, 1, 0, 1]
    assert aligner.register_batch([]) == []


def drifting(device, count, shape=(30, 34)):
    """Views of a scene that drifts, with keypoints that are a fifth of a pixel out."""
    random = np.random.default_rng(0)
    places, descriptors = random.uniform(0, 30, (52, 2)), random.integers(256, size=(52, 128))
    truths = [motion(shape, k, (0.7 * k, -0.4 * k)) for k in range(count)]
    sets = [transform_points(truth, places) + 0.2 * k for k, truth in enumerate(truths)]
    images = [waves(truth, shape) + random.normal(0, 3, shape) for truth in truths]
    return [view(keypoints(a, descriptors), device, b) for a, b in zip(sets, images, strict=True)]


@pytest.mark.cuda
@pytest.mark.emulator
@pytest.mark.parametrize("polish", [False, True])
def test_the_host_waits_once_for_the_fits_and_once_for_the_polish(monkeypatch, polish):
    from gpu_emulator import memory, timeline

    views, aligner = drifting("gpu", 4), Aligner(polish=polish, device="gpu")
    waits, run_until = [], timeline.run_until

    def counting(*clock):
        waits.append(any(operation.name != "a wait" for operation in timeline._pending))
        run_until(*clock)

    monkeypatch.setattr(timeline, "run_until", counting)
    before = memory.traffic.copy()
    found = aligner.register_batch(pairwise(views))
    assert sum(waits) == 1 + polish
    assert (memory.traffic - before)["to host"] < 400 * len(found)
    expected = Aligner(polish=polish, device="cpu").register_batch(pairwise(drifting("cpu", 4)))
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.status, ours.inliers, ours.polished) == (AlignStatus.OK, 52, polish)
        assert corner_error(ours.matrix, theirs.matrix, (30, 34)) < 1e-4  # float32 planes


@pytest.mark.cuda
@pytest.mark.emulator
def test_the_estimate_for_polishing_is_within_a_tenth_of_the_peak(held):
    frames = np.stack([waves(motion((24, 60), k / 2), (24, 60)) for k in range(4)])
    polisher = Polisher("rigid", None, "gpu")
    polisher.refine(
        [PolishTask(*pair, np.eye(3), 3) for pair in pairwise(map(polisher.prepare, frames))]
    )
    estimate = cuda_polishing.memory_needed(frames.shape[1:], frames.dtype, 3)
    assert 1 <= estimate / (max(held) - held[0]) < 1.1


@pytest.mark.cuda
@pytest.mark.emulator
def test_the_estimate_for_matching_covers_the_peak(held):
    sets = [each for k in (1, 2) for each in noisy_sets(np.eye(3), 70 - k, k)]
    cuda_matching.match_places(list(pairwise(sets)), 0.8)
    assert 1 <= cuda_matching.memory_needed(3, 70) / (max(held) - held[0]) < 2


@pytest.mark.cuda
def test_each_pair_of_a_batch_is_polished_as_on_the_cpu_and_as_alone():
    shape = (28, 30)
    noise = np.random.default_rng(2).normal(size=(2, *shape))
    truth = motion(shape, 2, (0.8, -0.5), 1.01)
    scene, moved = waves(np.eye(3), shape), waves(truth, shape)
    stripes, start = (
        np.sin(np.indices(shape).sum(axis=0) / 3),
        truth @ motion(shape, shift=(0.5, 0.3)),
    )
    cases = [
        (scene + 400 * noise[0], moved + 400 * noise[1], start, 3),  # It needs long strides.
        (*[stripes + 1e-3 * noise[0]] * 2, np.eye(3), 3),
        (scene, moved, start, 0.2),
        (scene, moved[:-2], start, 3),
        (scene, 0 * moved, start, 3),
        (scene[:9], moved, start, 3),
        (*noise, np.eye(3), 9),  # It settles, on nothing.
        (moved, 5 * scene, np.linalg.inv(start), 3),
    ]

    def refined(device, batch):
        polisher = Polisher("similarity", None, device)
        tasks = [
            PolishTask(polisher.prepare(a), polisher.prepare(b), *rest) for a, b, *rest in batch
        ]
        return polisher.refine(tasks)

    found = refined("gpu", cases)
    assert [k for k, matrix in enumerate(found) if matrix is not None] == [0, 3, 7]
    for ours, theirs in zip(found, refined("cpu", cases), strict=True):
        assert ours is theirs or corner_error(ours, theirs, shape) < 1e-4  # float32 planes
    assert refined("gpu", cases[-1:])[0].tobytes() == found[-1].tobytes()


@pytest.mark.cuda
def test_beads_in_a_batch_fall_back_on_their_pattern():
    shape, random = (96, 96), np.random.default_rng(0)
    truth, none = motion(shape, 20, (2.4, -1.3)), np.zeros(0, KEYPOINT)
    fields = [view(none, "gpu", beads(m, shape, 9, 1.0, random)) for m in (np.eye(3), truth)]
    textured, spotted = Aligner(device="gpu").register_batch([drifting("gpu", 2), fields])
    assert textured.inliers == 52
    assert spotted.status == AlignStatus.OK
    assert corner_error(spotted.matrix, truth, shape) < 0.1
