"""The picture of per-pixel histograms: two maps and a few pixels' spectra."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import compute
from dask.system import CPU_COUNT
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from numpy.typing import NDArray

from gpuflow.jobs.detector.plots._region import Region, frames_used
from gpuflow.plotting.maps import (
    Pixel,
    add_colour_bar,
    describe_stack,
    map_aspect,
    pixel_colours,
    robust_limits,
    say,
    whole_ticks,
)
from gpukernels._arithmetic import ceil_div

_OUTSIDE = ("underflow", "overflow", "invalid")
_MAX_THREADS = 8  # each holds a chunk of the counts
_LOG_ABOVE_RATIO = 100
_LEGEND_ROWS = 10


class _Summary(NamedTuple):
    """Per pixel, the samples in the bins and their mean; and each lost kind's total."""

    in_bins: NDArray[np.float64]
    mean: NDArray[np.float64]
    lost: dict[str, float]


def plot_histogram(result: xr.Dataset, pixels: Sequence[tuple[int, int]] | None = None) -> Figure:
    """Draw each pixel's number of samples in the bins, its mean value, and some pixels' spectra.

    The counts are read once, a few chunks at a time, so they may be larger than memory. Only the
    chunks that hold the spectra are read again.

    Parameters
    ----------
    result
        A result of `gpuflow.pixel_histogram`.
    pixels
        ``(row, col)`` of the pixels whose spectra are drawn. By default, those with the lowest,
        the median and the highest mean. Means are taken from the bin centres; a pixel with no
        sample in the bins has none.

    Returns
    -------
    Figure
        With axes labelled ``"counts"``, ``"mean"`` and ``"spectra"``.

    Raises
    ------
    InputError
        If a pixel is outside the frame.
    """
    region = Region(result)
    asked = None if pixels is None else region.indices(pixels)
    counts = result["counts"].transpose("row", "col", "bin").data
    if not isinstance(counts, da.Array):
        counts = da.from_array(counts, chunks=("auto", -1, -1), name=False)
    summary = _summarise(result, counts)
    chosen = _telling_pixels(summary.mean) if asked is None else dict.fromkeys(asked, "")
    # Copied, or each spectrum would be a view that keeps its whole chunk in memory.
    lazy_spectra = (counts[row, col].map_blocks(np.copy) for row, col in chosen)
    edges, *spectra = _compute(result["bin_edges"].data, *lazy_spectra)

    n_frames = frames_used(result)
    figure, panels = _layout(*summary.mean.shape)
    figure.suptitle(_title(n_frames, summary))
    _draw_maps(panels, region, summary, list(chosen))
    labels = [f"{region.pixel(index)} {role}".strip() for index, role in chosen.items()]
    _draw_spectra(panels["spectra"], edges, spectra, labels)
    if not any(spectrum.any() for spectrum in spectra):
        if summary.in_bins.any():
            say(panels["spectra"], "No samples in these pixels" if chosen else "No pixels chosen")
        else:
            say(panels["spectra"], "No samples in the bins" if n_frames else "No frames")
    return figure


def _compute(*arrays: Any) -> tuple[Any, ...]:
    """On threads even if there is a cluster, whose workers may be busy."""
    return tuple(compute(*arrays, scheduler="threads", num_workers=min(CPU_COUNT, _MAX_THREADS)))


def _summarise(result: xr.Dataset, counts: da.Array) -> _Summary:
    centres = result["bin"].to_numpy().astype(np.float64)

    def moments(block: NDArray[Any], block_id: tuple[int, ...]) -> NDArray[np.float64]:
        first = sum(counts.chunks[2][: block_id[2]])
        # einsum widens as it goes, where a product would copy the block as float64.
        weighted = np.einsum("rcb,b->rc", block, centres[first : first + block.shape[2]])
        return np.stack([block.sum(axis=2, dtype=np.float64), weighted], axis=-1)[:, :, None]

    parts = counts.map_blocks(
        moments,
        new_axis=3,
        chunks=(*counts.chunks[:2], (1,) * counts.numblocks[2], (2,)),
        meta=np.empty((0, 0, 0, 0)),
    )
    kinds = (*_OUTSIDE, "saturated")
    sums, *lost = _compute(parts.sum(axis=2), *(result[kind].data.sum() for kind in kinds))
    in_bins, weighted = sums[..., 0], sums[..., 1]
    mean = np.divide(weighted, in_bins, out=np.full_like(in_bins, np.nan), where=in_bins > 0)
    return _Summary(in_bins, mean, dict(zip(kinds, map(float, lost), strict=True)))


