"""The Numba kernels that find centres in planes of signals, and describe their windows.

A plane is a frame's signals by rows, between margins of -0.0, which also marks the invalid. It
adds like zero, and cannot be a centre, whose signal is always positive.
"""

import numpy as np
from numpy import float32, uint64

from gpukernels._jit import lean_inline, lean_kernel
from gpukernels._simd import bits, load, lowest_bit, maximum, store
from gpukernels.device.arrays import HostArray
from gpukernels.photons.records import Search
from gpukernels.photons.signals import NEGLIGIBLE

LANES = 16
_MARK_BITS = np.uint32(1 << 31)
_NAN, _ZERO = float32(np.nan), float32(0)


@lean_kernel
def find_centres(
    planes: HostArray,
    margin: int,
    keys: HostArray,
    thresholds: HostArray,
    search: Search,
    columns: HostArray,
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
            # The commonest window gets a copy with its loops unrolled.
            if search.size == 3:
                n_found = _search_row(plane, limits, line, 3, columns, centres, n_found)
            else:
                n_found = _search_row(plane, limits, line, search.size, columns, centres, n_found)
        n_clusters[frame] = n_found - before
    return n_found


@lean_inline
def _search_row(
    plane: HostArray,
    limits: HostArray,
    line: tuple[int, int, int],
    size: int,
    columns: HostArray,
    centres: HostArray,
    n_found: int,
) -> int:
    """`columns` holds, from `LANES` on, each column's sum, its largest, and that above the row."""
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
    for col in range(0, cols, LANES):
        at = LANES + col - half
        total, most = load(sums, at, LANES), load(largest, at, LANES)
        for step in range(1, size):
            total = total + load(sums, at + step, LANES)
            most = maximum(most, load(largest, at + step, LANES))
        signals, limit = load(plane, middle + col, LANES), load(limits, row * cols + col, LANES)
        chosen = bits((signals >= most) & ((signals > limit) | (total > limit * size)))
        if not chosen:
            continue
        # Of equals the first counts, so a centre must exceed all that comes before it.
        most = load(earlier, at, LANES)
        for step in range(1, size):
            most = maximum(most, load(earlier, at + step, LANES))
        chosen &= bits(signals > most) & (1 << min(LANES, cols - col)) - 1
        for step in range(1, half + 1):
            is_outside = (1 << max(0, step - col)) - 1
            chosen &= bits(signals > load(plane, middle + col - step, LANES)) | is_outside
        while chosen:
            centres[uint64(n_found), 0] = row
            centres[uint64(n_found), 1] = col + lowest_bit(chosen)
            n_found += 1
            chosen &= chosen - 1
    return n_found


@lean_kernel
def describe(
    planes: HostArray,
    margin: int,
    search: Search,
    centres: HostArray,
    n_clusters: HostArray,
    first_frame: int,
    arrays: tuple[HostArray, ...],
) -> None:
    """Fill the arrays of `CLUSTER_DTYPES`."""
    cluster_frame, y, x, patches, total, corner, eta_x, eta_y, incomplete = arrays
    first = uint64(0)
    for frame in range(len(n_clusters)):
        plane, stop = planes[frame], first + uint64(n_clusters[frame])
        for at in range(first, stop):
            row, col, patch = centres[at, 0], centres[at, 1], patches[at]
            cluster_frame[at] = first_frame + frame
            y[at], x[at] = search.top + row, search.left + col
            place = (margin + row * search.cols, col, search.cols)
            if search.size == 3:
                total[at], incomplete[at] = _cut(plane, place, 3, patch)
            else:
                total[at], incomplete[at] = _cut(plane, place, search.size, patch)
            corner[at], eta_x[at], eta_y[at] = _eta(patch, uint64(search.size >> 1))
        first = stop


@lean_inline
def _cut(
    plane: HostArray, place: tuple[int, int, int], size: int, patch: HostArray
) -> tuple[float32, bool]:
    """Fill `patch`, and return its total and whether it is incomplete."""
    middle, centre, cols = place
    half, total, incomplete = size >> 1, _ZERO, False
    for across in range(size):
        col, column = centre - half + across, _ZERO
        is_inside = 0 <= col < cols
        for down in range(size):
            signal = plane[uint64(middle + (down - half) * cols + col)] if is_inside else -_ZERO
            incomplete |= float32(signal).view(np.uint32) == _MARK_BITS
            patch[uint64(down), uint64(across)] = signal + _ZERO
            column += signal
        total += column
    return (total if total == total else _NAN), incomplete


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
