"""The command that fits peaks."""

import argparse

import gpuflow
from gpuflow.jobs._arguments import (
    Commands,
    add_job,
    run_job,
)
from gpuflow.jobs.detector.commands.frames import add_dark_maps


def add_commands(commands: Commands) -> None:
    """Add ``fit-peaks``."""
    add_job(commands, "fit-peaks", _fit_peaks, _add_fit_peaks)


def _fit_peaks(arguments: argparse.Namespace) -> None:
    """Fit a peak in each pixel's histogram, for gain, noise and bad pixels."""
    run_job(gpuflow.fit_peaks, arguments.source, arguments)


def _add_fit_peaks(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="HISTOGRAM", help="a result of the histogram command")
    add("out", metavar="OUT", help="the Zarr store to write")
    add(
        "--window",
        type=float,
        nargs=2,
        required=True,
        metavar=("LO", "HI"),
        help="the part of the histogram's axis that holds the peak, without the noise peak",
    )
    add("--model", choices=("charge-sharing", "gaussian"), help="default: charge-sharing")
    calibration = parser.add_argument_group("gain and noise")
    add = calibration.add_argument
    add("--energy", type=float, metavar="KEV", help="of the line, such as 8.048 for Cu K-alpha")
    add_dark_maps(calibration)
    add("--pair-energy", type=float, metavar="KEV", help="default: 0.00362, for silicon")
    add = parser.add_argument_group("bad pixels").add_argument
    add("--dead-below", type=float, metavar="X", help="times the neighbours' hits (default: 0.1)")
    add("--hot-above", type=float, metavar="X", help="times the neighbours' hits (default: 3)")
    add("--noisy-above", type=float, metavar="X", help="times the median noise (default: 2)")
