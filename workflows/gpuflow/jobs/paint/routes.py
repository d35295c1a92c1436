"""A kernel session for each task, and the account of where its work ran."""

import json
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from gpuflow.io.pieces import Pieces
from gpuflow.runtime import Context, Stages
from gpuflow.runtime.cluster.replacement import make_way_if_the_gpu_is_lost
from gpukernels.device import Device
from gpukernels.regions import Session


class RoutedTask:
    """Holds a task's `session`, which is closed however the task ends."""

    def __init__(self, device: Device, context: Context) -> None:
        if context.backend == "gpu":
            make_way_if_the_gpu_is_lost()  # The session would take the CPU without a word.
        session = Session(
            "cpu" if context.backend == "cpu" else device,
            max_guide_bytes=int((128 << 20) * context.gpu_share),
            threads=context.threads,
            warn=False,
        )
        self.session = context.resources.enter_context(session)
        self._pieces = context.result.pieces
        self._booked: dict[str, dict[str, dict[str, float]]] = {}

    def book(self, step: int) -> None:
        """Save what has run since the last call. A step that is repeated replaces its entry."""
        if self.session.fallback:
            make_way_if_the_gpu_is_lost()
        before, self._booked = self._booked, self.session.report()
        rows = [
            (
                kind,
                route,
                *(n - before.get(kind, {}).get(route, {}).get(k, 0) for k, n in use.items()),
            )
            for kind, routes in self._booked.items()
            for route, use in routes.items()
        ]
        entry = json.dumps([self.session.fallback, rows])
        self._pieces.save(f"routes-{step}", {"entry": np.array(entry)})


def report_routes(stages: Stages, booked: Iterable[tuple[Pieces, int]]) -> None:
    """Summarise the entries of some stages, each given with its number of steps."""
    totals: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0, 0.0])
    fallbacks = []
    for pieces, n_steps in booked:
        for step in range(n_steps):
            fallback, rows = json.loads(pieces.load(f"routes-{step}")["entry"].item())
            fallbacks += [fallback] if fallback else []
            for kind, route, count, seconds in rows:
                totals[kind, route][0] += count
                totals[kind, route][1] += seconds
    stages.summarise(
        routes=[
            {"work": kind, "route": route, "count": count, "seconds": round(seconds, 4)}
            for (kind, route), (count, seconds) in sorted(totals.items())
        ]
    )
    if fallbacks:
        stages.warn(f"The work was finished on the CPU: {fallbacks[0]}.")
