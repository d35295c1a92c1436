"""`fit_scurves`: the edge in every pixel's threshold scan, on either back end."""

from math import inf, prod
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpukernels._checks import positive_number, real_array, require_choice, whole_number
from gpukernels._needs import Needs
from gpukernels.device import Backend, Device, select_backend
from gpukernels.device.arrays import Array, to_host
from gpukernels.device.threads import thread_count
from gpukernels.histogram import cuda_scurves
from gpukernels.histogram.counts import FRAME_DTYPES, one_of
from gpukernels.histogram.scurve_shape import FREE_PARAMETERS, MIN_STEPS, N_OUTPUTS

ScurveModel = Literal["cloud", "linear", "step"]

_GPU_BATCH_BYTES = 256 << 20


class ScurveFit(NamedTuple):
    """The fit of each pixel. All but `status` are float64, and NaN unless `status` is 0.

    Attributes
    ----------
    threshold, noise
        The scan's value that equals the whole signal, and the standard deviation of the edge.
    plateau
        Counts per frame of pulses that have the whole signal.
    slope
        Further counts per unit of the scan, from shared charge: the mean from 2 to 6 `noise`
        into the plateau.
    bend
        1 if those grow as from a charge cloud, and 0 if in a straight line.
    background
        Counts per frame before the edge.
    direction
        1 if the counts rise with the scan's value, and -1 if they fall.
    threshold_error, noise_error, plateau_error, slope_error
        Standard errors, widened where `chi2` exceeds `dof`. The first three include the model's
        own error, which grows with the share of shared charge and is alike in all pixels.
    chi2, dof
        Pearson's chi-squared, and what it is on average if the model is right.
    status
        uint8: a `ScurveStatus`.
    """

    threshold: Array
    noise: Array
    plateau: Array
    slope: Array
    bend: Array
    background: Array
    direction: Array
    threshold_error: Array
    noise_error: Array
    plateau_error: Array
    slope_error: Array
    chi2: Array
    dof: Array
    status: Array


def gpu_batch_size(n_steps: int, share: float = 1.0) -> int:
    """The pixels whose scans fill `share` of the default scratch."""
    return max(1, int(_GPU_BATCH_BYTES * share) // cuda_scurves.pixel_bytes(n_steps))


def fitting_memory(
    n_pixels: int, n_steps: int, *, batch_size: int, backend: Backend, threads: int
) -> Needs:
    """What `fit_scurves` allocates for C-contiguous counts."""
    results = {"results": n_pixels * (8 * N_OUTPUTS + 1)}
    if backend == "cpu":
        from gpukernels.histogram import cpu_scurves

        scratch = threads * cpu_scurves.scratch_bytes(n_pixels, n_steps)
        return Needs({**results, "kernel scratch": scratch}, {})
    batch = min(n_pixels, batch_size)
    uploads = {"a batch to upload": 2 * 8 * batch * n_steps}
    scratch = batch * cuda_scurves.pixel_bytes(n_steps)
    return Needs(results | uploads, results | {"kernel scratch": scratch})


def checked_values(values: ArrayLike, n_steps: int) -> NDArray[np.float64]:
    """A scan's values as float64, or a ValueError."""
    checked = np.asarray(to_host(real_array("values", values)), np.float64)
    if checked.shape != (n_steps,) or not np.isfinite(checked).all():
        raise ValueError(f"values must be {n_steps} finite numbers, one for each step of the scan.")
    if len(np.unique(checked)) < n_steps:
        raise ValueError("values must all differ; give the mean of repeated steps, and n_frames.")
    if n_steps < MIN_STEPS:
        raise ValueError(f"The scan has {n_steps} different values; give {MIN_STEPS} or more.")
    return checked


def fit_scurves(
    counts: ArrayLike | Array,
    values: ArrayLike,
    n_frames: ArrayLike | Array = 1,
    *,
    model: ScurveModel = "cloud",
    saturation: float = inf,
    device: Device = "auto",
    threads: int | None = None,
    batch_size: int | None = None,
) -> ScurveFit:
    """Fit `scurve_model` to each pixel of a threshold scan.

    The data say whether the curve rises or falls, where the noise edge begins, and whether the
    counts are Poisson or, on a plateau without any scatter, binomial. Lone blank or wild steps
    are left out. A pixel's result does not depend on the others.

    Parameters
    ----------
    counts
        ``(n_steps, ...)``: the counts per frame. A step is left out where they are negative or NaN.
    values
        The threshold, or the height of the test pulse, at each step. Any order and spacing will do.
    n_frames
        The frames behind each mean: a number, one for each step, or one for each count.
    model
        How shared charge adds to the plateau: as from a Gaussian ``"cloud"``, in a ``"linear"``
        way, or not at all (``"step"``).
    saturation
        Where the counter stops. Two adjacent steps at a curve's top of 2^n - 1, from 255 on, are
        taken to be saturated too.
    device, threads
        As for `PixelHistogram`.
    batch_size
        Pixels that a GPU fits at once. The default takes 256 MiB of scratch.

    Returns
    -------
    ScurveFit
        Arrays of shape ``counts.shape[1:]``, on the GPU if `counts` is.

    Examples
    --------
    >>> from gpukernels.histogram import scurve_model
    >>> values = np.arange(30.0, 70.0)
    >>> counts = scurve_model(values[:, None], [45, 52], noise=2, plateau=1000, slope=20)
    >>> fit = fit_scurves(counts, values)
    >>> fit.threshold.round(1), fit.noise.round(1)
    (array([45., 52.]), array([2., 2.]))
    """
    require_choice("model", model, FREE_PARAMETERS)
    scans, frames = real_array("counts", counts), real_array("n_frames", n_frames, missing="0")
    if not scans.ndim:
        raise ValueError("counts must have shape (n_steps, ...), not ().")
    one_of("The dtype of counts", scans.dtype, FRAME_DTYPES)
    one_of("The dtype of n_frames", frames.dtype, FRAME_DTYPES)
    n_steps, shape = scans.shape[0], scans.shape[1:]
    steps = checked_values(values, n_steps)
    if frames.shape == scans.shape:
        frames = frames.reshape(n_steps, prod(shape))
    elif frames.shape in ((), (n_steps,)):
        frames = np.full(n_steps, to_host(frames), np.float64)[:, None]
    else:
        raise ValueError(
            f"n_frames must be a number or have shape ({n_steps},) or {scans.shape}, "
            f"not {frames.shape}."
        )
    saturation = positive_number("saturation", saturation, may_be_infinite=True)
    threads = thread_count(threads)
    batch_size = gpu_batch_size(n_steps) if batch_size is None else batch_size
    batch_size = whole_number("batch_size", batch_size)
    settings = (steps.copy(), np.argsort(steps), FREE_PARAMETERS[model], saturation)

    if select_backend(device, scans, frames) == "gpu":
        results, status = cuda_scurves.fit_scans(scans, frames, settings, batch_size)
    else:
        from gpukernels.histogram import cpu_scurves  # Numba takes a while to import.

        results, status = cpu_scurves.fit_scans(scans, frames, settings, threads)
    columns = [results[output] for output in range(N_OUTPUTS)]
    return ScurveFit._make(column.reshape(shape) for column in (*columns, status))
