"""Pictures of scored and tracked poses."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator

from gpuflow.io.readers import SourceLike
from gpuflow.io.result import flag_names
from gpuflow.io.source import Source
from gpuflow.jobs.pose import stored_track
from gpuflow.jobs.pose.depth import Conversion
from gpuflow.jobs.pose.results import stored_rig, stored_view
from gpuflow.jobs.pose.track_plots import draw_path, draw_traces, line_style
from gpuflow.plotting.inputs import checked_frames, find_input
from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import HostArray
from gpukernels.pose import Camera, HeightCamera, PinholeCamera, render
from gpukernels.pose.cameras import view_of
from gpukernels.pose.projection import over_level_floor, to_pixels

_MAX_FRAMES = 12
_MARGIN = 0.2
_RESIDUAL_MM = 10.0
_MISSING = "#c9c9c9"
_IMAGE_INCHES = 1.9
_TRACK_INCHES, _TRACK_WIDTH = 5.2, 11.0
_SCORES_INCHES, _SCORES_WIDTH = 1.95, 7.0


class _Panel(NamedTuple):
    title: str
    observed: HostArray | None
    fitted: HostArray
    box: tuple[slice, slice]


def plot_track(
    result: xr.Dataset, frames: Sequence[int] | None = None, source: SourceLike | None = None
) -> Figure:
    """Observed, fitted and residual images of some frames, the path, and the measures over time.

    Parameters
    ----------
    frames
        Those to show. By default the first, middle and last that were tracked, and the worst fit.
    source
        The video, if it has moved or was an array in memory.
    """
    tracked = np.flatnonzero(stored_track.is_tracked(result))
    statuses = flag_names(result["status"])
    badness = -result["iou"].to_numpy() if "iou" in result else result["misfit"].to_numpy()
    chosen = _choose(frames, tracked if len(tracked) else np.arange(len(statuses)), badness)
    shown = result.isel(frame=chosen)
    titles = [
        f"Frame {number:,}" + ("" if status == "tracked" else f" ({status.replace('_', ' ')})")
        for number, status in zip(shown["frame"].to_numpy(), statuses[chosen], strict=True)
    ]
    # A real floor is uneven, but the fit stands on a plane.
    camera, video = over_level_floor(stored_view(result)[0]), find_input(result, source)
    fitted = _rendered(result, shown["pose"].to_numpy(), camera)
    if isinstance(camera, PinholeCamera):
        fitted = camera.background - fitted
    observed = None
    if video is not None:
        to_heights = stored_track.to_heights(result, video)
        observed = [to_heights(video.frame(int(number))) for number in shown["frame"].to_numpy()]
    panels = _panels(titles, observed, fitted, 0)

    title = f"{len(tracked):,} of {len(statuses):,} frames tracked"
    figure, grid, below = _figure(result, title, panels, "Height (mm)", _TRACK_INCHES, _TRACK_WIDTH)
    marks = stored_track.landmarks(shown)
    for axes, panel, pixels in zip(
        grid[0], panels, to_pixels(marks.positions, camera), strict=True
    ):
        _draw_spine(axes, pixels - (panel.box[1].start, panel.box[0].start), marks)
    left, right = below.subfigures(1, 2, squeeze=False, width_ratios=(1, 1.5)).flat
    draw_path(left.subplots(), result, camera)
    _add_legends(*draw_traces(_traces(right, 4), result))
    return figure


def plot_scores(
    result: xr.Dataset, frames: Sequence[int] | None = None, source: SourceLike | None = None
) -> Figure:
    """The best pose of some frames beside what was observed, and the best costs.

    The options are those of `plot_track`.
    """
    n_frames, k = result["best_cost"].shape
    best, last = result["best_cost"].isel(rank=[0, -1]).to_numpy().T
    chosen = _choose(frames, np.arange(n_frames), best)
    winners = result[["best_index", "best_pose"]].isel(frame=chosen, rank=0).compute()
    titles = [
        f"Frame {at:,}: " + (f"pose {index:,}" if index >= 0 else "no valid pose")
        for at, index in zip(chosen, winners["best_index"].to_numpy(), strict=True)
    ]
    title = f"The best of {result.attrs['summary']['poses']:,} poses"
    (camera, conversion), video = stored_view(result), find_input(result, source)
    is_height = isinstance(camera, HeightCamera)
    observed = None
    if video is not None:
        observed = [_observed(video, at, conversion, is_height) for at in chosen]
    fitted = _rendered(result, winners["best_pose"].to_numpy(), camera)
    panels = _panels(titles, observed, fitted, view_of(camera).background)
    quantity = "Height (mm)" if is_height else "Depth (mm)"
    figure, _, below = _figure(result, title, panels, quantity, _SCORES_INCHES, _SCORES_WIDTH)
    (costs,) = _traces(below, 1)
    if n_frames == 1:
        costs.plot(result["best_cost"][0], **line_style(k))
        costs.set_xlabel("Rank")
    else:
        costs.plot(best, label="best", **line_style(n_frames))
        if k > 1:
            costs.plot(last, label=f"rank {k - 1:,}", **line_style(n_frames))
    costs.set_ylabel("Cost (mm)")
    _add_legends(costs)
    return figure


def _choose(frames: Sequence[int] | None, usual: HostArray, badness: HostArray) -> list[int]:
    if frames is None:
        worst = np.nan_to_num(badness, nan=-np.inf).argmax() if np.isfinite(badness).any() else 0
        return sorted({*usual[[0, len(usual) // 2, -1]].tolist(), int(worst)})
    return checked_frames(frames, len(badness), _MAX_FRAMES)


def _rendered(result: xr.Dataset, poses: HostArray, camera: Camera) -> HostArray:
    cull = bool(result.attrs["parameters"]["cull"])
    return np.asarray(render(stored_rig(result), poses, camera, cull=cull, device="cpu"))


def _panels(
    titles: list[str], observed: list[HostArray] | None, fitted: HostArray, empty_scene: Any
) -> list[_Panel]:
    boxes = [_box_around(np.abs(image - empty_scene) > 0) for image in fitted]
    return [
        _Panel(title, observed[at] if observed else None, fitted[at], boxes[at])
        for at, title in enumerate(titles)
    ]


def _figure(
    result: xr.Dataset,
    title: str,
    panels: list[_Panel],
    quantity: str,
    inches_below: float,
    least_width: float,
) -> tuple[Figure, HostArray, SubFigure]:
    """With the images' axes, and the room below them."""
    is_gone = panels[0].observed is None
    heights = (1 if is_gone else 3) * _IMAGE_INCHES + 0.5, inches_below
    width = max(least_width, 2.2 + _IMAGE_INCHES * len(panels))
    figure = Figure((width, sum(heights) + 0.3), layout="constrained")
    figure.suptitle(title + (" (the input is gone; give source to see it)" if is_gone else ""))
    top, below = figure.subfigures(2, 1, squeeze=False, height_ratios=heights).flat
    tau = float(result.attrs["parameters"]["tau"] or _RESIDUAL_MM)
    return figure, _draw_images(top, panels, quantity, min(tau, _RESIDUAL_MM)), below


