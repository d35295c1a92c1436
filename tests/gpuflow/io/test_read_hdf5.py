"""HDF5 and NeXus files."""

import os
import sys

import fsspec
import h5py
import hdf5plugin
import numpy as np
import psutil
import pytest

from gpuflow.errors import DamagedDataError, GpuflowError, InputError, MissingExtraError
from gpuflow.io.readers import hdf5, open_frames
from tests.gpuflow.io.test_read_arrays import assert_holds, noise, read

DECODED_OUTSIDE_HDF5 = {
    "bitshuffle": hdf5plugin.Bitshuffle(),
    "small blocks": hdf5plugin.Bitshuffle(nelems=16),
    "gzip": {"compression": "gzip"},
    "shuffled gzip": {"compression": "gzip", "shuffle": True},
}
LEFT_TO_HDF5 = {
    "none": {},
    "lzf": {"compression": "lzf"},
    "checksum": {"compression": "gzip", "fletcher32": True},
    "bitshuffle zstd": hdf5plugin.Bitshuffle(cname="zstd"),
    "blosc": hdf5plugin.Blosc(),
}


@pytest.fixture(autouse=True)
def _decode_small_chunks_too(monkeypatch):
    monkeypatch.setattr(hdf5, "_MIN_DIRECT_BYTES", 0)


def save(path, frames, name="/entry/data/data", **options):
    with h5py.File(path, "a") as file:
        file.create_dataset(name, data=frames, **options)
    return path


def dectris(folder, frames):
    with h5py.File(folder / "run_master.h5", "w") as master:
        master["entry/instrument/detector/pixel_mask"] = np.zeros_like(frames[0])
        for k, first in enumerate(range(0, len(frames), 3), 1):
            name = f"run_data_{k:06}.h5"
            part = frames[first : first + 3]
            save(folder / name, part, chunks=part[:1].shape, **hdf5plugin.Bitshuffle())
            master[f"entry/data/data_{k:06}"] = h5py.ExternalLink(name, "/entry/data/data")
    return folder / "run_master.h5"


def virtual(folder, frames, places, prefix=""):
    layout = h5py.VirtualLayout(frames.shape, frames.dtype)
    for index, place in enumerate(places):
        save(folder / f"part{index}.h5", frames[place], "data", compression="gzip")
        layout[place] = h5py.VirtualSource(f"{prefix}part{index}.h5", "data", frames[place].shape)
    with h5py.File(folder / "all.nxs", "w") as file:
        file.create_virtual_dataset("entry/data/data", layout, fillvalue=77)
    return folder / "all.nxs"


@pytest.mark.parametrize("chunks", [(1, 9, 11), (3, 4, 5)])
@pytest.mark.parametrize("dtype", ["u1", "<u2", ">i4", "f8"])
@pytest.mark.parametrize("kind", DECODED_OUTSIDE_HDF5)
def test_usual_compressions_are_decoded_outside_hdf5(tmp_path, monkeypatch, kind, dtype, chunks):
    frames = noise(dtype=dtype)
    path = save(tmp_path / "é 1.h5", frames, chunks=chunks, **DECODED_OUTSIDE_HDF5[kind])
    monkeypatch.setattr(hdf5, "_read_through_hdf5", None)
    source = open_frames(path)
    assert_holds(source, frames)
    assert (source.chunks, source.warnings) == (chunks, [])


@pytest.mark.parametrize("kind", LEFT_TO_HDF5)
def test_other_compressions(tmp_path, kind):
    path = save(tmp_path / "a.NXS", noise(dtype=">u2"), chunks=(2, 4, 11), **LEFT_TO_HDF5[kind])
    assert_holds(open_frames(path), noise(dtype=">u2"))


@pytest.mark.parametrize("shape", [(7, 9, 11), (9, 11), (1, 7, 1, 9, 11), (0, 9, 11)])
def test_contiguous_datasets_after_a_user_block(tmp_path, shape):
    h5py.File(tmp_path / "a.h5", "w", userblock_size=512).close()
    frames = noise(shape)
    assert_holds(open_frames(save(tmp_path / "a.h5", frames)), frames.reshape(-1, 9, 11))


def test_plain_attributes_are_kept(tmp_path):
    with h5py.File(save(tmp_path / "a.h5", noise(), "data"), "a") as file:
        odd = {"link": file.ref, "none": h5py.Empty("f4"), "map": np.zeros(2000)}
        file["data"].attrs.update(odd, units=np.bytes_("µm".encode()), note="a", size=[1.5, 2])
    assert open_frames(tmp_path / "a.h5").attrs == {"units": "µm", "note": "a", "size": [1.5, 2]}


