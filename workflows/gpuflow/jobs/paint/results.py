"""The small arrays of a painted result: what each drawing is, and what needs a look."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuflow.jobs.paint.inputs import Drawings
from gpuflow.runtime import Output, flag_attributes
from gpukernels.paint import Doubt, Verdict, unpacked

if TYPE_CHECKING:
    import xarray as xr

BOX_SIDES = Output.coordinate("side", np.array(["x0", "y0", "x1", "y1"]))


class Doubts(NamedTuple):
    """A row for each region that needs a look. `frames` are positions, and `guesses` packed."""

    frames: NDArray[Any]
    boxes: NDArray[Any]
    areas: NDArray[Any]
    reasons: NDArray[Any]
    confidences: NDArray[Any]
    guesses: NDArray[Any]

    @classmethod
    def of(
        cls,
        frame: int,
        verdict: Verdict,
        confidence: float,
        areas: NDArray[Any],
        boxes: NDArray[Any],
    ) -> "Doubts":
        """The regions of one drawing whose colour is less probable than `confidence`."""
        chosen = verdict.confidences < confidence
        return cls(
            frames=np.full(np.count_nonzero(chosen), frame),
            boxes=boxes[chosen],
            areas=areas[chosen],
            reasons=verdict.doubts[chosen],
            confidences=verdict.confidences[chosen],
            guesses=verdict.colours[chosen],
        )

    @classmethod
    def joined(cls, tables: Sequence["Doubts"]) -> "Doubts":
        """All the rows, in order. There may be no table at all."""
        none = np.zeros(0, np.int64)
        empty = cls(none, none.reshape(0, 4), none, none, none, none)
        return cls(*map(np.concatenate, zip(empty, *tables, strict=True)))


def drawing_outputs(drawings: Drawings, keys: Collection[int]) -> list[Output]:
    """The name and size of each drawing, and whether its position is one of `keys`."""
    items = drawings.items
    heights, widths = np.array([item.shape for item in items]).T
    return [
        Output.coordinate(
            "frame", _numbers(drawings), long_name="the number in the drawing's name"
        ),
        Output.coordinate("cut", np.array([item.cut for item in items]), dim="frame"),
        Output.coordinate("file", np.array([item.name for item in items]), dim="frame"),
        Output.of("is_key", ("frame",), np.isin(range(len(items)), list(keys))),
        Output.of("height", ("frame",), heights, units="pixel"),
        Output.of("width", ("frame",), widths, units="pixel"),
    ]


def doubt_outputs(drawings: Drawings, doubts: Doubts) -> list[Output]:
    """The table along ``doubt``."""
    along = ("doubt",)
    return [
        Output.of("doubt_frame", along, _numbers(drawings)[doubts.frames]),
        Output.of("doubt_index", along, doubts.frames, long_name="position along frame"),
        Output.of("doubt_box", (*along, "side"), doubts.boxes.astype(np.int32), units="pixel"),
        Output.of("doubt_area", along, doubts.areas, units="pixel"),
        Output.of("doubt_reason", along, doubts.reasons.astype(np.uint8), **flag_attributes(Doubt)),
        Output.of("doubt_confidence", along, doubts.confidences.astype(np.float32)),
        Output.of("doubt_guess", (*along, "rgba"), unpacked(doubts.guesses)),
        BOX_SIDES,
    ]


def box_columns(boxes: "xr.DataArray") -> dict[str, NDArray[Any]]:
    """For a table."""
    return dict(zip(boxes["side"].values.tolist(), boxes.values.T, strict=True))


def _numbers(drawings: Drawings) -> NDArray[np.int64]:
    return np.array([item.number for item in drawings.items])
