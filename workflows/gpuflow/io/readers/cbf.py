"""CBF frames. fabio decodes them, but would only log a wrong checksum, and hang on a cut header."""

import base64
import hashlib
import re
from dataclasses import replace
from math import prod
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError, import_extra
from gpuflow.io.readers.files import reading, size_of
from gpuflow.io.readers.headers import pilatus_description
from gpuflow.io.readers.streams import DecodedSource, is_unpacking, open_unpacked

_SECTION = b"--CIF-BINARY-FORMAT-SECTION--"
_START = b"\x0c\x1a\x04\xd5"
_USUAL_HEADER_BYTES, _MAX_HEADER_BYTES = 4096, 1 << 20
_FIELD = re.compile(r'([\w-]+)[:=][ \t]*"?([^"\r\n;]*)')
_ELEMENT = re.compile(r"(un)?signed (8|16|32|64)-bit (integer|real)")


class _Section(NamedTuple):
    start: int
    length: int
    shape: tuple[int, int]
    dtype: np.dtype[Any]
    is_compressed: bool
    md5: str | None


def _codecs() -> ModuleType:
    import_extra("fabio", "fabio", "Reading CBF")
    return import_extra("fabio.compression", "fabio", "Reading CBF")


def _section(content: bytes) -> _Section:
    """The first image, from the lines between its boundary and its first byte."""
    boundary = content.find(_SECTION)
    start = content.find(_START, boundary)
    if min(boundary, start) < 0:
        raise EOFError("it has no binary image, or is cut short")
    pairs = _FIELD.findall(content[boundary:start].decode("latin-1"))
    fields = {key.lower().removeprefix("x-binary-"): value.strip() for key, value in pairs}
    scheme = fields.get("conversions", "x-CBF_NONE").upper()
    element = _ELEMENT.match(fields.get("element-type", "signed 32-bit integer"))
    if scheme not in ("X-CBF_BYTE_OFFSET", "X-CBF_NONE") or not element:
        raise NotImplementedError(f"{fields.get('element-type', 'samples')} as {scheme}")
    kind = "f" if element[3] == "real" else "u" if element[1] else "i"
    order = ">" if fields.get("element-byte-order") == "BIG_ENDIAN" else "<"
    try:
        shape = int(fields["size-second-dimension"]), int(fields["size-fastest-dimension"])
        length = int(fields["size"])
    except KeyError as error:
        raise ValueError(f"its header has no X-Binary-{error.args[0]}") from None
    if int(fields.get("number-of-elements", prod(shape))) > prod(shape):
        raise NotImplementedError("several images")
    if min(shape) < 1 or prod(shape) > length:  # No sample takes less than a byte.
        raise ValueError(f"its header claims {shape} pixels in {length} bytes")
    dtype = np.dtype(f"{order}{kind}{int(element[2]) // 8}")
    is_compressed = scheme != "X-CBF_NONE"
    return _Section(
        start + len(_START), length, shape, dtype, is_compressed, fields.get("content-md5")
    )


def _decode(content: bytes) -> NDArray[Any]:
    section = _section(content)
    end = section.start + section.length
    if end > len(content):
        raise EOFError("it is cut short")
    if content.find(_START, end) >= 0:
        raise ValueError("it holds several images, and only CBF files of one are read")
    data = content[section.start : end]
    if section.md5:
        digest = hashlib.md5(data, usedforsecurity=False).digest()
        if digest != base64.b64decode(section.md5):
            raise ValueError("its MD5 checksum does not match")
    if not section.is_compressed:
        return np.frombuffer(data, section.dtype).reshape(section.shape)
    samples = np.asarray(_codecs().decByteOffset(data, prod(section.shape), section.dtype.name))
    if samples.size < prod(section.shape):
        raise EOFError("it is cut short")
    return samples.reshape(section.shape)


def open_cbf(location: str) -> DecodedSource:
    """The frame of a CBF file, from its header alone."""
    _codecs()
    with reading(location), open_unpacked(location) as file:
        head = file.read(_USUAL_HEADER_BYTES)
        if _START not in head:
            head += file.read(_MAX_HEADER_BYTES)
        try:
            section = _section(head)
        except NotImplementedError as error:
            raise InputError(
                f"{location} is a CBF file that holds {error}, which gpuflow cannot read; convert "
                "it to one image with byte-offset compression, as with cif2cbf."
            ) from None
        if not is_unpacking(file) and section.start + section.length > size_of(file):
            raise EOFError("it is cut short")
    source = DecodedSource(location, section.shape, section.dtype, _decode)
    text = head[: section.start].decode("latin-1")
    source.description = pilatus_description(text, section.dtype)
    if "XDS special" in text:  # In these tables of corrections, -1 is a number like any other.
        source.description = replace(source.description, invalid=())
    return source
