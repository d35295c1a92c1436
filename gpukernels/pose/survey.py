"""Learn from a few frames how a recording is to be searched for its animal."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import HostArray
from gpukernels.pose.arena import Arena, find_arena
from gpukernels.pose.cameras import Camera, HeightCamera, PinholeCamera
from gpukernels.pose.sample import AREAS, NoAnimalError, Sample
from gpukernels.pose.shapes import OUTLINE_LEVEL, RODENT_LENGTHS

_SURVEYED_FRAMES = 32
# Frames that are mostly above this many mm cannot be heights with a floor at 0.
_LEAST_DISTANCE = 100.0
# Of the pixels of depth frames, at most this share are nearer than that.
_STRAYS = 0.002
# Relative to the animal's usual length, in which it is seldom stretched out.
_WINDOW, _THINNEST, _WIDEST_HOLE, _TALLEST, _STEP = 1.7, 0.05, 0.55, 2.0, 0.17
# However hunched it was in the sample, it may be as long as so many roots of its area.
_STRETCHED = 1.7
_LARGEST_SIDE = 96
_MOUSE = 75.0, 1800.0  # length and area


class Rules(NamedTuple):
    """What the kernels take for the animal. Heights are in mm, and the rest in cells.

    Attributes
    ----------
    min_height, level, ceiling
        Its outline stands `min_height` above the scenery, and between the others above the floor.
    top, step
        A ridge that is higher than `top`, and stands `step` above both its sides, is a cable.
    radius, margin, reach
        Of the opening, of what is kept around the outline, and of the widest hole.
    smallest, largest
        Areas.
    """

    min_height: float
    level: float
    ceiling: float
    top: float
    step: float
    radius: int
    margin: int
    reach: int
    smallest: int
    largest: int


class Layout(NamedTuple):
    """The grid of cells over the arena in which the animal is sought. It is small to send.

    Attributes
    ----------
    corner, binning
        The first cell's pixel, and the pixels along a cell.
    unit, blanks
        A stored value times `unit` is an elevation in mm, unless it is one of the two `blanks`.
    ground, gain, scenery
        By cell. A height is ``(elevation - ground) * gain``. For `scenery` see `Arena`; it is NaN
        where masked.
    floor
        By cell: True where the middle of a standing animal can be.
    projection
        (3, 4), from x, y, height and 1 to a column and row from the grid's corner, times the
        third. Without perspective that is 1.
    pixel_size, side
        Of a window.
    length, area, is_alone
        The animal's usual size in mm, and whether it has the arena to itself.
    """

    corner: tuple[int, int]
    binning: int
    unit: float
    blanks: tuple[float, float]
    ground: HostArray
    gain: HostArray
    scenery: HostArray
    floor: HostArray
    projection: HostArray
    pixel_size: float
    side: int
    rules: Rules
    length: float
    area: float
    is_alone: bool

    @property
    def has_perspective(self) -> bool:
        """Whether windows are reprojected."""
        return bool(self.projection[2, :3].any())


class Survey(NamedTuple):
    """What a few frames showed.

    Attributes
    ----------
    camera
        As given, or for a bare lens with the place that the floor gives it.
    floor
        The empty scene's distance from the camera in mm, NaN where unknown. None for heights.
    arena
        True where an animal is looked for.
    moves, n_outside, has_twin
        As in `Arena`.
    """

    layout: Layout
    camera: Camera
    floor: HostArray | None
    arena: HostArray
    moves: bool
    n_outside: int
    has_twin: bool


def survey(
    read: Callable[[int], HostArray],
    n_frames: int,
    camera: Camera,
    *,
    min_height: float,
    floor: HostArray | str | None = None,
    unit: float = 1.0,
    mask: HostArray | None = None,
    invalid_value: float | None = None,
    length: float | None = None,
) -> Survey:
    """Find the arena and the animal's size in up to 32 evenly spaced frames.

    Parameters
    ----------
    read
        Gives a frame, as it is stored, by its number.
    camera
        A pinhole camera whose `world_to_camera` is the identity is placed above the floor that it
        sees, with the origin straight below it.
    floor
        Its distance in mm; None if the frames are heights; ``"estimate"``; or ``"auto"`` for
        either of the last two.
    unit, mask, invalid_value
        The mm in a stored unit, the pixels to use, and the mark of a missing one.
    length
        The animal's in mm, if it is known and may be no rodent's.

    Raises
    ------
    NoAnimalError
        With what was seen instead.
    """
    numbers = np.linspace(0, n_frames - 1, min(n_frames, _SURVEYED_FRAMES)).round().astype(int)
    sample = np.empty((len(numbers), *camera.shape), np.float32)
    for frame, number in zip(sample, numbers.tolist(), strict=True):
        stored = read(number)
        with np.errstate(over="ignore"):
            np.multiply(stored, unit, out=frame, dtype=np.float32)
        frame[np.isinf(frame) | (stored == invalid_value)] = np.nan
    if mask is not None:
        sample[:, ~mask] = np.nan
    lengths = RODENT_LENGTHS
    if length is not None:
        lengths = min(lengths[0], length / 2), max(lengths[1], 2 * length)

    try:
        _refuse_masks(sample)
        are_distances = floor is not None
        if isinstance(floor, str) and floor == "auto" and isinstance(camera, HeightCamera):
            are_distances = _look_like_distances(sample)
        ground: HostArray | None = np.zeros((), np.float32)
        if are_distances:
            sample[sample == 0] = np.nan
            np.negative(sample, out=sample)
            ground = -floor if isinstance(floor, np.ndarray) else None
        arena, camera, gain = _find(sample, ground, camera, min_height, lengths)
    except NoAnimalError as error:
        raise NoAnimalError(
            f"No animal shows in a sample of {len(sample)} of the frames: {error}; give depth "
            "frames of an animal, and check the unit, the pixel size and the floor."
        ) from None
    blanks = (0.0 if are_distances else np.nan, np.nan if invalid_value is None else invalid_value)
    inside = np.isfinite(arena.scenery) & (True if mask is None else mask)
    if mask is not None:
        arena.scenery[~mask] = np.nan
    layout = _lay_out(arena, camera, gain, -unit if are_distances else unit, blanks, min_height)
    distances = -arena.background if are_distances else None
    return Survey(layout, camera, distances, inside, arena.moves, arena.n_outside, arena.has_twin)


def largest_layout(shape: tuple[int, int]) -> Layout:
    """For a plan that reads no frame: the largest arena, and a mouse in the widest window."""
    cells = np.broadcast_to(np.float32(0), shape)
    length, area = _MOUSE
    return Layout(
        corner=(0, 0),
        binning=1,
        unit=1.0,
        blanks=(np.nan, np.nan),
        ground=cells,
        gain=cells,
        scenery=cells,
        floor=cells,
        projection=np.zeros((3, 4)),
        pixel_size=_WINDOW * length / _LARGEST_SIDE,
        side=_LARGEST_SIDE,
        rules=Rules._make([0] * len(Rules._fields)),
        length=length,
        area=area,
        is_alone=True,
    )


def _refuse_masks(sample: HostArray) -> None:
    low, high = np.fmin.reduce(sample, axis=None), np.fmax.reduce(sample, axis=None)
    if np.isnan(low):
        raise NoAnimalError("they have no valid pixel")
    if low == high:
        raise NoAnimalError(f"every pixel is {low:g}")
    if low == 0 and not any(((frame > low) & (frame < high)).any() for frame in sample):
        raise NoAnimalError(f"they hold only 0 and {high:g}, as masks do")


def _look_like_distances(sample: HostArray) -> bool:
    """Around an arena, most of a depth frame may be 0. Among heights, that is where things move."""
    far = sample > _LEAST_DISTANCE
    near = (sample <= _LEAST_DISTANCE) & (sample != 0)
    if 2 * np.count_nonzero(far) > np.count_nonzero(np.isfinite(sample)):
        return True
    return bool(np.count_nonzero(near) < _STRAYS * np.count_nonzero(far))


def _find(
    sample: HostArray,
    ground: HostArray | None,
    camera: Camera,
    min_height: float,
    lengths: tuple[float, float],
) -> tuple[Arena, Camera, HostArray]:
    """The arena, the camera in its place, and the height that a mm towards it gains, by pixel."""
    if isinstance(camera, HeightCamera):
        arena = find_arena(Sample(sample, camera.pixel_size, min_height, lengths), ground)
        return arena, camera, np.ones(camera.shape, np.float32)
    middle = sample[(slice(None), *(slice(side // 3, side - side // 3) for side in camera.shape))]
    seen = middle[middle < 0] if (middle < 0).any() else sample[sample < 0]
    if not len(seen):
        raise NoAnimalError("they hold no distance above 0")
    focal = np.sqrt(camera.fx * camera.fy)
    guess = -float(np.median(seen))
    arena = find_arena(Sample(sample, guess / focal, min_height, lengths), ground)
    # Sizes were measured as if the animal were at the guessed distance.
    animal = arena.animal
    ratio = (-float(np.median(arena.ground[arena.floor])) - animal.median) / guess
    animal = animal._replace(length=ratio * animal.length, area=ratio**2 * animal.area)
    if np.array_equal(camera.world_to_camera, np.eye(4)):
        camera = _placed(camera, -arena.ground, arena.floor)
    gain = -_rays(camera) @ np.linalg.inv(camera.world_to_camera)[2, :3]
    if not (gain[arena.floor] > 0).all():
        raise ValueError("The camera does not look down; give a world_to_camera whose z is up.")
    return arena._replace(animal=animal), camera, gain.astype(np.float32)


def _rays(camera: PinholeCamera) -> HostArray:
    """(rows, cols, 3): what each pixel sees at a distance of 1."""
    row, col = np.indices(camera.shape)
    x, y = (col - camera.cx) / camera.fx, (row - camera.cy) / camera.fy
    return np.stack([x, y, np.ones(camera.shape)], axis=-1)


def _placed(lens: PinholeCamera, distances: HostArray, floor: HostArray) -> PinholeCamera:
    """The camera above the floor's plane, with x to the right of its image and y up."""
    # For a plane, the inverse of the distance is linear in the ray.
    plane = np.linalg.lstsq(_rays(lens)[floor], 1 / distances[floor].astype(np.float64))[0]
    height = 1 / np.linalg.norm(plane)
    up = -plane * height
    right = np.array([1, 0, 0]) - up[0] * up
    right /= np.linalg.norm(right)
    pose = np.eye(4)
    pose[:3, :3] = np.column_stack([right, np.cross(up, right), up]).round(6)
    pose[:3, 3] = (-height * up).round(2)
    return PinholeCamera(lens.shape, lens.fx, lens.fy, lens.cx, lens.cy, pose, near=lens.near)


