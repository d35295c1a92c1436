"""Closing, graphs and views on whole images, with NumPy, SciPy and OpenCV."""

import numpy as np
from scipy import ndimage

from gpukernels.paint.ink import MAIN, PAPER
from gpukernels.paint.motion import load_opencv
from gpukernels.paint.sheet import pick, sum_by


def spread(labels, allowed):
    padded, waiting = np.pad(labels, 1), np.pad(allowed & (labels == 0), 1)
    flat, is_waiting = padded.reshape(-1), waiting.reshape(-1)
    steps = np.array([-1, 1, -padded.shape[1], padded.shape[1]])
    front = np.flatnonzero(is_waiting)
    while len(front):
        nearest = flat[front + steps[:, None]].max(axis=0)
        reached = front[nearest > 0]
        flat[reached], is_waiting[reached] = nearest[nearest > 0], False
        beside = (reached + steps[:, None]).ravel()
        front = np.unique(beside[is_waiting[beside]])
    return padded[1:-1, 1:-1]


def largest(labels, least, most):
    sizes = np.bincount(labels.ravel())
    is_chosen = np.zeros(len(sizes), bool)
    is_chosen[1 + np.argsort(-sizes[1:], kind="stable")[:most]] = True
    return is_chosen & (sizes >= least)


def numbered(is_chosen, after=0):
    return np.where(is_chosen, after + np.cumsum(is_chosen), 0)


def cut_at_necks(areas, radii, least=1, most=1000):
    names = np.unique(areas[areas > 0])
    cores, parents = np.zeros(areas.shape, int), [0]
    for radius in sorted(radii, reverse=True):
        low, high = (
            f(areas, 2 * radius + 1) for f in (ndimage.minimum_filter, ndimage.maximum_filter)
        )
        found, _ = ndimage.label((low == high) & (areas > 0))
        found[np.isin(found, found[cores > 0])] = 0
        is_new = largest(found, least, max(0, most - len(names) - len(parents)))
        cores += numbered(is_new, len(parents) - 1)[found]
        parents += [areas[found == core][0] for core in np.flatnonzero(is_new)]
    is_cut = np.bincount(parents, minlength=areas.max() + 1) > 1
    is_whole = ~is_cut & np.isin(np.arange(len(is_cut)), names)
    labels = numbered(is_whole)[areas]
    seeds = numbered(is_cut[parents], is_whole.sum())[cores]
    for area in np.flatnonzero(is_cut):
        labels += spread(seeds * (areas == area), areas == area)
    return labels, [0, *np.flatnonzero(is_whole), *(area for area in parents if is_cut[area])]


def find_territories(kinds, gap, most=1000):
    areas, _ = ndimage.label(kinds == PAPER)
    seeds = numbered(largest(areas, 5, most))[areas]
    kinds[(areas > 0) & (seeds == 0)] = MAIN
    if gap:
        seeds, _ = cut_at_necks(seeds, {gap, 1}, (2 * gap + 1) ** 2, most)
    seeds = spread(seeds, kinds > MAIN)
    return np.maximum(spread(seeds, np.ones(kinds.shape, bool)) - 1, 0)


def as_points(flat, cols):
    return flat % cols + 1j * (flat // cols)


def seams(territories):
    flat, cols = territories.reshape(-1), territories.shape[1]
    across = np.flatnonzero(flat[1:] != flat[:-1])
    across = across[across % cols != cols - 1]
    down = np.flatnonzero(flat[cols:] != flat[:-cols])
    here, there = np.r_[across, down], np.r_[across + 1, down + cols]
    return np.r_[here, there], np.r_[there, here]


def paper_of(territories, kinds):
    return [(territories == n) & (kinds == PAPER) for n in range(territories.max() + 1)]


def points(territories, kinds):
    steps = np.arange(96)
    shares = (steps + (steps * 0.618 + 0.5) % 1) / 96
    pixels = map(np.flatnonzero, paper_of(territories, kinds))
    chosen = [each[(shares * len(each)).astype(int)] for each in pixels]
    return as_points(np.array(chosen), kinds.shape[1])


def graph(territories, kinds):
    (here, there), flat, pens = seams(territories), territories.ravel(), kinds.ravel()
    rows = np.column_stack([flat[here], flat[there], np.maximum(pens[here], pens[there])])
    rows, contact, lengths = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
    here, there = (as_points(side, kinds.shape[1]) for side in (here, there))
    boxes = ndimage.find_objects((territories + 1) * (kinds == PAPER))
    return (
        [paper.sum() for paper in paper_of(territories, kinds)],
        [(xs.start, ys.start, xs.stop, ys.stop) for ys, xs in boxes],
        points(territories, kinds).mean(axis=1),
        *rows.T,
        lengths,
        sum_by(contact, here, len(rows)) / lengths,
        sum_by(contact, there - here, len(rows)) / lengths,
    )


def view(territories, kinds, centre, side, pixels):
    """Distances in pixels, and the two pictures before they are cut to whole numbers."""
    cv2, corner, scale = load_opencv(), centre - side * (0.5 + 0.5j), pixels / side
    ys, xs = np.ogrid[:pixels, :pixels]
    paper = np.ones((pixels, pixels), np.uint8)
    lines = np.rint((as_points(np.flatnonzero(kinds), kinds.shape[1]) - corner) * scale)
    lines = lines[np.minimum(lines.real, lines.imag) >= 0]
    lines = lines[np.maximum(lines.real, lines.imag) < pixels]
    paper[lines.imag.astype(int), lines.real.astype(int)] = 0
    distances = np.minimum(cv2.distanceTransform(paper, cv2.DIST_L2, 5), pixels)
    areas = np.bincount(territories[kinds == PAPER])
    sizes = (np.log1p(areas * scale**2) / np.log(pixels**2 / 4)).clip(0, 1)
    sizes = sizes[pick(territories, corner + (xs + 1j * ys) / scale)]
    glow = np.exp(-distances / 6)
    return distances, 255 * glow, 255 * (0.7 * (1 - sizes) ** 0.5 + 0.3 * glow)


def fit(motion, territories, distances):
    here, origin, goal = seams(territories)[0], motion.origin, motion.goal
    seen = (as_points(here, territories.shape[1]) - origin.corner) * origin.scale
    landed = goal.corner + (seen + pick(motion.flow, seen)) / goal.scale
    missed = pick(distances, (landed - goal.corner) * goal.scale)
    owners, count = territories.ravel()[here], territories.max() + 1
    hits = np.bincount(owners, np.exp(-missed / 1.5), count)
    return hits / np.bincount(owners, minlength=count).clip(1)
