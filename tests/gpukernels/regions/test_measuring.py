from dataclasses import fields
from fractions import Fraction
from math import fsum

import numpy as np
import pytest
import skimage.measure
from scipy import ndimage

from gpukernels.device.arrays import is_device_array, to_host
from gpukernels.regions import Criteria, GpuFallbackWarning, Session, cuda_labelling, label, measure
from gpukernels.regions.cuda_measuring import Images
from gpukernels.regions.measuring import result_bytes, scratch_bytes
from tests.gpukernels.regions.peaks import emulated_gpu_peak, host_peak

DTYPES = ["?", "u1", "i1", "u2", ">i2", "u4", "i4", "u8", "i8", "f2", "f4", ">f8", "g"]
# Numba compiles for each type, so it gets bytes, wide integers and floats that are converted.
ON_THE_CPU = ("?", "i8", "f2")


def chosen(values, shape, seed=0, dtype=None):
    values = np.array(values, dtype)
    return values[np.random.default_rng(seed).integers(len(values), size=shape)]


def regions_of(classes, connectivity=4, min_area=1):
    """scikit-image's labels of an image of whole numbers, without the small regions."""
    labels = skimage.measure.label(classes, connectivity=connectivity // 4)
    is_kept = np.bincount(labels.ravel()) >= min_area
    is_kept[0] = False
    return (is_kept.cumsum() * is_kept)[labels]


def assert_regions(index, labels):
    boxes = [(x.start, y.start, x.stop, y.stop) for y, x in ndimage.find_objects(labels)]
    np.testing.assert_array_equal(to_host(index.labels), labels)
    np.testing.assert_array_equal(to_host(index.areas), np.bincount(labels.ravel()))
    np.testing.assert_array_equal(to_host(index.boxes), [(0, 0, 0, 0), *boxes])
    from_runs = np.zeros_like(labels)
    for region in range(1, index.count + 1):
        for y, x0, x1 in index.runs_of(region):
            from_runs[y, x0:x1] += region
    np.testing.assert_array_equal(from_runs, labels)


def assert_measures(index, labels, values):
    assert_regions(index, labels)
    numbers = range(1, labels.max() + 1)
    centres = ndimage.center_of_mass(labels > 0, labels, numbers)
    np.testing.assert_array_equal(to_host(index.centroids)[:, ::-1], [(0, 0), *centres])
    add = fsum if values.dtype.kind == "f" else sum
    exact = np.array([0, *(add(values[labels == n].tolist()) for n in numbers)], float)
    # Three parts are put together, so a sum that no float64 holds may be off by its last bit.
    np.testing.assert_array_max_ulp(to_host(index.intensities), exact, 1)


def assert_same_bits(ours, theirs):
    for field in fields(ours):
        one, other = (to_host(getattr(index, field.name)) for index in (ours, theirs))
        assert one.tobytes() == other.tobytes(), field.name


@pytest.mark.parametrize(("cols", "min_area"), [(1, 1), (32, 3), (67, 1)])
def test_masks_joined_at_corners_equal_scipys(device, cols, min_area):
    masks = chosen([True, False, False], (2, 7, cols), seed=cols)
    stack = label(masks, connectivity=8, min_area=min_area, device=device)
    for index, mask in zip(stack, masks, strict=True):
        labels = ndimage.label(mask, np.ones((3, 3)))[0]
        assert_regions(index, regions_of(labels, 8, min_area))


@pytest.mark.parametrize("connectivity", [4, 8])
@pytest.mark.parametrize(("cols", "min_area"), [(2, 1), (64, 3), (131, 1)])
def test_values_kept_apart_equal_skimages(device, connectivity, cols, min_area):
    images = chosen([0, 1, 1, 2, 2, 200], (2, 5, cols), seed=cols, dtype="u1")
    criteria = Criteria(by_value=True, connectivity=connectivity, min_area=min_area)
    for index, image in zip(measure(images, criteria, device=device), images, strict=True):
        assert_measures(index, regions_of(image, connectivity, min_area), image)


def test_values_cross_at_a_corner_on_the_seam_between_words(device):
    image = np.zeros((2, 1100), "u1")
    for x in (32, 64, 1024):
        image[:, x - 1 : x + 1] = [[1, 2], [2, 1]]
    image[:, 100:1000] = 3
    index = measure(image, Criteria(by_value=True, connectivity=8), device=device)
    assert index.areas[1:].tolist() == [2, 2, 2, 2, 1800, 2, 2]
    assert_measures(index, regions_of(image, 8), image)


@pytest.mark.parametrize(("min_area", "areas"), [(0, [6, 5, 1]), (6, [6]), (7, []), (2**40, [])])
def test_the_least_area_is_kept(device, min_area, areas):
    mask = np.array([[1, 0, 1, 0, 1, 1, 1, 0, 0], [1, 1, 1, 0, 1, 0, 1, 0, 1], [1] + [0] * 8], "u1")
    index = measure(mask, Criteria(min_area=min_area), device=device)
    assert index.areas[1:].tolist() == index.intensities[1:].tolist() == areas
    assert_regions(index, regions_of(mask, 4, min_area))


def extremes(dtype):
    if dtype.kind == "b":
        return [False, True]
    if dtype.kind == "f":
        limits = np.finfo(dtype if dtype.itemsize <= 8 else float)
        return [0.0, -0.0, limits.smallest_subnormal, 1.5, 1.5, limits.max / 64, -3, np.nan, 7]
    limits = np.iinfo(dtype)
    return [0, 1, limits.min, limits.max, limits.max, limits.max - 1, 7]


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        *(pytest.param("gpu", dtype, marks=pytest.mark.cuda) for dtype in DTYPES),
        *(("cpu", dtype) for dtype in ON_THE_CPU),
    ],
)
def test_every_type_to_its_limits(backend, dtype):
    image = chosen(extremes(np.dtype(dtype)), (4, 35), dtype=dtype)
    numbers = (image.astype(float) if image.dtype.kind == "f" else image).astype(object)
    is_data = (image == image) & (image != 7)
    classes = 1 + np.unique(image, return_inverse=True)[1].reshape(image.shape)
    highest = max(numbers[is_data])
    for threshold, invert in (
        (None, False),
        (-(2.0**70), False),
        (0.5, True),
        (highest - 1, False),
    ):
        with np.errstate(invalid="ignore"):
            above = numbers != 0 if threshold is None else numbers > threshold
        mask, by_value = (above != invert) & is_data, threshold == -(2.0**70)
        criteria = Criteria(threshold=threshold, invert=invert, invalid_value=7, by_value=by_value)
        labels = regions_of(classes * mask if by_value else mask)
        assert_measures(measure(image, criteria, device=backend), labels, image)


