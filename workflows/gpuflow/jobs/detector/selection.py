"""Which samples a job takes: a range of frames, a region of interest, and valid values."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import isnan
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.readers import SourceLike, open_frames
from gpuflow.io.readers.cropped import Cropped
from gpuflow.io.readers.interpreting import require_one_channel, with_invalid
from gpuflow.io.source import CHUNK_BYTES, Region, Source
from gpuflow.runtime import FrameJob, Output, Units
from gpuflow.runtime.api.frames import GPU_DECODING_BYTES
from gpukernels._arithmetic import ceil_div
from gpukernels.device import Backend
from gpukernels.histogram.counts import FRAME_DTYPES, one_of
from gpukernels.histogram.frames import invalid_sample

#: ``(start, stop)`` or a slice, without the stop, and with negative numbers from the end.
Span: TypeAlias = slice | Sequence[int | None]
InvalidValue: TypeAlias = float | Literal["auto", "max"] | None

_MIN_TILE_PIXELS = 4096


class Readout(NamedTuple):
    """The first row and column of the frames on their detector, and the shape of all of it."""

    origin: tuple[int, ...]
    detector_shape: tuple[int, ...]

    @classmethod
    def of(cls, source: Source) -> "Readout":
        """The whole detector, unless the source says that it was cropped."""
        facts, shape = source.description.facts, source.shape[1:3]
        origin, whole = facts.get("origin", (0, 0)), facts.get("detector_shape")
        try:
            origin = tuple(map(operator.index, origin))
            ends = tuple(at + n for at, n in zip(origin, shape, strict=True))
            whole = ends if whole is None else tuple(map(operator.index, whole))
            if min(origin) >= 0 and all(end <= n for end, n in zip(ends, whole, strict=True)):
                return cls(origin, whole)
        except (TypeError, ValueError):
            pass
        raise InputError(
            f"Frames of {shape} at the origin {origin} do not lie within the detector_shape "
            f"{whole} of {source.location}; correct its source_facts."
        )


@dataclass(frozen=True)
class Selection:
    """The samples of `source` to use. Ranges are in its coordinates."""

    source: Source
    frames: range
    rows: range
    cols: range
    invalid_value: float | None

    @property
    def frame_shape(self) -> tuple[int, int]:
        """That of the region of interest."""
        return len(self.rows), len(self.cols)

    @property
    def detector(self) -> str | None:
        """Its name, if the source gives it."""
        return self.source.description.facts.get("detector")

    @property
    def readout(self) -> Readout:
        """Where the source's frames lie on the detector."""
        return Readout.of(self.source)

    @property
    def pixels(self) -> tuple[range, range]:
        """The chosen rows and columns, as the detector counts them."""
        top, left = self.readout.origin
        rows, cols = self.rows, self.cols
        return range(rows.start + top, rows.stop + top), range(cols.start + left, cols.stop + left)

    def cropped(self) -> Source:
        """The region of interest of all frames."""
        is_whole = self.frame_shape == self.source.shape[1:]
        return self.source if is_whole else Cropped(self.source, self.rows, self.cols)


def select(
    source: SourceLike,
    frames: Span | None = None,
    roi: Sequence[Span] | None = None,
    invalid_value: InvalidValue = "auto",
) -> Selection:
    """Open a stack of detector frames, and check the choice of samples against it."""
    stack = require_one_channel(open_frames(source))
    if roi is not None and not (isinstance(roi, Sequence) and len(roi) == 2):
        raise InputError(f"Give roi as ((first row, stop), (first column, stop)), not {roi!r}.")
    row_span, col_span = roi or (None, None)
    along = _within("frames", frames, stack.shape[0])
    top, left = Readout.of(stack).origin
    rows = _within("rows", row_span, stack.shape[1], top)
    cols = _within("columns", col_span, stack.shape[2], left)
    with as_input_errors():
        one_of(f"The dtype of {stack.location}", stack.dtype, FRAME_DTYPES)
        invalid = invalid_sample(_invalid_value(stack, invalid_value), stack.dtype)
    if invalid_value is None:
        stack = stack.with_stored_marks()
    elif stack.invalid_value not in (None, invalid) and not isnan(invalid):
        stack = with_invalid(stack, invalid)  # The kernels take one mark.
        invalid = np.nan if stack.invalid_value is None else stack.invalid_value
    return Selection(stack, along, rows, cols, None if isnan(invalid) else invalid)


def _within(name: str, span: Span | None, length: int, first: int = 0) -> range:
    """Indices from 0, of a `span` that counts from `first`."""
    if span is None:
        return range(length)
    ends: Any = span
    if isinstance(span, slice) and span.step in (None, 1):
        ends = (span.start, span.stop)
    try:
        start, stop = (None if end is None else operator.index(end) for end in ends)
    except (TypeError, ValueError):
        raise InputError(f"Give the {name} as whole numbers (start, stop), not {span!r}.") from None
    low, high = (end if end is None or end < 0 else end - first for end in (start, stop))
    chosen = range(length)[low:high]
    is_before = any(end is not None and 0 <= end < first for end in (start, stop))
    if not chosen or is_before or any(abs(end or 0) > length for end in (low, high)):
        if first:
            raise InputError(
                f"Cannot take {name} {start} to {stop}, since the detector's {name} {first} to "
                f"{first + length} were read out; give a start and a stop within those."
            )
        raise InputError(
            f"Cannot take {name} {start or 0} to {length if stop is None else stop} of {length}; "
            f"give a start below the stop, which is excluded and at most {length}."
        )
    return chosen


