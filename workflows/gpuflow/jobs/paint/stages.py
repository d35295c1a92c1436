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
from gpuflow.io.source import Stamp
from gpuflow.jobs.paint.inputs import Drawings
from gpuflow.jobs.paint.routes import RoutedTask
from gpuflow.runtime import Context, MapJob, Memory, Output, Setting
from gpukernels.device import Device
from gpukernels.paint.cel import render
from gpukernels.paint.closing import extend_lines, find_territories
from gpukernels.paint.handover import Verdict, hand_over
from gpukernels.paint.ink import read_ink
from gpukernels.paint.keys import Key, common_palette, read_key
from gpukernels.paint.motion import limit_threads
from gpukernels.paint.pairing import N_CANDIDATES, Candidates, pair_up
from gpukernels.paint.scheduling import Schedule
from gpukernels.paint.sheet import Graph, Sheet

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
        self.options, self.n_steps = options, drawings.shape[0]
        self._pixels = prod(drawings.shape[1:3])

    def parameters(self) -> dict[str, Any]:
        return asdict(self.options)

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        return ()

    def outputs(self) -> Sequence[Output]:
        return []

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
        return {"masks, labels and guides": 40 * self._pixels} if setting.backend == "gpu" else {}


class _ReadingStage(_Stage):
    """Has a step for each drawing, and reads it and its key."""

    def __init__(self, drawings: Drawings, keys: Drawings, options: Options) -> None:
        super().__init__(drawings, options)
        self.keys = keys
        frames = {(item.cut, item.number): frame for frame, item in enumerate(drawings.items)}
        self.key_of = {frames[key.cut, key.number]: n for n, key in enumerate(keys.items)}

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        return self.source.frame_stamps(step)


class RegionsJob(_ReadingStage):
    """Cuts each drawing into regions, and reads its key if it has one."""

    name = "regions"

    def __init__(
        self, drawings: Drawings, keys: Drawings, options: Options, device: Device
    ) -> None:
        super().__init__(drawings, keys, options)
        self._device = device

    def outputs(self) -> Sequence[Output]:
        """The sheets."""
        return [self._image("territories", "int32"), self._image("kinds", "uint8")]

    def memory(self, parts: range, setting: Setting) -> Memory:
        """A noisy key is the most: it has a run for every pixel."""
        return Memory({"a drawing and its key": 140 * self._pixels}, self._gpu_memory(setting))

    def mapper(self, parts: range, context: Context) -> Mapper:
        """Saves the pieces ``facts-FRAME``, ``graph-FRAME`` and ``key-FRAME``."""
        task, pieces = RoutedTask(self._device, context), context.result.pieces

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
        device: Device,
        regions: ResultStore,
        pairs: Mapping[int, Sequence[int]],
        most_regions: int,
    ) -> None:
        super().__init__(drawings, options)
        self._device, self._regions, self._most_regions = device, regions, most_regions
        self._pairs, self.n_steps = list(pairs.items()), len(pairs)

    def memory(self, parts: range, setting: Setting) -> Memory:
        """A few sheets, the flows, and tables of all pairs of regions."""
        host = {
            "sheets": (12 * _SHEETS_KEPT + 30) * self._pixels,
            "optical flow": 48 << 20,
            "pairs of regions": 300 * self._most_regions**2,
        }
        return Memory(host, self._gpu_memory(setting))

    def mapper(self, parts: range, context: Context) -> Mapper:
        """Saves the pieces ``TARGET-GUIDE``."""
        task = RoutedTask(self._device, context)
        limit_threads(context.threads)
        sheet_of = lru_cache(_SHEETS_KEPT)(lambda frame: self._sheet(self._regions, frame))

        def follow(steps: range, batch: None) -> None:
            later, earlier_ones = self._pairs[steps.start]
            for earlier in earlier_ones:
                with task.session.stage():
                    both = pair_up(sheet_of(later), sheet_of(earlier), task.session)
                for name, found in zip(
                    (f"{later}-{earlier}", f"{earlier}-{later}"), both, strict=True
                ):
                    context.result.pieces.save(name, found._asdict())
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
        most_regions_and_colours: tuple[int, int],
    ) -> None:
        super().__init__(drawings, options)
        self._regions, self._motion, self._plans = regions, motion, plans
        self.n_steps, self._most = len(plans), most_regions_and_colours

    def memory(self, parts: range, setting: Setting) -> Memory:
        """The beliefs of a whole cut, and the matches of one drawing."""
        regions, colours = self._most
        drawings = max(len(plan.models) for plan in self._plans)
        beliefs = 8 * drawings * regions * (colours + 8 * N_CANDIDATES + 100)
        return Memory({"beliefs": beliefs, "matches": regions * (100_000 + 1000 * colours)})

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
            keys = [Key(**found.load(f"key-{frame}")) for frame in plan.keys]
            palette, entries = common_palette(keys, [graphs[frame].areas for frame in plan.keys])
            key_colours = dict(zip(plan.keys, entries, strict=True))
            verdicts = hand_over(plan, graphs, key_colours, len(palette), candidates)
            for (frame, colours), key in zip(key_colours.items(), keys, strict=True):
                verdicts[frame] = Verdict(colours, np.ones(len(colours)), np.zeros_like(colours))
                key.traces[:, 1:3] = palette[colours][key.traces[:, 1:3]]
            for frame, verdict in verdicts.items():
                saved = verdict._replace(colours=palette[verdict.colours])
                pieces.save(f"verdict-{frame}", saved._asdict())
            traces = np.vstack([key.traces for key in keys])
            pieces.save(f"style-{steps.start}", {"paper": keys[0].paper, "traces": traces})

        return choose


class CelsJob(_ReadingStage):
    """Draws each cel."""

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
        """The cels, and where they are in doubt."""
        shape, (_, rows, cols) = self.source.shape, self.source.shape[:3]
        return [
            Output("painted", (*_IMAGE, "rgba"), shape, "uint8", self.source.chunks),
            self._image("doubtful", "bool", long_name="pixels of the regions that need a look"),
            Output.coordinate("row", np.arange(rows), units="pixel"),
            Output.coordinate("col", np.arange(cols), units="pixel"),
            Output.coordinate("rgba", np.array(list("rgba"))),
        ]

    def memory(self, parts: range, setting: Setting) -> Memory:
        """A drawing, its sheet and its cel."""
        return Memory({"a cel": 80 * self._pixels})

    def mapper(self, parts: range, context: Context) -> Mapper:
        """Keys are copied."""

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
        style = self._colours.pieces.load(f"style-{cut}")
        if frame not in plan.models:
            return np.broadcast_to(style["paper"], (*drawing.shape, 4)), no_doubt
        verdict = Verdict(**self._colours.pieces.load(f"verdict-{plan.models[frame]}"))
        sheet = self._sheet(self._regions, frame)
        ink = read_ink(drawing.read(), self.options.threshold)
        in_doubt = verdict.confidences < self.options.confidence
        is_blank = in_doubt & self.options.strict
        cel = render(ink, sheet, verdict.colours, is_blank, style["paper"], style["traces"])
        return cel, in_doubt[sheet.territories] & ~sheet.lines
