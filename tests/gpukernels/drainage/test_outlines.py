"""Outlines of labelled cells, against SciPy's components and a count of crossings."""

import numpy as np
import pytest
from matplotlib.path import Path
from scipy import ndimage

from gpukernels.drainage.outlines import block_edges, trace_outlines


def polygons_of(labels, cell_areas):
    n_cols = labels.shape[1]
    found = trace_outlines(block_edges(np.pad(labels, 1), 0, 0, n_cols), n_cols, cell_areas)
    rings = np.split(found.corners, found.bounds[1:-1])
    for numbers in np.split(np.arange(len(rings)), np.flatnonzero(found.is_shell)[1:]):
        yield found.labels[numbers[0]], [rings[n] for n in numbers], found.areas[numbers].sum()


@pytest.mark.parametrize("share", [0.3, 0.6, 0.8, 1])
def test_each_piece_is_one_polygon_whose_rings_do_not_touch_themselves(share):
    random = np.random.default_rng(0)
    labels = np.where(random.random((18, 23)) < share, 7, random.choice([0, 2], (18, 23)))
    cell_areas = random.uniform(1, 2, 18)
    centres = np.argwhere(np.ones_like(labels))[:, ::-1] + 0.5
    drawn = np.zeros_like(labels)
    for label, rings, area in polygons_of(labels, cell_areas):
        shell, *holes = (Path(r).contains_points(centres).reshape(labels.shape) for r in rings)
        assert not any((hole & ~shell).any() for hole in holes)
        inside = shell & ~np.any(holes, axis=0)
        pieces = ndimage.label(labels == label)[0]
        np.testing.assert_array_equal(inside, pieces == pieces[inside][0])
        assert area == pytest.approx(inside.sum(axis=1) @ cell_areas)
        for ring in rings:
            assert (ring[0] == ring[-1]).all()
            assert len(np.unique(ring, axis=0)) == len(ring) - 1
        drawn += label * inside
    np.testing.assert_array_equal(drawn, labels)


def test_neighbours_share_their_corners_and_long_sides_keep_some():
    labels = np.repeat([[1, 1], [2, 3]], 40, axis=1)
    (_, [ring], _), *_ = polygons_of(labels, np.ones(2))
    top, bottom = (sorted({x for x, y in ring.tolist() if y == row}) for row in (0, 1))
    assert (top, bottom) == ([0, 32, 64, 80], [0, 32, 40, 64, 80])
