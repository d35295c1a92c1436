"""4-connected labelling of one frame, on runs.

Rows are packed into bits, so empty paper costs one comparison per 64 pixels. Runs are numbered in
raster order, and the run under a pixel is found by counting the run starts before it. Two runs
touch where the AND of their rows begins a run of its own, so there is no search.
"""

import numpy as np
from numpy import int32, uint32, uint64

from gpukernels._jit import inline, kernel, lean_inline
from gpukernels._simd import WIDTH, bits, count_bits, load, lowest_bit, store
from gpukernels.device.arrays import HostArray

WORD = 64
_FAR = np.iinfo(np.int32).max
_ZERO, _ONE = uint64(0), uint64(1)
_WORD, _TOP, _LANES = uint64(WORD), uint64(WORD - 1), uint64(WIDTH)


@kernel
def pack_rows(pixels: HostArray, words: HostArray) -> int:
    """Pack (rows, cols) bytes into (rows, cols // 64 + 1) words; return the number of runs.

    The spare bit at the end of each row is clear, so every run ends within its row.
    """
    cols = uint64(pixels.shape[1])
    whole, rest = cols // _WORD, cols % _WORD
    n_runs = _ZERO
    for y in range(uint64(len(pixels))):
        row, carry = pixels[y], _ZERO
        for column in range(whole):
            word = _nonzero_bits(row, column * _WORD)
            words[y, column] = word
            n_runs += count_bits(word & ~(word << _ONE | carry))
            carry = word >> _TOP
        word = _ZERO
        if whole and rest:
            word = _nonzero_bits(row, cols - _WORD) >> (_WORD - rest)
        else:
            for bit in range(rest):
                word |= uint64(row[bit] != 0) << bit
        words[y, whole] = word
        n_runs += count_bits(word & ~(word << _ONE | carry))
    return int(n_runs)


@lean_inline
def _nonzero_bits(row: HostArray, at: uint64) -> uint64:
    return uint64(bits(load(row, at, WORD) != 0))


@kernel
def list_runs(words: HostArray, runs: HostArray) -> None:
    """Fill the flat table `runs` with (y, x0, x1), in raster order."""
    edge = _ZERO
    for y in range(uint64(len(words))):
        carry = _ZERO
        for column in range(uint64(words.shape[1])):
            word = words[y, column]
            edges = word ^ (word << _ONE | carry)
            carry = word >> _TOP
            while edges:
                run = (edge >> _ONE) * uint64(3)
                runs[run] = y
                runs[run + _ONE + (edge & _ONE)] = column * _WORD + lowest_bit(edges)
                edge += _ONE
                edges &= edges - _ONE


@kernel
def join_runs(words: HostArray, parents: HostArray) -> int:
    """Turn `parents` into each run's label, and return the number of regions."""
    for run in range(uint64(len(parents))):
        parents[run] = run
    runs_above, runs_here = _ZERO, _ZERO
    for y in range(uint64(len(words))):
        carry_above, carry_here = _ZERO, _ZERO
        for column in range(uint64(words.shape[1])):
            here = words[y, column]
            above = words[y - _ONE, column] if y else _ZERO
            starts_here = here & ~(here << _ONE | carry_here)
            starts_above = above & ~(above << _ONE | carry_above)
            carry_here, carry_above = here >> _TOP, above >> _TOP
            contacts = (starts_here & above) | (starts_above & here)
            while contacts:
                so_far = contacts ^ (contacts - _ONE)
                upper = runs_above + count_bits(starts_above & so_far) - _ONE
                lower = runs_here + count_bits(starts_here & so_far) - _ONE
                unite(parents, upper, lower)
                contacts &= contacts - _ONE
            runs_here += count_bits(starts_here)
            runs_above += count_bits(starts_above)
    return int(number_roots(parents))


@inline
def unite(parents: HostArray, first: np.uint64, second: np.uint64) -> None:
    """Join two sets under the smaller root, which is the first in raster order."""
    # Two steps nearly always reach the root, and cost less than a mispredicted branch.
    one, other = parents[parents[first]], parents[parents[second]]
    while parents[one] != one:
        parents[one] = parents[parents[one]]
        one = parents[one]
    while parents[other] != other:
        parents[other] = parents[parents[other]]
        other = parents[other]
    root = min(one, other)
    parents[max(one, other)] = parents[first] = parents[second] = root


@kernel
def number_roots(parents: HostArray) -> int:
    """Replace each parent by the rank of its root, from 1. A parent precedes its children."""
    count = uint32(0)
    for run in range(uint64(len(parents))):
        parent = parents[run]
        inherited = parents[parent]
        count = uint32(count + uint32(parent == run))
        parents[run] = count if parent == run else inherited
    return int(count)


@kernel
def measure(runs: HostArray, run_labels: HostArray, areas: HostArray, boxes: HostArray) -> None:
    """Fill the areas and boxes of labels 1 and up; label 0 gets zeros."""
    areas[0] = 0
    for side in range(4):
        boxes[0, side] = 0
    for region in range(_ONE, uint64(len(areas))):
        areas[region] = boxes[region, 2] = 0
        boxes[region, 0] = boxes[region, 1] = _FAR
    for run in range(uint64(len(runs))):
        y, x0, x1, region = runs[run, 0], runs[run, 1], runs[run, 2], run_labels[run]
        areas[region] += x1 - x0
        boxes[region, 0] = min(boxes[region, 0], x0)
        boxes[region, 1] = min(boxes[region, 1], y)
        boxes[region, 2] = max(boxes[region, 2], x1)
        boxes[region, 3] = y + 1


@kernel
def drop_small(min_area: int, run_labels: HostArray, areas: HostArray, boxes: HostArray) -> int:
    """Move the regions that are large enough to the front, renumber them, and count them."""
    renamed, count = np.zeros(len(areas), np.uint32), _ZERO
    for region in range(_ONE, uint64(len(areas))):
        if areas[region] >= min_area:
            count += _ONE
            renamed[region], areas[count] = count, areas[region]
            for side in range(4):
                boxes[count, side] = boxes[region, side]
    for run in range(uint64(len(run_labels))):
        run_labels[run] = renamed[run_labels[run]]
    return int(count)


@kernel
def write_labels(runs: HostArray, run_labels: HostArray, cols: int, labels: HostArray) -> None:
    """Fill the flat image `labels`.

    Stores are whole vectors that overshoot a run and are overwritten by the next, so a short run
    costs one store and no loop.
    """
    size, done, run = uint64(len(labels)), _ZERO, _ZERO
    while run < uint64(len(runs)):
        row = uint64(runs[run, 0]) * uint64(cols)
        start, stop = row + uint64(runs[run, 1]), row + uint64(runs[run, 2])
        if stop + _LANES > size:
            break
        _overfill(labels, done, start, int32(0))
        _overfill(labels, start, stop, int32(run_labels[run]))
        done, run = stop, run + _ONE
    for pixel in range(done, size):
        labels[pixel] = 0
    for last in range(run, uint64(len(runs))):
        row = uint64(runs[last, 0]) * uint64(cols)
        for pixel in range(row + uint64(runs[last, 1]), row + uint64(runs[last, 2])):
            labels[pixel] = run_labels[last]


@inline
def _overfill(labels: HostArray, start: np.uint64, stop: np.uint64, value: np.int32) -> None:
    store(labels, start, value)
    at = start + _LANES
    while at < stop:
        store(labels, at, value)
        at += _LANES
