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