def test_samples_with_padding_bits(tmp_path):
    twelve_bits = h5py.h5t.STD_U16LE.copy()
    twelve_bits.set_precision(12)
    twelve_bits.set_offset(4)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        h5py.h5d.create(file.id, b"data", twelve_bits, h5py.h5s.create_simple((7, 9, 11)))
        file["data"][...] = noise() % 4096
    assert_holds(open_frames(tmp_path / "a.h5"), noise() % 4096)


def test_several_candidates_are_listed(tmp_path):
    path = save(tmp_path / "a.h5", noise())
    with h5py.File(path, "a") as file:
        file["entry/instrument/data"] = file["entry/data/data"]
        file["entry/soft"] = h5py.SoftLink("data/data")
        file["entry/up"] = file["entry"]
        file["entry/circle"] = h5py.SoftLink("circle")
        file["entry/mask"], file["entry/title"] = noise()[0], "a run"
        file["entry/nothing"], file["entry/type"] = h5py.Empty("f4"), np.dtype("u2")
    assert open_frames(path).location == f"{path}::/entry/data/data"
    save(path, noise(seed=1), "/entry/data/dark")
    with pytest.raises(InputError, match=r"/entry/data/dark \(7, 9, 11\), /entry/data/data .*::/"):
        open_frames(path)
    assert_holds(open_frames(f"{path}::/entry/data/dark"), noise(seed=1))
    assert_holds(open_frames(f"{path}::entry/instrument"), noise())
    with pytest.raises(InputError, match="nothing at /entry/flat; choose from: /entry/data/dark"):
        open_frames(f"{path}::/entry/flat")
    with pytest.raises(InputError, match="not real numbers"):
        open_frames(f"{path}::/entry/title")
    with h5py.File(path, "a") as file:
        file.attrs["default"], file["entry"].attrs["default"] = "entry", np.bytes_("data")
        file["entry/data"].attrs["signal"] = ["data"]
    assert_holds(open_frames(path), noise())


def test_a_dectris_series(tmp_path):
    master = dectris(tmp_path, noise())
    for source in (master, tmp_path, f"{master}::/entry/data", tmp_path / "run_data_*"):
        assert_holds(open_frames(source), noise())
    assert_holds(open_frames(f"{master}::/entry/data/data_000002"), noise()[3:6])
    assert_holds(open_frames(f"{tmp_path}/run_data_*::/entry/data/data"), noise())
    source = open_frames(master)
    assert len(source.local_paths()) == 4
    stamps = source.stamps((slice(3, 6), *source.whole[1:]))
    assert [stamp.name for stamp in stamps] == [str(master), f"{tmp_path}/run_data_000002.h5"]
    fsspec.filesystem("memory").put(f"{tmp_path}/", f"{tmp_path}/", recursive=True)
    assert_holds(open_frames(f"memory://{master}"), noise())
    (tmp_path / "run_data_000003.h5").unlink()
    with pytest.raises(DamagedDataError, match=r"run_data_000003\.h5, which is missing"):
        open_frames(master)


def test_more_data_files_than_can_be_open_at_once(tmp_path):
    resource = pytest.importorskip("resource")
    frames = noise((300, 2, 3))
    sources = [dectris(tmp_path, frames), virtual(tmp_path, frames[:100], range(100))]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 60, limits[1]))
    try:
        found = [read(open_frames(source)) for source in sources]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    np.testing.assert_array_equal(np.concatenate(found), np.concatenate([frames, frames[:100]]))


def test_a_mask_does_not_stand_in_for_missing_frames(tmp_path):
    with h5py.File(save(tmp_path / "a.h5", noise()[0], "mask"), "a") as file:
        file["images"] = h5py.ExternalLink("gone.h5", "images")
    with pytest.raises(DamagedDataError, match=r"gone\.h5"):
        open_frames(tmp_path / "a.h5")


PLACES = {
    "runs": [np.s_[:4], np.s_[4:]],
    "single frames": range(7),
    "modules": [np.s_[:, :4], np.s_[:, 4:, :6], np.s_[:, 4:, 6:]],
    "interleaved": [np.s_[0::2], np.s_[1::2]],
}


