"""Chunks to decode, and an independent way to write each codec."""

import struct

import numpy as np
from numcodecs import blosc, lz4

KINDS = ("noisy", "sparse", "random", "periodic", "constant")


def samples(kind, n, dtype, rng):
    """Frames of each kind stress another path: literals, runs, raw parts, overlapping matches."""
    dtype = np.dtype(dtype)
    if kind == "random":
        return rng.integers(0, 2 if dtype.kind == "b" else 256, n * dtype.itemsize, "u1").view(
            dtype
        )
    if kind == "noisy":
        return rng.normal(100, 3, n).round().astype(dtype)
    if kind == "sparse":
        return rng.poisson(0.02, n).astype(dtype)
    if kind == "periodic":
        return np.resize(rng.integers(0, 100, rng.integers(2, 200)), n).astype(dtype)
    return np.full(n, 77).astype(dtype)


def as_blosc(values, shuffle=blosc.BITSHUFFLE, block=0, compressor="lz4", level=5):
    return blosc.compress(values, compressor.encode(), level, shuffle, block)


def as_bitshuffle(values, block_bytes=8192):
    """HDF5's filter 32008, from its description, for hosts that lack hdf5plugin."""
    values = values.ravel()
    block, whole = block_bytes // values.itemsize, len(values) // 8 * 8
    pieces = [struct.pack(">QI", values.nbytes, block_bytes)]
    for start in range(0, whole, block):
        items = values[start : min(start + block, whole)].view("u1").reshape(-1, values.itemsize)
        bits = np.unpackbits(items, axis=1, bitorder="little")
        planes = np.packbits(np.ascontiguousarray(bits.T), axis=1, bitorder="little")
        stream = lz4.compress(planes)[4:]  # without numcodecs' own header
        pieces += [struct.pack(">I", len(stream)), stream]
    return b"".join([*pieces, values[whole:].tobytes()])


def sequence(literals=b"", distance=None, length=None):
    """One LZ4 sequence, written by hand. The last of a stream has no match."""

    def extension(n):
        return b"" if n < 15 else b"\xff" * ((n - 15) // 255) + bytes([(n - 15) % 255])

    match = 0 if distance is None else length - 4
    head = bytes([min(len(literals), 15) << 4 | min(match, 15)]) + extension(len(literals))
    return (
        head
        + literals
        + (b"" if distance is None else struct.pack("<H", distance) + extension(match))
    )


def blosc_around(stream, size):
    """A Blosc chunk of bytes whose only block is `stream`, with no shuffle."""
    lz4_unsplit = 1 << 5 | 16
    header = struct.pack("<4B3I", 2, 1, lz4_unsplit, 1, size, size, 24 + len(stream))
    return header + struct.pack("<2I", 20, len(stream)) + stream
