"""Drainage on one core, beside TopoToolbox and pyflwdir.

Each fills the DEM, routes across its flats, sums areas, orders the channels and labels
the basins, warm and in memory. gpukernels also makes its table of links.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from _harness import (
    Contender,
    Report,
    argument_parser,
    describe_machine,
    one_core,
    race,
)
from _streamlines import add_dem_option, heights
from numpy.typing import NDArray
from scipy import ndimage

from gpukernels.drainage import drain, fill

OURS, TOPO, PYFLWDIR = "gpukernels", "TopoToolbox", "pyflwdir"
CHANNEL_CELLS = 1000
# Routes across flats and along the edge differ between programs.
_MOST_DIFFERENCE_IN_AREA = 0.03
_TILE_SIZE = 512  # the smallest that the job chooses


def ours(dem: NDArray[np.float32], everything: bool = False, **options: Any) -> float:
    """The largest area, in cells."""
    found = drain(dem, sca=everything, distances=everything, device="cpu", **options)
    return float(found.links["link_area"].max(initial=0))


def topo_grid(dem: NDArray[np.float32]) -> Any:
    """TopoToolbox's raster."""
    import topotoolbox

    grid = topotoolbox.GridObject()
    grid.z, grid.cellsize = dem, 1.0
    return grid


def with_topotoolbox(dem: NDArray[np.float32]) -> float:
    """The same."""
    import topotoolbox

    flow = topotoolbox.FlowObject(topo_grid(dem))
    area = flow.flow_accumulation()
    topotoolbox.StreamObject(flow, threshold=CHANNEL_CELLS, units="pixels").streamorder()
    flow.drainagebasins()
    return float(area.z.max())


def with_pyflwdir(dem: NDArray[np.float32]) -> float:
    """The same."""
    import pyflwdir

    flow = pyflwdir.from_dem(dem, nodata=np.nan)
    area = flow.upstream_area()
    flow.stream_order(mask=area >= CHANNEL_CELLS)
    flow.basins()
    return float(area.max())


def contender(work: Callable[[], Any], is_compared: bool = True) -> Contender:
    """One whose answer is what `work` last returned."""
    last = []
    answer = (lambda: last[0]) if is_compared else None
    return Contender(lambda: last.append(work()), answer, last.clear)


def enlarged(dem: NDArray[np.float32], times: float) -> NDArray[np.float32]:
    """The same land with this many times the cells."""
    return np.asarray(ndimage.zoom(dem, times**0.5, order=3, mode="nearest"))


@one_core()
def compare_kernels(report: Report, name: str, dem: NDArray[np.float32], repeats: int) -> float:
    """Returns our seconds. The largest areas are shown, and on rough land must agree."""
    is_rough = "whole" not in name
    ways = {
        OURS: lambda: ours(dem),
        "in tiles": lambda: ours(dem, tile_size=_TILE_SIZE),
        "with sca and distances": lambda: ours(dem, everything=True),
        TOPO: lambda: with_topotoolbox(dem),
        PYFLWDIR: lambda: with_pyflwdir(dem),
    }
    racers = {who: contender(way) for who, way in ways.items()}
    most = _MOST_DIFFERENCE_IN_AREA if is_rough else np.inf
    timings = race(racers, repeats, lambda a, b: abs(a - b) <= most * a)
    fills = {
        "fill alone": contender(lambda: fill(dem, device="cpu")),
        f"{TOPO}, fill alone": contender(lambda: topo_grid(dem).fillsinks().z),
    }
    timings |= race(fills, repeats)
    for who, timing in timings.items():
        largest = racers[who].answer() if who in racers else None
        row = {"dem": name, "million_cells": dem.size / 1e6, "contender": who}
        report.add_row("kernels", **row, **timing.figures(), largest_area=largest)
    seconds = {who: timing.median for who, timing in timings.items()}
    report.at_least(f"{name}: times {TOPO}", seconds[TOPO] / seconds[OURS], 2.5)
    report.at_least(f"{name}: fill", seconds[f"{TOPO}, fill alone"] / seconds["fill alone"], 1)
    report.at_most(f"{name}: tiled over untiled", seconds["in tiles"] / seconds[OURS], 2.5)
    return seconds[OURS]


def main(argv: Sequence[str] | None = None) -> None:
    """Run the comparison."""
    parser = argument_parser(__doc__, side=900, repeats=3)
    add_dem_option(parser)
    options = parser.parse_args(argv)
    dem = heights(options.dem, options.side)
    large = enlarged(dem, 10)
    settings = {"dem": options.dem.name if options.dem else "generated", "repeats": options.repeats}
    report = Report("Drainage on the CPU", describe_machine("topotoolbox", "pyflwdir"), settings)
    usual = compare_kernels(report, "as given", dem, options.repeats)
    compare_kernels(report, "in whole metres", np.rint(dem), options.repeats)
    tenfold = compare_kernels(report, "ten times the cells", large, options.repeats)
    report.at_most("time for ten times the cells", tenfold / usual, 13)
    report.publish(options.json)


if __name__ == "__main__":
    main()
