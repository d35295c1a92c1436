"""Reading one HDF5 dataset that holds its own samples."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.readers.binary import Block
from gpuflow.io.readers.files import check_holds, gap_bytes, open_file, reading
from gpuflow.io.readers.hdf5_filters import Decoder, Pipeline, decoder_for, is_bitshuffle_lz4
from gpuflow.io.readers.hdf5_index import written_chunks
from gpuflow.io.readers.hdf5_links import Files, Node, h5py
from gpuflow.io.readers.layout import chunk_overlaps, shifted
from gpuflow.io.source import Region
from gpukernels._arithmetic import ceil_div

# Below this, Python's time for each chunk outweighs decoding in parallel.
_MIN_DIRECT_BYTES = 32 << 10
# netCDF and GDAL fill floats with numbers above this.
_HUGE = 1e30


@dataclass(frozen=True)
class Dataset:
    """One dataset, described so that any process can read it."""

    file: str
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...] | None = None
    #: Given if the chunks can be decoded outside HDF5.
    pipeline: Pipeline | None = None
    #: Given if the samples lie in the file as one plain block.
    offset: int | None = None
    #: The other files that are opened to read it.
    needs: tuple[str, ...] = ()
    #: Whether some of it was never written, and so is not data.
    has_gaps: bool = False
    fill: Any = 0

    def read(self, selection: Region, out: NDArray[Any]) -> None:
        """Fill `out`, which may be strided or of another type."""
        location = f"{self.file}::{self.path}"
        if self.offset is not None:
            with reading(location), open_file(self.file) as file:
                block = Block(self.shape, self.dtype, self.offset)
                return block.read(file, selection, out, gap_bytes(self.file))
        with reading(location), Files() as files:
            handle = files.opened(self.file)[self.path]
            shape = handle.shape
            if handle.file.swmr_mode:  # Its writer may have added frames since.
                shape = tuple(map(min, shape, self.shape))
            if (shape, handle.dtype, handle.chunks) != (self.shape, self.dtype, self.chunks):
                raise ValueError("it was changed after it was opened")
            for needed in self.needs:
                files.opened(needed)  # HDF5 would read fill values if it had gone.
            if self.chunks and (decode := self._decoder()):
                return self._read_chunks(handle, self.chunks, decode, selection, out)
            return _read_through_hdf5(handle, selection, out)

    def find_gaps(self, selection: Region, out: NDArray[np.bool_]) -> None:
        """Set `out` to true where nothing was written, and to false elsewhere."""
        out[...] = self.has_gaps
        if self.has_gaps and self.chunks:
            written = written_chunks(self.file, self.path)
            for corner, _, in_out in chunk_overlaps(selection, self.chunks):
                out[in_out] = corner not in written

    def _decoder(self) -> Decoder | None:
        pipeline = self.pipeline or ()
        is_large = prod(self.chunks or ()) * self.dtype.itemsize >= _MIN_DIRECT_BYTES
        # HDF5's bitshuffle filter trusts a chunk's lengths, and would crash on damaged ones.
        return decoder_for(pipeline) if is_large or is_bitshuffle_lz4(pipeline) else None

    def _read_chunks(
        self,
        handle: Any,
        chunks: tuple[int, ...],
        decode: Decoder,
        selection: Region,
        out: NDArray[Any],
    ) -> None:
        scratch = np.empty(chunks, self.dtype)
        read_chunk, is_same_type = handle.id.read_direct_chunk, out.dtype == self.dtype
        # Worked out once for each axis, since a run may have millions of small chunks.
        corners, taken, placed = zip(*map(_overlaps_along, selection, chunks), strict=True)
        for corner, in_chunk, in_out in zip(
            product(*corners), product(*taken), product(*placed), strict=True
        ):
            target = out[in_out]
            try:
                skipped_filters, content = read_chunk(corner)
            except (OSError, RuntimeError):  # Never written, or damaged: HDF5 knows which.
                skipped_filters = True
            try:
                if skipped_filters:
                    _read_through_hdf5(handle, shifted(in_chunk, corner), target)
                elif is_same_type and target.shape == chunks and target.flags.carray:
                    decode(content, target)
                else:
                    decode(content, scratch)
                    target[...] = scratch[in_chunk]
            except Exception:
                with reading(f"the chunk at {corner} of {self.file}::{self.path}"):
                    raise


def _overlaps_along(cut: slice, length: int) -> tuple[range, list[slice], list[slice]]:
    """The start of each chunk under `cut`, and what they share, counted from each."""
    starts = range(cut.start // length * length, cut.stop, length)
    taken, placed = [], []
    for start in starts:
        low = cut.start if start < cut.start else start
        high = cut.stop if start + length > cut.stop else start + length
        taken.append(slice(low - start, high - start))
        placed.append(slice(low - cut.start, high - cut.start))
    return starts, taken, placed


def _read_through_hdf5(handle: Any, selection: Region, out: NDArray[Any]) -> None:
    if out.flags.carray and out.dtype == handle.dtype:
        handle.read_direct(out, selection)
    else:
        out[...] = handle[selection]


def describe_stored(node: Node, warnings: list[str], pixel_axes: Sequence[int]) -> Dataset:
    """Check that a dataset can be read, and note the fastest way."""
    handle = node.handle
    if handle.external:
        raise unreadable(node, "keeps its samples in external raw files")
    settings = handle.id.get_create_plist()
    filters = [settings.get_filter(index) for index in range(settings.get_nfilters())]
    for number, _, _, name in filters:
        if not h5py().h5z.filter_avail(number):
            label = name.decode(errors="replace")[:40] or "unnamed"
            raise unreadable(node, f"is compressed with HDF5 filter {number} ({label})")
    dataset = Dataset(node.file, node.path, handle.shape, handle.dtype, handle.chunks)
    stored = handle.id.get_storage_size()
    if handle.size and not stored:
        return replace(dataset, has_gaps=True)
    # HDF5 also has types that NumPy lacks, such as 12 bits in 16.
    plain = handle.id.get_type() == h5py().h5t.py_create(handle.dtype, logical=True)
    if not handle.chunks:
        return replace(dataset, offset=handle.id.get_offset() if plain else None)
    chunk_bytes = prod(handle.chunks) * handle.dtype.itemsize
    check_holds(node.location, chunk_bytes if handle.size else 0, stored)
    if plain:
        dataset = replace(dataset, pipeline=tuple((entry[0], entry[2]) for entry in filters))
    grid = list(map(ceil_div, handle.shape, handle.chunks))
    if (written := handle.id.get_num_chunks()) >= prod(grid):
        return dataset
    if _is_sparse(node, grid, pixel_axes):
        warnings.append(
            f"Only {written} of the {prod(grid)} chunks of {node.location} were written; the "
            f"others read as {handle.fillvalue}, the fill value that its writer chose."
        )
        return dataset
    return replace(dataset, has_gaps=True, fill=handle.fillvalue)


def _is_sparse(node: Node, grid: Sequence[int], pixel_axes: Sequence[int]) -> bool:
    """Whether tiles of frames were left out on purpose, as they hold only a chosen fill value.

    That the fill value was chosen says too little: acquisition programs set it as a habit.
    """
    handle = node.handle
    chosen = handle.id.get_create_plist().fill_value_defined() == h5py().h5d.FILL_VALUE_USER_DEFINED
    # Negative and extreme values are chosen as marks. netCDF's is one below the largest.
    limit = np.iinfo(handle.dtype).max - 1 if handle.dtype.kind in "iu" else _HUGE
    if len(grid) < 2 or not (chosen and 0 <= float(handle.fillvalue) < limit):
        return False
    pixels = [axis % len(grid) for axis in pixel_axes]
    tiles = prod(grid[axis] for axis in pixels)
    counts = Counter(
        tuple(at for axis, at in enumerate(corner) if axis not in pixels)
        for corner in written_chunks(node.file, node.path)
    )
    # A run that was cut short has part of its last frame too.
    last = max(counts) if prod(grid) > tiles else None
    return any(count < tiles for frame, count in counts.items() if frame != last)


def unreadable(node: Node, what: str) -> InputError:
    """The error for a dataset that is sound, but that gpuflow would misread."""
    return InputError(
        f"{node.location} {what}, which gpuflow cannot read; copy it to a plain local dataset "
        "with the software that wrote it."
    )
