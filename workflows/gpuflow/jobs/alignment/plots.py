"""The pictures of keypoints and of an alignment."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection, LineCollection
from matplotlib.figure import Figure
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.readers import SourceLike
from gpuflow.io.result import values_of
from gpuflow.io.source import Source
from gpuflow.jobs.alignment.sampling import Stacks, Statuses, curve_of, statuses_of
from gpuflow.jobs.alignment.transforms import margin_of, node_spacing_of
from gpuflow.plotting.inputs import checked_frames, find_input
from gpuflow.plotting.maps import (
    describe_stack,
    draw_map,
    pixel_colours,
    robust_limits,
    say,
    whole_ticks,
)
from gpukernels._arithmetic import ceil_div
from gpukernels.correlation.engine import SIGNIFICANT
from gpukernels.sift import Aligner, SiftOptions
from gpukernels.sift.contrast import grey

_FITTING = ("model", "ratio", "threshold", "min_inliers", "seed")
_BLUE, _GREEN, _RED, _PINK, _ORANGE, _SKY = pixel_colours(6)
_STATUS_COLOURS = ("0.4", _SKY, _RED, _PINK, _GREEN, _ORANGE)
_MOST_ARROWS_IN_A_ROW = 20
_TICK_HEIGHT = 0.08
_MOST_KEYPOINTS, _MOST_MATCHES, _MOST_AVERAGED, _MOST_PANELS = 300, 150, 50, 6


def plot_keypoints(
    result: xr.Dataset, frames: Sequence[int] | None = None, source: SourceLike | None = None
) -> Figure:
    """Show the strongest keypoints of some frames, and how many every frame has.

    Parameters
    ----------
    frames
        By default, the first, middle and last.
    source
        The job's input, if it has moved or was an array in memory.
    """
    n_frames, rows, cols = result.attrs["input"]["shape"][:3]
    usual = sorted({0, n_frames // 2, n_frames - 1})
    chosen = usual if frames is None else checked_frames(frames, n_frames, _MOST_PANELS)
    stack, offsets = find_input(result, source), values_of(result["offsets"])
    figure = Figure((max(7.0, 4.4 * len(chosen)), 7.0), layout="constrained")
    figure.suptitle(f"{offsets[-1]:,} keypoints in {describe_stack(n_frames, rows, cols)}")
    grid = figure.add_gridspec(2, len(chosen), height_ratios=(5, 2))
    for column, frame in enumerate(chosen):
        start, stop = offsets[frame : frame + 2]
        shown = slice(start, min(stop, start + _MOST_KEYPOINTS))
        title = f"Frame {frame:,}: the strongest {shown.stop - start} of {stop - start:,}"
        image = np.ones((rows, cols)) if stack is None else _frame(stack, frame)
        axes = figure.add_subplot(grid[0, column])
        draw_map(axes, image, title, robust_limits(image))
        points = (values_of(result[name][shown]) for name in ("x", "y", "scale", "angle"))
        _draw_keypoints(axes, *points)
        if stack is None:
            axes.set_xlabel("Column (the input was not found; give it as the source)")
    counts = _timeline(figure.add_subplot(grid[1, :]), "Keypoints")
    counts.plot(np.diff(offsets), ".-" if n_frames < 100 else "-", color=_BLUE)
    counts.set_ylim(0, 1.1 * np.diff(offsets).max() + 1)
    return figure


def plot_alignment(
    result: xr.Dataset, frames: Sequence[int] | None = None, source: SourceLike | None = None
) -> Figure:
    """Show the mean image before and after, one frame, and the motion and scores over time.

    The means are of up to 50 good frames, evenly spread. Without the input, its frames are
    recovered from the aligned stack.

    Parameters
    ----------
    frames
        The one frame whose bend, matches or overlay is shown. By default, a good one near the end.
    source
        The job's input, if it has moved or was an array in memory.
    """
    n_frames, rows, cols = result.attrs["input"]["shape"][:3]
    chosen = [] if frames is None else checked_frames(frames, n_frames, _MOST_PANELS)
    if len(chosen) > 1:
        raise InputError("The picture shows one frame in detail; give only one.")
    is_registered, statuses = "status" in result, statuses_of(result)
    good = statuses.frames.get(0, np.empty(0, int))
    stacks = Stacks(result, find_input(result, source))
    figure = Figure((13.5, 8.0) if is_registered else (9.5, 5.0), layout="constrained")
    aligned = statuses.counts.get(0, 0)
    figure.suptitle(f"{describe_stack(n_frames, rows, cols)}, {aligned:,} aligned")
    if not is_registered:
        left, right = figure.subplots(1, 2)
        _draw_means(left, right, stacks, good, "")
        return figure
    top, bottom = figure.subplots(2, 3, height_ratios=(5, 3))
    averaged = good if len(good) else np.sort(np.concatenate(list(statuses.frames.values())))
    mean = _draw_means(top[0], top[1], stacks, averaged, "" if len(good) else " flagged")
    if mean is None:
        top[2].set_axis_off()
    else:
        _draw_frame(
            top[2], result, stacks, averaged, chosen[0] if chosen else int(averaged[-1]), mean
        )
    _draw_curves(bottom, result, statuses)
    return figure


def _draw_means(
    left: Axes, right: Axes, stacks: Stacks, frames: NDArray[Any], kind: str
) -> NDArray[Any] | None:
    """Returns the mean after alignment, if there is a stack to read."""
    if not stacks.can_be_read:
        say(left, "The input was not found;\ngive it as the source")
        left.set_axis_off()
        right.set_axis_off()
        return None
    places = np.linspace(0, len(frames) - 1, min(len(frames), _MOST_AVERAGED))
    sums: list[Any] = [0, 0]
    for frame in frames[places.round().astype(int)]:
        before = stacks.before(frame)
        for k, image in enumerate((before, stacks.after(frame, before))):
            known = np.isfinite(image)
            sums[k] += np.stack([np.where(known, image, 0), known])
    before, after = (np.where(count, total / np.maximum(count, 1), np.nan) for total, count in sums)
    counted = f"{len(places)}{kind} frame{'s' if len(places) > 1 else ''}"
    note = " (recovered)" if stacks.is_recovered else ""
    draw_map(left, before, f"Mean of {counted} before{note}", robust_limits(after))
    draw_map(right, after, "and after alignment", robust_limits(after))
    return after


def _draw_frame(
    axes: Axes,
    result: xr.Dataset,
    stacks: Stacks,
    good: NDArray[Any],
    frame: int,
    mean: NDArray[Any],
) -> None:
    """Its bend or its matches, if it has any. Otherwise how it lies over what it was fitted to."""
    reference = int(stacks.value("reference", frame))
    if reference in (-1, frame):
        reference = int(good[0] if frame != good[0] else good[-1])
    if "field" in result:
        _draw_bend(axes, result, stacks.value("field", frame), frame, mean)
    elif "matches" in result and stacks.value("matches", frame):
        _draw_matches(axes, result, stacks, frame, reference)
    elif "template" in result:
        _draw_overlay(axes, stacks.after(frame), mean, f"Frame {frame:,}", "the mean")
    else:
        pair = stacks.after(frame), stacks.after(reference)
        _draw_overlay(axes, *pair, f"Frame {frame:,}", f"frame {reference:,}")


def _draw_overlay(axes: Axes, ours: NDArray[Any], theirs: NDArray[Any], *names: str) -> None:
    """What agrees is grey."""
    both = np.isfinite(ours) & np.isfinite(theirs)
    if both.any():  # One frame is noisier than a mean, and may have faded.
        gain = theirs[both].std() / (ours[both].std() or 1)
        ours = (ours - ours[both].mean()) * gain + theirs[both].mean()
    green, magenta = np.nan_to_num(np.interp([ours, theirs], robust_limits(theirs), (0, 1)))
    title = f"{names[0]} in green, {names[1]} in magenta"
    draw_map(axes, np.dstack([magenta, green, magenta]), title, (0, 1))


def _draw_bend(
    axes: Axes, result: xr.Dataset, field: NDArray[Any], frame: int, image: NDArray[Any]
) -> None:
    """The longest arrow is as long as the gap between two."""
    longest = float(np.hypot(*field.T).max())
    title = f"Bend of frame {frame:,}: up to {longest:.2g} px"
    draw_map(axes, image, title, robust_limits(image))
    every = ceil_div(max(field.shape[:2]), _MOST_ARROWS_IN_A_ROW)
    shown, gap = field[::every, ::every], every * node_spacing_of(result)
    y, x = gap * np.indices(shown.shape[:2]) + margin_of(result)
    axes.set_autoscale_on(False)
    scale: dict[str, Any] = {"angles": "xy", "scale_units": "xy", "scale": (longest or 1) / gap}
    axes.quiver(x, y, shown[..., 0], shown[..., 1], color=_ORANGE, **scale)


def _draw_matches(
    axes: Axes, result: xr.Dataset, stacks: Stacks, frame: int, reference: int
) -> None:
    """Matches are not stored, so they are found again, with the job's options but no mask."""
    parameters = result.attrs["parameters"]
    names = {*SiftOptions.__annotations__, *_FITTING} & parameters.keys()
    image = stacks.before(frame)
    with Aligner(device="cpu", **{name: parameters[name] for name in names}) as aligner:
        ours, theirs = aligner.views(np.stack([stacks.before(reference), image]))
        fit = aligner.fit(ours, theirs)
    ends = np.stack([fit.source, fit.target], axis=1)
    title = f"Frame {frame:,}: points matched with frame {reference:,}"
    draw_map(axes, image, title, robust_limits(image))
    shown = np.arange(len(ends)) < _MOST_MATCHES
    for chosen, colour, label in (
        (fit.inliers, _GREEN, "inliers"),
        (~fit.inliers, _RED, "outliers"),
    ):
        lines = ends[chosen & shown]
        axes.add_collection(LineCollection(list(lines), colors=colour, linewidths=1), autolim=False)
        label = f"{chosen.sum():,} {label}"
        axes.plot(*lines[:, 1].T, "o", color=colour, ms=3, label=label, scalex=False, scaley=False)
    axes.legend(loc="lower right")


