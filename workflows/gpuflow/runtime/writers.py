"""Encode and store a map's chunks on threads, while its kernel works on the next."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from math import prod
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.result import ResultStore
from gpuflow.io.source import COPIES_IN_CODECS, Region
from gpuflow.runtime.job import Job
from gpuflow.runtime.mapping import MapJob
from gpukernels._stopwatch import timed

#: Zarr copies every chunk in one thread of its own, so more would only wait for that.
MOST_WRITERS = 4
COPIES_PER_WRITER = 1 + COPIES_IN_CODECS


def largest_chunk(job: Job) -> int:
    """The bytes that a writer takes on, or 0 for a job that has no use for writers."""
    outputs = job.outputs() if isinstance(job, MapJob) else ()
    sizes = (prod(o.chunks) * np.dtype(o.dtype).itemsize for o in outputs if o.values is None)
    return int(max(sizes, default=0))


class WriteBehind(ResultStore):
    """A store whose `write` may return before the data is stored. Nothing counts until `flush`.

    A write above `largest` bytes is done at once: Zarr encodes its chunks side by side.
    """

    def __init__(self, store: ResultStore, writers: int, largest: int) -> None:
        super().__init__(store.location, store.stage_folder)
        self._writers, self._largest = writers, largest if writers else -1
        self._pool = ThreadPoolExecutor(max(1, writers), thread_name_prefix="gpuflow-write")
        self._under_way: deque[tuple[str, Region, Future[None]]] = deque()

    def write(self, name: str, region: Region, values: NDArray[Any]) -> None:
        """Write whole chunks of one array. `values` may be reused at once."""
        values = np.asarray(values)
        if any(name == other and _overlap(region, place) for other, place, _ in self._under_way):
            self.flush()
        if values.nbytes > self._largest:
            super().write(name, region, values)
            return
        self._wait_until(self._writers - 1)
        with timed("writing"):
            writing = self._pool.submit(super().write, name, region, values.copy())
        self._under_way.append((name, region, writing))

    def read(self, name: str, region: Region = ()) -> NDArray[Any]:
        """Read what has been written so far."""
        self.flush()
        return super().read(name, region)

    def flush(self) -> None:
        """Wait for all writes. Once one has failed, this raises its error every time."""
        self._wait_until(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown()

    def _wait_until(self, left: int) -> None:
        while len(self._under_way) > left:
            with timed("writing"):
                self._under_way[0][2].result()
            self._under_way.popleft()


def _overlap(one: Region, other: Region) -> bool:
    """An axis or an end that is left out is taken whole."""
    return all(
        (a.start or 0) < (b.stop or np.inf) and (b.start or 0) < (a.stop or np.inf)
        for a, b in zip(one, other, strict=False)
    )
