"""Holding pictures to a palette, and finding the colours and the pose on a model sheet."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from gpukernels.paint.closing import spread
from gpukernels.paint.ink import (
    CLEAR,
    MAIN,
    PAPER,
    PURE_PENS,
    SAME_PAINT,
    WHITE,
    Ink,
    difference,
    is_pure,
    packed,
    unpacked,
)
from gpukernels.paint.keys import without_paper

# A colour of a sheet fills a square of this side somewhere. Its lines and lettering do not.
_SWATCH_SIDE = 7
# Compression leaves the flat areas of one paint this far apart.
_SAME_SWATCH = 2
_COLOURS_AT_A_TIME = 1 << 12
_OUTLINE = 2 * SAME_PAINT
_BULK = (15, 85)


def nearest_entries(
    colours: NDArray[np.uint32], palette: NDArray[np.uint32], within: int = SAME_PAINT
) -> NDArray[np.intp]:
    """For each packed colour, the palette's nearest entry if that is `within` reach, or -1."""
    entries = np.full(len(colours), -1)
    for start in range(0, len(colours) if len(palette) else 0, _COLOURS_AT_A_TIME):
        part = slice(start, start + _COLOURS_AT_A_TIME)
        away = difference(colours[part, None], palette)
        entries[part] = np.where(away.min(axis=1) <= within, away.argmin(axis=1), -1)
    return entries


def exchange(
    picture: NDArray[np.uint8], palette: NDArray[np.uint32], others: NDArray[np.uint32]
) -> NDArray[np.uint8]:
    """A picture with `others` in place of the colours near those of `palette`. Alpha stays."""
    solid = packed(picture) | np.uint32(255 << 24)
    distinct = np.unique(solid)
    entries = nearest_entries(distinct, palette | np.uint32(255 << 24))
    new = np.where(entries < 0, distinct, np.append(others, np.uint32(0))[entries])
    changed = unpacked(new[np.searchsorted(distinct, solid)])
    changed[..., 3] = picture[..., 3]
    return np.where(picture[..., 3:] > 0, changed, picture)


def snap(picture: NDArray[np.uint8], palette: NDArray[np.uint32]) -> NDArray[np.uint8]:
    """A painted picture in the palette's own colours, where it is near them. Paper stays."""
    colours = np.append(palette, WHITE)
    return exchange(picture, colours, colours)


def swatches(sheet: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """The packed colours of a model sheet's flat areas, from the top down."""
    values = without_paper(sheet)[0]
    is_flat = ndimage.minimum_filter(values, _SWATCH_SIDE) == ndimage.maximum_filter(
        values, _SWATCH_SIDE
    )
    colours, firsts, counts = np.unique(values[is_flat], return_index=True, return_counts=True)
    kept: list[int] = []
    for entry in np.argsort(-counts, kind="stable").tolist():
        if (
            colours[entry] != CLEAR
            and (difference(colours[kept], colours[entry]) > _SAME_SWATCH).all()
        ):
            kept.append(entry)
    return colours[sorted(kept, key=firsts.__getitem__)]


def pose_of(sheet: NDArray[np.uint8], like: Ink) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """A drawing and its key, both on transparency, made from the largest figure on a model sheet.

    They have the size of the drawing `like`, with the figure over its lines, and its trace pen.
    """
    paints = swatches(sheet)
    values = _fitted(_largest_figure(sheet, paints), like)
    inside = values != CLEAR
    rim = values[inside & ~ndimage.minimum_filter(inside, 3)]
    if not len(rim):
        raise ValueError("it shows no painted figure")
    colours, counts = np.unique(rim, return_counts=True)
    outline = colours[np.argmax(counts * (255.0 - unpacked(colours)[:, :3].mean(axis=1)))]
    paints = paints[difference(paints, outline) > _OUTLINE]
    distinct, which = np.unique(values, return_inverse=True)
    entries = np.where(distinct == CLEAR, len(paints), nearest_entries(distinct, paints))[which]

    is_main = entries < 0
    is_edge = (entries != ndimage.maximum_filter(entries, 3)) & ~is_main
    is_main |= is_edge & ndimage.maximum_filter(~inside, 3)
    traces = like.kinds[like.kinds > MAIN]
    pen = PURE_PENS[np.bincount(traces).argmax() - MAIN - 1] if len(traces) else (0, 0, 0)
    drawing = np.zeros((*values.shape, 4), np.uint8)
    drawing[is_edge], drawing[is_main] = (*pen, 255), (0, 0, 0, 255)
    key = np.where(is_main, outline, np.append(paints, np.uint32(CLEAR))[entries])
    return drawing, unpacked(key)


def _largest_figure(sheet: NDArray[np.uint8], paints: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Without the pure-coloured lines that lead from the swatches to it."""
    values = without_paper(sheet)[0]
    distinct, which = np.unique(values, return_inverse=True)
    is_pointer = is_pure(unpacked(distinct)) & (nearest_entries(distinct, paints) < 0)
    numbers = spread(np.where(is_pointer[which], 0, which + 1).astype(np.int32), is_pointer[which])
    values = distinct[np.maximum(numbers - 1, 0)]
    parts, count = ndimage.label(values != CLEAR, np.ones((3, 3)))
    if not count:
        return np.asarray(values)
    return np.where(parts == 1 + np.bincount(parts.ravel())[1:].argmax(), values, np.uint32(CLEAR))


def _fitted(figure: NDArray[np.uint32], like: Ink) -> NDArray[np.uint32]:
    """Scaled and moved onto the lines of another drawing, but no farther than its border."""
    shape, whole = np.array(like.kinds.shape), np.argwhere(figure != CLEAR)
    if not len(whole):
        return np.zeros(shape, np.uint32)
    lines = np.argwhere(like.kinds != PAPER)
    edges = np.argwhere(figure != ndimage.maximum_filter(figure, 3))
    # Notes and peg holes lie far from a figure, and are a small part of the ink.
    ours, theirs = (
        np.percentile(each if len(each) else [0 * shape, shape], _BULK, axis=0)
        for each in (edges, lines)
    )
    first, stop = whole.min(axis=0) - 1, whole.max(axis=0) + 2
    scale = np.sqrt((np.ptp(theirs, axis=0) + 1).prod() / (np.ptp(ours, axis=0) + 1).prod())
    scale = min(scale, (shape / (stop - first)).min())
    offset = np.clip(ours.mean(axis=0) - theirs.mean(axis=0) / scale, stop - shape / scale, first)
    moved = ndimage.affine_transform(figure, [1 / scale] * 2, offset, tuple(shape), order=0)
    return np.asarray(moved)
