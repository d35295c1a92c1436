"""Closing the wide gaps of a drawing, on trial.

Where a stroke ends, it is continued to the end that faces it or else to the line ahead. Most such
bridges only split a fold or a lock of hair, and the lines alone cannot tell which. So all are
kept, and the hand-over gives both sides one colour unless the guides differ across them.

Points are complex numbers, x + iy. Lengths are relative to the drawing or to its pen.

A bridge reaches a quarter of the drawing's longer side if its ends are in line, and otherwise 16
line widths or a twentieth of that side.
"""

from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukernels._checks import whole_number
from gpukernels.paint.backends import as_images
from gpukernels.paint.closing import LARGEST_HOLE, MOST_REGIONS, find_territories
from gpukernels.paint.ink import MAIN, N_KINDS, PAPER
from gpukernels.paint.sheet import Floats, Indices, Sheet, pick
from gpukernels.regions import RegionIndex, Session, label

# As a trace line, a bridge is shared between its own two sides, and none across a main line.
_BRIDGE = N_KINDS - 1
# Pairing takes time as the square of this. Corners are the first to be left out.
_MOST_ENDS, _ENDS_AT_A_TIME = 8000, 64
_TURNS = np.exp(1j * np.radians(np.linspace(-50, 50, 21)))
# How well two ends face each other is the sum of two cosines: 2 in line, and 1 to 1.4 at a corner.
_FACING, _IN_LINE = 0.9, 1.7
# The longest bridge between ends in line, as a share of the drawing's longer side.
_REACH_IN_LINE = 0.25
# The longest of any other kind: this share, or this many widths of the pen.
_REACH, _REACH_IN_PENS = 0.05, 16
# An end looks for a partner up to this many times as far as the nearest line ahead.
_DETOUR = 4
# The least area on either side of a bridge, in squares of its length, and in squares of the pen.
_ROOM_OF_A_PAIR, _ROOM, _ROOM_IN_PENS = 0.25, 1.5, 4


class _Ends(NamedTuple):
    """Where strokes end or turn a corner, the unit vector out of each, and the pen's width."""

    places: Floats
    headings: Floats
    is_corner: NDArray[np.bool_]
    pen: float


class _Bridge(NamedTuple):
    """A straight closing.

    Attributes
    ----------
    path
        Its pixels of paper, from the stroke's end on. They touch at least by their corners.
    across
        A step to one side of it: 1 or i.
    room
        The least area that it must leave on either side.
    """

    start: complex
    stop: complex
    path: Floats
    across: complex
    room: float


def cut_into_regions(kinds: NDArray[np.uint8], gap: int, session: Session | None) -> Sheet:
    """Cut a drawing as `find_territories` does, and at gaps of any width too, unless `gap` is 0.

    Holes are marked as main lines in `kinds`. A closed gap stays paper there, so it is a contact
    of the kind `PAPER` in the sheet's graph.

    Examples
    --------
    >>> kinds = np.zeros((60, 80), np.uint8)
    >>> kinds[30, :30] = kinds[30, 45:] = MAIN
    >>> [cut_into_regions(kinds, gap, None).count for gap in (0, 2)]
    [1, 2]
    """
    from gpukernels.paint.numba_kernels.leaks import give_the_gap

    (lines,), gap = as_images(kinds=(kinds, np.uint8)), whole_number("gap", gap, 0)
    ends = _stroke_ends(lines) if gap else None
    if ends is None or not (bridges := _propose(lines, ends)):
        return Sheet(find_territories(kinds, gap, session), kinds, session)
    paper = _with_bridges(lines, bridges) == PAPER
    index = session.label(paper) if session else label(paper, device="cpu")
    kept, specks = _worth_keeping(bridges, index)
    closed = _with_bridges(lines, [bridge for bridge, _ in kept])
    for speck in specks:
        for y, x0, x1 in index.runs_of(speck):
            closed[y, x0:x1] = _BRIDGE
    territories = find_territories(closed, gap, session)
    np.copyto(kinds, MAIN, where=closed == MAIN)
    lines = np.ascontiguousarray(kinds, np.uint8)
    for (start, stop, path, *_), inward in kept:
        give_the_gap(territories, lines, start, stop, path, inward, ceil(ends.pen))
    return Sheet(territories, kinds, session)


