"""A damaged chunk gets the host's verdict, and the kernels stay within their buffers.

The emulator checks every access. On a card, compute-sanitizer does.
"""

import struct

import numpy as np
import pytest
from numcodecs import blosc

from gpukernels.codecs import DamagedChunkError, cpu, cuda, decode_chunks
from gpukernels.device.arrays import to_host
from tests.gpukernels.codecs.encoders import (
    as_bitshuffle,
    as_blosc,
    blosc_around,
    samples,
    sequence,
)

REFUSED = 0xA5


def damaged(chunk, codec, rng):
    """Flipped bits, overwritten runs or a cut. A third aim at the headers."""
    content = bytearray(chunk)
    at = int(rng.integers(min(40, len(content)) if rng.random() < 1 / 3 else len(content)))
    kind = rng.integers(8)
    if kind < 4:
        content[at] ^= 1 << rng.integers(8)
    elif kind < 7:
        n = min(int(rng.integers(1, 40)), len(content) - at)
        content[at : at + n] = (b"\0" * n, b"\xff" * n, rng.bytes(n))[kind - 4]
    else:
        del content[at:]
        if codec == "blosc" and at >= 16:
            struct.pack_into("<I", content, 12, at)  # or the header alone would give it away
    return bytes(content)


def host_verdict(content, codec, out):
    try:
        cpu.decode_numbered(0, content, codec, out)
    except DamagedChunkError as error:
        out.view("u1")[...] = REFUSED
        return error.reason
    return None


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("codec", "dtype", "n", "encode", "count"),
    [
        ("blosc", "u2", 512, as_blosc, 3000),
        ("blosc", "u4", 203, lambda values: as_blosc(values, blosc.SHUFFLE), 1500),
        ("blosc", "u2", 4400, as_blosc, 800),
        ("bitshuffle-lz4", "u2", 603, lambda values: as_bitshuffle(values, 512), 4000),
        ("bitshuffle-lz4", "u4", 2203, lambda values: as_bitshuffle(values, 8320), 700),
    ],
    ids=["blosc", "blosc by bytes", "large blosc", "bitshuffle", "large bitshuffle"],
)
def test_ten_thousand_damaged_chunks(codec, dtype, n, encode, count, monkeypatch):
    if codec != "blosc":
        pytest.importorskip("hdf5plugin")
    rng = np.random.default_rng(n)
    values = [samples(kind, n, dtype, rng) for kind in ["noisy", "sparse", "periodic"] * 4]
    for each in values:
        each[600:] = 0  # The emulator takes long over each sequence.
    sound = list(map(encode, values))
    chunks = [damaged(sound[index % len(sound)], codec, rng) for index in range(count)]
    expected = np.empty((count, n), dtype)
    refusals = {i: host_verdict(chunks[i], codec, expected[i]) for i in range(count)}
    refusals = {index: reason for index, reason in refusals.items() if reason}
    asked = {}

    def going_on(index, content, codec, out):
        asked[index] = host_verdict(content, codec, out)

    monkeypatch.setattr(cuda, "decode_numbered", going_on)
    decoded = to_host(decode_chunks(chunks, codec, (n,), dtype, device="gpu"))

    assert {index: reason for index, reason in asked.items() if reason} == refusals
    np.testing.assert_array_equal(decoded, expected)
    assert min(len(refusals), count - len(asked)) > count / 10  # Both outcomes were tried.


TAIL = sequence(b"12345678")


@pytest.mark.parametrize("padding", [0, 9000], ids=["shared memory", "global memory"])
@pytest.mark.parametrize(
    ("stream", "size"),
    [
        pytest.param(sequence(b"abcd", 65_535, 8) + TAIL, 20, id="before the start"),
        pytest.param(sequence(b"abcd", 4, 6) + sequence(b"12345"), 15, id="match starts late"),
        pytest.param(sequence(b"abcd", 4, 20) + sequence(b"1234"), 28, id="match ends late"),
        pytest.param(sequence(b"abcd", 4, 8) + TAIL, 21, id="too short"),
        pytest.param(sequence(b"abcd", 4, 8) + TAIL, 19, id="too long"),
        pytest.param(sequence(b"abcd", 4, 8) + TAIL[:-1], 20, id="literals cut"),
        pytest.param(sequence(b"abcd", 4, 8)[:-1], 20, id="distance cut"),
        pytest.param(sequence(b"abcd", 4, 8), 20, id="ends in a match"),
        pytest.param(b"\xf0" + b"\xff" * 70, 20, id="endless literals"),
        pytest.param(b"\x1fa\1\0" + b"\xff" * 70, 20, id="endless match"),
    ],
)
def test_each_kind_of_bad_stream_is_refused(device, stream, size, padding):
    lead = sequence(b"z", 1, padding - 1) if padding else b""
    sound = as_blosc(np.zeros(padding + size, "u1"))
    chunks = [sound, blosc_around(lead + stream, padding + size), sound]
    with pytest.raises(DamagedChunkError, match="error during blosc decompression") as caught:
        decode_chunks(chunks, "blosc", (padding + size,), "u1", device=device)
    assert caught.value.index == 1


def test_the_margins_are_no_wider_than_the_formats_own(gpu, left_to_host):
    """A match may start 12 bytes from the end, and end 5 from it."""
    chunk = blosc_around(sequence(b"abcd", 4, 7) + sequence(b"12345"), 16)
    decoded = decode_chunks([chunk], "blosc", (16,), "u1", device=gpu)
    assert (to_host(decoded).tobytes(), left_to_host) == (b"abcdabcdabc12345", [])


def test_the_host_has_the_last_word_on_a_distance_of_zero(gpu, left_to_host):
    """The format forbids it, and some versions of LZ4 take it."""
    chunk = blosc_around(sequence(b"abcd", 0, 8) + TAIL, 20)
    expected = np.zeros(20, "u1")
    if host_verdict(chunk, "blosc", expected):
        with pytest.raises(DamagedChunkError):
            decode_chunks([chunk], "blosc", (20,), "u1", device=gpu)
    else:
        decoded = decode_chunks([chunk], "blosc", (20,), "u1", device=gpu)
        np.testing.assert_array_equal(to_host(decoded)[0], expected)
    assert left_to_host == [0]
