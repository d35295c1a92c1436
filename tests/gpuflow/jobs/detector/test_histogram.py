import tracemalloc
import warnings
from contextlib import nullcontext

import dask.array as da
import numpy as np
import pytest
import xarray as xr

import gpuflow
from gpuflow.jobs.detector import selection
from tests.gpuflow.helpers import assert_histogram, random_frames, write_zarr

BINS = {"n_bins": 7, "xmin": 2.0, "xmax": 16.5}


def run(source, out, **options):
    return gpuflow.pixel_histogram(source, out, **{**BINS, "quiet": True, **options})


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_counts_equal_a_brute_force(tmp_path, device, dtype):
    frames = random_frames((23, 5, 9), dtype)
    if dtype == "float32":
        frames[3, 1], frames[4, 2], frames[5, 3] = np.nan, np.inf, -np.inf
    store = write_zarr(tmp_path / "in.zarr", frames, (4, 5, 9))

    result = run(store, tmp_path / "out.zarr", device=device)

    assert_histogram(result, frames, **BINS)
    assert result.attrs["backend"] == device


@pytest.mark.parametrize("workers", range(5))
def test_chunking_and_worker_count_change_nothing(tmp_path, threaded_cluster, monkeypatch, workers):
    rng = np.random.default_rng(workers)
    with threaded_cluster(workers) if workers else nullcontext() as client:
        where = {"client": client} if workers else {"workers": 0}
        # Shrunk, so that small frames get several tiles, several bands and ragged chunks of counts.
        for chunk_bytes in (200, 900, 1 << 24):
            monkeypatch.setattr(selection, "CHUNK_BYTES", chunk_bytes)
            monkeypatch.setattr(selection, "_MIN_TILE_PIXELS", int(rng.choice([8, 4096])))
            shape = rng.integers(1, (25, 8, 8))
            frames = random_frames(tuple(shape), seed=workers) + 1
            chunks = tuple(rng.integers(1, shape + 2).tolist())
            store = write_zarr(tmp_path / f"in{chunk_bytes}", frames, chunks)

            result = run(store, tmp_path / f"out{chunk_bytes}", **where)

            assert_histogram(result, frames, **BINS)
            assert len(result.attrs["devices"]) == max(1, workers)


def test_partials_from_different_workers_meet_in_a_tree(tmp_path, threaded_cluster, watch):
    frames = random_frames((60, 4, 5)) + 1
    store = write_zarr(tmp_path / "in.zarr", frames, (2, 4, 5))

    with threaded_cluster(3) as client:
        tasks = watch(client)
        plan = run(store, tmp_path / "out.zarr", client=client, dry_run=True)
        result = run(store, tmp_path / "out.zarr", client=client)

    (root,) = tasks.named("store")
    assert tasks.merge_levels(root) == result.attrs["merge_levels"] == 2
    assert len(tasks.workers_below(root)) == 3
    assert any(
        len({tasks.workers[key] for key in tasks.inputs[merge]}) > 1
        for merge in tasks.named("merge")
    )
    assert len(tasks.named("histogram")) == result.attrs["tasks"] == plan.n_tasks
    assert len(tasks.named("merge")) == plan.n_merges
    assert_histogram(result, frames, **BINS)


def test_plain_xarray_opens_the_result_without_a_warning(tmp_path):
    run(random_frames(), tmp_path / "out.zarr")

    with warnings.catch_warnings(action="error"):
        result = xr.open_zarr(tmp_path / "out.zarr")

    assert set(result.data_vars) == {"counts", "underflow", "overflow", "invalid", "saturated"}
    assert result.counts.dims == ("row", "col", "bin")
    assert (result.counts.dtype, result.counts.units) == (np.uint32, "count")
    assert isinstance(result.counts.data, da.Array)
    np.testing.assert_allclose(result.coords["bin_edges"], np.linspace(2, 16.5, 8))
    np.testing.assert_allclose(result.coords["bin"], 2 + (np.arange(7) + 0.5) * 14.5 / 7)
    assert result.attrs["parameters"] == {
        **BINS,
        "storage_dtype": "uint32",
        "frames": [0, 40],
        "roi": [[0, 6], [0, 10]],
        "invalid_value": None,
    }
    assert result.attrs["input"]["shape"] == [40, 6, 10]
    assert result.attrs["versions"]["gpuflow"] == gpuflow.__version__
    assert (result.format_version, result.complete, result.units_reused) == (1, True, 0)
    assert "hides every GPU" in result.cpu_fallback or "no NVIDIA GPU" in result.cpu_fallback
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.zarr"]
    assert not (tmp_path / "out.zarr/_progress").exists()


