"""Cutting a drawing into regions, as if its small gaps were closed.

Kernels find where a square fits and spread labels. What lies between works on tables of runs.
"""

from collections.abc import Collection, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from gpukernels._checks import whole_number
from gpukernels.device.arrays import Array, to_host
from gpukernels.paint.backends import as_images, as_runs, routed
from gpukernels.paint.ink import MAIN, PAPER
from gpukernels.regions import Session

LARGEST_HOLE = 4
# Matching takes time and memory as the square of this. Beyond it, the smallest count as holes.
MOST_REGIONS = 1000
_TIP_RADIUS = 10

_KINDS_OF_PAPER, _KINDS_OF_TRACE = range(PAPER, MAIN), range(MAIN + 1, 256)
_ANY_KIND, _NOT_ZERO = range(256), range(1, 256)
_TOP_BIT = np.uint32(1 << 31)


class Pieces(NamedTuple):
    """Areas after a cut.

    Attributes
    ----------
    labels
        (rows, cols) int32, from 1: first the areas that stay whole, in their order, then the
        pieces of the others. 0 is in no area.
    parents
        For each label, the area that it is or is a piece of. ``parents[0]`` is 0.
    """

    labels: NDArray[np.int32]
    parents: NDArray[np.intp]


class _Runs(NamedTuple):
    """Runs (y, x0, x1), and a label for each."""

    runs: NDArray[np.int32]
    labels: NDArray[Any]

    def starts(self) -> NDArray[np.int64]:
        """The first pixel of each, as a number that grows in raster order."""
        return np.asarray(self.runs[:, 0].astype(np.int64) << 32 | self.runs[:, 1])

    def at(self, pixels: NDArray[np.int64]) -> NDArray[Any]:
        """The labels of pixels that lie on these runs, which must be in raster order."""
        return np.asarray(self.labels[np.searchsorted(self.starts(), pixels, side="right") - 1])

    def renumbered(self, numbers: NDArray[np.int32]) -> "_Runs":
        """Without those whose new number is 0."""
        labels = numbers[self.labels]
        return _Runs(self.runs.compress(labels > 0, axis=0), labels[labels > 0])


def find_territories(
    kinds: NDArray[np.uint8], gap: int, session: Session | None
) -> NDArray[np.int32]:
    """Give every pixel to a region, numbered from 0. Lines and holes go to the nearest.

    Paper is cut wherever a square of side ``2 * gap + 1`` cannot slide through, and each piece
    then grows back to the lines. That seals slanted gaps too, which a plain closing misses.
    Holes are marked as main lines in `kinds`.
    """
    (image,), gap = as_images(kinds=(kinds, np.uint8)), whole_number("gap", gap, 0)
    # A region too thin for the full square can still be cut off by the smallest.
    windows = [(radius, radius) for radius in _fitting({gap, 1} if gap else (), image.shape)]

    def work(backend: ModuleType) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        walls = backend.upload(image)
        paper = backend.label_cores(walls, 0, 0)
        is_kept = _largest(paper.areas, LARGEST_HOLE + 1, MOST_REGIONS)
        holes = paper.runs[~is_kept[paper.run_labels]]
        if not is_kept.any():
            return np.zeros(image.shape, np.int32), holes
        areas = _Runs(paper.runs, _numbered(is_kept)[paper.run_labels])
        seeds, _ = _seeds(backend, walls, areas, windows, (2 * gap + 1) ** 2, MOST_REGIONS)
        labels = backend.fill_runs(image.shape, -1, seeds.runs, seeds.labels - 1)
        # Trace lines before main ones, so that none is taken across a main line.
        for allowed in (_KINDS_OF_PAPER, _KINDS_OF_TRACE, _ANY_KIND):
            backend.spread(labels, -1, walls, allowed)
        return to_host(labels), holes

    territories, holes = routed(session, "closing", [image.size], work)
    ys, starts, stops = holes.T
    lengths = stops - starts
    xs = np.arange(lengths.sum()) + np.repeat(stops - np.cumsum(lengths), lengths)
    kinds[np.repeat(ys, lengths), xs] = MAIN
    return territories


