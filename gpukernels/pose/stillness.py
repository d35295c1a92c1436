"""Tell an animal that keeps still from an object. What never moves while it does is an object."""

from itertools import pairwise

import numpy as np
from scipy import ndimage

from gpukernels.device.arrays import HostArray
from gpukernels.pose.background import lowest_surface, steadied
from gpukernels.pose.sample import AREAS, ByFrame, Sample, is_like, usual_area
from gpukernels.pose.shapes import Shape

# A body is rounded: its median height is under this share of its top. A block's is not.
_BLOCK = 0.95
# A shape can be judged if it covers so many square mm, or so many pixels.
_CLEAR_AREA, _CLEAR_PIXELS = 400.0, 150
# The foot of a wall: its least elongation and greatest fullness, and the share of its crest that
# lies on the floor's edge.
_WEDGE, _WALL_CREST = (3.0, 0.7), 0.75
# A sitting rodent's length and top over its width, and its median height over its top.
_PROPORTIONS, _WEIGHTS = (1.9, 0.85, 0.8), (1, 1, 3)
_CLOSE_LIKENESS = 0.6
# More of a large moving shape than this share over a bump makes it a part of the bump.
_OVER_ITSELF = 0.4
# Of the animal's area: no object. Of its length: how far its low parts reach beyond its outline.
_SPECK, _FLANKS = 0.05, 0.15
# Noise changes an object's place and length, and its area, by less than these shares.
_SAME_PLACE, _SAME_AREA = 0.02, 0.05


def resting_animals(
    sample: Sample, ground: HostArray, floor: HostArray, movers: ByFrame
) -> tuple[list[Shape], bool]:
    """The animals that hide the floor in nearly every frame, and whether the choice was close."""
    least = AREAS[0] * usual_area(movers)
    sizable = [shape for shapes in movers for shape in shapes if shape.area >= least]
    resting, still = [], []
    for bump in sample.shapes(sample.surface - ground, floor):
        close = bump.painted(floor.shape, 2)
        if bump.length <= sample.lengths[1] and _stirs(sample, bump, close, ground):
            resting.append(bump)
            continue
        # A head or a tail that moves is attached to the bump, and much smaller. The front of
        # an animal that rears on the spot lies over it.
        apart = [
            shape.area
            for shape in sizable
            if shape.of(close).mean() <= (_OVER_ITSELF if shape.area > bump.area / 2 else 0)
        ]
        if sum(apart) > bump.area / 3 or not sample.admits(bump, moves=False):
            continue
        if fault := _lifeless(sample, bump, floor, ground):
            sample.refuse(bump, f"{fault} and never moves", moves=False)
        else:
            still.append((len(apart) < len(sizable), _likeness(bump), bump))
    still.sort(key=lambda entry: entry[:2], reverse=True)
    if not still or (resting and not still[0][0]):
        return resting, False
    (has_moving_parts, likeness, best), *rest = still
    is_close = any(
        likeness - other < _CLOSE_LIKENESS and is_like(bump, best.area) for _, other, bump in rest
    )
    return [*resting, best], is_close and not has_moving_parts


