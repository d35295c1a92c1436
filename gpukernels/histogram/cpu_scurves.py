"""S-curve fits on the CPU: batches and threads around the Numba kernel."""

from math import prod
from typing import Any

import numpy as np

from gpukernels._simd import WIDTH
from gpukernels.device.arrays import HostArray
from gpukernels.device.threads import for_each_span
from gpukernels.histogram.numba_kernels import scurve_fitting
from gpukernels.histogram.scurve_shape import N_OUTPUTS

_BATCH_BYTES = 256 << 10


def scratch_bytes(n_pixels: int, n_steps: int) -> int:
    """What one thread holds: a batch with its results, the one before, and the kernel's rows."""
    batch = min(n_pixels, _batch_pixels(n_steps)) * (2 * n_steps + N_OUTPUTS)
    return 8 * (2 * batch + scurve_fitting.SCRATCH_ROWS * (n_steps + WIDTH))


def fit_scans(
    counts: HostArray, n_frames: HostArray, settings: tuple[Any, ...], threads: int
) -> tuple[HostArray, HostArray]:
    """The (outputs, pixels) results and each pixel's status. `n_frames` may have one column."""
    n_steps, n_pixels = len(counts), prod(counts.shape[1:])
    scans = counts.reshape(n_steps, n_pixels)
    results, status = np.empty((N_OUTPUTS, n_pixels)), np.empty(n_pixels, np.uint8)
    step = _batch_pixels(n_steps)

    def fit_span(start: int, stop: int) -> None:
        for first in range(start, stop, step):
            part = slice(first, min(first + step, stop))
            frames = n_frames[:, part] if n_frames.shape[1] > 1 else n_frames
            blocks = [each.T.astype(np.float64, order="C") for each in (scans[:, part], frames)]
            fitted = np.empty((len(blocks[0]), N_OUTPUTS))
            scurve_fitting.fit_pixels(*blocks, *settings, fitted, status[part])
            results[:, part] = fitted.T

    for_each_span(fit_span, n_pixels, step, threads)
    return results, status


def _batch_pixels(n_steps: int) -> int:
    return max(1, _BATCH_BYTES // (8 * n_steps))