def cut_at_necks(
    areas: NDArray[Any],
    radii: Sequence[int],
    session: Session | None = None,
    *,
    least: int = 1,
    most: int = MOST_REGIONS,
) -> Pieces:
    """Cut each area wherever a square of side ``2 * radius + 1`` cannot slide through.

    A *core* is a connected set of places where the square lies within one area; it may overhang
    the border. An area with several cores is shared among them by `spread`.

    Parameters
    ----------
    areas
        (rows, cols) connected areas, numbered from 1, and 0 for what is not to be cut. They may
        touch each other.
    radii
        The widest is tried first. A narrower one adds the cores that hold none found so far.
    session
        Chooses the back end. Without one it is the CPU.
    least
        A core counts if it has this many places.
    most
        The smallest cores are left out, as far as they could take the labels beyond this number.

    Examples
    --------
    >>> areas = np.array([[1, 1, 0, 1, 1], [1, 1, 1, 1, 1]])
    >>> cut_at_necks(areas, [1]).labels
    array([[1, 1, 0, 2, 2],
           [1, 1, 2, 2, 2]], dtype=int32)
    """
    _check_labels("areas", areas, max(areas.size, MOST_REGIONS))
    (image,) = as_images(areas=(areas, np.int32))
    radii = [whole_number("A radius", radius) for radius in radii]
    least, most = whole_number("least", least), whole_number("most", most, 0)
    # A square lies within one area if all its 2 x 2 blocks do, and `mark_walls` marks a corner.
    windows = [(radius, radius - 1) for radius in _fitting(radii, image.shape)]

    def work(backend: ModuleType) -> Pieces:
        zones, is_inside = backend.upload(image), backend.upload((image != 0).view(np.uint8))
        changes, n_runs = backend.list_changes(zones, is_inside)
        starts = to_host(changes)[:n_runs]
        runs = _Runs(as_runs(starts, image.shape), image.reshape(-1)[starts])
        seeds, parents = _seeds(backend, backend.mark_walls(zones), runs, windows, least, most)
        labels = backend.fill_runs(image.shape, 0, *seeds)
        backend.spread(labels, 0, is_inside, _NOT_ZERO, zones)
        return Pieces(to_host(labels), parents)

    return routed(session, "cutting", [image.size], work)


def _fitting(radii: Collection[int], shape: tuple[int, ...]) -> list[int]:
    """The widest first. Any square that covers the whole image does the same."""
    return [min(radius, max(shape)) for radius in sorted(radii, reverse=True)]


def _seeds(
    backend: ModuleType,
    walls: Array,
    areas: _Runs,
    windows: Sequence[tuple[int, int]],
    least: int,
    most: int,
) -> tuple[_Runs, NDArray[np.intp]]:
    """The areas that stay whole and the cores of the others, and the area of each new label."""
    is_area = np.bincount(areas.labels) > 0
    is_area[0] = False
    cores, pixels = [], np.zeros(0, np.int64)  # One pixel stands for each core.
    for window in windows:
        found = backend.label_cores(walls, *window)
        runs, sizes = _Runs(found.runs, found.run_labels), found.areas.copy()
        samples = np.zeros(len(sizes), np.int64)
        samples[runs.labels] = runs.starts()
        sizes[runs.at(pixels)] = 0
        is_new = _largest(sizes, least, max(0, most - int(is_area.sum()) - len(pixels) - 1))
        cores.append(runs.renumbered(_numbered(is_new, len(pixels))))
        pixels = np.r_[pixels, samples[is_new]]
    owners = np.r_[0, areas.at(pixels)].astype(np.intp)
    is_cut = is_area & (np.bincount(owners, minlength=len(is_area)) > 1)
    is_whole = is_area & ~is_cut
    numbers = _numbered(is_cut[owners], int(is_whole.sum()))
    seeds = [areas.renumbered(_numbered(is_whole)), *(each.renumbered(numbers) for each in cores)]
    parents = np.r_[0, np.flatnonzero(is_whole), owners[is_cut[owners]]]
    return _Runs(*map(np.concatenate, zip(*seeds, strict=True))), parents


def _numbered(is_chosen: NDArray[np.bool_], after: int = 0) -> NDArray[np.int32]:
    return np.where(is_chosen, after + np.cumsum(is_chosen), 0).astype(np.int32)


