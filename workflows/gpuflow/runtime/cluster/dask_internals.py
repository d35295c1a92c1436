"""Every use of what Dask and dask-cuda do not document, each with its reason.

Written for dask and distributed 2026.7.1 and dask-cuda 26.10. Before raising those bounds in
pyproject.toml, run tests/gpuflow/runtime, which holds each of these against the real libraries.
"""

import asyncio
import atexit
import gc
import re
import ssl
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, TypeAlias

import dask.config
import psutil
import pynvml
from distributed import Client, Nanny, Scheduler, Worker, performance_report
from distributed.core import Status
from distributed.diagnostics import nvml
from distributed.worker import DEFAULT_METRICS, DEFAULT_STARTUP_INFORMATION
from tornado.ioloop import PeriodicCallback
from tornado.iostream import SSLIOStream

from gpuflow.runtime.cluster.logs import log_to
from gpuflow.runtime.cluster.spawning import sheltered_spawn

Metrics: TypeAlias = Mapping[str, Callable[[Worker], float]]

# Dask does not count an orderly close against a task, so without a limit one could loop for ever.
_REPLACEMENTS = 3
_MS_BETWEEN_LOOKS = 250
_SECONDS_FOR_A_REPORT = 300
_ANY_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


# A worker


def thread_count(worker: Worker) -> int:
    """How many tasks Dask would run at once. Only the worker's state machine says."""
    return worker.state.nthreads


def memory_limit(worker: Worker) -> int | None:
    """The bytes that it may use, if limited. Only its memory manager says."""
    return worker.memory_manager.memory_limit


def plugins(worker: Worker) -> Mapping[str, object]:
    """Its plugins by name. A task has no other way to the state that a plugin keeps."""
    return worker.plugins


def nanny_address(worker: Worker) -> str | None:
    """Of what will start it again if it exits, if anything will."""
    return str(worker.nanny) if worker.nanny else None


def is_closing(worker: Worker) -> bool:
    """A plugin's ``teardown`` is not told whether the plugin or the whole worker is going."""
    return worker.status is Status.closing


def cancellation_check(worker: Worker) -> Callable[[], bool]:
    """Tells whether the calling task is no longer wanted. Dask cannot interrupt one that runs."""
    key = worker.get_current_task()

    def is_cancelled() -> bool:
        task = worker.state.tasks.get(key)
        return task is None or task.state == "cancelled"

    return is_cancelled


async def offer_resources(worker: Worker, amounts: Mapping[str, float]) -> None:
    """Set a worker's resources, and get it the waiting tasks that need them."""
    # Setting any makes the scheduler forget what other runs are using.
    if changed := dict(amounts.items() - worker.state.total_resources.items()):
        await worker.set_resources(**changed)
        if worker.status == Status.running:
            # The scheduler looks at waiting tasks again only when a worker starts to run.
            worker.status = Status.paused
            worker.status = Status.running


async def deliver_event(worker: Worker, topic: str, event: object) -> None:
    """Return once the scheduler has the event. One from `Worker.log_event` dies with a worker."""
    await worker.scheduler.log_event(topic=topic, msg=event)


def run_on_loop(worker: Worker, work: Coroutine[Any, Any, None]) -> None:
    """From a task's thread, run `work` on the worker's event loop and wait for it."""
    asyncio.run_coroutine_threadsafe(work, worker.loop.asyncio_loop).result()  # type: ignore[attr-defined]


def add_metrics(worker: Worker, metrics: Metrics) -> None:
    """Add columns to the dashboard. Dask takes them only when a worker is made.

    The dict is replaced, never changed: a heartbeat awaits the GPU's metric in the middle of a
    loop over it, and closes the worker if that loop raises.
    """
    worker.metrics = {**worker.metrics, **metrics}


def remove_metrics(worker: Worker, metrics: Metrics) -> None:
    """Undo `add_metrics`, except for names that another run has taken since."""
    worker.metrics = {
        name: metric for name, metric in worker.metrics.items() if metrics.get(name) is not metric
    }


# A scheduler


def http_server(scheduler: Scheduler) -> Any:
    """The Tornado server of its dashboard and of all its other routes."""
    return scheduler.http_server


def add_dashboard(scheduler: Scheduler) -> None:
    """Give a running scheduler the pages that ``dashboard=True`` would have given it."""
    from distributed.dashboard.scheduler import connect

    connect(scheduler.http_application, scheduler.http_server, scheduler)


