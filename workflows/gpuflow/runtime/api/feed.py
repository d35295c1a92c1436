"""Feed a task with frames, decoded on its threads or, where that has proved better, on its GPU."""

import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import pairwise
from math import prod
from queue import LifoQueue
from typing import Any

import numpy as np

from gpuflow.errors import DamagedDataError
from gpuflow.io.source import Region, Source
from gpuflow.runtime.api.equipment import Choice
from gpuflow.runtime.api.gpu_reader import GpuReader, Needs
from gpuflow.runtime.api.job import Context, Demand, Memory, Setting
from gpukernels._closing import Closing
from gpukernels._errors import is_out_of_memory
from gpukernels.device.arrays import (
    Array,
    DeviceArray,
    HostArray,
    copy_to_host,
    load_cupy,
    to_host,
)

# Smaller reads spend more time in Python than in the codec.
_MIN_READ_BYTES = 4 << 20
# The first round compiles, allocates and fills the page cache.
_TRIAL_ROUNDS = 2
_FAULT = "decoder-fault"


def frames_per_read(source: Source, frame_shape: tuple[int, ...]) -> int:
    """How many frames one thread decodes at a time."""
    chunk_bytes = source.chunks[0] * prod(frame_shape) * source.dtype.itemsize
    return source.chunks[0] * max(1, _MIN_READ_BYTES // chunk_bytes)


def cut(start: int, stop: int, size: int) -> list[slice]:
    """Cut `start` to `stop` at the multiples of `size`."""
    borders = [start, *range(start - start % size + size, stop, size), stop]
    return [slice(*pair) for pair in pairwise(borders)]


def feeding_memory(source: Source, demand: Demand, setting: Setting) -> Memory:
    """What a `Feed` takes beyond the job's own estimate."""
    if not (setting.decodes_on_gpu and source.packing):
        return Memory(demand.ahead)
    needs = Needs.of(source, source.packing, demand.shape)
    region_bytes = prod(demand.shape) * source.dtype.itemsize
    staging = needs.staging_bytes - (region_bytes if demand.counts_buffers else 0)
    return Memory(
        {**demand.ahead, "stored chunks (pinned)": demand.slots * staging},
        {"decoding": demand.slots * needs.gpu_bytes},
    )


class Feed(Closing):
    """Reads regions of a source into slots. Different slots may be read at the same time.

    A slot has one host buffer, which holds either decoded frames or chunks as they are stored.
    """

    def __init__(self, source: Source, demand: Demand, context: Context) -> None:
        self._source, self._demand, self._context = source, demand, context
        self._equipment = context.equipment
        self._packing = source.packing if context.decodes_on_gpu else None
        self._buffer_bytes = prod(demand.shape) * source.dtype.itemsize
        if self._packing:
            self._buffer_bytes = Needs.of(source, self._packing, demand.shape).staging_bytes
        self._per_read = frames_per_read(source, demand.shape[1:])
        # Each thread has a current GPU of its own.
        self._gpu: AbstractContextManager[Any] = nullcontext()
        if context.backend == "gpu":
            self._gpu = load_cupy().cuda.Device()
        self._pool = ThreadPoolExecutor(context.threads, thread_name_prefix="gpuflow-decode")
        self._readers: dict[int, GpuReader] = {}
        self._free_slots: LifoQueue[int] = LifoQueue()
        for slot in range(demand.slots):
            self._free_slots.put(slot)
        context.resources.enter_context(self)

    def read(self, slot: int, region: Region) -> Array:
        """The region, valid until the slot's next read. It may be on the GPU if `Demand` allows."""
        with self._gpu:
            frames = self._try_on_gpu(slot, region) if self._chooses_gpu(slot, region) else None
            decoder: Any = "host" if frames is None else "gpu"
            if frames is None:
                frames = self._on_host(slot, region)
        self._equipment.count(decoder, frames.nbytes)
        return frames

    def release(self, slot: int) -> None:
        """Call in the thread that used the slot's frames, whose kernels may still be running."""
        if reader := self._readers.get(slot):
            reader.workspace.stream.wait_event(load_cupy().cuda.get_current_stream().record())

    def fetch(self, region: Region) -> HostArray:
        """As `Source.fetch`, for a feed whose slots the job does not hand out itself."""
        choice = self._equipment.choice
        if not self._packing or (choice and choice.decoder == "host"):
            frames = self._source.fetch(region)
            self._equipment.count("host", frames.nbytes)
            return frames
        slot = self._free_slots.get()
        try:
            return np.array(self.read(slot, (*region, *self._source.whole[len(region) :])))
        finally:
            self._free_slots.put(slot)

    def close(self) -> None:
        """End the threads and return the device memory. The host buffers stay with the worker."""
        self._pool.shutdown()
        while self._readers:
            self._readers.popitem()[1].close()

    def _buffer(self, slot: int) -> HostArray:
        is_pinned = self._context.backend == "gpu"
        return self._equipment.buffers.take(("input", slot), self._buffer_bytes, pinned=is_pinned)

    def _host_frames(self, slot: int, region: Region) -> HostArray:
        shape, dtype = tuple(side.stop - side.start for side in region), self._source.dtype
        return self._buffer(slot)[: prod(shape) * dtype.itemsize].view(dtype).reshape(shape)

    def _on_host(self, slot: int, region: Region) -> HostArray:
        (frames, *pixels), batch = region, self._host_frames(slot, region)
        if not self._source.parallel:
            self._source.read(region, batch)
            return batch
        reads = []
        for piece in cut(frames.start, frames.stop, self._per_read):
            place = batch[piece.start - frames.start : piece.stop - frames.start]
            reads.append(self._pool.submit(self._source.read, (piece, *pixels), place))
        wait(reads)
        for read in reads:
            read.result()
        return batch

    def _on_gpu(self, slot: int, region: Region) -> Array | None:
        reader = self._reader(slot)
        frames: DeviceArray | None = reader.read(region, self._pool, self._context.threads)
        if frames is None or self._demand.takes_gpu_frames:
            return frames
        on_host = self._host_frames(slot, region)
        copy_to_host(on_host, frames, reader.workspace.stream)
        return on_host

    def _reader(self, slot: int) -> GpuReader:
        assert self._packing is not None
        if slot not in self._readers:
            layout = (self._packing, self._demand.shape)
            self._readers[slot] = GpuReader(self._source, *layout, self._buffer(slot))
        return self._readers[slot]

    def _try_on_gpu(self, slot: int, region: Region) -> Array | None:
        try:
            return self._on_gpu(slot, region)
        except Exception as error:
            self._give_up(error)
            return None

    def _chooses_gpu(self, slot: int, region: Region) -> bool:
        equipment = self._equipment
        if not self._packing:
            return False
        with equipment.choosing:
            if equipment.choice is None:
                equipment.choice = self._earlier_fault() or self._compare(slot, region)
        if equipment.choice and equipment.choice.decoder == "gpu":
            return True
        if slot in self._readers:
            self._readers.pop(slot).close()
        return False

    def _compare(self, slot: int, region: Region) -> Choice | None:
        """Decode a chunk for each thread both ways. None if these chunks cannot tell."""
        pieces = cut(region[0].start, region[0].stop, self._per_read)[: self._context.threads]
        sample = (slice(pieces[0].start, pieces[-1].stop), *region[1:])
        host_seconds, gpu_seconds = [], []
        for _ in range(_TRIAL_ROUNDS):
            began = time.perf_counter()
            expected = self._on_host(slot, sample)
            host_seconds.append(time.perf_counter() - began)
        expected = expected.copy()
        try:
            for _ in range(_TRIAL_ROUNDS):
                frames, seconds = self._timed_on_gpu(slot, sample)
                if frames is None:
                    return None
                gpu_seconds.append(seconds)
            # As bytes, so that NaN equals itself.
            agrees = np.array_equal(to_host(frames).view(np.uint8), expected.view(np.uint8))
        except Exception as error:
            return self._give_up(error)
        if not agrees:
            return self._blame("the GPU's decoder gave other values than the host's")
        speed_up = min(host_seconds) / max(min(gpu_seconds), 1e-9)
        if speed_up > 1:
            return Choice("gpu", "the GPU's decoder agreed and was faster", speed_up)
        return Choice("host", "the GPU's decoder was slower", speed_up)

    def _timed_on_gpu(self, slot: int, region: Region) -> tuple[Array | None, float]:
        """By the GPU's clock, which runs on while the host reads the chunks."""
        cuda, stream = load_cupy().cuda, self._reader(slot).workspace.stream
        start = stream.record(cuda.Event())
        start.synchronize()
        frames = self._on_gpu(slot, region)
        end = stream.record(cuda.Event())
        end.synchronize()
        return frames, cuda.get_elapsed_time(start, end) / 1000

    def _give_up(self, error: Exception) -> Choice:
        if is_out_of_memory(error):
            choice = Choice("host", "there was no room for the GPU's decoder")
        else:  # Compiler, driver and runtime errors share no base class.
            choice = self._blame(f"the GPU's decoder failed ({' '.join(str(error).split())})")
        self._equipment.choice = choice
        return choice

    def _blame(self, reason: str) -> Choice:
        """A fault may cost this worker its GPU. The note keeps its successor from repeating it."""
        self._context.result.require_claim()
        self._context.result.pieces.save(_FAULT, {"reason": np.array(reason)})
        return Choice("host", reason, is_fault=True)

    def _earlier_fault(self) -> Choice | None:
        with suppress(DamagedDataError):
            reason = self._context.result.pieces.load(_FAULT)["reason"].item()
            return Choice("host", reason, is_fault=True)
        return None
