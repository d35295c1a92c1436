"""The picture of a dark run: pedestal and noise, for each gain stage and along any key."""

import warnings
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from numpy.typing import NDArray

from gpuflow.jobs.detector.keys import KEY
from gpuflow.jobs.detector.plots._region import Region, frames_used
from gpuflow.plotting.maps import (
    add_colour_bar,
    describe_stack,
    map_aspect,
    pixel_colours,
    robust_limits,
    say,
    whole_ticks,
)
from gpukernels._arithmetic import ceil_div

_NAMES = ("pedestal", "noise")
_CURVES_HEIGHT = 2.8
_CURVE_SAMPLES = 1 << 22
_MOST_MARKERS = 32


def plot_pedestal(result: xr.Dataset) -> Figure:
    """Draw the pedestal and the noise of a result of `gpuflow.measure_pedestal`.

    With keys, the maps are means over them, and curves show the pixels' median along the key.

    Returns
    -------
    Figure
        With axes labelled ``"pedestal"`` and ``"noise"``, or ``"pedestal 0"`` and so on for
        gain stages; and ``"pedestal by key"`` and ``"noise by key"``.
    """
    maps, is_keyed = result[list(_NAMES)], KEY in result.dims
    region, shape = Region(result), (result.sizes["row"], result.sizes["col"])
    title = f"Dark run: {describe_stack(frames_used(result), *shape)}"
    if is_keyed:
        kind = str(result[KEY].attrs.get("long_name", KEY)).replace("_", " ")
        title = f"{describe_stack(frames_used(result), *shape)}, by {kind}"
        title += f"\nMaps are means over the {result.sizes[KEY]:,} keys"
        maps = maps.mean(KEY)
    with (
        np.errstate(invalid="ignore"),
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),
    ):
        maps = maps.compute(scheduler="threads")
    stages = maps["stage"].to_numpy().tolist() if "stage" in maps.dims else [None]
    heights = [3.7 * min(1.0, map_aspect(*shape)) + 0.9] * len(stages)
    if is_keyed:
        heights.append(_CURVES_HEIGHT)
    figure = Figure((10.5, sum(heights) + 0.4), layout=ConstrainedLayoutEngine(w_pad=0.12))
    figure.suptitle(title)
    grid = figure.subplots(len(heights), 2, squeeze=False, height_ratios=heights)
    for panels, stage in zip(grid, stages, strict=False):
        for axes, name in zip(panels, _NAMES, strict=True):
            values = (maps if stage is None else maps.sel(stage=stage))[name].to_numpy()
            title = name.capitalize() if stage is None else f"Stage {stage} {name}"
            axes.set_label(name if stage is None else f"{name} {stage}")
            if is_measured := not np.isnan(values).all():
                title += f": median {np.nanmedian(values):.5g}"
            image = region.draw(axes, values, title, robust_limits(values))
            if is_measured:
                add_colour_bar(axes, image, values, "ADU")
            else:
                say(axes, "No valid samples")
    if is_keyed:
        for axes, name in zip(grid[-1], _NAMES, strict=True):
            _draw_along_key(axes, result[name])
    return figure


def _draw_along_key(axes: Axes, maps: xr.DataArray) -> None:
    along = maps["scan_value" if "scan_value" in maps.coords else KEY]
    label = str(along.attrs.get("long_name", along.name)).replace("_", " ")
    axes.set(
        label=f"{maps.name} by key",
        title=f"{str(maps.name).capitalize()}: median and middle 80% of the pixels",
        xlabel=label.capitalize(),
        ylabel="ADU",
    )
    x, quantiles = along.to_numpy(), _quantiles(maps)
    marker = "o" if len(x) <= _MOST_MARKERS else ""
    for stage, colour in enumerate(pixel_colours(quantiles.shape[2])):
        low, median, high = quantiles[..., stage]
        axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
        axes.plot(x, median, color=colour, marker=marker, markersize=4, label=f"Stage {stage}")
    if "stage" in maps.dims:
        axes.legend(frameon=False)
    if x.dtype.kind in "iu":
        axes.xaxis.set_major_locator(whole_ticks())
    axes.ticklabel_format(useOffset=False)
    axes.spines[["top", "right"]].set_visible(False)


def _quantiles(maps: xr.DataArray) -> NDArray[Any]:
    """(3, keys, stages), from evenly spread pixels if all of them would be too many."""
    thinning = ceil_div(maps.size, _CURVE_SAMPLES)
    every_row = min(thinning, maps.sizes["row"])
    few = maps.thin(row=every_row, col=ceil_div(thinning, every_row))
    values = few.transpose(KEY, ..., "row", "col").compute(scheduler="threads").to_numpy()
    values = values.reshape(len(values), maps.sizes.get("stage", 1), -1)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a stage of NaN
        return np.asarray(np.nanquantile(values, [0.1, 0.5, 0.9], axis=2))
