"""Where the chunks of an HDF5 dataset lie in its file.

With that, threads read them side by side. h5py would let one read at a time.
"""

from contextlib import suppress
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any

from gpuflow.io.paths import filesystem, version_of
from gpuflow.io.readers.files import reading
from gpuflow.io.readers.hdf5_links import Files

_MAX_PROBES = 10**6

#: By the chunk's corner: its offset in the file and its size.
Places = dict[tuple[int, ...], tuple[int, int]]


def chunk_places(file: str, path: str) -> Places:
    """The chunks that were written, through all of their filters."""
    return _chunk_places(file, path, version_of(*filesystem(file)))


@lru_cache(maxsize=16)
def _chunk_places(file: str, path: str, version: str | None) -> Places:
    places: Places = {}

    def note(chunk: Any) -> None:
        if not chunk.filter_mask:
            places[chunk.chunk_offset] = chunk.byte_offset, chunk.size

    with reading(f"{file}::{path}"), Files() as files:
        handle = files.opened(file)[path]
        # Versions of HDF5 differ on offsets behind a user block, and on the corners of a dataset
        # that grows along another axis than its first.
        if not handle.file.userblock_size and None not in handle.maxshape[1:]:
            handle.id.chunk_iter(note)
    return places


def written_chunks(file: str, path: str) -> frozenset[tuple[int, ...]]:
    """The corner of each chunk that is in the file."""
    return _written_chunks(file, path, version_of(*filesystem(file)))


@lru_cache(maxsize=16)
def _written_chunks(file: str, path: str, version: str | None) -> frozenset[tuple[int, ...]]:
    corners: list[tuple[int, ...]] = []
    with reading(f"{file}::{path}"), Files() as files:
        handle = files.opened(file)[path]
        if handle.maxshape.count(None) != 1 or handle.maxshape[0] is None:
            handle.id.chunk_iter(lambda chunk: corners.append(chunk.chunk_offset))
            return frozenset(corners)
        # The listed corners cannot be trusted, as above, so each chunk is asked for.
        count = handle.id.get_num_chunks()
        starts = [range(0, n, side) for n, side in zip(handle.shape, handle.chunks, strict=True)]
        if prod(map(len, starts)) > count + _MAX_PROBES:
            raise ValueError(f"only {count} chunks of its shape {handle.shape} were written")
        for corner in product(*starts):
            with suppress(OSError, RuntimeError):
                handle.id.read_direct_chunk(corner)
                corners.append(corner)
        if len(corners) < count:
            raise ValueError("some of its chunks are damaged")
    return frozenset(corners)
