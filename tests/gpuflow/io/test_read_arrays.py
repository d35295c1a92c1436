"""Arrays from Python, the rules for shapes, and the checks that every reader's tests use."""

import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr

from gpuflow.errors import InputError
from gpuflow.io.readers import open_frames


def noise(shape=(7, 9, 11), dtype="u2", seed=0):
    rng = np.random.default_rng(seed)
    return rng.integers(0, 256 ** min(np.dtype(dtype).itemsize, 2), shape).astype(dtype)


def whole(source):
    return tuple(slice(0, length) for length in source.shape)


def read(source, region=None):
    region = region or whole(source)
    out = np.full([part.stop - part.start for part in region], 77, source.dtype)
    source.read(region, out)
    return out


def assert_holds(source, expected):
    """The whole, and from a pickled copy ragged regions into strided buffers, in threads."""
    assert source.shape == expected.shape
    assert source.dtype == expected.dtype.newbyteorder("=")
    assert len(source.chunks) == expected.ndim
    assert min(source.chunks) >= 1
    np.testing.assert_array_equal(read(source), expected)
    copy = pickle.loads(pickle.dumps(source))
    assert copy.fingerprint() == json.loads(json.dumps(source.fingerprint(), allow_nan=False))
    assert list(copy.stamps(whole(copy))) == list(source.stamps(whole(source)))

    def check_region(seed):
        rng = np.random.default_rng(seed)
        region = [slice(*sorted(rng.choice(n + 1, 2, replace=not n).tolist())) for n in copy.shape]
        region = (*region[: seed + 1], *whole(copy)[seed + 1 :])
        padded = np.zeros([2 * n for n in expected[region].shape], copy.dtype)
        out = padded[(slice(None, None, 2),) * expected.ndim]
        copy.read(region, out)
        np.testing.assert_array_equal(out, expected[region])
        out[...] = 0
        assert not padded.any()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(check_region, range(4)))


KINDS = {
    "numpy": lambda a: a,
    "big-endian Fortran": lambda a: np.asfortranarray(a.astype(">u2")),
    "dask": lambda a: da.from_array(a, chunks=((3, 4), 5, 11)),
    "xarray": xr.DataArray,
    "time last": lambda a: xr.DataArray(np.moveaxis(a, 0, 2), dims=("y", "x", "time")),
    "dataset": lambda a: xr.Dataset({"frames": (("t", "y", "x"), a), "dark": ("t", a[:, 0, 0])}),
    "lazy xarray": lambda a: xr.DataArray(da.from_array(a, chunks=4)),
    "zarr in memory": lambda a: zarr.create_array({}, data=a, chunks=(4, 9, 11)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_arrays_and_their_shared_copies(kind, tmp_path):
    frames = noise()
    source = open_frames(KINDS[kind](frames))
    assert_holds(source, frames)
    assert source.fingerprint() == open_frames(frames).fingerprint()
    shared = source.shared_through(str(tmp_path / "new"))
    assert_holds(shared, frames)
    assert (shared.fingerprint(), shared.chunks) == (source.fingerprint(), source.chunks)
    assert list(shared.stamps(whole(shared))) == list(source.stamps(whole(source))) == []
    np.testing.assert_array_equal(np.load(shared.local_paths()[0]), frames)
    assert open_frames(shared) is shared


def test_sharing_through_a_url_and_an_unwritable_folder(tmp_path):
    source = open_frames(noise())
    assert_holds(source.shared_through(f"memory://{tmp_path.name}"), noise())
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Cannot copy the array"):
        source.shared_through(str(tmp_path / "file"))


def test_the_hash_is_computed_once_and_sees_the_last_pixel(monkeypatch):
    monkeypatch.setattr("gpuflow.io.readers.memory.CHUNK_BYTES", 1)
    frames, computed = noise(), []
    lazy = da.from_array(frames, chunks=(2, 9, 11)).map_blocks(
        lambda block: computed.append(len(block)) or block, meta=frames[:0]
    )
    source = open_frames(lazy)
    assert not computed
    before = source.fingerprint()
    assert source.fingerprint() == before == open_frames(frames).fingerprint()
    assert computed == [2, 2, 2, 1]
    frames[-1, -1, -1] ^= 1
    assert open_frames(frames).fingerprint() != before


@pytest.mark.parametrize(
    ("stored", "shape"),
    [
        ((5, 6), (1, 5, 6)),
        ((1, 1, 6), (1, 1, 6)),
        ((7, 5, 3), (7, 5, 3)),
        ((1, 7, 5, 6), (7, 5, 6)),
        ((7, 1, 1, 5, 6), (7, 5, 6)),
        ((1, 5, 6, 3), (1, 5, 6, 3)),
        ((1, 7, 5, 6, 4), (7, 5, 6, 4)),
        ((7, 5, 6, 1), (7, 5, 6)),
        ((0, 5, 6), (0, 5, 6)),
    ],
)
def test_shapes(stored, shape, tmp_path):
    frames = noise(stored)
    np.save(tmp_path / "a.npy", np.asfortranarray(frames))
    for source in (frames, tmp_path / "a.npy", open_frames(frames).shared_through(str(tmp_path))):
        assert_holds(open_frames(source), frames.reshape(shape))


def test_named_axes_settle_what_is_colour():
    image = noise((5, 6, 3))
    assert_holds(open_frames(xr.DataArray(image, dims=("y", "x", "band"))), image[None])
    assert open_frames(xr.DataArray(image[None], dims=("t", "z", "y", "x"))).shape == (5, 6, 3)


def test_files_behind_arrays_are_reported(tmp_path):
    np.save(tmp_path / "a.npy", noise())
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    assert open_frames(mapped).local_paths() == [str(tmp_path / "a.npy")]
    KINDS["dataset"](noise()).to_zarr(tmp_path / "a.zarr", consolidated=False)
    source = open_frames(xr.open_zarr(tmp_path / "a.zarr", consolidated=False, chunks=None))
    assert source.local_paths() == [str(tmp_path / "a.zarr")]
    assert_holds(source, noise())


class OnDevice:
    __cuda_array_interface__ = None


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros(5), r"shape \(5,\), which is not a stack"),
        (np.zeros((2, 0, 6)), r"shape \(2, 0, 6\), so its frames have no pixels"),
        (np.zeros((2, 2), "U1"), r"shape \(2, 2\)\), not real numbers"),
        (np.zeros((2, 2), complex), "not real numbers"),
        (np.ma.zeros((2, 2)), "filled"),
        (da.ma.masked_equal(da.zeros((2, 2)), 0), "filled"),
        (OnDevice(), r"array.get\(\)"),
        (da.zeros((2, 2))[da.zeros(2) > 0], "compute_chunk_sizes"),
        (xr.Dataset({"dark": ("x", [1])}), r"no variable called 'frames'.*\(dark\)"),
        (xr.Dataset(attrs={"creator": "gpuflow", "complete": False}), "unfinished"),
        ([np.zeros((2, 2))], "numpy.stack"),
        ([], "empty"),
        (None, "NoneType"),
    ],
)
def test_refusals(source, message):
    with pytest.raises(InputError, match=message):
        open_frames(source)


def test_optional_packages_are_not_imported_early():
    code = "import sys, gpuflow.io.readers; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"tifffile", "PIL", "imagecodecs", "dask.array", "xarray"} & set(loaded)
