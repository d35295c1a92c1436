"""The pictures of calibrated frames and of photon clusters."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.result import values_of
from gpuflow.jobs.detector.plots._region import Region, frames_used
from gpuflow.jobs.detector.results import CLUSTER, cluster_blocks
from gpuflow.plotting.maps import (
    add_colour_bar,
    describe_stack,
    map_aspect,
    pixel_colours,
    robust_limits,
    say,
    whole_ticks,
)
from gpukernels._arithmetic import ceil_div

_SPECTRUM_BINS, _ETA_BINS, _ETA_RANGE = 200, 90, (-0.25, 1.25)
# The spectrum's range comes from this many clusters at each of some places in the run.
_SAMPLED_CLUSTERS, _SAMPLED_PLACES = 1 << 14, 8
_MOST_POINTS, _MOST_MARKERS = 4000, 50
_BLUE, _, _RED = pixel_colours(3)


def plot_calibrated(result: xr.Dataset, frames: Sequence[int] | None = None) -> Figure:
    """Draw frames of a result of `gpuflow.calibrate_frames`, each with its spectrum.

    Parameters
    ----------
    frames
        Numbers of the input's frames. By default, the first sound one.

    Returns
    -------
    Figure
        With axes labelled ``"frame 0"``, ``"spectrum 0"`` and so on, and ``"check"``.
    """
    name = "photons" if "photons" in result else "energy"
    stack, places = result[name], _places(result, frames)
    unit = "photons" if name == "photons" else str(stack.attrs.get("units", ""))
    height = 3.9 * min(1.0, map_aspect(*stack.shape[1:])) + 1.0
    figure = _figure(result, "Calibrated", len(places) * height + 2.6)
    grid = figure.add_gridspec(len(places) + 1, 2, height_ratios=[height] * len(places) + [2.2])
    for row, place in enumerate(places):
        first, n_summed = int(result["frame"][place]), int(result["n_summed"][place])
        title = f"Frame {first:,}"
        if n_summed > 1:
            title = f"Sum of frames {first:,} to {first + n_summed - 1:,}"
        values = values_of(stack[place]).astype(np.float64)
        values[values == stack.attrs.get("invalid_value", np.nan)] = np.nan
        axes = figure.add_subplot(grid[row, 0], label=f"frame {first}")
        image = Region(result).draw(axes, values, title, robust_limits(values))
        add_colour_bar(axes, image, values, unit)
        axes = figure.add_subplot(grid[row, 1], label=f"spectrum {first}")
        _draw_values(axes, values[np.isfinite(values)], unit)
    _draw_check(figure.add_subplot(grid[-1, :]), result)
    return figure


def plot_clusters(result: xr.Dataset) -> Figure:
    """Draw a result of `gpuflow.find_clusters`. The spectrum and eta leave out incomplete ones.

    Returns
    -------
    Figure
        With axes labelled ``"hits"``, ``"total"``, ``"eta"`` and ``"check"``.
    """
    figure = _figure(result, f"{result.sizes[CLUSTER]:,} clusters", 8.2)
    (top_left, top_right), (bottom_left, bottom_right) = figure.subplots(2, 2)
    hits = values_of(result["hits"])
    top_left.set_label("hits")
    image = Region(result).draw(top_left, hits, "Hits", robust_limits(hits))
    add_colour_bar(top_left, image, hits, "clusters")

    edges = _spectrum_edges(result["total"])
    spectrum, plane = np.zeros(_SPECTRUM_BINS), np.zeros((_ETA_BINS, _ETA_BINS))
    for *columns, incomplete in cluster_blocks(result, ("total", "eta_x", "eta_y", "incomplete")):
        total, eta_x, eta_y = (column[~incomplete].astype(np.float64) for column in columns)
        spectrum += np.histogram(total, _SPECTRUM_BINS, (edges[0], edges[-1]))[0]
        plane += np.histogram2d(eta_y, eta_x, _ETA_BINS, (_ETA_RANGE, _ETA_RANGE))[0]

    unit = result["total"].attrs.get("units", "")
    top_right.set(label="total", title="Spectrum of complete clusters", ylabel="Clusters")
    top_right.set_xlabel(f"Total ({unit})" if unit else "Total")
    _draw_spectrum(top_right, spectrum, edges, "No complete clusters")
    _draw_eta(bottom_left, plane)
    _draw_check(bottom_right, result)
    return figure


def _figure(result: xr.Dataset, subject: str, height: float) -> Figure:
    figure = Figure((10.5, height), layout=ConstrainedLayoutEngine(w_pad=0.12))
    stack = describe_stack(frames_used(result), result.sizes["row"], result.sizes["col"])
    figure.suptitle(f"{subject}: {stack}")
    return figure


def _places(result: xr.Dataset, frames: Sequence[int] | None) -> list[int]:
    """Where the sums that hold these frames of the input are."""
    if frames is None or not len(frames):
        return [int(np.argmin(values_of(result["status"])))]
    firsts, lengths = values_of(result["frame"]), values_of(result["n_summed"])
    places = []
    for frame in frames:
        holding = np.flatnonzero((firsts <= frame) & (frame < firsts + lengths))
        if not len(holding):
            raise InputError(
                f"Frame {frame} is not in this result; give one from {firsts[0]} to "
                f"{firsts[-1] + lengths[-1] - 1}."
            )
        places.append(int(holding[0]))
    return list(dict.fromkeys(places))


def _draw_values(axes: Axes, values: NDArray[Any], unit: str) -> None:
    axes.set(title="Its valid pixels", xlabel=unit, ylabel="Pixels")
    low, high = np.percentile(values, (0.01, 99.99), method="nearest") if len(values) else (0, 0)
    edges = np.linspace(low, high if high > low else low + 1, _SPECTRUM_BINS // 2 + 1)
    if unit == "photons":
        width = ceil_div(int(high - low) + 1, _SPECTRUM_BINS)
        edges = np.arange(low - 0.5, high + 0.5 + width, width)
        axes.xaxis.set_major_locator(whole_ticks())
    _draw_spectrum(axes, np.histogram(values, edges)[0], edges, "No valid samples")


def _draw_spectrum(axes: Axes, counts: NDArray[Any], edges: NDArray[Any], if_empty: str) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    if not counts.any():
        say(axes, if_empty)
        return
    axes.stairs(counts, edges, color=_BLUE, fill=True)
    axes.set(yscale="log", ylim=(0.7, 2 * counts.max()))


def _spectrum_edges(total: xr.DataArray) -> NDArray[Any]:
    """From zero to beyond the brightest clusters but a few."""
    starts = range(0, len(total), max(_SAMPLED_CLUSTERS, ceil_div(len(total), _SAMPLED_PLACES)))
    sample = np.concatenate([[0], *(values_of(total[at:][:_SAMPLED_CLUSTERS]) for at in starts)])
    low, high = np.percentile(sample[np.isfinite(sample)], (0.1, 99.9))
    return np.linspace(min(low, 0), 1.2 * high if high > 0 else 1, _SPECTRUM_BINS + 1)


def _draw_eta(axes: Axes, plane: NDArray[Any]) -> None:
    low, high = _ETA_RANGE
    axes.set(label="eta", title="Charge sharing", xlabel="eta_x", ylabel="eta_y", aspect="equal")
    axes.set(xlim=(low, high), ylim=(high, low))
    if not plane.any():
        say(axes, "No complete clusters")
        return
    norm = LogNorm(1, max(10, plane.max()))
    image = axes.imshow(plane, cmap="viridis", norm=norm, extent=(low, high, high, low))
    axes.figure.colorbar(image, cax=axes.inset_axes((1.03, 0, 0.04, 1)), label="clusters")


def _draw_check(axes: Axes, result: xr.Dataset) -> None:
    frames, below, status = (values_of(result[name]) for name in ("frame", "below", "status"))
    flagged = np.flatnonzero(status)
    title = f"Pedestal check: {len(status) - len(flagged):,} of {len(status):,} sound"
    axes.set(label="check", title=title, xlabel="Frame", ylabel="Share below the pedestal")
    axes.axhline(0.5, color="0.7", linewidth=1)
    shown = slice(None, None, max(1, ceil_div(len(frames), _MOST_POINTS)))
    marker = "." if len(frames) <= _MOST_MARKERS else ""
    axes.plot(frames[shown], below[shown], color=_BLUE, linewidth=1, marker=marker)
    flagged = flagged[:: max(1, ceil_div(len(flagged), _MOST_POINTS))]
    for code, name, symbol in ((1, "pedestal_off", "."), (2, "no_data", "x")):
        if len(at := flagged[status[flagged] == code]):
            axes.plot(frames[at], np.nan_to_num(below[at]), symbol, color=_RED, label=name)
            axes.legend(frameon=False)
    axes.set_ylim(-0.03, 1.03)
    axes.xaxis.set_major_locator(whole_ticks())
    axes.spines[["top", "right"]].set_visible(False)
