"""Independent answers: SciPy, and loops over pixels."""

from collections import Counter
from fractions import Fraction
from itertools import product

import numpy as np
from scipy import ndimage

from gpukernels.device.arrays import to_host


def assert_matches_scipy(index, mask):
    labels, count = ndimage.label(mask)
    boxes = [(x.start, y.start, x.stop, y.stop) for y, x in ndimage.find_objects(labels)]
    assert index.count == count
    assert index.labels.dtype == np.int32
    np.testing.assert_array_equal(to_host(index.labels), labels)
    np.testing.assert_array_equal(to_host(index.areas), np.bincount(labels.ravel()))
    np.testing.assert_array_equal(to_host(index.boxes), [(0, 0, 0, 0), *boxes])
    runs = to_host(index.runs)
    np.testing.assert_array_equal(runs, runs_of(mask))
    np.testing.assert_array_equal(to_host(index.run_labels), labels[runs[:, 0], runs[:, 1]])


def runs_of(mask):
    edges = np.diff(np.asarray(mask, bool).astype(int), prepend=0, append=0, axis=1)
    return np.column_stack([np.argwhere(edges == 1), np.argwhere(edges == -1)[:, 1]])


def sample_by_pixel(values, labels, flags, request):
    dy, dx = request.shift
    shifted = [(y + dy, x + dx) for y, x0, x1 in request.runs for x in range(x0, x1)]
    inside = [(y, x) for y, x in shifted if 0 <= y < len(values) and 0 <= x < values.shape[1]]
    usable = [
        pixel
        for pixel in inside
        if not flags[pixel] & request.ignore and flags[pixel] & request.require == request.require
    ]
    if not usable:
        return (len(inside), 0, None, 0, 0, False, False, 0, 0)
    ballot = labels if request.by_label else values
    votes = Counter(int(ballot[pixel]) for pixel in usable)
    winner = min(votes, key=lambda choice: (-votes[choice], choice))
    matched = [pixel for pixel in usable if ballot[pixel] == winner]
    area = np.isin(labels, [labels[pixel] for pixel in matched]).sum()
    undecided = [any(flags[pixel] & 4 for pixel in pixels) for pixels in (matched, usable)]
    middle = matched[len(matched) // 2]
    return (len(inside), len(usable), winner, len(matched), area, *undecided, *middle)


def shift_by_trial(lines, guide_lines, box, margin, reach):
    beside = ndimage.binary_dilation(guide_lines, np.ones((3, 3)))
    fifths = np.pad(4 * beside + guide_lines, reach)
    ys, xs = np.nonzero(lines)
    x0, y0, x1, y1 = box
    near = (x0 - margin <= xs) & (xs < x1 + margin) & (y0 - margin <= ys) & (ys < y1 + margin)
    trials = []
    for dy, dx in product(range(-reach, reach + 1), repeat=2):
        earned = fifths[ys[near] + dy + reach, xs[near] + dx + reach].sum()
        mean, distance = Fraction(int(earned), 5 * max(1, int(near.sum()))), abs(dy) + abs(dx)
        trials.append((Fraction(3, 1000) * distance - mean, distance, dy, dx, float(mean)))
    return min(trials)[2:]
