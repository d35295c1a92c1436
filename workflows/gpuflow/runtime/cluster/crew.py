"""Keep track of a cluster's workers during a job: who can work, who is paused, who was lost."""

import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

from distributed import Client

from gpuflow.errors import ClusterError, GpuflowWarning
from gpuflow.runtime.cluster import dask_internals, nannies
from gpuflow.runtime.cluster.losses import OVER_LIMIT, cause_of_exit
from gpuflow.runtime.execution.progress import Progress

#: The number of a worker's process, and the address of its nanny if it has one.
Process: TypeAlias = tuple[int, str | None]

DROPPED = "The cluster dropped the job; run the same command again to resume."
#: For any answer from a scheduler or its workers that a job can do without.
SECONDS_TO_ANSWER = 30

_SECONDS_TO_RESTART = 120
# The scheduler hears of a death a moment before the nanny does.
_SECONDS_TO_LEARN_THE_CAUSE = 0.5
_SECONDS_FOR_A_NANNY = 5
_NO_WORD = "its connection ended without a word; see the log of the job that started it"
_ALL_ENDED = (
    "all have ended, and none has restarted; run the same command again to resume, with "
    "--workers 0 if this recurs"
)


class Crew:
    """The workers behind a client, as one stage sees them.

    Attributes
    ----------
    losses
        A sentence for each worker that the run has lost.
    shortage
        What the job waits for, if no worker can work.
    """

    def __init__(
        self, client: Client, is_ours: bool, progress: Progress, losses: list[str]
    ) -> None:
        self.client, self.is_ours, self.progress, self.losses = client, is_ours, progress, losses
        self.shortage: str | None = None
        self._unfit: dict[str, str] = {}
        self._processes: dict[str, Process] = {}
        self._parting_words: dict[str, str] = {}
        self._news: list[str] = []
        self._present: set[str] = set()
        self._without_workers_since: float | None = None

    def hear(self, kind: str, address: str, detail: Any) -> None:
        """Take in a worker's event. This runs in the client's own thread."""
        if kind == "joined":
            self._processes[address] = detail
        elif kind == "restart":
            self._parting_words[address] = detail
        elif address not in self._unfit:
            self._unfit[address] = detail
            self._news.append(f"Worker {address} gets no work: {detail}.")

    def count_usable(self, run: str, *, has_begun: bool) -> int:
        """Look at the workers. Raises if the job would otherwise wait for ever."""
        if not dask_internals.is_connected(self.client):
            raise ClusterError(DROPPED)
        try:
            # Ours never pause.
            workers = {} if self.is_ours else self.client.scheduler_info(n_workers=-1)["workers"]
            present = self._take_roll(self.client.nthreads)
            paused = {a for a in present if workers.get(a, {}).get("status") == "paused"}
            if paused:
                self.client.run_on_scheduler(dask_internals.take_from_paused_workers, run=run)
        except (OSError, RuntimeError) as error:
            raise ClusterError(DROPPED) from error
        usable = present - set(self._unfit)
        if usable:
            self._without_workers_since = None
        elif self._has_waited_for_restarts() or (present and not has_begun):
            reasons = " and ".join(sorted({self._unfit[address] for address in present}))
            raise ClusterError(
                f"No worker can run the job: {reasons or _ALL_ENDED}. {self.last_loss()}".rstrip()
            )
        while self._news:
            warnings.warn(self._news.pop(0), GpuflowWarning, stacklevel=2)
        self.shortage = None
        if not usable:
            self.shortage = "a worker to restart" if self.is_ours else "a worker to join"
        elif usable <= paused:
            self.shortage = (
                f"Dask to resume {min(paused)}, which it has paused for lack of memory; restart "
                "that worker or add another"
            )
        return len(usable - paused)

    def last_loss(self) -> str:
        """The sentence about the latest, if any."""
        time.sleep(_SECONDS_TO_LEARN_THE_CAUSE)
        self.take_stock()
        return self.losses[-1] if self.losses else ""

    def take_stock(self) -> None:
        """Note the losses since the last look."""
        with suppress(OSError, RuntimeError):
            self._take_roll(partial(self.within_bounds, self.client.nthreads))

    def within_bounds(self, call: Callable[[], Any], seconds: float = SECONDS_TO_ANSWER) -> Any:
        """Call a method of the client, or raise `TimeoutError`."""
        return dask_internals.call_within(self.client, call, seconds)

    def _take_roll(self, ask: Callable[[], Iterable[str]]) -> set[str]:
        """Note the losses, and return the workers that are there."""
        known = self._present.union(self._processes)  # First, or one that joins would seem gone.
        present = set(ask())
        gone = known - present
        deaths = nannies.take_deaths(self.client)
        if deaths is None:
            deaths = self._deaths_elsewhere(gone)
        for address, cause in deaths:
            if address in self._parting_words:
                self.losses.append(
                    f"Worker {address} is restarting: {self._parting_words[address]}."
                )
            else:
                self.losses.append(f"Worker {address} was lost: {cause}.")
            self.progress.say(self.losses[-1])
        self._present = present
        for address in gone:
            self._processes.pop(address, None)
        return present

    def _deaths_elsewhere(self, gone: set[str]) -> list[tuple[str, str]]:
        """What Dask knows of workers that we did not start, other than those it retired."""
        lost = [address for address in sorted(gone) if not self._was_retired(address)]
        if not lost:
            return []
        watched = {at: found for at in lost if (found := self._processes.get(at)) and found[1]}
        ask = partial(
            self.client.run_on_scheduler,
            dask_internals.exit_codes,
            processes=watched,
            seconds=_SECONDS_FOR_A_NANNY,
        )
        causes = dict.fromkeys(lost, _NO_WORD)
        with suppress(OSError):
            causes |= {at: cause_of_exit(code) for at, code in self.within_bounds(ask).items()}
        for _, event in self.client.get_events("worker-restart-memory"):
            causes[event["worker"]] = OVER_LIMIT
        return [(address, causes[address]) for address in lost]

    def _was_retired(self, address: str) -> bool:
        events = [event for _, event in self.client.get_events(address) if isinstance(event, dict)]
        return all(e.get("expected") for e in events if e.get("action") == "remove-worker")

    def _has_waited_for_restarts(self) -> bool:
        """Counts from the first look that found no worker: this process may have been suspended."""
        now = time.monotonic()
        if self._without_workers_since is None:
            self._without_workers_since = now
        # A cluster that is not ours may be waiting in a queue for more.
        return self.is_ours and now - self._without_workers_since > _SECONDS_TO_RESTART
