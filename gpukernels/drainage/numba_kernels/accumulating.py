"""Sums down the flow: walk on from a cell only as the last donor to arrive."""

import numpy as np

from gpukernels._jit import kernel, lean_inline
from gpukernels.device.arrays import HostArray
from gpukernels.drainage.codes import DIAGONAL, LEAVES, SHARE_BITS, STEP_KINDS

_DONE = -128


@kernel
def start_sums(direction: HostArray, areas: HostArray, sums: HostArray, donors: HostArray) -> None:
    """Each inner cell's own area, and the neighbours that point to it."""
    for row in range(1, len(direction) - 1):
        above, here, below = direction[row - 1], direction[row], direction[row + 1]
        own, counts, area = sums[row, 1:], donors[row, 1:], areas[row]
        for col in range(len(here) - 2):
            count = np.int8(above[col] == 1) + (above[col + 1] == 2) + (above[col + 2] == 3)
            count += np.int8(here[col] == 0) + (here[col + 2] == 4)
            count += np.int8(below[col] == 7) + (below[col + 1] == 6) + (below[col + 2] == 5)
            counts[col] = count
        for col in range(len(here) - 2):
            own[col] = area if here[col + 1] <= LEAVES else 0


@kernel
def sum_down(direction: HostArray, offsets: HostArray, sums: HostArray, donors: HostArray) -> None:
    """On flat arrays."""
    for start in range(len(sums)):
        if donors[start]:
            continue
        at, total = np.uint64(start), sums[start]
        while direction[at] < LEAVES:
            at += np.uint64(offsets[direction[at]])
            total += sums[at]
            sums[at] = total
            left = donors[at] - 1
            donors[at] = left if left else _DONE
            if left:
                break


@kernel
def find_exits(direction: HostArray, offsets: HostArray, places: HostArray) -> HostArray:
    """Walks remember their end, since most soon join an earlier one. On flat arrays."""
    known = np.zeros(len(direction), np.int32)
    ends = np.empty(len(places), np.int64)
    for i, start in enumerate(places):
        at = start
        while direction[at] < LEAVES and not known[at]:
            known[at] = i + 1
            at += offsets[direction[at]]
        ends[i] = ends[known[at] - 1] if known[at] else at
    return ends


@kernel
def to_areas(
    totals: HostArray, unit: float, least: float, areas: HostArray, channel: HostArray
) -> None:
    """Cut the halo off."""
    for row in range(len(areas)):
        sums, out, is_channel = totals[row + 1, 1:], areas[row], channel[row]
        for col in range(len(out)):
            out[col] = sums[col] * unit if sums[col] else np.nan
            is_channel[col] = out[col] >= least


@kernel
def count_second_donors(
    direction: HostArray, shares: HostArray, offsets: HostArray, donors: HostArray, rim: HostArray
) -> None:
    """Add the donors of a share. On flat arrays, whose border `rim` is left at 0."""
    for place in range(len(direction)):
        if shares[place]:
            target = place + offsets[(direction[place] + (1 if shares[place] > 0 else -1)) & 7]
            if 0 <= target < len(donors):
                donors[target] += 1
    for place in rim:
        donors[place] = 0


@lean_inline
def _deliver(amount: int, target: int, flow: HostArray, donors: HostArray) -> np.uint64:
    """Returns 1 if this was the last donor."""
    flow[target] += amount
    left = donors[target] - 1
    donors[target] = left if left else _DONE
    return np.uint64(left == 0)


@kernel
def spread_down(
    direction: HostArray, shares: HostArray, offsets: HostArray, flow: HostArray, donors: HostArray
) -> None:
    """On flat arrays. The halo must have no direction, and `donors` ends as 0 where all came."""
    ready = np.empty(len(flow), np.uint32)
    for start in range(len(flow)):
        if donors[start]:
            continue
        ready[0], n_ready = start, np.uint64(1)
        while n_ready:
            n_ready -= np.uint64(1)
            at = np.uint64(ready[n_ready])
            code, share = np.int64(direction[at]), np.int64(shares[at])
            if code >= LEAVES:
                continue
            aside = flow[at] * abs(share) >> SHARE_BITS
            if share:
                target = at + np.uint64(offsets[np.uint64((code + np.sign(share)) & 7)])
                ready[n_ready] = target
                n_ready += _deliver(aside, target, flow, donors)
            target = at + np.uint64(offsets[np.uint64(code)])
            ready[n_ready] = target
            n_ready += _deliver(flow[at] - aside, target, flow, donors)
    for place in range(len(donors)):
        donors[place] = 0 if donors[place] == _DONE else donors[place]


@kernel
def scale_by_width(
    flow: HostArray, direction: HostArray, shares: HostArray, scales: HostArray, out: HostArray
) -> None:
    """Cut the halo off. Flow crosses the side that its facet's straight direction does."""
    for row in range(len(out)):
        for col in range(out.shape[1]):
            code, share = np.int64(direction[row + 1, col + 1]), shares[row + 1, col + 1]
            straight = (code + (np.sign(share) if code & 1 else 0)) & 7
            kind = STEP_KINDS[straight] if code < LEAVES else DIAGONAL
            scale = scales[row + 1, kind] if code <= LEAVES else np.nan
            out[row, col] = flow[row + 1, col + 1] * scale
