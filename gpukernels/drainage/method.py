"""The passes in their order, on any board."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpukernels._checks import positive_number, real_number, whole_number
from gpukernels.device.arrays import HostArray
from gpukernels.drainage.board import Board, Pass, Piece, Shelf
from gpukernels.drainage.breaching import Breach, breach_margin
from gpukernels.drainage.codes import compass_codes
from gpukernels.drainage.filling import Fill, FillReport, fill_report, fill_tiles
from gpukernels.drainage.flats import settle_rims
from gpukernels.drainage.gaps import LEAST_SEA_CELLS, GapRules, Gaps, mark_gaps
from gpukernels.drainage.ground import Ground
from gpukernels.drainage.network import Basins, Distances, Drained, solve_network
from gpukernels.drainage.outlets import MOST_SNAP_CELLS, snap_outlets
from gpukernels.drainage.routing import Balance, Route, balance, sum_areas
from gpukernels.drainage.spreading import SpreadWithinTiles, spread_flow
from gpukernels.drainage.tiling import Tiling

CHANNEL_CELLS = 1000


class Marked(NamedTuple):
    """A shelf of ``heights`` with NaN outside and -inf in voids, and what was found."""

    shelf: Shelf
    gaps: Gaps = Gaps()


@dataclass(frozen=True)
class Request:
    """What to find. See `drain`.

    Attributes
    ----------
    compass
        The code that ``receiver`` gives each direction.
    """

    channel_area: float
    outlets: HostArray | None
    snap: int
    breach: float
    compass: HostArray = field(default_factory=lambda: compass_codes(1, 1))
    with_sca: bool = True
    with_distances: bool = True

    @classmethod
    def checked(
        cls,
        ground: Ground,
        channel_area: float | None,
        outlets: HostArray | None,
        snap: int,
        breach: float,
    ) -> "Request":
        """From a user's values."""
        if channel_area is None:
            channel_area = CHANNEL_CELLS * float(ground.cell_areas[len(ground.steps) // 2])
        if outlets is not None:
            if outlets.ndim != 2 or outlets.shape[1] != 2 or not len(outlets):
                raise ValueError(f"outlets must have shape (n, 2), n > 0, not {outlets.shape}.")
            if not np.isfinite(outlets).all():
                number = np.flatnonzero(~np.isfinite(outlets).all(axis=1))[0] + 1
                raise ValueError(f"Outlet {number} has no place; give two numbers for each.")
        breach_margin(reach := real_number("breach", breach, 0), ground)
        least = positive_number("channel_area", channel_area)
        return cls(least, outlets, whole_number("snap", snap, 0, MOST_SNAP_CELLS), reach)


class Outcome(NamedTuple):
    """What `run_drainage` leaves.

    Attributes
    ----------
    shelves
        Those with the rasters that a user wants.
    network
        With the pieces ``links`` and ``totals``.
    valid_area
        In the units of `balance`.
    """

    shelves: list[Shelf]
    network: Shelf
    outlets: Piece | None
    fill: FillReport
    balance: Balance
    valid_area: int


def marked_heights(
    board: Board, tiling: Tiling, source: Shelf, rules: GapRules, n_void: int, n_level: int
) -> Marked:
    """Given how many heights are not finite, and how many are at sea level."""
    has_gaps = n_void or rules.nodata or n_level >= LEAST_SEA_CELLS
    return Marked(*mark_gaps(board, tiling, source, rules)) if has_gaps else Marked(source)


def largest_passes(tiling: Tiling, ground: Ground, request: Request, pending: Shelf) -> list[Pass]:
    """For planning: of those whose size is known beforehand, the ones that need most memory."""
    drained = Drained(pending, pending, pending, ground)
    passes: list[Pass] = [Breach(tiling, pending, ground, request.breach)] if request.breach else []
    return [
        *passes,
        Fill(tiling, pending, pending, None, with_depth=True),
        Distances(tiling, drained, pending),
        SpreadWithinTiles(tiling, pending, ground),
    ]


def run_drainage(
    board: Board, tiling: Tiling, ground: Ground, marked: Marked, request: Request
) -> Outcome:
    """Breach, fill, route, sum and label; then check that all the water has left."""
    heights = marked.shelf
    if request.breach:
        heights = board.run(Breach(tiling, heights, ground, request.breach))
    filled = fill_tiles(board, tiling, heights, marked.shelf, with_depth=True)
    rims = settle_rims(board, tiling, filled)
    routes = board.run(Route(tiling, filled, ground, rims, request.with_sca))
    hollows = marked.shelf if marked.gaps.hollows else None
    areas = sum_areas(board, tiling, routes, ground, request.channel_area, hollows)
    outlets = None
    if request.outlets is not None:
        outlets = snap_outlets(board, tiling, areas, ground, request.outlets, request.snap)
    drained = Drained(filled, routes, areas, ground)
    network = solve_network(board, tiling, drained, outlets)
    shelves = [filled, areas, board.run(Basins(tiling, drained, network, request.compass))]
    if request.with_distances:
        shelves.append(board.run(Distances(tiling, drained, network)))
    if request.with_sca:
        shelves.append(spread_flow(board, tiling, routes, ground))

    report, flows = fill_report(filled, tiling, ground), balance(areas, tiling)
    valid = int((report.valid_by_row * ground.areas).sum())
    if flows.leaving != valid or network.load("totals")["stranded"]:
        raise RuntimeError(
            f"Only {flows.leaving / valid:.9%} of the area reaches the outside; "
            "please report this with the DEM."
        )
    return Outcome(shelves, network, outlets, report, flows, valid)
