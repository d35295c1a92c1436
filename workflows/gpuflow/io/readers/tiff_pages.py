"""Single TIFF pages. tifffile decodes them, but forgives lost ones, so they are counted here."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError, import_extra
from gpuflow.io.readers.files import check_holds, open_file, reading, size_of

_SUBFILE_TYPE_TAG, _PHOTOMETRIC_TAG, _INK_SET_TAG = 254, 262, 332
_THUMBNAIL_OR_MASK = 0b101
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _PALETTE, _INKS, _YCBCR = 0, 1, 3, 5, 6
_LAB = (8, 9, 10)
# JPEG decodes YCbCr to RGB, and these do not: none, LZW, deflate and PackBits.
_LOSSLESS = (1, 5, 8, 32773, 32946)

PALETTE, GREY_PALETTE, NEGATIVE, CMYK = "palette", "grey palette", "WhiteIsZero", "CMYK"


class Form(NamedTuple):
    """What a page decodes to.

    `shape` is (samples as planes, depth, row, col, interleaved samples). `coding` says how the
    stored samples stand for those, unless they are the same.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    coding: str | None


def load_tifffile() -> Any:
    """Import tifffile, or say how to install it."""
    return import_extra("tifffile", "tiff", "Reading TIFF")


@contextmanager
def opened(location: str) -> Iterator[Any]:
    """A TIFF file, with every error named after it."""
    tifffile = load_tifffile()
    # These flavours would have tifffile go through every page each time the file is opened.
    plain = {"is_lsm": False, "is_ndpi": False, "is_scanimage": False}
    with (
        reading(location),
        open_file(location) as file,
        tifffile.TiffFile(file, name="stack.tif", size=size_of(file), **plain) as tiff,
    ):
        yield tiff


def page_chain(tiff: Any) -> dict[int, bool]:
    """Where each page is described, and whether it is full-size. The chain must end properly."""
    form, file = tiff.tiff, tiff.filehandle
    pointer, count = struct.Struct(form.offsetformat), struct.Struct(form.tagnoformat)

    def take(length: int) -> bytes:
        if file.tell() + length > file.size:
            raise EOFError(f"it is cut short after {len(chain)} pages")
        return bytes(file.read(length))

    chain: dict[int, bool] = {}
    file.seek(pointer.size)
    while offset := pointer.unpack(take(pointer.size))[0]:
        if offset in chain:
            raise ValueError("its list of pages runs in a circle")
        file.seek(offset)
        tags = take(count.unpack(take(count.size))[0] * form.tagsize)
        # Tags are in rising order, so this one is first if it is there.
        code, kind = struct.unpack_from(f"{form.byteorder}HH", tags)
        value = form.byteorder + ("H" if kind == 3 else "I")
        flags = struct.unpack_from(value, tags, form.tagsize - pointer.size)[0]
        chain[offset] = not (code == _SUBFILE_TYPE_TAG and flags & _THUMBNAIL_OR_MASK)
    if not chain:
        raise EOFError("it has no pages")
    return chain


def page_at(location: str, tiff: Any, offset: int, index: int) -> Any:
    """A page that is whole. An offset of 0 stands for the first."""
    page = tiff.pages.first
    if offset not in (0, page.offset):
        tiff.filehandle.seek(offset)
        page = load_tifffile().TiffPage(tiff, index=index)
    ends = [sum(piece) for piece in zip(page.dataoffsets, page.databytecounts, strict=False)]
    if len(ends) < prod(page.chunked) or max(ends, default=0) > tiff.filehandle.size:
        raise EOFError(f"page {index + 1} is cut short")
    segment_bytes = prod(page.chunks) * int(np.min(page.bitspersample)) // 8
    check_holds(f"page {index + 1} of {location}", segment_bytes, max(page.databytecounts))
    return page


def is_grey(page: Any) -> bool:
    """Whether a page's samples are no colours and no alpha."""
    return bool(page.photometric <= _BLACK_IS_ZERO and not any(page.extrasamples))


def has_palette(page: Any) -> bool:
    """Whether a page has one, whatever it is for."""
    return bool(page.photometric == _PALETTE)


def form_of(location: str, page: Any) -> Form:
    """From a page's tags."""
    if page.dtype is None:
        raise ValueError(f"its {page.bitspersample}-bit sample format is not supported")
    planes, *box, samples = page.shaped
    coding = _coding(location, page)
    if coding in (PALETTE, GREY_PALETTE):
        return Form((1, *box, 3 if coding == PALETTE else 1), np.dtype(np.uint8), coding)
    if coding == CMYK:
        return Form((1, *box, planes * samples - 1), page.dtype, coding)
    return Form(tuple(page.shaped), page.dtype, coding)


def _coding(location: str, page: Any) -> str | None:
    if page.photometric == _BLACK_IS_ZERO:
        return None
    first = page.parent.pages.first
    # To these writers, a palette or a negative is only a way to display measured values.
    is_measured = first.is_imagej or first.is_ome or first.is_sem
    if page.photometric == _PALETTE and not is_measured:
        if (page.colormap != page.colormap[0]).any():
            return PALETTE
        ramps = (page.colormap[0], _colours(page)[:, 0])
        is_identity = any(np.array_equal(ramp, np.arange(len(ramp))) for ramp in ramps)
        return None if is_identity else GREY_PALETTE
    if page.photometric == _WHITE_IS_ZERO and _PHOTOMETRIC_TAG in page.tags:
        # tifffile marks every array of booleans so, unasked, and gives it back as it was.
        is_mask = page.dtype.kind == "b" and first.software.startswith("tifffile")
        is_picture = not (is_measured or is_mask or first.is_geotiff or first.is_eer)
        return NEGATIVE if is_picture and page.dtype.kind in "bu" else None
    is_inked = page.photometric == _INKS
    if (
        is_inked
        and page.tags.valueof(_INK_SET_TAG, 1) == 1
        and page.samplesperpixel in (4, 5)
        and page.bitspersample in (8, 16)
        and page.dtype.kind == "u"
    ):
        return CMYK
    is_raw_ycbcr = page.photometric == _YCBCR and page.compression in _LOSSLESS
    if is_inked or is_raw_ycbcr or page.photometric in _LAB:
        space = "inks other than CMYK" if is_inked else "YCbCr" if is_raw_ycbcr else "L*a*b*"
        raise InputError(f"{location} is a TIFF in {space}; save it as RGB or grey.")
    return None


def _colours(page: Any) -> NDArray[np.uint8]:
    colours = page.colormap.T
    return np.asarray(colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)


def pixels_of(page: Any, form: Form) -> NDArray[Any]:
    """A page's samples, in the shape of its form."""
    pixels: NDArray[Any] = page.asarray(squeeze=False, maxworkers=1)
    if form.coding in (PALETTE, GREY_PALETTE):
        return _colours(page)[:, : form.shape[-1]].take(pixels[:1, ..., 0], axis=0)
    if form.coding == NEGATIVE:
        grey = pixels[0, ..., 0] if any(page.extrasamples) else pixels
        grey ^= pixels.dtype.type(2**page.bitspersample - 1)
    if form.coding == CMYK:
        full = 2**page.bitspersample - 1
        inks = np.moveaxis(pixels, 0, -1).reshape(*form.shape[:-1], -1)
        light = (full - inks[..., :3]).astype(np.uint32) * (full - inks[..., 3:4])
        colours = ((light + full // 2) // full).astype(form.dtype)
        return np.concatenate([colours, inks[..., 4:]], axis=-1)
    return pixels
