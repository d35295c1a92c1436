"""TIFF stacks. tifffile decodes the pages; they are counted here, because it forgives lost ones."""

import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError, import_extra
from gpuflow.io.readers.binary import BinarySource, Block
from gpuflow.io.readers.files import FileSource, check_holds, open_file, reading, size_of
from gpuflow.io.readers.layout import stack_layout
from gpuflow.io.source import Region

_SUBFILE_TYPE_TAG = 254
_THUMBNAIL_OR_MASK = 0b101
_METAMORPH_PLANES_TAG = 33629
_MIN_IS_BLACK, _PALETTE = 1, 3


class TiffSource(FileSource):
    """Pages that are decoded one by one, each as (plane, row, col, channel)."""

    def __init__(self, file: str, offsets: list[int], first: Any) -> None:
        self._page_shape, dtype = _form(first)
        layout = stack_layout(file, (len(offsets), *self._page_shape), dtype, colour=True)
        super().__init__(file, layout, dtype)
        self._offsets = np.array(offsets, np.int64)
        if self._page_shape[0] > 1:
            self.chunks = self.shape

    def _read_stored(self, selection: Region, out: NDArray[Any]) -> None:
        with _opened(self.file) as tiff:
            for index, target in enumerate(out, selection[0].start):
                with reading(f"page {index + 1} of {self.file}"):
                    target[...] = _pixels(self.page(tiff, index))[selection[1:]]

    def page(self, tiff: Any, index: int) -> Any:
        """A page that is whole and matches the first."""
        page = _page_at(self.file, tiff, int(self._offsets[index]), index)
        shape, dtype = _form(page)
        if (shape, dtype) != (self._page_shape, self.dtype):
            raise InputError(
                f"Page {index + 1} of {self.file} is {page.shape} {dtype}, unlike the first; "
                "save pages of one shape and type as a stack of their own."
            )
        return page


def _tifffile() -> Any:
    return import_extra("tifffile", "tiff", "Reading TIFF")


@contextmanager
def _opened(location: str) -> Iterator[Any]:
    tifffile = _tifffile()
    # These flavours would have tifffile go through every page each time the file is opened.
    plain = {"is_lsm": False, "is_ndpi": False, "is_scanimage": False}
    with (
        reading(location),
        open_file(location) as file,
        tifffile.TiffFile(file, name="stack.tif", size=size_of(file), **plain) as tiff,
    ):
        yield tiff


def _page_offsets(tiff: Any) -> list[int]:
    """Where each full-size page is described. The chain of pages must end as the format says."""
    form, file = tiff.tiff, tiff.filehandle
    pointer, count = struct.Struct(form.offsetformat), struct.Struct(form.tagnoformat)

    def take(length: int) -> bytes:
        if file.tell() + length > file.size:
            raise EOFError(f"it is cut short after {len(offsets)} pages")
        return bytes(file.read(length))

    offsets: list[int] = []
    seen = set()
    file.seek(pointer.size)
    while offset := pointer.unpack(take(pointer.size))[0]:
        if offset in seen:
            raise ValueError("its list of pages runs in a circle")
        seen.add(offset)
        file.seek(offset)
        tags = take(count.unpack(take(count.size))[0] * form.tagsize)
        # Tags are in rising order, so this one is first if it is there.
        code, kind = struct.unpack_from(f"{form.byteorder}HH", tags)
        value = form.byteorder + ("H" if kind == 3 else "I")
        flags = struct.unpack_from(value, tags, form.tagsize - pointer.size)[0]
        if not (code == _SUBFILE_TYPE_TAG and flags & _THUMBNAIL_OR_MASK):
            offsets.append(offset)
    if not seen:
        raise EOFError("it has no pages")
    return offsets or sorted(seen)


def _page_at(location: str, tiff: Any, offset: int, index: int) -> Any:
    tiff.filehandle.seek(offset)
    page = _tifffile().TiffPage(tiff, index=index)
    ends = [sum(piece) for piece in zip(page.dataoffsets, page.databytecounts, strict=False)]
    if len(ends) < prod(page.chunked) or max(ends, default=0) > tiff.filehandle.size:
        raise EOFError(f"page {index + 1} is cut short")
    segment_bytes = prod(page.chunks) * int(np.min(page.bitspersample)) // 8
    check_holds(f"page {index + 1} of {location}", segment_bytes, max(page.databytecounts))
    return page


def _has_palette(page: Any) -> bool:
    # To ImageJ a palette is only a way to display measured values.
    return bool(page.photometric == _PALETTE and not page.parent.is_imagej)


def _planes_are_frames(page: Any) -> bool:
    return bool(
        page.shaped[0] > 1 and page.photometric <= _MIN_IS_BLACK and not any(page.extrasamples)
    )


