"""The ``streamlines`` workflow, against one call of the kernels."""

from functools import cache

import numpy as np
import pytest
import zarr

import gpuflow
from gpuflow import streamline_paths, streamline_summary, trace_streamlines
from gpuflow.cli import main
from gpuflow.jobs.terrain import tiled
from gpuflow.jobs.terrain.inputs import open_dem
from gpuflow.jobs.terrain.seeds import open_seeds
from gpukernels.streamlines import FlowField, LineStatus, fill_depressions, grid_seeds, trace
from tests.gpuflow.jobs.terrain.terrain import (
    DEM,
    PLACE,
    QUIET,
    assert_same_result,
    loaded,
    on_map,
    write_geotiff,
)
from tests.gpukernels.streamlines.reference import hills

# Late, or each of the test processes would compile it at once.
field = cache(lambda: FlowField.from_dem(DEM, (2, 3)))
HOW = {"jitter": 0.3, "n_paths": 12}
# Reading, three stages for the nodata, filling, and the flats.
PREPARING = 6


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    out = tmp_path_factory.mktemp("whole") / "out.zarr"
    return loaded(trace_streamlines(DEM, out, device="cpu", **PLACE, **HOW, **QUIET))


def assert_lines_are(result, direction, expected):
    ours = loaded(result).sel(direction=direction)
    for name in ("length", "steps", "status", "sca", "mean_length"):
        np.testing.assert_array_equal(ours[name], getattr(expected, name), name)
    np.testing.assert_allclose(ours.end, on_map(expected.end), rtol=0, atol=1e-8)


@pytest.mark.parametrize("direction", ["down", "up"])
def test_the_result_is_that_of_one_call(whole, direction):
    expected = trace(field(), direction=direction, **HOW)
    assert_lines_are(whole, direction, expected)
    np.testing.assert_array_equal(whole.seeds, on_map(grid_seeds(field().inside)))
    np.testing.assert_array_equal(whole.elevation, fill_depressions(DEM).heights)
    flow_length = whole.flow_length.sel(direction=direction).values
    np.testing.assert_array_equal(flow_length[field().inside], expected.length.astype(np.float32))
    assert np.isnan(flow_length[~field().inside]).all()
    np.testing.assert_array_equal(whole.path_seed, expected.paths.seed)
    for ours, theirs in zip(streamline_paths(whole, direction), expected.paths, strict=True):
        np.testing.assert_array_equal(ours, on_map(theirs))
    assert (whole.x[1], whole.y[1], whole.sca.units) == (500_003, 3_999_995.5, "m")


def test_the_summary_is_that_of_the_lines(whole, capsys):
    table = streamline_summary(whole)
    assert table.index.tolist() == ["down", "up"]
    for direction, row in table.iterrows():
        lines = whole.sel(direction=direction)
        length, steps = (lines[name].values[lines.steps > 0] for name in ("length", "steps"))
        for name, values in {
            "length": length,
            "steps": steps,
            "length_per_step": length / steps,
        }.items():
            assert (row[f"{name}_min"], row[f"{name}_max"]) == (values.min(), values.max())
            assert row[f"{name}_mean"] == pytest.approx(values.mean(), rel=1e-9)
        for status in LineStatus:
            assert row[status.name.lower()] == (lines.status == status).sum()
    assert (whole.steps == 0).any()
    assert whole.attrs["summary"]["cells_raised"] == field().cells_raised

    main(["info", whole.encoding["source"]])
    assert f"{table.loc['up', 'length_mean']:.6g}" in capsys.readouterr().out


def test_chunks_tiles_and_workers_change_no_bit(whole, tmp_path, threaded_cluster):
    with threaded_cluster(2) as client:
        for tile_size in (None, 16):
            division = {"seed_chunk": 150, "tile_size": tile_size, "client": client, "quiet": True}
            result = trace_streamlines(DEM, tmp_path / str(tile_size), **PLACE, **HOW, **division)
            assert result.attrs["merge_levels"] > 0
            assert_same_result(result, whole)


