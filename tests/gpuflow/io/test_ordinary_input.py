"""Whatever form the frames come in, the command gives the same histogram."""

import h5py
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

import gpuflow
from tests.gpuflow.helpers import assert_histogram, random_frames
from tests.gpuflow.io.raw_sets import write_raw_set


def ome_zarr(path, frames):
    axes = [{"name": name} for name in "tczyx"]
    scales = [{"version": "0.4", "axes": axes, "datasets": [{"path": "0"}]}]
    group = zarr.create_group(path, zarr_format=2, attributes={"multiscales": scales})
    group.create_array("0", data=frames[:, None, None], chunks=(2, 1, 1, 4, 4))
    (path / ".DS_Store").touch()


def folder_of(suffix, save):
    def write(path, frames):
        path.mkdir()
        for stray in (".DS_Store", f"._frame1.{suffix}", "Thumbs.db", "notes.txt"):
            (path / stray).write_bytes(b"\0\5\26\7")
        for number, frame in enumerate(frames, 8):
            save(path / f"frame{number}.{suffix}", frame)

    return write


def hdf5(path, frames):
    with h5py.File(path, "w") as file:
        file["entry/data/data"] = frames.astype(">u2")


def raw_set(path, frames):
    path.mkdir()
    write_raw_set(path, frames, ports=(2, 1))
    (path / "._run_master_0.json").touch()


MAY_BE_EMPTY = {
    "a.npy": lambda path, frames: np.save(path, np.asfortranarray(frames, ">u2")),
    "v2.zarr": lambda path, frames: zarr.create_array(
        path, data=frames.astype(">u2"), chunks=(2, 6, 10), zarr_format=2, order="F"
    ),
    "sharded.zarr": lambda path, frames: zarr.create_array(
        path, data=frames, chunks=(1, 3, 10), shards=(2, 6, 10)
    ),
    "a.ome.zarr": ome_zarr,
    "a.NXS": hdf5,
    "raw": raw_set,
}
FORMS = MAY_BE_EMPTY | {
    "imagej.TIF": lambda path, frames: tifffile.imwrite(
        path, frames, imagej=True, byteorder=">", metadata={"axes": "TYX"}
    ),
    "big.tiff": lambda path, frames: tifffile.imwrite(path, frames, bigtiff=True),
    "tiffs": folder_of("TIF", tifffile.imwrite),
    "pngs": folder_of("png", lambda path, frame: Image.fromarray(frame).save(path)),
}


@pytest.mark.parametrize(
    ("name", "count"),
    [(name, count) for name in FORMS for count in (0, 1, 5) if count or name in MAY_BE_EMPTY],
)
def test_each_form(tmp_path, command, name, count):
    folder = tmp_path / "Mess ung [größe] 测量 100% #1"
    folder.mkdir()
    frames = random_frames((count, 6, 10), high=2000) + 1
    FORMS[name](folder / name, frames)
    np.testing.assert_array_equal(gpuflow.open_frames(folder / name).fetch(()), frames)
    options = ("--bins", 4, "--range", 0, 1600, "--workers", 0, "--quiet")
    status, _, errors = command("histogram", folder / name, folder / "out.zarr", *options)
    assert (status, errors if count else "") == (0, "")
    assert_histogram(gpuflow.open_result(folder / "out.zarr"), frames, 4, 0, 1600)
