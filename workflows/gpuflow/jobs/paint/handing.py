"""The jobs that carry the colours through a cut: motion between drawings, and then the choice."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.result import ResultStore
from gpuflow.jobs.paint.earlier import Earlier
from gpuflow.jobs.paint.routes import RoutedTask
from gpuflow.jobs.paint.stages import Options, Pictures, Stage, Work
from gpuflow.runtime import Context, Output
from gpukernels.paint import (
    Candidates,
    Graph,
    Key,
    Schedule,
    Sheet,
    colour_cut,
    memory_to_colour,
    memory_to_pair,
    pair_up,
)
from gpukernels.paint.pairing import N_CANDIDATES

_SHEETS_KEPT = 4
# Each pass over a cut asks for every pair's candidates again.
_TABLES_KEPT_BYTES = 32 << 20
_TABLE_BYTES_PER_REGION = 2 * len(Candidates._fields) * N_CANDIDATES * 8


def pairs_of(plans: Sequence[Schedule]) -> list[tuple[int, int]]:
    """Each comparison once, as its later and its earlier frame."""
    return [
        (later, n) for plan in plans for later, earlier in plan.pairs().items() for n in earlier
    ]


class MotionJob(Stage):
    """Stores the candidates of each pair, with either drawing as the target."""

    name = "motion"
    item = "pairs"

    def __init__(
        self,
        pictures: Pictures,
        options: Options,
        regions: ResultStore,
        pairs: Sequence[tuple[int, int]],
        digests: Mapping[int, int],
        most_regions: int,
        earlier: Earlier,
    ) -> None:
        super().__init__(pictures, options)
        self._regions, self._pairs, self._earlier = regions, pairs, earlier
        self._digests = np.array([[digests[n] for n in pair] for pair in pairs], np.int64).reshape(
            -1, 2
        )
        self._most_regions, self.n_steps = most_regions, len(pairs)

    def outputs(self) -> Sequence[Output]:
        dims = ("pair", "target", "candidate_field", "region", "candidate")
        chunk = (1, 2, len(Candidates._fields), self._most_regions, N_CANDIDATES)
        about = {"long_name": "kept for the next run"}
        return [
            Output("candidates", dims, (self.n_steps, *chunk[1:]), "float64", chunk, about),
            Output.of("pair_digests", dims[:2], self._digests, **about),
        ]

    def step_memory(self) -> dict[str, int]:
        return memory_to_pair(self.n_pixels, self._most_regions, _SHEETS_KEPT)

    def work(self, context: Context) -> Work:
        @lru_cache(_SHEETS_KEPT * min(context.threads, context.batch_steps))
        def sheet_of(frame: int, task: RoutedTask) -> Sheet:
            return self.stored_sheet(self._regions, frame, task.session)

        def follow(step: int, task: RoutedTask) -> dict[str, NDArray[Any]]:
            table = self._earlier.candidates(*self._digests[step].tolist())
            if table is None:
                table = np.zeros((2, len(Candidates._fields), self._most_regions, N_CANDIDATES))
                later, earlier = (sheet_of(frame, task) for frame in self._pairs[step])
                for own, found in zip(table, pair_up(later, earlier, task.session), strict=True):
                    own[:, : len(found.regions), : found.regions.shape[1]] = found
            task.book(step)
            return {"candidates": table[:, :, : self._most_regions]}

        return follow

    def n_reused(self) -> int:
        """The pairs that the earlier result has."""
        return sum(tuple(pair) in self._earlier.pairs for pair in self._digests.tolist())


class ColoursJob(Stage):
    """Hands the colours over, a cut to a step. It saves ``verdict-FRAME`` and ``style-CUT``."""

    name = "colours"
    item = "cuts"
    uses_gpu = False

    def __init__(
        self,
        pictures: Pictures,
        options: Options,
        regions: ResultStore,
        motion: ResultStore,
        plans: Sequence[Schedule],
        corrections: Mapping[int, NDArray[np.int64]],
        sizes: tuple[int, int],
    ) -> None:
        """`sizes` are the most regions in a drawing, and the number of colours."""
        super().__init__(pictures, options)
        self._regions, self._motion, self._plans = regions, motion, plans
        self._corrections, self._sizes, self.n_steps = corrections, sizes, len(plans)

    def step_memory(self) -> dict[str, int]:
        tables = len(pairs_of(self._plans)) * self._sizes[0] * _TABLE_BYTES_PER_REGION
        choosing = memory_to_colour(max(len(plan.models) for plan in self._plans), *self._sizes)
        return choosing | {"candidates": min(tables, _TABLES_KEPT_BYTES)}

    def steps_behind(self, piece: str) -> range:
        """A verdict comes with those of its whole cut."""
        kind, _, number = piece.partition("-")
        cuts = (n for n, plan in enumerate(self._plans) if int(number) in plan.models)
        cut = next(cuts) if kind == "verdict" else int(number)
        return range(cut, cut + 1)

    def work(self, context: Context) -> Work:
        found, pieces = self._regions.pieces, context.result.pieces
        steps = {pair: step for step, pair in enumerate(pairs_of(self._plans))}

        def choose(cut: int, task: RoutedTask) -> dict[str, NDArray[Any]]:
            plan = self._plans[cut]
            if not plan.keys:
                return {}
            graphs = {n: Graph(**found.load(f"graph-{n}")) for n in (*plan.keys, *plan.order)}
            keys = {n: Key(**found.load(f"key-{n}")) for n in plan.keys}

            @lru_cache(_TABLES_KEPT_BYTES // (self._sizes[0] * _TABLE_BYTES_PER_REGION))
            def table_of(step: int) -> NDArray[Any]:
                return np.asarray(self._motion.read("candidates", (slice(step, step + 1),))[0])

            def candidates(target: int, guide: int) -> Candidates:
                table = table_of(steps[max(target, guide), min(target, guide)])[int(target < guide)]
                regions, *scores = table[:, : len(graphs[target].areas), : len(graphs[guide].areas)]
                return Candidates(regions.astype(np.intp), *scores)

            corrections = {n: self._corrections[n] for n in plan.order if n in self._corrections}
            verdicts, style = colour_cut(plan, graphs, keys, candidates, corrections)
            for frame, verdict in verdicts.items():
                pieces.save(f"verdict-{frame}", verdict._asdict())
            pieces.save(f"style-{cut}", style._asdict())
            return {}

        return choose
