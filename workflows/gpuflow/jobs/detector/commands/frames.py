"""The commands that read a detector's frames."""

import argparse
from collections.abc import Callable
from typing import Any

import gpuflow
from gpuflow.jobs._arguments import (
    Commands,
    add_frames,
    add_job,
    frames_of,
    number_or_text,
    run_job,
)

_MAP_HELP = "or a number, or a file that holds a map"


def add_commands(commands: Commands) -> None:
    """Add ``pedestal`` and ``histogram``."""
    add_job(commands, "pedestal", _pedestal, _add_pedestal)
    add_job(commands, "histogram", _histogram, _add_histogram)


def _pedestal(arguments: argparse.Namespace) -> None:
    """Measure each pixel's pedestal and noise from a dark run."""
    run_job(gpuflow.measure_pedestal, frames_of(arguments), arguments, **_selection(arguments))


def _histogram(arguments: argparse.Namespace) -> None:
    """Histogram each pixel over time, less a pedestal and over a gain if given."""
    arguments.xmin, arguments.xmax = arguments.range
    run_with_maps(gpuflow.pixel_histogram, arguments)


def run_with_maps(job: Callable[..., object], arguments: argparse.Namespace) -> None:
    """Run a job whose command has the options of `add_corrections`."""
    if arguments.gain and len(arguments.gain) == 1:
        arguments.gain = arguments.gain[0]
    run_job(job, frames_of(arguments), arguments, **_selection(arguments))


def _selection(arguments: argparse.Namespace) -> dict[str, Any]:
    chosen = {"roi": arguments.roi and (arguments.roi[:2], arguments.roi[2:])}
    if arguments.invalid_value == "none":
        chosen["invalid_value"] = None
    if arguments.by == "none":
        chosen["by"] = None
    return chosen


def _add_pedestal(parser: argparse.ArgumentParser) -> None:
    add_frames(parser, "DARKS")
    parser.add_argument(
        "--by",
        metavar="KEY",
        help="maps for each storage_cell or scan_step, for every N-th frame, or 'none' "
        "(default: by storage cell, if there are several)",
    )
    _add_selection(parser)


def _add_histogram(parser: argparse.ArgumentParser) -> None:
    add_frames(parser, "FRAMES")
    add = parser.add_argument
    add("--bins", dest="n_bins", type=int, required=True, metavar="N", help="number of bins")
    add(
        "--range",
        type=float,
        nargs=2,
        required=True,
        metavar=("LO", "HI"),
        help="bins cover LO <= value < HI, after any corrections",
    )
    add(
        "--storage-dtype",
        metavar="DTYPE",
        help="of the counts: uint8, uint16, uint32 (default), uint64, float32 or float64",
    )
    add_corrections(parser, drift_gate=("--n-sigma", "--drift-sigma"), default_gate=1)


def add_corrections(
    parser: argparse.ArgumentParser, *, drift_gate: tuple[str, ...], default_gate: int
) -> None:
    """Add the options for samples and maps. `drift_gate` names that for the width of the gate."""
    _add_selection(parser)
    corrections = parser.add_argument_group("corrections")
    add_dark_maps(corrections)
    add = corrections.add_argument
    add(
        "--gain",
        type=number_or_text,
        action="append",
        metavar="MAP",
        help=f"in ADU/keV: a result of fit-peaks, a JUNGFRAU .bin file (repeat the option for "
        f"each module), {_MAP_HELP}",
    )
    add("--gain-reference", metavar="MAP", help="a flat field to multiply by, as from a microscope")
    add(
        "--hg0",
        action=argparse.BooleanOptionalAction,
        help="take stage 0 from the maps' fourth planes (default: as the input says)",
    )
    add(
        "--by",
        metavar="KEY",
        help="the key of maps that do not name theirs; 'none' lets storage cells share a pedestal",
    )
    add("--mask", metavar="MAP", help="a result of fit-peaks, or a map that is 0 at good pixels")
    add("--track-drift", action="store_true", help="let the pedestal follow the dark samples")
    add(
        *drift_gate,
        type=float,
        metavar="X",
        help=f"dark means within X times the noise (default: {default_gate})",
    )
    add("--n-darks", type=int, metavar="N", help="frames to remember (default: the dark run's)")


def _add_selection(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("samples").add_argument
    add("--frames", type=int, nargs=2, metavar=("START", "STOP"), help="STOP is excluded")
    add(
        "--roi",
        type=int,
        nargs=4,
        metavar=("ROW", "ROW_STOP", "COL", "COL_STOP"),
        help="a region of interest; the stops are excluded",
    )
    add(
        "--invalid-value",
        type=_invalid_value,
        metavar="VALUE",
        help="a raw value that is not data, 'max' or 'none' (default: the input's mark for losses)",
    )
    add(
        "--gain-stages",
        action=argparse.BooleanOptionalAction,
        help="samples hold their gain stage (default: as the input's detector or its data says)",
    )
    add(
        "--gain-stages-of",
        dest="gain_stages",
        choices=("jungfrau", "gotthard2"),
        help="the same, for an input that does not name its detector",
    )


def add_dark_maps(group: "argparse._ArgumentGroup") -> None:
    """Add ``--pedestal`` and ``--noise``."""
    add = group.add_argument
    add("--pedestal", type=number_or_text, metavar="MAP", help=f"a result of pedestal, {_MAP_HELP}")
    add(
        "--noise",
        type=number_or_text,
        metavar="MAP",
        help="of the dark frames, if --pedestal is a plain map",
    )


def _invalid_value(text: str) -> Any:
    if text in ("auto", "max", "none"):
        return text
    try:
        return int(text, 16) if text.lower().startswith("0x") else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, 'max' or 'none'") from None
