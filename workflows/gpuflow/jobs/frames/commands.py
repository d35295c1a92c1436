"""The ``ingest`` command."""

import argparse

import gpuflow
from gpuflow.jobs._arguments import Commands, add_frames, add_job, frames_of, run_job


def add_commands(commands: Commands) -> None:
    """Add ``ingest``."""
    add_job(commands, "ingest", _ingest, _add_ingest)


def _ingest(arguments: argparse.Namespace) -> None:
    """Copy frames into a chunked, checksummed Zarr store."""
    chunks = arguments.chunks and [size for sizes in arguments.chunks for size in sizes]
    run_job(gpuflow.ingest, frames_of(arguments), arguments, chunks=chunks)


def _add_ingest(parser: argparse.ArgumentParser) -> None:
    add_frames(parser, "SRC")
    parser.add_argument(
        "--chunks",
        type=_sizes,
        nargs="+",
        metavar="N",
        help="FRAMES, or FRAMES ROWS COLS, per chunk (default: whole frames, about 16 MB)",
    )


def _sizes(text: str) -> list[int]:
    try:
        return [int(size) for size in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None