def spread(
    labels: NDArray[Any], allowed: NDArray[np.bool_], session: Session | None = None
) -> NDArray[Any]:
    """Give each allowed pixel that is 0 the label that is the fewest steps away through them.

    Steps are 4-connected, and the largest label wins a tie. Labels may be up to 2**32 - 1, so
    packed colours will do. Without a session, the CPU does the work.

    Examples
    --------
    >>> spread(np.array([[3, 0, 0, 0, 5, 0]]), np.array([[0, 1, 1, 1, 0, 0]], bool))
    array([[3, 3, 5, 5, 5, 0]])
    """
    _check_labels("labels", labels, 2**32 - 1)
    # The kernels compare as int32. Flipping the top bit keeps the order of wider labels.
    is_wide = not np.can_cast(labels.dtype, np.int32)
    signed = (labels.astype(np.uint32) ^ _TOP_BIT).view(np.int32) if is_wide else labels
    image, mask = as_images(labels=(signed, np.int32), allowed=(allowed, np.bool_))

    def work(backend: ModuleType) -> NDArray[Any]:
        filled, kinds = backend.writable_copy(image), backend.upload(mask.view(np.uint8))
        backend.spread(filled, -(2**31) if is_wide else 0, kinds, _NOT_ZERO)
        return to_host(filled)

    filled = routed(session, "spreading", [image.size], work)
    if is_wide:
        filled = filled.view(np.uint32) ^ _TOP_BIT
    return filled.astype(labels.dtype.newbyteorder("="), copy=False)


def _check_labels(name: str, labels: NDArray[Any], highest: int) -> None:
    if labels.dtype.kind not in "biu":
        raise TypeError(f"{name} must be integers, not {labels.dtype}.")
    lowest, found = int(labels.min(initial=0)), int(labels.max(initial=0))
    if lowest < 0 or found > highest:
        raise ValueError(f"{name} must lie from 0 to {highest:,}, not {lowest} to {found}.")


def extend_lines(kinds: NDArray[np.uint8], reach: int) -> None:
    """Continue each line that ends within `reach` of a border, heading for it, as a main line."""
    drawn = kinds != PAPER
    for turns in range(4):
        lines, marks = np.rot90(drawn, turns), np.rot90(kinds, turns)
        for y, x, slope in _ends_facing_up(lines, reach):
            ys = np.arange(y - 1, -1, -1)
            xs = np.rint(x + slope * (y - ys)).astype(int)
            ys, xs = (at[(xs >= 0) & (xs < lines.shape[1])] for at in (ys, xs))
            if not lines[ys, xs].any():
                marks[ys, xs] = MAIN


def _ends_facing_up(lines: NDArray[np.bool_], reach: int) -> list[tuple[int, int, float]]:
    """Tips that one stroke leads up to, with the columns that it moves for each row."""
    r = _TIP_RADIUS
    strip = np.pad(lines[: reach + r + 1], r)
    has_line_above = np.roll(ndimage.maximum_filter1d(strip, 5, axis=1), 1, axis=0)
    tips, n_tips = ndimage.label(strip & ~has_line_above)
    ends = []
    for rows, cols in ndimage.find_objects(tips, n_tips):
        y, x = rows.start, (cols.start + cols.stop - 1) // 2
        near = ndimage.label(strip[y - r : y + r + 1, x - r : x + r + 1], np.ones((3, 3)))[0]
        leaving = near == near[r, r]
        leaving[1:-1, 1:-1] = False
        if y - r <= reach and ndimage.label(leaving)[1] == 1 and leaving.sum() <= r:
            dy, dx = np.argwhere(leaving).mean(axis=0) - r
            if abs(dx) <= dy:
                ends.append((y - r, x - r, -dx / dy))
    return ends


def _largest(areas: NDArray[np.int64], least: int, most: int) -> NDArray[np.bool_]:
    """Which labels have at least `least` pixels and are among the `most` largest."""
    is_chosen = np.zeros(len(areas), bool)
    is_chosen[1 + np.argsort(-areas[1:], kind="stable")[:most]] = True
    return is_chosen & (areas >= least)