def _projection(camera: Camera, arena: Arena) -> tuple[HostArray, float]:
    """From a place above the floor to pixels from the image's corner, and a pixel's size there."""
    if isinstance(camera, HeightCamera):
        (rows, cols), per_mm = camera.shape, 1 / camera.pixel_size
        matrix = [[per_mm, 0, 0, cols / 2], [0, -per_mm, 0, rows / 2], [0, 0, 0, 1]]
        return np.array(matrix), camera.pixel_size
    distances = -arena.ground[arena.floor]
    to_world = np.linalg.inv(camera.world_to_camera)
    lift = np.eye(4)
    floor_z = distances * (_rays(camera)[arena.floor] @ to_world[2, :3]) + to_world[2, 3]
    lift[2, 3] = round(float(np.median(floor_z)), 2)
    lens = [[camera.fx, 0, camera.cx + 0.5], [0, camera.fy, camera.cy + 0.5], [0, 0, 1]]
    size = (float(np.median(distances)) - arena.animal.median) / np.sqrt(camera.fx * camera.fy)
    return (lens @ camera.world_to_camera[:3] @ lift).round(6), float(f"{size:.3g}")


def _lay_out(
    arena: Arena,
    camera: Camera,
    gain: HostArray,
    unit: float,
    blanks: tuple[float, float],
    min_height: float,
) -> Layout:
    animal = arena.animal
    projection, pixel_size = _projection(camera, arena)
    across = _WINDOW * max(animal.length, _STRETCHED * np.sqrt(animal.area)) / pixel_size
    binning = min(ceil_div(int(across) + 1, _LARGEST_SIDE), *camera.shape)
    size = binning * pixel_size
    length, area = animal.length / size, animal.area / size**2
    radius = int(_THINNEST * length + 0.3)
    rules = Rules(
        min_height=min_height,
        level=max(min_height, OUTLINE_LEVEL * animal.median),
        ceiling=max(_TALLEST * animal.length, 2 * animal.top),
        top=1.15 * animal.top,
        step=_STEP * animal.length,
        radius=radius,
        margin=radius + 2,
        reach=max(2, round(_WIDEST_HOLE * length)),
        smallest=max(1, round(AREAS[0] * area)),
        largest=round(AREAS[1] * area),
    )

    box = []
    for axis, side in enumerate(camera.shape):
        at = np.flatnonzero(np.isfinite(arena.scenery).any(axis=1 - axis)) // binning
        stop = min(at[-1] + 1 + rules.margin, side // binning)
        box.append(slice(binning * max(0, int(at[0]) - rules.margin), binning * int(stop)))

    def cells(image: HostArray) -> HostArray:
        part = image[tuple(box)]
        blocks = part.reshape(len(part) // binning, binning, -1, binning)
        return np.ascontiguousarray(blocks.mean(axis=(1, 3), dtype=np.float64), np.float32)

    top, left = box[0].start, box[1].start
    to_cells = np.array([[1, 0, -left], [0, 1, -top], [0, 0, binning]]) / binning
    return Layout(
        corner=(top, left),
        binning=binning,
        unit=unit,
        blanks=blanks,
        ground=cells(np.where(np.isnan(arena.scenery) | arena.overhead, np.nan, arena.ground)),
        gain=cells(gain),
        scenery=cells(arena.scenery * gain),
        floor=ndimage.maximum_filter(cells(arena.floor) > 0, 2 * rules.margin + 1),
        projection=to_cells @ projection,
        pixel_size=size,
        side=8 * max(2, int(np.ceil(across / binning / 8))),
        rules=rules,
        length=animal.length,
        area=animal.area,
        is_alone=animal.is_alone,
    )
