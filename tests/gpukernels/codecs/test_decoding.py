"""Sound chunks decode to what was encoded, and on a GPU it is the kernels that do it."""

import pickle
import struct

import numpy as np
import pytest
from numcodecs import blosc

from gpukernels.codecs import DamagedChunkError, cuda, decode_chunks
from gpukernels.device.arrays import is_device_array, to_host
from gpukernels.device.transfers import to_device
from tests.gpukernels.codecs.encoders import (
    KINDS,
    as_bitshuffle,
    as_blosc,
    blosc_around,
    samples,
    sequence,
)

DTYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8", "c16"]


def assert_decodes(chunks, codec, values, device):
    if (codec, device) == ("bitshuffle-lz4", "cpu"):
        pytest.importorskip("hdf5plugin")
    decoded = decode_chunks(chunks, codec, values[0].shape, values[0].dtype, device=device)
    assert is_device_array(decoded) == (device == "gpu")
    assert (decoded.shape, decoded.dtype) == ((len(values), *values[0].shape), values[0].dtype)
    assert to_host(decoded).tobytes() == np.stack(values).tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(device, dtype, left_to_host):
    """The lengths leave a short last block, loose items, and chunks that start off a vector."""
    rng = np.random.default_rng(0)
    for n in (3, 8, 1003, 1336):
        values = [samples(kind, n, dtype, rng) for kind in KINDS]
        for shuffle in (blosc.NOSHUFFLE, blosc.SHUFFLE, blosc.BITSHUFFLE):
            assert_decodes([as_blosc(v, shuffle) for v in values], "blosc", values, device)
        block = 256 * values[0].itemsize
        assert_decodes([as_bitshuffle(v, block) for v in values], "bitshuffle-lz4", values, device)
    assert left_to_host == []


