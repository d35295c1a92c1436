"""Whether the peak of a frame's empty pixels lies away from zero, as light alone cannot make it.

Light that leaves no pixel empty brings its shot noise, so its lowest peak is wider than the dark
noise, or is one of a comb whose teeth grow gradually.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Signals are counted in cells of a quarter of the noise, about the lowest few of them.
_CELLS = 4
_LOWEST_SHARE = 0.02
_BELOW, _ABOVE = 5 * _CELLS, 8 * _CELLS
# A peak's core is within one sigma, and its flanks from one to three.
_FEWEST_IN_CORE, _LEAST_SHARE = 64, 0.05
# As shares of the core. A Gaussian's flank has 0.23, and shared charge adds to the upper one.
_LOWER_FLANK, _UPPER_FLANK, _STRAYS = 0.36, 0.45, 0.03
# In sigmas. Shared charge that swells the upper flank beyond this share may move the peak further.
_MOST_SHIFT, _SWOLLEN_FLANK, _MOST_SWOLLEN_SHIFT = 0.75, 0.35, 1.25
# The shortest range that holds half of a Gaussian, in sigmas.
_SHORTEST_HALF = 1.349


def is_zero_peak_off(
    signals: Floats, noise: float | None, least_photon: float = 0
) -> NDArray[np.bool_]:
    """For each row of `signals` (frames, samples), in which NaN is invalid.

    Parameters
    ----------
    noise
        The typical dark noise. If it is None, each frame's tallest peak gives the width.
    least_photon
        Without `noise`: the smallest signal of a photon. A peak is then off only if it is too
        narrow for the shot noise of such photons.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> light = 20 * rng.poisson([[0.2], [0.2], [30]], (3, 500))
    >>> is_zero_peak_off(light + rng.normal([[0], [2], [0]], 1, (3, 500)), noise=1)
    array([False,  True, False])
    """
    if signals.shape[1] < _FEWEST_IN_CORE:
        return np.zeros(len(signals), bool)
    ordered, n_valid = np.sort(signals, axis=1), np.count_nonzero(~np.isnan(signals), axis=1)
    frames = np.arange(len(signals))
    lowest = ordered[frames, (_LOWEST_SHARE * n_valid).astype(np.intp)]
    with np.errstate(divide="ignore", invalid="ignore"):
        sigma = _narrowest(ordered, n_valid) if noise is None else np.full(len(signals), noise)
        below = _running_counts((ordered - lowest[:, None]) * (_CELLS / sigma[:, None]))

    # The top of the peak, among the edges of cells that leave room for both flanks.
    edges = np.arange(_BELOW - _CELLS, _BELOW + _ABOVE - 3 * _CELLS)
    reaches = range(_CELLS // 2, 2 * _CELLS)
    smoothed = np.sum([below[:, edges + reach] - below[:, edges - reach] for reach in reaches], 0)
    top = edges[smoothed.argmax(axis=1)]
    strays, *marks = (below[frames, top + sigmas * _CELLS] for sigmas in (-3, -1, 1, 3))
    lower, core, upper = np.diff([strays, *marks], axis=0)
    is_peak = core >= np.maximum(_FEWEST_IN_CORE, _LEAST_SHARE * n_valid)
    # Frames without any noise have no flanks, and were not measured.
    is_peak &= (lower > 0) & (lower < _LOWER_FLANK * core) & (upper < _UPPER_FLANK * core)
    is_peak &= strays < _STRAYS * core
    with np.errstate(invalid="ignore"):
        shift = lowest + (top - _BELOW) * sigma / _CELLS
        allowed = np.where(upper > _SWOLLEN_FLANK * core, _MOST_SWOLLEN_SHIFT, _MOST_SHIFT)
        is_off = is_peak & (np.abs(shift) > allowed * sigma)
        if noise is None:
            is_off &= (shift < 0) | (sigma**2 < least_photon * shift)
    return np.asarray(is_off)


def _narrowest(ordered: Floats, n_valid: NDArray[np.intp]) -> Floats:
    """Each row's sigma, from the shortest range that holds half of it."""
    ends = np.arange(ordered.shape[1] // 2) + n_valid[:, None] // 2
    ranges = np.take_along_axis(ordered, ends, axis=1) - ordered[:, : ends.shape[1]]
    return np.asarray(np.fmin.reduce(ranges, axis=1) / _SHORTEST_HALF)


def _running_counts(places: Floats) -> NDArray[np.intp]:
    """For each row, how many places lie below each whole number from `-_BELOW` to `_ABOVE`."""
    n_cells = _BELOW + _ABOVE + 2
    cells = np.fmin(np.maximum(places + (_BELOW + 1), 0), n_cells - 1).astype(np.intp)
    cells += n_cells * np.arange(len(places))[:, None]
    counts = np.bincount(cells.ravel(), minlength=n_cells * len(places))
    return counts.reshape(-1, n_cells).cumsum(axis=1)
