"""Decodes local Zarr chunks straight into the caller's buffer.

Zarr's own pipeline passes every chunk through one event loop and makes three copies of it.
"""

import struct
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, Self

import google_crc32c
import numpy as np
from numcodecs import blosc  # type: ignore[import-untyped]
from numpy.typing import NDArray

from gpuflow.io.readers.binary import Block
from gpuflow.io.readers.files import LOCAL_GAP_BYTES, size_of
from gpuflow.io.source import Region

#: The lengths of a Blosc chunk, unpacked and as stored. Blosc itself trusts them.
BLOSC_HEADER = struct.Struct("<4xI4xI")
_CHECKSUM_BYTES = 4


@dataclass(frozen=True)
class ChunkFormat:
    """Samples in C order, which may be compressed by Blosc and may be followed by a CRC32C."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    compressed: bool
    checksummed: bool

    @classmethod
    def of(
        cls, metadata: dict[str, Any], shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Self | None:
        """The format of an array's chunks, or None if they must be left to Zarr."""
        if "codecs" not in metadata:
            compressor = (metadata["compressor"] or {}).get("id")
            if metadata["filters"] or metadata["order"] != "C" or compressor not in (None, "blosc"):
                return None
            return cls(shape, np.dtype(metadata["dtype"]), bool(compressor), False)
        names = [codec["name"] for codec in metadata["codecs"]]
        if names != ["bytes", *(name for name in ("blosc", "crc32c") if name in names)]:
            return None
        big = metadata["codecs"][0].get("configuration", {}).get("endian") == "big"
        return cls(
            shape, dtype.newbyteorder(">" if big else "<"), "blosc" in names, "crc32c" in names
        )

    def read(self, path: str, selection: Region, out: NDArray[Any]) -> None:
        """Fill `out` with part of the chunk at `path`."""
        nbytes = prod(self.shape) * self.dtype.itemsize
        with Path(path).open("rb") as file:
            size = size_of(file) - self.checksummed * _CHECKSUM_BYTES
            if size < (BLOSC_HEADER.size if self.compressed else nbytes):
                raise EOFError("it is cut short")
            if size > nbytes + self.compressed * blosc.MAX_OVERHEAD:
                raise ValueError("it is too long")
            if not (self.compressed or self.checksummed):
                return Block(self.shape, self.dtype, 0).read(file, selection, out, LOCAL_GAP_BYTES)
            content = self._verified(file, size)
        if not self.compressed:
            out[...] = np.frombuffer(content, self.dtype).reshape(self.shape)[selection]
        elif BLOSC_HEADER.unpack_from(content) != (nbytes, size):
            raise ValueError("it is cut short, or its header is damaged")
        elif (out.shape, out.dtype) == (self.shape, self.dtype) and out.flags.carray:
            blosc.decompress(content, out)
        else:
            chunk = np.empty(self.shape, self.dtype)
            blosc.decompress(content, chunk)
            out[...] = chunk[selection]
        return None

    def _verified(self, file: BinaryIO, size: int) -> bytes:
        # The checksum releases the GIL only for bytes, so a reused buffer would be slower.
        content = file.read(size)
        if self.checksummed and google_crc32c.value(content) != int.from_bytes(
            file.read(), "little"
        ):
            raise ValueError("its checksum does not match")
        return content
