"""The picture of a threshold scan: its maps, and some pixels' counts with their fitted curves."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from gpuflow.errors import InputError
from gpuflow.jobs.detector.plots._region import Region
from gpuflow.jobs.detector.plots.fit import _draw_faults, _with_error, ranked_pixels
from gpuflow.plotting.maps import (
    Pixel,
    add_colour_bar,
    map_aspect,
    pixel_colours,
    robust_limits,
    say,
)
from gpukernels._arithmetic import ceil_div
from gpukernels.histogram import ScurveStatus, scurve_model
from gpukernels.histogram.scurve_shape import REACH

_MAX_PIXELS = 12
_CURVES_PER_ROW = 3
_PARAMETERS = ("threshold", "noise", "plateau", "slope", "bend", "background", "direction")


def plot_scurves(result: xr.Dataset, pixels: Sequence[tuple[int, int]] | None = None) -> Figure:
    """Draw threshold, noise and bad pixels, and some pixels' counts with their fits.

    Parameters
    ----------
    result
        A result of `gpuflow.fit_scurves`.
    pixels
        Up to 12 ``(row, col)``. By default, the good pixels with the median, the lowest and the
        highest threshold.

    Returns
    -------
    Figure
        With axes labelled by their arrays, and ``"curve 0"`` and so on.
    """
    region = Region(result)
    maps = result[["threshold", "noise", "bad_pixels"]].compute(scheduler="threads")
    is_good = maps["bad_pixels"].to_numpy() == 0
    chosen = _telling_pixels(maps) if pixels is None else dict.fromkeys(region.indices(pixels), "")
    if len(chosen) > _MAX_PIXELS:
        raise InputError(f"A picture shows up to {_MAX_PIXELS} curves; give fewer pixels.")

    n_rows = ceil_div(len(chosen), _CURVES_PER_ROW)
    heights = (3.0 * min(1.0, map_aspect(*is_good.shape)) + 1.3, 3.1 * n_rows + 0.01)
    figure = Figure((13.5, sum(heights) + 0.4), layout=ConstrainedLayoutEngine(w_pad=0.1))
    grid = figure.add_gridspec(2, 1, height_ratios=heights)
    above, below = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    figure.suptitle(
        f"S-curves of {result.sizes['scan_value']:,} steps: "
        f"{is_good.sum():,} of {is_good.size:,} pixels good"
    )
    for place, name in enumerate(("threshold", "noise"), start=1):
        axes, values = above.add_subplot(1, 3, place, label=name), maps[name].to_numpy()
        good = values[is_good]
        title = name.capitalize() + (f": median {np.median(good):.4g}" if good.size else "")
        image = region.draw(axes, values, title, robust_limits(good), list(chosen))
        if good.size:
            add_colour_bar(axes, image, values, "Scan value")
        else:
            say(axes, "No good pixels")
    _draw_faults(above.add_subplot(1, 3, 3, label="bad_pixels"), maps["bad_pixels"], region)
    for place, (index, colour) in enumerate(zip(chosen, pixel_colours(len(chosen)), strict=True)):
        layout = (n_rows, min(len(chosen), _CURVES_PER_ROW), place + 1)
        axes = below.add_subplot(*layout, label=f"curve {place}")
        axes.set_title(f"Pixel {region.pixel(index)} {chosen[index]}".strip())
        _draw_curve(axes, result.isel(row=index[0], col=index[1]).compute(scheduler="sync"), colour)
    return figure


def _telling_pixels(maps: xr.Dataset) -> dict[Pixel, str]:
    threshold = maps["threshold"].where(maps["bad_pixels"] == 0).to_numpy()
    n_rows, n_cols = threshold.shape
    return ranked_pixels(threshold) or {(n_rows // 2, n_cols // 2): "central"}


def _draw_curve(axes: Axes, fit: xr.Dataset, colour: str) -> None:
    values = fit["scan_value"].to_numpy()
    axes.plot(values, fit["mean"].to_numpy(), "o", color=colour, markersize=3)
    corner, side = 0.98, "right"
    if status := ScurveStatus(fit["status"].item()):
        lines = [f"No fit: {status.name.lower().replace('_', ' ')}"]
        # The noise edge would flatten all else.
        axes.set_yscale("symlog", linthresh=1)
        axes.set_ylim(-0.1, 10 * max(1, np.nanmax(fit["mean"].to_numpy(), initial=0)))
    else:
        x = fit["threshold"].item() + fit["noise"].item() * np.linspace(-REACH, REACH, 400)
        x = x[(values[0] <= x) & (x <= values[-1])]
        curve = scurve_model(x, *(fit[name].item() for name in _PARAMETERS))
        axes.plot(x, curve, color="black", linewidth=1.2)
        axes.axvline(fit["threshold"].item(), ymax=0.65, color="0.7", linewidth=0.8, zorder=0)
        axes.set_ylim(-0.03 * curve.max(), 1.7 * curve.max())
        lines = [
            f"{name} {_with_error(fit[name].item(), fit[f'{name}_error'].item())}"
            for name in ("threshold", "noise")
        ]
        chi2 = f"{fit['chi2'].item():.0f} / {fit['dof'].item():.0f}"
        lines.append(f"\N{GREEK SMALL LETTER CHI}\N{SUPERSCRIPT TWO} {chi2}")
        if fit["direction"].item() > 0:
            corner, side = 0.02, "left"
    axes.text(corner, 0.97, "\n".join(lines), transform=axes.transAxes, ha=side, va="top")
    axes.set(xlabel="Scan value", ylabel="Counts per frame")
    axes.spines[["top", "right"]].set_visible(False)
