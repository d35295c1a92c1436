"""A finished cel, and its layers, from a drawing and the colours of its regions."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukernels.paint.colouring import Style
from gpukernels.paint.finishes import finished_lines
from gpukernels.paint.ink import CLEAR, Ink, over, packed, unpacked
from gpukernels.paint.keys import without_paper
from gpukernels.paint.pens import has_lines
from gpukernels.paint.sheet import Sheet
from gpukernels.paint.traces import line_sides, recolour_traces


class Cel(NamedTuple):
    """Each is (rows, cols, 4) RGBA. `painted` is `lines` over `paint` over the paper."""

    painted: NDArray[np.uint8]
    paint: NDArray[np.uint8]
    lines: NDArray[np.uint8]


def render(
    ink: Ink,
    sheet: Sheet,
    colours: NDArray[np.uint32],
    is_blank: NDArray[np.bool_],
    style: Style,
) -> Cel:
    """Paint reaches under the lines, so that soft ones leave no seam.

    A trace line stays as drawn between two blank regions, since it is still needed to fill them.
    """
    paper, blank = packed(style.paper), packed(style.paper * np.array([1, 1, 1, 0], np.uint8))
    fills = np.where(is_blank, np.uint32(CLEAR), colours)
    shown = np.where(is_blank, blank, np.where(colours == CLEAR, paper, colours))
    paint, cel = (each.take(sheet.territories).reshape(-1) for each in (fills, shown))

    pixels, nearer, farther = line_sides(sheet)
    pens = sheet.kinds.reshape(-1)[pixels]
    recoloured = recolour_traces(pens, colours[nearer], colours[farther], style.traces)
    is_decided = ~(is_blank[nearer] | is_blank[farther])
    paint[pixels[is_decided]] = recoloured[is_decided]
    cel[pixels[is_decided]] = np.where(recoloured == CLEAR, paper, recoloured)[is_decided]

    is_kept = ~ink.traced
    if is_blank.any():
        is_kept |= np.isin(ink.pixels, pixels[is_blank[nearer] & is_blank[farther]])
    drawn, inks = ink.pixels[is_kept], finished_lines(sheet, ink, colours, style.finishes)[is_kept]
    lines = np.zeros_like(paint)
    lines[drawn], cel[drawn] = packed(inks), packed(over(inks, unpacked(cel[drawn])))
    return Cel(*(unpacked(each.reshape(sheet.kinds.shape)) for each in (cel, paint, lines)))


def render_key(picture: NDArray[np.uint8], ink: Ink, rendered: Cel) -> Cel:
    """A key as it is, with its lines put in if it has none. `rendered` is from its own colours."""
    drawn = rendered.lines[..., 3] > 0
    paint = unpacked(without_paper(picture)[0])
    if has_lines(picture, ink):
        is_solid = (rendered.lines[..., 3] == 255) & (picture[..., 3] == 255)
        rendered.lines[is_solid] = picture[is_solid]
        paint[drawn] = rendered.paint[drawn]
        return Cel(picture, paint, rendered.lines)
    is_bare = np.zeros(drawn.shape, bool)
    is_bare.reshape(-1)[ink.pixels] = packed(paint).reshape(-1)[ink.pixels] == CLEAR
    cel = np.where(is_bare[..., None], rendered.painted, picture)
    cel[drawn & ~is_bare] = over(rendered.lines[drawn & ~is_bare], picture[drawn & ~is_bare])
    paint[is_bare] = rendered.paint[is_bare]
    return Cel(cel, paint, rendered.lines)


def flatten(
    paint: NDArray[np.uint8], lines: NDArray[np.uint8], paper: NDArray[np.uint8]
) -> NDArray[np.uint8]:
    """The cel that has these layers."""
    cel, drawn = np.where(paint[..., 3:] > 0, paint, paper), lines[..., 3] > 0
    cel[drawn] = over(lines[drawn], cel[drawn])
    return cel
