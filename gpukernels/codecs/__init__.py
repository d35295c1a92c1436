"""Decoding of compressed chunks: Blosc, and HDF5's bitshuffle-LZ4."""

from gpukernels.codecs.decoding import decode_chunks
from gpukernels.codecs.formats import Codec, DamagedChunkError

__all__ = ["Codec", "DamagedChunkError", "decode_chunks"]
