"""Surfaces whose lines, catchment areas and mean lengths are known in closed form."""

import numpy as np
import pytest

from gpukernels.streamlines import FlowField, LineStatus, grid_seeds, trace
from tests.gpukernels.streamlines.reference import (
    COL,
    CONE,
    PLANE,
    ROW,
    SADDLE,
    R,
    X,
    Y,
    follow,
    length_of,
)

TILTED = -0.1 * (COL * np.cos(np.pi / 6) + ROW / 2)


def unfilled(dem, pixel_size=1.0):
    return FlowField.from_dem(dem, pixel_size, fill=False)


# On the cone, the errors are those of the method itself: see the next test.
@pytest.mark.parametrize(
    ("dem", "seed", "length", "end", "status", "length_error", "end_error"),
    [
        (PLANE, (20, 30), 180.5, (200.5, 30), LineStatus.EDGE, 0, 0),
        (TILTED, (20, 30), 208.4234, (200.5, 134.2117), LineStatus.EDGE, 0.001, 0.001),
        (CONE, (112, 105), 95.875, (200.5, 141.875), LineStatus.EDGE, 0.016, 0.05),
        (-CONE, (130, 140), 50, (100, 100), LineStatus.PIT, 0.001, 0),
        (SADDLE, (110, 180), 132.2614, (200.5, 107.9602), LineStatus.EDGE, 0.0004, 0.001),
        (0 * R, (20.2, 30), 0, (20.2, 30), LineStatus.PIT, 0, 1e-5),
    ],
    ids=["plane", "tilted", "cone", "bowl", "saddle", "constant"],
)
def test_exact_lines(device, dem, seed, length, end, status, length_error, end_error):
    down = trace(unfilled(dem), [seed], sums=False, device=device)
    assert abs(down.length[0] - length) <= length_error
    assert np.hypot(*(down.end[0] - end)) <= end_error
    assert down.status[0] == status

    up = trace(unfilled(-dem), [seed], "up", sums=False, device=device)
    assert (up.length, up.steps, *up.end[0]) == (down.length, down.steps, *down.end[0])
    assert up.status[0] == (LineStatus.PEAK if status == LineStatus.PIT else status)


@pytest.mark.parametrize(("dem", "seed"), [(CONE, (112, 105)), (SADDLE, (110, 180))])
def test_fixed_point_adds_next_to_nothing_to_the_methods_error(dem, seed):
    line, expected = trace(unfilled(dem), [seed]), follow(dem, seed)
    assert line.length[0] == pytest.approx(length_of(expected), abs=0.002)
    np.testing.assert_allclose(line.end[0], expected[-1], atol=0.002)


@pytest.mark.parametrize("step", [0.5, 0.2, 0.03])
def test_a_short_step_keeps_to_the_field_on_a_plane(device, step):
    line = trace(unfilled(TILTED[:30, :30]), [(2, 3)], step=step, device=device)
    np.testing.assert_allclose(line.end[0], (29.5, 3 + 27.5 * np.tan(np.pi / 6)), atol=0.01)
    assert line.steps[0] == np.ceil(27.5 / np.cos(np.pi / 6) / step)


@pytest.mark.parametrize(
    ("dem", "sca", "median_errors", "mean_length"),
    [
        (PLANE, COL + 0.5, (0.003, 0.001), (COL + 0.5) / 2),
        (CONE, R / 2, (0.031, 0.007), R / 3),
        (SADDLE, R * np.log(100.5 / np.maximum(abs(Y), 1)), (0.024, 0.0065), None),
    ],
    ids=["plane", "cone", "saddle"],
)
def test_exact_catchment_areas_and_mean_lengths(dem, sca, median_errors, mean_length):
    field = unfilled(dem)
    inner = (R > 10) & (abs(X) < 90) & (abs(Y) < 90)
    off_axis = inner & (abs(Y) > 5)
    for density, bound in zip((1, 3), median_errors, strict=True):
        lines = trace(field, grid_seeds(field.inside, density))
        assert lines.area_per_seed == pytest.approx(1 / density**2)
        assert np.median(abs(lines.sca[off_axis] / sca[off_axis] - 1)) < bound
    if mean_length is not None:
        assert np.median(abs(lines.mean_length[inner] / mean_length[inner] - 1)) < 0.01


def test_sums_on_a_plane_are_exact(device):
    """Each line upstream crosses a cell's 2 m in two pieces, and the cell's own in one."""
    lines = trace(unfilled(PLANE[:3, :12], (2, 4)), device=device)
    upstream = np.arange(12)
    np.testing.assert_array_equal(lines.sca, [2 * upstream + 1] * 3)
    moment = 2 * upstream * (upstream + 1) + 0.5
    np.testing.assert_allclose(lines.mean_length, [moment / (2 * upstream + 1)] * 3, rtol=1e-7)


def test_circles_in_a_field_of_vectors(device):
    field = FlowField.from_vectors(np.stack([-Y, X], axis=2)[80:121, 80:121], pixel_size=3)
    for direction, turn in (("down", 1), ("up", -1)):
        lines = trace(field, [(35, 20), (20, 20)], direction, 45 * 2.5 * np.pi, device=device)
        np.testing.assert_allclose(lines.end[0], (20, 20 + 15 * turn), atol=0.05)
        assert lines.length.tolist() == [45 * 2.5 * np.pi, 0]
        assert lines.status.tolist() == [
            LineStatus.MAX_LENGTH,
            LineStatus.PIT if turn > 0 else LineStatus.PEAK,
        ]


def test_vectors_are_in_map_units_and_end_where_they_are_missing(device):
    uv = np.full((9, 30, 2), 1e300)
    uv[:, 10:, 0] = np.nan
    field = FlowField.from_vectors(uv, pixel_size=(1, -2))
    lines = trace(field, [(0, 8), (0, 1)], max_length=99, device=device)
    np.testing.assert_allclose(lines.end, [(9.5, 3.25), (3, -0.5)], atol=1e-3)
    np.testing.assert_allclose(lines.length, np.sqrt(2) * np.array([9.5, 3]), atol=1e-3)
    assert lines.status.tolist() == [LineStatus.NODATA, LineStatus.EDGE]
