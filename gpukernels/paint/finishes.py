"""Main lines that the keys finish in a colour, which may depend on the paint beside them."""

from collections import Counter, defaultdict

import numpy as np
from numpy.typing import NDArray

from gpukernels.paint.ink import CLEAR, SAME_PAINT, WHITE, Ink, difference, packed, unpacked
from gpukernels.paint.sheet import Indices, Sheet
from gpukernels.paint.traces import for_each_case, line_sides, without_noise

NO_FINISHES = np.zeros((0, 5), np.int64)
_AS_DRAWN = -1
# In a key with noise or soft lines, a smaller change is no finish.
_A_CHANGE = 2 * SAME_PAINT
# Ink within the first of the pen's colour is evidence, and within the second takes the finish.
_SAME_PEN, _LIKE_PEN = 48, 96
_SOLID, _AGREEING, _FEWEST_PIXELS = 0.9, 0.7, 8
_OPAQUE = np.uint32(255 << 24)


def observe_finishes(
    sheet: Sheet, ink: Ink, key: NDArray[np.uint32], colours: NDArray[np.uint32]
) -> Indices:
    """Rows of (pen, one region, the other, finish, pixels) for the main lines of one key."""
    alpha = np.where(ink.traced, 0, ink.colours[:, 3])
    is_solid = (alpha >= _SOLID * alpha.max(initial=1)) & (key.reshape(-1)[ink.pixels] != CLEAR)
    if not is_solid.any():
        return NO_FINISHES
    inks = packed(ink.colours) | _OPAQUE
    pen = _commonest(inks[is_solid])[0]
    is_solid &= difference(inks, pen) <= _SAME_PEN
    painted = key.reshape(-1)[ink.pixels[is_solid]]
    if np.count_nonzero(painted != inks[is_solid]) < _FEWEST_PIXELS:
        return NO_FINISHES

    nearer, farther = (side[is_solid] for side in _sides_of(sheet, ink))
    fills = np.where(colours == CLEAR, WHITE, colours)
    pairs = np.minimum(nearer, farther) * sheet.count + np.maximum(nearer, farther)
    order = np.argsort(pairs, kind="stable")
    rows, alpha = [], alpha[is_solid]
    for own in np.split(order, np.flatnonzero(np.diff(pairs[order])) + 1):
        sides = divmod(int(pairs[own[0]]), sheet.count)
        finish = _finish(painted[own], fills[nearer[own]], alpha[own], pen)
        # Under a line that is missing or misplaced, the key has the paint of one of its sides.
        is_paint = finish not in (None, _AS_DRAWN) and (
            difference(fills[list(sides)], finish).min() <= SAME_PAINT
        )
        if finish is not None and not is_paint:
            rows.append((pen, *sides, finish, len(own)))
    seen = np.array(rows, np.int64).reshape(-1, 5)
    is_changed = seen[:, 3] != _AS_DRAWN
    by_pixel = np.repeat(seen[is_changed, 3], seen[is_changed, 4]).astype(np.uint32)
    seen[is_changed, 3] = without_noise(by_pixel, colours[:0])[np.cumsum(seen[is_changed, 4]) - 1]
    return seen


def finished_lines(
    sheet: Sheet, ink: Ink, colours: NDArray[np.uint32], seen: Indices
) -> NDArray[np.uint8]:
    """`ink.colours`, with the main pen's as the keys show between the paint on its two sides.

    `seen` is `between_colours` of the keys' finishes.
    """
    if (seen[:, 3] == _AS_DRAWN).all():
        return ink.colours
    votes: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
    for _, one, other, finish, count in seen.tolist():
        for case in ((one, other), (other, one), (one,), (other,), ()):
            votes[case][finish] += count

    def decide(one: int, other: int) -> int:
        beside = sum((votes[(c,)] for c in (one, other) if c != CLEAR), Counter[int]())
        return (votes[one, other] or beside or votes[()]).most_common(1)[0][0]

    if len(set(seen[:, 3].tolist())) == 1:
        finishes = np.full(len(ink.pixels), seen[0, 3])
    else:
        finishes = for_each_case(decide, *(colours[side] for side in _sides_of(sheet, ink)))
    is_ours = difference(packed(ink.colours) | _OPAQUE, seen[seen[:, 4].argmax(), 0]) <= _LIKE_PEN
    is_changed = is_ours & ~ink.traced & (finishes != _AS_DRAWN)
    finished = ink.colours.copy()
    finished[is_changed, :3] = unpacked(finishes[is_changed])[:, :3]
    return finished


def _sides_of(sheet: Sheet, ink: Ink) -> tuple[Indices, Indices]:
    """For each pixel of the ink. Ink that bounds nothing has its own region on both sides."""
    pixels, _, across = line_sides(sheet, main=True)
    farther = sheet.territories.reshape(-1).copy()
    farther[pixels] = across
    return sheet.territories.reshape(-1)[ink.pixels], farther[ink.pixels]


def _finish(
    painted: NDArray[np.uint32], fills: NDArray[np.uint32], alpha: Indices, pen: int
) -> int | None:
    """The one colour that a stretch of line has in the key, if it has one."""
    if len(painted) < _FEWEST_PIXELS:
        return None
    colour, count = _commonest(painted)
    if 2 * count > len(painted) and alpha.min() == 255:
        return _AS_DRAWN if colour | _OPAQUE == pen else int(colour | _OPAQUE)
    cover = alpha[:, None] / 255
    unmixed = (unpacked(painted)[:, :3] - (1 - cover) * unpacked(fills)[:, :3]) / cover
    typical = np.median(unmixed, axis=0)
    if np.mean(np.abs(unmixed - typical).max(axis=1) <= _A_CHANGE) < _AGREEING:
        return None
    colour = int(packed(np.append(np.rint(typical).clip(0, 255), 255).astype(np.uint8)))
    return _AS_DRAWN if difference(colour, pen) <= _A_CHANGE else colour


def _commonest(values: NDArray[np.uint32]) -> tuple[int, int]:
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()]), int(counts.max())
