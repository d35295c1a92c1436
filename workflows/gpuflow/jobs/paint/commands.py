"""The ``paint`` command."""

import argparse

import gpuflow
from gpuflow.jobs._arguments import Commands, add_channel, add_job, run_job
from gpuflow.jobs.paint.label_command import add_label


def add_commands(commands: Commands) -> None:
    """Add ``label`` and ``paint``."""
    add_label(commands)
    add_job(commands, "paint", _paint, _add_paint)


def _paint(arguments: argparse.Namespace) -> None:
    """Fill line drawings in the colours of painted keys."""
    run_job(gpuflow.paint_frames, arguments.source, arguments)


def _add_paint(parser: argparse.ArgumentParser) -> None:
    add_channel(parser)
    add = parser.add_argument
    add(
        "source",
        metavar="LINES",
        help="a folder or glob of numbered drawings, or a folder with one such folder per cut",
    )
    add("out", metavar="OUT", help="the Zarr store to write")
    add(
        "--keys",
        nargs="+",
        action="extend",
        metavar="KEYS",
        help="painted drawings, numbered like their lines: files, a folder or a glob",
    )
    add(
        "--corrections",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="tables of drawing, x, y and colour, or numbered pictures with dabs of colour",
    )
    add("--palette", metavar="FILE", help="the colours and their names: CSV, .gpl or a model sheet")
    add("--model-sheet", metavar="PICTURE", help="a painted pose that guides every cut, like a key")
    add("--strict", action="store_true", help="leave doubtful regions blank")
    add(
        "--confidence",
        type=float,
        metavar="P",
        help="a region is doubtful below this probability (default: 0.95)",
    )
    add(
        "--gap",
        type=int,
        metavar="RADIUS",
        help="close gaps of up to twice this many pixels (default: 2)",
    )
    add(
        "--threshold",
        type=float,
        metavar="SHARE",
        help="for soft lines: the ink cover, 0 to 1, that makes a line (default: any seen)",
    )
    add(
        "--extend-lines",
        type=int,
        nargs="?",
        const=150,
        metavar="PIXELS",
        help="continue lines that stop this near the border (150 if no number is given)",
    )
