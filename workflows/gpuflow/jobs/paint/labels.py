"""The regions of each frame of a stack."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.paths import PathLike
from gpuflow.io.pieces import Layout
from gpuflow.io.readers import SourceLike, open_frames
from gpuflow.io.readers.interpreting import require_one_channel
from gpuflow.io.source import MAX_CHUNK_BYTES, Source
from gpuflow.jobs._reading import JobOptions, opened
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
from gpukernels.regions import Criteria, StackIndex
from gpukernels.regions.measuring import most_regions, result_bytes, scratch_bytes

if TYPE_CHECKING:
    import xarray as xr

BOX_SIDES = Output.coordinate("side", np.array(["x0", "y0", "x1", "y1"]))

_PIXELS_PER_CHUNK = 1 << 22
_MOST_FRAMES_PER_CHUNK = 1024
_MOST_PIXELS = MAX_CHUNK_BYTES // 4  # A frame's labels are one chunk.
_REGIONS_PER_CHUNK = 1 << 18
_SUMMED = {"long_name": "the sum of the region's pixels"}
_PIXELS_PER_SECOND = 600e6
# Bytes for a row of the table with a column being saved, and for a label being encoded.
_TABLE_ROW, _ENCODING = 60 + 16, 8
# A trial of the GPU is run twice, and holds both back ends' first results meanwhile.
_RESULTS_OF_A_TRIAL = 2


def label_regions(
    source: SourceLike,
    out: PathLike,
    *,
    threshold: float | None = None,
    invert: bool = False,
    connectivity: int = 4,
    by_value: bool = False,
    min_area: int = 1,
    **options: Unpack[JobOptions],
) -> "xr.Dataset | Plan":
    """Number the connected regions of each frame, and measure them.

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
    connectivity
        4 joins pixels that share a side, and 8 also those that share a corner.
    by_value
        Keep touching pixels apart unless their values or colours are equal: for label images and
        flat colours.
    min_area
        Leave out regions of fewer pixels. The others are numbered without gaps.
    options
        See `RunOptions`, and `open_frames` for ``channel`` and headerless binary.

    Returns
    -------
    xarray.Dataset
        ``labels`` (frame, row, col), from 1 in each frame as SciPy numbers them; ``n_regions``
        (frame); and a table along ``region``: ``region_frame``, ``region_label``, ``area``, the
        half-open ``box``, ``centroid_x``, ``centroid_y`` and the summed ``intensity``. With
        ``dry_run=True``, the `Plan`.
    """
    source, running = opened(source, options)
    with as_input_errors():
        criteria = Criteria(
            threshold=threshold,
            invert=invert,
            connectivity=connectivity,
            by_value=by_value,
            min_area=min_area,
        )
    job = LabelJob(require_one_channel(open_frames(source), or_colour=True), criteria)
    return run(job, out, **running)


class LabelJob(RowMap):
    """Writes the labels, and saves the table of each chunk as a piece."""

    name = "label"
    # The pieces that were saved under "label" lack columns, so such work starts again.
    stage_name = "label and measure"

    def __init__(self, source: Source, criteria: Criteria) -> None:
        if source.dtype.kind not in "biuf" or source.shape[3:] > (4,):
            raise InputError(
                f"{source.location} holds {source.dtype} frames of {source.shape[1:]}; give real "
                "numbers in at most 4 channels."
            )
        self._pixels = prod(source.shape[1:3])
        if self._pixels > _MOST_PIXELS:
            raise InputError(f"A frame may have {_MOST_PIXELS:,} pixels; cut these into tiles.")
        threshold = None if criteria.threshold is None else float(criteria.threshold)
        self._criteria = replace(criteria, threshold=threshold, invalid_value=source.invalid_value)
        most = min(max(1, _PIXELS_PER_CHUNK // self._pixels), _MOST_FRAMES_PER_CHUNK)
        self._chunk_frames = min(frames_worth_a_file(source), most)
        super().__init__(source, step_frames=step_length(source, multiple_of=self._chunk_frames))

    def parameters(self) -> dict[str, Any]:
        """A later option is left out at its default, so that earlier results are still known."""
        criteria = self._criteria
        named: dict[str, Any] = {"threshold": criteria.threshold, "invert": bool(criteria.invert)}
        if criteria.connectivity != 4:
            named["connectivity"] = int(criteria.connectivity)
        if criteria.by_value:
            named["by_value"] = True
        if criteria.min_area > 1:
            named["min_area"] = int(criteria.min_area)
        if criteria.invalid_value is not None and self.source.shape[3:] > (1,):
            named["lost"] = "by sample"
        return named

    def cpu_seconds(self) -> float:
        return self.source.shape[0] * self._pixels / _PIXELS_PER_SECOND

    def outputs(self) -> list[Output]:
        n_frames, rows, cols = self.source.shape[:3]
        image = {"row": rows, "col": cols}
        labels = Output.per_frame("labels", "int32", n_frames, self._chunk_frames, image)
        return [
            replace(labels, shuffled=False),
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
            Output("centroid_x", along, (n_rows,), "float64", (chunk,), pixels),
            Output("centroid_y", along, (n_rows,), "float64", (chunk,), pixels),
            Output("intensity", along, (n_rows,), "float64", (chunk,), _SUMMED),
        ]

    def pieces(self) -> range:
        """The first frame of each chunk."""
        return range(0, self.source.shape[0], self._chunk_frames)

    def memory(self, parts: range, setting: Setting) -> Memory:
        shape, criteria = (self._chunk_frames, *self.source.shape[1:]), self._criteria
        scratch = partial(scratch_bytes, shape, self.source.dtype, criteria)
        writing = most_regions(shape, criteria) * _TABLE_ROW + prod(shape[:3]) * _ENCODING
        host = {
            **self.reading_memory(parts, setting),
            "runs, regions and labels": result_bytes(shape, criteria),
            "masks and sums, then tables and encoding": max(scratch("cpu"), writing),
        }
        if setting.backend != "gpu":
            return Memory(host)
        host["comparing the GPU with the CPU"] = _RESULTS_OF_A_TRIAL * result_bytes(shape, criteria)
        gpu = {
            "masks, runs, regions and labels": result_bytes(shape, criteria, "gpu"),
            "frames and sums": scratch("gpu"),
        }
        return Memory(host, gpu)

    def conduct(self, stages: Stages) -> None:
        result = stages.compute(self)
        n_regions = self.join(stages, result)
        counts = result.read("n_regions")
        stages.store(Output.coordinate("frame", np.arange(len(counts))), BOX_SIDES)
        stages.summarise(regions=n_regions, most_in_a_frame=counts.max(initial=0))
        stages.say(f"Regions: {n_regions:,}, and at most {counts.max(initial=0):,} in a frame.")
        report_routes(stages, [(result.pieces, self.units().n_steps)])

    def mapper(self, parts: range, context: Context) -> Callable[[range, NDArray[Any]], None]:
        task, chunk = RoutedTask(context), self._chunk_frames
        at_once = max(1, int(chunk * context.gpu_share))
        measure = partial(task.session.measure, criteria=self._criteria)

        def label(frames: NDArray[Any]) -> StackIndex:
            if len(frames) <= at_once:
                whole: StackIndex = measure(frames, fetch_labels=False)
                return whole
            starts = range(0, len(frames), at_once)
            found = [measure(frames[at : at + at_once]) for at in starts]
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


def _table(first_frame: int, index: StackIndex) -> dict[str, NDArray[Any]]:
    return {
        "region_frame": np.repeat(first_frame + np.arange(len(index)), index.counts),
        "region_label": np.concatenate([np.arange(1, n + 1, dtype=np.int32) for n in index.counts]),
        "area": np.concatenate([areas[1:] for areas in index.areas]),
        "box": np.concatenate([boxes[1:] for boxes in index.boxes]),
        "centroid_x": np.concatenate([frame.centroids[1:, 0] for frame in index]),
        "centroid_y": np.concatenate([frame.centroids[1:, 1] for frame in index]),
        "intensity": np.concatenate([frame.intensities[1:] for frame in index]),
    }
