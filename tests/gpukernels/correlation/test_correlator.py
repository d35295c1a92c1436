"""Pairs of frames with known motion, and pairs that must not pass."""

import tracemalloc

import numpy as np
import pytest
from scipy import ndimage

from gpukernels.correlation import Correlator
from gpukernels.correlation.correlator import correlator_memory
from gpukernels.sift import Aligner, AlignStatus
from tests.gpukernels.correlation.scenes import errors, jitter, photons, seen, texture
from tests.gpukernels.sift.scenes import beads, motion, portrait

SHAPE = (100, 141)
SCENE = 2000 + 300 * texture((220, 260))
TRUTH = np.array([np.eye(3), motion(SHAPE, 4, (21.3, -12.6))])
PAIR = photons(seen(SCENE, TRUTH, SHAPE))


def link(pair, *arguments, **options):
    correlator = Correlator(pair.shape[1:], *arguments, **{"device": "cpu", **options})
    return correlator.register(pair[:1], pair[1:])[0]


def error(found, truth, shape=SHAPE):
    assert found["status"] == AlignStatus.OK
    return errors([found["matrix"]], [truth], shape)[0]


@pytest.mark.parametrize(
    ("model", "degrees", "more"),
    [
        ("translation", 0, np.zeros((3, 3))),
        ("rigid", -4, np.zeros((3, 3))),
        ("similarity", 3, np.diag([0.05, 0.05, 0])),
        ("affine", 3, [[0.04, 0.02, 0], [0, -0.03, 0], [0, 0, 0]]),
        ("homography", 2, [[0.02, 0, 0], [0.01, 0, 0], [2e-4, -1e-4, 0]]),
    ],
)
def test_every_model_is_found_on_a_photograph(model, degrees, more):
    shape = (200, 280)
    truth = motion(shape, degrees, (-17.4, 9.7)) + more
    pair = photons(100 * seen(portrait(), [np.eye(3), truth], shape))
    found = link(pair, model, method="intensity")
    assert error(found, truth, shape) < 0.02
    if model == "rigid":
        np.testing.assert_allclose(np.linalg.det(found["matrix"]), 1, atol=1e-12)


