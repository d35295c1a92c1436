"""The plan's memory, refusals, device arrays and conversions."""

import tracemalloc
from itertools import pairwise

import numpy as np
import pytest

from gpukernels.device import GpuMemoryError
from gpukernels.device.arrays import is_device_array
from gpukernels.sift import (
    Aligner,
    DeviceKeypoints,
    SiftPlan,
    from_opencv,
    from_silx,
    match,
    to_opencv,
    to_silx,
)
from gpukernels.sift.plan import checked_settings, keypoint_bytes, memory_needed
from gpukernels.sift.registration import aligner_memory
from tests.gpukernels.sift.scenes import beads, motion, photograph, texture

IMAGE = texture((37, 45))
STAGES = {"contrast", "pyramid", "extrema", "sorting", "orientation", "descriptors"}


def small_plan(device, **options):
    return SiftPlan(IMAGE.shape, IMAGE.dtype, device=device, **{"upsample": False, **options})


@pytest.mark.parametrize(("side", "n_octaves"), [(12, 0), (13, 1), (512, 6), (2048, 8)])
def test_octaves_halve_while_the_short_side_exceeds_twelve(side, n_octaves):
    plan = SiftPlan((side, side + 1), "u1", upsample=False, device="cpu")
    assert plan.octave_shapes == tuple((side >> k, (side + 1) >> k) for k in range(n_octaves))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [("u1", {}), ("u2", {"upsample": False, "threads": 2}), ("f8", {"upsample": False})],
)
def test_the_cpu_estimate_is_within_a_fifth_above_the_peak(dtype, options):
    image = photograph("gravel").astype(dtype)
    small_plan("cpu", upsample=True).keypoints(IMAGE)  # Compiling allocates too.
    tracemalloc.start()
    try:
        plan = SiftPlan(image.shape, dtype, device="cpu", **options)
        estimate = plan.memory.total
        assert tracemalloc.get_traced_memory()[1] < estimate / 100
        plan.keypoints(image)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 1.0 <= estimate / peak <= 1.2


@pytest.mark.parametrize("most", [None, 50])
def test_the_keypoints_of_gravel_fill_over_half_of_their_estimate(most):
    image = photograph("gravel")[:200, :200]
    found = SiftPlan(image.shape, image.dtype, device="cpu", max_keypoints=most).keypoints(image)
    estimate = keypoint_bytes(checked_settings(image.shape, image.dtype, max_keypoints=most))
    assert 1 <= estimate / found.nbytes < 2


def test_the_aligners_estimate_covers_the_search_for_spots_and_the_polish():
    shape, random = (700, 700), np.random.default_rng(0)
    frames = np.stack([beads(motion(shape, turn), shape, 12, 1.5, random) for turn in (0, 20)])
    with Aligner(polish=True, upsample=False, device="cpu", threads=1) as aligner:
        aligner.register(*aligner.views(frames))  # This compiles, and allocates the plan's buffers.
        views = aligner.views(frames)
        tracemalloc.start()
        try:
            assert aligner.register(*views).polished
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    host, _ = aligner_memory(checked_settings(shape, frames.dtype, upsample=False))
    # Beads have next to no keypoints to match.
    assert 1 <= (host["spots"] + host["polishing"]) / peak < 2.5


@pytest.mark.cuda
@pytest.mark.emulator
def test_the_aligners_gpu_estimate_covers_the_peak(held):
    scene, options = texture((62, 66), sigma=2.5), {"upsample": False, "batch_size": 2}
    frames = np.stack([scene[k : k + 58, k : k + 61] for k in (4, 2, 0)])
    with Aligner("affine", polish=True, device="gpu", **options) as aligner:
        found = aligner.register_batch(pairwise(aligner.views(frames)))
        assert all(each.polished for each in found)
    settings = checked_settings(frames.shape[1:], frames.dtype, **options)
    estimate = memory_needed(settings, "gpu", 1).total + sum(aligner_memory(settings)[1].values())
    assert 1 <= estimate / (max(held) - held[0]) < 1.3


@pytest.mark.cuda
@pytest.mark.emulator
def test_the_gpu_estimate_is_within_a_fifth_above_the_peak(held):
    from gpu_emulator import memory

    frames = np.stack([IMAGE, IMAGE]).astype(np.uint16)
    plan = SiftPlan(IMAGE.shape, "u2", device="gpu", upsample=False, batch_size=2)
    del held[1:]
    held[0] = memory.bytes_used[0]
    plan.keypoints_batch(frames, IMAGE)
    assert 1.0 <= plan.memory.total / (max(held) - held[0]) <= 1.2
    n_allocations = len(held)
    plan.keypoints_batch(frames)
    assert len(held) == n_allocations
    plan.close()
    assert memory.bytes_used[0] <= held[0]


def test_an_image_that_cannot_fit_is_refused_with_the_bytes(device):
    with pytest.raises(
        MemoryError, match=r"needs [\d,]{17,} bytes .* [\d,]+ are free; use upsample"
    ):
        SiftPlan((900_000, 900_000), "u2", device=device)
    needed = small_plan(device).memory.total
    small_plan(device, memory_limit=needed)
    with pytest.raises(MemoryError, match=f"needs {needed:,} bytes .* {needed - 1:,} are free"):
        small_plan(device, memory_limit=needed - 1)