def test_arrays_in_memory_reach_the_workers(tmp_path, threaded_cluster):
    frames = random_frames()
    forms = {"numpy": frames, "dask": da.from_array(frames, 7), "xarray": xr.DataArray(frames)}
    with threaded_cluster(2) as client:
        results = {name: run(form, tmp_path / name, client=client) for name, form in forms.items()}

    for name, result in results.items():
        assert_histogram(result, frames, **BINS)
        assert run(frames, tmp_path / name).finished == result.finished
    frames[39, 5, 9] += 1
    for name in forms:
        with pytest.raises(gpuflow.ResultConflictError, match="another input"):
            run(frames, tmp_path / name)


@pytest.mark.parametrize("workers", [0, 2])
def test_saturation_survives_merges_and_is_reported(tmp_path, threaded_cluster, workers):
    frames = np.ones((300, 1, 2), np.uint16)
    frames[:100, 0, 1] = 0
    options = {"n_bins": 2, "xmin": 0, "xmax": 2, "storage_dtype": "uint8"}

    cluster = threaded_cluster(workers) if workers else nullcontext()
    with cluster as client, pytest.warns(gpuflow.GpuflowWarning, match="^45 samples"):
        result = run(frames, tmp_path / "out.zarr", client=client, **options)

    assert result.counts.values.tolist() == [[[0, 255], [100, 200]]]
    assert result.saturated.values.tolist() == [[45, 0]]


def test_float_storage(tmp_path):
    frames = random_frames()
    result = run(frames, tmp_path / "out.zarr", storage_dtype="float32")
    assert result.counts.dtype == np.float32
    assert_histogram(result, frames, **BINS)


@pytest.mark.parametrize("shape", [(0, 3, 4), (1, 3, 4), (1, 1, 1)])
def test_no_frames_or_one(tmp_path, device, shape):
    frames = random_frames(shape)
    assert_histogram(run(frames, tmp_path / "out.zarr", device=device), frames, **BINS)


@pytest.mark.parametrize(
    ("frames", "options", "message"),
    [
        (np.zeros((2, 5, 5, 3), np.uint8), {}, r"3 channels \(red, green, blue\).*--channel"),
        (np.zeros((2, 5, 5), np.float16), {}, "must be one of uint8, .*not float16"),
        (random_frames(), {"n_bins": 0}, "n_bins must be a whole number from 1 to"),
        (random_frames(), {"xmax": 2}, "xmin must be below xmax"),
        (random_frames(), {"storage_dtype": "int8"}, "storage_dtype must be one of"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, frames, options, message):
    with pytest.raises(gpuflow.InputError, match=message):
        run(frames, tmp_path / "out.zarr", **options)
    assert not list(tmp_path.iterdir())


def test_memory_stays_flat_and_within_the_plan(tmp_path):
    def peak_and_planned(n_frames):
        path = tmp_path / f"{n_frames}.raw"
        with path.open("wb") as file:
            file.truncate(n_frames * 128 * 128 * 2)
        source = gpuflow.open_frames(path, frame_shape=(128, 128), dtype="uint16")
        out, options = tmp_path / f"{n_frames}.zarr", {"n_bins": 256, "xmin": 0, "xmax": 256}
        planned = dict(run(source, out, dry_run=True, **options).host_memory)
        del planned["Python and libraries"]
        tracemalloc.start()
        try:
            result = run(source, out, **options)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert (result.counts[..., 0] == n_frames).all()
        return peak, sum(planned.values())

    run(random_frames(), tmp_path / "compiles.zarr")
    (short, _), (long, planned) = peak_and_planned(8192), peak_and_planned(16_384)

    assert long < 1.1 * short
    assert long <= planned
