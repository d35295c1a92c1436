"""Write the files of a large array past the page cache, unless that proves slow.

Filling the cache with gigabytes can take more CPU time than the job that made them, and it evicts
the job's input. Yet a slow disk or a network is better served by the cache, so both ways are timed.
"""

import mmap
import os
import threading
import time
from collections.abc import Sequence
from functools import lru_cache
from math import inf
from pathlib import Path

import numpy as np

from gpukernels.codecs.cpu import Content

#: What each writing thread keeps.
STAGING_BYTES = 4 << 20
_SECTOR = 4096
# Waiting for the disk leaves the core to the kernels, so it may take this many times as long.
_PATIENCE = 2
_WEIGHT_OF_THE_LATEST = 0.25

_own = threading.local()


class _Pace:
    """Recent seconds a byte, by whether the write was direct. A race only loses a sample."""

    def __init__(self) -> None:
        self.seconds = {True: 0.0 if hasattr(os, "O_DIRECT") else inf, False: 0.0}
        self._n_files = 0

    def chooses_direct(self) -> bool:
        """The other way gets its turn ever more rarely: with file 2, 4, 8 and so on."""
        self._n_files += 1
        is_trial = self._n_files > 1 and self._n_files.bit_count() == 1
        direct, cached = self.seconds[True], self.seconds[False]
        return direct < inf and (not cached or direct <= _PATIENCE * cached) != is_trial

    def note(self, is_direct: bool, seconds: float) -> None:
        earlier = self.seconds[is_direct] or seconds
        self.seconds[is_direct] = earlier + _WEIGHT_OF_THE_LATEST * (seconds - earlier)


@lru_cache(64)
def _pace_in(folder: str) -> _Pace:
    return _Pace()


def write_in_bulk(path: Path, parts: Sequence[Content], folder: str) -> None:
    """Write one of many such files under `folder`."""
    pace, began = _pace_in(folder), time.perf_counter()
    if is_direct := pace.chooses_direct():
        try:
            _write_directly(path, parts)
        except OSError:  # Some file systems refuse. Any other cause shows again below.
            is_direct, pace.seconds[True] = False, inf
    if not is_direct:
        write_plainly(path, parts)
    pace.note(is_direct, (time.perf_counter() - began) / sum(map(len, parts)))


def write_plainly(path: Path, parts: Sequence[Content]) -> None:
    """Through the cache."""
    with path.open("wb") as file:
        file.writelines(parts)


def _write_directly(path: Path, parts: Sequence[Content]) -> None:
    """That takes whole sectors from aligned memory, so the last is cut short afterwards."""
    if not hasattr(_own, "staging"):
        _own.staging = np.frombuffer(mmap.mmap(-1, STAGING_BYTES), np.uint8)
    staging, filled, written = _own.staging, 0, 0
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o666), "wb", 0) as file:
        for part in parts:
            rest = np.frombuffer(part, np.uint8)
            while size := min(len(rest), STAGING_BYTES - filled):
                staging[filled : filled + size] = rest[:size]
                rest, filled = rest[size:], (filled + size) % STAGING_BYTES
                written += 0 if filled else file.write(staging)
        written += file.write(staging[: filled + -filled % _SECTOR])
        if written < (size := sum(map(len, parts))):
            raise OSError("a short write")
        file.truncate(size)
