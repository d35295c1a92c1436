"""NumPy's .npz archives."""

import struct
import threading
import weakref
import zipfile
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any, BinaryIO, cast

from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.readers.binary import BinarySource, Block
from gpuflow.io.readers.files import (
    DEFLATE_RATIO,
    LOCAL_GAP_BYTES,
    FileSource,
    check_holds,
    open_file,
    reading,
    size_of,
)
from gpuflow.io.readers.layout import Layout, choose_stack, some, stack_layout
from gpuflow.io.readers.npy import read_header
from gpuflow.io.source import Region

# A member's local header: 26 bytes, then the lengths of its name and its extra field.
_LOCAL_HEADER = struct.Struct("<26xHH")
_RATIOS = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: DEFLATE_RATIO}


class _Cursor:
    """A place in a compressed member, kept so that the next read carries on from it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.stream: BinaryIO | None = None
        self.resources = ExitStack()
        weakref.finalize(self, self.resources.close)

    def close(self) -> None:
        self.stream = None
        self.resources.close()


class CompressedSource(FileSource):
    """A compressed member, which can only be decoded from its start."""

    parallel = False

    def __init__(self, file: str, layout: Layout, block: Block, member: str) -> None:
        super().__init__(file, layout, block.dtype, member)
        self.block = block
        self.member = member
        if block.fortran:
            # Every frame is spread over the whole stream.
            self.chunks = (max(1, self.shape[0]), *self.shape[1:])

    @cached_property
    def _cursor(self) -> _Cursor:
        return _Cursor()

    def _read_stored(self, selection: Region, out: NDArray[Any]) -> None:
        cursor = self._cursor
        with cursor.lock, reading(self.location), ExitStack() as on_exit:
            on_exit.callback(cursor.close)
            if cursor.stream is None:
                enter = cursor.resources.enter_context
                archive = enter(zipfile.ZipFile(enter(open_file(self.file))))
                cursor.stream = cast(BinaryIO, enter(archive.open(f"{self.member}.npy")))
            self.block.read(cursor.stream, selection, out, LOCAL_GAP_BYTES)
            if all(part.stop == n for part, n in zip(selection, self.block.shape, strict=True)):
                cursor.stream.read(1)  # zipfile compares the checksum on reaching the end.
            else:
                on_exit.pop_all()


def open_npz(location: str, name: str | None) -> FileSource:
    """The array called `name`, or else the archive's only stack."""
    with reading(location), open_file(location) as file, zipfile.ZipFile(file) as archive:
        blocks = {}
        for entry in archive.namelist():
            if entry.endswith(".npy"):
                with archive.open(entry) as stream:
                    blocks[entry.removesuffix(".npy")] = read_header(stream)
        if name is None:
            name = choose_stack(location, {key: (b.shape, b.dtype) for key, b in blocks.items()})
        elif name not in blocks:
            raise InputError(
                f"{location} has no array called {name!r}; choose from: {some(sorted(blocks))}."
            )
        block, info = blocks[name], archive.getinfo(f"{name}.npy")
        layout = stack_layout(f"{location}::{name}", block.shape, block.dtype)
        block.check_fits(f"{location}::{name}", info.file_size)
        stored = min(info.compress_size, size_of(file))
        check_holds(f"{location}::{name}", info.file_size, stored, _RATIOS.get(info.compress_type))
        if info.compress_type != zipfile.ZIP_STORED:
            return CompressedSource(location, layout, block, name)
        file.seek(info.header_offset)
        lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        start = file.tell() + sum(lengths)
    return BinarySource(location, layout, replace(block, offset=start + block.offset), name)
