"""A drawing as a graph: its regions, their shapes, and the lines along which they meet.

Points are complex numbers, x + iy.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukernels.paint.ink import N_KINDS, PAPER

Floats = NDArray[Any]
Indices = NDArray[Any]

_POINTS_PER_REGION = 96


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


@dataclass(frozen=True, eq=False)
class Sheet:
    """A drawing cut into regions.

    Attributes
    ----------
    territories
        (rows, cols): the region of each pixel, or for a line the nearest region.
    kinds
        (rows, cols): paper, or the kind of line.
    """

    territories: NDArray[np.int32]
    kinds: NDArray[np.uint8]

    @cached_property
    def count(self) -> int:
        """The number of regions."""
        return int(self.territories.max()) + 1

    @cached_property
    def lines(self) -> NDArray[np.bool_]:
        """Where there is a line of any kind."""
        return np.asarray(self.kinds != PAPER)

    @cached_property
    def runs(self) -> list[Indices]:
        """The paper of each region, as runs (y, x0, x1)."""
        labels = np.where(self.lines, 0, self.territories + 1)
        is_edge = np.ones((len(labels), labels.shape[1] + 1), bool)
        is_edge[:, 1:-1] = labels[:, 1:] != labels[:, :-1]
        ys, xs = np.divmod(np.flatnonzero(is_edge), is_edge.shape[1])
        runs = np.column_stack([ys[:-1], xs[:-1], xs[1:]])[ys[:-1] == ys[1:]].astype(np.int32)
        owners = labels[runs[:, 0], runs[:, 1]]
        ends = np.cumsum(np.bincount(owners, minlength=self.count + 1))
        grouped = np.split(runs[np.argsort(owners, kind="stable")], ends[:-1])[1:]
        return grouped if len(grouped[0]) else [np.array([[0, 0, 1]], np.int32)]  # all is ink

    @cached_property
    def points(self) -> Floats:
        """(regions, n) pixels, spread evenly over each region."""
        points = np.empty((self.count, _POINTS_PER_REGION), complex)
        # Uneven steps, or the points of a rectangle could all fall in one column.
        steps = np.arange(_POINTS_PER_REGION)
        shares = (steps + (steps * 0.618 + 0.5) % 1) / _POINTS_PER_REGION
        for region, runs in enumerate(self.runs):
            ends = np.cumsum(runs[:, 2] - runs[:, 1])
            chosen = (shares * ends[-1]).astype(int)
            run = np.searchsorted(ends, chosen, side="right")
            points[region] = runs[run, 2] - (ends[run] - chosen) + 1j * runs[run, 0]
        return points

    @cached_property
    def seams(self) -> tuple[Indices, Indices]:
        """The flat indices of all pairs of neighbouring pixels in different territories."""
        flat, cols = self.territories.reshape(-1), self.territories.shape[1]
        across = np.flatnonzero(flat[1:] != flat[:-1])
        across = across[across % cols != cols - 1]
        down = np.flatnonzero(flat[cols:] != flat[:-cols])
        here, there = np.r_[across, down], np.r_[across + 1, down + cols]
        return np.r_[here, there], np.r_[there, here]

    @cached_property
    def outlines(self) -> tuple[Indices, Floats]:
        """The region and the place of each pixel along the seams."""
        here = self.seams[0]
        return self.territories.reshape(-1)[here], self._as_points(here)

    @cached_property
    def graph(self) -> Graph:
        """The regions and their contacts."""
        here, there = self.seams
        flat, kinds = self.territories.reshape(-1).astype(np.int64), self.kinds.reshape(-1)
        codes = (flat[here] * self.count + flat[there]) * N_KINDS
        codes += np.maximum(kinds[here], kinds[there])
        codes, contact, lengths = np.unique(codes, return_inverse=True, return_counts=True)
        places = sum_by(contact, self._as_points(here), len(codes)) / lengths
        outward = self._as_points(there) - self._as_points(here)
        return Graph(
            np.array([(runs[:, 2] - runs[:, 1]).sum() for runs in self.runs], np.int64),
            np.array([(r[:, 1].min(), r[0, 0], r[:, 2].max(), r[-1, 0] + 1) for r in self.runs]),
            self.points.mean(axis=1),
            codes // N_KINDS // self.count,
            codes // N_KINDS % self.count,
            codes % N_KINDS,
            lengths.astype(float),
            places,
            sum_by(contact, outward, len(codes)) / lengths,
        )

    def at(self, points: Floats) -> Indices:
        """The territory under each point; beyond the border, the nearest."""
        return pick(self.territories, points)

    def _as_points(self, flat: Indices) -> Floats:
        ys, xs = np.divmod(flat, self.territories.shape[1])
        return np.asarray(xs + 1j * ys)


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
