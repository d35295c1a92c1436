"""Pose scoring on one core, against Mesa's llvmpipe, and the tracker's speed and accuracy.

The peer runs at the atlas size that suits it best. Its costs must match ours. Compilation is
excluded. The tracked video is simulated.
"""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from _harness import CAN_PIN, Contender, Report, argument_parser, describe_machine, one_core, race
from _pose import (
    CAMERA,
    TAU,
    Llvmpipe,
    Scene,
    add_rig_option,
    costs_agree,
    llvmpipe_context,
    make_scene,
)

from gpukernels.device.threads import default_threads
from gpukernels.pose import score, simulate_video, skin, track

TARGET_SPEED_UP = 30
OURS, PEER = "gpukernels", "llvmpipe"
_ATLAS_SIDES = (2, 4, 8, 16)
_TRIAL_POSES = 512
_SHARED_FRAMES = 128


def our_contender(scene: Scene, threads: int = 1, **options: Any) -> Contender:
    """`score`, pinned if it has one thread."""
    latest = {}

    def run() -> None:
        given = scene.rig, scene.poses, scene.frame, CAMERA
        latest["cost"] = score(*given, tau=TAU, device="cpu", threads=threads, **options).cost

    return Contender(one_core()(run) if threads == 1 else run, answer=lambda: latest["cost"])


def peer_contender(peer: Llvmpipe, cull: bool = False) -> Contender:
    """The peer on one core."""
    return Contender(one_core()(partial(peer.score, cull)), answer=lambda: peer.cost)


def best_side(context: Any, scene: Scene) -> int:
    """The atlas with the quickest run on the first poses."""
    trial = scene._replace(poses=scene.poses[:_TRIAL_POSES])
    peers = {str(side): peer_contender(Llvmpipe(context, trial, side)) for side in _ATLAS_SIDES}
    timings = race(peers, 3, costs_agree)
    return min(_ATLAS_SIDES, key=lambda side: min(timings[str(side)].seconds))


def measure_scoring(report: Report, scene: Scene, peer: Llvmpipe, repeats: int) -> None:
    """Add the tables and the target for scoring."""
    for table, cull in ("two-sided", False), ("back faces culled", True):
        contenders = {
            OURS: our_contender(scene, cull=cull),
            PEER: peer_contender(peer, cull),
            f"{OURS}, all cores": our_contender(scene, default_threads(), cull=cull),
        }
        timings = race(contenders, repeats, costs_agree)
        for name, timing in timings.items():
            report.add_row(
                table,
                contender=name,
                poses_per_s=len(scene.poses) / timing.median,
                time_over_ours=timing.median / timings[OURS].median,
                **timing.figures(),
            )
        if not cull:
            speed_up = timings[PEER].median / timings[OURS].median
            report.at_least(f"two-sided, speed-up over {PEER}", speed_up, TARGET_SPEED_UP)
    many = scene._replace(frame=np.tile(scene.frame, (_SHARED_FRAMES, 1, 1)))
    timing = race({OURS: our_contender(many)}, repeats)[OURS]
    rate = _SHARED_FRAMES * len(scene.poses) / timing.median
    report.add_row(f"shared by {_SHARED_FRAMES} frames", scores_per_s=rate, **timing.figures())


def measure_tracking(report: Report, scene: Scene, n_videos: int, n_frames: int) -> None:
    """Add the table for tracking from a cold start, with the default search."""
    rig, errors, evaluations, seconds = scene.rig, [], [], 0.0
    follow = one_core()(partial(track, camera=CAMERA, scale=scene.scale, device="cpu", threads=1))
    follow(rig, scene.frame[None])
    for seed in range(n_videos):
        frames, poses = simulate_video(rig, CAMERA, n_frames, scale=scene.scale, seed=seed)
        start = time.perf_counter()
        found = follow(rig, frames)
        seconds += time.perf_counter() - start
        apart = skin(rig, found.pose, device="cpu") - skin(rig, poses, device="cpu")
        errors.append(np.linalg.norm(apart, axis=-1).mean(axis=1, dtype=float))
        evaluations.append(found.evaluations)
    report.add_row(
        "tracking; errors are each frame's mean over vertices",
        frames_per_s=n_videos * n_frames / seconds,
        evaluations_per_frame=float(np.mean(evaluations)),
        mean_error_mm=float(np.mean(errors)),
        percentile_95_mm=float(np.quantile(errors, 0.95)),
        worst_mm=float(np.max(errors)),
    )


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, poses=8192, repeats=5, videos=4, frames=90)
    add_rig_option(parser)
    settings = vars(parser.parse_args(argv))
    json_path, rig_file = settings.pop("json"), settings.pop("rig")
    scene, context = make_scene(rig_file, settings["poses"]), llvmpipe_context()
    side = best_side(context, scene)
    report = Report(
        "Pose scoring and tracking on the CPU",
        describe_machine("moderngl") | {"opengl": context.info["GL_VERSION"]},
        {**settings, "rig": repr(scene.rig), "image": "64 x 64", "atlas": side, "pinned": CAN_PIN},
    )
    measure_scoring(report, scene, Llvmpipe(context, scene, side), settings["repeats"])
    measure_tracking(report, scene, settings["videos"], settings["frames"])
    report.publish(json_path)


if __name__ == "__main__":
    main()
