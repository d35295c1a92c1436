"""Per-pixel counting on the GPU: the host side of ``histogram.cu`` and ``corrected.cu``."""

from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device import Workspace
from gpukernels.device.arrays import (
    Array,
    DeviceArray,
    HostArray,
    Stream,
    copy_to_device,
    copy_to_host,
    fill_with_zeros,
    is_device_array,
    load_cupy,
    require_gpu,
    to_host,
)
from gpukernels.device.launcher import LATER, BoundLaunch
from gpukernels.device.modules import CudaModule
from gpukernels.device.pinning import is_partly_pinned
from gpukernels.device.signature import cuda_type
from gpukernels.device.transfers import to_device
from gpukernels.device.tuning import Tuner
from gpukernels.device.uploader import BatchUploader
from gpukernels.histogram.axis import Axis, nearest_edge_scale, slot_table
from gpukernels.histogram.corrections import Maps
from gpukernels.histogram.counts import FRAME_DTYPES, MAX_FRAMES_PER_PASS, N_OUTSIDE, kernel_dtype
from gpukernels.histogram.keys import KeyQueue, Keys, even_runs
from gpukernels.histogram.stages import StageBits, staged_slot_table

_SAMPLES = ("u8", "u16", "u32", "i32", "u64", "i64", "float", "double")
_COUNTS = ("u8", "u16", "u32", "u64")

MODULE = CudaModule(
    Path(__file__).with_name("histogram.cu"),
    {
        "count_in_place": product(_SAMPLES, _COUNTS),
        "count_in_tiles": product(_SAMPLES, _COUNTS),
        "add_counts": product(_COUNTS),
    },
)
_EACH_FRAME_TYPE = [(cuda_type(dtype),) for dtype in FRAME_DTYPES]
CORRECTED = CudaModule(
    Path(__file__).with_name("corrected.cu"),
    {"correct_in_place": _EACH_FRAME_TYPE, "correct_in_tiles": _EACH_FRAME_TYPE},
)

_TILE_PIXELS = 32
# With fewer frames than n_bins over this, a tile is mostly cleared and swept for nothing.
_BINS_PER_FRAME_WORTH_TILES = 16
_BYTES_PER_TRANSFER = 16 << 20


class LaunchShape(NamedTuple):
    """Which counting kernel runs, and with how many threads a block."""

    tiled: bool
    block: int


_TUNER: Tuner[LaunchShape] = Tuner()


