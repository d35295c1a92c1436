"""Valleys, plains, lakes and noise, whose answers follow from their geometry."""

import numpy as np
import pytest
from scipy import ndimage

from gpukernels.drainage.board import MemoryBoard, MemoryShelf
from gpukernels.drainage.engine import engine_for
from gpukernels.drainage.tiling import Tiling
from gpukernels.streamlines import (
    FlowField,
    Tracer,
    TraceSettings,
    fill_depressions,
    grid_seeds,
    trace,
)
from gpukernels.streamlines.flats import DISTANCES, measure_flats
from gpukernels.streamlines.lakes import find_lakes
from tests.gpukernels.streamlines.reference import hills, turned

ANGLES = (0, 3, 15, 22.5, 38, 45, 105, 200)


def on_cpu(*arguments, **options):
    return trace(*arguments, device="cpu", threads=1, **options)


@pytest.mark.parametrize("rounded", [np.asarray, np.rint])
@pytest.mark.parametrize(("side", "fall"), [(2, 0.2), (2, 0.15), (0.5, 0.1)])
def test_a_straight_valley_has_its_length_and_no_cell_drains_more_than_all(side, fall, rounded):
    for angle in ANGLES:
        for offset in (0, 0.3, 0.5):
            centre = np.array([25, 25 + offset])
            along, across = turned((50, 50), angle, centre)
            dem = rounded(500 + side * abs(across) - fall * along)
            seed = centre - 22 * np.array([np.cos(np.radians(angle)), np.sin(np.radians(angle))])
            field = FlowField.from_dem(dem)
            river = on_cpu(field, [seed], sums=False)
            straight = np.hypot(*(river.end[0] - seed))
            assert straight > 45
            assert river.length[0] < 1.02 * straight + 1  # and a cell to find the floor
            # A diagonal crossing is credited with three steps of 0.5.
            assert on_cpu(field).sca.max() <= 1.5 * dem.size


@pytest.mark.parametrize("angle", ANGLES)
def test_a_line_up_a_straight_ridge_has_its_length(angle):
    centre = np.array([25, 25.3])
    along, across = turned((50, 50), angle, centre)
    seed = centre - 22 * np.array([np.cos(np.radians(angle)), np.sin(np.radians(angle))])
    crest = on_cpu(FlowField.from_dem(0.2 * along - 2 * abs(across)), [seed], "up")
    straight = np.hypot(*(crest.end[0] - seed))
    assert straight > 40
    assert crest.length[0] < 1.02 * straight + 2  # The nearest summit may lie a cell behind.


@pytest.mark.parametrize("gradient", [0.02, 0.06, 0.12, 0.3, 0.5, 0.8, 2.3])
def test_a_plain_in_whole_metres_keeps_its_direction(gradient):
    for angle in ANGLES:
        field = FlowField.from_dem(np.rint(500 - gradient * turned((100, 100), angle)[0]))
        seeds = grid_seeds(field.inside)[::23]
        for direction, sign in (("down", 1), ("up", -1)):
            moved = sign * (on_cpu(field, seeds, direction, sums=False).end - seeds) @ (1, 1j)
            errors = np.angle(moved[abs(moved) > 30] * np.exp(-1j * np.radians(angle)), deg=True)
            assert abs(np.median(errors)) < 3.5


@pytest.mark.parametrize("altitude", [0, 4000, -400])
def test_a_lake_leaves_by_its_lowest_outlet_without_a_detour(altitude):
    dem = np.full((15, 600), altitude + 5, np.float32)
    dem[1:-1, 1:-1] = dem[7, -1] = altitude + 1
    dem[7, 0] = altitude + 1.001
    seeds = grid_seeds(dem == altitude + 1)[::7]
    lines = on_cpu(FlowField.from_dem(dem), seeds)
    assert (abs(lines.end - (599, 7)) <= 0.5).all()
    assert (lines.length < np.hypot(*(seeds - (599, 7)).T) + 4).all()


@pytest.mark.parametrize(
    ("gradient", "noise", "rounded"),
    [(0.1, 0.1, np.asarray), (0.03, 0.1, np.asarray), (0.1, 0.3, np.rint)],
)
def test_upslope_lines_pass_over_specks_but_end_on_hills(gradient, noise, rounded):
    row, col = np.mgrid[:80, :160]
    radius = np.minimum(np.hypot(row - 40, col - 40), np.hypot(row - 40, col - 120) + 5)
    dem = rounded(200 - gradient * radius + np.random.default_rng(0).normal(0, noise, row.shape))
    seeds = grid_seeds((radius > 25) & (radius < 35))
    stopped_early = []
    for fill in (False, True):
        ends = on_cpu(FlowField.from_dem(dem, fill=fill), seeds, "up").end
        tops = np.where(seeds[:, :1] < 80, (40, 40), (120, 40))
        stopped_early.append(np.mean(np.hypot(*(ends - tops).T) > 15))
    assert stopped_early[0] > 0.5
    assert stopped_early[1] < 0.1


