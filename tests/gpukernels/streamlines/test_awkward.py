"""Rasters and seeds that break naive tracers."""

import numpy as np
import pytest

from gpukernels.streamlines import FlowField, LineStatus, grid_seeds, trace
from tests.gpukernels.streamlines.reference import hills, length_of

ROW, COL = np.mgrid[:12, :16].astype(float)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_flipped_raster_gives_mirrored_lines(device, axis):
    dem = hills((14, 17))
    seeds = grid_seeds(np.ones(dem.shape)) + (0.125, 0.0625)  # noqa: RUF005

    def mirrored(points):
        points = points.copy()
        points[:, 1 - axis] = dem.shape[axis] - 1 - points[:, 1 - axis]
        return points

    ours = trace(FlowField.from_dem(dem), seeds, device=device)
    theirs = trace(FlowField.from_dem(np.flip(dem, axis)), mirrored(seeds), device=device)
    # Rounding differs, and a line that dithers in a channel magnifies that.
    assert np.mean(np.abs(mirrored(theirs.end) - ours.end).max(axis=1) < 0.01) > 0.95
    assert np.mean(np.abs(theirs.length - ours.length) < 0.01) > 0.95


def test_oblong_pixels(device):
    """The ground falls at 45 degrees on the map, which is two columns to a row."""
    field = FlowField.from_dem(-(COL + 2 * ROW), (1, 2))
    line = trace(field, [(1, 1)], device=device)
    np.testing.assert_allclose(line.end, [(15.5, 8.25)], atol=1e-3)
    np.testing.assert_allclose(line.length, 14.5 * np.sqrt(2), atol=1e-3)


