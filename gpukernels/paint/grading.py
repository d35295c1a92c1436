"""How well painted drawings agree with an artist's.

A segment is a 4-connected area of paper, with no gap closed. Those of over 10 pixels count.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukernels.paint.ink import CLEAR, PAPER, packed, read_ink
from gpukernels.regions import Guide, Request, label, sample

_SMALLEST_SEGMENT = 11
# As a packed colour this is invisible, so no paint has it.
_UNDECIDED = 1
_WHITE = 0xFFFFFFFF


class Accuracy(NamedTuple):
    """Shares, from 0 to 1.

    Attributes
    ----------
    segments
        Of the segments, those whose majority colour is exactly the artist's.
    foreground
        The same by area, of all segments that the artist painted, however small.
    wrong
        Of the segments, those with another colour. A blank is neither.
    """

    segments: float
    foreground: float
    wrong: float


class Grade(NamedTuple):
    """Counts, which can be summed over cuts.

    Attributes
    ----------
    segments, right
        All segments, and those whose majority colour is exactly the artist's.
    sure, sure_and_wrong
        The segments of which most is not doubtful, and those of them that are not right.
    pixels, right_pixels
        What the artist painted off the lines, and how much of that has exactly that colour.
    """

    segments: int
    right: int
    sure: int
    sure_and_wrong: int
    pixels: int
    right_pixels: int

    def percentages(self) -> dict[str, float]:
        """``seg``, ``pix`` and ``sure``; and ``sure_wrong``, which is of the sure segments."""
        shares = {
            "seg": (self.right, self.segments),
            "pix": (self.right_pixels, self.pixels),
            "sure": (self.sure, self.segments),
            "sure_wrong": (self.sure_and_wrong, self.sure),
        }
        return {name: 100 * part / max(whole, 1) for name, (part, whole) in shares.items()}


def accuracy(
    lines: NDArray[np.uint8],
    painted: NDArray[np.uint8],
    truth: NDArray[np.uint8],
    blank: NDArray[np.bool_] | None = None,
) -> Accuracy:
    """Pool stacks of RGBA drawings. `blank` marks the pixels that were left undecided."""
    rows = []
    for frame, drawing in enumerate(lines):
        ours, theirs = _colours(painted[frame]), _colours(truth[frame])
        if blank is not None:
            ours[blank[frame]] = _UNDECIDED
        rows.append(_majorities(read_ink(drawing).kinds == PAPER, ours, theirs))
    areas, ours, theirs = np.hstack(rows)
    counts, is_right = areas >= _SMALLEST_SEGMENT, ours == theirs
    return Accuracy(
        float(is_right[counts].mean()),
        float(np.average(is_right, weights=areas * (theirs != CLEAR))),
        float((~is_right & (ours != _UNDECIDED))[counts].mean()),
    )


def grade(
    lines: NDArray[np.uint8],
    painted: NDArray[np.uint8],
    truth: NDArray[np.uint8],
    doubtful: NDArray[np.bool_],
    unscored: NDArray[np.bool_] | None = None,
) -> Grade:
    """Pool stacks of RGBA drawings. `unscored` marks the pixels whose true colour is not known.

    Unlike `accuracy`, this sees a segment that is only partly wrong.
    """
    counts = np.zeros(len(Grade._fields), int)
    for frame, drawing in enumerate(lines):
        paper = read_ink(drawing).kinds == PAPER
        if unscored is not None:
            paper &= ~unscored[frame]
        ours, theirs = _colours(painted[frame]), _colours(truth[frame])
        is_paint = paper & (theirs != (CLEAR if (theirs == CLEAR).any() else _WHITE))
        table = _majorities(paper, ours, theirs, doubtful[frame].astype(np.uint32))
        _, our_colours, their_colours, doubts = table[:, table[0] >= _SMALLEST_SEGMENT]
        is_right, is_sure = our_colours == their_colours, doubts == 0
        counts[0] += len(is_right)
        marks = is_right, is_sure, is_sure & ~is_right, is_paint, is_paint & (ours == theirs)
        counts[1:] += [np.count_nonzero(each) for each in marks]
    return Grade(*counts.tolist())


def _colours(cel: NDArray[np.uint8]) -> NDArray[np.uint32]:
    return np.where(cel[..., 3], packed(cel), np.uint32(CLEAR))


def _majorities(paper: NDArray[np.bool_], *images: NDArray[np.uint32]) -> NDArray[Any]:
    """A column for each segment: its area, then its commonest value in each image."""
    index = label(paper, dense=False, device="cpu")
    requests = [Request(index.runs_of(segment + 1)) for segment in range(index.count)]
    winners = [[s.winner for s in sample(Guide(image), requests, device="cpu")] for image in images]
    return np.array([index.areas[1:], *winners], np.int64)
