"""S-curve fits on the CPU: batches and threads around the Numba kernel."""

from math import prod
from typing import Any

import numpy as np

from gpukernels._simd import WIDTH
from gpukernels.device.arrays import HostArray
from gpukernels.histogram.cpu_batches import batch_pixels, fit_in_batches
from gpukernels.histogram.numba_kernels import scurve_fitting
from gpukernels.histogram.scurve_shape import N_OUTPUTS


def scratch_bytes(n_pixels: int, n_steps: int) -> int:
    """What one thread holds: a batch with its results, the one before, and the kernel's rows."""
    batch = min(n_pixels, batch_pixels(n_steps)) * (2 * n_steps + N_OUTPUTS)
    return 8 * (2 * batch + scurve_fitting.SCRATCH_ROWS * (n_steps + WIDTH))


def fit_scans(
    counts: HostArray, n_frames: HostArray, settings: tuple[Any, ...], threads: int
) -> tuple[HostArray, HostArray]:
    """The (outputs, pixels) results and each pixel's status. `n_frames` may have one column."""
    n_steps, n_pixels = len(counts), prod(counts.shape[1:])
    scans = counts.reshape(n_steps, n_pixels)

    def fit(part: slice, fitted: HostArray, status: HostArray) -> None:
        frames = n_frames[:, part] if n_frames.shape[1] > 1 else n_frames
        blocks = [each.T.astype(np.float64, order="C") for each in (scans[:, part], frames)]
        scurve_fitting.fit_pixels(*blocks, *settings, fitted, status)

    return fit_in_batches(fit, n_pixels, n_steps, N_OUTPUTS, threads)
