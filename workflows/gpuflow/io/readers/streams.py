"""What detectors' files share: they may be compressed whole, and hold frames between headers."""

import bz2
import gzip
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, cast

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.readers.binary import BinarySource, Block
from gpuflow.io.readers.files import FileSource, gap_bytes, open_file, reading, size_of
from gpuflow.io.readers.layout import Layout, stack_layout
from gpuflow.io.source import Region

_GZIP = b"\x1f\x8b\x08"
_BZIP2 = re.compile(rb"BZh[1-9]1AY&SY")
_SIGNATURE_BYTES = 10


def is_compressed(head: bytes) -> bool:
    """Whether a file that starts so was made by gzip or bzip2."""
    return head.startswith(_GZIP) or bool(_BZIP2.match(head))


@contextmanager
def open_unpacked(location: str) -> Iterator[BinaryIO]:
    """A file's content, through gzip or bzip2 if it needs them."""
    with open_file(location) as file:
        head = file.read(_SIGNATURE_BYTES)
        file.seek(0)
        if not is_compressed(head):
            yield file
            return
        with (gzip.open if head.startswith(_GZIP) else bz2.open)(file) as stream:
            yield cast(BinaryIO, stream)


def is_unpacking(file: BinaryIO) -> bool:
    """Whether `open_unpacked` gave a stream that can only be decoded from its start."""
    return isinstance(file, gzip.GzipFile | bz2.BZ2File)


class _StreamSource(BinarySource):
    def _read_stored(self, selection: Region, out: NDArray[Any]) -> None:
        with reading(self.location), open_unpacked(self.file) as file:
            self.block.read(file, selection, out, gap_bytes(self.file))


def body_of(location: str, file: BinaryIO, layout: Layout, block: Block) -> BinarySource:
    """The samples of `block` in a file that is open by `open_unpacked`."""
    block.check_fits(location, size_of(file))
    if not is_unpacking(file):
        return BinarySource(location, layout, block)
    source = _StreamSource(location, layout, block)
    source.parallel = source.shape[0] == 1
    return source


class RecordsSource(FileSource):
    """Images that each have a place of their own in one file.

    Parameters
    ----------
    spans
        The first byte and the length of each image, along a last axis.
    decompress
        For images that are compressed one by one.
    """

    def __init__(
        self,
        file: str,
        layout: Layout,
        stored: np.dtype[Any],
        spans: NDArray[np.int64],
        decompress: Callable[[bytes], bytes] | None = None,
    ) -> None:
        super().__init__(file, layout, stored)
        self._stored, self._spans, self._decompress = stored, spans, decompress

    def _read_stored(self, selection: Region, out: NDArray[Any]) -> None:
        rank = self._spans.ndim - 1
        shape, within = self.layout.stored_shape[rank:], selection[rank:]
        spans = self._spans[selection[:rank]]
        with reading(self.file), open_unpacked(self.file) as file:
            for index in np.ndindex(spans.shape[:-1]):
                start, length = spans[index].tolist()
                if self._decompress is None:
                    block = Block(shape, self._stored, start)
                    block.read(file, within, out[index], gap_bytes(self.file))
                else:
                    file.seek(start)
                    image = np.frombuffer(self._decompress(file.read(length)), self._stored)
                    out[index] = image.reshape(shape)[within]


class DecodedSource(FileSource):
    """One frame, which `decode` makes of a file's whole content."""

    def __init__(
        self,
        file: str,
        shape: tuple[int, int],
        dtype: np.dtype[Any],
        decode: Callable[[bytes], NDArray[Any]],
    ) -> None:
        super().__init__(file, stack_layout(file, shape, dtype), dtype)
        self._decode = decode

    def _read_stored(self, selection: Region, out: NDArray[Any]) -> None:
        with reading(self.file), open_unpacked(self.file) as file:
            frame = self._decode(file.read())
            if frame.shape != self.layout.stored_shape:
                raise ValueError("it was changed after it was opened")
        np.copyto(out, frame[selection], casting="unsafe")
