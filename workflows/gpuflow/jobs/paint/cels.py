"""The job that draws the cels."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.result import ResultStore
from gpuflow.io.source import Stamp
from gpuflow.jobs.paint.reading import Habits
from gpuflow.jobs.paint.routes import RoutedTask
from gpuflow.jobs.paint.stages import Options, Pictures, Stage, Work
from gpuflow.runtime import Context, Output
from gpukernels.paint import Schedule, Style, Verdict, memory_to_render, render
from gpukernels.paint.cel import Cel, render_key
from gpukernels.paint.ink import Ink
from gpukernels.paint.paper import find_ink


class CelsJob(Stage):
    """Draws each cel and its two layers. Keys are copied."""

    name = "paint"
    uses_gpu = False

    def __init__(
        self,
        pictures: Pictures,
        options: Options,
        habits: Sequence[Habits],
        regions: ResultStore,
        colours: ResultStore,
        plans: Sequence[Schedule],
    ) -> None:
        super().__init__(pictures, options)
        self._habits, self._regions, self._colours, self._plans = habits, regions, colours, plans

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        return self.source.frame_stamps(step)

    def outputs(self) -> Sequence[Output]:
        _, rows, cols, _ = self.source.shape
        return [
            self.image("painted", "uint8", rgba=True),
            self.image("paint", "uint8", rgba=True, long_name="paint alone, also under the lines"),
            self.image("lines", "uint8", rgba=True, long_name="the finished lines alone"),
            self.image("doubtful", "bool", long_name="pixels of the regions that need a look"),
            Output.coordinate("row", np.arange(rows), units="pixel"),
            Output.coordinate("col", np.arange(cols), units="pixel"),
            Output.coordinate("rgba", np.array(list("rgba"))),
        ]

    def step_memory(self) -> dict[str, int]:
        return self.picture_memory() | memory_to_render(self.n_pixels)

    def work(self, context: Context) -> Work:
        pictures = self.pictures
        keys = pictures.by_frame(pictures.keys)
        cut_of = {frame: cut for cut, frames in enumerate(pictures.cuts()) for frame in frames}

        def paint(frame: int, task: RoutedTask) -> dict[str, NDArray[Any]]:
            cut = cut_of[frame]
            habits, plan = self._habits[cut], self._plans[cut]
            key = pictures.read_painted(keys[frame]) if frame in habits.keys else None
            if frame not in plan.models:
                drawing = self.source.items[frame].read()
                nothing = np.zeros_like(drawing)
                paper = self._style(cut, frame).paper + nothing if plan.keys else drawing
                cel = Cel(paper if key is None else key, nothing, nothing)
                return cel._asdict() | {"doubtful": np.zeros(drawing.shape[:2], bool)}
            verdict = Verdict(**self._colours.pieces.load(f"verdict-{plan.models[frame]}"))
            sheet = self.stored_sheet(self._regions, frame, task.session)
            ink = Ink.from_sparse(self._regions.pieces.load(f"ink-{frame}"))
            in_doubt = verdict.confidences < self.options.confidence
            is_blank = in_doubt & self.options.strict
            cel = render(ink, sheet, verdict.colours, is_blank, self._style(cut, frame))
            cel = cel if key is None else render_key(key, ink, cel)
            return cel._asdict() | {"doubtful": in_doubt.take(sheet.territories) & ~sheet.lines}

        return paint

    def _style(self, cut: int, frame: int) -> Style:
        """With no key of its own, a cut keeps the paper of its drawings."""
        style = Style(**self._colours.pieces.load(f"style-{cut}"))
        if self._habits[cut].keys:
            return style
        is_on_white = find_ink(self.source.items[frame].read()).is_on_white
        return style._replace(paper=np.array([255, 255, 255, 255 * is_on_white], np.uint8))
