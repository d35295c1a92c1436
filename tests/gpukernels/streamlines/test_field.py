"""Filling, the unit field and seeds."""

import numpy as np
import pytest

from gpukernels.streamlines import FlowField, LazyField, fill_depressions, grid_seeds
from gpukernels.streamlines.flats import level_distances
from gpukernels.streamlines.heights import as_heights
from tests.gpukernels.streamlines.reference import flood, hills, unit_field


@pytest.mark.parametrize("holes", [False, True])
def test_filling_reports_what_it_changed(holes):
    dem = hills((60, 50), holes=holes)
    before, expected = dem.copy(), flood(dem)
    filled, field = fill_depressions(dem), FlowField.from_dem(dem)
    np.testing.assert_array_equal(filled.heights, expected)
    np.testing.assert_array_equal(dem, before)
    assert filled.cells_raised == field.cells_raised == (expected > dem).sum() > 20
    assert filled.largest_rise == field.largest_rise == np.nanmax(expected.astype(float) - dem)


def test_the_field_is_the_unit_gradient_in_pixel_space():
    dem = hills()
    field = FlowField.from_dem(dem, (2, -3), fill=False)
    np.testing.assert_allclose(field.vectors, unit_field(dem, 2, 3), atol=1e-7)  # float32
    assert field.pixel_size == (2, 3)


def test_differences_are_one_sided_beside_a_hole():
    dem = np.tile([0.0, 1, 3, np.nan, 9, np.nan], (3, 1)) + np.arange(3)[:, None]
    expected = -np.array([[1, 1], [1.5, 1], [2, 1], [0, 0], [0, 1], [0, 0]])
    expected /= np.maximum(np.hypot(*expected.T), 1)[:, None]
    np.testing.assert_allclose(FlowField.from_dem(dem, fill=False).vectors[1], expected, atol=1e-7)


@pytest.mark.parametrize("dtype", ["u1", "i1", ">u2", "i8", "u8", "f2", "f8"])
def test_any_real_dtype_is_cast_before_subtracting(dtype):
    dem = np.tile([0, 60, 120] if dtype != "i1" else [-120, 0, 120], (2, 1)).astype(dtype)
    assert (FlowField.from_dem(dem).vectors == (-1, 0)).all()


def test_everything_that_is_outside():
    dem = np.ma.array(
        [[np.nan, np.inf, -1e300, -9999], [5, 6, 0, -3]], mask=[[0] * 4, [1, 0, 0, 0]]
    )
    field = FlowField.from_dem(dem, nodata=-9999, mask=[[1] * 4, [1, 0, 1, 1]])
    assert field.inside.tolist() == [[False] * 4, [False, False, True, True]]


@pytest.mark.parametrize(
    ("dtype", "value", "nodata", "outside"),
    [
        ("f4", -3.40282e38, -3.40282e38, True),
        ("u1", 241, -9999, False),
        ("i4", 2**24 + 1, 2**24, False),
    ],
)
def test_nodata_is_compared_in_the_dems_own_type(dtype, value, nodata, outside):
    assert np.isnan(as_heights(np.full((1, 1), value, dtype), nodata)[0, 0]) == outside


@pytest.mark.parametrize("box", [(0, 4, 0, 61), (1, 9, 59, 60), (20, 26, 25, 34), (46, 47, 60, 61)])
@pytest.mark.parametrize("rounded", [np.asarray, np.rint])
def test_a_window_built_alone_is_that_of_the_whole(box, rounded):
    dem = fill_depressions(rounded(hills((47, 61), holes=True))).heights
    rows, cols, stops, flats = slice(*box[:2]), slice(*box[2:]), dem < 2, level_distances(dem, True)
    sides = np.linspace((1, 2), (1.5, 2), len(dem))
    readers = lambda *cut: dem[cut], lambda *cut: stops[cut]
    lazy = LazyField(
        dem.shape, sides, *readers, read_flats=lambda i, *cut: flats[i][cut], skip_specks=True
    )
    whole = FlowField.from_dem(dem, sides).with_stop_mask(stops).window(rows, cols)
    alone = lazy.window(rows, cols)
    np.testing.assert_array_equal(alone.vectors, whole.vectors)
    np.testing.assert_array_equal(alone.scales, whole.scales)
    # No step reaches the outer ring of cells.
    np.testing.assert_array_equal(alone.cells[1:-1, 1:-1], whole.cells[1:-1, 1:-1])


def test_grid_seeds_are_spread_evenly_over_valid_cells():
    seeds = grid_seeds([[0, 1], [1, 0]], density=3)
    np.testing.assert_allclose(
        seeds[:4], [[2 / 3, -1 / 3], [1, -1 / 3], [4 / 3, -1 / 3], [2 / 3, 0]]
    )
    np.testing.assert_allclose(seeds[9:] - seeds[:9], [[-1, 1]] * 9)


@pytest.mark.parametrize(
    ("dem", "options", "words"),
    [
        (np.zeros((1, 5)), {}, "2 cells or more"),
        (np.zeros((3, 3, 3)), {}, "two dimensions"),
        (np.zeros((3, 3), complex), {}, "real numbers"),
        (np.zeros((3, 3)), {"nodata": 0}, "no valid cell"),
        (np.zeros((3, 3)), {"mask": np.ones((3, 2))}, "raster's shape"),
        (np.zeros((3, 3)), {"pixel_size": (1, 0)}, "not 0"),
        (np.zeros((3, 3)), {"pixel_size": np.nan}, "finite"),
        (np.zeros((3, 3)), {"pixel_size": "1 m"}, r"\(dx, dy\)"),
        (np.zeros((3, 3)), {"pixel_size": np.ones((2, 2))}, r"shape \(3, 2\)"),
        (np.zeros((3, 3)), {"pixel_size": np.eye(3, 2)}, "every row"),
    ],
)
def test_bad_rasters_are_refused(dem, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        FlowField.from_dem(dem, **options)
