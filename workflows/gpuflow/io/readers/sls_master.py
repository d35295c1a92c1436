"""The JSON master file of an slsDetectorPackage raw set."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from gpuflow.errors import InputError
from gpuflow.io.readers.files import damaged
from gpuflow.io.readers.sls_frames import PACKET_BYTES, Settings
from gpuflow.io.text import read_text

_MAX_BYTES = 4 << 20
_MAX_PORTS = 1024
_MAX_PORT_LENGTH = 4096
_NO_CROP = {-1, 2**32 - 1}


@dataclass(frozen=True)
class Master:
    """What is needed to read the data files. Pairs are (rows, columns)."""

    ports: tuple[int, int]
    port_shape: tuple[int, int]
    packet_bytes: int
    padded: bool
    frames_written: int | None
    # Fingerprints hash the repr.
    settings: Settings = field(repr=False)

    @property
    def image_bytes(self) -> int:
        """The size of one port's part of a frame."""
        return self.port_shape[0] * self.port_shape[1] * 2


class _Entries:
    """The entries of a JSON object, in any letter case and with numbers in any spelling."""

    def __init__(self, location: str, entries: object, what: str) -> None:
        if not isinstance(entries, dict):
            raise damaged(location, f"{what} is missing or is not a JSON object")
        self._location = location
        self._entries = {key.strip().casefold(): value for key, value in entries.items()}

    def get(self, key: str) -> Any:
        return self._entries.get(key.casefold())

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key)
        if value is None and default is not None:
            return default
        if isinstance(value, bool):
            return int(value)
        if found := re.fullmatch(r"\s*(-?[0-9]{1,20})(\.0*)?\s*", str(value)):
            return int(found[1])
        raise damaged(self._location, f'"{key}" is missing or is not a whole number')

    def pair(self, key: str, limit: int) -> tuple[int, int]:
        entries = _Entries(self._location, self.get(key), f'"{key}"')
        rows, cols = entries.count("y"), entries.count("x")
        if not (0 < rows <= limit and 0 < cols <= limit):
            raise damaged(self._location, f'"{key}" is {cols} x {rows}, outside 1 to {limit}')
        return rows, cols


def unreadable(location: str, what: str) -> InputError:
    """The error for a raw set that is sound, but that gpuflow would misread."""
    return InputError(
        f"{location} {what}, which gpuflow cannot read; load the frames with aare and save them "
        "as Zarr or npy."
    )


def read_master(location: str) -> Master:
    """Parse a master file, and refuse a set whose pixels are not plain rows of 16 bits."""
    text = read_text(location, limit=_MAX_BYTES)
    try:
        entries = _Entries(location, json.loads(text), "its content")
    except (ValueError, RecursionError) as error:
        raise damaged(location, f"it is not valid JSON: {error}") from error
    detector = entries.get("Detector Type")
    if not isinstance(detector, str):
        raise damaged(location, '"Detector Type" is missing')
    kind = detector.strip().casefold()
    if kind not in PACKET_BYTES:
        raise unreadable(location, f"is from a detector of type {detector[:40]!r}")
    if kind == "moench" and entries.get("Analog Samples") is not None:
        raise unreadable(location, "holds MOENCH analog samples in readout order")
    if (depth := entries.count("Dynamic Range", 16)) != 16:
        raise unreadable(location, f"has a dynamic range of {depth} bits")
    written = entries.count("Frames in File", -1)
    master = Master(
        ports=entries.pair("Geometry", _MAX_PORTS),
        port_shape=entries.pair("Pixels", _MAX_PORT_LENGTH),
        packet_bytes=PACKET_BYTES[kind],
        padded=bool(entries.count("Frame Padding", 0)),
        frames_written=written if written >= 0 else None,
        settings=Settings.of(kind, entries.get),
    )
    if _is_cropped(location, entries, master):
        raise unreadable(location, "was cropped to a receiver ROI")
    size = entries.count("Image Size" if entries.get("Image Size") else "Image Size in bytes")
    if size != master.image_bytes:
        raise damaged(location, f"its image size of {size} bytes does not fit its pixel counts")
    return master


def _is_cropped(location: str, entries: _Entries, master: Master) -> bool:
    regions = entries.get("Receiver Rois") or entries.get("Receiver Roi") or []
    rows, cols = (ports * n for ports, n in zip(master.ports, master.port_shape, strict=True))
    for region in regions if isinstance(regions, list) else [regions]:
        corners = _Entries(location, region, "its receiver ROI")
        limits = [corners.count(key) for key in ("xmin", "xmax", "ymin", "ymax")]
        # From version 8 on, no crop is written as the whole detector.
        if not set(limits) <= _NO_CROP and limits != [0, cols - 1, 0, rows - 1]:
            return True
    return False
