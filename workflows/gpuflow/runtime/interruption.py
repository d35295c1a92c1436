"""Turn Ctrl-C and SIGTERM into an orderly stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn, Self

from gpuflow.runtime.tasks import StoppedError


def stop_at_once() -> NoReturn:
    """For `Interruption.diverted_to`, where there is nothing to save."""
    raise StoppedError


class Interruption:
    """Holds a signal back until the work is saved and the cluster closed, then delivers it.

    A second Ctrl-C is not held back. Only the main thread gets signals, so in any other this
    does nothing.
    """

    def __init__(self) -> None:
        self._earlier_handlers: dict[int, Any] = {}
        self._received: int | None = None
        self._request_stop: Callable[[], None] = lambda: None

    def __enter__(self) -> Self:
        return self

    @contextmanager
    def diverted_to(self, request_stop: Callable[[], None]) -> Iterator[None]:
        """Within the block a signal calls `request_stop`. After the outermost, it only waits."""
        if threading.current_thread() is threading.main_thread() and not self._earlier_handlers:
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._earlier_handlers[number] = signal.signal(number, self._handle)
        outer, self._request_stop = self._request_stop, request_stop
        try:
            yield
        finally:
            self._request_stop = outer
        if self._received is not None:  # It came too late to stop the last task.
            outer()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._received is not None and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = self._received or number
        self._request_stop()

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)
        if self._received is not None:
            try:
                signal.raise_signal(self._received)
            except KeyboardInterrupt:
                raise KeyboardInterrupt from None
            if kind is StoppedError:  # The program's own handler let it pass.
                raise KeyboardInterrupt from None
