"""The ``track-pose`` workflow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import SourceLike
from gpuflow.io.result import ResultStore
from gpuflow.io.source import Source
from gpuflow.jobs._closing import status_line
from gpuflow.jobs._digest import digest
from gpuflow.jobs._reading import JobOptions, opened
from gpuflow.jobs.pose.measure_jobs import CropsJob, JoinJob, SpeedJob
from gpuflow.jobs.pose.scene import FloorLike, RigLike, Scene
from gpuflow.jobs.pose.sighting import Sighting, Sightings
from gpuflow.jobs.pose.track_jobs import BodyJob, HeadingJob, Recording, SegmentsJob, VoteJob
from gpuflow.runtime import PENDING, Job, Output, Plan, Stages, Workflow, run
from gpukernels._checks import positive_number
from gpukernels.device.arrays import HostArray
from gpukernels.pose import Camera, TrackSettings, TrackStatus, make_rodent
from gpukernels.pose.clips import USUAL_RATE
from gpukernels.pose.heading import stretches
from gpukernels.pose.priors import Body
from gpukernels.pose.settings import Freedom, checked_scale

if TYPE_CHECKING:
    import xarray as xr

# Results without this key have a body of fixed shape, and chose the head frame by frame.
_METHOD = 2
_UNSURE = 0.5
_LISTED = 10


def track_pose(
    source: SourceLike,
    out: PathLike,
    *,
    rig: RigLike = "rodent",
    pixel_size: float | None = None,
    camera: Camera | None = None,
    frame_rate: float | None = None,
    crops: bool = False,
    scale: ArrayLike | None = None,
    stretch: bool = False,
    free: Sequence[str] | None = None,
    fixed: Mapping[str, float] | None = None,
    steps: Mapping[str, float] | None = None,
    limits: Mapping[str, tuple[float, float]] | None = None,
    tau: float | None = None,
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
    rig
        ``"rodent"`` for `make_rodent`'s, which suits a mouse or a rat; or as for `score_poses`.
    pixel_size, camera, floor, unit, mask
        As for `score_poses`. A Kinect v2's frames need neither a pixel size nor a camera.
    frame_rate
        Frames a second, in place of the source's own times. Without either it is 30.
    crops
        Also store an 80 x 80 height image of each frame, centred and with the nose right.
    scale
        One factor or three, from the rig's units to mm. By default it is fitted on 15 frames.
        The body's length, width and height vary about it.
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
        in `gpukernels.pose.Track`; and ``centre``, ``heading``, ``confidence``, ``speed``,
        ``length``, ``width``, ``height``, ``area``, ``rearing``, ``iou`` and, for the built-in
        rig, ``keypoints``. Also the ``scale``, the ``floor`` and the ``arena``.
    """
    source, running = opened(source, options)
    if isinstance(rig, str) and rig == "rodent":
        rig = make_rodent()
    scene = Scene(source, rig, pixel_size, camera, floor, unit, mask, for_tracking=True)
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
        given = None if scale is None else checked_scale(scale)
        rate = None if frame_rate is None else positive_number("frame_rate", frame_rate)
        workflow = TrackWorkflow(scene, freedom, given, stretch, rate, crops)
    if not running.get("dry_run"):
        workflow.sighting.survey()  # so that a refusal starts no cluster and leaves no output
    return run(workflow, out, **running)