@pytest.mark.cuda
def test_growing_past_the_limit_is_refused_and_leaves_the_plan_usable():
    plan = small_plan("gpu", capacity=1, memory_limit=small_plan("gpu", capacity=1).memory.total)
    with pytest.raises(GpuMemoryError, match="memory_limit"):
        plan.keypoints(IMAGE)
    assert len(plan.keypoints(0 * IMAGE)) == 0


@pytest.mark.parametrize(
    "bad",
    [
        *({"shape": shape} for shape in [(9,), (9, 0), (9, 9, 2), (9.5, 9), 9, (9, 2**21)]),
        *({"dtype": dtype} for dtype in ["c8", "U1", object]),
        *({"value_range": pair} for pair in [(1, 1), (0, np.inf), (np.nan, 1), 5]),
        *({name: 0} for name in ["max_keypoints", "batch_size", "capacity", "threads"]),
        *({name: np.nan} for name in ["contrast_threshold", "edge_threshold"]),
        {"batch_size": 70_000},
        {"max_block_size": 31},
        {"device": "tpu"},
    ],
    ids=str,
)
def test_bad_parameters_are_refused(bad):
    with pytest.raises(ValueError, match=r"must|may"):
        SiftPlan(**{"shape": (40, 40), "dtype": "u1", "device": "cpu", **bad})


def test_images_that_differ_from_the_plan_are_refused(device):
    plan = small_plan(device)
    for call, words in [
        (lambda: plan.keypoints(IMAGE.T), r"\(37, 45\), not \(45, 37\)"),
        (lambda: plan.keypoints(IMAGE.astype("f4")), "uint8, not float32"),
        (lambda: plan.keypoints_batch(IMAGE), "stacks"),
        (lambda: plan.keypoints(IMAGE, IMAGE[1:]), "mask"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


def test_each_stage_is_timed_for_the_latest_call(device):
    plan = small_plan(device, profile=True)
    assert plan.stage_seconds == {}
    plan.keypoints(IMAGE)
    assert all(plan.stage_seconds[stage] > 0 for stage in STAGES)


def test_cupy_in_gives_cupy_out(gpu):
    import cupy

    mask = texture(IMAGE.shape, seed=3) > 100
    plan = small_plan("auto")
    expected = plan.keypoints(IMAGE[::-1], mask)
    with cupy.cuda.Stream(non_blocking=True):
        found = plan.keypoints(cupy.asarray(IMAGE)[::-1], cupy.asarray(mask))
        nothing = plan.keypoints(cupy.asarray(0 * IMAGE))  # It must not overwrite `found`.
        assert isinstance(found, DeviceKeypoints)
        assert found.get().tobytes() == expected.tobytes()
        for name in ("y", "desc"):
            assert is_device_array(found[name])
            np.testing.assert_array_equal(found[1:][name].get(), expected[1:][name])
        assert match(found[1:2], found).pairs.get().tolist() == [[0, 1]]
        assert match(nothing, found).pairs.get().shape == (0, 2)
        assert nothing.get().shape == (0,)
    with pytest.raises(TypeError, match="cannot read a CuPy array"):
        small_plan("cpu").keypoints(cupy.asarray(IMAGE))


@pytest.fixture(scope="module")
def portrait():
    image = photograph("astronaut")[:200, 130:330].astype(np.uint8)
    return image, SiftPlan(image.shape, image.dtype, device="cpu").keypoints(image)


def test_opencv_describes_converted_keypoints_as_we_do(portrait):
    import cv2

    image, points = portrait
    keypoints, descriptors = to_opencv(points)
    _, theirs = cv2.SIFT_create(enable_precise_upscale=True).compute(image, keypoints)
    assert np.percentile(np.linalg.norm(theirs - descriptors, axis=1), 90) < 60  # of 512
    back = from_opencv(*to_opencv(points, precise_upscale=False), precise_upscale=False)
    for name in points.dtype.names:
        np.testing.assert_allclose(back[name], points[name], atol=1e-4)
    assert len(from_opencv((), None)) == len(to_opencv(points[:0])[0]) == 0


def test_opencvs_default_offset_is_removed(portrait):
    import cv2

    image, ours = portrait
    theirs = from_opencv(*cv2.SIFT_create().detectAndCompute(image, None), precise_upscale=False)
    first, second = match(ours, theirs, device="cpu").pairs.T
    assert all(abs(np.median(ours[axis][first] - theirs[axis][second])) < 0.02 for axis in "xy")


def test_silx_records_mirror_the_direction_bins(portrait):
    points = portrait[1]
    converted = to_silx(points)
    assert converted.dtype.names == ("x", "y", "scale", "angle", "desc")
    assert abs(converted.angle).max() <= np.pi
    np.testing.assert_array_equal(
        converted.desc[:, [8, 9, 12, 15]], points["desc"][:, [8, 15, 12, 9]]
    )
    for name in converted.dtype.names:
        np.testing.assert_allclose(from_silx(converted)[name], points[name], atol=1e-6)
