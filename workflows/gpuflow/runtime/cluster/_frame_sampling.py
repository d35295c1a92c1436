"""Keep Dask's profiler from deadlocking Python 3.11.0 to 3.11.8.

There `sys._current_frames`, which the profiler calls a hundred times a second, can start a
garbage collection while it holds the lock on the thread list. If a thread starts or ends
meanwhile, as our readers do, the process hangs for good (CPython gh-106883). Later versions
hold the collector off during the call, and so does this.
"""

import gc
import sys
import threading
from types import FrameType

_sample = sys._current_frames
_lock = threading.RLock()


def _sample_without_collecting() -> dict[int, FrameType]:
    with _lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return _sample()
        finally:
            if was_enabled:
                gc.enable()


def make_safe() -> None:
    """Apply the remedy to this process, if its Python needs it."""
    if sys.version_info[:3] < (3, 11, 9):
        sys._current_frames = _sample_without_collecting
