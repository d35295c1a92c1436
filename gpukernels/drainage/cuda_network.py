"""The network's nodes on the GPU: the host side of ``network.cu``."""

import numpy as np

from gpukernels.device.arrays import DeviceArray, HostArray, to_host
from gpukernels.device.transfers import to_device
from gpukernels.drainage.cuda_jumping import jump_to_labels, lengths_downstream, links_along
from gpukernels.drainage.cuda_launches import Kernels, empty
from gpukernels.drainage.cuda_lists import marked, put, take

NETWORK = Kernels("network.cu", "mark_link_ends", "walk_to_stops", "look_up", "finish_measures")


def exits(direction: DeviceArray, places: HostArray) -> HostArray:
    """See `Engine.exits`."""
    labels = links_along(direction, by_place=True)
    jump_to_labels(labels)
    return ~take(labels, places).astype(np.int64)


def link_ends(direction: DeviceArray, channel: DeviceArray) -> tuple[HostArray, HostArray]:
    """See `Engine.link_ends`."""
    kinds = empty(direction.shape, np.uint8)
    NETWORK.launch("mark_link_ends", direction, channel, *kinds.shape, kinds, threads=kinds.size)
    return marked(kinds)


def walk(
    direction: DeviceArray, channel: DeviceArray, lengths: HostArray, places: HostArray
) -> tuple[HostArray, HostArray, HostArray]:
    """See `Engine.walk`."""
    found = empty((3, len(places)), np.int64)
    given = direction, channel, to_device(lengths), direction.shape[1], to_device(places)
    NETWORK.launch("walk_to_stops", *given, len(places), found, threads=len(places))
    stops, totals, first_in_channel = to_host(found)
    return stops, totals, first_in_channel


def inherit(
    direction: DeviceArray, channel: DeviceArray, nodes: HostArray, values: HostArray
) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    """See `Engine.inherit`."""
    basins = links_along(direction)
    put(basins, nodes, ~np.arange(len(nodes)))
    jump_to_labels(basins)
    order, links = empty(basins.shape, np.uint8), empty(basins.shape, np.int32)
    given = channel, basins.size, to_device(values), len(values)
    NETWORK.launch("look_up", basins, *given, order, links, threads=basins.size)
    return basins, order, links


def measure(
    rasters: tuple[DeviceArray, DeviceArray, DeviceArray],
    lengths: HostArray,
    unit: float,
    nodes: tuple[HostArray, HostArray, HostArray],
) -> tuple[DeviceArray, DeviceArray]:
    """See `Engine.measure`."""
    (direction, channel, heights), (places, node_totals, node_bases) = rasters, nodes
    totals = lengths_downstream(direction, lengths, places, node_totals)
    labels, bases = links_along(direction, by_place=True, ends=channel), heights.copy()
    put(labels, places, ~places)
    put(bases, places, node_bases)
    jump_to_labels(labels)
    distances, above = empty(heights.shape, np.float32), empty(heights.shape, np.float32)
    given = totals, unit, heights, bases, labels, heights.size
    NETWORK.launch("finish_measures", *given, distances, above, threads=heights.size)
    return distances, above
