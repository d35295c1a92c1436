"""A run as a Dask worker sees it."""

import asyncio
import atexit
import gc
import hashlib
import os
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, NoReturn

from distributed import Reschedule, Worker, WorkerPlugin, get_worker
from distributed.core import Status

from gpuflow.errors import GpuflowError
from gpuflow.runtime.api.equipment import Statement
from gpuflow.runtime.cluster.fitness import Requirements
from gpuflow.runtime.execution.tasks import ACTIVITIES, Assignment, StoppedError, Tasks
from gpukernels.device import GpuUnavailableError, find_gpus
from gpukernels.device.probe import raise_if_the_gpu_is_lost

_SECONDS_TO_DIE = 10
_SLOT = "gpuflow"


class RunPlugin(WorkerPlugin):
    """Brings a run to every worker, including those that join or restart later.

    It sends the client events: ``("progress", task, items)``, ``("unfit", address, reason)`` and
    ``("restart", address, reason)``.

    Attributes
    ----------
    resources
        The Dask resources that a task takes. Each worker has one slot, so it runs one task at a
        time, with all the threads and memory that the plan counts on. It gets the pass for this
        result once it has met the `Requirements`.
    """

    def __init__(
        self, name: str, assignment: Assignment, requirements: Requirements, is_ours: bool
    ) -> None:
        self.name = name
        self._assignment = assignment
        self._requirements = requirements
        self._is_ours = is_ours
        result = assignment.result.location.partition("/_progress/")[0]
        self._pass = f"gpuflow-{hashlib.sha256(result.encode()).hexdigest()[:8]}"
        self.resources = {_SLOT: 1, self._pass: 1}

    async def setup(self, worker: Worker) -> None:
        """Check this worker, then offer it for tasks."""
        self._worker = worker
        self.tasks = Tasks(self._assignment, self._report, self._is_abandoned)
        self._busy = threading.Lock()
        self._terminating = self._has_saved = False
        self._began = time.monotonic()
        self._earlier_handler: Any = None
        if threading.current_thread() is threading.main_thread():
            self._earlier_handler = signal.signal(signal.SIGTERM, self._on_sigterm)
            if self._is_ours:
                # Ctrl-C reaches the whole process group; the client winds the run down.
                signal.signal(signal.SIGINT, signal.SIG_IGN)
                atexit.register(gc.freeze)  # A last collection would take most of a second.
        self._metrics = self._dashboard_columns()
        worker.metrics.update(self._metrics)
        await self._offer(await asyncio.to_thread(self._requirements.problem))

    async def teardown(self, worker: Worker) -> None:
        """End any task still running, and hand SIGTERM back."""
        self.tasks.stop.set()
        if worker.status == Status.closing:  # Its nanny or its scheduler was told to end.
            await asyncio.to_thread(self.wind_down)
        # Not awaited: an abandoned task may take a while over its last batch.
        threading.Thread(target=self.tasks.close, args=[self._busy], daemon=True).start()
        for name, metric in self._metrics.items():
            if worker.metrics.get(name) is metric:
                del worker.metrics[name]
        if (
            self._earlier_handler is not None
            and signal.getsignal(signal.SIGTERM) == self._on_sigterm
        ):
            signal.signal(signal.SIGTERM, self._earlier_handler)

    def call(self, method: str, *arguments: Any) -> Any:
        """Run one task."""
        try:
            with self._busy:
                self._task = self._worker.get_current_task()
                return getattr(self.tasks, method)(*arguments)
        except StoppedError:
            if not self._terminating:
                raise
        except (GpuflowError, OSError):
            raise
        except Exception:
            self._leave_if_the_gpu_is_lost()
            raise
        # Only this worker is going. The job is not at fault, and continues elsewhere.
        time.sleep(_SECONDS_TO_DIE)
        raise Reschedule

    def wind_down(self) -> None:
        """Stop at the next batch, and return once all that this worker has done is saved."""
        self.tasks.stop.set()
        self.tasks.save_waiting(self._busy)

    async def _offer(self, problem: str | None) -> None:
        self.problem, worker = problem, self._worker
        offer = {_SLOT: 1, self._pass: 0 if problem else 1}
        # Setting one again would make the scheduler forget what other runs are using.
        if changed := dict(offer.items() - worker.state.total_resources.items()):
            await worker.set_resources(**changed)
            if worker.status == Status.running:
                # The scheduler looks at waiting tasks again only when a worker starts to run.
                worker.status = Status.paused
                worker.status = Status.running
        if problem:
            self._tell("unfit", worker.address, problem)

    def _leave_if_the_gpu_is_lost(self) -> None:
        try:
            if self._requirements.backend == "gpu":
                raise_if_the_gpu_is_lost()
        except GpuUnavailableError as error:
            self.tasks.save_waiting(self._busy)
            self._leave(str(error))

    def _leave(self, reason: str) -> NoReturn:
        worker = self._worker
        if worker.nanny:
            self._tell("restart", worker.address, reason)
            time.sleep(0.5)  # for the event to leave
            os._exit(1)  # The nanny starts a fresh process, and the scheduler moves the task.
        asyncio.run_coroutine_threadsafe(self._offer(reason), worker.loop.asyncio_loop).result()  # type: ignore[attr-defined]
        raise Reschedule

    def _is_abandoned(self) -> bool:
        """Dask cannot interrupt a running task, even if the client has died."""
        task = self._worker.state.tasks.get(self._task)
        return task is None or task.state == "cancelled"

    def _report(self, task: str, items: float) -> None:
        self._tell("progress", task, items)

    def _tell(self, *event: Any) -> None:
        self._worker.log_event(self.name, event)

    def _dashboard_columns(self) -> dict[str, Callable[[Worker], float]]:
        def rate(worker: Worker) -> float:
            return round(self.tasks.items_done / max(1.0, time.monotonic() - self._began), 1)

        def seconds(activity: str, worker: Worker) -> float:
            return round(self.tasks.stopwatch.seconds.get(activity, 0.0), 1)

        columns: dict[str, Callable[[Worker], float]] = {f"{self._assignment.job.item}/s": rate}
        columns |= {f"{activity} s": partial(seconds, activity) for activity in ACTIVITIES}
        if self._requirements.backend == "gpu":
            columns["GPU GiB"] = _gpu_gib_in_use
        return columns

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        def save_and_go() -> None:
            try:
                self.wind_down()
            finally:
                self._has_saved = True
                os.kill(os.getpid(), signal.SIGTERM)

        # Schedulers and nannies repeat the signal, so it stays ours until the work is saved.
        if self._has_saved:
            signal.signal(signal.SIGTERM, self._earlier_handler)
            signal.raise_signal(signal.SIGTERM)
        elif not self._terminating:
            self._terminating = True
            threading.Thread(target=save_and_go, name="gpuflow-sigterm").start()


def run_task(run: str, method: str, *arguments: Any) -> Any:
    """What Dask executes: a method of the run's `Tasks`."""
    return _plugin(get_worker(), run).call(method, *arguments)


async def wind_down(dask_worker: Worker, run: str) -> None:
    """For `Client.run`."""
    await asyncio.to_thread(_plugin(dask_worker, run).wind_down)


def problem(dask_worker: Worker, run: str) -> str | None:
    """For `Client.run`: why this worker gets no work."""
    return _plugin(dask_worker, run).problem


def statement(dask_worker: Worker, run: str) -> Statement:
    """For `Client.run`: what this worker has done."""
    return _plugin(dask_worker, run).tasks.statement()


def _plugin(worker: Worker, run: str) -> RunPlugin:
    plugin = worker.plugins[run]
    assert isinstance(plugin, RunPlugin)
    return plugin


def _gpu_gib_in_use(worker: Worker) -> float:
    own = find_gpus()[:1]
    return round(sum((gpu.total_memory or 0) - (gpu.free_memory or 0) for gpu in own) / 2**30, 2)
