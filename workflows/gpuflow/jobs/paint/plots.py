"""Contact sheets of painted cels and of labelled frames."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.result import values_of
from gpuflow.plotting.maps import describe_stack, map_aspect, say
from gpukernels._arithmetic import ceil_div

_PANEL_INCHES = 3.2
_PANEL_PIXELS, _FULL_PIXELS, _TITLE_PIXELS, _DPI = 700, 4096, 72, 150
_MOST_CELS, _MOST_LABELLED = 24, 6
_MOST_BOXES = 200
_MARK, _CLOSED = "#e6007e", "#00c8ff"
_STRIPE, _STRIPES_APART = (0, 255, 255), 9
_PAPER = 236


def plot_cels(result: xr.Dataset, frames: Sequence[int] | None = None) -> Figure:
    """A contact sheet, cut to what is drawn. Doubtful regions are hatched and boxed.

    Parameters
    ----------
    frames
        The numbers of the drawings to show. By default up to 24, spread evenly. A single drawing
        is shown pixel for pixel, with its closed gaps marked and its doubts numbered.
    """
    chosen = _chosen(result, frames, _MOST_CELS)
    window = _drawn_part(result, chosen)
    rows, cols = (cut.stop - cut.start for cut in window)
    is_alone = len(chosen) == 1
    stride = ceil_div(max(rows, cols), _FULL_PIXELS if is_alone else _PANEL_PIXELS)
    view = tuple(slice(cut.start, cut.stop, stride) for cut in window)
    extent = (window[1].start, window[1].stop, window[0].stop, window[0].start)
    owners, boxes = result["doubt_index"].values, result["doubt_box"].values
    fate = "left blank" if result.attrs["parameters"]["strict"] else "painted with a guess"
    title = f"Doubtful regions, {fate} and hatched: {len(owners):,}"
    if is_alone:
        figure, panels = _full_size(ceil_div(rows, stride), ceil_div(cols, stride), title)
    else:
        figure, panels = _sheet(len(chosen), rows, cols, title)
    cuts, is_key = result["cut"].values, result["is_key"].values
    for axes, frame in zip(panels, chosen, strict=True):
        axes.imshow(_hatched(result, frame, view), extent=extent)
        own = np.flatnonzero(owners == frame)
        for x0, y0, x1, y1 in boxes[own[: 0 if is_alone else _MOST_BOXES]]:
            corner, size = (x0 - 3, y0 - 3), (x1 - x0 + 6, y1 - y0 + 6)
            axes.add_patch(Rectangle(corner, *size, fill=False, color=_MARK, linewidth=0.5))
        if is_alone:
            _annotate(axes, result, frame, own[:_MOST_BOXES])
        state = "key" if is_key[frame] else f"{len(own)} doubtful"
        letter = result["letter"].values[frame] if "letter" in result.coords else ""
        name = f"{cuts[frame]} {result['frame'].values[frame]}{letter}".strip()
        axes.set_title(f"{name}: {state}", fontsize="medium", parse_math=False)
    return figure


def _hatched(result: xr.Dataset, frame: int, view: tuple[slice, ...]) -> NDArray[np.uint8]:
    """Each stripe is black beside white, so that it shows on any paint."""
    cel = values_of(result["painted"][(frame, *view)]).astype(np.float32)
    picture = (_PAPER + (cel[..., :3] - _PAPER) * cel[..., 3:] / 255).astype(np.uint8)
    ys, xs = np.ogrid[: len(cel), : cel.shape[1]]
    doubtful = values_of(result["doubtful"][(frame, *view)])
    for phase, shade in enumerate(_STRIPE):
        picture[doubtful & ((xs + ys) % _STRIPES_APART == phase)] = shade
    return np.asarray(picture)


def _annotate(axes: Axes, result: xr.Dataset, frame: int, doubts: NDArray[np.intp]) -> None:
    """Number the doubts as the table does, and dot the gaps that were closed."""
    boxes = result["doubt_box"].values[doubts]
    points = (
        result["doubt_point"].values[doubts]
        if "doubt_point" in result
        else (boxes[:, :2] + boxes[:, 2:]) // 2
    )
    for doubt, point in zip(doubts[::-1], points[::-1] + 0.5, strict=True):
        label = {"boxstyle": "round,pad=0.15", "facecolor": "white", "edgecolor": _MARK}
        pointer = {"arrowstyle": "-", "color": _MARK, "shrinkA": 0, "shrinkB": 0}
        axes.annotate(
            str(doubt + 1),
            point,
            (9, 9),
            textcoords="offset points",
            fontsize=7,
            bbox=label,
            arrowprops=pointer,
        )
    if "regions" not in result:
        return
    regions, is_paper = (
        values_of(result["regions"][frame]),
        values_of(result["line_kinds"][frame]) == 0,
    )
    is_paper[result["height"].values[frame] :] = is_paper[:, result["width"].values[frame] :] = (
        False
    )
    closed = np.zeros_like(is_paper)
    for labels, paper, marks in ((regions, is_paper, closed), (regions.T, is_paper.T, closed.T)):
        marks[1:] |= (labels[1:] != labels[:-1]) & paper[1:] & paper[:-1]
    if closed.any():
        ys, xs = np.nonzero(closed)
        axes.plot(
            xs + 0.5,
            ys + 0.5,
            "s",
            color=_CLOSED,
            markersize=2,
            markeredgewidth=0,
            label="closed gap",
        )
        axes.legend(loc="lower right", fontsize="small", markerscale=3)


def _full_size(rows: int, cols: int, title: str) -> tuple[Figure, list[Axes]]:
    """One panel that shows each pixel of the picture, and a small picture enlarged."""
    zoom = max(1, _PANEL_PIXELS // max(rows, cols))
    width, height = max(zoom * cols, _PANEL_PIXELS), zoom * rows + _TITLE_PIXELS
    figure = Figure((width / _DPI, height / _DPI), _DPI)
    figure.suptitle(title, fontsize="medium", y=1 - 8 / height, va="top")
    axes = figure.add_axes(
        ((width - zoom * cols) // 2 / width, 0, zoom * cols / width, zoom * rows / height)
    )
    axes.set_axis_off()
    return figure, [axes]


def plot_labels(result: xr.Dataset, frames: Sequence[int] | None = None) -> Figure:
    """Some frames, with regions in assorted colours and blocked pixels in black.

    Parameters
    ----------
    frames
        The frames to show. By default up to 6, spread evenly.
    """
    chosen, (n_frames, rows, cols) = _chosen(result, frames, _MOST_LABELLED), result["labels"].shape
    title = f"{result.sizes['region']:,} regions in {describe_stack(n_frames, rows, cols)}"
    figure, panels = _sheet(len(chosen), rows, cols, title)
    counts = result["n_regions"].values
    stride = ceil_div(max(rows, cols), 2 * _PANEL_PIXELS)
    for axes, frame in zip(panels, chosen, strict=True):
        labels = values_of(result["labels"][frame, ::stride, ::stride])
        # Irrational steps, so that no two regions look like one that leaks.
        hsv = labels[..., None] * np.array([0.618034, 0.414214, 0.732051]) % 1
        picture = hsv_to_rgb([0, 0.2, 0.6] + hsv * [1, 0.7, 0.4]) * (labels > 0)[..., None]
        axes.imshow(picture, extent=(0, cols, rows, 0))
        axes.set_title(f"Frame {frame:,}: {counts[frame]:,} regions", fontsize="medium")
    return figure


def _chosen(result: xr.Dataset, frames: Sequence[int] | None, most: int) -> list[int]:
    """Positions along ``frame``."""
    numbers = result["frame"].values
    if frames is None:
        return [round(at) for at in np.linspace(0, len(numbers) - 1, min(most, len(numbers)))]
    for frame in frames:
        if not isinstance(frame, Integral) or frame not in numbers:
            raise InputError(f"There is no frame {frame!r}; choose from those of the result.")
    return [int(place) for place in np.flatnonzero(np.isin(numbers, frames))]


def _drawn_part(result: xr.Dataset, frames: Sequence[int]) -> tuple[slice, ...]:
    drawn = np.zeros(result["painted"].shape[1:3], bool)
    for frame in frames:
        cel = np.ascontiguousarray(values_of(result["painted"][frame])).view(np.uint32)[..., 0]
        drawn |= cel != cel[0, 0]
    if not drawn.any():
        return tuple(slice(0, n) for n in drawn.shape)
    margin = max(drawn.shape) // 50
    spans = (np.flatnonzero(drawn.any(axis=1 - axis)) for axis in (0, 1))
    return tuple(
        slice(max(0, at[0] - margin), min(n, at[-1] + 1 + margin))
        for at, n in zip(spans, drawn.shape, strict=True)
    )


def _sheet(count: int, rows: int, cols: int, title: str) -> tuple[Figure, list[Axes]]:
    across = max(1, min(count, 3 if count <= 6 else 4 if count <= 16 else 6))
    down, aspect = max(1, ceil_div(count, across)), map_aspect(rows, cols)
    width, height = _PANEL_INCHES / max(1.0, aspect), _PANEL_INCHES * min(1.0, aspect)
    figure = Figure((max(6.0, across * width), down * (height + 0.3) + 0.5), layout="constrained")
    figure.suptitle(title)
    panels = list(figure.subplots(down, across, squeeze=False).flat)
    for axes in panels:
        axes.set_axis_off()
    if not count:
        say(panels[0], "No frames")
    return figure, panels[:count]
