"""Keep track of a cluster's workers during a job: who can work, who is paused, who was lost."""

import re
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from distributed import Client

from gpuflow.errors import ClusterError, GpuflowWarning
from gpuflow.runtime.cluster import dask_internals, nannies
from gpuflow.runtime.cluster.losses import cause_of_exit
from gpuflow.runtime.execution.progress import Progress

DROPPED = "The cluster dropped the job; run the same command again to resume."
#: For any answer from a scheduler or its workers that a job can do without.
SECONDS_TO_ANSWER = 30

_SECONDS_TO_RESTART = 120
# The scheduler hears of a death a moment before the nanny does.
_SECONDS_TO_LEARN_THE_CAUSE = 0.5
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
        self._processes: dict[str, int] = {}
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
            present = set(self.client.nthreads())
            paused = {a for a in present if workers.get(a, {}).get("status") == "paused"}
            if paused:
                self.client.run_on_scheduler(dask_internals.take_from_paused_workers, run=run)
            self._note_losses(present)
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
            self._note_losses(set(self.within_bounds(self.client.nthreads)))

    def within_bounds(self, call: Callable[[], Any], seconds: float = SECONDS_TO_ANSWER) -> Any:
        """Call a method of the client, or raise `TimeoutError`."""
        return dask_internals.call_within(self.client, call, seconds)

    def _note_losses(self, present: set[str]) -> None:
        gone = self._present.union(self._processes) - present
        deaths = nannies.take_deaths(self.client)
        if deaths is None:
            deaths = [(at, cause) for at in sorted(gone) if (cause := self._cause_elsewhere(at))]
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

    def _cause_elsewhere(self, address: str) -> str | None:
        """What Dask knows of a worker that we did not start. None if it was retired."""
        events = [event for _, event in self.client.get_events(address) if isinstance(event, dict)]
        if all(e.get("expected") for e in events if e.get("action") == "remove-worker"):
            return None
        process = self._processes.get(address)
        if any(e["pid"] == process for _, e in self.client.get_events("worker-restart-memory")):
            return "it was ended for exceeding its memory limit"
        time.sleep(_SECONDS_TO_LEARN_THE_CAUSE)
        with suppress(OSError):
            logs = self.within_bounds(lambda: self.client.get_worker_logs(nanny=True))
            pattern = rf"process {process} (?:was killed by (signal)|exited with status) (\d+)"
            if found := re.search(pattern, str(logs)):
                return cause_of_exit(-int(found[2]) if found[1] else int(found[2]))
        return "its connection ended without a word; see the log of the job that started it"

    def _has_waited_for_restarts(self) -> bool:
        """Counts from the first look that found no worker: this process may have been suspended."""
        now = time.monotonic()
        if self._without_workers_since is None:
            self._without_workers_since = now
        # A cluster that is not ours may be waiting in a queue for more.
        return self.is_ours and now - self._without_workers_since > _SECONDS_TO_RESTART
