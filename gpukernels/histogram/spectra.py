"""`survey_spectra` and `fit_spectra`: each pixel's zero peak and photon peak."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpukernels._checks import as_array, whole_number
from gpukernels._needs import Needs
from gpukernels.device import Backend, Device, select_backend
from gpukernels.device.arrays import Array, HostArray
from gpukernels.device.threads import thread_count
from gpukernels.histogram import cuda_spectra, pooling
from gpukernels.histogram import spectrum_layout as layout
from gpukernels.histogram.axis import Axis
from gpukernels.histogram.counts import COUNT_DTYPES, one_of
from gpukernels.histogram.locating import locate
from gpukernels.histogram.model import MAX_COUNTS, MIN_COUNTS
from gpukernels.histogram.peaks import PeakFit, gpu_batch_size, window_bins
from gpukernels.histogram.pooling import SecondLine as SecondLine
from gpukernels.histogram.response import (
    N_WIDTHS,
    PHOTON,
    SPAN,
    START,
    Floats,
    Response,
    positions,
    tabulate,
)
from gpukernels.histogram.spectrum_layout import Search

_POOLED_PIXELS = 1024
_MIN_POOLED = 100
# The relative error of gains where too few photons were seen to fit the response.
_UNFITTED_ERROR = 0.05
_MAX_ROUNDS = 6
# In photons. A round that moves the peaks by less is the last.
_SETTLED = 1e-3
# The most maps of float64 that are alive while the kernels' results are put into units.
_WORKING_MAPS = 30
# Where `sharing` is read off the curve: in sigmas below the peak, but no lower than in photons.
_STEP_SIGMAS, _LOWEST_STEP = 4.0, 0.5


class PixelFacts(NamedTuple):
    """What is known of the pixels besides their counts. Each is a number or a map.

    Attributes
    ----------
    underflow, overflow
        The samples outside the bins.
    origin
        The pedestal on the histogram's axis, or NaN. It stands in where no zero peak is seen.
    offset, divisor
        If the samples were whole numbers, what was subtracted from them and what they were then
        divided by. A divisor of 0 says that they were not.
    """

    underflow: ArrayLike = 0.0
    overflow: ArrayLike = 0.0
    origin: ArrayLike = math.nan
    offset: ArrayLike = 0.0
    divisor: ArrayLike = 0.0


@dataclass(frozen=True)
class Survey:
    """What a sample of pixels says about all of them.

    Attributes
    ----------
    zero_share
        The share of the sample whose histogram holds the zero peak.
    shared_error
        The relative error that the response leaves in every pixel's gain, any misfit included.
    chi2_per_bin, is_misfit
        Of the photon peak summed over the sample, and whether either peak is beyond chance.
    """

    search: Search
    response: Response
    zero_share: float
    shared_error: float = _UNFITTED_ERROR
    chi2_per_bin: float = math.nan
    is_misfit: bool = False

    @property
    def window_bins(self) -> float:
        """The length of the typical pixel's own window."""
        below, above = (
            max(abs(end - 1) * self.search.distance, layout.CLEARANCE * self.search.sigma)
            for end in (layout.WINDOW_LOW, layout.WINDOW_HIGH)
        )
        return below + above


class SpectrumFit(NamedTuple):
    """Host arrays, in the units of the axis.

    Attributes
    ----------
    peak
        The photon peak. `amplitude` and `sharing` are those with which `peak_model` comes near the
        fitted curve; `p0` and `p1` are 0.
    zero, zero_error, zero_sigma
        The zero peak; NaN where none was fitted.
    distance
        From the zero peak, or else from the origin, to the photon peak.
    relative_rate
        The pixel's rate of photons over the one that the response describes.
    window_low, window_high
        The outer edges of the photon peak's bins.
    hits, n_samples
        The samples from `window_low` up, and all.
    """

    peak: PeakFit
    zero: HostArray
    zero_error: HostArray
    zero_sigma: HostArray
    distance: HostArray
    relative_rate: HostArray
    window_low: HostArray
    window_high: HostArray
    hits: HostArray
    n_samples: HostArray


