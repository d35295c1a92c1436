"""Saves a task's rows on threads, for a job whose rows take longer to save than to find."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from gpuflow.io.paths import is_local
from gpuflow.runtime.api import early_chunks
from gpuflow.runtime.api.job import Arrays, Context
from gpuflow.runtime.api.rows import RowMap
from gpukernels._stopwatch import timed

MOST_SAVERS = 4
_MANY_ROWS = 1 << 62


@dataclass
class _Held:
    """A step's rows, of which some are in no chunk yet."""

    step: int
    start: int
    stop: int
    rows: Arrays
    has_piece: bool = False


class RowSaver:
    """Takes the steps in order. The job's `columns` must not depend on the pieces."""

    def __init__(self, job: RowMap, context: Context) -> None:
        self._job, self._context = job, context
        self._columns = job.columns(_MANY_ROWS, {})
        self._chunk_rows = self._columns[0].chunks[0]
        self._n_savers = min(context.writers, MOST_SAVERS)
        savers = ThreadPoolExecutor(max(1, self._n_savers), thread_name_prefix="gpuflow-write")
        self._savers = context.resources.enter_context(savers)
        self._saving: deque[Future[None]] = deque()
        self._knows_its_place = False
        self._held: deque[_Held] = deque()
        self._stubs: dict[int, int] = {}
        self._n_rows = self._n_chunks = 0

    def save(self, step: int, rows: Arrays) -> None:
        """`rows` must not change afterwards."""
        self._knows_its_place |= step == 0 and is_local(self._context.result.location)
        n_rows = len(rows[self._columns[0].name])
        if not (self._knows_its_place and n_rows):
            self._submit(partial(self._job.save_rows, self._context, step, rows))
            return
        self._held.append(_Held(step, self._n_rows, self._n_rows + n_rows, rows))
        self._n_rows += n_rows
        while self._n_rows >= (self._n_chunks + 1) * self._chunk_rows:
            self._fill_a_chunk()

    def flush(self) -> None:
        """Return once every step so far has its piece or its stub."""
        for held in self._held:
            # It never becomes a stub, whose chunk could hold rows that no checkpoint vouches for.
            if not held.has_piece:
                self._submit(partial(self._job.save_rows, self._context, held.step, held.rows))
                held.has_piece = True
        self._wait_for_all_but(0)
        for step, n_rows in self._stubs.items():
            self._context.result.pieces.save(str(step), early_chunks.stub(n_rows))
        self._stubs.clear()

    def _fill_a_chunk(self) -> None:
        start, stop = self._n_chunks * self._chunk_rows, (self._n_chunks + 1) * self._chunk_rows
        cuts = (
            (held.rows, slice(max(0, start - held.start), stop - held.start)) for held in self._held
        )
        parts = [{name: column[cut] for name, column in rows.items()} for rows, cut in cuts]
        result = self._context.result
        result.require_claim()
        self._submit(
            partial(early_chunks.write, result.pieces, self._columns, self._n_chunks, parts)
        )
        self._n_chunks += 1
        while self._held and self._held[0].stop <= stop:
            if not (done := self._held.popleft()).has_piece:
                self._stubs[done.step] = done.stop - done.start

    def _submit(self, work: Callable[[], None]) -> None:
        self._saving.append(self._savers.submit(work))
        self._wait_for_all_but(self._n_savers)

    def _wait_for_all_but(self, n_left: int) -> None:
        with timed("writing"):
            while len(self._saving) > n_left:
                self._saving[0].result()  # It stays if it has failed, so that no flush hides that.
                self._saving.popleft()