def _form(page: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The (plane, row, col, channel) shape and the dtype of a page's pixels."""
    separate, depth, rows, cols, interleaved = page.shaped
    if page.dtype is None:
        raise ValueError(f"its {page.bitspersample}-bit sample format is not supported")
    if _has_palette(page):
        return (depth, rows, cols, 3), np.dtype(np.uint8)
    if _planes_are_frames(page):
        return (separate * depth, rows, cols, interleaved), page.dtype
    return (depth, rows, cols, separate * interleaved), page.dtype


def _pixels(page: Any) -> NDArray[Any]:
    pixels: NDArray[Any] = page.asarray(squeeze=False, maxworkers=1)
    if _has_palette(page):
        colours = page.colormap.T
        colours = colours >> 8 if colours.max() > 255 else colours
        pixels = colours.astype(np.uint8).take(pixels[0, ..., 0], axis=0)
    elif not _planes_are_frames(page):
        pixels = np.moveaxis(pixels, 0, -1)
    return pixels.reshape(_form(page)[0])


def _declared_axes(tiff: Any, first: Any) -> tuple[int, ...]:
    """The lengths of the axes that the pages run along, if the writer recorded them."""
    if tiff.is_imagej:
        metadata = tiff.imagej_metadata
        frames, slices, channels = (metadata.get(n, 1) for n in ("frames", "slices", "channels"))
        if channels == first.samplesperpixel and metadata.get("images") == frames * slices:
            channels = 1
        axes = (frames, slices, channels)
        return axes if prod(axes) > 1 else (metadata.get("images", 1),)
    if (first.shaped_description or "").startswith("{"):
        shape = list(json.loads(first.shaped_description)["shape"])
        within_page = 1
        while shape and within_page < first.size:
            within_page *= shape.pop()
        return tuple(shape) if within_page == first.size else ()
    if _METAMORPH_PLANES_TAG in first.tags:
        return (first.tags[_METAMORPH_PLANES_TAG].count,)
    return ()


def _ome_axes(tiff: Any, first: Any, pages: int) -> tuple[int, ...]:
    """Like `_declared_axes`, but these may describe a whole set of files."""
    images = ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image/{*}Pixels")
    if not images:
        return ()
    times, slices, channels = (int(images[0].get(f"Size{axis}", 1)) for axis in "TZC")
    axes = (len(images), times, slices, max(1, channels // first.samplesperpixel))
    return () if pages in (1, *axes) else axes


def _refuse_hyperstack(location: str, axes: tuple[int, ...]) -> None:
    if len(lengths := [str(length) for length in axes if length > 1]) > 1:
        raise InputError(
            f"{location} is a hyperstack of {' x '.join(lengths)} images, and frames run along one "
            "axis; save one channel, slice or time point of it as a stack of its own."
        )


def open_tiff(location: str) -> FileSource:
    """The pages of a TIFF file, without its thumbnails."""
    with _opened(location) as tiff:
        offsets = _page_offsets(tiff)
        first = _page_at(location, tiff, offsets[0], 0)
        if first.is_lsm or first.is_ndpi:
            raise InputError(
                f"{location} is a Zeiss LSM or Hamamatsu NDPI file, which gpuflow cannot read; "
                "export it as a plain TIFF stack."
            )
        page_shape, dtype = _form(first)
        declared = _declared_axes(tiff, first)
        _refuse_hyperstack(location, declared)
        _refuse_hyperstack(location, (max(len(offsets), prod(declared)), page_shape[0]))
        if tiff.is_ome:
            _refuse_hyperstack(location, _ome_axes(tiff, first, len(offsets)))

        source = TiffSource(location, offsets, first)
        last = source.page(tiff, len(offsets) - 1)
        if first.compression not in _tifffile().TIFF.DECOMPRESSORS:
            import_extra("imagecodecs", "tiff", "Reading compressed TIFF")
        count = max(len(offsets), prod(declared))
        plain = first.is_final and first.shaped[0] == 1 and not _has_palette(first)
        # Past 4 GB ImageJ describes only the first page, and the others follow its pixels.
        if plain and (
            len(offsets) == 1 or (count == prod(declared) and _adjoin(first, last, count))
        ):
            stored = dtype.newbyteorder(tiff.byteorder)
            block = Block((count, *page_shape), stored, first.dataoffsets[0])
            block.check_fits(location, tiff.filehandle.size)
            return BinarySource(location, stack_layout(location, block.shape, dtype, True), block)
        if count > len(offsets) or '"truncated": true' in first.description:
            raise EOFError(f"it describes only {len(offsets)} of its pages")
        return source


def _adjoin(first: Any, last: Any, count: int) -> bool:
    """Whether the pixels of all pages form one block."""
    end = first.dataoffsets[0] + (count - 1) * first.nbytes
    return bool(last.is_final and last.index == count - 1 and last.dataoffsets[0] == end)
