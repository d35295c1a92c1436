"""Encode and store a task's chunks on threads, while its kernel works on the next."""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import cache
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np
import zarr
from numpy.typing import NDArray

from gpuflow.io.bulk_writes import STAGING_BYTES
from gpuflow.io.chunk_files import LEAST_BULK_FILE, cells
from gpuflow.io.result import ResultStore
from gpuflow.io.source import Region
from gpuflow.runtime.api.job import Job, Setting
from gpukernels._stopwatch import timed
from gpukernels.device.arrays import Array, copy_to_host, is_device_array, load_cupy, to_host
from gpukernels.device.host_buffers import HostBuffers

# A chunk at the edge is padded, and any is compressed into room for its full size.
_COPIES_WHILE_ENCODING = 2
_LARGEST_REUSED_BLOCK = 31 << 20


def largest_chunk(job: Job) -> int:
    """The bytes that a writer takes on, or 0 for a job that has no use for writers."""
    outputs = (output for output in job.outputs() if output.values is None)
    return int(max((prod(o.chunks) * np.dtype(o.dtype).itemsize for o in outputs), default=0))


def writing_memory(setting: Setting, chunk_bytes: int) -> dict[str, int]:
    """The host memory of a `WriteBehind`."""
    if not setting.writers:
        return {}
    pinned = " (pinned)" if setting.backend == "gpu" else ""
    staging = STAGING_BYTES if chunk_bytes >= LEAST_BULK_FILE else 0
    encoding = _COPIES_WHILE_ENCODING * chunk_bytes + staging
    return {
        f"chunks to write{pinned}": (setting.writers + 1) * chunk_bytes,
        "chunks being encoded": setting.writers * encoding,
    }


@cache
def _teach_reuse() -> None:
    """glibc pages each block in afresh until it has seen a larger one freed.

    Blosc shrinks its own first, and a kernel's planes come many at a time.
    """
    bytes(_LARGEST_REUSED_BLOCK)


class _Write(NamedTuple):
    chunk: tuple[str, tuple[int, ...]]
    done: Future[None]


class WriteBehind(ResultStore):
    """A store whose `write` may return before the data is stored. Nothing counts until `flush`.

    Each chunk of up to `largest` bytes waits in a buffer for one of the writers. There is one
    buffer more than writers, so that none of them idles while it is filled.
    """

    def __init__(
        self, store: ResultStore, writers: int, largest: int, buffers: HostBuffers
    ) -> None:
        super().__init__(store.location, store.stage_folder)
        self._writers, self._largest, self._buffers = writers, largest, buffers
        self._pool = ThreadPoolExecutor(max(1, writers), thread_name_prefix="gpuflow-write")
        self._under_way: dict[int, _Write] = {}  # by the number of its buffer
        _teach_reuse()
        self._arrays: dict[tuple[str, str], zarr.Array[Any]] = {}

    def write(self, name: str, region: Region, values: Array, *, copy: bool = True) -> None:
        """Queue whole chunks of one array."""
        array = self.array(name, mode="r+")
        if not (is_device_array(values) and values.dtype == array.dtype):
            values = to_host(values)
        fits = prod(array.chunks) * array.dtype.itemsize <= self._largest
        chunks = cells(array, region, values.shape) if self._writers and fits else None
        if chunks is None:
            self.flush()
            super().write(name, region, values)
            return
        # A chunk of a larger array would keep all of that alive while it waits.
        is_handed_over = not (copy or is_device_array(values)) and len(chunks) == 1
        with timed("writing"):
            for cell in chunks:
                number, share = self._free_buffer((name, cell.place)), cell.share(values)
                if not is_handed_over:
                    share = self._buffered(number, share, array.dtype)
                done = self._pool.submit(super().write, name, cell.in_array, share)
                self._under_way[number] = _Write((name, cell.place), done)

    def read(self, name: str, region: Region = ()) -> NDArray[Any]:
        """Read what has been written so far."""
        self.flush()
        return super().read(name, region)

    def array(self, name: str, mode: str = "r") -> "zarr.Array[Any]":
        """Opened once, since no array is laid out while a task runs."""
        if (name, mode) not in self._arrays:
            self._arrays[name, mode] = super().array(name, mode)
        return self._arrays[name, mode]

    def flush(self) -> None:
        """Wait for all writes. Once one has failed, this raises its error every time."""
        with timed("writing"):
            for write in self._under_way.values():
                write.done.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown()

    def _buffered(self, number: int, values: Array, dtype: np.dtype[Any]) -> NDArray[Any]:
        on_gpu = is_device_array(values)
        room = self._buffers.take(("output", number), self._largest, pinned=on_gpu)
        copy = room[: values.size * dtype.itemsize].view(dtype).reshape(values.shape)
        if on_gpu:
            cupy = load_cupy()
            with values.device:  # type: ignore[union-attr]
                plain = values if values.flags.c_contiguous else cupy.ascontiguousarray(values)
                copy_to_host(copy, plain, cupy.cuda.get_current_stream())
        else:
            np.copyto(copy, values, casting="unsafe")
        return copy

    def _free_buffer(self, chunk: tuple[str, tuple[int, ...]]) -> int:
        """Also waits for an earlier write of `chunk`, which must not overtake this one."""
        wait([write.done for write in self._under_way.values() if write.chunk == chunk])
        if len(self._under_way) > self._writers:
            wait([write.done for write in self._under_way.values()], return_when=FIRST_COMPLETED)
        for number, write in list(self._under_way.items()):
            if write.done.done():
                write.done.result()
                del self._under_way[number]
        return min(set(range(self._writers + 1)) - self._under_way.keys())
