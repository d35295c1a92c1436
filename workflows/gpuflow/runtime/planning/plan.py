"""Divide a job's units into tasks that fit the workers."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from html import escape
from itertools import pairwise

from gpuflow.errors import PlanError
from gpuflow.runtime.api.feed import feeding_memory
from gpuflow.runtime.api.job import Job, Memory, Setting, Workflow
from gpuflow.runtime.execution.writers import largest_chunk, writing_memory
from gpuflow.runtime.planning.resources import Resources, counted, in_bytes
from gpuflow.runtime.resume.ledger import Record
from gpuflow.runtime.resume.partials import reduce_as_tree
from gpukernels._arithmetic import ceil_div
from gpukernels.device import Backend

_PYTHON_BYTES = {"cpu": 400 << 20, "gpu": 1000 << 20}
# Dask pauses a worker at this share of its memory limit.
_USABLE_HOST_SHARE = 0.8
_USABLE_GPU_SHARE = 0.9

# A merge moves a whole partial between workers, so a task reads many times that much.
INPUT_PER_PARTIAL = 64
_MIN_TASK_BYTES = 4 << 30
# A GPU that decodes gets through both of those in less time than a merge takes.
_LONGER_IF_THE_GPU_DECODES = 16
_TASK_CPU_SECONDS = {"cpu": 120, "gpu": 2400}
_MERGED_BYTES_PER_SECOND = 5e6
_MOST_ROUNDS = 256
# Partials this small merge in milliseconds, so more tasks balance the load at no cost.
_SMALL_PARTIAL_BYTES = 8 << 20
_SMALL_TASKS_PER_WORKER = 8


@dataclass(frozen=True)
class Bundle:
    """Parts that are reduced together: a task for each of `leaves`, then a tree of merges."""

    group: range
    parts: range
    leaves: Sequence[range]
    saved: Sequence[range]
    setting: Setting
    memory: Memory

    @property
    def fan_in(self) -> int:
        """How many partials one merge takes."""
        return _fan_in(self.memory.partial)

    def count_merges(self, in_process: bool) -> int:
        """In one process partials are merged as a chain, on a cluster as a tree."""
        if in_process:
            return len(self.leaves) - 1
        return reduce_as_tree(self.leaves, lambda _: 0, lambda *below: 1 + sum(below), self.fan_in)


@dataclass(frozen=True, repr=False)
class Plan:
    """How a job will run. Print it for a table.

    Attributes
    ----------
    n_units, n_units_done
        All work units, and those that an earlier run has left for reuse.
    n_tasks, n_merges
        Tasks that read or load a checkpoint, and tasks that merge.
    bytes_read
        Decoded input bytes still to read.
    host_memory, gpu_memory
        Peak bytes per worker, by purpose.
    stages
        The jobs that these figures cover, if there are several.
    """

    description: str
    resources: Resources
    bundles: Sequence[Bundle]
    n_units: int
    n_units_done: int
    n_tasks: int
    n_merges: int
    bytes_read: int
    host_memory: Mapping[str, int]
    gpu_memory: Mapping[str, int]
    stages: Sequence[str] = ()

    def __repr__(self) -> str:
        lines = (f"  {name:<13}{text}" for name, text in self._rows())
        return "\n".join([self.description, *lines])

    def _repr_html_(self) -> str:
        cell = '<{0} style="text-align: left; white-space: pre">{1}</{0}>'.format
        rows = (
            f"<tr>{cell('th', name)}{cell('td', escape(text))}</tr>" for name, text in self._rows()
        )
        return f"<p><b>{escape(self.description)}</b></p><table>{''.join(rows)}</table>"

    def _rows(self) -> list[tuple[str, str]]:
        rows = [
            ("Runs on", str(self.resources)),
            *([("Stages", ", ".join(self.stages))] if self.stages else []),
            ("Work units", f"{self.n_units:,} ({self.n_units_done:,} already done)"),
            ("Tasks", f"{self.n_tasks:,}, then {counted(self.n_merges, 'merge')}"),
            ("Bytes read", in_bytes(self.bytes_read)),
        ]
        for name, needs, limit in (
            ("Host memory", self.host_memory, self.resources.host_memory),
            ("GPU memory", self.gpu_memory, self.resources.gpu_memory),
        ):
            if not needs:
                continue
            within = "" if limit is None else f" of {in_bytes(limit)} per worker"
            rows.append((name, in_bytes(sum(needs.values())) + within))
            rows += [("", f"{in_bytes(size):>12}  {what}") for what, size in needs.items()]
        return rows


def make_plan(job: Job, resources: Resources, records: Sequence[Record]) -> Plan:
    """Plan the units that `records` leave to do, or raise `PlanError`."""
    units = job.units()
    checkpointed = any(not record.stored for record in records)
    split_in_time = units.n_steps > 1 and not (resources.in_process or job.sequential)
    fitter = _Fitter(job, resources, merging=checkpointed or split_in_time)
    pieces = [
        (group, parts)
        for group in units.groups
        for unfinished in _unfinished(group, records)
        for parts in fitter.split(unfinished)
    ]
    if job.sequential and pieces:  # Only parts can keep all the workers busy, at a cost in reading.
        each = len(resources.devices) // len(pieces)
        pieces = [(group, fewer) for group, parts in pieces for fewer in _split(parts, each)]
    bundles, seconds_per_unit = [], job.cpu_seconds() / max(1, len(units))
    for group, parts in pieces:
        setting = fitter.setting(parts, units.n_steps)
        memory = fitter.memory(parts, setting)
        saved = _saved_steps(parts, records)
        gaps = _gaps(saved, units.n_steps)
        n_bytes = sum(job.load(parts, gap).nbytes for gap in gaps)
        if setting.decodes_on_gpu:
            n_bytes //= _LONGER_IF_THE_GPU_DECODES
        seconds = seconds_per_unit * len(parts) * sum(map(len, gaps))
        n_tasks = _task_count(n_bytes, seconds, memory.partial, resources, len(pieces))
        if job.fills_batches and setting.backend == "gpu":
            n_batches = ceil_div(sum(map(len, gaps)), setting.batch_steps)
            n_tasks = min(n_tasks, max(n_batches, len(resources.devices)))
        leaves = [range(units.n_steps)] if job.sequential else _leaves(saved, gaps, n_tasks)
        bundles.append(Bundle(group, parts, leaves, saved, setting, memory))

    to_read = [(b.parts, steps) for b in bundles for steps in _gaps(b.saved, units.n_steps)]
    return Plan(
        description=_description(job),
        resources=resources,
        bundles=bundles,
        n_units=len(units),
        n_units_done=len(units) - sum(len(parts) * len(steps) for parts, steps in to_read),
        n_tasks=sum(len(bundle.leaves) for bundle in bundles),
        n_merges=sum(bundle.count_merges(resources.in_process) for bundle in bundles),
        bytes_read=sum(job.load(parts, steps).nbytes for parts, steps in to_read),
        host_memory=max((b.memory.host for b in bundles), key=_total, default={}),
        gpu_memory=max((b.memory.gpu for b in bundles), key=_total, default={}),
    )


def combine_plans(workflow: Workflow, jobs: Sequence[Job], plans: Sequence[Plan]) -> Plan:
    """The plan of a workflow, from those of its stages."""
    return Plan(
        description=_description(workflow),
        resources=plans[0].resources,
        bundles=[bundle for plan in plans for bundle in plan.bundles],
        n_units=sum(plan.n_units for plan in plans),
        n_units_done=sum(plan.n_units_done for plan in plans),
        n_tasks=sum(plan.n_tasks for plan in plans),
        n_merges=sum(plan.n_merges for plan in plans),
        bytes_read=sum(plan.bytes_read for plan in plans),
        host_memory=max((plan.host_memory for plan in plans), key=_total),
        gpu_memory=max((plan.gpu_memory for plan in plans), key=_total),
        stages=[job.name for job in jobs] if len(jobs) > 1 else (),
    )


def fits(job: Job, resources: Resources) -> bool:
    """Whether `make_plan` would accept the job."""
    try:
        make_plan(job, resources, ())
    except PlanError:
        return False
    return True


def _description(workflow: Workflow) -> str:
    source = workflow.source
    shape = " x ".join(map(str, source.shape))
    return f"{workflow.name} of {source.location} ({shape} {source.dtype})"


class _Fitter:
    """Fits a task to the memory of a worker.

    It gives up readers and writers, then the length of batches, then the GPU's decoder, and
    splits a group only if it still cannot fit.
    """

    def __init__(self, job: Job, resources: Resources, merging: bool) -> None:
        self._job, self._resources, self._merging = job, resources, merging
        self._backend: Backend = resources.backend if job.uses_gpu else "cpu"
        self._chunk = largest_chunk(job)

    def split(self, parts: range) -> list[range]:
        shortest = self._setting(1)
        size = _largest(len(parts), lambda n: not self._shortage(parts[:n], shortest))
        if not size:
            raise PlanError(self._shortage(parts[:1], shortest))
        return _split(parts, ceil_div(len(parts), size))

    def setting(self, parts: range, n_steps: int) -> Setting:
        setting = self._setting(1)
        if self._backend == "gpu" and self._job.source.packing:
            decoding = replace(setting, decodes_on_gpu=True)
            if self._job.frame_demand(parts, decoding) and not self._shortage(parts, decoding):
                setting = decoding
        wanted = min(self._job.batch_steps(parts, self._backend), n_steps)
        longest = _largest(
            wanted, lambda n: not self._shortage(parts, replace(setting, batch_steps=n))
        )
        return self._with_helpers(parts, replace(setting, batch_steps=max(1, longest)), n_steps)

    def memory(self, parts: range, setting: Setting) -> Memory:
        needs = self._job.memory(parts, setting)
        host, gpu = Counter(needs.host), Counter(needs.gpu)
        if demand := self._job.frame_demand(parts, setting):
            feeding = feeding_memory(self._job.source, demand, setting)
            host.update(feeding.host)
            gpu.update(feeding.gpu)
        if self._merging and needs.partial:
            host["partial results to merge"] = _fan_in(needs.partial) * needs.partial
        host.update(writing_memory(setting, self._chunk))
        host["Python and libraries"] = _PYTHON_BYTES[self._resources.backend]
        return Memory(dict(host), dict(gpu), needs.partial)

    def _with_helpers(self, parts: range, setting: Setting, n_steps: int) -> Setting:
        """Add readers and writers in step, since either may be what limits the job."""
        demand = self._job.frame_demand(parts, setting)
        readers = min(
            demand.useful_readers if demand else 1, ceil_div(n_steps, setting.batch_steps)
        )
        # On one core, a writer only takes turns with the kernel.
        has_spare_time = setting.threads > 1 or self._backend == "gpu"
        writers = setting.threads if self._chunk and has_spare_time else 0

        def with_up_to(n: int) -> Setting:
            return replace(setting, readers=max(1, min(n, readers)), writers=min(n, writers))

        return with_up_to(
            _largest(max(readers, writers), lambda n: not self._shortage(parts, with_up_to(n)))
        )

    def _setting(self, batch_steps: int) -> Setting:
        return Setting(self._backend, self._resources.threads, batch_steps)

    def _shortage(self, parts: range, setting: Setting) -> str | None:
        memory, has = self.memory(parts, setting), self._resources
        for kind, needs, limit, share, remedy in (
            ("host", memory.host, has.host_memory, _USABLE_HOST_SHARE, "give --memory-limit {}MiB"),
            ("GPU", memory.gpu, has.gpu_memory, _USABLE_GPU_SHARE, "use a GPU with {} MiB free"),
        ):
            if limit is not None and _total(needs) > share * limit:
                items = ", ".join(f"{what} {in_bytes(size)}" for what, size in needs.items())
                enough = int(_total(needs) / share) // 2**20 + 1
                return (
                    f"The smallest task needs {in_bytes(_total(needs))} of {kind} memory "
                    f"({items}), over {share:.0%} of the {in_bytes(limit)} that a worker has; "
                    f"{remedy.format(enough)}, or reduce the largest item."
                )
        return None


def _total(needs: Mapping[str, int]) -> int:
    return sum(needs.values())


def _fan_in(partial_bytes: int) -> int:
    return 8 if partial_bytes <= _SMALL_PARTIAL_BYTES else 2


def _largest(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest number up to `limit` that fits, or 0."""
    return limit if fits(limit) else bisect_left(range(1, limit), True, key=lambda n: not fits(n))


