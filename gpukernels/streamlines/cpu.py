"""Tracing on the CPU: threads and buffers around the Numba kernel."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gpukernels._simd import aligned_zeros
from gpukernels.device.arrays import HostArray
from gpukernels.streamlines.layout import HALO, NO_WINDOW, ONE, Rules, Window
from gpukernels.streamlines.numba_kernels.advance import advance
from gpukernels.streamlines.numba_kernels.flight import FLIGHT_DTYPE

# Long enough to keep the lanes full, and short enough to share out and to interrupt.
_MOST_LINES_PER_CALL, _FEWEST_LINES_PER_CALL = 4096, 256
_CALLS_PER_THREAD = 4
_NO_SUMS, _NO_DELTAS = np.empty((0, 2), np.uint64), np.empty((0, 2), np.int8)


class CpuEngine:
    """Advances lines across one window at a time. Each thread has sums of its own."""

    batch_size = 1 << 18

    def __init__(self, rules: Rules, threads: int) -> None:
        self._rules, self._threads = rules, threads
        self._window = NO_WINDOW
        self._sums: list[HostArray] = []

    def load(self, window: Window) -> None:
        """Trace in `window` from now on, with sums of zero."""
        self._window, self._sums = window, []

    def advance(
        self,
        lines: HostArray,
        deposit: bool,
        deltas: HostArray | None,
        progress: Callable[[int], object],
    ) -> None:
        """Advance `lines` in place until each has ended or left the window."""
        window, idle_sums, lock = self._window, list(self._sums), threading.Lock()
        origin = ((window.col - HALO) * ONE, (window.row - HALO) * ONE)

        def take_sums() -> HostArray:
            with lock:
                if not idle_sums:
                    self._sums.append(np.zeros((window.cells.size // 2, 2), np.uint64))
                    return self._sums[-1]
                return idle_sums.pop()

        def work(some: HostArray) -> int:
            scratch = aligned_zeros((1,), FLIGHT_DTYPE)
            sums = take_sums() if deposit else _NO_SUMS
            outputs = (sums, _NO_DELTAS if deltas is None else deltas, scratch)
            field = (origin, window.vectors, window.cells, window.scales)
            advance(some, *field, self._rules, *outputs)
            if deposit:
                idle_sums.append(sums)
            return len(some)

        even_share = len(lines) // (self._threads * _CALLS_PER_THREAD)
        size = min(max(even_share, _FEWEST_LINES_PER_CALL), _MOST_LINES_PER_CALL)
        spans = [lines[start : start + size] for start in range(0, len(lines), size)]
        if self._threads == 1 or len(spans) <= 1:
            for span in spans:
                progress(work(span))
            return
        pool = ThreadPoolExecutor(self._threads, thread_name_prefix="gpukernels")
        try:
            for count in pool.map(work, spans):
                progress(count)
        finally:
            pool.shutdown(cancel_futures=True)

    def sums(self) -> HostArray:
        """The live sums of the window and its halo."""
        if not self._sums:
            self._sums.append(np.zeros((self._window.cells.size // 2, 2), np.uint64))
        while len(self._sums) > 1:
            self._sums[0] += self._sums.pop()
        return self._sums[0].reshape(self._window.cells.shape)

    def unload(self) -> None:
        """Let go of the window and its sums."""
        self._window, self._sums = NO_WINDOW, []

    close = unload
