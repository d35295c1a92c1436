"""A drawing as a graph: its regions, their shapes, and the lines along which they meet.

Points are complex numbers, x + iy.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukernels.device.arrays import to_host
from gpukernels.paint.backends import as_images, as_runs, routed
from gpukernels.paint.ink import PAPER
from gpukernels.paint.tables import CODE, DX, DY, LENGTH, X, Y
from gpukernels.regions import LINE, Guide, Session

Floats = NDArray[Any]
Indices = NDArray[Any]

_POINTS_PER_REGION = 96
# Room for the contacts of a few hundred regions. A table that fills up is made larger.
_FIRST_SLOTS = 1 << 12
# What the code of a contact has room for.
_MOST_REGIONS = 1 << 24


class Graph(NamedTuple):
    """What the colours are handed over on. It is small: no images.

    A contact joins two regions along one kind of line, or across a closed gap if its kind is
    `PAPER`. Each is listed in both directions.
    """

    areas: Indices
    boxes: Indices
    centres: Floats
    owners: Indices
    others: Indices
    kinds: Indices
    lengths: Floats
    places: Floats  # the middle of each contact
    normals: Floats  # its mean normal out of the owner, which is short where it curves


class _Scan(NamedTuple):
    """All that is read from the pixels. The rest follows from these short lists."""

    starts: Indices  # the flat index of each run of one territory's paper or lines
    above_seams: Indices  # and of each pixel that lies above another territory
    contacts: Indices  # the rows of the table in `tables`, in the order of their codes


class Strips(NamedTuple):
    """Runs (y, x0, x1) that tile a drawing in raster order, each all paper or all line."""

    runs: Indices
    territories: Indices
    is_line: NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Sheet:
    """A drawing cut into regions.

    Attributes
    ----------
    territories
        (rows, cols): the region of each pixel, or for a line the nearest region.
    kinds
        (rows, cols): paper, or the kind of line.
    session
        Chooses the back end for all work on this drawing. Without one it is the CPU.
    """

    territories: NDArray[np.int32]
    kinds: NDArray[np.uint8]
    session: Session | None = None

    @cached_property
    def count(self) -> int:
        """The number of regions."""
        return int(self.strips.territories.max()) + 1

    @cached_property
    def lines(self) -> NDArray[np.bool_]:
        """Where there is a line of any kind."""
        return np.asarray(self.kinds != PAPER)

    @cached_property
    def strips(self) -> Strips:
        """The whole drawing as runs."""
        runs = as_runs(self._scan.starts, self.kinds.shape)
        starts = runs[:, 0], runs[:, 1]
        return Strips(runs, self.territories[starts].astype(np.int32), self.kinds[starts] != PAPER)

    @cached_property
    def guide(self) -> Guide:
        """For `sample`: values and labels are the territories, and lines have the flag `LINE`."""
        runs, territories, is_line = self.strips
        return Guide._of_labelled_runs(self.kinds.shape, runs, territories, is_line * LINE)

    @cached_property
    def runs(self) -> list[Indices]:
        """The paper of each region, as runs (y, x0, x1)."""
        runs, firsts = self._paper
        return [runs[first:stop] for first, stop in pairwise(firsts.tolist())]

    @cached_property
    def points(self) -> Floats:
        """(regions, n) pixels, spread evenly over each region."""
        runs, firsts = self._paper
        # Uneven steps, or the points of a rectangle could all fall in one column.
        steps = np.arange(_POINTS_PER_REGION)
        shares = (steps + (steps * 0.618 + 0.5) % 1) / _POINTS_PER_REGION
        before = np.r_[0, np.cumsum(runs[:, 2] - runs[:, 1])]
        chosen = before[firsts[:-1], None] + (shares * np.diff(before[firsts])[:, None]).astype(int)
        run = np.searchsorted(before, chosen, side="right") - 1
        return as_points(runs[:, 1][run] + (chosen - before[run]), runs[:, 0][run])

    @cached_property
    def seams(self) -> tuple[Indices, Indices]:
        """The flat indices of all pairs of neighbouring pixels in different territories."""
        (runs, territories, _), (starts, down, _) = self.strips, self._scan
        is_seam = (territories[1:] != territories[:-1]) & (runs[1:, 1] > 0)
        across = starts[1:][is_seam] - 1
        sides = across, down, across + 1, down + self.kinds.shape[1]
        here, there = (
            np.concatenate(each, dtype=np.intp) for each in (sides, sides[2:] + sides[:2])
        )
        return here, there

    @cached_property
    def outlines(self) -> tuple[Indices, Floats]:
        """The region and the place of each pixel along the seams."""
        here, cols = self.seams[0], self.kinds.shape[1]
        ys = here // cols
        return self.territories.take(here), as_points(here - ys * cols, ys)

    @cached_property
    def graph(self) -> Graph:
        """The regions and their contacts."""
        (runs, firsts), contacts = self._paper, self._scan.contacts
        (ys, x0s, x1s), starts = runs.T, firsts[:-1]
        left, right = np.minimum.reduceat(x0s, starts), np.maximum.reduceat(x1s, starts)
        codes, lengths = contacts[:, CODE], contacts[:, LENGTH]
        return Graph(
            np.add.reduceat(x1s - x0s, starts, dtype=np.int64),
            np.column_stack([left, ys[starts], right, ys[firsts[1:] - 1] + 1]),
            self.points.mean(axis=1),
            codes >> 32,
            codes >> 8 & _MOST_REGIONS - 1,
            codes & 0xFF,
            lengths.astype(float),
            as_points(contacts[:, X], contacts[:, Y]) / lengths,
            as_points(contacts[:, DX], contacts[:, DY]) / lengths,
        )

    def at(self, points: Floats) -> Indices:
        """The territory under each point; beyond the border, the nearest."""
        return pick(self.territories, points)

    @cached_property
    def _scan(self) -> _Scan:
        images = as_images(territories=(self.territories, np.int32), kinds=(self.kinds, np.uint8))

        def work(backend: ModuleType) -> _Scan:
            pixels = [backend.upload(image) for image in images]
            listed, n_runs = backend.list_changes(*pixels)
            starts, above_seams = np.split(to_host(listed), [n_runs])
            regions = images[0].take(starts)
            if not 0 <= regions.min() <= regions.max() < _MOST_REGIONS:
                raise ValueError(f"territories must lie from 0 to {_MOST_REGIONS - 1:,}.")
            slots = min(_FIRST_SLOTS, 1 << (4 * len(listed)).bit_length())
            while (table := backend.sum_contacts(*pixels, listed, n_runs, slots)) is None:
                slots *= 4
            table = table[table[:, CODE] != 0]
            return _Scan(starts, above_seams, table[np.argsort(table[:, CODE])])

        return routed(self.session, "graphs", [self.kinds.size], work)

    @cached_property
    def _paper(self) -> tuple[Indices, Indices]:
        """The runs of paper in the order of their regions, and where those of each begin."""
        runs, territories, is_line = self.strips
        paper = np.flatnonzero(~is_line)
        if not len(paper) and self.count == 1:  # All is ink.
            return np.array([[0, 0, 1]], np.int32), np.arange(2)
        owners = territories[paper].astype(np.min_scalar_type(self.count))  # for a radix sort
        counts = np.bincount(owners, minlength=self.count)
        if not counts.all():
            raise ValueError(f"Each region must have some paper, and {counts.argmin()} has none.")
        order = paper[np.argsort(owners, kind="stable")]
        return runs.take(order, axis=0), np.r_[0, np.cumsum(counts)]


def as_points(xs: Floats, ys: Floats) -> Floats:
    """x + iy, without the arithmetic."""
    points = np.empty(xs.shape, complex)
    points.real, points.imag = xs, ys
    return points


def pick(image: NDArray[Any], points: Floats) -> NDArray[Any]:
    """The pixel nearest to each point."""
    rows = np.rint(points.imag).clip(0, image.shape[0] - 1).astype(np.intp)
    cols = np.rint(points.real).clip(0, image.shape[1] - 1).astype(np.intp)
    return np.asarray(image[rows, cols])


def sum_by(groups: Indices, values: Floats, n_groups: int) -> Floats:
    """The sum of the values in each group. They may be complex, or rows."""
    sums = np.zeros((n_groups, *values.shape[1:]), np.result_type(values, float))
    np.add.at(sums, groups, values)
    return sums
