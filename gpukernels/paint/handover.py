"""Carrying the keys' colours through a cut.

Each region holds a probability for every colour, and passes all of them on. So a doubt stays a
doubt down the chain, never turns into transparency, and can be settled by a later drawing.
"""

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from gpukernels.paint.matching import Company, Match
from gpukernels.paint.pairing import Candidates
from gpukernels.paint.scheduling import Schedule
from gpukernels.paint.sheet import Floats, Graph, Indices

# Rounds of looking at the neighbours' colours, in each pass over the cut.
_ROUNDS = (4, 2, 2)
_A_KEY_IS_SURE = 0.9
# A far key may match well and yet be wrong, as when a wheel has turned by one spoke.
_STEPS_OF_FULL_SAY = 2
# A painter corrects a region because the other guides have it wrong, so it must outweigh them all.
_SAY_OF_A_CORRECTION = 30
#: In a drawing's corrections, a region that has none.
FREE = -1
P = dict(mix=0,rounds=(4,2,2),inner=0,sharp=1,judge=0,eps=None,eps0=1,up=1)


class Doubt(IntEnum):
    """Why a region needs a look."""

    NO_MATCH = 1
    SEVERAL_COLOURS_FIT = 2
    KEYS_DISAGREE = 3


class Verdict(NamedTuple):
    """For each region: its likeliest colour and how probable, what speaks against, and the next."""

    colours: Indices
    confidences: Floats
    doubts: Indices
    seconds: Indices


def hand_over(
    plan: Schedule,
    graphs: Mapping[int, Graph],
    key_colours: Mapping[int, Indices],
    n_colours: int,
    candidates: Callable[[int, int], Candidates],
    corrections: Mapping[int, Indices] | None = None,
) -> dict[int, Verdict]:
    """Decide the drawings of ``plan.order``. Colours are numbers, with 0 for transparent.

    The first pass works outwards from the keys. Later ones can look both ways. `corrections` has,
    for some of those drawings, each region's colour or `FREE`.
    """
    fixed = {n: np.full(len(graph.areas), FREE) for n, graph in graphs.items()}
    fixed |= corrections or {}
    beliefs = {key: np.eye(n_colours)[colours] for key, colours in key_colours.items()}
    companies = {n: Company(graph) for n, graph in graphs.items()}
    closings = {n: Closings(graphs[n]) for n in plan.order}
    scores: dict[tuple[int, int], Floats] = {}
    verdicts = {}
    for rounds in P["rounds"]:
        for target in plan.order:
            matches = {
                guide: Match(
                    companies[target],
                    companies[guide],
                    beliefs[guide],
                    candidates(target, guide),
                    scores.get((target, guide)),
                )
                for guide in plan.guides[target]
                if guide in beliefs
            }
            steps = np.array([plan.guides[target][guide] for guide in matches])
            for done in range(rounds + 1):
                odds = _odds(matches)
                belief = _pool(odds, _says(matches, steps, fixed), fixed[target])
                if done == rounds or P["inner"]:
                    belief = closings[target].join(belief)
                if done < rounds:
                    colouring = companies[target].painted(belief)
                    for match in matches.values():
                        match.reconsider(colouring)
            scores |= {(target, guide): match.scores for guide, match in matches.items()}
            is_key = [guide in key_colours for guide in matches]
            sharp = belief ** P["sharp"]
            beliefs[target] = sharp / sharp.sum(axis=1, keepdims=True)
            verdicts[target] = _judge(beliefs[target] if P["judge"] else belief, odds, is_key, fixed[target])
    return verdicts


def _odds(matches: Mapping[int, Match]) -> Floats:
    """(guides, regions, colours). The odds of 1 that nothing matches go to all colours alike."""
    odds = np.array([match.colours() for match in matches.values()])
    return np.asarray(odds + 1 / odds.shape[2])


class Closings:
    def __init__(self, graph):
        is_gap = graph.kinds == 0
        self.owners, self.others = graph.owners[is_gap], graph.others[is_gap]
        self.back = np.lexsort((self.owners, self.others))
        self.graph = graph

    def join(self, belief):
        if not len(self.owners) or P["eps"] is None:
            return belief
        n = belief.shape[1]
        areas = self.graph.areas
        eps = np.full((len(self.owners), n), P["eps"])
        eps[:, 0] = P["eps0"]
        eps[areas[self.others] < areas[self.owners]] *= P["up"]
        if P["mix"]:
            belief = belief.copy()
            order = np.argsort(-areas, kind="stable")
            rank = np.argsort(order)
            down = np.flatnonzero(rank[self.others] < rank[self.owners])
            for region in order[np.isin(order, self.owners[down])]:
                at = down[self.owners[down] == region]
                theirs = belief[self.others[at]]
                w = (theirs * belief[region] / eps[at]).sum(axis=1)
                if P["mix"] == 2:
                    w *= theirs.max(axis=1) > belief[region].max()
                belief[region] = (belief[region] + w @ theirs) / (1 + w.sum())
            return belief
        own = np.log(belief + 1e-300)
        messages = np.zeros((len(self.owners), n))
        total = own
        for _ in range(3):
            cavity = total[self.others] - messages[self.back]
            cavity = np.exp(cavity - cavity.max(axis=1, keepdims=True))
            cavity /= cavity.sum(axis=1, keepdims=True)
            messages = np.log1p(cavity / eps)
            total = own.copy()
            np.add.at(total, self.owners, messages)
        total = np.exp(total - total.max(axis=1, keepdims=True))
        return total / total.sum(axis=1, keepdims=True)


def _says(matches: Mapping[int, Match], steps: Indices, fixed: Mapping[int, Indices]) -> Floats:
    """(guides, regions): less for a far guide, and more where it offers a corrected region."""
    corrected = [
        (match.chances * (fixed[guide] != FREE)[match.regions]).sum(axis=1)
        for guide, match in matches.items()
    ]
    nearness = np.minimum(1, _STEPS_OF_FULL_SAY / steps[:, None])
    return np.asarray(nearness * (1 + _SAY_OF_A_CORRECTION * np.square(corrected)))


def _pool(odds: Floats, says: Floats, fixed: Indices) -> Floats:
    """A geometric mean, in which a guide counts for more the better it matches the region.

    A product would count the keys again for each drawing that their colours came through.
    """
    totals = odds.sum(axis=2, keepdims=True)
    say = np.sqrt(totals) * says[..., None]
    say /= say.sum(axis=0)
    pooled = np.exp((say * np.log(odds / totals)).sum(axis=0))
    pooled[fixed != FREE] = np.eye(odds.shape[2])[fixed[fixed != FREE]]
    return np.asarray(pooled / pooled.sum(axis=1, keepdims=True))


def _judge(belief: Floats, odds: Floats, is_key: list[bool], fixed: Indices) -> Verdict:
    totals = odds.sum(axis=2)
    colours, confidences = belief.argmax(axis=1), belief.max(axis=1)
    sure = odds[is_key] >= _A_KEY_IS_SURE * totals[is_key][..., None]
    disagree = (sure.any(axis=0).sum(axis=1) > 1) & (fixed == FREE)
    unmatched = 1 / totals.max(axis=0) > (1 - confidences) / 2
    doubts = np.select(
        [disagree, unmatched], [Doubt.KEYS_DISAGREE, Doubt.NO_MATCH], Doubt.SEVERAL_COLOURS_FIT
    )
    confidences = np.where(disagree, np.minimum(confidences, 0.5), confidences)
    seconds = np.where(np.arange(belief.shape[1]) == colours[:, None], -1, belief).argmax(axis=1)
    return Verdict(colours, confidences, doubts, seconds)