def _invalid_value(source: Source, given: InvalidValue) -> float | None:
    if not isinstance(given, str):
        return given
    if given == "auto":
        return source.invalid_value
    if given == "max":
        return float((np.finfo if source.dtype.kind == "f" else np.iinfo)(source.dtype).max)
    raise InputError(f"invalid_value must be a number, 'auto', 'max' or None, not {given!r}.")


class SelectionJob(FrameJob):
    """A job on the chosen samples. Its `source` is cut to the region of interest.

    Attributes
    ----------
    start_of_steps
        The frame where the first step would start if it were whole.
    """

    takes_gpu_frames = True

    def __init__(self, selection: Selection, **division: Any) -> None:
        super().__init__(selection.cropped(), **division)
        self.frames, self._roi = selection.frames, (selection.rows, selection.cols)
        self.invalid_value = selection.invalid_value
        self.saturation = self.source.description.saturation
        self.detector_pixels, self.readout = selection.pixels, selection.readout
        self.start_of_steps = self.frames.start - self.frames.start % self.step_frames

    def parameters(self) -> dict[str, Any]:
        frames, *roi = ([span.start, span.stop] for span in (self.frames, *self._roi))
        return {"frames": frames, "roi": roi, "invalid_value": self.invalid_value}

    def selection(self) -> Selection:
        """The same samples, in the coordinates of the job's own `source`."""
        rows, cols = map(range, self.source.shape[1:])
        return Selection(self.source, self.frames, rows, cols, self.invalid_value)

    def cpu_seconds(self) -> float:
        """Only the chosen frames are read."""
        return super().cpu_seconds() * len(self.frames) / max(1, self.source.shape[0])

    def units(self) -> Units:
        """Only the steps that hold chosen frames."""
        n_steps = ceil_div(self.frames.stop - self.start_of_steps, self.step_frames)
        return replace(super().units(), n_steps=n_steps)

    def region(self, parts: range, steps: range) -> Region:
        """The first and the last step may be cut short."""
        ends = (self.start_of_steps + step * self.step_frames for step in (steps.start, steps.stop))
        frames = (min(max(end, self.frames.start), self.frames.stop) for end in ends)
        return (slice(*frames), *self.pixels(parts))

    def pixel_coordinates(self) -> list[Output]:
        """Rows and columns of the whole detector."""
        axes = zip(("row", "col"), self.detector_pixels, *self.readout, strict=True)
        return [
            Output.coordinate(
                name, np.array(at), units="pixel", readout_start=first, detector_size=n
            )
            for name, at, first, n in axes
        ]

    def steps_per_batch(self, parts: range, backend: Backend, nbytes: int) -> int:
        """Those of about `nbytes`, or of enough chunks for a GPU to decode at once."""
        if backend == "gpu" and self.source.packing:
            nbytes = max(nbytes, GPU_DECODING_BYTES)
        return self.steps_within(parts, nbytes)


class TiledJob(SelectionJob):
    """Steps and tiles follow the source's chunks, and each band is a row of chunks of the output.

    Attributes
    ----------
    band, chunk
        Rows and columns of a band, and of a chunk of `bytes_per_pixel`.
    """

    def __init__(self, selection: Selection, bytes_per_pixel: int) -> None:
        (n_rows, n_cols), tile = selection.frame_shape, _tile(selection.cropped())
        pixels_per_chunk = max(1, CHUNK_BYTES // bytes_per_pixel)
        self.band = _even_piece(tile[0], n_rows, max(1, pixels_per_chunk // tile[1])), tile[1]
        self.chunk = self.band[0], _even_piece(tile[1], n_cols, pixels_per_chunk)
        super().__init__(selection, tile=tile, band_rows=self.band[0])

    @property
    def stage_name(self) -> str:
        """Checkpoints of version 0.1 have no count of saturated samples, so cannot be continued."""
        return self.name if self.saturation is None else f"{self.name}-with-saturation"

    def band_slices(self, parts: range) -> list[slice]:
        """The rows of each part within a batch."""
        top = self.pixels(parts)[0].start
        bands = (self.pixels(range(part, part + 1))[0] for part in parts)
        return [slice(band.start - top, band.stop - top) for band in bands]


def _tile(source: Source) -> tuple[int, int]:
    """The source's chunk, or a block of them if one is too small to be worth a task."""
    _, n_rows, n_cols = source.shape
    rows, cols = min(n_rows, source.chunks[1]), min(n_cols, source.chunks[2])
    cols = min(n_cols, cols * ceil_div(_MIN_TILE_PIXELS, rows * cols))
    return min(n_rows, rows * ceil_div(_MIN_TILE_PIXELS, rows * cols)), cols


def _even_piece(tile: int, whole: int, most: int) -> int:
    """A chunk length up to `most` whose multiples include every border between tiles."""
    if tile == whole:
        return min(tile, most)
    return next(size for size in range(min(tile, most), 0, -1) if tile % size == 0)