@pytest.mark.cuda
def test_the_gpu_changes_no_bit(tmp_path):
    options = {"transform": PLACE["transform"], **HOW, **QUIET}  # A CRS would need rasterio.
    on_cpu = trace_streamlines(DEM, tmp_path / "cpu", device="cpu", **options)
    for size in (None, 24):
        on_gpu = trace_streamlines(
            DEM, tmp_path / str(size), device="gpu", tile_size=size, **options
        )
        assert_same_result(on_gpu, on_cpu)


def test_a_dem_too_large_for_the_worker_is_tiled(tmp_path, monkeypatch):
    dem = hills((1030, 530))  # three chunks by two
    dem[500:530, 400:600] = np.nan
    options = {"n_seeds": 200, "direction": "down", "n_paths": 3, **QUIET}
    roomy = trace_streamlines(dem, tmp_path / "roomy.zarr", **options)

    # Memory is scaled, since Python alone needs more than this DEM does.
    monkeypatch.setattr("gpukernels.streamlines.flats.CountAcrossFlats.host_bytes_per_cell", 500)
    monkeypatch.setattr("gpukernels.streamlines.tracer.FIELD_BYTES_PER_CELL", 700)
    monkeypatch.setattr(tiled, "_ENTRIES_PER_PIECE", 5000)
    options |= {"memory_limit": "800MiB", "seed_chunk": 50}
    plan = trace_streamlines(dem, tmp_path / "tight.zarr", dry_run=True, **options)
    assert "a tile of the field" in plan.host_memory
    assert "gather sums" in plan.stages
    assert "level ground" in plan.stages
    assert_same_result(trace_streamlines(dem, tmp_path / "tight.zarr", **options), roomy)

    field = FlowField.from_dem(dem)
    expected = trace(field, roomy.seeds.values)
    np.testing.assert_array_equal(roomy.sca[0], expected.sca)
    assert (expected.status != LineStatus.BAD_SEED).all()
    assert len(np.unique(roomy.seeds, axis=0)) == 200


def test_a_step_in_tiles_may_span_chunks(tmp_path):
    options = {"direction": "down", "n_seeds": 64, "n_paths": 0, "jitter": 0.3, **QUIET}
    result = trace_streamlines(DEM, tmp_path / "out.zarr", tile_size=26, seed_chunk=2, **options)
    assert result.attrs["units"] == PREPARING + 1 + 16 + 1
    expected = trace(FlowField.from_dem(DEM), result.seeds.values, jitter=0.3)
    np.testing.assert_array_equal(result.sca[0], expected.sca)


def test_a_dem_of_any_size_is_planned_in_tiles(tmp_path):
    dem = zarr.create_array(
        tmp_path / "dem.zarr", shape=(70_000, 70_000), chunks=(7000,) * 2, dtype="f4"
    )
    options = {"max_length": 1000, "memory_limit": "4GiB", "dry_run": True}
    plan = trace_streamlines(dem, tmp_path / "out.zarr", **options, **QUIET)
    assert {"fill", "gather sums"} <= set(plan.stages)


def test_a_failed_tiled_run_resumes_and_counts_nothing_twice(whole, tmp_path, monkeypatch):
    options = {
        "seed_chunk": 200,
        "tile_size": 16,
        "checkpoint_every": 1e-9,
        **PLACE,
        **HOW,
        **QUIET,
    }
    save = tiled._SpillingWriter._save

    def failing(self):
        save(self)
        if self._step == 2:
            raise RuntimeError("a fault")

    with monkeypatch.context() as patch:
        patch.setattr(tiled._SpillingWriter, "_save", failing)
        with pytest.raises(RuntimeError, match="a fault"):
            trace_streamlines(DEM, tmp_path / "out.zarr", **options)
    result = trace_streamlines(DEM, tmp_path / "out.zarr", **options)
    assert result.attrs["units_reused"] == PREPARING + 3  # seeding and two chunks
    assert_same_result(result, whole)


