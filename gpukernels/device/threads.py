"""Spread CPU work over threads.

Kernels release the GIL and run on plain threads. Numba's own thread pool is avoided because,
depending on what is installed, it aborts when called from two threads or after a fork.
"""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels._checks import whole_number
from gpukernels.device.arrays import HostArray

_PIECES_PER_THREAD = 4
_MOST_THREADS = 1024
_BYTES_WORTH_A_THREAD = 4 << 20


def default_threads() -> int:
    """``NUMBA_NUM_THREADS``, which defaults to the cores this process may use."""
    import numba

    return int(numba.config.NUMBA_NUM_THREADS)


def thread_count(threads: int | None) -> int:
    """Resolve a ``threads=`` argument."""
    return default_threads() if threads is None else whole_number("threads", threads)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """It starts a thread only if none is idle. A forked process has none, and needs its own."""
    return ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="gpukernels")


def for_each_span(
    work: Callable[[int, int], object], length: int, grain: int, threads: int
) -> None:
    """Call ``work(start, stop)`` on spans that cover `length` and start at multiples of `grain`."""
    grains = ceil_div(length, grain)
    if threads == 1 or grains <= 1:
        work(0, length)
        return
    span = ceil_div(grains, threads * _PIECES_PER_THREAD) * grain
    starts = deque(range(0, length, span))
    errors: dict[int, BaseException] = {}

    def take_spans() -> None:
        with suppress(IndexError):
            while not errors:
                start = starts.popleft()
                try:
                    work(start, min(start + span, length))
                except BaseException as error:
                    errors[start] = error

    # The caller works too: a thread's wake-up costs as much as a small span.
    helpers = [_pool(os.getpid()).submit(take_spans) for _ in range(min(threads, len(starts)) - 1)]
    try:
        take_spans()
    finally:
        starts.clear()
        wait([helper for helper in helpers if not helper.cancel()])
    if errors:
        raise errors[min(errors)]


def threaded_copy(target: HostArray, source: HostArray, threads: int) -> None:
    """Copy in spans of the first axis. Layout and byte order may differ, the type may not."""

    def copy(start: int, stop: int) -> None:
        np.copyto(target[start:stop], source[start:stop], casting="equiv")

    grain = max(1, _BYTES_WORTH_A_THREAD // max(1, source[:1].nbytes))
    for_each_span(copy, len(source), grain, threads)