def test_a_small_but_high_hill_is_no_speck():
    row, col = np.mgrid[:21, :30]
    hills = [top - 2 * ((row - 10) ** 2 + (col - at) ** 2) for top, at in ((100, 10), (120, 19))]
    line = on_cpu(FlowField.from_dem(np.maximum(*hills)), [(4, 10)], "up")
    assert line.end.tolist() == [[10, 10]]


def test_each_row_has_its_own_lengths_and_each_seed_its_own_area(device):
    """Water runs along the columns of a wedge, which is a third as wide at its foot."""
    widths = np.linspace(3, 1, 21)
    sides, (row, col) = np.column_stack([widths, np.full(21, 2)]), np.indices((21, 4))
    lines = trace(FlowField.from_dem(-0.3 * row, sides), device=device)
    area_above = 2 * (widths.cumsum() - widths / 2)
    np.testing.assert_allclose(lines.sca[:, 1], area_above / widths, rtol=1e-4)  # fixed point
    along_rows = trace(FlowField.from_dem(-0.3 * col, sides), grid_seeds(col == 0), device=device)
    np.testing.assert_allclose(along_rows.length, 3.5 * widths, rtol=1e-4)


def test_thinned_lines_add_up_to_the_uncut_ones_in_fewer_steps():
    along, across = turned((60, 200), 0, (0, 30.3))
    field = FlowField.from_dem(2 * abs(across) - 0.2 * along)
    uncut = on_cpu(field)
    with Tracer(field, TraceSettings(max_length=15, thin=True), device="cpu") as tracer:
        steps = tracer.trace(grid_seeds(field.inside)).steps.sum()
        sca, _ = tracer.rasters(1)
    # Some 750 of the 12,000 lines reach the mouth, so the standard error is about 4%.
    np.testing.assert_allclose(sca.sum(axis=0)[20:], uncut.sca.sum(axis=0)[20:], rtol=0.12)
    assert steps < uncut.steps.sum() / 2.5


def flats_and_lakes(dem, tile_size=1000):
    board = MemoryBoard(engine_for("cpu"))
    source = MemoryShelf(board.engine, {"elevation": fill_depressions(dem).heights})
    tiling = Tiling(dem.shape, tile_size)
    flats = measure_flats(board, tiling, source, True)
    return flats.rasters | find_lakes(board, tiling, source, flats).rasters


def reservoir(rounded=np.asarray):
    along, across = turned((41, 90), 0, (0, 20))
    dem = rounded(100.3 + 2 * abs(across) - 0.2 * along)
    water = (across / 12) ** 2 + ((along - 40) / 25) ** 2 < 1
    dem[water] = dem[20, 65]
    return dem, water


@pytest.mark.parametrize("rounded", [np.asarray, np.rint])
@pytest.mark.parametrize("first_col", [0, 25], ids=["whole", "cut by the edge"])
def test_a_reservoir_is_a_lake(rounded, first_col):
    dem, water = (raster[:, first_col:] for raster in reservoir(rounded))
    lake = flats_and_lakes(dem)["lake"]
    assert lake[ndimage.binary_erosion(water)].all()
    assert not lake[~ndimage.binary_dilation(water, iterations=3)].any()


def test_terraces_and_filled_pits_are_no_lakes():
    noise = np.random.default_rng(0).normal(size=(100, 100))
    for angle in (0, 15, 45):
        along, across = turned((100, 100), angle, (50, 50))
        for dem in (
            np.rint(0.03 * along),
            np.rint(0.06 * along + 0.3 * noise),
            np.rint(0.02 * along + 2 * np.maximum(abs(across) - 6, 0)),  # a valley's floor
            0.03 * along + 0.1 * noise,
        ):
            assert not flats_and_lakes(dem)["lake"].any()


@pytest.mark.parametrize(
    "dem", [reservoir()[0], np.rint(hills((40, 50), holes=True) / 3)], ids=["lake", "terraces"]
)
def test_tiles_change_no_distance_and_no_lake(dem):
    whole, inside = flats_and_lakes(dem), ~np.isnan(dem)
    for tile_size in (13, 32):
        tiled = flats_and_lakes(dem, tile_size)
        for name in (*DISTANCES, "lake"):
            np.testing.assert_array_equal(tiled[name][inside], whole[name][inside], name)
