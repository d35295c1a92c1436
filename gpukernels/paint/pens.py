"""Learning from a cut's keys what the studio does with each of its pens."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from gpukernels.paint.ink import (
    MAIN,
    NO_PENS,
    PAPER,
    PURE_PENS,
    SAME_HUE,
    SAME_PAINT,
    Ink,
    Pens,
    alignment,
    is_pure,
    on_white,
    read_ink,
)
from gpukernels.paint.paper import beside, moved, some_of

# A key has changed ink if it differs by this much, which is more than compression does.
_CHANGED = 48
# A pen's solid pixels have this share of its darkness, and a pen has at least so many.
_SOLID, _FEWEST_PIXELS = 0.8, 12
_MOST_PENS, _MOST_SAMPLES = 16, 200_000
# A mark is as wide as so many main lines, over at least this share of its pixels.
_LINES_IN_A_MARK, _NARROWEST_MARK, _WIDE_SHARE = 3, 7, 0.2
# Darker than this in every channel, a filled area is solid ink.
_BLACKISH = 64
_WIDEST_LINE = 24
_WAYS = np.array([(0, 1), (0, -1), (1, 0), (-1, 0)])


class _Pen(NamedTuple):
    colour: NDArray[np.int16]
    goes: bool
    fill_side: int = 0


def learn_pens(keys: Iterable[tuple[NDArray[np.uint8], NDArray[np.uint8]]]) -> Pens:
    """From pairs of an RGBA drawing and its key. Where they disagree, the first counts."""
    found: list[_Pen] = []
    taken = {MAIN}
    for drawing, picture in keys:
        ink = read_ink(drawing)
        taken |= set(np.unique(ink.kinds.reshape(-1)[ink.pixels]).tolist())
        for pen in _pens_of(drawing, picture, ink):
            if all(np.abs(pen.colour - other.colour).max() > SAME_PAINT for other in found):
                found.append(pen)
    if not found:
        return NO_PENS
    kinds = [_kind_for(pen.colour, taken) if pen.goes else MAIN for pen in found]
    colours, _, sides = zip(*found, strict=True)
    return Pens(np.array(colours, np.int16), np.array(kinds, np.uint8), np.array(sides, np.int64))


def has_lines(picture: NDArray[np.uint8], ink: Ink) -> bool:
    """False for a layer of paint alone: under most main lines it is as it is beside them."""
    is_solid = ~ink.traced & (ink.colours[:, 3] >= _SOLID * ink.colours[:, 3].max(initial=0))
    chosen = some_of(np.flatnonzero(is_solid))
    pixels = ink.pixels[chosen]
    ours = beside(picture, pixels, (0, 0))
    is_absent = (ours[:, 3] <= SAME_PAINT) | (ours.min(axis=1) >= 255 - SAME_PAINT)
    for way in _WAYS:
        steps = np.arange(1, _WIDEST_LINE)[:, None]
        path = moved(ink.kinds.shape, pixels, (steps * way[0], steps * way[1]))
        first = (ink.kinds.reshape(-1)[path] == PAPER).argmax(axis=0)
        side = beside(picture, path[first, np.arange(len(pixels))], way)
        is_absent |= np.abs(side.astype(np.int16) - ours).max(axis=1) <= SAME_PAINT
    is_absent &= np.abs(ours.astype(np.int16) - ink.colours[chosen]).max(axis=1) > _CHANGED
    return bool(2 * is_absent.sum() <= len(pixels))


def _pens_of(drawing: NDArray[np.uint8], picture: NDArray[np.uint8], ink: Ink) -> Iterator[_Pen]:
    pixels = ink.pixels[:: 1 + len(ink.pixels) // _MOST_SAMPLES]
    drawn, painted = (on_white(beside(image, pixels, (0, 0))) for image in (drawing, picture))
    change, is_left = np.abs(drawn - painted).max(axis=1, initial=0), np.ones(len(pixels), bool)
    for pen in _marks(drawing, ink, pixels, drawn, change):
        is_left &= np.abs(drawn - pen.colour).max(axis=1) > SAME_PAINT
        yield pen
    if not has_lines(picture, ink):
        return  # Every pen would seem to be painted over.
    darkness = 255 - drawn
    is_left &= alignment(darkness, np.full((1, 3), 255))[:, 0] < SAME_HUE
    n_black = np.count_nonzero(~is_left & (darkness.min(axis=1, initial=255) > 255 - _BLACKISH))
    is_left &= ~ink.traced[:: 1 + len(ink.pixels) // _MOST_SAMPLES]
    for rank in range(_MOST_PENS):
        if is_left.sum() < _FEWEST_PIXELS:
            return
        own = is_left & (
            alignment(darkness, darkness[[_typical(darkness, is_left)]])[:, 0] > SAME_HUE
        )
        is_left &= ~own
        depth = darkness.max(axis=1)
        own &= depth >= _SOLID * np.quantile(depth[own], 0.9) if own.any() else own
        if own.sum() >= _FEWEST_PIXELS:
            is_main = rank == 0 and own.sum() > n_black  # The lines may be drawn in a colour.
            goes = not is_main and np.median(change[own]) > min(_CHANGED, np.median(depth[own]) / 2)
            yield _Pen(np.median(drawn[own], axis=0).astype(np.int16), bool(goes))


def _typical(darkness: NDArray[np.int16], among: NDArray[np.bool_]) -> int:
    """A pixel of the hue that has the most ink."""
    places = np.flatnonzero(among)
    depth = darkness[places].max(axis=1)
    cells = np.rint(8.0 * darkness[places] / depth[:, None].clip(1)).astype(np.intp) @ [81, 9, 1]
    return int(places[np.argmax(depth * (cells == np.bincount(cells, depth).argmax()))])


def _marks(
    drawing: NDArray[np.uint8],
    ink: Ink,
    pixels: NDArray[np.intp],
    drawn: NDArray[np.int16],
    change: NDArray[np.int16],
) -> Iterator[_Pen]:
    """The colours that fill areas of the drawing, and that the key has painted over."""
    side = max(_NARROWEST_MARK, round(_LINES_IN_A_MARK * _line_width(ink))) | 1
    is_wide = (drawn.max(axis=1, initial=0) > _BLACKISH) & (change > SAME_PAINT)
    for step in side // 2 * np.vstack([_WAYS, [(1, 1), (1, -1), (-1, 1), (-1, -1)]]):
        at = np.flatnonzero(is_wide)
        there = on_white(beside(drawing, pixels[at], step))
        is_wide[at] = np.abs(there - drawn[at]).max(axis=1, initial=0) <= SAME_PAINT
    for _ in range(_MOST_PENS):
        if is_wide.sum() < _FEWEST_PIXELS:
            return
        colours, counts = np.unique(drawn[is_wide], axis=0, return_counts=True)
        colour = colours[counts.argmax()]
        is_alike = np.abs(drawn - colour).max(axis=1) <= SAME_PAINT
        if (is_wide & is_alike).sum() >= _WIDE_SHARE * is_alike.sum():
            yield _Pen(colour, goes=True, fill_side=side)
        is_wide &= ~is_alike


def _line_width(ink: Ink) -> float:
    """Of the dark lines: twice their area over their outline, which filled areas hardly change."""
    lines = np.zeros(ink.kinds.shape, bool)
    lines.reshape(-1)[ink.pixels[on_white(ink.colours).max(axis=1, initial=0) < 2 * _BLACKISH]] = (
        True
    )
    lines &= ~ndimage.minimum_filter(lines, _WIDEST_LINE)
    outline = np.count_nonzero(lines[1:] != lines[:-1]) + np.count_nonzero(
        lines[:, 1:] != lines[:, :-1]
    )
    return 2 * int(np.count_nonzero(lines)) / max(int(outline), 1)


def _kind_for(colour: NDArray[np.int16], taken: set[int]) -> int:
    """That of the pure pen with the nearest hue. A pen of its own avoids those that are `taken`."""
    cosines = alignment(255 - colour[None], 255 - PURE_PENS)[0]
    nearest = (MAIN + 1 + np.argsort(-cosines, kind="stable")).tolist()
    if cosines.max() > SAME_HUE or is_pure(colour[None])[0]:
        return int(nearest[0])
    kind: int = next((kind for kind in nearest if kind not in taken), nearest[0])
    taken.add(kind)
    return kind