@pytest.mark.parametrize("threshold", [-np.inf, -0.5, 4, 4.5, 300, np.inf])
def test_integers_are_compared_exactly(threshold):
    image = np.arange(256, dtype="u1")[None]
    index = measure(image, Criteria(threshold=threshold), device="cpu")
    np.testing.assert_array_equal(index.labels, image.astype(float) > threshold)


def test_true_counts_as_one_whatever_its_byte(device):
    mask = np.uint8([[255, 1, 0, 2]]).view(bool)
    assert measure(mask, Criteria(by_value=True), device=device).intensities.tolist() == [0, 2, 1]


@pytest.mark.parametrize(("channels", "by_value"), [(2, True), (3, True), (4, True), (4, False)])
def test_colours(device, channels, by_value):
    opaque = [(90, 0, 0), (0, 90, 0), (0, 0, 0), (255, 255, 255), (200, 77, 200), (77, 200, 200)]
    rgba = np.uint8([*((*rgb, 255) for rgb in opaque), (90, 0, 0, 101), (1, 2, 3, 0), (4, 5, 6, 0)])
    palette = rgba[:, {2: [0, 3], 3: [0, 1, 2], 4: [0, 1, 2, 3]}[channels]]
    image = chosen(palette, (7, 35))
    alpha = image[..., -1] / 255 if channels != 3 else np.ones(image.shape[:2])
    grey = image[..., : 1 if channels == 2 else 3].mean(axis=-1)
    brightness = 255 + (grey - 255) * alpha if channels != 3 else grey
    mask = (brightness > 10) & (image != 77).all(axis=-1)
    colours = (1 + image @ 256 ** np.arange(channels) * (alpha > 0)) * mask
    criteria = Criteria(threshold=10, invalid_value=77, by_value=by_value)
    index = measure(image[None], criteria, device=device)[0]
    assert_measures(index, regions_of(colours if by_value else mask), brightness)
    assert_same_bits(index, measure(image[None], criteria, device="cpu")[0])


