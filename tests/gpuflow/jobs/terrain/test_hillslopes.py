"""The ``hillslopes`` workflow."""

import numpy as np
import pandas as pd
import pytest
import rasterio
from scipy import ndimage
from scipy.integrate import quad

import gpuflow
from gpuflow import measure_hillslopes
from gpuflow.cli import main
from gpuflow.jobs.terrain.hillslopes import HillslopeStatus
from gpukernels.streamlines import FlowField, grid_seeds, trace
from tests.gpuflow.jobs.terrain.terrain import DEM, QUIET, assert_same_result, loaded

ROW, COL = np.mgrid[:61, :150]
# Straight slopes of 3 in 4 from ridges at rows 0, 20, 40, 60 to valleys between, tilted along them.
VALLEYS = 0.4 * abs(ROW % 20 - 10) - 0.3 * COL


@pytest.fixture(scope="module")
def valleys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("valleys")
    np.save(folder / "dem.npy", VALLEYS)
    arguments = ["--threshold", "300", "--pixel-size", "2", "--workers", "0", "--quiet"]
    assert not main(["hillslopes", str(folder / "dem.npy"), str(folder / "out.zarr"), *arguments])
    return loaded(gpuflow.open_result(folder / "out.zarr"))


def test_straight_slopes_have_their_known_length(valleys):
    middle = valleys.isel(x=slice(50, 100), y=slice(12, 49))
    rows = ROW[12:49, 50:100] % 20
    np.testing.assert_array_equal(middle.channel, rows == 10)
    np.testing.assert_array_equal(middle.ridge, rows == 0)
    # Lines take 2.5 m to cross a row, and bend in the half row beside a ridge or channel, where
    # the field turns along it. One step spans that bend, which costs up to a tenth of a pixel.
    bend = 2 * quad(lambda t: np.hypot(1 - 0.4 * t, 0.8 * t) / (0.8 * t), 0.5, 1)[0]
    on_slope = rows % 10 != 0
    lengths, down = middle.hillslope_length.values, middle.distance_to_channel.values
    np.testing.assert_allclose(lengths[on_slope], 8 * 2.5 + 2 * bend, atol=0.4)
    np.testing.assert_allclose(
        down[on_slope], 2.5 * (abs(rows - 10) - 1)[on_slope] + bend, atol=0.2
    )
    # A line seeded on so even a crest stays on it.
    expected = [HillslopeStatus.CHANNEL, HillslopeStatus.NO_CHANNEL]
    np.testing.assert_array_equal(middle.status, np.select([rows == 10, rows == 0], expected))
    assert np.isnan(middle.hillslope_length.values[rows == 10]).all()


def test_slopes_that_the_edge_cuts_off_are_marked_and_left_out_of_the_summary(valleys):
    assert valleys.status[25, -1] == HillslopeStatus.NO_CHANNEL
    assert valleys.status[45, 0] in (HillslopeStatus.NO_DIVIDE, HillslopeStatus.NO_CHANNEL)
    complete = valleys.hillslope_length.values[valleys.status == HillslopeStatus.COMPLETE]
    summary = valleys.attrs["summary"]
    assert summary["cells"]["complete"] == len(complete)
    expected = {"min": complete.min(), "mean": complete.mean(dtype=float), "max": complete.max()}
    assert summary["hillslope_length"] == pytest.approx(expected)


def test_against_the_kernels_whole_and_in_tiles(tmp_path):
    options = {"threshold": 12, "ridge_threshold": 9, "density": 2}
    result = loaded(measure_hillslopes(DEM, tmp_path / "whole.zarr", **options, **QUIET))
    field = FlowField.from_dem(DEM)
    for direction, least, mask, name in [
        ("down", 12, "channel", "channel"),
        ("up", 9, "ridge", "divide"),
    ]:
        expected = trace(field, grid_seeds(field.inside, 2), direction).sca >= least
        if mask == "channel":  # It is carried on.
            assert result.channel.values[expected].all()
            expected = result.channel.values
        np.testing.assert_array_equal(result[mask], expected)
        lengths = trace(field, direction=direction, stop_mask=expected).length.astype(np.float32)
        np.testing.assert_array_equal(result[f"distance_to_{name}"].values[field.inside], lengths)
    np.testing.assert_array_equal(result.status == HillslopeStatus.OUTSIDE, ~field.inside)
    assert set(np.unique(result.status)) == set(HillslopeStatus) - {HillslopeStatus.LAKE}

    options |= {"tile_size": 20, "seed_chunk": 1200, **QUIET}
    assert_same_result(measure_hillslopes(DEM, tmp_path / "tiled.zarr", **options), result)


