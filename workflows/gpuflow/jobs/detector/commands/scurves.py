"""The command that fits threshold scans."""

import argparse

import gpuflow
from gpuflow.jobs._arguments import Commands, add_frames, add_job, frames_of, run_job
from gpuflow.jobs.detector.commands.peaks import status_of_fit


def add_commands(commands: Commands) -> None:
    """Add ``fit-scurves``."""
    add_job(commands, "fit-scurves", _fit_scurves, _add_fit_scurves)


def _fit_scurves(arguments: argparse.Namespace) -> int:
    """Fit an S-curve in each pixel of a threshold scan, for threshold and noise."""
    from gpuflow.jobs.detector.scans import means_by_step

    means = means_by_step(arguments.source)
    run_job(gpuflow.fit_scurves, frames_of(arguments) if means is None else means, arguments)
    return status_of_fit(arguments)


def _add_fit_scurves(parser: argparse.ArgumentParser) -> None:
    add_frames(parser, "SCAN")
    add = parser.add_argument
    add(
        "--values",
        type=float,
        nargs="+",
        metavar="X",
        help="what was scanned, if SCAN does not say: START STEP, or a number for each step",
    )
    add("--repeats", type=int, metavar="N", help="frames in each step of --values (default: 1)")
    add("--window", type=float, nargs=2, metavar=("LO", "HI"), help="fit only these values")
    add(
        "--model",
        choices=("cloud", "linear", "step"),
        help="how shared charge adds to the plateau (default: cloud)",
    )
    add = parser.add_argument_group("bad pixels").add_argument
    add("--dead-below", type=float, metavar="X", help="times the neighbours' counts (default: 0.1)")
    add("--hot-above", type=float, metavar="X", help="times the neighbours' counts (default: 3)")
    add("--noisy-above", type=float, metavar="X", help="times the median noise (default: 2)")