def _draw_curves(panels: Sequence[Axes], result: xr.Dataset, statuses: Statuses) -> None:
    """A result without scores shows its pairs of points."""
    curves = {
        "Shift of the centre (pixels)": {"shift_x": "x", "shift_y": "y"},
        "Rotation (degrees)": {"rotation": "_rotation"},
    }
    if "score" in result:
        curves["Score"] = {"score": "_score"}
    else:
        curves["Pairs of points"] = {"inliers": "inliers", "matches": "matches"}
    style = ".-" if result.sizes["frame"] < 100 else "-"
    for axes, (meaning, labels) in zip(panels, curves.items(), strict=True):
        _timeline(axes, meaning)
        for (name, label), colour in zip(labels.items(), (_BLUE, _ORANGE), strict=False):
            if name in result:
                curve = curve_of(result[name], period=360 if name == "rotation" else None)
                axes.plot(*curve, style, color=colour, label=label, zorder=2 + (colour == _BLUE))
    if "score" in result:
        panels[-1].axhline(SIGNIFICANT, color="0.3", linestyle="dashed", label="pass mark")
    _mark_flagged(panels, result["status"], statuses)
    panels[-1].set_ylim(bottom=min(0, panels[-1].dataLim.y0))
    for axes in panels:
        if axes.get_legend_handles_labels()[0]:
            axes.legend(fontsize="small")


