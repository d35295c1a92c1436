"""Telling lines from paper, and main lines from colour-trace lines."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Kinds of pixel. A trace line is MAIN plus its high channels as bits: red 1, green 2, blue 4.
PAPER, MAIN = 0, 1
N_KINDS = 8

# Paper as a packed colour, and how far noise may take a channel from its paint.
CLEAR = 0
SAME_PAINT = 12

_DARK, _LOW, _HIGH = 48, 60, 215
# Anti-aliasing gives dozens of shades of each pen.
_MOST_HARD_COLOURS = 12
_NOISE_SPREADS = 6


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


def packed(rgba: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """Each RGBA as one number, with red in the lowest byte."""
    return np.ascontiguousarray(rgba).view("<u4")[..., 0]


def unpacked(values: NDArray[Any]) -> NDArray[np.uint8]:
    """The inverse of `packed`."""
    return np.ascontiguousarray(values, "<u4")[..., None].view(np.uint8)


def difference(one: Any, other: Any) -> NDArray[np.int16]:
    """The largest difference in any channel between packed colours."""
    return np.asarray(np.abs(unpacked(one).astype(np.int16) - unpacked(other)).max(axis=-1))


def read_ink(drawing: NDArray[np.uint8], threshold: float = 0.0) -> Ink:
    """Find the lines of an RGBA drawing: where ink covers more than `threshold` of a pixel."""
    on_white = bool(drawing[..., 3].min() == 255)
    if on_white:
        darkness = 255 - np.minimum(np.minimum(drawing[..., 0], drawing[..., 1]), drawing[..., 2])
        pixels = np.flatnonzero(darkness > _darkest_paper(darkness))
    else:
        pixels = np.flatnonzero(drawing[..., 3])
    colours = drawing.reshape(-1, 4)[pixels]
    coverage = 255 - colours[:, :3].min(axis=1) if on_white else colours[:, 3]
    if on_white and _is_soft(unpacked(np.unique(packed(colours)))):
        colours = _lifted_off_white(colours)

    traced = _is_trace(colours)
    kinds = np.zeros(drawing.shape[:2], np.uint8)
    pens = MAIN + traced * ((colours[:, :3] >= _HIGH) * [1, 2, 4]).sum(axis=1)
    kinds.reshape(-1)[pixels] = pens * (coverage > 255 * threshold)
    return Ink(kinds, pixels, colours, traced)


def over(ink: NDArray[np.uint8], fill: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """(n, 4) `ink` laid over `fill`. Solid ink, and any ink on transparency, is unchanged."""
    cover = ink[:, 3:] / 255
    showing = (1 - cover) * fill[:, 3:] / 255
    alpha = cover + showing
    rgb = (ink[:, :3] * cover + fill[:, :3] * showing) / np.maximum(alpha, 1e-9)
    return np.asarray(np.rint(np.hstack([rgb, 255 * alpha])), np.uint8)


def _darkest_paper(darkness: NDArray[np.uint8]) -> float:
    """Zero for clean paper; for a scan, its tone and its grain."""
    sparse = darkness[::5, ::7]
    lightest, typical = np.percentile(sparse, [10, 40], method="lower").astype(float)
    if typical > _DARK:
        return 0.0  # mostly ink, so this is not the paper
    grain = np.mean((sparse > 0) & (sparse <= 4)) > 0.1
    return float(typical + _NOISE_SPREADS * max(typical - lightest, grain))


def _is_trace(colours: NDArray[Any]) -> NDArray[np.bool_]:
    high, low = colours[:, :3] >= _HIGH, colours[:, :3] <= _LOW
    return np.asarray((high | low).all(axis=1) & high.any(axis=1) & low.any(axis=1))


def _is_soft(distinct: NDArray[np.uint8]) -> bool:
    """Whether a drawing on white is anti-aliased: it has many colours, or tints of one."""
    if len(distinct) > _MOST_HARD_COLOURS:
        return True
    hues = _unmixed(distinct, 255 - distinct[:, :3].min(axis=1))[:, :3].astype(int)
    return bool((np.abs(hues[:, None] - hues).max(axis=2) <= _DARK).sum() > len(hues))


def _lifted_off_white(colours: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """The ink that looks like this on white. The darkest of the main line counts as solid."""
    coverage = 255.0 - colours[:, :3].min(axis=1)
    is_main = ~_is_trace(_unmixed(colours, coverage))
    coverage[is_main] *= 255 / coverage[is_main].max(initial=1)
    coverage[colours[:, :3].max(axis=1) <= _DARK] = 255
    return _unmixed(colours, coverage)


def _unmixed(colours: NDArray[np.uint8], alpha: NDArray[Any]) -> NDArray[np.uint8]:
    rgb = 255 - (255 - colours[:, :3]) * (255 / alpha[:, None])
    return np.asarray(np.rint(np.column_stack([rgb, alpha])).clip(0, 255), np.uint8)
