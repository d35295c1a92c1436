"""Find the arena, its empty background and the size of its animal, from a few frames."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from gpukernels.device.arrays import HostArray
from gpukernels.pose.background import (
    continued,
    convex_hull,
    flat_pixels,
    smoothing_pixels,
    steadied,
    with_cliffs_widened,
)
from gpukernels.pose.sample import ByFrame, Sample, is_like, usual_area
from gpukernels.pose.shapes import Shape
from gpukernels.pose.stillness import brought_in, resting_animals, specks, without

# An animal leans out over the walls by up to this share of its length, and keeps this share of
# its outline over the floor.
_LEANING, _OVER_THE_FLOOR = 0.6, 0.3
# A wall that returns nothing, or that mirrors the floor, is taken to rise so many mm in a mm.
_WALL_SLOPE = 1.5
# The usual top of a body, relative to the root of its area. It does not rear all the time.
_TALLEST = 2.5
# Light that bounces in a corner makes it seem to sag, by up to so many mm.
_DEEPEST_SAG = 20.0
# A floor that is given may be wrong by so many times the least height.
_FLOOR_ERROR = 2.0
# Of the flat regions: how many that are visited are tried, and the least share that counts.
_WIRE_WIDTH, _WIRE_HEIGHT = 10.0, 45.0  # mm
_FLOORS_TRIED, _SMALLEST_FLOOR = 2, 0.01
# Two animals are seen apart in at least this share of the frames.
_APART = 0.15


class Animal(NamedTuple):
    """The usual `Shape` of the animal, and whether it has the arena to itself."""

    area: float
    length: float
    median: float
    top: float
    is_alone: bool


class Arena(NamedTuple):
    """What does not move. Images are elevations, as in `Sample`.

    Attributes
    ----------
    ground
        The floor, carried on under walls and objects.
    background
        The empty scene, with its walls and objects. NaN where it returns nothing.
    scenery
        The height above `ground` that an animal must exceed. Infinite outside the arena.
    floor
        True on the floor and its objects; the arena is that and the foot of its walls.
    overhead
        True where a fixed wire or bar hides what passes under it.
    moves
        False if the animal was told by its shape alone.
    n_outside
        In how many frames something like the animal was outside the arena.
    has_twin
        True if nothing moves, and a shape that was taken for an object is much like the animal.
    """

    ground: HostArray
    background: HostArray
    scenery: HostArray
    floor: HostArray
    overhead: HostArray
    animal: Animal
    moves: bool
    n_outside: int
    has_twin: bool


def find_arena(sample: Sample, ground: HostArray | None) -> Arena:
    """The arena in which an animal moves, or else the most central in which one sits.

    `ground` is the floor's elevation, if that is known.
    """
    surface = with_cliffs_widened(sample.surface)
    known = np.isfinite(surface)
    movers = [sample.animals(frame - surface, known, moves=True) for frame in sample.frames]
    for flat in _flat_regions(sample, ground, movers):
        if arena := _arena_on(sample, flat, ground, movers):
            return arena
    raise sample.failure()


def _flat_regions(sample: Sample, ground: HostArray | None, movers: ByFrame) -> list[HostArray]:
    """Those that may be the floor, the likeliest first."""
    flat = flat_pixels(sample.surface, sample.pixel_size)
    if ground is not None:
        level = np.abs(sample.surface - ground) <= sample.min_height
        flat |= ndimage.binary_opening(level, border_value=1)
    labels, count = ndimage.label(flat)
    sizes = np.bincount(labels.ravel())
    large = sizes >= _SMALLEST_FLOOR * np.count_nonzero(flat)
    large[0] = False
    if not large.any():
        return [] if ground is None else [np.ones(labels.shape, bool)]

    # The bulk of what moves over each region, in each frame.
    visits = np.zeros((len(movers), count + 1))
    for frame, shapes in zip(visits, movers, strict=True):
        for shape in shapes:
            under = np.bincount(shape.of(labels), minlength=count + 1)
            np.maximum(frame, under * shape.median * large, out=frame)
    row, col = np.ogrid[-1 : 1 : 1j * flat.shape[0], -1 : 1 : 1j * flat.shape[1]]
    central = np.bincount(labels.ravel(), np.exp(-8 * (row**2 + col**2)).ravel(), count + 1)
    # A reflection moves as much as the animal, but farther out.
    score = visits.sum(axis=0) * (central / sizes.clip(1)) ** 0.25
    order = [label for label in np.lexsort((-central, -score)) if large[label]]
    visited = [label for label in order[:_FLOORS_TRIED] if score[label]]
    usual_bulk, regions = np.median(visits.max(axis=1)), []
    for label in dict.fromkeys([*visited, max(order, key=central.__getitem__)]):
        # Another compartment holds the animal while this one is empty. A reflection never does.
        away = visits[visits[:, label] == 0]
        others = away.argmax(axis=1)[away.max(axis=1) > usual_bulk / 2] if score[label] else []
        regions.append(np.isin(labels, [label, *others]))
    return regions


def _arena_on(
    sample: Sample, flat: HostArray, given: HostArray | None, movers: ByFrame
) -> Arena | None:
    ground = continued(sample.surface, flat) if given is None else _whole(given, flat.shape)
    offsets = (sample.surface - ground)[flat & np.isfinite(sample.surface)]
    if len(offsets) and abs(offset := np.median(offsets)) > _FLOOR_ERROR * sample.min_height:
        side = "above" if offset > 0 else "below"
        sample.complain(f"the floor lies {abs(offset):.0f} mm {side} where it was taken to be")
        return None
    # Smoothing ends the flat region a little before the walls.
    level = np.abs(sample.surface - ground) < sample.min_height / 2
    steps = round(2 * smoothing_pixels(sample.pixel_size))
    floor = convex_hull(ndimage.binary_dilation(flat, None, steps, level), completed=True)
    beyond = sample.pixel_size * ndimage.distance_transform_edt(~floor)
    inside = _on(floor, movers)
    moves = any(inside)

    background = steadied(sample.surface)
    if given is None:
        below = ground - background
        sags = floor & (below > sample.min_height / 2) & (below < _DEEPEST_SAG)
        ground = np.where(ndimage.binary_opening(sags) & ~flat, background, ground)
        background = np.where(flat, ground, background)
    background = np.where(floor & np.isnan(background), ground, background)
    resting, has_twin = resting_animals(sample, ground, floor, inside)
    for bump in resting:
        background = without(sample, bump, background, ground, beyond)
    raised = floor & (background - ground > sample.min_height)
    background = np.where(specks(sample, raised, inside), ground, background)

    is_solid = floor | (np.abs(background - ground) > sample.min_height)
    solid = (with_cliffs_widened(background) - ground).clip(0)
    scenery = np.where(is_solid, solid, steadied(_WALL_SLOPE * beyond))
    overhead = floor & _wires(background - ground, sample.pixel_size)
    scenery[overhead] = 0
    in_view = np.where(overhead, np.nan, ground)
    seen = _seen(sample, in_view, scenery, floor, moves)
    if objects := brought_in(sample, seen):
        for shape, surface in objects:
            spot = shape.painted(floor.shape, 2)
            scenery[spot] = np.fmax(scenery, steadied(surface - ground))[spot]
        seen = _seen(sample, in_view, scenery, floor, moves)
    if not (animal := _usual_animal(sample, seen, moves)):
        return None
    scenery[beyond > _LEANING * animal.length] = np.inf
    n_outside = sum(
        any(is_like(shape, animal.area) and not shape.of(floor).any() for shape in shapes)
        for shapes in movers
    )
    return Arena(ground, background, scenery, floor, overhead, animal, moves, n_outside, has_twin)


def _wires(heights: HostArray, pixel_size: float) -> HostArray:
    """What is thin and high, with open floor on both sides."""
    heights = np.nan_to_num(heights, nan=np.inf)
    around = ndimage.grey_opening(heights, round(_WIRE_WIDTH / pixel_size) + 2, mode="nearest")
    return np.asarray(
        ndimage.binary_dilation((heights > _WIRE_HEIGHT) & (around < _WIRE_HEIGHT / 4))
    )


def _whole(ground: HostArray, shape: tuple[int, ...]) -> HostArray:
    image = np.broadcast_to(ground, shape)
    known = np.isfinite(image)
    return image if known.all() else np.where(known, image, continued(image, known))


def _on(floor: HostArray, seen: ByFrame) -> ByFrame:
    return [[s for s in shapes if s.of(floor).mean() > _OVER_THE_FLOOR] for shapes in seen]


def _seen(
    sample: Sample, ground: HostArray, scenery: HostArray, floor: HostArray, moves: bool
) -> ByFrame:
    """What may be an animal on the floor."""
    seen = []
    for frame in sample.frames:
        heights = frame - ground
        heights[(heights < scenery + sample.min_height) | (np.isnan(heights) & ~floor)] = 0
        seen.append(sample.animals(heights, np.isfinite(scenery), moves=moves))
    return _on(floor, seen)


def _usual_animal(sample: Sample, seen: ByFrame, moves: bool) -> Animal | None:
    area = usual_area(seen)
    alike = [[shape for shape in shapes if is_like(shape, area)] for shapes in seen]
    frames = [sorted(shapes, key=lambda shape: -shape.area) for shapes in alike if shapes]
    if not frames:
        return None
    # Two that mostly huddle have their own size only while they are apart.
    apart = [shapes for shapes in frames if _are_apart(shapes, sample.pixel_size)]
    are_several = len(apart) >= _APART * len(frames)
    largest = [shapes[0] for shapes in (apart if are_several else frames)]
    sizes = np.median([(s.area, s.length, s.median, s.top) for s in largest], axis=0)
    area, length, median, top = sizes.tolist()
    if top > _TALLEST * np.sqrt(area):
        sample.refuse(largest[0], "too tall", moves=moves)
        return None
    return Animal(area, length, median, top, is_alone=not are_several)


def _are_apart(shapes: list[Shape], pixel_size: float) -> bool:
    """Whether the two largest are of a size, and are not the halves of one animal."""
    if len(shapes) < 2:
        return False
    first, second = shapes[:2]
    distance = abs(first.centre - second.centre) * pixel_size
    return second.area > first.area / 2 and distance > (first.length + second.length) * 0.6
