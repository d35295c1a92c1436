"""A kernel session for each task, and the account of where its work ran."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpuflow.io.pieces import Pieces
from gpuflow.runtime import Context, Stages
from gpuflow.runtime.cluster.replacement import make_way_if_the_gpu_is_lost
from gpukernels.regions import Session


class _Use(NamedTuple):
    """How often one kind of work took one route, and for how long."""

    work: str
    route: str
    times: float
    seconds: float


class _Entry(NamedTuple):
    """One step's account. It is stored as JSON text, as in the runs that it must resume."""

    fallback: str | None
    uses: list[_Use]

    def save(self, pieces: Pieces, step: int) -> None:
        pieces.save(f"routes-{step}", {"entry": np.array(json.dumps(self))})

    @classmethod
    def load(cls, pieces: Pieces, step: int) -> "_Entry":
        fallback, uses = json.loads(pieces.load(f"routes-{step}")["entry"].item())
        return cls(fallback, [_Use(*use) for use in uses])


class RoutedTask:
    """Holds a task's `session`, which is closed however the task ends."""

    def __init__(
        self, context: Context, threads: int | None = None, *, may_use_gpu: bool = True
    ) -> None:
        device = context.device if may_use_gpu else "cpu"
        if context.backend == "gpu" and may_use_gpu:
            make_way_if_the_gpu_is_lost()  # The session would take the CPU without a word.
        # No guide is sampled twice, so none is worth keeping.
        session = Session(device, max_guides=0, threads=threads or context.threads, warn=False)
        self.session = context.resources.enter_context(session)
        self._pieces = context.result.pieces
        self._booked = session.report()

    def book(self, step: int) -> None:
        """Save what has run since the last call. A step that is repeated replaces its entry."""
        if self.session.fallback:
            make_way_if_the_gpu_is_lost()
        report, uses = self.session.report(), []
        for work, routes in report.items():
            for route, now in routes.items():
                before = self._booked.get(work, {}).get(route, {"count": 0, "seconds": 0})
                times, seconds = now["count"] - before["count"], now["seconds"] - before["seconds"]
                uses.append(_Use(work, route, times, seconds))
        _Entry(self.session.fallback, uses).save(self._pieces, step)
        self._booked = report


def report_routes(stages: Stages, booked: Iterable[tuple[Pieces, int]]) -> None:
    """Summarise the entries of some stages, each given with its number of steps."""
    times: dict[tuple[str, str], float] = defaultdict(int)
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    fallback = None
    for pieces, n_steps in booked:
        for step in range(n_steps):
            entry = _Entry.load(pieces, step)
            fallback = fallback or entry.fallback
            for use in entry.uses:
                times[use.work, use.route] += use.times
                seconds[use.work, use.route] += use.seconds
    routes = [
        {"work": work, "route": route, "count": count, "seconds": round(seconds[work, route], 4)}
        for (work, route), count in sorted(times.items())
    ]
    stages.summarise(routes=routes)
    if fallback:
        stages.warn(f"The work was finished on the CPU: {fallback}.")
