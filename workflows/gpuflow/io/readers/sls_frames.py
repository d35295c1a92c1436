"""What slsDetector's receiver says of its frames, in raw sets and in HDF5 files alike."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.description import Description, PixelSize, in_seconds, marks

#: What the receiver pads lost packets with.
LOST = 0xFFFF
PACKET_BYTES = {"jungfrau": 8192, "moench": 6400}
#: The fields of a record's header that describe its frame, at their places in a raw file.
HEADER = np.dtype(
    {
        "names": ["number", "exposure", "packets", "timestamp", "daq_info"],
        "formats": ["<i8", "<u4", "<u4", "<u8", "<u4"],
        "offsets": [0, 8, 12, 24, 40],
    }
)
#: Gives the `HEADER` of each of some frames, from a port that caught any of its packets.
Headers: TypeAlias = Callable[[slice], NDArray[np.void]]

_PIXEL_METRES = {"jungfrau": 75e-6, "moench": 25e-6}
_TICKS_PER_SECOND = 1e7
_HIGH_GAIN_BIT = 1
_CELL_SHIFT, _CELL_BITS = 8, 0xF
_DURATION = re.compile(r"\s*([0-9.]+(?:e[-+]?[0-9]+)?)\s*([a-z]+)\s*")


@dataclass(frozen=True)
class Settings:
    """Those of a master file that describe the frames. Times are in seconds."""

    detector: str
    exposure: float | None = None
    period: float | None = None
    #: The value of the scanned DAC at each step.
    scan: range | None = None
    planned_frames: int = 0

    @classmethod
    def of(cls, detector: str, entry: Callable[[str], Any]) -> "Settings":
        """From a function that gives a master file's entries by name, or None."""
        planned = entry("Total Frames")
        return cls(
            detector,
            _seconds(entry("Exptime") or entry("Exposure Time")),
            _seconds(entry("Period") or entry("Acquisition Period")),
            _scan(entry("Scan Parameters")),
            planned if isinstance(planned, int) else 0,
        )


def _seconds(text: object) -> float | None:
    with suppress(ValueError):
        if found := _DURATION.fullmatch(str(text)):
            seconds = in_seconds(float(found[1]), found[2])
            return None if seconds is None else float(f"{float(seconds):.12g}")
    return None


def _scan(said: object) -> range | None:
    """Up to version 9 it is text, with a line for each setting, and then it is a record."""
    if isinstance(said, dict):
        lines = [f"{key} {value}" for key, value in said.items()]
        said = "\n".join(["enabled", *lines]) if said.get("enable") else ""
    found = [
        re.search(rf"\b{key}\D*?(-?\d{{1,9}})", str(said)) for key in ("start", "stop", "step")
    ]
    numbers = [int(each[1]) for each in found if each]
    if "enabled" not in str(said) or len(numbers) < 3 or not numbers[2]:
        return None
    start, stop, step = numbers
    return range(start, stop + (1 if step > 0 else -1), step) or None


def lost_rows(packet_mask: bytes, packets: int, rows: slice, per_packet: int) -> Any:
    """Which of a port's `rows` were in lost packets, or None if the mask is not filled in."""
    caught = np.unpackbits(np.frombuffer(packet_mask, np.uint8), bitorder="little")
    if not 0 < packets == caught.sum():
        return None
    return caught.take(np.arange(rows.start, rows.stop) // per_packet, mode="clip") == 0


def describe_frames(settings: Settings, count: int, headers: Headers) -> Description:
    """Only the first and last headers are read now, and the rest when `per_frame` is looked at."""
    side = _PIXEL_METRES.get(settings.detector)
    facts: dict[str, Any] = {"detector": settings.detector.upper()} if side else {}
    facts |= {"period_s": settings.period} if settings.period else {}
    exposure, names = settings.exposure, []
    if count:
        ends = np.concatenate([headers(slice(0, 1)), headers(slice(count - 1, count))])
        caught = ends[ends["packets"] > 0]
        names = ["frame_number", "time"] if ends["timestamp"].any() else ["frame_number"]
        if exposure is None and len(caught) and caught["exposure"][0]:
            exposure = int(caught["exposure"][0]) / _TICKS_PER_SECOND
        if settings.detector == "jungfrau":
            names.append("storage_cell")
            if len(high := np.unique(caught["daq_info"] & _HIGH_GAIN_BIT)) == 1:
                facts["high_gain"] = bool(high[0])
            else:
                names.append("high_gain")
        # Each step takes the same number of frames: one for each trigger and storage cell.
        span = int(ends["number"][1]) - int(ends["number"][0]) + 1
        planned = settings.planned_frames
        if settings.scan and 0 < span <= planned and not planned % len(settings.scan):
            names += ["scan_step", "scan_value"]
    return Description(
        invalid=marks(LOST),
        pixel_size=PixelSize.of(side, side, "m") if side else None,
        exposure=exposure or None,
        per_frame=_PerFrame(names, settings, count, headers),
        facts=facts,
    )


class _PerFrame(Mapping[str, NDArray[Any]]):
    """Reads every header on first use, and is pickled without them."""

    def __init__(self, names: list[str], settings: Settings, count: int, headers: Headers) -> None:
        self._names, self._settings, self._count, self._headers = names, settings, count, headers

    def __reduce__(self) -> tuple[Any, ...]:
        return _PerFrame, (self._names, self._settings, self._count, self._headers)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._names:
            raise KeyError(name)
        return self._columns[name]

    @cached_property
    def _columns(self) -> dict[str, NDArray[Any]]:
        headers = self._headers(slice(0, self._count))
        numbers, info = headers["number"].copy(), headers["daq_info"].astype(np.int64)
        # A frame of which no packet came has a number and nothing else.
        caught = headers["packets"] > 0
        columns = {
            "frame_number": numbers,
            "time": np.where(caught, headers["timestamp"] / _TICKS_PER_SECOND, np.nan),
            "storage_cell": np.where(caught, info >> _CELL_SHIFT & _CELL_BITS, -1).astype(np.int8),
            "high_gain": np.where(caught, info & _HIGH_GAIN_BIT, -1).astype(np.int8),
        }
        if (scan := self._settings.scan) and "scan_step" in self._names:
            steps = (numbers - numbers[0]) // (self._settings.planned_frames // len(scan))
            columns |= {"scan_step": steps, "scan_value": scan.start + scan.step * steps}
        return columns
