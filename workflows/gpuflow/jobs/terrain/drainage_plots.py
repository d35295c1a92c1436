"""Channels and basins over a hillshade, and slope against catchment area."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps, patheffects
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import MaxNLocator
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar  # type: ignore[import-untyped]
from numpy.typing import NDArray

from gpuflow.io.grids import Grid
from gpuflow.io.result import values_of
from gpuflow.jobs.terrain.drainage_overview import (
    Overview,
    read_overview,
    runs_south,
    sample_hillslopes,
    stride_for,
)
from gpuflow.jobs.terrain.plots import hillshade
from gpukernels._arithmetic import ceil_div
from gpukernels.drainage.codes import COL_STEPS, ROW_STEPS

_MAP_INCHES = 6.4
_GRAPH_INCHES = 4.9
_LONGEST_TRUE_ASPECT = 8
# More channel than this, in lengths of the map's longer side, would hide the terrain.
_MOST_CHANNEL = 70
_MOST_BASINS = 20
_LEAST_BASIN_SHARE = 0.004
_MOST_OUTLETS_NUMBERED = 30
_MOST_LINKS = 200_000
_MOST_DOTS = 5000
_BINS_PER_DECADE = 4
_LEAST_IN_A_BIN = 5
_PERCENTILES = (0.5, 99.5)
_TINTS = ("#f2d694", "#bfdba3", "#edb9a6", "#d2c1e0", "#e4e8a0", "#aedbcb", "#f0c3d6")
_OUTSIDE, _DIVIDE, _OUTLET = "#c9dff0", "#5c3317", "#d7191c"
_HALO = [patheffects.withStroke(linewidth=2.2, foreground="white")]


def plot_drainage(result: xr.Dataset) -> Figure:
    """A map of the channels by order, with basins and outlets, and the slope-area graph."""
    grid, summary = Grid.of_result(result), result.attrs["summary"]
    rows, cols = grid.shape
    width, height = grid.ground_sides()[rows // 2] * (cols, rows)
    aspect = np.clip(height / width, 1 / _LONGEST_TRUE_ASPECT, _LONGEST_TRUE_ASPECT)
    map_width = _MAP_INCHES / max(1, aspect)
    size = (map_width + _GRAPH_INCHES + 2.2, max(map_width * aspect, _GRAPH_INCHES) + 1.7)
    figure = Figure(figsize=size, layout=ConstrainedLayoutEngine(w_pad=0.12, h_pad=0.06))
    on_map, graph = figure.subplots(1, 2, width_ratios=(map_width, _GRAPH_INCHES))

    # A sample serves for the graph, and for judging how much channel there is of each order.
    every = max(1, ceil_div(result.sizes["link"], _MOST_LINKS))
    links = {
        name: values_of(result[f"link_{name}"][::every])
        for name in ("order", "length", "drop", "area")
    }
    from_order = np.bincount(links["order"], links["length"] * every, 2)[::-1].cumsum()[::-1]
    too_many = int(np.count_nonzero(from_order > _MOST_CHANNEL * max(width, height)))
    least_order = max(1, min(too_many, summary["highest_order"]))
    _draw_map(on_map, result, grid, least_order)
    on_map.set_box_aspect(aspect)
    _draw_slopes(graph, result, links, grid.ground_units)
    figure.legend(
        *on_map.get_legend_handles_labels(), loc="outside lower left", ncols=7, frameon=False
    )
    threshold = _area_text(summary["channel_area"], grid.ground_units)
    figure.suptitle(
        f"Drainage of {rows:,} \N{MULTIPLICATION SIGN} {cols:,} cells, with channels from "
        f"{threshold}"
    )
    return figure


def _draw_map(axes: Axes, result: xr.Dataset, grid: Grid, least_order: int) -> None:
    overview, highest = read_overview(result, least_order), result.attrs["summary"]["highest_order"]
    basins = _largest_basins(overview, "outlet" in result.dims)
    _draw_ground(axes, grid, overview, basins)
    for order in range(least_order, highest + 1):
        _, row, col, way = overview.reaches[overview.reaches[:, 0] == order].T
        starts = np.column_stack([col, row]) + 0.5
        ends = starts + np.column_stack([COL_STEPS[way], ROW_STEPS[way]])
        width = 0.55 + 1.6 * (order - least_order) / max(3, highest - least_order)
        colour = _colour(order, highest)
        _draw_segments(axes, grid, starts, ends, color=colour, lw=width, label=f"order {order}")
    _draw_divides(axes, grid, basins)
    if "outlet" in result.dims:
        _draw_outlets(axes, result)

    (left, top), (dx, dy) = grid.corner, grid.pixel_size
    axes.set_xlim(*sorted((left, left + dx * grid.shape[1])))
    axes.set_ylim(*sorted((top, top + dy * grid.shape[0]), reverse=grid.units == "pixel"))
    names = ("Longitude", "Latitude") if grid.units.startswith("degree") else "xy"
    units = grid.units.replace("map_unit", "map units").replace("degree", "degrees")
    axes.set(xlabel=f"{names[0]} ({units})", ylabel=f"{names[1]} ({units})")
    axes.ticklabel_format(style="plain", useOffset=False)
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], min_n_ticks=1))
    if grid.crs:
        _draw_scale_bar(axes, grid)
    shown = "Channels" if least_order == 1 else f"Channels of order {least_order} and above,"
    which = "the outlets' basins" if "outlet" in result.dims else "the largest basins"
    axes.set_title(f"{shown} and {which}" if highest else "No channels")


def _draw_scale_bar(axes: Axes, grid: Grid) -> None:
    """True along the middle row."""
    side = grid.ground_sides()[grid.shape[0] // 2, 0]
    most = side * grid.shape[1] / 4
    decade = 10 ** np.floor(np.log10(most))
    metres = max(step * decade for step in (1, 2, 5) if step * decade <= most)
    text = f"{metres / 1000:g} km" if metres >= 1000 else f"{metres:g} m"
    length = metres / side * grid.pixel_sides[0]
    bar = AnchoredSizeBar(axes.transData, length, text, "lower right", pad=0.4, borderpad=0.6)
    bar.patch.set(alpha=0.8, linewidth=0)
    axes.add_artist(bar)


def _largest_basins(overview: Overview, keep_all: bool) -> NDArray[Any]:
    """The basins' raster with 0 for those too small to show, and -1 outside."""
    numbers, counts = np.unique(overview.basin[overview.basin > 0], return_counts=True)
    if not keep_all:
        numbers = numbers[counts >= _LEAST_BASIN_SHARE * counts.sum()][:_MOST_BASINS]
    basins = np.where(np.isin(overview.basin, numbers), overview.basin, 0)
    return np.where(np.isnan(overview.elevation), -1, basins)


