"""Run a workflow from start to finish."""

import platform
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, Unpack, cast

from gpuflow.errors import GpuflowWarning, InputError
from gpuflow.io.paths import PathLike, absolute
from gpuflow.io.result import as_json, open_result
from gpuflow.io.source import Source
from gpuflow.runtime.api.job import Workflow
from gpuflow.runtime.api.options import Options, RunOptions
from gpuflow.runtime.cluster.clients import existing_client, local_client
from gpuflow.runtime.cluster.reporting import announcement, html_report, verdict
from gpuflow.runtime.cluster.survey import survey
from gpuflow.runtime.conductor import Conductor, Workers
from gpuflow.runtime.execution.interruption import Interruption
from gpuflow.runtime.execution.progress import Progress
from gpuflow.runtime.planning.plan import Plan, combine_plans, fits, make_plan
from gpuflow.runtime.planning.resources import Resources, local_resources
from gpuflow.runtime.resume import stamps
from gpuflow.runtime.resume.claim import claimed
from gpuflow.runtime.resume.destination import Destination
from gpuflow.runtime.resume.ledger import Record
from gpuflow.runtime.resume.stage import Stage
from gpuflow.runtime.submission import CURRENT, Controls
from gpukernels import __version__
from gpukernels.device import Device

if TYPE_CHECKING:
    import xarray as xr

# Starting workers takes about this long.
_CPU_SECONDS_WORTH_A_CLUSTER = 10
_SECONDS_NOT_WORTH_KEEPING = 60


def run(workflow: Workflow, out: PathLike, **options: Unpack[RunOptions]) -> "xr.Dataset | Plan":
    """Run a workflow and return its result, opened lazily; with ``dry_run=True``, only its `Plan`.

    An unfinished result in `out` is resumed and a finished one is left alone. One made from
    other parameters or a changed input is refused unless `overwrite` is set.
    """
    if unknown := sorted(options.keys() - RunOptions.__annotations__.keys()):
        known = ", ".join(RunOptions.__annotations__)
        raise TypeError(f"Unknown option {unknown[0]!r}; every job takes {known}.")
    checked, out = Options(**options), absolute(out)
    if checked.dry_run:
        return _dry_run(workflow, out, checked)

    controls = CURRENT.get() or Controls()
    progress = controls.progress = Progress(checked.quiet)
    destination = Destination(workflow, out, checked.overwrite)
    with controls.interruption as interruption, ExitStack() as stack:
        # A finished result needs no claim, and may be read-only.
        if not (destination.finished and destination.store is destination.out):
            stack.enter_context(claimed(out, on_loss=interruption.stop))
            destination = Destination(workflow, out, checked.overwrite)
        if destination.finished:
            _require_same_input(workflow.source, destination.finished)
            destination.store.verify(decode=False)
            destination.settle()
            progress.say(f"{destination.out.location} is already finished.")
        else:
            _compute(workflow, destination, checked, progress, interruption)
    for message in destination.out.require_attributes()["warnings"]:
        warnings.warn(message, GpuflowWarning, stacklevel=3)
    return open_result(out) if controls.opens_result else cast("xr.Dataset", None)


def _dry_run(workflow: Workflow, out: PathLike, options: Options) -> Plan:
    destination = Destination(workflow, out, options.overwrite)
    if destination.finished:
        _require_same_input(workflow.source, destination.finished)
    with existing_client(options) as client:
        if client is None:
            resources = _own_resources(workflow, options)
        else:
            resources = survey(client, _device(workflow, options), options.memory_bytes)
    return _plan(workflow, destination, resources)


def _plan(workflow: Workflow, destination: Destination, resources: Resources) -> Plan:
    jobs = workflow.outline(partial(fits, resources=resources))
    plans, stage = [], None
    for job in jobs:
        stage, units = Stage(job, destination.store, stage, scratch=True), job.units()
        records = stage.records() if destination.resumes else []
        if destination.finished:
            records = [Record(group, range(units.n_steps), 0, True) for group in units.groups]
        plans.append(make_plan(job, resources, records))
    return combine_plans(workflow, jobs, plans)


