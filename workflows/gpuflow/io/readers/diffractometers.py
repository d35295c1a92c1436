"""Bruker and mar345 frames, which fabio decodes."""

import io
import re
import struct
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError, import_extra
from gpuflow.io.description import Description, PixelSize
from gpuflow.io.readers.files import check_holds, reading, size_of
from gpuflow.io.readers.headers import ANGSTROM_M, known, number_at, numbers_in, of_each_frame
from gpuflow.io.readers.streams import DecodedSource, open_unpacked

_BRUKER_LINE_BYTES, _BRUKER_BLOCK_BYTES, _BRUKER_LEAST_BLOCKS = 80, 512, 5
_BRUKER_ENTRY_BYTES = 16
_MAR_HEADER_BYTES, _MAR_MARK, _MAR_SPIRAL = 4096, 1234, 2
# The emptiest run of a packed image has 128 pixels of four bytes in six bits.
_MAR_RATIO = 683
_PACKED_IMAGE = re.compile(rb"CCP4 packed image( V2)?, X: *(\d+), Y: *(\d+)\n")
# The bits of each sample, by the code in the header of its run.
_WIDTHS_V1, _WIDTHS_V2 = (0, 4, 5, 6, 7, 8, 16, 32), (0, *range(4, 17), 32, 32)


def _fabio(module: str, name: str) -> Any:
    import_extra("fabio", "fabio", f"Reading {name}")
    return import_extra(f"fabio.{module}", "fabio", f"Reading {name}")


def _decode_bruker(version: int, content: bytes) -> NDArray[Any]:
    if version == 100:
        image = _fabio("bruker100image", "Bruker frames").Bruker100Image()
    else:
        image = _fabio("brukerimage", "Bruker frames").BrukerImage()
    return np.asarray(image.read(io.BytesIO(content)).data)


def open_bruker(location: str) -> DecodedSource:
    """The frame of a Bruker file of format 86 or 100."""
    _fabio("brukerimage", "Bruker frames")
    with reading(location), open_unpacked(location) as file:
        text = file.read(_BRUKER_LEAST_BLOCKS * _BRUKER_BLOCK_BYTES).decode("latin-1")
        size = size_of(file)
        header_bytes = int(_bruker_header(text).get("HDRBLKS", 0)) * _BRUKER_BLOCK_BYTES
        if not len(text) <= header_bytes <= size:
            raise ValueError("it has no whole Bruker header")
        header = _bruker_header(text + file.read(header_bytes - len(text)).decode("latin-1"))
        rows, cols, depth, version = (
            int(number_at(header, key) or 0) for key in ("NROWS", "NCOLS", "NPIXELB", "FORMAT")
        )
        table = 0 if version == 100 else (number_at(header, "NOVERFL") or 0) * _BRUKER_ENTRY_BYTES
        if min(rows, cols, depth) < 1 or header_bytes + rows * cols * depth + table > size:
            raise EOFError(f"it is cut short of its {rows} x {cols} pixels")
    scale, offset = (*numbers_in(header.get("LINEAR")), 0.0)[:2] if "LINEAR" in header else (1, 0)
    # A frame with overflows has a wider type than one without, and a stack must have one type.
    dtype: np.dtype[Any] = np.dtype(np.int32 if version == 100 else np.uint32)
    if version != 100 and (scale, offset) != (1, 0):  # Here fabio unpacks the samples itself.
        dtype, scale, offset = np.dtype(np.float32), 1, 0
    source = DecodedSource(location, (rows, cols), dtype, partial(_decode_bruker, version))
    source.description = Description(
        scale=float(scale),
        offset=float(offset),
        exposure=number_at(header, "CUMULAT"),
        per_frame=of_each_frame(angle_deg=[number_at(header, "START")]),
        facts=known(
            wavelength_m=number_at(header, "WAVELEN", times=ANGSTROM_M),
            distance_m=number_at(header, "DISTANC", times=1e-2),
            angle_step_deg=number_at(header, "INCREME"),
        ),
    )
    return source


def _bruker_header(text: str) -> dict[str, str]:
    starts = range(0, len(text), _BRUKER_LINE_BYTES)
    lines = (text[start : start + _BRUKER_LINE_BYTES].partition(":") for start in starts)
    return {key.strip(): value.strip() for key, _, value in reversed(list(lines))}


def _runs_fit(stream: NDArray[np.uint8], n_pixels: int, widths: NDArray[np.int64]) -> bool:
    """Each run starts with two fields: the logarithm of its length, and the code of its width."""
    field = 3 if len(widths) == 8 else 4
    bit, end = 0, 8 * len(stream)
    while n_pixels > 0 and bit + 2 * field <= end:
        pair = int(stream[bit >> 3]) | int(stream[min((bit >> 3) + 1, len(stream) - 1)]) << 8
        pair >>= bit & 7
        length = min(n_pixels, 1 << (pair & len(widths) - 1))
        bit += 2 * field + length * widths[pair >> field & len(widths) - 1]
        n_pixels -= length
    return n_pixels == 0 and bit <= end


@cache
def _compiled_runs_fit() -> Any:
    import numba

    return numba.njit(nogil=True)(_runs_fit)


def _decode_mar(shape: tuple[int, int], n_high: int, order: str, content: bytes) -> NDArray[Any]:
    # The file does not give its length, and fabio would unpack whatever lies past its end.
    found = _PACKED_IMAGE.search(content)
    if not found or (int(found[3]), int(found[2])) != shape:
        raise EOFError(f"it has no packed image of {shape} pixels")
    stream = np.frombuffer(content, np.uint8, offset=found.end())
    widths = np.array(_WIDTHS_V2 if found[1] else _WIDTHS_V1, np.int64)
    if not _compiled_runs_fit()(stream, prod(shape), widths):
        raise EOFError("it is cut short")
    # fabio's reader takes the table of high pixels for little-endian in every file.
    unpack = _fabio("compression", "mar345").decPCK
    return np.asarray(unpack(content, shape[1], shape[0], n_high, byteorder=order))


def open_mar345(location: str) -> DecodedSource:
    """The frame of a mar345 image plate."""
    _fabio("compression", "mar345")
    with reading(location), open_unpacked(location) as file:
        head = file.read(_MAR_HEADER_BYTES)
        order = "<" if head.startswith(struct.pack("<i", _MAR_MARK)) else ">"
        mark, cols, n_high, form, _, n_pixels = struct.unpack_from(f"{order}6i", head)
        width_um, height_um, wavelength, distance_um, phi = struct.unpack_from(
            f"{order}5i", head, 24
        )
        if mark != _MAR_MARK or not 0 < cols <= n_pixels or not 0 <= n_high <= n_pixels:
            raise ValueError("it has no mar345 header")
        if form == _MAR_SPIRAL:
            raise InputError(
                f"{location} is a mar345 spiral, which gpuflow cannot read; transform it to an "
                "image, as with marcvt."
            )
        shape = (n_pixels // cols, cols)
        check_holds(location, 4 * prod(shape), size_of(file), _MAR_RATIO)
    decode = partial(_decode_mar, shape, n_high, order)
    source = DecodedSource(location, shape, np.dtype(np.uint32), decode)
    lines = dict(line.partition(" ")[::2] for line in head[128:].decode("latin-1").split("\n"))
    source.description = Description(
        pixel_size=PixelSize.of(height_um, width_um, "um"),
        exposure=number_at(lines, "TIME") or None,
        per_frame=of_each_frame(angle_deg=[phi / 1000]),
        facts=known(wavelength_m=wavelength / 1e16 or None, distance_m=distance_um / 1e6 or None),
    )
    return source
