"""Lines, catchment area and hillslope length over a hillshade."""

from itertools import islice
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LightSource, ListedColormap, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from gpuflow.io.grids import Grid
from gpuflow.jobs.terrain.results import streamline_paths, whole_lengths
from gpukernels._arithmetic import ceil_div

_MOST_CELLS_A_SIDE = 1200
_MOST_LINES = 1000
_PANEL_INCHES = 5.0
_LONGEST_ASPECT = 2.5
_LINE_COLOURS = {"down": "#0050a0", "up": "#d55e00"}
_SCA_COLOURS = {"down": "Blues", "up": "Oranges"}
_MASK_COLOURS = {"channel": _LINE_COLOURS["down"], "ridge": "#6b2400", "lake": "#7fc4e8"}


def plot_streamlines(result: xr.Dataset) -> Figure:
    """The kept lines, and each direction's specific catchment area."""
    directions = result["direction"].to_numpy().tolist()
    has_lines = "path_deltas" in result
    maps = _Maps(result, len(directions) + has_lines)
    if has_lines:
        _draw_lines(maps.panel(), result, directions)
    for direction in directions:
        maps.draw_sca(direction)
    maps.figure.suptitle(f"Streamlines from {result.sizes['seed']:,} seeds on {maps.size}")
    return maps.figure


def plot_hillslopes(result: xr.Dataset) -> Figure:
    """Catchment area, and hillslope length between the channels and ridges."""
    maps = _Maps(result, 2)
    maps.draw_sca("down")
    axes, lengths = maps.panel(), maps.shrunk(whole_lengths(result, "hillslope_length"), "mean")
    longest = np.nanpercentile(lengths, 99) if np.isfinite(lengths).any() else 0
    image = maps.show(axes, lengths, cmap="YlGn", norm=Normalize(0, longest or 1), alpha=0.85)
    maps.add_bar(axes, image, "Hillslope length")
    masks = {name: colour for name, colour in _MASK_COLOURS.items() if name in result}
    if "lake" in masks and not result["lake"].any():
        del masks["lake"]
    for name in reversed(masks):
        mask = np.where(maps.shrunk(result[name], "max"), 1.0, np.nan)
        maps.show(axes, mask, cmap=ListedColormap([_MASK_COLOURS[name]]))
    _add_legend(axes, masks)
    axes.set_title("From divide to channel")
    threshold = result.attrs["parameters"]["threshold"]
    maps.figure.suptitle(f"Hillslopes on {maps.size}, with channels from an sca of {threshold:g}")
    return maps.figure


