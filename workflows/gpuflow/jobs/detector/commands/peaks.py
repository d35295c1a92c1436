"""The command that fits peaks."""

import argparse
import sys

import gpuflow
from gpuflow.jobs._arguments import (
    Commands,
    add_job,
    run_job,
)
from gpuflow.jobs.detector.commands.frames import add_dark_maps

_NOTHING_SUCCEEDED = 1


def add_commands(commands: Commands) -> None:
    """Add ``fit-peaks``."""
    add_job(commands, "fit-peaks", _fit_peaks, _add_fit_peaks)


def _fit_peaks(arguments: argparse.Namespace) -> int:
    """Fit a peak in each pixel's histogram, for gain, noise and bad pixels."""
    run_job(gpuflow.fit_peaks, arguments.source, arguments)
    return status_of_fit(arguments)


def status_of_fit(arguments: argparse.Namespace) -> int:
    """The exit status of a command that fits pixels."""
    return exit_status(arguments, "no pixel was fitted")


def exit_status(arguments: argparse.Namespace, failure: str) -> int:
    """1 unless the stored result has a ``status`` of 0."""
    from gpuflow.io.result import ResultStore

    if arguments.dry_run or (ResultStore(arguments.out).read("status") == 0).any():
        return 0
    print(f"gpuflow: error: {failure}; 'status' in the result says why.", file=sys.stderr)
    return _NOTHING_SUCCEEDED


def _add_fit_peaks(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="HISTOGRAM", help="a result of the histogram command")
    add("out", metavar="OUT", help="the Zarr store to write")
    add(
        "--window",
        type=float,
        nargs=2,
        metavar=("LO", "HI"),
        help="the part of the histogram's axis that holds the photon peak (default: found)",
    )
    add(
        "--model",
        choices=("cloud", "charge-sharing", "gaussian"),
        help="default: cloud, for a photon peak",
    )
    calibration = parser.add_argument_group("gain and noise")
    add = calibration.add_argument
    add(
        "--source",
        "--lines",
        dest="lines",
        metavar="NAME",
        help="of the photons, such as Cu or Fe55",
    )
    add("--energy", type=float, metavar="KEV", help="of a line that --source does not name")
    add_dark_maps(calibration)
    add("--pair-energy", type=float, metavar="KEV", help="default: 0.00362, for silicon")
    add = parser.add_argument_group("bad pixels").add_argument
    add("--dead-below", type=float, metavar="X", help="times the neighbours' hits (default: 0.1)")
    add("--hot-above", type=float, metavar="X", help="times the neighbours' hits (default: 3)")
    add("--noisy-above", type=float, metavar="X", help="times the median noise (default: 2)")
