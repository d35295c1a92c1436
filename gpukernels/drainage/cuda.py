"""The CUDA back end. `Engine` describes its methods."""

from collections.abc import Sequence
from typing import Any

from gpukernels.device.arrays import DeviceArray, HostArray, is_device_array
from gpukernels.device.transfers import to_device
from gpukernels.drainage import (
    cuda_accumulating,
    cuda_filling,
    cuda_launches,
    cuda_lists,
    cuda_network,
    cuda_routing,
)


class CudaEngine:
    """Works on the current GPU and stream, and holds nothing between calls."""

    empty = staticmethod(cuda_launches.empty)
    take = staticmethod(cuda_lists.take)
    put = staticmethod(cuda_lists.put)
    recode = staticmethod(cuda_lists.recode)

    clean = staticmethod(cuda_filling.clean)
    breach = staticmethod(cuda_filling.breach)
    spills = staticmethod(cuda_filling.spills)
    fill = staticmethod(cuda_filling.fill)
    rises = staticmethod(cuda_filling.rises)

    flat_cells = staticmethod(cuda_routing.flat_cells)
    flat_distances = staticmethod(cuda_routing.flat_distances)
    route = staticmethod(cuda_routing.route)

    accumulate = staticmethod(cuda_accumulating.accumulate)
    areas = staticmethod(cuda_accumulating.areas)
    spread = staticmethod(cuda_accumulating.spread)
    per_width = staticmethod(cuda_accumulating.per_width)

    exits = staticmethod(cuda_network.exits)
    link_ends = staticmethod(cuda_network.link_ends)
    walk = staticmethod(cuda_network.walk)
    inherit = staticmethod(cuda_network.inherit)
    measure = staticmethod(cuda_network.measure)

    def plain(self, values: Any) -> DeviceArray:
        return to_device(values)

    def padded(self, values: Any, pads: Sequence[tuple[int, int]], beyond: Any) -> DeviceArray:
        (top, bottom), (left, right) = pads
        rows, cols = values.shape
        values = values if is_device_array(values) else to_device(values)
        out = self.empty((top + rows + bottom, left + cols + right), values.dtype)
        for strip in (out[:top], out[top + rows :], out[:, :left], out[:, left + cols :]):
            if strip.size:
                strip.fill(beyond)
        out[top : top + rows, left : left + cols] = values
        return out

    def find(self, direction: DeviceArray, code: int) -> HostArray:
        return cuda_lists.find(direction, code, code)

    def waiting(self, donors: DeviceArray) -> HostArray:
        return cuda_lists.find(donors, 1, 255)
