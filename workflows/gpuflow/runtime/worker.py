"""A run as a Dask worker sees it."""

import asyncio
import os
import signal
import threading
import time
from types import FrameType
from typing import Any

from distributed import Reschedule, Worker, WorkerPlugin, get_worker

from gpuflow.runtime.tasks import Assignment, StoppedError, Tasks
from gpukernels.device import Backend, GpuUnavailableError, probe_gpu

_SECONDS_TO_DIE = 10


def slot(backend: Backend) -> dict[str, float]:
    """The Dask resource that a task takes.

    A worker gets one, once it has proved its device. It therefore runs one task at a time, with
    all the threads and memory that the plan counts on.
    """
    return {f"gpuflow-{backend}": 1}


class RunPlugin(WorkerPlugin):
    """Brings a run to every worker, including those that join or restart later."""

    def __init__(self, name: str, assignment: Assignment, backend: Backend, is_ours: bool) -> None:
        self.name = name
        self._assignment = assignment
        self._backend = backend
        self._is_ours = is_ours

    async def setup(self, worker: Worker) -> None:
        """Prove the device, then offer this worker for tasks."""
        self.tasks = Tasks(self._assignment, lambda *news: worker.log_event(self.name, news))
        self._busy = threading.Lock()
        self._terminating = self._has_saved = False
        self._earlier_handler: Any = None
        if threading.current_thread() is threading.main_thread():
            self._earlier_handler = signal.signal(signal.SIGTERM, self._on_sigterm)
            if self._is_ours:
                # Ctrl-C reaches the whole process group; the client winds the run down.
                signal.signal(signal.SIGINT, signal.SIG_IGN)
        offer = slot(self._backend)
        if self._backend == "gpu":
            try:
                await asyncio.to_thread(probe_gpu)
            except GpuUnavailableError:
                offer = dict.fromkeys(offer, 0)
        # Setting it again would make the scheduler forget what other runs are using.
        if not offer.items() <= worker.state.total_resources.items():
            await worker.set_resources(**offer)

    def teardown(self, worker: Worker) -> None:
        """End any task still running, and hand SIGTERM back."""
        self.tasks.stop.set()
        if (
            self._earlier_handler is not None
            and signal.getsignal(signal.SIGTERM) == self._on_sigterm
        ):
            signal.signal(signal.SIGTERM, self._earlier_handler)

    def call(self, method: str, *arguments: Any) -> Any:
        """Run one task."""
        try:
            with self._busy:
                return getattr(self.tasks, method)(*arguments)
        except StoppedError:
            if not self._terminating:
                raise
        # Only this worker is going. The job is not at fault, and continues elsewhere.
        time.sleep(_SECONDS_TO_DIE)
        raise Reschedule

    def wind_down(self) -> None:
        """Stop at the next batch, and return once all that this worker has done is saved."""
        self.tasks.stop.set()
        with self._busy:
            self.tasks.save_waiting()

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


def _plugin(worker: Worker, run: str) -> RunPlugin:
    plugin = worker.plugins[run]
    assert isinstance(plugin, RunPlugin)
    return plugin
