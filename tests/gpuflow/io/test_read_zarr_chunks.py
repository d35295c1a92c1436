"""Local chunks that are decoded without Zarr's pipeline, against that pipeline."""

import tracemalloc

import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, TransposeCodec

from gpuflow.errors import DamagedDataError
from gpuflow.io.readers import open_frames, zarr_store
from tests.gpuflow.io.test_read_arrays import assert_holds, noise, read

INGESTED = {"compressors": [BloscCodec(cname="lz4", shuffle="bitshuffle"), Crc32cCodec()]}
DIRECT = {
    "plain": {"compressors": None},
    "checksum": {"compressors": Crc32cCodec()},
    "blosc": {"compressors": BloscCodec()},
    "big-endian": {"compressors": BloscCodec(), "serializer": BytesCodec(endian="big")},
    "ingested": INGESTED,
    "v2 plain": {"zarr_format": 2, "compressors": None},
    "v2 blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc()},
}
OTHERS = {
    "transposed": {"filters": TransposeCodec(order=(2, 0, 1)), **INGESTED},
    "checksum first": {"compressors": INGESTED["compressors"][::-1]},
    "v2 Fortran": {"order": "F", **DIRECT["v2 blosc"]},
    "v2 delta": {"filters": numcodecs.Delta("u2"), **DIRECT["v2 blosc"]},
}


@pytest.mark.parametrize("chunks", [(3, 9, 11), (4, 5, 6)])
@pytest.mark.parametrize("dtype", ["?", "<u2", ">f8"])
@pytest.mark.parametrize("kind", DIRECT)
def test_both_paths_agree(tmp_path, monkeypatch, kind, dtype, chunks):
    array = zarr.create_array(tmp_path, data=noise(dtype=dtype), chunks=chunks, **DIRECT[kind])
    np.testing.assert_array_equal(array[...], noise(dtype=dtype))
    monkeypatch.setattr(zarr_store.ZarrSource, "_read_through_zarr", None)
    assert_holds(open_frames(tmp_path), array[...])


@pytest.mark.parametrize("kind", OTHERS)
def test_other_codecs_are_left_to_zarr(tmp_path, kind):
    zarr.create_array(tmp_path, data=noise(), chunks=(3, 9, 11), **OTHERS[kind])
    assert_holds(open_frames(tmp_path), noise())


def test_a_chunk_that_was_left_out_reads_as_the_fill_value(tmp_path):
    frames = noise()
    frames[4:, 5:] = 9
    zarr.create_array(tmp_path, data=frames, chunks=(4, 5, 11), fill_value=9, **INGESTED)
    assert not (tmp_path / "c/1/1/0").exists()
    assert_holds(open_frames(tmp_path), frames)


@pytest.mark.parametrize("kind", [kind for kind in DIRECT if "v2" not in kind])
def test_damage_is_named(tmp_path, kind):
    zarr.create_array(tmp_path, data=noise(), chunks=(3, 9, 11), **DIRECT[kind])
    chunk = tmp_path / "c/1/0/0"
    good = chunk.read_bytes()
    flips = {"plain": [], "blosc": [5, 13], "big-endian": [5, 13]}.get(kind, range(0, len(good), 9))
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in flips]
    for content in [b"", good[:10], good[:-1], good + b"\0", *flipped]:
        chunk.write_bytes(content)
        with pytest.raises(DamagedDataError, match=r"chunk .*c/1/0/0"):
            read(open_frames(tmp_path))


def test_a_whole_chunk_is_not_copied(tmp_path):
    frames = noise((8, 256, 256)) % 16
    zarr.create_array(tmp_path, data=frames, chunks=frames.shape, **INGESTED)
    source, out = open_frames(tmp_path), np.empty_like(frames)
    tracemalloc.start()
    source.read(source.whole, out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(out, frames)
    assert peak < frames.nbytes / 2


def test_attributes_are_kept(tmp_path):
    zarr.create_array(tmp_path / "a", data=noise(), attributes={"units": "ADU"})
    labelled = open_frames(xr.DataArray(noise(), attrs={"units": "ADU"}))
    for source in (open_frames(tmp_path / "a"), labelled, labelled.shared_through(tmp_path)):
        assert source.attrs == {"units": "ADU"}
