"""Bring a region of a source to the GPU as it is stored, and decode it there."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, wait
from math import prod
from typing import Any, NamedTuple

from gpuflow.errors import GpuflowError
from gpuflow.io.readers.packed import load_packed
from gpuflow.io.source import PackedChunk, Packing, Region, Source
from gpukernels._arithmetic import ceil_div
from gpukernels._closing import Closing
from gpukernels.codecs import DamagedChunkError
from gpukernels.codecs.cuda import CudaDecoder, gpu_bytes, staging_bytes
from gpukernels.device import Workspace
from gpukernels.device.arrays import DeviceArray, HostArray, load_cupy


class Needs(NamedTuple):
    """What a `GpuReader` takes for regions up to some shape."""

    n_chunks: int
    staging_bytes: int
    gpu_bytes: int

    @classmethod
    def of(cls, source: Source, packing: Packing, shape: tuple[int, ...]) -> "Needs":
        """A region that starts inside a chunk may touch more chunks, and takes two rounds."""
        n_chunks = prod(map(ceil_div, shape, packing.shape))
        chunk_bytes, region_bytes = (
            prod(s) * source.dtype.itemsize for s in (packing.shape, shape)
        )
        on_gpu = gpu_bytes(n_chunks, chunk_bytes) + n_chunks * chunk_bytes + region_bytes
        return cls(n_chunks, staging_bytes(n_chunks, chunk_bytes), on_gpu)


class GpuReader(Closing):
    """Reads one region at a time, on a stream of its own. The GPU must be current.

    Parameters
    ----------
    shape
        That of the largest region.
    staging
        Host bytes, as many as `Needs` says. They are free again when `read` returns.
    """

    def __init__(
        self, source: Source, packing: Packing, shape: tuple[int, ...], staging: HostArray
    ) -> None:
        self.workspace = Workspace()
        self._source, self._size = source, prod(shape)
        self._capacity = Needs.of(source, packing, shape).n_chunks
        layout = (packing.shape, source.dtype, self._capacity)
        self._decoder = CudaDecoder(self.workspace, packing.codec, *layout, staging)
        decoded_shape = (self._capacity, *packing.shape)
        self._decoded = self.workspace.empty(decoded_shape, source.dtype, "the decoded chunks")
        self._gathered: DeviceArray | None = None

    def read(self, region: Region, pool: Executor, threads: int) -> DeviceArray | None:
        """The region, complete and valid until the next call.

        None means that a chunk is missing, unusual or damaged. `Source.read` knows what to make
        of that, so both ways of reading give the same answer and the same refusal.
        """
        shape = tuple(cut.stop - cut.start for cut in region)
        try:
            chunks = self._source.packed_chunks(region)
            if not chunks:
                return None
            for first in range(0, len(chunks), self._capacity):
                some = chunks[first : first + self._capacity]
                self._decode(some, pool, threads)
                frames = self._decoded.reshape(-1, *self._decoded.shape[2:])
                moves = list(_moves(some, self._decoded.shape[1]))
                if len(moves) == 1 and frames[moves[0].taken].shape == shape:
                    whole = frames[moves[0].taken]
                    if whole.flags.c_contiguous and len(some) == len(chunks):
                        return whole
                self._gather(frames, moves, shape)
        except (GpuflowError, DamagedChunkError):
            return None
        self.workspace.wait()
        return self._region_buffer(shape)

    def close(self) -> None:
        """Return the device memory."""
        self.workspace.close()
        vars(self).update(_decoder=None, _decoded=None, _gathered=None)

    def _decode(self, chunks: Sequence[PackedChunk], pool: Executor, threads: int) -> None:
        decoder, numbered = self._decoder, list(enumerate(chunks))
        decoder.begin(len(chunks))
        most_bytes = staging_bytes(2, self._decoded[0].nbytes)
        share = ceil_div(len(chunks), threads)
        loads = [
            pool.submit(load_packed, numbered[first : first + share], most_bytes, decoder.load)
            for first in range(0, len(chunks), share)
        ]
        wait(loads)  # all of them, since the staging buffer goes to the host after a failure
        for load in loads:
            load.result()
        decoder.decode(self._decoded[: len(chunks)])

    def _gather(self, frames: DeviceArray, moves: list["_Move"], shape: tuple[int, ...]) -> None:
        target = self._region_buffer(shape)
        with self.workspace.stream:
            for taken, placed in moves:
                load_cupy().copyto(target[placed], frames[taken])

    def _region_buffer(self, shape: tuple[int, ...]) -> Any:
        if self._gathered is None:
            self._gathered = self.workspace.empty((self._size,), self._source.dtype, "a batch")
        return self._gathered[: prod(shape)].reshape(shape)


class _Move(NamedTuple):
    taken: Region
    placed: Region


def _moves(chunks: Sequence[PackedChunk], chunk_frames: int) -> Iterator[_Move]:
    """From the decoded chunks, stacked as frames, to the region. Neighbours make one move."""
    move = None
    for index, chunk in enumerate(chunks):
        frames, first = chunk.taken[0], index * chunk_frames
        taken = (slice(first + frames.start, first + frames.stop), *chunk.taken[1:])
        following = _Move(taken, chunk.placed)
        if move is not None and all(map(_adjoin, move, following)):
            move = _Move(*map(_joined, move, following))
            continue
        if move is not None:
            yield move
        move = following
    if move is not None:
        yield move


def _adjoin(earlier: Region, later: Region) -> bool:
    return bool(earlier[0].stop == later[0].start) and earlier[1:] == later[1:]


def _joined(earlier: Region, later: Region) -> Region:
    return (slice(earlier[0].start, later[0].stop), *earlier[1:])
