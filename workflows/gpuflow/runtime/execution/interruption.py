"""Turn Ctrl-C, SIGTERM and requests from other threads into an orderly stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self

from gpuflow.runtime.execution.tasks import StoppedError


class Interruption:
    """Holds a signal back until the work is saved and the cluster closed, then delivers it.

    A second Ctrl-C is not held back. Only the main thread gets signals.
    """

    def __init__(self) -> None:
        self._earlier_handlers: dict[int, Any] = {}
        self._received: int | None = None
        self._reason: Exception | None = None
        self._request_stop: Callable[[], None] | None = None
        self._at_once = False

    def __enter__(self) -> Self:
        return self

    def hold(self) -> None:
        """Take signals over, and make them wait."""
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._earlier_handlers[number] = signal.signal(number, self._handle)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Take signals over. In the block they raise `StoppedError`; after it they only wait."""
        self.hold()
        self._at_once = True
        try:
            yield
        finally:
            self._at_once = False

    @contextmanager
    def diverted_to(self, request_stop: Callable[[], None]) -> Iterator[None]:
        """In the block there is work to save, so a stop only calls `request_stop`."""
        self._request_stop = request_stop
        try:
            self.raise_if_due()
            yield
        finally:
            self._request_stop = None
        self.raise_if_due()  # It came too late to stop the last task.

    def stop(self, reason: Exception) -> None:
        """From any thread: make the run save its work and raise `reason`."""
        self._reason = reason
        if request_stop := self._request_stop:
            request_stop()

    def raise_if_due(self) -> None:
        """Raise `StoppedError` if a stop has been asked for."""
        if self._received is not None or self._reason is not None:
            raise StoppedError

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._received is not None and number == signal.SIGINT:
            raise KeyboardInterrupt
        is_first, self._received = self._received is None, self._received or number
        if self._request_stop is not None:
            self._request_stop()
        elif self._at_once and is_first:
            raise StoppedError

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)
        self._earlier_handlers.clear()
        if self._received is not None:
            try:
                signal.raise_signal(self._received)
            except KeyboardInterrupt:
                raise KeyboardInterrupt from None
            if kind is StoppedError:  # The program's own handler let it pass.
                raise KeyboardInterrupt from None
        if kind is StoppedError and self._reason is not None:
            raise self._reason from None