def _mark_flagged(panels: Sequence[Axes], stored: xr.DataArray, statuses: Statuses) -> None:
    """Ticks along the foot of every panel, which the last one's legend names."""
    names = dict(
        zip(stored.attrs["flag_values"], stored.attrs["flag_meanings"].split(), strict=True)
    )
    for status in sorted(statuses.frames.keys() - {0}):
        label = f"{names[status].replace('_', ' ')} ({statuses.counts[status]:,})"
        for axes in panels:
            axes.vlines(
                statuses.frames[status],
                0,
                _TICK_HEIGHT,
                _STATUS_COLOURS[(status - 1) % len(_STATUS_COLOURS)],
                transform=axes.get_xaxis_transform(),
                label=label if axes is panels[-1] else "",
                linewidth=2,
            )


def _draw_keypoints(
    axes: Axes, x: NDArray[Any], y: NDArray[Any], scale: NDArray[Any], angle: NDArray[Any]
) -> None:
    """A circle where each blob's response changes sign, with a spoke along its angle."""
    radius, centres = np.sqrt(2) * scale, np.column_stack([x, y])
    tips = centres + radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
    style: dict[str, Any] = {"edgecolors": _ORANGE, "facecolors": "none", "linewidths": 0.8}
    places: dict[str, Any] = {"units": "xy", "offsets": centres, "offset_transform": axes.transData}
    axes.add_collection(
        EllipseCollection(2 * radius, 2 * radius, 0, **places, **style), autolim=False
    )
    axes.add_collection(
        LineCollection(list(np.stack([centres, tips], axis=1)), **style), autolim=False
    )


def _timeline(axes: Axes, meaning: str) -> Axes:
    axes.set(xlabel="Frame", ylabel=meaning)
    axes.xaxis.set_major_locator(whole_ticks())
    axes.grid(alpha=0.3)
    return axes


def _frame(stack: Source, index: int) -> NDArray[Any]:
    image = stack.frame(index)
    return grey(image[..., 0] if image.shape[2:] == (1,) else image).astype(float)
