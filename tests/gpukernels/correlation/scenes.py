"""Frames with known motion. Nothing here uses the code under test."""

import numpy as np
from scipy import ndimage

from tests.gpukernels.sift.scenes import corner_error, motion


def texture(shape, sigma=2.0, seed=0):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma)
    return noise / noise.std()


def seen(scene, matrices, shape):
    """The middle of `scene` after each of any matrices has moved it, by cubic splines."""
    y, x = np.indices(shape)
    top, left = (np.array(scene.shape) - shape) // 2
    frames = []
    for matrix in matrices:
        u, v, w = np.tensordot(np.linalg.inv(matrix), [x, y, np.ones(shape)], 1)
        frames.append(ndimage.map_coordinates(scene, [v / w + top, u / w + left], mode="mirror"))
    return np.array(frames)


def jitter(shape, count, pixels=5, degrees=2):
    """Random motions, the first of them none."""
    draws = np.random.default_rng(count).uniform(-1, 1, (count, 3)) * [degrees, pixels, pixels]
    draws[0] = 0
    return np.array([motion(shape, turn, shift) for turn, *shift in draws])


def steady_drift(shape, count, step):
    return np.array([motion(shape, shift=np.multiply(step, k)) for k in range(count)])


def photons(expected, seed=0):
    return np.random.default_rng(seed).poisson(np.clip(expected, 0, None)).astype(np.uint16)


def errors(found, truth, shape):
    return np.array([corner_error(*pair, shape) for pair in zip(found, truth, strict=True)])
