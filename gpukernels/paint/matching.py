"""Choosing among a region's candidates by the company that they keep."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from gpukernels.paint.ink import MAIN, N_KINDS, PAPER
from gpukernels.paint.pairing import Candidates
from gpukernels.paint.sheet import Floats, Graph
from gpukernels.paint.weights import OF_THE_COMPANY, weigh

_N_LANDMARKS = 8
# `root` is that of the length, and `share` is its share of those of all the owner's contacts.
_CONTACT = np.dtype(
    {
        "names": ["owner", "other", "kind", "root", "share", "normal"],
        "formats": ["i8", "i8", "i8", "f8", "f8", "c16"],
    }
)


class Company:
    """Who lies beside and near whom in one drawing. It serves all the drawing's matches."""

    def __init__(self, graph: Graph) -> None:
        self.graph, count = graph, len(graph.areas)
        self.radii = np.sqrt(graph.areas) / 2
        away = np.abs(graph.centres[:, None] - graph.centres) + self.radii
        np.fill_diagonal(away, np.inf)
        nearest = np.argsort(away, axis=1, kind="stable")[:, : min(_N_LANDMARKS, count - 1)]
        self.landmarks = nearest.copy()

        owners, others, kinds = graph.owners, graph.others, graph.kinds
        roots = np.sqrt(graph.lengths)
        shares = roots / np.bincount(owners, roots, count)[owners]
        columns = owners, others, kinds, roots, shares, graph.normals
        self.contacts = np.rec.fromarrays(columns, _CONTACT).view(_CONTACT, np.ndarray)
        share = graph.lengths / (np.bincount(owners, graph.lengths, count) + 1)[owners]
        self._faces = csr_array(
            (share, (owners * N_KINDS + kinds, others)), (count * N_KINDS, count)
        )
        self._gaps = csr_array((1.0 * (kinds == PAPER), (owners, others)), (count, count))
        self._traces = csr_array(
            (np.sqrt(share) * (kinds > MAIN), (owners, others)), (count, count)
        )

    def painted(self, colours: Floats) -> "Colouring":
        """The drawing with these probabilities, (regions, colours)."""
        return Colouring(
            colours,
            (self._faces @ colours).reshape(len(colours), N_KINDS, -1),
            np.minimum(self._gaps @ colours, 1),
            np.minimum(self._traces @ colours, 1),
        )


class Colouring(NamedTuple):
    """The colours of a drawing's regions, and those beside them. The last axis is the colour."""

    colours: Floats
    surroundings: Floats  # (regions, kinds of line): the share of the outline that faces each
    across_gaps: Floats
    across_traces: Floats


class Match:
    """One target against one guide. Arrays are (target regions, candidates) unless said.

    Attributes
    ----------
    scores
        The log odds of each candidate against there being none.
    """

    def __init__(
        self,
        target: Company,
        guide: Company,
        guide_colours: Floats,
        candidates: Candidates,
        scores: Floats | None = None,
    ) -> None:
        self.target, self.guide = target, guide
        regions, first_scores, self._lasting_scores = candidates
        self.regions = np.ascontiguousarray(regions, np.intp)
        self.scores = first_scores if scores is None else scores
        self._offered = guide_colours[self.regions]
        areas = guide.graph.areas
        self._needed = np.minimum(target.graph.areas[:, None] / areas[self.regions], 1)
        # For each two regions of the guide, the longest contact between them.
        self._longest = np.full((len(areas), len(areas)), -1, np.int32)
        order = np.argsort(guide.graph.lengths, kind="stable")
        self._longest[guide.graph.owners[order], guide.graph.others[order]] = order

        theirs = guide.painted(guide_colours).surroundings
        self._surroundings = np.sqrt(theirs.reshape(len(theirs), -1))
        # Which colours the guide never puts side by side: (kinds of line, facing, own).
        met = np.tensordot(guide_colours * np.sqrt(areas)[:, None], theirs, (0, 0))
        met /= met.sum(axis=2, keepdims=True) + 1e-3
        self._strangers = np.exp(-met / 0.02).transpose(1, 2, 0).copy()

    @property
    def chances(self) -> Floats:
        """The probability of each candidate. What a row lacks of 1 is that of none."""
        odds = np.exp(self.scores)
        return np.asarray(odds / (1 + odds.sum(axis=1, keepdims=True)))

    def colours(self) -> Floats:
        """(target regions, colours): the odds of each colour."""
        return np.asarray((np.exp(self.scores)[:, None] @ self._offered)[:, 0])

    def reconsider(self, ours: Colouring) -> None:
        """Score again, given the target's present colours."""
        cues = self.context(ours)
        # Half a step at a time, or two rivals would give way to each other for ever.
        self.scores = (self.scores + self._lasting_scores + weigh(cues, OF_THE_COMPANY)) / 2

    def context(self, ours: Colouring) -> dict[str, Floats]:
        """The cues that depend on how the other regions are matched."""
        chances = self.chances
        return (
            self._contact_cues(chances)
            | self._layout_cues(chances)
            | self._rivalry_cues(chances)
            | self._colour_cues(ours)
        )

    def _contact_cues(self, chances: Floats) -> dict[str, Floats]:
        """Which contacts of the target the guide has too, if both candidates are right."""
        from gpukernels.paint.numba_kernels.matching import compare_contacts

        cues = np.zeros((3, *chances.shape))
        sides = self.target.contacts, self.guide.contacts
        compare_contacts(*sides, self._longest, self.regions, chances, *cues)
        return dict(zip(("same_neighbours", "neighbours_kept", "same_contacts"), cues, strict=True))

    def _layout_cues(self, chances: Floats) -> dict[str, Floats]:
        """Whether nearby regions lie as far, and the same way, from the candidate as from it."""
        from gpukernels.paint.numba_kernels.matching import compare_layouts

        target, places = self.target, self.guide.graph.centres[self.regions]
        spacing, layout = np.zeros((2, *chances.shape))
        compare_layouts(
            target.graph.centres, target.radii, target.landmarks, places, chances, spacing, layout
        )
        return {"like_spacing": spacing, "like_layout": layout}

    def _rivalry_cues(self, chances: Floats) -> dict[str, Floats]:
        """How much the other regions want each candidate. Several may share a large one."""

        def by_others(claims: Floats) -> Floats:
            totals = np.bincount(self.regions.ravel(), claims.ravel())
            return np.asarray(totals[self.regions] - claims)

        taken = np.minimum(by_others(chances * self._needed), 1)
        return {
            "unwanted": np.exp(-3 * by_others(chances)),
            "taken": taken,
            "overfull": np.maximum(taken + self._needed - 1, 0),
        }

    def _colour_cues(self, ours: Colouring) -> dict[str, Floats]:
        around = ours.surroundings
        strange = around.swapaxes(0, 1) @ self._strangers
        by_colour = {
            "same_across_gap": ours.across_gaps,
            "same_across_line": np.sqrt(around[:, MAIN]),
            "same_across_trace": ours.across_traces,
            "strange_across_line": strange[MAIN],
            "strange_across_trace": np.sqrt(strange[MAIN + 1 :].sum(axis=0)),
        }
        cues = {name: (self._offered @ cue[..., None])[..., 0] for name, cue in by_colour.items()}
        cues["clear_beside_clear"] = self._offered[..., 0] * around[:, MAIN, :1]
        alike = np.sqrt(around.reshape(len(around), -1)) @ self._surroundings.T
        cues["same_surroundings"] = np.take_along_axis(alike, self.regions, 1)
        return cues
