"""Pose scoring and tracking on a GPU.

The clock stops once the GPU is idle. Compilation and tuning are excluded. A sample of the costs
must equal the CPU's. The tracked video is simulated.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from _harness import (
    Contender,
    Report,
    argument_parser,
    describe_machine,
    gpu_or_exit,
    race,
)
from _pose import CAMERA, TAU, Scene, add_rig_option, costs_agree, make_scene

from gpukernels.device.arrays import Array, load_cupy, to_host
from gpukernels.pose import TrackSettings, score, simulate_video, skin, track

TARGET_POSES_PER_SECOND = 20e6
TARGET_FRAMES_PER_SECOND = 9000
ON_DEVICE = "poses on the GPU"
# The tuner tries four launch shapes twice each, for every size of launch.
_TUNING_RUNS = 9
_SHARED_FRAMES = 128
_CHECKED_POSES = 2000


def measure_scoring(report: Report, scene: Scene, repeats: int, check: bool) -> None:
    """Add the table and the target for scoring."""
    cupy = load_cupy()
    poses, frame = cupy.asarray(scene.poses), cupy.asarray(scene.frame)
    frames = cupy.asarray(np.tile(scene.frame, (_SHARED_FRAMES, 1, 1)))
    costs: dict[str, Array] = {}

    def scoring(name: str, given: Array, observed: Array, cull: bool = False) -> Callable[[], None]:
        def run() -> None:
            options = {"tau": TAU, "cull": cull, "device": "gpu"}
            costs[name] = score(scene.rig, given, observed, CAMERA, **options).cost
            cupy.cuda.get_current_stream().synchronize()

        return run

    cases = {
        ON_DEVICE: (poses, frame),
        "poses on the host": (scene.poses, scene.frame),
        "back faces culled": (poses, frame, True),
        f"shared by {_SHARED_FRAMES} frames": (poses[: 1 + len(poses) // 16], frames),
    }
    warm_ups = 0 if check else _TUNING_RUNS
    contenders = {n: Contender(scoring(n, *case), warm_ups=warm_ups) for n, case in cases.items()}
    timings = race(contenders, repeats)
    for name, timing in timings.items():
        found = to_host(costs[name][..., :_CHECKED_POSES])
        sample, cull = scene.poses[: found.shape[-1]], len(cases[name]) > 2
        expected = score(scene.rig, sample, scene.frame, CAMERA, tau=TAU, cull=cull, device="cpu")
        if not costs_agree(expected.cost, found):
            raise SystemExit(f"No figures: with {name}, the GPU's costs are not the CPU's.")
        row = {"case": name, "same_bits_as_cpu": bool((found == expected.cost).all())}
        if not check:
            row |= {"scores_per_s": costs[name].size / timing.median, **timing.figures()}
        report.add_row("scoring", **row)
    if not check:
        rate = len(poses) / timings[ON_DEVICE].median
        report.at_least("poses a second, two-sided (for an H100)", rate, TARGET_POSES_PER_SECOND)


def measure_tracking(report: Report, scene: Scene, n_frames: int, check: bool) -> None:
    """Add the table for tracking from a cold start."""
    rig, scale = scene.rig, scene.scale
    settings = TrackSettings(population=4, generations=1, max_misfit=2) if check else None
    frames, poses = simulate_video(rig, CAMERA, n_frames, scale=scale)
    follow = partial(track, rig, camera=CAMERA, scale=scale, settings=settings, device="gpu")
    if not check:
        follow(frames[:2])
    start = time.perf_counter()
    found = follow(frames)
    seconds = time.perf_counter() - start
    apart = skin(rig, found.pose, device="cpu") - skin(rig, poses, device="cpu")
    row = {"mean_error_mm": float(np.linalg.norm(apart, axis=-1).mean(dtype=float))}
    report.add_row("tracking", **row, **({} if check else {"frames_per_s": n_frames / seconds}))
    if not check:
        name = "frames tracked a second (for an H100)"
        report.at_least(name, n_frames / seconds, TARGET_FRAMES_PER_SECOND)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, poses=2_000_000, frames=16_384, repeats=5)
    add_rig_option(parser)
    parser.add_argument("--check", action="store_true", help="compare a few costs; give no rates")
    options = parser.parse_args(argv)
    gpu = gpu_or_exit(parser, options.check)

    sizes = (2, 1, 1) if options.check else (options.poses, options.frames, options.repeats)
    n_poses, n_frames, repeats = sizes
    scene = make_scene(options.rig, n_poses)
    report = Report(
        "Pose scoring and tracking on the GPU" + (": a check, with no rates" * options.check),
        {"gpu": gpu.name, "gpu_free_gb": gpu.free_memory / 1e9, **describe_machine()},
        {"rig": repr(scene.rig), "image": "64 x 64", "poses": n_poses, "frames": n_frames},
    )
    measure_scoring(report, scene, repeats, options.check)
    measure_tracking(report, scene, n_frames, options.check)
    report.publish(options.json)


if __name__ == "__main__":
    main()
