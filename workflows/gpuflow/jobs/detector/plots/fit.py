"""The picture of a peak fit: its maps, and some pixels' spectra with their fitted curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from numpy.typing import NDArray

from gpuflow.errors import GpuflowError, InputError
from gpuflow.io.paths import PathLike
from gpuflow.io.result import as_dataset
from gpuflow.jobs.detector.plots._region import Region
from gpuflow.plotting.maps import (
    Pixel,
    add_colour_bar,
    map_aspect,
    pixel_colours,
    robust_limits,
    say,
)
from gpukernels._arithmetic import ceil_div
from gpukernels.histogram import FitStatus, peak_model
from gpukernels.histogram.response import Response, photon_curve

_MAX_PIXELS = 12
_SPECTRA_PER_ROW = 3
# The first of each that the result has.
_MAPS = (
    {"gain": "Gain", "mu": "Peak position"},
    {"noise_electrons": "Noise", "sigma": "Peak width"},
)
_UNITS = {"electron": "electrons"}
# A pixel with several faults is drawn as the first.
_FAULTS = {
    "masked": ("0.55", "s"),
    "dead": ("black", "s"),
    "hot": ("#d55e00", "^"),
    "noisy": ("#0072b2", "o"),
    "failed": ("#cc79a7", "X"),
}
_MAX_MARKERS = 5000
_SYMBOLS = {"mu": "\N{GREEK SMALL LETTER MU}", "sigma": "\N{GREEK SMALL LETTER SIGMA}"}
_PARAMETERS = ("mu", "sigma", "amplitude", "sharing", "p0", "p1")


def plot_fit(
    result: xr.Dataset,
    pixels: Sequence[tuple[int, int]] | None = None,
    source: xr.Dataset | PathLike | None = None,
) -> Figure:
    """Draw gain, noise and bad pixels, and some pixels' spectra with their fits.

    Parameters
    ----------
    result
        A result of `gpuflow.fit_peaks`. Without a line energy, the maps are the peak's position
        and width.
    pixels
        Up to 12 ``(row, col)``. By default, the good pixels with the median, the lowest and the
        highest peak position.
    source
        The histogram that was fitted, if it has moved.

    Returns
    -------
    Figure
        With axes labelled by their arrays, and ``"spectrum 0"`` and so on.
    """
    region, maps = Region(result), result.compute(scheduler="threads")
    bad = maps["bad_pixels"].to_numpy()
    chosen = _telling_pixels(maps) if pixels is None else dict.fromkeys(region.indices(pixels), "")
    if len(chosen) > _MAX_PIXELS:
        raise InputError(f"A picture shows up to {_MAX_PIXELS} spectra; give fewer pixels.")
    histogram = _histogram_of(result, source)

    n_rows = ceil_div(len(chosen), _SPECTRA_PER_ROW)
    heights = (3.0 * min(1.0, map_aspect(*bad.shape)) + 1.3, 3.1 * n_rows + 0.01)
    figure = Figure((13.5, sum(heights) + 0.4), layout=ConstrainedLayoutEngine(w_pad=0.1))
    grid = figure.add_gridspec(2, 1, height_ratios=heights)
    above, below = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    figure.suptitle(_title(result, bad))
    for place, choices in enumerate(_MAPS, start=1):
        name = next(name for name in choices if name in maps)
        values, units = maps[name].to_numpy(), maps[name].attrs["units"]
        axes = above.add_subplot(1, 3, place, label=name)
        good = values[(bad == 0) & np.isfinite(values)]
        title = f"{choices[name]}: median {np.median(good):.4g}" if good.size else choices[name]
        image = region.draw(axes, values, title, robust_limits(good), list(chosen))
        if good.size:
            add_colour_bar(axes, image, values, _UNITS.get(units, units))
        else:
            say(axes, "No good pixels")
    _draw_faults(above.add_subplot(1, 3, 3, label="bad_pixels"), maps["bad_pixels"], region)
    for place, (index, colour) in enumerate(zip(chosen, pixel_colours(len(chosen)), strict=True)):
        layout = (n_rows, min(len(chosen), _SPECTRA_PER_ROW), place + 1)
        axes = below.add_subplot(*layout, label=f"spectrum {place}")
        axes.set_title(f"Pixel {region.pixel(index)} {chosen[index]}".strip())
        _draw_spectrum(axes, maps.isel(row=index[0], col=index[1]), histogram, colour)
    return figure


def _title(result: xr.Dataset, bad: NDArray[Any]) -> str:
    settings = result.attrs["parameters"]
    line = f"{settings['energy']:g} keV line" if settings["energy"] else "peak"
    model = settings["model"].capitalize()
    return f"{model} fit of the {line}: {np.count_nonzero(bad == 0):,} of {bad.size:,} pixels good"


def _telling_pixels(maps: xr.Dataset) -> dict[Pixel, str]:
    mu = maps["distance" if "distance" in maps else "mu"].where(maps["bad_pixels"] == 0).to_numpy()
    most_hits = divmod(int(maps["hits"].to_numpy().argmax()), mu.shape[1])
    return ranked_pixels(mu) or {most_hits: "most hits"}


def ranked_pixels(values: NDArray[Any]) -> dict[Pixel, str]:
    """Those with the median, the lowest and the highest value. Empty if all are NaN."""
    ranked = np.argsort(values, axis=None, kind="stable")[: np.count_nonzero(~np.isnan(values))]
    ranks = {"typical": (len(ranked) - 1) // 2, "lowest": 0, "highest": -1} if len(ranked) else {}
    chosen: dict[Pixel, str] = {}
    for role, rank in ranks.items():
        chosen.setdefault(divmod(int(ranked[rank]), values.shape[1]), role)
    return chosen


def _histogram_of(result: xr.Dataset, source: xr.Dataset | PathLike | None) -> xr.Dataset | None:
    """The fitted histogram, or None if it was not given and is no longer where it was."""
    try:
        location = result.attrs["input"]["location"].removesuffix("counts").rstrip("/:")
        histogram = as_dataset(location if source is None else source)
        settings = result.attrs["parameters"]
        is_same = (
            isinstance(histogram, xr.Dataset)
            and "counts" in histogram
            and all(np.isin(result[dim], histogram[dim]).all() for dim in ("row", "col"))
            and histogram.sizes["bin"] == settings["n_bins"]
            and np.array_equal(
                histogram["bin_edges"][[0, -1]], [settings["xmin"], settings["xmax"]]
            )
        )
        if not is_same:
            raise InputError("The source has other pixels or bins; give the histogram of this fit.")
    except GpuflowError:
        if source is None:
            return None
        raise
    return histogram


def _draw_faults(axes: Axes, bad: xr.DataArray, region: Region) -> None:
    flags = bad.to_numpy()
    bits = dict(zip(bad.attrs["flag_meanings"].split(), bad.attrs["flag_masks"], strict=True))
    region.draw(axes, np.ones(flags.shape), "Bad pixels", (0, 1))
    left = flags != 0
    if not left.any():
        say(axes, "None")
        return
    # Markers, because single pixels of a large detector would vanish from an image.
    size = 5 if np.count_nonzero(left) < 200 else 2
    for name, (colour, marker) in _FAULTS.items():
        has_it = left & (flags & bits[name] != 0)
        rows, cols = np.nonzero(has_it)
        left &= ~has_it
        if len(rows):
            axes.plot(
                bad["col"].to_numpy()[cols],
                bad["row"].to_numpy()[rows],
                marker,
                color=colour,
                markersize=size,
                markeredgewidth=0,
                label=f"{len(rows):,} {name}",
                rasterized=len(rows) > _MAX_MARKERS,
                scalex=False,
                scaley=False,
            )
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, handletextpad=0.1)


def _curve(fit: xr.Dataset, x: NDArray[np.float64]) -> NDArray[np.float64]:
    mu, sigma, *others = (fit[name].item() for name in _PARAMETERS)
    if fit.attrs["parameters"]["model"] != "cloud" or fit["status"].item():
        return peak_model(x, mu, sigma, *others)
    response, distance = Response(**fit.attrs["summary"]["response"]), fit["distance"].item()
    at, rate = 1 + (x - mu) / distance, fit["relative_rate"].item()
    return peak_model(mu, mu, sigma, *others) * photon_curve(response, at, sigma / distance, rate)


def _window(fit: xr.Dataset) -> tuple[float, float]:
    """The pixel's own fitted bins, if it got so far."""
    if "window_low" in fit and fit["window_low"].item() < fit["window_high"].item():
        return fit["window_low"].item(), fit["window_high"].item()
    settings = fit.attrs["parameters"]
    low, high = settings["window"] or (settings["xmin"], settings["xmax"])
    return low, high


