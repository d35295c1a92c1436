"""Painting the drawings of a cut in the colours of its keys."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from math import prod
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.lazy_files import files_behind
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import SourceLike
from gpuflow.io.source import Source
from gpuflow.jobs._digest import digest
from gpuflow.jobs._reading import JobOptions, opened
from gpuflow.jobs.paint.cels import CelsJob
from gpuflow.jobs.paint.corrections import CorrectionsLike, Point, open_corrections
from gpuflow.jobs.paint.earlier import METHOD, Earlier
from gpuflow.jobs.paint.handing import ColoursJob, MotionJob, pairs_of
from gpuflow.jobs.paint.inputs import Drawings, KeysLike, open_drawings, open_painted, open_sheet
from gpuflow.jobs.paint.palette import Palette, read_palette
from gpuflow.jobs.paint.reading import Facts, Habits, PensJob, RegionsJob, load_facts
from gpuflow.jobs.paint.remarks import remark_on_doubts, warn_of_drawings, warn_of_keys
from gpuflow.jobs.paint.results import Doubts, doubt_outputs, drawing_outputs, palette_outputs
from gpuflow.jobs.paint.routes import report_routes
from gpuflow.jobs.paint.stages import Options, Pictures
from gpuflow.runtime import PENDING, Job, Plan, Stages, Workflow, run
from gpukernels._checks import real_number, whole_number
from gpukernels.paint import Doubt as Doubt
from gpukernels.paint import Key, Schedule, Verdict, schedule
from gpukernels.paint.handover import FREE
from gpukernels.paint.ink import NO_PENS

if TYPE_CHECKING:
    import xarray as xr

_WIDEST_GAP = 50
_MOST_PIXELS = 1 << 28


def paint_frames(
    source: SourceLike,
    out: PathLike,
    *,
    keys: KeysLike | None = None,
    corrections: CorrectionsLike | None = None,
    palette: PathLike | None = None,
    model_sheet: "PathLike | NDArray[Any] | None" = None,
    strict: bool = False,
    confidence: float = 0.95,
    gap: int = 2,
    threshold: float = 0.0,
    extend_lines: int = 0,
    **options: Unpack[JobOptions],
) -> "xr.Dataset | Plan":
    """Fill line drawings in the colours of one or more painted keys.

    Parameters
    ----------
    source
        The drawings: a folder, glob or list of numbered pictures such as ``A0001.png``; a folder
        with one such folder for each cut; or a stack, whose frames are numbered from 1.
    out
        Where the result goes.
    keys
        Painted pictures, each with the number of its drawing in its name: a file, list, folder
        or glob. Or ``{number: picture}``, with paths or arrays.
    corrections
        Colours for single regions, which then spread as a key's do: rows of (drawing, x, y,
        colour), tables of such rows, or pictures with dabs of paint, given as keys are. With
        ``overwrite=True``, the regions and the motion that `out` holds are used again.
    palette
        A table of names and colours, a GIMP palette or a model sheet. Keys are held to its
        colours, and doubts and corrections use its names.
    model_sheet
        A picture with a painted pose. It guides every cut, so that none needs a key.
    strict
        Leave doubtful regions blank, rather than paint the best guess.
    confidence
        A region is doubtful if its colour is less probable than this.
    gap
        Gaps in the lines of up to twice this many pixels count as closed.
    threshold
        A pixel bounds regions if ink covers more than this share of it. By default, any that
        can be seen.
    extend_lines
        Lines that stop within this many pixels of the border count as reaching it.
    options
        See `RunOptions`, and `open_frames` for ``channel`` and headerless binary.

    Returns
    -------
    xarray.Dataset
        ``painted`` (frame, row, col, rgba) with the drawings' numbers as ``frame``, its layers
        ``paint`` and ``lines``, the mask ``doubtful``, and a table along ``doubt`` of what needs a
        look, with the most important first. With ``dry_run=True``, the `Plan`.
    """
    channel = options.pop("channel", None)  # Numbered pictures are opened one by one.
    source, running = opened(source, options)
    with as_input_errors():
        chosen = Options(
            bool(strict),
            real_number("confidence", confidence, 0, 1),
            whole_number("gap", gap, 0, _WIDEST_GAP),
            real_number("threshold", threshold, 0, 0.999),
            whole_number("extend_lines", extend_lines, 0, _MOST_PIXELS),
        )
    drawings = open_drawings(source, channel)
    if prod(drawings.shape[1:3]) > _MOST_PIXELS:
        raise InputError(f"A drawing may have {_MOST_PIXELS:,} pixels; scale these down.")
    named = Palette() if palette is None else read_palette(palette)
    fixes = open_corrections(corrections, drawings, named)
    pictures = Pictures(
        drawings=drawings,
        keys=None if keys is None else open_painted(keys, drawings),
        dabs=fixes.dabs,
        model_sheet=None if model_sheet is None else open_sheet(model_sheet),
        palette=named,
    )
    _require_guides(pictures)
    earlier = Earlier.at(out) if running.get("overwrite") else Earlier()
    workflow = PaintWorkflow(pictures, chosen, fixes.points, earlier)
    workflow.other_files = files_behind(palette, *fixes.tables)
    return run(workflow, out, **running)


class PaintWorkflow(Workflow):
    """Pens and colours are mapped over cuts, regions and cels over drawings, motion over pairs."""

    name = "paint"

    def __init__(
        self, pictures: Pictures, options: Options, points: Sequence[Point], earlier: Earlier
    ) -> None:
        self.source: Drawings = pictures.drawings
        self._pictures, self._options = pictures, options
        self._points, self._earlier = points, earlier

    def parameters(self) -> dict[str, Any]:
        parameters = {"method": METHOD, **asdict(self._options)}
        if self._points:
            parameters["corrections"] = digest(np.array(self._points))
        if self._pictures.palette.names:
            parameters["palette"] = digest(*self._pictures.palette)
        return parameters

    def other_sources(self) -> Mapping[str, Source]:
        named = {n: getattr(self._pictures, n) for n in ("keys", "dabs", "model_sheet")}
        return {name: source for name, source in named.items() if source is not None}

    def cpu_seconds(self) -> float:
        """The optical flow takes the same time at any size."""
        seconds = self.source.shape[0] * (0.2 + prod(self.source.shape[1:3]) / 6e6)
        return seconds / 4 if self._earlier.pairs else seconds

    def outline(self, fits: Callable[[Job], bool]) -> list[Job]:
        """As if no drawing were blank or a repeat."""
        pictures, given = self._pictures, (self._pictures, self._options)
        keys, cuts = pictures.by_frame(pictures.keys), pictures.cuts()
        habits = [Habits(NO_PENS, {n: 1 for n in cut if n in keys}) for cut in cuts]
        plans = [
            self._plan({n: str(n) for n in cut}, own) for cut, own in zip(cuts, habits, strict=True)
        ]
        digests = {frame: 0 for cut in cuts for frame in cut}
        return [
            PensJob(*given),
            RegionsJob(*given, habits, self._points, self._earlier),
            MotionJob(*given, PENDING, pairs_of(plans), digests, 1, self._earlier),
            ColoursJob(*given, PENDING, PENDING, plans, {}, (1, 1)),
            CelsJob(*given, habits, PENDING, PENDING, plans),
        ]

    def conduct(self, stages: Stages) -> None:
        pictures, given = self._pictures, (self._pictures, self._options)
        cuts, learnt = pictures.cuts(), stages.scratch(PensJob(*given))
        habits = [Habits.load(learnt.pieces, cut) for cut in range(len(cuts))]
        regions = stages.compute(RegionsJob(*given, habits, self._points, self._earlier))
        facts = load_facts(regions, pictures)
        plans = [
            self._plan({n: str(facts[n].digest) for n in cut if not facts[n].is_blank}, own)
            for cut, own in zip(cuts, habits, strict=True)
        ]
        keys = {n: Key(**regions.pieces.load(f"key-{n}")) for plan in plans for n in plan.keys}
        warn_of_keys(stages, pictures, habits, keys)
        warn_of_drawings(stages, pictures, facts)
        fixed = self._corrections(facts, plans)

        n_regions = max(len(fact.areas) for fact in facts.values())
        paints = {colour for key in keys.values() for colour in key.colours.tolist()}
        paints |= {colour for each in fixed.values() for colour in each[each != FREE].tolist()}
        digests = {frame: fact.digest for frame, fact in facts.items()}
        following = MotionJob(*given, regions, pairs_of(plans), digests, n_regions, self._earlier)
        motion = stages.compute(following)
        colours = stages.scratch(
            ColoursJob(*given, regions, motion, plans, fixed, (n_regions, len(paints) + 1))
        )
        stages.compute(CelsJob(*given, habits, regions, colours, plans))

        verdicts = {
            frame: Verdict(**colours.pieces.load(f"verdict-{model}"))
            for plan in plans
            for frame, model in plan.models.items()
            if not pictures.is_pose(frame)
        }
        self._describe(stages, facts, verdicts, [n for own in habits for n in own.keys])
        used = {colour for each in verdicts.values() for colour in each.colours.tolist()}
        stages.store(*palette_outputs(pictures.palette, used))
        stages.summarise(
            corrected_regions=sum(int((each != FREE).sum()) for each in fixed.values()),
            drawings_reused=sum(fact.is_reused for fact in facts.values()),
            pairs_reused=following.n_reused(),
        )
        report_routes(stages, [(regions.pieces, len(facts)), (motion.pieces, following.n_steps)])

    def _plan(self, digests: Mapping[int, str], habits: Habits) -> Schedule:
        """`digests` are those of the drawings that are not blank."""
        keys = {*habits.keys, *filter(self._pictures.is_pose, digests)}
        if digests and not digests.keys() & keys:
            raise InputError(
                f"{self.source.items[habits.keys[0]]} is blank, so its key shows no colours; paint "
                "another drawing."
            )
        return schedule(digests, keys)

    def _corrections(
        self, facts: Mapping[int, Facts], plans: Sequence[Schedule]
    ) -> dict[int, NDArray[np.int64]]:
        """By the drawing that is decided, which stands for its repeats."""
        fixed: dict[int, NDArray[np.int64]] = {}
        for plan in plans:
            for frame, model in plan.models.items():
                if ((own := facts[frame].corrections) == FREE).all():
                    continue
                if model in plan.keys:
                    kind = "a key" if model == frame else "a repeat of a key's drawing"
                    raise InputError(
                        f"{self.source.items[frame]} has a correction, but is {kind}; correct the "
                        "key itself."
                    )
                fixed[model] = np.where(own == FREE, fixed.get(model, own), own)
        return fixed

    def _describe(
        self,
        stages: Stages,
        facts: Mapping[int, Facts],
        verdicts: Mapping[int, Verdict],
        keys: Sequence[int],
    ) -> None:
        drawings, least = self.source, self._options.confidence
        doubts = Doubts.ranked(
            [Doubts.of(n, each, least, facts[n]) for n, each in verdicts.items()]
        )
        stages.store(
            *drawing_outputs(drawings, keys, [facts[n].digest for n in range(drawings.shape[0])]),
            *doubt_outputs(drawings, doubts),
        )
        stages.summarise(
            cuts=len(drawings.cuts()),
            drawings=len(drawings.items),
            keys=len(keys),
            regions=sum(len(each.colours) for n, each in verdicts.items() if n not in keys),
            doubtful=len(doubts.frames),
        )
        remark_on_doubts(stages, drawings, doubts)


def _require_guides(pictures: Pictures) -> None:
    if pictures.model_sheet:
        return
    if not (keys := pictures.keys):
        raise InputError("There is nothing to take colours from; give --keys, or a --model-sheet.")
    for cut in sorted(pictures.drawings.cuts().keys() - keys.cuts().keys()):
        raise InputError(
            f"The cut {cut} has no key; put one in a folder {cut} under {keys.location}."
        )
