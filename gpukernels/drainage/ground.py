"""The size of each row's cells on the ground, and the tables that kernels take from it."""

from functools import cached_property
from typing import Any

import numpy as np

from gpukernels.device.arrays import HostArray, to_host
from gpukernels.drainage.codes import AREA_BITS, LENGTH_BITS


class Ground:
    """The cells of a raster.

    Parameters
    ----------
    cell_size
        One number, ``(dx, dy)``, or ``(n_rows, 2)`` with those for each row.

    Attributes
    ----------
    steps
        ``(n_rows, 3)``: the distance to a neighbour along the row, the column and a diagonal.
    area_unit, length_unit
        What 1 is in `areas` and in `lengths`.
    """

    def __init__(self, cell_size: Any, n_rows: int) -> None:
        given = to_host(cell_size)
        if given.dtype.kind not in "iuf" or given.shape not in ((), (2,), (n_rows, 2)):
            raise ValueError(
                f"cell_size must be a number, (dx, dy), or those for each of {n_rows} rows."
            )
        sides = np.abs(np.broadcast_to(given, (n_rows, 2)).astype(np.float64))
        if not ((sides > 1e-12) & (sides < 1e12)).all():
            raise ValueError("cell_size must lie between 1e-12 and 1e12.")
        self.steps = np.column_stack([sides, np.sqrt((sides**2).sum(axis=1))])
        self.area_unit = float(self.cell_areas.max()) / 2**AREA_BITS
        self.length_unit = float(sides.max()) / 2**LENGTH_BITS

    @property
    def cell_areas(self) -> HostArray:
        """For each row."""
        areas: HostArray = self.steps[:, 0] * self.steps[:, 1]
        return areas

    @cached_property
    def areas(self) -> HostArray:
        """`cell_areas` in fixed point."""
        areas: HostArray = np.ceil(self.cell_areas / self.area_unit - 0.5).clip(1).astype(np.int64)
        return areas

    @cached_property
    def lengths(self) -> HostArray:
        """`steps` in fixed point."""
        lengths: HostArray = np.rint(self.steps / self.length_unit).astype(np.int64)
        return lengths

    @cached_property
    def per_width(self) -> HostArray:
        """``(n_rows, 3)``: from a sum of `areas` to area per side crossed, by the kind of step."""
        widths = np.column_stack([self.steps[:, 1], self.steps[:, 0], np.sqrt(self.cell_areas)])
        scales: HostArray = self.area_unit / widths
        return scales


def for_rows(table: HostArray, rows: slice, halo: int) -> HostArray:
    """A table's entries for a window. Rows beyond the raster repeat its last."""
    entries: HostArray = table.take(np.arange(rows.start - halo, rows.stop + halo), 0, mode="clip")
    return entries
