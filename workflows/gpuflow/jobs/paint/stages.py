"""The four jobs of painting. Only the third is sequential, and it touches no pixels."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.result import ResultStore
from gpuflow.io.source import COPIES_IN_CODECS, Stamp
from gpuflow.jobs.paint.inputs import Drawings
from gpuflow.jobs.paint.routes import RoutedTask
from gpuflow.runtime import Context, MapJob, Memory, Output, Setting
from gpukernels.paint import (
    Candidates,
    Graph,
    Key,
    Schedule,
    Sheet,
    Style,
    Verdict,
    colour_cut,
    extend_lines,
    find_territories,
    limit_threads,
    memory_on_gpu,
    memory_to_colour,
    memory_to_pair,
    memory_to_read,
    memory_to_render,
    pair_up,
    read_ink,
    read_key,
    render,
)

Mapper = Callable[[range, Any], None]

_IMAGE = ("frame", "row", "col")
_SHEETS_KEPT = 4


@dataclass(frozen=True)
class Options:
    """See `paint_frames`."""

    strict: bool
    confidence: float
    gap: int
    threshold: float
    extend_lines: int


class _Stage(MapJob):
    item = "drawings"

    def __init__(self, drawings: Drawings, options: Options) -> None:
        self.source: Drawings = drawings
        self.options = options
        self.n_steps = drawings.shape[0]
        self._pixels = prod(drawings.shape[1:3])

    def parameters(self) -> dict[str, Any]:
        return asdict(self.options)

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        return ()

    def _image(self, name: str, dtype: str, **attrs: Any) -> Output:
        shape = self.source.shape[:3]
        return Output(name, _IMAGE, shape, dtype, (1, *shape[1:]), attrs)

    def _write(self, context: Context, name: str, frame: int, image: Any) -> None:
        room = [(0, n - size) for n, size in zip(self.source.shape[1:], image.shape, strict=False)]
        context.result.write(name, (slice(frame, frame + 1),), np.pad(image, room)[None])

    def _sheet(self, regions: ResultStore, frame: int) -> Sheet:
        place = (slice(frame, frame + 1), *map(slice, self.source.items[frame].shape))
        return Sheet(regions.read("territories", place)[0], regions.read("kinds", place)[0])

    def _gpu_memory(self, setting: Setting) -> dict[str, int]:
        return memory_on_gpu(self._pixels) if setting.backend == "gpu" else {}


class _ReadingStage(_Stage):
    """Has a step for each drawing, and reads it and its key."""

    def __init__(self, drawings: Drawings, keys: Drawings, options: Options) -> None:
        super().__init__(drawings, options)
        self.keys = keys
        frames = {(item.cut, item.number): frame for frame, item in enumerate(drawings.items)}
        self.key_of = {frames[key.cut, key.number]: n for n, key in enumerate(keys.items)}

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        return self.source.frame_stamps(step)

    def _picture_memory(self) -> dict[str, int]:
        read_and_padded = 2
        return {"pictures": (read_and_padded + COPIES_IN_CODECS) * prod(self.source.chunks)}


class RegionsJob(_ReadingStage):
    """Cuts each drawing into regions, and reads its key if it has one."""

    name = "regions"

    def outputs(self) -> Sequence[Output]:
        return [self._image("territories", "int32"), self._image("kinds", "uint8")]

    def memory(self, parts: range, setting: Setting) -> Memory:
        host = self._picture_memory() | memory_to_read(self._pixels)
        return Memory(host, self._gpu_memory(setting))

    def mapper(self, parts: range, context: Context) -> Mapper:
        """Saves the pieces ``facts-FRAME``, ``graph-FRAME`` and ``key-FRAME``."""
        task, pieces = RoutedTask(context), context.result.pieces

        def find(steps: range, batch: None) -> None:
            frame = steps.start
            kinds = read_ink(self.source.items[frame].read(), self.options.threshold).kinds
            facts = {"blank": not kinds.any(), "digest": hashlib.sha256(kinds.data).hexdigest()}
            if self.options.extend_lines:
                extend_lines(kinds, self.options.extend_lines)
            sheet = Sheet(find_territories(kinds, self.options.gap, task.session), kinds)
            self._write(context, "territories", frame, sheet.territories)
            self._write(context, "kinds", frame, sheet.kinds)
            facts["regions"] = sheet.count
            pieces.save(f"facts-{frame}", {name: np.array(fact) for name, fact in facts.items()})
            pieces.save(f"graph-{frame}", sheet.graph._asdict())
            if frame in self.key_of:
                key = read_key(self.keys.items[self.key_of[frame]].read(), sheet, task.session)
                pieces.save(f"key-{frame}", key._asdict())
            task.book(frame)

        return find


class MotionJob(_Stage):
    """Compares each drawing with some earlier ones."""

    name = "motion"

    def __init__(
        self,
        drawings: Drawings,
        options: Options,
        regions: ResultStore,
        pairs: Mapping[int, Sequence[int]],
        most_regions: int,
    ) -> None:
        super().__init__(drawings, options)
        self._regions, self._most_regions = regions, most_regions
        self._pairs = list(pairs.items())
        self.n_steps = len(pairs)

    def memory(self, parts: range, setting: Setting) -> Memory:
        host = memory_to_pair(self._pixels, self._most_regions, _SHEETS_KEPT)
        return Memory(host, self._gpu_memory(setting))

    def mapper(self, parts: range, context: Context) -> Mapper:
        """Saves the pieces ``TARGET-GUIDE``."""
        task, pieces = RoutedTask(context), context.result.pieces
        limit_threads(context.threads)
        sheet_of = lru_cache(_SHEETS_KEPT)(lambda frame: self._sheet(self._regions, frame))

        def follow(steps: range, batch: None) -> None:
            later, earlier_ones = self._pairs[steps.start]
            for earlier in earlier_ones:
                back, forth = pair_up(sheet_of(later), sheet_of(earlier), task.session)
                pieces.save(f"{later}-{earlier}", back._asdict())
                pieces.save(f"{earlier}-{later}", forth._asdict())
            task.book(steps.start)

        return follow


class ColoursJob(_Stage):
    """Hands the colours over, a cut to a step."""

    name = "colours"
    item = "cuts"
    uses_gpu = False

    def __init__(
        self,
        drawings: Drawings,
        options: Options,
        regions: ResultStore,
        motion: ResultStore,
        plans: Sequence[Schedule],
        most_regions: int,
        n_colours: int,
    ) -> None:
        super().__init__(drawings, options)
        self._regions, self._motion, self._plans = regions, motion, plans
        self._most_regions, self._n_colours = most_regions, n_colours
        self.n_steps = len(plans)

    def memory(self, parts: range, setting: Setting) -> Memory:
        n_drawings = max(len(plan.models) for plan in self._plans)
        return Memory(memory_to_colour(n_drawings, self._most_regions, self._n_colours))

    def mapper(self, parts: range, context: Context) -> Mapper:
        """Saves the pieces ``verdict-FRAME``, with packed colours, and ``style-CUT``."""
        found, pieces = self._regions.pieces, context.result.pieces

        def candidates(target: int, guide: int) -> Candidates:
            return Candidates(**self._motion.pieces.load(f"{target}-{guide}"))

        def choose(steps: range, batch: None) -> None:
            plan = self._plans[steps.start]
            if not plan.keys:
                return
            graphs = {n: Graph(**found.load(f"graph-{n}")) for n in (*plan.keys, *plan.order)}
            keys = {n: Key(**found.load(f"key-{n}")) for n in plan.keys}
            verdicts, style = colour_cut(plan, graphs, keys, candidates)
            for frame, verdict in verdicts.items():
                pieces.save(f"verdict-{frame}", verdict._asdict())
            pieces.save(f"style-{steps.start}", style._asdict())

        return choose


class CelsJob(_ReadingStage):
    """Draws each cel. Keys are copied."""

    name = "paint"
    uses_gpu = False

    def __init__(
        self,
        drawings: Drawings,
        keys: Drawings,
        options: Options,
        regions: ResultStore,
        colours: ResultStore,
        plans: Sequence[Schedule],
    ) -> None:
        super().__init__(drawings, keys, options)
        self._regions, self._colours = regions, colours
        cuts = zip(drawings.cuts().values(), plans, strict=True)
        self._plans = {n: (cut, plan) for cut, (frames, plan) in enumerate(cuts) for n in frames}

    def outputs(self) -> Sequence[Output]:
        _, rows, cols, _ = shape = self.source.shape
        return [
            Output("painted", (*_IMAGE, "rgba"), shape, "uint8", self.source.chunks),
            self._image("doubtful", "bool", long_name="pixels of the regions that need a look"),
            Output.coordinate("row", np.arange(rows), units="pixel"),
            Output.coordinate("col", np.arange(cols), units="pixel"),
            Output.coordinate("rgba", np.array(list("rgba"))),
        ]

    def memory(self, parts: range, setting: Setting) -> Memory:
        return Memory(self._picture_memory() | memory_to_render(self._pixels))

    def mapper(self, parts: range, context: Context) -> Mapper:
        def paint(steps: range, batch: None) -> None:
            cel, doubtful = self._cel(steps.start)
            self._write(context, "painted", steps.start, cel)
            self._write(context, "doubtful", steps.start, doubtful)

        return paint

    def _cel(self, frame: int) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
        drawing, (cut, plan) = self.source.items[frame], self._plans[frame]
        no_doubt = np.zeros(drawing.shape, bool)
        if frame in self.key_of:
            return self.keys.items[self.key_of[frame]].read(), no_doubt
        if not plan.keys:
            return drawing.read(), no_doubt
        style = Style(**self._colours.pieces.load(f"style-{cut}"))
        if frame not in plan.models:
            return np.broadcast_to(style.paper, (*drawing.shape, 4)), no_doubt
        verdict = Verdict(**self._colours.pieces.load(f"verdict-{plan.models[frame]}"))
        sheet = self._sheet(self._regions, frame)
        ink = read_ink(drawing.read(), self.options.threshold)
        in_doubt = verdict.confidences < self.options.confidence
        is_blank = in_doubt & self.options.strict
        cel = render(ink, sheet, verdict.colours, is_blank, style)
        return cel, in_doubt[sheet.territories] & ~sheet.lines
