"""The order in which tiles are visited, and the hand-over of lines between them."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import HostArray
from gpukernels.streamlines.layout import (
    FRACTION_BITS,
    LENGTH,
    MARK,
    RUNNING,
    STATUS,
    STEPS,
    Rules,
    X,
    Y,
)

# Tiles overlap by this part of their side, or a channel that winds along a border would have
# its lines handed back and forth at every bend.
_SIDE_PER_MARGIN = 8


def visits(
    lines: HostArray, shape: tuple[int, int], tile_size: int, rules: Rules, least_scales: HostArray
) -> Iterator[tuple[slice, slice, NDArray[np.intp]]]:
    """Yield a tile's rows and columns and the lines waiting there, until no line is running.

    The caller advances those lines, in place, before it asks for the next tile. Upstream tiles
    come first, so that the lines bound for a tile have gathered by the time it is loaded. A tile
    is cut down to what its lines can reach within their `max_length`, where pixels are smallest.
    """
    margins = [0 if n <= tile_size else tile_size // _SIDE_PER_MARGIN for n in shape]
    sides = [tile_size - 2 * margin for margin in margins]
    across = ceil_div(shape[1], sides[1])
    waiting: dict[int, list[NDArray[np.intp]]] = {}
    highest: dict[int, float] = {}
    moved = np.arange(len(lines))
    while True:
        moved = moved[lines[moved, STATUS] == RUNNING]
        rows, cols = lines[moved, Y] >> FRACTION_BITS, lines[moved, X] >> FRACTION_BITS
        owners = rows // sides[0] * across + cols // sides[1]
        order = np.argsort(owners, kind="stable")
        tiles, starts = np.unique(owners[order], return_index=True)
        for tile, arrived in zip(tiles.tolist(), np.split(moved[order], starts)[1:], strict=True):
            waiting.setdefault(tile, []).append(arrived)
            mark = lines[arrived, MARK].max() if lines[arrived[0], STEPS] else np.inf
            highest[tile] = max(highest.get(tile, -np.inf), mark)
        if not waiting:
            return
        tile = max(highest, key=highest.__getitem__)
        del highest[tile]
        moved = np.concatenate(waiting.pop(tile))
        row_span, col_span = (
            slice(max(0, at * side - margin), min(n, (at + 1) * side + margin))
            for at, side, margin, n in zip(divmod(tile, across), sides, margins, shape, strict=True)
        )
        if rules.thins:
            yield row_span, col_span, moved
            continue
        left = int(rules.max_length - lines[moved, LENGTH].min())
        yield (
            _within_reach(row_span, lines[moved, Y], left / float(least_scales[1])),
            _within_reach(col_span, lines[moved, X], left / float(least_scales[0])),
            moved,
        )


def _within_reach(span: slice, positions: HostArray, reach: float) -> slice:
    first = int(positions.min()) - int(reach) >> FRACTION_BITS
    last = int(positions.max()) + int(reach) >> FRACTION_BITS
    return slice(max(span.start, first - 1), min(span.stop, last + 2))
