"""What the SIFT benchmarks share: a scene, and what counts as the same answer."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

_PIXELS_PER_LEAF = 12
_SMALLEST_LEAF, _LARGEST_LEAF = 2.5, 150


def dead_leaves(rows: int, cols: int, seed: int = 0) -> NDArray[np.uint8]:
    """Overlapping discs of all sizes, whose edges and spectrum resemble a photograph's."""
    random = np.random.default_rng(seed)
    count = rows * cols // _PIXELS_PER_LEAF
    radii = random.uniform(_LARGEST_LEAF**-2, _SMALLEST_LEAF**-2, count) ** -0.5
    leaves = random.random((count, 3)) * (rows, cols, 200)
    image = np.full((rows, cols), 100.0)
    for radius, (y, x, level) in zip(radii, leaves, strict=True):
        top, left = max(int(y - radius), 0), max(int(x - radius), 0)
        patch = image[top : int(y + radius) + 1, left : int(x + radius) + 1]
        down, across = np.arange(len(patch)) + top - y, np.arange(patch.shape[1]) + left - x
        patch[down[:, None] ** 2 + across**2 < radius**2] = level
    image = ndimage.gaussian_filter(image, 0.8) + random.normal(28, 2, image.shape)
    return np.rint(image).astype(np.uint8)


def places(points: NDArray[np.void]) -> NDArray[np.float64]:
    """The x and y of keypoints."""
    return np.column_stack([points["x"], points["y"]]).astype(float)


def mostly_found(ours: NDArray[np.float64], theirs: NDArray[np.float64]) -> bool:
    """Whether 90% of `theirs` lie within 0.05 pixels of one of `ours`.

    OpenCV mirrors the borders differently, which moves the keypoints near them.
    """
    return bool(np.mean(KDTree(ours).query(theirs)[0] < 0.05) >= 0.9)
