"""Batches and threads around a Numba kernel that fits each pixel on its own."""

from collections.abc import Callable

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.device.threads import for_each_span

_BATCH_BYTES = 256 << 10


def batch_pixels(n_values: int) -> int:
    """How many pixels of `n_values` float64 each make a batch."""
    return max(1, _BATCH_BYTES // (8 * n_values))


def fit_in_batches(
    fit: Callable[[slice, HostArray, HostArray], None],
    n_pixels: int,
    n_values: int,
    n_outputs: int,
    threads: int,
) -> tuple[HostArray, HostArray]:
    """The (outputs, pixels) results and each pixel's status.

    `fit` gets a batch's pixels, and fills their (pixels, outputs) results and their statuses.
    """
    results, status = np.empty((n_outputs, n_pixels)), np.empty(n_pixels, np.uint8)
    step = batch_pixels(n_values)

    def fit_span(start: int, stop: int) -> None:
        for first in range(start, stop, step):
            part = slice(first, min(first + step, stop))
            fitted = np.empty((part.stop - first, n_outputs))
            fit(part, fitted, status[part])
            results[:, part] = fitted.T

    for_each_span(fit_span, n_pixels, step, threads)
    return results, status
