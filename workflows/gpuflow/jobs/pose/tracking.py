"""The ``track-pose`` workflow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import SourceLike
from gpuflow.io.source import Source
from gpuflow.jobs._reading import JobOptions, opened
from gpuflow.jobs.pose.scene import FloorLike, RigLike, Scene
from gpuflow.jobs.pose.sighting import Sighting
from gpuflow.jobs.pose.track_jobs import JoinJob, ScaleJob, SegmentsJob
from gpuflow.runtime import PENDING, Job, Output, Plan, Stages, Workflow, run
from gpukernels.pose import HeightCamera, TrackSettings, TrackStatus
from gpukernels.pose.foreground import Finder, silhouette
from gpukernels.pose.rig import YAW
from gpukernels.pose.settings import Freedom, checked_scale

if TYPE_CHECKING:
    import xarray as xr

# For planning, until the scale is known: an animal's length in mm.
_USUAL_LENGTH = 100.0
_FLIP_DEGREES = 120.0


def track_pose(
    source: SourceLike,
    out: PathLike,
    *,
    rig: RigLike,
    pixel_size: float | None = None,
    scale: ArrayLike | None = None,
    stretch: bool = False,
    free: Sequence[str] | None = None,
    fixed: Mapping[str, float] | None = None,
    steps: Mapping[str, float] | None = None,
    limits: Mapping[str, tuple[float, float]] | None = None,
    tau: float = TrackSettings.tau,
    cull: bool = False,
    population: int = TrackSettings.population,
    generations: int = TrackSettings.generations,
    min_height: float = TrackSettings.min_height,
    max_misfit: float = TrackSettings.max_misfit,
    segment: int = TrackSettings.segment,
    overlap: int = TrackSettings.overlap,
    seed: int = 0,
    floor: FloorLike = "auto",
    unit: float = 1.0,
    mask: SourceLike | None = None,
    **options: Unpack[JobOptions],
) -> "xr.Dataset | Plan":
    """Fit a rig to every frame of an overhead depth video of one animal.

    Parameters
    ----------
    rig, pixel_size, floor, unit, mask
        As for `score_poses`.
    scale
        One factor or three, from the rig's units to mm. By default it is fitted on 15 frames.
    stretch
        Fit a scale for each axis, rather than one for all.
    free, fixed, steps, limits, tau, cull, population, generations, min_height, max_misfit, \
segment, overlap, seed
        As in `gpukernels.pose.TrackSettings`.
    options
        See `RunOptions`, and `open_frames` for ``channel`` and headerless binary.

    Returns
    -------
    xarray.Dataset
        By frame: ``pose``, ``joints``, ``cost``, ``misfit``, ``status`` and ``evaluations``, as
        in `gpukernels.pose.Track`. Also the ``scale``.
    """
    source, running = opened(source, options)
    scene = Scene(source, rig, pixel_size, None, floor, unit, mask, for_tracking=True)
    if stretch and scale is not None:
        raise InputError("stretch fits the scale; leave out either it or the scale.")
    with as_input_errors():
        settings = TrackSettings(
            free=free,
            fixed=fixed or {},
            steps=steps or {},
            limits=limits or {},
            tau=tau,
            cull=cull,
            population=population,
            generations=generations,
            min_height=min_height,
            max_misfit=max_misfit,
            segment=segment,
            overlap=overlap,
            seed=seed,
        )
        freedom = Freedom(scene.rig, settings)
        workflow = TrackWorkflow(
            scene, freedom, None if scale is None else checked_scale(scale), stretch
        )
    return run(workflow, out, **running)


class TrackWorkflow(Workflow):
    """Finds the floor and the scale, tracks segments, and joins them."""

    name = "track-pose"

    def __init__(self, scene: Scene, freedom: Freedom, scale: Any, stretch: bool) -> None:
        assert isinstance(scene.camera, HeightCamera)
        self.source, self._scene, self._camera = scene.source, scene, scene.camera
        self.other_files = scene.rig_files
        self._sighting = Sighting(scene, freedom.settings.min_height)
        self._freedom, self._scale, self._stretch = freedom, scale, bool(stretch)
        if scale is None:
            scale = _USUAL_LENGTH / silhouette(scene.rig, freedom.base)[0]
        self._foreseen = Finder(freedom, self._camera, scale)

    def parameters(self) -> dict[str, Any]:
        free = [self._scene.rig.parameter_names[entry] for entry in self._freedom.free]
        own = {"free": free, "scale": self._scale, "stretch": self._stretch}
        return self._scene.parameters() | asdict(self._freedom.settings) | own

    def other_sources(self) -> Mapping[str, Source]:
        return self._scene.files

    def outline(self, fits: Callable[[Job], bool]) -> Sequence[Job]:
        """For an animal of the usual size, until the scale is known."""
        given = self.source, self._scene.plain, self._foreseen
        jobs = [SegmentsJob(*given), JoinJob(*given, PENDING.pieces)]
        fitting = [ScaleJob(*given, self._stretch)] if self._scale is None else []
        return [*self._sighting.outline(), *fitting, *jobs]

    def conduct(self, stages: Stages) -> None:
        """Run the stages, and warn of frames that need a look."""
        self._sighting.conduct(stages)
        conversion = replace(self._scene.plain, floor=self._sighting.survey.floor)
        scale = self._scale
        if scale is None:
            fitting = ScaleJob(self.source, conversion, self._foreseen, self._stretch)
            scale = stages.scratch(fitting).read("scale")
        given = self.source, conversion, Finder(self._freedom, self._camera, scale)
        segments = stages.scratch(SegmentsJob(*given))
        result = stages.compute(JoinJob(*given, segments.pieces))
        stages.store(Output.of("scale", ("axis",), scale, long_name="mm per unit of the rig"))

        status = result.read("status")
        counts = {kind.name.lower(): int((status == kind).sum()) for kind in TrackStatus}
        stages.summarise(scale=np.round(scale, 4).tolist(), **counts)
        if 10 * counts["tracked"] < 9 * len(status):
            stages.warn(
                f"Of {len(status):,} frames, {counts['empty']:,} are empty and {counts['lost']:,} "
                "fit badly; if the animal is in view, check the floor, pixel size and scale."
            )
        yaw = result.read("pose", (slice(None), slice(YAW, YAW + 1))).ravel()
        flips = (np.abs(np.diff(yaw)) > _FLIP_DEGREES) & (status[:-1] == TrackStatus.TRACKED)
        if flips.any():
            stages.warn(
                f"The heading reverses within one frame {flips.sum():,} times, first at frame "
                f"{flips.argmax() + 1}; plot those frames to see which way is right."
            )