@pytest.mark.parametrize(("dtype", "n"), [("u1", 70_008), ("u2", 131_083), ("f4", 9_000)])
def test_chunks_of_every_layout(device, dtype, n, left_to_host):
    """Blocks too large for shared memory, split into parts, in one launch with small ones."""
    rng = np.random.default_rng(1)
    values = [samples(kind, n, dtype, rng) for kind in ("sparse", "noisy", "periodic", "random")]
    values[1][n // 8 :] = 0  # The emulator is slow.
    values[0][n // 4 :] = 0
    shuffles = (blosc.BITSHUFFLE, blosc.BITSHUFFLE, blosc.SHUFFLE, blosc.BITSHUFFLE)
    chunks = [as_blosc(v, shuffle, 256) for v, shuffle in zip(values, shuffles, strict=True)]
    chunks += [as_blosc(values[2], blosc.NOSHUFFLE), as_blosc(values[0], compressor="lz4hc")]
    assert chunks[3][2] & 2  # stored without compression
    assert_decodes(chunks, "blosc", [*values, values[2], values[0]], device)
    chunks = [as_bitshuffle(v, block) for v, block in zip(values, [8192, 40_000] * 2, strict=True)]
    assert_decodes(chunks, "bitshuffle-lz4", values, device)
    assert left_to_host == []


def test_a_raw_part_beside_a_compressed_one_and_blocks_out_of_order(device, left_to_host):
    """Blosc's threads write blocks in the order in which they finish."""
    values = np.random.default_rng(2).integers(0, 256, 70_000).astype("u2")
    chunk = as_blosc(values, blosc.SHUFFLE, 256)
    (block,) = struct.unpack_from("<I", chunk, 8)
    n_blocks = -(-values.nbytes // block)
    starts = [*struct.unpack_from(f"<{n_blocks}I", chunk, 16), len(chunk)]
    assert n_blocks > 1
    assert struct.unpack_from("<I", chunk, starts[0]) == (block // 2,)
    ends = dict(zip(sorted(starts), sorted(starts)[1:], strict=False))
    blocks = [chunk[start : ends[start]] for start in starts[:-1]]
    moved = [len(chunk) - sum(map(len, blocks[: i + 1])) for i in range(n_blocks)]
    backwards = chunk[:16] + struct.pack(f"<{n_blocks}I", *moved) + b"".join(blocks[::-1])
    assert_decodes([chunk, backwards], "blosc", [values, values], device)
    assert left_to_host == []


def test_a_short_last_block_is_not_split_as_the_small_blocks_before_it_are(device, left_to_host):
    """Blosc reads such chunks, but now writes split blocks of 64 KiB at least."""
    values = np.arange(1000, 1350, dtype="<u2")
    planes = values.view("u1").reshape(-1, 2).T
    streams = [sequence(part.tobytes()) for part in (*planes[:, :256], planes[:, 256:])]
    low, high, last = (struct.pack("<I", len(stream)) + stream for stream in streams)
    body = struct.pack("<2I", 24, 24 + len(low + high)) + low + high + last
    lz4_by_bytes = 1 << 5 | 1
    chunk = struct.pack("<4B3I", 2, 1, lz4_by_bytes, 2, values.nbytes, 512, 16 + len(body)) + body
    assert_decodes([chunk], "blosc", [values], device)
    assert left_to_host == []


def test_bytes_that_were_shuffled_as_words_go_to_an_odd_address(gpu, left_to_host):
    values = samples("noisy", 200, "u4", np.random.default_rng(6))
    out = to_device(np.zeros(801, "u1"))[1:].reshape(1, 800)
    decode_chunks([as_blosc(values, blosc.SHUFFLE)], "blosc", (800,), "u1", out=out, device=gpu)
    assert (to_host(out).tobytes(), left_to_host) == (values.tobytes(), [])


@pytest.mark.parametrize("size", [2048, 9000], ids=["shared memory", "global memory"])
def test_every_distance_length_and_alignment_of_a_match(device, size, left_to_host):
    rng, chunks, values = np.random.default_rng(3), [], []
    for distance in [*range(1, 36), 63, 127, 128, 129, 500]:
        plain, stream = bytearray(), b""
        for length in (4, 18, 19, 33, 127, 274, int(rng.integers(128, 400))):
            literals = rng.bytes(int(rng.integers(0, 20)) + max(0, distance - len(plain)))
            stream += sequence(literals, distance, length)
            plain += literals
            for _ in range(length):
                plain.append(plain[-distance])
        last = rng.bytes(size - len(plain))
        chunks.append(blosc_around(stream + sequence(last), size))
        values.append(np.frombuffer(plain + last, "u1"))
    assert_decodes(chunks, "blosc", values, device)
    assert left_to_host == []


def test_chunks_that_hdf5_wrote(device, tmp_path, left_to_host):
    import h5py
    import hdf5plugin

    frames = np.random.default_rng(4).poisson(0.3, (3, 61, 79)).astype("u4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        data = file.create_dataset("a", data=frames, chunks=(1, 61, 79), **hdf5plugin.Bitshuffle())
        chunks = [data.id.read_direct_chunk((index, 0, 0))[1] for index in range(3)]
    assert_decodes(chunks, "bitshuffle-lz4", list(frames), device)
    assert left_to_host == []


def test_the_host_takes_what_the_kernels_do_not(device, left_to_host):
    values = samples("noisy", 999, "u2", np.random.default_rng(5))
    other_width = blosc.compress(values, b"lz4", 5, blosc.SHUFFLE, 0, 4)
    three_wide = blosc.compress(values, b"lz4", 5, blosc.SHUFFLE, 0, 3)
    chunks = [as_blosc(values, compressor="zstd"), as_blosc(values), other_width, three_wide]
    assert_decodes(chunks, "blosc", [values] * 4, device)
    assert left_to_host == ([0, 2] if device == "gpu" else [])


def test_more_chunks_than_one_launch_takes(device, monkeypatch):
    monkeypatch.setattr(cuda, "_BYTES_PER_LAUNCH", 1200)
    values = [np.arange(300, dtype="u2") // (1 + index) for index in range(5)]
    chunks = list(map(as_blosc, values))
    assert_decodes(chunks, "blosc", values, device)
    chunks[3] = chunks[4] = chunks[3][:-1]
    with pytest.raises(DamagedChunkError, match=r"chunk 3 \(it is cut short") as caught:
        decode_chunks(chunks, "blosc", (300,), "u2", device=device)
    assert isinstance(caught.value, ValueError)
    assert pickle.loads(pickle.dumps(caught.value)).index == 3


@pytest.mark.parametrize("order", "<>")
def test_any_kind_of_chunk_and_of_output(device, order):
    values = (np.arange(600).reshape(20, 30) * 7).astype(f"{order}u2")
    stored = as_blosc(values.view("u2"))
    chunks = [bytearray(stored), memoryview(stored), np.repeat(np.frombuffer(stored, "u1"), 2)[::2]]
    outputs = [None, np.zeros((3, 20, 30), "u2"), np.zeros((3, 20, 30), values.dtype, order="F")]
    if device == "gpu":
        chunks[0] = to_device(np.frombuffer(stored, "u1"))
        outputs += [to_device(outputs[1]), to_device(np.zeros((3, 20, 31), "u2"))[..., 1:]]
    for out in outputs:
        decoded = decode_chunks(chunks, "blosc", (20, 30), values.dtype, out=out, device=device)
        assert out is None or decoded is out
        np.testing.assert_array_equal(to_host(decoded), [values] * 3)
    assert decode_chunks([], "blosc", (20, 30), "u2", device=device).shape == (0, 20, 30)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"codec": "zstd"}, ValueError, "one of blosc, bitshuffle-lz4"),
        ({"chunks": b"abc"}, TypeError, "put a single one in a list"),
        ({"chunks": [np.ones(3)]}, TypeError, "Chunk 0 must be bytes"),
        ({"shape": (0, 4)}, ValueError, "Each side of shape"),
        ({"shape": (5,)}, DamagedChunkError, "check the codec, the shape"),
        ({"dtype": "U1"}, TypeError, "that of numbers"),
        ({"out": np.zeros((1, 4), "i2")}, TypeError, "must hold uint16"),
        ({"out": np.zeros(4, "u2")}, ValueError, r"shape \(1, 4\)"),
        ({"out": np.broadcast_to(np.uint16(0), (1, 4))}, ValueError, "read-only"),
    ],
)
def test_bad_arguments(device, change, error, message):
    given = {"chunks": [as_blosc(np.ones(4, "u2"))], "codec": "blosc", "shape": (4,), "dtype": "u2"}
    with pytest.raises(error, match=message):
        decode_chunks(**given | change, device=device)