def without(
    sample: Sample, bump: Shape, background: HostArray, ground: HostArray, beyond: HostArray
) -> HostArray:
    """The background with a resting animal taken out, also on a wall, `beyond` mm off the floor."""
    length = round(bump.length / sample.pixel_size)
    heights, rings = sample.surface - ground, np.rint(beyond / sample.pixel_size).astype(int)
    # Behind the animal, the wall rises as it does on either side.
    around = bump.painted(ground.shape, 2 * length) & np.isfinite(heights)
    profile = np.full(rings.max() + 1, np.nan)
    profile[0] = 0
    for ring in range(1, min(length, len(profile))):
        if len(wall := heights[around & (rings == ring)]):
            profile[ring] = np.median(wall)
    empty = steadied(ground + profile[rings])
    near = bump.painted(ground.shape, length // 2 + 1) & np.isfinite(empty)
    body, pieces = bump.painted(ground.shape), sample.shapes(sample.surface - empty, near)
    whole = next((piece for piece in pieces if piece.of(body).any()), bump)
    flanks = max(3, round(_FLANKS * length))
    patch = bump.painted(ground.shape, flanks) & (rings == 0)
    if whole.area < AREAS[1] * bump.area:
        leans = (background > empty) & (heights < bump.top + sample.min_height)
        patch |= whole.painted(ground.shape, flanks) & ((rings == 0) | leans)
    return np.where(patch, empty, background)


def specks(sample: Sample, raised: HostArray, movers: ByFrame) -> HostArray:
    """What is left in the background of an animal that turns on the spot."""
    labels, _ = ndimage.label(raised)
    is_small = np.bincount(labels.ravel()) * sample.pixel_size**2 < _SPECK * usual_area(movers)
    visits = np.zeros(raised.shape, np.int32)
    for shapes in movers:
        for shape in shapes:
            visits[shape.box] += 1
    return np.asarray(raised & is_small[labels] & (2 * visits > len(movers)))


def brought_in(sample: Sample, seen: ByFrame) -> list[tuple[Shape, HostArray]]:
    """Objects that stand in the arena for a part of the time, each with the surface of that time.

    A second animal that sleeps as long is seen elsewhere before or after, beside the first.
    """

    def is_same(one: Shape, other: Shape) -> bool:
        change = abs(one.centre - other.centre) * sample.pixel_size
        change += abs(one.length - other.length) / 2
        return change < _SAME_PLACE * one.length and abs(one.area / other.area - 1) < _SAME_AREA

    objects: list[tuple[Shape, HostArray]] = []
    for shape in (shape for shapes in seen for shape in shapes):
        if any(is_same(shape, known) for known, _ in objects):
            continue
        rest = [[other for other in shapes if not is_same(shape, other)] for shapes in seen]
        stands = [at for at in range(len(seen)) if len(rest[at]) < len(seen[at])]
        beside = [rest[at][0] for at in stands if rest[at]]
        n_moves = sum(not is_same(*pair) for pair in pairwise(beside))
        if (
            len(stands) >= max(3, len(seen) // 10)
            and 2 * n_moves >= len(stands)
            and max(map(len, rest)) == max(len(rest[at]) for at in stands)
        ):
            objects.append((shape, lowest_surface(sample.frames[stands])))
    return objects


def _stirs(sample: Sample, bump: Shape, close: HostArray, ground: HostArray) -> bool:
    """Whether it is gone at times, or is the middle of something that shifts about."""
    body = bump.painted(close.shape)
    gone = sample.frames[:, body] - ground[body] < min(sample.min_height, bump.median / 3)
    if (gone.mean(axis=1) > 0.5).any():
        return True
    is_floor = sample.surface - ground < sample.min_height
    rim = ndimage.binary_dilation(close & ~is_floor) & is_floor
    covered = sample.frames[:, rim] - sample.surface[rim] > sample.min_height
    return bool(rim.any() and covered.mean() > 0.5)


def _lifeless(sample: Sample, bump: Shape, floor: HostArray, ground: HostArray) -> str | None:
    """Why a shape that never moves is no animal. It has more to prove than one that does."""
    is_wedge = bump.length > _WEDGE[0] * bump.width and bump.median < _WEDGE[1] * bump.top
    heights = bump.of(sample.surface - ground)
    crest = heights >= min(bump.top, np.nanmax(heights))
    at_the_edge = bump.of(~ndimage.minimum_filter(floor, 5, mode="nearest"))
    faults = {
        "flat on top": bump.median > _BLOCK * bump.top,
        "small": bump.area < min(_CLEAR_AREA, _CLEAR_PIXELS * sample.pixel_size**2),
        "part of a wall": is_wedge or at_the_edge[crest].mean() > _WALL_CREST,
    }
    return next((fault for fault, holds in faults.items() if holds), None)


def _likeness(shape: Shape) -> float:
    """How near a shape's proportions are to a sitting rodent's; 0 at best."""
    proportions = shape.length / shape.width, shape.top / shape.width, shape.median / shape.top
    return -float(np.abs(np.log(np.divide(proportions, _PROPORTIONS))) @ _WEIGHTS)
