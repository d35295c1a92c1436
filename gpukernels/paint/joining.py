"""Deciding which closed gaps count: only those across which the guides differ."""

import numpy as np

from gpukernels.paint.ink import PAPER
from gpukernels.paint.shapes import find_backdrops
from gpukernels.paint.sheet import Floats, Graph

# The odds that a closing parts two regions, against the chance that their colours agree anyway.
# A piece hardly follows clear paper: paint left out is the very loss that closing is to prevent.
_APART_FROM_PAINT, _APART_FROM_PAPER = 0.2, 3.0
# What is open to the backdrop, and this likely to be clear, is more of the backdrop.
_A_BAY = 0.7


class Closings:
    """The closed gaps of one drawing. Colours are numbers, with 0 for transparent."""

    def __init__(self, graph: Graph, is_on_paper: bool) -> None:
        """`is_on_paper` says whether the keys leave their backdrop unpainted."""
        by_size = np.argsort(-graph.areas, kind="stable")
        rank = np.argsort(by_size)
        is_gap = (graph.kinds == PAPER) & (rank[graph.others] < rank[graph.owners])
        gaps = np.column_stack([graph.owners, graph.others])[is_gap]
        self._gaps = gaps[np.argsort(rank[gaps[:, 0]], kind="stable")]
        self._is_backdrop = find_backdrops(graph) & is_on_paper
        self._largest = by_size[:1] if is_on_paper else by_size[:0]

    def join(self, belief: Floats, is_free: Floats) -> Floats:
        """(regions, colours) once each piece has leant towards the larger, surer ones beside it.

        It leans as far as its own matches allow that the two are one. This is a mixture and not a
        product, so a piece never comes out surer than the one that it follows.
        """
        from gpukernels.paint.numba_kernels.matching import follow_larger

        belief = belief.copy()
        apart = np.r_[_APART_FROM_PAPER, np.full(belief.shape[1] - 1, _APART_FROM_PAINT)]
        follow_larger(self._gaps[is_free[self._gaps[:, 0]]], apart, belief)
        return belief

    def find_paper(self, belief: Floats) -> Floats:
        """Which regions are the unpainted backdrop or its bays, and so beyond doubt."""
        is_likely = belief[:, 0] >= _A_BAY
        is_paper = self._is_backdrop & is_likely
        is_paper[self._largest] = belief[self._largest].argmax(axis=1) == 0
        for smaller, larger in self._gaps.tolist():
            is_paper[smaller] |= is_paper[larger] and is_likely[smaller]
        return np.asarray(is_paper)
