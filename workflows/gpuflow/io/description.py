"""What a source says about its samples, in one form for every format and route."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from math import isfinite, isnan
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

#: The lowest and the highest of some sample values, both included.
Span: TypeAlias = tuple[float, float]

_METRES = {
    **dict.fromkeys(("m", "meter", "metre"), 1.0),
    **dict.fromkeys(("km", "kilometer", "kilometre"), 1e3),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 1e-2),
    **dict.fromkeys(("mm", "millimeter", "millimetre"), 1e-3),
    **dict.fromkeys(("um", "\u03bcm", "micron", "micrometer", "micrometre"), 1e-6),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-9),
    **dict.fromkeys(("a", "\u00e5", "angstrom", "\u00e5ngstr\u00f6m"), 1e-10),
    **dict.fromkeys(("pm", "picometer", "picometre"), 1e-12),
    "inch": 0.0254,
}
_SECONDS = {
    **dict.fromkeys(("s", "sec", "second"), 1.0),
    **dict.fromkeys(("ms", "msec", "millisecond"), 1e-3),
    **dict.fromkeys(("us", "\u03bcs", "microsecond"), 1e-6),
    **dict.fromkeys(("ns", "nanosecond"), 1e-9),
    **dict.fromkeys(("min", "minute"), 60.0),
    **dict.fromkeys(("h", "hr", "hour"), 3600.0),
    **dict.fromkeys(("d", "day"), 86400.0),
}


@dataclass(frozen=True)
class PixelSize:
    """From row to row and from column to column. Lengths are in metres, whatever the file used."""

    rows: float
    cols: float
    unit: str

    @classmethod
    def of(cls, rows: float, cols: float, unit: str | None) -> "PixelSize | None":
        """None if the file knows no size: it gives no unit, or no number above 0."""
        name = (unit or "").strip().strip("[]")
        is_known = all(isfinite(side) and side > 0 for side in (rows, cols))
        if not is_known or name.casefold() in ("", "pixel", "pixels", "px", "none"):
            return None
        factor = _factor(name, _METRES)
        # Rounded, so that 172 um from one format equals 0.172 mm in float32 from another.
        rows, cols = (float(f"{side * (factor or 1):.7g}") for side in (rows, cols))
        return cls(rows, cols, "m" if factor else name)


@dataclass(frozen=True)
class Place:
    """Where on Earth the pixels lie: the six numbers of an ``Affine``, and a CRS as text."""

    transform: tuple[float, ...] | None = None
    crs: str | None = None
    in_degrees: bool = False


@dataclass(frozen=True, eq=False)
class Description:
    """The meaning of a stack ``(frame, row, col[, channel])``. What a file does not say is empty.

    Attributes
    ----------
    scan
        The length of each axis that the frames run along, in C order, if there are several.
    channels
        Their names. Empty for one channel, and for colour: grey or RGB, perhaps with alpha.
    scale, offset
        The packing: a sample stands for ``offset + scale * sample``.
    invalid
        Stored values that are not data. NaN never is.
    mask
        ``(row, col)`` or ``(row, col, channel)``, true where a pixel holds no data.
    mask_is_applied
        Whether the writer has put an `invalid` value in every masked pixel already.
    saturation
        From this value on, a sample says only that there was at least so much.
    exposure
        Of one frame, in seconds.
    per_frame
        An array of numbers with an entry for each frame, by name. ``time`` is in seconds, and
        ``frame_number`` is the detector's own count.
    facts
        JSON data that no job computes with, such as a threshold or a wavelength. The name ends in
        the unit, as in ``wavelength_m``.
    """

    scan: Mapping[str, int] = field(default_factory=dict)
    channels: tuple[str, ...] = ()
    scale: float = 1.0
    offset: float = 0.0
    invalid: tuple[Span, ...] = ()
    mask: NDArray[np.bool_] | None = None
    mask_is_applied: bool = False
    saturation: float | None = None
    pixel_size: PixelSize | None = None
    place: Place | None = None
    exposure: float | None = None
    per_frame: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    facts: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_packed(self) -> bool:
        """Whether samples stand for other values than their own."""
        return (self.scale, self.offset) != (1, 0)

    def summary(self, *, is_brief: bool = False) -> dict[str, Any]:
        """JSON data of the parts that are not empty. Arrays are given by their hashes.

        A brief one only names the values of each frame if they are yet to be read from its header.
        """
        is_unread = is_brief and not isinstance(self.per_frame, dict)
        parts: dict[str, Any] = {each.name: getattr(self, each.name) for each in fields(self)}
        parts |= {
            "scan": [[name, length] for name, length in self.scan.items()],
            "channels": list(self.channels),
            "invalid": [list(span) for span in self.invalid],
            "per_frame": {
                n: {} if is_unread else _outline(self.per_frame[n]) for n in self.per_frame
            },
            "facts": dict(self.facts),
            "pixel_size": self.pixel_size and vars(self.pixel_size),
            "place": self.place and {**vars(self.place), "transform": self._transform()},
        }
        if self.mask is not None:
            parts["mask"] = {
                "pixels": int(self.mask.sum()),
                "sha256": _hash(np.packbits(self.mask)),
            }
        if not self.is_packed:
            del parts["scale"], parts["offset"]
        return {k: v for k, v in parts.items() if v is not False and v not in (None, [], {})}

    def _transform(self) -> list[float] | None:
        return None if not (self.place and self.place.transform) else list(self.place.transform)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Description) and self.summary() == other.summary()

    def __hash__(self) -> int:
        return hash(repr(self.summary()))


def marks(*values: float) -> tuple[Span, ...]:
    """`Description.invalid` for single values."""
    return tuple((value, value) for value in dict.fromkeys(values) if not isnan(value))


def mark_for(dtype: np.dtype[Any]) -> float:
    """What stands for no data where a file has no mark of its own: NaN, or the largest value."""
    return float("nan") if dtype.kind == "f" else int(np.iinfo(dtype).max)


def in_seconds(values: Any, unit: str | None) -> NDArray[np.float64] | None:
    """Times in seconds, or None if `unit` is none of time. ``days since ...`` counts as days."""
    factor = _factor((unit or "").strip().strip("[]").partition(" since ")[0], _SECONDS)
    return None if factor is None else np.asarray(values, np.float64) * factor


def _factor(unit: str, table: Mapping[str, float]) -> float | None:
    name = unit.casefold()  # This also makes the micro sign a mu.
    return table.get(name) or (table.get(name.removesuffix("s")) if len(name) > 3 else None)


def _outline(values: NDArray[Any]) -> dict[str, Any]:
    # To a nanosecond, since formats keep times in different units.
    numbers = np.round(np.asarray(values, np.float64), 9) + 0.0
    ends = (
        [value if isfinite(value) else None for value in numbers[[0, -1]].tolist()]
        if len(numbers)
        else []
    )
    return {"from_to": ends, "sha256": _hash(numbers)}


def _hash(array: NDArray[Any]) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()[:16]
