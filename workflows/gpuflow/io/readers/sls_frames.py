"""What slsDetector's receiver says of its frames, in raw sets and in HDF5 files alike."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.description import Description, PixelSize, marks
from gpuflow.io.readers.headers import known
from gpuflow.io.readers.sls_settings import Settings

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

_PITCH_METRES = {
    "jungfrau": 75e-6,
    "moench": 25e-6,
    "eiger": 75e-6,
    "mythen3": 50e-6,
    "gotthard2": 50e-6,
}
_TICKS_PER_SECOND = 1e7
_HIGH_GAIN_BIT = 1
_CELL_SHIFT, _CELL_BITS = 8, 0xF


class _Scan(NamedTuple):
    values: range
    frames_per_step: int
    #: The number of its first frame, or None where frames are simply counted.
    first: int | None


def describe_frames(
    location: str, settings: Settings, count: int, headers: Headers, *, is_interleaved: bool = False
) -> tuple[Description, list[str]]:
    """With any warnings.

    Only the first and last headers are read now, and the rest when `per_frame` is looked at.
    """
    pitch = _PITCH_METRES.get(settings.detector, 0) / (2 if is_interleaved else 1)
    facts = known(detector=settings.detector.upper() or None, period_s=settings.period or None)
    facts |= _counter_facts(settings)
    exposure = settings.exposures[0] if len(set(settings.exposures)) == 1 else None
    names: list[str] = []
    scan, warnings = None, list[str]()
    if count:
        ends = np.concatenate([headers(slice(0, 1)), headers(slice(count - 1, count))])
        caught = ends[ends["packets"] > 0]
        names = ["frame_number", "time"] if ends["timestamp"].any() else ["frame_number"]
        # EIGER has the number of a subframe there.
        if exposure is None and len(caught) and not settings.counts_photons:
            exposure = int(caught["exposure"][0]) / _TICKS_PER_SECOND
        if settings.detector == "jungfrau":
            names.append("storage_cell")
            if len(high := np.unique(caught["daq_info"] & _HIGH_GAIN_BIT)) == 1:
                facts["high_gain"] = bool(high[0])
            else:
                names.append("high_gain")
        if scan := _find_scan(location, settings, count, ends["number"].tolist(), warnings):
            names += ["scan_step", "scan_value"]
    description = Description(
        invalid=marks(settings.lost),
        saturation=settings.saturation,
        pixel_size=PixelSize.of(pitch, pitch, "m"),
        exposure=exposure or None,
        per_frame=_PerFrame(names, scan, count, headers),
        facts=facts,
    )
    return description, warnings


def _counter_facts(settings: Settings) -> dict[str, Any]:
    """Lists have an entry for each counter that was read out."""
    facts: dict[str, Any] = {}
    if settings.detector == "mythen3":
        facts["counters"] = list(settings.counters)
    if any(thresholds := settings.thresholds_ev):
        facts["threshold_ev"] = list(thresholds) if len(thresholds) > 1 else thresholds[0]
    if len(set(settings.exposures)) > 1:
        facts["exposure_s"] = list(settings.exposures)
    return facts


def _find_scan(
    location: str, settings: Settings, count: int, ends: list[int], warnings: list[str]
) -> _Scan | None:
    """Each step takes the same number of frames: one for each trigger and storage cell."""
    if not settings.scan:
        return None
    (first, last), planned = ends, settings.planned_frames
    span = last - first + 1
    per_step, rest = divmod(planned, len(settings.scan))
    if rest or count > planned or (span > planned and count < planned):
        warnings.append(
            f"The frames of {location} do not fit the {len(settings.scan)} steps of its scan, so "
            "they have no scan_step."
        )
        return None
    if count == planned:
        return _Scan(settings.scan, per_step, None)
    # Numbers start at 1 or go on from the run before, so only its ends can anchor a short run.
    if span >= count and span < planned == last:
        return _Scan(settings.scan, per_step, 1)
    if span < count or (span < planned and first != 1):
        warnings.append(
            f"{location} has {count} of its scan's {planned} frames; the first of them is taken "
            "to be the start of the scan."
        )
    return _Scan(settings.scan, per_step, first if span >= count else None)


class _PerFrame(Mapping[str, NDArray[Any]]):
    """Reads every header on first use, and is pickled without them."""

    def __init__(self, names: list[str], scan: _Scan | None, count: int, headers: Headers) -> None:
        self._names, self._scan, self._count, self._headers = names, scan, count, headers

    def __reduce__(self) -> tuple[Any, ...]:
        return _PerFrame, (self._names, self._scan, self._count, self._headers)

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
        if scan := self._scan:
            places = np.arange(self._count) if scan.first is None else numbers - scan.first
            steps = places // scan.frames_per_step
            values = scan.values.start + scan.values.step * steps
            columns |= {"scan_step": steps, "scan_value": values}
        return columns
