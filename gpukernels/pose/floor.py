"""Find the floor in frames of distances from an overhead camera."""

import numpy as np
from scipy import ndimage

from gpukernels.device.arrays import HostArray

_PLANE_POINTS = 20_000
_PLANE_ROUNDS = 12
# In mm: the least departure from the plane that is not floor, and that is an object.
_FLOOR_TOLERANCE, _OBJECT_HEIGHT = 1.0, 6.0
# Something that spans this share of the image is a wall, unless it is solid and clear of the edge.
_WALL_SPAN, _HOLLOW = 0.8, 0.3


def estimate_floor(distances: HostArray) -> HostArray:
    """The floor's distance at each pixel, from (n, rows, cols) frames with NaN where missing.

    It is a plane through the median frame, so that an animal that stays put does not sink into
    it. Walls, and objects that the animal moves away from, keep their own distance and so vanish.
    """
    ordered = np.sort(distances, axis=0)
    last = np.maximum(np.isfinite(ordered).sum(axis=0) - 1, 0)
    median, far = np.take_along_axis(ordered, np.array([last // 2, last - last // 8]), axis=0)
    plane = _fit_plane(median)
    # Where the floor showed even now and then, what stood on it was no fixture.
    fixed = np.maximum(plane - far, median - plane) > _OBJECT_HEIGHT
    labels, count = ndimage.label(ndimage.binary_dilation(fixed))
    visits, n_moving = np.zeros(count + 1), 0
    for frame in distances:
        moving = ndimage.binary_opening(far - frame > _OBJECT_HEIGHT, np.ones((3, 3)))
        n_moving += bool(moving.any())
        visits[np.unique(labels[ndimage.binary_dilation(moving)])] += 1
    scenery = (2 * visits < n_moving) & (2 * n_moving > len(distances))
    for label, box in enumerate(ndimage.find_objects(labels), start=1):
        scenery[label] |= _is_wall(labels[box] == label, box, labels.shape)
    scenery[0] = False
    return np.where(scenery[labels] & fixed, median, plane).astype(np.float32)


def _is_wall(shape: HostArray, box: tuple[slice, ...], image: tuple[int, ...]) -> bool:
    long = np.max(np.divide(shape.shape, image)) >= _WALL_SPAN
    touches = any(
        span.start == 0 or span.stop == side for span, side in zip(box, image, strict=True)
    )
    return bool(long and (touches or shape.mean() < _HOLLOW))


def _fit_plane(image: HostArray) -> HostArray:
    """Least squares on the points near the plane, starting level at the commonest distance."""
    rows, cols = (at[:: 1 + at.size // _PLANE_POINTS] for at in np.nonzero(np.isfinite(image)))
    values = image[rows, cols].astype(np.float64)
    design = np.column_stack([np.ones(len(values)), rows, cols])
    ordered, quarter = np.sort(values), len(values) // 4
    start = np.argmin(ordered[quarter:] - ordered[: len(values) - quarter])
    near = (values >= ordered[start]) & (values <= ordered[start + quarter])
    for _ in range(_PLANE_ROUNDS):
        level, down, across = np.linalg.lstsq(design[near], values[near])[0]
        distance = np.abs(values - design @ (level, down, across))
        near = distance <= max(5 * np.median(distance[near]), _FLOOR_TOLERANCE)
    row, col = np.arange(image.shape[0])[:, None], np.arange(image.shape[1])
    # Rounded, so that another machine's last bits do not make a resumed run start again.
    return np.asarray(np.rint(256 * (level + down * row + across * col)) / 256)
