"""The commands for detector frames."""

import argparse

import gpuflow
from gpuflow.cli.arguments import (
    Commands,
    add_command,
    add_frames,
    add_run_options,
    frames_of,
    run_job,
)


def add_commands(commands: Commands) -> None:
    """Add ``histogram``."""
    parser = add_command(commands, "histogram", _histogram)
    add_frames(parser, "FRAMES")
    parser.add_argument("--bins", type=int, required=True, metavar="N", help="number of bins")
    parser.add_argument(
        "--range",
        type=float,
        nargs=2,
        required=True,
        metavar=("LO", "HI"),
        help="bins cover LO <= value < HI",
    )
    parser.add_argument(
        "--storage-dtype",
        default="uint32",
        metavar="DTYPE",
        help="of the counts: uint8, uint16, uint32 (default), uint64, float32 or float64",
    )
    add_run_options(parser)


def _histogram(arguments: argparse.Namespace) -> None:
    """Histogram each pixel over time."""
    xmin, xmax = arguments.range
    bins = {"n_bins": arguments.bins, "xmin": xmin, "xmax": xmax}
    run_job(
        gpuflow.pixel_histogram,
        frames_of(arguments),
        arguments,
        storage_dtype=arguments.storage_dtype,
        **bins,
    )
