"""The Numba kernels that find centres in planes of signals, and describe their windows.

A plane is a frame's signals by rows, between margins of -0.0, which also marks the invalid. It
adds like zero, and cannot be a centre, whose signal is always positive.
"""

import numpy as np
from numpy import float32, uint64

from gpukernels._jit import lean_inline, lean_kernel
from gpukernels._simd import bits, copysign, load, lowest_bit, maximum, select, store
from gpukernels.device.arrays import HostArray
from gpukernels.photons.numba_kernels.signals import LANES
from gpukernels.photons.records import Search
from gpukernels.photons.signals import NEGLIGIBLE

#: `describe` may write to this many patches beyond the last.
SPARE_PATCHES = 2
_LANE_NUMBERS = np.arange(LANES, dtype=np.int32)
_NAN, _ZERO = float32(np.nan), float32(0)


@lean_kernel
def find_centres(
    planes: HostArray,
    margin: int,
    keys: HostArray,
    thresholds: HostArray,
    search: Search,
    columns: HostArray,
    marked: HostArray,
    centres: HostArray,
    n_clusters: HostArray,
) -> int:
    """List each centre's row and column, and return how many there are.

    Up to `LANES` elements are read beyond a row of `planes` or `thresholds`.
    """
    n_found = 0
    for frame in range(len(keys)):
        before, plane, limits = n_found, planes[frame], thresholds[keys[frame]]
        for row in range(search.first_row, search.stop_row):
            line = (row, search.cols, margin)
            # Windows of 3 and 9 get copies with their loops unrolled.
            if search.size == 3:
                n_marked = _mark_row(plane, limits, line, 3, columns, marked)
            elif search.size == 9:
                n_marked = _mark_row(plane, limits, line, 9, columns, marked)
            else:
                n_marked = _mark_row(plane, limits, line, search.size, columns, marked)
            for at in range(uint64(n_marked)):
                col = marked[at] >> LANES
                chosen = marked[at] & _first_of_equals(plane, line, search.size, col, columns)
                while chosen:
                    centres[uint64(n_found), 0] = row
                    centres[uint64(n_found), 1] = col + lowest_bit(chosen)
                    n_found += 1
                    chosen &= chosen - 1
        n_clusters[frame] = n_found - before
    return n_found


@lean_inline
def _mark_row(
    plane: HostArray,
    limits: HostArray,
    line: tuple[int, int, int],
    size: int,
    columns: HostArray,
    marked: HostArray,
) -> int:
    """List the lanes that hold a maximum above threshold, as their column and a bit for each.

    `columns` gets, from `LANES` on, each column's sum, its largest, and that above the row.
    """
    row, cols, margin = line
    half, middle = size >> 1, margin + row * cols
    sums, largest, earlier = columns[0], columns[1], columns[2]
    for col in range(0, cols, LANES):
        at = middle + col - half * cols
        total = above = load(plane, at, LANES)
        for step in range(1, half):
            signals = load(plane, at + step * cols, LANES)
            total, above = total + signals, maximum(above, signals)
        most = above
        for step in range(half, size):
            signals = load(plane, at + step * cols, LANES)
            total, most = total + signals, maximum(most, signals)
        store(sums, LANES + col, total)
        store(largest, LANES + col, most)
        store(earlier, LANES + col, above)
    for beyond in range(uint64(LANES + cols), uint64(LANES + cols + half)):
        sums[beyond] = largest[beyond] = earlier[beyond] = 0
    n_marked = 0
    for col in range(0, cols, LANES):
        at = LANES + col - half
        total, most = load(sums, at, LANES), load(largest, at, LANES)
        for step in range(1, size):
            total = total + load(sums, at + step, LANES)
            most = maximum(most, load(largest, at + step, LANES))
        signals, limit = load(plane, middle + col, LANES), load(limits, row * cols + col, LANES)
        chosen = bits((signals >= most) & ((signals > limit) | (total > limit * size)))
        # Written in any case, because a branch would be mispredicted for every photon.
        marked[uint64(n_marked)] = col << LANES | chosen
        n_marked += chosen != 0
    return n_marked


