"""Fits of a tabulated response on the GPU: the host side of ``spectra.cu``."""

from pathlib import Path

import numpy as np

from gpukernels.device.arrays import Array, HostArray, is_device_array, load_cupy, to_host
from gpukernels.device.launcher import LATER
from gpukernels.device.modules import CudaModule
from gpukernels.device.signature import cuda_type
from gpukernels.device.transfers import to_device
from gpukernels.histogram import cuda_peaks
from gpukernels.histogram.axis import Axis
from gpukernels.histogram.response import Table
from gpukernels.histogram.spectrum_layout import N_RESULTS, Search

MODULE = CudaModule(Path(__file__).with_name("spectra.cu"), {"fit_responses": [()]})


def fit_rows(
    counts: Array, inputs: HostArray, axis: Axis, search: Search, table: Table, batch_size: int
) -> tuple[HostArray, HostArray]:
    """The (outputs, pixels) results and the status of each pixel."""
    cupy, n_pixels, n_bins = load_cupy(), len(inputs), axis.n_bins
    rows = (to_device(counts) if is_device_array(counts) else counts).reshape(n_pixels, n_bins)
    stream = cupy.cuda.get_current_stream()
    results, status = cupy.empty((N_RESULTS, n_pixels), np.float64), cupy.empty(n_pixels, np.uint8)
    most = min(batch_size, n_pixels)
    running = cupy.empty((n_bins + 1) * most, np.float64)
    accumulate = cuda_peaks.MODULE.kernel("accumulate_bins", cuda_type(counts.dtype.name)).bind(
        LATER, LATER, n_bins, 0, n_bins, running, threads=most, stream=stream
    )
    fit = MODULE.kernel("fit_responses").bind(
        *(running, LATER, n_bins, to_device(inputs), axis.xmin, axis.xmax),
        *(int(field) if isinstance(field, bool) else field for field in search),
        *(to_device(table.values), table.values.shape[2], table.log_width, table.log_step),
        *(LATER, n_pixels, results, status),
        threads=most,
        block=64,
        stream=stream,
    )
    for start in range(0, n_pixels, batch_size):
        batch = to_device(rows[start : start + batch_size])
        accumulate(counts=batch, n_pixels=len(batch))
        fit(n_pixels=len(batch), first_pixel=start)
    return to_host(results), to_host(status)
