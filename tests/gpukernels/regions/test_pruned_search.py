"""The CPU skips shifts that cannot win. It must find what a correlation over all of them does."""

import numpy as np
import pytest
from scipy import ndimage, signal

from gpukernels.paint import cartoon
from gpukernels.regions import find_shifts


def by_correlation(lines, guide_lines, box, reach):
    x0, y0, x1, y1 = box
    fifths = np.pad(4.0 * ndimage.maximum_filter(guide_lines, 3) + guide_lines, reach)
    window, near = lines[y0:y1, x0:x1], fifths[y0 : y1 + 2 * reach, x0 : x1 + 2 * reach]
    totals = np.rint(signal.correlate(near, 1.0 * window, "valid", "fft")).ravel()
    shifts = np.indices((2 * reach + 1,) * 2).reshape(2, -1) - reach
    distances, n = np.abs(shifts).sum(axis=0), window.sum()
    best = np.lexsort((distances, 3 * n * distances - 200 * totals))[0]
    return *shifts[:, best], totals[best] / (5 * max(n, 1))


@pytest.mark.parametrize("reach", [0, 1, 16, 48, 70, 127])
@pytest.mark.parametrize("kind", ["drawings", "far apart", "noise", "solid"])
def test_no_better_shift_is_skipped(kind, reach):
    rng = np.random.default_rng(reach)
    lines, guide_lines = cartoon(2, (150, 170))[0][..., 3] > 0
    if kind == "far apart":
        guide_lines = np.roll(lines, (reach // 3, -reach), (0, 1))
    elif kind == "noise":
        lines, guide_lines = rng.random((2, 150, 170)) < 0.02
    elif kind == "solid":
        lines[40:90] = guide_lines[70:120] = True
    corners = rng.integers(0, 110, (8, 2))
    boxes = [(0, 0, 170, 150), *np.c_[corners, corners + rng.integers(1, 40, (8, 2))]]
    found = find_shifts(lines, guide_lines, boxes, margin=0, reach=reach, device="cpu")
    expected = [by_correlation(lines, guide_lines, box, reach) for box in boxes]
    np.testing.assert_array_equal(np.column_stack(found), expected)
