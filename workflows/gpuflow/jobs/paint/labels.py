"""The regions of each frame of a stack."""

from collections.abc import Callable, Mapping
from math import isnan, prod
from numbers import Real
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.paths import PathLike
from gpuflow.io.pieces import Layout
from gpuflow.io.readers import SourceLike, open_frames
from gpuflow.io.readers.interpreting import require_one_channel
from gpuflow.io.source import MAX_CHUNK_BYTES, Source
from gpuflow.jobs._reading import JobOptions, opened
from gpuflow.jobs.paint.results import BOX_SIDES
from gpuflow.jobs.paint.routes import RoutedTask, report_routes
from gpuflow.runtime import (
    Context,
    Memory,
    Output,
    Plan,
    RowMap,
    Setting,
    Stages,
    run,
    step_length,
)
from gpuflow.runtime.api.frames import frames_worth_a_file
from gpukernels.regions import StackIndex
from gpukernels.regions.labelling import memory_needed

if TYPE_CHECKING:
    import xarray as xr

_PIXELS_PER_CHUNK = 1 << 22
_MOST_FRAMES_PER_CHUNK = 1024
_MOST_PIXELS = MAX_CHUNK_BYTES // 4  # A frame's labels are one chunk.
_REGIONS_PER_CHUNK = 1 << 18
_PIXELS_COMPRESSED_PER_SECOND = 100e6
# A colour pixel's brightness in float64; later, half a row of the table and a label being encoded.
_OWN_BYTES_PER_PIXEL = 48


def label_regions(
    source: SourceLike,
    out: PathLike,
    *,
    threshold: float | None = None,
    invert: bool = False,
    **options: Unpack[JobOptions],
) -> "xr.Dataset | Plan":
    """Number the 4-connected regions of each frame, and measure them.

    Parameters
    ----------
    source
        Masks, or images with a `threshold`: anything that `open_frames` reads.
    out
        Where the result goes.
    threshold
        Regions are the pixels above it; by default, those that are not zero. A colour pixel
        counts as the mean of its red, green and blue, laid over white if it has alpha.
    invert
        Label the other pixels. NaN and lost pixels belong to no region either way.
    options
        See `RunOptions`, and `open_frames` for ``channel`` and headerless binary.

    Returns
    -------
    xarray.Dataset
        ``labels`` (frame, row, col), from 1 in each frame as SciPy numbers them; ``n_regions``
        (frame); and a table along ``region``: ``region_frame``, ``region_label``, ``area`` and
        the half-open ``box``. With ``dry_run=True``, the `Plan`.
    """
    source, running = opened(source, options)
    job = LabelJob(require_one_channel(open_frames(source), or_colour=True), threshold, invert)
    return run(job, out, **running)