def take_from_paused_workers(dask_scheduler: Scheduler, run: str) -> None:
    """For `Client.run_on_scheduler`: place the run's tasks anew that wait on a paused worker.

    Dask leaves them there, and steals only from workers that look overloaded.
    """
    for worker in list(dask_scheduler.workers.values()):
        if worker.status is Status.paused:
            for task in worker.processing - worker.executing.keys():
                if run in str(task.key):
                    stimulus = f"gpuflow-paused-{time.time()}"
                    dask_scheduler._reschedule(task.key, worker.address, stimulus_id=stimulus)


async def exit_codes(
    dask_scheduler: Scheduler, processes: Mapping[str, tuple[int, str]], seconds: float
) -> dict[str, int]:
    """For `Client.run_on_scheduler`: how workers ended, given each one's process and nanny.

    Only a nanny's log says so. `Client.get_worker_logs` reaches no nanny whose worker is gone.
    """
    codes: dict[str, int] = {}

    async def ask(worker: str, process: int, nanny: str) -> None:
        death = re.compile(
            rf"process {process} (?:was killed by (signal)|exited with status) (\d+)"
        )
        with suppress(OSError):  # Its machine may be gone too.
            async with asyncio.timeout(seconds):
                while not (found := death.search(str(await dask_scheduler.rpc(nanny).get_logs()))):
                    await asyncio.sleep(_MS_BETWEEN_LOOKS / 1000)
                codes[worker] = -int(found[2]) if found[1] else int(found[2])

    await asyncio.gather(*(ask(worker, *each) for worker, each in processes.items()))
    return codes


# A client


def call_within(client: Client, call: Callable[[], Any], seconds: float) -> Any:
    """Most methods take no time limit, but on the client's own loop they give an awaitable."""

    async def bounded() -> Any:
        return await asyncio.wait_for(call(), seconds)

    return client.sync(bounded)


def begin_call(client: Client, call: Callable[[], Any]) -> "Future[Any]":
    """Like `call_within`, for a caller that has other things to watch meanwhile."""

    async def awaited() -> Any:
        return await call()

    return asyncio.run_coroutine_threadsafe(awaited(), client.loop.asyncio_loop)  # type: ignore[union-attr]


def is_connected(client: Client) -> bool:
    """Whether the scheduler is there. A request to one that has gone waits half a minute."""
    stream = client.scheduler_comm
    return client.status == "running" and stream is not None and not stream.closed()


@contextmanager
def performance_report_with(client: Client, path: str, heading_html: str) -> Iterator[None]:
    """Save Dask's report. Its own ``with`` would quote the calling code instead of a heading."""
    report = performance_report(path, mode="inline")
    with client.as_current():
        client.sync(report.__aenter__)
        try:
            yield
        finally:
            with suppress(TimeoutError, ConnectionError):  # The cluster may be what failed.
                save = partial(report.__aexit__, None, None, None, code=heading_html)
                call_within(client, save, _SECONDS_FOR_A_REPORT)


# Starting workers


class Exit(NamedTuple):
    """The end of a worker's process. `memory` is what it last used, in bytes."""

    address: str | None
    process: int | None
    code: int
    memory: int
    limit: int | None
    was_over_limit: bool


class OwnNanny(Nanny):
    """The nanny of a cluster that gpuflow starts. No option or plugin reaches these moments."""

    worker_class: type[Worker] = Worker

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        # A dashboard for each worker would import Bokeh there. The scheduler's shows them all.
        settings |= {"dashboard": False, "worker_class": self.worker_class}
        super().__init__(*arguments, **settings)
        self._replacements_left = _REPLACEMENTS
        self._starting = asyncio.Lock()
        self._last_process: int | None = None
        self._last_memory = 0
        self.periodic_callbacks["gpuflow"] = PeriodicCallback(self._look, _MS_BETWEEN_LOOKS)

    def on_death(self, exit: Exit) -> None:
        """Called if the worker's process ends while the cluster still wants it."""

    def _look(self) -> None:
        with suppress(psutil.Error):
            if self.pid:
                self._last_process = self.pid
                self._last_memory = psutil.Process(self.pid).memory_info().rss

    def _on_worker_exit_sync(self, exitcode: int) -> None:
        if self.status not in (Status.closing, Status.closed):
            memory, process = self.memory_manager, self._last_process
            was_over = memory._last_terminated_pid == process
            address, used = self.worker_address, self._last_memory
            self.on_death(Exit(address, process, exitcode, used, memory.memory_limit, was_over))
        super()._on_worker_exit_sync(exitcode)  # type: ignore[no-untyped-call]

    def close_gracefully(self, reason: str = "nanny-close-gracefully") -> None:
        """A worker asks not to be restarted after any broken stream or failed heartbeat.

        Nobody would add another to this cluster, which ends its nannies by `close`.
        """
        if self._replacements_left:
            self._replacements_left -= 1
        else:
            super().close_gracefully(reason)

    async def instantiate(self) -> Status:
        """Start the worker's process, at first and after each death.

        A worker can die before the nanny has read that it is up. If the next start began while
        that one still waits, it would take the new worker's word, which comes only once. The
        nanny would then wait for ever, and so would whoever closes it.
        """
        async with self._starting:
            if self.status in (Status.closing, Status.closed):
                return Status.closed
            with sheltered_spawn():
                status = await super().instantiate()
            self._look()
            return status


