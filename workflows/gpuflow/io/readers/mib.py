"""Merlin's MIB files: records of a text header and a big-endian frame, with a .hdr file beside."""

import re
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from gpuflow.errors import InputError
from gpuflow.io.description import PixelSize
from gpuflow.io.paths import is_local
from gpuflow.io.readers import listing
from gpuflow.io.readers.binary import Block
from gpuflow.io.readers.files import FileSource, open_file, reading, size_of
from gpuflow.io.readers.headers import known, number_at, of_each_frame, seconds_since_1970
from gpuflow.io.readers.layout import stack_layout
from gpuflow.io.readers.streams import RecordsSource, body_of, is_unpacking, open_unpacked

_TYPES = {"U01": "u1", "U08": "u1", "U16": ">u2", "U32": ">u4", "U64": ">u8"}
_LEAST_HEADER_BYTES, _MAX_HEADER_BYTES, _MAX_HDR_BYTES = 384, 8192, 1 << 16
_PITCH_UM, _MOST_COUNTERS = 55, 8
_COLOUR_MODE_FIELD, _FIRST_THRESHOLD_FIELD = 12, 14
# Each frame's time takes a read of its own, and over a network a request.
_MOST_TIMED_LOCAL, _MOST_TIMED_REMOTE = 1 << 17, 1 << 10
_EXTENSION = re.compile(r"MQ1A,([^,]*),[^,]*,(\d+)")


class _Header(NamedTuple):
    number: int
    #: The header's own length, the frame's rows and columns, and its type.
    form: tuple[int, int, int, str]
    counter: str
    text: str


def _header_at(file: BinaryIO, offset: int, length: int) -> _Header:
    file.seek(offset)
    text = file.read(length).decode("latin-1")
    fields = text.split(",", _COLOUR_MODE_FIELD)
    if fields[0] != "MQ1" or len(fields) < 8:
        raise ValueError(f"no frame's header starts at byte {offset}")
    form = (int(fields[2]), int(fields[5]), int(fields[4]), fields[6])
    return _Header(int(fields[1]), form, "".join(fields[11:12]), text)


def _time(header: _Header) -> float | None:
    """In UTC, or by the local clock in files that have no other."""
    extension = _EXTENSION.search(header.text)
    return seconds_since_1970(extension[1] if extension else header.text)


def _acquisition(location: str) -> dict[str, str]:
    """The settings in the .hdr file, if there is one."""
    path = re.sub(r"(?i)\.mib(\.gz|\.bz2)?$", "", location) + ".hdr"
    if listing.kind_of(path) != "file":
        return {}
    with reading(path), open_file(path) as file:
        lines = file.read(_MAX_HDR_BYTES).decode("latin-1").splitlines()
    return {key.split(" (")[0]: value for key, _, value in (s.partition(":") for s in lines)}


def _scan(settings: dict[str, str], count: int) -> dict[str, int]:
    lines, line = (int(number_at(settings, key) or 0) for key in ("ScanY", "ScanX"))
    if not lines * line and number_at(settings, "Frames in Acquisition") == count:
        line = int(number_at(settings, "Frames per Trigger") or 1)
        lines = count // line
    return {"y": lines, "x": line} if min(lines, line) > 1 and lines * line == count else {}


def _counters(file: BinaryIO, first: _Header, step: int, n_records: int) -> list[str]:
    """With several thresholds, a frame has a record for each counter."""
    found = [first.counter]
    for index in range(1, min(n_records, _MOST_COUNTERS)):
        if (counter := _header_at(file, index * step, first.form[0]).counter) in found:
            break
        found.append(counter)
    return found


def open_mib(location: str) -> FileSource:
    """The frames of a MIB file, with their rows as stored."""
    with reading(location), open_unpacked(location) as file:
        length, rows, cols, kind = _header_at(file, 0, _LEAST_HEADER_BYTES).form
        if kind not in _TYPES:
            raise InputError(
                f"{location} is a Merlin MIB file of {kind} (raw) samples, which gpuflow cannot "
                "read; record it with RAW mode off, or convert it with LiberTEM."
            )
        if min(rows, cols, length) < 1 or length > _MAX_HEADER_BYTES:
            raise ValueError(f"its header gives {rows} x {cols} pixels after {length} bytes")
        first, stored, size = _header_at(file, 0, length), np.dtype(_TYPES[kind]), size_of(file)
        step = length + rows * cols * stored.itemsize
        counters = _counters(file, first, step, size // step)
        frame_step = step * len(counters)
        count, spare = divmod(size, frame_step)
        if not count:
            raise EOFError("it is cut short in its first frame")
        is_timed = count <= (_MOST_TIMED_LOCAL if is_local(location) else _MOST_TIMED_REMOTE)
        numbers, times = [], []
        for index in range(count) if is_timed else [count - 1]:
            header = _header_at(file, index * frame_step, length)
            if (header.form, header.counter) != (first.form, first.counter):
                raise ValueError(f"frame {index + 1} is unlike the first")
            numbers.append(header.number)
            times.append(_time(header))
        shape = (count, len(counters), rows, cols)
        source: FileSource
        if len(counters) == 1:
            block = Block((count, rows, cols), stored, length, between=length)
            source = body_of(location, file, stack_layout(location, block.shape, stored), block)
        else:
            layout = stack_layout(location, shape, stored, names=("frame", "channel", "row", "col"))
            starts = length + step * np.arange(count * len(counters)).reshape(shape[:2])
            spans = np.stack([starts, np.full_like(starts, step - length)], axis=-1)
            source = RecordsSource(location, layout, stored, spans)
            source.parallel = not is_unpacking(file)
    settings = _acquisition(location)
    source.description = replace(
        source.description,
        scan=_scan(settings, count),
        channels=tuple(f"counter_{name}" for name in counters) if len(counters) > 1 else (),
        per_frame=of_each_frame(time=times, frame_number=numbers) if is_timed else {},
        **_settings(first, settings, counters),
    )
    warnings = [f"The last frame of {location} is cut short, and is left out."] if spare else []
    if count < (planned := number_at(settings, "Frames in Acquisition") or 0):
        warnings.append(f"{location} holds {count} of the {planned:.0f} frames in its .hdr file.")
    source.warnings = warnings
    return source


def _settings(first: _Header, settings: dict[str, str], counters: list[str]) -> dict[str, Any]:
    fields = {str(index): field for index, field in enumerate(first.text.split(","))}
    extension = _EXTENSION.search(first.text)
    depth = int(extension[2]) if extension else int(number_at(settings, "Counter Depth") or 0)
    # In colour mode four pixels count as one.
    pitch = _PITCH_UM * (2 if number_at(fields, str(_COLOUR_MODE_FIELD)) == 1 else 1)
    places = [_FIRST_THRESHOLD_FIELD + int(name) for name in counters if name.isdecimal()]
    thresholds = [number_at(fields, str(place), times=1e3) for place in places] or [None]
    return {
        "saturation": 2**depth - 1 if 0 < depth <= 32 else None,
        "pixel_size": PixelSize.of(pitch, pitch, "um"),
        "exposure": number_at(fields, "10"),
        "facts": known(threshold_ev=thresholds if len(thresholds) > 1 else thresholds[0]),
    }


def open_mib_by_header(location: str) -> FileSource:
    """The frames of the MIB file that a .hdr file describes."""
    data = location.rpartition(".")[0] + ".mib"
    if listing.kind_of(data) != "file":
        raise InputError(
            f"{location} is a Merlin header with no {listing.name_of(data)} beside it; give the "
            "MIB files themselves, by their folder or a pattern."
        )
    return open_mib(data)
