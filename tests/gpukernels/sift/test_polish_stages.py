"""Each stage of the polish against SciPy and plain formulas.

The polish as a whole converges even if a stage is somewhat wrong, so it cannot show that.
"""

import numpy as np
import pytest
from scipy import ndimage

from gpukernels.device.arrays import load_cupy, to_host
from gpukernels.sift.cpu_polishing import CpuPixels
from gpukernels.sift.cuda_polishing import CudaPixels
from tests.gpukernels.sift.scenes import motion

SHAPE = (19, 41)
RANDOM = np.random.default_rng(0)
PLANE, NOISE = RANDOM.normal(size=(2, *SHAPE)).astype(np.float32)


@pytest.fixture
def pixels(device):
    return (CudaPixels if device == "gpu" else CpuPixels)(None)


def placed(plane, device):
    return load_cupy().asarray(plane) if device == "gpu" else plane


def test_a_pixel_over_four_ranges_from_its_neighbours_is_flattened(pixels):
    image = np.indices(SHAPE).sum(axis=0) % 2 * 10 + 100  # Neighbours span 100 to 110.
    image[5, 5:30:6] = 149, 151, 61, 59, 9000
    expected = np.full(SHAPE, np.nan)
    expected[1:-1, 1:-1] = image[1:-1, 1:-1]
    expected[5, 5:30:6] = 149, 105, 61, 105, 105
    np.testing.assert_array_equal(to_host(pixels.despike(image, 90.0, 0.5)), (expected - 90) / 2)


def test_resampling_is_a_blurred_cubic_spline(pixels, device):
    plane, matrix = (
        np.pad(PLANE[1:-1, 1:-1], 1, constant_values=np.nan),
        motion(SHAPE, 7, (0.3, 1.4)),
    )
    blurred = ndimage.convolve(plane.astype(float), np.outer([1, 2, 1], [1, 2, 1]) / 16)
    x, y, _ = np.tensordot(matrix, [*np.indices(SHAPE)[::-1], np.ones(SHAPE)], 1)
    expected = ndimage.map_coordinates(blurred, [y, x], order=3, prefilter=False, cval=np.nan)
    assert np.isfinite(expected).sum() > 300
    found = pixels.resampler(placed(plane, device), SHAPE)(matrix)
    np.testing.assert_allclose(to_host(found), expected, atol=1e-6)  # float32 weights


def test_the_products_are_those_of_the_formulas(pixels, device):
    gain, offset, noise = 1.2, 0.1, 0.3
    moved = gain * PLANE + offset + 0.5 * NOISE
    moved[7, 9] = np.nan
    expected, seen = gain * PLANE.astype(float), moved.astype(float) - offset
    ours, theirs = np.array(np.gradient(expected)), np.array(np.gradient(seen))
    slope = np.minimum((ours**2).sum(axis=0), (theirs**2).sum(axis=0))
    disagreement = ((ours - theirs) ** 2).sum(axis=0)
    limit = noise**2 + slope - disagreement / 2 + 0.4**2 * np.minimum(expected**2, seen**2)
    residual, (gy, gx) = seen - expected, (ours + theirs) / 2
    v, u = np.indices(SHAPE) - (np.reshape(SHAPE, (2, 1, 1)) - 1) / 2
    level = (expected + seen) / (2 * gain)
    terms = np.array([gx * u, gx * v, gx, gy * u, gy * v, gy, level, np.ones(SHAPE), residual])
    counts = np.pad((residual**2 < limit)[1:-1, 1:-1], 1)
    assert 0.5 < counts.mean() < 0.8
    weighted = (terms * (1 - residual**2 / limit))[:, counts]
    found = pixels.product_summer(placed(PLANE, device))(placed(moved, device), gain, offset, noise)
    # Rows are summed in float32.
    np.testing.assert_allclose(found, np.triu(weighted @ weighted.T), rtol=1e-4, atol=1e-3)
