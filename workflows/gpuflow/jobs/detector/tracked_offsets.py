"""Where whole numbers lay in their bins, on average, while a pedestal was tracked.

A pedestal that moves far spreads them evenly, but one that hardly moves does not. Only the ends of
its path are known, so it is taken to be straight, and to wander as much as the ends scatter.
"""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.result import values_of
from gpuflow.jobs.detector.spectra import Maps, bin_offsets, has_whole_bins
from gpukernels.histogram import Axis

if TYPE_CHECKING:
    import xarray as xr

Floats = NDArray[np.float64]

_SIGMAS_PER_MAD = 1.4826
_HARMONICS, _LEAST_DAMPING = 32, 0.01
# The share of its length by which a path's mean misses its middle, if it settles early or late.
_BEND = 0.25


def tracked_offsets(histogram: "xr.Dataset", axis: Axis, maps: Maps) -> Maps:
    """``bin_offset`` and any ``bin_offset_error``; nothing unless whole numbers were tracked."""
    dtype = np.dtype(histogram.attrs.get("input", {}).get("dtype", "float64"))
    is_tracked = "pedestal" in histogram and "applied_pedestal" in maps
    if not (is_tracked and dtype.kind in "iu" and has_whole_bins(axis, maps)):
        return {}
    n_runs = values_of(histogram["n_runs"]) if "n_runs" in histogram else 1
    first = maps["applied_pedestal"]
    last = values_of(histogram["pedestal"]) / n_runs
    if np.allclose(first, last, rtol=1e-12, equal_nan=True):
        return {"bin_offset": bin_offsets(axis, maps, is_whole=True)}
    moved = last - first
    # The start is off by noise / sqrt(N), and the tracker wanders by noise / sqrt(2 N).
    scatter = _SIGMAS_PER_MAD * np.nanmedian(np.abs(moved - np.nanmedian(moved)))
    wander = float(scatter / np.sqrt(3))
    middle, doubt = axis.xmin + first + moved / 2, np.hypot(wander, _BEND * moved)
    offset, below, above = (
        _mean_sawtooth(middle + side * doubt, moved, wander) for side in (0, -1, 1)
    )
    error = np.hypot(below - offset, above - offset) / np.sqrt(2)
    return {"bin_offset": np.nan_to_num(offset), "bin_offset_error": np.nan_to_num(error)}


def _mean_sawtooth(middle: Floats, length: Floats, wander: float) -> Floats:
    """The mean of ``ceil(x) - x - 0.5`` along a path. Averaging damps each of its harmonics."""
    total = np.zeros_like(middle)
    for k in range(1, _HARMONICS + 1):
        if (damping := np.exp(-2 * (np.pi * k * wander) ** 2)) < _LEAST_DAMPING:
            break
        total += damping * np.sinc(k * length) * np.sin(2 * np.pi * k * middle) / (np.pi * k)
    return total