def test_density_masks_and_max_length_from_the_command(tmp_path):
    basin, stops = np.ones(DEM.shape, np.uint8), DEM < 1
    basin[:, :4] = 0
    np.save(tmp_path / "stops.npy", stops)
    dem = write_geotiff(tmp_path / "dem.tif", np.nan_to_num(DEM, nan=-9999), nodata=-9999)
    arguments = ["--mask", write_geotiff(tmp_path / "basin.tif", basin), "--density", 3]
    arguments += ["--stop-mask", tmp_path / "stops.npy", "--max-length", 15, "--step", 0.4]
    arguments += ["--direction", "down", "--n-paths", 0, "--workers", 0, "--quiet"]
    assert not main(["streamlines", *map(str, [dem, tmp_path / "out.zarr", *arguments])])

    result, field = (
        gpuflow.open_result(tmp_path / "out.zarr"),
        FlowField.from_dem(DEM, (2, 3), mask=basin),
    )
    options = {"step": 0.4, "stop_mask": stops, "max_length": 15}
    expected = trace(field, grid_seeds(field.inside, 3), **options)
    assert_lines_are(result, "down", expected)
    assert {LineStatus.STOP_MASK, LineStatus.MAX_LENGTH, LineStatus.NODATA} <= set(expected.status)
    assert not {"flow_length", "path_deltas"} & set(result)


PIXELS = np.array([(3.25, 17.5), (20, 4), (99, 3), (7, 7)])


@pytest.mark.parametrize("form", ["zarr", "csv"])
def test_the_users_own_seeds(tmp_path, form):
    seeds = tmp_path / f"seeds.{form}"
    if form == "zarr":
        zarr.create_array(seeds, data=on_map(PIXELS), chunks=(3, 2))
    else:
        np.savetxt(seeds, PIXELS, delimiter=",", header="col,row", comments="")
    options = {"direction": "up", "n_paths": 0, **PLACE, **QUIET}
    with pytest.warns(gpuflow.GpuflowWarning, match="1 of 4 seeds are outside"):
        result = trace_streamlines(DEM, tmp_path / "out.zarr", seeds=seeds, **options)
    assert_lines_are(result, "up", trace(field(), PIXELS, "up"))


def test_seeds_in_other_forms_are_the_same_points(tmp_path):
    points, grid = on_map(PIXELS), open_dem(DEM, **PLACE).grid
    np.save(tmp_path / "seeds.npy", points)
    (tmp_path / "seeds.csv").write_text(
        "name;Y;X\n" + "".join(f"well;{y};{x}\n" for x, y in points)
    )
    for seeds in (points.tolist(), tmp_path / "seeds.npy", tmp_path / "seeds.csv"):
        np.testing.assert_array_equal(open_seeds(seeds, grid).frame(), points)


def test_other_seeds_are_refused_for_a_finished_result(tmp_path):
    options = {"direction": "up", "n_paths": 0, **QUIET}
    trace_streamlines(DEM, tmp_path / "out.zarr", seeds=[(3, 3)], **options)
    with pytest.raises(gpuflow.ResultConflictError):
        trace_streamlines(DEM, tmp_path / "out.zarr", seeds=[(3, 4)], **options)
    with pytest.raises(gpuflow.ResultConflictError):
        trace_streamlines(DEM, tmp_path / "out.zarr", seeds=[(3, 3)], pixel_size=2, **options)


ROW, COL = np.mgrid[:41, :100]
VALLEY = (100 + 2 * abs(ROW - 20.3) - 0.2 * COL).astype("f4")
DOWN = {"direction": "down", "n_paths": 0, **QUIET}


def test_a_river_crosses_a_small_void_and_a_large_one_is_reported(tmp_path):
    dem = VALLEY.copy()
    dem[19:22, 50:53] = np.nan
    result = trace_streamlines(dem, tmp_path / "crossed.zarr", **DOWN)
    assert float(result.flow_length[0, 20, 5]) == pytest.approx(94.5, rel=0.01)
    for name, remedy, option in [
        ("large", "raise --max-void", {"max_void": 8}),
        ("unfilled", "fill the DEM", {"fill": False}),
    ]:
        with pytest.warns(gpuflow.GpuflowWarning, match=f"of 4,091 .* voids inside .* {remedy}"):
            result = trace_streamlines(dem, tmp_path / name, **option, **DOWN)
        assert float(result.flow_length[0, 20, 5]) == pytest.approx(44.5, rel=0.01)


