"""A track's path through its arena, and its measures over time."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from gpuflow.jobs.pose import stored_track
from gpukernels.device.arrays import HostArray
from gpukernels.pose import Camera
from gpukernels.pose.projection import to_floor

_MAX_POINTS = 20_000
_MAX_MARKED_POINTS = 40
_STATUS_COLOURS = ("#d55e00", "#999999", "#cc79a7", "#e69f00", "#56b4e9")
_ARENA, _ARENA_EDGE, _REARING = "#eeeeee", "#666666", "#009e73"


def draw_path(axes: Axes, result: xr.Dataset, camera: Camera) -> None:
    """The arena from above, and the path, which is broken where the animal was not tracked."""
    arena = stored_track.stored_arena(result)
    inside = np.pad(np.ones(camera.shape, bool) if arena is None else arena, 1)
    pixels = np.moveaxis(np.indices(inside.shape)[::-1], 0, -1) - 1
    x, y = np.moveaxis(to_floor(pixels, camera), -1, 0)
    centres = stored_track.centres(result)
    corners = [centres]
    if inside.any() and np.isfinite(x).all():
        axes.contourf(x, y, inside, [0.5, 1.5], colors=[_ARENA]).set_gid("arena")
        axes.contour(x, y, inside, [0.5], colors=[_ARENA_EDGE], linewidths=1)
        corners.append(np.column_stack([x[inside], y[inside]]))

    some = _some(result)
    points, numbers = centres[some], result["frame"].to_numpy()[some]
    steps = list(np.stack([points[:-1], points[1:]], axis=1))
    width = 1.5 if len(points) < _MAX_POINTS // 10 else 0.5
    path = LineCollection(steps, array=numbers[1:], cmap="plasma", linewidths=width, gid="path")
    path.set_clim(numbers[0], max(numbers[-1], numbers[0] + 1))
    axes.add_collection(path)
    known = centres[np.isfinite(centres).all(axis=1)]
    axes.plot(*known[:1].T, "o", color="black", markersize=4)
    axes.figure.colorbar(path, ax=axes, label="Frame", location="bottom", shrink=0.8, aspect=30)
    spread = np.concatenate(corners)
    if np.isfinite(spread).any():
        low, high = np.nanmin(spread, axis=0), np.nanmax(spread, axis=0)
        margin = 0.04 * (high - low).max() + 1
        (left, bottom), (right, top) = low - margin, high + margin
        axes.set(xlim=(left, right), ylim=(bottom, top))
    title = "Path in the camera's view" if arena is None else "Path in the arena"
    axes.set(aspect="equal", xlabel="x (mm)", ylabel="y (mm)")
    axes.set_title(title, fontsize="medium")


def draw_traces(traces: Sequence[Axes], result: xr.Dataset) -> Sequence[Axes]:
    """Heading, speed, shape and fit. A result without those measures shows what it has instead."""
    heading, speed, shape, fit = traces
    some = _some(result)
    numbers = result["frame"].to_numpy()

    def draw(axes: Axes, values: HostArray, **style: Any) -> None:
        axes.plot(numbers[some], values[some], **line_style(len(numbers)) | style)

    if "heading" in result:
        angles = stored_track.where_tracked(result, "heading")
        draw(speed, stored_track.where_tracked(result, "speed"), color="0.2")
        for name in ("length", "width", "height"):
            draw(shape, stored_track.where_tracked(result, name), label=name)
        _shade(
            shape, numbers, stored_track.where_tracked(result, "rearing") == 1, "rears", _REARING
        )
        draw(fit, result["iou"].to_numpy(), color="0.2", label="IoU")
        draw(fit, stored_track.where_tracked(result, "confidence"), label="head or tail")
        labels = "Heading (°)", "Speed (mm/s)", "Size (mm)", "Fit"
        shape.set_ylim(bottom=0)
    else:
        names = result["parameter"].to_numpy().tolist()
        pose = dict(zip(names, stored_track.where_tracked(result, "pose").T, strict=True))
        angles = pose["rz"]
        steps = np.diff(stored_track.centres(result), axis=0, prepend=np.nan)
        draw(speed, np.hypot(*steps.T), color="0.2")
        for name in result.attrs["parameters"]["free"]:
            if name[0] in "jr" and name != "rz":
                draw(shape, pose[name], label=name)
        draw(fit, result["misfit"].to_numpy(), color="0.2")
        labels = "Yaw (°)", "Step (mm)", "Angles (°)", "Misfit"
    # Dots, since a line would cross the plot each time the angle wraps.
    draw(heading, (angles + 180) % 360 - 180, color="0.2", linewidth=0, marker=".", markersize=2)
    heading.set(ylim=(-190, 190), yticks=[-180, -90, 0, 90, 180])
    speed.set_ylim(bottom=0)
    fit.set_ylim(0, max(1.05, fit.get_ylim()[1]))
    fit.set_xlim(numbers[0] - 0.5, numbers[-1] + 0.5)
    for axes, label in zip(traces, labels, strict=True):
        axes.set_ylabel(label)

    status, flags = result["status"].to_numpy(), result["status"].attrs
    faults = list(zip(flags["flag_values"], flags["flag_meanings"].split(), strict=True))[1:]
    for (value, name), colour in zip(faults, cycle(_STATUS_COLOURS)):
        _shade(fit, numbers, status == value, name.replace("_", " "), colour)
    return traces


def line_style(n_points: int) -> dict[str, Any]:
    """A few points are marked."""
    return {"linewidth": 1, "marker": "." if n_points <= _MAX_MARKED_POINTS else ""}


def _some(result: xr.Dataset) -> slice:
    return slice(None, None, 1 + result.sizes["frame"] // _MAX_POINTS)


def _shade(axes: Axes, numbers: HostArray, where: HostArray, label: str, colour: str) -> None:
    """Every run of frames, with an edge so that one frame shows among thousands."""
    runs = np.flatnonzero(np.diff(where, prepend=False, append=False)).reshape(-1, 2)
    if len(runs):
        bars = [(numbers[start] - 0.5, stop - start) for start, stop in runs]
        style: dict[str, Any] = {"color": colour, "alpha": 0.35, "linewidth": 0.4, "label": label}
        axes.broken_barh(bars, (0, 1), transform=axes.get_xaxis_transform(), **style)
