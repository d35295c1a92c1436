"""Independent answers in plain float64, and the terrain that the tests share."""

import heapq

import numpy as np
from scipy import ndimage

AROUND = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]

ROW, COL = np.mgrid[:201, :201].astype(float)
X, Y = COL - 100, ROW - 100
R = np.hypot(X, Y)
PLANE, CONE, SADDLE = -0.1 * COL, -0.1 * R, (Y**2 - X**2) / 1000


def hills(shape=(23, 31), seed=0, holes=False):
    """Rough ground with pits, on a slope."""
    rng = np.random.default_rng(seed)
    z = 30 * ndimage.gaussian_filter(rng.normal(size=shape), 2) + 0.2 * rng.normal(size=shape)
    z += 0.3 * np.arange(shape[0])[:, None]
    if holes:
        z[rng.random(shape) < 0.02] = np.nan
        z[8:11, 12:16] = np.nan
    return z.astype(np.float32)


def flood(dem):
    """The textbook priority flood."""
    z = np.pad(dem.astype(np.float32), 1, constant_values=np.nan)
    seen = np.isnan(z)
    rim = ndimage.binary_dilation(seen, np.ones((3, 3))) & ~seen
    heap = sorted((z[i, j], i, j) for i, j in np.argwhere(rim))
    seen |= rim
    while heap:
        level, row, col = heapq.heappop(heap)
        for i, j in ((row + i, col + j) for i, j in AROUND):
            if not seen[i, j]:
                seen[i, j], z[i, j] = True, max(z[i, j], level)
                heapq.heappush(heap, (z[i, j], i, j))
    return z[1:-1, 1:-1]


def unit_field(z, dx=1.0, dy=1.0):
    """For a DEM without holes."""
    along, across = np.gradient(z.astype(float), dy, dx)
    field = -np.stack([across / dx, along / dy], axis=2)
    norm = np.linalg.norm(field, axis=2, keepdims=True)
    return np.divide(field, norm, out=np.zeros_like(field), where=norm > 0)


def follow(z, seed):
    """The points of a downslope line by Heun's method alone, with a step of 0.5, to the edge."""
    field = np.pad(unit_field(z), ((2, 2), (2, 2), (0, 0)), mode="edge")
    far = np.array(z.shape[::-1]) - 0.5
    points = [np.array(seed, float)]

    def direction(point):
        (col, row), (a, b) = np.floor(point).astype(int) + 2, point % 1
        mixed = np.einsum("i,j,ijk->k", [1 - b, b], [1 - a, a], field[row : row + 2, col : col + 2])
        return mixed / np.hypot(*mixed)

    while True:
        first = direction(points[-1])
        move = (first + direction(points[-1] + first / 2)) / 4
        room = np.where(move > 0, far - points[-1], points[-1] + 0.5)
        share = min(r / abs(m) for r, m in zip(room, move, strict=True) if m)
        points.append(points[-1] + move * min(share, 1))
        if share <= 1:
            return np.array(points)


def turned(shape, degrees, origin=(0, 0)):
    """Each cell's distance along and across an axis through the column and row `origin`."""
    row, col = np.indices(shape) - np.reshape(origin[::-1], (2, 1, 1))
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return col * cos + row * sin, row * cos - col * sin


def length_of(points, dx=1.0, dy=1.0):
    return np.hypot(*(np.diff(points, axis=0) * (dx, dy)).T).sum()


def assert_same(first, second):
    """Bit for bit."""
    for name in ("length", "steps", "end", "status", "sca", "mean_length"):
        np.testing.assert_array_equal(
            getattr(first, name), getattr(second, name), name, strict=True
        )
    for name in ("seed", "start", "offsets", "deltas"):
        np.testing.assert_array_equal(getattr(first.paths, name), getattr(second.paths, name), name)
