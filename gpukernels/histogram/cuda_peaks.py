"""Peak fits on the GPU: the host side of ``peaks.cu``."""

from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from gpukernels.device.arrays import Array, is_device_array, load_cupy, to_host
from gpukernels.device.launcher import LATER
from gpukernels.device.modules import CudaModule
from gpukernels.device.signature import cuda_type
from gpukernels.device.transfers import to_device
from gpukernels.histogram.counts import COUNT_DTYPES
from gpukernels.histogram.model import N_OUTPUTS

MODULE = CudaModule(
    Path(__file__).with_name("peaks.cu"),
    {"accumulate_bins": product(map(cuda_type, COUNT_DTYPES)), "fit_pixels": [()]},
)


def fit_spectra(
    counts: Array, bins: slice, settings: tuple[Any, ...], batch_size: int
) -> tuple[Array, Array]:
    """The (outputs, pixels) results and the status of each pixel, fitted within `bins`."""
    cupy, on_device = load_cupy(), is_device_array(counts)
    n_pixels, n_bins = prod(counts.shape[:-1]), bins.stop - bins.start
    if on_device:
        rows = to_device(counts).reshape(n_pixels, counts.shape[-1])
        first_bin = bins.start
    else:  # only the window crosses the link
        rows, first_bin = counts[..., bins].reshape(n_pixels, n_bins), 0
    # Everything is queued on the caller's stream, so CuPy's pool may have it back at any time.
    stream = cupy.cuda.get_current_stream()
    results, status = cupy.empty((N_OUTPUTS, n_pixels), np.float64), cupy.empty(n_pixels, np.uint8)
    most = min(batch_size, n_pixels)
    running = cupy.empty((n_bins + 1) * most, np.float64)
    accumulate = MODULE.kernel("accumulate_bins", cuda_type(counts.dtype.name)).bind(
        LATER, LATER, rows.shape[1], first_bin, n_bins, running, threads=most, stream=stream
    )
    fit = MODULE.kernel("fit_pixels").bind(
        *(running, LATER, n_bins, *settings, LATER, n_pixels, results, status),
        threads=most,
        block=64,
        stream=stream,
    )
    for start in range(0, n_pixels, batch_size):
        batch = to_device(rows[start : start + batch_size])
        accumulate(counts=batch, n_pixels=len(batch))
        fit(n_pixels=len(batch), first_pixel=start)
    return (results, status) if on_device else (to_host(results), to_host(status))
