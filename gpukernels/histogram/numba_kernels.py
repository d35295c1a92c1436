"""Numba kernels for per-pixel histograms.

Going frame by frame would miss the cache on every sample, because each pixel has its own
counters. So a *panel* of neighbouring pixels is collected from all frames (it stays in L2), and
counted a *group* of pixels at a time in 16-bit scratch (which stays in L1). The output is then
touched once per pass.

Indices are unsigned throughout: Numba then emits no check for negative ones, and loops vectorise.
"""

import numpy as np
from numba import njit
from numpy import uint64

from gpukernels._intrinsics import prefetch
from gpukernels.device.arrays import HostArray
from gpukernels.histogram.counts import INVALID, MAX_FRAMES_PER_PASS, OVERFLOW, UNDERFLOW

PANEL_PIXELS = 128
# Independent counters in flight. Narrow data hits one bin again and again, and a single
# pixel would wait on its own last store.
_GROUP_PIXELS = 8
_CACHE_LINE = 64
# Rows an odd number of cache lines long, so that a column spreads over all cache sets.
_ROW_PADDING = 32
# Frames lie too far apart for the hardware prefetcher to follow.
_PREFETCH_FRAMES = 12
# With fewer frames than n_bins over this, sweeping the scratch costs more than it saves.
_BINS_PER_FRAME_WORTH_SCRATCH = 16

_kernel = njit(nogil=True, cache=True, error_model="numpy")
_inline = njit(inline="always", error_model="numpy")


def frames_per_pass(n_bins: int) -> int:
    """Enough frames to repay the sweep over the bins, yet few enough to keep a panel in L2."""
    return min(max(2048, 2 * n_bins), MAX_FRAMES_PER_PASS)


@_kernel
def count_by_table(
    frames: HostArray,
    start: int,
    stop: int,
    table: HostArray,
    counts: HostArray,
    outside: HostArray,
) -> None:
    """Count pixels `start` to `stop` of (n, pixels) 8- or 16-bit frames, given `slot_table`."""
    panel = np.zeros((len(frames), PANEL_PIXELS + _ROW_PADDING), frames.dtype)
    scratch = _new_scratch(len(frames), counts.shape[1])
    for first in range(start, stop, PANEL_PIXELS):
        width = min(PANEL_PIXELS, stop - first)
        for frame in range(uint64(len(frames))):
            _prefetch_ahead(frames, frame, first)
            for column in range(uint64(width)):
                panel[frame, column] = frames[frame, uint64(first) + column]
        _count_panel(panel, table, first, width, scratch, counts, outside)


