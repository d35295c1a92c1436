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
from gpuflow.plotting.inputs import checked_frames, find_input
from gpuflow.plotting.maps import (
    describe_stack,
    draw_map,
    pixel_colours,
    robust_limits,
    say,
    whole_ticks,
)
from gpukernels.sift import Aligner, SiftOptions, warp
from gpukernels.sift.contrast import grey

_FITTING = ("model", "ratio", "threshold", "min_inliers", "seed")
_BLUE, _GREEN, _RED, _, _ORANGE = pixel_colours(5)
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
    """Show the mean image before and after, one frame's matches, and the drift over time.

    The means are of up to 50 good frames, evenly spread. Without the input, its frames are
    recovered from the aligned stack.

    Parameters
    ----------
    frames
        The one frame whose matches are shown. By default, the last good one.
    source
        The job's input, if it has moved or was an array in memory.
    """
    n_frames, rows, cols = result.attrs["input"]["shape"][:3]
    chosen = [] if frames is None else checked_frames(frames, n_frames, _MOST_PANELS)
    if len(chosen) > 1:
        raise InputError("The picture shows the matches of one frame; give only one.")
    is_registered = "status" in result
    good = (
        np.flatnonzero(values_of(result["status"]) == 0) if is_registered else np.arange(n_frames)
    )
    stacks = _Stacks(result, find_input(result, source))
    figure = Figure((13.5, 8.0) if is_registered else (9.5, 5.0), layout="constrained")
    figure.suptitle(f"{describe_stack(n_frames, rows, cols)}, {len(good):,} aligned")
    if not is_registered:
        left, right = figure.subplots(1, 2)
        _draw_means(left, right, stacks, good)
        return figure
    top, bottom = figure.subplots(2, 3, height_ratios=(5, 3))
    _draw_means(top[0], top[1], stacks, good)
    if stacks.can_be_read and len(good):
        _draw_matches(top[2], result, stacks, good, chosen[0] if chosen else good[-1])
    else:
        top[2].set_axis_off()
    _draw_drift(bottom, result)
    return figure


class _Stacks:
    """Grey frames before and after alignment, from whichever of the two stacks is at hand."""

    def __init__(self, result: xr.Dataset, source: Source | None) -> None:
        self._result, self._source = result, source
        self._matrices = values_of(result["matrix"])
        self._margin = result.attrs["parameters"].get("margin", 0)
        self.shape = tuple(result.attrs["input"]["shape"][1:3])
        self.can_be_read = source is not None or "aligned" in result
        self.is_recovered = source is None

    def before(self, frame: int) -> NDArray[Any]:
        if self._source is not None:
            return _frame(self._source, frame)
        back = np.linalg.pinv(self._matrices[frame])
        back[:2] += self._margin * back[2]
        return _warped(self.after(frame), back, shape=self.shape)

    def after(self, frame: int, before: NDArray[Any] | None = None) -> NDArray[Any]:
        """NaN outside the frame."""
        matrix = self._matrices[frame]
        if self._source is not None and before is not None:
            return _warped(before, matrix, margin=self._margin)
        outside = _warped(np.zeros(self.shape), matrix, margin=self._margin)
        return np.asarray(_grey(values_of(self._result["aligned"][frame])) + outside)


def _draw_means(left: Axes, right: Axes, stacks: _Stacks, good: NDArray[Any]) -> None:
    if not (stacks.can_be_read and len(good)):
        say(
            left,
            "The input was not found;\ngive it as the source" if len(good) else "No good frame",
        )
        left.set_axis_off()
        right.set_axis_off()
        return
    chosen = good[np.linspace(0, len(good) - 1, min(len(good), _MOST_AVERAGED)).round().astype(int)]
    sums: list[Any] = [0, 0]
    for frame in chosen:
        before = stacks.before(frame)
        for k, image in enumerate((before, stacks.after(frame, before))):
            known = np.isfinite(image)
            sums[k] += np.stack([np.where(known, image, 0), known])
    before, after = (np.where(count, total / np.maximum(count, 1), np.nan) for total, count in sums)
    note = " (recovered)" if stacks.is_recovered else ""
    draw_map(left, before, f"Mean of {len(chosen)} frames before{note}", robust_limits(after))
    draw_map(right, after, "and after alignment", robust_limits(after))


def _draw_matches(
    axes: Axes, result: xr.Dataset, stacks: _Stacks, good: NDArray[Any], frame: int
) -> None:
    """Matches are not stored, so they are found again, with the job's options but no mask."""
    parameters, reference = result.attrs["parameters"], int(values_of(result["reference"])[frame])
    if reference in (-1, frame):
        reference = good[0] if frame != good[0] else good[-1]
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


def _draw_drift(panels: Sequence[Axes], result: xr.Dataset) -> None:
    flagged = values_of(result["status"]) != 0
    style = ".-" if len(flagged) < 100 else "-"
    curves: dict[str, dict[str, str]] = {
        "Shift of the centre (pixels)": {"shift_x": "x", "shift_y": "y"},
        "Rotation (degrees)": {"rotation": "rotation"},
        "Pairs of points": {"inliers": "inliers", "matches": "matches"},
    }
    for axes, (meaning, labels) in zip(panels, curves.items(), strict=True):
        _timeline(axes, meaning)
        for (name, label), colour in zip(labels.items(), (_BLUE, _ORANGE), strict=False):
            values = values_of(result[name])
            values = np.unwrap(values, period=360) if name == "rotation" else values
            axes.plot(values, style, color=colour, label=label, zorder=2 + (colour == _BLUE))
        if flagged.any():
            marks = (np.flatnonzero(flagged), 0, 1)
            axes.vlines(
                *marks, "0.3", "dotted", transform=axes.get_xaxis_transform(), label="flagged"
            )
        if len(labels) > 1:
            axes.legend()
    panels[-1].set_ylim(bottom=0)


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
    return _grey(stack.frame(index))


def _grey(image: NDArray[Any]) -> NDArray[Any]:
    return grey(image[..., 0] if image.shape[2:] == (1,) else image).astype(float)


def _warped(image: NDArray[Any], matrix: NDArray[Any], **options: Any) -> NDArray[Any]:
    return np.asarray(warp(image, matrix, fill=np.nan, device="cpu", **options))
