"""`fit_peaks`: one peak in every pixel's histogram, on either back end."""

from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpukernels._checks import as_array, require_choice, whole_number
from gpukernels._needs import Needs
from gpukernels.device import Backend, Device, select_backend
from gpukernels.device.arrays import Array
from gpukernels.device.threads import thread_count
from gpukernels.histogram import cuda_peaks
from gpukernels.histogram.axis import Axis
from gpukernels.histogram.counts import COUNT_DTYPES, one_of
from gpukernels.histogram.model import FREE_PARAMETERS, N_OUTPUTS

Model = Literal["charge-sharing", "gaussian"]

_GPU_BATCH_BYTES = 256 << 20


class PeakFit(NamedTuple):
    """The fit of each pixel. All but `status` are float64, and NaN unless `status` is 0.

    Attributes
    ----------
    mu, sigma, amplitude, sharing, p0, p1
        The arguments of `peak_model`, in the units of the axis and counts per bin.
    mu_error, sigma_error, amplitude_error, sharing_error, p0_error, p1_error
        Standard errors, from Fisher's information. They ignore that the step and the background
        cannot be negative, so they err on the large side where those are near zero.
    chi2
        The likelihood-ratio chi-squared: twice the log of the ratio to a perfect model.
    status
        uint8: a `FitStatus`.
    """

    mu: Array
    sigma: Array
    amplitude: Array
    sharing: Array
    p0: Array
    p1: Array
    mu_error: Array
    sigma_error: Array
    amplitude_error: Array
    sharing_error: Array
    p0_error: Array
    p1_error: Array
    chi2: Array
    status: Array


def window_bins(axis: Axis, window: tuple[float, float] | None, model: str) -> slice:
    """The bins whose centres lie in `window`, or a ValueError if `model` needs more."""
    require_choice("model", model, FREE_PARAMETERS)
    window = (axis.xmin, axis.xmax) if window is None else window
    if np.shape(window) != (2,) or not all(isinstance(end, Real) for end in window):
        raise TypeError(f"window must be two numbers, low and high, not {window!r}.")
    low, high = window
    centers = axis.centers()
    inside = np.flatnonzero((low <= centers) & (centers <= high))
    if len(inside) < (needed := FREE_PARAMETERS[model] + 2):
        raise ValueError(
            f"The window {low:g} to {high:g} holds {len(inside)} of the bins on "
            f"[{axis.xmin:g}, {axis.xmax:g}), and the {model} model needs {needed}; "
            "give one that spans the peak, low end first."
        )
    return slice(int(inside[0]), int(inside[-1]) + 1)


def gpu_batch_size(n_bins: int, share: float = 1.0) -> int:
    """The pixels whose running sums over a window fill `share` of the default scratch."""
    return max(1, int(_GPU_BATCH_BYTES * share) // _running_sums_bytes(n_bins))


def fitting_memory(
    n_pixels: int,
    n_bins: int,
    dtype: np.dtype[Any],
    *,
    batch_size: int,
    backend: Backend,
    threads: int,
) -> Needs:
    """What `fit_peaks` allocates for C-contiguous counts, in a window of `n_bins`."""
    results = {"results": n_pixels * (8 * N_OUTPUTS + 1)}
    if backend == "cpu":
        from gpukernels.histogram import cpu_peaks

        scratch = threads * cpu_peaks.scratch_bytes(n_pixels, n_bins)
        return Needs({**results, "kernel scratch": scratch}, {})
    batch = min(n_pixels, batch_size)
    # One batch is let go only once the next is there.
    windows = {"the window's counts": 2 * batch * n_bins * dtype.itemsize}
    running = {"running sums": batch * _running_sums_bytes(n_bins)}
    return Needs(results | windows, results | windows | running)


def _running_sums_bytes(n_bins: int) -> int:
    return 8 * (n_bins + 1)


def fit_peaks(
    counts: ArrayLike | Array,
    axis: Axis,
    window: tuple[float, float] | None = None,
    *,
    model: Model = "charge-sharing",
    device: Device = "auto",
    threads: int | None = None,
    batch_size: int | None = None,
) -> PeakFit:
    """Fit `peak_model` to the most distinct peak of each histogram, by Poisson likelihood.

    Starting values are found for each pixel. The step and the background are kept from going
    below zero. A pixel's result does not depend on the others, and the back ends agree to far
    less than the quoted errors.

    Parameters
    ----------
    counts
        ``(..., n_bins)``, as from `PixelHistogram.values`.
    axis
        Their bins.
    window
        ``(low, high)``: only bins whose centres lie in it are fitted. Leave out the noise peak,
        and reach three sigma or more to each side of the peak.
    model
        ``"charge-sharing"`` has all six parameters; ``"gaussian"`` has no step or background.
    device, threads
        As for `PixelHistogram`.
    batch_size
        Pixels that a GPU fits at once. The default takes 256 MiB of scratch.

    Returns
    -------
    PeakFit
        Arrays of shape ``counts.shape[:-1]``, on the GPU if `counts` is.

    Examples
    --------
    >>> from gpukernels.histogram import peak_model
    >>> axis = Axis(n_bins=100, xmin=100, xmax=200)
    >>> counts = peak_model(axis.centers(), [[140], [155]], sigma=8, amplitude=100, sharing=0.2)
    >>> fit = fit_peaks(counts, axis)
    >>> fit.mu.round(1), fit.mu_error.round(1)
    (array([140., 155.]), array([0.2, 0.2]))
    """
    if not isinstance(axis, Axis):
        raise TypeError(f"axis must be an Axis(n_bins, xmin, xmax), not {type(axis).__name__}.")
    spectra = as_array("counts", counts, missing="0")
    one_of("The dtype of counts", spectra.dtype, COUNT_DTYPES)
    if spectra.shape[-1:] != (axis.n_bins,):
        raise ValueError(f"counts must have shape (..., {axis.n_bins}), not {spectra.shape}.")
    bins = window_bins(axis, window, model)
    threads = thread_count(threads)
    if batch_size is None:
        batch_size = gpu_batch_size(bins.stop - bins.start)
    batch_size = whole_number("batch_size", batch_size)
    bin_width = (axis.xmax - axis.xmin) / axis.n_bins
    settings = (FREE_PARAMETERS[model], float(axis.centers()[bins.start]), bin_width)

    shape = spectra.shape[:-1]
    if select_backend(device, spectra) == "gpu":
        results, status = cuda_peaks.fit_spectra(spectra, bins, settings, batch_size)
    else:
        from gpukernels.histogram import cpu_peaks  # Numba takes a while to import.

        results, status = cpu_peaks.fit_spectra(spectra, bins, settings, threads)
    columns = [results[output] for output in range(N_OUTPUTS)]
    return PeakFit._make(column.reshape(shape) for column in (*columns, status))
