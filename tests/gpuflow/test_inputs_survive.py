"""No flag makes a plot, an export or a job write over what a result is made from."""

import json
import shutil
from pathlib import Path

import dask.array
import h5py
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from PIL import Image

import gpuflow
from tests.gpuflow.helpers import files_under, random_frames

FRAMES = random_frames((40, 6, 8), "uint8") + 1
RUN = {"device": "cpu", "quiet": True}
BINS = {"n_bins": 4, "xmin": 0, "xmax": 20}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def write_hdf5(name="run.h5"):
    with h5py.File(name, "w") as file:
        file["entry/frames"] = FRAMES
    return name


def write_pictures(suffix=".png", count=40):
    Path("run [1]").mkdir()
    files = [f"run [1]/f{number:02}{suffix}" for number in range(count)]
    for file, frame in zip(files, FRAMES, strict=False):
        Image.fromarray(frame).save(file)
    return files


def saved(name, values):
    np.save(name, values)
    return name


def behind_dask():
    files = write_pictures(".tif", 3)
    lazy = (dask.delayed(tifffile.imread)(file) for file in files)
    return dask.array.stack([dask.array.from_delayed(f, (6, 8), "u1") for f in lazy]), files[1]


def virtual():
    layout = h5py.VirtualLayout(FRAMES.shape, FRAMES.dtype)
    layout[:] = h5py.VirtualSource(write_hdf5(), "entry/frames", FRAMES.shape)
    with h5py.File("master.h5", "w") as file:
        file.create_virtual_dataset("frames", layout)
    return "master.h5", "run.h5"


def linked():
    Path("link.npy").symlink_to(saved("run.npy", FRAMES))
    return "run.npy", "link.npy"


#: Each gives a source, and a file of it that a plot or an export could be told to write.
BY_PATH = {
    "a picture of a folder": lambda: ("run [1]", write_pictures()[7]),
    "one of a few": lambda: ("run [1]", write_pictures(".tif", 3)[2]),
    "a list": lambda: ((files := write_pictures()), files[20]),
    "a dataset": lambda: (f"{write_hdf5()}::entry/frames", "run.h5"),
    "a link": linked,
}
SOURCES = {
    **BY_PATH,
    "a virtual dataset": virtual,
    "a memory map": lambda: (np.load(saved("run.npy", FRAMES), mmap_mode="r")[2:], "run.npy"),
    "h5py": lambda: (h5py.File(write_hdf5())["entry/frames"], "run.h5"),
    "Dask over h5py": lambda: (dask.array.from_array(SOURCES["h5py"]()[0]) + 1, "run.h5"),
    "delayed reads": behind_dask,
    "an earlier job's input": lambda: (
        gpuflow.ingest(saved("run.npy", FRAMES), "frames.zarr", **RUN).frames * 2,
        "run.npy",
    ),
}


def assert_spared(result, file):
    before = files_under(".")
    write = gpuflow.plot if file.endswith(".png") else gpuflow.export
    options = {"arrays": ["pedestal"]} if file.endswith(".npy") and result == "out" else {}
    with pytest.raises(gpuflow.InputError, match="is an input of this result"):
        write(result, file, overwrite=True, **options)
    assert files_under(".") == before


@pytest.mark.parametrize("name", SOURCES)
def test_a_source_is_spared(name):
    source, file = SOURCES[name]()
    gpuflow.measure_pedestal(source, "out", **RUN)
    assert_spared("out", file)


@pytest.mark.parametrize("name", BY_PATH)
def test_so_is_that_of_a_released_result(name):
    source, file = BY_PATH[name]()
    gpuflow.measure_pedestal(source, "out", **RUN)
    root = json.loads(Path("out/zarr.json").read_text())
    del root["attributes"]["made_from"]
    Path("out/zarr.json").write_text(json.dumps(root))
    assert_spared("out", file)


def test_so_is_one_that_has_moved_with_its_result(monkeypatch):
    gpuflow.measure_pedestal(write_hdf5(), "out", **RUN)
    monkeypatch.chdir(shutil.copytree(".", "../copy"))
    assert_spared("out", "run.h5")


