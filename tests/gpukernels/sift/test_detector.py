"""What the detector finds, on both back ends, against plain formulas and OpenCV."""

from functools import cache

import numpy as np
import pytest
from scipy.spatial import KDTree

from gpukernels.sift import KEYPOINT, SiftPlan, from_opencv, match, transform_points
from tests.gpukernels.sift import reference
from tests.gpukernels.sift.reference import assert_alike
from tests.gpukernels.sift.scenes import photograph, portrait, texture, with_hot_pixels

SMALL = texture((37, 45))
one_order = pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.cuda)])


def detect(image, device="cpu", mask=None, **options):
    with SiftPlan(image.shape, image.dtype, device=device, **options) as plan:
        return plan.keypoints(image, mask)


def detect_small(image, device="cpu", **options):
    return detect(image, device, upsample=False, **options)


@cache
def crop_and_answer(upsample):
    """Doubled, it has nine tiles, partial ones included, and so takes both blurring kernels."""
    image = portrait()[170:211, 200:267] if upsample else portrait()[150:225, 190:291]
    return image.astype(np.uint8), reference.keypoints(image.astype(np.uint8), upsample, upsample)


@pytest.mark.parametrize("upsample", [False, True])
def test_keypoints_are_those_of_the_plain_formulas(device, upsample):
    image, expected = crop_and_answer(upsample)
    found = detect(image, device, upsample=upsample, root_sift=upsample)
    assert found.dtype == KEYPOINT
    assert_alike(found, expected)


@pytest.mark.cuda
def test_cuda_finds_the_cpus_keypoints():
    image = with_hot_pixels(200.0 * texture((110, 100)), count=5)
    expected = detect_small(image)
    assert len(expected) > 100
    for block in (None, 32):  # One warp numbers these keypoints in several rounds.
        assert_alike(detect_small(image, "gpu", max_block_size=block), expected)


def test_opencvs_keypoints_are_found():
    import cv2

    # OpenCV mirrors the borders differently, so a few keypoints there move.
    image = photograph("gravel")[:256, :256].astype(np.uint8)
    sift = cv2.SIFT_create(enable_precise_upscale=True)
    theirs, ours = from_opencv(*sift.detectAndCompute(image, None)), detect(image)

    def places(points):
        turn = 0.1 * np.exp(1j * points["angle"])
        return np.column_stack([points["x"], points["y"], points["scale"], turn.real, turn.imag])

    assert np.mean(KDTree(places(ours)[:, :3]).query(places(theirs)[:, :3])[0] < 0.05) > 0.98
    gaps, twins = KDTree(places(ours)).query(places(theirs))
    assert np.mean(gaps < 0.05) > 0.93
    assert len(ours) < 1.15 * len(theirs)
    # OpenCV centres its window on the nearest pixel.
    assert np.median(np.linalg.norm(ours["desc"][twins] - 1.0 * theirs["desc"], axis=1)) < 35


def test_real_pairs_match_at_least_as_well_as_with_opencv(sample_data):
    """OpenCV 5.1's defaults give 7,576 correct of 8,366; benchmarks/sift_quality.py measures it."""
    from PIL import Image

    correct = accepted = 0
    for scene in ("boat", "leuven"):
        images = (
            np.array(Image.open(sample_data(f"sift/{scene}/img{n}.png"))) for n in range(1, 5)
        )
        first, *others = (detect(image, root_sift=True) for image in images)
        for n, points in enumerate(others, start=2):
            ours, theirs = match(first, points, device="cpu").pairs.T
            x, y = transform_points(
                np.loadtxt(sample_data(f"sift/{scene}/H1to{n}.txt")), first[ours]
            ).T
            correct += np.sum(np.hypot(x - points["x"][theirs], y - points["y"][theirs]) < 3)
            accepted += len(ours)
    assert correct >= 7576
    assert correct / accepted >= 7576 / 8366


@one_order
@pytest.mark.parametrize("centre", [(20.3, 17.8), (20.5, 17.5)], ids=["anywhere", "between pixels"])
def test_a_blob_gives_its_centre_and_size(where, centre):
    y, x = np.mgrid[:36, :42]
    found = detect_small(
        np.exp(-((x - centre[0]) ** 2 + (y - centre[1]) ** 2) / (2 * 2.6**2)), where
    )
    assert len(found)
    np.testing.assert_allclose(found["x"], centre[0], atol=0.06)
    np.testing.assert_allclose(found["y"], centre[1], atol=0.06)
    # A difference of Gaussians is named after the finer of its two.
    np.testing.assert_allclose(found["scale"], np.sqrt(2.6**2 - 0.25) / 2 ** (1 / 6), rtol=0.03)


