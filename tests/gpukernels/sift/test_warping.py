"""Warping against SciPy."""

import numpy as np
import pytest
from scipy import ndimage

from gpukernels.device.arrays import is_device_array
from gpukernels.sift import warp, warp_batch
from tests.gpukernels.sift.scenes import motion

SHAPE = (21, 35)
TURN = motion(SHAPE, 25, (1.3, -2.1), 1.1)
PERSPECTIVE = np.array([[1.01, 0.1, -2.3], [0.03, 0.9, 1.1], [0.004, -0.01, 1.2]])


def by_scipy(image, matrix, fill=0, margin=0):
    y, x = np.mgrid[-margin : image.shape[0] + margin, -margin : image.shape[1] + margin]
    x, y, w = np.tensordot(matrix, [x, y, np.ones_like(x)], 1)
    return ndimage.map_coordinates(image.astype(float), [y / w, x / w], order=1, cval=fill)


def noise(dtype, shape=SHAPE):
    random, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind in "fb":
        values = random.normal(size=shape) * 10.0 ** random.integers(-6, 3, (shape[0], 1))
        return values > 0 if dtype.kind == "b" else values.astype(dtype)
    limits = np.iinfo(dtype)
    return random.integers(limits.min, limits.max, shape, dtype.newbyteorder("="), True).astype(
        dtype
    )


def check_dtype(dtype, device):
    image = noise(dtype)
    found, expected = warp(image, TURN, fill=1, device=device), by_scipy(image, TURN, fill=1)
    assert found.dtype == image.dtype.newbyteorder("=")
    if image.dtype.kind == "f":
        limits = np.finfo(image.dtype)
        np.testing.assert_allclose(
            found, expected, max(0.501 * limits.eps, 1e-9), limits.smallest_subnormal
        )
    else:
        assert abs(found - expected).max() <= 0.5 + 1e-12 * float(image.max())
    np.testing.assert_array_equal(warp(image, motion(SHAPE, 180), device=device), image[::-1, ::-1])


@pytest.mark.parametrize("dtype", ["?", "u1", ">u2", "i8", "f2", "f4", "f8"])
def test_the_cpu_keeps_the_dtype(dtype):
    check_dtype(dtype, "cpu")


@pytest.mark.cuda
@pytest.mark.parametrize(
    "dtype", ["?", "u1", "i1", ">u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
)
def test_the_gpu_keeps_the_dtype(dtype):
    check_dtype(dtype, "gpu")


def test_a_batch_of_colour_frames_with_a_margin(device):
    frames = np.random.default_rng(1).random((2, *SHAPE, 3))
    found = warp_batch(frames, [TURN, PERSPECTIVE], fill=np.nan, margin=3, device=device)
    for frame, matrix, aligned in zip(frames, [TURN, PERSPECTIVE], found, strict=True):
        expected = [by_scipy(frame[..., k], matrix, np.nan, 3) for k in range(3)]
        np.testing.assert_allclose(aligned, np.stack(expected, axis=2), atol=1e-12)


def test_neighbours_of_no_weight_do_not_spread_and_the_largest_value_does_not_wrap(device):
    image, half_right = noise("f8"), motion(SHAPE, shift=(0.5, 0))
    image[5, 7] = np.nan
    assert np.argwhere(np.isnan(warp(image, half_right, device=device))).tolist() == [
        [5, 6],
        [5, 7],
    ]
    bright = warp(np.full(SHAPE, 2**63 - 1), half_right, shape=(4, 5), device=device)
    assert bright.shape == (4, 5)
    assert bright.min() >= 2**63 - 1024


@pytest.mark.parametrize("shape", [(1, 19), (19, 1), (2, 8), (3, 17)], ids=str)
def test_the_last_row_and_column_are_reached_and_not_passed(device, shape):
    image, zoom = noise("f8", shape), np.diag([0.25, 0.25, 1])
    larger = tuple(4 * side for side in shape)
    expected = ndimage.affine_transform(image, zoom, output_shape=larger, order=1, cval=np.nan)
    found = warp(image, zoom, shape=larger, fill=np.nan, device=device)
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_cupy_in_gives_cupy_out(gpu):
    import cupy

    image = noise("f8")
    found = warp(cupy.asarray(image)[::-1], TURN)
    assert is_device_array(found)
    np.testing.assert_allclose(found.get(), by_scipy(image[::-1], TURN), atol=1e-9)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(({"fill": fill}, "uint16 can hold") for fill in (-1, 0.5, np.nan, 65536, "0", 10**30)),
        ({"margin": -1}, "margin"),
        ({"matrix": np.eye(2)}, "3 x 3"),
        ({"matrix": np.full((3, 3), np.inf)}, "finite"),
    ],
    ids=str,
)
def test_bad_arguments_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        warp(noise("u2"), **{"matrix": TURN, **options})


def test_an_absurd_margin_is_refused_before_allocating():
    with pytest.raises(MemoryError, match="smaller margin"):
        warp(noise("u2"), TURN, margin=10**7)
