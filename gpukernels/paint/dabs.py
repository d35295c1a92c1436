"""Pictures that are painted only in part: dabs of colour, or a key that is not finished."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from gpukernels.paint.handover import FREE
from gpukernels.paint.ink import CLEAR, PAPER, SAME_PAINT, on_white, read_ink
from gpukernels.paint.keys import without_paper
from gpukernels.paint.sheet import Indices, Sheet

_FEWEST_PIXELS = 4


def painted_share(drawing: NDArray[np.uint8], picture: NDArray[np.uint8]) -> float:
    """How much of the paper that the lines enclose has paint. NaN if they enclose none."""
    areas, _ = ndimage.label(read_ink(drawing).kinds == PAPER)
    open_ones = np.concatenate([[0], areas[0], areas[-1], areas[:, 0], areas[:, -1]])
    enclosed = ~np.isin(areas, open_ones)
    return (
        float(_paint_of(picture, drawing)[enclosed].astype(bool).mean())
        if enclosed.any()
        else np.nan
    )


def read_dabs(picture: NDArray[np.uint8], drawing: NDArray[np.uint8], sheet: Sheet) -> Indices:
    """For each region, the packed colour that `picture` gives it, or `FREE`.

    A dab that strays across a line counts for the region that has the most of it.
    """
    paint = _paint_of(picture, drawing)
    dabs, _ = ndimage.label(paint != CLEAR)
    at = (paint != CLEAR) & ~sheet.lines
    rows = np.column_stack([dabs[at], paint[at], sheet.territories[at]])
    rows, counts = np.unique(rows, axis=0, return_counts=True)
    colours, seen = np.full(sheet.count, FREE, np.int64), set()
    areas = sheet.graph.areas
    for index in np.argsort(-counts, kind="stable"):
        dab, colour, region = rows[index].tolist()
        fills_it = 2 * counts[index] >= areas[region]
        is_its_own = dab not in seen and counts[index] >= _FEWEST_PIXELS
        if colours[region] == FREE and (fills_it or is_its_own):
            colours[region] = colour
        seen.add(dab)
    return colours


def _paint_of(picture: NDArray[np.uint8], drawing: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """Packed colours, with `CLEAR` where the picture has paper or just what was drawn."""
    paint, is_opaque = without_paper(picture)
    at = np.nonzero(paint != CLEAR)
    is_as_drawn = np.abs(on_white(picture[at]) - on_white(drawing[at])).max(axis=1) <= SAME_PAINT
    if not is_opaque:  # White is paint there.
        is_as_drawn &= drawing[at][:, 3] > 0
    paint[tuple(axis[is_as_drawn] for axis in at)] = CLEAR
    return paint
