"""HDF5 and NeXus: plain datasets, Dectris series and virtual datasets."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.paths import filesystem, is_local, version_of
from gpuflow.io.readers.binary import Block
from gpuflow.io.readers.files import check_holds, damaged, gap_bytes, open_file, reading
from gpuflow.io.readers.hdf5_filters import Decoder, Pipeline, decoder_for, is_bitshuffle_lz4
from gpuflow.io.readers.hdf5_index import chunk_places
from gpuflow.io.readers.hdf5_links import Files, Node, find_frames, h5py
from gpuflow.io.readers.layout import (
    StoredSource,
    brief,
    chunk_overlaps,
    overlap,
    shifted,
    stack_layout,
)
from gpuflow.io.source import PackedChunk, Region, Stamp
from gpukernels._arithmetic import ceil_div

# Below this, Python's time for each chunk outweighs decoding in parallel.
_MIN_DIRECT_BYTES = 32 << 10
_MAX_NESTING = 8
_MAX_ATTRIBUTE_LENGTH = 1024


@dataclass(frozen=True)
class _Dataset:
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
    #: The other files that HDF5 opens to read it.
    needs: tuple[str, ...] = ()

    def read(self, selection: Region, out: NDArray[Any]) -> None:
        location = f"{self.file}::{self.path}"
        if self.offset is not None:
            with reading(location), open_file(self.file) as file:
                block = Block(self.shape, self.dtype, self.offset)
                return block.read(file, selection, out, gap_bytes(self.file))
        with reading(location), Files() as files:
            handle = files.opened(self.file)[self.path]
            if (handle.shape, handle.dtype, handle.chunks) != (self.shape, self.dtype, self.chunks):
                raise ValueError("it was changed after it was opened")
            for needed in self.needs:
                files.opened(needed)  # HDF5 would read fill values if it had gone.
            if self.chunks and (decode := self._decoder()):
                return self._read_chunks(handle, self.chunks, decode, selection, out)
            return _read_through_hdf5(handle, selection, out)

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
        for corner, in_chunk, in_out in chunk_overlaps(selection, chunks):
            target = out[in_out]
            with reading(f"the chunk at {corner} of {self.file}::{self.path}"):
                try:
                    skipped_filters, content = handle.id.read_direct_chunk(corner)
                except (OSError, RuntimeError):  # Never written, or damaged: HDF5 knows which.
                    skipped_filters = True
                if skipped_filters:
                    _read_through_hdf5(handle, shifted(in_chunk, corner), target)
                elif (target.shape, target.dtype) == (chunks, self.dtype) and target.flags.carray:
                    decode(content, target)
                else:
                    decode(content, scratch)
                    target[...] = scratch[in_chunk]


def _read_through_hdf5(handle: Any, selection: Region, out: NDArray[Any]) -> None:
    if out.flags.carray and out.dtype == handle.dtype:
        handle.read_direct(out, selection)
    else:
        out[...] = handle[selection]


class _Piece(NamedTuple):
    """A box of a dataset, from `origin` on, that lies at `corner` in the whole array."""

    dataset: _Dataset
    origin: tuple[int, ...]
    corner: tuple[int, ...]
    shape: tuple[int, ...]


class Hdf5Source(StoredSource):
    """An array made of pieces of datasets. Where there is no piece, it holds `fill`."""

    def __init__(
        self,
        location: str,
        file: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        pieces: list[_Piece],
        fill: Any = None,
    ) -> None:
        super().__init__(location, stack_layout(location, shape, dtype), dtype)
        self._file, self._pieces, self._fill = file, pieces, fill
        self._starts = np.array([piece.corner for piece in pieces], np.int64).reshape(
            -1, len(shape)
        )
        self._stops = self._starts + np.reshape([p.shape for p in pieces], self._starts.shape)
        if pieces and (stored := pieces[0].dataset.chunks):
            chunk = (1,) * (len(shape) - len(stored)) + stored
            frames, *pixels = self.layout.pick(chunk)
            pixels = list(map(min, pixels, self.shape[1:]))
            self.chunks = (frames * max(1, self.chunks[0] // frames), *pixels)
            if (
                fill is None
                and dtype.isnative
                and all(
                    each.chunks == stored and is_bitshuffle_lz4(each.pipeline or ())
                    for each in (piece.dataset for piece in pieces)
                )
            ):
                self.packing = self.layout.packing("bitshuffle-lz4", chunk)

    def _pieces_under(self, selection: Region) -> Iterator[_Piece]:
        starts, stops = [cut.start for cut in selection], [cut.stop for cut in selection]
        touched = (np.maximum(self._starts, starts) < np.minimum(self._stops, stops)).all(axis=1)
        return (self._pieces[index] for index in np.flatnonzero(touched))

    def _read_stored(self, selection: Region, out: NDArray[Any]) -> None:
        if self._fill is not None:
            out[...] = self._fill
        for dataset, origin, corner, shape in self._pieces_under(selection):
            in_piece, in_out = overlap(selection, corner, shape) or ((), ())
            # A dataset of one frame has no frame axis.
            lacking = len(shape) - len(origin)
            dataset.read(shifted(in_piece[lacking:], origin), out[in_out][(0,) * lacking])

    def packed_chunks(self, region: Region) -> list[PackedChunk] | None:
        """Those of each piece."""
        if not self.packing:
            return None
        found, selection = [], self.layout.selection(region)
        for dataset, origin, corner, shape in self._pieces_under(selection):
            in_piece, in_out = overlap(selection, corner, shape) or ((), ())
            lacking = len(shape) - len(origin)
            frame, by = (slice(0, 1),) * lacking, [cut.start for cut in in_out]
            places = chunk_places(dataset.file, dataset.path)
            in_dataset = shifted(in_piece[lacking:], origin)
            for at, taken, placed in chunk_overlaps(in_dataset, dataset.chunks or ()):
                if at not in places:
                    return None
                regions = map(self.layout.region, (frame + taken, shifted(frame + placed, by)))
                found.append(PackedChunk(dataset.file, *places[at], False, *regions))
        return found

    def _files_of(self, pieces: Iterator[_Piece]) -> list[str]:
        files = (file for piece in pieces for file in (piece.dataset.file, *piece.dataset.needs))
        return list(dict.fromkeys([self._file, *files]))

    def stamps(self, region: Region) -> Iterator[Stamp]:
        """The state of the file, and of the data files that `region` lies in."""
        for file in self._files_of(self._pieces_under(self.layout.selection(region))):
            yield Stamp(file, version_of(*filesystem(file)))

    def fingerprint(self) -> dict[str, Any]:
        """Adds a hash of which dataset goes where."""
        places = [(piece.dataset.file, piece.dataset.path, *piece[1:]) for piece in self._pieces]
        digest = hashlib.sha256(repr(places).encode()).hexdigest()
        return super().fingerprint() | {"datasets_sha256": digest}

    def local_paths(self) -> list[str]:
        """The file and its data files, if they are local."""
        return list(filter(is_local, self._files_of(iter(self._pieces))))


def _describe(files: Files, node: Node, warnings: list[str], depth: int = 0) -> _Dataset:
    """Check that all of a dataset can be read, and note the fastest way."""
    handle = node.handle
    dataset = _Dataset(node.file, node.path, handle.shape, handle.dtype, handle.chunks)
    if handle.is_virtual:
        if not is_local(node.file) or depth == _MAX_NESTING:
            raise _unreadable(node, "is a remote or too deeply nested virtual dataset")
        parts = [_describe(files, m.source, warnings, depth + 1) for m in _mappings(files, node)]
        needs = dict.fromkeys(file for part in parts for file in (part.file, *part.needs))
        return replace(dataset, needs=tuple(needs))
    if handle.external:
        raise _unreadable(node, "keeps its samples in external raw files")
    settings = handle.id.get_create_plist()
    filters = [settings.get_filter(index) for index in range(settings.get_nfilters())]
    for number, _, _, name in filters:
        if not h5py().h5z.filter_avail(number):
            label = name.decode(errors="replace")[:40] or "unnamed"
            raise _unreadable(node, f"is compressed with HDF5 filter {number} ({label})")
    stored = handle.id.get_storage_size()
    if handle.size and not stored:
        raise damaged(node.location, f"it has shape {handle.shape} but no data was written")
    # HDF5 also has types that NumPy lacks, such as 12 bits in 16.
    plain = handle.id.get_type() == h5py().h5t.py_create(handle.dtype, logical=True)
    if not handle.chunks:
        return replace(dataset, offset=handle.id.get_offset() if plain else None)
    chunk_bytes = prod(handle.chunks) * handle.dtype.itemsize
    check_holds(node.location, chunk_bytes if handle.size else 0, stored)
    wanted = prod(ceil_div(n, chunk) for n, chunk in zip(handle.shape, handle.chunks, strict=True))
    if (written := handle.id.get_num_chunks()) < wanted:
        warnings.append(
            f"Only {written} of the {wanted} chunks of {node.location} were written; the others "
            f"read as {handle.fillvalue}."
        )
    if plain:
        return replace(dataset, pipeline=tuple((entry[0], entry[2]) for entry in filters))
    return dataset


def _unreadable(node: Node, what: str) -> InputError:
    return InputError(
        f"{node.location} {what}, which gpuflow cannot read; copy it to a plain local dataset "
        "with the software that wrote it."
    )


class _Box(NamedTuple):
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    #: The number of samples selected, or None if the selection grows with its source.
    samples: int | None

    @property
    def solid(self) -> bool:
        return self.samples == prod(self.shape)


class _Mapping(NamedTuple):
    source: Node
    taken: _Box
    placed: _Box
    space: Any


def _is_strided(space: Any) -> bool:
    """Whether a selection is a regular pattern of blocks that has an end."""
    if not space.is_regular_hyperslab():
        return False
    _, _, counts, blocks = space.get_regular_hyperslab()
    return h5py().h5s.UNLIMITED not in counts + blocks


def _box_of(space: Any, whole: tuple[int, ...]) -> _Box:
    """The box around a selection in an array of shape `whole`."""
    h5s = h5py().h5s
    if space.get_select_type() == h5s.SEL_ALL:
        return _Box((0,) * len(whole), whole, prod(whole))
    if space.is_regular_hyperslab() and not _is_strided(space):
        return _Box((0,) * len(whole), whole, None)
    first, last = space.get_select_bounds()
    shape = tuple(high - low + 1 for low, high in zip(first, last, strict=True))
    return _Box(first, shape, space.get_select_npoints())


def _mappings(files: Files, node: Node) -> Iterator[_Mapping]:
    """The sources of a virtual dataset. HDF5 would read fill values for one that is missing."""
    for space, file, path, source_space in node.handle.virtual_sources():
        if "%b" in (file + "/" + path).replace("%%", ""):
            raise _unreadable(node, "is a virtual dataset over an open-ended series of files")
        source = files.follow(node, file.replace("%%", "%"), path.replace("%%", "%"), node.location)
        shape = getattr(source.handle, "shape", None) or ()
        taken, placed = _box_of(source_space, shape), _box_of(space, node.handle.shape)
        stops = np.add(taken.corner, taken.shape)
        short = placed.samples is not None and taken.samples != placed.samples
        if short or len(stops) != len(shape) or (stops > shape).any():
            raise damaged(source.location, f"its shape {shape} is not what {node.location} takes")
        yield _Mapping(source, taken, placed, space)


def _unmapped(node: Node, mappings: list[_Mapping]) -> int:
    """The number of a virtual dataset's samples that have no source."""
    h5s = h5py().h5s
    covered = h5s.create_simple(node.handle.shape)
    covered.select_none()
    for mapping in mappings:
        start, block, _ = mapping.placed
        stride = count = (1,) * len(block)
        if not mapping.placed.solid and _is_strided(mapping.space):
            start, stride, count, block = mapping.space.get_regular_hyperslab()
        covered.select_hyperslab(start, count, stride, block, h5s.SELECT_OR)
    offered = sum(mapping.taken.samples or prod(mapping.taken.shape) for mapping in mappings)
    return int(prod(node.handle.shape) - min(offered, covered.get_select_npoints()))


