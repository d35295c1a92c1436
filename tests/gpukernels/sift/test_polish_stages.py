"""Each stage of the polish against SciPy and plain formulas.

The polish as a whole converges even if a stage is somewhat wrong, so it cannot show that.
"""

import numpy as np
import pytest
from scipy import ndimage, stats

from gpukernels.device.arrays import to_host
from gpukernels.device.transfers import to_device
from gpukernels.sift import cpu_polishing, cuda_polishing
from gpukernels.sift.polishing import Polisher
from tests.gpukernels.sift.scenes import motion

SHAPE = (19, 41)
RANDOM = np.random.default_rng(0)
PLANE, NOISE = RANDOM.normal(size=(2, *SHAPE)).astype(np.float32)


def despiked(device, image, centre, scale):
    if device == "cpu":
        return cpu_polishing.CpuPolisher(None, False, None).despike(image, centre, scale)
    levels = to_device(np.array([centre, scale]))
    return cuda_polishing.CudaPolisher(None, False, None).despike(to_device(image), levels).get()


def resampled(device, plane, matrix):
    if device == "cpu":
        return cpu_polishing.resample(plane, SHAPE, matrix)
    states, out = cuda_polishing.first_states([matrix]), to_device(0 * plane[None])
    cuda_polishing.bind_resampling(to_device(plane[None]), to_device(states.view(float)), out)()
    return out.get()[0]


def summed(device, fixed, moved, *levels):
    if device == "cpu":
        return cpu_polishing.sum_products(fixed, moved, *levels)
    states, sums = cuda_polishing.first_states([np.eye(3)]), np.zeros((9, 9))
    states["gain"], states["offset"], states["noise"] = levels
    rows = to_device(np.zeros((len(fixed) - 2, 45), np.float32))
    inputs = map(to_device, (fixed[None], moved[None], states.view(float)))
    cuda_polishing.bind_summing(*inputs, rows)()
    sums[np.triu_indices(9)] = rows.get().sum(axis=0, dtype=float)
    return sums


@pytest.mark.parametrize(("shape", "step"), [(SHAPE, 1), ((11, 3001), 2)])
def test_a_plane_is_scaled_by_its_clipped_bulk(device, shape, step):
    image = np.indices(shape).sum(axis=0) % 23 * 1.5 - 9 + np.arange(shape[1]) // 7
    image[0, :4] = np.nan, 1e9, -np.inf, -1e9
    sample = np.ma.masked_invalid(image[::step, ::step]).compressed()
    bulk = stats.mstats.winsorize(sample, (0.05, 0.05))
    plane = to_host(Polisher("rigid", None, device).prepare(image))
    expected = (image - bulk.mean()) / bulk.std()
    np.testing.assert_allclose(plane[2:-1, 1:-1], expected[2:-1, 1:-1], atol=1e-6)  # float32


def test_a_pixel_over_four_ranges_from_its_neighbours_is_flattened(device):
    image = np.indices(SHAPE).sum(axis=0) % 2 * 10 + 100  # Neighbours span 100 to 110.
    image[5, 5:30:6] = 149, 151, 61, 59, 9000
    expected = np.full(SHAPE, np.nan)
    expected[1:-1, 1:-1] = image[1:-1, 1:-1]
    expected[5, 5:30:6] = 149, 105, 61, 105, 105
    np.testing.assert_array_equal(despiked(device, image, 90.0, 0.5), (expected - 90) / 2)


def test_resampling_is_a_blurred_cubic_spline(device):
    plane, matrix = (
        np.pad(PLANE[1:-1, 1:-1], 1, constant_values=np.nan),
        motion(SHAPE, 7, (0.3, 1.4)),
    )
    blurred = ndimage.convolve(plane.astype(float), np.outer([1, 2, 1], [1, 2, 1]) / 16)
    x, y, _ = np.tensordot(matrix, [*np.indices(SHAPE)[::-1], np.ones(SHAPE)], 1)
    expected = ndimage.map_coordinates(blurred, [y, x], order=3, prefilter=False, cval=np.nan)
    assert np.isfinite(expected).sum() > 300
    np.testing.assert_allclose(
        resampled(device, plane, matrix), expected, atol=1e-6
    )  # float32 weights


def test_the_products_are_those_of_the_formulas(device):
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
    found = summed(device, PLANE, moved, gain, offset, noise)
    # Rows are summed in float32.
    np.testing.assert_allclose(found, np.triu(weighted @ weighted.T), rtol=1e-4, atol=1e-3)
