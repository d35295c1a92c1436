"""Large arrays are written past the page cache, and noise is not compressed. Zarr reads both."""

import os

import numpy as np
import pytest
import zarr

from gpuflow.io import bulk_writes, chunk_files
from gpuflow.io.result import Output, ResultStore
from gpukernels.codecs import decode_chunks
from gpukernels.device.arrays import to_host

STAGING = bulk_writes.STAGING_BYTES
needs_direct_writes = pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="needs O_DIRECT")


def stored(folder, values, *, shuffled):
    store, chunks = ResultStore(folder), (1, values.shape[1])
    store.create({})
    store.add([Output("a", ("y", "x"), values.shape, values.dtype, chunks, shuffled=shuffled)])
    store.write("a", (), values)
    np.testing.assert_array_equal(zarr.open_array(folder / "a")[...], values)
    np.testing.assert_array_equal(store.read("a"), values)
    return [(folder / f"a/c/{row}/0").read_bytes() for row in range(len(values))]


@needs_direct_writes
@pytest.mark.parametrize("size", [1, 4092, 4096, STAGING - 18, STAGING - 16, 2 * STAGING + 5])
def test_a_direct_write_keeps_every_byte(tmp_path, size):
    parts = [b"sixteen of them.", np.random.default_rng(0).integers(256, size=size, dtype="u1")]
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_WRONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system takes no direct writes")
    bulk_writes._write_directly(tmp_path / "file", [*parts, b"tail"])
    assert (tmp_path / "file").read_bytes() == parts[0] + parts[1].tobytes() + b"tail"


@needs_direct_writes
def test_a_file_system_that_refuses_is_asked_once(tmp_path, monkeypatch):
    asked = []

    def refuse(path, parts):
        asked.append(path.parent.name)
        path.write_bytes(bytes(1 << 21))
        raise OSError(22, "Invalid argument")

    monkeypatch.setattr(bulk_writes, "_write_directly", refuse)
    monkeypatch.setattr(chunk_files, "_BYTES_WORTH_CACHING", 3 << 20)
    stored(tmp_path, np.random.default_rng(0).integers(1 << 62, size=(9, 1 << 17)), shuffled=False)
    assert asked == ["3"]


@needs_direct_writes
@pytest.mark.parametrize(("direct", "is_preferred"), [(0.3, True), (1.5, True), (9, False)])
def test_the_quicker_way_is_kept_and_the_other_is_seldom_tried(direct, is_preferred):
    pace, ways = bulk_writes._Pace(), []
    for _ in range(1000):
        ways.append(way := pace.chooses_direct())
        pace.note(way, direct if way else 1)
    assert 5 <= ways.count(not is_preferred) <= 11


@pytest.mark.parametrize("shuffled", [False, True])
def test_only_noise_is_stored_as_it_is(tmp_path, shuffled, device):
    values = np.random.default_rng(0).integers(1 << 32, size=(3, 200_003), dtype="u4")
    values[1, 100_000:] = 0
    values[2] >>= 28
    files = stored(tmp_path, values, shuffled=shuffled)
    assert len(files[0]) == values[0].nbytes + 20
    assert max(map(len, files[1:])) < 0.6 * values[0].nbytes
    (decoded,) = decode_chunks([files[0][:-4]], "blosc", values.shape[1:], "u4", device=device)
    np.testing.assert_array_equal(to_host(decoded), values[0])
