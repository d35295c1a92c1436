"""Numba kernels for per-pixel histograms.

Going frame by frame would miss the cache on every sample, because each pixel has its own
counters. So the slots of neighbouring pixels in all frames are collected in a *panel* (it stays
in cache), and counted a *group* of pixels at a time in scratch (which stays in L1). The output
is then touched once per pass, and only between each pixel's lowest and highest slot. Where
these are close, `narrow` counts faster.

The three entry points differ in how they find a sample's slot. Each counts pixels `start` to
`stop` of (n, pixels) `frames`, using a panel from `new_panel`.

Indices are unsigned throughout: Numba then emits no check for negative ones, and loops vectorise.
"""

import numpy as np
from numpy import uint64

from gpukernels._jit import inline, kernel
from gpukernels._simd import CACHE_LINE, WIDTH, prefetch, shift_right
from gpukernels.device.arrays import HostArray
from gpukernels.histogram.axis import ShiftRule
from gpukernels.histogram.counts import INVALID, MAX_FRAMES_PER_PASS, OVERFLOW, UNDERFLOW
from gpukernels.histogram.numba_kernels import narrow
from gpukernels.histogram.numba_kernels.samples import value_or_nan

PANEL_PIXELS = 256
# Independent counters in flight. Narrow data hits one bin again and again, and a single
# pixel would wait on its own last store.
_GROUP_PIXELS = WIDTH
# Frames lie too far apart for the hardware prefetcher to follow.
_PREFETCH_FRAMES = 6
# With fewer frames than n_bins over this, sweeping the scratch costs more than it saves.
_BINS_PER_FRAME_WORTH_SCRATCH = 16
# With fewer frames for each slot that a pixel spans, reading the planes out costs too much.
_FRAMES_PER_NARROW_SLOT = 4
# Beside a panel: raw and corrected values, and each column's lowest and highest slot.
_WORKING_ROWS = 4


def frames_per_pass(n_bins: int) -> int:
    """Enough frames to repay the sweep over the bins, yet few enough to keep a panel in cache."""
    return min(max(2048, 2 * n_bins), MAX_FRAMES_PER_PASS)


