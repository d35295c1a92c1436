"""Sampling a guide under masks, both given as runs. `tables.py` describes the arrays."""

import numpy as np
from numpy import uint64

from gpukernels._jit import kernel, lean_helper, lean_kernel
from gpukernels.device.arrays import HostArray
from gpukernels.regions.numba_kernels.labelling import number_roots, unite
from gpukernels.regions.tables import (
    BY_LABEL,
    DX,
    DY,
    FIRST_RUN,
    FLAGS,
    IGNORE,
    LABEL,
    LAST_RUN,
    NO_WINNER,
    REQUIRE,
    STOP,
    UNDECIDED,
    VALUE,
)


@lean_kernel
def sample_requests(
    row_starts: HostArray,
    guide: HostArray,
    areas: HostArray,
    cols: int,
    runs: HostArray,
    requests: HostArray,
    votes: HostArray,
    counted_by: HostArray,
    pieces: HostArray,
    records: HostArray,
) -> None:
    """Fill one row of `records` per request.

    The three before it are scratch: 0 for each choice, -1 for each label, and room for overlaps.
    """
    for number in range(len(requests)):
        request, record = requests[number], records[number]
        inside, n_pieces = _usable_pieces(row_starts, guide, cols, runs, request, pieces)
        ballot = LABEL if request[BY_LABEL] else VALUE
        usable, winner, count, any_undecided = 0, NO_WINNER, 0, 0
        for piece in range(n_pieces):
            run, length = pieces[piece, 0], pieces[piece, 3]
            choice = guide[run, ballot]
            usable += length
            any_undecided |= guide[run, FLAGS] & UNDECIDED
            votes[choice] += length
            if votes[choice] > count or (votes[choice] == count and choice < winner):
                winner, count = choice, votes[choice]

        area, undecided, to_middle, middle_y, middle_x = 0, 0, count // 2, 0, 0
        for piece in range(n_pieces):
            run, length = pieces[piece, 0], pieces[piece, 3]
            votes[guide[run, ballot]] = 0
            if guide[run, ballot] != winner:
                continue
            undecided |= guide[run, FLAGS] & UNDECIDED
            if counted_by[guide[run, LABEL]] != number:
                counted_by[guide[run, LABEL]] = number
                area += areas[guide[run, LABEL]]
            if 0 <= to_middle < length:
                middle_y, middle_x = pieces[piece, 1], pieces[piece, 2] + to_middle
            to_middle -= length
        record[0], record[1], record[2], record[3], record[4] = inside, usable, winner, count, area
        record[5], record[6] = undecided != 0, any_undecided != 0
        record[7], record[8] = middle_y, middle_x


@lean_helper
def _usable_pieces(
    row_starts: HostArray,
    guide: HostArray,
    cols: int,
    runs: HostArray,
    request: HostArray,
    pieces: HostArray,
) -> tuple[int, int]:
    """List the usable overlaps as (guide run, y, x, length); return `inside` and their number."""
    ignore, require = request[IGNORE], request[REQUIRE]
    inside = n_pieces = 0
    for index in range(request[FIRST_RUN], request[LAST_RUN]):
        y = np.int64(runs[index, 0]) + request[DY]
        x = max(np.int64(runs[index, 1]) + request[DX], 0)
        end = min(np.int64(runs[index, 2]) + request[DX], cols)
        if y < 0 or y >= len(row_starts) - 1 or x >= end:
            continue
        inside += end - x
        run, last = np.int64(row_starts[y]), np.int64(row_starts[y + 1] - 1)
        while run < last:
            middle = (run + last) >> 1
            if guide[uint64(middle), STOP] > x:
                last = middle
            else:
                run = middle + 1
        while x < end:
            stop, flags = min(guide[uint64(run), STOP], end), guide[uint64(run), FLAGS]
            if not flags & ignore and flags & require == require:
                pieces[n_pieces, 0], pieces[n_pieces, 1] = run, y
                pieces[n_pieces, 2], pieces[n_pieces, 3] = x, stop - x
                n_pieces += 1
            x, run = stop, run + 1
    return inside, n_pieces


@kernel
def label_patches(row_starts: HostArray, stops: HostArray, values: HostArray) -> HostArray:
    """For runs that tile the rows: the 4-connected patch of equal value of each, from 1."""
    parents = np.arange(len(stops)).astype(np.uint32)
    for y in range(len(row_starts) - 1):
        for run in range(row_starts[y] + 1, row_starts[y + 1]):
            if values[run] == values[run - 1]:
                parents[run] = parents[run - 1]
        upper, lower = row_starts[max(y - 1, 0)], row_starts[y]
        while y and lower < row_starts[y + 1]:
            if values[upper] == values[lower]:
                unite(parents, uint64(upper), uint64(lower))
            upper, lower = (
                upper + (stops[upper] <= stops[lower]),
                lower + (stops[lower] <= stops[upper]),
            )
    number_roots(parents)
    return parents
