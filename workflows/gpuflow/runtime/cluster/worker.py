"""A run as a Dask worker sees it."""

import asyncio
import hashlib
import os
import signal
import threading
import time
from contextlib import suppress
from typing import Any, NoReturn

from distributed import Reschedule, Worker, WorkerPlugin, get_worker

from gpuflow.errors import GpuflowError
from gpuflow.runtime.api.equipment import Statement
from gpuflow.runtime.cluster import dashboard, dask_internals
from gpuflow.runtime.cluster.crew import Process
from gpuflow.runtime.cluster.fitness import Requirements
from gpuflow.runtime.cluster.shipping import Shipment, UndeliverableError
from gpuflow.runtime.cluster.termination import Termination
from gpuflow.runtime.execution.tasks import Assignment, StoppedError, Tasks
from gpukernels.device import GpuUnavailableError
from gpukernels.device.probe import raise_if_the_gpu_is_lost

_SECONDS_TO_DIE = 10
_SECONDS_TO_TELL = 10
_SECONDS_BETWEEN_REPORTS = 0.25
_SLOT = "gpuflow"


class RunPlugin(WorkerPlugin):
    """Brings a run to every worker, including those that join or restart later.

    It sends the client events: ``("progress", task, items)``, ``("joined", address, process)``,
    ``("unfit", address, reason)`` and ``("restart", address, reason)``.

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
        self._shipment = Shipment((assignment, requirements))
        self._is_ours = is_ours
        result = assignment.result.location.partition("/_progress/")[0]
        self._pass = f"gpuflow-{hashlib.sha256(result.encode()).hexdigest()[:8]}"
        self.resources = {_SLOT: 1, self._pass: 1}

    async def setup(self, worker: Worker) -> None:
        """Check this worker, then offer it for tasks."""
        self._worker = worker
        self._busy = threading.Lock()
        self._unreported: tuple[str, str, float] | None = None
        self._reported_at = float("-inf")
        news = ("joined", worker.address, _process(worker))
        await dask_internals.deliver_event(worker, self.name, news)
        try:
            assignment, self._requirements = self._shipment.unpack()
        except UndeliverableError as error:
            await self._offer(str(error))
            return
        self.tasks = Tasks(assignment, self._report, lambda: self._is_cancelled())
        self._termination = Termination(self.wind_down)
        if threading.current_thread() is threading.main_thread():
            self._termination.watch()
            if self._is_ours:
                # Ctrl-C reaches the whole process group; the client winds the run down.
                signal.signal(signal.SIGINT, signal.SIG_IGN)
        item, backend = assignment.job.item, self._requirements.backend
        self._columns = dashboard.columns(self.tasks, item, backend)
        dask_internals.add_metrics(worker, self._columns)
        await self._offer(await asyncio.to_thread(self._requirements.problem))

    async def teardown(self, worker: Worker) -> None:
        """End any task still running, and hand SIGTERM back."""
        if not hasattr(self, "tasks"):
            return
        self.tasks.stop.set()
        if dask_internals.is_closing(worker):  # Its nanny or its scheduler was told to end.
            await asyncio.to_thread(self.wind_down)
        # Not awaited: an abandoned task may take a while over its last batch.
        threading.Thread(target=self.tasks.close, args=[self._busy], daemon=True).start()
        dask_internals.remove_metrics(worker, self._columns)
        self._termination.hand_back()

    def call(self, method: str, *arguments: Any) -> Any:
        """Run one task."""
        try:
            with self._busy, self._shipment.surroundings():
                self._is_cancelled = dask_internals.cancellation_check(self._worker)
                try:
                    return getattr(self.tasks, method)(*arguments)
                finally:
                    self._send_report()
        except StoppedError:
            if not self._termination.has_begun:
                raise
        except (GpuflowError, OSError):
            raise
        except Exception:
            self._leave_if_the_gpu_is_lost()
            raise
        # Only this worker is going. The job is not at fault, and continues elsewhere.
        time.sleep(_SECONDS_TO_DIE)
        raise Reschedule

    def is_busy(self) -> bool:
        """Whether a task of this run is running."""
        return self._busy.locked()

    def wind_down(self) -> None:
        """Stop at the next batch, and return once all that this worker has done is saved."""
        self.tasks.stop.set()
        self.tasks.save_waiting(self._busy)

    async def _offer(self, problem: str | None) -> None:
        self.problem, worker = problem, self._worker
        await dask_internals.offer_resources(worker, {_SLOT: 1, self._pass: 0 if problem else 1})
        if problem:
            worker.log_event(self.name, ("unfit", worker.address, problem))

    def _leave_if_the_gpu_is_lost(self) -> None:
        try:
            if self._requirements.backend == "gpu":
                raise_if_the_gpu_is_lost()
        except GpuUnavailableError as error:
            self.tasks.save_waiting(self._busy)
            self._leave(str(error))

    def _leave(self, reason: str) -> NoReturn:
        worker = self._worker
        if dask_internals.nanny_address(worker):
            news = ("restart", worker.address, reason)
            telling = dask_internals.deliver_event(worker, self.name, news)
            with suppress(OSError):
                dask_internals.run_on_loop(worker, asyncio.wait_for(telling, _SECONDS_TO_TELL))
            os._exit(1)  # The nanny starts a fresh process, and the scheduler moves the task.
        dask_internals.run_on_loop(worker, self._offer(reason))
        raise Reschedule

    def _report(self, task: str, items: float) -> None:
        """Each event costs scheduler and client a millisecond, and a batch may take less."""
        self._unreported = ("progress", task, items)
        if time.monotonic() - self._reported_at >= _SECONDS_BETWEEN_REPORTS:
            self._send_report()

    def _send_report(self) -> None:
        if self._unreported:
            self._worker.log_event(self.name, self._unreported)
            self._unreported, self._reported_at = None, time.monotonic()


def run_task(run: str, method: str, *arguments: Any) -> Any:
    """What Dask executes: a method of the run's `Tasks`."""
    return _plugin(get_worker(), run).call(method, *arguments)


async def wind_down(dask_worker: Worker, run: str) -> None:
    """For `Client.run`."""
    await asyncio.to_thread(_plugin(dask_worker, run).wind_down)


def introduction(dask_worker: Worker, run: str) -> tuple[Process, str | None]:
    """For `Client.run`: this worker's process, and why it gets no work."""
    return _process(dask_worker), _plugin(dask_worker, run).problem


def is_busy(dask_worker: Worker, run: str) -> bool:
    """For `Client.run`."""
    return _plugin(dask_worker, run).is_busy()


def statement(dask_worker: Worker, run: str) -> Statement:
    """For `Client.run`: what this worker has done."""
    return _plugin(dask_worker, run).tasks.statement()


def _process(worker: Worker) -> Process:
    return os.getpid(), dask_internals.nanny_address(worker)


def _plugin(worker: Worker, run: str) -> RunPlugin:
    plugin = dask_internals.plugins(worker)[run]
    assert isinstance(plugin, RunPlugin)
    return plugin