@lean_inline
def _first_of_equals(
    plane: HostArray, line: tuple[int, int, int], size: int, col: int, columns: HostArray
) -> int:
    """A bit for each pixel from `col` on that exceeds all that come before it in its window."""
    row, cols, margin = line
    half, middle = size >> 1, margin + row * cols + col
    signals, most = load(plane, middle, LANES), load(columns, (2, LANES + col + half), LANES)
    for step in range(1, half + 1):
        left = load(plane, middle - step, LANES)
        most = maximum(most, select(load(_LANE_NUMBERS, 0, LANES) >= step - col, left, _ZERO))
        most = maximum(most, load(columns, (2, LANES + col - step), LANES))
        most = maximum(most, load(columns, (2, LANES + col + step - 1), LANES))
    return bits(signals > most) & (1 << min(LANES, cols - col)) - 1  # type: ignore[no-any-return]


@lean_kernel
def describe(
    planes: HostArray,
    margin: int,
    search: Search,
    centres: HostArray,
    n_clusters: HostArray,
    first_frame: int,
    sums: HostArray,
    start: int,
    arrays: tuple[HostArray, ...],
) -> None:
    """Fill the arrays of `CLUSTER_DTYPES` from `start` on. `sums` is scratch for `LANES`."""
    cluster_frame, y, x, patches, total, corner, eta_x, eta_y, incomplete = arrays
    first = uint64(start)
    for frame in range(len(n_clusters)):
        plane, stop = planes[frame], first + uint64(n_clusters[frame])
        for at in range(first, stop):
            listed = at - uint64(start)
            row, col, patch = centres[listed, 0], centres[listed, 1], patches[at]
            cluster_frame[at] = first_frame + frame
            y[at], x[at] = search.top + row, search.left + col
            place = (margin + row * search.cols, col, search.cols)
            if search.size == 3:
                total[at], incomplete[at] = _cut(plane, place, 3, sums, patch)
            else:
                total[at], incomplete[at] = _cut(plane, place, search.size, sums, patch)
            corner[at], eta_x[at], eta_y[at] = _eta(patch, uint64(search.size >> 1))
        first = stop


@lean_inline
def _cut(
    plane: HostArray, place: tuple[int, int, int], size: int, sums: HostArray, patch: HostArray
) -> tuple[float32, bool]:
    """Fill `patch` and overrun it, and return its total and whether it is incomplete."""
    middle, centre, cols = place
    half = size >> 1
    numbers = load(_LANE_NUMBERS, 0, LANES) + (centre - half)
    is_inside = (numbers >= 0) & (numbers < cols)
    columns, lacking = load(sums, 0, LANES), 0
    for down in range(size):
        signals = load(plane, middle + (down - half) * cols + centre - half, LANES)
        signals = select(is_inside, signals, -_ZERO)
        lacking |= bits((signals == _ZERO) & (copysign(float32(1), signals) < _ZERO))
        store(patch, down, signals + _ZERO)
        columns = columns + signals if down else signals
    store(sums, 0, columns)
    total = _ZERO
    for across in range(uint64(size)):
        total += sums[across]
    return (total if total == total else _NAN), lacking & (1 << size) - 1 != 0


@lean_inline
def _eta(patch: HostArray, mid: uint64) -> tuple[int, float32, float32]:
    low, high = mid - uint64(1), mid + uint64(1)
    centre, left, right = patch[mid, mid], patch[mid, low], patch[mid, high]
    up, down = patch[low, mid], patch[high, mid]
    corner, best = 0, (patch[low, low] + left) + (up + centre)
    corner, best = _better(corner, best, 1, (up + centre) + (patch[low, high] + right))
    corner, best = _better(corner, best, 2, (left + patch[high, low]) + (centre + down))
    corner, best = _better(corner, best, 3, (centre + down) + (right + patch[high, high]))
    eta_x = _share(right if corner & 1 else centre, centre if corner & 1 else left)
    eta_y = _share(down if corner & 2 else centre, centre if corner & 2 else up)
    return corner, eta_x, eta_y


@lean_inline
def _better(corner: int, best: float32, other: int, block: float32) -> tuple[int, float32]:
    return (other if block > best else corner), (block if block > best else best)


@lean_inline
def _share(later: float32, earlier: float32) -> float32:
    both = earlier + later
    share = later / both
    kept = share if share == share else _NAN
    return _ZERO if (both == 0) | (abs(share) < NEGLIGIBLE) else kept


@lean_kernel(boundscheck=True)
def add_hits(y: HostArray, x: HostArray, top: int, left: int, hits: HostArray) -> None:
    """Count each centre in its pixel."""
    for at in range(len(y)):
        hits[y[at] - top, x[at] - left] += uint64(1)
