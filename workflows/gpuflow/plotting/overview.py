"""The picture of a result that has none of its own."""

from math import ceil

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from gpuflow.io.result import values_of
from gpuflow.plotting.maps import add_colour_bar, draw_map, robust_limits, say, whole_ticks

_MOST_PIXELS_A_SIDE = 4096
_MOST_POINTS = 100_000
_MOST_POINTS_WITH_MARKERS = 200
# An array this narrow is a table of a few columns, not an image.
_MOST_CURVES = 8
_MOST_LINES_OF_TEXT = 12


def plot_overview(result: xr.Dataset) -> Figure:
    """Show the result's first image; or else its first array as curves; or else its numbers."""
    figure = Figure((7, 5), layout="constrained")
    # Names are the user's, and must not be read as mathematics.
    figure.suptitle(result.attrs["workflow"], parse_math=False)
    axes = figure.subplots()
    arrays = [result[name] for name in sorted(map(str, result.data_vars))]
    numeric = [array for array in arrays if array.dtype.kind in "biufc" and array.size]
    if images := [array for array in numeric if _image_dims(array)]:
        _draw_image(axes, images[0])
    elif series := [array for array in numeric if array.ndim]:
        _draw_curves(axes, series[0])
    else:
        axes.set_axis_off()
        lines = (f"{a.name}: {values_of(a) if a.ndim == 0 else a.shape}" for a in arrays)
        say(axes, "\n".join(list(lines)[:_MOST_LINES_OF_TEXT]))
    for text in (axes.title, axes.xaxis.label, axes.yaxis.label, *axes.texts):
        text.set_parse_math(False)
    return figure


def _image_dims(array: xr.DataArray) -> tuple[str, ...]:
    if {"row", "col"} <= set(array.dims):
        return "row", "col"
    dims = tuple(str(dim) for dim in array.dims if dim != "frame")[-2:]
    return dims if len(dims) == 2 and min(array.sizes[d] for d in dims) > _MOST_CURVES else ()


def _draw_image(axes: Axes, array: xr.DataArray) -> None:
    rows, cols = dims = _image_dims(array)
    first, title = _first_of_the_rest(array, dims)
    step = ceil(max(first.shape) / _MOST_PIXELS_A_SIDE)
    values = _as_real(first.transpose(*dims)[::step, ::step])
    image = draw_map(axes, values, title, robust_limits(values))
    image.set_extent((-0.5, array.sizes[cols] - 0.5, array.sizes[rows] - 0.5, -0.5))
    if dims != ("row", "col"):
        axes.set(xlabel=cols, ylabel=rows)
    add_colour_bar(axes, image, values, str(array.attrs.get("units", "")))


def _draw_curves(axes: Axes, array: xr.DataArray) -> None:
    along, *across = dims = tuple(map(str, array.dims[:2]))
    first, title = _first_of_the_rest(array, dims)
    if len(first) > _MOST_POINTS:
        title += f", the first {_MOST_POINTS:,} of {len(first):,}"
    if across and first.shape[1] > _MOST_CURVES:
        title += f", {_MOST_CURVES} of {first.shape[1]:,} curves"
    values = _as_real(first[:_MOST_POINTS].isel(dict.fromkeys(across, slice(_MOST_CURVES))))
    curves = axes.plot(values, marker="." if len(values) <= _MOST_POINTS_WITH_MARKERS else "")
    axes.set(title=title, xlabel=along, ylabel=str(array.attrs.get("units", "")))
    axes.xaxis.set_major_locator(whole_ticks())
    if across:
        legend = axes.legend(curves, map(str, range(len(curves))), title=across[0])
        legend.get_title().set_parse_math(False)


def _first_of_the_rest(array: xr.DataArray, kept: tuple[str, ...]) -> tuple[xr.DataArray, str]:
    """The array at index 0 of its other dimensions, and a title that says so."""
    rest = [str(dim) for dim in array.dims if dim not in kept]
    name = f"|{array.name}|" if array.dtype.kind == "c" else str(array.name)
    return array.isel(dict.fromkeys(rest, 0)), ", ".join([name, *(f"{dim} 0" for dim in rest)])


def _as_real(array: xr.DataArray) -> NDArray[np.float64]:
    values = values_of(array)
    return np.asarray(np.abs(values) if values.dtype.kind == "c" else values, np.float64)
