"""Fits of a tabulated response on the CPU: batches and threads around the Numba kernel."""

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.histogram.axis import Axis
from gpukernels.histogram.cpu_batches import batch_pixels, fit_in_batches
from gpukernels.histogram.numba_kernels import spectra
from gpukernels.histogram.response import Table
from gpukernels.histogram.spectrum_layout import N_RESULTS, Search


def scratch_bytes(n_pixels: int, n_bins: int) -> int:
    """What one thread holds: a batch with its results, the one before, and the kernel's rows."""
    batch = min(n_pixels, batch_pixels(n_bins)) * (n_bins + N_RESULTS)
    return 8 * (2 * batch + (spectra.SCRATCH_ROWS + 1) * (n_bins + 1))


def fit_rows(
    rows: HostArray, inputs: HostArray, axis: Axis, search: Search, table: Table, threads: int
) -> tuple[HostArray, HostArray]:
    """The (outputs, pixels) results and the status of each row of counts."""
    shared = ((axis.xmin, axis.xmax), search, table.values, (table.log_width, table.log_step))

    def fit(part: slice, fitted: HostArray, status: HostArray) -> None:
        block = rows[part].astype(np.float64, order="C")
        spectra.fit_pixels(block, inputs[part], *shared, fitted, status)

    return fit_in_batches(fit, len(rows), axis.n_bins, N_RESULTS, threads)


def place_bins(inputs: HostArray, axis: Axis) -> tuple[HostArray, HostArray]:
    """As (pixel, bin): where each bin's values lie, and its share of a bin's worth of them."""
    places = np.empty((len(inputs), 2, axis.n_bins))
    spectra.place_bins(inputs, (axis.xmin, axis.xmax), places)
    return places[:, 0], places[:, 1]
