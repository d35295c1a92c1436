"""Find the arena, its empty background and the size of its animal, from a few frames.

Images here are elevations in mm: heights, or distances from the camera with their sign changed.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from gpukernels.device.arrays import HostArray
from gpukernels.pose.background import (
    continued,
    convex_hull,
    flat_pixels,
    lowest_surface,
    smoothing_pixels,
    steadied,
    with_cliffs_widened,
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
# Of the animal's area: no object. Of its length: how far its low parts reach beyond its outline.
_SPECK, _FLANKS = 0.05, 0.15
_DEEPEST_SAG = 20.0
_CLOSE_LIKENESS = 0.6
# The foot of a wall: its least elongation and greatest fullness, and the share of its crest that
# lies on the floor's edge.
_WEDGE, _WALL_CREST = (3.0, 0.7), 0.75
# A floor that is given may be wrong by so many times the least height.
_FLOOR_ERROR = 2.0
# A shape can be judged if it covers so many square mm, or so many pixels.
_CLEAR_AREA, _CLEAR_PIXELS = 400.0, 150
_FLOORS_TRIED, _SMALLEST_FLOOR = 2, 0.01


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
    has_twin
        True if nothing moves, and a shape that was taken for an object is much like the animal.
    """

    ground: HostArray
    background: HostArray
    scenery: HostArray
    floor: HostArray
    animal: Animal
    moves: bool
    n_outside: int
    has_twin: bool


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
        surface = with_cliffs_widened(self._surface)
        movers = [self._animals(frame - surface, known, True) for frame in self._frames]
        for floor in self._floors(movers):
            if arena := self._arena_on(floor, movers):
                return arena
        if not self._refused:
            values = np.abs(self._surface[known & (self._surface != 0)])
            usual = f", and pixels are around {np.median(values):.3g} mm" if len(values) else ""
            raise NoAnimalError(f"nothing stands {self._min_height:g} mm above the floor{usual}")
        raise NoAnimalError(max(self._refused)[2])

    def _animals(self, heights: HostArray, allowed: HostArray, moves: bool) -> list[Shape]:
        kept = []
        for shape in find_shapes(heights, allowed, self._min_height, self._pixel_size):
            if fault := shape.fault(self._lengths, self._pixel_size):
                self._refuse(shape, fault, moves)
            else:
                kept.append(shape)
        return kept

    def _refuse(self, shape: Shape, fault: str, moves: bool) -> None:
        what = "something that moves" if moves else "something on the floor"
        # The edges of walls flicker, and say less about what is wrong.
        weight = 0 if fault == "too narrow" else shape.area
        self._refused.append((moves, weight, f"{what} is {shape}, which is {fault}"))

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
        order = [label for label in np.lexsort((-central, -score)) if large[label]]
        visited = [label for label in order[:_FLOORS_TRIED] if score[label]]
        floors = []
        for label in dict.fromkeys([*visited, max(order, key=central.__getitem__)]):
            # Another compartment holds the animal while this one is empty. A reflection never does.
            away = visits[visits[:, label] == 0]
            usual = np.median(visits.max(axis=1))
            others = away.argmax(axis=1)[away.max(axis=1) > usual / 2] if score[label] else []
            floors.append(np.isin(labels, [label, *others]))
        return floors

    def _arena_on(self, flat: HostArray, movers: Sequence[Sequence[Shape]]) -> Arena | None:
        ground = self._ground(flat)
        offsets = (self._surface - ground)[flat & np.isfinite(self._surface)]
        if len(offsets) and abs(offset := np.median(offsets)) > _FLOOR_ERROR * self._min_height:
            side = "above" if offset > 0 else "below"
            said = f"the floor lies {abs(offset):.0f} mm {side} where it was taken to be"
            self._refused.append((True, np.inf, said))
            return None
        # Smoothing ends the flat region a little before the walls.
        level = np.abs(self._surface - ground) < self._min_height / 2
        steps = round(2 * smoothing_pixels(self._pixel_size))
        floor = convex_hull(ndimage.binary_dilation(flat, None, steps, level), completed=True)
        beyond = self._pixel_size * ndimage.distance_transform_edt(~floor)
        inside = [_on(floor, shapes) for shapes in movers]
        moves = any(inside)

        background = steadied(self._surface)
        if self._given_ground is None:
            # Light that bounces in a corner makes it seem to sag.
            below = ground - background
            sags = floor & (below > self._min_height / 2) & (below < _DEEPEST_SAG)
            ground = np.where(ndimage.binary_opening(sags) & ~flat, background, ground)
            background = np.where(flat, ground, background)
        background = np.where(floor & np.isnan(background), ground, background)
        resting, has_twin = self._resting(ground, floor, inside)
        for bump in resting:
            background = self._without(bump, background, ground, beyond)
        specks = _specks(floor & (background - ground > self._min_height), self._pixel_size, inside)
        background[specks] = ground[specks]

        is_seen = floor | (np.abs(background - ground) > self._min_height)
        raised = (with_cliffs_widened(background) - ground).clip(0)
        scenery = np.where(is_seen, raised, steadied(_WALL_SLOPE * beyond))
        seen = self._seen(ground, scenery, floor, moves)
        if brought := self._brought_in(seen):
            for shape, frame in brought:
                spot = shape.painted(floor.shape, 2)
                scenery[spot] = np.fmax(scenery[spot], steadied(frame - ground)[spot])
            seen = self._seen(ground, scenery, floor, moves)
        if not (animal := self._usual(seen, moves)):
            return None
        scenery[beyond > _LEANING * animal.length] = np.inf
        n_outside = sum(
            any(_is_like(shape, animal.area) and not shape.of(floor).any() for shape in shapes)
            for shapes in movers
        )
        return Arena(ground, background, scenery, floor, animal, moves, n_outside, has_twin)

    def _seen(
        self, ground: HostArray, scenery: HostArray, floor: HostArray, moves: bool
    ) -> list[list[Shape]]:
        """What may be an animal on the floor, in each frame."""
        seen = []
        for frame in self._frames:
            heights = frame - ground
            heights[(heights < scenery + self._min_height) | (np.isnan(heights) & ~floor)] = 0
            seen.append(_on(floor, self._animals(heights, np.isfinite(scenery), moves)))
        return seen

    def _ground(self, flat: HostArray) -> HostArray:
        if self._given_ground is None:
            return continued(self._surface, flat)
        given = np.broadcast_to(self._given_ground, flat.shape)
        known = np.isfinite(given)
        return given if known.all() else np.where(known, given, continued(given, known))

    def _resting(
        self, ground: HostArray, floor: HostArray, movers: Sequence[Sequence[Shape]]
    ) -> tuple[list[Shape], bool]:
        """The animals that hide the floor in nearly every frame, and whether the choice was close.

        What never moves while something else does is an object.
        """
        resting, still, usual = [], [], _usual_area(movers)
        for bump in find_shapes(self._surface - ground, floor, self._min_height, self._pixel_size):
            close = bump.painted(floor.shape, 2)
            if bump.length <= self._lengths[1] and self._stirs(bump, close, ground):
                resting.append(bump)
                continue
            sizable = [s for shapes in movers for s in shapes if s.area >= AREAS[0] * usual]
            # A head or a tail that moves is attached to the bump, and much smaller.
            apart = [s.area for s in sizable if s.area > bump.area / 2 or not s.of(close).any()]
            if sum(apart) > bump.area / 3:
                continue
            if fault := bump.fault(self._lengths, self._pixel_size) or self._lifeless(
                bump, floor, ground
            ):
                self._refuse(bump, fault, False)
            elif (touched := len(apart) < len(sizable)) or not resting:
                still.append((touched, _likeness(bump), bump))
        if not still:
            return resting, False
        (touched, likeness, best), *rest = sorted(still, key=lambda entry: entry[:2], reverse=True)
        is_close = any(
            likeness - other < _CLOSE_LIKENESS and _is_like(bump, best.area)
            for _, other, bump in rest
        )
        return [*resting, best], is_close and not touched

    def _lifeless(self, bump: Shape, floor: HostArray, ground: HostArray) -> str | None:
        """Why a shape that never moves is no animal. It has more to prove than one that does."""
        # The foot of a wall is a long wedge, or is highest where the floor ends.
        is_wedge = bump.length > _WEDGE[0] * bump.width and bump.median < _WEDGE[1] * bump.top
        crest = bump.of(self._surface - ground) >= bump.top
        at_the_edge = bump.of(~ndimage.minimum_filter(floor, 5, mode="nearest"))
        faults = {
            "flat on top": bump.median > _BLOCK * bump.top,
            "small": bump.area < min(_CLEAR_AREA, _CLEAR_PIXELS * self._pixel_size**2),
            "part of a wall": is_wedge or at_the_edge[crest].mean() > _WALL_CREST,
        }
        return next((f"{fault} and never moves" for fault, holds in faults.items() if holds), None)

    def _without(
        self, bump: Shape, background: HostArray, ground: HostArray, beyond: HostArray
    ) -> HostArray:
        """The background with a resting animal taken out, also where it leans on a wall."""
        length = round(bump.length / self._pixel_size)
        heights, rings = self._surface - ground, np.rint(beyond / self._pixel_size).astype(int)
        # Behind the animal, the wall rises as it does on either side.
        around = bump.painted(ground.shape, 2 * length) & np.isfinite(heights)
        profile = np.full(rings.max() + 1, np.nan)
        for ring in range(1, min(length, len(profile))):
            if len(wall := heights[around & (rings == ring)]):
                profile[ring] = np.median(wall)
        profile[0] = 0
        empty = steadied(ground + profile[rings])
        near = bump.painted(ground.shape, length // 2 + 1) & np.isfinite(empty)
        pieces = find_shapes(self._surface - empty, near, self._min_height, self._pixel_size)
        body = bump.painted(ground.shape)
        whole = next((piece for piece in pieces if piece.of(body).any()), bump)
        flanks = max(3, round(_FLANKS * length))
        patch = bump.painted(ground.shape, flanks) & (rings == 0)
        if whole.area < AREAS[1] * bump.area:
            patch |= whole.painted(ground.shape, flanks) & np.isfinite(empty)
        patch &= (rings == 0) | (heights < bump.top + self._min_height)
        return np.where(patch & ((rings == 0) | ~(background < empty)), empty, background)

    def _brought_in(self, seen: Sequence[Sequence[Shape]]) -> list[tuple[Shape, HostArray]]:
        """Objects that stand in the arena for a part of the time, each with a frame that shows it.

        An animal that sleeps as long is seen elsewhere before or after, beside the other.
        """
        objects: list[tuple[Shape, HostArray]] = []
        for shapes in seen:
            for shape in shapes:
                if any(self._is_same(shape, known) for known, _ in objects):
                    continue
                rest = [[s for s in each if not self._is_same(shape, s)] for each in seen]
                stands = [at for at in range(len(seen)) if len(rest[at]) < len(seen[at])]
                # Meanwhile something else goes about.
                beside = [rest[at][0] for at in stands if rest[at]]
                n_moves = sum(not self._is_same(*pair) for pair in pairwise(beside))
                most = max(len(rest[at]) for at in stands)
                if (
                    len(stands) >= max(3, len(seen) // 10)
                    and 2 * n_moves >= len(stands)
                    and max(map(len, rest)) <= most
                ):
                    objects.append((shape, lowest_surface(self._frames[stands])))
        return objects

    def _is_same(self, one: Shape, other: Shape) -> bool:
        """Whether two shapes have the same place and size, as far as noise allows."""
        change = (
            abs(one.centre - other.centre) + abs(one.length - other.length) / self._pixel_size / 2
        )
        return (
            change < 0.02 * one.length / self._pixel_size and abs(one.area / other.area - 1) < 0.05
        )

    def _stirs(self, bump: Shape, close: HostArray, ground: HostArray) -> bool:
        """Whether it is gone at times, or is the middle of something that shifts about."""
        body = bump.painted(close.shape)
        gone = self._frames[:, body] - ground[body] < self._min_height
        if (gone.mean(axis=1) > 0.5).any():
            return True
        is_floor = self._surface - ground < self._min_height
        rim = ndimage.binary_dilation(close & ~is_floor) & is_floor
        covered = self._frames[:, rim] - ground[rim] > self._min_height
        return bool(rim.any() and covered.mean() > 0.5)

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


def _on(floor: HostArray, shapes: Sequence[Shape]) -> list[Shape]:
    return [shape for shape in shapes if shape.of(floor).mean() > 0.3]


def _specks(raised: HostArray, pixel_size: float, movers: Sequence[Sequence[Shape]]) -> HostArray:
    """What is left in the background of an animal that turns on the spot."""
    labels, _ = ndimage.label(raised)
    areas = np.bincount(labels.ravel()) * pixel_size**2
    visits = np.zeros(raised.shape, np.int32)
    for shapes in movers:
        for shape in shapes:
            visits[shape.box] += 1
    is_small = areas < _SPECK * _usual_area(movers)
    return np.asarray(raised & is_small[labels] & (2 * visits > len(movers)))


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
