"""What an overhead camera sees when no animal is there. Images hold mm, and NaN where unknown."""

import numpy as np
from scipy import ndimage
from scipy.spatial import ConvexHull

from gpukernels.device.arrays import HostArray

# In mm. A level this much lower than the median is the true background, and samples this near to
# a level show the same surface.
_LOWER, _SAME_SURFACE = 8.0, 5.0
# Smoothed over so many mm, a floor rises by less than the first slope. Bedding may reach the
# second, or a multiple of its gentler slopes.
_SMOOTHING, _FLAT_SLOPES, _ROUGHNESS = 4.0, (0.5, 1.0), 3.0
# A floor that fills this share of a circle or a rectangle is one.
_REGULAR = 0.93
_CLIFF = 20.0  # mm from one pixel to the next
_ROWS_AT_ONCE = 32


def lowest_surface(elevations: HostArray) -> HostArray:
    """For each pixel of (n, rows, cols) frames, the lowest surface that shows in a tenth of them.

    It is unknown where under a quarter of the frames have a value.
    """
    surface = np.empty(elevations.shape[1:], np.float32)
    for top in range(0, len(surface), _ROWS_AT_ONCE):
        rows = slice(top, top + _ROWS_AT_ONCE)
        ordered = np.sort(np.moveaxis(elevations[:, rows], 0, -1))
        n_valid = np.isfinite(ordered).sum(axis=-1, keepdims=True)
        last = np.maximum(n_valid - 1, 0)
        median, low = (np.take_along_axis(ordered, last // k, axis=-1) for k in (2, 10))
        level = np.where(median - low > _LOWER, low, median)
        for _ in range(2):
            near = np.abs(ordered - level) <= _SAME_SURFACE
            total = np.sum(ordered, axis=-1, dtype=np.float64, where=near, keepdims=True)
            level = (total / np.maximum(near.sum(axis=-1, keepdims=True), 1)).astype(np.float32)
        surface[rows] = np.where(4 * n_valid >= len(elevations), level, np.nan)[..., 0]
    return surface


def with_cliffs_widened(surface: HostArray) -> HostArray:
    """Pixels beside a cliff get its top, since from frame to frame they read any height between."""
    highest = ndimage.maximum_filter(np.nan_to_num(surface, nan=-np.inf), 3)
    return np.where(highest - surface > _CLIFF, highest, surface)


def smoothing_pixels(pixel_size: float) -> float:
    """The standard deviation of the blur under which a floor is flat."""
    return float(np.clip(_SMOOTHING / pixel_size, 1, 8))


def flat_pixels(surface: HostArray, pixel_size: float) -> HostArray:
    """Where the surface is smooth and lies as most of it does, so that the camera may tilt."""
    known = np.isfinite(surface)
    sigma = smoothing_pixels(pixel_size)
    weight = ndimage.gaussian_filter(known.astype(np.float32), sigma)
    covered: HostArray = weight > 0.5
    if not covered.any() or min(surface.shape) < 2:
        return covered
    smooth = ndimage.gaussian_filter(np.where(known, surface, 0), sigma) / np.maximum(weight, 1e-6)
    slopes = [slope - np.median(slope[covered]) for slope in np.gradient(smooth, pixel_size)]
    steepness = np.hypot(*slopes)
    middle = tuple(slice(side // 4, side - side // 4) for side in surface.shape)
    usual = np.quantile(steepness[middle][covered[middle]], 0.3) if covered[middle].any() else 0
    return np.asarray(covered & (steepness < np.clip(_ROUGHNESS * usual, *_FLAT_SLOPES)))


def continued(surface: HostArray, floor: HostArray) -> HostArray:
    """The surface on `floor`, lightly smoothed, and carried on under everything else."""
    known = floor & np.isfinite(surface)
    rows, cols = np.nonzero(known)
    step = 1 + len(rows) // 20_000
    design = np.column_stack([np.ones(len(rows)), rows, cols])[::step]
    level, down, across = np.linalg.lstsq(design, surface[known][::step].astype(np.float64))[0]
    row, col = np.ogrid[: surface.shape[0], : surface.shape[1]]
    plane = level + down * row + across * col
    residual, weight = np.where(known, surface - plane, 0), known.astype(np.float64)
    filled, due, size = np.zeros(surface.shape), np.ones(surface.shape, bool), 3
    while due.any() and size < max(surface.shape):
        share = ndimage.uniform_filter(weight, size, mode="constant")
        now = due & (share > 0.2)
        filled[now] = ndimage.uniform_filter(residual, size, mode="constant")[now] / share[now]
        due, size = due & ~now, 2 * size + 1
    return steadied(plane + filled)


def steadied(values: HostArray) -> HostArray:
    """Rounded, so that another machine's last bits do not make a resumed run start again."""
    return np.asarray(np.rint(64 * values) / 64, np.float32)


def convex_hull(mask: HostArray, *, completed: bool = False) -> HostArray:
    """The pixels in the hull of `mask`.

    One that is nearly a circle or a rectangle can be `completed`, since an animal at the wall
    hides an arc or a corner of the floor.
    """
    rows = np.flatnonzero(mask.any(axis=1))
    ends = mask[rows].argmax(axis=1), mask.shape[1] - 1 - mask[rows, ::-1].argmax(axis=1)
    hull = ConvexHull(
        np.concatenate(
            [
                np.column_stack([rows + down, cols + across])
                for cols, across in zip(ends, (-0.25, 0.25), strict=True)
                for down in (-0.25, 0.25)
            ]
        )
    )
    inside = _within(hull.equations, mask.shape)
    if completed:
        inside |= _completion(hull, mask.shape)
    return inside


def _completion(hull: ConvexHull, shape: tuple[int, ...]) -> HostArray:
    corners = hull.points[hull.vertices]
    along = hull.equations[:, :2]
    across = along[:, ::-1] * (1, -1)
    normals = np.stack([along, across, -along, -across], axis=1)
    reach = (normals @ corners.T).max(axis=-1)
    areas = (reach[:, 0] + reach[:, 2]) * (reach[:, 1] + reach[:, 3])
    if hull.volume > _REGULAR * areas.min():
        return _within(np.column_stack([normals[areas.argmin()], -reach[areas.argmin()]]), shape)
    design = np.column_stack([2 * corners, np.ones(len(corners))])
    centre = np.linalg.lstsq(design, (corners**2).sum(axis=1))[0][:2]
    radii = np.hypot(*(corners - centre).T)
    radius = np.median(radii)
    is_round = hull.volume > _REGULAR * np.pi * radius**2 and _REGULAR * radii.max() < radius
    row, col = np.ogrid[: shape[0], : shape[1]]
    return np.asarray(is_round & (np.hypot(row - centre[0], col - centre[1]) < radius - 0.5))


def _within(sides: HostArray, shape: tuple[int, ...]) -> HostArray:
    """Where ``a * row + b * col + c <= 0`` for each of (n, 3) sides."""
    # Each side bounds the columns of each row from the left or from the right.
    room = -(sides[:, :1] * np.arange(shape[0]) + sides[:, 2:])
    across = np.where(np.abs(sides[:, 1:2]) < 1e-9, 1e-9, sides[:, 1:2])
    first = np.where(across < 0, room / across, -np.inf).max(axis=0)
    last = np.where(across > 0, room / across, np.inf).min(axis=0)
    col = np.arange(shape[1])
    return np.asarray((col >= first[:, None]) & (col <= last[:, None]))
