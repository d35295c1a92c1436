"""Alignment by intensity on the CPU, beside pystackreg and a correlation followed by OpenCV's ECC.

Pairs are timed on one core, and ours include the score.
"""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
from _correlation import PACKAGES, PEERS, distance
from _harness import Contender, Report, argument_parser, describe_machine, one_core, race

from gpukernels.correlation import Correlator
from gpukernels.device.arrays import HostArray
from gpukernels.sift.simulation import drifting_frames

OURS = "gpukernels"
AGREEMENT_PIXELS = 0.2


def finding(find: Callable[[], HostArray]) -> Contender:
    """A contender whose answer is what it found last."""
    found: list[HostArray] = []
    return Contender(lambda: found.append(find()), lambda: found[-1])


@one_core()
def time_pairs(report: Report, frames: HostArray, repeats: int) -> None:
    """Register each frame to the first."""
    shape = frames.shape[1:]

    def ours() -> HostArray:
        correlator = Correlator(shape, device="cpu", threads=1)
        reference = correlator.prepare(frames[:1])
        return np.concatenate([correlator.register(reference, f[None]) for f in frames])["matrix"]

    def by(peer: Callable[[HostArray, HostArray], HostArray]) -> Contender:
        return finding(lambda: np.array([peer(frames[0], frame) for frame in frames]))

    contenders = {OURS: finding(ours)} | {name: by(peer) for name, peer in PEERS.items()}
    timings = race(contenders, repeats, lambda a, b: distance(a, b, shape) < AGREEMENT_PIXELS)
    for name, timing in timings.items():
        each = 1e3 * timing.median / len(frames)
        report.add_row("one core", method=name, ms_per_frame=each, **timing.figures())
    for name in PEERS:
        report.at_least(f"speed over {name}", timings[name].median / timings[OURS].median, 1)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, side=512, pairs=20, repeats=3)
    options = parser.parse_args(argv)
    cv2.setNumThreads(1)
    settings = {name: getattr(options, name) for name in ("side", "pairs")}
    report = Report("Alignment by intensity on the CPU", describe_machine(*PACKAGES), settings)
    shape = (options.side, options.side)
    time_pairs(report, drifting_frames(options.pairs, shape)[0], options.repeats)
    report.publish(options.json)


if __name__ == "__main__":
    main()
