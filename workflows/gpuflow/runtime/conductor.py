"""Run the stages of a workflow on the workers that were found for it."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

from gpuflow.errors import DamagedDataError
from gpuflow.io.damage import Damage, find_damage
from gpuflow.io.passing_on import coordinates, described
from gpuflow.io.pieces import LostPieceError
from gpuflow.io.result import Output, ResultStore
from gpuflow.io.root_metadata import arrays_in
from gpuflow.io.source import Source
from gpuflow.runtime.api.equipment import Choice, Statement
from gpuflow.runtime.api.errand import Errand
from gpuflow.runtime.api.job import Job, Setting, Workflow, with_sources
from gpuflow.runtime.api.options import Options
from gpuflow.runtime.cluster.executors import Executor, InProcess
from gpuflow.runtime.cluster.fitness import Requirements, is_visible
from gpuflow.runtime.execution.interruption import Interruption
from gpuflow.runtime.execution.progress import Progress
from gpuflow.runtime.execution.tasks import Assignment, Stored, progress_key
from gpuflow.runtime.planning.plan import Bundle, Plan, fits, make_plan
from gpuflow.runtime.planning.resources import Resources
from gpuflow.runtime.resume import stamps
from gpuflow.runtime.resume.destination import Destination
from gpuflow.runtime.resume.ledger import Ledger, Record
from gpuflow.runtime.resume.repairs import Repair
from gpuflow.runtime.resume.stage import Stage

if TYPE_CHECKING:
    from distributed import Client

T = TypeVar("T")

_STEPS_PER_AUDIT = 10_000
_REPAIR_TASKS_PER_WORKER = 8


class _RepairedError(BaseException):
    """Ends a repair. It is no fault, so no ``except Exception`` of a workflow's may take it."""


@dataclass(frozen=True)
class Workers:
    """Where tasks run: on the cluster behind `client`, or in this process if that is None."""

    resources: Resources
    client: "Client | None" = None
    is_ours: bool = False


@dataclass
class Account:
    """What the stages have done, for the result's attributes."""

    units: int = 0
    units_reused: int = 0
    tasks: int = 0
    merge_levels: int = 0
    task_seconds: Counter[str] = field(default_factory=Counter)
    decoded_bytes: Counter[str] = field(default_factory=Counter)
    decoders: list[dict[str, Any]] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    lost_workers: list[str] = field(default_factory=list)


