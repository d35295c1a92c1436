"""The ``drainage``, ``streamlines`` and ``hillslopes`` commands."""

import argparse

import gpuflow
from gpuflow.jobs._arguments import Commands, add_channel, add_job, number_or_text, run_job


def add_commands(commands: Commands) -> None:
    """Add the three."""
    add_job(commands, "drainage", _drainage, _add_drainage)
    add_job(commands, "streamlines", _streamlines, _add_streamlines)
    add_job(commands, "hillslopes", _hillslopes, _add_hillslopes)


def _drainage(arguments: argparse.Namespace) -> None:
    """Find a DEM's catchment areas, channel network and basins."""
    run_job(gpuflow.measure_drainage, arguments.source, arguments)


def _streamlines(arguments: argparse.Namespace) -> None:
    """Trace flow lines down and up a DEM, and map their density and length."""
    run_job(gpuflow.trace_streamlines, arguments.source, arguments)


def _hillslopes(arguments: argparse.Namespace) -> None:
    """Map a DEM's channels, and measure hillslope length from divide to channel."""
    run_job(gpuflow.measure_hillslopes, arguments.source, arguments)


def _add_drainage(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--channel-area",
        type=float,
        metavar="M2",
        help="the catchment area from which a cell is channel (default: that of 1,000 cells)",
    )
    add("--outlets", metavar="FILE", help="points with a basin each: CSV of x and y, or GeoJSON")
    add("--snap", type=int, metavar="CELLS", help="how far an outlet may move (default: 5)")
    add("--breach", type=float, metavar="METRES", help="cut through dams up to this long")
    _add_dem(parser)
    add("--tile-size", type=int, metavar="CELLS", help="the side of the part that a worker holds")


def _add_dem(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="DEM", help="a raster that GDAL reads, a folder of tiles, Zarr or npy")
    add_channel(parser)
    add("out", metavar="OUT", help="the Zarr store to write")
    add("--mask", metavar="RASTER", help="a raster that is 0 where cells are outside")
    add(
        "--max-void",
        type=int,
        metavar="CELLS",
        help="water crosses inner nodata up to this size (default: 10000)",
    )
    add(
        "--sea-level",
        type=number_or_text,
        metavar="HEIGHT",
        help="a level at this height that touches the border is outside, or 'none' (default: 0)",
    )
    add = parser.add_argument_group("in place of what the DEM says").add_argument
    add("--pixel-size", type=float, nargs="+", metavar="SIZE", help="DX, or DX DY, in map units")
    add("--crs", help="such as EPSG:32610")
    add("--nodata", type=float, metavar="VALUE", help="the value of cells that have no data")


def _add_streamlines(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--direction", choices=("down", "up", "both"), help="default: both")
    add("--seeds", metavar="FILE", help="map x and y in CSV, npy or Zarr (default: every cell)")
    add("--n-seeds", type=int, metavar="N", help="trace only N of the seeds, chosen at random")
    add(
        "--n-paths",
        type=_count_or_all,
        metavar="N",
        help="lines to keep in full, or 'all' (default: 1000)",
    )
    add("--stop-mask", metavar="RASTER", help="lines end as they enter its non-zero cells")
    _add_shared(parser)


def _add_hillslopes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threshold",
        type=float,
        required=True,
        metavar="SCA",
        help="the specific catchment area, a length, from which a cell is channel",
    )
    parser.add_argument(
        "--ridge-threshold",
        type=float,
        metavar="SCA",
        help="the same for upslope lines and ridges (default: the threshold)",
    )
    _add_shared(parser)


def _add_shared(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--fill",
        action=argparse.BooleanOptionalAction,
        help="fill depressions first (default: yes)",
    )
    add("--step", type=float, metavar="PIXELS", help="from 0.001 to 0.5 (default: 0.5)")
    add(
        "--max-length",
        type=float,
        metavar="LENGTH",
        help="of a line, in the result's units",
    )
    add("--density", type=int, metavar="K", help="K x K seeds per cell (default: 1)")
    add("--jitter", type=float, metavar="J", help="noise in direction (default: 0)")
    add("--rng-seed", type=int, metavar="N", help="for all that is random (default: 1)")
    _add_dem(parser)
    add = parser.add_argument_group("dividing the work, which changes no result").add_argument
    add("--seed-chunk", type=int, metavar="N", help="seeds per work unit")
    add("--tile-size", type=int, metavar="CELLS", help="the side of the part that a worker holds")


def _count_or_all(text: str) -> int | str:
    if text != "all" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"give a whole number or 'all', not {text!r}")
    return text if text == "all" else int(text)
