"""Linear warping on one core, against OpenCV's warpAffine. Compilation is excluded.

Both calls are timed whole, with their checks and the allocation of the output. Our weights are
float64 and OpenCV's float32.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import cv2
import numpy as np
from _harness import Contender, Report, argument_parser, describe_machine, one_core, race

from gpukernels.device.arrays import HostArray
from gpukernels.sift import warp

MOTIONS = {"shift": 0, "turn of 2 degrees": 2, "turn of 30 degrees": 30}
SHIFT = (3.3, -2.6)


def compare(report: Report, image: HostArray, motion: str) -> float:
    """Add a row, and return our speed-up."""
    side = len(image)
    matrix = np.vstack(
        [cv2.getRotationMatrix2D((side / 2, side / 2), MOTIONS[motion], 1), (0, 0, 1)]
    )
    matrix[:2, 2] += SHIFT
    affine, flags = matrix[:2].copy(), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP

    def ours() -> Any:
        return warp(image, matrix, device="cpu", threads=1)

    def theirs() -> Any:
        return cv2.warpAffine(image, affine, (side, side), flags=flags)

    def agree(one: HostArray, other: HostArray) -> bool:
        """OpenCV blends the edge with the fill."""
        return bool(abs(one - other.astype(float))[one > 0].max() <= 1)

    # Each is timed after a run of its own, as in a loop over frames.
    contenders = {"ours": Contender(ours, ours, ours), "OpenCV": Contender(theirs, theirs, theirs)}
    timings = race(contenders, report.settings["repeats"], agree)
    speed_up = timings["OpenCV"].median / timings["ours"].median
    report.add_row(
        f"{side} x {side}",
        motion=motion,
        dtype=image.dtype.name,
        gpukernels_ms=1e3 * timings["ours"].median,
        opencv_ms=1e3 * timings["OpenCV"].median,
        speed_up_over_opencv=speed_up,
    )
    return speed_up


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    options = argument_parser(__doc__, small=512, large=2048, repeats=41).parse_args(argv)
    machine = describe_machine("opencv-python-headless")
    report = Report("Warping on one core", machine, {"repeats": options.repeats})
    cv2.setNumThreads(1)
    with one_core():
        for side, motion in product((options.small, options.large), MOTIONS):
            noise = np.random.default_rng(0).uniform(1, 255, (side, side))
            least = min(compare(report, noise.astype(kind), motion) for kind in ("u1", "u2", "f4"))
            report.at_least(f"least speed-up over OpenCV, {motion}, {side} x {side}", least, 1)
    report.publish(options.json)


if __name__ == "__main__":
    main()
