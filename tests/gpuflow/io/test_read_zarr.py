"""Zarr arrays and groups."""

import os
import shutil

import fsspec.config
import numcodecs
import numpy as np
import pytest
import zarr
from zarr.storage import FsspecStore

from gpuflow.errors import DamagedDataError, InputError
from gpuflow.io.readers import open_frames, zarr_store
from tests.gpuflow.io.test_read_arrays import assert_holds, noise, read, whole

# Options of an array, and the key of the object that holds its last frame.
STORES = {
    "v3": ({}, "c/2/0/0"),
    "v3 blosc": ({"compressors": zarr.codecs.BloscCodec()}, "c/2/0/0"),
    "v3 big-endian": (
        {"serializer": zarr.codecs.BytesCodec(endian="big"), "compressors": None},
        "c/2/0/0",
    ),
    "sharded": ({"shards": (6, 9, 11)}, "c/1/0/0"),
    "v2 blosc": ({"zarr_format": 2, "compressors": numcodecs.Blosc()}, "2.0.0"),
    "v2 big-endian Fortran": ({"zarr_format": 2, "order": "F", "dtype": ">u2"}, "2.0.0"),
}


def write(path, **options):
    options = {"dtype": "u2", "chunks": (3, 9, 11), **options}
    array = zarr.create_array(path, shape=(7, 9, 11), **options)
    array[:] = noise()
    return array


def write_ours(path, options=None, **attributes):
    ours = {"creator": "gpuflow"}
    root = {**ours, "format_version": 1, "complete": True, **attributes}
    zarr.create_group(path, attributes=root)
    write(path, name="frames", attributes=ours, **(options or {}))
    return path


@pytest.mark.parametrize("kind", STORES)
def test_arrays(tmp_path, kind):
    options, key = STORES[kind]
    write(tmp_path, **options)
    source = open_frames(tmp_path)
    assert_holds(source, noise())
    assert source.chunks == (3, 9, 11)
    assert source.local_paths() == [str(tmp_path)]

    last = (slice(6, 7), slice(2, 3), slice(0, 11))
    before = list(source.stamps(whole(source)))
    assert [stamp.name for stamp in source.stamps(last)] == [f"{tmp_path}/{key}"]
    os.utime(tmp_path / key, (1, 1))
    assert [stamp.name for stamp in source.stamps(whole(source)) if stamp not in before] == [
        f"{tmp_path}/{key}"
    ]

    for size in ((tmp_path / key).stat().st_size - 3, 0):
        os.truncate(tmp_path / key, size)
        with pytest.raises(DamagedDataError, match=f"{tmp_path}/{key}"):
            read(source)

    (tmp_path / key).unlink()
    assert [stamp.version for stamp in source.stamps(last)] == [None]
    assert not read(source, last).any()


def test_tiled_chunks_at_a_url(tmp_path):
    url = f"memory://{tmp_path.name}/a.zarr"
    array = write(url, chunks=(4, 5, 6), compressors=zarr.codecs.BloscCodec())
    assert_holds(open_frames(url), noise())
    assert len(list(open_frames(array).stamps(whole(array)))) == 8


def test_objects_go_by_url_unless_it_would_lose_options(tmp_path, monkeypatch):
    url = f"memory://{tmp_path.name}/a.zarr"
    write(url)
    monkeypatch.setitem(fsspec.config.conf, "memory", {"client": {"region": "a"}})
    assert open_frames(zarr.open_array(FsspecStore.from_url(url))).location.endswith("/a.zarr")
    source = open_frames(zarr.open_array(FsspecStore.from_url(url, {"client": {"region": "b"}})))
    assert source.location == "array in memory"
    np.testing.assert_array_equal(read(source), noise())


def test_the_fingerprint_has_metadata_but_not_attributes(tmp_path):
    array = write(tmp_path, dtype="f4", fill_value=np.nan)
    source = open_frames(tmp_path)
    array.attrs["note"] = "new"
    assert open_frames(tmp_path).fingerprint() == source.fingerprint()
    assert_holds(source, noise().astype("f4"))
    stale = open_frames(tmp_path)
    write(tmp_path, dtype="f4", fill_value=1, overwrite=True)
    assert open_frames(tmp_path).fingerprint() != source.fingerprint()
    with pytest.raises(DamagedDataError, match="changed after it was opened"):
        read(stale)


