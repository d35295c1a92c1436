"""Fits of a tabulated response on the CPU: batches and threads around the Numba kernel."""

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.device.threads import for_each_span
from gpukernels.histogram.axis import Axis
from gpukernels.histogram.numba_kernels import spectra
from gpukernels.histogram.response import Table
from gpukernels.histogram.spectrum_layout import N_RESULTS, Search

_BATCH_BYTES = 256 << 10


def scratch_bytes(n_pixels: int, n_bins: int) -> int:
    """What one thread holds: a batch with its results, the one before, and the kernel's rows."""
    batch = min(n_pixels, _batch_pixels(n_bins)) * (n_bins + N_RESULTS)
    return 8 * (2 * batch + (spectra.SCRATCH_ROWS + 1) * (n_bins + 1))


def fit_rows(
    rows: HostArray, inputs: HostArray, axis: Axis, search: Search, table: Table, threads: int
) -> tuple[HostArray, HostArray]:
    """The (outputs, pixels) results and the status of each row of counts."""
    results, status = np.empty((N_RESULTS, len(rows))), np.empty(len(rows), np.uint8)
    step = _batch_pixels(axis.n_bins)
    shared = ((axis.xmin, axis.xmax), search, table.values, (table.log_width, table.log_step))

    def fit_span(start: int, stop: int) -> None:
        for first in range(start, stop, step):
            part = slice(first, min(first + step, stop))
            block = rows[part].astype(np.float64, order="C")
            fitted = np.empty((len(block), N_RESULTS))
            spectra.fit_pixels(block, inputs[part], *shared, fitted, status[part])
            results[:, part] = fitted.T

    for_each_span(fit_span, len(rows), step, threads)
    return results, status


def place_bins(inputs: HostArray, axis: Axis) -> tuple[HostArray, HostArray]:
    """As (pixel, bin): where each bin's values lie, and its share of a bin's worth of them."""
    places = np.empty((len(inputs), 2, axis.n_bins))
    spectra.place_bins(inputs, (axis.xmin, axis.xmax), places)
    return places[:, 0], places[:, 1]


def _batch_pixels(n_bins: int) -> int:
    return max(1, _BATCH_BYTES // (8 * n_bins))
