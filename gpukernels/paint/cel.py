"""A finished cel from a drawing and the colours of its regions."""

import numpy as np
from numpy.typing import NDArray

from gpukernels.paint.colouring import Style
from gpukernels.paint.ink import CLEAR, Ink, over, packed, unpacked
from gpukernels.paint.sheet import Indices, Sheet
from gpukernels.paint.traces import recolour_traces, trace_sides


def render(
    ink: Ink,
    sheet: Sheet,
    colours: NDArray[np.uint32],
    is_blank: NDArray[np.bool_],
    style: Style,
) -> NDArray[np.uint8]:
    """(rows, cols, 4) RGBA. Paint reaches under the lines, so that soft ones leave no seam.

    A trace line stays as drawn between two blank regions, since it is still needed to fill them.
    """

    def shown(values: Indices) -> Indices:
        return np.where(values == CLEAR, packed(style.paper), values)

    blank = packed(style.paper * np.array([1, 1, 1, 0], np.uint8))
    fills = np.where(is_blank, blank, shown(colours))
    cel = fills[sheet.territories].reshape(-1)

    pixels, nearer, farther = trace_sides(sheet)
    pens = sheet.kinds.reshape(-1)[pixels]
    recoloured = shown(recolour_traces(pens, colours[nearer], colours[farther], style.traces))
    cel[pixels] = np.where(is_blank[nearer] | is_blank[farther], fills[nearer], recoloured)

    is_kept = ~ink.traced | np.isin(ink.pixels, pixels[is_blank[nearer] & is_blank[farther]])
    drawn = ink.pixels[is_kept]
    cel[drawn] = packed(over(ink.colours[is_kept], unpacked(cel[drawn])))
    return unpacked(cel.reshape(sheet.kinds.shape))
