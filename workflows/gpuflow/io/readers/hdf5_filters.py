"""Decoders for the usual HDF5 compressions. h5py has one lock for all threads; these have none."""

import ctypes
import struct
import zlib
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import import_extra

# Fills a contiguous array of the chunk's shape and stored type from the chunk's bytes.
Decoder: TypeAlias = Callable[[bytes, NDArray[Any]], None]
# Each filter's HDF5 number and parameters, in the order in which they were applied.
Pipeline: TypeAlias = tuple[tuple[int, tuple[int, ...]], ...]

_DEFLATE, _SHUFFLE, _BITSHUFFLE = 1, 2, 32008
_BITSHUFFLE_WITH_LZ4 = (2,)
_BITSHUFFLE_HEADER = struct.Struct(">QI")
_BLOCK_LENGTH = struct.Struct(">I")


def decoder_for(pipeline: Pipeline) -> Decoder | None:
    """The decoder of a dataset's chunks, or None if that must be left to HDF5."""
    numbers = tuple(number for number, _ in pipeline)
    if numbers == (_BITSHUFFLE,) and pipeline[0][1][4:5] == _BITSHUFFLE_WITH_LZ4:
        return _unpack_bitshuffle if _bitshuffle_function() else None
    return {(_DEFLATE,): _inflate, (_SHUFFLE, _DEFLATE): _inflate_shuffled}.get(numbers)


def _inflated(content: bytes, size: int) -> NDArray[np.uint8]:
    stream = zlib.decompressobj()
    plain = stream.decompress(content, size + 1)
    if len(plain) != size or not stream.eof:
        raise ValueError("it unpacks to the wrong size")
    return np.frombuffer(plain, np.uint8)


def _inflate(content: bytes, out: NDArray[Any]) -> None:
    out.reshape(-1).view(np.uint8)[:] = _inflated(content, out.nbytes)


def _inflate_shuffled(content: bytes, out: NDArray[Any]) -> None:
    samples = out.reshape(-1).view(np.uint8).reshape(out.size, out.itemsize)
    for byte, plane in enumerate(_inflated(content, out.nbytes).reshape(out.itemsize, out.size)):
        samples[:, byte] = plane


@cache
def _bitshuffle_function() -> Any:
    """The decoder inside hdf5plugin's filter, where the platform exports it."""
    filters = import_extra("hdf5plugin", "hdf5", "Reading HDF5").get_config().registered_filters
    try:
        function = ctypes.CDLL(filters["bshuf"]).bshuf_decompress_lz4
    except (KeyError, OSError, AttributeError):
        return None
    function.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_size_t] * 3
    function.restype = ctypes.c_int64
    return function


def _unpack_bitshuffle(content: bytes, out: NDArray[Any]) -> None:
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
    start = np.frombuffer(content, np.uint8).ctypes.data + _BITSHUFFLE_HEADER.size
    if _bitshuffle_function()(start, out.ctypes.data, out.size, out.itemsize, block) < 0:
        raise ValueError("its LZ4 data is not valid")
