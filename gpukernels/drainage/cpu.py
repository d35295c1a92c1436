"""The Numba back end. `Engine` describes its methods."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpukernels.device.arrays import HostArray
from gpukernels.drainage.codes import BEYOND, FLAT, NOWHERE, offsets
from gpukernels.drainage.engine import Known, Passes, Rises
from gpukernels.drainage.flat_steps import steps_across
from gpukernels.drainage.numba_kernels import accumulating, filling, graphs, network, routing
from gpukernels.drainage.numba_kernels.breaching import breach
from gpukernels.drainage.tiling import border


class CpuEngine:
    """Each call takes one core. Tiles are what runs in parallel."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> HostArray:
        return np.empty(shape, dtype)

    def plain(self, values: Any) -> HostArray:
        return np.require(values, requirements=["C", "A", "W", "E"])

    def padded(self, values: Any, pads: Sequence[tuple[int, int]], beyond: Any) -> HostArray:
        return np.ascontiguousarray(np.pad(values, pads, constant_values=beyond))

    def take(self, values: HostArray, places: HostArray) -> HostArray:
        return values.take(places)

    def put(self, values: HostArray, places: HostArray, new: HostArray) -> None:
        values.put(places, new)

    def find(self, direction: HostArray, code: int) -> HostArray:
        return np.flatnonzero(direction == code)

    def recode(self, direction: HostArray, codes: HostArray) -> HostArray:
        table = codes.tobytes().ljust(256)
        recoded = np.frombuffer(bytearray(direction).translate(table), np.uint8)
        return recoded.reshape(direction.shape)

    def clean(self, heights: HostArray, sea_level: float) -> tuple[HostArray, int, int]:
        out = np.empty_like(heights)
        n_void, n_level = filling.clean(heights.ravel(), np.float32(sea_level), out.ravel())
        return out, n_void, n_level

    def breach(self, heights: HostArray, steps: HostArray, reach: float, margin: int) -> HostArray:
        out = heights.copy()
        breach(heights, steps, reach, margin, out)
        return out

    def spills(self, heights: HostArray) -> Passes:
        rim = border(heights.shape)
        drains = np.where(np.isnan(heights.take(rim)), 0, np.arange(1, len(rim) + 1))
        labels, n_labels = _label_by_pit(heights, drains, len(rim) + 1)
        passes = filling.find_passes(heights, labels)
        _, n_left = graphs.spill_levels(n_labels, len(rim) + 1, *passes)
        return Passes(*(column[:n_left] for column in passes))

    def fill(self, heights: HostArray) -> HostArray:
        labels, n_labels = _label_by_pit(heights, 0, 1)
        levels, _ = graphs.spill_levels(n_labels, 1, *filling.find_passes(heights, labels))
        filling.raise_to(heights.ravel(), labels.ravel(), levels)
        return heights

    def rises(self, filled: HostArray, heights: HostArray) -> tuple[HostArray, Rises]:
        depths = np.empty_like(filled)
        counts, deepest = np.zeros((4, len(filled)), np.int64), np.zeros(len(filled), np.float32)
        filling.measure_rises(filled, heights, depths, counts, deepest)
        valid, raised, total, deepest_col = counts
        return depths, Rises(valid, raised, total, deepest, deepest_col)

    def flat_cells(self, filled: HostArray) -> tuple[HostArray, HostArray]:
        return _flats(filled, _descend(filled, np.ones((len(filled), 3))))

    def flat_distances(self, filled: HostArray, known: Known) -> tuple[HostArray, HostArray]:
        return steps_across(filled.shape, *self.flat_cells(filled), known)

    def route(
        self, filled: HostArray, steps: HostArray, known: Known, with_shares: bool
    ) -> tuple[HostArray, HostArray | None]:
        direction, around = _descend(filled, steps), offsets(filled.shape[1])
        shares = np.zeros(filled.shape if with_shares else 0, np.int8)
        if with_shares:
            routing.share_slopes(filled.ravel(), direction.ravel(), around, steps, shares.ravel())
        flats, borders = _flats(filled, direction)
        to_outlet, from_rim = steps_across(filled.shape, flats, borders, known)
        rasters = filled.ravel(), to_outlet.ravel(), from_rim.ravel()
        routing.route_flats(rasters, around, steps, flats, direction.ravel(), shares.ravel())
        return direction, shares if with_shares else None

    def accumulate(
        self, direction: HostArray, areas: HostArray, places: HostArray, inflow: HostArray
    ) -> HostArray:
        sums, donors = _start_sums(direction, areas)
        sums.ravel()[places] += inflow
        around = offsets(direction.shape[1])
        accumulating.sum_down(direction.ravel(), around, sums.ravel(), donors.ravel())
        return sums

    def exits(self, direction: HostArray, places: HostArray) -> HostArray:
        around = offsets(direction.shape[1])
        ends: HostArray = accumulating.find_exits(direction.ravel(), around, places)
        return ends

    def areas(self, totals: HostArray, unit: float, least: float) -> tuple[HostArray, HostArray]:
        shape = totals[1:-1, 1:-1].shape
        areas, channel = np.empty(shape), np.empty(shape, bool)
        accumulating.to_areas(totals, unit, least, areas, channel)
        return areas, channel

    def spread(
        self, direction: HostArray, shares: HostArray, areas: HostArray
    ) -> tuple[HostArray, HostArray]:
        flow, donors = _start_sums(direction, areas)
        around, rim = offsets(direction.shape[1]), border(direction.shape)
        own = direction.ravel().copy()
        accumulating.count_second_donors(own, shares.ravel(), around, donors.ravel(), rim)
        own[rim] = BEYOND
        accumulating.spread_down(own, shares.ravel(), around, flow.ravel(), donors.ravel())
        return flow, donors

    def waiting(self, donors: HostArray) -> HostArray:
        return np.flatnonzero(donors != 0)

    def per_width(
        self, flow: HostArray, direction: HostArray, shares: HostArray, scales: HostArray
    ) -> HostArray:
        out = np.empty(flow[1:-1, 1:-1].shape, np.float32)
        accumulating.scale_by_width(flow, direction, shares, scales, out)
        return out

    def link_ends(self, direction: HostArray, channel: HostArray) -> tuple[HostArray, HostArray]:
        places, around = _within_halo(channel.copy()), offsets(direction.shape[1])
        kinds = network.mark_link_ends(direction.ravel(), channel.ravel(), around, places)
        return places[kinds > 0], kinds[kinds > 0]

    def walk(
        self, direction: HostArray, channel: HostArray, lengths: HostArray, places: HostArray
    ) -> tuple[HostArray, HostArray, HostArray]:
        around = offsets(direction.shape[1])
        found = network.walk_to_stops(direction.ravel(), channel.ravel(), around, lengths, places)
        return found[0], found[1], found[2]

    def inherit(
        self, direction: HostArray, channel: HostArray, nodes: HostArray, values: HostArray
    ) -> tuple[HostArray, HostArray, HostArray]:
        basins = np.full(direction.shape, -1, np.int32)
        basins.put(nodes, np.arange(len(nodes)))
        around = offsets(direction.shape[1])
        filling.label_downstream(direction.ravel(), around, basins.ravel(), len(nodes))
        order, links = np.empty(direction.shape, np.uint8), np.empty_like(basins)
        network.look_up(basins.ravel(), channel.ravel(), values, order.ravel(), links.ravel())
        return basins, order, links

    def measure(
        self,
        rasters: tuple[HostArray, HostArray, HostArray],
        lengths: HostArray,
        unit: float,
        nodes: tuple[HostArray, HostArray, HostArray],
    ) -> tuple[HostArray, HostArray]:
        direction, channel, heights = (raster.ravel() for raster in rasters)
        shape, (places, node_totals, node_bases) = rasters[0].shape, nodes
        totals, bases = np.full(len(heights), -1), np.zeros_like(heights)
        totals[places], bases[places] = node_totals, node_bases
        network.measure_down(
            (direction, channel, heights), offsets(shape[1]), lengths, totals, bases
        )
        distances = np.empty_like(heights)
        network.finish_measures(totals, unit, heights, distances, bases)
        return distances.reshape(shape), bases.reshape(shape)


