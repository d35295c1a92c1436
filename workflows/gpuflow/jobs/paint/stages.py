"""What the jobs of painting share: the pictures, the options, and a worker's threads."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from math import prod
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.result import ResultStore
from gpuflow.io.source import COPIES_IN_CODECS, Stamp
from gpuflow.jobs.paint.inputs import Drawing, Drawings
from gpuflow.jobs.paint.palette import Palette
from gpuflow.jobs.paint.routes import RoutedTask
from gpuflow.runtime import Context, MapJob, Memory, Output, Setting
from gpukernels.device import Backend
from gpukernels.device.threads import default_threads, for_each_span
from gpukernels.paint import Sheet, memory_on_gpu, read_ink
from gpukernels.paint.palettes import pose_of, snap
from gpukernels.regions import Session

IMAGE = ("frame", "row", "col")
#: Does one step on any thread, and returns its chunk of each output.
Work = Callable[[int, RoutedTask], Mapping[str, NDArray[Any]]]
# Threads wait for each other at the end of a batch.
_STEPS_PER_THREAD, _MOST_STEPS = 2, 32


@dataclass(frozen=True)
class Options:
    """See `paint_frames`."""

    strict: bool
    confidence: float
    gap: int
    threshold: float
    extend_lines: int


class Pictures(NamedTuple):
    """All that a run paints from.

    Drawings are known by their position, or *frame*. With a model sheet, each cut also has a
    *pose*: a key and its drawing that are made from the sheet, whose frames follow the others'.
    """

    drawings: Drawings
    keys: Drawings | None
    dabs: Drawings | None
    model_sheet: Drawings | None
    palette: Palette

    def by_frame(self, painted: Drawings | None) -> dict[int, Drawing]:
        """The keys or the dabs."""
        frames = {item.place: frame for frame, item in enumerate(self.drawings.items)}
        return {frames[item.place]: item for item in painted.items} if painted else {}

    def cuts(self) -> list[list[int]]:
        """The frames of each cut, after that of any pose."""
        cuts = [list(frames) for frames in self.drawings.cuts().values()]
        first = self.drawings.shape[0]
        return [[first + n, *cut] for n, cut in enumerate(cuts)] if self.model_sheet else cuts

    def is_pose(self, frame: int) -> bool:
        """Whether this frame is none of the drawings."""
        return frame >= self.drawings.shape[0]

    def read(self, frame: int, painted: Drawing | None) -> tuple[NDArray[np.uint8], Any]:
        """A drawing, and its `painted` form or None. A pose brings its own."""
        if self.model_sheet and self.is_pose(frame):
            first = list(self.drawings.cuts().values())[frame - self.drawings.shape[0]][0]
            sheet = self.model_sheet.items[0]
            try:
                drawing, picture = pose_of(
                    sheet.read(), read_ink(self.drawings.items[first].read())
                )
            except ValueError as error:
                raise InputError(
                    f"{sheet} is no model sheet: {error}; give one with a pose in flat colours."
                ) from error
            return drawing, self._snapped(picture)
        return self.drawings.items[frame].read(), painted and self.read_painted(painted)

    def read_painted(self, painted: Drawing) -> NDArray[np.uint8]:
        """A key or dabs, held to any palette."""
        return self._snapped(painted.read())

    def _snapped(self, picture: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return snap(picture, self.palette.colours) if self.palette.names else picture


class Stage(MapJob):
    """Its steps are spread over a worker's threads, so a host with a GPU uses its cores too."""

    item = "drawings"

    def __init__(self, pictures: Pictures, options: Options) -> None:
        # The runtime looks for sources among a job's attributes, to bring them to the workers.
        self.source: Drawings = pictures.drawings
        self.keys, self.dabs, self.model_sheet, self.palette = pictures[1:]
        self.options, self.n_steps = options, self.source.shape[0]
        self.n_pixels = prod(self.source.shape[1:3])

    @property
    def pictures(self) -> Pictures:
        """As this process can read them."""
        return Pictures(self.source, self.keys, self.dabs, self.model_sheet, self.palette)

    @abstractmethod
    def work(self, context: Context) -> Work:
        """What is done for each step."""

    @abstractmethod
    def step_memory(self) -> dict[str, int]:
        """What one step holds on the host while it runs."""

    def parameters(self) -> dict[str, Any]:
        return asdict(self.options)

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        return ()

    def batch_steps(self, parts: range, backend: Backend) -> int:
        return min(_STEPS_PER_THREAD * default_threads(), _MOST_STEPS)

    def memory(self, parts: range, setting: Setting) -> Memory:
        at_once = min(setting.threads, setting.batch_steps)
        chunks = sum(
            prod(each.chunks) * np.dtype(each.dtype).itemsize
            for each in self.outputs()
            if each.values is None
        )
        host = {purpose: at_once * size for purpose, size in self.step_memory().items()}
        host["outputs"] = (setting.batch_steps + COPIES_IN_CODECS) * chunks
        gpu = memory_on_gpu(self.n_pixels) if setting.backend == "gpu" and self.uses_gpu else {}
        return Memory(host, {purpose: at_once * size for purpose, size in gpu.items()})

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        work, chunks = self.work(context), {each.name: each.chunks for each in self.outputs()}
        at_once = min(context.threads, context.batch_steps)
        idle: SimpleQueue[RoutedTask] = SimpleQueue()
        for _ in range(at_once):
            idle.put(RoutedTask(context, context.threads // at_once, may_use_gpu=self.uses_gpu))

        def take(steps: range, batch: None) -> None:
            done: dict[int, Mapping[str, NDArray[Any]]] = {}

            def run(start: int, stop: int) -> None:
                task = idle.get()
                try:
                    done.update((step, work(step, task)) for step in steps[start:stop])
                finally:
                    idle.put(task)

            for_each_span(run, len(steps), 1, at_once)
            for step in steps:
                for name, values in done.pop(step).items():
                    context.result.write(
                        name,
                        (slice(step, step + 1),),
                        _padded(values, chunks[name][1:])[None],
                        copy=False,
                    )

        return take

    def image(self, name: str, dtype: str, *, rgba: bool = False, **attrs: Any) -> Output:
        """An array with a picture for each drawing."""
        shape = self.source.shape if rgba else self.source.shape[:3]
        dims = (*IMAGE, "rgba")[: len(shape)]
        return Output(name, dims, shape, dtype, (1, *shape[1:]), attrs, shuffled=False)

    def picture_memory(self) -> dict[str, int]:
        """A drawing and its key, as they are decoded."""
        return {"pictures": (2 + COPIES_IN_CODECS) * prod(self.source.chunks)}

    def stored_sheet(self, regions: ResultStore, frame: int, session: Session) -> Sheet:
        """As the stage that finds regions has left it."""
        if self.pictures.is_pose(frame):
            territories, kinds = regions.pieces.load(f"pose-{frame}").values()
        else:
            territories, kinds = read_regions(regions, frame, self.source.items[frame].shape)
        return Sheet(territories, kinds, session)


def read_regions(
    store: ResultStore, frame: int, shape: tuple[int, ...]
) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """A drawing's territories and kinds."""
    place = (slice(frame, frame + 1), *map(slice, shape))
    return store.read("regions", place)[0].astype(np.int32), store.read("line_kinds", place)[0]


def _padded(values: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    room = [(0, wanted - size) for wanted, size in zip(shape, values.shape, strict=True)]
    return values if values.shape == shape else np.pad(values, room)
