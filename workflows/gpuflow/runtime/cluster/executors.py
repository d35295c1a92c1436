"""Run tasks in this process or on a Dask cluster, behind one interface."""

import asyncio
import time
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial, reduce
from typing import Any, Protocol, Self

from distributed import Client, Future, KilledWorker, span

from gpuflow.errors import ClusterError, GpuflowWarning
from gpuflow.runtime.api.equipment import Statement
from gpuflow.runtime.cluster import dask_internals, worker
from gpuflow.runtime.cluster.fitness import Requirements
from gpuflow.runtime.execution.tasks import Assignment, StoppedError, Tasks
from gpuflow.runtime.planning.plan import Bundle
from gpuflow.runtime.resume.partials import reduce_as_tree
from gpukernels.device import Backend

Report = Callable[[str, float], None]

_POLL_SECONDS = 0.02
_SECONDS_TO_SAVE = 30
_SECONDS_TO_RESTART = 120
_SECONDS_BETWEEN_LOOKS_FOR_PAUSES = 30
_ATTEMPTS_TO_REGISTER = 5
_DROPPED = "The cluster dropped the job; run the same command again to resume."
_ALL_ENDED = (
    "all have ended, and none has restarted; run the same command again to resume, with "
    "--workers 0 if this recurs"
)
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

    def statements(self) -> list[Statement]:
        """What each worker has done."""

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

    def statements(self) -> list[Statement]:
        """This process is the only worker."""
        return [self._tasks.statement()]

    def request_stop(self) -> None:
        """Stop at the next batch."""
        self._tasks.stop.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        with closing(self._tasks):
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
        self._is_ours = is_ours
        self._job_name = assignment.job.name
        self._id = uuid.uuid4().hex[:12]
        requirements = Requirements.of(assignment, backend)
        self._plugin = worker.RunPlugin(f"gpuflow-{self._id}", assignment, requirements, is_ours)
        self._unfit: dict[str, str] = {}
        self._news: list[str] = []
        self._without_workers_since: float | None = None
        self._looked_for_pauses = time.monotonic()
        self._looks_paused: Counter[str] = Counter()
        # Holding a task's arguments until it succeeds keeps their partials there to be saved if
        # it fails. Dropping them then lets Dask free the memory.
        self._running: dict[Future[Any], tuple[Any, ...]] = {}
        self._submitted = self._window = 0
        self._window_set_at = float("-inf")
        self._stopping = False
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        self._client.subscribe_topic(self._plugin.name, lambda event: self._hear(*event[1]))
        try:
            self._register()
            for address, problem in self._ask(worker.problem).items():
                if problem:
                    self._hear("unfit", address, problem)
            self._room()
        except BaseException:
            self.__exit__(None)
            raise
        self._exits.enter_context(span(self._job_name))
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._exits.close()
        if not dask_internals.is_connected(self._client):
            return
        # If the cluster is going there is nothing to tidy, and an earlier error says more.
        # The plugin is unknown wherever it could not be registered.
        with suppress(OSError, RuntimeError, KeyError, ValueError):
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
            resources=self._plugin.resources,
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

    def statements(self) -> list[Statement]:
        """Of the workers that are still there."""
        return list(self._ask(worker.statement).values())

    def request_stop(self) -> None:
        """The next wait raises, and leaving the block then winds the workers down."""
        self._stopping = True

    def _register(self) -> None:
        for attempts_left in reversed(range(_ATTEMPTS_TO_REGISTER)):
            try:
                self._client.register_plugin(self._plugin, name=self._plugin.name)
                return
            except OSError as error:  # A worker has died, and the scheduler has yet to notice.
                if self._stopping:
                    raise StoppedError from None
                if not (attempts_left and dask_internals.is_connected(self._client)):
                    raise ClusterError(_DROPPED) from error
                time.sleep(0.5)
            except Exception as error:  # Dask passes on whatever pickling or unpickling raised.
                raise ClusterError(
                    f"The workers cannot load the job ({error}); install the modules that it "
                    "uses on every worker, or define its functions in your script."
                ) from error

    async def _wind_down(self) -> None:
        asking = self._client.run(worker.wind_down, run=self._plugin.name, on_error="ignore")
        await asyncio.wait_for(asking, _SECONDS_TO_SAVE)

    def _room(self) -> int:
        if time.monotonic() - self._window_set_at > 1:
            self._window = _TASKS_PER_WORKER * max(1, self._count_usable_workers())
            self._window_set_at = time.monotonic()
        while self._news:
            warnings.warn(self._news.pop(0), GpuflowWarning, stacklevel=2)
        return self._window

    def _count_usable_workers(self) -> int:
        """Raises if the job would otherwise wait for ever."""
        if not dask_internals.is_connected(self._client):
            raise ClusterError(_DROPPED)
        try:
            present = set(self._client.nthreads())
            self._look_for_pauses()
        except (OSError, RuntimeError) as error:
            raise ClusterError(_DROPPED) from error
        usable = present - set(self._unfit)
        if usable:
            self._without_workers_since = None
        elif self._has_waited_for_restarts() or (present and not self._submitted):
            reasons = " and ".join(sorted({self._unfit[address] for address in present}))
            raise ClusterError(f"No worker can run the job: {reasons or _ALL_ENDED}.")
        return len(usable)

    def _has_waited_for_restarts(self) -> bool:
        """Counts from the first look that found no worker: this process may have been suspended."""
        now = time.monotonic()
        if self._without_workers_since is None:
            self._without_workers_since = now
        # A cluster that is not ours may be waiting in a queue for more.
        return self._is_ours and now - self._without_workers_since > _SECONDS_TO_RESTART

    def _look_for_pauses(self) -> None:
        """Dask pauses a worker that is short of memory, and may never resume it."""
        now = time.monotonic()
        if self._is_ours or now - self._looked_for_pauses < _SECONDS_BETWEEN_LOOKS_FOR_PAUSES:
            return
        self._looked_for_pauses = now
        workers = self._client.scheduler_info(n_workers=-1)["workers"]
        paused = [address for address in workers if workers[address]["status"] == "paused"]
        self._looks_paused = Counter({a: self._looks_paused[a] + 1 for a in paused})
        self._news += [
            f"Worker {address} stays paused for lack of memory, which may hold the job up; "
            "restart that worker, and the job will go on."
            for address in paused
            if self._looks_paused[address] == 2
        ]

    def _hear(self, kind: str, *details: Any) -> None:
        """Take in a worker's event. This runs in the client's own thread."""
        if kind == "progress":
            self._report(*details)
        elif kind == "restart":
            self._news.append("Worker {} is restarting: {}.".format(*details))
        elif details[0] not in self._unfit:
            self._unfit[details[0]] = details[1]
            self._news.append("Worker {} gets no work: {}.".format(*details))

    def _ask(self, question: Callable[..., Any]) -> dict[str, Any]:
        return dict(self._client.run(question, run=self._plugin.name, on_error="ignore"))

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while True:
            if self._stopping:
                raise StoppedError
            self._running = {f: held for f, held in self._running.items() if not _has_finished(f)}
            self._room()
            if condition():
                return
            time.sleep(_POLL_SECONDS)


def _leaf_maker(executor: Executor, bundle: Bundle) -> Callable[[range], Any]:
    return partial(executor.submit, "reduce", bundle.group, bundle.parts, bundle.setting)


def _has_finished(future: "Future[Any]") -> bool:
    status = future.status
    if status == "cancelled":
        raise ClusterError(_DROPPED)
    if status == "error":
        try:
            future.result()
        except KilledWorker as error:
            raise ClusterError(
                "Workers died repeatedly on one task, most likely for lack of memory or from a "
                "GPU fault; resume with a --memory-limit that the machines can really give, or "
                "with --device cpu."
            ) from error
    return bool(status == "finished")
