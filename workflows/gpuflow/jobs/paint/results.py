"""The small arrays of a painted result: what each drawing is, and what needs a look."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuflow.jobs.paint.inputs import Drawings
from gpuflow.jobs.paint.labels import BOX_SIDES
from gpuflow.jobs.paint.palette import Palette, code
from gpuflow.runtime import Output, flag_attributes
from gpukernels.paint import Doubt, Verdict, unpacked
from gpukernels.paint.ink import CLEAR, packed

if TYPE_CHECKING:
    import xarray as xr

    from gpuflow.jobs.paint.reading import Facts


class Doubts(NamedTuple):
    """A row for each region that needs a look. `frames` are positions, and colours packed."""

    frames: NDArray[Any]
    boxes: NDArray[Any]
    insides: NDArray[Any]
    areas: NDArray[Any]
    reasons: NDArray[Any]
    confidences: NDArray[Any]
    guesses: NDArray[Any]
    seconds: NDArray[Any]

    @property
    def importance(self) -> NDArray[np.float64]:
        """The area that is expected to be wrong."""
        return np.asarray(self.areas * (1.0 - self.confidences))

    @classmethod
    def of(cls, frame: int, verdict: Verdict, confidence: float, facts: "Facts") -> "Doubts":
        """The regions of one drawing whose colour is less probable than `confidence`."""
        chosen = verdict.confidences < confidence
        return cls(
            frames=np.full(np.count_nonzero(chosen), frame),
            boxes=facts.boxes[chosen],
            insides=facts.insides[chosen],
            areas=facts.areas[chosen],
            reasons=verdict.doubts[chosen],
            confidences=verdict.confidences[chosen],
            guesses=verdict.colours[chosen],
            seconds=verdict.seconds[chosen],
        )

    @classmethod
    def ranked(cls, tables: Sequence["Doubts"]) -> "Doubts":
        """All the rows, with the most important first. There may be no table at all."""
        none = np.zeros(0, np.int64)
        empty = cls(none, none.reshape(0, 4), none.reshape(0, 2), *[none] * 5)
        joined = cls(*map(np.concatenate, zip(empty, *tables, strict=True)))
        order = np.argsort(-joined.importance, kind="stable")
        return cls(*(column[order] for column in joined))


def drawing_outputs(
    drawings: Drawings, keys: Collection[int], digests: Sequence[int]
) -> list[Output]:
    """The name and size of each drawing, and whether its position is one of `keys`."""
    items = drawings.items
    heights, widths = np.array([item.shape for item in items]).T
    return [
        Output.coordinate(
            "frame", _numbers(drawings), long_name="the number in the drawing's name"
        ),
        Output.coordinate("letter", np.array([item.letter for item in items]), dim="frame"),
        Output.coordinate("cut", np.array([item.cut for item in items]), dim="frame"),
        Output.coordinate("file", np.array([item.name for item in items]), dim="frame"),
        Output.of("is_key", ("frame",), np.isin(range(len(items)), list(keys))),
        Output.of("height", ("frame",), heights, units="pixel"),
        Output.of("width", ("frame",), widths, units="pixel"),
        Output.of("dpi", ("frame", "xy"), np.array([item.dpi for item in items])),
        Output.of("digest", ("frame",), np.array(digests, np.int64), long_name="of the lines"),
        Output.coordinate("xy", np.array(["x", "y"])),
    ]


def palette_outputs(palette: Palette, paints: Collection[int]) -> list[Output]:
    """The palette, and then the other packed `paints` under their codes."""
    others = sorted({*paints} - {*palette.colours.tolist(), CLEAR})
    colours = np.array([*palette.colours, *others], np.uint32)
    return [
        Output.coordinate("swatch", np.array([*palette.names, *map(code, others)], str)),
        Output.of("palette", ("swatch", "rgba"), unpacked(colours)),
    ]


def palette_of(result: "xr.Dataset") -> Palette:
    """All its paints. Version 0.1 stored none."""
    if "palette" not in result:
        return Palette()
    return Palette(tuple(result["swatch"].values.tolist()), packed(result["palette"].values))


def doubt_outputs(drawings: Drawings, doubts: Doubts) -> list[Output]:
    """The table along ``doubt``."""
    along = ("doubt",)
    return [
        Output.of("doubt_frame", along, _numbers(drawings)[doubts.frames]),
        Output.of("doubt_index", along, doubts.frames, long_name="position along frame"),
        Output.of("doubt_box", (*along, "side"), doubts.boxes.astype(np.int32), units="pixel"),
        Output.of(
            "doubt_point",
            (*along, "xy"),
            doubts.insides.astype(np.int32),
            long_name="a pixel of the region",
        ),
        Output.of("doubt_area", along, doubts.areas, units="pixel"),
        Output.of("doubt_reason", along, doubts.reasons.astype(np.uint8), **flag_attributes(Doubt)),
        Output.of("doubt_confidence", along, doubts.confidences.astype(np.float32)),
        Output.of("doubt_guess", (*along, "rgba"), unpacked(doubts.guesses)),
        Output.of(
            "doubt_second",
            (*along, "rgba"),
            unpacked(doubts.seconds),
            long_name="the next likeliest",
        ),
        BOX_SIDES,
    ]


def box_columns(boxes: "xr.DataArray") -> dict[str, NDArray[Any]]:
    """For a table."""
    return dict(zip(boxes["side"].values.tolist(), boxes.values.T, strict=True))


def _numbers(drawings: Drawings) -> NDArray[np.int64]:
    return np.array([item.number for item in drawings.items])
