"""The master file of an slsDetectorPackage raw set: JSON, or plain text before version 7."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from gpuflow.io.readers.files import damaged
from gpuflow.io.readers.sls_settings import DEPTHS, STRIPS, Settings, unreadable, whole_number
from gpuflow.io.text import read_text

#: Rows and columns.
Box: TypeAlias = tuple[range, range]

_MAX_BYTES = 4 << 20
_MAX_PORTS = 1024
_MAX_PORT_LENGTH = 4096
_NO_CROP = {-1, 2**32 - 1}


@dataclass(frozen=True)
class Master:
    """What is needed to read the data files. Pairs are (rows, columns).

    A MYTHEN3 has a column for each counter of each strip.
    """

    ports: tuple[int, int]
    port_shape: tuple[int, int]
    packet_bytes: int
    padded: bool
    frames_written: int | None
    # Fingerprints hash the repr.
    settings: Settings = field(repr=False)
    is_quad: bool = field(repr=False)
    #: The receiver's ROIs, in samples as the ports send them. Empty if it kept everything.
    regions: tuple[Box, ...] = field(repr=False)
    #: None if this version does not tell.
    disabled_ports: frozenset[int] | None = field(repr=False)

    @property
    def image_bytes(self) -> int:
        """The size of one port's part of a frame, before any crop."""
        return self.port_shape[0] * self.port_shape[1] * self.settings.bits // 8

    @property
    def n_ports(self) -> int:
        """Of those that send pixels."""
        return self.ports[0] * self.ports[1]

    @property
    def is_interleaved(self) -> bool:
        """Whether it is the 25 um GOTTHARD2, whose two modules take turns along one row."""
        return self.settings.detector == "gotthard2" and self.n_ports == 2

    @property
    def shape(self) -> tuple[int, int]:
        """Of the whole detector."""
        ports = (1, 2) if self.is_interleaved else self.ports
        return ports[0] * self.port_shape[0], ports[1] * self.port_shape[1]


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
        if (number := default if value is None else whole_number(value)) is None:
            raise damaged(self._location, f'"{key}" is missing or is not a whole number')
        return number

    def pair(self, key: str, limit: int) -> tuple[int, int]:
        entries = _Entries(self._location, self.get(key), f'"{key}"')
        rows, cols = entries.count("y"), entries.count("x")
        if not (0 < rows <= limit and 0 < cols <= limit):
            raise damaged(self._location, f'"{key}" is {cols} x {rows}, outside 1 to {limit}')
        return rows, cols


def read_master(location: str, find_ports: Callable[[], tuple[int, int]]) -> Master:
    """Parse a master file, and refuse a set that would be misread.

    `find_ports` gives the geometry, which most plain-text masters leave out.
    """
    text = read_text(location, limit=_MAX_BYTES)
    is_text = location.lower().endswith(".raw")
    entries = _text_entries(location, text) if is_text else _json_entries(location, text)
    settings = _settings(location, entries)
    is_quad = settings.detector == "eiger" and bool(entries.count("Quad", 0))
    if is_quad:
        ports = (2, 1)
    elif is_text and entries.get("Geometry") is None:
        ports = find_ports()
    else:
        ports = entries.pair("Geometry", _MAX_PORTS)
    written = entries.count("Frames in File", -1)
    master = Master(
        ports=ports,
        port_shape=entries.pair("Pixels", _MAX_PORT_LENGTH),
        packet_bytes=settings.packet_bytes,
        padded=bool(entries.count("Frame Padding", 0)),
        frames_written=written if written >= 0 else None,
        settings=settings,
        is_quad=is_quad,
        regions=_regions(location, entries),
        disabled_ports=_disabled_ports(location, entries),
    )
    size = entries.count("Image Size" if entries.get("Image Size") else "Image Size in bytes")
    if size != master.image_bytes:
        raise damaged(location, f"its image size of {size} bytes does not fit its pixel counts")
    if settings.detector == "mythen3" and master.port_shape != (1, STRIPS * len(settings.counters)):
        raise damaged(location, f'"Counter Mask" does not fit its {master.port_shape[1]} pixels')
    if settings.detector == "eiger" and not is_quad and ports[1] % 2:
        raise damaged(location, "its geometry does not give each half module two ports")
    return master


def _json_entries(location: str, text: str) -> _Entries:
    try:
        return _Entries(location, json.loads(text), "its content")
    except (ValueError, RecursionError) as error:
        raise damaged(location, f"it is not valid JSON: {error}") from error


def _text_entries(location: str, text: str) -> _Entries:
    """Lines of ``key : value``. A scan's value goes on in lines that have no colon."""
    found: dict[str, Any] = {}
    for entry in re.split(r"\n(?=[^\n:]*:)", text.partition("#Frame Header")[0]):
        key, _, value = entry.partition(":")
        pair = re.fullmatch(r"\s*\[(\d+), *(\d+)\]\s*", value)
        is_pair = pair and key.strip().casefold() in ("pixels", "geometry")
        found[key] = {"x": pair[1], "y": pair[2]} if pair and is_pair else value.strip()
    entries = _Entries(location, found, "its content")
    if entries.get("Version") and not (entries.get("Pixels") and entries.get("Detector Type")):
        raise unreadable(location, "is a plain-text master file from before slsDetectorPackage 5")
    return entries


def _settings(location: str, entries: _Entries) -> Settings:
    detector = entries.get("Detector Type")
    if not isinstance(detector, str):
        raise damaged(location, '"Detector Type" is missing')
    kind = detector.strip().casefold()
    if kind not in DEPTHS:
        raise unreadable(location, f"is from a detector of type {detector[:40]!r}")
    if kind == "moench" and entries.get("Analog Samples") is not None:
        raise unreadable(location, "holds MOENCH analog samples in readout order")
    bits = entries.count("Dynamic Range", 16)
    if bits not in DEPTHS[kind]:
        raise unreadable(location, f"has a dynamic range of {bits} bits")
    return Settings.of(kind, entries.get, bits)


def _regions(location: str, entries: _Entries) -> tuple[Box, ...]:
    said = entries.get("Receiver Rois") or entries.get("Receiver Roi") or []
    regions = []
    for region in said if isinstance(said, list) else [said]:
        corners = _Entries(location, region, "its receiver ROI")
        left, right = corners.count("xmin"), corners.count("xmax")
        top, bottom = corners.count("ymin", -1), corners.count("ymax", -1)
        if {left, right, top, bottom} <= _NO_CROP:
            return ()
        if {top, bottom} <= _NO_CROP:  # Strip detectors give no rows.
            top = bottom = 0
        regions.append((range(top, bottom + 1), range(left, right + 1)))
    return tuple(regions)


def _disabled_ports(location: str, entries: _Entries) -> frozenset[int] | None:
    if (said := entries.get("UDP Ports Disabled")) is None:
        return None
    ports = list(map(whole_number, said)) if isinstance(said, list) else [None]
    if None in ports:
        raise damaged(location, '"UDP Ports Disabled" is not a list of whole numbers')
    return frozenset(port for port in ports if port is not None)
