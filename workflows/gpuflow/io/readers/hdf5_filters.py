"""Decoders for the usual HDF5 compressions. h5py has one lock for all threads; these have none."""

import zlib
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpukernels.codecs.cpu import bitshuffle_function, decode_bitshuffle

# Fills a contiguous array of the chunk's shape and stored type from the chunk's bytes.
Decoder: TypeAlias = Callable[[bytes, NDArray[Any]], None]
# Each filter's HDF5 number and parameters, in the order in which they were applied.
Pipeline: TypeAlias = tuple[tuple[int, tuple[int, ...]], ...]

_DEFLATE, _SHUFFLE, _BITSHUFFLE = 1, 2, 32008
_BITSHUFFLE_WITH_LZ4 = (2,)


def is_bitshuffle_lz4(pipeline: Pipeline) -> bool:
    """Whether that is the only filter."""
    numbers = tuple(number for number, _ in pipeline)
    return numbers == (_BITSHUFFLE,) and pipeline[0][1][4:5] == _BITSHUFFLE_WITH_LZ4


def decoder_for(pipeline: Pipeline) -> Decoder | None:
    """The decoder of a dataset's chunks, or None if that must be left to HDF5."""
    if is_bitshuffle_lz4(pipeline):
        return decode_bitshuffle if bitshuffle_function() else None
    numbers = tuple(number for number, _ in pipeline)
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
