"""What tasks do: reduce some steps, merge partials, store the outcome, and audit the input."""

import gc
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gpuflow.io.result import ResultStore
from gpuflow.runtime.api.equipment import Equipment, Statement
from gpuflow.runtime.api.errand import Errand
from gpuflow.runtime.api.frames import BatchReader
from gpuflow.runtime.api.job import Context, Job, Setting
from gpuflow.runtime.execution.writers import WriteBehind, largest_chunk
from gpuflow.runtime.resume import partials, stamps
from gpuflow.runtime.resume.ledger import Ledger, Record
from gpuflow.runtime.resume.partials import Partial
from gpukernels._errors import is_out_of_memory
from gpukernels._stopwatch import Stopwatch, timed
from gpukernels.device import Device, GpuMemoryError

#: What a task's time is booked to. Reading that overlaps with computing costs no time.
ACTIVITIES = ("reading", "copying", "computing", "writing")
_SMALLEST_GPU_SHARE = 1 / 64
_SECONDS_PER_PACED_BATCH = 0.05


class StoppedError(Exception):
    """A task ended early on request, after saving its work."""


@dataclass(frozen=True)
class Assignment:
    """What every task of a run shares. It is sent to each worker once."""

    job: Job
    result: ResultStore
    ledger: Ledger
    checkpoint_every: float
    device: Device


class Stored(NamedTuple):
    """What the client learns about parts that have been written."""

    mark: Record
    units_reused: int
    merge_levels: int


