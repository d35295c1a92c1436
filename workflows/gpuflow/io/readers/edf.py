"""EDF and SMV, whose frames each follow a header of ``key = value ;`` lines in braces.

The headers are walked here, so that samples go straight to the buffer and a cut frame is an
error. fabio would fill it with zeros.
"""

import bz2
import gzip
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from gpuflow.errors import InputError, import_extra
from gpuflow.io.description import Description, PixelSize, Span
from gpuflow.io.readers.binary import Block
from gpuflow.io.readers.files import FileSource, check_holds, reading, size_of
from gpuflow.io.readers.headers import ANGSTROM_M, known, number_at, of_each_frame
from gpuflow.io.readers.layout import stack_layout
from gpuflow.io.readers.streams import RecordsSource, body_of, is_unpacking, open_unpacked

_BLOCK_BYTES, _MAX_HEADER_BYTES = 512, 1 << 20
_EDF_END, _SMV_END = re.compile(rb"\}\r?\n"), re.compile(rb"(?<=[\n;])\s*\}")
_ENTRY = re.compile(r"([^\s;={}][^\n;=]*)=([^\n;]*);")
_DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "GZ": gzip.decompress,
    "BZ": bz2.decompress,
    "Z": zlib.decompress,
}
_SMV_TYPES = {
    "signed char": "i1",
    "unsigned char": "u1",
    "short int": "i2",
    "signed short": "i2",
    "unsigned short": "u2",
    "unsigned short int": "u2",
    "long int": "i4",
    "signed long": "i4",
    "unsigned long": "u4",
    "unsigned long int": "u4",
    "float": "f4",
    "float ieee": "f4",
}


class _Record(NamedTuple):
    header: dict[str, str]
    start: int
    length: int


def _next_header(file: BinaryIO, ending: re.Pattern[bytes]) -> dict[str, str] | None:
    """With keys in lower case, or None at the end. The file is left at the byte after it."""
    start, text = file.tell(), b""
    while not (end := ending.search(text, max(0, len(text) - _BLOCK_BYTES - 2))):
        more = file.read(_BLOCK_BYTES)
        if not more and not text.strip(b" \r\n\0"):
            return None
        if not more or len(text) > _MAX_HEADER_BYTES:
            raise EOFError(f"the header at byte {start} is cut short")
        text += more
    if not text.lstrip().startswith(b"{"):
        raise ValueError(f"no header starts at byte {start}")
    file.seek(start + end.end())
    entries = _ENTRY.findall(text[: end.start()].decode("latin-1"))
    return {key.strip().lower(): value.strip() for key, value in entries}


def _records(file: BinaryIO) -> Iterator[_Record]:
    defaults: dict[str, str] = {}
    while (own := _next_header(file, _EDF_END)) is not None:
        start, length = file.tell(), number_at(own, "edf_binarysize", "size")
        is_general = next(iter(own), "") == "edf_dataformatversion"
        if is_general:
            defaults = {key: value for key, value in own.items() if not key.startswith("edf_")}
        elif length is None:
            shape, dtype, _ = _form(defaults | own)
            length = prod(shape) * dtype.itemsize
        if (length := int(length or 0)) < 0:
            raise ValueError(f"a frame's size is {length}")
        if length:
            file.seek(start + length - 1)
            if not file.read(1):
                raise EOFError(f"the frame at byte {start} is cut short")
        # A block of errors belongs to the frame before it.
        if not is_general and ".error" not in own.get("edf_datablockid", "").lower():
            yield _Record(defaults | own, start, length)


def _form(header: dict[str, str]) -> tuple[tuple[int, ...], np.dtype[Any], str]:
    """The shape, the stored type and the compression of a frame."""
    import_extra("fabio", "fabio", "Reading EDF")
    types = import_extra("fabio.edfimage", "fabio", "Reading EDF").DATA_TYPES
    if (name := header.get("datatype")) not in types:
        raise ValueError(f"its DataType is {name}")
    shape = [int(header[f"dim_{axis}"]) for axis in (3, 2, 1) if f"dim_{axis}" in header]
    if min(shape, default=0) < 1:
        raise ValueError(f"its header gives the shape {shape}")
    order = ">" if "high" in header.get("byteorder", "").lower() else "<"
    compression = header.get("compression", "").upper()
    return (
        (1, *shape) if len(shape) == 1 else tuple(shape),
        np.dtype(types[name]).newbyteorder(order),
        "" if compression.startswith(("NO", "UN")) else compression,
    )


def _dummy(header: dict[str, str]) -> tuple[Span, ...]:
    dummy, within = number_at(header, "dummy") or 0, abs(number_at(header, "ddummy") or 0)
    # Writers that have no dummy give 0, which is a count like any other.
    return ((dummy - within, dummy + within),) if abs(dummy) > within else ()


