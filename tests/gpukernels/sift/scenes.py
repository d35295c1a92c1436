"""Images with known motion. Nothing here uses the code under test."""

from functools import cache

import numpy as np
from scipy import ndimage


@cache
def photograph(name="camera"):
    import skimage.data  # here, since a GPU host may lack it

    image = getattr(skimage.data, name)().astype(float)
    return image @ [0.299, 0.587, 0.114] if image.ndim == 3 else image


@cache
def portrait():
    """The photograph that matplotlib ships, for CUDA tests: every GPU host has that one."""
    from matplotlib.cbook import get_sample_data
    from matplotlib.image import imread

    with get_sample_data("grace_hopper.jpg") as file:
        return imread(file) @ [0.299, 0.587, 0.114]


def texture(shape, seed=0, sigma=2.0):
    """Smooth noise as uint8, dense in keypoints."""
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma)
    return np.clip(128 + 45 * noise / noise.std(), 0, 255).astype(np.uint8)


def motion(shape, degrees=0.0, shift=(0.0, 0.0), scale=1.0):
    """A turn about the centre, then a shift."""
    c, s = scale * np.cos(np.radians(degrees)), scale * np.sin(np.radians(degrees))
    matrix, centre = np.array([[c, -s, 0], [s, c, 0], [0, 0, 1]]), (np.array(shape[::-1]) - 1) / 2
    matrix[:2, 2] = centre - matrix[:2, :2] @ centre + shift
    return matrix


def moved(scene, matrix, shape):
    """The middle of `scene` after `matrix` has moved it, by cubic splines."""
    back = np.linalg.inv(matrix)
    offset = back[1::-1, 2] + (np.array(scene.shape) - shape) // 2
    return ndimage.affine_transform(scene, back[1::-1, 1::-1], offset, shape, mode="mirror")


def with_hot_pixels(image, count=30):
    """As uint16, with hot pixels that stay where they are on the sensor."""
    frame = np.clip(np.rint(image), 0, 65535).astype(np.uint16)
    frame.flat[np.random.default_rng(99).choice(frame.size, count, replace=False)] = 65535
    return frame


def beads(matrix, shape, count, sigma, random, noise=5.0):
    """Identical Gaussian beads on a dark ground, drawn where `matrix` puts them."""
    centres = np.random.default_rng(count).uniform(0.15, 0.85, (count, 2)) * shape[::-1]
    x, y = (centres @ matrix[:2, :2].T + matrix[:2, 2]).T
    down, across = (
        np.exp(-0.5 * ((np.arange(size) - at[:, None]) / sigma) ** 2)
        for size, at in zip(shape, (y, x), strict=True)
    )
    return 100 + 3000 * down.T @ across + random.normal(0, noise, shape)


def waves(matrix, shape):
    """A smooth scene that can be evaluated anywhere, as `matrix` has moved it."""
    y, x = np.indices(shape)
    places = np.tensordot(np.linalg.inv(matrix)[:2], [x, y, np.ones(shape)], 1)
    frequencies = np.random.default_rng(0).uniform(-0.6, 0.6, (12, 2))
    return 3000 + 100 * np.sin(np.tensordot(frequencies, places, 1)).sum(axis=0)


def corner_error(found, truth, shape):
    """The mean distance between where two matrices put the corners."""
    corners = np.array([(x, y, 1) for x in (0, shape[1] - 1) for y in (0, shape[0] - 1)]).T
    ours, theirs = found @ corners, truth @ corners
    return np.hypot(*(ours[:2] / ours[2] - theirs[:2] / theirs[2])).mean()
