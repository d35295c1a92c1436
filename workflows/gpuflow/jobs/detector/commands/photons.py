"""The commands that apply a calibration."""

import argparse

import gpuflow
from gpuflow.jobs._arguments import Commands, add_frames, add_job
from gpuflow.jobs.detector.commands.frames import add_corrections, run_with_maps
from gpuflow.jobs.detector.commands.peaks import exit_status

_FAILURE = "no frame is sound"


def add_commands(commands: Commands) -> None:
    """Add ``calibrate`` and ``clusters``."""
    add_job(commands, "calibrate", _calibrate, _add_calibrate)
    add_job(commands, "clusters", _clusters, _add_clusters)


def _calibrate(arguments: argparse.Namespace) -> int:
    """Convert frames to keV or to photon counts, and sum them."""
    run_with_maps(gpuflow.calibrate_frames, arguments)
    return exit_status(arguments, _FAILURE)


def _clusters(arguments: argparse.Namespace) -> int:
    """Find single photons, each with its charge and its place within the pixel."""
    run_with_maps(gpuflow.find_clusters, arguments)
    return exit_status(arguments, _FAILURE)


def _add_calibrate(parser: argparse.ArgumentParser) -> None:
    add_frames(parser, "FRAMES")
    add = parser.add_argument
    add("--photon-energy", type=float, metavar="KEV", help="store counts of such photons")
    add("--sum", type=int, metavar="N", help="add up every N frames (default: 1)")
    add_corrections(parser, drift_gate=("--drift-sigma",), default_gate=2)


def _add_clusters(parser: argparse.ArgumentParser) -> None:
    add_frames(parser, "FRAMES")
    add = parser.add_argument
    add("--size", type=int, choices=(3, 5, 7, 9), help="pixels along a window's side (default: 3)")
    add("--n-sigma", type=float, metavar="X", help="the threshold, in times the noise (default: 5)")
    add_corrections(parser, drift_gate=("--drift-sigma",), default_gate=2)
