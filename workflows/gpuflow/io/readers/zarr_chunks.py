"""Decodes local Zarr chunks straight into the caller's buffer.

Zarr's own pipeline passes every chunk through one event loop and makes three copies of it.
"""

from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, Self

import numpy as np
from numcodecs import blosc  # type: ignore[import-untyped]
from numpy.typing import NDArray

from gpuflow.io.chunk_files import CHECKSUM_BYTES, decode_part
from gpuflow.io.readers.binary import Block
from gpuflow.io.readers.files import LOCAL_GAP_BYTES, size_of
from gpuflow.io.readers.packed import read_checksummed
from gpuflow.io.source import Region
from gpukernels.codecs.cpu import BLOSC_HEADER

# Blosc stores both in one format.
_LZ4 = ("lz4", "lz4hc")


@dataclass(frozen=True)
class ChunkFormat:
    """Samples in C order, which may be compressed by Blosc and may be followed by a CRC32C."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    compressed: bool
    checksummed: bool
    is_lz4: bool

    @classmethod
    def of(
        cls, metadata: dict[str, Any], shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Self | None:
        """The format of an array's chunks, or None if they must be left to Zarr."""
        if "codecs" not in metadata:
            compressor = metadata["compressor"] or {}
            kind = compressor.get("id")
            if metadata["filters"] or metadata["order"] != "C" or kind not in (None, "blosc"):
                return None
            is_lz4 = compressor.get("cname") in _LZ4
            return cls(shape, np.dtype(metadata["dtype"]), bool(kind), False, is_lz4)
        names = [codec["name"] for codec in metadata["codecs"]]
        if names != ["bytes", *(name for name in ("blosc", "crc32c") if name in names)]:
            return None
        settings = {codec["name"]: codec.get("configuration", {}) for codec in metadata["codecs"]}
        stored = dtype.newbyteorder(">" if settings["bytes"].get("endian") == "big" else "<")
        is_lz4 = settings.get("blosc", {}).get("cname") in _LZ4
        return cls(shape, stored, "blosc" in names, "crc32c" in names, is_lz4)

    def read(self, path: str, selection: Region, out: NDArray[Any]) -> None:
        """Fill `out` with part of the chunk at `path`."""
        nbytes = prod(self.shape) * self.dtype.itemsize
        with Path(path).open("rb") as file:
            size = size_of(file) - self.checksummed * CHECKSUM_BYTES
            if size < (BLOSC_HEADER.size if self.compressed else nbytes):
                raise EOFError("it is cut short")
            if size > nbytes + self.compressed * blosc.MAX_OVERHEAD:
                raise ValueError("it is too long")
            if not (self.compressed or self.checksummed):
                return Block(self.shape, self.dtype, 0).read(file, selection, out, LOCAL_GAP_BYTES)
            content = read_checksummed(file, size) if self.checksummed else file.read(size)
        if not self.compressed:
            out[...] = np.frombuffer(content, self.dtype).reshape(self.shape)[selection]
        else:
            decode_part(content, self.shape, self.dtype, selection, out)
        return None
