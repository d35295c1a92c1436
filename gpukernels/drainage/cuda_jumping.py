"""Pointer jumping: the host side of ``jumping.cu``, which says what a link is.

No way is longer than the entries are many, so the launches are known beforehand and the host
never waits. An entry that has its label costs a launch one coalesced read.
"""

import numpy as np

from gpukernels.device.arrays import DeviceArray, HostArray
from gpukernels.device.launcher import LATER
from gpukernels.device.transfers import to_device
from gpukernels.drainage.cuda_launches import JUMP, Kernels, empty
from gpukernels.drainage.cuda_lists import put

JUMPING = Kernels(
    "jumping.cu", "point_along", "jump_to_labels", "start_lengths", "jump_with_lengths"
)


def links_along(
    direction: DeviceArray, *, by_place: bool = False, ends: DeviceArray | None = None
) -> DeviceArray:
    """Links along the flow, until it stops or `ends` is set. Only `by_place` tells ends apart."""
    links = empty(direction.shape, np.int32)
    rules = empty(0, bool) if ends is None else ends, ends is not None, by_place
    shape = links.size, links.shape[1]
    JUMPING.launch("point_along", direction, *rules, *shape, links, threads=links.size)
    return links


def jump_to_labels(links: DeviceArray) -> None:
    """Replace each link by the one at the end of its way."""
    jump = JUMPING.bind("jump_to_labels", links, links.size, threads=links.size)
    for _ in range(_n_jumps(links.size)):
        jump()


def lengths_downstream(
    direction: DeviceArray, lengths: HostArray, nodes: HostArray, known: HostArray
) -> DeviceArray:
    """The int64 length to the first of the `nodes`, plus its `known` length; -1 outside."""
    size, shape = direction.size, direction.shape
    links, totals = links_along(direction), empty(shape, np.int64)
    JUMPING.launch("start_lengths", direction, to_device(lengths), *shape, totals, threads=size)
    put(links, nodes, np.full(len(nodes), -1))
    put(totals, nodes, known)
    new_links, new_totals = empty(shape, np.int32), empty(shape, np.int64)
    jump = JUMPING.bind("jump_with_lengths", LATER, LATER, size, LATER, LATER, threads=size)
    for _ in range(_n_jumps(size)):
        jump(links=links, totals=totals, new_links=new_links, new_totals=new_totals)
        links, new_links = new_links, links
        totals, new_totals = new_totals, totals
    return totals


def _n_jumps(n_entries: int) -> int:
    count = 0
    while JUMP**count < n_entries:
        count += 1
    return count