def _label_by_pit(heights: HostArray, drains: Any, n_drains: int) -> tuple[HostArray, int]:
    direction, labels = np.empty(heights.shape, np.uint8), np.empty(heights.shape, np.int32)
    filling.point_down(heights, direction, labels)
    labels.put(border(heights.shape), drains)
    around = offsets(heights.shape[1])
    return labels, filling.label_downstream(direction.ravel(), around, labels.ravel(), n_drains)


def _descend(filled: HostArray, steps: HostArray) -> HostArray:
    direction = np.full(filled.shape, NOWHERE, np.uint8)
    routing.descend(filled, (1 / steps).astype(np.float32), direction)
    return direction


def _flats(filled: HostArray, direction: HostArray) -> tuple[HostArray, HostArray]:
    flats, around = _within_halo(direction == FLAT), offsets(filled.shape[1])
    return flats, routing.borders_of_flats(filled.ravel(), direction.ravel(), around, flats)


def _within_halo(is_set: HostArray) -> HostArray:
    """The places that are set inside a halo of 2, which is cleared."""
    is_set[:2] = is_set[-2:] = is_set[:, :2] = is_set[:, -2:] = False
    return np.flatnonzero(is_set)


def _start_sums(direction: HostArray, areas: HostArray) -> tuple[HostArray, HostArray]:
    sums, donors = np.empty(direction.shape, np.int64), np.zeros(direction.shape, np.int8)
    sums.put(border(direction.shape), 0)
    accumulating.start_sums(direction, areas, sums, donors)
    return sums, donors