def test_so_are_maps_tables_and_the_files_of_a_function():
    gpuflow.pixel_histogram(FRAMES, "counts", pedestal=write_pictures()[0], **BINS, **RUN)
    assert_spared("counts", "run [1]/f00.png")
    Path("shifts.csv").write_text("1,0,2,0,1,3,0,0,1\n" * 40)
    gpuflow.warp_stack(FRAMES, "warped", transforms="shifts.csv", **RUN)
    assert_spared("warped", "shifts.csv")
    saved("dark.npy", FRAMES[0])
    gpuflow.map_frames(FRAMES, "mapped", lambda f: f - np.load("dark.npy"), **RUN)
    assert_spared("mapped", "dark.npy")


def test_an_export_to_the_input_folder_spares_it_and_replaces_itself():
    files = write_pictures()
    result = gpuflow.measure_pedestal("run [1]", "out", **RUN)
    before = files_under("run [1]")
    for _ in range(2):
        gpuflow.export(result, "run [1]", overwrite=True)
        gpuflow.plot(result, "run [1]/figure.png", overwrite=True)
    assert len(files) < len(files_under("run [1]"))
    assert files_under("run [1]").items() >= before.items()


def test_python_asks_before_it_replaces_a_picture_and_keeps_it_private():
    result = gpuflow.measure_pedestal(FRAMES, "out", **RUN)
    (picture := Path("mine.png")).touch(mode=0o600)
    with pytest.raises(gpuflow.InputError, match="exists"):
        gpuflow.plot(result, picture)
    gpuflow.plot(result, picture, overwrite=True)
    assert (picture.read_bytes()[:4], picture.stat().st_mode & 0o777) == (b"\x89PNG", 0o600)


def opened():
    return gpuflow.open_result("run.zarr").frames


JOBS = {
    "arithmetic": lambda out: gpuflow.ingest(opened() - opened()[0], **out),
    "joined": lambda out: gpuflow.ingest(xr.concat([opened(), opened()], "frame"), **out),
    "no Dask": lambda out: gpuflow.ingest(xr.open_zarr("run.zarr", chunks=None).frames[1:], **out),
    "over Zarr": lambda out: gpuflow.ingest(
        dask.array.from_array(zarr.open("run.zarr/frames")), **out
    ),
    "a map": lambda out: gpuflow.pixel_histogram(
        FRAMES, pedestal=opened().mean("frame"), **BINS, **out
    ),
    "a closure": lambda out: (
        lambda dark: gpuflow.map_frames(FRAMES, function=lambda f: f - dark.values, **out)
    )(opened()[0]),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_does_not_replace_what_is_behind_a_lazy_array(name):
    gpuflow.ingest(FRAMES, "run.zarr", **RUN)
    before = files_under(".")
    with pytest.raises(gpuflow.InputError, match="holds the input"):
        JOBS[name]({"out": "run.zarr", "overwrite": True, **RUN})
    assert files_under(".") == before
    JOBS[name]({"out": "other.zarr", **RUN})


def test_what_only_mentions_the_output_does_not_block_it():
    settings = {"out": "out.zarr", "gain": 2}
    for overwrite in (False, False, True):
        gpuflow.map_frames(
            FRAMES, "out.zarr", lambda f: f * settings["gain"], overwrite=overwrite, **RUN
        )
    loaded = gpuflow.open_result("out.zarr").result.values
    result = gpuflow.ingest(loaded, "out.zarr", overwrite=True, **RUN)
    np.testing.assert_array_equal(result.frames, FRAMES * 2)


def test_a_path_that_is_made_as_the_code_runs_is_spared_too():
    stem, dark = saved("dark.npy", FRAMES[0])[:4], "dark"
    gpuflow.map_frames(FRAMES, "mapped", lambda f: f - np.load(f"{stem}.npy"), **RUN)
    assert_spared("mapped", "dark.npy")
    lazy = dask.array.from_delayed(dask.delayed(lambda s: np.load(s + ".npy"))(stem), (6, 8), "u1")
    gpuflow.measure_pedestal(lazy, "out", **RUN)
    assert_spared("out", "dark.npy")

    gpuflow.measure_pedestal(FRAMES, dark, **RUN)
    before = files_under(dark)
    with pytest.raises(gpuflow.InputError, match="holds the input"):
        gpuflow.map_frames(
            FRAMES, dark, lambda f: f - zarr.open(f"{dark}/pedestal")[:], overwrite=True, **RUN
        )
    assert files_under(dark) == before
