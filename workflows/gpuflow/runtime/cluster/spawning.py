"""Start a worker's process so that it neither reruns the user's script nor hears Ctrl-C."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from multiprocessing import resource_tracker


class _HiddenMain:
    """While entered, new processes do not run the user's script again.

    multiprocessing re-imports the main module in a child unless its spec is named ``__main__``,
    which floods a script that lacks the guard with tracebacks.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entered = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._entered:
                main = sys.modules["__main__"]
                self._spec = getattr(main, "__spec__", None)  # IPython's %reset and pdb delete it.
                main.__spec__ = ModuleSpec("__main__", None)
            self._entered += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._entered -= 1
            if not self._entered:
                sys.modules["__main__"].__spec__ = self._spec


_hidden_main = _HiddenMain()


@contextmanager
def sheltered_spawn() -> Iterator[None]:
    """For the thread that starts workers, in which Ctrl-C stays blocked."""
    # Ctrl-C reaches the whole process group, and only the client should act on it. The worker
    # inherits this thread's mask, which the start of the tracker would reset.
    if os.name == "posix":
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    with _hidden_main:
        yield
