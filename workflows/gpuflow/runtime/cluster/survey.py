"""Ask a cluster's workers what they have, and make each GPU prove itself."""

import asyncio
import os
import pkgutil
import socket
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from uuid import uuid4

from distributed import Client, Worker
from distributed.system import MEMORY_LIMIT

from gpuflow.errors import ClusterError, GpuflowWarning
from gpuflow.runtime.cluster import dask_internals
from gpuflow.runtime.cluster.cores import Cores, even_share, own_cores
from gpuflow.runtime.execution.progress import Progress
from gpuflow.runtime.planning.resources import Resources, refuse_or_fall_back
from gpukernels import __version__
from gpukernels.device import Device, GpuUnavailableError, WorkingGpu, find_gpus, probe_gpu
from gpukernels.device.threads import default_threads

_SECONDS_FOR_FIRST_WORKER = 600


@dataclass(frozen=True)
class _Answer:
    host: str
    cores: Cores
    thread_limit: int | None
    threads: int
    memory: int
    gpu: WorkingGpu | None = None
    gpu_uuid: str | None = None
    problem: str | None = None


async def _examine(dask_worker: Worker, device: Device) -> _Answer:
    gpu = uuid = problem = None
    if device != "cpu":
        uuid = next((found.uuid for found in find_gpus()), None)
        try:
            gpu = await asyncio.to_thread(probe_gpu)
        except GpuUnavailableError as error:
            problem = str(error)
    memory = dask_internals.memory_limit(dask_worker) or MEMORY_LIMIT
    threads = dask_internals.thread_count(dask_worker)
    limit = default_threads() if "NUMBA_NUM_THREADS" in os.environ else None
    return _Answer(socket.gethostname(), own_cores(), limit, threads, memory, gpu, uuid, problem)


def survey(
    client: Client,
    device: Device,
    memory_limit: int | None,
    progress: Progress | None = None,
    while_waiting: Callable[[], None] = lambda: None,
) -> Resources:
    """The resources of the workers that can do the job.

    Waits for a first worker, unless `while_waiting` raises.
    """
    progress = progress or Progress(quiet=True)
    # An adaptive cluster starts a worker only for a task, and keeps one that holds a result.
    call = client.submit(abs, 0, key=f"gpuflow-wake-{uuid4().hex}")
    try:
        _wait_for_a_worker(client, progress, while_waiting)
        with progress.waiting_for("the workers to answer"):
            _require_our_version(client)
            answers: dict[str, _Answer] = client.run(_examine, device=device, on_error="ignore")
    finally:
        call.release()
    if not answers:
        raise ClusterError("The cluster's workers do not answer; restart them and run again.")
    gpus = {address: answer.gpu for address, answer in answers.items() if answer.gpu}
    failed = {address: answer for address, answer in answers.items() if answer.problem}
    fallback = None
    if gpus:
        _warn_about_shared_gpus([answers[address] for address in gpus])
    elif failed:
        reasons = " and ".join(sorted({str(answer.problem) for answer in failed.values()}))
        fallback = refuse_or_fall_back(device, f"on the workers, {reasons}")

    usable = [answers[address] for address in gpus or answers]
    return Resources(
        backend="gpu" if gpus else "cpu",
        devices=[gpu.name for gpu in gpus.values()] or ["CPU"] * len(usable),
        threads=_threads_each(usable),
        host_memory=min(min(a.memory, memory_limit or a.memory) for a in usable),
        gpu_memory=min((gpu.free_memory for gpu in gpus.values()), default=None),
        fallback=fallback,
        gpu_passed_over=bool(fallback) and any(answer.gpu_uuid for answer in usable),
    )


def _wait_for_a_worker(client: Client, progress: Progress, check: Callable[[], None]) -> None:
    deadline = time.monotonic() + _SECONDS_FOR_FIRST_WORKER
    while not client.nthreads():
        # Workers that have been asked for may spend hours in a queue.
        if time.monotonic() > deadline and not getattr(client.cluster, "plan", None):
            raise ClusterError("The cluster has no workers; start some and run again.")
        progress.waits_for("the cluster's first worker")
        check()
        time.sleep(0.2)
    progress.waits_for(None)


def _threads_each(answers: Sequence[_Answer]) -> int:
    """A host's workers share its cores and ``NUMBA_NUM_THREADS``, but keep their Dask threads."""
    hosts = defaultdict(list)
    for answer in answers:
        hosts[answer.host].append(answer)
    threads = []
    for neighbours in hosts.values():
        limits = [a.thread_limit // len(neighbours) for a in neighbours if a.thread_limit]
        share = min([even_share([a.cores for a in neighbours]), *limits])
        threads += [max(a.threads, share) for a in neighbours]
    return min(threads)


def _require_our_version(client: Client) -> None:
    # Asked with the standard library, since our own functions may not exist there.
    found = client.run(pkgutil.resolve_name, "gpuflow:__version__", on_error="return")
    for address, version in found.items():
        if version != __version__ and not isinstance(version, OSError):
            has = f"gpuflow {version}" if isinstance(version, str) else f"no gpuflow ({version})"
            raise ClusterError(
                f"Worker {address} has {has} and this client has gpuflow {__version__}; "
                "install the same version on every worker."
            )


def _warn_about_shared_gpus(answers: list[_Answer]) -> None:
    """This happens when CUDA starts before a worker is given its device."""
    places = Counter(
        (a.host, a.gpu.pci_bus_id)
        for a in answers
        if a.gpu and not str(a.gpu_uuid).startswith("MIG-")  # slices share a bus address
    )
    for (host, bus), count in places.items():
        if count > 1:
            warnings.warn(
                f"{count} workers on {host} share GPU {bus}; unless that is intended, "
                "start them with 'dask cuda worker'.",
                GpuflowWarning,
                stacklevel=2,
            )