class TrackWorkflow(Workflow):
    """Finds the animal, its build and its head, tracks segments, and measures the body."""

    name = "track-pose"

    def __init__(
        self,
        scene: Scene,
        freedom: Freedom,
        scale: HostArray | None,
        stretch: bool,
        frame_rate: float | None,
        crops: bool,
    ) -> None:
        self.source, self._scene, self.other_files = scene.source, scene, scene.rig_files
        self.sighting = Sighting(scene, freedom.settings.min_height, freedom.length_at(scale))
        self._freedom, self._scale, self._stretch = freedom, scale, bool(stretch)
        self._frame_rate, self._crops = frame_rate, bool(crops)
        self._times = _times_of(self.source) if frame_rate is None else None

    def parameters(self) -> dict[str, Any]:
        free = [self._scene.rig.parameter_names[entry] for entry in self._freedom.free]
        own = {"method": _METHOD, "free": free, "scale": self._scale, "stretch": self._stretch}
        own |= {"frame_rate": self._frame_rate, "times": digest(self._times), "crops": self._crops}
        return self._scene.parameters() | asdict(self._freedom.settings) | own

    def other_sources(self) -> Mapping[str, Source]:
        return self._scene.files

    def outline(self, fits: Callable[[Job], bool]) -> Sequence[Job]:
        """No stage's size depends on the body, so any will do."""
        given = self.source, self._recording(self.sighting.sightings())
        body = Body(np.ones(3), np.ones(3), np.ones(3), 1.0, 1.0)
        return [
            *self.sighting.outline(),
            BodyJob(*given, self._scale, self._stretch),
            VoteJob(*given, body),
            HeadingJob(*given, body, PENDING),
            SegmentsJob(*given, body, PENDING),
            JoinJob(*given, body, PENDING, PENDING.pieces),
            SpeedJob(*given),
            *([CropsJob(*given)] if self._crops else []),
        ]

    def conduct(self, stages: Stages) -> None:
        """Run the stages, and warn of frames that need a look."""
        given = self.source, self._recording(self.sighting.conduct(stages))
        body = BodyJob.result(stages.scratch(BodyJob(*given, self._scale, self._stretch)))
        votes = stages.scratch(VoteJob(*given, body))
        headings = stages.scratch(HeadingJob(*given, body, votes))
        segments = stages.scratch(SegmentsJob(*given, body, headings))
        result = stages.compute(JoinJob(*given, body, headings, segments.pieces))
        stages.compute(SpeedJob(*given))
        if self._crops:
            stages.compute(CropsJob(*given))
        stages.store(Output.of("scale", ("axis",), body.scale, long_name="mm per unit of the rig"))
        stages.summarise(scale=np.round(body.scale, 4).tolist())
        if self._times is None:
            stages.summarise(frame_rate=given[1].frame_rate)
            if self._frame_rate is None:
                stages.say(
                    f"The frames have no times, so speeds are for {USUAL_RATE:g} frames a second; "
                    "give the frame rate if it is another."
                )
        _review(stages, result, headings)

    def _recording(self, sightings: Sightings) -> Recording:
        return Recording(sightings, self._freedom, self._times, self._frame_rate or USUAL_RATE)


def _times_of(source: Source) -> HostArray | None:
    if "time" not in source.description.per_frame:
        return None
    times = np.asarray(source.description.per_frame["time"], np.float64)
    is_wrong = ~np.isfinite(times) | (np.diff(times, prepend=times[0]) < 0)
    if is_wrong.any() or (len(times) > 1 and times[0] == times[-1]):
        raise InputError(
            f"The times of {source.location} do not advance at frame {is_wrong.argmax()}; mend "
            "them, or give the frame rate to use instead."
        )
    return times


def _review(stages: Stages, result: ResultStore, headings: ResultStore) -> None:
    status = result.read("status")
    counts = {kind.name.lower(): int((status == kind).sum()) for kind in TrackStatus}
    stages.summarise(**counts)
    stages.say(status_line("Frames", counts))
    is_tracked = status == TrackStatus.TRACKED
    if 10 * counts["tracked"] < 9 * len(status):
        opening = "Of" if is_tracked.any() else "No frame was tracked. Of"
        n_bad = len(status) - counts["tracked"] - counts["empty"]
        stages.warn(
            f"{opening} {len(status):,} frames, {counts['empty']:,} are empty and {n_bad:,} "
            "fit badly; if the animal is in view, check the floor, pixel size and scale."
        )
    if (jumps := status == TrackStatus.JUMPED).any():
        stages.warn(
            f"The animal leaps or reverses within one frame at {_listed(jumps)}; "
            "check in the movie that the track is right on both sides."
        )
    if (backwards := headings.read("backwards") & is_tracked).any():
        stages.warn(
            f"The animal walks backwards, or looks as if it did, in {_listed(backwards)}; check in "
            "the movie that its head and tail are the right way round there."
        )
    is_unsure = result.read("confidence") < _UNSURE
    if 10 * is_unsure.sum() > is_tracked.sum():
        stages.warn(
            f"Head and tail are hard to tell apart in {_listed(is_unsure)}; see 'confidence' "
            "before using the heading there."
        )


def _listed(flags: HostArray) -> str:
    runs = stretches(flags)
    names = [
        str(start) if stop == start + 1 else f"{start} to {stop - 1}"
        for start, stop in runs[:_LISTED]
    ]
    more = f" and {len(runs) - _LISTED:,} more stretches" if len(runs) > _LISTED else ""
    return f"{'frames' if flags.sum() > 1 else 'frame'} {', '.join(names)}{more}"