class Conductor:
    """The `Stages` of one run."""

    def __init__(
        self,
        destination: Destination,
        workers: Workers,
        options: Options,
        progress: Progress,
        interruption: Interruption,
    ) -> None:
        self._destination = destination
        self._workers = workers
        self._options = options
        self._progress = progress
        self._interruption = interruption
        self._last: Stage | None = None
        self._shared: dict[Source, Source] = {}
        self._passed: list[Stage] = []
        self._named: set[str] = set()  # the result's arrays so far
        self._repairs: dict[str, Repair] = {}
        self._is_reusing = destination.resumes
        self._unrepaired: list[Damage] | None = None  # of a finished result
        self.account = Account()

    def conduct(self, workflow: Workflow) -> None:
        """Run the stages. If stored work proves damaged, repair it and go through them again."""
        self._source = workflow.source
        while True:
            self._last, self._passed, self._named = None, [], set()
            try:
                workflow.conduct(self)
                self._pass_on(workflow.source)
                # Chunks that an earlier run left have had time to go bad.
                self._destination.store.verify(decode=self._is_reusing)
            except _RepairedError:
                return
            except DamagedDataError as error:
                if not self._order_repairs(error):
                    raise
            else:
                return

    def repair(self, workflow: Workflow, damage: Sequence[Damage]) -> None:
        """Make these chunks of a finished result again, where they are."""
        self._unrepaired = list(damage)
        self.conduct(workflow)

    def on_a_worker(self, function: Callable[[Setting], T], reads: Source | None) -> T:
        """Call a function where the tasks run. Nothing is written."""
        resources = self._workers.resources
        setting = Setting(resources.backend, resources.threads, 1)
        return cast(T, self._send(Errand("spot-check", function, reads), [setting])[0])

    def compute(self, job: Job) -> ResultStore:
        """Run a job into the result."""
        return self._run(job, scratch=False)

    def scratch(self, job: Job) -> ResultStore:
        """Run a job into a store of its own."""
        return self._run(job, scratch=True)

    def fits(self, job: Job) -> bool:
        """Whether the job can be planned."""
        return fits(job, self._workers.resources)

    def store(self, *outputs: Output) -> None:
        """Write arrays from the client."""
        self._named.update(output.name for output in outputs)
        outputs = tuple(described(output, self._source) for output in outputs)
        if self._unrepaired is None:
            self._destination.store.add(outputs)
        elif damaged := {output.name for output in outputs} & {d.array for d in self._unrepaired}:
            self._destination.store.add([output for output in outputs if output.name in damaged])
            self._strike_off(damaged)

    def summarise(self, **facts: Any) -> None:
        """Keep facts for the result's attributes."""
        self.account.summary |= facts

    def say(self, message: str) -> None:
        """Print a line among the progress bars."""
        self._progress.say(message)

    def warn(self, message: str) -> None:
        """Keep a warning for the result's attributes."""
        if message not in self.account.warnings:
            self.account.warnings.append(message)

    def audit(self, source: Source) -> list[stamps.Audit]:
        """The present state of a source. The workers share the looking if it is long."""
        slabs = stamps.slabs(source)
        if self._workers.client is None or len(slabs) == 1:
            return stamps.of_source(source)
        look = partial(_audit_if_visible, self._share(source))
        audits = self._send(Errand("check-input", look, reads=None), slabs)
        return [a or stamps.of_slab(source, first) for a, first in zip(audits, slabs, strict=True)]

    def _send(self, errand: Errand, arguments: Sequence[Any]) -> list[Any]:
        """What the errand's function gives for each argument."""
        nowhere = ResultStore("memory://errand")
        assignment = Assignment(errand, nowhere, Ledger(nowhere.progress), 0, self._options.device)
        executor = self._executor(assignment, writes=False)
        with self._interruption.diverted_to(executor.request_stop), executor:
            return executor.gather([executor.submit("errand", each) for each in arguments])

    def _pass_on(self, source: Source) -> None:
        """Add the coordinates that the source has for the result's axes, unless the job has."""
        sizes: dict[str, int] = {}
        arrays = arrays_in(self._destination.store.location)
        for name in self._named.intersection(arrays):
            dims = arrays[name].get("dimension_names") or ()
            sizes.update(zip(dims, arrays[name]["shape"], strict=True))
        users = arrays.keys() - set(self._destination.store.own_arrays())
        found = coordinates(source, sizes)
        self.store(*(output for output in found if output.name not in self._named | users))

    def _run(self, job: Job, *, scratch: bool) -> ResultStore:
        stage = self._last = Stage(job, self._destination.store, self._last, scratch=scratch)
        names = {output.name for output in stage.outputs}
        self._named |= set() if scratch else names
        if stage.key not in self._repairs:
            kept = None if self._unrepaired is None else stage.chunks_in_result()
            repair = Repair(job, kept)
            if kept is None:
                self._compute(job, stage)
            else:
                stage.ledger.open()
                if damage := [each for each in self._unrepaired or () if each.array in names]:
                    repair.order(damage)
            self._repairs[stage.key] = repair
        self._passed.append(stage)
        self._carry_out(self._repairs[stage.key], job, stage)
        for message in job.finish(stage.store):
            self.warn(message)
        if self._unrepaired is not None and not scratch:
            self._strike_off(names)
        return stage.store

    def _compute(self, job: Job, stage: Stage) -> None:
        records = stage.records()
        plan = make_plan(job, self._workers.resources, records)
        if plan.n_units_done:
            done = f"{plan.n_units_done:,} of {plan.n_units:,} work units are done"
            self._progress.say(f"Resuming {job.name}: {done}.")
        stage.begin()
        marks = [record for record in records if record.stored]
        executor = self._executor(self._assignment(job, stage, stage.ledger))
        with self._interruption.diverted_to(executor.request_stop), executor:
            _require_current(job, marks, executor)
            stored = self._execute(job, plan, marks, executor) if plan.bundles else []
            self._book(job, executor.statements())

        account = self.account
        account.units += plan.n_units
        account.units_reused += sum(len(mark.parts) * len(mark.steps) for mark in marks)
        account.units_reused += sum(part.units_reused for part in stored)
        account.tasks += plan.n_tasks
        account.merge_levels = max([account.merge_levels, *(s.merge_levels for s in stored)])

    def _order_repairs(self, error: DamagedDataError) -> bool:
        """False if no stage can mend what is wrong, as when it is the input."""
        ordered = False
        for stage in self._passed:
            names = [output.name for output in stage.outputs]
            damage = list(find_damage(stage.store.location, names, read=True))
            piece = None
            if isinstance(error, LostPieceError) and error.folder == stage.store.pieces.folder:
                piece = error.name
            if damage or piece is not None:
                ordered |= self._repairs[stage.key].order(damage, piece)
        return ordered

    def _carry_out(self, repair: Repair, job: Job, stage: Stage) -> None:
        stage.store.add(repair.outputs)
        if repair.shares:
            resources = self._workers.resources
            plan = make_plan(job, resources, list(repair.records()))
            n_due = plan.n_units - plan.n_units_done
            self._progress.say(f"Repairing {job.name}: {n_due:,} of {plan.n_units:,} work units.")
            # The stage's own records say that this work is done.
            ledger = Ledger(f"{stage.ledger.folder}/repair-{uuid.uuid4().hex}")
            ledger.open()
            executor = self._executor(self._assignment(job, stage, ledger))
            with self._interruption.diverted_to(executor.request_stop), executor:
                n_tasks = _REPAIR_TASKS_PER_WORKER * len(resources.devices)
                handles = []
                for bundle in plan.bundles:
                    if not bundle.saved:
                        handles.append(_reduce_and_store(executor, bundle))
                        continue
                    task = partial(executor.submit, "reduce", bundle.group, bundle.parts)
                    handles += [
                        task(bundle.setting, s) for s in repair.tasks(bundle.parts, n_tasks)
                    ]
                executor.gather(handles)
            self.account.units_reused = max(0, self.account.units_reused - n_due)
            self._is_reusing = True  # so that the repair is checked
        repair.outputs, repair.shares = [], []

    def _strike_off(self, arrays: Collection[str]) -> None:
        """Once a finished result is whole again, the remaining stages have nothing to do."""
        assert self._unrepaired is not None
        touched = {each.array for each in self._unrepaired}.intersection(arrays)
        for damage in find_damage(self._destination.store.location, touched, read=True):
            raise DamagedDataError(f"{damage.file} could not be repaired; use --overwrite.")
        self._unrepaired = [each for each in self._unrepaired if each.array not in arrays]
        if not self._unrepaired:
            self._destination.store.verify(decode=False)
            raise _RepairedError

    def _book(self, job: Job, statements: Sequence[Statement]) -> None:
        alike: defaultdict[Choice, list[float | None]] = defaultdict(list)
        for statement in statements:
            self.account.task_seconds.update(statement.seconds)
            self.account.decoded_bytes.update(statement.decoded_bytes)
            if choice := statement.choice:
                alike[choice._replace(speed_up=None)].append(choice.speed_up)
        if refusal := next(filter(None, (each.pin_refusal for each in statements)), None):
            self.warn(refusal)
        for choice, speed_ups in alike.items():
            timed = [round(speed_up, 2) for speed_up in speed_ups if speed_up is not None]
            self.account.decoders.append(
                {
                    "stage": job.name,
                    "decoder": choice.decoder,
                    "workers": len(speed_ups),
                    "reason": choice.reason,
                    "speed_up": min(timed, default=None),
                }
            )
            if choice.is_fault:
                self.warn(f"Frames were decoded on the host, because {choice.reason}.")

    def _assignment(self, job: Job, stage: Stage, ledger: Ledger) -> Assignment:
        if self._workers.client is not None:
            job = with_sources(job, self._share)
        every, device = self._options.checkpoint_every, self._options.device
        return Assignment(job, stage.store, ledger, every, device)

    def _executor(self, assignment: Assignment, *, writes: bool = True) -> Executor:
        client = self._workers.client
        if client is None:
            return InProcess(assignment, self._progress.update)
        from gpuflow.runtime.cluster.crew import Crew
        from gpuflow.runtime.cluster.on_cluster import OnCluster

        requirements = Requirements.of(assignment, self._workers.resources.backend, writes=writes)
        crew = Crew(client, self._workers.is_ours, self._progress, self.account.lost_workers)
        return OnCluster(assignment, requirements, crew)

    def _share(self, source: Source) -> Source:
        if source not in self._shared:
            self._shared[source] = source.shared_through(self._destination.store.progress)
        return self._shared[source]

    def _execute(
        self, job: Job, plan: Plan, marks: Sequence[Record], executor: Executor
    ) -> list[Stored]:
        units = job.units()
        done = [(mark.parts, mark.steps) for mark in marks]
        done += [(bundle.parts, steps) for bundle in plan.bundles for steps in bundle.saved]
        total = round(sum(job.load(group, range(units.n_steps)).items for group in units.groups))
        reused = {progress_key(*task): job.load(*task).items for task in done}
        self._progress.begin(job.name, job.item, total, reused)
        stored = None
        try:
            stored = executor.gather([_reduce_and_store(executor, each) for each in plan.bundles])
        finally:
            self._progress.end(complete=stored is not None)
        return stored


def _reduce_and_store(executor: Executor, bundle: Bundle) -> Any:
    return executor.submit("store", executor.reduce(bundle), bundle.setting.writers)


def _audit_if_visible(source: Source, first_frame: int) -> stamps.Audit | None:
    """A worker without access to the input would report all of it as missing."""
    return stamps.of_slab(source, first_frame) if is_visible(source) else None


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
        stamps.require_unchanged(job.source, stamp, present[group])