def _traces(figure: SubFigure, count: int) -> list[Axes]:
    traces = list(figure.subplots(count, 1, sharex=True, squeeze=False)[:, 0])
    traces[-1].set_xlabel("Frame")
    traces[-1].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return traces


def _draw_spine(axes: Axes, places: HostArray, marks: stored_track.Landmarks) -> None:
    axes.autoscale(False)
    for ends in marks.edges:
        axes.plot(*places[list(ends)].T, color="white", linewidth=0.8, marker=".", markersize=3)
    fronts = [name.lower() in stored_track.FRONTS for name in marks.names]
    axes.plot(*places[fronts].T, "o", color="red", markersize=4)


def _observed(video: Source, at: int, conversion: Conversion, is_height: bool) -> HostArray:
    frame = replace(conversion, invalid_value=video.invalid_value)(video.frame(at))
    return np.where(np.isfinite(frame) & (is_height | (frame != 0)), frame, np.nan)


def _box_around(model: HostArray) -> tuple[slice, slice]:
    """A square around the model, or the whole image if it is not there."""
    if not model.any():
        return slice(0, model.shape[0]), slice(0, model.shape[1])
    places = np.argwhere(model)
    low, high = places.min(axis=0), places.max(axis=0) + 1
    sides = np.minimum(int((high - low).max() * (1 + 2 * _MARGIN)) + 4, model.shape)
    top, left = np.clip((low + high - sides) // 2, 0, model.shape - sides)
    return slice(top, top + sides[0]), slice(left, left + sides[1])


def _draw_images(figure: SubFigure, panels: list[_Panel], quantity: str, reach: float) -> HostArray:
    fitted = [panel.fitted[panel.box] for panel in panels]
    observed = [panel.observed[panel.box] for panel in panels if panel.observed is not None]
    # The model sets the colours if it is there: a wall or a hand would leave it too dark.
    telling = [image for image in fitted if np.ptp(image) > 0] or observed or fitted
    values = np.concatenate([image[np.isfinite(image)] for image in telling])
    limits = (values.min(), values.max()) if len(values) else (0, 1)
    rows: dict[str, Any] = {"Fitted": (fitted, "viridis", limits, quantity)}
    if observed:
        residuals = [seen - drawn for seen, drawn in zip(observed, fitted, strict=True)]
        rows = {
            "Observed": (observed, "viridis", limits, quantity),
            **rows,
            "Residual": (residuals, "RdBu_r", (-reach, reach), "Observed - fitted (mm)"),
        }
    grid = figure.subplots(len(rows), len(panels), squeeze=False)
    for line, (name, (images, colours, (low, high), label)) in zip(grid, rows.items(), strict=True):
        palette = colormaps[colours].with_extremes(bad=_MISSING)
        for axes, image in zip(line, images, strict=True):
            drawn = axes.imshow(image, palette, vmin=low, vmax=high, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
        line[0].set_ylabel(name)
        figure.colorbar(drawn, ax=line, label=label, aspect=12, pad=0.02, panchor=False)
    for axes, panel in zip(grid[0], panels, strict=True):
        axes.set_title(panel.title, fontsize="medium")
    return np.asarray(grid)


def _add_legends(*traces: Axes) -> None:
    for axes in traces:
        if 0 < (count := len(axes.get_legend_handles_labels()[0])) <= 18:
            place: dict[str, Any] = {
                "loc": "center left",
                "bbox_to_anchor": (1, 0.5),
                "ncols": ceil_div(count, 6),
            }
            axes.legend(fontsize="small", frameon=False, handlelength=1, columnspacing=0.8, **place)
