"""Regular seeds, and reproducible choices among them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukernels._checks import whole_number
from gpukernels.streamlines.checks import as_mask

#: Beyond this, seeds lie closer together than is of any use, and their number explodes.
MOST_DENSITY = 64
# To choose more than one in this many, NumPy shuffles all the numbers.
_SHUFFLED_PER_CHOSEN = 50


def grid_seeds(inside: Any, density: int = 1) -> NDArray[np.float64]:
    """``density x density`` seeds in each true cell, as ``(n, 2)`` columns and rows.

    Cells come in raster order, and so do the seeds of a cell.

    Examples
    --------
    >>> grid_seeds([[False, True]], density=2).tolist()
    [[0.75, -0.25], [1.25, -0.25], [0.75, 0.25], [1.25, 0.25]]
    """
    density = whole_number("density", density, 1, MOST_DENSITY)
    if np.ndim(inside) != 2:
        raise ValueError(f"inside must have two dimensions, not shape {np.shape(inside)}.")
    rows, cols = np.nonzero(as_mask("inside", inside, np.shape(inside)))
    offsets = offsets_in_cell(np.arange(density**2), density)
    seeds: NDArray[np.float64] = np.stack([cols, rows], axis=1)[:, None] + offsets
    return seeds.reshape(-1, 2)


def offsets_in_cell(places: NDArray[np.int64], density: int) -> NDArray[np.float64]:
    """From a cell's centre to its seeds of these numbers."""
    rows, cols = np.divmod(places, density)
    offsets: NDArray[np.float64] = (np.stack([cols, rows], axis=1) + 0.5) / density - 0.5
    return offsets


def choose(total: int, count: int, rng_seed: int) -> NDArray[np.int64]:
    """Up to `count` different numbers below `total`, in order."""
    if count >= total:
        return np.arange(total)
    return np.sort(np.random.default_rng(rng_seed).choice(total, count, replace=False))


def bytes_to_choose(total: int, count: int) -> int:
    """The most that `choose` needs: the numbers that it shuffles, and its choice twice."""
    shuffled = min(total, _SHUFFLED_PER_CHOSEN * count)
    return np.dtype(np.int64).itemsize * (shuffled + 2 * count)
