"""What a master file of slsDetector's receiver says of the detector and the run, in any form."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from gpuflow.errors import InputError
from gpuflow.io.description import in_seconds

#: Gives a master file's entries by name, or None.
Entry: TypeAlias = Callable[[str], Any]

#: The bits that a sample can have, by detector.
DEPTHS = {
    "jungfrau": (16,),
    "moench": (16,),
    "gotthard2": (16,),
    "eiger": (4, 8, 12, 16, 32),
    "mythen3": (8, 16, 32),
}
STRIPS = 1280
_PACKET_BYTES = {"jungfrau": 8192, "moench": 6400, "gotthard2": 2560}
_EIGER_COUNTER_BITS, _MYTHEN_COUNTER_BITS = 12, 24
_MYTHEN_COUNTERS = range(3)
_DURATION = re.compile(r"\s*([0-9.]+(?:e[-+]?[0-9]+)?)\s*([a-z]+)\s*")


@dataclass(frozen=True)
class Settings:
    """Those that describe the frames. Times are in seconds."""

    detector: str
    #: Of one sample, as it is sent.
    bits: int = 16
    ten_gigabit: bool = False
    is_rate_corrected: bool = False
    #: Those of a MYTHEN3 that were read out. A strip's counters follow one another.
    counters: tuple[int, ...] = (0,)
    #: These two have an entry for each counter.
    exposures: tuple[float | None, ...] = (None,)
    thresholds_ev: tuple[int | None, ...] = (None,)
    period: float | None = None
    #: The value of the scanned DAC at each step.
    scan: range | None = None
    planned_frames: int = 0

    @classmethod
    def of(cls, detector: str, entry: Entry, bits: int = 16) -> "Settings":
        """Version 8 of the master file renamed some entries, and made lists of others."""
        counters: tuple[int, ...] = (0,)
        exposures = [entry("Exptime") or entry("Exposure Time")]
        thresholds = _items(entry("Threshold Energy"))
        if detector == "mythen3":
            mask = whole_number(entry("Counter Mask")) or 0b111
            counters = tuple(n for n in _MYTHEN_COUNTERS if mask >> n & 1)
            exposures = _items(entry("Exposure Times")) or [
                entry(f"Exptime{n + 1}") or entry(f"Exposure Time{n + 1}") for n in _MYTHEN_COUNTERS
            ]
            thresholds = _items(entry("Threshold Energies"))
        exposure_of, threshold_of = dict(enumerate(exposures)), dict(enumerate(thresholds))
        ten_gigabit = whole_number(entry("Ten Giga Enable"))
        if ten_gigabit is None:
            ten_gigabit = whole_number(entry("Ten Giga"))
        return cls(
            detector,
            bits,
            ten_gigabit=detector == "mythen3" if ten_gigabit is None else bool(ten_gigabit),
            is_rate_corrected=bool(re.search("[1-9]", str(entry("Rate Corrections")))),
            counters=counters,
            exposures=tuple(_seconds(exposure_of.get(n)) for n in counters),
            thresholds_ev=tuple(_energy(threshold_of.get(n)) for n in counters),
            period=_seconds(entry("Period") or entry("Acquisition Period")),
            scan=_scan(entry("Scan Parameters")),
            planned_frames=whole_number(entry("Total Frames")) or 0,
        )

    @property
    def counts_photons(self) -> bool:
        """Whether samples are counts, rather than an ADC's values with their gain stage."""
        return self.detector in ("eiger", "mythen3")

    @property
    def saturation(self) -> int | None:
        """The highest count."""
        if not self.counts_photons:
            return None
        bits = self.bits
        if self.detector == "mythen3":
            bits = min(bits, _MYTHEN_COUNTER_BITS)
        elif bits == 16 and not self.is_rate_corrected:
            bits = _EIGER_COUNTER_BITS  # Only in 32 bits are its subframes added up.
        return (1 << bits) - 1

    @property
    def dtype(self) -> np.dtype[Any]:
        """The least type that has a value to spare for `lost`."""
        if not self.counts_photons:
            return np.dtype(np.uint16)
        bits = min(self.bits, _MYTHEN_COUNTER_BITS) if self.detector == "mythen3" else self.bits
        # By name, since NumPy would give a `ulonglong`, which Zarr does not know.
        return np.dtype(np.min_scalar_type(1 << bits).name)

    @property
    def lost(self) -> int:
        """What stands for no data: the type's largest value, but small enough for a float64."""
        return min(int(np.iinfo(self.dtype).max), 2**32)

    @property
    def packet_bytes(self) -> int:
        """How much of a port's image one UDP packet carries."""
        if self.detector == "eiger":
            return 4096 if self.ten_gigabit else 1024
        if self.detector != "mythen3":
            return _PACKET_BYTES[self.detector]
        n_counters = len(self.counters)
        if not self.ten_gigabit:
            return 768 if n_counters == 3 else 1280
        n_packets = 2 if self.bits == 32 and n_counters > 1 else 1
        return STRIPS * n_counters * self.bits // 8 // n_packets


def unreadable(location: str, what: str) -> InputError:
    """The error for a run that is sound, but that gpuflow would misread."""
    return InputError(
        f"{location} {what}, which gpuflow cannot read; load the frames with aare and save them "
        "as Zarr or npy."
    )


def whole_number(value: object) -> int | None:
    """In any spelling: 7, "7.0", "0x7" or "7 bytes"."""
    if isinstance(value, bool):
        return int(value)
    if found := re.fullmatch(r"\s*0x([0-9a-f]{1,16})\s*", str(value), re.IGNORECASE):
        return int(found[1], 16)
    found = re.fullmatch(r"\s*(-?[0-9]{1,20})(\.0*)?( bytes)?\s*", str(value))
    return int(found[1]) if found else None


def _items(said: object) -> list[Any]:
    """Of a list, of its text in brackets, or of one value."""
    if said is None or isinstance(said, list):
        return said or []
    return str(said).strip("[] ").split(",")


def _energy(said: object) -> int | None:
    energy = whole_number(said)
    return energy if energy and energy > 0 else None  # It is -1 where only DACs were set.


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
