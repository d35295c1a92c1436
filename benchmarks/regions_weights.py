"""Fit the painter's weights to generated cuts, and print them for ``gpukernels/paint/weights.py``.

A candidate is right if it has the region's true colour. The cues of company depend on the weights
themselves, so they are measured and fitted in turn. It takes a few minutes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from _cuts import STYLES
from _harness import argument_parser
from scipy.optimize import minimize

from gpukernels.device.arrays import HostArray
from gpukernels.paint import weights
from gpukernels.paint.ink import read_ink
from gpukernels.paint.keys import common_palette, read_key
from gpukernels.paint.leaks import cut_into_regions
from gpukernels.paint.matching import Company, Match
from gpukernels.paint.pairing import N_CANDIDATES, Candidates, compare
from gpukernels.paint.sheet import Graph
from gpukernels.paint.simulation import Cartoon
from gpukernels.regions import Session

Cues = Mapping[str, HostArray]

# Each cue keeps the sign that it has now. These never fall below a floor: company alone explains
# the generated cuts, but like shapes that touch nothing are told apart only by their motion.
_FLOORS = {"covers_well_fitted": 0.6, "is_covered": 0.4, "distance_in_drawing": 0.2, "rigid": 0.3}
_EITHER_SIGN = ("any", "opens_into_backdrop")
_RIDGE = 1e-4
# The share of "no match" that counts as right when a candidate does have the colour.
_LUCK = 0.1


@dataclass
class Example:
    """One drawing against another, with the true colours of both."""

    target: Graph
    guide: Graph
    regions: HostArray
    cues: Cues
    colours: HostArray
    guide_colours: HostArray

    def in_company(self, first: Cues, lasting: Cues, rounds: int) -> Cues:
        """All cues, after some rounds of matching with the present weights."""
        scores = (weights.weigh(self.cues, each) for each in (first, lasting))
        known = np.eye(max(self.colours.max(), self.guide_colours.max()) + 1)[self.guide_colours]
        target = Company(self.target)
        match = Match(target, Company(self.guide), known, Candidates(self.regions, *scores))
        for done in range(rounds + 1):
            odds = match.colours() + 1 / known.shape[1]
            colouring = target.painted(odds / odds.sum(axis=1, keepdims=True))
            if done < rounds:
                match.reconsider(colouring)
        return {**self.cues, **match.context(colouring)}


def examples(cut: Cartoon) -> Iterator[Example]:
    """Each drawing against the one before, and every other one against the first; both ways."""
    with Session("cpu") as session:
        pens = [read_ink(drawing).kinds for drawing in cut.lines]
        sheets = [cut_into_regions(kinds, 2, session) for kinds in pens]
        keys = [
            read_key(cel, sheet, session) for cel, sheet in zip(cut.painted, sheets, strict=True)
        ]
        truth = common_palette(keys, [sheet.graph.areas for sheet in sheets])[1]
        pairs = [(n, n - 1) for n in range(1, len(sheets))] + [
            (n, 0) for n in range(2, len(sheets), 2)
        ]
        for pair in pairs:
            both = compare(sheets[pair[0]], sheets[pair[1]], session)
            for (one, other), cues in zip((pair, pair[::-1]), both, strict=True):
                order = np.argsort(-weights.weigh(cues, weights.AT_FIRST_SIGHT), axis=1)
                regions = order[:, :N_CANDIDATES]
                kept = {name: np.take_along_axis(cue, regions, 1) for name, cue in cues.items()}
                graphs = sheets[one].graph, sheets[other].graph
                yield Example(*graphs, regions, kept, truth[one], truth[other])


def regress(cases: Sequence[tuple[Example, Cues]], start: Mapping[str, float]) -> dict[str, float]:
    """Softmax regression over each region's candidates and "no match"."""

    def stacked(tables: Iterator[HostArray]) -> HostArray:
        return np.vstack([np.pad(t, [(0, 0), (0, N_CANDIDATES - t.shape[1])]) for t in tables])

    values = np.dstack([stacked(cues[name] for _, cues in cases) for name in start]).astype(float)
    exists = stacked(np.ones(case.regions.shape) for case, _ in cases)
    is_right = stacked(c.guide_colours[c.regions] == c.colours[:, None] for c, _ in cases)
    areas = [case.target.areas for case, _ in cases]
    say = np.concatenate([(np.log10(a + 1) - 0.7).clip(0.1, 2.5) / len(a) ** 0.5 for a in areas])
    say /= say.sum()

    def loss(tried: HostArray) -> tuple[float, HostArray]:
        odds = np.exp((values @ tried).clip(-60, 60)) * exists
        total = 1 + odds.sum(axis=1, keepdims=True)
        right = (
            np.where(is_right.any(axis=1), _LUCK, 1)[:, None] + (odds * is_right).sum(1)[:, None]
        )
        slope = np.tensordot(say[:, None] * odds * (1 / total - is_right / right), values, 2)
        return say @ np.log(total / right)[
            :, 0
        ] + _RIDGE * tried @ tried, slope + 2 * _RIDGE * tried

    def bounds(name: str) -> tuple[float | None, float | None]:
        floor, sign = _FLOORS.get(name, 0), weights.AT_FIRST_SIGHT.get(name) or start[name]
        return (
            (None, None) if name in _EITHER_SIGN else (floor, None) if sign >= 0 else (None, -floor)
        )

    found = minimize(loss, list(start.values()), jac=True, bounds=list(map(bounds, start)))
    return dict(zip(start, found.x.round(2).tolist(), strict=True))


def fit(cases: Sequence[Example]) -> None:
    """Replace the weights that this process uses."""
    first, lasting, company = weights.AT_FIRST_SIGHT, weights.IN_COMPANY, weights.OF_THE_COMPANY
    first |= regress([(case, case.cues) for case in cases], first)
    for _ in range(2):
        # Early and late rounds, since the same weights serve both.
        seen = [(c, c.in_company(first, lasting, (1, 3, 5)[n % 3])) for n, c in enumerate(cases)]
        found = regress(seen, lasting | company)
        for table in (lasting, company):
            table |= {name: found[name] for name in table}


def main(arguments: Sequence[str] | None = None) -> None:
    """Fit and print."""
    options = argument_parser(__doc__, cuts=16, drawings=5).parse_args(arguments)
    cuts = (
        draw(seed, options.drawings) for draw in STYLES.values() for seed in range(options.cuts)
    )
    fit([example for cut in cuts for example in examples(cut)])
    for name, weight in weights.AT_FIRST_SIGHT.items():
        print(f'"{name}": {weight, weights.IN_COMPANY[name]},')
    for name, weight in weights.OF_THE_COMPANY.items():
        print(f'"{name}": {weight},')


if __name__ == "__main__":
    main()
