"""Find the arena, its empty background and the size of its animal, from a few frames.

Images here are elevations in mm: heights, or distances from the camera with their sign changed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from gpukernels.device.arrays import HostArray
from gpukernels.pose.background import (
    continued,
    convex_hull,
    flat_pixels,
    lowest_surface,
    steadied,
)
from gpukernels.pose.shapes import Shape, find_shapes

#: Shapes between these multiples of the animal's usual area may be the animal.
AREAS = (0.25, 3.0)

# An animal leans out over the walls by up to this share of its length.
_LEANING = 0.6
# A wall that returns nothing, or that mirrors the floor, is taken to rise so many mm in a mm.
_WALL_SLOPE = 1.5
# A body is rounded: its median height is under this share of its top. A block's is not.
_BLOCK = 0.95
# The usual top of a body, relative to the root of its area. It does not rear all the time.
_TALLEST = 2.5
_FLOORS_TRIED, _SMALLEST_FLOOR = 4, 0.01


class NoAnimalError(ValueError):
    """Nothing in the frames could be an animal. The message says what was seen."""


class Animal(NamedTuple):
    """The usual `Shape` of the animal, and how many are usually in the arena."""

    area: float
    length: float
    median: float
    top: float
    number: int


class Arena(NamedTuple):
    """What does not move.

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
    moves
        False if the animal was told by its shape alone.
    n_outside
        In how many frames something like the animal was outside the arena.
    """

    ground: HostArray
    background: HostArray
    scenery: HostArray
    floor: HostArray
    animal: Animal
    moves: bool
    n_outside: int


class ArenaFinder:
    """Looks at frames from all through a recording.

    Parameters
    ----------
    elevations
        (n, rows, cols), NaN where missing.
    ground
        The floor's elevation, if it is known.
    lengths
        The least and greatest that the animal may have.
    """

    def __init__(
        self,
        elevations: HostArray,
        ground: HostArray | None,
        pixel_size: float,
        min_height: float,
        lengths: tuple[float, float],
    ) -> None:
        self._frames, self._given_ground = elevations, ground
        self._pixel_size, self._min_height, self._lengths = pixel_size, min_height, lengths
        self._surface = lowest_surface(elevations)
        self._refused: list[tuple[bool, float, str]] = []

    def find(self) -> Arena:
        """The arena in which an animal moves, or else the most central in which one sits."""
        known = np.isfinite(self._surface)
        movers = [self._animals(frame - self._surface, known, True) for frame in self._frames]
        for floor in self._floors(movers):
            if arena := self._arena_on(floor, movers):
                return arena
        if not self._refused:
            raise NoAnimalError(f"nothing stands {self._min_height:g} mm above the floor")
        raise NoAnimalError(max(self._refused)[2])

    def _animals(self, heights: HostArray, allowed: HostArray, moves: bool) -> list[Shape]:
        kept = []
        for shape in find_shapes(heights, allowed, self._min_height, self._pixel_size):
            if fault := shape.fault(self._lengths):
                self._refuse(shape, fault, moves)
            else:
                kept.append(shape)
        return kept

    def _refuse(self, shape: Shape, fault: str, moves: bool) -> None:
        what = "the largest thing that moves" if moves else "the largest thing on the floor"
        self._refused.append((moves, shape.area, f"{what} is {shape}, which is {fault}"))

    def _floors(self, movers: Sequence[Sequence[Shape]]) -> list[HostArray]:
        """Flat regions, the likeliest first."""
        flat = flat_pixels(self._surface, self._pixel_size)
        if self._given_ground is not None:
            level = np.abs(self._surface - self._given_ground) <= self._min_height
            flat |= ndimage.binary_opening(level, border_value=1)
        labels, count = ndimage.label(flat)
        sizes = np.bincount(labels.ravel())
        large = sizes >= _SMALLEST_FLOOR * np.count_nonzero(flat)
        large[0] = False
        labels[~large[labels]] = 0
        if not labels.any():
            return [] if self._given_ground is None else [np.ones(labels.shape, bool)]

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
        floors = []
        for label in [k for k in np.lexsort((-central, -score)) if large[k]][:_FLOORS_TRIED]:
            # Another compartment holds the animal while this one is empty. A reflection never does.
            away = visits[visits[:, label] == 0]
            usual = np.median(visits.max(axis=1))
            others = away.argmax(axis=1)[away.max(axis=1) > usual / 2] if score[label] else []
            floors.append(np.isin(labels, [label, *others]))
        return floors

    def _arena_on(self, flat: HostArray, movers: Sequence[Sequence[Shape]]) -> Arena | None:
        ground = self._ground(flat)
        floor = convex_hull(flat, with_corners=True)
        inside = [[shape for shape in shapes if shape.of(floor).mean() > 0.3] for shapes in movers]
        background = steadied(self._surface)
        if self._given_ground is None:
            background = np.where(flat, ground, background)
        resting = self._resting(ground, floor, inside)
        background = np.where(resting | (floor & np.isnan(background)), ground, background)

        scenery = np.maximum(background - ground, 0)
        beyond = self._pixel_size * ndimage.distance_transform_edt(~floor)
        is_seen = np.abs(background - ground) > self._min_height
        scenery = np.where(floor | is_seen, scenery, steadied(_WALL_SLOPE * beyond))
        seen = []
        for frame in self._frames:
            heights = frame - ground
            heights[heights < scenery + self._min_height] = 0
            heights[np.isnan(heights) & ~floor] = 0
            shapes = self._animals(heights, beyond < _LEANING * self._lengths[1], any(inside))
            seen.append([shape for shape in shapes if shape.of(floor).mean() > 0.3])
        if not (animal := self._usual(seen, any(inside))):
            return None
        scenery[beyond > _LEANING * animal.length] = np.inf
        n_outside = sum(
            any(_is_like(shape, animal.area) and not shape.of(floor).any() for shape in shapes)
            for shapes in movers
        )
        return Arena(ground, background, scenery, floor, animal, any(inside), n_outside)

    def _ground(self, flat: HostArray) -> HostArray:
        if self._given_ground is None:
            return continued(self._surface, flat)
        given = np.broadcast_to(self._given_ground, flat.shape)
        known = np.isfinite(given)
        return given if known.all() else np.where(known, given, continued(given, known))

    def _resting(
        self, ground: HostArray, floor: HostArray, movers: Sequence[Sequence[Shape]]
    ) -> HostArray:
        """Where an animal hides the floor in nearly every frame."""
        resting = np.zeros(floor.shape, bool)
        usual = _usual_area(movers)
        still: list[tuple[bool, float, HostArray]] = []
        # The flat floor ends a little before its walls, and an animal may sit right against them.
        heights = self._surface - ground
        for bump in find_shapes(heights, floor, self._min_height, self._pixel_size):
            if bump.length > self._lengths[1]:
                self._refuse(bump, "too large", False)
                continue
            close = bump.painted(floor.shape, 2)
            patch = bump.painted(floor.shape, max(3, round(0.15 * bump.length / self._pixel_size)))
            # Beyond the floor, only what is as low as the animal can be its flank.
            patch &= floor | (close & (heights < bump.top))
            if self._stirs(bump, close, ground):
                resting |= patch
                continue
            elsewhere = [
                shape
                for shapes in movers
                for shape in shapes
                if not shape.of(close).any() and shape.area > AREAS[0] * max(usual, bump.area / 4)
            ]
            if elsewhere:
                continue
            touched = any(shape.of(close).any() for shapes in movers for shape in shapes)
            fault = bump.fault(self._lengths)
            if not fault and bump.median > _BLOCK * bump.top:
                fault = "flat on top and never moves"
            if fault:
                self._refuse(bump, fault, False)
            else:
                still.append((touched, _likeness(bump), patch))
        if still and not (resting.any() and not any(touched for touched, _, _ in still)):
            resting |= max(still, key=lambda bump: bump[:2])[2]
        return resting

    def _stirs(self, bump: Shape, close: HostArray, ground: HostArray) -> bool:
        """Whether it is gone at times, or is the middle of something that shifts about."""
        body = bump.painted(close.shape)
        gone = self._frames[:, body] - ground[body] < self._min_height
        if (gone.mean(axis=1) > 0.5).any():
            return True
        rim = close & ~body & (self._surface - ground < self._min_height)
        covered = self._frames[:, rim] - ground[rim] > self._min_height
        return bool(rim.any() and (covered.mean(axis=0) > 0.5).mean() > 0.4)

    def _usual(self, seen: Sequence[Sequence[Shape]], moves: bool) -> Animal | None:
        area = _usual_area(seen)
        alike = [[shape for shape in shapes if _is_like(shape, area)] for shapes in seen]
        largest = [max(shapes, key=lambda shape: shape.area) for shapes in alike if shapes]
        if not largest:
            return None
        sizes = np.median([(s.area, s.length, s.median, s.top) for s in largest], axis=0)
        if sizes[3] > _TALLEST * np.sqrt(sizes[0]):
            self._refuse(largest[0], "too tall", moves)
            return None
        numbers = [sum(shape.area > sizes[0] / 2 for shape in shapes) for shapes in alike if shapes]
        return Animal(*sizes.tolist(), max(1, int(np.quantile(numbers, 0.7))))  # type: ignore[call-arg]


def _usual_area(seen: Sequence[Sequence[Shape]]) -> float:
    """Specks in frames without the animal must not drag the median down."""
    areas = np.array([max(shape.area for shape in shapes) for shapes in seen if shapes])
    return float(np.median(areas[areas > np.quantile(areas, 0.8) / 3])) if len(areas) else 0.0


def _is_like(shape: Shape, area: float) -> bool:
    return AREAS[0] * area <= shape.area <= AREAS[1] * area


def _likeness(shape: Shape) -> float:
    """How near a shape's proportions are to a sitting rodent's; 0 at best."""
    proportions = shape.length / shape.width, shape.top / shape.width, shape.median / shape.top
    return -float(np.abs(np.log(np.divide(proportions, (1.9, 0.85, 0.8))) * (1, 1, 3)).sum())
