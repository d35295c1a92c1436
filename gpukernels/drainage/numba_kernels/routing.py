"""Where each cell's water goes."""

from typing import Any

import numpy as np

from gpukernels._jit import inline, kernel, lean_helper
from gpukernels.device.arrays import HostArray
from gpukernels.drainage.codes import (
    BESIDE_OUTLET,
    BESIDE_RIM,
    DIAGONAL,
    FLAT,
    LEAVES,
    NOWHERE,
    SHARE_BITS,
    STEP_KINDS,
)


@inline
def _steeper(drop: Any, per_step: Any, code: int, steepest: Any, best: Any) -> tuple[Any, Any]:
    slope = drop * per_step
    is_steeper = slope > steepest
    return (slope if is_steeper else steepest), (np.uint8(code) if is_steeper else best)


@kernel
def descend(heights: HostArray, per_step: HostArray, direction: HostArray) -> None:
    """The steepest neighbour of each inner cell, or why it has none."""
    for row in range(1, len(heights) - 1):
        above, here, below = heights[row - 1], heights[row], heights[row + 1]
        across, down, diagonal = per_step[row, 0], per_step[row, 1], per_step[row, 2]
        codes = direction[row, 1:]
        for col in range(len(here) - 2):
            height, outside = here[col + 1], False
            for k in range(3):
                outside |= np.isnan(above[col + k]) | np.isnan(here[col + k])
                outside |= np.isnan(below[col + k])
            best = np.uint8(LEAVES) if outside else np.uint8(FLAT)
            steepest, best = np.float32(0), np.uint8(NOWHERE) if np.isnan(height) else best
            steepest, best = _steeper(height - here[col + 2], across, 0, steepest, best)
            steepest, best = _steeper(height - below[col + 2], diagonal, 1, steepest, best)
            steepest, best = _steeper(height - below[col + 1], down, 2, steepest, best)
            steepest, best = _steeper(height - below[col], diagonal, 3, steepest, best)
            steepest, best = _steeper(height - here[col], across, 4, steepest, best)
            steepest, best = _steeper(height - above[col], diagonal, 5, steepest, best)
            steepest, best = _steeper(height - above[col + 1], down, 6, steepest, best)
            steepest, best = _steeper(height - above[col + 2], diagonal, 7, steepest, best)
            codes[col] = best


@kernel
def borders_of_flats(
    heights: HostArray, direction: HostArray, offsets: HostArray, flats: HostArray
) -> HostArray:
    """Whether each flat cell is beside an outlet, and beside higher ground. On flat arrays."""
    borders = np.empty(len(flats), np.uint8)
    for i, place in enumerate(flats):
        height, found = heights[place], 0
        for k in range(8):
            beside = np.uint64(place + offsets[k])
            found |= BESIDE_RIM * (heights[beside] > height)
            found |= BESIDE_OUTLET * ((heights[beside] == height) & (direction[beside] != FLAT))
        borders[i] = found
    return borders


@lean_helper
def _share(code: int, drop: float, before: float, after: float, steps: HostArray) -> int:
    """The steeper of the two facets beside the steepest neighbour decides (Tarboton, 1997).

    The flow is split so that its mean direction is the facet's, which needs no angle.
    """
    steepest, share = 0.0, 0
    for turn, other in ((-1, before), (1, after)):
        if code & 1:
            kind, straight, diagonal = STEP_KINDS[(code + turn) & 7], other, drop
        else:
            kind, straight, diagonal = STEP_KINDS[code], drop, other
        along, across = steps[kind] * steps[kind], steps[1 - kind] * steps[1 - kind]
        # The squared slope and the diagonal's part, both cleared of fractions.
        forward, sideways = straight * across, (diagonal - straight) * along
        slope = straight * forward + (diagonal - straight) * sideways
        if sideways > 0 and forward > sideways and slope > steepest:
            part = int(np.rint(sideways / forward * 2**SHARE_BITS))
            part = 2**SHARE_BITS - part if code & 1 else part
            steepest, share = slope, turn * min(part, 2**SHARE_BITS - 1)
    return share


@kernel
def share_slopes(
    heights: HostArray, direction: HostArray, offsets: HostArray, steps: HostArray, out: HostArray
) -> None:
    """The share of each cell that has a lower neighbour, within a halo of 2. On flat arrays."""
    width = len(heights) // len(steps)
    for row in range(2, len(steps) - 2):
        sides = steps[row]
        for place in range(row * width + 2, (row + 1) * width - 2):
            code = np.int64(direction[np.uint64(place)])
            if code < LEAVES:
                height = np.float64(heights[np.uint64(place)])
                drop = height - heights[np.uint64(place + offsets[code])]
                before = height - heights[np.uint64(place + offsets[(code - 1) & 7])]
                after = height - heights[np.uint64(place + offsets[(code + 1) & 7])]
                out[np.uint64(place)] = _share(code, drop, before, after, sides)


@kernel
def route_flats(
    rasters: tuple[HostArray, HostArray, HostArray],
    offsets: HostArray,
    steps: HostArray,
    flats: HostArray,
    direction: HostArray,
    shares: HostArray,
) -> None:
    """Towards the outlet and away from the rim. On flat arrays; `shares` may be empty."""
    heights, to_outlet, from_rim = rasters
    width = len(heights) // len(steps)
    drops, per_step = np.empty(8), np.empty(DIAGONAL + 1)
    row = row_end = 0
    for place in flats:
        if place >= row_end:
            row = place // width
            row_end = (row + 1) * width
            per_step[:] = 1 / steps[row]
        is_last = to_outlet[place] == 1
        level = 2 * to_outlet[place] - from_rim[place]
        steepest, best = 0.0, FLAT
        for k in range(8):
            beside = np.uint64(place + offsets[k])
            if is_last:
                drop = 1.0 if to_outlet[beside] == 0 and heights[beside] == heights[place] else 0.0
            else:
                fall = level - (2 * to_outlet[beside] - from_rim[beside])
                drop = np.float64(fall) if to_outlet[beside] else np.nan
            drops[k], slope = drop, drop * per_step[STEP_KINDS[k]]
            if slope > steepest:
                steepest, best = slope, k
        direction[place] = best
        if len(shares) and best < LEAVES:
            before, after = drops[(best - 1) & 7], drops[(best + 1) & 7]
            shares[place] = _share(best, drops[best], before, after, steps[row])