def spoilt(kind):
    random, pair = np.random.default_rng(0), PAIR.astype(float)
    y, x = np.indices(SHAPE)
    if kind == "holes":
        pair[random.random(pair.shape) < 0.05], pair[:, :15], pair[1, :, -9:] = (
            np.nan,
            np.nan,
            np.inf,
        )
    elif kind == "sensor":
        pair += random.normal(0, 60, SHAPE[1])
        pair[:, random.random(SHAPE) < 0.01] = 65535
    elif kind == "vignetted":
        pair *= np.exp(-((x - 70) ** 2 + (y - 50) ** 2) / 6000) * [[[1]], [[0.1]]]
    elif kind == "bar":
        pair[:, 85:90, 20:50] = 6000
    elif kind == "tiny":
        pair *= 1e-20
    elif kind == "pedestal":
        pair = (pair + 1e12).astype(">i8")
    elif kind == "RGB":
        pair = np.stack([PAIR // 16] * 3, axis=-1).astype(np.uint8)
    return pair


@pytest.mark.parametrize("kind", ["holes", "sensor", "vignetted", "bar", "tiny", "pedestal", "RGB"])
def test_what_cameras_do_to_frames_changes_little(kind):
    assert error(link(spoilt(kind), method="intensity"), TRUTH[1]) < 0.06


def test_noiseless_beads_on_a_flat_ground_are_found_exactly():
    truth = jitter(SHAPE, 2)
    pair = np.array([beads(m, SHAPE, 8, 1.2, np.random.default_rng(0), noise=0) for m in truth])
    assert error(link(pair, method="intensity"), truth[1]) < 0.005


class Counting(Aligner):
    n_views = 0

    def views(self, frames):
        self.n_views += len(frames)
        return super().views(frames)


def test_keypoints_are_sought_only_where_the_correlation_is_not_clear():
    truth = np.array([*TRUTH, motion(SHAPE, 130, (2, 3))])
    frames, aligner = photons(seen(SCENE, truth, SHAPE)), Counting(device="cpu")
    links = Correlator(SHAPE, aligner=aligner, device="cpu").register(frames[:1], frames[1:])
    assert errors(links["matrix"], truth[1:], SHAPE).max() < 0.03
    assert (aligner.n_views, (links["inliers"] > 0).tolist()) == (2, [False, True])
    turned = frames[::2]
    assert link(turned, method="intensity")["status"] == AlignStatus.NO_MATCH
    assert error(link(turned, method="intensity", max_rotation=180), truth[2]) < 0.03
    assert link(turned, max_rotation=90)["status"] == AlignStatus.NO_MATCH


def test_a_bound_on_the_shift_holds_and_tells_repeats_apart():
    assert link(PAIR, max_shift=10)["status"] == AlignStatus.NO_MATCH
    truth = motion(SHAPE, shift=(3.3, 1.2))
    repeating = 2000 + 300 * np.tile(texture((220, 26)), 10)
    pair = photons(seen(repeating, [np.eye(3), truth], SHAPE))
    assert link(pair, "translation", method="intensity")["status"] == AlignStatus.AMBIGUOUS
    assert error(link(pair, "translation", max_shift=10), truth) < 0.02


@pytest.mark.parametrize("model", ["rigid", "homography"])
def test_strangers_and_blanks_are_flagged(model):
    frames = np.array([np.full(SHAPE, 7), *(texture(SHAPE, 1 + k / 2, k) for k in range(1, 7))])
    links = Correlator(SHAPE, model, method="intensity", device="cpu").register(PAIR[:1], frames)
    assert links["status"].tolist() == [1] + [3] * 6
    assert links["score"].max() < 6 < link(PAIR)["score"]


def test_a_few_beads_that_coincide_by_chance_do_not_pass():
    fields = np.zeros((17, 128, 128))
    for field, random in zip(fields, map(np.random.default_rng, range(17)), strict=True):
        field[tuple(random.integers(0, 128, (2, 11)))] = 28_000
    frames = photons(100 + ndimage.gaussian_filter(fields, (0, 1.5, 1.5)))
    links = Correlator((128, 128), "affine", method="intensity").register(frames[:-1], frames[1:])
    assert (links["score"] > 6).any()
    assert links["status"].all()


def test_noise_on_a_broad_peak_is_no_rival():
    y, x = np.indices(SCENE.shape)
    spot = 100 + 2000 * np.exp(-((x - 130) ** 2 + (y - 110) ** 2) / 50)
    truth = jitter(SHAPE, 5, degrees=0)
    frames = photons(seen(spot, truth, SHAPE))
    links = Correlator(SHAPE, "translation", method="intensity").register(frames[:1], frames)
    assert not links["status"].any()
    assert errors(links["matrix"], truth, SHAPE).max() < 0.2


def test_what_fixes_the_motion_one_way_only_does_not_pass():
    y, x = np.indices(SCENE.shape)
    for scene in (np.tanh((x - 0.6 * y - 60) / 2), np.sin(x / 3) * np.sin(y / 3)):
        pair = photons(seen(1000 + 500 * scene, jitter(SHAPE, 2, degrees=0), SHAPE))
        assert link(pair, method="intensity")["status"] in (3, 4)


@pytest.mark.parametrize("method", ["features", "intensity"])
def test_small_frames_align_and_minute_ones_are_flagged(method):
    truth = jitter((32, 32), 2, pixels=2)
    pair = photons(seen(2000 + 300 * texture((60, 60), 1.5), truth, (32, 32)))
    assert error(link(pair, method=method), truth[1], (32, 32)) < 0.2
    for rows, cols in (5, 5), (1, 30):
        assert link(pair[:, :rows, :cols], method=method)["status"] != 0


def test_a_bend_is_found_and_an_empty_part_follows_its_neighbours():
    y, x = np.indices(SHAPE, float)
    scene = SCENE.copy()
    scene[95:125, 110:150] = 2000

    def wave(rows):
        return 1.5 * np.sin(rows / 30)

    pair = photons([ndimage.map_coordinates(scene, [y + 60, x + 60 - k * wave(y)]) for k in (0, 1)])
    found = link(pair, "translation", patch=32)
    shifts = found["field"] + found["matrix"][:2, 2]
    assert shifts.shape == (8, 10, 2)
    assert abs(shifts[1:6, 1:8, 0] - wave(16 * np.arange(1, 6))[:, None]).max() < 0.15
    assert abs(shifts[1:6, 1:8, 1]).max() < 0.15


def test_no_bit_depends_on_the_batch_or_the_threads():
    frames = photons(seen(SCENE, jitter(SHAPE, 4), SHAPE))
    one, many = (Correlator(SHAPE, patch=64, device="cpu", threads=n) for n in (1, 3))
    singly = np.concatenate([one.register(frames[:1], frame[None]) for frame in frames])
    assert many.register(frames[:1], frames).tobytes() == singly.tobytes()
    assert many.register(frames[[0] * 4], frames).tobytes() == singly.tobytes()


def test_the_estimate_covers_what_a_chain_allocates():
    frames = np.array([texture((400, 420), 1, seed) for seed in (0, 0, 1)])
    correlator = Correlator((400, 420), method="intensity", patch=64, device="cpu", threads=1)
    correlator.register(frames[:1], frames[1:2])  # Compiling allocates too.
    tracemalloc.start()
    try:
        batch = correlator.prepare(frames)
        correlator.register(batch.take([2, 0, 1]), batch)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    estimate = correlator_memory(correlator.geometry, 3, 1)
    assert estimate / 2 < peak <= estimate


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": "phase"}, "auto, features, intensity"),
        ({"patch": 4}, "16 or more"),
        ({"max_shift": -1}, "max_shift"),
        ({"max_rotation": 200}, "from 0 to 180"),
        ({"mask": np.ones((3, 3))}, "mask must have"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        Correlator(SHAPE, **options)


def test_frames_that_do_not_suit_are_refused():
    correlator = Correlator(SHAPE, device="cpu")
    with pytest.raises(ValueError, match=r"\(100, 141\) pixels"):
        correlator.register(PAIR[:1], PAIR[:, 1:])
    with pytest.raises(ValueError, match="one for each of the 3"):
        correlator.register(PAIR, PAIR[[0, 1, 1]])


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.cuda)])
def test_a_coarser_start_fits_a_smooth_sample_in_noise_better(device):
    shape = (96, 96)
    truth = jitter(shape, 4, pixels=2, degrees=0)
    frames = seen(texture((128, 128), 8), truth, shape)
    frames += np.random.default_rng(0).normal(0, 1.5, frames.shape)
    correlator = Correlator(shape, device=device)

    def error():
        pair = correlator.prepare(frames[:1]), correlator.prepare(frames[1:])
        return errors(correlator.refine(*pair, truth[1:])["matrix"], truth[1:], shape).mean()

    usual = error()
    correlator.start_coarser()
    assert error() < usual / 2
