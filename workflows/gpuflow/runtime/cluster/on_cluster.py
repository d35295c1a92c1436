"""Run a stage's tasks on a Dask cluster."""

import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Self

from distributed import Future, KilledWorker, span

from gpuflow.errors import ClusterError
from gpuflow.runtime.api.equipment import Statement
from gpuflow.runtime.cluster import dask_internals, worker
from gpuflow.runtime.cluster.crew import DROPPED, Crew
from gpuflow.runtime.cluster.executors import leaf_maker
from gpuflow.runtime.cluster.fitness import Requirements
from gpuflow.runtime.execution.tasks import Assignment, StoppedError
from gpuflow.runtime.planning.plan import Bundle
from gpuflow.runtime.resume.partials import reduce_as_tree

_POLL_SECONDS = 0.02
_SECONDS_TO_SAVE = 30
_SECONDS_OF_SILENCE = 5
_ATTEMPTS_TO_REGISTER = 5
# One running and one waiting. More would be tied to today's workers and pile up partials.
_TASKS_PER_WORKER = 2


class OnCluster:
    """Feeds a cluster a few tasks per worker at a time, so that late workers find work."""

    def __init__(self, assignment: Assignment, requirements: Requirements, crew: Crew) -> None:
        self._crew, self._client = crew, crew.client
        self._job_name, self._backend = assignment.job.name, requirements.backend
        self._id = uuid.uuid4().hex[:12]
        name = f"gpuflow-{self._id}"
        self._plugin = worker.RunPlugin(name, assignment, requirements, crew.is_ours)
        self._heard_at = time.monotonic()
        self._is_crowded_out = False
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
            for address, (process, problem) in self._ask(worker.introduction).items():
                self._crew.hear("joined", address, process)
                if problem:
                    self._crew.hear("unfit", address, problem)
            self._room()
        except BaseException:
            self.__exit__(None)
            raise
        self._exits.enter_context(span(self._job_name))
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._exits.close()
        crew, client, name = self._crew, self._client, self._plugin.name
        steps: list[Callable[[], object]] = []
        if kind is not None:
            save = partial(client.run, worker.wind_down, run=name, on_error="ignore")
            steps.append(partial(crew.within_bounds, save, _SECONDS_TO_SAVE))
            steps.append(partial(crew.within_bounds, partial(client.cancel, list(self._running))))
        steps.append(crew.take_stock)
        steps.append(partial(client.unsubscribe_topic, name))
        steps.append(partial(crew.within_bounds, partial(client.unregister_worker_plugin, name)))
        with crew.progress.waiting_for("the workers to save their work and let go of the job"):
            for step in steps:
                # If the cluster is going there is nothing to tidy, and an earlier error says more.
                # The plugin is unknown wherever it could not be registered.
                with suppress(OSError, RuntimeError, KeyError, ValueError):
                    if dask_internals.is_connected(client):
                        step()

    def submit(self, method: str, *arguments: Any) -> "Future[Any]":
        """Submit a task once the workers have room for it."""
        reads = method in ("reduce", "audit", "errand")
        if reads:
            self._wait_until(lambda: len(self._running) < self._room())
        self._submitted += 1
        label = self._job_name if method in ("reduce", "errand") else f"{method}-{self._job_name}"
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
        return reduce_as_tree(bundle.leaves, leaf_maker(self, bundle), merge, bundle.fan_in)

    def gather(self, handles: Sequence[Any]) -> list[Any]:
        """Wait for every task, and fetch these. One whose worker is lost meanwhile runs again."""
        self._wait_until(lambda: not self._running)
        fetch = dask_internals.begin_call(self._client, partial(self._client.gather, list(handles)))

        def has_come() -> bool:
            wait([fetch], _POLL_SECONDS)
            self._running = {handle: () for handle in handles if not self._is_done(handle)}
            return fetch.done()

        try:
            self._wait_until(has_come)
            return list(fetch.result())
        finally:
            fetch.cancel()

    def statements(self) -> list[Statement]:
        """Of the workers that are still there."""
        return list(self._ask(worker.statement).values())

    def request_stop(self) -> None:
        """The next wait raises, and leaving the block then winds the workers down."""
        self._stopping = True

    def _register(self) -> None:
        for attempts_left in reversed(range(_ATTEMPTS_TO_REGISTER)):
            try:
                with self._crew.progress.waiting_for("the workers to take the job"):
                    self._client.register_plugin(self._plugin, name=self._plugin.name)
                return
            except OSError as error:  # A worker has died, and the scheduler has yet to notice.
                if self._stopping:
                    raise StoppedError from None
                if not (attempts_left and dask_internals.is_connected(self._client)):
                    raise ClusterError(DROPPED) from error
                time.sleep(0.5)
            except Exception as error:  # Dask passes on whatever pickling or unpickling raised.
                raise ClusterError(
                    f"The workers cannot load the job ({error}); install the modules that it "
                    "uses on every worker, or define its functions in your script."
                ) from error

    def _room(self) -> int:
        if time.monotonic() - self._window_set_at > 1:
            usable = self._crew.count_usable(self._id, has_begun=bool(self._submitted))
            self._window = _TASKS_PER_WORKER * max(1, usable)
            self._window_set_at = time.monotonic()
        return self._window

    def _hear(self, kind: str, *details: Any) -> None:
        """Take in a worker's event. This runs in the client's own thread."""
        if kind == "progress":
            self._heard_at, self._is_crowded_out = time.monotonic(), False
            self._crew.progress.update(*details)
        else:
            self._crew.hear(kind, *details)

    def _ask(self, question: Callable[..., Any]) -> dict[str, Any]:
        """A worker that has died or frozen costs the answers of all, which a job can do without."""
        ask = partial(self._client.run, question, run=self._plugin.name, on_error="ignore")
        with suppress(OSError), self._crew.progress.waiting_for("the workers to answer"):
            return dict(self._crew.within_bounds(ask))
        return {}

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while True:
            if self._stopping:
                raise StoppedError
            self._running = {f: held for f, held in self._running.items() if not self._is_done(f)}
            self._room()
            if condition():
                self._crew.progress.waits_for(None)
                return
            self._crew.progress.waits_for(self._crew.shortage or self._other_work())
            time.sleep(_POLL_SECONDS)

    def _other_work(self) -> str | None:
        """What the job waits for if none of its tasks is running."""
        if not self._crew.is_ours and time.monotonic() - self._heard_at > _SECONDS_OF_SILENCE:
            ask = partial(
                self._client.run, worker.is_busy, run=self._plugin.name, on_error="ignore"
            )
            with suppress(OSError):
                self._is_crowded_out = not any(self._crew.within_bounds(ask, 1).values())
            self._heard_at = time.monotonic()
        return "a worker that is not busy with other work" if self._is_crowded_out else None

    def _is_done(self, future: "Future[Any]") -> bool:
        status = future.status
        if status == "cancelled":
            raise ClusterError(DROPPED)
        if status == "error":
            try:
                future.result()
            except KilledWorker as error:
                on_cpu = ", or --device cpu if it is the GPU" if self._backend == "gpu" else ""
                raise ClusterError(
                    f"Workers died repeatedly on one task of {self._job_name}; remove the cause "
                    f"and run again, with a --memory-limit that the machines can really give if "
                    f"it is memory{on_cpu}. {self._crew.last_loss()}".rstrip()
                ) from error
        return bool(status == "finished")
