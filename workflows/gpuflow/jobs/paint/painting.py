"""Painting the drawings of a cut in the colours of its keys."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from math import prod
from typing import TYPE_CHECKING, Any, Unpack

from gpuflow.errors import InputError, as_input_errors, import_extra
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import SourceLike
from gpuflow.io.result import ResultStore
from gpuflow.io.source import Source
from gpuflow.jobs._reading import JobOptions, opened
from gpuflow.jobs.paint.inputs import Drawings, KeysLike, open_drawings, open_keys
from gpuflow.jobs.paint.results import Doubts, doubt_outputs, drawing_outputs
from gpuflow.jobs.paint.routes import report_routes
from gpuflow.jobs.paint.stages import CelsJob, ColoursJob, MotionJob, Options, RegionsJob
from gpuflow.runtime import PENDING, Job, Plan, Stages, Workflow, run
from gpukernels._checks import real_number, whole_number
from gpukernels.paint import MOST_REGIONS, Key, Schedule, Verdict, schedule
from gpukernels.paint import Doubt as Doubt

if TYPE_CHECKING:
    import xarray as xr

_A_KEY_FITS = 0.8
_WIDEST_GAP = 50
_MOST_PIXELS = 1 << 28


def paint_frames(
    source: SourceLike,
    out: PathLike,
    *,
    keys: KeysLike,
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
    strict
        Leave doubtful regions blank, rather than paint the best guess.
    confidence
        A region is doubtful if its colour is less probable than this.
    gap
        Gaps in the lines of up to twice this many pixels count as closed.
    threshold
        A pixel bounds regions if ink covers more than this share of it. By default any ink does.
    extend_lines
        Lines that stop within this many pixels of the border count as reaching it.
    options
        See `RunOptions`, and `open_frames` for ``channel`` and headerless binary.

    Returns
    -------
    xarray.Dataset
        ``painted`` (frame, row, col, rgba) with the drawings' numbers as ``frame``, the mask
        ``doubtful``, and a table along ``doubt`` of what needs a look. With ``dry_run=True``,
        the `Plan`.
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
    import_extra("cv2", "paint", "Painting")
    drawings = open_drawings(source, channel)
    if prod(drawings.shape[1:3]) > _MOST_PIXELS:
        raise InputError(f"A drawing may have {_MOST_PIXELS:,} pixels; scale these down.")
    workflow = PaintWorkflow(drawings, open_keys(keys, drawings), chosen)
    return run(workflow, out, **running)


class PaintWorkflow(Workflow):
    """Regions and motion are mapped over drawings, colours over cuts, and cels over drawings."""

    name = "paint"

    def __init__(self, drawings: Drawings, keys: Drawings, options: Options) -> None:
        self.source: Drawings = drawings
        self._keys, self._options = keys, options
        self._find = RegionsJob(drawings, keys, options)

    def parameters(self) -> dict[str, Any]:
        return asdict(self._options)

    def other_sources(self) -> Mapping[str, Source]:
        return {"keys": self._keys}

    def cpu_seconds(self) -> float:
        """The optical flow takes the same time at any size."""
        return self.source.shape[0] * (0.4 + prod(self.source.shape[1:3]) / 2e6)

    def outline(self, fits: Callable[[Job], bool]) -> list[Job]:
        """As if no drawing were blank or a repeat."""
        drawings, options, keys = self.source, self._options, self._find.key_of
        plans = [schedule({n: str(n) for n in cut}, keys) for cut in drawings.cuts().values()]
        return [
            self._find,
            MotionJob(drawings, options, PENDING, _pairs(plans), 1),
            ColoursJob(drawings, options, PENDING, PENDING, plans, 1, 1),
            CelsJob(drawings, self._keys, options, PENDING, PENDING, plans),
        ]

    def conduct(self, stages: Stages) -> None:
        drawings, options = self.source, self._options
        regions = stages.scratch(self._find)
        facts = [regions.pieces.load(f"facts-{frame}") for frame in range(drawings.shape[0])]
        keys = {frame: Key(**regions.pieces.load(f"key-{frame}")) for frame in self._find.key_of}
        plans = [self._plan(cut, facts) for cut in drawings.cuts().values()]
        self._warn(stages, facts, keys)
        n_regions = max(int(fact["regions"]) for fact in facts)
        n_colours = len({int(colour) for key in keys.values() for colour in key.colours}) + 1

        follow = MotionJob(drawings, options, regions, _pairs(plans), n_regions)
        motion = stages.scratch(follow)
        choose = ColoursJob(drawings, options, regions, motion, plans, n_regions, n_colours)
        colours = stages.scratch(choose)
        stages.compute(CelsJob(drawings, self._keys, options, regions, colours, plans))
        self._describe(stages, regions, colours, plans)
        report_routes(stages, [(regions.pieces, len(facts)), (motion.pieces, follow.n_steps)])

    def _plan(self, cut: range, facts: Sequence[Mapping[str, Any]]) -> Schedule:
        digests = {frame: str(facts[frame]["digest"]) for frame in cut if not facts[frame]["blank"]}
        if digests and not digests.keys() & self._find.key_of.keys():
            blank = next(self.source.items[frame] for frame in cut if frame in self._find.key_of)
            raise InputError(
                f"{blank} is blank, so its key shows no colours; paint another drawing."
            )
        return schedule(digests, self._find.key_of)

    def _warn(
        self, stages: Stages, facts: Sequence[Mapping[str, Any]], keys: Mapping[int, Key]
    ) -> None:
        for frame, key in keys.items():
            picture, drawing = self._keys.items[self._find.key_of[frame]], self.source.items[frame]
            if key.fit < _A_KEY_FITS:
                stages.warn(
                    f"The key {picture} does not fit its lines: only {key.fit:.0%} of its edges "
                    f"lie along those of {drawing}; check its number and its position."
                )
            elif not key.colours.any() and not facts[frame]["blank"]:
                stages.warn(f"The key {picture} has no painted region; check that it is the key.")
        if crowded := [n for n, fact in enumerate(facts) if fact["regions"] >= MOST_REGIONS]:
            stages.warn(
                f"{len(crowded)} drawings, first {self.source.items[crowded[0]]}, have over "
                f"{MOST_REGIONS - 1} regions, so the smallest were filled from their neighbours; "
                "clean the scans or raise the threshold."
            )

    def _describe(
        self, stages: Stages, regions: ResultStore, colours: ResultStore, plans: Sequence[Schedule]
    ) -> None:
        drawings, keys = self.source, self._find.key_of
        n_regions, tables = 0, []
        for plan in plans:
            for frame, model in plan.models.items():
                verdict = Verdict(**colours.pieces.load(f"verdict-{model}"))
                graph = regions.pieces.load(f"graph-{frame}", {"areas", "boxes"}.__contains__)
                tables.append(Doubts.of(frame, verdict, self._options.confidence, **graph))
                if frame not in keys:
                    n_regions += len(verdict.colours)
        doubts = Doubts.joined(tables)
        stages.store(*drawing_outputs(drawings, keys), *doubt_outputs(drawings, doubts))
        stages.summarise(
            cuts=len(plans),
            drawings=len(drawings.items),
            keys=len(keys),
            regions=n_regions,
            doubtful=len(doubts.frames),
        )


def _pairs(plans: Sequence[Schedule]) -> dict[int, list[int]]:
    return {frame: earlier for plan in plans for frame, earlier in plan.pairs().items()}
