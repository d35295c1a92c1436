"""The ``score-poses`` and ``track-pose`` commands."""

import argparse
import sys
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

_NOTHING_TRACKED = 1


def add_commands(commands: Commands) -> None:
    """Add ``score-poses`` and ``track-pose``."""
    add_job(commands, "score-poses", _score_poses, _add_scoring)
    add_job(commands, "track-pose", _track_pose, _add_tracking)


def _score_poses(arguments: argparse.Namespace) -> None:
    """Score candidate poses of a rigged model against depth frames."""
    _run(gpuflow.score_poses, arguments)


def _track_pose(arguments: argparse.Namespace) -> int:
    """Track a rodent, or any rigged model, through an overhead depth video."""
    from gpuflow.io.result import ResultStore

    by_name = {name: dict(getattr(arguments, name) or ()) for name in ("fixed", "steps", "limits")}
    _run(gpuflow.track_pose, arguments, **by_name)
    if arguments.dry_run or (ResultStore(arguments.out).read("status") == 0).any():
        return 0
    print("gpuflow: error: no frame was tracked; 'status' in the result says why.", file=sys.stderr)
    return _NOTHING_TRACKED


def _run(job: Callable[..., object], arguments: argparse.Namespace, **converted: Any) -> None:
    from gpuflow.jobs.pose.cameras import read_camera

    source = frames_of(arguments)
    camera = arguments.camera and read_camera(arguments.camera, (source.shape[1], source.shape[2]))
    run_job(job, source, arguments, [arguments.camera], camera=camera, **converted)


def _add_scene(parser: argparse.ArgumentParser, *, has_defaults: bool) -> None:
    add_frames(parser, "FRAMES")
    view = parser.add_mutually_exclusive_group(required=not has_defaults)
    view.add_argument(
        "--camera",
        metavar="FILE.json",
        help="a pinhole camera: fx, fy, cx, cy, and perhaps world_to_camera, background and near",
    )
    view.add_argument(
        "--pixel-size",
        type=float,
        metavar="MM",
        help="of an overhead camera (default: the source's)",
    )
    add = parser.add_argument
    add(
        "--rig",
        required=not has_defaults,
        metavar="FILE",
        help="the model: .npz, .glb or .gltf; FILE::N for skin N"
        + (" (default: rodent, which is built in)" if has_defaults else ""),
    )
    add(
        "--floor",
        type=number_or_text,
        metavar="MM|FILE",
        help="the floor's distance, for frames that hold distances from the camera; or estimate, "
        "or none if they hold heights (default: estimate it if most pixels exceed 100 mm)",
    )
    add(
        "--unit", type=float, metavar="MM", help="the length of one unit of the frames (default: 1)"
    )
    add("--mask", metavar="FILE", help="an image that is 0 where pixels are to be ignored")
    tau = "10 for a mouse" if has_defaults else "10"
    add(
        "--tau", type=float, metavar="MM", help=f"the most one pixel costs, or inf (default: {tau})"
    )
    add("--cull", action="store_true", help="skip back faces: faster, if the mesh is closed")


def _add_scoring(parser: argparse.ArgumentParser) -> None:
    _add_scene(parser, has_defaults=False)
    add = parser.add_argument
    add(
        "--poses",
        required=True,
        metavar="POSES",
        help="the candidates, (n, 9+3J) for all frames or (frames, n, 9+3J): Zarr, npy or CSV",
    )
    add("--top-k", type=int, metavar="K", help="poses to keep for each frame (default: 10)")
    add("--sigma", type=float, metavar="MM", help="log-likelihood is -cost / sigma (default: 1)")
    add("--table", action="store_true", help="also store every cost")


def _add_tracking(parser: argparse.ArgumentParser) -> None:
    _add_scene(parser, has_defaults=True)
    add = parser.add_argument_group("tracking").add_argument
    add(
        "--frame-rate",
        type=float,
        metavar="HZ",
        help="frames a second (default: from the source's times, or else 30)",
    )
    add("--crops", action="store_true", help="also store 80 x 80 height images, nose right")
    add(
        "--scale",
        type=_numbers,
        metavar="S",
        help="mm per unit of the rig, or SX,SY,SZ (default: fitted)",
    )
    add("--stretch", action="store_true", help="fit a scale for each axis")
    add(
        "--free",
        type=lambda text: text.split(","),
        metavar="NAMES",
        help="what to fit, such as tx,ty,tz,rz,j1.y (default: the root, shape and main bends)",
    )
    for flag, dest, kind, form, meaning in (
        (
            "--fix",
            "fixed",
            _named_number,
            "NAME=VALUE",
            "the value of a parameter that is not free",
        ),
        ("--step", "steps", _named_number, "NAME=STEP", "how far a parameter moves in 1/30 s"),
        ("--limit", "limits", _named_range, "NAME=LO:HI", "a parameter's range (joints: -60:60)"),
    ):
        add(
            flag, dest=dest, type=kind, action="append", metavar=form, help=f"{meaning}; repeatable"
        )
    for flag, meaning in {
        "--population": "poses in each generation of a search (default: 64)",
        "--generations": "generations in a search (default: 32)",
        "--segment": "frames in each of the runs that are tracked side by side (default: 128)",
        "--overlap": "frames by which a segment starts early (default: 8)",
        "--seed": "for the random numbers (default: 0)",
    }.items():
        add(flag, type=int, metavar="N", help=meaning)
    add("--min-height", type=float, metavar="MM", help="above this is the animal (default: 6)")
    add(
        "--max-misfit",
        type=float,
        metavar="SHARE",
        help="above this a frame is lost (default: 0.6)",
    )


def _numbers(text: str, separator: str = ",") -> list[float]:
    try:
        return [float(part) for part in text.split(separator)]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number") from None


def _named(text: str, example: str) -> tuple[str, list[float]]:
    name, _, values = text.rpartition("=")
    if not name or values.count(":") != example.count(":"):
        raise argparse.ArgumentTypeError(f"{text!r} does not have the form of {example}")
    return name, _numbers(values, ":")


def _named_number(text: str) -> tuple[str, float]:
    name, (value,) = _named(text, "rz=5")
    return name, value


def _named_range(text: str) -> tuple[str, list[float]]:
    return _named(text, "j1.y=-30:30")
