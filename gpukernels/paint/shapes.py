"""How alike the regions of two drawings are, wherever they lie.

A gap that is closed in one drawing may be a drawn line in the other, or nothing at all. So a piece
that a closing cuts off is compared both alone and as part of its whole area.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from gpukernels.paint.ink import MAIN, N_KINDS, PAPER
from gpukernels.paint.sheet import Floats, Graph, Sheet, sum_by
from gpukernels.paint.weights import AT_FIRST_SIGHT

# What a match of whole areas gives up in log odds, and more for a small share of the area.
_COST_OF_A_WHOLE, _COST_OF_A_SHARE = 1.0, 2.0


def find_backdrops(graph: Graph) -> NDArray[np.bool_]:
    """Which regions are large and reach two borders, like the paper round the figures."""
    cols, rows = graph.boxes[:, 2:].max(axis=0)
    borders = (graph.boxes == [0, 0, cols, rows]).sum(axis=1)
    return np.asarray((borders >= 2) & (graph.areas > rows * cols / 50))


class Shapes:
    """Measures of each region, and after them of each area that closings cut into several.

    Attributes
    ----------
    choices, costs
        (2, regions): the entries of each region alone and of its whole, and the cost of either.
    """

    def __init__(self, sheet: Sheet) -> None:
        graph, count = sheet.graph, sheet.count
        is_backdrop = find_backdrops(graph)
        is_gap = (graph.kinds == PAPER) & ~is_backdrop[graph.owners] & ~is_backdrop[graph.others]
        gaps = graph.owners[is_gap], graph.others[is_gap]
        wholes = connected_components(coo_array((np.ones(is_gap.sum()), gaps), (count, count)))[1]
        is_cut = np.bincount(wholes) > 1
        alone = np.arange(count)
        wholes = np.where(is_cut[wholes], count - 1 + np.cumsum(is_cut)[wholes], alone)
        self.choices = np.array([alone, wholes])
        self.is_backdrop = np.r_[is_backdrop, np.zeros(is_cut.sum(), bool)]

        def total(of_regions: Floats, of_pieces: Floats | None = None) -> Floats:
            sums = sum_by(wholes, of_regions if of_pieces is None else of_pieces, wholes.max() + 1)
            return np.concatenate([of_regions, sums[count:]])

        def mean(values: Floats) -> Floats:
            return np.asarray(total(graph.areas * values.mean(axis=1)) / total(graph.areas))

        def along_outlines(values: Floats) -> Floats:
            is_outer = wholes[graph.owners] != wholes[graph.others]
            outer = sum_by(graph.owners[is_outer], values[is_outer], count)
            return total(sum_by(graph.owners, values, count), outer)

        self.areas, points = total(graph.areas) + 10.0, sheet.points
        centres = mean(points)
        spread = mean(points.real**2 + points.imag**2) - np.abs(centres) ** 2
        # Twice the angle of the long axis, with a length from 0 if round to 1 if thin.
        self.slants = (mean(points**2) - centres**2) / (spread + 2)
        stretch = np.abs(self.slants) * (spread + 2)
        self.lengths, self.widths = np.sqrt(spread + stretch + 2), np.sqrt(spread - stretch + 2)
        pens = np.eye(N_KINDS)[np.maximum(graph.kinds, MAIN)]
        pens = along_outlines(graph.lengths[:, None] * pens) + np.eye(N_KINDS)[MAIN]
        outline, traced = pens.sum(axis=1), pens[:, MAIN + 1 :].sum(axis=1)
        self.pens = pens / outline[:, None]
        sides = along_outlines(graph.lengths * (graph.kinds > MAIN) * graph.normals)
        self.trace_sides = sides / (traced + 0.05 * outline)
        shares = self.areas[alone] / self.areas[self.choices]
        self.costs = _COST_OF_A_WHOLE * (self.choices != alone) - _COST_OF_A_SHARE * np.log(shares)


def compare_shapes(ours: Shapes, theirs: Shapes) -> dict[str, Floats]:
    """Cues of (our regions, their regions), each taken alone or whole, whichever fits best."""

    def ratio(one: Floats, other: Floats) -> Floats:
        logs = np.log(one, dtype=np.float32), np.log(other, dtype=np.float32)
        return np.asarray(np.abs(logs[0][:, None] - logs[1]))

    bounded = ~(ours.is_backdrop[:, None] | theirs.is_backdrop)
    pens = np.einsum("ap,bp->ab", np.sqrt(ours.pens), np.sqrt(theirs.pens))
    cues = {
        "same_area": bounded * np.exp(-6 * ratio(ours.areas, theirs.areas)),
        "length_ratio": bounded * np.log1p(ratio(ours.lengths, theirs.lengths)),
        "width_ratio": bounded * np.log1p(ratio(ours.widths, theirs.widths)),
        "other_slant": bounded * np.abs(ours.slants[:, None] - theirs.slants),
        "other_pens": np.sqrt((1 - pens).clip(0)),
        "trace_sides": np.abs(ours.trace_sides[:, None] - theirs.trace_sides),
    }
    scores = np.asarray(sum(AT_FIRST_SIGHT[name] * cue for name, cue in cues.items()))
    shape = ours.choices.shape[1], theirs.choices.shape[1]
    best, chosen = np.full(shape, -np.inf), np.zeros(shape, np.intp)
    for rows, our_costs in zip(ours.choices, ours.costs, strict=True):
        for cols, their_costs in zip(theirs.choices, theirs.costs, strict=True):
            entries = rows[:, None] * scores.shape[1] + cols
            found = scores.take(entries) - our_costs[:, None] - their_costs
            np.copyto(chosen, entries, where=found > best)
            np.maximum(best, found, out=best)
    return {name: cue.take(chosen) for name, cue in cues.items()}
