"""From rasters to the nodes of the network, and back. All on flat arrays."""

import numpy as np

from gpukernels._jit import kernel, lean_helper
from gpukernels.device.arrays import HostArray
from gpukernels.drainage.codes import HEAD, LEAVES, STEP_KINDS, STOP, TAIL


@lean_helper
def _channel_donors(direction: HostArray, channel: HostArray, offsets: HostArray, at: int) -> int:
    count = 0
    for k in range(8):
        beside = np.uint64(at - offsets[k])
        count += channel[beside] & (direction[beside] == k)
    return count


@kernel
def mark_link_ends(
    direction: HostArray, channel: HostArray, offsets: HostArray, places: HostArray
) -> HostArray:
    """Whether each of these channel cells begins a link, and ends one."""
    kinds = np.zeros(len(places), np.uint8)
    for i, place in enumerate(places):
        if _channel_donors(direction, channel, offsets, place) != 1:
            kinds[i] |= HEAD
        code = direction[place]
        if (
            code >= LEAVES
            or _channel_donors(direction, channel, offsets, place + offsets[code]) > 1
        ):
            kinds[i] |= TAIL
    return kinds


@kernel
def walk_to_stops(
    direction: HostArray, channel: HostArray, offsets: HostArray, lengths: HostArray, at: HostArray
) -> HostArray:
    """Rows of the stop, the length and the first channel cell."""
    width = len(direction) // len(lengths)
    found = np.empty((3, len(at)), np.int64)
    for i, place in enumerate(at):
        length, first, row = 0, -1, place // width
        while True:
            if first < 0 and channel[place]:
                first = place
            code = direction[place] & 7
            length += lengths[row, STEP_KINDS[code]]
            place += offsets[code]
            row += (1 <= code <= 3) - (code >= 5)
            if direction[place] & STOP:
                break
        found[0, i], found[1, i], found[2, i] = place, length, first
    return found


@kernel
def look_up(
    nodes: HostArray, channel: HostArray, values: HostArray, order: HostArray, links: HostArray
) -> None:
    """`nodes` become basins. Those beyond `values` are outside."""
    for place in range(len(nodes)):
        node = np.uint32(nodes[place])
        nodes[place] = values[node, 0] if node < len(values) else 0
        order[place], links[place] = 0, -1
        if channel[place]:
            order[place], links[place] = values[node, 1], values[node, 2]


@kernel
def measure_down(
    rasters: tuple[HostArray, HostArray, HostArray],
    offsets: HostArray,
    lengths: HostArray,
    totals: HostArray,
    bases: HostArray,
) -> None:
    """Complete `totals` where it is -1, and there `bases`, the height of the first channel cell."""
    direction, channel, heights = rasters
    width = len(direction) // len(lengths)
    path = np.empty(len(direction), np.uint32)
    for first_row in range(len(lengths)):
        for start in range(first_row * width, (first_row + 1) * width):
            at, row, depth = np.uint64(start), first_row, 0
            while totals[at] < 0 and direction[at] < LEAVES:
                code = direction[at]
                path[depth] = at
                depth += 1
                at += np.uint64(offsets[code])
                row += (1 <= code <= 3) - (code >= 5)
            total, base = totals[at], bases[at]
            while depth:
                depth -= 1
                at = np.uint64(path[depth])
                code = direction[at]
                row -= (1 <= code <= 3) - (code >= 5)
                total += lengths[np.uint64(row), STEP_KINDS[code]]
                base = heights[at] if channel[at] else base
                totals[at], bases[at] = total, base


@kernel
def finish_measures(
    totals: HostArray, unit: float, heights: HostArray, distances: HostArray, bases: HostArray
) -> None:
    """`bases` become heights above them."""
    for place in range(len(totals)):
        distances[place] = totals[place] * unit if totals[place] >= 0 else np.nan
        above = heights[place] - bases[place]
        bases[place] = above if above == above else np.nan
