"""What the user sees while a job runs."""

import io
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import copy_context
from typing import Never

from tqdm import tqdm

from gpuflow.runtime.execution import _notebook

# A log file gets a line now and then instead of an animation.
_SECONDS_BETWEEN_LOG_LINES = 30
_SECONDS_BEFORE_A_WORD, _SECONDS_BEFORE_A_WARNING = 2.0, 60.0


class Progress:
    """Messages and a bar with rate and time left, on standard error or in a notebook."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._in_notebook = _notebook.is_active()
        self._lock = threading.Lock()
        self._bar: tqdm[Never] | None = None
        self._done_by_task: dict[str, float] = {}
        self._done = 0.0
        self._total = 0
        self._awaited: str | None = None
        self._wait_began = self._next_word = 0.0

    @property
    def share_done(self) -> float:
        """Of the present bar, from 0 to 1."""
        return min(1.0, self._done / max(1, self._total))

    def say(self, message: str) -> None:
        """Print a line."""
        if not self._quiet:
            self._show(message)

    def _show(self, message: str) -> None:
        if self._in_notebook:
            _notebook.say(message)
        else:
            tqdm.write(message, file=sys.stderr)

    def waits_for(self, what: str | None) -> None:
        """Call now and then during a wait, and with None after it. A brief one goes unmentioned."""
        now = time.monotonic()
        if what != self._awaited:
            self._awaited, self._wait_began, self._next_word = what, now, _SECONDS_BEFORE_A_WORD
        if what is not None and (waited := now - self._wait_began) >= self._next_word:
            self._next_word = max(2 * waited, _SECONDS_BEFORE_A_WARNING)
            if waited < _SECONDS_BEFORE_A_WARNING:
                self.say(f"Waiting for {what}.")
            else:  # Even a quiet job must not seem to hang.
                self._show(f"Still waiting for {what}, after {waited:.0f} s.")

    @contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        """The same around a call that blocks."""
        has_ended = threading.Event()

        def watch() -> None:
            self.waits_for(what)
            while not has_ended.wait(0.2):
                self.waits_for(what)

        watcher = threading.Thread(target=copy_context().run, args=[watch], daemon=True)
        watcher.start()
        try:
            yield
        finally:
            has_ended.set()
            watcher.join()
            self.waits_for(None)

    def begin(self, name: str, item: str, total: int, reused: Mapping[str, float]) -> None:
        """Show the bar. `reused` has the items that earlier runs did, by task."""
        self._done_by_task, self._done = dict(reused), sum(reused.values())
        self._total = total
        animated = sys.stderr.isatty() or self._in_notebook
        self._bar = (_notebook.Bar if self._in_notebook else tqdm)(
            desc=name,
            total=total,
            initial=round(self._done),
            unit=f" {item}",
            mininterval=0.1 if animated else _SECONDS_BETWEEN_LOG_LINES,
            maxinterval=_SECONDS_BETWEEN_LOG_LINES,
            smoothing=0,  # Batches arrive in bursts, so only the overall rate is steady.
            dynamic_ncols=True,
            file=io.StringIO() if self._in_notebook else sys.stderr,
            disable=self._quiet,
        )

    def update(self, task: str, done: float) -> None:
        """Note a task's running total. A repeated task counts once."""
        with self._lock:
            gained = done - self._done_by_task.get(task, 0)
            if gained > 0 and self._bar is not None:
                self._done_by_task[task] = done
                self._done += gained
                self._bar.update(round(self._done) - self._bar.n)

    def end(self, *, complete: bool) -> None:
        """Close the bar. The last reports may still be on their way, so `complete` fills it."""
        with self._lock:
            bar, self._bar = self._bar, None
        if bar is not None:
            if complete:
                bar.update(self._total - bar.n)
            bar.close()
