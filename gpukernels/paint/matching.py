"""Choosing among a region's candidates by the company that they keep."""

from typing import NamedTuple

import numpy as np

from gpukernels.paint.ink import MAIN, N_KINDS, PAPER
from gpukernels.paint.pairing import Candidates
from gpukernels.paint.sheet import Floats, Graph, Indices, sum_by
from gpukernels.paint.weights import OF_THE_COMPANY, weigh

_N_LANDMARKS = 8
_LIKELIEST = 3


class Match:
    """One target against one guide. Arrays are (target regions, candidates) unless said.

    Attributes
    ----------
    scores
        The log odds of each candidate against there being none.
    """

    def __init__(
        self, target: Graph, guide: Graph, candidates: Candidates, scores: Floats | None = None
    ) -> None:
        self.target, self.guide = target, guide
        self.regions, first_scores, self._lasting_scores = candidates
        self.scores = first_scores if scores is None else scores
        self._echoes = _matching_contacts(target, guide, self.regions)
        away = np.abs(target.centres[:, None] - target.centres) + np.sqrt(target.areas) / 2
        np.fill_diagonal(away, np.inf)
        nearest = min(_N_LANDMARKS, len(away) - 1)
        self._landmarks = np.argsort(away, axis=1, kind="stable")[:, :nearest]

    @property
    def chances(self) -> Floats:
        """The probability of each candidate. What a row lacks of 1 is that of none."""
        odds = np.exp(self.scores)
        return np.asarray(odds / (1 + odds.sum(axis=1, keepdims=True)))

    def colours(self, guide_colours: Floats) -> Floats:
        """(target regions, colours): the odds of each colour."""
        return np.asarray(np.einsum("rk,rkc->rc", np.exp(self.scores), guide_colours[self.regions]))

    def reconsider(self, colours: Floats, guide_colours: Floats) -> None:
        """Score again, given the present probabilities of each region's colour."""
        cues = self.context(colours, guide_colours)
        # Half a step at a time, or two rivals would give way to each other for ever.
        self.scores = (self.scores + self._lasting_scores + weigh(cues, OF_THE_COMPANY)) / 2

    def context(self, colours: Floats, guide_colours: Floats) -> dict[str, Floats]:
        """The cues that depend on how the other regions are matched."""
        chances = self.chances
        return (
            self._contact_cues(chances)
            | self._layout_cues(chances)
            | self._rivalry_cues(chances)
            | self._colour_cues(colours, guide_colours)
        )

    def _contact_cues(self, chances: Floats) -> dict[str, Floats]:
        echoes = self._echoes
        support = chances.ravel()[echoes.neighbours]
        return {
            name: np.bincount(echoes.pairs, support * share, chances.size).reshape(chances.shape)
            for name, share in echoes.shares.items()
        }

    def _layout_cues(self, chances: Floats) -> dict[str, Floats]:
        """Whether nearby regions lie as far, and the same way, from the candidate as from it."""
        likeliest = np.argsort(-chances, axis=1, kind="stable")[:, :_LIKELIEST]
        places = self.guide.centres[np.take_along_axis(self.regions, likeliest, 1)][self._landmarks]
        belief = np.take_along_axis(chances, likeliest, 1)[self._landmarks][:, None]
        # Axes: region, candidate, landmark, and where the landmark may be.
        ours = self.target.centres[self._landmarks] - self.target.centres[:, None]
        ours = ours[:, None, :, None]
        theirs = places[:, None] - self.guide.centres[self.regions][..., None, None]
        slack = np.abs(ours) + np.sqrt(self.target.areas)[:, None, None, None] / 2
        total = belief.sum(axis=(2, 3)) + 0.5
        stretched = np.abs(np.abs(ours) - np.abs(theirs)) / slack
        moved = np.abs(ours - theirs) / slack
        return {
            "like_spacing": (belief * np.exp(-stretched / 0.15)).sum(axis=(2, 3)) / total,
            "like_layout": (belief * np.exp(-moved / 0.6)).sum(axis=(2, 3)) / total,
        }

    def _rivalry_cues(self, chances: Floats) -> dict[str, Floats]:
        """How much the other regions want each candidate. Several may share a large one."""

        def by_others(claims: Floats) -> Floats:
            totals = sum_by(self.regions.ravel(), claims.ravel(), len(self.guide.areas))
            return np.asarray(totals[self.regions] - claims)

        needed = np.minimum(self.target.areas[:, None] / self.guide.areas[self.regions], 1)
        taken = by_others(chances * needed).clip(0, 1)
        return {
            "unwanted": np.exp(-3 * by_others(chances)),
            "taken": taken,
            "overfull": (taken + needed - 1).clip(0),
        }

    def _colour_cues(self, colours: Floats, guide_colours: Floats) -> dict[str, Floats]:
        ours, theirs = _surroundings(self.target, colours), _surroundings(self.guide, guide_colours)
        offered = guide_colours[self.regions]
        target = self.target
        cues = {}
        outline = sum_by(target.owners, target.lengths, len(colours)) + 1
        share = target.lengths / outline[target.owners]
        for name, chosen, weight in (
            ("same_across_gap", target.kinds == PAPER, np.ones_like(share)),
            ("same_across_trace", target.kinds > MAIN, np.sqrt(share)),
        ):
            beside = sum_by(
                target.owners, (chosen * weight)[:, None] * colours[target.others], len(colours)
            )
            cues[name] = np.einsum("rkc,rc->rk", offered, beside.clip(0, 1))
        cues["clear_beside_clear"] = offered[..., 0] * ours[:, MAIN, :1]

        # Which colours the guide ever puts side by side, along each kind of line.
        met = np.tensordot(guide_colours * np.sqrt(self.guide.areas)[:, None], theirs, (0, 0))
        met /= met.sum(axis=2, keepdims=True) + 1e-3
        strange = (ours.swapaxes(0, 1) @ np.exp(-met / 0.02).transpose(1, 2, 0)).swapaxes(0, 1)
        cues["strange_across_line"] = np.einsum("rkc,rc->rk", offered, strange[:, MAIN])
        cues["strange_across_trace"] = np.einsum(
            "rkc,rc->rk", offered, np.sqrt(strange[:, MAIN + 1 :].sum(axis=1))
        )
        flat = np.sqrt(ours.reshape(len(ours), -1)), np.sqrt(theirs.reshape(len(theirs), -1))
        cues["same_surroundings"] = np.take_along_axis(flat[0] @ flat[1].T, self.regions, 1)
        return cues