def _described(header: dict[str, str]) -> Description:
    rows, cols = (number_at(header, f"psize_{axis}") or 0 for axis in (2, 1))
    return Description(
        offset=number_at(header, "datavalueoffset") or 0.0,
        invalid=_dummy(header),
        pixel_size=PixelSize.of(rows, cols, "m"),
        exposure=number_at(header, "exposuretime", "acq_expo_time", "count_time"),
        facts=known(
            wavelength_m=number_at(header, "wavelength"),
            distance_m=number_at(header, "sampledistance"),
        ),
    )


def _description(location: str, records: Sequence[_Record], n_frames: int) -> Description:
    first, *others = (_described(record.header) for record in records)
    if any((each.invalid, each.offset) != (first.invalid, first.offset) for each in others):
        raise InputError(
            f"The frames of the EDF file {location} differ in Dummy or DataValueOffset; save those "
            "that agree as a file of their own."
        )
    shared: dict[str, Any] = {
        name: None
        for name in ("pixel_size", "exposure")
        if any(getattr(each, name) != getattr(first, name) for each in others)
    }
    facts = {k: v for k, v in first.facts.items() if all(o.facts.get(k) == v for o in others)}
    numbers = [number_at(record.header, "acq_frame_nb") for record in records]
    per_frame = of_each_frame(
        time=[number_at(record.header, "time_of_frame") for record in records],
        frame_number=[None if number is None else int(number) for number in numbers],
    )
    per_frame = per_frame if len(records) == n_frames else {}
    return replace(first, per_frame=per_frame, facts=facts, **shared)


def open_edf(location: str) -> FileSource:
    """The frames of an EDF file."""
    with reading(location), open_unpacked(location) as file:
        if not (records := list(_records(file))):
            raise EOFError("it has no frames")
        shape, stored, compression = form = _form(records[0].header)
        decompress = _DECOMPRESSORS.get(compression[:2]) or _DECOMPRESSORS.get(compression[:1])
        if "edf_binaryfilename" in records[0].header or (compression and not decompress):
            raise InputError(
                f"{location} is an EDF file with its samples in {compression or 'another file'}, "
                "which gpuflow cannot read; save it uncompressed, as with fabio-convert."
            )
        frame_bytes = prod(shape) * stored.itemsize
        for number, record in enumerate(records, 1):
            if number > 1 and _form(record.header) != form:
                raise InputError(
                    f"Frame {number} of the EDF file {location} is unlike the first; save frames "
                    "of one shape and type as a file of their own."
                )
            name = f"frame {number} of {location}"
            check_holds(name, frame_bytes, record.length, None if compression else 1)
        layout = stack_layout(location, (len(records), *shape), stored, colour=False)
        spans = np.array([record[1:] for record in records], np.int64)
        steps = set(np.diff(spans[:, 0]).tolist())
        source: FileSource
        if compression or len(steps) > 1:
            source = RecordsSource(location, layout, stored, spans, decompress)
            source.parallel = len(records) == 1 or not is_unpacking(file)
        else:
            between = steps.pop() - frame_bytes if steps else 0
            block = Block(layout.stored_shape, stored, records[0].start, between=between)
            source = body_of(location, file, layout, block)
        said = _description(location, records, source.shape[0])
    source.description = replace(said, scan=source.description.scan)
    return source


def open_smv(location: str) -> FileSource:
    """The frame of an SMV file, as ADSC and Rigaku (d*TREK) write it."""
    with reading(location), open_unpacked(location) as file:
        header = _next_header(file, _SMV_END) or {}
        if missing := [key for key in ("header_bytes", "size1", "size2") if key not in header]:
            raise ValueError(f"its header has no {missing[0].upper()}")
        name = header.get("data_type", header.get("type", "mad")).lower().replace("_", " ")
        name = "unsigned short" if name == "mad" else name
        if name not in _SMV_TYPES or number_at(header, "raxis_compression_ratio"):
            raise InputError(
                f"{location} is an SMV file of compressed or unknown samples ({name}), which "
                "gpuflow cannot read; convert it to CBF or TIFF."
            )
        order = ">" if "big" in header.get("byte_order", "") else "<"
        shape = tuple(int(header[key]) for key in ("size3", "size2", "size1") if key in header)
        block = Block(shape, np.dtype(order + _SMV_TYPES[name]), int(header["header_bytes"]))
        if min(*shape, block.offset) < 1 or block.offset > size_of(file):
            raise ValueError(f"its header gives the shape {shape} from byte {block.offset}")
        source = body_of(location, file, stack_layout(location, shape, block.dtype), block)
    side = number_at(header, "pixel_size") or 0
    angles = of_each_frame(angle_deg=[number_at(header, "osc_start")])
    source.description = Description(
        saturation=number_at(header, "ccd_image_saturation", "saturated_value") or None,
        pixel_size=PixelSize.of(side, side, "mm"),
        exposure=number_at(header, "time"),
        per_frame=angles if source.shape[0] == 1 else {},
        facts=known(
            wavelength_m=number_at(header, "wavelength", times=ANGSTROM_M),
            distance_m=number_at(header, "distance", times=1e-3),
            angle_step_deg=number_at(header, "osc_range"),
        ),
    )
    return source
