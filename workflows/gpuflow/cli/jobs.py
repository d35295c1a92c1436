"""The commands that run a job."""

import argparse
from collections.abc import Callable
from typing import Any

import gpuflow
from gpuflow.cli.arguments import (
    Commands,
    add_command,
    add_frames,
    add_run_options,
    frames_of,
    run_options_of,
)


def add_commands(commands: Commands) -> None:
    """Add ``ingest`` and ``histogram``."""
    parser = add_command(commands, "ingest", _ingest)
    add_frames(parser, "SRC")
    parser.add_argument(
        "--chunks",
        type=_sizes,
        nargs="+",
        metavar="N",
        help="FRAMES, or FRAMES ROWS COLS, per chunk (default: whole frames, about 16 MB)",
    )
    add_run_options(parser)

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


def _ingest(arguments: argparse.Namespace) -> None:
    """Copy frames into a chunked, checksummed Zarr store."""
    chunks = arguments.chunks and [size for sizes in arguments.chunks for size in sizes]
    _run(gpuflow.ingest, arguments, chunks=chunks)


def _histogram(arguments: argparse.Namespace) -> None:
    """Histogram each pixel over time."""
    xmin, xmax = arguments.range
    bins = {"n_bins": arguments.bins, "xmin": xmin, "xmax": xmax}
    _run(gpuflow.pixel_histogram, arguments, storage_dtype=arguments.storage_dtype, **bins)


def _run(job: Callable[..., object], arguments: argparse.Namespace, **parameters: Any) -> None:
    outcome = job(frames_of(arguments), arguments.out, **parameters, **run_options_of(arguments))
    if arguments.dry_run:
        print(outcome)


def _sizes(text: str) -> list[int]:
    try:
        return [int(size) for size in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None