def test_the_array_is_opened_once(tmp_path, monkeypatch):
    write(tmp_path)
    source = open_frames(tmp_path)
    read(source)
    monkeypatch.delattr(zarr_store, "_open_node")
    np.testing.assert_array_equal(read(source), noise())
    assert len(list(source.stamps(whole(source)))) == 3


@pytest.mark.parametrize("version", [2, 3])
def test_groups(tmp_path, version):
    group = zarr.create_group(tmp_path, zarr_format=version)
    (tmp_path / ".DS_Store").touch()
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="no stack of frames"):
        open_frames(tmp_path)
    array = group.create_array("run/a", data=noise())
    group.create_array("mask", data=noise()[0])
    for source in (tmp_path, f"{tmp_path}::run/a", tmp_path / "run/a", tmp_path / "run", array):
        assert open_frames(source).location == f"{tmp_path}/run/a"
    assert_holds(open_frames(f"{tmp_path}::/mask"), noise()[:1])

    group.create_array("b", data=noise())
    with pytest.raises(InputError, match=rf"b \(7, 9, 11\), .*run/a .*{tmp_path}::b"):
        open_frames(group)
    with pytest.raises(InputError, match="choose from: b, mask, run/a"):
        open_frames(f"{tmp_path}::c")
    with pytest.raises(InputError, match=r"did you mean .*/mask"):
        open_frames(tmp_path / "masks")
    with pytest.raises(InputError, match="is a single array"):
        open_frames(f"{tmp_path}/b::c")
    with pytest.raises(InputError, match="records its own shape"):
        open_frames(tmp_path, dtype="u2")
    group.create_array("frames", data=noise(seed=1))
    np.testing.assert_array_equal(read(open_frames(group)), noise(seed=1))


def test_a_group_in_memory():
    group = zarr.create_group({})
    group.create_array("run", data=noise())
    np.testing.assert_array_equal(read(open_frames(group)), noise())


@pytest.mark.parametrize(("version", "image"), [(2, ""), (3, ""), (2, "0")])
def test_ome_zarr(tmp_path, version, image):
    frames = noise((7, 9, 4))
    scales = {"multiscales": [{"datasets": [{"path": "s0"}, {"path": "s1"}]}]}
    root = zarr.create_group(tmp_path, zarr_format=version)
    group = root.create_group(image) if image else root
    group.attrs.update(scales if version == 2 else {"ome": scales})
    group.create_array("s0", data=frames[:, None, None], chunks=(2, 1, 1, 9, 4))
    group.create_array("s1", data=frames[:, None, None, ::2, ::2])
    assert_holds(open_frames(tmp_path), frames)
    assert open_frames(tmp_path).chunks == (2, 9, 4)


@pytest.mark.parametrize("kind", ["v3", "sharded"])
def test_a_missing_chunk_of_ours(tmp_path, kind):
    options, key = STORES[kind]
    source = open_frames(write_ours(tmp_path, options))
    (tmp_path / "frames" / key).unlink()
    np.testing.assert_array_equal(read(source, (slice(0, 6), *whole(source)[1:])), noise()[:6])
    with pytest.raises(DamagedDataError, match=rf"frames/{key} \(it is missing"):
        read(source)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [({"complete": False}, "rerun the command"), ({"format_version": 2}, "upgrade gpuflow")],
)
def test_unfinished_and_newer_stores(tmp_path, attributes, message):
    path = write_ours(tmp_path / "a.zarr", **attributes)
    for source in (path, path / "frames", f"{path}::frames", zarr.open_group(path)["frames"]):
        with pytest.raises(InputError, match=message):
            open_frames(source)


def test_an_array_copied_out_of_our_store(tmp_path):
    shutil.copytree(write_ours(tmp_path / "a.zarr") / "frames", tmp_path / "copy")
    np.testing.assert_array_equal(read(open_frames(tmp_path / "copy")), noise())


@pytest.mark.parametrize("name", ["zarr.json", "frames/zarr.json"])
def test_damaged_metadata(tmp_path, name):
    os.truncate(write_ours(tmp_path) / name, 20)
    with pytest.raises(DamagedDataError, match="Zarr metadata"):
        open_frames(tmp_path)
