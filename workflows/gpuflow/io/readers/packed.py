"""Reads chunks as they are stored, for a decoder elsewhere."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from typing import BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.chunk_files import CHECKSUM_BYTES, is_sound
from gpuflow.io.readers.files import open_file, reading, size_of
from gpuflow.io.source import PackedChunk

#: Takes a chunk's number and size, and a function that fills an array with its bytes.
Loader: TypeAlias = Callable[[int, int, Callable[[NDArray[np.uint8]], object]], None]


def read_checksummed(file: BinaryIO, size: int) -> NDArray[np.uint8]:
    """The next `size` bytes, which a CRC32C follows."""
    # The checksum releases the GIL only for bytes, so a reused buffer would be slower.
    content = file.read(size + CHECKSUM_BYTES)
    if not is_sound(content):
        raise ValueError("its checksum does not match")
    return np.frombuffer(content, np.uint8, size)


def load_packed(chunks: Iterable[tuple[int, PackedChunk]], most_bytes: int, load: Loader) -> None:
    """Give each numbered chunk to `load`, or raise `DamagedDataError`."""
    for name, neighbours in groupby(chunks, lambda numbered: numbered[1].file):
        with reading(name), open_file(name) as file:
            for index, chunk in neighbours:
                size = size_of(file) if chunk.size is None else chunk.size
                if size > most_bytes:
                    raise ValueError("a chunk is too long")
                file.seek(chunk.offset)
                if chunk.checksummed:
                    content = read_checksummed(file, size - CHECKSUM_BYTES)
                    load(index, len(content), partial(np.copyto, src=content))
                else:
                    load(index, size, partial(_read_all, file))


def _read_all(file: BinaryIO, room: NDArray[np.uint8]) -> None:
    if file.readinto(room) != len(room):  # type: ignore[attr-defined]
        raise EOFError("it is cut short")
