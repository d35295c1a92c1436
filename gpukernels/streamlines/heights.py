"""From a DEM to float32 heights with NaN outside, and the filling of its depressions."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukernels.drainage import fill
from gpukernels.streamlines.checks import as_mask, maskable_array, raster_shape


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
    """Raise each depression to the height at which it spills, and say what that has changed.

    This is `gpukernels.drainage.fill` on the host. `FlowField.from_dem` leads lines across the
    flats that it leaves.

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
    (array([5., 3., 3.], dtype=float32), 1)
    """
    raster_shape(np.shape(dem))
    heights = as_heights(dem, nodata, mask)
    filled = fill(heights, device="cpu")
    is_raised = filled > heights
    rises = filled[is_raised].astype(np.float64) - heights[is_raised]
    return Filled(filled, len(rises), float(rises.max(initial=0)))
