"""Alignment by intensity on a GPU, against the same `Correlator` on one CPU core.

Each frame is searched, refined and scored against one reference, which is prepared beforehand.
A call returns the links to the host, so the clock covers the GPU's work and the host's launches.
Compilation and the planning of FFTs are excluded.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from _harness import Contender, Report, argument_parser, describe_machine, gpu_or_exit, race

from gpukernels.correlation import Correlator
from gpukernels.device import Backend
from gpukernels.device.arrays import Array, HostArray
from gpukernels.device.transfers import to_device
from gpukernels.sift.simulation import drifting_frames

TARGET_FRAMES_PER_SECOND, TARGET_SIDE = 5000, 512
CPU, RESIDENT = "one CPU core", "a batch, on the GPU"
COMPARED_FRAMES, AGREEMENT_PIXELS = 4, 0.01
CASES: dict[str, dict[str, Any]] = {
    "rigid": {},
    "translation": {"model": "translation"},
    "rigid, with a patch of 64": {"patch": 64},
}


def registering(first: HostArray, frames: Array, device: Backend, **options: Any) -> Contender:
    """Its answer is where the first few frames have the far corner."""
    correlator = Correlator(first.shape, method="intensity", device=device, threads=1, **options)
    reference, last = correlator.prepare(first[None]), {}

    def run() -> None:
        last["links"] = correlator.register(reference, frames)

    def answer() -> HostArray:
        if last["links"]["status"].any():
            raise SystemExit(f"No figures: a frame was flagged on the {device.upper()}.")
        return np.asarray(last["links"]["matrix"][:COMPARED_FRAMES] @ [*first.shape[::-1], 1])

    return Contender(run, answer)


def measure(frames: HostArray, repeats: int, **options: Any) -> dict[str, float]:
    """Frames a second for each way of calling, once their answers have been compared."""
    ways: dict[str, tuple[Array, Backend]] = {
        CPU: (frames[1 : 1 + COMPARED_FRAMES], "cpu"),
        RESIDENT: (to_device(frames[1:]), "gpu"),
        "a batch, from the host": (frames[1:], "gpu"),
    }
    contenders = {name: registering(frames[0], *way, **options) for name, way in ways.items()}
    timings = race(contenders, repeats, lambda a, b: np.allclose(a, b, 0, AGREEMENT_PIXELS))
    return {name: len(stack) / timings[name].median for name, (stack, _) in ways.items()}


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, side=TARGET_SIDE, batch=64, repeats=7)
    parser.add_argument("--check", action="store_true", help="compare tiny frames; give no times")
    options = parser.parse_args(argv)
    gpu = gpu_or_exit(parser, options.check)
    if options.check:
        options.side, options.batch, options.repeats = 64, 1, 1

    sizes = {name: getattr(options, name) for name in ("side", "batch", "repeats")}
    title = "Alignment by intensity on the GPU"
    if options.check:
        title += ": a check, with no times"
    report = Report(title, {"gpu": gpu.name, **describe_machine()}, sizes)
    frames, _ = drifting_frames(options.batch + 1, (options.side, options.side))
    for case in ["rigid"] if options.check else CASES:
        rates = measure(frames, options.repeats, **CASES[case])
        for name, rate in rates.items():
            figures = {"frames_per_second": rate, "speed_up_over_cpu": rate / rates[CPU]}
            report.add_row(case, contender=name, **({} if options.check else figures))
        if case == "rigid" and options.side == TARGET_SIDE:
            report.at_least("frames a second", rates[RESIDENT], TARGET_FRAMES_PER_SECOND)
    report.publish(options.json)


if __name__ == "__main__":
    main()