def _telling_pixels(mean: NDArray[np.float64]) -> dict[Pixel, str]:
    ranked = np.argsort(mean, axis=None, kind="stable")[: np.count_nonzero(~np.isnan(mean))]
    if not len(ranked):
        return {}
    ranks = {"typical": (len(ranked) - 1) // 2, "lowest mean": 0, "highest mean": -1}
    by_mean: dict[float, tuple[Pixel, str]] = {}
    for role, rank in ranks.items():
        pixel = divmod(int(ranked[rank]), mean.shape[1])
        by_mean.setdefault(mean[pixel], (pixel, role))  # an extreme equal to the median is none
    return dict(by_mean.values())


def _title(n_frames: int, summary: _Summary) -> str:
    title = describe_stack(n_frames, *summary.mean.shape)
    if not n_frames:
        return title
    samples, lost = n_frames * summary.mean.size, summary.lost
    if outside := sum(lost[kind] for kind in _OUTSIDE):
        kinds = ", ".join(
            f"{kind} {_share(lost[kind], samples)}" for kind in _OUTSIDE if lost[kind]
        )
        title += f"\n{_share(outside, samples)} of samples outside the bins ({kinds})"
    else:
        title += "\nNo samples outside the bins"
    if lost["saturated"]:
        title += f"\n{_share(lost['saturated'], samples)} of samples lost to saturated bins"
    return title


def _share(part: float, whole: float) -> str:
    """A percentage that is never rounded to none or all."""
    percent = 100 * part / whole
    if percent < 0.001:
        return "<0.001%"
    return ">99.9%" if 99.9 < percent < 100 else f"{percent:.3g}%"


def _layout(rows: int, cols: int) -> tuple[Figure, dict[str, Axes]]:
    heights = (3.7 * min(1.0, map_aspect(rows, cols)) + 1.0, 3.3)
    figure = Figure(
        (10.5, sum(heights) + 0.7), layout=ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.12)
    )
    grid = figure.add_gridspec(2, 1, height_ratios=heights)
    above, below = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    return figure, {
        "counts": above.add_subplot(1, 2, 1, label="counts"),
        "mean": above.add_subplot(1, 2, 2, label="mean"),
        "spectra": below.add_subplot(label="spectra"),
    }


def _draw_maps(
    panels: dict[str, Axes], region: Region, summary: _Summary, pixels: Sequence[Pixel]
) -> None:
    in_bins, mean = summary.in_bins, summary.mean
    # A flat map is scaled from zero, so that it reads as full rather than as middling.
    is_flat = in_bins.min() == in_bins.max()
    limits = (0.0, max(1.0, in_bins.max())) if is_flat else robust_limits(in_bins)
    image = region.draw(panels["counts"], in_bins, "Samples in the bins", limits, pixels)
    add_colour_bar(panels["counts"], image, in_bins, "Samples")
    if is_flat:
        panels["counts"].set_title(f"Samples in the bins: {in_bins.max():,.0f} in every pixel")

    image = region.draw(panels["mean"], mean, "Mean value", robust_limits(mean), pixels)
    if in_bins.any():
        add_colour_bar(panels["mean"], image, mean, "Value")
        if not in_bins.all():
            panels["mean"].set_title("Mean value (tinted: no samples)")
    else:
        say(panels["mean"], "No samples")


def _draw_spectra(
    axes: Axes, edges: NDArray[np.float64], spectra: Sequence[NDArray[Any]], labels: Sequence[str]
) -> None:
    heights = np.array(spectra, np.float64).reshape(len(spectra), len(edges) - 1)
    for spectrum, label, colour in zip(heights, labels, pixel_colours(len(labels)), strict=True):
        # The faint fill shows a spectrum whose outline another one hides.
        steps = axes.stairs(spectrum, edges, label=label, fill=True, facecolor=(colour, 0.12))
        steps.set(edgecolor=colour, linewidth=1.3)
    axes.set(title="Spectra", xlabel="Value", ylabel="Samples per bin")
    axes.spines[["top", "right"]].set_visible(False)
    axes.ticklabel_format(useOffset=False)
    if labels:
        axes.legend(
            title="Pixel (row, column)",
            alignment="left",
            loc="upper left",
            bbox_to_anchor=(1.0, 1.0),
            ncols=ceil_div(len(labels), _LEGEND_ROWS),
            frameon=False,
        )

    occupied = np.flatnonzero(heights.any(axis=0))
    first, last = occupied[[0, -1]] if len(occupied) else (0, len(edges) - 2)
    margin = 0.04 * (edges[last + 1] - edges[first])
    axes.set_xlim(edges[first] - margin, edges[last + 1] + margin)

    filled = heights[heights > 0]
    if len(filled) and filled.max() >= _LOG_ABOVE_RATIO * filled.min():
        axes.set_yscale("log")
        axes.set_ylim(filled.min() / 2, filled.max() * 2)
    else:
        axes.set_ylim(0, 1.08 * filled.max(initial=1))
        axes.yaxis.set_major_locator(whole_ticks())
