"""Make SIGTERM wait until a worker has saved its work."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


class Termination:
    """Calls `save` on SIGTERM, and then lets the signal do what it did before.

    Attributes
    ----------
    has_begun
        Whether the signal has come.
    """

    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save
        self._earlier_handler: Any = None
        self._has_saved = False
        self.has_begun = False

    def watch(self) -> None:
        """Take the signal over. Only the main thread can."""
        self._earlier_handler = signal.signal(signal.SIGTERM, self._handle)

    def hand_back(self) -> None:
        """Undo `watch`, unless something else has taken the signal since."""
        if self._earlier_handler is not None and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._earlier_handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # Schedulers and nannies repeat the signal, so it stays ours until the work is saved.
        if self._has_saved:
            signal.signal(signal.SIGTERM, self._earlier_handler)
            signal.raise_signal(signal.SIGTERM)
        elif not self.has_begun:
            self.has_begun = True
            threading.Thread(target=self._save_and_go, name="gpuflow-sigterm").start()

    def _save_and_go(self) -> None:
        try:
            self._save()
        finally:
            self._has_saved = True
            os.kill(os.getpid(), signal.SIGTERM)
