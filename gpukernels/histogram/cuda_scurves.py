"""S-curve fits on the GPU: the host side of ``scurves.cu``."""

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
from gpukernels.histogram.counts import FRAME_DTYPES
from gpukernels.histogram.scurve_shape import N_OUTPUTS

MODULE = CudaModule(
    Path(__file__).with_name("scurves.cu"),
    {"as_doubles": product(map(cuda_type, FRAME_DTYPES)), "fit_scans": [()]},
)

_SCRATCH_ROWS = 4
# Counts and numbers of frames, each as uploaded and as float64.
_INPUT_COPIES = 4


def pixel_bytes(n_steps: int) -> int:
    """The most device memory that a pixel of a batch takes."""
    return 8 * n_steps * (_SCRATCH_ROWS + _INPUT_COPIES)


def fit_scans(
    counts: Array, n_frames: Array, settings: tuple[Any, ...], batch_size: int
) -> tuple[Array, Array]:
    """The (outputs, pixels) results and each pixel's status. `n_frames` may have one column."""
    cupy, on_device = load_cupy(), is_device_array(counts)
    n_steps, n_pixels = len(counts), prod(counts.shape[1:])
    scans = counts.reshape(n_steps, n_pixels)
    values, order, free, saturation = settings
    # Everything is queued on the caller's stream, so CuPy's pool may have it back at any time.
    stream = cupy.cuda.get_current_stream()
    results, status = cupy.empty((N_OUTPUTS, n_pixels), np.float64), cupy.empty(n_pixels, np.uint8)
    most = min(batch_size, n_pixels)
    scratch = cupy.empty(_SCRATCH_ROWS * n_steps * most, np.float64)
    fit = MODULE.kernel("fit_scans").bind(
        *(LATER, LATER, LATER, LATER, n_steps, to_device(values), to_device(order)),
        *(free, saturation, scratch, LATER, n_pixels, results, status),
        threads=most,
        block=64,
        stream=stream,
    )
    shared = _as_doubles(n_frames) if n_frames.shape[1] == 1 else None
    for start in range(0, n_pixels, batch_size):
        stop = min(start + batch_size, n_pixels)
        fit(
            counts=_as_doubles(scans[:, start:stop]),
            n_frames=_as_doubles(n_frames[:, start:stop]) if shared is None else shared,
            n_pixels=stop - start,
            frames_pitch=stop - start if shared is None else 1,
            first_pixel=start,
        )
    return (results, status) if on_device else (to_host(results), to_host(status))


def _as_doubles(array: Array) -> Array:
    """Widened on the GPU, so that counts cross the link in their own dtype."""
    cupy, samples = load_cupy(), to_device(array)
    if samples.dtype == np.float64:
        return samples
    doubles = cupy.empty(samples.shape, np.float64)
    MODULE.kernel("as_doubles", cuda_type(samples.dtype.name)).launch(
        samples, samples.size, doubles, threads=samples.size, stream=cupy.cuda.get_current_stream()
    )
    return doubles
