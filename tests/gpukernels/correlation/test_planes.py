"""The CPU's steps against SciPy and plain NumPy."""

import numpy as np
import pytest
from scipy import fft, ndimage, signal

from gpukernels.correlation import cpu, cpu_planes, geometry
from gpukernels.correlation.geometry import Geometry
from gpukernels.correlation.links import after, inverse, unmoved
from gpukernels.correlation.numba_kernels import backgrounds, fitting, fourier
from gpukernels.correlation.numba_kernels.ranking import middle_of
from tests.gpukernels.correlation.scenes import texture
from tests.gpukernels.sift.scenes import motion

SHAPE = (37, 45)
PLANE = texture(SHAPE, 1).astype(np.float32)


@pytest.mark.parametrize("degrees", [0, 8, 100, 180])
def test_resampling_is_a_cubic_b_spline_through_the_field_and_then_the_matrix(degrees):
    matrix = motion(SHAPE, degrees, (1.3, -2.6))
    matrix[2, :2] = 1e-3, -5e-4
    field = np.random.default_rng(0).normal(size=(6, 7, 2)).astype(np.float32)
    y, x = np.indices(SHAPE)
    dx, dy = (ndimage.map_coordinates(field[..., k], [y / 8, x / 8], order=1) for k in range(2))
    u, v, w = np.tensordot(matrix, [x + dx, y + dy, np.ones(SHAPE)], 1)
    u, v = u / w, v / w
    expected = ndimage.map_coordinates(PLANE, [v, u], prefilter=False)
    expected[(u < 1) | (v < 1) | (u >= SHAPE[1] - 2) | (v >= SHAPE[0] - 2)] = np.nan
    found = cpu_planes.resampled(PLANE, matrix, 0, field, 8)
    np.testing.assert_allclose(found, expected, atol=1e-4)  # float32 coordinates


def test_blurring_and_binning_leave_out_what_is_missing():
    plane = PLANE.copy()
    plane[5:12, 7:20] = np.nan
    present, taps = ~np.isnan(plane), np.outer(*[backgrounds.BINOMIAL] * 2)
    total, weight = (signal.convolve2d(a, taps, "same") for a in (np.nan_to_num(plane), present))
    expected = np.where(weight > 0.7, total / weight.clip(0.1), np.nan)
    np.testing.assert_allclose(cpu_planes.blurred(plane, least=0.7), expected, atol=1e-6)
    blocks = np.ma.masked_invalid(plane[:36, :44]).reshape(18, 2, 22, 2).mean(axis=(1, 3))
    np.testing.assert_allclose(cpu_planes.halved(plane), blocks.filled(np.nan), atol=1e-6)


def test_hot_pixels_go_even_in_pairs_and_lone_photons_stay():
    frame = 100 + PLANE
    frame[9, 9:11] = frame[0, 20] = 1e4
    plane, centre, spread = cpu_planes.clean(frame, None)
    assert abs(plane * spread + centre - 100 - PLANE).max() < 3
    sparse = np.random.default_rng(0).random(SHAPE) < 0.02
    plane, centre, spread = cpu_planes.clean(sparse, None)
    np.testing.assert_allclose(plane * spread + centre, sparse, atol=1e-6)


def test_each_pixel_is_summed_once_in_its_own_cell():
    other = texture(SHAPE, 1, seed=1).astype(np.float32)
    other[20, 30] = np.nan
    (ty, tx), (ay, ax) = np.gradient(PLANE), np.gradient(other)
    terms = [(other * tx - PLANE * ax) / 2, (other * ty - PLANE * ay) / 2]
    terms += [tx * ax, (tx * ay + ty * ax) / 2, ty * ay, tx * tx, tx * ty, ty * ty, ax**2 + ay**2]
    terms = np.array([*terms, np.ones(SHAPE)])
    terms[:, np.isnan(terms).any(axis=0)] = 0
    padded = np.pad(terms[:, 1:-1, 1:-1], [(0, 0), (1, 4), (1, 4)])
    sums = np.empty((geometry.N_SUMS, 5, 6), np.float32)
    fitting.sum_products(PLANE, other, sums)
    np.testing.assert_allclose(sums, padded.reshape(-1, 5, 8, 6, 8).sum(axis=(2, 4)), atol=1e-4)


