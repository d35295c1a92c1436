"""Decoding on the GPU: the host side of ``codecs.cu``."""

import threading
from collections.abc import Callable, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.codecs.cpu import Content, decode_numbered
from gpukernels.codecs.formats import LAYOUT, NO_SHUFFLE, Codec
from gpukernels.device import Workspace
from gpukernels.device.arrays import (
    DeviceArray,
    HostArray,
    copy_to_device,
    copy_to_host,
    fill_with_zeros,
)
from gpukernels.device.modules import CudaModule
from gpukernels.device.threads import for_each_span

_KERNELS = ("decode_small_blocks", "decode_large_blocks", "unshuffle_large_blocks")
MODULE = CudaModule(Path(__file__).with_name("codecs.cu"), {name: [()] for name in _KERNELS})

# These three follow codecs.cu.
_SMALL_BLOCK_BYTES = 8192
_DECODING_THREADS, _UNSHUFFLING_THREADS = 128, 256
_WARP = 32
_BYTES_PER_UNSHUFFLING_BLOCK = 32 << 10
# The kernels count a chunk's bytes in 31 bits.
_LARGEST_CHUNK = 2**31 - (64 << 20)
_ALIGNMENT = 16
# Enough for a stream in every 128 bytes, which is Blosc's smallest block.
_SPARE_STREAMS, _BYTES_PER_STREAM = 64, 128
# Enough for a batch to fill the card with warps.
_BYTES_PER_LAUNCH = 512 << 20


