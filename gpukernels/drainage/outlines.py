"""The outlines of labelled cells, as valid polygons.

An *edge* is a side of a cell with another label beyond it. It runs clockwise round its cell, if
rows run down the page. Blocks give their edges separately, and any labels can then be traced from
theirs alone, so no step needs the whole raster.
"""

from typing import NamedTuple

import numpy as np

from gpukernels.device.arrays import HostArray

#: Corners are counted along rows of one more than the raster's columns.
EDGE = np.dtype([("label", "i4"), ("beyond", "i4"), ("corner", "i8"), ("heading", "i1")])

_EAST, _SOUTH, _WEST, _NORTH = range(4)
# By heading, in rows and columns: the edge's step, and its start from the cell's first corner.
_STEPS = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])
_STARTS = np.array([(0, 0), (0, 1), (1, 1), (1, 0)])
# A straight side bends when it is reprojected, so it keeps a corner at each multiple of this.
_LONGEST_SIDE = 32


class Outlines(NamedTuple):
    """Closed rings, by rising label. Each shell is followed by its holes.

    Attributes
    ----------
    corners
        ``(n, 2)`` columns and rows, where the raster starts at 0, 0.
    bounds
        Ring ``i`` is ``corners[bounds[i] : bounds[i + 1]]``.
    labels, is_shell, areas
        For each ring. The area of a hole is negative.
    """

    corners: HostArray
    bounds: HostArray
    labels: HostArray
    is_shell: HostArray
    areas: HostArray


def block_edges(labels: HostArray, top: int, left: int, n_cols: int) -> HostArray:
    """The edges that lie above or to the left of the cells of ``labels[1:, 1:]``.

    Those start at `top` and `left` in a raster of `n_cols`, which is taken to have label 0 all
    round; the last blocks include that. Label 0 has no edges.
    """
    ours, found = labels[1:, 1:], []
    sides = (labels[:-1, 1:], (1, 0), _EAST, _WEST), (labels[1:, :-1], (0, 1), _NORTH, _SOUTH)
    for before, back, our_heading, their_heading in sides:
        rows, cols = np.divmod(np.flatnonzero(ours != before), ours.shape[1])
        here, there = ours[rows, cols], before[rows, cols]
        for label, beyond, heading, (down, along) in (
            (here, there, our_heading, _STARTS[our_heading]),
            (there, here, their_heading, _STARTS[their_heading] - back),
        ):
            edges = np.empty(len(label), EDGE)
            edges["label"], edges["beyond"], edges["heading"] = label, beyond, heading
            edges["corner"] = (rows + top + down) * (n_cols + 1) + cols + left + along
            found.append(edges[label != 0])
    return np.concatenate(found)


def trace_outlines(edges: HostArray, n_cols: int, cell_areas: HostArray) -> Outlines:
    """Join all the edges of some labels into rings. `cell_areas` are for each row.

    Cells that meet only at a corner are separate polygons, and no ring touches itself, as the
    OGC's simple features require. Neighbours have the same corners along their shared border.
    """
    labels, ranks = np.unique(edges["label"], return_inverse=True)
    starts = ranks * ((len(cell_areas) + 1) * (n_cols + 1)) + edges["corner"]
    order = np.argsort(starts * 4 + edges["heading"])
    edges, starts, ranks = edges[order], starts[order], ranks[order]
    headings, (rows, cols) = edges["heading"], np.divmod(edges["corner"], n_cols + 1)
    following, rings = _rings(starts, headings, n_cols)

    # Along each row of cells, a label is entered and left in turn, by rings of one polygon.
    upright = np.flatnonzero(headings % 2)
    crossed = rows[upright] - (headings[upright] == _NORTH)
    in_turn = rings[upright[np.lexsort((cols[upright], crossed, ranks[upright]))]]
    polygons = _components(in_turn[::2], in_turn[1::2], rings.max() + 1)
    strips = cols[upright] * _STEPS[headings[upright], 0] * cell_areas[crossed]
    areas = np.bincount(rings[upright], strips)

    # A polygon's first edge is on its shell.
    firsts = np.unique(rings, return_index=True)[1]
    shells = np.full(polygons.max() + 1, len(edges))
    np.minimum.at(shells, polygons, firsts)
    by_polygon = np.lexsort((firsts, shells[polygons]))
    firsts, is_shell = firsts[by_polygon], (firsts == shells[polygons])[by_polygon]

    is_kept = np.where(headings % 2, rows, cols) % _LONGEST_SIDE == 0
    for turn in (headings, edges["beyond"]):
        is_kept[following] |= turn[following] != turn
    path = _in_order(following, firsts)
    path = path[is_kept[path]]
    bounds = np.append(0, np.cumsum(np.bincount(rings[path])[by_polygon]))
    path = np.insert(path, bounds[1:], firsts)
    corners = np.column_stack([cols[path], rows[path]])
    bounds += np.arange(len(bounds))
    return Outlines(corners, bounds, labels[ranks[firsts]], is_shell, areas[by_polygon])


def _rings(starts: HostArray, headings: HostArray, n_cols: int) -> tuple[HostArray, HostArray]:
    """For each edge, the next one and the number of their ring."""
    every = np.arange(len(starts))
    ends = starts + (_STEPS @ (n_cols + 1, 1))[headings]
    first, last = np.searchsorted(starts, ends), np.searchsorted(starts, ends, "right") - 1
    # Two edges leave a corner where cells meet diagonally. Turning right stays with the same cell.
    right = np.where(headings[first] == (headings + 1) % 4, first, last)
    left = first + last - right
    rings = _components(every, right, len(every))
    following = np.where(
        rings[left] == rings[right], left, right
    )  # where a ring would touch itself
    return following, _components(every, following, len(every))


def _in_order(following: HostArray, firsts: HostArray) -> HostArray:
    """All edges, ring by ring, each from its first."""
    from scipy.sparse import csgraph, csr_array

    n = len(following)
    goes_to = np.arange(n)
    goes_to[firsts] = np.roll(firsts, -1)  # Instead of closing, a ring leads into the next.
    graph = csr_array((np.ones(n), (np.arange(n), goes_to[following])), (n, n))
    path: HostArray = csgraph.breadth_first_order(graph, firsts[0], return_predecessors=False)
    return path


def _components(these: HostArray, those: HostArray, n: int) -> HostArray:
    from scipy.sparse import csgraph, csr_array

    graph = csr_array((np.ones(len(these)), (these, those)), (n, n))
    numbers: HostArray = csgraph.connected_components(graph, directed=False)[1]
    return numbers
