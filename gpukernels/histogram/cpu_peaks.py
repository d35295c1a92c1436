"""Peak fits on the CPU: batches and threads around the Numba kernel."""

from typing import Any

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.device.threads import for_each_span
from gpukernels.histogram.model import N_OUTPUTS
from gpukernels.histogram.numba_kernels import fitting

_BATCH_BYTES = 256 << 10


def scratch_bytes(n_pixels: int, n_bins: int) -> int:
    """What one thread holds: a batch with its results, the one before, and the kernel's rows."""
    batch = min(n_pixels, _batch_pixels(n_bins)) * (n_bins + N_OUTPUTS)
    return 8 * (2 * batch + (fitting.SCRATCH_ROWS + 1) * (n_bins + 1))


def fit_spectra(
    counts: HostArray, bins: slice, settings: tuple[Any, ...], threads: int
) -> tuple[HostArray, HostArray]:
    """The (outputs, pixels) results and the status of each pixel, fitted within `bins`."""
    rows = counts[..., bins].reshape(-1, bins.stop - bins.start)
    results, status = np.empty((N_OUTPUTS, len(rows))), np.empty(len(rows), np.uint8)
    step = _batch_pixels(rows.shape[1])

    def fit_span(start: int, stop: int) -> None:
        for first in range(start, stop, step):
            part = slice(first, min(first + step, stop))
            block = rows[part].astype(np.float64, order="C")
            fitted = np.empty((len(block), N_OUTPUTS))
            fitting.fit_pixels(block, *settings, fitted, status[part])
            results[:, part] = fitted.T

    for_each_span(fit_span, len(rows), step, threads)
    return results, status


def _batch_pixels(n_bins: int) -> int:
    return max(1, _BATCH_BYTES // (8 * n_bins))