def _stroke_ends(kinds: NDArray[np.uint8]) -> _Ends:
    """The hairpins and corners of the ink's outline."""
    from gpukernels.paint.numba_kernels.leaks import find_turns, trace_outlines

    n_ink = np.count_nonzero(kinds)
    points, is_last = np.empty(4 * n_ink, np.complex64), np.zeros(4 * n_ink, bool)
    n_points = trace_outlines(kinds, np.zeros(kinds.shape, bool), points, is_last)
    points, stops = points[:n_points], np.flatnonzero(is_last) + 1
    pen = min(2 * n_ink / max(n_points, 1), max(kinds.shape) / 50)
    is_free, places, headings = np.ones(n_points, bool), [], []
    # A long look gives the best heading, a short one finds stubs, and the last finds corners.
    for steps, bluntest in ((4 * pen + 4, 0.9), (1.5 * pen + 2, 0.9), (1.5 * pen + 4, 2.5)):
        outward, depths = np.zeros(n_points, np.complex64), np.zeros(n_points, np.float32)
        find_turns(points, stops, round(steps), bluntest, is_free, depths, outward)
        at = np.flatnonzero(outward != 0)
        places.append(points[at].astype(complex))
        headings.append(outward[at].astype(complex) / depths[at])
    is_corner = np.repeat([False, False, True], [len(each) for each in places])
    found = np.concatenate(places), np.concatenate(headings), is_corner
    return _Ends._make([*(each[:_MOST_ENDS] for each in found), pen])


def _propose(kinds: NDArray[np.uint8], ends: _Ends) -> list[_Bridge]:
    """Pair the ends that face each other, and continue those that no partner explains."""
    from gpukernels.paint.numba_kernels.leaks import first_ink, look_ahead

    places, headings, is_corner, pen = ends
    reach = max(_REACH * max(kinds.shape), _REACH_IN_PENS * (pen + 1))
    farthest = max(_REACH_IN_LINE * max(kinds.shape), reach)

    def bridge(start: complex, stop: complex, room: float) -> _Bridge:
        span = stop - start
        steps = int(max(abs(span.real), abs(span.imag), 1))
        path = np.rint(start + span / steps * np.arange(steps + 1))
        path = path[kinds[path.imag.astype(int), path.real.astype(int)] == PAPER]
        least = max(room * abs(span) ** 2, _ROOM_IN_PENS * (pen + 1) ** 2)
        return _Bridge(start, stop, path, 1j if abs(span.real) > abs(span.imag) else 1 + 0j, least)

    ahead, once_mended = np.empty((2, len(places)), complex)
    look_ahead(kinds, places, headings, _TURNS, farthest, ahead)
    free = np.nan_to_num(np.abs(ahead - places), nan=farthest)
    is_paired, is_explained = np.zeros((2, len(places)), bool)
    bridges = []
    for pair, facing in _facing_pairs(ends, np.minimum(farthest, _DETOUR * (free + pen))):
        if is_paired[pair].any():
            continue
        start, stop = places[pair].tolist()
        length = abs(stop - start)
        if length > reach and (facing < _IN_LINE or is_corner[pair].any()):
            continue
        if np.isnan(first_ink(kinds, start, (stop - start) / length, length - pen - 2)):
            is_paired[pair], is_explained[pair] = True, facing >= _IN_LINE
            bridges.append(bridge(start, stop, _ROOM if is_corner[pair].all() else _ROOM_OF_A_PAIR))

    # The stem of a broken T ends on the bridge that mends its bar.
    mended = _with_bridges(kinds, bridges)
    look_ahead(mended, places, headings, _TURNS, reach, once_mended)
    ahead = np.where(is_paired, ahead, once_mended)
    for end in np.flatnonzero(~is_explained & (np.abs(ahead - places) <= reach)):
        # A stroke may stop short of the border, but a corner that faces it is only a corner.
        if not is_corner[end] or mended[int(ahead[end].imag), int(ahead[end].real)]:
            bridges.append(bridge(places[end], ahead[end], _ROOM))
    return [each for each in bridges if len(each.path)]


