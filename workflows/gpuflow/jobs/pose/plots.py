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
from gpuflow.io.source import Source
from gpuflow.jobs.pose.depth import Conversion
from gpuflow.jobs.pose.results import stored_rig, stored_view
from gpuflow.plotting.inputs import checked_frames, find_input
from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import HostArray
from gpukernels.pose import HeightCamera, TrackStatus, render

_MAX_FRAMES = 12
_MAX_POINTS = 5000
_MARGIN = 0.2
_MISSING = "#c9c9c9"
_STATUS_COLOURS = {TrackStatus.LOST: "#d55e00", TrackStatus.EMPTY: "#999999"}
_IMAGE_INCHES, _TRACE_INCHES = 1.9, 1.45


class _Panel(NamedTuple):
    title: str
    observed: HostArray | None
    fitted: HostArray
    box: tuple[slice, slice]


def plot_track(
    result: xr.Dataset, frames: Sequence[int] | None = None, source: SourceLike | None = None
) -> Figure:
    """Observed, fitted and residual images of some frames, and the track over time.

    Parameters
    ----------
    frames
        Those to show. By default the first, middle and last that were tracked, and the worst fit.
    source
        The video, if it has moved or was an array in memory.
    """
    status, misfit = result["status"].to_numpy(), result["misfit"].to_numpy()
    tracked = np.flatnonzero(status == TrackStatus.TRACKED)
    chosen = _choose(frames, tracked if len(tracked) else np.arange(len(status)), misfit)
    titles = [
        f"Frame {at:,}" + (f" ({TrackStatus(status[at]).name.lower()})" if status[at] else "")
        for at in chosen
    ]
    title = f"{len(tracked):,} of {len(status):,} frames tracked"
    poses = result["pose"].isel(frame=chosen).to_numpy()
    figure, (position, yaw, joints, fit) = _figure(result, source, chosen, titles, poses, title, 4)

    pose = result["pose"].isel(frame=slice(None, None, 1 + len(status) // _MAX_POINTS)).compute()
    angles = [
        name for name in result.attrs["parameters"]["free"] if name[0] in "jr" and name != "rz"
    ]
    for axes, names, label in (
        (position, ["tx", "ty", "tz"], "Position (mm)"),
        (yaw, ["rz"], "Yaw (°)"),
        (joints, angles, "Angles (°)"),
    ):
        for name in names:
            axes.plot(pose["frame"], pose.sel(parameter=name), label=name, **_style(len(status)))
        axes.set_ylabel(label)
    fit.plot(misfit, color="0.2", **_style(len(status)))
    fit.set(ylabel="Misfit", ylim=(0, None))
    for kind, colour in _STATUS_COLOURS.items():
        edges = np.flatnonzero(np.diff(status == kind, prepend=False, append=False)).reshape(-1, 2)
        if len(edges):
            bars = [(start - 0.5, stop - start) for start, stop in edges]
            where = fit.get_xaxis_transform()
            fit.broken_barh(
                bars, (0, 1), transform=where, color=colour, alpha=0.4, label=kind.name.lower()
            )
    _add_legends(position, joints, fit)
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
    poses = winners["best_pose"].to_numpy()
    figure, (costs,) = _figure(result, source, chosen, titles, poses, title, 1)
    if n_frames == 1:
        costs.plot(result["best_cost"][0], **_style(k))
        costs.set_xlabel("Rank")
    else:
        costs.plot(best, label="best", **_style(n_frames))
        if k > 1:
            costs.plot(last, label=f"rank {k - 1:,}", **_style(n_frames))
    costs.set_ylabel("Cost (mm)")
    _add_legends(costs)
    return figure


def _choose(frames: Sequence[int] | None, usual: HostArray, badness: HostArray) -> list[int]:
    if frames is None:
        worst = np.nan_to_num(badness, nan=-np.inf).argmax() if np.isfinite(badness).any() else 0
        return sorted({*usual[[0, len(usual) // 2, -1]].tolist(), int(worst)})
    return checked_frames(frames, len(badness), _MAX_FRAMES)


def _figure(
    result: xr.Dataset,
    source: SourceLike | None,
    chosen: list[int],
    titles: list[str],
    poses: HostArray,
    title: str,
    n_traces: int,
) -> tuple[Figure, list[Axes]]:
    """The images, and empty axes for traces below them."""
    camera, conversion = stored_view(result)
    is_height = isinstance(camera, HeightCamera)
    empty_scene = 0 if isinstance(camera, HeightCamera) else camera.background
    video = find_input(result, source)
    cull = result.attrs["parameters"]["cull"]
    images = render(stored_rig(result), poses, camera, cull=cull, device="cpu")
    panels = [
        _Panel(
            text,
            None if video is None else _observed(video, at, conversion, is_height),
            image,
            _box_around(np.abs(image - empty_scene) > 0),
        )
        for at, text, image in zip(chosen, titles, images, strict=True)
    ]
    heights = (1 if video is None else 3) * _IMAGE_INCHES + 0.5, n_traces * _TRACE_INCHES + 0.5
    width = max(7.0, 2.2 + _IMAGE_INCHES * len(panels))
    figure = Figure((width, sum(heights) + 0.3), layout="constrained")
    figure.suptitle(
        title + (" (the input is gone; give source to see it)" if video is None else "")
    )
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=heights).flat
    tau = float(result.attrs["parameters"]["tau"])
    _draw_images(top, panels, "Height (mm)" if is_height else "Depth (mm)", min(tau, 10.0))
    traces = list(bottom.subplots(n_traces, 1, sharex=True, squeeze=False)[:, 0])
    traces[-1].set_xlabel("Frame")
    traces[-1].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure, traces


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


def _draw_images(figure: SubFigure, panels: list[_Panel], quantity: str, reach: float) -> None:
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


def _style(n_points: int) -> dict[str, Any]:
    return {"linewidth": 1, "marker": "." if n_points <= 40 else ""}


def _add_legends(*traces: Axes) -> None:
    for axes in traces:
        if 0 < (count := len(axes.get_legend_handles_labels()[0])) <= 18:
            place: dict[str, Any] = {
                "loc": "center left",
                "bbox_to_anchor": (1, 0.5),
                "ncols": ceil_div(count, 6),
            }
            axes.legend(fontsize="small", frameon=False, handlelength=1, columnspacing=0.8, **place)