def new_panel(n_frames: int, n_bins: int) -> HostArray:
    """Room for `PANEL_PIXELS` slots a frame, padded so that a column spreads over the cache."""
    dtype = np.dtype(np.uint16 if n_bins + 2 <= np.iinfo(np.uint16).max else np.uint32)
    return np.zeros((n_frames, PANEL_PIXELS + CACHE_LINE // dtype.itemsize), dtype)


def scratch_bytes(n_frames: int, n_bins: int) -> int:
    """What one thread holds to count `n_frames`: a panel, and the counters of a group."""
    panel = min(n_frames, frames_per_pass(n_bins)) * new_panel(1, n_bins).nbytes
    pitch: int = _scratch_pitch.py_func(n_bins)
    return panel + 4 * _GROUP_PIXELS * pitch + 8 * _WORKING_ROWS * PANEL_PIXELS


@inline
def _scratch_pitch(n_bins: int) -> int:
    """An odd number of cache lines a row spreads the same slot of each over the cache sets."""
    slots_per_line = CACHE_LINE // 4
    return (-(-(n_bins + 3 + narrow.WINDOW) // slots_per_line) | 1) * slots_per_line


@kernel
def count_by_shift(
    frames: HostArray,
    start: int,
    stop: int,
    rule: ShiftRule,
    invalid_bits: int,
    panel: HostArray,
    counts: HostArray,
    outside: HostArray,
) -> None:
    """For 8- and 16-bit frames whose bins follow a `ShiftRule`, which vectorises in 16 bits.

    `invalid_bits` is the sample to count as invalid, or -1.
    """
    u16 = np.uint16
    invalid, invalid_slot = u16(invalid_bits), panel.dtype.type(counts.shape[1] + 2)
    sign_bit, lowest = u16(rule.sign_bit), u16(rule.lowest)
    first_slot, last_step, shift = u16(rule.first_slot), u16(rule.last_step), u16(rule.shift)
    for first in range(start, stop, PANEL_PIXELS):
        width = min(PANEL_PIXELS, stop - first)
        for frame in range(uint64(len(frames))):
            prefetch_ahead(frames, frame, first)
            for column in range(uint64(width)):
                value = u16(frames[frame, uint64(first) + column] ^ sign_bit)
                slot = u16(first_slot + min(shift_right(u16(value - lowest), shift), last_step))
                panel[frame, column] = slot if value >= lowest else u16(0)
            if invalid_bits >= 0:
                for column in range(uint64(width)):
                    # No slot is higher. A store that may be skipped would not vectorise.
                    is_invalid = frames[frame, uint64(first) + column] == invalid
                    mark = invalid_slot if is_invalid else panel.dtype.type(0)
                    panel[frame, column] = max(panel[frame, column], mark)
        count_panel(panel, first, width, counts, outside)


@kernel
def count_by_table(
    frames: HostArray,
    start: int,
    stop: int,
    table: HostArray,
    panel: HostArray,
    counts: HostArray,
    outside: HostArray,
) -> None:
    """For any 8- and 16-bit frames, given `slot_table`."""
    for first in range(start, stop, PANEL_PIXELS):
        width = min(PANEL_PIXELS, stop - first)
        for frame in range(uint64(len(frames))):
            prefetch_ahead(frames, frame, first)
            for column in range(uint64(width)):
                panel[frame, column] = table[frames[frame, uint64(first) + column]]
        count_panel(panel, first, width, counts, outside)


@kernel
def count_by_edges(
    frames: HostArray,
    start: int,
    stop: int,
    invalid: float,
    edges: HostArray,
    scale: float,
    panel: HostArray,
    counts: HostArray,
    outside: HostArray,
) -> None:
    """For wider frames, given `nearest_edge_scale` and a value to count as `invalid`."""
    values = np.empty(PANEL_PIXELS)
    for first in range(start, stop, PANEL_PIXELS):
        width = min(PANEL_PIXELS, stop - first)
        for frame in range(uint64(len(frames))):
            prefetch_ahead(frames, frame, first)
            for column in range(uint64(width)):
                values[column] = value_or_nan(frames[frame, uint64(first) + column], invalid)
            slots_of_row(values, uint64(width), edges, scale, panel, frame)
        count_panel(panel, first, width, counts, outside)


@inline
def slots_of_row(
    values: HostArray, width: uint64, edges: HostArray, scale: float, panel: HostArray, frame: int
) -> None:
    """Fill one frame's row of a panel with the slots of float64 `values`."""
    n_bins = np.float64(len(edges) - 1)
    xmin, xmax = edges[0], edges[len(edges) - 1]
    for column in range(width):
        value = values[column]
        position = (value - xmin) * scale
        position = position if position > 0 else 0.0  # NaN too
        nearest = np.rint(position if position < n_bins else n_bins)
        # The formula of `Axis.edges`. It vectorises, which a look-up would prevent.
        edge = xmin + (nearest * (xmax - xmin)) / n_bins if nearest < n_bins else xmax
        slot = nearest + (1.0 if value >= edge else 0.0)
        panel[frame, column] = np.int32(slot if value == value else n_bins + 2)
    if scale == 0:
        for column in range(width):
            if values[column] == values[column]:
                panel[frame, column] = _edges_at_or_below(edges, values[column])


@inline
def _edges_at_or_below(edges: HostArray, value: np.float64) -> int:
    low, high = 0, len(edges)
    while low < high:
        middle = (low + high) // 2
        if value >= edges[middle]:
            low = middle + 1
        else:
            high = middle
    return low


@inline
def prefetch_ahead(frames: HostArray, frame: int, first: int) -> None:
    """Start loading a panel's samples of a later frame."""
    row = uint64(frames.ctypes.data) + uint64(frame + uint64(_PREFETCH_FRAMES)) * uint64(
        frames.strides[0]
    )
    address = row + uint64(first * frames.itemsize)
    for offset in range(0, PANEL_PIXELS * frames.itemsize + 1, CACHE_LINE):
        prefetch(address + uint64(offset))


@kernel
def count_panel(
    panel: HostArray, first: int, width: int, counts: HostArray, outside: HostArray
) -> None:
    """Add the first `width` columns of a panel to the output, from pixel `first` on."""
    n_frames, n_bins = len(panel), counts.shape[1]
    if n_frames * _BINS_PER_FRAME_WORTH_SCRATCH < n_bins:
        _count_directly(panel, first, width, counts, outside)
        return
    # 16 bits would hold a pass, but adding to them in memory is slower, by up to a third in all.
    scratch = np.zeros((_GROUP_PIXELS, _scratch_pitch(n_bins)), np.uint32)
    planes = np.empty(narrow.PLANES_SHAPE, np.int32)
    lowest, highest = _slots_in_use(panel)

    # A last, short group also counts stale columns, which are dropped below.
    for group in range(0, width, _GROUP_PIXELS):
        span = 0
        for column in range(group, group + _GROUP_PIXELS):
            span = max(span, highest[column] + 1 - lowest[column])
        if span <= min(narrow.WINDOW, n_frames // _FRAMES_PER_NARROW_SLOT):
            for column in range(group, group + _GROUP_PIXELS):
                ahead, last = _output_of(counts, first, column, lowest, highest)
                for address in range(ahead, last + uint64(CACHE_LINE), uint64(CACHE_LINE)):
                    prefetch(address)
            narrow.count_narrow(panel, group, lowest, span, planes, scratch)
        else:
            _count_group(panel, first, group, lowest, highest, counts, scratch)
        for column in range(group, min(group + _GROUP_PIXELS, width)):
            own, pixel = uint64(column - group), uint64(first + column)
            begin, end = _bins_of(lowest[column], highest[column], n_bins)
            _move_bins(scratch, own, begin, end, counts, pixel)
            for kind, slot in ((UNDERFLOW, 0), (OVERFLOW, n_bins + 1), (INVALID, n_bins + 2)):
                outside[kind, pixel] += scratch[own, slot]
                scratch[own, slot] = 0


@inline
def _count_group(
    panel: HostArray,
    first: int,
    group: int,
    lowest: HostArray,
    highest: HostArray,
    counts: HostArray,
    scratch: HostArray,
) -> None:
    """The memory bus is idle while we count, so each pixel's output is fetched in turn."""
    n_frames = len(panel)
    for turn in range(_GROUP_PIXELS):
        ahead, last = _output_of(counts, first, group + turn, lowest, highest)
        share = n_frames * turn // _GROUP_PIXELS, n_frames * (turn + 1) // _GROUP_PIXELS
        for frame in range(uint64(share[0]), uint64(share[1])):
            prefetch(min(ahead, last))
            ahead += uint64(CACHE_LINE)
            for lane in range(uint64(_GROUP_PIXELS)):
                scratch[lane, panel[frame, uint64(group) + lane]] += np.uint32(1)


@inline
def _slots_in_use(panel: HostArray) -> tuple[HostArray, HostArray]:
    """The lowest and the highest of each column."""
    lowest, highest = panel[0].copy(), panel[0].copy()
    for frame in range(uint64(len(panel))):
        for column in range(uint64(PANEL_PIXELS)):
            lowest[column] = min(lowest[column], panel[frame, column])
            highest[column] = max(highest[column], panel[frame, column])
    return lowest, highest


@inline
def _bins_of(lowest: int, highest: int, n_bins: int) -> tuple[uint64, uint64]:
    """The first bin among these slots, and the one after the last."""
    return uint64(max(lowest - 1, 0)), uint64(min(highest, n_bins))


@inline
def _output_of(
    counts: HostArray, first: int, column: int, lowest: HostArray, highest: HostArray
) -> tuple[uint64, uint64]:
    """The addresses between which a column will add to `counts`."""
    begin, end = _bins_of(lowest[column], highest[column], counts.shape[1])
    row = uint64(counts.ctypes.data) + uint64((first + column) * counts.strides[0])
    return row + begin * uint64(counts.itemsize), row + end * uint64(counts.itemsize)


@inline
def _move_bins(
    scratch: HostArray, lane: uint64, begin: uint64, end: uint64, counts: HostArray, pixel: uint64
) -> None:
    counter = counts.dtype.type
    for index in range(begin, end):
        count, slot = counts[pixel, index], index + uint64(1)
        room = counter(~count)
        counts[pixel, index] = count + counter(min(scratch[lane, slot], room))
        scratch[lane, slot] = 0


@kernel
def _count_directly(
    panel: HostArray, first: int, width: int, counts: HostArray, outside: HostArray
) -> None:
    n_bins = uint64(counts.shape[1])
    counter = counts.dtype.type
    for column in range(uint64(width)):
        pixel = uint64(first) + column
        for frame in range(uint64(len(panel))):
            slot = uint64(panel[frame, column])
            index = slot - uint64(1)  # underflow wraps to beyond the bins
            if index < n_bins:
                counts[pixel, index] += counter(counter(~counts[pixel, index]) != 0)
            else:
                outside[slot - n_bins if slot else uint64(UNDERFLOW), pixel] += uint64(1)
