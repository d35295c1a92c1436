"""What a key says: the colour of each region, and what becomes of the trace lines."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from gpukernels.paint.finishes import NO_FINISHES, observe_finishes
from gpukernels.paint.ink import CLEAR, SAME_PAINT, WHITE, Ink, difference, packed, unpacked
from gpukernels.paint.sheet import Indices, Sheet
from gpukernels.paint.traces import observe_traces
from gpukernels.regions import Guide, Request, Session

_ALPHA_NOISE = 15
# A colour read from noise joins another that is this near in every channel.
_COLOUR_NOISE = 4
_AN_EDGE = 24
_EDGE_SLACK = 2
# Where a gap was closed, the painter's edge and ours may differ by fewer pixels than this.
_LEAST_PATCH = 20


class Key(NamedTuple):
    """A key, read against its drawing. Colours are packed, with `CLEAR` for paper.

    Attributes
    ----------
    colours, noisy
        For each region its majority colour, and whether that had to be estimated.
    paper
        The RGBA that the key has for paper.
    traces
        From `observe_traces`.
    fit
        The share of the key's edges that lie along the drawing's lines.
    finishes
        From `observe_finishes`.
    loose
        Of the paint that no line bounds: its pixels, and the x, y and colour of its largest patch.
    """

    colours: NDArray[np.uint32]
    noisy: NDArray[np.bool_]
    paper: NDArray[np.uint8]
    traces: Indices
    fit: NDArray[np.float64]
    finishes: Indices
    loose: Indices


def without_paper(picture: NDArray[np.uint8]) -> tuple[NDArray[np.uint32], bool]:
    """A painted picture's packed colours with `CLEAR` for paper, and whether that was white."""
    is_opaque = bool(picture[..., 3].min() >= 255 - _ALPHA_NOISE)
    is_paper = packed(picture) == WHITE if is_opaque else picture[..., 3] <= _ALPHA_NOISE
    return np.where(is_paper, np.uint32(CLEAR), packed(picture)), is_opaque


def read_key(
    picture: NDArray[np.uint8], sheet: Sheet, session: Session, ink: Ink | None = None
) -> Key:
    """Read the RGBA `picture` that is the painted form of `sheet`.

    With the drawing's `ink`, the colours that its main lines are finished in are read too.
    """
    values, is_opaque = without_paper(picture)
    is_paper = values == CLEAR
    guide = Guide(values, np.zeros(values.shape, np.uint8))
    found = session.sample(guide, [Request(runs) for runs in sheet.runs])
    colours = np.array([each.winner for each in found], np.uint32)
    noisy = np.array([2 * each.count <= each.usable for each in found])
    for region in np.flatnonzero(noisy):
        pixels = np.concatenate([picture[y, x0:x1] for y, x0, x1 in sheet.runs[region]])
        colours[region] = _typical_colour(pixels, is_opaque, colours[region])

    paper = np.array([255, 255, 255, 255 * is_opaque], np.uint8)
    if not is_opaque and is_paper.any():
        paper[:3] = np.median(picture.reshape(-1, 4)[np.flatnonzero(is_paper)[::101], :3], axis=0)
    edges = _edges(picture if is_opaque else unpacked(values))
    near_lines = ndimage.maximum_filter(sheet.lines, 2 * _EDGE_SLACK + 1)
    fit = near_lines[edges].mean() if edges.any() else 1.0
    return Key(
        colours=colours,
        noisy=noisy,
        paper=paper,
        traces=observe_traces(sheet, values, colours),
        fit=np.asarray(fit),
        finishes=NO_FINISHES if ink is None else observe_finishes(sheet, ink, values, colours),
        loose=_loose_paint(values, colours[sheet.territories], ~near_lines, is_opaque),
    )


def _loose_paint(
    values: NDArray[np.uint32], fills: NDArray[np.uint32], inner: NDArray[np.bool_], is_opaque: bool
) -> Indices:
    """Patches whose colour is not their region's. Noise leaves no patch of 3 x 3."""
    is_off = inner & (values != fills)
    ours, theirs = values[is_off], fills[is_off]
    if is_opaque:
        ours, theirs = (np.where(each == CLEAR, WHITE, each) for each in (ours, theirs))
    is_off[is_off] = difference(ours, theirs) > SAME_PAINT
    if is_off.sum() < _LEAST_PATCH:
        return np.zeros(4, np.int64)
    patches, _ = ndimage.label(ndimage.minimum_filter(is_off, 3))
    areas = np.bincount(patches[is_off], minlength=2)[1:]
    if areas.max() < _LEAST_PATCH:
        return np.zeros(4, np.int64)
    ys, xs = np.nonzero(patches == 1 + areas.argmax())
    middle = np.hypot(ys - ys.mean(), xs - xs.mean()).argmin()
    return np.array(
        [is_off.sum(), xs[middle], ys[middle], values[ys[middle], xs[middle]]], np.int64
    )


def common_palette(
    keys: Sequence[Key], areas: Sequence[Indices]
) -> tuple[NDArray[np.uint32], list[Indices]]:
    """The colours of a cut, `CLEAR` first, and for each key the entry of each region."""
    colours = np.concatenate([key.colours for key in keys])
    noisy = np.concatenate([key.noisy for key in keys])
    settled = list(np.unique(np.r_[np.uint32(CLEAR), colours[~noisy]]))
    by_size = np.argsort(-np.concatenate(areas), kind="stable")
    for region in by_size[noisy[by_size]]:
        away = difference(np.array(settled), colours[region])
        if away.min() <= _COLOUR_NOISE:
            colours[region] = settled[away.argmin()]
        else:
            settled.append(colours[region])
    palette = np.sort(settled)
    ends = np.cumsum([len(key.colours) for key in keys])
    return palette, np.split(np.searchsorted(palette, colours), ends[:-1])


def _typical_colour(pixels: NDArray[np.uint8], is_opaque: bool, commonest: int) -> int:
    """The median of the largest cluster: in noise, the commonest value is only near the truth."""
    values = packed(pixels)
    tried = values[:: max(1, len(values) // 16)]
    some = values[:: max(1, len(values) // 512)]
    centre = tried[(difference(tried[:, None], some) <= SAME_PAINT).sum(axis=1).argmax()]
    cluster = pixels[difference(values, centre) <= SAME_PAINT]
    if (cluster == cluster[0]).all():
        return commonest  # several flat colours, and no noise
    colour = np.rint(np.median(cluster, axis=0)).astype(np.uint8)
    if colour[3] >= 255 - _ALPHA_NOISE:
        colour[3] = 255
    if is_opaque and difference(packed(colour), WHITE) <= _COLOUR_NOISE:
        return CLEAR
    return CLEAR if colour[3] <= _ALPHA_NOISE else int(packed(colour))


def _edges(picture: NDArray[np.uint8]) -> NDArray[np.bool_]:
    values = packed(picture)
    edges = np.zeros(values.shape, bool)
    for image, marks in ((values, edges), (values.T, edges.T)):
        changes = np.nonzero(image[1:] != image[:-1])
        marks[changes] |= difference(image[1:][changes], image[:-1][changes]) > _AN_EDGE
    return edges