def test_int16_terraces_with_nodata(device):
    dem = (32767 - (COL // 4) * 20_000).astype(np.int16)
    dem[[0, -1]] = dem[:, 0] = -32768
    lines = trace(FlowField.from_dem(dem, nodata=-32768), device=device)
    assert len(lines) == 10 * 15
    assert (lines.status == LineStatus.EDGE).all()
    np.testing.assert_array_equal(np.isnan(lines.sca), dem == -32768)
    np.testing.assert_allclose(lines.end[:, 0], 15.5)


def test_lines_are_cut_at_a_hole(device):
    dem = -COL
    dem[4:7, 9:11] = np.nan
    lines = trace(FlowField.from_dem(dem), [(2.2, 5), (2.2, 8), (9, 5), (12, 5)], device=device)
    assert lines.status.tolist() == [
        LineStatus.NODATA,
        LineStatus.EDGE,
        LineStatus.BAD_SEED,
        LineStatus.EDGE,
    ]
    np.testing.assert_allclose(lines.length, [6.3, 13.3, 0, 3.5], atol=1e-5)
    np.testing.assert_allclose(lines.end, [(8.5, 5), (15.5, 8), (9, 5), (15.5, 5)], atol=1e-5)


@pytest.mark.parametrize("level", [0, -7.5, 300], ids=["sea-level", "below", "above"])
@pytest.mark.parametrize("depth", [0, 4], ids=["flat", "lake"])
def test_flats_and_lakes_drain_through_their_outlet(device, level, depth):
    dem = np.full((9, 12), level + 5, np.float32)
    dem[1:-1, 1:-1] = level - depth
    dem[6, -1] = level
    seeds = grid_seeds(dem <= level)
    lines = trace(FlowField.from_dem(dem), seeds, device=device)
    assert (lines.status == LineStatus.EDGE).all()
    assert (abs(lines.end - (11, 6)) <= 0.5).all()
    if depth:
        trapped = trace(FlowField.from_dem(dem, fill=False), seeds, device=device)
        assert (trapped.status == LineStatus.PIT).all()


def test_a_line_of_over_65535_steps_on_a_raster_wider_than_a_window(device):
    field = FlowField.from_dem(np.tile(-np.arange(33_000.0), (2, 1)), fill=False)
    n_paths = int(device == "cpu")
    line = trace(field, [(0.25, 1)], n_paths=n_paths, sums=False, device=device)
    assert (line.length[0], line.steps[0], *line.end[0]) == (32_999.25, 65_999, 32_999.5, 1)
    assert [tuple(points[-1]) for points in line.paths] == [(32_999.5, 1)] * n_paths


def test_bad_seeds_keep_their_rows(device):
    seeds = np.array([(np.nan, 1), (1, np.inf), (-0.51, 1), (1, 1e30), (-0.5, 11.5), (15.5, -0.5)])
    lines = trace(FlowField.from_dem(-COL), seeds, n_paths="all", device=device)
    assert lines.status.tolist() == [LineStatus.BAD_SEED] * 4 + [LineStatus.EDGE] * 2
    np.testing.assert_allclose(lines.length, [0, 0, 0, 0, 16, 0], atol=2e-5)
    np.testing.assert_array_equal(lines.end[:4], seeds[:4])
    np.testing.assert_array_equal(lines.paths[2], seeds[2:3])


def test_no_seeds(device):
    lines = trace(FlowField.from_dem(-COL), np.empty((0, 2)), n_paths="all", device=device)
    assert (len(lines), len(lines.paths), lines.sca.max()) == (0, 0, 0)


def test_max_length_shortens_the_last_step(device):
    lines = trace(FlowField.from_dem(-COL, 2), [(1, 1), (14, 1), (13, 1)], "down", 5, device=device)
    assert lines.status.tolist() == [LineStatus.MAX_LENGTH, LineStatus.EDGE, LineStatus.EDGE]
    short = trace(FlowField.from_dem(-COL, 2), [(1, 1)], "down", 3.3, device=device)
    assert (short.length[0], short.steps[0]) == (3.3, 4)
    np.testing.assert_allclose(short.end, [(2.65, 1)], atol=2e-5)


def test_no_line_slips_through_a_diagonal_channel(device):
    seeds = np.vstack([np.random.default_rng(0).uniform(0, 4, (30, 2)), [(1, 1), (2, 3), (5, 6)]])
    field = FlowField.from_dem(-(COL + ROW))
    lines = trace(field, seeds, stop_mask=COL + ROW == 11, device=device)
    assert (lines.status == LineStatus.STOP_MASK).all()
    assert lines.length[-1] == 0
    # Each ends on the staircase that bounds the channel's cells.
    assert (np.floor(lines.end[:-1] + 0.5 - 1e-3).sum(axis=1) <= 10).all()
    assert (np.floor(lines.end[:-1] + 0.5 + 1e-3).sum(axis=1) >= 11).all()
    assert not lines.sca[COL + ROW >= 11].any()


@pytest.mark.parametrize("axis", [0, 1])
def test_a_line_within_rounding_of_a_corner_touches_it(device, axis):
    stop, seeds = np.zeros((4, 4), bool), np.full((2, 2), 0.125)
    stop[1 + axis, 2 - axis] = True
    seeds[:, 1 - axis] += 2.0**-16, 2.0**-10  # off the diagonal, away from that cell
    field = FlowField.from_vectors(np.ones((4, 4, 2)))
    lines = trace(field, seeds, max_length=9, stop_mask=stop, device=device)
    assert lines.status.tolist() == [LineStatus.STOP_MASK, LineStatus.EDGE]
    np.testing.assert_allclose(lines.end[0], 1.5, atol=1e-3)


@pytest.mark.parametrize("direction", ["down", "up"])
def test_no_length_is_lost_among_holes(device, direction):
    field = FlowField.from_dem(hills((14, 19), holes=True), (3, 2))
    lines = trace(field, direction=direction, n_paths=20, device=device)
    assert LineStatus.NODATA in lines.status
    assert LineStatus.PIT not in lines.status
    total = np.nansum(lines.sca, dtype=float) * 6
    assert total == pytest.approx(lines.length.sum() * lines.area_per_seed, rel=1e-7)  # float32
    moment = np.nansum(lines.sca * lines.mean_length, dtype=float)
    assert moment == pytest.approx((lines.length**2).sum() / 2, rel=1e-5)

    assert len(lines.paths) == 20
    for seed, points in zip(lines.paths.seed, lines.paths, strict=True):
        assert len(points) == lines.steps[seed] + 1
        assert np.abs(points[-1] - lines.end[seed]).max() <= 1 / 256
        assert length_of(points, 3, 2) == pytest.approx(lines.length[seed], abs=0.1)


def test_jitter_has_the_spread_that_it_is_given(device):
    field = FlowField.from_dem(-np.tile(np.arange(12.0), (9, 1)))
    lines = trace(field, [(1.5, 4)] * 400, jitter=0.2, device=device)
    # Each of 20 steps averages two samples with sideways noise of variance 0.2**2 / 12.
    expected = 0.5 * np.sqrt(20 * 0.2**2 / 12 / 2)
    assert lines.end[:, 1].std() == pytest.approx(expected, rel=0.12)  # 3.4 standard errors
    assert abs(lines.end[:, 1].mean() - 4) < 3.5 * expected / 20
    other = trace(field, [(1.5, 4)], jitter=0.2, rng_seed=2, device=device)
    assert other.end[0, 1] != lines.end[0, 1]


def test_every_line_on_real_lidar_reaches_the_edge(sample_data):
    import rasterio

    with rasterio.open(sample_data("streamlines/gabilan_1m.tif")) as file:
        field = FlowField.from_dem(file.read(1))
    assert field.cells_raised == 1249
    assert field.largest_rise == pytest.approx(1.26, abs=0.005)
    lines = trace(field, grid_seeds(field.inside)[::37])
    assert (lines.status == LineStatus.EDGE).all()
    # No line crosses a cell twice. Three steps of 0.5 fit a diagonal.
    paths = trace(field, grid_seeds(field.inside)[::997], n_paths="all", area_per_seed=1)
    lines_in_cell = np.zeros(field.shape)
    for points in paths.paths:
        cols, rows = np.floor((points[1:] + points[:-1]) / 2 + 0.5).astype(int).T
        lines_in_cell[rows.clip(0, field.shape[0] - 1), cols.clip(0, field.shape[1] - 1)] += 1
    is_river = lines_in_cell >= 50
    assert is_river.sum() > 1000
    assert (paths.sca[is_river] / lines_in_cell[is_river]).max() < 1.6
