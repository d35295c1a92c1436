"""Routing, sums and the network, against walks down from every cell and against geometry."""

from collections import defaultdict
from dataclasses import asdict

import numpy as np
import pytest

from gpukernels.drainage import drain, spreading
from tests.gpukernels.drainage import reference

CPU = {"device": "cpu"}


def sides_by_row(dem):
    return np.column_stack([np.linspace(2, 3, len(dem)), np.full(len(dem), 4.0)])


@pytest.fixture(scope="module", params=range(6))
def case(request):
    """A DEM, its drainage, and the way down from each cell."""
    dem = reference.random_dem(request.param)
    found = drain(dem, sides_by_row(dem), channel_area=60, max_void=6, **CPU)
    cells = reference.valid_cells(found.elevation)
    return dem, found, {cell: reference.way_down(found.receiver, cell) for cell in cells}


def test_each_cell_drains_to_its_steepest_neighbour(case):
    dem, found, ways = case
    filled = reference.priority_flood(reference.with_voids_as_pits(dem, 6))
    np.testing.assert_array_equal(found.elevation, filled)
    assert (found.receiver[np.isnan(filled)] == 255).all()
    sides = sides_by_row(dem)
    for cell, way in ways.items():
        slopes = {
            other: (filled[cell] - filled[other]) / reference.length_of([cell, other], sides)
            for other in reference.neighbours(cell, filled)
        }
        if max(slopes.values(), default=0) > 0:
            assert slopes[way[1]] == pytest.approx(max(slopes.values()), rel=1e-6)
        elif reference.is_on_edge(cell, filled):
            assert way == [cell]
        else:
            assert slopes[way[1]] == 0


def test_areas_basins_and_distances_follow_the_ways_down(case):
    dem, found, ways = case
    sides, heights = sides_by_row(dem), found.elevation
    area = np.where(np.isnan(heights), np.nan, 0.0)
    distance, above = np.full((2, *dem.shape), np.nan)
    for cell, way in ways.items():
        area[tuple(np.transpose(way))] += sides[cell[0]].prod()
        distance[cell] = reference.length_of(way, sides)
        above[cell] = next((heights[cell] - heights[c] for c in way if found.channel[c]), np.nan)
        assert found.basin[cell] == found.basin[way[-1]]
    np.testing.assert_allclose(found.area, area, rtol=1e-7)
    np.testing.assert_allclose(found.distance_to_outlet, distance, rtol=1e-6)
    np.testing.assert_array_equal(found.height_above_channel, above)
    assert (found.channel == (found.area >= 60)).all()
    mouths = found.receiver == 0
    by_number = np.argsort(found.basin[mouths])
    assert found.basin[mouths][by_number].tolist() == list(range(1, mouths.sum() + 1))
    assert (np.diff(found.area[mouths][by_number]) <= 0).all()
    assert not found.basin[np.isnan(heights)].any()


def test_links_run_from_a_source_or_junction_to_the_next(case):
    dem, found, ways = case
    donors = defaultdict(list)
    channels = [cell for cell in ways if found.channel[cell]]
    for cell in channels:
        for below in ways[cell][1:2]:
            donors[below].append(cell)
    heads = [cell for cell in channels if len(donors[cell]) != 1]
    assert len(heads) == len(found.links["link_to"]) > 5
    assert (found.link_id[~found.channel] == -1).all()
    assert not found.order[~found.channel].any()
    for number, head in enumerate(heads):
        way = ways[head]
        stop = next((k for k, cell in enumerate(way) if k and cell in heads), len(way))
        cells, to_end = way[:stop], way[: stop + 1]
        order = reference.strahler(head, donors)
        assert {(found.link_id[cell], found.order[cell]) for cell in cells} == {(number, order)}
        assert {key: column[number] for key, column in found.links.items()} == pytest.approx(
            {
                "link_to": heads.index(way[stop]) if stop < len(way) else -1,
                "link_order": order,
                "link_length": reference.length_of(to_end, sides_by_row(dem)),
                "link_drop": float(found.elevation[head]) - float(found.elevation[to_end[-1]]),
                "link_area": found.area[cells[-1]],
                "link_basin": found.basin[cells[-1]],
                "link_cell": np.ravel_multi_index(head, dem.shape),
            }
        )