class _Maps:
    """A row of panels, each with the hillshade. A large raster is shrunk as it is read."""

    def __init__(self, result: xr.Dataset, n_panels: int) -> None:
        self._result, self._grid = result, Grid.of_result(result)
        rows, cols = self._grid.shape
        dx, dy = self._sides = self._grid.ground_sides()[rows // 2]
        self.size = f"{rows:,} \N{MULTIPLICATION SIGN} {cols:,} cells"
        self._units = self._grid.units.replace("map_unit", "map units")
        self._factors = {
            "y": ceil_div(rows, _MOST_CELLS_A_SIDE),
            "x": ceil_div(cols, _MOST_CELLS_A_SIDE),
        }
        self._shade = self._hillshade(self.shrunk(result["elevation"], "mean"))
        self._aspect = np.clip(abs(rows * dy / (cols * dx)), 1 / _LONGEST_ASPECT, _LONGEST_ASPECT)
        width = _PANEL_INCHES / max(1, self._aspect**0.5)
        size = ((width + 0.3) * n_panels + 1, width * self._aspect + 2)
        self.figure = Figure(figsize=size, layout="constrained")
        self._free = list(self.figure.subplots(1, n_panels, sharey=True, squeeze=False)[0])

    def shrunk(self, raster: xr.DataArray, how: str) -> NDArray[Any]:
        if max(self._factors.values()) > 1:
            blocks: Any = raster.astype(np.float32).coarsen(self._factors, boundary="pad")
            raster = getattr(blocks, how)()
        return raster.to_numpy()

    def panel(self) -> Axes:
        axes: Axes = self._free.pop(0)
        self.show(axes, self._shade, cmap="gray", vmin=-0.4, vmax=1.05)
        (left, top), (dx, dy) = self._grid.corner, self._grid.pixel_size
        xs, ys = (left, left + dx * self._grid.shape[1]), (top, top + dy * self._grid.shape[0])
        axes.set_xlim(*sorted(xs))
        axes.set_ylim(*sorted(ys, reverse=self._grid.units == "pixel"))
        axes.set_box_aspect(self._aspect)
        axes.set(xlabel=f"x ({self._units})", ylabel=f"y ({self._units})")
        axes.ticklabel_format(style="plain", useOffset=False)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.label_outer()
        return axes

    def show(self, axes: Axes, values: NDArray[Any], **style: Any) -> Any:
        (left, top), (dx, dy) = self._grid.corner, self._grid.pixel_size
        right = left + dx * values.shape[1] * self._factors["x"]
        bottom = top + dy * values.shape[0] * self._factors["y"]
        axes.set_autoscale_on(False)
        return axes.imshow(
            values,
            extent=(left, right, bottom, top),
            origin="upper",
            aspect="auto",
            interpolation_stage="rgba",
            **style,
        )

    def draw_sca(self, direction: str) -> None:
        """Shrunk by its maximum, so that channels one cell wide stay in the picture."""
        axes, sca = self.panel(), self.shrunk(self._result["sca"].sel(direction=direction), "max")
        crossed = sca[sca > 0]
        low, high = np.percentile(crossed, (30, 99.7)) if crossed.size else (1, 10)
        norm = LogNorm(low, max(high, 2 * low), clip=True)
        # Faint where few lines pass, so that the relief shows through.
        opacity = np.ma.filled(0.25 + 1.5 * norm(np.maximum(np.nan_to_num(sca), low)), 0).clip(0, 1)
        shown = np.where(sca > 0, sca, np.nan)
        image = self.show(axes, shown, cmap=_SCA_COLOURS[direction], norm=norm, alpha=opacity)
        self.add_bar(axes, image, "Specific catchment area")
        axes.set_title(f"Density of {direction}slope lines")

    def add_bar(self, axes: Axes, image: Any, label: str) -> None:
        units = self._result["sca"].attrs["units"].replace("map_unit", "map units")
        label = f"{label} ({units})"
        place: dict[str, Any] = {"location": "bottom", "shrink": 0.8, "pad": 0.02, "panchor": False}
        self.figure.colorbar(image, ax=axes, label=label, **place)

    def _hillshade(self, heights: NDArray[Any]) -> NDArray[Any]:
        dx, dy = np.copysign(self._sides, self._grid.pixel_size)
        # Matplotlib takes rows to run south, as they do on the screen for an unplaced raster.
        south = dy if self._grid.units == "pixel" else -dy
        return hillshade(heights, dx * self._factors["x"], south * self._factors["y"])


def hillshade(heights: NDArray[Any], east: float, south: float) -> NDArray[Any]:
    """Lit from the north-west. A column lies `east` of the last, and a row `south` of the last."""
    along, across = (
        np.gradient(heights.astype(np.float64), step, axis=axis)
        if heights.shape[axis] > 1
        else np.zeros(heights.shape)
        for axis, step in enumerate((south, east))
    )
    slopes = np.hypot(along, across)
    steep = np.nanpercentile(slopes, 95) if np.isfinite(slopes).any() else 0
    normals = np.stack([-across, along, np.full_like(along, 1.5 * steep or 1)], axis=2)
    normals /= np.linalg.norm(normals, axis=2, keepdims=True)
    shade: NDArray[Any] = normals @ LightSource(azdeg=315, altdeg=45).direction
    return np.where(np.isnan(heights), np.nan, np.nan_to_num(shade, nan=0.7))


def _draw_lines(axes: Axes, result: xr.Dataset, directions: list[str]) -> None:
    every = ceil_div(result.sizes["path"], _MOST_LINES)
    for direction in reversed(directions):
        lines = list(islice(streamline_paths(result, direction), 0, None, every))
        width = 0.4 if len(lines) > 100 else 1.2
        drawn = LineCollection(lines, colors=_LINE_COLOURS[direction], linewidths=width)
        axes.add_collection(drawn, autolim=False)
    _add_legend(axes, {f"{name}slope": _LINE_COLOURS[name] for name in directions})
    seeds = "seeds" if len(lines) > 1 else "seed"
    axes.set_title(f"The lines of {len(lines):,} {seeds}")


def _add_legend(axes: Axes, colours: dict[str, str]) -> None:
    handles = [Line2D([], [], color=colour, label=name) for name, colour in colours.items()]
    axes.legend(handles=handles, loc="upper right", framealpha=0.9)
