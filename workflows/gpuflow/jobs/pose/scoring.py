"""The ``score-poses`` workflow."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from gpuflow.errors import as_input_errors
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import SourceLike
from gpuflow.io.source import Source
from gpuflow.jobs._reading import JobOptions, opened
from gpuflow.jobs.pose.candidates import open_candidates
from gpuflow.jobs.pose.depth import Conversion
from gpuflow.jobs.pose.scene import FloorLike, RigLike, Scene
from gpuflow.jobs.pose.score_job import ScoreJob, Scoring
from gpuflow.runtime import Job, Plan, Stages, Workflow, run
from gpukernels._checks import positive_number, whole_number
from gpukernels.pose import Camera
from gpukernels.pose.cameras import magnitude

if TYPE_CHECKING:
    import xarray as xr

_MAX_TOP_K = 1_000_000


def score_poses(
    source: SourceLike,
    out: PathLike,
    *,
    rig: RigLike,
    poses: SourceLike,
    pixel_size: float | None = None,
    camera: Camera | None = None,
    top_k: int = 10,
    tau: float = 10.0,
    sigma: float = 1.0,
    table: bool = False,
    cull: bool = False,
    floor: FloorLike = "auto",
    unit: float = 1.0,
    mask: SourceLike | None = None,
    **options: Unpack[JobOptions],
) -> "xr.Dataset | Plan":
    """Score candidate poses against depth frames, and keep the best of each frame.

    Parameters
    ----------
    rig
        A `gpukernels.pose.Rig`, or an .npz, .glb or .gltf file.
    poses
        (n, P) for all frames or (frames, n, P): an array, a store or file that holds one, or a
        CSV table whose columns are named after parameters, with an optional ``frame``.
    pixel_size, camera
        Give one: millimetres a pixel of an overhead camera, or a `PinholeCamera`.
    top_k
        How many poses to keep for each frame. Ties go to the lower index.
    tau, sigma, cull
        As for `gpukernels.pose.score`.
    table
        Also store every cost.
    floor
        For frames that are distances from the camera, with 0 where missing: the floor's distance
        in mm, as a number or an image, or ``"estimate"``. None takes frames as they are.
        ``"auto"`` estimates it if most pixels are above 100 mm. For a `PinholeCamera`, a floor
        is its background.
    unit
        Millimetres per unit of the frames.
    mask
        An image that is 0 where pixels are to be ignored.
    options
        See `RunOptions`, and `open_frames` for ``channel`` and headerless binary.

    Returns
    -------
    xarray.Dataset
        ``best_index``, ``best_cost`` and ``best_pose`` by frame and rank; ``log_sum_exp``,
        ``n_valid`` and ``n_invalid`` by frame; and with `table`, ``cost`` (frame, candidate).
    """
    source, running = opened(source, options)
    scene = Scene(source, rig, pixel_size, camera, floor, unit, mask)
    candidates = open_candidates(poses, scene.rig, scene.source.shape[0])
    with as_input_errors():
        scoring = Scoring(
            min(whole_number("top_k", top_k, 1, _MAX_TOP_K), candidates.shape[1]),
            positive_number("tau", tau, may_be_infinite=True),
            magnitude("sigma", sigma),
            bool(table),
            bool(cull),
        )
    return run(ScoreWorkflow(scene, candidates, scoring), out, **running)


class ScoreWorkflow(Workflow):
    """Finds the floor, scores, and counts what was invalid."""

    name = "score-poses"

    def __init__(self, scene: Scene, candidates: Source, scoring: Scoring) -> None:
        self.source, self._scene = scene.source, scene
        self.other_files = scene.rig_files
        self._candidates, self._scoring = candidates, scoring

    def parameters(self) -> dict[str, Any]:
        return self._scene.parameters() | self._scoring._asdict()

    def other_sources(self) -> Mapping[str, Source]:
        return {"poses": self._candidates, **self._scene.files}

    def outline(self, fits: Callable[[Job], bool]) -> Sequence[Job]:
        """Without reading frames to find the floor, which changes no size."""
        return [self._job(self._scene.camera, self._scene.plain)]

    def conduct(self, stages: Stages) -> None:
        result = stages.compute(self._job(*self._scene.settle(stages)))
        n_invalid = result.read("n_invalid")
        shared = self._candidates.shape[0] == 1
        invalid = int(n_invalid[0] if shared else n_invalid.sum())
        total = self._candidates.shape[0] * self._candidates.shape[1]
        stages.summarise(poses=total, invalid_poses=invalid)
        if invalid:
            stages.warn(
                f"{invalid:,} of {total:,} poses are invalid and cost infinity: they are not "
                "finite, have a scale of 0 or less, or lie far outside the view."
            )
        if n_blank := np.count_nonzero(result.read("n_valid") == 0):
            stages.warn(f"{n_blank:,} frames have no valid pixel, so every pose costs 0 there.")

    def _job(self, camera: Camera, conversion: Conversion) -> Job:
        rig = self._scene.rig
        return ScoreJob(self.source, self._candidates, rig, camera, conversion, self._scoring)