def _compute(
    workflow: Workflow,
    destination: Destination,
    options: Options,
    progress: Progress,
    interruption: Interruption,
) -> None:
    began = time.monotonic()
    source = workflow.source
    with ExitStack() as stack:
        workers = _find_workers(workflow, destination, options, interruption, stack)
        for line in announcement(workers.resources, workers.client):
            progress.say(line)
        destination.begin()
        if workers.client is not None and options.report is not None:
            heading = f"{workflow.name} of {source.location}\n{as_json(workflow.parameters())}"
            stack.enter_context(html_report(workers.client, options.report, heading))
        stages = Conductor(destination, workers, options, progress, interruption)
        for each in (source, *workflow.other_sources().values()):
            for message in each.warnings:
                stages.warn(message)
        with interruption.watching():
            before = stages.audit(source)
            for message in _missing_chunks(source, before):
                stages.warn(message)
            _conduct(workflow, stages, destination)
            stamp = stamps.summed_up(stages.audit(source))
        stamps.require_unchanged(source, stamps.summed_up(before), stamp)

    seconds = time.monotonic() - began
    destination.finish(
        {
            "input_stamp": f"{stamp:032x}",
            "versions": _versions(),
            "backend": workers.resources.backend,
            "devices": workers.resources.devices,
            "cpu_fallback": workers.resources.fallback,
            "seconds": round(seconds, 3),
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            **vars(stages.account),
        }
    )
    limit = verdict(stages.account.task_seconds, workers.resources)
    progress.say(f"Wrote {destination.out.location} in {seconds:.1f} s. {limit}".rstrip())


def _conduct(workflow: Workflow, stages: Conductor, destination: Destination) -> None:
    """Some bad input shows only once work has begun. Correcting it should need no --overwrite."""
    began = time.monotonic()
    try:
        workflow.conduct(stages)
    except InputError:
        if not destination.resumes and time.monotonic() - began < _SECONDS_NOT_WORTH_KEEPING:
            with suppress(OSError):
                destination.mark_false_start()
        raise


def _device(workflow: Workflow, options: Options) -> Device:
    return options.device if workflow.uses_gpu else "cpu"


def _own_resources(workflow: Workflow, options: Options) -> Resources:
    workers = options.workers
    is_small = workflow.cpu_seconds() < _CPU_SECONDS_WORTH_A_CLUSTER
    if workers is None and options.report is None and is_small:
        workers = 0
    probe = workers == 0 and not options.dry_run
    return local_resources(_device(workflow, options), workers, options.memory_bytes, probe=probe)


def _find_workers(
    workflow: Workflow,
    destination: Destination,
    options: Options,
    interruption: Interruption,
    stack: ExitStack,
) -> Workers:
    """Connect to workers or start them. What cannot fit is refused before anything is written."""
    if client := stack.enter_context(existing_client(options)):
        device = _device(workflow, options)
        resources = survey(client, device, options.memory_bytes, interruption.raise_if_due)
        _plan(workflow, destination, resources)
        return Workers(resources, client)
    resources = _own_resources(workflow, options)
    _plan(workflow, destination, resources)
    if resources.in_process:
        return Workers(resources)
    client = stack.enter_context(local_client(resources, tls=options.tls))
    if resources.backend == "gpu":
        resources = survey(client, options.device, options.memory_bytes)
    return Workers(resources, client, is_ours=True)


def _require_same_input(source: Source, finished: dict[str, Any]) -> None:
    present = stamps.summed_up(stamps.of_source(source))
    stamps.require_unchanged(source, int(finished["input_stamp"], 16), present)


def _missing_chunks(source: Source, audits: Sequence[stamps.Audit]) -> Iterator[str]:
    if example := next((audit.missing for audit in audits if audit.missing), None):
        yield (
            f"{source.location} lacks chunks, such as {example}, which were read as its fill "
            "value; that is right only if they were left out for holding nothing else."
        )


def _versions() -> dict[str, str]:
    packages = {
        name: import_module(name).__version__ for name in ("dask", "numba", "numpy", "zarr")
    }
    return {"gpuflow": __version__, "python": platform.python_version(), **packages}
