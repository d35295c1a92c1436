"""SIFT on a GPU, without upsampling, against the same plan on one CPU core.

A call returns once its keypoints are counted, so the clock covers all the GPU's work and the
host's launches. Compilation is excluded.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from _harness import (
    Contender,
    Report,
    argument_parser,
    describe_machine,
    gpu_or_exit,
    race,
)
from _sift import dead_leaves, mostly_found, places

from gpukernels.device import Backend
from gpukernels.device.arrays import HostArray, load_cupy, to_host
from gpukernels.device.transfers import to_device
from gpukernels.sift import Aligner, Registration, SiftPlan, match

TARGET_MS_AT_1080P = 1.0
CPU, RESIDENT, BATCH = "one CPU core", "one frame, on the GPU", "a batch, on the GPU"


def waited_for(work: Callable[[], Any], answer: Callable[[Any], Any]) -> Contender:
    """A contender whose clock stops once the GPU is idle."""
    last: dict[str, Any] = {}

    def run() -> None:
        last["result"] = work()
        load_cupy().cuda.Device().synchronize()

    return Contender(run, lambda: answer(last["result"]))


def detectors(image: HostArray, batch: int) -> dict[str, tuple[int, Contender]]:
    """Each way of calling, with the frames that a call takes."""
    cupy, layout = load_cupy(), (image.shape, image.dtype)
    cpu = SiftPlan(*layout, upsample=False, device="cpu", threads=1)
    gpu = SiftPlan(*layout, upsample=False, device="gpu", batch_size=batch)
    frames = np.stack([image] * batch)
    resident = cupy.asarray(frames)
    calls = {
        CPU: (1, lambda: [cpu.keypoints(image)]),
        RESIDENT: (1, lambda: [gpu.keypoints(resident[0])]),
        "one frame, host to host": (1, lambda: [gpu.keypoints(image)]),
        BATCH: (batch, lambda: gpu.keypoints_batch(resident)),
        "a batch, host to host": (batch, lambda: gpu.keypoints_batch(frames)),
    }

    def answer(found: list[Any]) -> HostArray:
        return places({axis: to_host(found[-1][axis]) for axis in "xy"})

    return {name: (count, waited_for(call, answer)) for name, (count, call) in calls.items()}


def measure(image: HostArray, batch: int, repeats: int) -> dict[str, float]:
    """Milliseconds a frame for each way of calling, once their keypoints have been compared."""
    ways = detectors(image, batch)
    timings = race(
        {name: contender for name, (_, contender) in ways.items()}, repeats, mostly_found
    )
    return {name: 1000 * timings[name].median / count for name, (count, _) in ways.items()}


def add_details(report: Report, image: HostArray, repeats: int) -> None:
    """The time of each stage, and of matching."""
    plan = SiftPlan(image.shape, image.dtype, upsample=False, device="gpu", profile=True)
    theirs, ours = (
        plan.keypoints(load_cupy().asarray(each)) for each in (image[::-1, ::-1].copy(), image)
    )
    for stage, seconds in plan.stage_seconds.items():
        report.add_row(f"stages, {image.dtype}", stage=stage, ms=1000 * seconds)
    on_host = ours.get(), theirs.get()
    contenders = {
        CPU: waited_for(
            lambda: match(*on_host, device="cpu", threads=1), lambda found: found.pairs
        ),
        "the GPU": waited_for(lambda: match(ours, theirs), lambda found: found.pairs.get()),
    }
    for name, timing in race(contenders, repeats).items():
        row = {"contender": name, "keypoints": len(ours), **timing.figures()}
        report.add_row(f"matching, {image.dtype}", **row)


def registering(frames: HostArray, device: Backend, polish: bool) -> dict[str, Contender]:
    """Ways to register each frame to the one before, once their keypoints have been found."""
    aligner = Aligner(polish=polish, upsample=False, device=device, threads=1)
    pairs = list(pairwise(aligner.views(to_device(frames) if device == "gpu" else frames)))
    aligner.close()

    def answer(found: list[Registration]) -> HostArray:
        return np.array([each.matrix for each in found])

    in_turn = waited_for(lambda: [aligner.register(*pair) for pair in pairs], answer)
    if device == "cpu":
        return {CPU: in_turn}
    at_once = waited_for(lambda: aligner.register_batch(pairs), answer)
    return {"pair by pair, on the GPU": in_turn, BATCH: at_once}


def add_registration(report: Report, frames: HostArray, polish: bool, repeats: int) -> None:
    """The time of matching and fitting, and of polishing planes that are already prepared."""
    contenders = registering(frames, "cpu", polish) | registering(frames, "gpu", polish)
    timings = race(contenders, repeats, same_motions)
    for name, timing in timings.items():
        report.add_row(
            "matching, fitting and polishing" if polish else "matching and fitting",
            contender=name,
            pairs_per_second=(len(frames) - 1) / timing.median,
            speed_up_over_cpu=timings[CPU].median / timing.median,
        )


def same_motions(ours: HostArray, theirs: HostArray) -> bool:
    """Whether both found the drift. The back ends' keypoints differ slightly."""
    return np.allclose(ours, theirs, atol=0.05) and np.allclose(ours[:, :2, 2], -1, atol=0.5)


def drifting(side: int, count: int) -> HostArray:
    """Square frames that move by a pixel each."""
    scene = dead_leaves(side + count, side + count)
    return np.stack([scene[k : k + side, k : k + side] for k in range(count)])


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(
        __doc__, rows=1080, cols=1920, batch=16, side=512, pairs=32, repeats=15
    )
    parser.add_argument("--check", action="store_true", help="compare tiny frames; give no times")
    options = parser.parse_args(argv)
    gpu = gpu_or_exit(parser, options.check)
    if options.check:
        options.rows, options.cols, options.batch, options.repeats = 32, 40, 2, 1
        options.side, options.pairs = 64, 1

    names = ("rows", "cols", "batch", "side", "pairs", "repeats")
    sizes = {name: getattr(options, name) for name in names}
    title = "SIFT on the GPU" + (": a check, with no times" if options.check else "")
    report = Report(title, {"gpu": gpu.name, **describe_machine()}, sizes)
    scene = dead_leaves(options.rows, options.cols)
    for image in (scene, scene.astype(np.uint16) * 16)[: 1 if options.check else 2]:
        milliseconds = measure(image, options.batch, options.repeats)
        add_details(Report("", {}, {}) if options.check else report, image, options.repeats)
        for name, ms in milliseconds.items():
            figures = {"ms_per_frame": ms, "speed_up_over_cpu": milliseconds[CPU] / ms}
            report.add_row(str(image.dtype), contender=name, **({} if options.check else figures))
        if image.shape == (1080, 1920):
            report.at_most(f"ms a {image.dtype} frame", milliseconds[RESIDENT], TARGET_MS_AT_1080P)
    frames = drifting(options.side, options.pairs + 1)
    for polish in [True] if options.check else [False, True]:
        timed = Report("", {}, {}) if options.check else report
        add_registration(timed, frames, polish, max(options.repeats // 5, 1))
    report.publish(options.json)


if __name__ == "__main__":
    main()