@pytest.mark.parametrize("bound", [None, 0, 5, 1000])
@pytest.mark.parametrize("shape", [SHAPE, (1, 1), (2, 150), (99, 3), (64, 64), (83, 107)])
def test_the_fft_correlates_and_no_shift_within_reach_wraps_around(shape, bound):
    ours, theirs = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    theirs[::7, 2::5], sizes = np.nan, Geometry(shape)
    plans, (down, across) = cpu._plans(sizes.padded_shape(0, bound)), sizes.reach(0, bound)
    for power in (1, 2):
        spectra = [fourier.spectrum(plane, power == 2, plans) for plane in (ours, theirs)]
        full = signal.correlate(np.nan_to_num(theirs) ** power, np.float64(ours) ** power)
        rows, cols = shape
        expected = full[rows - 1 - down : rows + down, cols - 1 - across : cols + across]
        found = fourier.correlation(*spectra, plans, (down, across))
        np.testing.assert_allclose(found, expected, atol=2e-6 * abs(full).max())


def test_padded_lengths_are_scipys():
    lengths = range(1, 3000)
    expected = [fft.next_fast_len(n, real=True) for n in lengths]
    assert list(map(geometry._smooth_length, lengths)) == expected


@pytest.mark.parametrize("n", [1, 2, 37, 1000])
def test_the_middle_of_values_is_that_of_their_order(n):
    values = np.float32(np.random.default_rng(n).exponential(size=n).round(1) ** 9)
    assert middle_of(values, n) == np.sort(values)[n // 2]


@pytest.mark.parametrize("cell", [4, 8])
def test_a_background_is_bilinear_between_the_softened_means_of_cells(cell):
    plane = np.tile(PLANE, 3)
    plane[5:12, 7:20] = np.nan
    padded = np.pad(plane, [(0, -side % cell) for side in plane.shape], constant_values=np.nan)
    cells = padded.reshape(-1, cell, padded.shape[1] // cell, cell)
    bell = np.outer(*[backgrounds.BINOMIAL] * 2)
    total, count = (
        signal.convolve2d(np.nansum(each, axis=(1, 3)), bell, "same")
        for each in (cells, ~np.isnan(cells))
    )
    places = (np.indices(plane.shape) + 0.5) / cell - 0.5
    expected = plane - ndimage.map_coordinates(total / count, places, order=1, mode="nearest")
    np.testing.assert_allclose(cpu_planes.without_background(plane, cell), expected, atol=1e-5)


def test_the_normal_equations_are_those_of_a_homographys_jacobian():
    rng, to_unit = np.random.default_rng(0), Geometry(SHAPE).to_unit
    sums = rng.normal(size=(geometry.N_SUMS, 5, 6)).astype(np.float32)
    weights, expected = rng.random((5, 6), np.float32), np.zeros((8, 9))
    for (row, col), weight in np.ndenumerate(weights):
        x, y, _ = to_unit @ [8 * col + 3.5, 8 * row + 3.5, 1]
        slopes = np.array([[x, y, 1, 0, 0, 0, -x * x, -x * y], [0, 0, 0, x, y, 1, -x * y, -y * y]])
        pull_x, pull_y, xx, xy, yy = sums[:5, row, col]
        forces = np.column_stack([[[xx, xy], [xy, yy]] @ slopes, [pull_x, pull_y]])
        expected += weight * slopes.T @ forces
    found = fitting.matrix_equations(sums, geometry.CROSS_XX, weights, to_unit)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_links_compose_and_invert_as_their_motions_do():
    sizes = Geometry((129, 129), patch=32)
    y, x = np.indices(sizes.field_shape[:2]) * 16.0
    links = unmoved(sizes, 2)
    links["matrix"] = [motion(sizes.shape, 4, (3, -2)), motion(sizes.shape, -7, (1, 2), 1.02)]
    # Fields that are linear, so that interpolating them loses nothing.
    links["field"] = [np.stack([0.02 * y, 0.01 * x], -1), np.stack([1 - 0.01 * x, 0.02 * y], -1)]
    first = links["matrix"][0] @ [[1, 0.02, 0], [0.01, 1, 0], [0, 0, 1]]
    second = links["matrix"][1] @ [[0.99, 0, 1], [0, 1.02, 0], [0, 0, 1]]
    for link, whole in [
        (after(sizes, links[1:], links[:1])[0], second @ first),
        (inverse(sizes, links[:1])[0], np.linalg.inv(first)),
    ]:
        bent = [x + link["field"][..., 0], y + link["field"][..., 1], np.ones(x.shape)]
        gaps = np.tensordot(link["matrix"], bent, 1) - np.tensordot(whole, [x, y, bent[2]], 1)
        assert abs(gaps[:, 1:-1, 1:-1]).max() < 1e-4
