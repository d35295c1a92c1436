"""The picture of a frame stack."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from numpy.typing import NDArray

from gpuflow.io.result import values_of
from gpuflow.plotting.maps import (
    add_colour_bar,
    checked_pixels,
    describe_stack,
    draw_map,
    map_aspect,
    mark_pixels,
    robust_limits,
    say,
)

_PANEL_INCHES = 3.6


def plot_frames(result: xr.Dataset, pixels: Sequence[tuple[int, int]] | None = None) -> Figure:
    """Show the first, middle and last frame on one scale. No other frame is read.

    Parameters
    ----------
    result
        Holds ``frames`` (frame, row, col[, channel]). Three or four channels are drawn as RGB or
        RGBA; of any other number, the first is drawn.
    pixels
        ``(row, col)`` of pixels to mark.
    """
    frames = result["frames"].transpose("frame", "row", "col", ...)
    marked = checked_pixels([] if pixels is None else pixels, result)
    n_frames, rows, cols = frames.shape[:3]
    title = f"{describe_stack(n_frames, rows, cols)}, {frames.dtype}"
    if frames.ndim == 4 and frames.shape[3] not in (3, 4):
        title += f", channel 0 of {frames.shape[3]}"
        frames = frames[..., 0]

    chosen = sorted({0, n_frames // 2, n_frames - 1}) if n_frames else []
    aspect = map_aspect(rows, cols)
    width = max(6.0, len(chosen) * (_PANEL_INCHES / max(1.0, aspect) + 0.4) + 1.0)
    layout = ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.08, compress=True)
    figure = Figure((width, _PANEL_INCHES * min(1.0, aspect) + 1.4), layout=layout)
    figure.suptitle(title)
    panels = figure.subplots(1, max(1, len(chosen)), squeeze=False)[0]
    if not chosen:
        panels[0].set_axis_off()
        say(panels[0], "No frames")
        return figure

    shown = values_of(frames.isel(frame=chosen))
    in_colour = shown.ndim == 4
    shown = _as_colours(shown) if in_colour else shown.astype(np.float64)
    limits = (0.0, 1.0) if in_colour else robust_limits(shown)
    for axes, index, frame in zip(panels, chosen, shown, strict=True):
        image = draw_map(axes, frame, f"Frame {index:,}", limits)
        mark_pixels(axes, marked)
        axes.label_outer()
    if not in_colour:
        add_colour_bar(panels[-1], image, shown, "Value")
    return figure


def _as_colours(frames: NDArray[Any]) -> NDArray[Any]:
    """8-bit colours as they are; others, whose white is unknown, stretched to 0..1."""
    if frames.dtype == np.uint8:
        return frames
    colours = frames.astype(np.float64)
    low, high = robust_limits(colours[..., :3])
    colours[..., :3] = (colours[..., :3] - low) / (high - low)
    colours[..., 3:] /= np.iinfo(frames.dtype).max if frames.dtype.kind in "iu" else 1
    return np.nan_to_num(colours).clip(0, 1)