@pytest.mark.parametrize("kind", PLACES)
def test_virtual_datasets(tmp_path, kind):
    source = open_frames(virtual(tmp_path, noise(), PLACES[kind]))
    assert_holds(source, noise())
    assert source.warnings == []
    assert f"{tmp_path}/part1.h5" in [stamp.name for stamp in source.stamps(source.whole)]
    (tmp_path / "part1.h5").unlink()
    with pytest.raises(DamagedDataError, match=r"part1\.h5"):
        read(source)
    with pytest.raises(DamagedDataError, match=r"part1\.h5, which is missing"):
        open_frames(tmp_path / "all.nxs")
    save(tmp_path / "part1.h5", noise(), "other")
    with pytest.raises(DamagedDataError, match=r"part1\.h5, which has nothing of that name"):
        open_frames(tmp_path / "all.nxs")
    save(tmp_path / "part1.h5", noise()[PLACES[kind][1]][:-1], "data")
    with pytest.raises(DamagedDataError, match=r"part1\.h5::/data \(its shape"):
        open_frames(tmp_path / "all.nxs")


@pytest.mark.parametrize("kind", PLACES)
def test_gaps_in_a_moved_virtual_dataset(tmp_path, kind):
    source = open_frames(virtual(tmp_path, noise(), PLACES[kind][1:], f"{tmp_path}/old/"))
    expected = noise()
    expected[PLACES[kind][0]] = 65535
    expected = expected[:6] if kind == "interleaved" else expected
    assert_holds(source, expected)
    assert source.invalid_value == 65535
    assert source.warnings[-1].startswith(f"{(expected == 65535).mean():.1%} of {source.location}")


def test_a_growing_virtual_dataset_with_a_source_that_lags(tmp_path):
    layout = h5py.VirtualLayout((7, 9, 11), "u2", maxshape=(None, 9, 11))
    for k, part in enumerate([noise()[0::2], noise()[1:4:2]]):
        with h5py.File(save(tmp_path / f"{k}.h5", part, "d", maxshape=(None, 9, 11))) as file:
            grows = h5py.VirtualSource(file["d"])[: h5py.h5s.UNLIMITED]
        layout[k : h5py.h5s.UNLIMITED : 2] = grows
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    source, expected = open_frames(tmp_path / "all.h5"), noise()
    expected[5] = 65535
    assert_holds(source, expected)
    assert source.warnings[0].startswith("14.3% of")


def test_chunks_that_were_never_written(tmp_path):
    options = {"chunks": (1, 9, 11), "compression": "gzip", "fillvalue": 5}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("some", (7, 9, 11), "u2", **options)[:4] = noise()[:4]
        file.create_dataset("none", (10**12, 9, 11), "u2", **options)
    source = open_frames(f"{tmp_path}/a.h5::some")
    assert_holds(source, noise()[:4])
    assert source.invalid_value is None
    assert "The last 3 of the 7 frames" in source.warnings[0]
    with pytest.raises(DamagedDataError, match="no data was written"):
        open_frames(f"{tmp_path}/a.h5::none")


@pytest.mark.parametrize("kind", DECODED_OUTSIDE_HDF5)
def test_a_damaged_chunk_is_named(tmp_path, kind):
    path = save(tmp_path / "a.h5", noise(), chunks=(1, 9, 11), **DECODED_OUTSIDE_HDF5[kind])
    with h5py.File(path) as file:
        good = file["entry/data/data"].id.read_direct_chunk((2, 0, 0))[1]
    cut = [good[:length] for length in (5, 14, 40, len(good) - 1)]
    for content in cut + [good[:at] + b"\x7f\xff" + good[at + 2 :] for at in (0, 6, 8, 12)]:
        with h5py.File(path, "a") as file:
            file["entry/data/data"].id.write_direct_chunk((2, 0, 0), content)
        with pytest.raises(DamagedDataError, match=r"chunk at \(2, 0, 0\) of .*a\.h5"):
            read(open_frames(path))


def test_what_cannot_be_read_is_refused_by_name(tmp_path, monkeypatch):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("raw", (2, 3, 4), "u2", external=[("a.bin", 0, 48)])
        file.create_dataset("odd", (2, 3, 4), "u2", compression=399, allow_unknown_filter=True)
    for name, message in {"raw": "external raw files", "odd": "HDF5 filter 399"}.items():
        with pytest.raises(InputError, match=message):
            open_frames(f"{path}::{name}")
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(GpuflowError, match="truncated"):
        open_frames(path)
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    with pytest.raises(MissingExtraError, match=r"gpuflow\[hdf5\]"):
        open_frames(path)
