"""A result of a user's function is reused only while the function still gives it."""

import json
import os
import sys
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import dask.array
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr

import gpuflow
from gpuflow.jobs.frames import sketches
from tests.gpuflow.helpers import files_under, flip_a_bit, random_frames, write_zarr

FRAMES = random_frames((32, 6, 10)) + 1
FRAMES[:4] = 0  # The shutter is still closed, so the first blocks show no change of a gain.
RUN = {"workers": 0, "device": "cpu", "block_frames": 2}
ONES = np.ones((6, 10))
ONE_HOT = np.where(np.arange(60).reshape(6, 10) == 17, 1 + 1e-9, 1)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GAIN", "2")


def npy_file():
    np.save("flat.npy", ONES)
    return lambda f: f * np.load("flat.npy"), lambda: np.save("flat.npy", ONE_HOT)


def json_file():
    write = Path("settings.json").write_text
    write('{"gain": 2}')
    return lambda f: f * json.loads(Path("settings.json").read_text())["gain"], partial(
        write, '{"gain": 3}'
    )


def hdf5_file():
    def write(values):
        with h5py.File("flat.h5", "w") as file:
            file["flat"] = values

    def corrected(f):
        with h5py.File("flat.h5") as file:
            return f * file["flat"][...]

    write(ONES)
    return corrected, partial(write, ONE_HOT)


def memory_map():
    np.save("flat.npy", ONES)
    flat = np.load("flat.npy", mmap_mode="r+")
    return lambda f: f * flat, partial(flat.fill, 2)


def lazy_dask_array():
    stored = zarr.create_array("flat.zarr", data=ONES)
    flat = dask.array.from_zarr("flat.zarr")
    return lambda f: f * flat.compute(), partial(stored.set_basic_selection, ..., ONE_HOT)


def lazy_xarray():
    xr.Dataset({"flat": (("y", "x"), ONES)}).to_zarr("flat.zarr", consolidated=False)
    flat = xr.open_zarr("flat.zarr", consolidated=False).flat
    stored = zarr.open_array("flat.zarr/flat", mode="r+")
    return lambda f: f * flat.values, partial(stored.set_basic_selection, ..., 3)


def environment():
    return lambda f: f * int(os.environ["GAIN"]), partial(os.environ.update, GAIN="3")


def partial_of_a_stored_array():
    flat = zarr.create_array("flat.zarr", data=ONES)
    return partial(np.multiply, flat), partial(flat.set_basic_selection, ..., 5)


def setting_found_by_name():
    settings, name = ModuleType("settings"), "gain"
    settings.gain = 2
    return lambda f: f * getattr(settings, name), partial(setattr, settings, "gain", 3)


def setting_of_a_library():
    sys.gpuflow_test_gain = 2
    return lambda f: f * sys.gpuflow_test_gain, partial(setattr, sys, "gpuflow_test_gain", 3)


def dtype_in_a_file():
    Path("dtype").write_text("f4")
    return lambda f: f.astype(Path("dtype").read_text()), partial(Path("dtype").write_text, "f8")


def order_of_pixels():
    np.save("order.npy", np.arange(10))
    return lambda f: f[..., np.load("order.npy")], partial(
        np.save, "order.npy", np.arange(10)[::-1]
    )


CHANGES = [
    npy_file,
    json_file,
    hdf5_file,
    memory_map,
    lazy_dask_array,
    lazy_xarray,
    environment,
    partial_of_a_stored_array,
    setting_found_by_name,
    setting_of_a_library,
    dtype_in_a_file,
    order_of_pixels,
]


def mapped(function, source=FRAMES, **options):
    return gpuflow.map_frames(source, "out", function, **RUN | options)


def summed(function, source=FRAMES, **options):
    return gpuflow.reduce_frames(source, "out", lambda f: function(f).sum(0), **RUN | options)


def interrupt(job, function):
    """Stop a run at frame 20, for a chunk that cannot be read until afterwards."""
    chunk = write_zarr(Path("in.zarr"), FRAMES, (2, 6, 10)) / "c/10/0/0"
    content = chunk.read_bytes()
    flip_a_bit(chunk, at=0)
    with pytest.raises(gpuflow.DamagedDataError):
        job(function, "in.zarr")
    chunk.write_bytes(content)


