"""Breaching and filling on the GPU: the host side of ``breaching.cu`` and ``filling.cu``."""

from collections.abc import Iterator

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import DeviceArray, HostArray, to_host
from gpukernels.device.transfers import to_device
from gpukernels.drainage.cuda_jumping import jump_to_labels
from gpukernels.drainage.cuda_launches import Kernels, empty, multiprocessors, set_all_bits, zeros
from gpukernels.drainage.cuda_lists import RUN, WARP
from gpukernels.drainage.engine import Passes, Rises

BREACHING = Kernels("breaching.cu", "breach")
FILLING = Kernels(
    "filling.cu",
    *("clean", "point_down", "find_ways_out", "link_groups", "join_groups", "measure_rises"),
)

_BREACH_BLOCK, _BREACH_BLOCKS_PER_MULTIPROCESSOR = 64, 16


def clean(heights: DeviceArray, sea_level: float) -> tuple[DeviceArray, int, int]:
    """See `Engine.clean`."""
    out, counts = empty(heights.shape, np.float32), zeros(2, np.uint32)
    FILLING.launch("clean", heights, out.size, sea_level, out, counts, threads=out.size)
    n_void, n_level = to_host(counts).tolist()
    return out, n_void, n_level


def breach(heights: DeviceArray, steps: HostArray, reach: float, margin: int) -> DeviceArray:
    """See `Engine.breach`. The searches together have no more spots than the window has places."""
    n_spots = (2 * margin + 1) ** 2
    most = multiprocessors() * _BREACH_BLOCKS_PER_MULTIPROCESSOR
    blocks = min(most, max(1, heights.size // n_spots))
    keys = set_all_bits(empty((blocks, n_spots), np.uint64))
    lists = set_all_bits(empty((blocks, 3, n_spots), np.int32))
    out = heights.copy()
    given = heights, to_device(steps), *heights.shape, reach, margin
    scratch = keys, lists, zeros(1, np.uint32)
    BREACHING.launch("breach", *given, *scratch, out, blocks=blocks, block=_BREACH_BLOCK)
    return out


def fill(heights: DeviceArray) -> DeviceArray:
    """See `Engine.fill`."""
    _label_by_drain(heights, 1, raises=True)
    return heights


def spills(heights: DeviceArray) -> Passes:
    """See `Engine.spills`. The border's groups go on joining, and the passes they take are enough.

    A pass is given between the groups' own nodes. Water gets there from the pass itself without
    climbing any higher.
    """
    rows, cols = heights.shape
    n_nodes = 1 + 2 * (rows + cols - 2)
    labels = _label_by_drain(heights, n_nodes, raises=False)
    found = [to_host(each) for each in _rounds(heights, labels, n_nodes, 1, raises=False)]
    ways_out = np.array(found, np.uint64).reshape(-1, n_nodes)
    is_taken = ways_out != np.iinfo(np.uint64).max
    bits = (ways_out[is_taken] >> 32).astype(np.uint32)
    height = np.where(bits >> 31, bits & 0x7FFFFFFF, ~bits).view(np.float32)
    first, second = np.nonzero(is_taken)[1], ways_out[is_taken] & 0xFFFFFFFF
    return Passes(first.astype(np.int32), second.astype(np.int32), height)


def rises(filled: DeviceArray, heights: DeviceArray) -> tuple[DeviceArray, Rises]:
    """See `Engine.rises`."""
    rows, cols = filled.shape
    depths, sums = empty(filled.shape, np.float32), zeros((rows, 4), np.uint64)
    threads = rows * ceil_div(cols, RUN) * WARP
    FILLING.launch("measure_rises", filled, heights, rows, cols, RUN, depths, sums, threads=threads)
    valid, raised, total, deepest = to_host(sums).view(np.int64).T.copy()
    depth = (deepest >> 32).astype(np.int32).view(np.float32)
    return depths, Rises(valid, raised, total, depth, np.where(raised, ~deepest & 0xFFFFFFFF, 0))


def _label_by_drain(heights: DeviceArray, n_drains: int, raises: bool) -> DeviceArray:
    rows, cols = heights.shape
    labels = empty(heights.shape, np.int32)
    FILLING.launch("point_down", heights, rows, cols, n_drains, labels, threads=labels.size)
    jump_to_labels(labels)
    most_pits = ((rows - 1) // 2) * ((cols - 1) // 2)
    for _ in _rounds(heights, labels, n_drains + most_pits, n_drains, raises):
        pass
    return labels


def _rounds(
    heights: DeviceArray, labels: DeviceArray, n_groups: int, n_drains: int, raises: bool
) -> Iterator[DeviceArray]:
    """Join groups until only drains are left, which at least halves them in each round.

    Yields each round's ways out.
    """
    ways_out, links = empty(n_groups, np.uint64), empty(n_groups, np.int32)
    any_linked, size = empty(1, np.uint32), labels.size
    find = FILLING.bind(
        "find_ways_out", heights, labels, *labels.shape, n_drains, ways_out, threads=size
    )
    link = FILLING.bind("link_groups", ways_out, n_groups, links, any_linked, threads=n_groups)
    join = FILLING.bind("join_groups", ways_out, links, size, raises, heights, labels, threads=size)
    while True:
        set_all_bits(ways_out)
        set_all_bits(any_linked)
        find()
        link()
        if to_host(any_linked)[0] != 1:
            return
        yield ways_out
        jump_to_labels(links)
        join()
