"""The ``keypoints``, ``align`` and ``warp`` commands."""

import argparse
import re
import sys

import gpuflow
from gpuflow.jobs._arguments import Commands, add_frames, add_job, frames_of, run_job

_MODELS = ("translation", "rigid", "similarity", "affine", "homography")
_NOTHING_ALIGNED = 1


def add_commands(commands: Commands) -> None:
    """Add ``keypoints``, ``align`` and ``warp``."""
    add_job(commands, "keypoints", _keypoints, _add_keypoints)
    add_job(commands, "align", _align, _add_align)
    add_job(commands, "warp", _warp, _add_warp)


def _keypoints(arguments: argparse.Namespace) -> None:
    """Find the SIFT keypoints and descriptors of every frame."""
    run_job(gpuflow.find_keypoints, frames_of(arguments), arguments)


def _align(arguments: argparse.Namespace) -> int:
    """Find how each frame has moved, and write the aligned stack."""
    from gpuflow.io.result import ResultStore
    from gpuflow.jobs.alignment.reporting import is_nothing_aligned

    run_job(gpuflow.align_stack, frames_of(arguments), arguments)
    if arguments.dry_run:
        return 0
    said = ResultStore(arguments.out).require_attributes()
    n_moved = said["summary"]["frames_aligned"] + said["summary"].get("frames_misfit", 0)
    if not is_nothing_aligned(n_moved, said["input"]["shape"][0], said["parameters"]["reference"]):
        return 0
    print("gpuflow: error: no frame was aligned; 'status' in the result says why.", file=sys.stderr)
    return _NOTHING_ALIGNED


def _warp(arguments: argparse.Namespace) -> None:
    """Apply the transforms of an alignment to another stack."""
    run_job(gpuflow.warp_stack, frames_of(arguments), arguments)


def _add_keypoints(parser: argparse.ArgumentParser) -> None:
    add_frames(parser, "FRAMES")
    _add_detector(parser, upsample="on", root_sift="off", most="all")


def _add_align(parser: argparse.ArgumentParser) -> None:
    add_frames(parser, "FRAMES")
    parser.add_argument("--model", choices=_MODELS, help="the kind of motion (default: rigid)")
    parser.add_argument(
        "--reference",
        type=_reference,
        metavar="N|previous|IMAGE",
        help="a frame's number, the frame before, or an image file (default: 0)",
    )
    add = parser.add_argument
    add(
        "--method",
        choices=("auto", "features", "intensity"),
        help="auto, the default, correlates, and tries keypoints where that is not clear",
    )
    add("--max-shift", type=float, metavar="PIXELS", help="to search (default: half the side)")
    add(
        "--max-rotation",
        type=float,
        metavar="DEGREES",
        help="to search (default: 5 by intensity, and any by keypoints)",
    )
    add("--patch", type=int, metavar="PIXELS", help="also undo bends on this scale, such as 64")
    add("--polish", action="store_true", help="with --method features: refine on the intensities")
    parser.add_argument(
        "--no-warp", dest="warp", action="store_false", help="find the transforms only"
    )
    _add_warping(parser, margin="0")
    _add_detector(parser, upsample="for frames under 256 x 256", root_sift="on", most="4000")
    add = parser.add_argument_group("fitting").add_argument
    add("--ratio", type=float, metavar="R", help="of the ratio test (default: 0.8)")
    add("--threshold", type=float, metavar="PIXELS", help="inliers lie within this (default: 3)")
    add("--min-inliers", type=int, metavar="N", help="flag a frame with fewer (default: 6)")
    add("--seed", type=int, metavar="N", help="of RANSAC (default: 0)")


def _add_warp(parser: argparse.ArgumentParser) -> None:
    add_frames(parser, "FRAMES")
    parser.add_argument(
        "--transforms", required=True, help="a result of align, or a CSV file exported from one"
    )
    _add_warping(parser, margin="that of the alignment")


def _add_detector(
    parser: argparse.ArgumentParser, upsample: str, root_sift: str, most: str
) -> None:
    add = parser.add_argument_group("keypoints").add_argument
    switch = argparse.BooleanOptionalAction
    add("--upsample", action=switch, help=f"double frames, for fine detail (default: {upsample})")
    add("--root-sift", action=switch, help=f"descriptors that match better (default: {root_sift})")
    add("--max-keypoints", type=int, metavar="N", help=f"keep the strongest (default: {most})")
    add(
        "--range",
        dest="value_range",
        type=float,
        nargs=2,
        metavar=("LO", "HI"),
        help="black and white (default: percentiles 0.1 and 99.9 of each frame; 0 255 for uint8)",
    )
    add("--contrast-threshold", type=float, metavar="T", help="of faint keypoints (default: 0.04)")
    add("--edge-threshold", type=float, metavar="T", help="of keypoints on edges (default: 10)")
    add("--mask", metavar="FILE", help="an image that is 0 where pixels are to be ignored")


def _add_warping(parser: argparse.ArgumentParser, margin: str) -> None:
    add = parser.add_argument
    add("--fill", type=float, metavar="VALUE", help="for pixels outside their frame (default: 0)")
    add("--margin", type=int, metavar="PIXELS", help=f"to add on every side (default: {margin})")
    add(
        "--interpolation",
        choices=("nearest", "linear", "cubic"),
        help="nearest keeps labels, and cubic fine detail (default: linear)",
    )


def _reference(text: str) -> int | str:
    return int(text) if re.fullmatch(r"[-+]?\d+", text) else text
