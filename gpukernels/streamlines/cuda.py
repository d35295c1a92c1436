"""Tracing on the GPU: the host side of ``streamlines.cu``."""

from collections.abc import Callable
from pathlib import Path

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
)
from gpukernels.device.launcher import LATER, device_limits
from gpukernels.device.modules import CudaModule
from gpukernels.device.transfers import to_device
from gpukernels.streamlines.layout import HALO, LINE_WORDS, ONE, Rules, Window
from gpukernels.streamlines.lines import (
    BYTES_PER_SEED,
    RESULT_LAYOUT,
    Lines,
    Measure,
)

MODULE = CudaModule(
    Path(__file__).with_name("streamlines.cu"),
    {name: [()] for name in ("advance_lines", "start_lines", "finish_lines", "make_rasters")},
    options=["--fmad=false"],
)

# As many threads as stay resident, which the kernel's launch bounds decide.
_BLOCK, _BLOCKS_PER_MULTIPROCESSOR = 256, 4
# Steps per thread and launch. The threads grow with the card, so a launch is about as long on
# any: far below a display's watchdog, and far above the cost of waiting for it.
TURNS_PER_LAUNCH = 2048
MOST_SEEDS_PER_BATCH = 1 << 23


class CudaEngine:
    """Advances lines across one window at a time, which it holds in device memory."""

    def __init__(self, rules: Rules, memory_share: float) -> None:
        self._rules, self._memory_share = rules, memory_share
        self._workspace = workspace = Workspace()
        multiprocessors = device_limits(workspace.device.id).multiprocessors
        self._most_blocks = multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
        self._held = workspace.empty((self._most_blocks * _BLOCK,), np.int32, "the lines in flight")
        self._counters = workspace.empty((2,), np.uint64, "the counters")
        self._no_sums = workspace.zeros((1,), np.uint64, "a placeholder")
        self._no_deltas = workspace.zeros((2,), np.int8, "a placeholder")
        self._vectors: DeviceArray = None
        self._cells: DeviceArray = None
        self._scales: DeviceArray = None
        self._sums: DeviceArray = None

    @property
    def batch_size(self) -> int:
        """How many seeds fit their share of the memory that is free now."""
        fitting = int(self._workspace.device.mem_info[0] * self._memory_share) // BYTES_PER_SEED
        return min(max(1, fitting), MOST_SEEDS_PER_BATCH)

    def load(self, window: Window) -> None:
        """Trace in `window` from now on, with sums of zero."""
        self.unload()
        self._origin = ((window.col - HALO) * ONE, (window.row - HALO) * ONE)
        self._vectors = self._workspace.upload(window.vectors, "the field (see tile_size)")
        self._cells = self._workspace.upload(window.cells, "the field's cells (see tile_size)")
        self._scales = self._workspace.upload(window.scales, "the sides of the rows")

    def trace(
        self,
        seeds: Array,
        first_index: int,
        measure: Measure,
        deposit: bool,
        progress: Callable[[int], object],
    ) -> Lines:
        """Trace seeds to their ends in a window that is the whole raster."""
        workspace, cupy = self._workspace, load_cupy()
        stays = is_device_array(seeds)
        if stays:
            require_gpu("the seeds", seeds, workspace.device.id)
        with workspace.device:
            xp = cupy if stays else np
            out = Lines(*(xp.empty((len(seeds), *shape), dtype) for dtype, shape in RESULT_LAYOUT))
            if not len(seeds):
                return out
            if deposit:
                self._live_sums()
            size = min(len(seeds), self.batch_size)
            purpose = "a batch of seeds (see gpu_memory_share)"
            batch = workspace.empty((size, 2), np.float64, purpose)
            rows = workspace.empty((size, LINE_WORDS), np.int64, purpose)
            staged = out
            if not stays:
                staged = Lines(*(workspace.empty((size, *s), t, purpose) for t, s in RESULT_LAYOUT))

        with workspace.callers_stream() as stream:
            for start in range(0, len(seeds), size):
                part = slice(start, start + size)
                n = len(out.length[part])
                if stays:
                    cupy.copyto(batch[:n], seeds[part], casting="unsafe")
                else:
                    on_host = np.array(seeds[part], np.float64, order="C")
                    copy_to_device(batch[:n], on_host, stream)
                begin = (batch, n, first_index + start, measure.rows, measure.cols, rows)
                MODULE.kernel("start_lines").launch(*begin, threads=n, stream=stream)
                self._run(rows[:n], deposit, None, progress, stream)
                columns = out.columns(part) if stays else staged.columns(slice(n))
                end = (rows, batch, n, measure.length_unit, measure.max_length, *columns)
                MODULE.kernel("finish_lines").launch(*end, threads=n, stream=stream)
                if not stays:
                    for target, source in zip(out.columns(part), columns, strict=True):
                        copy_to_host(target, source, stream)
            stream.synchronize()  # before the batch is freed
        return out

    def advance(
        self,
        lines: HostArray,
        deposit: bool,
        deltas: HostArray | None,
        progress: Callable[[int], object],
    ) -> None:
        """Advance `lines` in place until each has ended or left the window."""
        workspace = self._workspace
        with workspace.device:
            recorded = None
            if deltas is not None and len(deltas):
                recorded = workspace.upload(deltas, "the paths (keep fewer)")
            if deposit:
                self._live_sums()
            size = self.batch_size
            for start in range(0, len(lines), size):
                some = lines[start : start + size]
                with workspace.borrow(some, "a batch of lines (see gpu_memory_share)") as rows:
                    self._run(rows, deposit, recorded, progress, workspace.stream)
                    copy_to_host(some, rows, workspace.stream)
            if deltas is not None and recorded is not None:
                copy_to_host(deltas, recorded, workspace.stream)

    def sums(self) -> HostArray:
        """A host copy of the sums of the window and its halo."""
        sums = np.empty(self._cells.shape, np.uint64)
        with self._workspace.device:
            copy_to_host(sums, self._live_sums(), self._workspace.stream)
        return sums

    def rasters(self, sca_scales: HostArray, mean_scale: float) -> tuple[DeviceArray, DeviceArray]:
        """Specific catchment area and mean length, on the device, for the caller to keep."""
        rows, cols = (n - 2 * HALO for n in self._cells.shape[:2])
        inputs = (self._live_sums(), self._cells, rows, cols)
        with self._workspace.callers_stream() as stream:
            scales = (to_device(sca_scales), mean_scale)
            sca, mean_length = (load_cupy().empty((rows, cols), np.float32) for _ in range(2))
            kernel = MODULE.kernel("make_rasters")
            kernel.launch(*inputs, *scales, sca, mean_length, threads=rows * cols, stream=stream)
        return sca, mean_length

    def as_result(self, array: HostArray) -> DeviceArray:
        """A copy of `array` on this engine's GPU, for the caller to keep."""
        with self._workspace.device:
            return to_device(array)

    def unload(self) -> None:
        """Let go of the window and its sums."""
        self._workspace.stream.synchronize()
        self._vectors = self._cells = self._scales = self._sums = None

    def close(self) -> None:
        """Wait for the GPU and release everything held on it."""
        self._workspace.close()
        self._vectors = self._cells = self._scales = self._sums = None
        self._held = self._counters = None

    def _live_sums(self) -> DeviceArray:
        if self._sums is None:
            self._sums = self._workspace.zeros(self._cells.shape, np.uint64, "the sums")
        return self._sums

    def _run(
        self,
        lines: DeviceArray,
        deposit: bool,
        deltas: DeviceArray | None,
        progress: Callable[[int], object],
        stream: Stream,
    ) -> None:
        kernel = MODULE.kernel("advance_lines")
        blocks = min(self._most_blocks, ceil_div(len(lines), _BLOCK))
        work = (lines, len(lines), self._held, self._counters)
        window = (self._vectors, self._cells, self._scales, *self._cells.shape[:2], *self._origin)
        sums = (self._sums if deposit else self._no_sums, deposit)
        paths = (self._no_deltas if deltas is None else deltas, deltas is not None)
        arguments = (*work, LATER, TURNS_PER_LAUNCH, *window, *self._rules, *sums, *paths)
        advance = kernel.bind(*arguments, blocks=blocks, block=_BLOCK, stream=stream)
        fill_with_zeros(self._counters, stream)
        counters = np.zeros(2, np.uint64)
        while (done := int(counters[1])) < len(lines):
            advance(resumes=bool(counters[0]))
            copy_to_host(counters, self._counters, stream)
            progress(int(counters[1]) - done)
