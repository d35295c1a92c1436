"""Draw arrays shaped like a frame, and mark pixels on them."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import xarray as xr
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, hsv_to_rgb, to_hex
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator, ScalarFormatter
from numpy.typing import NDArray

from gpuflow.errors import InputError

Pixel: TypeAlias = tuple[int, int]

# Okabe and Ito's colours, which stay distinct to colour-blind readers and on a grey map.
_COLOURS = ("#0072b2", "#009e73", "#d55e00", "#cc79a7", "#e69f00", "#56b4e9")
# Stops short of white, so that a full map does not look like blank paper.
_GREYS = LinearSegmentedColormap.from_list("greys", ["0.0", "0.92"]).with_extremes(bad="#f6e3a8")
_ROBUST_PERCENTILES = (0.5, 99.5)
_LONGEST_TRUE_ASPECT = 4


def checked_pixels(pixels: Sequence[Pixel], result: xr.Dataset) -> list[Pixel]:
    """The distinct `pixels`, as plain integers, or an InputError if one is not in the frame."""
    rows, cols = result.sizes["row"], result.sizes["col"]
    try:
        pairs = [(operator.index(row), operator.index(col)) for row, col in pixels]
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Give pixels as (row, col) pairs of whole numbers, such as [(0, 0)], not {pixels!r}."
        ) from error
    for row, col in pairs:
        if not (0 <= row < rows and 0 <= col < cols):
            raise InputError(
                f"Pixel ({row}, {col}) is outside the {rows} x {cols} frame; "
                f"give a row from 0 to {rows - 1} and a column from 0 to {cols - 1}."
            )
    return list(dict.fromkeys(pairs))


def pixel_colours(count: int) -> list[str]:
    """A different colour for each of `count` pixels."""
    if count <= len(_COLOURS):
        return list(_COLOURS[:count])
    return [to_hex(tuple(hsv_to_rgb((index / count, 0.85, 0.8)))) for index in range(count)]


def robust_limits(values: NDArray[Any]) -> tuple[float, float]:
    """Colour limits that a few hot or dead pixels do not stretch. They always differ."""
    finite = values[np.isfinite(values)].astype(np.float64)
    if not finite.size:
        return 0.0, 1.0
    low, high = np.percentile(finite, _ROBUST_PERCENTILES, method="nearest")
    if low == high:  # On an otherwise flat map the few odd pixels are all there is to see.
        low, high = finite.min(), finite.max()
    if low == high:
        margin = max(1.0, abs(low) * 1e-6)
        low, high = (low - margin if low else 0.0), high + margin
    return float(low), float(high)


def map_aspect(rows: int, cols: int) -> float:
    """Height over width of a map: that of the frame, unless it would be a sliver."""
    return min(max(rows / cols, 1 / _LONGEST_TRUE_ASPECT), _LONGEST_TRUE_ASPECT)


def draw_map(
    axes: Axes, values: NDArray[Any], title: str, limits: tuple[float, float]
) -> AxesImage:
    """Show (row, col) `values` in grey, with NaN in a pale tint, or (row, col, 3 or 4) colours."""
    image = axes.imshow(
        values,
        cmap=_GREYS,
        vmin=limits[0],
        vmax=limits[1],
        origin="upper",
        aspect="auto",
    )
    axes.set_box_aspect(map_aspect(*values.shape[:2]))
    axes.set(title=title, xlabel="Column", ylabel="Row")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(whole_ticks())
    return image


def add_colour_bar(axes: Axes, image: AxesImage, values: NDArray[Any], label: str) -> None:
    """Put a bar beside `axes`, with an arrow at each end that some of `values` lie beyond."""
    low, high = image.get_clim()
    below, above = bool((values < low).any()), bool((values > high).any())
    extend = (("neither", "max"), ("min", "both"))[below][above]
    scale = max(1.0, axes.get_box_aspect() or 1.0)  # a tall map is narrow, and its bar must not be
    bar_axes = axes.inset_axes((1 + 0.03 * scale, 0, 0.04 * scale, 1))
    bar = axes.figure.colorbar(
        image, cax=bar_axes, extend=extend, label=label, format=ScalarFormatter(useOffset=False)
    )
    if np.array_equal(values, values.round(), equal_nan=True):
        bar.locator = whole_ticks()


def mark_pixels(axes: Axes, pixels: Sequence[Pixel]) -> None:
    """Ring each pixel in its colour."""
    halo = [patheffects.withStroke(linewidth=4, foreground="white")]
    for (row, col), colour in zip(pixels, pixel_colours(len(pixels)), strict=True):
        (ring,) = axes.plot(col, row, "o", color=colour, scalex=False, scaley=False)
        ring.set(markersize=10, markeredgewidth=2, fillstyle="none", path_effects=halo)
        ring.set(clip_on=False, in_layout=False, zorder=3)


def say(axes: Axes, message: str) -> None:
    """Explain why `axes` is empty."""
    axes.text(0.5, 0.5, message, transform=axes.transAxes, ha="center", va="center", color="0.35")


def whole_ticks() -> MaxNLocator:
    """Ticks at round whole numbers."""
    return MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)


def describe_stack(n_frames: int, rows: int, cols: int) -> str:
    """A stack's size, for a title."""
    frames = "1 frame" if n_frames == 1 else f"{n_frames:,} frames"
    return f"{frames} of {rows} \N{MULTIPLICATION SIGN} {cols} pixels"
