"""Voids, the sea and the outside."""

import numpy as np
import pytest

from gpukernels.drainage import drain

ROW, COL = np.mgrid[:41, :90]
TILES = pytest.mark.parametrize("tile_size", [None, 16])


def valley():
    return (20 + abs(ROW - 20) - 0.1 * COL).astype("f4")


@TILES
def test_water_crosses_a_void_up_to_the_limit(tile_size):
    dem = valley()
    dem[15:25, 30:40] = np.nan
    crossed = drain(dem, max_void=100, tile_size=tile_size, device="cpu")
    assert crossed.area[20, -1] == dem.size
    assert (crossed.gaps.void_cells, crossed.fill.cells_raised) == (100, 0)
    assert (np.isnan(crossed.fill_depth) == np.isnan(dem)).all()

    drained = drain(dem, max_void=99, tile_size=tile_size, device="cpu")
    assert (drained.receiver[20, 29], drained.area[20, 29] >= 41 * 30) == (0, True)
    assert (drained.gaps.hollows, drained.gaps.hollow_cells) == (1, 100)
    assert (np.isnan(drained.area) == np.isnan(dem)).all()


@TILES
def test_nodata_that_reaches_the_border_is_outside_however_thin(tile_size):
    dem = valley()
    dem[range(21), range(30, 51)] = np.nan
    found = drain(dem, tile_size=tile_size, device="cpu")
    assert (np.isnan(found.area) == np.isnan(dem)).all()
    assert found.gaps[:4] == (0, 0, 0, 0)


@TILES
@pytest.mark.parametrize("collar", [0, 3])
def test_the_sea_is_outside_with_its_voids_but_not_its_islands(tile_size, collar):
    dem = valley()
    dem[:, 60:] = 0
    dem[10, 70], dem[30, 70], dem[5, 5] = 2, np.nan, 0
    is_outside = (COL >= 60) & (dem != 2)
    dem = np.pad(dem, collar, constant_values=np.nan)
    found = drain(dem, tile_size=tile_size, device="cpu")
    assert (np.isnan(found.area) == np.pad(is_outside, collar, constant_values=True)).all()
    assert found.gaps.sea_cells == 41 * 30 - 2
    assert drain(dem, sea_level=None, tile_size=tile_size, device="cpu").gaps.sea_cells == 0


@TILES
@pytest.mark.parametrize("level", [np.s_[:37, 63:], np.s_[1:-1, 50:-1]], ids=["small", "inland"])
def test_other_levels_at_sea_height_are_land(tile_size, level):
    dem = valley()
    dem[level] = 0
    assert not np.isnan(drain(dem, tile_size=tile_size, device="cpu").area).any()
