"""Labelling a stack that is on the GPU, against ``cupyx.scipy.ndimage.label``.

The clock stops once the GPU is idle, and compilation is excluded. We also measure areas and
boxes; the peer only labels.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from _harness import (
    EMULATOR,
    Contender,
    Report,
    argument_parser,
    describe_machine,
    gpu_or_exit,
    race,
)
from _regions import LINE_ART, masks

from gpukernels.device.arrays import HostArray, load_cupy, to_host
from gpukernels.regions import label

TARGET = 3.0
OURS, WITH_COPIES, PEER = "gpukernels", "gpukernels, from and to the host", "cupyx"
CHECK_SIZES = (2, 48, 64)


def contenders(stack: HostArray, emulated: bool) -> dict[str, Contender]:
    """Each answers with its labels. The emulator has no cupyx, so there SciPy stands in."""
    cupy = load_cupy()
    resident = cupy.asarray(stack)
    if emulated:
        from scipy import ndimage
    else:
        from cupyx.scipy import ndimage
    within_frames = np.zeros((3, 3, 3), bool)
    within_frames[1, 1] = within_frames[1, :, 1] = True

    def contender(labels: Any) -> Contender:
        def run() -> None:
            labels()
            cupy.cuda.get_current_stream().synchronize()

        return Contender(run, lambda: to_host(labels()), warm_ups=0 if emulated else 2)

    frames = stack if emulated else resident
    return {
        OURS: contender(lambda: label(resident).labels),
        WITH_COPIES: contender(lambda: label(stack, device="gpu").labels),
        PEER: contender(lambda: ndimage.label(frames, within_frames)[0]),
    }


def same_regions(ours: HostArray, theirs: HostArray) -> bool:
    """Whether two labellings differ only in their numbers. The peer counts on across frames."""
    for one, other in zip(ours, theirs, strict=True):
        for given, wanted in ((one, other), (other, one)):
            renamed = np.zeros(given.max() + 1, wanted.dtype)
            renamed[given] = wanted
            if renamed[0] or not np.array_equal(renamed[given], wanted):
                return False
    return True


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, frames=16, rows=1080, cols=1920, repeats=7)
    parser.add_argument("--check", action="store_true", help="compare tiny labels; give no rates")
    options = parser.parse_args(arguments)
    gpu = gpu_or_exit(parser, options.check)
    emulated = gpu.name == EMULATOR

    frames, rows, cols = (
        CHECK_SIZES if options.check else (options.frames, options.rows, options.cols)
    )
    report = Report(
        "Labelling on the GPU" + (": a check, with no rates" if options.check else ""),
        {"gpu": gpu.name, **describe_machine()},
        {"frames": frames, "rows": rows, "cols": cols},
    )
    for name, mask in masks(rows, cols).items():
        stack = np.stack([np.roll(mask, 7 * frame, axis=1) for frame in range(frames)])
        repeats = 1 if options.check else options.repeats
        timings = race(contenders(stack, emulated), repeats, same_regions)
        if options.check:
            report.add_row("labels agree", data=name, peer="SciPy" if emulated else PEER)
            continue
        for who, timing in timings.items():
            report.add_row(
                name,
                contender=who,
                **timing.figures(),
                frames_per_s=frames / timing.median,
                speed_up_over_cupyx=timings[PEER].median / timing.median,
            )
        if name == LINE_ART:
            ratio = timings[PEER].median / timings[OURS].median
            report.at_least("line art, speed-up over cupyx", ratio, TARGET)
    report.publish(options.json)


if __name__ == "__main__":
    main()
