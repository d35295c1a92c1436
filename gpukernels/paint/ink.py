"""Telling lines from paper, and main lines from colour-trace lines."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from gpukernels.paint.paper import FAINT, find_ink

# Kinds of pixel. A trace line is MAIN plus its high channels as bits: red 1, green 2, blue 4.
PAPER, MAIN = 0, 1
N_KINDS = 8

# Paper and white as packed colours, and how far noise may take a channel from its paint.
CLEAR = 0
WHITE = np.uint32(0xFFFFFFFF)
SAME_PAINT = 12

_DARK, _LOW, _HIGH = 48, 60, 215
# Anti-aliasing gives dozens of shades of each pen.
_MOST_HARD_COLOURS = 12
#: Cosines, as `alignment` gives them: of one pen's tints, and of the pen that ink is taken for.
SAME_HUE, _LIKE_HUE = 0.985, 0.95
# Ink that is so many times as dark as a pen is not from that pen.
_DARKER = 1.3
#: The RGB of each kind of trace line, from MAIN + 1 on.
PURE_PENS = 255 * (np.arange(1, N_KINDS - MAIN)[:, None] >> np.arange(3) & 1)


class Pens(NamedTuple):
    """The inks that a cut's keys have shown, besides black and the pure colours.

    Attributes
    ----------
    colours, kinds
        How each looks on white, and the kind of line that it draws.
    fill_sides
        Where not 0, the pen also marks areas, which hold a square of this side. Those are paper.
    """

    colours: NDArray[np.int16]
    kinds: NDArray[np.uint8]
    fill_sides: NDArray[np.int64]


NO_PENS = Pens(np.zeros((0, 3), np.int16), np.zeros(0, np.uint8), np.zeros(0, np.int64))


class Ink(NamedTuple):
    """The lines of a drawing.

    Attributes
    ----------
    kinds
        (rows, cols) uint8: what bounds regions.
    pixels, colours, traced
        The flat index of all that is drawn, its RGBA as if on transparency, and whether it is a
        colour-trace line. Ink below the threshold is listed too, though it bounds nothing.
    """

    kinds: NDArray[np.uint8]
    pixels: NDArray[np.intp]
    colours: NDArray[np.uint8]
    traced: NDArray[np.bool_]

    def sparse(self) -> dict[str, NDArray[Any]]:
        """The same with `kinds` at `pixels` alone, which is far smaller than a picture."""
        kinds = self.kinds.reshape(-1)[self.pixels]
        return self._asdict() | {"kinds": kinds, "shape": np.array(self.kinds.shape)}

    @classmethod
    def from_sparse(cls, arrays: Mapping[str, NDArray[Any]]) -> "Ink":
        """The inverse of `sparse`."""
        kinds = np.zeros(arrays["shape"], np.uint8)
        kinds.reshape(-1)[arrays["pixels"]] = arrays["kinds"]
        return cls(kinds, arrays["pixels"], arrays["colours"], arrays["traced"])


def packed(rgba: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """Each RGBA as one number, with red in the lowest byte."""
    return np.ascontiguousarray(rgba).view("<u4")[..., 0]


def unpacked(values: NDArray[Any]) -> NDArray[np.uint8]:
    """The inverse of `packed`."""
    return np.ascontiguousarray(values, "<u4")[..., None].view(np.uint8)


def difference(one: Any, other: Any) -> NDArray[np.int16]:
    """The largest difference in any channel between packed colours."""
    return np.asarray(np.abs(unpacked(one).astype(np.int16) - unpacked(other)).max(axis=-1))


def on_white(rgba: NDArray[np.uint8]) -> NDArray[np.int16]:
    """(..., 3): how these colours look on white paper."""
    return np.asarray(255 - np.rint((255 - rgba[..., :3]) * (rgba[..., 3:] / 255)), np.int16)


def read_ink(drawing: NDArray[np.uint8], threshold: float = 0.0, pens: Pens = NO_PENS) -> Ink:
    """Find the lines of an RGBA drawing: where ink covers more than `threshold` of a pixel."""
    pixels, colours, is_on_white, is_noisy = find_ink(drawing)
    coverage = 255 - colours[:, :3].min(axis=1) if is_on_white else colours[:, 3]
    distinct, which = np.unique(packed(colours), return_inverse=True)
    seen = inks = unpacked(distinct)
    if is_on_white and _is_soft(seen):
        inks = _lifted_off_white(seen)
    pen_kinds = _kinds_of(inks, 255 - on_white(seen), pens, is_noisy)[which]

    kinds = np.zeros(drawing.shape[:2], np.uint8)
    kinds.reshape(-1)[pixels] = pen_kinds * (coverage > max(255 * threshold, FAINT))
    for colour, kind, side in zip(*pens, strict=True):
        if side:
            is_alike = np.abs(on_white(seen) - colour).max(axis=1) <= SAME_PAINT * (1 + is_noisy)
            is_mark = _open_marks(kinds, pixels[is_alike[which]], side, kind)[pixels]
            # Among the many shades of a soft line, some are bound to have the marks' colour.
            is_mark |= is_alike[which] & (len(distinct) <= _MOST_HARD_COLOURS)
            pen_kinds[is_mark] = kind
    is_line = kinds.reshape(-1)[pixels] != PAPER
    kinds.reshape(-1)[pixels[is_line]] = pen_kinds[is_line]
    return Ink(kinds, pixels, inks[which], pen_kinds > MAIN)


def alignment(darkness: NDArray[Any], others: NDArray[Any]) -> NDArray[np.float64]:
    """(n, m) cosines between inks, each given by what it takes from white. Tints have 1."""
    ours, theirs = (
        each / np.linalg.norm(each, axis=-1, keepdims=True).clip(1) for each in (darkness, others)
    )
    return np.asarray((ours[:, None] * theirs).sum(axis=2))


def is_pure(colours: NDArray[Any]) -> NDArray[np.bool_]:
    """Whether each is red, green, blue, cyan, magenta or yellow."""
    high, low = colours[:, :3] >= _HIGH, colours[:, :3] <= _LOW
    return np.asarray((high | low).all(axis=1) & high.any(axis=1) & low.any(axis=1))


def _kinds_of(
    inks: NDArray[np.uint8], darkness: NDArray[Any], pens: Pens, is_noisy: bool
) -> NDArray[np.uint8]:
    """Pure colours are trace lines. The others go by the known pen that has the nearest hue."""
    known, kinds = pens.colours, pens.kinds
    if is_noisy:  # Compression leaves no line pure.
        known, kinds = np.vstack([known, PURE_PENS]), np.r_[kinds, np.arange(MAIN + 1, N_KINDS)]
    theirs, kinds = 255.0 - np.vstack([[0, 0, 0], known]), np.r_[MAIN, kinds]
    cosines = alignment(darkness, theirs)
    if is_noisy:  # JPEG halves the colourfulness of a thin line.
        vivid = 2 * darkness - darkness.mean(axis=1, keepdims=True)
        cosines[:, 1:] = np.maximum(cosines, alignment(vivid, theirs))[:, 1:]
    is_grey = alignment(theirs, theirs[:1])[:, 0] > SAME_HUE
    is_darker = darkness.max(axis=1, initial=0)[:, None] > _DARKER * theirs.max(axis=1)
    cosines[:, 1:][(is_darker | is_grey | (cosines < _LIKE_HUE))[:, 1:]] = -1
    bits = ((inks[:, :3] >= _HIGH) * [1, 2, 4]).sum(axis=1)
    return np.asarray(np.where(is_pure(inks), MAIN + bits, kinds[cosines.argmax(axis=1)]), np.uint8)


def _open_marks(
    kinds: NDArray[np.uint8], pixels: NDArray[np.intp], side: int, kind: int
) -> NDArray[np.bool_]:
    """Make paper of the wide areas among `pixels`, but for a rim where no line bounds them."""
    marks = np.zeros(kinds.shape, bool)
    marks.reshape(-1)[pixels] = True
    marks = ndimage.maximum_filter(ndimage.minimum_filter(marks, side), side)
    kinds[marks] = kind * ndimage.maximum_filter(kinds == PAPER, 3)[marks]
    return np.asarray(marks).reshape(-1)


def over(ink: NDArray[np.uint8], fill: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """(n, 4) `ink` laid over `fill`. Solid ink, and any ink on transparency, is unchanged."""
    cover = ink[:, 3:] / 255
    showing = (1 - cover) * fill[:, 3:] / 255
    alpha = cover + showing
    rgb = (ink[:, :3] * cover + fill[:, :3] * showing) / np.maximum(alpha, 1e-9)
    return np.asarray(np.rint(np.hstack([rgb, 255 * alpha])), np.uint8)


def _is_soft(distinct: NDArray[np.uint8]) -> bool:
    """Whether a drawing on white is anti-aliased: it has many colours, or tints of one."""
    if len(distinct) > _MOST_HARD_COLOURS:
        return True
    hues = _unmixed(distinct, 255 - distinct[:, :3].min(axis=1))[:, :3].astype(int)
    return bool((np.abs(hues[:, None] - hues).max(axis=2) <= _DARK).sum() > len(hues))


def _lifted_off_white(colours: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """The ink that looks like this on white. The darkest of the main line counts as solid."""
    coverage = 255.0 - colours[:, :3].min(axis=1)
    is_main = ~is_pure(_unmixed(colours, coverage))
    coverage[is_main] *= 255 / coverage[is_main].max(initial=1)
    coverage[colours[:, :3].max(axis=1) <= _DARK] = 255
    return _unmixed(colours, coverage)


def _unmixed(colours: NDArray[np.uint8], alpha: NDArray[Any]) -> NDArray[np.uint8]:
    rgb = 255 - (255 - colours[:, :3]) * (255 / alpha[:, None])
    return np.asarray(np.rint(np.column_stack([rgb, alpha])).clip(0, 255), np.uint8)
