"""From a DEM to float32 heights with NaN outside, and the filling of its depressions."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukernels.streamlines.checks import as_mask, maskable_array, raster_shape

#: The flood numbers cells, its rim included, with 32 bits.
MOST_CELLS_TO_FILL = 2**32 - 1
# The heights, two masks, the queue and the heap. Little of the last two is usually touched.
_FILL_BYTES_PER_CELL = 4 + 2 + 4 + 8


class Filled(NamedTuple):
    """What `fill_depressions` returns.

    Attributes
    ----------
    heights
        float32, NaN outside.
    cells_raised, largest_rise
        What filling changed.
    """

    heights: NDArray[np.float32]
    cells_raised: int
    largest_rise: float


def as_heights(dem: Any, nodata: float | None = None, mask: Any = None) -> NDArray[np.float32]:
    """A float32 copy of a block of a DEM, with NaN wherever it is outside."""
    given = maskable_array("The DEM", dem)
    values = np.ma.getdata(given)
    with np.errstate(over="ignore"):
        heights = values.astype(np.float32, order="C")
        outside = np.isinf(heights) | np.ma.getmask(given)
        if nodata is not None:
            # A file may give a float32 nodata value in more digits than its cells hold.
            outside |= values == (values.dtype.type(nodata) if values.dtype.kind == "f" else nodata)
    if mask is not None:
        outside |= ~as_mask("mask", mask, heights.shape)
    heights[outside] = np.nan
    return heights


def fill_depressions(dem: Any, *, nodata: float | None = None, mask: Any = None) -> Filled:
    """Raise pits and flats until every cell drains to the outside.

    A priority flood (Barnes, Lehman and Mulla, 2014) from all cells that border the outside.
    A cell no higher than the one it is reached from becomes the next float32 above that one.
    This runs on the host.

    Parameters
    ----------
    dem
        ``(rows, cols)`` of any real dtype. NaN, infinite and masked cells are outside.
    nodata
        A further value that is outside.
    mask
        ``(rows, cols)``, true inside the basin.

    Examples
    --------
    >>> filled = fill_depressions([[5, 5, 5], [5, 1, 3], [5, 5, 5]])
    >>> filled.heights[1], filled.cells_raised
    (array([5.       , 3.0000002, 3.       ], dtype=float32), 1)
    """
    rimmed = rimmed_raster(raster_shape(np.shape(dem)))
    rimmed[1:-1, 1:-1] = as_heights(dem, nodata, mask)
    return fill_within_rim(rimmed)


def can_be_filled(shape: tuple[int, int]) -> bool:
    """Whether the flood can number the cells of a raster."""
    return _cells_with_rim(shape) <= MOST_CELLS_TO_FILL


def bytes_to_fill(shape: tuple[int, int]) -> int:
    """What a `rimmed_raster` and `fill_within_rim` need together."""
    return _cells_with_rim(shape) * _FILL_BYTES_PER_CELL


def rimmed_raster(shape: tuple[int, int]) -> NDArray[np.float32]:
    """NaN, with room for heights of `shape` inside a rim of one cell."""
    rows, cols = shape
    if not can_be_filled(shape):
        raise ValueError(
            f"A DEM of {rows:,} x {cols:,} cells is too large to fill; fill it with another "
            "program, or trace one basin at a time."
        )
    return np.full((rows + 2, cols + 2), np.nan, np.float32)


def fill_within_rim(rimmed: NDArray[np.float32]) -> Filled:
    """Fill a `rimmed_raster` in place."""
    from gpukernels.streamlines.numba_kernels.flood import flood  # Numba takes a while to import.

    flat = rimmed.reshape(-1)
    cells_raised, largest_rise = flood(flat, np.isnan(flat), rimmed.shape[1])
    return Filled(rimmed[1:-1, 1:-1], cells_raised, largest_rise)


def _cells_with_rim(shape: tuple[int, int]) -> int:
    return (shape[0] + 2) * (shape[1] + 2)