def _facing_pairs(ends: _Ends, reaches: Floats) -> list[tuple[Indices, float]]:
    """The pairs that could be one stroke or one corner, likeliest first, and how well they face."""
    near = [np.zeros((0, 2), np.intp)]
    for first in range(0, len(reaches), _ENDS_AT_A_TIME):
        some = slice(first, first + _ENDS_AT_A_TIME)
        lengths = np.abs(ends.places[first:] - ends.places[some, None])
        is_near = (lengths > 0) & (lengths <= np.minimum(reaches[first:], reaches[some, None]))
        near.append(first + np.argwhere(np.triu(is_near)))
    pairs = np.concatenate(near)
    spans = ends.places[pairs[:, ::-1]] - ends.places[pairs]
    cosines = (ends.headings[pairs] * spans.conj()).real / np.abs(spans)
    facing = cosines.sum(axis=1)
    chosen = np.flatnonzero((facing > _FACING) & (cosines.min(axis=1) > 0))
    n_corners = ends.is_corner[pairs[chosen]].sum(axis=1)
    costs = np.abs(spans[chosen, 0]) / facing[chosen] ** 3 * 2.0**n_corners
    chosen = chosen[np.argsort(costs, kind="stable")]
    return list(zip(pairs[chosen], facing[chosen].tolist(), strict=True))


def _with_bridges(kinds: NDArray[np.uint8], bridges: list[_Bridge]) -> NDArray[np.uint8]:
    closed = kinds.copy()
    points = np.concatenate([np.zeros(0, complex), *(bridge.path for bridge in bridges)])
    closed[points.imag.astype(int), points.real.astype(int)] = _BRIDGE
    return closed


def _worth_keeping(
    bridges: list[_Bridge], index: RegionIndex
) -> tuple[list[tuple[_Bridge, complex]], set[int]]:
    """Drop the bridges that cut off too little, the worst first, so that what they cut off adds up.

    `index` labels the paper between all of them. Each that stays comes with the step towards its
    smaller side. The set has the labels of the specks of paper that are caught beside them.
    """
    steps = np.concatenate([[b.path + b.across, b.path - b.across] for b in bridges], axis=1)
    stops = np.cumsum([len(bridge.path) for bridge in bridges])
    beside = np.split(pick(index.labels, steps), stops[:-1], axis=1)
    sides = [set(labels.ravel().tolist()) - {0} for labels in beside]
    areas, merged = index.areas.copy(), np.arange(index.count + 1)

    def parts(number: int) -> list[int]:
        return sorted({merged[side] for side in sides[number]}, key=lambda n: (-areas[n], n))

    def room(number: int) -> float:
        found = parts(number)
        return float(areas[found[1]] / bridges[number].room) if len(found) > 1 else 0.0

    for number in sorted(range(len(bridges)), key=room):
        if room(number) < 1:
            for part in (found := parts(number))[1:]:
                areas[found[0]] += areas[part]
                merged[merged == part] = found[0]

    kept: list[tuple[_Bridge, complex]] = []
    specks: set[int] = set()
    areas[0] = 0
    if np.count_nonzero(areas[np.unique(merged)] > LARGEST_HOLE) >= MOST_REGIONS:
        return kept, specks  # Pieces must not crowd out the regions that are drawn.
    for number, bridge in enumerate(bridges):
        if room(number) >= 1:
            one, other = areas[merged[beside[number]]].max(axis=1)
            kept.append((bridge, bridge.across if one < other else -bridge.across))
            specks |= {side for side in sides[number] if areas[merged[side]] <= 2 * LARGEST_HOLE}
    return kept, specks