def test_a_channel_runs_on_across_a_fan_to_the_edge(tmp_path):
    """A valley opens onto a cone, where its lines spread until no cell reaches the threshold."""
    cone = -0.2 * np.hypot(ROW - 30.2, COL - 55)
    dem = np.where(COL < 60, 0.004 * (ROW - 30.2) ** 2 - 0.2 * (COL - 55), cone)
    result = loaded(measure_hillslopes(dem, tmp_path / "out.zarr", threshold=120, **QUIET))
    reached = result.sca.values[0] >= 120
    assert reached.any()
    assert not reached[:, -1].any()
    assert result.channel[:, -1].any()
    pieces, count = ndimage.label(result.channel, np.ones((3, 3)))
    assert {*pieces[:, -1], *pieces[0], *pieces[-1]} == set(range(count + 1))


def test_max_length_takes_no_channel_away(tmp_path):
    dem = 2 * abs(ROW - 30.0) - 0.2 * COL
    options = {"threshold": 4000, "max_length": 20, **QUIET}
    result = measure_hillslopes(dem, tmp_path / "out.zarr", **options)
    # Each column adds 61 cells, so 4,000 have gathered by column 67. The lines are a sample.
    river = result.channel.values[30]
    assert river.argmax() == pytest.approx(67, abs=7)
    assert river[river.argmax() :].all()


def test_slopes_end_at_the_shore_of_a_lake(tmp_path):
    dem = (100 + 2 * abs(ROW - 30) - 0.21 * COL).astype("f4")
    water = ((ROW - 30) / 15) ** 2 + ((COL - 70) / 30) ** 2 < 1
    dem[water] = dem[30, 100]
    result = loaded(measure_hillslopes(dem, tmp_path / "out.zarr", threshold=1500, **QUIET))
    is_lake = result.status.values == HillslopeStatus.LAKE
    assert is_lake[ndimage.binary_erosion(water)].all()
    assert np.isnan(result.hillslope_length.values[is_lake]).all()
    assert result.attrs["summary"]["cells"]["lake"] == is_lake.sum() <= water.sum()
    assert result.distance_to_channel[5, 70] == pytest.approx(10.5, abs=0.2)
    assert gpuflow.plot(result).axes[1].get_legend().texts[-1].get_text() == "lake"


def test_a_threshold_that_finds_no_channel_is_reported(tmp_path):
    with pytest.warns(gpuflow.GpuflowWarning, match="lower the threshold"):
        measure_hillslopes(DEM, tmp_path / "out.zarr", threshold=1e9, **QUIET)
    with pytest.raises(gpuflow.InputError, match="threshold must be a finite number above 0"):
        measure_hillslopes(DEM, tmp_path / "out.zarr", threshold=0, **QUIET)


def test_export_and_plot(valleys, tmp_path):
    whole = valleys.hillslope_length.where(valleys.status == HillslopeStatus.COMPLETE)
    assert whole.count() < valleys.hillslope_length.count()
    gpuflow.export(valleys, tmp_path / "all")
    gpuflow.export(valleys, tmp_path / "one.tif")
    reaches = valleys.status != HillslopeStatus.NO_CHANNEL
    for name, expected in {
        "all/channel": valleys.channel,
        "all/hillslope_length": whole,
        "all/distance_to_channel": valleys.distance_to_channel.where(reaches),
        "all/distance_to_divide": valleys.distance_to_divide.where(whole.notnull()),
        "one": whole,
    }.items():
        with rasterio.open(tmp_path / f"{name}.tif") as file:
            np.testing.assert_array_equal(file.read(1), expected)
    gpuflow.export(valleys, tmp_path / "cells.csv")
    row = pd.read_csv(tmp_path / "cells.csv").set_index(["x", "y"]).loc[(140, 50)]
    assert row.hillslope_length == pytest.approx(valleys.hillslope_length[25, 70].item())
    assert row.status == "complete"
    with pytest.raises(gpuflow.InputError, match="cannot be exported"):
        gpuflow.export(valleys, tmp_path / "lines.geojson")

    _, lengths, _, channels = gpuflow.plot(valleys).axes[1].images
    np.testing.assert_array_equal(lengths.get_array().filled(np.nan), whole)
    np.testing.assert_array_equal(~channels.get_array().mask, valleys.channel)