def _draw_ground(axes: Axes, grid: Grid, overview: Overview, basins: NDArray[Any]) -> None:
    (left, top), (dx, dy) = grid.corner, np.multiply(grid.pixel_size, overview.stride)
    east, south = grid.ground_sides()[grid.shape[0] // 2] * overview.stride
    shade = hillshade(
        overview.elevation, np.copysign(east, dx), south if runs_south(grid) else -south
    )
    tints = to_rgba_array(_TINTS)[(basins - 1) % len(_TINTS), :3]
    tints[basins == 0] = 0.92
    colours = (0.45 * tints + 0.55) * (0.45 + 0.55 * shade.clip(0, 1))[..., None]
    colours[basins < 0] = to_rgba_array(_OUTSIDE)[0, :3]
    extent = (left, left + dx * basins.shape[1], top + dy * basins.shape[0], top)
    axes.imshow(np.uint8(255 * colours), extent=extent, origin="upper", aspect="auto")
    if (basins < 0).any():
        axes.fill([], [], facecolor=_OUTSIDE, edgecolor="0.6", label="sea or no data")


def _draw_divides(axes: Axes, grid: Grid, basins: NDArray[Any]) -> None:
    starts, ends = [], []
    for one, other, across in (
        (basins[1:], basins[:-1], np.array([0, 1])),
        (basins[:, 1:], basins[:, :-1], np.array([1, 0])),
    ):
        corners = np.argwhere((one != other) & (one >= 0) & (other >= 0))[:, ::-1]
        starts.append(corners + across)
        ends.append(corners + 1)
    if any(map(len, starts)):
        style = {"color": _DIVIDE, "lw": 0.7, "label": "divide", "zorder": 1.5}
        _draw_segments(axes, grid, np.concatenate(starts), np.concatenate(ends), **style)


def _draw_segments(
    axes: Axes, grid: Grid, starts: NDArray[Any], ends: NDArray[Any], **style: Any
) -> None:
    """From the overview's columns and rows, as one broken line, which is quick to draw."""
    points = np.stack([starts, ends, np.full(starts.shape, np.nan)], axis=1).reshape(-1, 2)
    x, y = grid.to_map(points * stride_for(grid) - 0.5).T
    axes.plot(x, y, solid_capstyle="round", snap=False, **style)


def _draw_outlets(axes: Axes, result: xr.Dataset) -> None:
    x, y = values_of(result["outlet_x"]), values_of(result["outlet_y"])
    found = np.unique(np.column_stack([x, y]), axis=0, return_index=True)[1]
    found = found[np.isfinite(x[found])]  # Of outlets on one cell, the first has the basin.
    is_few = len(found) <= _MOST_OUTLETS_NUMBERED
    style: dict[str, Any] = {"color": _OUTLET, "mec": "white", "ms": 7 if is_few else 4}
    axes.plot(x[found], y[found], "o", label="outlet", clip_on=not found.size, zorder=3, **style)
    for index in found if is_few else ():
        offset: dict[str, Any] = {"xytext": (5, 4), "textcoords": "offset points"}
        axes.annotate(str(index + 1), (x[index], y[index]), path_effects=_HALO, **offset)


def _draw_slopes(
    axes: Axes, result: xr.Dataset, links: dict[str, NDArray[Any]], units: str
) -> None:
    """Level cells and links, as in filled lakes, have no place on logarithmic axes."""
    highest = result.attrs["summary"]["highest_order"]
    axes.set(xscale="log", yscale="log", title="Slope against area")
    axes.set(xlabel=f"Catchment area ({_squared(units)})", ylabel="Slope (drop / length)")
    axes.set_box_aspect(1)
    dots: dict[str, Any] = {"linewidths": 0, "rasterized": True}
    medians: dict[str, Any] = {"ls": "none", "mec": "black", "ms": 6, "zorder": 4}

    areas, slopes = sample_hillslopes(result)
    areas, slopes = areas[slopes > 0], slopes[slopes > 0]
    ranges = [np.percentile(slopes, _PERCENTILES)] if slopes.size else []
    if areas.size:
        some = slice(None, None, ceil_div(areas.size, _MOST_DOTS))
        axes.scatter(areas[some], slopes[some], 4, "0.72", label="hillslope cells", **dots)
        axes.plot(*_binned(areas, slopes), "s", mfc="white", label="their medians", **medians)

    falls = links["drop"] > 0
    areas, slopes = links["area"][falls], links["drop"][falls] / links["length"][falls]
    if areas.size:
        some = slice(None, None, ceil_div(areas.size, _MOST_DOTS))
        ranges.append(np.percentile(slopes, _PERCENTILES))
        colours = _colour(links["order"][falls][some], highest)
        size = 12 if areas.size < _MOST_DOTS / 5 else 4
        label = "links, by order"
        if n_level := np.count_nonzero(~falls & (links["length"] > 0)):
            label += f" ({n_level / (n_level + areas.size):.1%} are level)"
        axes.scatter(areas[some], slopes[some], size, colours, label=label, **dots)
        areas, slopes = _binned(areas, slopes)
        axes.plot(areas, slopes, "o", mfc="#f5a623", label="their medians", **medians)
        if len(areas) >= 3:
            fit = np.polyfit(np.log(areas), np.log(slopes), 1)
            label = rf"$S \propto A^{{-\theta}}$ through those, $\theta$ = {-fit[0]:.2f}"
            axes.plot(areas, np.exp(np.polyval(fit, np.log(areas))), color=_OUTLET, label=label)

    if ranges:
        axes.set_ylim(np.min(ranges) / 4, np.max(ranges) * 2)
        axes.axvline(result.attrs["summary"]["channel_area"], color="0.4", lw=0.8, ls=":")
        axes.legend(loc="lower left", fontsize="small")
    else:
        axes.text(0.5, 0.5, "Nothing slopes", ha="center", transform=axes.transAxes)


def _binned(areas: NDArray[Any], slopes: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The medians of both, in equal steps of log area."""
    bins = np.floor(np.log10(areas / areas.min()) * _BINS_PER_DECADE)
    numbers, counts = np.unique(bins, return_counts=True)
    full = [bins == number for number in numbers[counts >= _LEAST_IN_A_BIN]]
    return (
        np.array([np.median(areas[members]) for members in full]),
        np.array([np.median(slopes[members]) for members in full]),
    )


def _colour(order: Any, highest: int) -> Any:
    return colormaps["Blues"](0.55 + 0.45 * (order - 1) / max(1, highest - 1))


def _squared(units: str) -> str:
    return units.replace("map_unit", "map unit") + "\N{SUPERSCRIPT TWO}"


def _area_text(area: float, units: str) -> str:
    if units == "m" and area >= 1e5:
        area, units = area / 1e6, "km"
    return f"{float(f'{area:.4g}'):,.10g} {_squared(units)}"
