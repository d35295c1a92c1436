"""Run a job from start to finish."""

import copy
import logging
import platform
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from importlib import import_module
from typing import TYPE_CHECKING, Any, Unpack

from distributed import Client, performance_report

from gpuflow.errors import GpuflowWarning
from gpuflow.io.paths import PathLike
from gpuflow.io.result import open_result
from gpuflow.runtime import stamps
from gpuflow.runtime.cluster import existing_client, local_client
from gpuflow.runtime.destination import Destination, claimed
from gpuflow.runtime.executors import Executor, InProcess, OnCluster
from gpuflow.runtime.interruption import Interruption
from gpuflow.runtime.job import Job
from gpuflow.runtime.ledger import Record
from gpuflow.runtime.options import Options, RunOptions
from gpuflow.runtime.plan import Plan, make_plan
from gpuflow.runtime.progress import Progress
from gpuflow.runtime.resources import Resources, local_resources
from gpuflow.runtime.survey import survey
from gpuflow.runtime.tasks import Assignment, Stored, progress_key
from gpukernels import __version__
from gpukernels.device import Device

if TYPE_CHECKING:
    import xarray as xr

logger = logging.getLogger("gpuflow")

# Starting workers takes about as long as one process needs for this much.
_BYTES_WORTH_A_CLUSTER = 4 << 30
_STEPS_PER_AUDIT = 10_000


def run(job: Job, out: PathLike, **options: Unpack[RunOptions]) -> "xr.Dataset | Plan":
    """Run `job` and return its result, opened lazily; with ``dry_run=True``, only its `Plan`.

    An unfinished result in `out` is resumed and a finished one is left alone. One made from
    other parameters or a changed input is refused unless `overwrite` is set.
    """
    if unknown := sorted(options.keys() - RunOptions.__annotations__.keys()):
        known = ", ".join(RunOptions.__annotations__)
        raise TypeError(f"Unknown option {unknown[0]!r}; every job takes {known}.")
    checked = Options(**options)
    if checked.dry_run:
        return _dry_run(job, out, checked)

    progress = Progress(checked.quiet)
    destination = Destination(job, out, checked.overwrite)
    with Interruption() as interruption, ExitStack() as stack:
        # A finished result needs no claim, and may be read-only.
        if not (destination.finished and destination.store is destination.out):
            stack.enter_context(claimed(out))
            destination = Destination(job, out, checked.overwrite)
        if destination.finished:
            _require_same_input(job, destination.finished)
            destination.settle()
            progress.say(f"{destination.out.location} is already finished.")
        else:
            _compute(job, destination, checked, progress, interruption)
    result = open_result(out)
    for message in result.attrs["warnings"]:
        warnings.warn(message, GpuflowWarning, stacklevel=3)
    return result


def _dry_run(job: Job, out: PathLike, options: Options) -> Plan:
    destination = Destination(job, out, options.overwrite)
    if destination.finished:
        _require_same_input(job, destination.finished)
    with existing_client(options) as client:
        if client is None:
            resources = _own_resources(job, options)
        else:
            resources = survey(client, _device(job, options), options.memory_bytes)
    return make_plan(job, resources, destination.records())


def _compute(
    job: Job,
    destination: Destination,
    options: Options,
    progress: Progress,
    interruption: Interruption,
) -> None:
    began = time.monotonic()
    records = destination.records()
    with ExitStack() as stack:
        client, is_ours, resources = _find_workers(job, options, records, stack)
        plan = make_plan(job, resources, records)
        _announce(plan, client, progress)

        destination.begin()
        shared = job
        if client is not None:
            shared = copy.copy(job)
            shared.source = job.source.shared_through(destination.ledger.folder)
        assignment = Assignment(
            shared, destination.store, destination.ledger, options.checkpoint_every
        )
        if client is not None and options.report is not None:
            stack.enter_context(_reporting(client, options.report))
        executor: Executor
        if client is None:
            executor = InProcess(assignment, progress.update)
        else:
            executor = OnCluster(assignment, progress.update, client, resources.backend, is_ours)
        stack.enter_context(executor)
        interruption.divert_to(executor.request_stop)

        marks = [record for record in records if record.stored]
        _require_current(job, marks, executor)
        stored = _execute(job, plan, marks, executor, progress)
        slabs = stamps.slabs(job.source)
        audits = executor.gather([executor.submit("audit_slab", first) for first in slabs])
        # Last, so that it vouches for the audits and for input that changed while it was read.
        _require_current(job, [*marks, *(s.mark for s in stored)], executor)

    seconds = time.monotonic() - began
    reused = sum(len(m.parts) * len(m.steps) for m in marks) + sum(s.units_reused for s in stored)
    destination.finish(
        {
            "input_stamp": f"{stamps.joined(audit.stamp for audit in audits):032x}",
            "versions": _versions(),
            "backend": resources.backend,
            "devices": resources.devices,
            "cpu_fallback": resources.fallback,
            "units": plan.n_units,
            "units_reused": reused,
            "tasks": plan.n_tasks,
            "merge_levels": max((s.merge_levels for s in stored), default=0),
            "seconds": round(seconds, 3),
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "warnings": [*_missing_chunks(job, audits), *job.finish(destination.store)],
        }
    )
    progress.say(f"Wrote {destination.out.location} in {seconds:.1f} s.")