@pytest.mark.filterwarnings("ignore:.*lacks chunks")
@pytest.mark.parametrize("is_finished", [True, False], ids=["finished", "half"])
@pytest.mark.parametrize("job", [mapped, summed])
@pytest.mark.parametrize("make", CHANGES)
def test_a_change_that_the_code_does_not_show_is_noticed(make, job, is_finished):
    function, change = make()
    source = FRAMES if is_finished else "in.zarr"
    if is_finished:
        assert job(function).attrs == job(function).attrs
    else:
        interrupt(job, function)
    change()
    before = files_under("out")

    with pytest.raises(gpuflow.ResultConflictError, match="--overwrite"):
        job(function, source)

    assert files_under("out") == before
    expected = function(FRAMES) if job is mapped else function(FRAMES).sum(0)
    np.testing.assert_allclose(job(function, source, overwrite=True).result, expected, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*lacks chunks")
@pytest.mark.parametrize("job", [mapped, summed])
def test_unchanged_work_is_reused_for_two_calls_and_says_so(job, capsys):
    def logged(f):
        with Path("calls").open("a") as log:
            log.write(".")
        return f * 2.0

    interrupt(job, logged)
    Path("calls").write_text("")
    assert job(logged, "in.zarr").units_reused == 1 + 10
    assert Path("calls").read_text() == "." * (2 + 6)
    Path("calls").write_text("")
    capsys.readouterr()
    job(logged, "in.zarr")
    assert Path("calls").read_text() == ".."
    said = capsys.readouterr().err
    assert "Tried again on frames 4 to 5 and frames 30 to 31" in said
    assert "was reused" in said


def test_a_change_in_combine_is_noticed():
    def combine(a, b):
        return np.minimum(a + b, int(os.environ["GAIN"]))

    reduce = partial(gpuflow.reduce_frames, FRAMES, "out", lambda f: f.sum(0), combine, **RUN)
    assert reduce().attrs == reduce().attrs
    os.environ["GAIN"] = "3"
    with pytest.raises(gpuflow.ResultConflictError, match="now gives other values"):
        reduce()


@pytest.mark.parametrize("job", [mapped, summed])
def test_a_random_function_is_reused_until_it_changes_by_more_than_its_scatter(job):
    def noisy(f):
        return f * int(os.environ["GAIN"]) + np.random.default_rng().normal(0, 0.1, f.shape)

    assert job(noisy).attrs == job(noisy).attrs
    os.environ["GAIN"] = "3"
    with pytest.raises(gpuflow.ResultConflictError, match="now gives other values"):
        job(noisy)


def test_another_machine_may_round_otherwise_but_no_more(monkeypatch):
    def scaled(f):
        return f * float(os.environ["GAIN"])

    first = mapped(scaled).attrs
    monkeypatch.setattr(sketches, "socket", SimpleNamespace(gethostname=lambda: "elsewhere"))
    os.environ["GAIN"] = "2.0000002"
    assert mapped(scaled).attrs == first
    os.environ["GAIN"] = "2.001"
    with pytest.raises(gpuflow.ResultConflictError):
        mapped(scaled)


def test_one_masked_pixel_of_a_large_frame_shows_on_another_machine(monkeypatch):
    frames, mask = random_frames((2, 1024, 1024)) + 1000, np.ones((1024, 1024), "f4")
    np.save("mask.npy", mask)
    masked = partial(mapped, lambda f: f * np.load("mask.npy"), frames)
    masked()
    monkeypatch.setattr(sketches, "socket", SimpleNamespace(gethostname=lambda: "elsewhere"))
    mask[500, 77] = 0
    np.save("mask.npy", mask)
    with pytest.raises(gpuflow.ResultConflictError):
        masked()


def test_a_change_shows_where_only_one_block_holds_anything():
    function, change = environment()
    frames = np.zeros_like(FRAMES)
    frames[11] = 1
    mapped(function, frames)
    change()
    with pytest.raises(gpuflow.ResultConflictError, match="frames 10 to 11"):
        mapped(function, frames)


def test_a_released_map_is_repaired_without_losing_a_good_chunk(monkeypatch):
    with monkeypatch.context() as released:
        released.setattr("gpuflow.jobs.frames.mapping._SMALL_CHUNK_BYTES", 0)
        opened = mapped(np.sqrt)
    monkeypatch.setattr("gpuflow.jobs.frames.mapping._SMALL_CHUNK_BYTES", 1000)
    before = files_under("out/result")
    Path("out/result/c/7/0/0").unlink()
    mapped(np.sqrt)
    assert len(files_under("out/result").items() - before.items()) == 2
    np.testing.assert_array_equal(opened.result, np.sqrt(FRAMES))


def test_the_check_runs_on_the_workers_and_writes_nothing(threaded_cluster):
    def on_a_worker(f):
        from distributed import get_worker

        return f * int(os.environ["GAIN"]) * bool(get_worker())

    with threaded_cluster(1) as client:
        run = partial(gpuflow.map_frames, FRAMES, "out", on_a_worker, client=client, device="cpu")
        run()
        before = files_under(".")
        run()
        os.environ["GAIN"] = "3"
        with pytest.raises(gpuflow.ResultConflictError, match="now gives other values"):
            run()
    assert files_under(".") == before


def as_version_one_left_it():
    root = json.loads(Path("out/zarr.json").read_text())
    for name in ("spot_check", "arrays", "run", "made_from", "input_samples"):
        del root["attributes"][name]
    Path("out/zarr.json").write_text(json.dumps(root))


def test_a_released_map_is_held_against_its_own_values():
    function, change = environment()
    mapped(function)
    as_version_one_left_it()
    mapped(function)
    change()
    with pytest.raises(gpuflow.ResultConflictError, match="now gives other values"):
        mapped(function)


def test_a_released_reduction_is_reused_with_a_warning_unless_it_may_have_wrapped(monkeypatch):
    summed(np.sqrt)
    as_version_one_left_it()
    with pytest.warns(gpuflow.GpuflowWarning, match="keeps no record"):
        summed(np.sqrt)

    narrow = partial(gpuflow.reduce_frames, FRAMES, "out", lambda f: f[0] * 999, **RUN)
    with monkeypatch.context() as released:
        for module in ("code", "functions"):
            released.setattr(f"gpuflow.jobs.frames.{module}.wide", lambda dtype: dtype)
        released.setattr("gpuflow.jobs.frames.code._has_wrapped", lambda *_: False)
        narrow(overwrite=True)
    as_version_one_left_it()
    with pytest.raises(gpuflow.ResultConflictError, match="added up in uint16"):
        narrow()
