"""The ``label`` and ``paint`` commands."""

import argparse

from gpuflow.cli.arguments import (
    Commands,
    add_command,
    add_frames,
    add_run_options,
    frames_of,
    run_job,
)


def add_commands(commands: Commands) -> None:
    """Add ``label`` and ``paint``."""
    parser = add_command(commands, "label", _label)
    add_frames(parser, "FRAMES")
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="VALUE",
        help="regions are the pixels above this (default: those that are not zero)",
    )
    parser.add_argument("--invert", action="store_true", help="label the other pixels")
    add_run_options(parser)

    parser = add_command(commands, "paint", _paint)
    add = parser.add_argument
    add(
        "source",
        metavar="LINES",
        help="a folder or glob of numbered drawings, or a folder with one such folder per cut",
    )
    add("out", metavar="OUT", help="the Zarr store to write")
    add(
        "--keys",
        required=True,
        nargs="+",
        action="extend",
        metavar="KEYS",
        help="painted drawings, numbered like their lines: files, a folder or a glob",
    )
    add("--strict", action="store_true", help="leave doubtful regions blank")
    add(
        "--confidence",
        type=float,
        default=0.95,
        metavar="P",
        help="a region is doubtful below this probability (default: 0.95)",
    )
    add(
        "--gap",
        type=int,
        default=2,
        metavar="RADIUS",
        help="close gaps of up to twice this many pixels (default: 2)",
    )
    add(
        "--threshold",
        type=float,
        default=0.0,
        metavar="SHARE",
        help="for soft lines: the ink cover, 0 to 1, that makes a line (default: any ink)",
    )
    add(
        "--extend-lines",
        type=int,
        nargs="?",
        const=150,
        default=0,
        metavar="PIXELS",
        help="continue lines that stop this near the border (150 if no number is given)",
    )
    add_run_options(parser)


def _label(arguments: argparse.Namespace) -> None:
    """Number and measure the connected regions of each frame."""
    from gpuflow.jobs.paint import label_regions

    parameters = {"threshold": arguments.threshold, "invert": arguments.invert}
    run_job(label_regions, frames_of(arguments), arguments, **parameters)


def _paint(arguments: argparse.Namespace) -> None:
    """Fill line drawings in the colours of painted keys."""
    from gpuflow.jobs.paint import paint_frames

    names = ("keys", "strict", "confidence", "gap", "threshold", "extend_lines")
    parameters = {name: getattr(arguments, name) for name in names}
    run_job(paint_frames, arguments.source, arguments, **parameters)