def test_a_basin_is_the_first_outlet_downstream(case):
    dem, plain, ways = case
    river = max(ways.values(), key=lambda way: sum(plain.channel[cell] for cell in way))
    river = [cell for cell in river if plain.channel[cell]]
    cells = [river[-2], river[len(river) // 2 - 1]]
    points = [cells[0][::-1], (-50, 3), cells[1][::-1], cells[0][::-1]]
    sides = sides_by_row(dem)
    found = drain(dem, sides, channel_area=60, max_void=6, outlets=points, tile_size=9, **CPU)
    np.testing.assert_array_equal(found.outlets["moved"], [0, np.nan, 0, 0])
    assert found.outlets["area"][[0, 2]].tolist() == [plain.area[cell] for cell in cells]
    for cell, way in ways.items():
        stop = next((k for k, each in enumerate(way) if each in cells), len(way) - 1)
        assert found.basin[cell] == {cells[0]: 1, cells[1]: 3}.get(way[stop], 0)
        length = reference.length_of(way[: stop + 1], sides)
        assert found.distance_to_outlet[cell] == pytest.approx(length, rel=1e-6)


def test_an_outlet_moves_to_the_nearest_channel_within_reach():
    row, col = np.mgrid[:21, :30]
    points = [(20.2, 5), (20, 4.4), (33, 10)]
    found = drain(abs(row - 10) - 0.1 * col, (2, 3), channel_area=200, outlets=points, **CPU)
    assert found.outlets["cell"].tolist() == [10 * 30 + 20, -1, 10 * 30 + 29]
    np.testing.assert_allclose(found.outlets["moved"], [np.hypot(0.4, 15), np.nan, 8])


@pytest.mark.parametrize("seed", range(8))
def test_the_tiles_change_no_bit(seed, monkeypatch):
    monkeypatch.setattr(spreading, "NODES_PER_TASK", 60)  # so that sca takes many rounds
    dem = reference.random_dem(seed)
    options = {"channel_area": 60, "max_void": 6, "breach": 3 * (seed % 4), **CPU}
    whole = drain(dem, sides_by_row(dem), **options)
    for tile_size in (3 + seed, 17):
        tiled = drain(dem, sides_by_row(dem), tile_size=tile_size, **options)
        np.testing.assert_equal(asdict(tiled), asdict(whole))
        assert tiled.sca.tobytes() == whole.sca.tobytes()


@pytest.mark.parametrize("sides", [(1, 1), (1, 2)])
def test_sca_on_a_cone_is_half_the_radius(sides):
    row, col = np.mgrid[-100:101, -100:101]
    radius = np.hypot(col * sides[0], row * sides[1])
    sca = drain(500 - radius, sides, **CPU).sca
    errors = abs(sca / (radius / 2 + 1e-9) - 1)[(radius > 10) & (radius < 95)]
    assert np.median(errors) < 0.12  # D-infinity has 11%, and D8 38%.


@pytest.mark.parametrize("degrees", [0, 15, 45, 100, 250])
def test_sca_on_a_plane_is_the_same_in_any_direction(degrees):
    row, col = np.mgrid[-30:31, -30:31]
    east, south = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    sca = drain(100 - (col * east + row * south), **CPU).sca
    # Per side crossed, a cell in the middle has as many cells above it as steps to the edge.
    assert sca[30, 30] == pytest.approx(31, rel=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cell_size": 0}, "cell_size"),
        ({"cell_size": np.ones((3, 2))}, "each of 4 rows"),
        ({"channel_area": -1}, "channel_area"),
        ({"outlets": [1, 2]}, r"shape \(n, 2\)"),
        ({"outlets": [[1, 2], [np.nan, 0]]}, "Outlet 2"),
        ({"breach": 1e4}, "at most 250 cells"),
        ({"max_void": -1}, "max_void"),
        ({"sea_level": "low"}, "sea_level"),
        ({"tile_size": 1}, "tile_size"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        drain(np.ones((4, 5)), **options, **CPU)


def test_the_lidar_sample_has_the_figures_of_other_programs(sample_data):
    rasterio = pytest.importorskip("rasterio")
    with rasterio.open(sample_data("streamlines/gabilan_1m.tif")) as file:
        found = drain(file.read(1), channel_area=1000, **CPU)
    assert found.fill[1:4] == pytest.approx((1249, 138.24, 1.26), abs=0.005)
    # TopoToolbox 0.0.12 has 487,760 m² and 9,868 cells.
    assert np.nanmax(found.area) == pytest.approx(487_760, rel=0.01)
    assert found.channel.sum() == pytest.approx(9868, rel=0.01)
    assert found.order.max() == 4
