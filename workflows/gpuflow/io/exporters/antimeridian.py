"""Lines and polygons in longitude and latitude, cut at 180 degrees as RFC 7946 asks.

GDAL's own cut leaves invalid polygons near a pole, and does nothing to a DEM in WGS 84.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Points: TypeAlias = NDArray[np.float64]

_ROUND_THE_POLES = {180: [(180, 90), (-180, 90)], 360: [(-180, -90), (180, -90)]}


def crosses(line: Points) -> bool:
    """Whether the longitude jumps from one side of the map to the other."""
    return bool((np.abs(line[1:, 0] - line[:-1, 0]) > 180).any())


def cut_line(points: Points) -> list[Points]:
    """The parts between its crossings."""
    parts = np.split(points, np.flatnonzero(np.abs(np.diff(points[:, 0])) > 180) + 1)
    for i in range(len(parts) - 1):
        before, after = parts[i][-1], parts[i + 1][0]
        gaps = 180 - np.abs([before[0], after[0]])
        latitude = before[1] + (after[1] - before[1]) * gaps[0] / (gaps.sum() or 1)
        parts[i] = np.vstack([parts[i], (np.copysign(180, before[0]), latitude)])
        parts[i + 1] = np.vstack([(np.copysign(180, after[0]), latitude), parts[i + 1]])
    return parts


def cut_polygon(rings: Sequence[Points], precision: float) -> list[list[Points]]:
    """The parts of a shell and its holes. A corner may move by a few times `precision`."""
    rings = [_on_one_side(ring, 180) for ring in rings]
    if not crosses(rings[0]):
        return [rings]
    rings = [_on_one_side(_blunted(ring, precision), 180 - precision) for ring in rings]
    arcs, holes = [], []
    for number, ring in enumerate(rings):
        if crosses(ring):
            is_right = _is_anticlockwise(ring) == (number == 0)
            first, *others, last = cut_line(ring if is_right else ring[::-1])
            arcs += [np.vstack([last, first[1:]]), *others]
        else:
            holes.append(ring)
    return [
        [shell, *(hole for hole in holes if _holds(shell, hole[:2].mean(axis=0)))]
        for shell in _closed(arcs)
    ]


def _on_one_side(ring: Points, longitude: float) -> Points:
    """Corners on the antimeridian go to `longitude`, on the side that the ring came from."""
    ring, is_on = ring.copy(), np.abs(ring[:, 0]) == 180
    off = np.flatnonzero(~is_on)
    before = off[np.searchsorted(off, np.flatnonzero(is_on)) - 1]
    ring[is_on, 0] = np.copysign(longitude, ring[before, 0])
    return ring


def _blunted(ring: Points, precision: float) -> Points:
    """With its outward corners drawn in. Rings that touched would cut into invalid ones."""
    sides = np.diff(np.unwrap(ring[:, 0], period=360)) + 1j * np.diff(ring[:, 1])
    after = np.exp(1j * np.angle(sides))
    before = np.roll(after, 1)
    is_outward = (after / before).imag * (1 if _is_anticlockwise(ring) else -1) > 0.1
    moves = np.rint(4 * (after - before) * is_outward) * precision
    corners = ring[:-1] + np.column_stack([moves.real, moves.imag])
    is_beyond = np.abs(corners[:, 0]) > 180
    corners[is_beyond, 0] -= np.copysign(360, corners[is_beyond, 0])
    return np.vstack([corners, corners[0]])


def _is_anticlockwise(ring: Points) -> bool:
    steps, latitudes = np.diff(np.unwrap(ring[:, 0], period=360)), ring[:, 1]
    base = np.copysign(90, latitudes[0]) if abs(steps.sum()) > 180 else latitudes[0]
    return bool(steps @ (latitudes[1:] + latitudes[:-1] - 2 * base) < 0)


def _closed(arcs: Sequence[Points]) -> list[Points]:
    """Each arc has the inside on its left, so it goes on anticlockwise along the map's edge."""
    starts = np.array([_along_the_edge(arc[0]) for arc in arcs])
    shells, unused = [], set(range(len(arcs)))
    while unused:
        at, pieces = min(unused), []
        while at in unused:
            unused.remove(at)
            pieces.append(arcs[at])
            end = _along_the_edge(arcs[at][-1])
            gaps = (starts - end) % 360
            at = int(gaps.argmin())
            for place, corners in _ROUND_THE_POLES.items():
                if end < place < end + gaps[at]:
                    pieces.append(np.array(corners, float))
        shells.append(np.vstack([*pieces, pieces[0][0]]))
    return shells


def _along_the_edge(point: Points) -> float:
    """Degrees from the south-east corner, up the east side and down the west."""
    return float(90 + point[1] if point[0] > 0 else 270 - point[1])


def _holds(ring: Points, point: Points) -> bool:
    (x0, y0), (x1, y1) = (ring[:-1] - point).T, (ring[1:] - point).T
    is_passed = ((y0 > 0) != (y1 > 0)) & ((x0 * y1 > x1 * y0) == (y1 > y0))
    return bool(is_passed.sum() % 2)