def _split(whole: range, count: int) -> list[range]:
    count = max(1, min(count, len(whole)))
    return [whole[len(whole) * i // count : len(whole) * (i + 1) // count] for i in range(count)]


def _unfinished(group: range, records: Sequence[Record]) -> Iterator[range]:
    """The runs of parts that are not stored, cut so that a checkpoint has all of one or none."""
    records = [record for record in records if record.parts.start in group]
    ends = {end for record in records for end in (record.parts.start, record.parts.stop)}
    for start, stop in pairwise(sorted({group.start, group.stop, *ends})):
        if not any(record.stored and record.covers(range(start, stop)) for record in records):
            yield range(start, stop)


def _saved_steps(parts: range, records: Sequence[Record]) -> list[range]:
    """Disjoint checkpoints of `parts`, from records in `Ledger.records` order."""
    saved: list[range] = []
    for record in records:
        if record.covers(parts) and record.steps.start >= (saved[-1].stop if saved else 0):
            saved.append(record.steps)
    return saved


def _gaps(saved: Sequence[range], n_steps: int) -> list[range]:
    ends = [0, *(end for steps in saved for end in (steps.start, steps.stop)), n_steps]
    return [range(a, b) for a, b in zip(ends[::2], ends[1::2], strict=True) if a < b]


def _leaves(saved: Sequence[range], gaps: Sequence[range], n_tasks: int) -> list[range]:
    """The steps of each task, in order: one for each checkpoint, and about `n_tasks` for gaps."""
    n_left = sum(map(len, gaps))
    fresh = [steps for gap in gaps for steps in _split(gap, round(n_tasks * len(gap) / n_left))]
    return sorted([*saved, *fresh], key=lambda steps: steps.start) or [range(0)]


def _task_count(
    n_bytes: int, cpu_seconds: float, partial_bytes: int, resources: Resources, n_bundles: int
) -> int:
    """Few tasks for a short job; for a long one, enough that late workers find work."""
    if resources.in_process:
        return 1
    workers = ceil_div(len(resources.devices), n_bundles)
    rounds = ceil_div(n_bytes, workers * max(_MIN_TASK_BYTES, INPUT_PER_PARTIAL * partial_bytes))
    # Where the work is in the computing, few bytes can still be a long task.
    longest = max(_TASK_CPU_SECONDS[resources.backend], partial_bytes / _MERGED_BYTES_PER_SECOND)
    rounds = max(1, rounds, min(_MOST_ROUNDS, int(cpu_seconds / (workers * longest))))
    if partial_bytes <= _SMALL_PARTIAL_BYTES and n_bundles < _SMALL_TASKS_PER_WORKER:
        rounds = max(rounds, _SMALL_TASKS_PER_WORKER // n_bundles)
    return workers * rounds
