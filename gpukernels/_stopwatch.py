"""Where a thread's time goes, so that a job can say what limits it."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

_thread = threading.local()


class Stopwatch:
    """Seconds by activity. An activity within another stops the outer one's clock.

    One thread at a time may use it.
    """

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._activities: list[str] = []
        self._since = 0.0

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Time a block, and make this the stopwatch of any `timed` block within it."""
        outer, _thread.stopwatch = getattr(_thread, "stopwatch", None), self
        self._book()
        self._activities.append(activity)
        try:
            yield
        finally:
            self._book()
            self._activities.pop()
            _thread.stopwatch = outer

    def _book(self) -> None:
        now = time.perf_counter()
        if self._activities:
            self.seconds[self._activities[-1]] += now - self._since
        self._since = now


def timed(activity: str) -> AbstractContextManager[None]:
    """Time a block on this thread's stopwatch, if one is running."""
    stopwatch: Stopwatch | None = getattr(_thread, "stopwatch", None)
    return nullcontext() if stopwatch is None else stopwatch.timing(activity)