def test_float_sums_lose_nothing_to_their_order_or_to_other_regions(device):
    image = np.zeros((15, 40), "f4")
    image[0] = [1e18, 1, -1e18, 2**-20] * 10
    image[2] = 1e-44
    image[4] = 3e38
    image[6:11:2, :3] = [[np.inf, 1, np.inf], [-1, -np.inf, 5], [np.inf, 1, -np.inf]]
    image[12] = np.random.default_rng(0).normal(size=40)
    image[14] = -image[0]
    exact = [float(sum(map(Fraction, image[row].tolist()))) for row in (0, 2, 4, 12, 14)]
    index = measure(image, device=device)
    expected = [0, *exact[:3], np.inf, -np.inf, np.nan, *exact[3:]]
    np.testing.assert_array_equal(index.intensities, expected)
    assert_same_bits(index, measure(image, device="cpu"))


def test_float64_from_the_least_to_the_largest(device):
    image = np.array([[5e-324, 1e-323, 0, 1.7e308, 1e308, -1.7e308, 0, 1e308, 1e308]])
    assert measure(image, device=device).intensities.tolist() == [0, 1.5e-323, 1e308, np.inf]


def test_batches_and_cupy_arrays_change_no_bit(gpu, monkeypatch):
    import cupy

    monkeypatch.setattr(cuda_labelling, "PIXELS_PER_BATCH", 2 * 4 * 37)
    rng = np.random.default_rng(0)
    images = rng.normal(size=(5, 4, 40)) * 10.0 ** rng.integers(-12, 12, (5, 4, 40))
    images[1] = np.nan
    criteria = Criteria(threshold=-1e3, min_area=2)
    stack = measure(cupy.asarray(images)[..., 3:], criteria)
    for index, image in zip(stack, images[..., 3:], strict=True):
        assert all(map(is_device_array, vars(index).values()))
        assert_measures(index, regions_of(image > -1e3, 4, 2), image)
        assert_same_bits(index, measure(image, criteria, device="cpu"))


@pytest.mark.parametrize("shape", [(2, 0, 3), (2, 3, 0, 4), (0, 4, 4)])
def test_no_pixels(device, shape):
    stack = measure(np.zeros(shape, "u1"), Criteria(by_value=True, min_area=2), device=device)
    assert stack.labels.shape == shape[:3]
    assert [index.intensities.tolist() for index in stack] == [[0]] * shape[0]


@pytest.mark.emulator
def test_a_session_compares_the_sums_of_both_back_ends(monkeypatch):
    image = np.float32([[np.inf, -np.inf, 0, 2]])
    with Session() as session:
        np.testing.assert_array_equal(session.measure(image).intensities, [0, np.nan, 2])
        assert set(session.report()["label"]) == {"cpu", "gpu"}

    def without_intensities(*arguments, measures=Images.measures):
        centroids, intensities = measures(*arguments)
        intensities.fill(0)
        return centroids, intensities

    monkeypatch.setattr(Images, "measures", without_intensities)
    with Session() as session, pytest.warns(GpuFallbackWarning, match="another answer"):
        assert session.measure(image).intensities[2] == 2


@pytest.mark.parametrize("by_value", [False, True])
@pytest.mark.parametrize(
    ("backend", "shape"),
    [
        ("cpu", (1, 200, 301, 4)),
        pytest.param("gpu", (1, 20, 151, 4), marks=[pytest.mark.cuda, pytest.mark.emulator]),
    ],
)
def test_the_estimate_covers_a_checkerboard(backend, shape, by_value):
    images = np.full(shape, 255, "u1")
    images[np.indices(shape[:3]).sum(axis=0) % 2 == 1, :3] = 9 if by_value else 0
    criteria = Criteria(by_value=by_value)
    measure(images[:, :2], criteria, device=backend)  # compiles
    peak = {"cpu": host_peak, "gpu": emulated_gpu_peak}[backend]
    estimate = result_bytes(shape, criteria, backend)
    estimate += scratch_bytes(shape, images.dtype, criteria, backend)
    assert 1 <= estimate / peak(lambda: measure(images, criteria, device=backend)) <= 1.1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Criteria(connectivity=2), "connectivity must be 4 or 8, not 2"),
        (lambda: Criteria(min_area=2.5), "min_area must be a whole number"),
        (lambda: Criteria(threshold=np.nan), "threshold must be a number"),
        (lambda: Criteria(invalid_value="0"), "invalid_value must be a number"),
        (lambda: label([[1]], min_area=-1), "min_area must be a whole number of 0 or more"),
        (lambda: measure([[1]], 5), "criteria must be a Criteria"),
        (lambda: measure(np.zeros((1, 2, 2, 5))), "1 to 4 channels"),
        (lambda: measure(np.broadcast_to(1, (2**16, 2**15))), "work on tiles"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
