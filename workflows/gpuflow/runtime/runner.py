"""Run a workflow from start to finish.

Dask is imported only for a cluster, since that takes longer than many a job in this process.
"""

import platform
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache, partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, Unpack, cast

from gpuflow.errors import GpuflowWarning, InputError, ResultConflictError
from gpuflow.io.paths import PathLike, absolute
from gpuflow.io.result import as_json, open_result
from gpuflow.io.source import Source
from gpuflow.runtime.api.job import Workflow
from gpuflow.runtime.api.options import Options, RunOptions
from gpuflow.runtime.cluster.logs import log_folder, remove_routine_logs
from gpuflow.runtime.cluster.losses import summed_up
from gpuflow.runtime.cluster.reporting import announcement, html_report, verdict
from gpuflow.runtime.conductor import Conductor, Workers
from gpuflow.runtime.execution.interruption import Interruption
from gpuflow.runtime.execution.progress import Progress
from gpuflow.runtime.planning.plan import Plan, combine_plans, fits, make_plan
from gpuflow.runtime.planning.resources import Resources, counted, local_resources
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
    from distributed import Client

# Workers take a second or two to start.
_CPU_SECONDS_WORTH_A_CLUSTER = 10
# On a few cores they are no faster than this process's threads. A long job still gains the
# dashboard, and outlives a crash.
_FEW_CORES, _CPU_SECONDS_WORTH_A_CLUSTER_ON_FEW_CORES = 4, 60
_SECONDS_NOT_WORTH_KEEPING = 60


def run(workflow: Workflow, out: PathLike, **options: Unpack[RunOptions]) -> "xr.Dataset | Plan":
    """Run a workflow and return its result, opened lazily; with ``dry_run=True``, only its `Plan`.

    An unfinished result in `out` is resumed and a finished one is checked and reused. One made
    from other parameters or a changed input is refused unless `overwrite` is set.
    """
    if unknown := sorted(options.keys() - RunOptions.__annotations__.keys()):
        known = ", ".join(RunOptions.__annotations__)
        raise TypeError(f"Unknown option {unknown[0]!r}; every job takes {known}.")
    checked, out = Options(**options), absolute(out)
    if checked.dry_run:
        return _dry_run(workflow, out, checked)

    controls = CURRENT.get() or Controls()
    progress = controls.progress = Progress(checked.quiet)
    look = partial(Destination, workflow, out, checked.overwrite, controls.other_files)
    destination = look()
    with controls.interruption as interruption, ExitStack() as stack:
        session = _Session(workflow, checked, progress, interruption)

        def claim() -> None:
            with progress.waiting_for(f"the lease of an earlier run on {out} to lapse"):
                stack.enter_context(claimed(out, on_loss=interruption.stop))

        # A finished result that is whole needs no claim, and may be read-only.
        is_claimed = not (destination.finished and destination.store is destination.out)
        if is_claimed:
            claim()
            destination = look()
        if destination.finished and destination.store is not destination.out:
            destination.settle()  # A run was stopped while it put this in place.
            destination = look()
        if destination.finished:
            session.reuse(destination, (lambda: None) if is_claimed else claim)
        else:
            session.compute(destination)
    for message in destination.out.require_attributes()["warnings"]:
        warnings.warn(message, GpuflowWarning, stacklevel=3)
    return open_result(out) if controls.opens_result else cast("xr.Dataset", None)


def _dry_run(workflow: Workflow, out: PathLike, options: Options) -> Plan:
    destination = Destination(workflow, out, options.overwrite)
    if destination.finished:
        _require_same_input(workflow.source, destination.finished)
    with _existing_client(options) as client:
        if client is None:
            resources = _own_resources(workflow, options)
        else:
            from gpuflow.runtime.cluster.survey import survey

            resources = survey(
                client, _device(workflow, options), options.memory_bytes, Progress(options.quiet)
            )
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


