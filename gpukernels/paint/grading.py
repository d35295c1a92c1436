"""How well painted drawings agree with an artist's."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukernels.paint.ink import CLEAR, PAPER, packed, read_ink
from gpukernels.regions import Guide, Request, label, sample

_SMALLEST_SEGMENT = 11


class Accuracy(NamedTuple):
    """Shares, from 0 to 1. A segment is a 4-connected area of paper, with no gap closed.

    Attributes
    ----------
    segments
        Of the segments over 10 pixels, those whose majority colour is exactly the artist's.
    foreground
        The same by area, of all segments that the artist painted.
    wrong
        Of the segments over 10 pixels, those with another colour. A blank is neither.
    """

    segments: float
    foreground: float
    wrong: float


def accuracy(
    lines: NDArray[np.uint8],
    painted: NDArray[np.uint8],
    truth: NDArray[np.uint8],
    blank: NDArray[np.bool_] | None = None,
) -> Accuracy:
    """Pool stacks of RGBA drawings. `blank` marks the pixels that were left undecided."""
    undecided, rows = 1, []  # as a packed colour this is invisible, so no paint has it
    for frame, drawing in enumerate(lines):
        index = label(read_ink(drawing).kinds == PAPER, dense=False, device="cpu")
        requests = [Request(index.runs_of(segment + 1)) for segment in range(index.count)]
        ours, theirs = (
            np.where(c[frame, ..., 3], packed(c[frame]), CLEAR) for c in (painted, truth)
        )
        if blank is not None:
            ours[blank[frame]] = undecided
        winners = [
            [s.winner for s in sample(Guide(v), requests, device="cpu")] for v in (ours, theirs)
        ]
        rows.append(np.column_stack([index.areas[1:], np.array(winners).T]))
    areas, ours, theirs = np.vstack(rows).T
    counts, is_right = areas >= _SMALLEST_SEGMENT, ours == theirs
    return Accuracy(
        float(is_right[counts].mean()),
        float(np.average(is_right, weights=areas * (theirs != CLEAR))),
        float((~is_right & (ours != undecided))[counts].mean()),
    )
