"""The small graphs that are left of a raster. Both back ends solve them on the host."""

import numpy as np

from gpukernels._jit import kernel
from gpukernels.device.arrays import HostArray
from gpukernels.drainage.codes import CHANNEL, HEAD, SHARE_BITS


@kernel
def spill_levels(
    n_nodes: int, n_drains: int, first: HostArray, second: HostArray, height: HostArray
) -> tuple[HostArray, int]:
    """How high water stands at each node before it reaches a drain, which the first nodes are.

    By Borůvka's method: each group of nodes crosses its lowest pass and joins the group beyond.
    The passes are overwritten by those left between drains, whose number is returned too.
    """
    levels = np.full(n_nodes, -np.inf, np.float32)
    group = np.arange(n_nodes, dtype=np.int32)
    parent = group.copy()
    way_out = np.empty(n_nodes, np.int32)
    n_passes = len(height)
    while True:
        way_out[:] = -1
        is_done = True
        for k in range(n_passes):
            for end in (first[k], second[k]):
                if end >= n_drains and (way_out[end] < 0 or height[k] < height[way_out[end]]):
                    way_out[end], is_done = k, False
        if is_done:
            return levels, n_passes
        for node in range(n_drains, n_nodes):
            k = way_out[node]
            if k >= 0:
                other = first[k] + second[k] - node
                # Of two groups that choose each other, the earlier stays.
                if way_out[other] != k or other < node:
                    parent[node] = other
        for node in range(n_drains, n_nodes):
            at = group[node]
            if way_out[at] >= 0:
                levels[node] = max(levels[node], height[way_out[at]])
                while parent[at] != at:
                    parent[at] = parent[parent[at]]
                    at = parent[at]
                group[node] = at
        n_left = 0
        for k in range(n_passes):
            one, other = group[first[k]], group[second[k]]
            first[n_left], second[n_left], height[n_left] = one, other, height[k]
            n_left += one != other
        n_passes = n_left


@kernel
def upstream_first(to: HostArray) -> HostArray:
    """The nodes of a forest, each before the one it leads `to`. Those on a loop are left out."""
    donors = np.zeros(len(to), np.int32)
    for node in to:
        if node >= 0:
            donors[node] += 1
    order = np.empty(len(to), np.int64)
    count = 0
    for start in range(len(to)):
        node = start
        while node >= 0 and donors[node] == 0:
            donors[node] = -1
            order[count] = node
            count += 1
            node = to[node]
            if node >= 0:
                donors[node] -= 1
    return order[:count]


@kernel
def sum_downstream(order: HostArray, to: HostArray, values: HostArray) -> None:
    """Add to each node's value those upstream."""
    for node in order:
        if to[node] >= 0:
            values[to[node]] += values[node]


@kernel
def sum_upstream(order: HostArray, to: HostArray, values: HostArray) -> None:
    """Add to each node's value those downstream."""
    for node in order[::-1]:
        if to[node] >= 0:
            values[node] += values[to[node]]


@kernel
def first_downstream(order: HostArray, to: HostArray, is_marked: HostArray) -> HostArray:
    """For each node, the first on its way down that is marked, or else the last."""
    found = np.arange(len(to))
    for node in order[::-1]:
        if to[node] >= 0 and not is_marked[node]:
            found[node] = found[to[node]]
    return found


@kernel
def order_links(order: HostArray, to: HostArray, kinds: HostArray, links: HostArray) -> HostArray:
    """The Strahler order of each channel node. `links` is carried down from each head."""
    strahler, n_highest = np.zeros(len(to), np.int32), np.zeros(len(to), np.uint8)
    for node in order:
        if not kinds[node] & CHANNEL:
            continue
        if n_highest[node] != 1:
            strahler[node] += 1
        below = to[node]
        if below < 0:
            continue
        if not kinds[below] & HEAD:
            links[below] = links[node]
        if strahler[node] > strahler[below]:
            strahler[below], n_highest[below] = strahler[node], 1
        elif strahler[node] == strahler[below]:
            n_highest[below] += 1
    return strahler


@kernel
def settle(flow: HostArray, donors: HostArray, targets: HostArray, shares: HostArray) -> None:
    """Pass on the flow of each node that awaits no donor, to its two `targets` unless they are -1.

    `donors` becomes -1 for the nodes that are done.
    """
    ready = np.empty(len(flow), np.int32)
    for start in range(len(flow)):
        ready[0], n_ready = start, int(donors[start] == 0)
        while n_ready:
            n_ready -= 1
            node = ready[n_ready]
            donors[node] = -1
            aside = flow[node] * abs(shares[node]) >> SHARE_BITS
            for k, amount in enumerate((flow[node] - aside, aside)):
                target = targets[k, node]
                if target >= 0:
                    flow[target] += amount
                    donors[target] -= 1
                    if donors[target] == 0:
                        ready[n_ready] = target
                        n_ready += 1


@kernel
def count_steps(
    steps: HostArray,
    offsets: HostArray,
    flats: HostArray,
    starts: HostArray,
    known: HostArray,
    known_steps: HostArray,
) -> None:
    """Count steps across `flats`, breadth first, into the flat array `steps` of zeros.

    `starts` are 1. `known` places lie beside the flats, in the order of their steps.
    What is not reached stays 0.
    """
    for place in flats:
        steps[place] = -1
    queue = np.empty(len(flats), np.int32)
    head = tail = n_known = 0
    for place in starts:
        steps[place], queue[tail] = 1, place
        tail += 1
    for k, place in enumerate(known):
        steps[place] = known_steps[k]
    while head < tail or n_known < len(known):
        if n_known < len(known) and (head == tail or known_steps[n_known] <= steps[queue[head]]):
            place = known[n_known]
            n_known += 1
        else:
            place = queue[head]
            head += 1
        further = steps[place] + 1
        for k in range(8):
            beside = np.uint64(place + offsets[k])
            if steps[beside] < 0:
                steps[beside], queue[tail] = further, beside
                tail += 1
    if tail < len(flats):
        for place in flats:
            steps[place] = max(0, steps[place])