def survey_spectra(
    counts: ArrayLike,
    axis: Axis,
    window: tuple[float, float] | None = None,
    *,
    facts: PixelFacts = PixelFacts(),  # noqa: B008
    second: SecondLine | None = SecondLine(),  # noqa: B008
) -> Survey:
    """Find the peaks in a sample of pixels, and fit the shape that they share to their sum.

    Parameters
    ----------
    counts
        ``(..., n_bins)`` on the host. A thousand pixels or two are enough.
    window
        ``(low, high)`` around the photon peak. By default it is found for each pixel.
    second
        What is known of a second line, or None if there is none. Its share is always fitted.
    """
    from gpukernels.histogram import cpu_spectra  # Numba takes a while to import.

    spectra = _checked(counts, axis)
    bins = None if window is None else window_bins(axis, window, "charge-sharing")
    inputs = _inputs(facts, axis, spectra.shape[:-1])
    rows = np.asarray(spectra, np.float64).reshape(-1, axis.n_bins)
    with np.errstate(invalid="ignore", over="ignore"):
        totals = rows.sum(axis=1)
    usable = (totals >= MIN_COUNTS) & (totals < MAX_COUNTS) & (rows >= 0).all(axis=1)
    rows, inputs = rows[usable], inputs[usable]
    search, zero_share = locate(rows, inputs, bins, _nought(axis))
    if not search.has_zero:
        _count_from_nought(inputs, axis)
    width = search.sigma / search.distance
    survey = Survey(
        search, Response(search.zero_sigma / search.distance or width, width), zero_share
    )
    outside = [layout.UNDER, layout.OVER]
    rng, shift = np.random.default_rng(0), math.inf
    rows, halved_outside = _halves(rng, rows), _halves(rng, inputs[:, outside])
    others, inputs = np.roll(rows, len(inputs), axis=0), np.tile(inputs, (2, 1))
    inputs[:, outside] = halved_outside
    for done in range(_MAX_ROUNDS):
        table = tabulate(survey.response)
        results, status = cpu_spectra.fit_rows(rows, inputs, axis, survey.search, table, 1)
        zero = _zero_or_origin(results, inputs)
        distance = results[layout.POSITION] - zero
        chosen = pooling.typical_pixels(results, status, distance, _POOLED_PIXELS)
        if results[layout.COUNTS, chosen].sum() < _MIN_POOLED:
            break
        results, places = results[:, chosen], cpu_spectra.place_bins(inputs[chosen], axis)
        start = survey.response
        if not done:
            start = replace(start, width=float(np.median(results[layout.WIDTH] / distance[chosen])))
        fitted, pools = _fit_pools(
            start, partial(pooling.pools_of, others[chosen], places, results, zero[chosen]), second,
            is_rough=not done,
        )  # fmt: skip
        typical = float(np.median(distance[chosen])) * (1 + fitted.shift)
        search = search._replace(
            zero_sigma=fitted.response.zero_width * typical
            if len(pools) > 1
            else search.zero_sigma,
            sigma=fitted.response.width * typical,
            distance=typical,
            lead=_lead(fitted.response) * typical,
            rate=float(np.average(results[layout.RATE], weights=results[layout.COUNTS])),
        )
        survey = Survey(
            search, fitted.response, zero_share, fitted.error, fitted.chi2_per_bin, fitted.is_misfit
        )
        if done and min(abs(fitted.shift), abs(fitted.shift - shift)) < _SETTLED:
            break
        shift = fitted.shift
    return survey


def _halves(rng: np.random.Generator, rows: Floats) -> Floats:
    """Each spectrum dealt at random into two: all first halves, then all second ones.

    One half is fitted to line the other up. Lined up by its own noise, a peak would look too sharp.
    """
    whole = np.nan_to_num(rows).clip(0, 2.0**53).astype(np.int64)
    first = rng.binomial(whole, 0.5) + (rows - whole) / 2
    return np.concatenate([first, rows - first])


def _fit_pools(
    start: Response, pools_of: Callable[[bool], list[pooling.Pool]], second: SecondLine | None,
    is_rough: bool,
) -> tuple[pooling.PooledFit, list[pooling.Pool]]:  # fmt: skip
    """The fit that pins the peak down best. Rough fits of the pixels cannot judge a model."""
    pools = pools_of(True)
    fitted = pooling.fit_response(start, pools, second)
    if is_rough:
        return fitted, pools
    if fitted.is_misfit:  # The valley may hold a line of its own.
        narrow = pools_of(False)
        nearby = pooling.fit_response(fitted.response, narrow, second)
        if nearby.error < fitted.error:
            fitted, pools = nearby, narrow
    for without in dict.fromkeys((pooling.EXTRAS, fitted.needless)):
        plain = pooling.fit_response(fitted.response, pools, second, without)
        if plain.chi2 - fitted.chi2 < pooling.NEEDED:
            # The data allow both, so the truth may be at either.
            doubt = min(abs(plain.shift - fitted.shift), fitted.error)
            return plain._replace(error=math.hypot(plain.error, doubt)), pools
    return fitted, pools


