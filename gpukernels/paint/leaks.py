"""Closing the wide gaps of a drawing, on trial.

Where a stroke ends, it is continued to the end that faces it or else to the line ahead. Most such
bridges only split a fold or a lock of hair, and the lines alone cannot tell which. So all are
kept, and the hand-over gives both sides one colour unless the guides differ across them.

Points are complex numbers, x + iy. Every length is relative to the drawing or to its pen.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukernels.paint.closing import LARGEST_HOLE, MOST_REGIONS, find_territories
from gpukernels.paint.ink import MAIN, N_KINDS, PAPER
from gpukernels.paint.motion import load_opencv
from gpukernels.paint.sheet import Floats, Indices, Sheet, pick
from gpukernels.regions import Session

# As a trace line, a bridge is shared between its own two sides, and none across a main line.
_BRIDGE = N_KINDS - 1
_MOST_ENDS = 1000
P = dict(blunt=0.9, reach=0.25, pair_room=0.25, ray_room=1.5, least=4, facing=0.9, cone=50, detour=4, corner=2.5, corner_room=1.5, straight=1.7, ray=.05, raypen=16, cray=1.5)


class Ends(NamedTuple):
    """Where strokes end, and the unit vector along which each was heading."""

    places: Floats
    headings: Floats
    is_corner: NDArray[np.bool_]


class Bridge(NamedTuple):
    """A straight closing, and the least area that it must leave on either side."""

    start: complex
    stop: complex
    room: float


def cut_into_regions(kinds: NDArray[np.uint8], gap: int, session: Session) -> Sheet:
    """`find_territories`, with gaps of any width closed too, unless `gap` is 0.

    Holes are marked as main lines in `kinds`. A closed gap stays paper there.
    """
    bridges, pen = _propose(kinds) if gap else ([], 0)
    if not bridges:
        return Sheet(find_territories(kinds, gap, session), kinds)
    bridges, pockets = _worth_keeping(kinds, bridges, session)
    closed = _with_bridges(kinds, bridges)
    closed.reshape(-1)[pockets] = _BRIDGE
    territories = find_territories(closed, gap, session)
    np.copyto(kinds, MAIN, where=closed == MAIN)
    return Sheet(territories, kinds)


def _propose(kinds: NDArray[np.uint8]) -> tuple[list[Bridge], float]:
    from gpukernels.paint.numba_kernels.leaks import first_ink, look_ahead

    ends, pen = _stroke_ends(kinds)
    if not len(ends.places):
        return [], pen
    reach = P["reach"] * max(kinds.shape)
    least = P["least"] * (pen + 1) ** 2
    turns = np.exp(1j * np.radians(np.linspace(-P["cone"], P["cone"], 21)))
    ahead = look_ahead(kinds, ends.places, ends.headings, turns, reach)
    free = np.nan_to_num(np.abs(ahead - ends.places), nan=reach)

    is_single, is_open, bridges = np.ones(len(free), bool), np.ones(len(free), bool), []
    for one, other, facing in _facing_pairs(ends, np.minimum(reach, P["detour"] * (free + pen))):
        start, stop = ends.places[[one, other]].tolist()
        if not (is_single[one] and is_single[other]):
            continue
        length = abs(stop - start)
        is_plain = facing >= P["straight"] and not ends.is_corner[[one, other]].any()
        if length > max(P["ray"] * max(kinds.shape), P["raypen"] * pen) and not is_plain:
            continue
        if np.isnan(first_ink(kinds, start, (stop - start) / length, length - pen - 2)):
            is_single[[one, other]] = False
            is_open[[one, other]] &= facing < P["straight"]
            room = P["corner_room"] if ends.is_corner[[one, other]].all() else P["pair_room"]
            bridges.append(Bridge(start, stop, max(least, room * length**2)))

    # The stem of a broken T ends on the bridge that mends its bar.
    reach = max(P["ray"] * max(kinds.shape), P["raypen"] * pen)
    starts, headings = ends.places[is_open], ends.headings[is_open]
    stops = look_ahead(_with_bridges(kinds, bridges), starts, headings, turns, reach)
    stops = np.where(is_single[is_open], stops, ahead[is_open])
    rooms = np.where(ends.is_corner[is_open], P["cray"], P["ray_room"])
    for start, stop, room in zip(starts.tolist(), stops.tolist(), rooms, strict=True):
        if abs(stop - start) <= reach:
            bridges.append(Bridge(start, stop, max(least, room * abs(stop - start) ** 2)))
    return bridges, pen


def _stroke_ends(kinds: NDArray[np.uint8]) -> tuple[Ends, float]:
    """The hairpins of the ink's outline, and the mean width of the pen."""
    cv2 = load_opencv()
    outlines = cv2.findContours(kinds, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]
    if not outlines:
        return Ends(*np.zeros((2, 0), complex), np.zeros(0, bool)), 0.0
    sizes = np.array([len(outline) for outline in outlines])
    points = np.concatenate(outlines).astype(float).view(complex).reshape(-1)
    pen = min(2 * np.count_nonzero(kinds) / len(points), max(kinds.shape) / 50)
    firsts, lengths = np.repeat(np.cumsum(sizes) - sizes, sizes), np.repeat(sizes, sizes)

    def along(at: Indices, steps: Indices | int) -> Indices:
        return np.asarray(firsts[at] + (at - firsts[at] + steps) % lengths[at])

    every, is_free = np.arange(len(points)), np.ones(len(points), bool)
    found, headings = [], []
    # The long look gives the better heading, and the short one finds stubs.
    far, close = round(4 * pen + 4), round(1.5 * pen + 2)
    for steps, blunt in ((far, P["blunt"]), (close, P["blunt"]), (close + 2, P["corner"])):
        span = np.minimum(steps, lengths // 4 + 1)
        before, after = points[along(every, -span)], points[along(every, span)]
        out, chord = points - (before + after) / 2, after - before
        depth = np.abs(out)
        is_hairpin = (np.abs(chord) < blunt * depth) & (depth > span / 2)
        is_ink_inside = (out.conj() * chord).imag <= depth
        at = np.flatnonzero(is_hairpin & is_ink_inside & is_free & (lengths > 4))
        near = along(at[:, None], np.arange(-steps, steps + 1).clip(-span[at, None], span[at, None]))
        merit = np.zeros(len(points))
        merit[at] = depth[at] + 1e-9 * at
        is_peak = merit[at] == merit[near].max(axis=1)
        is_free[near[is_peak]] = False
        found.append(at[is_peak])
        headings.append(out[found[-1]] / depth[found[-1]])
    places = points[np.concatenate(found)]
    is_corner = np.arange(len(places)) >= len(places) - len(found[-1])
    return Ends(*(each[:_MOST_ENDS] for each in (places, np.concatenate(headings), is_corner))), pen


def _facing_pairs(ends: Ends, reaches: Floats) -> Indices:
    """(n, 2) ends that could be one stroke or one corner, the likeliest first."""
    away = ends.places - ends.places[:, None]
    lengths = np.abs(away)
    one, other = np.nonzero(np.triu(lengths <= np.minimum(reaches, reaches[:, None])) & (lengths > 0))
    towards = away[one, other] / lengths[one, other]
    cosines = (np.array([ends.headings[one], -ends.headings[other]]) * towards.conj()).real
    facing = cosines.sum(axis=0)
    order = np.argsort(lengths[one, other] / np.maximum(facing, 0.1) ** 3 * 2.0 ** ends.is_corner[[one, other]].sum(axis=0), kind="stable")
    order = order[(facing[order] > P["facing"]) & (cosines.min(axis=0)[order] > 0)]
    return list(zip(one[order], other[order], facing[order], strict=True))


def _path(bridge: Bridge) -> Floats:
    """Its pixels, which touch at least by their corners."""
    span = bridge.stop - bridge.start
    steps = int(max(abs(span.real), abs(span.imag), 1))
    return np.asarray(np.rint(bridge.start + span / steps * np.arange(steps + 1)))


def _with_bridges(kinds: NDArray[np.uint8], bridges: list[Bridge]) -> NDArray[np.uint8]:
    closed = kinds.copy()
    if bridges:
        points = np.concatenate([_path(bridge) for bridge in bridges])
        points = points[pick(kinds, points) == PAPER]
        closed[points.imag.astype(int), points.real.astype(int)] = _BRIDGE
    return closed


def _worth_keeping(
    kinds: NDArray[np.uint8], bridges: list[Bridge], session: Session
) -> tuple[list[Bridge], Indices]:
    """Drop the bridges that cut off too little, the worst first, so that what they cut off adds up.

    Also gives the flat indices of the specks of paper that are caught beside the others.
    """
    index = session.label(_with_bridges(kinds, bridges) == PAPER)
    if np.count_nonzero(index.areas > LARGEST_HOLE) >= MOST_REGIONS:
        return [], np.zeros(0, int)
    areas, merged = index.areas.copy(), np.arange(index.count + 1)
    sides, specks = [], []
    for bridge in bridges:
        path, span = _path(bridge), bridge.stop - bridge.start
        path = path[pick(kinds, path) == PAPER]
        across = 1j if abs(span.real) > abs(span.imag) else 1
        beside = pick(index.labels, np.array([path - across, path + across]))
        sides.append(np.unique(beside[beside > 0]))

    def shortfall(number: int) -> float:
        parts = np.unique(merged[sides[number]])
        return np.sort(areas[parts])[-2] / bridges[number].room if len(parts) > 1 else 0.0

    kept = []
    for number in sorted(range(len(bridges)), key=shortfall):
        parts = np.unique(merged[sides[number]])
        if shortfall(number) >= 1:
            kept.append(number)
        elif len(parts) > 1:
            areas[parts[0]] = areas[parts].sum()
            merged[np.isin(merged, parts)] = parts[0]
    kept = [number for number in kept if shortfall(number) >= 1]
    for number in kept:
        for label in sides[number][areas[merged[sides[number]]] < P["least"] * 2]:
            specks += [np.arange(x0, x1) + y * kinds.shape[1] for y, x0, x1 in index.runs_of(label)]
    return [bridges[number] for number in kept], np.concatenate([np.zeros(0, int), *specks])
