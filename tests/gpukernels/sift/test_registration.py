"""Known motion is recovered: by features, by patterns of beads, and with the polish."""

import numpy as np
import pytest

from gpukernels.sift import Aligner, AlignStatus, polish
from tests.gpukernels.sift.scenes import (
    beads,
    corner_error,
    motion,
    moved,
    photograph,
    texture,
    waves,
    with_hot_pixels,
)

SHAPE = (384, 384)


def known_motions(degrees):
    """Twelve pairs of photographs with noise of sigma 2, and the matrix of each."""
    random, pairs = np.random.default_rng(degrees), []
    for name in ("camera", "astronaut", "gravel") * 4:
        truth = motion(SHAPE, random.uniform(-degrees, degrees), random.uniform(-10, 10, 2))
        clean = photograph(name)[64:-64, 64:-64], moved(photograph(name), truth, SHAPE)
        pairs.append((*(image + random.normal(0, 2, SHAPE) for image in clean), truth))
    return pairs


def median_errors(degrees, record):
    """Without and with the polish, from one search for keypoints."""
    plain, polishing = (Aligner(device="cpu", upsample=False, polish=p) for p in (False, True))
    errors = []
    for first, second, truth in known_motions(degrees):
        views = plain.views(np.stack([record(first), record(second)]))
        found = (aligner.register(*views) for aligner in (plain, polishing))
        errors.append([corner_error(each.matrix, truth, SHAPE) for each in found])
    assert np.max(errors) < 0.15
    return np.median(errors, axis=0)


def test_any_rotation_in_16_bit_with_hot_pixels():
    plain, polished = median_errors(180, lambda image: with_hot_pixels(200 + 12 * image))
    assert plain <= 0.03
    assert polished <= 0.005


def test_the_polish_on_clean_pairs():
    _, polished = median_errors(5, lambda image: np.rint(image).clip(0, 255).astype("u1"))
    assert polished <= 0.005


@pytest.mark.parametrize("upsample", [False, True])
@pytest.mark.parametrize("shape", [(256, 256), (255, 290)])
def test_a_half_turn_leaves_no_offset(shape, upsample):
    image = photograph("gravel")[: shape[0], : shape[1]]
    found = Aligner(device="cpu", upsample=upsample).register(image, image[::-1, ::-1])
    assert corner_error(found.matrix, motion(shape, 180), shape) < 0.01


@pytest.mark.parametrize(
    ("count", "sigma", "noise", "tolerance"),
    [
        (7, 1.0, 5, 0.02),
        (12, 1.5, 0, 0.02),
        (40, 0.8, 5, 0.02),
        (15, 4, 30, 0.05),
        (30, 1.5, 150, 0.15),
    ],
)
@pytest.mark.parametrize("degrees", [0, 110])
def test_sparse_identical_beads_align(count, sigma, noise, tolerance, degrees):
    random, truth = np.random.default_rng(0), motion(SHAPE, degrees, (6.4, -9.3))
    images = (beads(matrix, SHAPE, count, sigma, random, noise) for matrix in (np.eye(3), truth))
    found = Aligner(device="cpu", upsample=False).register(*map(with_hot_pixels, images))
    assert found.status == AlignStatus.OK
    assert corner_error(found.matrix, truth, SHAPE) < tolerance


@pytest.fixture(scope="module")
def unrelated():
    random, shape = np.random.default_rng(0), (200, 200)
    scenes = [
        texture(shape, 1),
        texture(shape, 2),
        random.normal(size=shape),
        photograph()[:200, 150:350],
    ]
    scenes += [beads(np.eye(3), shape, count, 1.5, random) for count in (12, 120, 121)]
    aligner = Aligner(device="cpu", upsample=False)
    return [aligner.views(scene[None])[0] for scene in scenes]


