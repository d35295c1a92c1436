"""Keys that sort a run's frames: the storage cell, the step of a scan, or every n-th frame."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.readers.layout import some
from gpuflow.jobs._digest import digest
from gpuflow.jobs.detector.selection import Selection
from gpuflow.runtime import Output
from gpukernels.histogram.keys import Keys

#: The name of something that the source has for each frame, or n for every n-th frame.
By: TypeAlias = str | int | None

KEY, CELL = "key", "storage_cell"
#: A fact of frames that `calibrate_frames` wrote.
CALIBRATED = "pedestal_subtracted"
_MODULO = "frame modulo "
# These are read from a packet's header, and are -1 for a frame of which none came.
_FROM_PACKETS = (CELL, "high_gain")


@dataclass(frozen=True, eq=False)
class FrameKeys:
    """The key of each chosen frame.

    Attributes
    ----------
    values
        The distinct keys, in rising order.
    numbers
        For each of `frames`, its key's place in `values`, or -1 if it has none.
    beside
        Further coordinates along the keys.
    """

    name: str
    values: NDArray[Any]
    numbers: Keys
    frames: range
    beside: Mapping[str, NDArray[Any]] = field(default_factory=dict)

    def of(self, frames: slice) -> Keys:
        """The `numbers` of some frames of the source."""
        return self.numbers[frames.start - self.frames.start : frames.stop - self.frames.start]

    @property
    def listed(self) -> str:
        """The values, for a message."""
        return some([str(value) for value in self.values.tolist()])

    @property
    def take_turns(self) -> bool:
        """False if each key's frames follow one another."""
        return int(np.count_nonzero(np.diff(self.numbers))) >= len(self.values)

    def parameters(self) -> dict[str, Any]:
        """For a job's parameters."""
        return {"by": self.name, "keys": digest(self.values, self.numbers, *self.beside.values())}

    def coordinates(self) -> list[Output]:
        """``key``, and those beside it."""
        others = (Output.coordinate(name, at, dim=KEY) for name, at in self.beside.items())
        return [Output.coordinate(KEY, self.values, long_name=self.name), *others]


def frame_keys(selection: Selection, by: str | int) -> FrameKeys:
    """Sort the chosen frames. `by` may also be the ``long_name`` of a result's ``key``."""
    per_frame, frames = selection.source.description.per_frame, selection.frames
    chosen, name = slice(frames.start, frames.stop), key_name(by)
    if name.startswith(_MODULO):
        places = np.arange(selection.source.shape[0])
        if selection.detector and "frame_number" in per_frame and len(places):
            # A frame that the receiver dropped has still had its turn.
            places = (per_frame["frame_number"] - per_frame["frame_number"][0]).astype(np.int64)
        column = places[chosen] % int(name.removeprefix(_MODULO))
    elif name in per_frame:
        column = np.asarray(per_frame[name])[chosen]
    else:
        known = f"one of {some(list(per_frame))}, or " if per_frame else ""
        raise InputError(
            f"{selection.source.location} does not give each frame's {name}; for --by, give "
            f"{known}a number n for every n-th frame."
        )
    has_key = column >= 0 if name in _FROM_PACKETS else np.isfinite(column)
    values, firsts, found = np.unique(column[has_key], return_index=True, return_inverse=True)
    numbers = np.full(len(column), -1, np.int32)
    numbers[has_key] = found
    beside = {}
    if name in ("scan_step", "scan_value") and "scan_value" in per_frame:
        beside["scan_value"] = np.asarray(per_frame["scan_value"])[chosen][has_key][firsts]
    values = values.astype(np.float64 if values.dtype.kind == "f" else np.int64)
    return FrameKeys(name, values, numbers, frames, beside)


def key_name(by: str | int) -> str:
    """The ``long_name`` of the coordinate."""
    period = str(by).removeprefix(_MODULO)
    if isinstance(by, Integral | str) and period.isdecimal() and 0 < int(period) < 2**31:
        return f"{_MODULO}{int(period)}"
    if not isinstance(by, str) or period.lstrip("-").isdecimal() or period != by:
        raise InputError(f"by must be a name such as {CELL}, or a whole number from 1, not {by!r}.")
    return by


def storage_cells(selection: Selection) -> FrameKeys | None:
    """Those of the chosen frames, if the source knows them and they still differ in pedestal."""
    said = selection.source.description
    matters = CELL in said.per_frame and CALIBRATED not in said.facts
    return frame_keys(selection, CELL) if matters else None


def mixes_cells(keys: FrameKeys | None, cells: FrameKeys | None) -> bool:
    """Whether frames of several storage cells have the same key."""
    if cells is None or len(cells.values) < 2:
        return False
    if keys is None:
        return True
    pairs = np.stack([keys.numbers, cells.numbers])
    pairs = np.unique(pairs[:, (pairs >= 0).all(axis=0)], axis=1)
    return len(np.unique(pairs[0])) < len(pairs[0])


def high_gain(selection: Selection) -> bool | None:
    """Whether JUNGFRAU's stage 0 was HG0 in the chosen frames. None if unknown or mixed."""
    said = selection.source.description
    if "high_gain" in said.per_frame:
        values = frame_keys(selection, "high_gain").values
        return bool(values[0]) if len(values) == 1 else None
    return bool(said.facts["high_gain"]) if "high_gain" in said.facts else None


def mixes_gains(selection: Selection) -> bool:
    """Whether some of the chosen frames are in HG0 and some are not."""
    is_known = "high_gain" in selection.source.description.per_frame
    return is_known and len(frame_keys(selection, "high_gain").values) > 1
