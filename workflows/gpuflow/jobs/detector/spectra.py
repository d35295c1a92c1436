"""What ``fit-peaks`` learns about a histogram in the client, before workers fit its pixels."""

from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.source import Source
from gpukernels.histogram import Axis
from gpukernels.histogram.line_search import find_lines
from gpukernels.histogram.spectra import PixelFacts, Survey, fit_spectra

if TYPE_CHECKING:
    import xarray as xr

Maps = dict[str, NDArray[np.float64]]

_SAMPLE_PIXELS = 2048
_SAMPLE_BINS = 1 << 20
# Each may cost the decoding of a chunk.
_SAMPLE_ROWS = 16
# On an axis of energies, a line this near to the named one is that one.
_CONFIRMED_WITHIN = 0.05
# A window around a line, as shares of its distance from zero.
_WINDOW_LOW, _LATEST_START, _WINDOW_HIGH = 0.88, 0.95, 1.16
_K_BETA_RATIO = 1.11


class Sample(NamedTuple):
    """The counts (row, col, bin) of some pixels, and the index of those in a map."""

    counts: NDArray[Any]
    pixels: tuple[NDArray[np.intp], ...]


def read_sample(counts: Source) -> Sample:
    """Pixels spread evenly over the detector, the same however the counts are chunked."""
    n_rows, n_cols, n_bins = counts.shape
    rows, cols = sample_pixels(n_rows, n_cols, n_bins)
    sample = np.empty((len(rows), len(cols), n_bins), counts.dtype)
    for down in _by_chunk(rows, counts.chunks[0]):
        for across in _by_chunk(cols, counts.chunks[1]):
            at = rows[down], cols[across]
            box = counts.fetch(tuple(slice(int(each[0]), int(each[-1]) + 1) for each in at))
            sample[np.ix_(down, across)] = box[np.ix_(*(each - each[0] for each in at))]
    return Sample(sample, np.ix_(rows, cols))


def sample_pixels(n_rows: int, n_cols: int, n_values: int) -> tuple[NDArray[np.intp], ...]:
    """The rows and columns of a sample, of pixels that have `n_values` each."""
    most = max(1, min(_SAMPLE_PIXELS, _SAMPLE_BINS // n_values))
    rows = _spread(n_rows, max(min(_SAMPLE_ROWS, int(most**0.5)), most // n_cols))
    return rows, _spread(n_cols, most // len(rows))


def _spread(length: int, most: int) -> NDArray[np.intp]:
    n = min(length, most)
    return (2 * np.arange(n) + 1) * length // (2 * n)


def _by_chunk(indices: NDArray[np.intp], chunk: int) -> list[NDArray[np.intp]]:
    return np.split(np.arange(len(indices)), np.flatnonzero(np.diff(indices // chunk)) + 1)


def has_whole_samples(histogram: "xr.Dataset") -> bool:
    """Whether whole numbers were counted, less a fixed pedestal and divided by a fixed gain."""
    if "sample_step" in histogram["counts"].attrs:
        return bool(histogram["counts"].attrs["sample_step"] == 1)
    dtype = np.dtype(histogram.attrs.get("input", {}).get("dtype", "float64"))
    is_tracked = "pedestal" in histogram
    return dtype.kind in "iu" and "applied_gain" in histogram and not is_tracked


def pixel_facts(maps: Mapping[str, NDArray[np.float64]], is_whole: bool, at: Any) -> PixelFacts:
    """For the pixels `at`."""

    def cut(name: str, default: float) -> Any:
        return maps[name][at] if name in maps else default

    origin = 0.0 if "applied_pedestal" in maps else cut("pedestal", np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        origin = np.divide(origin, cut("applied_gain", 1.0))
    return PixelFacts(
        underflow=maps["underflow"][at],
        overflow=maps["overflow"][at],
        origin=origin,
        offset=cut("applied_pedestal", 0.0),
        divisor=cut("applied_gain", 1.0) if is_whole else 0.0,
    )


def require_one_line(
    sample: Sample, axis: Axis, survey: Survey, facts: PixelFacts, expected: float | None
) -> None:
    """Refuse to guess which line was named, unless the axis has the strongest where `expected`.

    K-beta would not tell: it lies 9 to 13% above K-alpha in every element, and a filter removes it.
    """
    fit = fit_spectra(sample.counts, axis, survey, facts=facts, device="cpu")
    zero, distances = find_lines(sample.counts, axis, survey, fit)
    if len(distances) < 2:
        return
    is_found = fit.peak.status == 0
    if expected and abs(np.median(fit.distance[is_found]) / expected - 1) < _CONFIRMED_WITHIN:
        return
    places = " and ".join(f"{zero + each:.4g}" for each in distances)
    windows = " or ".join(
        f"{zero + _window_start(below, each):.4g} {zero + _WINDOW_HIGH * each:.4g}"
        for below, each in pairwise([0.0, *distances])
    )
    raise InputError(
        f"The spectrum has lines at {places}, and does not show which one was named; "
        f"give --window {windows}."
    )


def _window_start(below: float, line: float) -> float:
    """Clear of the K-beta of the line below, if there is room."""
    between = (_K_BETA_RATIO * below + line) / 2
    return min(max(_WINDOW_LOW * line, between), _LATEST_START * line)


def has_whole_bins(axis: Axis, maps: Maps) -> bool:
    """Whether the bins are a whole number of ADU wide in every pixel."""
    return "applied_gain" not in maps and not _is_uneven(axis, np.ones(1)).all()


def bin_offsets(axis: Axis, maps: Maps, is_whole: bool) -> NDArray[np.float64]:
    """How far the values in each pixel's bins lie above the bins' centres.

    Whole numbers less a pedestal sit at the same place in every bin of a whole width. Taking
    them to be at its centre would move the peak by up to half an ADU, differently in each pixel.
    """
    none = np.zeros_like(maps["overflow"])
    if not (is_whole and has_whole_bins(axis, maps)):
        return none
    lowest = axis.xmin + maps.get("applied_pedestal", none)
    return np.nan_to_num(np.ceil(lowest) - lowest - 0.5)


def comb_warnings(axis: Axis, maps: Maps, widest: float) -> list[str]:
    """If most pixels' bins hold uneven numbers of whole samples, and fewer than `widest`."""
    gains = np.abs(maps.get("applied_gain", np.ones(1)))
    gains = gains[np.isfinite(gains) & (gains > 0)]
    widths = gains * (axis.xmax - axis.xmin) / axis.n_bins
    is_comb = _is_uneven(axis, gains) & (widths < widest)
    if 2 * np.count_nonzero(is_comb) <= len(gains):
        return []
    return [
        f"Bins {np.median(widths):.4g} ADU wide hold uneven shares of whole-numbered samples, "
        "which makes a comb of the peaks; histogram again with bins a whole number of ADU wide."
    ]


def _is_uneven(axis: Axis, gains: NDArray[np.float64]) -> NDArray[np.bool_]:
    widths = gains * (axis.xmax - axis.xmin) / axis.n_bins
    return np.asarray(np.abs(widths - widths.round()) * axis.n_bins >= 1e-6)
