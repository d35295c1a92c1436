"""Start a local cluster, or connect to an existing one."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import dask.config
from distributed import Client, LocalCluster, Security

from gpuflow.errors import ClusterError, InputError, MissingExtraError
from gpuflow.runtime.api.options import Options
from gpuflow.runtime.cluster import dask_internals, gate, nannies
from gpuflow.runtime.cluster.hosts import MONITOR_SETTING
from gpuflow.runtime.cluster.logs import log_folder
from gpuflow.runtime.execution.interruption import Interruption
from gpuflow.runtime.execution.progress import Progress
from gpuflow.runtime.planning.resources import Resources
from gpukernels.device import Gpu, cuda_install_command, find_gpus

# Nannies make glibc return memory at once, so every decoded chunk would be paged in afresh.
_KEEP_FREED_BUFFERS = {
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 32 << 20,
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 128 << 20,
}
# A pause waits for other tasks to free memory. Our workers run one, so it would last for ever.
_NEVER_PAUSE = {"distributed.worker.memory.pause": False}
# Dask would close a nanny for good if its worker is still restarting 15 s after any death.
_WAIT_FOR_RESTARTS = {"distributed.deploy.lost-worker-timeout": "52w"}
# Dask's own rates suit tasks of milliseconds, and take several percent of a core in each process.
_WATCH_LESS_OFTEN = {
    "distributed.admin.tick.interval": "250ms",
    "distributed.worker.profile.interval": "50ms",
}
_SECONDS_TO_CLOSE = 20


@contextmanager
def existing_client(options: Options) -> Iterator[Client | None]:
    """The client for the cluster that `options` name or imply, or None if there is none."""
    if options.client is not None:
        if not isinstance(options.client, Client) or options.client.asynchronous:
            raise InputError(
                f"client must be a dask.distributed.Client that is not asynchronous, not "
                f"{options.client!r}; give an address as scheduler."
            )
        if options.client.status != "running":
            raise ClusterError("The client is closed; connect a new one and run again.")
        yield options.client
    elif options.names_a_cluster:
        client = _connect(options)
        try:
            yield client
        finally:
            _disconnect(client)
    else:
        yield _current_client() if options.workers is None else None


def _current_client() -> Client | None:
    try:
        client: Client = Client.current()
    except ValueError:
        return None
    return client


def _connect(options: Options) -> Client:
    file = None if options.scheduler_file is None else os.fspath(options.scheduler_file)
    if file is not None and not Path(file).is_file():
        raise ClusterError(f"There is no scheduler file {file}; start the scheduler first.")
    try:
        return Client(options.scheduler, scheduler_file=file, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise ClusterError(
            f"Cannot reach the scheduler at {options.scheduler or file} ({error}); "
            "check that it is running there and, for TLS, that DASK_CONFIG names its credentials."
        ) from error


@contextmanager
def local_client(
    resources: Resources,
    *,
    tls: bool = True,
    dashboard: bool = True,
    logs: Path | None = None,
    progress: Progress | None = None,
) -> Iterator[Client]:
    """Start a worker per GPU, or CPU workers, listening on loopback only.

    A scheduler runs code for whoever connects, and other users share the loopback interface. With
    `tls`, only this process and its workers have the credentials.
    """
    settings: dict[str, Any] = {
        "n_workers": len(resources.devices),
        "threads_per_worker": 1,
        "memory_limit": resources.host_memory,
        "host": "127.0.0.1",
        "protocol": "tls" if tls else "tcp",
        "security": tls or Security(require_encryption=False),
        "scheduler_port": 0,
        # The dashboard ignores `host`, and would listen on every interface.
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"preload": [gate.__name__], "dashboard": False},
        # Failures reach the client, which reports them once. Workers have logs of their own.
        "silence_logs": logging.CRITICAL,
    }
    with ExitStack() as stack:
        for tuning in (_KEEP_FREED_BUFFERS, _NEVER_PAUSE, _WAIT_FOR_RESTARTS, _WATCH_LESS_OFTEN):
            stack.enter_context(dask.config.set(tuning))
        stack.enter_context(dask.config.set({gate.PAGES_ON_DEMAND: bool(dashboard)}))
        stack.enter_context(_environment_restored())
        settings["log_folder"] = logs or stack.enter_context(log_folder(None))
        progress = progress or Progress(quiet=True)
        start: Callable[..., Any] = partial(
            LocalCluster, processes=True, worker_class=nannies.CpuNanny
        )
        if resources.backend == "gpu":
            # The indices are NVML's. CUDA's own default order puts the fastest card first.
            order = {"distributed.nanny.environ.CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
            stack.enter_context(dask.config.set(order))
            stack.enter_context(dask_internals.ucx_setting_restored())
            start = _gpu_cluster(find_gpus()[: len(resources.devices)])
        dask_internals.turn_off_a_failing_monitor()
        with Interruption() as signals:
            signals.hold()  # A cluster that has half started cannot be closed.
            with progress.waiting_for("the workers to start"):
                cluster = start(**settings)
                stack.callback(_close, cluster, progress)
                client = Client(cluster, set_as_default=False)
                stack.callback(_disconnect, client)
        yield client


def _disconnect(client: Client) -> None:
    with suppress(TimeoutError):
        client.close(timeout=_SECONDS_TO_CLOSE)


def _close(cluster: LocalCluster, progress: Progress) -> None:
    """Whatever state the cluster is in, this ends, and so do its processes."""
    own = nannies.of(cluster)
    try:
        with progress.waiting_for("the workers to end"):
            cluster.close(timeout=_SECONDS_TO_CLOSE)
    except TimeoutError:
        dask_internals.stop_loop(cluster)
    finally:
        for nanny in own:
            nanny.end_process()


def _gpu_cluster(gpus: Sequence[Gpu]) -> Callable[..., Any]:
    try:
        from dask_cuda import LocalCUDACluster
    except ImportError as error:
        raise MissingExtraError(
            f"GPU workers need dask-cuda; install it with: {cuda_install_command()}"
        ) from error
    # dask-cuda sorts the names, which fails for a mixture of indices and UUIDs.
    by_uuid = any(gpu.is_slice for gpu in gpus)
    return partial(
        LocalCUDACluster,
        CUDA_VISIBLE_DEVICES=[gpu.uuid if by_uuid else gpu.selector for gpu in gpus],
        worker_class=nannies.GpuNanny,
        monitor=dask.config.get(MONITOR_SETTING),
        # Otherwise it asks for the whole card's memory, which NVML refuses under MIG.
        # GpuWorker chooses its own store.
        device_memory_limit=None,
        data=dict,
    )


@contextmanager
def _environment_restored() -> Iterator[None]:
    """Nannies and dask-cuda set OMP_NUM_THREADS and others in the client's own environment."""
    names = [*dask.config.get("distributed.nanny.pre-spawn-environ"), "RAPIDS_NO_INITIALIZE"]
    before = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