class Unseen(Worker):
    """With `log`, a worker that serves no pages. No option keeps Dask from serving some."""

    def __init__(self, *arguments: Any, log: str | None = None, **settings: Any) -> None:
        self._is_unseen = log is not None
        super().__init__(*arguments, **settings)
        if log is not None:  # Only now, since Dask has just silenced its loggers.
            log_to(log)
            atexit.register(gc.freeze)  # A last collection would take half a second.

    def start_http_server(self, *arguments: Any, **settings: Any) -> None:
        """Dask relies on the server's existence, but not on its listening."""
        super().start_http_server(*arguments, **settings)  # type: ignore[no-untyped-call]
        if self._is_unseen:
            self.http_server.stop()


def stop_loop(cluster: Any) -> None:
    """Give up on a cluster that does not close, so that Dask does not try again at exit."""
    cluster.status = Status.closed
    with suppress(TimeoutError, RuntimeError):
        cluster._loop_runner.stop(timeout=1)


def turn_off_a_failing_monitor() -> None:
    """Keep Dask from watching this process's GPU if NVML refuses to describe it.

    No scheduler, nanny or worker would start. That happens under MIG, after a driver update, and
    when ``CUDA_VISIBLE_DEVICES`` does not begin with a GPU's index or whole UUID.
    """
    try:
        if nvml.device_get_count():
            nvml.one_time()
            nvml.real_time()
    except (pynvml.NVMLError, ValueError):
        # Dask reads its setting once in a process, and may have done so already.
        nvml.NVML_STATE = nvml.NVMLState.DISABLED_CONFIG
        DEFAULT_METRICS.pop("gpu", None)
        DEFAULT_STARTUP_INFORMATION.pop("gpu", None)


def without_cpu_affinity(worker_plugins: Iterable[Any]) -> tuple[Any, ...]:
    """Drop dask-cuda's plugin that takes the GPU's socket, whichever cores the job was given."""
    from dask_cuda.plugins import CPUAffinity

    return tuple(plugin for plugin in worker_plugins if not isinstance(plugin, CPUAffinity))


def ucx_setting_restored() -> dask.config.set:
    """`LocalCUDACluster` overwrites this setting for good, even where UCX is not used."""
    return dask.config.set({"distributed-ucxx": dask.config.get("distributed-ucxx", {})})


# The profiler

_sample_frames = sys._current_frames
_sampling = threading.RLock()


def make_the_profiler_safe() -> None:
    """Keep Dask's profiler from deadlocking Python 3.11.0 to 3.11.8.

    There `sys._current_frames`, which it calls many times a second, can start a garbage
    collection while it holds the lock on the thread list. If a thread starts or ends meanwhile,
    as our readers do, the process hangs for good (CPython gh-106883). Later versions hold the
    collector off during the call, and so does this.
    """
    if sys.version_info[:3] < (3, 11, 9):
        sys._current_frames = _sample_without_collecting


def _sample_without_collecting() -> dict[int, FrameType]:
    with _sampling:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return _sample_frames()
        finally:
            if was_enabled:
                gc.enable()


# TLS


def _close_and_forget_errors(stream: SSLIOStream) -> None:
    """Keep one broken connection from breaking all the others of its thread.

    With recent versions of OpenSSL, Python leaves a failed system call in the thread's queue of
    errors, and reports it again for any read that finds no data (CPython gh-148594). Healthy
    workers are then dropped. Making a TLS object empties that queue.
    """
    super(SSLIOStream, stream).close_fd()
    _ANY_CONTEXT.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_hostname="localhost")


# Here, because the clients, schedulers and workers of a job all import this module.
make_the_profiler_safe()
SSLIOStream.close_fd = _close_and_forget_errors  # type: ignore[method-assign, assignment]
