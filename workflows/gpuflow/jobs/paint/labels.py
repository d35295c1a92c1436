"""The regions of each frame of a stack."""

from collections.abc import Callable
from math import isnan, prod
from numbers import Real
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import SourceLike, open_frames
from gpuflow.io.source import MAX_CHUNK_BYTES, Source
from gpuflow.jobs.paint.routes import RoutedTask, report_routes
from gpuflow.runtime import (
    Concatenation,
    Context,
    FrameMap,
    Job,
    Memory,
    Output,
    Plan,
    RunOptions,
    Setting,
    Stages,
    Workflow,
    run,
)
from gpukernels._arithmetic import ceil_div
from gpukernels.device import Device
from gpukernels.regions import StackIndex

if TYPE_CHECKING:
    import xarray as xr

BOX_SIDES = Output.coordinate("side", np.array(["x0", "y0", "x1", "y1"]))

_PIXELS_PER_CHUNK = 1 << 22
_MOST_FRAMES_PER_CHUNK = 1024
_MOST_PIXELS = MAX_CHUNK_BYTES // 4  # A frame's labels are one chunk.
_REGIONS_PER_CHUNK = 1 << 18


def label_regions(
    source: SourceLike,
    out: PathLike,
    *,
    threshold: float | None = None,
    invert: bool = False,
    **options: Unpack[RunOptions],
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
        See `RunOptions`.

    Returns
    -------
    xarray.Dataset
        ``labels`` (frame, row, col), from 1 in each frame as SciPy numbers them; ``n_regions``
        (frame); and a table along ``region``: ``region_frame``, ``region_label``, ``area`` and
        the half-open ``box``. With ``dry_run=True``, the `Plan`.
    """
    job = LabelJob(open_frames(source), threshold, invert, options.get("device", "auto"))
    return run(LabelWorkflow(job), out, **options)


class LabelJob(FrameMap):
    """Writes the labels, and saves the table of each chunk as a piece."""

    name = "label"

    def __init__(
        self, source: Source, threshold: float | None, invert: bool, device: Device
    ) -> None:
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
        self._invert, self._device = bool(invert), device
        most = min(max(1, _PIXELS_PER_CHUNK // self._pixels), _MOST_FRAMES_PER_CHUNK)
        self.chunk = min(source.chunks[0], most)
        super().__init__(source, step_frames=ceil_div(source.chunks[0], self.chunk) * self.chunk)

    def parameters(self) -> dict[str, Any]:
        """What makes a pixel part of a region."""
        return {"threshold": self._threshold, "invert": self._invert}

    def cpu_seconds(self) -> float:
        """Compressing the labels is the cost."""
        return self.source.shape[0] * self._pixels / 100e6

    def outputs(self) -> list[Output]:
        """The labels and their number."""
        shape = self.source.shape[:3]
        return [
            Output("labels", ("frame", "row", "col"), shape, "int32", (self.chunk, *shape[1:])),
            Output("n_regions", ("frame",), shape[:1], "int64", (self.chunk,)),
            *self.pixel_coordinates(),
        ]

    def memory(self, parts: range, setting: Setting) -> Memory:
        """For a checkerboard, which has a region for every other pixel."""
        pixels = self.chunk * self._pixels
        host = {"labels and their encoding": 20 * pixels, "runs and regions": 64 * pixels}
        gpu = {"masks, runs, regions and labels": 32 * pixels} if setting.backend == "gpu" else {}
        return Memory({**self.reading_memory(parts, setting), **host}, gpu)

    def mapper(self, parts: range, context: Context) -> Callable[[range, NDArray[Any]], None]:
        """Label a chunk at a time."""
        task = RoutedTask(self._device, context)
        at_once = max(1, int(self.chunk * context.gpu_share))

        def label_chunk(first: int, frames: NDArray[Any]) -> None:
            starts = range(0, len(frames), at_once)
            masks = (self._mask(frames[at : at + at_once]) for at in starts)
            found = [task.session.label(mask, fetch_labels=len(starts) > 1) for mask in masks]
            labels = (
                np.concatenate([each.labels for each in found]) if found[1:] else found[0].labels
            )
            index = StackIndex(labels, tuple(frame for each in found for frame in each))
            place = (slice(first, first + len(frames)),)
            context.result.write("labels", place, labels, copy=False)
            context.result.write("n_regions", place, index.counts)
            context.result.pieces.save(str(first), _table(first, index))

        def label_step(steps: range, frames: NDArray[Any]) -> None:
            for at in range(0, len(frames), self.chunk):
                label_chunk(steps.start * self.step_frames + at, frames[at : at + self.chunk])
            task.book(steps.start)

        return label_step

    def _mask(self, frames: NDArray[Any]) -> NDArray[np.bool_]:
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


class LabelWorkflow(Workflow):
    """Labels, and then the table of all regions."""

    name = "label"

    def __init__(self, job: LabelJob) -> None:
        self.source, self._job = job.source, job

    def parameters(self) -> dict[str, Any]:
        """Those of the labelling."""
        return self._job.parameters()

    def outline(self, fits: Callable[[Job], bool]) -> list[Job]:
        """The size of the table cannot be foreseen."""
        return [self._job]

    def conduct(self, stages: Stages) -> None:
        """Label, then join the pieces of the table."""
        result, chunk = stages.compute(self._job), self._job.chunk
        counts = result.read("n_regions")
        lengths = {str(at): counts[at : at + chunk].sum() for at in range(0, len(counts), chunk)}
        total, rows = int(counts.sum()), _REGIONS_PER_CHUNK
        columns = [
            Output("region_frame", ("region",), (total,), "int64", (rows,)),
            Output("region_label", ("region",), (total,), "int32", (rows,)),
            Output("area", ("region",), (total,), "int64", (rows,), {"units": "pixel"}),
            Output("box", ("region", "side"), (total, 4), "int32", (rows, 4), {"units": "pixel"}),
        ]
        stages.compute(Concatenation(self.source, result.pieces, lengths, columns))
        stages.store(Output.coordinate("frame", np.arange(len(counts))), BOX_SIDES)
        stages.summarise(regions=total, most_in_a_frame=counts.max(initial=0))
        report_routes(stages, [(result.pieces, self._job.units().n_steps)])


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
