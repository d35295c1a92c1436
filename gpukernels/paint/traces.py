"""Colour-trace lines: they are painted over, in the way that the keys show."""

from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gpukernels.paint.closing import spread
from gpukernels.paint.ink import CLEAR, MAIN, SAME_PAINT, difference
from gpukernels.paint.sheet import Indices, Sheet

# What a trace pixel became, unless it is a colour of its own.
_NEARER, _FARTHER = -1, -2
_MOST_LINE_COLOURS = 64


def line_sides(sheet: Sheet, *, main: bool = False) -> tuple[Indices, Indices, Indices]:
    """The flat index of each trace (or main) pixel, its nearest region, and the one across."""
    is_line = sheet.kinds == MAIN if main else sheet.kinds > MAIN
    pixels, territories = np.flatnonzero(is_line), sheet.territories.reshape(-1)
    if not len(pixels):
        return pixels, pixels, pixels
    here, there = sheet.seams
    is_open = is_line.reshape(-1)[here] & (main | (sheet.kinds.reshape(-1)[there] != MAIN))
    here, there = here[is_open], there[is_open]
    pairs = np.zeros(is_line.shape, np.int32)
    pairs.reshape(-1)[here] = territories[here] * sheet.count + territories[there]
    one, other = np.divmod(spread(pairs, is_line, sheet.session).reshape(-1)[pixels], sheet.count)
    nearer = territories[pixels]
    return pixels, nearer, np.select([nearer == one, nearer == other], [other, one], nearer)


def observe_traces(sheet: Sheet, key: NDArray[np.uint32], colours: NDArray[np.uint32]) -> Indices:
    """Rows of (pen, nearer region, farther region, outcome, pixels) for the lines of one key."""
    pixels, nearer, farther = line_sides(sheet)
    painted = key.reshape(-1)[pixels]
    # A gap in the paint is no colour for a line. The key has been saved without it.
    is_gap = (painted == CLEAR) & (colours[nearer] != CLEAR) & (colours[farther] != CLEAR)
    pixels, nearer, farther, painted = (a[~is_gap] for a in (pixels, nearer, farther, painted))
    to_nearer, to_farther = (difference(painted, colours[side]) for side in (nearer, farther))
    outcomes = np.where(to_farther < to_nearer, _FARTHER, _NEARER)
    is_own = np.minimum(to_nearer, to_farther) > SAME_PAINT
    outcomes[is_own] = without_noise(painted[is_own], colours)
    rows = np.column_stack([sheet.kinds.reshape(-1)[pixels], nearer, farther, outcomes])
    return np.column_stack(np.unique(rows, axis=0, return_counts=True))


def between_colours(seen: Indices, colours: NDArray[np.uint32]) -> Indices:
    """`observe_traces`, with the colours of the two regions in place of their numbers."""
    pens, nearer, farther, outcomes, counts = seen.T
    return np.column_stack([pens, colours[nearer], colours[farther], outcomes, counts])


def without_noise(values: NDArray[np.uint32], fills: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Each value as the fill that it is near, or else as the commonest value that it is near."""
    distinct, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    commonest = distinct[np.argsort(-counts, kind="stable")[:_MOST_LINE_COLOURS]]
    settled = distinct.copy()
    for colour in np.r_[np.unique(fills), commonest][::-1]:
        settled[difference(distinct, colour) <= SAME_PAINT] = colour
    return np.asarray(settled[which])


def recolour_traces(pens: Indices, nearer: Indices, farther: Indices, seen: Indices) -> Indices:
    """The colour of each trace pixel, given its pen and the colours on its two sides.

    `seen` is `between_colours` of all keys. Between two colours that no key shows together, the
    one that more often took this pen's lines takes these.
    """
    by_case: dict[tuple[int, int, int], Counter[int]] = defaultdict(Counter)
    by_pen: dict[int, Counter[int]] = defaultdict(Counter)
    taken: Counter[tuple[int, int]] = Counter()
    offered: Counter[tuple[int, int]] = Counter()
    for pen, near, far, outcome, count in seen.tolist():
        by_case[pen, near, far][outcome] += count
        by_pen[pen][max(outcome, _NEARER)] += count
        if near != far and outcome < 0:
            taken[pen, near if outcome == _NEARER else far] += count
            offered.update({(pen, near): count, (pen, far): count})

    def decide(pen: int, near: int, far: int) -> int:
        votes = by_case.get((pen, near, far)) or by_pen.get(pen) or Counter([_NEARER])
        outcome = votes.most_common(1)[0][0]
        if outcome < 0 and (pen, near, far) not in by_case:
            ours, theirs = ((taken[pen, c] + 1) / (offered[pen, c] + 2) for c in (near, far))
            outcome = _FARTHER if theirs > ours + 0.2 else _NEARER
        return {_NEARER: near, _FARTHER: far}.get(outcome, outcome)

    return for_each_case(decide, pens, nearer, farther).astype(np.uint32)


def for_each_case(decide: Callable[..., int], *columns: Indices) -> Indices:
    """`decide` for each row of some columns, which have few distinct rows."""
    codes = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        distinct, which = np.unique(column, return_inverse=True)
        codes = codes * len(distinct) + which
    _, firsts, case = np.unique(codes, return_index=True, return_inverse=True)
    rows = np.column_stack([column[firsts] for column in columns]).tolist()
    return np.array([decide(*row) for row in rows], np.int64)[case]
