"""Where a square fits between walls, and how labels spread from there."""

from numpy import int64, uint8, uint32, uint64

from gpukernels._jit import lean_inline, lean_kernel
from gpukernels._simd import bits, load, lowest_bit
from gpukernels.device.arrays import HostArray

WORD = 64
# The state of a pixel. One that was reached holds its steps, modulo 3, above these: that tells
# its level from those of its neighbours.
_SETTLED, _WAITING, _REACHED = 0, 1, 2
_ONE = uint64(1)


@lean_kernel
def mark_walls(areas: HostArray, walls: HostArray) -> None:
    """Mark the upper left corner of each 2 x 2 block that does not lie within one area."""
    rows, last = uint64(len(areas)), uint64(areas.shape[1] - 1)
    for y in range(rows):
        below = min(y + _ONE, rows - _ONE)
        for x in range(last):
            here, right = areas[y, x], x + _ONE
            differ = (here ^ areas[y, right]) | (here ^ areas[below, x])
            walls[y, x] = (here == 0) | ((differ | (here ^ areas[below, right])) != 0)
        walls[y, last] = (areas[y, last] == 0) | (areas[y, last] != areas[below, last])


@lean_kernel
def find_cores(walls: HostArray, before: int, after: int, row: HostArray, cores: HostArray) -> None:
    """Mark the pixels with no wall from `before` pixels up and left to `after` down and right.

    `row` is scratch: zeros, as many as the columns and both margins.
    """
    rows, cols, margin = len(walls), uint64(walls.shape[1]), uint64(before)
    for y in range(rows):
        for x in range(cols):
            row[margin + x] = 0
            cores[uint64(y), x] = 1
        for near in range(uint64(max(y - before, 0)), uint64(min(y + after + 1, rows))):
            for x in range(cols):
                row[margin + x] |= walls[near, x]
        for shift in range(uint64(before + after + 1)):
            for x in range(cols):
                cores[uint64(y), x] &= uint8(row[shift + x] == 0)


@lean_kernel
def fill_runs(runs: HostArray, values: HostArray, labels: HostArray) -> None:
    """Write each run (y, x0, x1) with its value."""
    for run in range(uint64(len(runs))):
        y, value = uint64(runs[run, 0]), values[run]
        for x in range(uint64(runs[run, 1]), uint64(runs[run, 2])):
            labels[y, x] = value


@lean_kernel
def mark_waiting(
    labels: HostArray, blank: int, kinds: HostArray, low: int, high: int, states: HostArray
) -> int:
    """Mark the blank pixels whose kind is from `low` to `high`, and count them. All is flat."""
    count = uint32(0)
    for pixel in range(uint64(len(labels))):
        kind = kinds[pixel]
        is_waiting = (labels[pixel] == blank) & (uint8(low) <= kind) & (kind <= uint8(high))
        states[pixel] = is_waiting
        count = uint32(count + uint32(is_waiting))
    return int(count)


@lean_kernel
def spread(
    labels: HostArray, cols: int, blank: int, zones: HostArray, states: HostArray, queue: HostArray
) -> None:
    """Search breadth first through the waiting pixels, within `zones` unless that is empty.

    `states` runs on for `WORD` settled pixels, and `queue` has room for all that wait.
    """
    size, queued = len(labels), 0
    for first in range(0, size, WORD):
        waiting = uint64(bits(load(states, first, WORD) != 0))
        while waiting:
            pixel = first + int64(lowest_bit(waiting))
            waiting &= waiting - _ONE
            best = blank
            for near in _neighbours(pixel, cols, size):
                is_source = states[near] == _SETTLED and _are_joined(zones, pixel, near)
                best = max(best, labels[near] if is_source else blank)
            if best > blank:
                labels[uint64(pixel)], states[uint64(pixel)] = best, _REACHED
                queue[uint64(queued)] = pixel
                queued += 1

    done, level = 0, 0
    while done < queued:
        level = (level + 1) % 3
        front = range(uint64(done), uint64(queued))
        done = queued
        for place in front:
            pixel = int64(queue[place])
            label = labels[uint64(pixel)]
            for near in _neighbours(pixel, cols, size):
                state = states[near]
                if state == _WAITING and _are_joined(zones, pixel, near):
                    labels[near], states[near], queue[uint64(queued)] = (
                        label,
                        _REACHED + level,
                        near,
                    )
                    queued += 1
                elif state == _REACHED + level and _are_joined(zones, pixel, near):
                    labels[near] = max(labels[near], label)


@lean_inline
def _neighbours(pixel: int, cols: int, size: int) -> tuple[uint64, uint64, uint64, uint64]:
    """The pixel itself stands in for a neighbour beyond the border."""
    x = int64(uint32(pixel) % uint32(cols))
    return (
        uint64(pixel - (x > 0)),
        uint64(pixel + (x < cols - 1)),
        uint64(pixel - cols if pixel >= cols else pixel),
        uint64(pixel + cols if pixel + cols < size else pixel),
    )


@lean_inline
def _are_joined(zones: HostArray, pixel: int, near: uint64) -> bool:
    return bool(len(zones) == 0 or zones[uint64(pixel)] == zones[near])