def test_twenty_runs_give_the_same_bytes_with_any_threads():
    image = texture((400, 330), sigma=3)
    plans = [SiftPlan(image.shape, image.dtype, device="cpu", threads=n) for n in (1, 3)]
    first = plans[0].keypoints(image)
    assert len(first) > 1000
    plans[1].keypoints(texture(image.shape, seed=1))
    assert all(plans[run % 2].keypoints(image).tobytes() == first.tobytes() for run in range(20))


@pytest.mark.cuda
def test_twenty_cuda_runs_give_the_same_bytes_in_any_order_and_block_size(monkeypatch):
    options = {"device": "gpu", "upsample": False}
    plans = [
        SiftPlan(SMALL.shape, SMALL.dtype, max_block_size=n, **options) for n in (32, 100, None)
    ]
    assert [max(plan.block_sizes) for plan in plans] == [32, 96, 256]
    runs = set()
    for run in range(20):
        monkeypatch.setenv("GPU_EMULATOR_ORDER", ["", "descending"][run % 2])
        runs.add(plans[min(run // 8, 2)].keypoints(SMALL).tobytes())
    assert len(runs) == 1
    assert len(runs.pop()) > 5 * KEYPOINT.itemsize


@one_order
def test_equal_responses_keep_a_fixed_order(where):
    image = np.zeros((64, 64), np.uint8)
    for row, col in np.ndindex(2, 2):
        image[14 + 32 * row :, 13 + 32 * col :][:5, :7] = 200
    found = detect_small(image, where)
    places = np.column_stack([found["y"], found["x"]])[found["response"] == found["response"][0]]
    assert len(np.unique(places, axis=0)) > 1
    assert places.tolist() == sorted(places.tolist())


@one_order
def test_a_full_buffer_loses_nothing(where):
    expected = detect_small(SMALL, where)
    n_extrema = len(np.unique(expected["response"]))
    assert 1 < n_extrema < len(expected)
    for capacity in (1, n_extrema):  # too few for the extrema, and then for their several angles
        assert detect_small(SMALL, where, capacity=capacity).tobytes() == expected.tobytes()


@one_order
def test_max_keypoints_keeps_the_strongest(where):
    everything = detect_small(SMALL, where)
    assert (np.diff(everything["response"]) <= 0).all()
    for most in (1, len(everything) - 1, 2**40):
        assert (
            detect_small(SMALL, where, max_keypoints=most).tobytes() == everything[:most].tobytes()
        )


@one_order
def test_a_mask_filters_by_rounded_position_before_the_strongest_are_chosen(where):
    everything = detect_small(SMALL, where)
    mask = 0.25 * np.random.default_rng(1).integers(2, size=SMALL.shape)
    kept = everything[
        mask[np.rint(everything["y"]).astype(int), np.rint(everything["x"]).astype(int)] > 0
    ]
    assert 2 < len(kept) < len(everything)
    assert detect_small(SMALL, where, mask=mask).tobytes() == kept.tobytes()
    assert detect_small(SMALL, where, mask=mask, max_keypoints=2).tobytes() == kept[:2].tobytes()


@one_order
def test_a_batch_equals_its_frames_one_by_one(where):
    frames = np.stack([SMALL, 0 * SMALL, SMALL[::-1] // 2, SMALL[:, ::-1]]).astype(np.uint16)
    options = {"device": where, "upsample": False, "max_block_size": 64}
    plan = SiftPlan(SMALL.shape, frames.dtype, batch_size=3, capacity=2, **options)
    found = plan.keypoints_batch(frames)
    assert [len(points) > 0 for points in found] == [True, False, True, True]
    assert [points.tobytes() for points in found] == [
        detect(f, **options).tobytes() for f in frames
    ]
    assert plan.keypoints_batch(frames[:0]) == []


def as_grey_levels(image):
    """The documented mapping, by sorting."""
    values = image @ [0.299, 0.587, 0.114] if image.ndim == 3 else image.astype(float)
    ordered = np.sort(values[np.isfinite(values)])
    rank = int(np.ceil((len(ordered) - 1) / 1000))
    rank *= ordered[rank] < ordered[-1 - rank]
    return (
        255
        * (values.clip(ordered[rank], ordered[-1 - rank]) - ordered[rank])
        / (ordered[-1 - rank] - ordered[rank])
    )


@one_order
@pytest.mark.parametrize(
    ("dtype", "gain", "offset"),
    [
        *(("i1", 1, -128), (">u2", 200, 0), ("i2", 90, -20_000), ("u4", 1, 4e9), ("i4", 7, -900)),
        *(("u8", 2**40, 2**63), ("i8", 1, -(2**50)), ("f2", 1e-6, -1e-4), ("f4", 1e30, -1e32)),
        ("f8", 1e-200, 0),
    ],
)
def test_any_dtype_spans_its_percentiles(where, dtype, gain, offset):
    image = (SMALL.astype(float) * gain + offset).astype(dtype)
    image[0, 0] = (np.finfo if image.dtype.kind == "f" else np.iinfo)(image.dtype).max
    expected = detect_small(as_grey_levels(image), value_range=(0, 255))
    assert_alike(detect_small(image, where, max_block_size=32), expected)


@one_order
def test_colour_becomes_grey(where):
    colour = np.stack([texture(SMALL.shape, seed) for seed in range(4)], axis=2)
    expected = detect_small(colour[..., :3] @ [0.299, 0.587, 0.114], value_range=(0, 255))
    assert_alike(detect_small(colour, where), expected)
    deep = colour[..., :3].astype(np.uint16) * 9
    expected = detect_small(as_grey_levels(deep), value_range=(0, 255))
    assert_alike(detect_small(deep, where, max_block_size=32), expected)
    assert_alike(detect_small(SMALL[..., None], where), detect_small(SMALL))


@one_order
def test_equal_percentiles_give_way_to_the_extremes(where):
    image = np.full((72, 128), -3, np.int16)
    image[30:33, 50:53] = 4  # Nine pixels are under a thousandth.
    options = {"upsample": True, "max_keypoints": 4, "max_block_size": 32}
    found, expected = detect(image, where, **options), detect(image, value_range=(-3, 4), **options)
    assert len(found) == len(expected) > 0
    np.testing.assert_allclose(found["response"], expected["response"], atol=1e-5)


@one_order
def test_a_percentile_of_exactly_whole_rank(where):
    image = texture((29, 69)).astype(np.int16)  # 2,001 pixels, so 0.1% is rank 2
    image[0, :3], image[-1, :3] = (-300, -200, -100), (600, 500, 400)
    expected = detect_small(image, value_range=(-100, 400), contrast_threshold=0.02)
    assert_alike(detect_small(image, where, contrast_threshold=0.02, max_block_size=32), expected)


def test_percentiles_are_exact_across_strips_of_rows():
    from gpukernels.sift.contrast import percentile_range

    values = np.random.default_rng(0).normal(size=(500, 301)) + np.c_[:500] / 100
    values[:150] = np.nan
    ordered = np.sort(values[150:].ravel())
    assert percentile_range(values) == (ordered[106], ordered[-107])


@one_order
def test_non_finite_pixels_are_filled_and_get_no_keypoint(where):
    image = SMALL.astype(np.float32)
    clean = detect_small(image, value_range=(0, 255))
    spoilt = round(clean["y"][0]), round(clean["x"][0])
    image[spoilt], image[0, 0], image[-3:, -3:] = np.nan, -np.inf, np.inf
    filled = np.where(np.isfinite(image), image, 127.5)
    for y, x in np.argwhere(~np.isfinite(image)):
        around = image[max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2]
        if np.isfinite(around).any():
            filled[y, x] = around[np.isfinite(around)].mean()
    expected = detect_small(filled, mask=np.isfinite(image), value_range=(0, 255))
    assert len(expected) < len(detect_small(filled, value_range=(0, 255)))
    assert_alike(detect_small(image, where, value_range=(0, 255)), expected)


@one_order
@pytest.mark.parametrize(
    "image",
    [
        np.full((20, 30), 7, np.uint16),
        np.full((13, 13), np.nan, np.float32),
        SMALL[:12],
        SMALL[:1, :1],
    ],
    ids=["blank", "all NaN", "narrow", "one pixel"],
)
def test_blank_and_tiny_frames_give_nothing(where, image):
    found = detect_small(image, where)
    assert (found.dtype, found.shape) == (KEYPOINT, (0,))


@one_order
def test_a_range_too_narrow_for_float32_gives_black_and_white(where):
    image = (SMALL > 128).astype(np.uint16)
    expected = detect_small(image, value_range=(0, 1))
    assert_alike(detect_small(image, where, value_range=(0, 1e-300)), expected)
