"""The keypoints of every frame, as flat columns with offsets."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import SourceLike
from gpuflow.io.result import as_dataset, naming_damage
from gpuflow.io.source import Source
from gpuflow.jobs.alignment.detection import Detection, frames_per_step, open_stack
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
    **options: Unpack[RunOptions],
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
        See `RunOptions`.

    Returns
    -------
    xarray.Dataset
        ``x``, ``y``, ``scale``, ``angle``, ``response`` and ``desc`` along ``keypoint``. Those of
        frame i are ``offsets[i]:offsets[i + 1]``, strongest first; `frame_keypoints` fetches
        them. With ``dry_run=True``, the `Plan`.
    """
    stack = open_stack(source)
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
    return run(KeypointsWorkflow(DetectJob(stack, detection), detection.sources), out, **options)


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


class DetectJob(FrameMap):
    """Saves each step's keypoints as a piece, and how many each frame has."""

    name = "detect"
    takes_gpu_frames = True

    def __init__(self, source: Source, detection: Detection) -> None:
        super().__init__(source, step_frames=frames_per_step(source))
        self._detection = detection

    def parameters(self) -> dict[str, Any]:
        """The detector's options."""
        return self._detection.parameters()

    def cpu_seconds(self) -> float:
        """Detection outweighs reading."""
        return self.source.shape[0] * self._detection.seconds_per_frame()

    def outputs(self) -> Sequence[Output]:
        """The counts."""
        return [Output("counts", ("frame",), self.source.shape[:1], "i8", (self.step_frames,))]

    def memory(self, parts: range, setting: Setting) -> Memory:
        """A step's keypoints exist by frame and joined."""
        found = 2 * self.batch_frames(setting) * self._detection.keypoint_bytes()
        host = {**self.reading_memory(parts, setting), "keypoints": found}
        return self._detection.memory(setting, host, {})

    def mapper(self, parts: range, context: Context) -> Callable[[range, Array], None]:
        """One plan serves the whole task."""
        options = self._detection.plan_options(context)
        plan = SiftPlan(self.source.shape[1:], self.source.dtype, **options)
        context.resources.enter_context(plan)

        def detect(steps: range, frames: Array) -> None:
            found = list(map(on_host, plan.keypoints_batch(frames, self._detection.mask)))
            piece = {name: np.concatenate([points[name] for points in found]) for name in _COLUMNS}
            context.result.pieces.save(str(steps.start), piece)
            counts = np.array([len(points) for points in found])
            context.result.write("counts", self.region(parts, steps)[:1], counts)

        return detect


class KeypointsWorkflow(Workflow):
    """Detects, and then joins the pieces now that their lengths are known."""

    name = "keypoints"

    def __init__(self, detect: DetectJob, others: Mapping[str, Source]) -> None:
        self.source, self._detect, self._others = detect.source, detect, others

    def parameters(self) -> dict[str, Any]:
        """The detector's options."""
        return self._detect.parameters()

    def other_sources(self) -> Mapping[str, Source]:
        """The mask."""
        return self._others

    def outline(self, fits: Callable[[Job], bool]) -> Sequence[Job]:
        """The size of the second stage is not known."""
        return [self._detect]

    def conduct(self, stages: Stages) -> None:
        """Detect and join."""
        scratch = stages.scratch(self._detect)
        counts = scratch.read("counts")
        offsets = np.concatenate([[0], np.cumsum(counts)])
        total = int(offsets[-1])
        per_step = np.add.reduceat(counts, range(0, len(counts), self._detect.step_frames))
        lengths = {str(step): int(length) for step, length in enumerate(per_step)}
        columns = [_column(name, total) for name in _COLUMNS]
        stages.compute(Concatenation(self.source, scratch.pieces, lengths, columns))
        stages.store(
            Output.coordinate("frame", np.arange(len(counts))),
            Output.of("counts", ("frame",), counts, long_name="keypoints in each frame"),
            Output.of(
                "offsets", ("frame_edge",), offsets, long_name="first keypoint of each frame"
            ),
        )
        stages.summarise(keypoints=total, median_per_frame=float(np.median(counts)))
        if not total:
            stages.warn(
                "No frame has a keypoint; check the range, or lower the contrast threshold."
            )


def _column(name: str, length: int) -> Output:
    field = KEYPOINT[name]
    dims = ("keypoint", "element")[: 1 + field.ndim]
    chunks = (min(length, _KEYPOINTS_PER_CHUNK), *field.shape)
    return Output(name, dims, (length, *field.shape), field.base, chunks, _COLUMNS[name])
