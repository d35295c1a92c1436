"""SIFT and matching on one core, against OpenCV with the same settings.

Compilation is excluded. OpenCV always doubles the image, so that is the like-for-like row.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from _harness import Contender, Report, argument_parser, describe_machine, one_core, race
from _sift import dead_leaves, mostly_found, places

from gpukernels.device.arrays import HostArray
from gpukernels.sift import SiftPlan, from_opencv, match, warp

TARGET_SPEED_UP = 5
OURS, PEER = "gpukernels", "OpenCV"
ONE_CORE: dict[str, Any] = {"device": "cpu", "threads": 1}


def keeping(work: Callable[[], Any], answer: Callable[[Any], Any] | None) -> Contender:
    """A contender whose answer is made, untimed, from what its last run returned."""
    last: dict[str, Any] = {}
    return Contender(
        lambda: last.update(result=work()), answer and (lambda: answer(last["result"]))
    )


def compare(
    report: Report, task: str, contenders: dict[str, Contender], agree: Callable[..., bool]
) -> float:
    """Add a race's rows, and return our speed-up."""
    timings = race(contenders, report.settings["repeats"], agree)
    for name, timing in timings.items():
        speed_up = timings[PEER].median / timing.median
        report.add_row(task, contender=name, **timing.figures(), speed_up_over_opencv=speed_up)
    return timings[PEER].median / timings[OURS].median


def detect(report: Report, image: HostArray) -> SiftPlan:
    """Keypoints and descriptors."""
    plan = SiftPlan(image.shape, image.dtype, **ONE_CORE)
    undoubled = SiftPlan(image.shape, image.dtype, upsample=False, **ONE_CORE)
    sift = cv2.SIFT_create(enable_precise_upscale=True)
    contenders = {
        OURS: keeping(lambda: plan.keypoints(image), places),
        PEER: keeping(
            lambda: sift.detectAndCompute(image, None), lambda r: places(from_opencv(*r))
        ),
        f"{OURS}, upsample=False": keeping(lambda: undoubled.keypoints(image), None),
    }
    speed_up = compare(report, "keypoints", contenders, mostly_found)
    report.at_least("SIFT, speed-up over OpenCV", speed_up, TARGET_SPEED_UP)
    for stage, seconds in plan.stage_seconds.items():
        report.add_row("our stages", stage=stage, ms=1000 * seconds)
    return plan


def match_sets(report: Report, ours: HostArray, theirs: HostArray) -> None:
    """The exact two nearest, and the ratio test."""
    as_floats = [points["desc"].astype(np.float32) for points in (ours, theirs)]

    def accepted(nearest: Any) -> list[tuple[int, int]]:
        return [(a.queryIdx, a.trainIdx) for a, b in nearest if a.distance < 0.8 * b.distance]

    def agree(first: Any, second: Any) -> bool:
        """OpenCV's distances are float32, so a pair on the very limit may differ."""
        return len(set(map(tuple, first)) ^ set(map(tuple, second))) <= len(first) // 1000

    contenders = {
        OURS: keeping(lambda: match(ours, theirs, **ONE_CORE), lambda found: found.pairs),
        PEER: keeping(lambda: cv2.BFMatcher().knnMatch(*as_floats, k=2), accepted),
    }
    compare(report, f"matching {len(ours):,} with {len(theirs):,}", contenders, agree)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, rows=680, cols=850, repeats=7)
    parser.add_argument("--image", type=Path, help="a photograph to use instead of a made-up scene")
    options = parser.parse_args(argv)
    if options.image is None:
        image = dead_leaves(options.rows, options.cols)
    elif (image := cv2.imread(str(options.image), cv2.IMREAD_GRAYSCALE)) is None:
        parser.error(f"cannot read {options.image}")
    name = options.image.name if options.image else "dead leaves"
    report = Report(
        "SIFT on one core",
        describe_machine("opencv-python-headless"),
        {"image": name, "rows": len(image), "cols": image.shape[1], "repeats": options.repeats},
    )
    cv2.setNumThreads(1)
    turn = np.vstack(
        [cv2.getRotationMatrix2D((image.shape[1] / 2, len(image) / 2), 5, 1), (0, 0, 1)]
    )
    with one_core():
        plan = detect(report, image)
        match_sets(report, plan.keypoints(image), plan.keypoints(warp(image, turn, **ONE_CORE)))
    report.publish(options.json)


if __name__ == "__main__":
    main()
