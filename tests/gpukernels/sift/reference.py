"""SIFT's steps written plainly in float64, from the paper's formulas, to check the kernels by."""

from itertools import permutations

import numpy as np
from scipy import ndimage


def blurred(image, sigma):
    return ndimage.gaussian_filter(image, sigma, radius=int(np.ceil(8 * sigma + 1)) // 2)


def pyramid(image, upsample):
    """For each octave, its six levels."""
    image = image.astype(float)
    if upsample:
        places = np.mgrid[: 2 * image.shape[0], : 2 * image.shape[1]] / 2
        image = ndimage.map_coordinates(image, places, order=1, mode="nearest")
    image = blurred(image, np.sqrt(1.6**2 - (1.0 if upsample else 0.5) ** 2))
    octaves = []
    while min(image.shape) > 12:
        levels = [image]
        for k in range(5):
            levels.append(blurred(levels[-1], 1.6 * 2 ** (k / 3) * np.sqrt(2 ** (2 / 3) - 1)))
        octaves.append(np.array(levels))
        rows, cols = np.array(image.shape) // 2 * 2
        image = levels[3][:rows:2, :cols:2]
    return octaves


def settle(dog, cell):
    """The cell that the fit settles on, the peak's offset from it and its height; or None."""
    fits = []
    while not fits or (fits[-1][0] >= 0.5 and len(fits) < 5):
        offset, peak, is_corner = quadratic_fit(dog, cell)
        fits.append((abs(offset).max(), tuple(cell), tuple(offset), peak, is_corner))
        cell = cell + np.rint(offset).astype(int)
        if (cell < (1, 5, 5)).any() or (cell >= np.subtract(dog.shape, (1, 5, 5))).any():
            return None
    farthest, cell, offset, peak, is_corner = min(fits)
    return (cell, np.array(offset), peak) if farthest < 0.6 and peak >= 3.4 and is_corner else None


def quadratic_fit(dog, cell):
    def at(step):
        return dog[tuple(cell + step)]

    steps = np.eye(3, dtype=int)
    slope = np.array([at(a) - at(-a) for a in steps]) / 2
    hessian = np.diag([at(a) + at(-a) - 2 * at(0) for a in steps])
    for i, j in permutations(range(3), 2):
        a, b = steps[i], steps[j]
        hessian[i, j] = (at(a + b) + at(-a - b) - at(a - b) - at(b - a)) / 4
    offset, spatial = -np.linalg.solve(hessian, slope), hessian[1:, 1:]
    is_corner = np.trace(spatial) ** 2 < 12.1 * np.linalg.det(spatial)
    return offset, abs(at(0) + slope @ offset / 2), is_corner


def gradients(level):
    """Magnitude and direction; the rim has none."""
    down, across = (np.pad(g[1:-1, 1:-1], 1) for g in np.gradient(level))
    return np.hypot(across, down), np.arctan2(down, across)


def angles(level, cell, x, y, sigma):
    size, direction = gradients(level)
    rows, cols = np.indices(level.shape)
    near = np.maximum(abs(rows - cell[0]), abs(cols - cell[1])) <= round(4.5 * sigma)
    weight = near * size * np.exp(-((cols - x) ** 2 + (rows - y) ** 2) / (2 * (1.5 * sigma) ** 2))
    bins = np.rint(direction * 18 / np.pi).astype(int) % 36
    counts = ndimage.convolve1d(
        np.bincount(bins.ravel(), weight.ravel(), 36), [1, 4, 6, 4, 1], mode="wrap"
    )
    before, after = np.roll(counts, 1), np.roll(counts, -1)
    k = np.flatnonzero((counts >= 0.8 * counts.max()) & (counts > before) & (counts >= after))
    return (k + (before - after)[k] / (before - 2 * counts + after)[k] / 2) % 36 * np.pi / 18


def descriptor(level, x, y, sigma, angle, root_sift):
    size, direction = gradients(level)
    dy, dx = np.indices(level.shape) - np.array([y, x])[:, None, None]
    u = (dx * np.cos(angle) + dy * np.sin(angle)) / (3 * sigma)
    v = (dy * np.cos(angle) - dx * np.sin(angle)) / (3 * sigma)
    near = (abs(u) < 2.5) & (abs(v) < 2.5)
    u, v, size, bins = u[near], v[near], size[near], (angle - direction[near]) * 4 / np.pi
    rows, cols = (np.maximum(0, 1 - abs(w + 1.5 - np.c_[:4])) for w in (v, u))
    turns = np.maximum(0, 1 - abs((bins - np.c_[:8] + 4) % 8 - 4))
    values = np.einsum(
        "rn,cn,bn->rcb", rows, cols, turns * size * np.exp(-(u * u + v * v) / 8)
    ).ravel()
    values = np.minimum(values / np.linalg.norm(values), 0.2)
    values = np.sqrt(values / values.sum()) if root_sift else values / np.linalg.norm(values)
    return np.minimum(np.rint(512 * values), 255)


def keypoints(image, upsample, root_sift):
    """Columns by name, strongest first."""
    rows = []
    for number, levels in enumerate(pyramid(image, upsample)):
        dog, spacing = np.diff(levels, axis=0), 2.0 ** (number - upsample)
        high = (dog == ndimage.maximum_filter(dog, 3)) & (dog > 1.7)
        low = (dog == ndimage.minimum_filter(dog, 3)) & (dog < -1.7)
        starts = np.argwhere((high | low)[1:-1, 5:-5, 5:-5]) + np.array([1, 5, 5])
        settled = {found[0]: found for start in starts if (found := settle(dog, start))}
        for cell, offset, peak in settled.values():
            scale, y, x = cell + offset
            sigma, level = 1.6 * 2 ** (scale / 3), levels[cell[0]]
            for angle in angles(level, cell[1:], x, y, sigma):
                desc = descriptor(level, x, y, sigma, angle, root_sift)
                rows.append((x * spacing, y * spacing, sigma * spacing, angle, peak / 255, desc))
    rows.sort(key=lambda row: -row[4])
    names = ("x", "y", "scale", "angle", "response", "desc")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def assert_alike(found, expected):
    """The tolerances that docs/alignment.md states. Float32 and the order of sums explain them."""
    assert len(found["x"]) == len(expected["x"]) > 0
    for name, tolerance in {"x": 0.005, "y": 0.005, "scale": 0.005, "response": 1e-5}.items():
        np.testing.assert_allclose(found[name], expected[name], atol=tolerance, err_msg=name)
    # A gradient on the border of two bins may fall in either.
    assert abs((found["angle"] - expected["angle"] + np.pi) % (2 * np.pi) - np.pi).max() < 0.01
    assert abs(found["desc"].astype(int) - expected["desc"]).max() <= 2
