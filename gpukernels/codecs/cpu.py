"""Decoding on the host, by Blosc and by bitshuffle's own library. Neither holds the GIL."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from gpukernels.codecs.formats import Codec, DamagedChunkError
from gpukernels.device.arrays import HostArray
from gpukernels.device.threads import for_each_span

#: Bytes, or a contiguous array of them.
Content: TypeAlias = Any

#: The lengths of a Blosc chunk, unpacked and as stored. Blosc itself trusts them.
BLOSC_HEADER = struct.Struct("<4xI4xI")
_BITSHUFFLE_HEADER = struct.Struct(">QI")
_BLOCK_LENGTH = struct.Struct(">I")


def decode_all(contents: Sequence[Content], codec: Codec, out: HostArray, threads: int) -> None:
    """Fill the C-contiguous `out`, a chunk along its first axis for each of `contents`."""

    def decode_span(start: int, stop: int) -> None:
        for index in range(start, stop):
            decode_numbered(index, contents[index], codec, out[index, ...])

    for_each_span(decode_span, len(contents), 1, threads)


def decode_numbered(index: int, content: Content, codec: Codec, out: HostArray) -> None:
    """Fill the C-contiguous `out` from one chunk, or raise `DamagedChunkError`."""
    try:
        (decode_blosc if codec == "blosc" else decode_bitshuffle)(content, out)
    except ValueError as error:
        raise DamagedChunkError(index, str(error)) from None


def decode_blosc(content: Content, out: HostArray) -> None:
    """Fill the C-contiguous `out`, or raise a `ValueError` that says what is wrong."""
    from numcodecs import blosc  # type: ignore[import-untyped]

    lengths = (out.nbytes, len(content))
    if len(content) < BLOSC_HEADER.size or BLOSC_HEADER.unpack_from(content) != lengths:
        raise ValueError("it is cut short, or its header is damaged")
    try:
        blosc.decompress(content, out.reshape(-1).view(np.uint8))
    except RuntimeError as error:
        raise ValueError(str(error)) from None


def decode_bitshuffle(content: Content, out: HostArray) -> None:
    """Like `decode_blosc`. The items that were shuffled are those of `out`."""
    if len(content) < _BITSHUFFLE_HEADER.size:
        raise ValueError("it is cut short")
    size, block_bytes = _BITSHUFFLE_HEADER.unpack_from(content)
    block, rest = divmod(block_bytes, out.itemsize)
    if size != out.nbytes or rest or block % 8 or not 0 < block_bytes <= max(size, 1 << 24):
        raise ValueError("its bitshuffle header is not valid")
    # The decoder trusts each block's length, so a damaged one would take it out of bounds.
    loose = out.size % 8
    end, length_at = _BITSHUFFLE_HEADER.size, _BLOCK_LENGTH.unpack_from
    try:
        for _ in range(0, out.size - loose, block):
            end += 4 + length_at(content, end)[0]
    except struct.error:
        end = len(content) + 1
    if end + loose * out.itemsize > len(content):
        raise ValueError("its blocks run past its end")
    if (decompress := bitshuffle_function()) is None:
        raise ImportError(
            "Decoding bitshuffle-LZ4 on the host needs an hdf5plugin that exports its decoder; "
            'install it with: pip install "gpuflow[hdf5]"'
        )
    start = np.frombuffer(content, np.uint8).ctypes.data + _BITSHUFFLE_HEADER.size
    if decompress(start, out.ctypes.data, out.size, out.itemsize, block) < 0:
        raise ValueError("its LZ4 data is not valid")


@cache
def bitshuffle_function() -> Any:
    """The decoder inside hdf5plugin's filter, or None where the platform does not export it."""
    try:
        import hdf5plugin

        library = ctypes.CDLL(hdf5plugin.get_config().registered_filters["bshuf"])
        function = library.bshuf_decompress_lz4
    except (ImportError, KeyError, OSError, AttributeError):
        return None
    function.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_size_t] * 3
    function.restype = ctypes.c_int64
    return function
