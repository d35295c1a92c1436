"""The keypoints of every frame, as flat columns with offsets."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.paths import PathLike
from gpuflow.io.pieces import Layout
from gpuflow.io.readers import SourceLike
from gpuflow.io.readers.interpreting import with_nan
from gpuflow.io.result import as_dataset, naming_damage
from gpuflow.io.source import Source
from gpuflow.jobs._reading import JobOptions, opened
from gpuflow.jobs.alignment.detection import Detection, detection_step, open_stack
from gpuflow.runtime import (
    Arrays,
    Context,
    Memory,
    Output,
    Plan,
    RowMap,
    Setting,
    Stages,
    run,
)
from gpukernels.device.arrays import Array
from gpukernels.sift import KEYPOINT, SiftPlan
from gpukernels.sift.records import on_host

if TYPE_CHECKING:
    import xarray as xr

_KEYPOINTS_PER_CHUNK = 1 << 15
_COLUMNS = {
    "x": {"long_name": "column", "units": "pixel"},
    "y": {"long_name": "row", "units": "pixel"},
    "scale": {"long_name": "sigma of the blob", "units": "pixel"},
    "angle": {"long_name": "direction, from +x towards +y", "units": "radian"},
    "response": {"long_name": "contrast, as a share of the range of grey levels"},
    "desc": {"long_name": "descriptor"},
}


def find_keypoints(
    source: SourceLike,
    out: PathLike,
    *,
    upsample: bool = True,
    root_sift: bool = False,
    max_keypoints: int | None = None,
    value_range: tuple[float, float] | None = None,
    contrast_threshold: float = 0.04,
    edge_threshold: float = 10.0,
    mask: SourceLike | None = None,
    **options: Unpack[JobOptions],
) -> "xr.Dataset | Plan":
    """Find the SIFT keypoints and descriptors of every frame.

    Parameters
    ----------
    source
        Grey or RGB frames of any real dtype: anything that `open_frames` reads.
    out
        Where the result goes.
    upsample, root_sift, max_keypoints, value_range, contrast_threshold, edge_threshold
        As in `gpukernels.sift.SiftPlan`.
    mask
        An image, or its path, that is non-zero where keypoints may lie.
    options
        See `RunOptions`, and `open_frames` for ``channel`` and headerless binary.

    Returns
    -------
    xarray.Dataset
        ``x``, ``y``, ``scale``, ``angle``, ``response`` and ``desc`` along ``keypoint``. Those of
        frame i are ``offsets[i]:offsets[i + 1]``, strongest first; `frame_keypoints` fetches
        them. With ``dry_run=True``, the `Plan`.
    """
    source, running = opened(source, options)
    stack = with_nan(open_stack(source))
    detection = Detection(
        stack,
        mask,
        upsample=upsample,
        root_sift=root_sift,
        max_keypoints=max_keypoints,
        value_range=value_range,
        contrast_threshold=contrast_threshold,
        edge_threshold=edge_threshold,
    )
    return run(KeypointsJob(stack, detection), out, **running)


def frame_keypoints(result: "xr.Dataset | PathLike", frame: int) -> NDArray[Any]:
    """The keypoints of one frame of a `find_keypoints` result, as `gpukernels.sift` gives them.

    Only that frame's chunks are read. A negative `frame` counts from the end.
    """
    dataset = as_dataset(result)
    if not {"offsets", *_COLUMNS} <= set(dataset.variables):
        raise InputError("This result holds no keypoints; give that of the keypoints workflow.")
    n_frames = dataset["offsets"].size - 1
    if not (isinstance(frame, Integral) and -n_frames <= frame < n_frames):
        raise InputError(f"There is no frame {frame!r}; give a number from 0 to {n_frames - 1}.")
    with naming_damage(dataset):
        start, stop = dataset["offsets"][frame % n_frames :][:2].compute(scheduler="threads").data
        columns = dataset[list(_COLUMNS)].isel(keypoint=slice(start, stop))
        columns = columns.compute(scheduler="threads")
    points = np.empty(stop - start, KEYPOINT)
    for name in _COLUMNS:
        points[name] = columns[name].data
    return points


class KeypointsJob(RowMap):
    """A row for each keypoint. How many each frame has is kept beside the rows."""

    name = "keypoints"
    stage_name = "detect"
    takes_gpu_frames = True

    def __init__(self, source: Source, detection: Detection) -> None:
        super().__init__(source, step_frames=detection_step(source))
        self._detection = detection

    def parameters(self) -> dict[str, Any]:
        return self._detection.parameters()

    def other_sources(self) -> Mapping[str, Source]:
        return self._detection.sources

    def cpu_seconds(self) -> float:
        return self.source.shape[0] * self._detection.seconds_per_frame()

    def outputs(self) -> Sequence[Output]:
        return [Output.per_frame("counts", "i8", self.source.shape[0], self.step_frames)]

    def memory(self, parts: range, setting: Setting) -> Memory:
        """A step's keypoints exist by frame and joined."""
        found = 2 * self.batch_frames(setting) * self._detection.keypoint_bytes()
        host = {**self.reading_memory(parts, setting), "keypoints": found}
        return self._detection.memory(setting, host, {})

    def rows(self, parts: range, context: Context) -> Callable[[range, Array], Arrays]:
        options = self._detection.plan_options(context)
        plan = SiftPlan(self.source.shape[1:], self.source.dtype, **options)
        context.resources.enter_context(plan)

        def detect(steps: range, frames: Array) -> Arrays:
            found = list(map(on_host, plan.keypoints_batch(frames, self._detection.mask)))
            counts = np.array([len(points) for points in found])
            context.result.write("counts", self.region(parts, steps)[:1], counts)
            return {name: np.concatenate([points[name] for points in found]) for name in _COLUMNS}

        return detect

    def columns(self, n_rows: int, found: Mapping[str, Layout]) -> Sequence[Output]:
        return [_column(name, n_rows) for name in _COLUMNS]

    def conduct(self, stages: Stages) -> None:
        scratch = stages.scratch(self)
        total = self.join(stages, scratch)
        counts = scratch.read("counts")
        offsets = np.concatenate([[0], np.cumsum(counts)])
        stages.store(
            Output.coordinate("frame", np.arange(len(counts))),
            Output.of("counts", ("frame",), counts, long_name="keypoints in each frame"),
            Output.of(
                "offsets", ("frame_edge",), offsets, long_name="first keypoint of each frame"
            ),
        )
        stages.summarise(keypoints=total, median_per_frame=float(np.median(counts)))
        stages.say(f"Keypoints: {total:,}, with a median of {np.median(counts):,.0f} a frame.")
        if not total:
            stages.warn(
                "No frame has a keypoint; check the range, or lower the contrast threshold."
            )


def _column(name: str, length: int) -> Output:
    field = KEYPOINT[name]
    dims = ("keypoint", "element")[: 1 + field.ndim]
    chunks = (min(length, _KEYPOINTS_PER_CHUNK), *field.shape)
    return Output(name, dims, (length, *field.shape), field.base, chunks, _COLUMNS[name])