def _virtual_pieces(files: Files, node: Node, warnings: list[str]) -> tuple[list[_Piece], Any]:
    """The pieces of a virtual dataset, and its fill value if they leave gaps."""
    handle, mappings = node.handle, list(_mappings(files, node))
    fill = None
    if unmapped := _unmapped(node, mappings):
        fill = handle.fillvalue
        warnings.append(
            f"{unmapped / prod(handle.shape):.1%} of {node.location} has no source and reads as "
            f"{fill}."
        )
    if not all(_is_plain_copy(mapping, handle.dtype) for mapping in mappings):
        zero = (0,) * handle.ndim
        return [_Piece(_describe(files, node, warnings), zero, zero, handle.shape)], None
    sources = {mapping.source.location: mapping.source for mapping in mappings}
    datasets = {name: _describe(files, source, warnings, 1) for name, source in sources.items()}
    return [
        _Piece(datasets[source.location], taken.corner, placed.corner, placed.shape)
        for source, taken, placed, _ in mappings
    ], fill


def _is_plain_copy(mapping: _Mapping, dtype: np.dtype[Any]) -> bool:
    source, taken, placed, _ = mapping
    padded = (1,) * (len(placed.shape) - len(taken.shape)) + taken.shape
    return taken.solid and placed.solid and padded == placed.shape and source.handle.dtype == dtype


