"""The ``label`` command."""

import argparse

import gpuflow
from gpuflow.jobs._arguments import Commands, add_frames, add_job, frames_of, run_job


def add_label(commands: Commands) -> None:
    """Add it."""
    add_job(commands, "label", _label, _add_label)


def _label(arguments: argparse.Namespace) -> None:
    """Number and measure the connected regions of each frame."""
    run_job(gpuflow.label_regions, frames_of(arguments), arguments)


def _add_label(parser: argparse.ArgumentParser) -> None:
    add_frames(parser, "FRAMES")
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="VALUE",
        help="regions are the pixels above this (default: those that are not zero)",
    )
    parser.add_argument("--invert", action="store_true", help="label the other pixels")
    parser.add_argument(
        "--connectivity",
        type=int,
        choices=(4, 8),
        help="8 also joins pixels that touch at a corner (default: 4)",
    )
    parser.add_argument(
        "--by-value",
        action="store_true",
        help="keep touching values or colours apart, as for a label image",
    )
    parser.add_argument(
        "--min-area", type=int, metavar="PIXELS", help="leave out smaller regions (default: 1)"
    )
