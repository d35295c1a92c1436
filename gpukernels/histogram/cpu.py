"""Per-pixel counting on the CPU: batching and threads around the Numba kernels."""

from typing import Any

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import Array, HostArray, to_host
from gpukernels.device.threads import for_each_span, threaded_copy
from gpukernels.histogram.axis import Axis, nearest_edge_scale, shift_rule, slot_table
from gpukernels.histogram.corrections import Maps
from gpukernels.histogram.counts import N_OUTSIDE, add_saturating, bits_of, kernel_dtype
from gpukernels.histogram.keys import Keys
from gpukernels.histogram.numba_kernels import corrected, counting
from gpukernels.histogram.stages import StageBits, staged_slot_table

_SAMPLES_WORTH_A_THREAD = 1 << 20
_COUNTERS_PER_MERGE_STEP = 1 << 18


class CpuCounter:
    """Holds the counts in host memory."""

    def __init__(
        self, n_pixels: int, axis: Axis, dtype: np.dtype[Any], maps: Maps | None, threads: int
    ) -> None:
        self._axis = axis
        self._first_maps = maps
        self._maps = maps._replace(pedestal=maps.pedestal.copy()) if maps and maps.weight else maps
        self._threads = threads
        self._counts = np.zeros((n_pixels, axis.n_bins), dtype)
        self._outside = np.zeros((N_OUTSIDE, n_pixels), np.uint64)
        self._batch: HostArray = np.empty(0)
        self._gathered = 0

    def prepare(
        self, batch_shape: tuple[int, ...], dtype: np.dtype[Any], invalid: float, bits: StageBits
    ) -> None:
        """Get ready for frames of `dtype`, in which the value `invalid` is not data."""
        self._batch = np.empty(batch_shape, dtype)  # costs nothing until it is written
        self._keys: Keys = np.empty(len(self._batch), np.int32)
        self._sample_dtype = dtype if self._maps else kernel_dtype(dtype)
        self._kernel: Any
        self._binning: tuple[Any, ...]
        by_edges = (invalid, self._axis.edges(), nearest_edge_scale(self._axis))
        if self._maps:
            self._kernel, self._binning = corrected.count_corrected, (self._maps, *by_edges)
        elif bits.adc_range:
            table = staged_slot_table(self._axis, bits, invalid)
            self._kernel, self._binning = counting.count_by_table, (table,)
        elif dtype.itemsize > 2:
            self._kernel, self._binning = counting.count_by_edges, by_edges
        elif rule := shift_rule(slot_table(self._axis, dtype), dtype):
            self._kernel, self._binning = counting.count_by_shift, (rule, bits_of(invalid, dtype))
        else:
            table = slot_table(self._axis, dtype, invalid)
            self._kernel, self._binning = counting.count_by_table, (table,)

    def add(self, frames: HostArray, keys: Keys) -> None:
        """Count long, plain stacks where they lie; gather others into batches first."""
        plain = frames.flags.c_contiguous and frames.flags.aligned and frames.dtype.isnative
        if plain and 2 * len(frames) >= len(self._batch):
            if self._maps and self._maps.weight:
                self._flush()  # a tracked pedestal must see the frames in order
            self._count(frames, keys)
            return
        while len(frames):
            piece, frames = np.split(frames, [len(self._batch) - self._gathered])
            threaded_copy(self._batch[self._gathered :][: len(piece)], piece, self._threads)
            self._keys[self._gathered :][: len(piece)], keys = np.split(keys, [len(piece)])
            self._gathered += len(piece)
            if self._gathered == len(self._batch):
                self._flush()

    def totals(self) -> tuple[HostArray, HostArray]:
        """The live (pixels, n_bins) counts and (3, pixels) samples outside the bins."""
        self._flush()
        return self._counts, self._outside

    def running_total(self) -> HostArray:
        """A copy of the tracked pedestal's total, (pixels,)."""
        assert self._maps
        self._flush()
        total: HostArray = self._maps.pedestal[0].copy()
        return total

    def samples_kept(self) -> HostArray:
        """Per pixel, the sum of all counters."""
        counts, outside = self.totals()
        kept: HostArray = counts.sum(axis=1, dtype=np.uint64) + outside.sum(axis=0)
        return kept

    def read(self, live: HostArray, out: HostArray) -> None:
        """Copy part of `totals` into `out`."""
        np.copyto(out, live, casting="unsafe")

    def absorb(self, counts: Array, outside: Array, n_frames: int) -> None:
        """Add the `totals` of another counter, which has seen `n_frames`."""
        step = max(1, _COUNTERS_PER_MERGE_STEP // self._axis.n_bins)
        for start in range(0, len(counts), step):
            ours = self._counts[start : start + step]
            ours[...] = add_saturating(ours, to_host(counts[start : start + step]))
        self._outside += to_host(outside)

    def pin(self, array: HostArray) -> None:
        """The CPU reads any memory at full speed."""

    def reset(self) -> None:
        """Forget all frames."""
        self._gathered = 0
        self._counts[...] = 0
        self._outside[...] = 0
        if self._maps and self._first_maps:
            self._maps.pedestal[0] = self._first_maps.pedestal[0]

    def close(self) -> None:
        """Nothing is held but ordinary arrays."""

    def _flush(self) -> None:
        gathered, self._gathered = self._gathered, 0
        if gathered:
            self._count(self._batch[:gathered], self._keys[:gathered])

    def _count(self, frames: HostArray, keys: Keys) -> None:
        samples = frames.reshape(len(frames), -1).view(self._sample_dtype)
        samples.flags.writeable = False  # one compiled version then serves all callers
        passes = ceil_div(len(samples), counting.frames_per_pass(self._axis.n_bins))
        pieces = np.array_split(samples, passes)

        def count_pixels(start: int, stop: int) -> None:
            panel = counting.new_panel(len(pieces[0]), self._axis.n_bins)
            for piece, its_keys in zip(pieces, np.array_split(keys, passes), strict=True):
                binning = (its_keys, *self._binning) if self._maps else self._binning
                output = (panel[: len(piece)], self._counts, self._outside)
                self._kernel(piece, start, stop, *binning, *output)

        threads = min(self._threads, 1 + samples.size // _SAMPLES_WORTH_A_THREAD)
        for_each_span(count_pixels, samples.shape[1], counting.PANEL_PIXELS, threads)
