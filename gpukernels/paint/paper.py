"""Telling ink from paper that may be white, grainy, rubbed out or compressed."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

#: Of 255. Ink as faint as this cannot be seen, and bounds nothing.
FAINT = 8
_DARKEST_PAPER = 48
_NOISE_SPREADS = 6
# White is paper if it mostly reaches this far each way. A white line does not.
_WIDER_THAN_A_LINE = 6
# Ringing is looked for this far from the lines, and found if this share of places has some.
_RINGING_REACH, _RINGING_SHARE = 4, 0.08
# It is at most this many times its usual height, and this share of the ink's.
_RINGING_PEAK, _RINGING_LIMIT = 4, 0.25
_MOST_PROBES = 4000
_SIDES = np.array([(0, 1), (0, -1), (1, 0), (-1, 0)])
_NEIGHBOURS = np.vstack([_SIDES, [(1, 1), (1, -1), (-1, 1), (-1, -1)]])


class Inked(NamedTuple):
    """The flat index and the RGBA of each inked pixel. On white paper those are opaque."""

    pixels: NDArray[np.intp]
    colours: NDArray[np.uint8]
    is_on_white: bool
    is_noisy: bool


def find_ink(drawing: NDArray[np.uint8]) -> Inked:
    """All that is not paper in an RGBA drawing."""
    flat, coverage = drawing.reshape(-1, 4), np.ascontiguousarray(drawing[..., 3])
    is_on_white, is_noisy = bool(coverage.min() == 255), False
    pixels = np.empty(0, np.intp) if is_on_white else np.flatnonzero(coverage != 0)
    if is_on_white or _has_white_paper(drawing, some_of(pixels)):
        is_opaque = coverage[::5, ::7] == 255
        if not is_on_white:
            flat, is_on_white = _flattened(flat), True
        lightest = np.minimum(np.minimum(flat[:, 0], flat[:, 1]), flat[:, 2])
        coverage = (255 - lightest).reshape(coverage.shape)
        coverage[coverage <= _darkest_paper(coverage[::5, ::7][is_opaque])] = 0
        pixels = np.flatnonzero(coverage != 0)
        if ringing := _ringing(coverage, pixels):
            pixels, is_noisy = pixels[coverage.reshape(-1)[pixels] > ringing], True
    is_kept = coverage.reshape(-1)[pixels] > FAINT
    faint = np.flatnonzero(~is_kept)
    for step in _NEIGHBOURS:  # The fringe of a soft line is a part of it.
        is_kept[faint] |= beside(coverage, pixels[faint], step) > FAINT
    return Inked(pixels[is_kept], flat[pixels[is_kept]], is_on_white, is_noisy)


def some_of(pixels: NDArray[np.intp]) -> NDArray[np.intp]:
    """A few thousand, spread evenly."""
    return pixels[:: 1 + len(pixels) // _MOST_PROBES]


def moved(shape: tuple[int, ...], pixels: NDArray[np.intp], step: Any) -> NDArray[np.intp]:
    """Flat indices, moved down and across as far as the border."""
    rows, cols = np.divmod(pixels, shape[1])
    rows, cols = (rows + step[0]).clip(0, shape[0] - 1), (cols + step[1]).clip(0, shape[1] - 1)
    return np.asarray(rows * shape[1] + cols)


def beside(image: NDArray[Any], pixels: NDArray[np.intp], step: Any) -> NDArray[Any]:
    """What lies a step down and across from each pixel."""
    return image.reshape(-1, *image.shape[2:])[moved(image.shape, pixels, step)]


def _has_white_paper(drawing: NDArray[np.uint8], drawn: NDArray[np.intp]) -> bool:
    """As when a scan has been moved, or cut out, and left a clear margin."""
    is_wide = np.ones(len(drawn), bool)
    for step in ((0, 0), *(_WIDER_THAN_A_LINE * _SIDES)):
        is_wide &= beside(drawing, drawn, step).min(axis=1) >= 255 - _DARKEST_PAPER
    return bool(3 * is_wide.sum() > len(drawn))


def _flattened(colours: NDArray[np.uint8]) -> NDArray[np.uint8]:
    opaque = np.full_like(colours, 255)
    opaque[:, :3] -= (((255 - colours[:, :3]) * colours[:, 3:].astype("u2") + 127) // 255).astype(
        "u1"
    )
    return opaque


def _darkest_paper(darkness: NDArray[np.uint8]) -> float:
    """Zero for clean paper; for a scan, its tone and its grain."""
    if not len(darkness):
        return 0.0
    lightest, typical = np.percentile(darkness, [10, 40], method="lower").astype(float)
    if typical > _DARKEST_PAPER:
        return 0.0  # mostly ink, so this is not the paper
    grain = np.mean((darkness > 0) & (darkness <= 4)) > 0.1
    return float(typical + _NOISE_SPREADS * max(typical - lightest, grain))


def _ringing(darkness: NDArray[np.uint8], pixels: NDArray[np.intp]) -> float:
    """How dark the specks are that JPEG leaves beside the lines, or 0 if there are none."""
    if not len(pixels):
        return 0.0
    values = darkness.reshape(-1)[pixels]
    limit = _RINGING_LIMIT * float(values.max())
    lines = some_of(pixels[values > limit])
    probes = np.concatenate([moved(darkness.shape, lines, _RINGING_REACH * s) for s in _SIDES])
    around = np.array([beside(darkness, probes, step) for step in ((0, 0), *_NEIGHBOURS)])
    around = around[:, around.max(axis=0) <= limit]
    # A pale fill is flat, and ringing is not.
    specks = around[0, (around[0] > 0) & (around.min(axis=0) < around[0] / 2)]
    if len(specks) <= _RINGING_SHARE * around.shape[1]:
        return 0.0
    return min(limit, _RINGING_PEAK * float(np.percentile(specks, 90)))
