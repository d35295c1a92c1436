"""An input that is replaced by another of the same size and time."""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import zarr

import gpuflow
from gpuflow.runtime import run
from tests.gpuflow.helpers import random_frames
from tests.gpuflow.sum_job import SumJob

FRAMES = random_frames((12, 8, 8)) + 1


def hdf5(path, frames):
    with h5py.File(path, "w") as file:
        file["frames"] = frames


def folder(path, frames):
    path.mkdir()
    for number, frame in enumerate(frames):
        np.save(path / f"{number}.npy", frame)


WRITERS = {
    "in.npy": np.save,
    "in.tif": tifffile.imwrite,
    "in.h5": hdf5,
    "in.zarr": lambda p, f: zarr.create_array(p, data=f, chunks=(1, 8, 8), compressors=None),
    "in": folder,
}


def unpack(path, frames):
    """As from an archive, which gives every file one time."""
    shutil.rmtree(path, ignore_errors=True)
    WRITERS[path.name](path, frames)
    for file in (path, *path.rglob("*")):
        os.utime(file, (1_700_000_000, 1_700_000_000))


@pytest.mark.parametrize("fail_at", [None, (0, 6)], ids=["finished", "half"])
@pytest.mark.parametrize("name", WRITERS)
def test_one_other_sample_in_a_small_input_is_noticed(tmp_path, name, fail_at):
    path, changed = tmp_path / name, FRAMES.copy()
    changed[3, 4, 5] += 1
    unpack(path, FRAMES)
    try:
        run(SumJob(path, fail_at=fail_at, step_frames=1), tmp_path / "out")
    except OSError:
        assert fail_at
    unpack(path, changed)
    with pytest.raises(gpuflow.ResultConflictError, match=r"content of .* has changed"):
        run(SumJob(path, step_frames=1), tmp_path / "out")
    unpack(path, FRAMES)
    assert run(SumJob(path, step_frames=1), tmp_path / "out").units_reused == (6 if fail_at else 0)


def test_a_large_input_is_sampled_throughout(tmp_path):
    path, frames = tmp_path / "in.npy", np.zeros((40, 512, 512), "u2")
    unpack(path, frames)
    gpuflow.measure_pedestal(path, tmp_path / "out")
    frames[17] = 1
    unpack(path, frames)
    with pytest.raises(gpuflow.ResultConflictError, match="has changed"):
        gpuflow.measure_pedestal(path, tmp_path / "out")


def test_a_map_is_watched_like_the_frames(tmp_path):
    options = {"n_bins": 4, "xmin": 0, "xmax": 20, "pedestal": (dark := Path(tmp_path, "in.npy"))}
    unpack(dark, np.zeros((8, 8)))
    gpuflow.pixel_histogram(FRAMES, tmp_path / "out", **options)
    unpack(dark, np.ones((8, 8)))
    with pytest.raises(gpuflow.ResultConflictError, match="pedestal"):
        gpuflow.pixel_histogram(FRAMES, tmp_path / "out", **options)
