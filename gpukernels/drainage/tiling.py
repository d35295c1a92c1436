"""How a raster is cut into tiles, and how cells are numbered.

A *cell* is a number in the whole raster, by rows. A *place* is one in a tile's window, which is
the tile with a halo around it.
"""

from dataclasses import dataclass

import numpy as np

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import HostArray
from gpukernels.drainage.codes import COL_STEPS, ROW_STEPS

#: Kernels number a window's places with 32 bits.
LARGEST_TILE = 40_000


@dataclass(frozen=True)
class Tile:
    """Some rows and columns of a raster of shape `whole`."""

    rows: slice
    cols: slice
    whole: tuple[int, int]

    def shape(self, halo: int = 0) -> tuple[int, int]:
        """That of its window."""
        rows, cols = self.rows.stop - self.rows.start, self.cols.stop - self.cols.start
        return rows + 2 * halo, cols + 2 * halo

    def cells(self, places: HostArray, halo: int = 0) -> HostArray:
        """From places, which must lie on the raster."""
        rows, cols = np.divmod(places.astype(np.int64), self.shape(halo)[1])
        corner = (self.rows.start - halo) * self.whole[1] + self.cols.start - halo
        cells: HostArray = corner + rows * self.whole[1] + cols
        return cells

    def places(self, cells: HostArray, halo: int = 0) -> HostArray:
        """From cells, which must lie in the window."""
        rows, cols = np.divmod(cells, self.whole[1])
        rows, cols = rows - (self.rows.start - halo), cols - (self.cols.start - halo)
        places: HostArray = rows * self.shape(halo)[1] + cols
        return places

    def holds(self, cells: HostArray, halo: int = 0) -> HostArray:
        """Which cells lie in the window."""
        rows, cols = np.divmod(cells, self.whole[1])
        in_rows = (rows >= self.rows.start - halo) & (rows < self.rows.stop + halo)
        in_cols = (cols >= self.cols.start - halo) & (cols < self.cols.stop + halo)
        holds: HostArray = in_rows & in_cols
        return holds

    def rim(self) -> HostArray:
        """Its outermost cells, in order."""
        return self.cells(border(self.shape()))


@dataclass(frozen=True)
class Tiling:
    """Squares of side `size` that cover `shape`, numbered by rows."""

    shape: tuple[int, int]
    size: int

    def __len__(self) -> int:
        return ceil_div(self.shape[0], self.size) * self._across

    def __getitem__(self, number: int) -> Tile:
        rows, cols = (
            slice(at * self.size, min((at + 1) * self.size, length))
            for at, length in zip(divmod(int(number), self._across), self.shape, strict=True)
        )
        return Tile(rows, cols, self.shape)

    @property
    def _across(self) -> int:
        return ceil_div(self.shape[1], self.size)

    def most_places(self, halo: int) -> int:
        """The size of the largest window."""
        rows, cols = self[0].shape(halo)
        return rows * cols

    @property
    def n_rim_cells(self) -> int:
        """At most this many cells are on the rim of a tile."""
        return 2 * sum(self[0].shape()) * len(self)

    def owners(self, cells: HostArray) -> HostArray:
        """The tile of each cell."""
        rows, cols = np.divmod(cells, self.shape[1])
        owners: HostArray = rows // self.size * self._across + cols // self.size
        return owners

    def beside(self, number: int, cells: HostArray) -> HostArray:
        """The other tiles that hold a neighbour of any of this one's `cells`."""
        rows, cols = np.divmod(cells[:, None], self.shape[1])
        rows = (rows + ROW_STEPS).clip(0, self.shape[0] - 1)
        cols = (cols + COL_STEPS).clip(0, self.shape[1] - 1)
        return np.setdiff1d(self.owners(rows * self.shape[1] + cols), [number])

    def around(self, number: int) -> HostArray:
        """The tiles that touch this one."""
        tile = self[number]
        rows, cols = tile.shape()
        corners = np.array([0, cols - 1, (rows - 1) * cols, rows * cols - 1])
        return self.beside(number, tile.cells(corners))


def border(shape: tuple[int, ...]) -> HostArray:
    """The outermost places of a window, in order."""
    rows, cols = shape
    if min(rows, cols) <= 2:
        return np.arange(rows * cols)
    sides = np.arange(1, rows - 1)[:, None] * cols + np.array([0, cols - 1])
    return np.concatenate([np.arange(cols), sides.ravel(), np.arange(cols) + (rows - 1) * cols])