class LabelJob(RowMap):
    """Writes the labels, and saves the table of each chunk as a piece."""

    name = "label"

    def __init__(self, source: Source, threshold: float | None, invert: bool) -> None:
        if threshold is not None and (not isinstance(threshold, Real) or isnan(threshold)):
            raise InputError(f"threshold must be a number, not {threshold!r}.")
        if source.dtype.kind not in "biuf" or source.shape[3:] > (4,):
            raise InputError(
                f"{source.location} holds {source.dtype} frames of {source.shape[1:]}; give real "
                "numbers in at most 4 channels."
            )
        self._pixels = prod(source.shape[1:3])
        if self._pixels > _MOST_PIXELS:
            raise InputError(f"A frame may have {_MOST_PIXELS:,} pixels; cut these into tiles.")
        self._threshold = None if threshold is None else float(threshold)
        self._invert = bool(invert)
        most = min(max(1, _PIXELS_PER_CHUNK // self._pixels), _MOST_FRAMES_PER_CHUNK)
        self._chunk_frames = min(frames_worth_a_file(source), most)
        super().__init__(source, step_frames=step_length(source, multiple_of=self._chunk_frames))

    def parameters(self) -> dict[str, Any]:
        return {"threshold": self._threshold, "invert": self._invert}

    def cpu_seconds(self) -> float:
        return self.source.shape[0] * self._pixels / _PIXELS_COMPRESSED_PER_SECOND

    def outputs(self) -> list[Output]:
        n_frames, rows, cols = self.source.shape[:3]
        image = {"row": rows, "col": cols}
        return [
            Output.per_frame("labels", "int32", n_frames, self._chunk_frames, image),
            Output.per_frame("n_regions", "int64", n_frames, self._chunk_frames),
            *self.pixel_coordinates(),
        ]

    def columns(self, n_rows: int, found: Mapping[str, Layout]) -> list[Output]:
        along, chunk, pixels = ("region",), _REGIONS_PER_CHUNK, {"units": "pixel"}
        return [
            Output("region_frame", along, (n_rows,), "int64", (chunk,)),
            Output("region_label", along, (n_rows,), "int32", (chunk,)),
            Output("area", along, (n_rows,), "int64", (chunk,), pixels),
            Output("box", (*along, "side"), (n_rows, 4), "int32", (chunk, 4), pixels),
        ]

    def pieces(self) -> range:
        """The first frame of each chunk."""
        return range(0, self.source.shape[0], self._chunk_frames)

    def memory(self, parts: range, setting: Setting) -> Memory:
        shape = (self._chunk_frames, *self.source.shape[1:3])
        host = {
            **self.reading_memory(parts, setting),
            "runs, regions and labels": memory_needed(shape, "cpu"),
            "masks, tables and encoding": _OWN_BYTES_PER_PIXEL * prod(shape),
        }
        gpu = {"masks, runs, regions and labels": memory_needed(shape, "gpu")}
        return Memory(host, gpu if setting.backend == "gpu" else {})

    def conduct(self, stages: Stages) -> None:
        result = stages.compute(self)
        n_regions = self.join(stages, result)
        counts = result.read("n_regions")
        stages.store(Output.coordinate("frame", np.arange(len(counts))), BOX_SIDES)
        stages.summarise(regions=n_regions, most_in_a_frame=counts.max(initial=0))
        report_routes(stages, [(result.pieces, self.units().n_steps)])

    def mapper(self, parts: range, context: Context) -> Callable[[range, NDArray[Any]], None]:
        task, chunk = RoutedTask(context), self._chunk_frames
        at_once = max(1, int(chunk * context.gpu_share))

        def label(frames: NDArray[Any]) -> StackIndex:
            if len(frames) <= at_once:
                whole: StackIndex = task.session.label(self.mask(frames), fetch_labels=False)
                return whole
            starts = range(0, len(frames), at_once)
            found = [task.session.label(self.mask(frames[at : at + at_once])) for at in starts]
            labels = np.concatenate([each.labels for each in found])
            return StackIndex(labels, tuple(frame for each in found for frame in each))

        def label_chunk(first: int, frames: NDArray[Any]) -> None:
            index = label(frames)
            place = (slice(first, first + len(frames)),)
            context.result.write("labels", place, index.labels, copy=False)
            context.result.write("n_regions", place, index.counts)
            self.save_rows(context, first, _table(first, index))

        def label_step(steps: range, frames: NDArray[Any]) -> None:
            for at in range(0, len(frames), chunk):
                label_chunk(steps.start * self.step_frames + at, frames[at : at + chunk])
            task.book(steps.start)

        return label_step

    def mask(self, frames: NDArray[Any]) -> NDArray[np.bool_]:
        """The pixels that belong to regions."""
        values = _brightness(frames) if frames.ndim == 4 else frames
        if self._threshold is None:
            mask = values != 0
        elif values.dtype.kind in "iu" and abs(self._threshold) < 2**64:
            mask = values > int(self._threshold // 1)  # exact, and with no conversion to float
        else:
            mask = values > np.float64(self._threshold)
        if self._invert:
            np.logical_not(mask, out=mask)
        if values.dtype.kind == "f":
            mask &= ~np.isnan(values)
        if self.source.invalid_value is not None:
            mask &= values != self.source.invalid_value
        return np.asarray(mask)


def _table(first_frame: int, index: StackIndex) -> dict[str, NDArray[Any]]:
    return {
        "region_frame": np.repeat(first_frame + np.arange(len(index)), index.counts),
        "region_label": np.concatenate([np.arange(1, n + 1, dtype=np.int32) for n in index.counts]),
        "area": np.concatenate([areas[1:] for areas in index.areas]),
        "box": np.concatenate([boxes[1:] for boxes in index.boxes]),
    }


def _brightness(frames: NDArray[Any]) -> NDArray[Any]:
    channels = frames.shape[3]
    grey = frames[..., 0].astype(np.float64)
    if channels > 2:
        grey = (grey + frames[..., 1] + frames[..., 2]) / 3
    if channels % 2:
        return np.asarray(grey)
    white = np.iinfo(frames.dtype).max if frames.dtype.kind in "iu" else 1
    return np.asarray(white + (grey - white) * (frames[..., -1] / white))
