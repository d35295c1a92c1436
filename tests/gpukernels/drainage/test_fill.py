"""The fill, the flats and the breach."""

import numpy as np
import pytest

from gpukernels.drainage import drain, fill, flat_distances
from tests.gpukernels.drainage import reference

CPU = {"device": "cpu"}


@pytest.mark.parametrize("seed", range(12))
def test_the_fill_and_its_flats_equal_a_priority_flood_in_any_tiles(seed):
    dem = reference.random_dem(seed)
    flooded = reference.priority_flood(dem)
    distances = reference.flat_distances(flooded)
    assert distances[0].any()
    for tile_size in (None, 5, 16):
        np.testing.assert_array_equal(fill(dem, tile_size=tile_size, **CPU), flooded)
        np.testing.assert_array_equal(
            flat_distances(flooded, tile_size=tile_size, **CPU), distances
        )


def test_white_noise_has_more_passes_than_were_foreseen():
    dem = np.random.default_rng(0).normal(size=(150, 12)).astype("f4")
    np.testing.assert_array_equal(fill(dem, **CPU), reference.priority_flood(dem))


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (7, 1), (2, 2)])
def test_a_dem_that_is_all_edge_drains(shape):
    dem = np.random.default_rng(0).normal(size=shape).astype("f4")
    found = drain(dem, tile_size=2, **CPU)
    assert (found.elevation == dem).all()
    assert found.area[found.receiver == 0].sum() == dem.size


def test_a_high_lake_is_level_and_leaves_by_its_lowest_outlet():
    dem = np.full((9, 1200), 4005, "f4")
    dem[1:-1, 1:-1], dem[4, -1], dem[4, 0] = 3990, 4001, 4001.1
    found = drain(dem, tile_size=256, **CPU)
    assert (found.elevation[1:-1, 1:-1] == 4001).all()
    assert found.area[4, -1] == dem.size
    assert found.fill.volume == 11 * 7 * 1198


def test_flow_gathers_in_the_middle_of_a_flat_valley():
    dem = np.full((13, 60), 9, "f4")
    dem[1:-1, 1:] = 5
    dem[:, -1] = 4
    assert drain(dem, **CPU).area[6, 40] > 0.85 * 13 * 41


def test_a_flat_that_winds_through_many_tiles():
    dem = np.full((21, 21), 9, "f4")
    dem[1:-1:2, 1:-1] = dem[2:-1:4, -2] = dem[4:-1:4, 1] = 5
    dem[1, 0] = 4
    to_outlet, _ = flat_distances(dem, tile_size=4, **CPU)
    np.testing.assert_array_equal(to_outlet, reference.flat_distances(dem)[0])
    assert to_outlet.max() > 150


def dammed_valley(width):
    """A valley of 2 m cells that falls to the east, and a road 3 m high across it."""
    row, col = np.mgrid[:21, :60]
    dem = (50 + 0.5 * abs(row - 10) - 0.1 * col).astype("f4")
    dem[:, 30 : 30 + width] += 3
    return dem


def test_a_breach_takes_the_river_through_a_road_with_a_steady_fall():
    dem = dammed_valley(width=4)
    assert drain(dem, 2, **CPU).fill.volume > 500
    found = drain(dem, 2, breach=8, **CPU)
    assert found.fill.cells_raised == 0
    assert np.argwhere(found.elevation < dem).tolist() == [[10, col] for col in range(30, 34)]
    np.testing.assert_allclose(np.diff(found.elevation[10]), -0.1, atol=1e-4)


def test_a_dam_longer_than_the_breach_is_filled_behind():
    dem = dammed_valley(width=5)
    np.testing.assert_array_equal(drain(dem, 2, breach=8, **CPU).elevation, fill(dem, **CPU))


def test_a_breach_goes_round_by_the_least_digging():
    dem = dammed_valley(width=4)
    dem[12, 30:34] = dem[10, 29] + 0.05
    cut = drain(dem, 2, breach=16, **CPU).elevation < dem
    assert cut[12, 30:34].all()
    assert not cut[10].any()


def test_a_terrace_that_drains_is_not_cut():
    dem = np.repeat([[9, 8, 7, 6]], 3, axis=1).repeat(9, axis=0).astype("f4")
    assert (drain(dem, breach=10, **CPU).elevation == dem).all()