def _series_pieces(files: Files, nodes: list[Node], warnings: list[str]) -> list[_Piece]:
    """Datasets joined along their first axis."""
    pieces: list[_Piece] = []
    first, start = nodes[0].handle, 0
    for node in nodes:
        shape, dtype = node.handle.shape, node.handle.dtype
        if (shape[1:], dtype) != (first.shape[1:], first.dtype):
            raise damaged(node.location, f"its {shape[1:]} {dtype} frames are unlike the others")
        zero = (0,) * len(shape)
        pieces.append(_Piece(_describe(files, node, warnings), zero, (start, *zero[1:]), shape))
        start += shape[0]
    return pieces


def _plain_attributes(handle: Any) -> dict[str, Any]:
    """The attributes that are text, numbers or short lists of these."""
    found = {}
    for name in handle.attrs:
        with suppress(OSError, TypeError, ValueError):  # HDF5 has types that NumPy lacks.
            value = np.asarray(handle.attrs[name])
            if value.dtype.kind == "S":
                value = np.char.decode(value)
            if value.dtype.kind in "buifU" and value.size <= _MAX_ATTRIBUTE_LENGTH:
                found[name] = value.tolist()
    return found


def open_hdf5(location: str, name: str | None) -> Hdf5Source:
    """The dataset at the path `name`, or else the one that is meant in that group or the file."""
    warnings: list[str] = []
    with reading(location), Files() as files:
        chosen, nodes = find_frames(files, location, name)
        first = nodes[0].handle
        stack_layout(nodes[0].location, first.shape, first.dtype)
        if len(nodes) == 1 and first.is_virtual:
            shape, (pieces, fill) = first.shape, _virtual_pieces(files, nodes[0], warnings)
        else:
            pieces, fill = _series_pieces(files, nodes, warnings), None
            shape = (sum(piece.shape[0] for piece in pieces), *first.shape[1:])
        source = Hdf5Source(chosen.location, location, shape, first.dtype, pieces, fill)
        source.attrs = _plain_attributes(first)
    source.warnings = brief(warnings)
    return source
