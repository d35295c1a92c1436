"""Peak fits on the CPU: batches and threads around the Numba kernel."""

from typing import Any

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.histogram.cpu_batches import batch_pixels, fit_in_batches
from gpukernels.histogram.model import N_OUTPUTS
from gpukernels.histogram.numba_kernels import fitting


def scratch_bytes(n_pixels: int, n_bins: int) -> int:
    """What one thread holds: a batch with its results, the one before, and the kernel's rows."""
    batch = min(n_pixels, batch_pixels(n_bins)) * (n_bins + N_OUTPUTS)
    return 8 * (2 * batch + (fitting.SCRATCH_ROWS + 1) * (n_bins + 1))


def fit_spectra(
    counts: HostArray, bins: slice, settings: tuple[Any, ...], threads: int
) -> tuple[HostArray, HostArray]:
    """The (outputs, pixels) results and the status of each pixel, fitted within `bins`."""
    rows = counts[..., bins].reshape(-1, bins.stop - bins.start)

    def fit(part: slice, fitted: HostArray, status: HostArray) -> None:
        fitting.fit_pixels(rows[part].astype(np.float64, order="C"), *settings, fitted, status)

    return fit_in_batches(fit, len(rows), rows.shape[1], N_OUTPUTS, threads)
