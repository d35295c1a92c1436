"""Priority flood, on heights held as ordered integers.

The filled height of a cell is the larger of its own and one more than its lowest filled
neighbour's. So a cell above a finished neighbour is finished too, in any order, and only the
cells on the rim of a depression or flat need the heap. Most of a landscape never enters it.
"""

import numpy as np
from numpy import int64, uint64

from gpukernels._jit import kernel
from gpukernels.device.arrays import HostArray

_LARGEST_FLOAT = 0x7F7FFFFF


@kernel
def flood(heights: HostArray, outside: HostArray, cols: int) -> tuple[int, float]:
    """Fill flat float32 `heights` in place. Returns the cells raised and the largest rise.

    The raster has `cols` columns, and its outermost cells must all be `outside`.
    """
    keys = heights.view(np.int32)
    for cell in range(len(keys)):
        keys[cell] = _swap_order(keys[cell])
    around = (-cols - 1, -cols, -cols + 1, -1, 1, cols - 1, cols, cols + 1)
    reached = outside.copy()
    # Both are touched only as far as they are used.
    queue, heap = np.empty(len(keys), np.uint32), np.empty(len(keys), np.uint64)
    queued = heap_size = raised = 0
    largest_rise = 0.0
    for cell in range(cols, len(keys) - cols):
        if not outside[cell]:
            for offset in around:
                reached[cell] |= outside[uint64(cell + offset)]
            if reached[cell]:
                queue[queued] = cell
                queued += 1

    while queued or heap_size:
        head = 0
        while head < queued:
            cell, on_rim = int(int64(queue[head])), False
            head += 1
            for offset in around:
                other = uint64(cell + offset)
                if reached[other]:
                    continue
                if keys[other] > keys[cell]:
                    reached[other], queue[queued] = True, other
                    queued += 1
                else:
                    on_rim = True
            if on_rim:
                _push(heap, heap_size, uint64(keys[cell] + 2**31) << uint64(32) | uint64(cell))
                heap_size += 1
        queued = 0
        if heap_size:
            heap_size -= 1
            cell = int(int64(_pop(heap, heap_size) & uint64(2**32 - 1)))
            level = min(keys[cell] + 1, _LARGEST_FLOAT)
            for offset in around:
                other = uint64(cell + offset)
                if not reached[other]:
                    largest_rise = max(largest_rise, _height(level) - _height(keys[other]))
                    raised += 1
                    keys[other], reached[other], queue[queued] = level, True, other
                    queued += 1

    for cell in range(len(keys)):
        keys[cell] = _swap_order(keys[cell])
    return raised, largest_rise


@kernel
def _swap_order(bits: int) -> int:
    """Between a float32's bits and an integer that sorts as the float does."""
    return bits if bits >= 0 else -(2**31) - bits


@kernel
def _height(key: int) -> float:
    return float(np.float64(np.int32(_swap_order(int64(key))).view(np.float32)))


@kernel
def _push(heap: HostArray, size: int, entry: np.uint64) -> None:
    hole = size
    while hole:
        parent = (hole - 1) >> 1
        if heap[parent] <= entry:
            break
        heap[hole], hole = heap[parent], parent
    heap[hole] = entry


@kernel
def _pop(heap: HostArray, last: int) -> np.uint64:
    lowest: np.uint64 = heap[0]
    hole, entry = 0, heap[last]
    while 2 * hole + 1 < last:
        child = 2 * hole + 1
        child += heap[child + 1] < heap[child]
        if heap[child] >= entry:
            break
        heap[hole] = heap[child]
        hole = child
    heap[hole] = entry
    return lowest
