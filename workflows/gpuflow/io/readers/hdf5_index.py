"""Where the chunks of an HDF5 dataset lie in its file.

With that, threads read them side by side. h5py would let one read at a time.
"""

from functools import lru_cache
from typing import Any

from gpuflow.io.paths import filesystem, version_of
from gpuflow.io.readers.files import reading
from gpuflow.io.readers.hdf5_links import Files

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