def _draw_spectrum(axes: Axes, fit: xr.Dataset, histogram: xr.Dataset | None, colour: str) -> None:
    low, high = _window(fit)
    margin, units = 0.15 * (high - low), fit["mu"].attrs["units"]
    x = np.linspace(low, high, 400)
    curve = _curve(fit, x)
    top = np.nan_to_num(curve).max()
    axes.axvspan(low, high, color="0.95", zorder=0)
    if histogram is None:
        say(axes, "The histogram is gone;\ngive it as the source")
    else:
        pixel = histogram[["counts", "bin_edges"]].sel(row=fit["row"].item(), col=fit["col"].item())
        pixel = pixel.compute(scheduler="sync")
        counts, centres = pixel["counts"].to_numpy(), pixel["bin"].to_numpy()
        edges = pixel["bin_edges"].to_numpy() + fit["bin_offset"].item()
        steps = axes.stairs(counts, edges, fill=True, facecolor=(colour, 0.2))
        steps.set(edgecolor=colour, linewidth=1.0)
        top = max(top, counts[(low < centres) & (centres < high)].max(initial=0))
    if status := FitStatus(fit["status"].item()):
        lines = [f"No fit: {status.name.lower().replace('_', ' ')}"]
    else:
        axes.plot(x, curve, color="black", linewidth=1.4)
        lines = [
            f"{symbol} = {_with_error(fit[name].item(), fit[f'{name}_error'].item())}"
            for name, symbol in _SYMBOLS.items()
        ]
        if "zero" in fit and np.isfinite(fit["zero"].item()):
            lines.append(f"zero = {_with_error(fit['zero'].item(), fit['zero_error'].item())}")
        lines.append(f"\N{GREEK SMALL LETTER CHI}\N{SUPERSCRIPT TWO} = {fit['chi2'].item():.1f}")
    axes.text(0.98, 0.97, "\n".join(lines), transform=axes.transAxes, ha="right", va="top")
    axes.set(xlim=(low - margin, high + margin), ylim=(0, 1.3 * max(top, 1)))
    axes.set(xlabel=units, ylabel="Samples per bin")
    axes.spines[["top", "right"]].set_visible(False)


def _with_error(value: float, error: float) -> str:
    """Both to the error's second digit."""
    decimals = max(0, 1 - int(np.floor(np.log10(error)))) if error > 0 else 3
    return f"{value:.{decimals}f} \N{PLUS-MINUS SIGN} {error:.{decimals}f}"