def test_a_river_ends_at_the_coast(tmp_path):
    dem = np.where(COL < 70, VALLEY, 0)
    with pytest.warns(gpuflow.GpuflowWarning, match="taken as sea"):
        result = trace_streamlines(dem, tmp_path / "sea.zarr", **DOWN)
    assert float(result.flow_length[0, 20, 5]) == pytest.approx(64.5, rel=0.01)
    result = trace_streamlines(dem, tmp_path / "land.zarr", sea_level="none", **DOWN)
    assert float(result.flow_length[0, 20, 5]) == pytest.approx(94.5, rel=0.01)


# On WGS 84, a degree at 60 north is 55,800 m along the parallel and 111,412 m along the meridian.
@pytest.mark.parametrize(
    ("crs", "cell", "corner", "sides", "is_metres"),
    [
        ("EPSG:4326", 1e-4, (8, 60.002), (5.58, 11.1412), True),
        ("EPSG:3857", 10, (1e6, 8_399_940), (5.0126, 5.0042), True),
        ("EPSG:2227", 10, (6e6, 2.1e6), (10, 10), False),
    ],
    ids=["degrees", "mercator", "feet"],
)
def test_lengths_are_on_the_ground(tmp_path, crs, cell, corner, sides, is_metres):
    place = {"crs": crs, "transform": (cell, 0, corner[0], 0, -cell, corner[1])}
    (dx, dy), limit = sides, 60 * sides[0]
    plane = 100 - 0.3 * COL - 0.15 * ROW * (dy / dx) ** 2  # It falls two columns to a row.
    result = loaded(trace_streamlines(plane, tmp_path / "out", max_length=limit, **place, **DOWN))
    assert result.flow_length[0, 0, 80] == pytest.approx(19.5 * np.hypot(dx, dy / 2), rel=1e-3)
    assert result.flow_length[0, 0, 0] == pytest.approx(limit)
    assert result.sca[0, 20:, 20].mean() == pytest.approx(20.5 * np.hypot(dx, dy / 2), rel=0.03)
    units = {result[name].units for name in ("length", "sca", "mean_length", "flow_length")}
    assert units == {"m" if is_metres else result.x.units}
    assert result.end.units == result.x.units


def test_pits_are_counted_in_a_warning(tmp_path):
    with pytest.warns(gpuflow.GpuflowWarning, match="12 downslope lines end in pits"):
        result = trace_streamlines(np.zeros((5, 6)), tmp_path / "out.zarr", fill=False, **QUIET)
    assert not loaded(result).length.any()
    assert streamline_summary(result).length_mean.isna().all()
    assert [len(points) for points in streamline_paths(result)] == [1] * 30


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"direction": "across"}, "'down', 'up' or 'both'"),
        ({"step": 0.7}, "0.001 to 0.5"),
        ({"max_length": 0}, "above 0"),
        ({"density": 1000}, "density must be a whole number from 1 to 64"),
        ({"n_paths": "some"}, "whole number"),
        ({"n_seeds": 0}, "n_seeds"),
        ({"fill": "no"}, "True or False"),
        ({"tile_size": 2}, "tile_size"),
        ({"max_void": -1}, "max_void"),
        ({"seeds": [(1, 1)], "density": 2}, "either seeds or a density"),
        ({"seeds": np.zeros((4, 3))}, r"\(n, 2\)"),
        ({"seeds": []}, r"\(n, 2\)"),
        ({"stop_mask": np.zeros((4, 3))}, "resample it"),
        ({"mask": np.zeros(DEM.shape)}, "no valid cell"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, words):
    with pytest.raises(gpuflow.InputError, match=words):
        trace_streamlines(DEM, tmp_path / "out.zarr", **options, **QUIET)