class Tasks:
    """Runs an assignment's tasks in this process.

    `report` is called with a task's key and the items it has done in all. A running total, unlike
    increments, stays right when a task is repeated. `is_abandoned` says whether the running
    task's result is no longer wanted.
    """

    def __init__(
        self,
        assignment: Assignment,
        report: Callable[[str, float], None],
        is_abandoned: Callable[[], bool] = lambda: False,
    ) -> None:
        self._job = assignment.job
        self._result = assignment.result
        self._ledger = assignment.ledger
        self._interval = assignment.checkpoint_every
        self._device = assignment.device
        self._n_steps = assignment.job.units().n_steps
        self._largest_chunk = largest_chunk(assignment.job)
        self._report = report
        self._began = time.monotonic()
        self._unsaved: weakref.WeakSet[Partial] = weakref.WeakSet()
        self._unsaved_lock = threading.Lock()  # A stop looks at them while a task runs.
        self._is_abandoned = is_abandoned
        self._equipment = Equipment()
        self.stop = threading.Event()
        self.stopwatch = Stopwatch()
        self.items_done = 0.0

    def reduce(self, group: range, parts: range, setting: Setting, steps: range) -> Partial:
        """Stream `steps` of `parts` into one accumulator, continuing from a checkpoint if any."""
        while True:
            try:
                with self.stopwatch.timing("computing"):
                    return self._reduce(group, parts, setting, steps)
            except Exception as error:
                if setting.backend != "gpu" or not is_out_of_memory(error):
                    raise
                if setting.gpu_share <= _SMALLEST_GPU_SHARE:
                    raise GpuMemoryError(
                        f"The GPU is out of memory even for the smallest batch ({error}); free "
                        "it or use --device cpu, and run the same command again to resume."
                    ) from None
            gc.collect()  # The failed attempt's device arrays may be caught in cycles.
            fewer = max(1, min(setting.batch_steps, len(steps)) // 2)
            share = setting.gpu_share / 2
            setting = replace(setting, batch_steps=fewer, gpu_share=share, decodes_on_gpu=False)

    def merge(self, *adjacent: Partial) -> Partial:
        """Merge the partials of adjacent steps."""
        with self.stopwatch.timing("computing"):
            return self._keep(partials.merge(self._job, adjacent))

    def store(self, partial: Partial, writers: int) -> Stored:
        """Write parts that have been reduced over all steps."""
        if len(partial.steps) != self._n_steps:
            raise RuntimeError(f"Only steps {partial.steps} of {self._n_steps} reached the result.")
        with self.stopwatch.timing("writing"), self._writer(writers) as result:
            for part, arrays in zip(partial.parts, partial.arrays, strict=True):
                self._job.write(part, arrays, result)
            result.flush()
            self._result.require_claim()
            mark = self._ledger.mark_stored(partial)
            partial.saved = True
        return Stored(mark, partial.reused_steps * len(partial.parts), partial.levels)

    def audit(self, group: range, steps: range) -> int:
        """The present stamp of some units."""
        return stamps.of_units(self._job, group, steps)

    def errand(self, argument: Any) -> Any:
        """Call the function of an `Errand`."""
        assert isinstance(self._job, Errand)
        return self._job.function(argument)

    def save_waiting(self, idle: AbstractContextManager[object] | None = None) -> None:
        """Checkpoint the finished partials that wait here to be merged, once `idle` is entered."""
        with self._unsaved_lock:
            waiting = set(self._unsaved)  # A closing worker drops them while we wait.
        with idle or nullcontext():
            for partial in waiting.union(self._unsaved):
                if not partial.saved:
                    self._save(partial)

    def statement(self) -> Statement:
        """What the tasks have done here."""
        kept = self._equipment
        seconds, decoded = dict(self.stopwatch.seconds), dict(kept.decoded_bytes)
        return Statement(seconds, decoded, kept.choice, kept.buffers.pin_refusal)

    def close(self, idle: AbstractContextManager[object] | None = None) -> None:
        """Release what was kept for the next task, once `idle` is entered."""
        with idle or nullcontext():
            self._equipment.buffers.close()

    def _writer(self, writers: int) -> WriteBehind:
        return WriteBehind(self._result, writers, self._largest_chunk, self._equipment.buffers)

    def _reduce(self, group: range, parts: range, setting: Setting, steps: range) -> Partial:
        with timed("reading"):
            earlier = self._resume(group, parts, steps)
        if earlier is not None and earlier.steps == steps:
            self._progress(parts, steps)
            return earlier
        todo = range(steps.start if earlier is None else earlier.steps.stop, steps.stop)
        setting = replace(setting, batch_steps=max(1, min(setting.batch_steps, len(todo))))
        saved = earlier.arrays if earlier is not None and self._job.sequential else None

        with ExitStack() as resources:
            result = resources.enter_context(self._writer(setting.writers))
            context = Context(
                **vars(setting),
                result=result,
                resources=resources,
                saved=saved,
                equipment=self._equipment,
                device=self._device if setting.backend == "gpu" else "cpu",
            )
            accumulator = self._job.start(parts, context)
            done, stamp, saved_up_to, saved_at = todo[:0], 0, todo.start, time.monotonic()

            def so_far() -> Partial:
                ours = Partial(parts, done, accumulator.snapshot(), stamp)
                result.flush()
                return ours if earlier is None else partials.continued(self._job, earlier, ours)

            batches = self._read_ahead(group, parts, todo, context)
            while done != todo:
                # Between batches the accumulator is whole, so a failed read loses nothing.
                try:
                    if self.stop.is_set() or self._is_abandoned():
                        raise StoppedError
                    with timed("reading"):
                        batch_steps, batch_stamp, batch = next(batches)
                except Exception:
                    if done.stop > saved_up_to:
                        self._save(so_far())
                    raise
                accumulator.add(batch_steps, batch)
                done, stamp = range(todo.start, batch_steps.stop), stamp ^ batch_stamp
                self.items_done += self._job.load(parts, batch_steps).items
                self._progress(parts, range(steps.start, done.stop))
                if done != todo and time.monotonic() - saved_at >= self._interval:
                    self._save(so_far())
                    saved_up_to, saved_at = done.stop, time.monotonic()
            return self._keep(so_far())

    def _save(self, partial: Partial) -> None:
        self._result.require_claim()
        self._ledger.save(partial)

    def _keep(self, partial: Partial) -> Partial:
        """Save a finished partial, unless the job is young or it is about to be stored."""
        if not partial.saved and partial.steps:
            is_due = time.monotonic() - self._began >= self._interval
            if self.stop.is_set() or (is_due and len(partial.steps) < self._n_steps):
                self._save(partial)
            else:
                with self._unsaved_lock:
                    self._unsaved.add(partial)
        return partial

    def _resume(self, group: range, parts: range, steps: range) -> Partial | None:
        for record in self._ledger.records(steps.start):
            if record.steps.stop <= steps.stop and record.covers(parts) and not record.stored:
                present = self.audit(group, record.steps)
                stamps.require_unchanged(self._job.source, record.stamp, present)
                if partial := self._ledger.load(record, parts):
                    return partial
        return None

    def _read_ahead(
        self, group: range, parts: range, steps: range, context: Context
    ) -> Iterator[tuple[range, int, Any]]:
        read = self._job.reader(parts, context)
        # Entered last, so its threads end before anything that they use is closed.
        threads = ThreadPoolExecutor(context.readers, thread_name_prefix="gpuflow-read")
        context.resources.enter_context(threads)

        def fetch(batch: range) -> tuple[range, int, Any]:
            # Stamped first: a change during the read then shows as a mismatch later.
            return batch, self.audit(group, batch), read(batch)

        coming: deque[Future[tuple[range, int, Any]]] = deque()
        length, batch = 1 if self._job.paced else context.batch_steps, steps[:0]
        while batch.stop < steps.stop:
            began = time.monotonic()
            ready = coming.popleft().result() if len(coming) == context.readers else None
            batch = range(batch.stop, min(batch.stop + length, steps.stop))
            if isinstance(read, BatchReader):
                read.claim(batch)
            coming.append(threads.submit(fetch, batch))
            if ready is not None:
                yield ready
                if self._job.paced:
                    each = max(time.monotonic() - began, 1e-9) / len(ready[0])
                    brief = int(min(self._interval, _SECONDS_PER_PACED_BATCH) / each)
                    length = max(1, min(2 * length, brief, context.batch_steps))
        while coming:
            yield coming.popleft().result()

    def _progress(self, parts: range, steps: range) -> None:
        self._report(progress_key(parts, steps), self._job.load(parts, steps).items)


def progress_key(parts: range, steps: range) -> str:
    """Names the task that starts at these units."""
    return f"{parts.start}:{steps.start}"
