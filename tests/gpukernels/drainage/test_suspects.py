"""Nodata values that a DEM does not declare."""

import numpy as np
import pytest

from gpukernels.drainage.suspects import impossible_values, survey

ROW, COL = np.mgrid[:60, :80]
NOISE = np.random.default_rng(0).random(ROW.shape)
HILLS = (np.sin(ROW / 9) * np.cos(COL / 13) + 1) / 2 + NOISE / 500
LARGEST = np.finfo(np.float32).max


def found_in(heights):
    """The answer, which must be the same for any cut."""
    heights = np.asarray(heights, np.float32)
    answers = {
        impossible_values([survey(block) for block in np.array_split(heights, n, axis)])
        for n, axis in ((1, 0), (7, 1), (len(heights), 0))
    }
    assert len(answers) == 1
    return answers.pop()


@pytest.mark.parametrize(
    "value", [-9999, -32768, 32767, 65535, LARGEST, -LARGEST, -99999, -999, 1e20]
)
@pytest.mark.parametrize("terrain", [HILLS * 40, np.rint(HILLS * 8000), HILLS * 0 + 12])
def test_customary_values_in_one_cell_or_most(value, terrain):
    for cells in ((ROW == 5) & (COL == 5), COL > 1):
        assert found_in(np.where(cells, value, terrain)) == (np.float32(value),)


@pytest.mark.parametrize(
    "values", [(-5000,), (20_000,), (-32768, -9999), (-9999, 32767), (-LARGEST, -999, 65535)]
)
def test_other_values_and_several_at_once(values):
    heights = 300 + 200 * HILLS
    heights[0, : len(values)], heights[1] = values, np.nan
    assert found_in(heights) == values


@pytest.mark.parametrize(
    "heights",
    [
        np.maximum(np.rint(-10_020 + 4000 * HILLS), -9999),  # a trench
        np.rint(-8200 + 29_400 * HILLS),  # Mars
        np.minimum(np.rint(33_000 * HILLS), 32767),  # centimetres
        np.rint(4e6 + 4.8e6 * HILLS),  # millimetres
        np.where(np.hypot(ROW - 30, COL - 30) < 9, -900, 50 + 10 * HILLS),  # a quarry
        np.where(COL < 2, 100, np.rint(5 * HILLS)),
        np.where(COL < 2, 1000, np.rint(5 * HILLS)),
        np.where(COL < 9, 0, 4000 + HILLS),
        np.where(COL < 9, 5000, 10),
        HILLS * 0,
        HILLS * np.nan,
    ],
)
def test_real_heights_stay(heights):
    assert found_in(heights) == ()


def test_a_dem_of_nothing_else():
    assert found_in(np.full((3, 9), -9999)) == (-9999,)