@pytest.mark.parametrize("model", ["translation", "rigid", "affine"])
def test_unrelated_images_are_not_registered(unrelated, model):
    aligner, shape = Aligner(model, device="cpu", upsample=False), unrelated[0].image.shape
    for first, second in zip(unrelated, unrelated[1:] + unrelated[:1], strict=True):
        found = aligner.register(first, second)
        assert found.status == AlignStatus.TOO_FEW_INLIERS
        np.testing.assert_array_equal(found.matrix, np.eye(3))
    for blank in (np.zeros(shape), np.full(shape, np.nan)):
        assert aligner.register(unrelated[0], blank).status == AlignStatus.NO_FEATURES
    assert aligner.register(np.eye(3), np.eye(3)).status == AlignStatus.NO_FEATURES


@pytest.mark.parametrize(
    ("model", "degrees", "scale"), [("translation", 0, 1), ("rigid", 30, 1), ("affine", 4, 1.002)]
)
def test_the_polish_ignores_gain_hot_pixels_and_what_is_masked(device, model, degrees, scale):
    shape = (44, 50)
    truth = motion(shape, degrees, (1.3, -0.6), scale)
    reference = with_hot_pixels(waves(np.eye(3), shape), 6)
    image = (1e-6 * waves(truth, shape) + 5e-3).astype(np.float32)
    image[20, 30], image[9, 12:14], image[30, 8] = 1.0, 0.5, np.nan
    mask = np.ones(shape, bool)
    mask[:, 42:], image[:, 43:] = False, image[:, 42:-1].copy()
    start = truth @ motion(shape, shift=(0.6, -0.4))
    found = polish(reference, image, start, model, mask=mask, device=device)
    assert corner_error(found, truth, shape) < 0.01
    if model != "affine":
        np.testing.assert_allclose(found[:2, :2] @ found[:2, :2].T, np.eye(2), atol=1e-12)


def test_the_polish_says_when_it_cannot_settle():
    scene, stripes = waves(np.eye(3), (60, 60)), np.tile(np.sin(np.arange(60) / 2), (60, 1))
    assert polish(stripes, stripes, np.eye(3), device="cpu") is None
    assert polish(scene, 0 * scene, np.eye(3), device="cpu") is None
    assert polish(scene, scene, motion((60, 60), shift=(90, 0)), device="cpu") is None
    assert polish(scene, scene, motion((60, 60), shift=(1, 0)), max_shift=0.5, device="cpu") is None
    with pytest.raises(ValueError, match="not homography"):
        polish(scene, scene, np.eye(3), "homography")


@pytest.mark.cuda
def test_images_on_the_gpu_are_registered_there():
    import cupy

    scene = texture((60, 64), sigma=2.5)
    aligner = Aligner("translation", polish=True, upsample=False)
    found = aligner.register(cupy.asarray(scene)[2:, 3:], cupy.asarray(scene)[:-2, :-3])
    assert found.polished
    np.testing.assert_allclose(found.matrix[:2, 2], (3, 2), atol=0.002)


@pytest.mark.parametrize("reference_noise", [200, 10], ids=["alike", "cleaner reference"])
def test_the_polish_is_not_led_off_by_the_noise_around_faint_beads(reference_noise):
    random, shape = np.random.default_rng(0), (256, 256)
    for degrees in range(4):
        truth = motion(shape, degrees, random.uniform(-9, 9, 2))
        reference = beads(np.eye(3), shape, 12, 1.5, random, reference_noise)
        image = beads(truth, shape, 12, 1.5, random, 200)
        found = polish(reference, image, truth @ motion(shape, shift=(0.3, -0.2)), device="cpu")
        gave_up = found is None and reference_noise < 200
        assert gave_up or corner_error(found, truth, shape) < 0.2


def test_bright_dust_that_stays_put_does_not_overrule_the_features():
    shape, truth = (160, 160), motion((160, 160), 3, (7, -5))
    images = [moved(texture((200, 200), sigma=4.5) / 1.0, m, shape) for m in (np.eye(3), truth)]
    for y, x in np.random.default_rng(0).integers(10, 150, (12, 2)):
        for image in images:
            image[y : y + 2, x : x + 2] += 300
    aligner = Aligner(device="cpu", upsample=False, max_keypoints=60, value_range=(0, 255))
    found = aligner.register(*images)
    assert found.inliers < 50
    assert corner_error(found.matrix, truth, shape) < 0.5