@_kernel
def count_by_edges(
    frames: HostArray,
    start: int,
    stop: int,
    edges: HostArray,
    scale: float,
    counts: HostArray,
    outside: HostArray,
) -> None:
    """Count pixels `start` to `stop` of (n, pixels) frames, given `nearest_edge_scale`."""
    n_bins = counts.shape[1]
    xmin, invalid_slot = edges[0], np.uint32(n_bins + 2)
    panel = np.zeros((len(frames), PANEL_PIXELS + _ROW_PADDING // 2), np.uint32)
    scratch = _new_scratch(len(frames), n_bins)
    for first in range(start, stop, PANEL_PIXELS):
        width = min(PANEL_PIXELS, stop - first)
        for frame in range(uint64(len(frames))):
            _prefetch_ahead(frames, frame, first)
            # Two loops: the first vectorises, which the look-up in the second would prevent.
            for column in range(uint64(width)):
                position = (np.float64(frames[frame, uint64(first) + column]) - xmin) * scale
                position = position if position > 0 else 0.0  # NaN too
                panel[frame, column] = np.int32(min(position, np.float64(n_bins)) + 0.5)
            for column in range(uint64(width)):
                value = np.float64(frames[frame, uint64(first) + column])
                nearest = panel[frame, column]
                slot = nearest + np.uint32(value >= edges[nearest])
                panel[frame, column] = slot if value == value else invalid_slot
            if scale == 0:
                for column in range(uint64(width)):
                    value = np.float64(frames[frame, uint64(first) + column])
                    if value == value:
                        panel[frame, column] = _edges_at_or_below(edges, value)
        _count_panel(panel, None, first, width, scratch, counts, outside)


@_inline
def _edges_at_or_below(edges: HostArray, value: np.float64) -> int:
    low, high = 0, len(edges)
    while low < high:
        middle = (low + high) // 2
        if value >= edges[middle]:
            low = middle + 1
        else:
            high = middle
    return low


@_inline
def _prefetch_ahead(frames: HostArray, frame: int, first: int) -> None:
    row = uint64(frames.ctypes.data) + uint64(frame + uint64(_PREFETCH_FRAMES)) * uint64(
        frames.strides[0]
    )
    address = row + uint64(first * frames.itemsize)
    for offset in range(0, PANEL_PIXELS * frames.itemsize + 1, _CACHE_LINE):
        prefetch(address + uint64(offset))


@_inline
def _new_scratch(n_frames: int, n_bins: int) -> HostArray:
    """A row of slots for each pixel of a group, or no columns if counting directly is faster."""
    pitch = -(-(n_bins + 3) // _ROW_PADDING) | 1
    worthwhile = n_frames * _BINS_PER_FRAME_WORTH_SCRATCH >= n_bins
    return np.zeros((_GROUP_PIXELS, pitch * _ROW_PADDING if worthwhile else 0), np.uint16)


@_kernel
def _count_panel(
    panel: HostArray,
    table: HostArray | None,
    first: int,
    width: int,
    scratch: HostArray,
    counts: HostArray,
    outside: HostArray,
) -> None:
    """Add a panel to the output. It holds indices into `table`, or slots if that is None."""
    if not scratch.size:
        _count_directly(panel, table, first, width, counts, outside)
        return
    n_frames = uint64(len(panel))
    group_bytes = _GROUP_PIXELS * counts.strides[0]
    bytes_per_frame = uint64(min(_CACHE_LINE, group_bytes // len(panel) + 1))
    for group in range(0, width, _GROUP_PIXELS):
        output = uint64(counts.ctypes.data) + uint64((first + group) * counts.strides[0])
        for frame in range(n_frames):
            # The memory bus is idle while we count: fetch the rows we are about to add to.
            prefetch(output + frame * bytes_per_frame)
            # A last, short group also counts stale columns, which are dropped below.
            for lane in range(uint64(_GROUP_PIXELS)):
                entry = panel[frame, uint64(group) + lane]
                scratch[lane, entry if table is None else table[entry]] += np.uint16(1)
        for lane in range(min(_GROUP_PIXELS, width - group)):
            _add_slots(scratch, uint64(lane), uint64(first + group + lane), counts, outside)
        scratch[:] = 0


@_inline
def _add_slots(
    scratch: HostArray, lane: uint64, pixel: uint64, counts: HostArray, outside: HostArray
) -> None:
    n_bins = uint64(counts.shape[1])
    counter = counts.dtype.type
    for index in range(n_bins):
        count = counts[pixel, index]
        room = counter(~count)
        counts[pixel, index] = count + counter(min(scratch[lane, index + uint64(1)], room))
    outside[UNDERFLOW, pixel] += scratch[lane, 0]
    outside[OVERFLOW, pixel] += scratch[lane, n_bins + uint64(1)]
    outside[INVALID, pixel] += scratch[lane, n_bins + uint64(2)]


@_kernel
def _count_directly(
    panel: HostArray,
    table: HostArray | None,
    first: int,
    width: int,
    counts: HostArray,
    outside: HostArray,
) -> None:
    n_bins = uint64(counts.shape[1])
    counter = counts.dtype.type
    for column in range(uint64(width)):
        pixel = uint64(first) + column
        for frame in range(uint64(len(panel))):
            entry = panel[frame, column]
            slot = uint64(entry if table is None else table[entry])
            index = slot - uint64(1)  # underflow wraps to beyond the bins
            if index < n_bins:
                counts[pixel, index] += counter(counter(~counts[pixel, index]) != 0)
            else:
                outside[slot - n_bins if slot else uint64(UNDERFLOW), pixel] += uint64(1)
