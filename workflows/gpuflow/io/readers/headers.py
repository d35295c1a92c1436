"""Numbers in the text headers of detectors, and all that a PILATUS header says."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.description import Description, PixelSize, marks

ANGSTROM_M = 1e-10
#: Between modules, and at bad pixels.
PILATUS_MARKS = marks(-1, -2)
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_PILATUS_LINE = re.compile(r"^# *(\w+)[:= ]+(.*?)\s*$", re.MULTILINE)
_DATE = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d+)?")


def numbers_in(text: object) -> list[float]:
    """The finite numbers in a header's value, which may have units between them."""
    return list(filter(isfinite, map(float, _NUMBER.findall(str(text)))))


def number_at(header: Mapping[str, Any], *keys: str, times: float = 1) -> float | None:
    """The first number under the first of `keys` that has one."""
    found = [number for key in keys for number in numbers_in(header.get(key, ""))]
    return float(f"{found[0] * times:.15g}") if found else None


def known(**facts: Any) -> dict[str, Any]:
    """Those that a header gave."""
    return {name: value for name, value in facts.items() if value is not None}


def of_each_frame(**values: Sequence[float | None]) -> dict[str, NDArray[Any]]:
    """Those that a header gave for every frame."""
    return {name: np.array(each) for name, each in values.items() if None not in each}


def seconds_since_1970(text: str) -> float | None:
    """Of the first ISO date in `text`. One without a zone counts as UTC."""
    if found := _DATE.search(text):
        with suppress(ValueError):
            return int(np.datetime64(found[0], "us").astype(np.int64)) / 1e6
    return None


def pilatus_description(text: str, dtype: np.dtype[Any]) -> Description:
    """Of one frame, from the lines that Dectris detectors put in their TIFF and CBF files."""
    header = dict(_PILATUS_LINE.findall(text))
    sides = numbers_in(header.get("Pixel_size"))
    return Description(
        invalid=PILATUS_MARKS if dtype.kind == "i" else (),
        saturation=number_at(header, "Count_cutoff") or None,
        pixel_size=PixelSize.of(sides[-1], sides[0], "m") if sides else None,
        exposure=number_at(header, "Exposure_time"),
        per_frame=of_each_frame(
            time=[seconds_since_1970(text)], angle_deg=[number_at(header, "Start_angle")]
        ),
        facts=known(
            detector=header.get("Detector"),
            threshold_ev=number_at(header, "Threshold_setting"),
            wavelength_m=number_at(header, "Wavelength", times=ANGSTROM_M),
            distance_m=number_at(header, "Detector_distance"),
            angle_step_deg=number_at(header, "Angle_increment"),
        ),
    )
