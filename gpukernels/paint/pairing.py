"""Which regions of another drawing each region may be, judged by the lines alone."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpukernels.paint.motion import Motion, estimate_motions
from gpukernels.paint.shapes import Shapes, compare_shapes, find_backdrops
from gpukernels.paint.sheet import Floats, Indices, Sheet
from gpukernels.paint.weights import AT_FIRST_SIGHT, IN_COMPANY, weigh
from gpukernels.regions import LINE, Request, Session

N_CANDIDATES = 14
_TRUSTED_SHIFT = 0.4


class Candidates(NamedTuple):
    """For each region of a target, the likeliest regions of a guide.

    Attributes
    ----------
    regions
        (target regions, candidates).
    first_scores, lasting_scores
        The log odds of each by the lines alone, and what of that still counts in company.
    """

    regions: Indices
    first_scores: Floats
    lasting_scores: Floats


def pair_up(one: Sheet, other: Sheet, session: Session) -> tuple[Candidates, Candidates]:
    """The candidates with `one` as the target, and with `other`."""
    there, back = (_shortlist(cues) for cues in compare(one, other, session))
    return there, back


def compare(one: Sheet, other: Sheet, session: Session) -> Iterator[dict[str, Floats]]:
    """The cues for all pairs of regions, with `one` as the target and then with `other`."""
    motions = estimate_motions(one, other)
    there = _Passage(one, other, [motion for motion, _ in motions], session)
    back = _Passage(other, one, [motion for _, motion in motions], session)
    alike = compare_shapes(Shapes(one), Shapes(other))
    yield alike | _motion_cues(there, back)
    yield {name: cue.T for name, cue in alike.items()} | _motion_cues(back, there)


def _shortlist(cues: dict[str, Floats]) -> Candidates:
    scores = weigh(cues, AT_FIRST_SIGHT), weigh(cues, IN_COMPANY)
    regions = np.argsort(-scores[0], axis=1, kind="stable")[:, :N_CANDIDATES]
    return Candidates(regions, *(np.take_along_axis(each, regions, 1) for each in scores))


class _Passage:
    """Where the regions of one drawing go in another. Tables are (origin, goal) regions."""

    def __init__(self, origin: Sheet, goal: Sheet, motions: list[Motion], session: Session) -> None:
        self.areas, self.is_backdrop = origin.graph.areas + 10.0, find_backdrops(origin.graph)
        fits = np.array([motion.fit(origin) for motion in motions])
        self.fit = fits.max(axis=0)
        trust = np.exp(8 * (fits - self.fit))
        trust /= trust.sum(axis=0)
        self.overlap = np.zeros((origin.count, goal.count), np.float32)
        self.distance = np.full_like(self.overlap, np.inf)
        rows = np.arange(origin.count)[:, None] * goal.count
        for motion, share in zip(motions, trust, strict=True):
            landed = motion.carry(origin.points)
            hits = np.bincount((rows + goal.at(landed)).ravel(), minlength=self.overlap.size)
            self.overlap += hits.reshape(self.overlap.shape) * (share[:, None] / landed.shape[1])
            away = np.abs(landed.mean(axis=1)[:, None] - goal.graph.centres)
            self.distance = np.minimum(self.distance, away)
        self.side = len(motions[0].flow) / motions[0].origin.scale
        self.shifted, self.rigid = _follow_lines(origin, goal, session)


def _follow_lines(origin: Sheet, goal: Sheet, session: Session) -> tuple[Floats, Floats]:
    """Shift each region with the lines round it: how well it then covers a region of the goal.

    The second table is 1 where that is beyond doubt: nearly the same shape, hardly cut.
    """
    shifts, scores = session.find_shifts(origin.lines, goal.lines, origin.graph.boxes)
    requests = [Request(runs, ignore=LINE, by_label=True) for runs in origin.runs]
    covered, rigid = np.zeros((2, origin.count, goal.count), np.float32)
    for region, found in enumerate(session.sample(goal.guide, requests, shifts=shifts)):
        if found.winner is None or scores[region] < _TRUSTED_SHIFT:
            continue
        ours, theirs = origin.graph.areas[region], goal.graph.areas[found.winner]
        covered[region, found.winner] = scores[region] * found.count / (ours + theirs - found.count)
        rigid[region, found.winner] = (
            found.inside >= 0.9 * ours
            and found.usable >= 0.55 * ours
            and found.count >= max(0.72 * found.usable, 0.5 * theirs)
            and max(ours, theirs) <= 3 * min(ours, theirs)
        )
    return covered, rigid


def _motion_cues(there: _Passage, back: _Passage) -> dict[str, Floats]:
    our_backdrop, their_backdrop = there.is_backdrop[:, None], back.is_backdrop
    bounded = ~(our_backdrop | their_backdrop)
    radius = np.sqrt(np.maximum(there.areas[:, None], back.areas))
    distance = np.sqrt(there.distance * back.distance.T)
    return {
        "any": np.ones_like(distance),
        "covers_well_fitted": there.overlap * there.fit[:, None] ** 2,
        "is_covered": np.sqrt(back.overlap.T),
        "distance_in_drawing": bounded * np.log1p(distance / (0.03 * there.side)),
        "distance_in_sizes": bounded * np.log1p(distance / (0.2 * radius)),
        "shifted_cover": (there.shifted + back.shifted.T) / 2,
        "rigid": (there.rigid + back.rigid.T) / 2,
        "both_backdrops": our_backdrop & their_backdrop,
        "opens_into_backdrop": ~our_backdrop & their_backdrop,
        "lands_in_backdrop": (~our_backdrop & their_backdrop) * there.overlap,
        "backdrop_closes": our_backdrop & ~their_backdrop,
    }
