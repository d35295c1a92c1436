"""Run tasks in this process or on a Dask cluster, behind one interface."""

import asyncio
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any, Protocol, Self

from distributed import Client, Future, KilledWorker

from gpuflow.errors import ClusterError
from gpuflow.runtime import worker
from gpuflow.runtime.partials import reduce_as_tree
from gpuflow.runtime.plan import Bundle
from gpuflow.runtime.tasks import Assignment, StoppedError, Tasks
from gpukernels.device import Backend

Report = Callable[[str, float], None]

_POLL_SECONDS = 0.02
_SECONDS_TO_SAVE = 30
# One running and one waiting. More would be tied to today's workers and pile up partials.
_TASKS_PER_WORKER = 2


class Executor(Protocol):
    """Calls methods of `Tasks`. What `submit` returns can be an argument of a later call."""

    def submit(self, method: str, *arguments: Any) -> Any:
        """Start a task, first waiting for room. Raises the error of any earlier one."""

    def reduce(self, bundle: Bundle) -> Any:
        """Submit the bundle's leaves and their merges, and return the last."""

    def gather(self, handles: Sequence[Any]) -> list[Any]:
        """Wait for small results."""

    def request_stop(self) -> None:
        """Make tasks save their work and raise `StoppedError`. Safe in a signal handler."""

    def __enter__(self) -> Self: ...

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        """After an error or a stop, save what the tasks have done."""


class InProcess:
    """Runs each task as it is submitted."""

    def __init__(self, assignment: Assignment, report: Report) -> None:
        self._tasks = Tasks(assignment, report)

    def submit(self, method: str, *arguments: Any) -> Any:
        """Run a task and return its result."""
        if method == "audit" and self._tasks.stop.is_set():
            raise StoppedError
        return getattr(self._tasks, method)(*arguments)

    def reduce(self, bundle: Bundle) -> Any:
        """With nothing running side by side, a chain holds fewer partials than a tree."""
        return reduce(self._tasks.merge, map(_leaf_maker(self, bundle), bundle.leaves))

    def gather(self, handles: Sequence[Any]) -> list[Any]:
        """The results are at hand."""
        return list(handles)

    def request_stop(self) -> None:
        """Stop at the next batch."""
        self._tasks.stop.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None:
            self._tasks.save_waiting()


class OnCluster:
    """Feeds a cluster a few tasks per worker at a time, so that late workers find work."""

    def __init__(
        self,
        assignment: Assignment,
        report: Report,
        client: Client,
        backend: Backend,
        is_ours: bool,
    ) -> None:
        self._client = client
        self._report = report
        self._slot = worker.slot(backend)
        self._job_name = assignment.job.name
        self._id = uuid.uuid4().hex[:12]
        self._plugin = worker.RunPlugin(f"gpuflow-{self._id}", assignment, backend, is_ours)
        # Holding a task's arguments until it succeeds keeps their partials there to be saved if
        # it fails. Dropping them then lets Dask free the memory.
        self._running: dict[Future[Any], tuple[Any, ...]] = {}
        self._submitted = self._window = 0
        self._window_set_at = float("-inf")
        self._stopping = False

    def __enter__(self) -> Self:
        self._client.subscribe_topic(self._plugin.name, lambda event: self._report(*event[1]))
        self._client.register_plugin(self._plugin, name=self._plugin.name)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        # If the cluster is gone there is nothing to tidy, and an earlier error says more.
        with suppress(OSError, RuntimeError):
            if kind is not None:
                self._client.sync(self._wind_down)
                self._client.cancel(list(self._running))
            self._client.unsubscribe_topic(self._plugin.name)
            self._client.unregister_worker_plugin(self._plugin.name)

    def submit(self, method: str, *arguments: Any) -> "Future[Any]":
        """Submit a task once the workers have room for it."""
        reads = method in ("reduce", "audit")
        if reads:
            self._wait_until(lambda: len(self._running) < self._room())
        self._submitted += 1
        label = self._job_name if method == "reduce" else f"{method}-{self._job_name}"
        future: Future[Any] = self._client.submit(
            worker.run_task,
            self._plugin.name,
            method,
            *arguments,
            key=(f"{label}-0{self._id}", self._submitted),
            resources=self._slot,
            priority=0 if reads else 1,  # Merging and storing free memory.
        )
        self._running[future] = arguments
        return future

    def reduce(self, bundle: Bundle) -> Any:
        """Merge on the workers, as a tree."""
        merge = partial(self.submit, "merge")
        return reduce_as_tree(bundle.leaves, _leaf_maker(self, bundle), merge, bundle.fan_in)

    def gather(self, handles: Sequence[Any]) -> list[Any]:
        """Wait for every task, and fetch these."""
        self._wait_until(lambda: not self._running)
        return list(self._client.gather(list(handles)))

    def request_stop(self) -> None:
        """The next wait raises, and leaving the block then winds the workers down."""
        self._stopping = True

    async def _wind_down(self) -> None:
        asking = self._client.run(worker.wind_down, run=self._plugin.name, on_error="ignore")
        await asyncio.wait_for(asking, _SECONDS_TO_SAVE)

    def _room(self) -> int:
        if time.monotonic() - self._window_set_at > 1:
            self._window = _TASKS_PER_WORKER * max(1, len(self._client.nthreads()))
            self._window_set_at = time.monotonic()
        return self._window

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while True:
            if self._stopping:
                raise StoppedError
            self._running = {f: held for f, held in self._running.items() if not _has_finished(f)}
            if condition():
                return
            time.sleep(_POLL_SECONDS)


def _leaf_maker(executor: Executor, bundle: Bundle) -> Callable[[range], Any]:
    return partial(executor.submit, "reduce", bundle.group, bundle.parts, bundle.setting)


def _has_finished(future: "Future[Any]") -> bool:
    status = future.status
    if status == "cancelled":
        raise ClusterError("The cluster dropped the job; run the same command again to resume.")
    if status == "error":
        try:
            future.result()
        except KilledWorker as error:
            raise ClusterError(
                "Workers died repeatedly on one task, most likely for lack of memory; run again "
                "with a --memory-limit that the machines can really give, to resume."
            ) from error
    return bool(status == "finished")
