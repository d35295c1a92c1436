"""The first stages of tracking: find the arena, find the animals in it, and follow one."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpuflow.errors import as_input_errors
from gpuflow.io.pieces import Pieces
from gpuflow.io.result import ResultStore
from gpuflow.io.source import COPIES_IN_CODECS, Source, Stamp
from gpuflow.jobs._digest import digest
from gpuflow.jobs.pose.depth import most_frames_per_read
from gpuflow.jobs.pose.results import scene_outputs
from gpuflow.jobs.pose.scene import Scene
from gpuflow.runtime import (
    PENDING,
    Arrays,
    Context,
    FrameMap,
    Job,
    MapJob,
    Memory,
    Output,
    Setting,
    Stages,
    step_length,
)
from gpukernels._arithmetic import ceil_div
from gpukernels.device import Backend
from gpukernels.pose import PinholeCamera
from gpukernels.pose.following import Follower
from gpukernels.pose.sighting import (
    Sighted,
    find_candidates,
    followed,
    searching_bytes,
    windows_bytes,
)
from gpukernels.pose.survey import Layout, Survey, largest_layout, survey

_FRAMES_PER_PIECE, _FRAMES_PER_GPU_BATCH = 32, 256
_FRAMES_PER_CHUNK, _WINDOWS_PER_CHUNK = 256, 32
_FRAMES_PER_READ = 64 * _FRAMES_PER_CHUNK
# Windows are gathered, joined, and sifted of any without an outline.
_COPIES_OF_WINDOWS = 3
# On one core, measured.
_SECONDS_PER_FRAME = 1e-3
# Something that passes through fewer frames than this, or a smaller share, is no second animal.
_FEWEST_SHARED_FRAMES, _LEAST_SHARED = 3, 0.01


@dataclass(frozen=True)
class Sightings:
    """The followed animal in each frame. It is small to send.

    Attributes
    ----------
    pixel_size, side
        Of a window, in mm and in pixels.
    length, area
        The animal's usual size, in mm and square mm.
    store
        Holds the fields of `Sighted`, by frame.
    """

    pixel_size: float
    side: int
    length: float
    area: float
    n_frames: int
    store: ResultStore

    def read(self, frames: slice) -> Sighted:
        """All that is known of some frames."""
        return Sighted(*(self.store.read(name, (frames,)) for name in Sighted._fields))


class Sighting:
    """Runs the stages from a scene's frames to its `Sightings`.

    Parameters
    ----------
    length
        The animal's in mm, if it is known and may be no rodent's.
    """

    def __init__(self, scene: Scene, min_height: float, length: float | None = None) -> None:
        self._scene, self._min_height, self._length = scene, min_height, length
        self._survey: Survey | None = None

    def survey(self) -> Survey:
        """From a few frames that are read here, once. A recording without an animal is refused."""
        if self._survey is not None:
            return self._survey
        scene, source = self._scene, self._scene.source
        with as_input_errors():
            self._survey = survey(
                source.frame,
                source.shape[0],
                scene.camera,
                min_height=self._min_height,
                floor=scene.floor,
                unit=scene.plain.unit,
                mask=scene.plain.mask,
                invalid_value=source.invalid_value,
                length=self._length,
            )
        return self._survey

    def outline(self) -> list[Job]:
        """The stages at their largest, for a plan. No frame is read."""
        finding = FindJob(self._scene.source, largest_layout(self._scene.camera.shape))
        return [finding, FollowJob(finding, PENDING.pieces)]

    def sightings(self) -> Sightings:
        """The same for what they give."""
        return self._sightings(largest_layout(self._scene.camera.shape), PENDING)

    def conduct(self, stages: Stages) -> Sightings:
        """Store the rig, the floor and the arena in the result, and follow the animal."""
        self._describe(stages)
        finding = FindJob(self._scene.source, self.survey().layout)
        store = stages.scratch(FollowJob(finding, stages.scratch(finding).pieces))
        sightings = self._sightings(finding.layout, store)
        _warn_of_others(sightings, stages)
        return sightings

    def _sightings(self, layout: Layout, store: ResultStore) -> Sightings:
        sizes = layout.pixel_size, layout.side, layout.length, layout.area
        return Sightings(*sizes, self._scene.source.shape[0], store)

    def _describe(self, stages: Stages) -> None:
        scene, seen = self._scene, self.survey()
        camera, floor = seen.camera, seen.floor
        if isinstance(scene.floor, np.ndarray):
            floor = np.broadcast_to(scene.floor, camera.shape)
        if floor is not None:
            distance = round(float(np.nanmedian(floor[seen.arena])), 2)
            stages.summarise(floor_distance_mm=distance)
        if isinstance(camera, PinholeCamera):
            arguments: dict[str, Any] = {**vars(camera), "background": floor}
            camera = PinholeCamera(**arguments)
            axes = "matrix_row", "matrix_col"
            stages.store(Output.of("world_to_camera", axes, camera.world_to_camera))
            x, y, z = camera.world_to_camera[2, :3]
            tilt = round(float(np.degrees(np.arctan2(np.hypot(x, y), -z))), 1)
            stages.summarise(camera_tilt_degrees=tilt)
            if scene.assumed_camera:
                stages.summarise(camera=scene.assumed_camera)
                stages.say(
                    f"Taking the camera for a {scene.assumed_camera} (focal length {camera.fx:g} "
                    f"pixels), {distance:.0f} mm from the floor; give a camera if it is another."
                )
        stages.store(
            *scene_outputs(scene.rig, camera, replace(scene.plain, floor=floor)),
            Output.of("arena", ("row", "col"), seen.arena, long_name="where the animal is sought"),
        )
        if not seen.moves:
            stages.say("Nothing moves in the sampled frames, so the animal was told by its shape.")
        if seen.has_twin:
            stages.warn(
                "A second animal, or an object of its shape, sits in the arena, and neither moves; "
                "check in the plot that the right one was taken, or mask the other."
            )
        if seen.n_outside:
            stages.summarise(sampled_frames_with_motion_outside=seen.n_outside)
            stages.say(
                f"In {seen.n_outside} sampled frames something of the animal's size moves outside "
                "the arena, such as its reflection or a neighbour; it is left out."
            )


def _warn_of_others(sightings: Sightings, stages: Stages) -> None:
    n_shared, first = 0, sightings.n_frames
    for start in range(0, sightings.n_frames, _FRAMES_PER_READ):
        frames = slice(start, start + _FRAMES_PER_READ)
        shared = start + np.flatnonzero(sightings.store.read("n_animals", (frames,)) > 1)
        n_shared, first = n_shared + len(shared), int(shared.min(initial=first))
    fewest = max(_FEWEST_SHARED_FRAMES, min(_LEAST_SHARED * sightings.n_frames, _FRAMES_PER_PIECE))
    if n_shared >= min(fewest, sightings.n_frames):
        stages.warn(
            f"A second animal, or something of its size, is in the arena in {n_shared:,} frames, "
            f"first in frame {first}; one is followed, but not while they touch, so check in the "
            "movie that it is the same one afterwards."
        )


class FindJob(FrameMap):
    """Saves a window around every shape that may be the animal."""

    name = "find animals"
    takes_gpu_frames = True

    def __init__(self, source: Source, layout: Layout) -> None:
        most = most_frames_per_read(source)
        run = step_length(source, min(most, _FRAMES_PER_CHUNK))
        super().__init__(source, step_frames=run * max(1, min(most, _FRAMES_PER_PIECE) // run))
        self.layout = layout

    def parameters(self) -> dict[str, Any]:
        """What the client made of the frames that it read."""
        return {"layout": digest(*(np.asarray(part, np.float64) for part in self.layout))}

    def cpu_seconds(self) -> float:
        return super().cpu_seconds() + self.source.shape[0] * _SECONDS_PER_FRAME

    def batch_steps(self, parts: range, backend: Backend) -> int:
        """On a GPU, enough to hide the host's two waits."""
        return max(1, _FRAMES_PER_GPU_BATCH // self.step_frames) if backend == "gpu" else 1

    def memory(self, parts: range, setting: Setting) -> Memory:
        """Frames of an unusual type are converted to float32."""
        n_frames = self.batch_frames(setting)
        windows = _COPIES_OF_WINDOWS * windows_bytes(self.layout, n_frames)
        frames = 4 * n_frames * self.frame_bytes(parts) // self.source.dtype.itemsize
        host = {
            **self.reading_memory(parts, setting),
            "converted frames": frames,
            "searching": searching_bytes(self.layout, setting.threads),
            "windows": windows,
        }
        if setting.backend == "cpu":
            return Memory(host)
        searching = searching_bytes(self.layout, n_frames)
        return Memory(host, {"frames": frames, "searching": searching, "windows": windows})

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        def find(steps: range, frames: Any) -> None:
            index, candidates = find_candidates(
                self.layout, frames, device=context.backend, threads=context.threads
            )
            columns = {"frame": index + np.int64(steps.start * self.step_frames)}
            columns |= candidates._asdict()
            for step in steps:
                bounds = np.array([step, step + 1]) * self.step_frames
                rows = slice(*np.searchsorted(columns["frame"], bounds))
                context.result.pieces.save(str(step), {k: v[rows] for k, v in columns.items()})

        return find


class FollowJob(MapJob):
    """Goes through the frames in order, and keeps the shape that continues the track."""

    name = "follow one animal"
    item = "chunks"
    sequential = True
    uses_gpu = False

    def __init__(self, finding: FindJob, pieces: Pieces) -> None:
        self.source, self.finding, self.pieces = finding.source, finding, pieces
        self.n_steps = ceil_div(self.source.shape[0], _FRAMES_PER_CHUNK)

    def parameters(self) -> dict[str, Any]:
        """The stage before decides everything."""
        return {}

    def cpu_seconds(self) -> float:
        return 0.0

    def frames(self, step: int) -> slice:
        """Those of one step."""
        start = step * _FRAMES_PER_CHUNK
        return slice(start, min(start + _FRAMES_PER_CHUNK, self.source.shape[0]))

    def outputs(self) -> Sequence[Output]:
        n_frames, side = self.source.shape[0], self.finding.layout.side
        column = partial(
            Output.per_frame, n_frames=n_frames, chunk_frames=min(_FRAMES_PER_CHUNK, n_frames)
        )
        window = {"window_row": side, "window_col": side}
        measures = "axis", "elongation", "area", "length", "width", "height"
        return [
            Output.per_frame("window", "f4", n_frames, min(_WINDOWS_PER_CHUNK, n_frames), window),
            *(column(name, "float64", axes={"xy": 2}) for name in ("offset", "centre")),
            *(column(name, "float64") for name in measures),
            column("found", "bool"),
            column("n_animals", "uint8"),
        ]

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        frames = self.frames(step)
        return self.source.frame_stamps(frames.start, frames.stop)

    def memory(self, parts: range, setting: Setting) -> Memory:
        """The pieces over a chunk, and the windows that are kept of them."""
        n_frames = min(_FRAMES_PER_CHUNK + 2 * self.finding.step_frames, self.source.shape[0])
        copies = max(_COPIES_OF_WINDOWS, COPIES_IN_CODECS)
        return Memory({"windows": copies * windows_bytes(self.finding.layout, n_frames)})

    def start(self, parts: range, context: Context) -> "_Following":
        """Carry on from a checkpoint if there is one."""
        return _Following(self, context)

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        """The accumulator, without its snapshots."""
        return self.start(parts, context).add


class _Following:
    def __init__(self, job: FollowJob, context: Context) -> None:
        self._job, self._result = job, context.result
        state = context.saved[0]["state"] if context.saved else None
        self._follower = Follower(job.finding.layout, state)

    def add(self, steps: range, batch: None) -> None:
        for frames in map(self._job.frames, steps):
            index, candidates = self._candidates(frames)
            kept = followed(self._follower, frames.stop - frames.start, index, candidates)
            for name, values in kept._asdict().items():
                self._result.write(name, (frames,), values, copy=False)

    def snapshot(self) -> list[Arrays]:
        return [{"state": self._follower.state()}]

    def _candidates(self, frames: slice) -> tuple[Any, Sighted]:
        """With their frames counted from the first of `frames`, so some may lie outside."""
        pieces = [self._job.pieces.load(str(n)) for n in self._job.finding.steps_over(frames)]
        columns = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
        return columns.pop("frame") - frames.start, Sighted(**columns)
