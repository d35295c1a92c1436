"""Positions finer than a pixel, from how a photon's charge was shared."""

import numpy as np
from numpy.typing import NDArray

from gpukernels.device.arrays import Array, to_host

N_ETA_BINS = 600
ETA_MIN, ETA_MAX = -0.25, 1.25


def count_etas(eta_x: Array, eta_y: Array, incomplete: Array) -> NDArray[np.int64]:
    """The eta table: (2, 600) counts of the complete clusters, for x and for y.

    The bins span [-0.25, 1.25], and the outermost also take what lies beyond. Tables add up.
    """
    table = np.zeros((2, N_ETA_BINS), np.int64)
    is_complete = to_host(incomplete) == 0
    for counts, eta in zip(table, (eta_x, eta_y), strict=True):
        places = _in_bins(eta)[is_complete]
        bins = np.minimum(places[~np.isnan(places)], N_ETA_BINS - 1).astype(np.intp)
        counts += np.bincount(bins, minlength=N_ETA_BINS)
    return table


def place_photons(
    x: Array, y: Array, corner: Array, eta_x: Array, eta_y: Array, table: NDArray[np.int64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each cluster's x and y on the host, with pixel centres at integers.

    Under even light, positions are evenly spread between two pixel centres. So the share of the
    etas in `table` that lie below a photon's is its distance from the first centre (Turchetta,
    Nucl. Instrum. Methods A 335, 1993). `table` is from `count_etas`.

    Examples
    --------
    >>> even = np.linspace(0, 1, 100_001)
    >>> table = count_etas(even, even, np.zeros(len(even), bool))
    >>> np.round(place_photons([7], [4], [1], [0.25], [0.8], table), 3)
    array([[7.25],
           [3.8 ]])
    """
    if np.shape(table) != (2, N_ETA_BINS):
        raise ValueError(f"table must have shape {(2, N_ETA_BINS)}, not {np.shape(table)}.")
    corners = to_host(corner)
    if not corners.size:
        return np.empty(corners.shape), np.empty(corners.shape)
    if not table.any(axis=1).all():
        raise ValueError("No complete cluster was counted; use a run with photons in even light.")
    running = np.pad(table.cumsum(axis=1), ((0, 0), (1, 0)))
    shares, edges = running / running[:, -1:], np.arange(N_ETA_BINS + 1)
    left = to_host(x) - 1.0 + corners % 2
    top = to_host(y) - 1.0 + corners // 2
    return (
        left + np.interp(_in_bins(eta_x), edges, shares[0]),
        top + np.interp(_in_bins(eta_y), edges, shares[1]),
    )


def _in_bins(eta: Array) -> NDArray[np.float64]:
    clipped = np.clip(to_host(eta).astype(np.float64), ETA_MIN, ETA_MAX)
    return (clipped - ETA_MIN) * (N_ETA_BINS / (ETA_MAX - ETA_MIN))