def _surroundings(graph: Graph, colours: Floats) -> Floats:
    """(regions, kinds of line, colours): the share of each outline that faces each colour."""
    outline = sum_by(graph.owners, graph.lengths, len(colours)) + 1
    faces = colours[graph.others] * (graph.lengths / outline[graph.owners])[:, None]
    slots = graph.owners * N_KINDS + graph.kinds
    return sum_by(slots, faces, len(colours) * N_KINDS).reshape(len(colours), N_KINDS, -1)


class _Echoes(NamedTuple):
    """Contacts of the target that the guide has too, if two candidates are both right."""

    pairs: Indices  # flat index of the owner's candidate
    neighbours: Indices  # and of its neighbour's
    shares: dict[str, Floats]


def _matching_contacts(target: Graph, guide: Graph, regions: Indices) -> _Echoes:
    width = regions.shape[1]
    longest = np.full((len(guide.areas),) * 2, -1, np.int32)
    order = np.argsort(guide.lengths, kind="stable")
    longest[guide.owners[order], guide.others[order]] = order
    found = longest[regions[target.owners][:, :, None], regions[target.others][:, None, :]]
    ours, first, second = np.nonzero(found >= 0)
    theirs = found[ours, first, second]

    def shares(graph: Graph) -> Floats:
        weight = np.sqrt(graph.lengths)
        return np.asarray(weight / sum_by(graph.owners, weight, len(graph.areas))[graph.owners])

    kinds = target.kinds[ours], guide.kinds[theirs]
    same_pen = (kinds[0] == kinds[1]) | (np.minimum(*kinds) == PAPER)
    lengths = target.lengths[ours], guide.lengths[theirs]
    alike = same_pen * np.sqrt(np.minimum(*lengths) / np.maximum(*lengths))
    facing = np.exp(-2 * np.abs(target.normals[ours] - guide.normals[theirs]) ** 2)
    our_share, their_share = shares(target)[ours], shares(guide)[theirs]
    return _Echoes(
        target.owners[ours] * width + first,
        target.others[ours] * width + second,
        {
            "same_neighbours": same_pen * np.minimum(our_share, their_share),
            "neighbours_kept": same_pen * our_share * facing,
            "same_contacts": alike * facing * np.sqrt(our_share * their_share),
        },
    )