class CudaCounter:
    """Holds the counts in device memory."""

    def __init__(
        self,
        n_pixels: int,
        axis: Axis,
        dtype: np.dtype[Any],
        maps: Maps | None,
        threads: int,
        budget: int | None,
    ) -> None:
        self._axis = axis
        self._threads = threads
        self._workspace = workspace = Workspace(budget)
        self._counts = workspace.zeros((n_pixels, axis.n_bins), dtype, "the counts")
        self._outside = workspace.zeros(
            (N_OUTSIDE, n_pixels), np.uint64, "the counts outside the bins"
        )
        self._edges = workspace.upload(axis.edges(), "the bin edges")
        self._scale = nearest_edge_scale(axis)
        self._tile_bytes = (axis.n_bins + 4) // 2 * _TILE_PIXELS * 4
        self._uploader: BatchUploader | None = None
        self._bound: dict[LaunchShape, BoundLaunch] = {}
        self._highest_possible_count = 0
        self._largest_count = np.iinfo(dtype).max
        self._maps = maps
        self._keys = KeyQueue() if maps and len(maps.pedestal) > maps.n_stages else None
        self._is_tracking = bool(maps and maps.weight)
        self._on_device = [
            workspace.upload(plane, "the correction maps")
            for plane in ((maps.pedestal, maps.gain, maps.gate) if maps else ())
        ]

    def prepare(
        self, batch_shape: tuple[int, ...], dtype: np.dtype[Any], invalid: float, bits: StageBits
    ) -> None:
        """Get ready for frames of `dtype`, in which the value `invalid` is not data."""
        self._uploader = BatchUploader(self._workspace, batch_shape, dtype, self._threads)
        self._invalid = invalid
        self._bound.clear()
        self._sample_dtype = dtype if self._maps else kernel_dtype(dtype)
        with self._workspace.device:
            if self._maps:
                self._in_place = CORRECTED.kernel("correct_in_place", cuda_type(dtype))
                self._in_tiles = CORRECTED.kernel("correct_in_tiles", cuda_type(dtype))
                return
            table = np.zeros(1, np.uint32)
            if bits.adc_range:
                table = staged_slot_table(self._axis, bits, invalid)
            elif dtype.itemsize <= 2:
                table = slot_table(self._axis, dtype, invalid)
            self._table = self._workspace.upload(table, "the table of bins")
            types = cuda_type(self._sample_dtype), cuda_type(self._counts.dtype)
            self._in_place = MODULE.kernel("count_in_place", *types)
            self._in_tiles = MODULE.kernel("count_in_tiles", *types)

    def add(self, frames: Array, keys: Keys) -> None:
        """Queue `frames` for counting. They may be overwritten once this returns."""
        assert self._uploader is not None
        if self._keys:
            self._keys.put(keys)
        self._uploader.put(frames, self._count)

    def totals(self) -> tuple[DeviceArray, DeviceArray]:
        """The live counts and samples outside the bins, ready on the caller's stream."""
        if self._uploader is not None:
            self._uploader.flush(self._count)
        with self._workspace.callers_stream():
            return self._counts, self._outside

    def running_total(self) -> HostArray:
        """A copy of the tracked pedestal's total, (pixels,)."""
        self.totals()
        return to_host(self._on_device[0][0])

    def samples_kept(self) -> HostArray:
        """Per pixel, the sum of all counters."""
        counts, outside = self.totals()
        with self._workspace.device:
            in_bins = to_host(counts.sum(axis=1, dtype=np.uint64))
            kept: HostArray = in_bins + to_host(outside).sum(axis=0)
        return kept

    def read(self, live: DeviceArray, out: Array) -> None:
        """Copy part of `totals` into `out`, on the host or the device."""
        with self._workspace.callers_stream() as stream:
            if is_device_array(out):
                require_gpu("the output", out, self._workspace.device.id)
                load_cupy().copyto(out, live, casting="unsafe")
            elif out.dtype == live.dtype and out.flags.c_contiguous and not is_partly_pinned(out):
                copy_to_host(out, live, stream)
            else:
                step = max(1, _BYTES_PER_TRANSFER // live[0].nbytes)
                for start in range(0, len(live), step):
                    out[start : start + step] = to_host(live[start : start + step])

    def new_result(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        """An uninitialised array on this counter's GPU, for the caller to keep."""
        with self._workspace.device:
            return load_cupy().empty(shape, dtype)

    def as_result(self, array: HostArray) -> DeviceArray:
        """A copy of `array` on this counter's GPU, for the caller to keep."""
        with self._workspace.device:
            return to_device(array)

    def absorb(self, counts: Array, outside: Array, n_frames: int) -> None:
        """Add the `totals` of another counter, which has seen `n_frames`."""
        pairs = [(self._counts, counts), (self._outside, outside)]
        # The larger first: if memory is short, the merge fails before it has changed anything.
        for ours, theirs in sorted(pairs, key=lambda pair: -pair[0].nbytes):
            self._add_counters(ours.reshape(-1), theirs.reshape(-1))
        self._highest_possible_count += n_frames

    def pin(self, array: HostArray) -> None:
        """Pin `array` and keep it alive until `close`."""
        self._workspace.pin(array)

    def reset(self) -> None:
        """Forget all frames."""
        with self._workspace.device:
            if self._uploader is not None:
                self._uploader.flush(lambda batch, stream: None)
            self._keys = self._keys and KeyQueue()
            fill_with_zeros(self._counts, self._workspace.stream)
            fill_with_zeros(self._outside, self._workspace.stream)
            if self._maps and self._is_tracking:
                copy_to_device(self._on_device[0], self._maps.pedestal, self._workspace.stream)
        self._highest_possible_count = 0

    def close(self) -> None:
        """Wait for the GPU and release everything held on it."""
        self._workspace.close()
        self._counts = self._outside = self._edges = self._table = self._uploader = None
        self._on_device = []
        self._bound.clear()

    def _add_counters(self, ours: DeviceArray, theirs: Array) -> None:
        workspace = self._workspace
        with workspace.device:
            kernel = MODULE.kernel("add_counts", cuda_type(ours.dtype))
        if is_device_array(theirs) and theirs.device.id == workspace.device.id:  # type: ignore[union-attr]
            with workspace.callers_stream() as stream:
                kernel.launch(ours, theirs, ours.size, threads=ours.size, stream=stream)
                # Their owner may count on, or close, on a stream that we cannot order.
                stream.synchronize()
            return
        step = _BYTES_PER_TRANSFER // ours.dtype.itemsize
        for start in range(0, ours.size, step):
            part = slice(start, start + step)
            piece = to_host(theirs[part])
            with workspace.device, workspace.borrow(piece, "the counts to merge") as copy:
                kernel.launch(
                    ours[part], copy, copy.size, threads=copy.size, stream=workspace.stream
                )
            del copy  # or two pieces would be held while the budget counts one

    def _count(self, frames: DeviceArray, stream: Stream) -> None:
        samples = frames.view(self._sample_dtype)
        for start in range(0, len(samples), MAX_FRAMES_PER_PASS):
            batch = samples[start : start + MAX_FRAMES_PER_PASS]
            runs = (
                even_runs(self._keys.take(len(batch))) if self._keys else [(0, range(len(batch)))]
            )
            for key, run in runs:
                problem = (self._in_tiles.name, self._counts.shape, len(run))
                with _TUNER.choose(problem, self._launch_shapes(len(run)), stream) as shape:
                    self._launch(batch[run.start : run.stop], shape, stream, key, run.step)

    def _launch_shapes(self, n_frames: int) -> list[LaunchShape]:
        """The shapes worth timing, the likeliest first."""
        shapes = [LaunchShape(False, block) for block in self._in_place.fitting_blocks(128)]
        if (
            not self._is_tracking  # a tile's warps take frames out of order
            and self._tile_bytes <= self._in_tiles.max_shared_bytes
            and n_frames * _BINS_PER_FRAME_WORTH_TILES >= self._axis.n_bins
        ):
            blocks = self._in_tiles.fitting_blocks(512, 256, 1024)
            return [LaunchShape(True, block) for block in blocks] + shapes
        return shapes

    def _launch(
        self, batch: DeviceArray, shape: LaunchShape, stream: Stream, key: int, step: int
    ) -> None:
        self._highest_possible_count += ceil_div(len(batch), step)
        if shape not in self._bound:
            self._bound[shape] = self._bind(shape)
        given = {"frames": batch, "n_frames": len(batch)}
        if maps := self._maps:
            pedestals, gains = (planes[key * maps.n_stages :] for planes in self._on_device[:2])
            given |= {"step": step, "pedestals": pedestals, "gains": gains}
        if not shape.tiled:
            given["may_saturate"] = self._highest_possible_count > self._largest_count
        self._bound[shape](stream, **given)

    def _bind(self, shape: LaunchShape) -> BoundLaunch:
        n_pixels, n_bins = self._counts.shape
        reading: tuple[Any, ...]
        counters: tuple[Any, ...]
        tracking: tuple[Any, ...] = ()
        if maps := self._maps:
            reading = (LATER, n_pixels, LATER, LATER, *maps.bits, maps.has_gain)
            tracking = (self._on_device[2], maps.weight)
            counters = (self._counts.view(np.uint8), self._counts.dtype.itemsize)
        else:
            reading, counters = (n_pixels, self._table), (self._counts,)
        binning = (self._invalid, self._edges, self._scale, n_bins)
        arguments = (LATER, LATER, *reading, *binning, *counters, self._outside)
        stream = self._workspace.stream
        if shape.tiled:
            return self._in_tiles.bind(
                *arguments,
                blocks=ceil_div(n_pixels, _TILE_PIXELS),
                block=shape.block,
                shared_bytes=self._tile_bytes,
                stream=stream,
            )
        return self._in_place.bind(
            *arguments, LATER, *tracking, threads=n_pixels, block=shape.block, stream=stream
        )
