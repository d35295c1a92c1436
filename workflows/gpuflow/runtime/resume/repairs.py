"""Work out which units to run again when what a stage has stored is lost or damaged."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from gpuflow.io.damage import Damage
from gpuflow.io.passing_on import described
from gpuflow.io.result import Output
from gpuflow.runtime.api.job import Job, Share
from gpuflow.runtime.resume.ledger import Record

# Lost pieces show one at a time, each by ending a pass over the workflow.
_MOST_PARTIAL_REPAIRS = 3


class Repair:
    """What is due for one stage. If a repair of some units does not help, all are run.

    `kept` has the chunks of its arrays if they are a finished result's, whose pieces are gone.

    Attributes
    ----------
    shares
        The units to run again.
    outputs
        The arrays to lay out again first.
    """

    def __init__(self, job: Job, kept: Mapping[str, Sequence[int]] | None) -> None:
        self._job, self._kept = job, kept
        units = job.units()
        self._everything = Share(range(units.groups[-1].stop), range(units.n_steps))
        self._seen: set[object] = set()
        self._attempts = 0
        self._is_exhausted = False
        self.shares: list[Share] = []
        self.outputs: list[Output] = []

    def order(self, damage: Sequence[Damage], lost_piece: str | None = None) -> bool:
        """Take note of what was found. False if nothing more can be done about it."""
        if self._is_exhausted:
            return False
        job, found = self._job, {*damage, lost_piece} - {None}
        outputs = {output.name: described(output, job.source) for output in job.outputs()}
        whole = {d.array for d in damage if d.place is None or outputs[d.array].values is not None}
        self.outputs = [outputs[name] for name in sorted(whole)]
        self._attempts += 1
        self._is_exhausted = bool(
            found & self._seen
            or self._attempts > _MOST_PARTIAL_REPAIRS
            or (lost_piece is not None and self._kept is not None)
            or any(output.values is None for output in self.outputs)
        )
        self._seen |= found
        if self._is_exhausted:
            self.shares = [self._everything]
            return True
        shares = [
            job.units_behind(outputs[each.array], self._region(outputs[each.array], each.place))
            for each in damage
            if each.array not in whole and each.place is not None
        ]
        if lost_piece is not None:
            shares.append(Share(self._everything.parts, job.steps_behind(lost_piece)))
        self.shares = (
            [Share(s.parts, self._everything.steps) for s in shares] if job.sequential else shares
        )
        return True

    def records(self) -> Iterator[Record]:
        """For the planner: all that is not due, as if it were stored or saved."""
        due: defaultdict[int, set[range]] = defaultdict(set)
        for share in self.shares:
            for part in share.parts:
                due[part].add(share.steps)
        steps = self._everything.steps
        for group in self._job.units().groups:
            for runs, alike in groupby(group, key=lambda part: due[part]):
                members = list(alike)
                parts = range(members[0], members[-1] + 1)
                if runs:
                    yield from (Record(parts, gap, 0) for gap in _between(runs, steps))
                else:
                    yield Record(parts, steps, 0, stored=True)

    def tasks(self, parts: range, n_wanted: int) -> list[range]:
        """The steps that are due for `parts`, in runs that split the steps of no chunk."""
        runs = {share.steps for share in self.shares if parts.start in share.parts}
        longest, tasks = sum(map(len, runs)) / n_wanted, list[range]()
        for run in sorted(runs, key=lambda run: run.start):
            last = tasks[-1] if tasks else None
            if last and (run.start < last.stop or (run.start == last.stop and len(last) < longest)):
                tasks[-1] = range(last.start, max(last.stop, run.stop))
            else:
                tasks.append(run)
        return tasks

    def _region(self, output: Output, place: Sequence[int]) -> tuple[slice, ...]:
        """The job's chunk that holds a stored one."""
        stored = output.chunks if self._kept is None else self._kept[output.name]
        region = []
        for at, theirs, ours, length in zip(
            place, stored, output.chunks, output.shape, strict=True
        ):
            start = at * theirs // ours * ours
            region.append(slice(start, min(start + ours, length)))
        return tuple(region)


def _between(runs: Iterable[range], whole: range) -> Iterator[range]:
    reached = whole.start
    for run in [*sorted(runs, key=lambda run: run.start), range(whole.stop, whole.stop)]:
        if reached < run.start:
            yield range(reached, run.start)
        reached = max(reached, run.stop)
