"""Sums down the flow on the GPU: the host side of ``accumulating.cu``.

Area is summed by pointer doubling. Walking on as the last donor does less work, but takes a trip
to memory for each cell of the longest river, while the rest of the GPU idles. Doubling takes a
pass over the raster for each bit of that length. Split flow cannot be doubled, and is walked.
"""

import numpy as np

from gpukernels.device.arrays import DeviceArray, HostArray, load_cupy, to_host
from gpukernels.device.launcher import LATER
from gpukernels.device.transfers import to_device
from gpukernels.drainage.cuda_jumping import links_along
from gpukernels.drainage.cuda_launches import Kernels, Worklist, empty, multiprocessors, zeros
from gpukernels.drainage.cuda_lists import put

ACCUMULATING = Kernels(
    "accumulating.cu",
    *("add_own_areas", "double_sums", "to_areas"),
    *("start_spreading", "spread_down", "split_words", "scale_by_width"),
)

_DOUBLINGS_PER_WAIT = 2
_THREADS_PER_MULTIPROCESSOR = 1024


def accumulate(
    direction: DeviceArray, areas: HostArray, places: HostArray, inflow: HostArray
) -> DeviceArray:
    """See `Engine.accumulate`."""
    size, shape = direction.size, direction.shape
    sums = zeros(shape, np.int64)
    put(sums, places, inflow)
    ACCUMULATING.launch("add_own_areas", direction, to_device(areas), *shape, sums, threads=size)
    links, new_links = links_along(direction), empty(shape, np.int32)
    before, longest_turn = empty(shape, np.int64), zeros(1, np.uint32)
    double = ACCUMULATING.bind(
        "double_sums", LATER, before, size, LATER, sums, longest_turn, LATER, threads=size
    )
    for turn in range(1, size.bit_length() + 1):
        load_cupy().copyto(before, sums)
        double(links=links, new_links=new_links, turn=turn)
        links, new_links = new_links, links
        if turn % _DOUBLINGS_PER_WAIT == 0 and to_host(longest_turn)[0] < turn:
            break
    return sums


def areas(totals: DeviceArray, unit: float, least: float) -> tuple[DeviceArray, DeviceArray]:
    """See `Engine.areas`."""
    shape = totals[1:-1, 1:-1].shape
    area, channel = empty(shape, np.float64), empty(shape, bool)
    ACCUMULATING.launch("to_areas", totals, *shape, unit, least, area, channel, threads=area.size)
    return area, channel


def spread(
    direction: DeviceArray, shares: DeviceArray, areas: HostArray
) -> tuple[DeviceArray, DeviceArray]:
    """See `Engine.spread`."""
    size, shape = direction.size, direction.shape
    flow, work = empty(shape, np.int64), Worklist(size)
    given = direction, shares, to_device(areas), *shape
    ACCUMULATING.launch("start_spreading", *given, flow, *work.arguments, threads=size)
    threads = min(size, multiprocessors() * _THREADS_PER_MULTIPROCESSOR)
    arguments = direction, shares, shape[1], flow, *work.arguments, LATER
    work.finish(ACCUMULATING.bind("spread_down", *arguments, threads=threads))
    donors = empty(shape, np.int8)
    ACCUMULATING.launch("split_words", flow, size, donors, threads=size)
    return flow, donors


def per_width(
    flow: DeviceArray, direction: DeviceArray, shares: DeviceArray, scales: HostArray
) -> DeviceArray:
    """See `Engine.per_width`."""
    out = empty(flow[1:-1, 1:-1].shape, np.float32)
    given = flow, direction, shares, to_device(scales)
    ACCUMULATING.launch("scale_by_width", *given, *out.shape, out, threads=out.size)
    return out