def fit_spectra(
    counts: ArrayLike | Array,
    axis: Axis,
    survey: Survey,
    *,
    facts: PixelFacts = PixelFacts(),  # noqa: B008
    device: Device = "auto",
    threads: int | None = None,
    batch_size: int | None = None,
) -> SpectrumFit:
    """Fit the position and width of each pixel's zero peak and photon peak, by Poisson likelihood.

    Given the survey, a pixel's result does not depend on the others. `mu_error` includes the
    survey's `shared_error`, and grows where the pixel's own chi2 is beyond chance.

    Parameters
    ----------
    counts, axis, device, threads, batch_size
        As for `fit_peaks`.
    survey
        From `survey_spectra`, for the same axis.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> samples = 3 + 100 * (rng.random((8, 20_000)) < 0.2) + rng.normal(0, 5, (8, 20_000))
    >>> axis = Axis(n_bins=100, xmin=-40, xmax=160)
    >>> counts = np.array([np.histogram(pixel, axis.edges())[0] for pixel in samples], "uint32")
    >>> fit = fit_spectra(counts, axis, survey_spectra(counts, axis))
    >>> round(fit.zero.mean()), round((fit.peak.mu - fit.zero).mean())
    (3, 100)
    """
    spectra = _checked(counts, axis)
    shape, threads = spectra.shape[:-1], thread_count(threads)
    batch_size = gpu_batch_size(axis.n_bins) if batch_size is None else batch_size
    batch_size = whole_number("batch_size", batch_size)
    inputs = _inputs(facts, axis, shape)
    if not survey.search.has_zero:
        _count_from_nought(inputs, axis)
    shared = (inputs, axis, survey.search, tabulate(survey.response))
    if select_backend(device, spectra) == "gpu":
        results, status = cuda_spectra.fit_rows(spectra, *shared, batch_size)
    else:
        from gpukernels.histogram import cpu_spectra

        results, status = cpu_spectra.fit_rows(spectra.reshape(-1, axis.n_bins), *shared, threads)
    peak, *rest = _in_units(results, status, inputs, axis, survey)
    return SpectrumFit(
        PeakFit._make(column.reshape(shape) for column in peak),
        *(column.reshape(shape) for column in rest),
    )


def spectra_memory(
    n_pixels: int, n_bins: int, dtype: np.dtype[Any], survey: Survey, *, batch_size: int,
    backend: Backend, threads: int,
) -> Needs:  # fmt: skip
    """What `fit_spectra` allocates for C-contiguous counts."""
    table = 8 * 3 * N_WIDTHS * SPAN * survey.response.steps * 2
    per_pixel = 8 * (layout.N_INPUTS + layout.N_RESULTS) + 1
    # Making the table takes as much again.
    host = {"results": n_pixels * (per_pixel + 8 * _WORKING_MAPS), "response": 2 * table}
    if backend == "cpu":
        from gpukernels.histogram import cpu_spectra

        scratch = threads * cpu_spectra.scratch_bytes(n_pixels, n_bins)
        return Needs({**host, "kernel scratch": scratch}, {})
    batch = min(n_pixels, batch_size)
    on_gpu = {
        "results": n_pixels * per_pixel,
        "response": table,
        "counts": 2 * batch * n_bins * dtype.itemsize,
        "running sums": 8 * batch * (n_bins + 1),
    }
    return Needs(host, on_gpu)


def _checked(counts: ArrayLike | Array, axis: Axis) -> Array:
    if not isinstance(axis, Axis):
        raise TypeError(f"axis must be an Axis(n_bins, xmin, xmax), not {type(axis).__name__}.")
    spectra = as_array("counts", counts, missing="0")
    one_of("The dtype of counts", spectra.dtype, COUNT_DTYPES)
    if spectra.shape[-1:] != (axis.n_bins,):
        raise ValueError(f"counts must have shape (..., {axis.n_bins}), not {spectra.shape}.")
    return spectra


def _inputs(facts: PixelFacts, axis: Axis, shape: tuple[int, ...]) -> Floats:
    inputs = np.empty((*shape, layout.N_INPUTS))
    for column, values in enumerate(facts):
        inputs[..., column] = values
    inputs = inputs.reshape(-1, layout.N_INPUTS)
    width = (axis.xmax - axis.xmin) / axis.n_bins
    origins = (inputs[:, layout.ORIGIN] - axis.xmin) / width - 0.5
    inputs[:, layout.ORIGIN] = np.where(np.isfinite(origins), origins, np.nan)
    # Whole numbers lie alike on either side of 0, so a negative divisor only mirrors the offset.
    inputs[:, layout.OFFSET] *= np.where(inputs[:, layout.DIVISOR] < 0, -1, 1)
    is_known = np.isfinite(inputs[:, layout.OFFSET]) & np.isfinite(inputs[:, layout.DIVISOR])
    inputs[:, layout.DIVISOR] = np.where(is_known, np.abs(inputs[:, layout.DIVISOR]), 0)
    return inputs


