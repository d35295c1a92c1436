"""Carrying the keys' colours through a cut.

Each region holds a probability for every colour, and passes all of them on. So a doubt stays a
doubt down the chain, never turns into transparency, and can be settled by a later drawing.
"""

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from gpukernels.paint.joining import Closings
from gpukernels.paint.matching import Company, Match
from gpukernels.paint.pairing import Candidates
from gpukernels.paint.scheduling import Schedule
from gpukernels.paint.shapes import find_backdrops
from gpukernels.paint.sheet import Floats, Graph, Indices

# Rounds of looking at the neighbours' colours, in each pass over the cut.
_ROUNDS = (4, 2, 2)
_A_KEY_IS_SURE = 0.9
# A far key may match well and yet be wrong, as when a wheel has turned by one spoke.
_STEPS_OF_FULL_SAY = 2
# A painter corrects a region because the other guides have it wrong, so it must outweigh them all.
_SAY_OF_A_CORRECTION = 30
# The beliefs of a region with this share of the figures' area are raised to the power 1 + this.
_A_LARGE_SHARE, _FIRMING = 0.007, 0.3
#: In a drawing's corrections, a region that has none.
FREE = -1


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
    is_on_paper = any(_leaves_paper(graphs[key], colours) for key, colours in key_colours.items())
    companies = {n: Company(graph) for n, graph in graphs.items()}
    closings = {n: Closings(graphs[n], is_on_paper) for n in plan.order}
    scores: dict[tuple[int, int], Floats] = {}
    verdicts = {}
    for rounds in _ROUNDS:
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
                belief = closings[target].join(belief, fixed[target] == FREE)
                if done < rounds:
                    colouring = companies[target].painted(belief)
                    for match in matches.values():
                        match.reconsider(colouring)
            scores |= {(target, guide): match.scores for guide, match in matches.items()}
            belief[closings[target].find_paper(belief)] = np.arange(n_colours) == 0
            beliefs[target] = belief
            is_key = [guide in key_colours for guide in matches]
            verdicts[target] = _judge(_firmer(belief, graphs[target]), odds, is_key, fixed[target])
    return verdicts


def _leaves_paper(graph: Graph, colours: Indices) -> bool:
    return not (colours[graph.areas.argmax()] and colours[find_backdrops(graph)].all())


def _firmer(belief: Floats, graph: Graph) -> Floats:
    """Each step from a key blurs all beliefs, but a large region seldom goes astray for that.

    This is not passed on, or a long chain would grow sure of its mistakes.
    """
    areas = graph.areas
    figures = max(areas[~find_backdrops(graph)].sum(), 1)
    powers = 1 + _FIRMING * np.minimum(areas / (_A_LARGE_SHARE * figures), 1)
    firm = belief ** powers[:, None]
    return np.asarray(firm / firm.sum(axis=1, keepdims=True))


def _odds(matches: Mapping[int, Match]) -> Floats:
    """(guides, regions, colours). The odds of 1 that nothing matches go to all colours alike."""
    odds = np.array([match.colours() for match in matches.values()])
    return np.asarray(odds + 1 / odds.shape[2])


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