def staging_bytes(n_chunks: int, chunk_bytes: int) -> int:
    """Room for chunks as they are stored, even incompressible ones, with their descriptions."""
    return n_chunks * (chunk_bytes + chunk_bytes // 32 + 1024 + LAYOUT.itemsize) + _ALIGNMENT


def gpu_bytes(n_chunks: int, chunk_bytes: int) -> int:
    """The most device memory that a `CudaDecoder` takes, its output aside."""
    return staging_bytes(n_chunks, chunk_bytes) + n_chunks * (chunk_bytes + 4)


def decode_all(contents: Sequence[Content], codec: Codec, out: DeviceArray, threads: int) -> None:
    """Fill the C-contiguous `out` after the work queued on the current stream, and wait."""
    chunk_bytes = out.nbytes // len(out)
    at_once = min(len(out), max(1, _BYTES_PER_LAUNCH // chunk_bytes))
    # Pinning costs more than it saves on one copy.
    staging = np.empty(staging_bytes(at_once, chunk_bytes), np.uint8)
    with Workspace() as workspace:
        decoder = CudaDecoder(workspace, codec, out.shape[1:], out.dtype, at_once, staging)
        with workspace.callers_stream():
            pass  # From here on our stream follows the caller's.
        for first in range(0, len(out), at_once):
            decoder.begin(len(out[first : first + at_once]), first)

            def put_span(start: int, stop: int, first: int = first) -> None:
                for index in range(start, stop):
                    decoder.put(index, np.frombuffer(contents[first + index], np.uint8))

            for_each_span(put_span, decoder.count, 1, threads)
            decoder.decode(out[first : first + at_once])


class CudaDecoder:
    """Sends up to `capacity` chunks at a time to the GPU as they are stored, and decodes them.

    Call `begin`, then `put` or `load` for each chunk from any threads, then `decode`.

    Parameters
    ----------
    staging
        Bytes to gather the chunks in, as many as `staging_bytes` says. Best pinned.
    """

    def __init__(
        self,
        workspace: Workspace,
        codec: Codec,
        chunk_shape: tuple[int, ...],
        dtype: np.dtype[Any],
        capacity: int,
        staging: HostArray,
    ) -> None:
        self._workspace, self._codec = workspace, codec
        self._chunk_shape, self._dtype = chunk_shape, dtype
        self._chunk_bytes = prod(chunk_shape) * dtype.itemsize
        self._capacity = capacity
        self._staging = staging[: staging_bytes(capacity, self._chunk_bytes)]
        self._staged = workspace.empty(self._staging.shape, np.uint8, "the stored chunks")
        self._damaged = workspace.empty((capacity,), np.uint32, "the chunks' flags")
        self._shuffled = workspace.empty((0,), np.uint8, "the shuffled chunks")
        self._lock = threading.Lock()
        self.begin(0)

    def begin(self, count: int, first_index: int = 0) -> None:
        """Start on `count` chunks. Errors number them from `first_index`."""
        self.count, self._first_index = count, first_index
        self._used = count * LAYOUT.itemsize
        self._layouts = self._staging[: self._used].view(LAYOUT)
        self._layouts[...] = 0
        self._contents: dict[int, HostArray] = {}

    def put(self, index: int, content: HostArray) -> None:
        """Take a chunk's stored bytes."""
        self.load(index, len(content), lambda room: np.copyto(room, content))

    def load(self, index: int, size: int, fill: Callable[[HostArray], object]) -> None:
        """Like `put`, with no copy: `fill` writes the `size` bytes where they are sent from."""
        start = self._reserve(size) if self._chunk_bytes <= _LARGEST_CHUNK else None
        content = np.empty(size, np.uint8) if start is None else self._staging[start:][:size]
        fill(content)
        self._contents[index] = content
        if start is not None:
            self._describe(index, start)

    def decode(self, out: DeviceArray) -> int:
        """Fill the C-contiguous `out`, and wait. Returns how many chunks the host had to decode.

        The host has the last word on each chunk that the device does not vouch for: its data, or
        a `DamagedChunkError`.
        """
        workspace = self._workspace
        is_left = self._layouts["n_blocks"] == 0
        with workspace.device:
            if not is_left.all():
                self.send()
                self.launch(out)
                workspace.wait()
                damaged = np.empty(self.count, np.uint32)
                copy_to_host(damaged, self._damaged[: self.count], workspace.stream)
                is_left |= damaged != 0
            for index in map(int, np.flatnonzero(is_left)):
                chunk = np.empty(self._chunk_shape, self._dtype)
                decode_numbered(
                    self._first_index + index, self._contents[index], self._codec, chunk
                )
                copy_to_device(out[index], chunk, workspace.stream)
                workspace.wait()
        return int(is_left.sum())

    def send(self) -> None:
        """Queue the copy of all that is staged."""
        used = slice(0, self._used)
        copy_to_device(self._staged[used], self._staging[used], self._workspace.stream)

    def launch(self, out: DeviceArray) -> None:
        """Queue the kernels on what has been sent."""
        count, stream = self.count, self._workspace.stream
        layouts = self._staged[: count * LAYOUT.itemsize].view(np.int64)
        given = (self._staged, layouts, count, self._chunk_bytes)
        out, damaged = out.reshape(-1).view(np.uint8), self._damaged[:count]
        fill_with_zeros(damaged, stream)

        def by_warps(name: str, per_chunk: int, *outputs: DeviceArray) -> None:
            MODULE.kernel(name).launch(
                *(*given, per_chunk, *outputs, damaged),
                threads=count * per_chunk * _WARP,
                block=_DECODING_THREADS,
                stream=stream,
            )

        listed = self._layouts[self._layouts["n_blocks"] > 0]
        is_small = listed["block_bytes"] <= _SMALL_BLOCK_BYTES
        small, large = listed[is_small], listed[~is_small]
        shuffled = large[large["shuffle"] != NO_SHUFFLE]
        if len(small):
            by_warps("decode_small_blocks", int(small["n_blocks"].max()), out)
        if len(shuffled) and not self._shuffled.size:
            size = self._capacity * self._chunk_bytes
            self._shuffled = self._workspace.empty((size,), np.uint8, "the shuffled chunks")
        if len(large):
            most_parts = int((large["n_blocks"] * large["n_parts"]).max())
            by_warps("decode_large_blocks", most_parts, self._shuffled, out)
        if len(shuffled):
            most_blocks = int(shuffled["n_blocks"].max())
            team = ceil_div(int(shuffled["block_bytes"].max()), _BYTES_PER_UNSHUFFLING_BLOCK)
            MODULE.kernel("unshuffle_large_blocks").launch(
                *(self._shuffled, layouts, self._chunk_bytes, most_blocks, damaged, out),
                blocks=(count * most_blocks, team),
                block=_UNSHUFFLING_THREADS,
                stream=stream,
            )

    def _reserve(self, size: int) -> int | None:
        with self._lock:
            start = ceil_div(self._used, _ALIGNMENT) * _ALIGNMENT
            if start + size > len(self._staging):
                return None
            self._used = start + size
            return start

    def _describe(self, index: int, start: int) -> None:
        from gpukernels.codecs.numba_kernels import headers  # Numba takes a while to import.

        content, size = self._contents[index], self._chunk_bytes
        layout = np.zeros(1, LAYOUT)
        streams = np.empty((size // _BYTES_PER_STREAM + _SPARE_STREAMS, 2), np.uint32)
        if self._codec == "blosc":
            n_streams = headers.list_blosc(content, size, layout, streams)
        else:
            n_streams = headers.list_bitshuffle(
                content, size, self._dtype.itemsize, layout, streams
            )
        table = streams[:n_streams].reshape(-1).view(np.uint8)
        if n_streams and (at := self._reserve(len(table))) is not None:
            self._staging[at : at + len(table)] = table
            layout["content"], layout["streams"] = start, at
            self._layouts[index] = layout[0]