def _nought(axis: Axis) -> float:
    """Where 0 lies, in bins."""
    return -axis.xmin * axis.n_bins / (axis.xmax - axis.xmin) - 0.5


def _count_from_nought(inputs: Floats, axis: Axis) -> None:
    """With neither a zero peak nor a pedestal, the shape is stretched from the axis's own 0."""
    inputs[np.isnan(inputs[:, layout.ORIGIN]), layout.ORIGIN] = _nought(axis)


def _zero_or_origin(results: Floats, inputs: Floats) -> Floats:
    zero = results[layout.OF_ZERO + layout.POSITION]
    return np.where(np.isnan(zero), inputs[:, layout.ORIGIN], zero)


def _lead(response: Response) -> float:
    """How far above the line the kernels' search finds the fall of this response, in photons."""
    table, steps = tabulate(response), response.steps
    row = round((math.log(response.width) - table.log_width) / table.log_step)
    running, box = table.values[PHOTON, row].sum(axis=1).cumsum(), layout.BOX * response.width
    edges = 1 + response.width * np.linspace(-2, 3, 51)
    below, at, above = (np.interp(edges + k * box, positions(steps), running) for k in (-1, 0, 1))
    return float(edges[np.argmax((2 * at - below - above) / np.sqrt(above - below))] - 1)


def _in_units(
    results: Floats, status: HostArray, inputs: Floats, axis: Axis, survey: Survey
) -> tuple[Any, ...]:
    """The fields of `SpectrumFit`, flat."""
    width = (axis.xmax - axis.xmin) / axis.n_bins
    low, high = (axis.xmin + results[end] * width for end in (layout.FIRST, layout.STOP))
    photon, zero = results[: layout.OF_ZERO], results[layout.OF_ZERO :]
    photon[: layout.FIRST, status != 0] = np.nan
    zero[: layout.FIRST, np.isnan(zero[layout.POSITION])] = np.nan
    distance = photon[layout.POSITION] - _zero_or_origin(results, inputs)
    errors = []
    for peak in (photon, zero):
        n_bins = np.maximum(peak[layout.STOP] - peak[layout.FIRST], 1)
        doubt = pooling.doubt(peak[layout.CHI2], n_bins)
        errors.append(peak[layout.POSITION_ERROR] ** 2 * (1 + doubt))
    rate = np.ones(len(status))
    if survey.search.rate > 0:
        rate = np.minimum(results[layout.RATE] / survey.search.rate, layout.MAX_RELATIVE_RATE)
    top, step = _heights(survey.response, photon[layout.WIDTH] / distance, rate)
    sharing = step / np.maximum(top - step / 2, top / 2)
    amplitude = photon[layout.SCALE] * top / (1 + sharing / 2)
    held = 0 * amplitude
    peak_fit = (
        axis.xmin + (photon[layout.POSITION] + 0.5) * width,
        photon[layout.WIDTH] * width,
        amplitude,
        sharing,
        held,
        held,
        np.sqrt(errors[0] + (survey.shared_error * distance) ** 2) * width,
        photon[layout.WIDTH_ERROR] * width,
        amplitude * np.sqrt(
            1 / photon[layout.COUNTS] + (photon[layout.WIDTH_ERROR] / photon[layout.WIDTH]) ** 2
        ),
        held,
        held,
        held,
        photon[layout.CHI2],
        status,
    )  # fmt: skip
    at_zero = axis.xmin + (zero[layout.POSITION] + 0.5) * width
    zero_fit = (at_zero, np.sqrt(errors[1]) * width, zero[layout.WIDTH] * width)
    return (
        peak_fit,
        *zero_fit,
        distance * width,
        rate,
        low,
        high,
        results[layout.HITS],
        results[layout.SAMPLES],
    )


def _heights(response: Response, widths: Floats, rate: Floats) -> tuple[Floats, Floats]:
    """The table at the line and on the step below it, for each pixel."""
    table, steps = tabulate(response), response.steps
    levels = np.nan_to_num((np.log(widths) - table.log_width) / table.log_step)
    row = levels.astype(np.intp).clip(0, N_WIDTHS - 2)
    rows, between = np.arange(N_WIDTHS), levels - row + 0 * widths
    lower = np.maximum(
        1 - _STEP_SIGMAS * np.exp(table.log_width + rows * table.log_step), _LOWEST_STEP
    )
    heights = []
    for at in (np.ones(N_WIDTHS), lower):
        steady, growing = table.values[PHOTON, rows, np.rint((at - START) * steps).astype(int)].T
        narrow, wide = (steady[each] + rate * growing[each] for each in (row, row + 1))
        heights.append(narrow + between * (wide - narrow))
    return heights[0], heights[1]