def _device(job: Job, options: Options) -> Device:
    return options.device if job.uses_gpu else "cpu"


def _own_resources(job: Job, options: Options) -> Resources:
    workers = options.workers
    if workers is None and options.report is None and job.source.nbytes < _BYTES_WORTH_A_CLUSTER:
        workers = 0
    probe = workers == 0 and not options.dry_run
    return local_resources(_device(job, options), workers, options.memory_bytes, probe=probe)


def _find_workers(
    job: Job, options: Options, records: Sequence[Record], stack: ExitStack
) -> tuple[Client | None, bool, Resources]:
    """The client if there is a cluster, whether we started that, and what it has."""
    if client := stack.enter_context(existing_client(options)):
        return client, False, survey(client, _device(job, options), options.memory_bytes)
    resources = _own_resources(job, options)
    if resources.in_process:
        return None, False, resources
    make_plan(job, resources, records)  # Refuse what cannot fit before starting anything.
    client = stack.enter_context(local_client(resources))
    if resources.backend == "gpu":
        resources = survey(client, options.device, options.memory_bytes)
    return client, True, resources


def _announce(plan: Plan, client: Client | None, progress: Progress) -> None:
    resources = plan.resources
    if resources.fallback:
        level = logging.WARNING if resources.gpu_passed_over else logging.INFO
        logger.log(level, "Using the CPU: %s.", resources.fallback)
    unremarkable = resources.fallback and not resources.gpu_passed_over
    progress.say(f"Running on {resources}{f', as {resources.fallback}' if unremarkable else ''}.")
    if client is not None and client.dashboard_link:
        progress.say(f"Dashboard: {client.dashboard_link}")
    if plan.n_units_done:
        progress.say(f"Resuming: {plan.n_units_done:,} of {plan.n_units:,} work units are done.")


def _execute(
    job: Job, plan: Plan, marks: Sequence[Record], executor: Executor, progress: Progress
) -> list[Stored]:
    units = job.units()
    done = [(m.parts, m.steps) for m in marks] + [
        (b.parts, s) for b in plan.bundles for s in b.saved
    ]
    total = round(sum(job.load(group, range(units.n_steps)).items for group in units.groups))
    progress.begin(job.name, job.item, total, {progress_key(*d): job.load(*d).items for d in done})
    stored = None
    try:
        handles = [executor.submit("store", executor.reduce(bundle)) for bundle in plan.bundles]
        stored = executor.gather(handles)
    finally:
        progress.end(complete=stored is not None)
    return stored


def _require_current(job: Job, marks: Sequence[Record], executor: Executor) -> None:
    """Check that stored parts were made from the input as it is now."""
    units = job.units()
    steps = range(units.n_steps)
    pieces = [steps[start : start + _STEPS_PER_AUDIT] for start in steps[::_STEPS_PER_AUDIT]]
    recorded = [(units.group_of(mark.parts), mark.stamp) for mark in marks]
    groups = list(dict.fromkeys(group for group, _ in recorded))
    handles = [executor.submit("audit", group, piece) for group in groups for piece in pieces]
    digests = iter(executor.gather(handles))
    present = {group: stamps.joined(next(digests) for _ in pieces) for group in groups}
    for group, stamp in recorded:
        stamps.require_unchanged(job, stamp, present[group])


def _require_same_input(job: Job, finished: dict[str, Any]) -> None:
    audits = (stamps.of_slab(job.source, first) for first in stamps.slabs(job.source))
    present = stamps.joined(audit.stamp for audit in audits)
    stamps.require_unchanged(job, int(finished["input_stamp"], 16), present)


def _missing_chunks(job: Job, audits: Sequence[stamps.Audit]) -> Iterator[str]:
    if example := next((audit.missing for audit in audits if audit.missing), None):
        yield (
            f"{job.source.location} lacks chunks, such as {example}, which were read as its fill "
            "value; that is right only if they were left out for holding nothing else."
        )


@contextmanager
def _reporting(client: Client, path: PathLike) -> Iterator[None]:
    with client.as_current(), performance_report(str(path), mode="inline"):
        yield


def _versions() -> dict[str, str]:
    packages = {
        name: import_module(name).__version__ for name in ("dask", "numba", "numpy", "zarr")
    }
    return {"gpuflow": __version__, "python": platform.python_version(), **packages}