@dataclass(frozen=True)
class _Session:
    """One call of `run`."""

    workflow: Workflow
    options: Options
    progress: Progress
    interruption: Interruption

    def compute(self, destination: Destination) -> None:
        """Start or resume a result, and finish it."""
        began, workflow, source = time.monotonic(), self.workflow, self.workflow.source
        with ExitStack() as stack:
            workers = self._find_workers(destination, self.options, stack)
            for line in announcement(workers.resources, workers.client):
                self.progress.say(line)
            stages = self._conductor(destination, workers)
            if destination.resumes:
                self._spot_check(destination, stages)
            destination.begin()
            if workers.client is not None and self.options.report is not None:
                parameters = as_json(workflow.parameters())
                heading = f"{workflow.name} of {source.location}\n{parameters}"
                stack.enter_context(html_report(workers.client, self.options.report, heading))
            for each in (source, *workflow.other_sources().values()):
                for message in each.warnings:
                    stages.warn(message)
            with self.interruption.watching():
                before = stages.audit(source)
                for message in _missing_chunks(source, before):
                    stages.warn(message)
                _conduct(workflow, stages, destination)
                stamp = stamps.summed_up(stages.audit(source))
            stamps.require_unchanged(source, stamps.summed_up(before), stamp)

        seconds, account = time.monotonic() - began, dict(vars(stages.account))
        account["warnings"] += summed_up(account.pop("lost_workers"))
        if workflow.spot_check:
            account["spot_check"] = workflow.spot_check.evidence(destination.store)
        destination.finish(
            {
                "input_stamp": f"{stamp:032x}",
                "versions": _versions(),
                "backend": workers.resources.backend,
                "devices": workers.resources.devices,
                "cpu_fallback": workers.resources.fallback,
                "seconds": round(seconds, 3),
                "finished": datetime.now(UTC).isoformat(timespec="seconds"),
                **account,
            }
        )
        remove_routine_logs(destination.out.location)
        limit = verdict(stages.account.task_seconds, workers.resources)
        self.progress.say(f"Wrote {destination.out.location} in {seconds:.1f} s. {limit}".rstrip())

    def reuse(self, destination: Destination, claim: Callable[[], None]) -> None:
        """Check a finished result, and repair what is damaged."""
        workflow, store, finished = self.workflow, destination.store, destination.finished
        assert finished is not None
        _require_same_input(workflow.source, finished)
        with self.progress.waiting_for(f"the checksums of {store.location}"):
            damage = list(store.damage(read=True))
        options = self.options
        if damage:
            claim()
            if store.attributes() != finished:
                raise ResultConflictError(f"Another run has replaced {store.location}; run again.")
        else:
            options = self._for_a_spot_check()
        if damage or workflow.spot_check:
            with ExitStack() as stack:
                workers = self._find_workers(destination, options, stack)
                stages = self._conductor(destination, workers)
                self._spot_check(destination, stages)
                if damage:
                    destination.settle()  # An interrupted repair has left nothing to trust.
                    with self.interruption.watching():
                        stages.repair(workflow, damage)
                    _require_same_input(workflow.source, finished)
        destination.settle()
        if damage:
            self.progress.say(f"Repaired {counted(len(damage), 'chunk')} of {store.location}.")
        else:
            self.progress.say(f"{store.location} is already finished, and was reused.")

    def _conductor(self, destination: Destination, workers: Workers) -> Conductor:
        return Conductor(destination, workers, self.options, self.progress, self.interruption)

    def _spot_check(self, destination: Destination, stages: Conductor) -> None:
        if check := self.workflow.spot_check:
            with self.interruption.watching():
                self.progress.say(check.confirm(destination.store, stages.on_a_worker))

    def _for_a_spot_check(self) -> Options:
        """One worker is enough."""
        options = replace(self.options, report=None, dashboard=False)
        return replace(options, workers=1) if options.workers else options

    def _find_workers(
        self, destination: Destination, options: Options, stack: ExitStack
    ) -> Workers:
        """Connect to workers or start them. What cannot fit is refused before any writing."""
        workflow, progress = self.workflow, self.progress
        with progress.waiting_for("the scheduler to answer"):
            client = stack.enter_context(_existing_client(options))
        if client is not None:
            from gpuflow.runtime.cluster.survey import survey

            device, stop = _device(workflow, options), self.interruption.raise_if_due
            resources = survey(client, device, options.memory_bytes, progress, stop)
            _plan(workflow, destination, resources)
            return Workers(resources, client)
        resources = _own_resources(workflow, options)
        _plan(workflow, destination, resources)
        if resources.in_process:
            return Workers(resources)
        from gpuflow.runtime.cluster.clients import local_client
        from gpuflow.runtime.cluster.survey import survey

        logs = stack.enter_context(log_folder(destination.out.location))
        dashboard = options.dashboard and not options.quiet  # Nobody would have the link.
        client = stack.enter_context(
            local_client(
                resources, tls=options.tls, dashboard=dashboard, logs=logs, progress=progress
            )
        )
        if resources.backend == "gpu":
            resources = survey(client, options.device, options.memory_bytes, progress)
        return Workers(resources, client, is_ours=True)


def _existing_client(options: Options) -> "AbstractContextManager[Client | None]":
    if not (options.names_a_cluster or "distributed" in sys.modules):
        return nullcontext()
    from gpuflow.runtime.cluster.clients import existing_client

    return existing_client(options)


def _conduct(workflow: Workflow, stages: Conductor, destination: Destination) -> None:
    """Some bad input shows only once work has begun. Correcting it should need no --overwrite."""
    began = time.monotonic()
    try:
        stages.conduct(workflow)
    except InputError:
        if not destination.resumes and time.monotonic() - began < _SECONDS_NOT_WORTH_KEEPING:
            with suppress(OSError):
                destination.mark_false_start()
        raise


def _device(workflow: Workflow, options: Options) -> Device:
    return options.device if workflow.uses_gpu else "cpu"


def _own_resources(workflow: Workflow, options: Options) -> Resources:
    workers = options.workers
    if workers is None and options.report is None and _is_small(workflow, options):
        workers = 0
    probe = workers == 0 and not options.dry_run
    return local_resources(_device(workflow, options), workers, options.memory_bytes, probe=probe)


def _is_small(workflow: Workflow, options: Options) -> bool:
    seconds = workflow.cpu_seconds()
    if _CPU_SECONDS_WORTH_A_CLUSTER <= seconds < _CPU_SECONDS_WORTH_A_CLUSTER_ON_FEW_CORES:
        alone = local_resources(_device(workflow, options), 0, None)
        return alone.backend == "cpu" and alone.threads <= _FEW_CORES
    return seconds < _CPU_SECONDS_WORTH_A_CLUSTER


def _require_same_input(source: Source, finished: dict[str, Any]) -> None:
    present = stamps.summed_up(stamps.of_source(source))
    stamps.require_unchanged(source, int(finished["input_stamp"], 16), present)


def _missing_chunks(source: Source, audits: Sequence[stamps.Audit]) -> Iterator[str]:
    if example := next((audit.missing for audit in audits if audit.missing), None):
        yield (
            f"{source.location} lacks chunks, such as {example}, which were read as its fill "
            "value; that is right only if they were left out for holding nothing else."
        )


@cache
def _versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("dask", "numba", "numpy", "zarr")}
    return {"gpuflow": __version__, "python": platform.python_version(), **packages}
