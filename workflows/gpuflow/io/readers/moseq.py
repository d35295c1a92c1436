"""MoSeq's depth.dat: 16-bit frames with no header, whose size is in metadata.json."""

import re
from typing import Any

import numpy as np

from gpuflow.errors import InputError
from gpuflow.io.readers import listing
from gpuflow.io.readers.binary import BinarySource, Block
from gpuflow.io.readers.files import damaged, open_file, reading, size_of
from gpuflow.io.readers.layout import stack_layout
from gpuflow.io.readers.sessions import (
    KINECT_V2_SHAPE,
    SessionSource,
    Times,
    beside,
    has_sidecars,
    is_the_recording,
    read_settings,
    read_times,
)

_TYPES = {"uint16": "u2", "ushort": "u2", "int16": "i2"}
_EXAMPLE = '{"DepthResolution": [512, 424]}'


class _RawDepth(SessionSource, BinarySource):
    pass


def is_moseq(location: str) -> bool:
    """Whether a file with no header is a session's recording, by its name or its neighbours."""
    name = listing.name_of(location).lower()
    if name == "depth.dat":
        return True
    if not (name.endswith(".dat") and has_sidecars(location)):
        return False
    return ("depth" in name or is_the_recording(location)) and (
        "depthresolution" in read_settings(location)
    )


def open_moseq(location: str) -> SessionSource:
    """The whole frames of a depth.dat, with their times."""
    settings, times = read_settings(location), read_times(location)
    with reading(location), open_file(location) as file:
        size = size_of(file)
    stored = _stored_type(location, settings)
    rows, cols = _frame_shape(location, settings, times, size)
    count, spare = divmod(size, rows * cols * stored.itemsize)
    if not count:
        raise damaged(location, f"its {size} bytes hold no frame of {cols} x {rows} pixels")
    block = Block((count, rows, cols), stored, 0)
    source = _RawDepth(location, stack_layout(location, block.shape, stored, colour=False), block)
    if spare:
        source.warnings = [f"The last frame of {location} is cut short, and is left out."]
        if times and len(times.seconds) == count + 1:
            times = times._replace(seconds=times.seconds[:count])
    source.describe(times, settings)
    return source


def _stored_type(location: str, settings: dict[str, Any]) -> np.dtype[Any]:
    named = str(settings.get("depthdatatype") or "UInt16")
    kind = _TYPES.get(named.strip(" []").casefold().removeprefix("system."))
    if kind is None:
        raise InputError(
            f"{beside(location, 'metadata.json')} gives the DepthDataType {named[:40]!r}, not "
            "UInt16; correct it, or give --shape ROWS COLS and --dtype."
        )
    is_big = str(settings.get("islittleendian")).strip().casefold() in ("false", "0", "no")
    return np.dtype((">" if is_big else "<") + kind)


def _frame_shape(
    location: str, settings: dict[str, Any], times: Times | None, size: int
) -> tuple[int, int]:
    given = settings.get("depthresolution")
    if given is None:
        # The size alone would not tell: eight frames of 848 x 480 are fifteen of a Kinect v2.
        if times and size == len(times.seconds) * 2 * np.prod(KINECT_V2_SHAPE):
            return KINECT_V2_SHAPE
        raise InputError(
            f"{location} has no metadata.json with its DepthResolution beside it; add one with the "
            f"columns and rows, such as {_EXAMPLE}, or give --shape ROWS COLS and --dtype."
        )
    side = r"([1-9]\d{0,4})(?:\.0+)?"
    sides = re.fullmatch(rf"[\s\[('\"]*{side}[\s,;x'\"]+{side}[\s\])'\"]*", str(given))
    if sides is None:
        raise InputError(
            f"{beside(location, 'metadata.json')} gives the DepthResolution {str(given)[:40]}; "
            f"give the columns and rows, as in {_EXAMPLE}."
        )
    return int(sides[2]), int(sides[1])
