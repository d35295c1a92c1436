"""The jobs that read the pictures: first each cut's pens, and then each drawing's regions."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.pieces import Pieces
from gpuflow.io.result import ResultStore
from gpuflow.io.source import Stamp
from gpuflow.jobs.paint.corrections import Point
from gpuflow.jobs.paint.earlier import Earlier, lines_digest
from gpuflow.jobs.paint.routes import RoutedTask
from gpuflow.jobs.paint.stages import Options, Pictures, Stage, Work
from gpuflow.runtime import Context, Output
from gpukernels.paint import (
    Sheet,
    cut_into_regions,
    extend_lines,
    memory_to_read,
    read_ink,
    read_key,
)
from gpukernels.paint.dabs import painted_share, read_dabs
from gpukernels.paint.handover import FREE
from gpukernels.paint.ink import Pens
from gpukernels.paint.pens import learn_pens

#: A key is unfinished if it is painted less fully than this, beside the fullest of its cut.
UNFINISHED = 0.5


class Habits(NamedTuple):
    """What a cut's keys show before any region is known.

    Attributes
    ----------
    fullness
        For each key's frame, how fully it is painted beside the fullest.
    """

    pens: Pens
    fullness: dict[int, float]

    @classmethod
    def load(cls, pieces: Pieces, cut: int) -> Self:
        """From those of `PensJob`."""
        arrays = pieces.load(f"pens-{cut}")
        fullness = zip(arrays.pop("frames").tolist(), arrays.pop("fullness").tolist(), strict=True)
        return cls(Pens(**arrays), dict(fullness))

    @property
    def keys(self) -> list[int]:
        """The frames of those that are finished."""
        return [frame for frame, share in self.fullness.items() if share >= UNFINISHED]


class PensJob(Stage):
    """Saves the `Habits` of each cut."""

    name = "pens"
    item = "cuts"
    uses_gpu = False

    def __init__(self, pictures: Pictures, options: Options) -> None:
        super().__init__(pictures, options)
        self.n_steps = len(pictures.cuts())

    def step_memory(self) -> dict[str, int]:
        return self.picture_memory() | memory_to_read(self.n_pixels)

    def work(self, context: Context) -> Work:
        pictures = self.pictures
        keys, cuts = pictures.by_frame(pictures.keys), pictures.cuts()

        def learn(cut: int, task: RoutedTask) -> dict[str, NDArray[Any]]:
            frames = np.array([frame for frame in cuts[cut] if frame in keys], np.int64)
            fullness = np.ones(len(frames))
            if len(frames) + bool(pictures.model_sheet) > 1:
                shares = [
                    painted_share(*pictures.read(n, keys.get(n)))
                    for n in cuts[cut]
                    if n in keys or pictures.is_pose(n)
                ]
                if (fullest := np.fmax.reduce(shares)) > 0:
                    fullness = np.nan_to_num(shares / fullest, nan=1)[len(shares) - len(frames) :]
            pens = learn_pens(pictures.read(n, keys[n]) for n in frames[fullness >= UNFINISHED])
            context.result.pieces.save(
                f"pens-{cut}", {"frames": frames, "fullness": fullness, **pens._asdict()}
            )
            return {}

        return learn


class Facts(NamedTuple):
    """What is known of a drawing once it is cut into regions.

    Attributes
    ----------
    insides
        (regions, 2): the x and y of a pixel of each.
    corrections
        For each region a packed colour, or `FREE`.
    clashes
        The x and y of points whose region an earlier one gave another colour.
    """

    digest: int
    is_blank: bool
    is_reused: bool
    areas: NDArray[np.int64]
    boxes: NDArray[np.int64]
    insides: NDArray[np.int64]
    corrections: NDArray[np.int64]
    clashes: NDArray[np.int64]

    @classmethod
    def load(cls, pieces: Pieces, frame: int) -> Self:
        """From those of `RegionsJob`."""
        arrays: dict[str, Any] = pieces.load(f"facts-{frame}")
        return cls(**{name: each if each.ndim else each.item() for name, each in arrays.items()})


class RegionsJob(Stage):
    """Cuts each drawing into regions, and reads its key and its corrections.

    It saves the pieces ``facts-FRAME``, ``graph-FRAME``, ``ink-FRAME``, ``key-FRAME`` and
    ``pose-FRAME``.
    """

    name = "regions"

    def __init__(
        self,
        pictures: Pictures,
        options: Options,
        habits: Sequence[Habits],
        points: Sequence[Point],
        earlier: Earlier,
    ) -> None:
        super().__init__(pictures, options)
        self._points, self._earlier = points, earlier
        self._habits = {
            n: own for own, cut in zip(habits, pictures.cuts(), strict=True) for n in cut
        }
        self.n_steps = len(self._habits)

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        return () if self.pictures.is_pose(step) else self.source.frame_stamps(step)

    def outputs(self) -> Sequence[Output]:
        return [
            self.image(
                "regions", "uint16", long_name="region of each pixel, or the nearest to a line"
            ),
            self.image("line_kinds", "uint8", long_name="0 paper, 1 main line, 2 to 7 trace lines"),
        ]

    def units_behind(self, output: Output, chunk: Any) -> Any:
        """Poses add steps, but no chunks."""
        return (
            super().units_behind(output, chunk)._replace(steps=range(chunk[0].start, chunk[0].stop))
        )

    def step_memory(self) -> dict[str, int]:
        return self.picture_memory() | memory_to_read(self.n_pixels)

    def work(self, context: Context) -> Work:
        pictures, options, pieces = self.pictures, self.options, context.result.pieces
        keys, dabs = pictures.by_frame(pictures.keys), pictures.by_frame(pictures.dabs)

        def find(frame: int, task: RoutedTask) -> Mapping[str, NDArray[Any]]:
            habits, is_pose = self._habits[frame], pictures.is_pose(frame)
            drawing, picture = pictures.read(frame, keys.get(frame))
            ink = read_ink(drawing, options.threshold, habits.pens)
            kinds, is_blank = ink.kinds.copy(), not ink.kinds.any()
            if options.extend_lines and not is_pose:
                extend_lines(kinds, options.extend_lines)
            digest = lines_digest(kinds, options.gap)
            kept = self._earlier.regions(digest, kinds.shape)
            if kept:
                sheet = Sheet(*kept, task.session)
            else:
                sheet = cut_into_regions(kinds, options.gap, task.session)

            marked = [pictures.read_painted(dabs[frame])] if frame in dabs else []
            if is_pose or frame in habits.keys:
                pieces.save(f"key-{frame}", read_key(picture, sheet, task.session, ink)._asdict())
            elif picture is not None:
                marked.insert(0, picture)
            corrected = self._corrected(
                frame, sheet, [read_dabs(m, drawing, sheet) for m in marked]
            )
            graph = sheet.graph
            facts = Facts(
                digest, is_blank, bool(kept), graph.areas, graph.boxes, _insides(sheet), *corrected
            )
            pieces.save(f"facts-{frame}", {k: np.asarray(v) for k, v in facts._asdict().items()})
            pieces.save(f"graph-{frame}", graph._asdict())
            task.book(frame)
            if is_pose:
                pieces.save(f"pose-{frame}", {"regions": sheet.territories, "kinds": sheet.kinds})
                return {}
            pieces.save(f"ink-{frame}", ink.sparse())
            return {"regions": sheet.territories.astype(np.uint16), "line_kinds": sheet.kinds}

        return find

    def _corrected(
        self, frame: int, sheet: Sheet, dabbed: Sequence[NDArray[np.int64]]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        colours, clashes = np.full(sheet.count, FREE, np.int64), []
        for each in dabbed:
            colours = np.where(each == FREE, colours, each)
        for _, x, y, colour in (point for point in self._points if point.frame == frame):
            region = sheet.territories[y, x]
            if colours[region] not in (FREE, colour):
                clashes.append((x, y))
            colours[region] = colour
        return colours, np.array(clashes, np.int64).reshape(-1, 2)


def load_facts(regions: ResultStore, pictures: Pictures) -> dict[int, Facts]:
    """Those of every frame."""
    return {n: Facts.load(regions.pieces, n) for cut in pictures.cuts() for n in cut}


def _insides(sheet: Sheet) -> NDArray[np.int64]:
    """The middle of a run that is long, and far from the region's top and bottom."""
    insides = np.empty((sheet.count, 2), np.int64)
    for inside, runs in zip(insides, sheet.runs, strict=True):
        y, start, stop = runs.T
        best = np.minimum(stop - start, 2 * np.minimum(y - y[0], y[-1] - y) + 1).argmax()
        inside[:] = (start[best] + stop[best] - 1) // 2, y[best]
    return insides
