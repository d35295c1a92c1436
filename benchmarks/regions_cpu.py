"""Labelling with areas and boxes on one core, against cc3d and OpenCV.

Every contender allocates and fills a label image, and measures each region. The
contests with options also take centroids, and only ours sums intensities there. Compilation is
excluded. It needs the packages connected-components-3d and opencv-python-headless.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from _harness import Contender, Report, argument_parser, describe_machine, one_core, race
from _regions import LINE_ART, NOISE, masks

from gpukernels.device.arrays import HostArray
from gpukernels.regions import Criteria, label, measure

OURS = "gpukernels"
TARGETS = {LINE_ART: 15.0, NOISE: 0.7}


def contender(areas: Callable[[], Any]) -> Contender:
    """It answers with its sorted areas, since the peers may number regions in another order."""
    return Contender(areas, lambda: np.sort(areas()[1:]), warm_ups=2)


def with_cc3d(image: HostArray, connectivity: int, by_value: bool) -> Any:
    """The areas, from its statistics."""
    import cc3d

    labels = cc3d.connected_components(image, connectivity=connectivity, binary_image=not by_value)
    return cc3d.statistics(labels, no_slice_conversion=True)["voxel_counts"]


def contenders(mask: HostArray) -> dict[str, Contender]:
    """For 4-connected regions."""
    import cv2

    cv2.setNumThreads(1)

    def with_opencv() -> Any:
        found = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=4)
        return found[2][:, cv2.CC_STAT_AREA]

    return {
        OURS: contender(lambda: label(mask, device="cpu").areas),
        "gpukernels, no label image": contender(
            lambda: label(mask, dense=False, device="cpu").areas
        ),
        "cc3d": contender(lambda: with_cc3d(mask, 4, False)),
        "OpenCV": contender(with_opencv),
    }


def contenders_with_options(image: HostArray, by_value: bool) -> dict[str, Contender]:
    """The same with 8-connectivity. OpenCV cannot keep values apart."""
    import cv2

    criteria = Criteria(connectivity=8, by_value=by_value)

    def with_opencv() -> Any:
        found = cv2.connectedComponentsWithStats(image.view(np.uint8), connectivity=8)
        return found[2][:, cv2.CC_STAT_AREA]

    entries = {
        OURS: contender(lambda: measure(image, criteria, device="cpu").areas),
        "cc3d": contender(lambda: with_cc3d(image, 8, by_value)),
    }
    return entries if by_value else entries | {"OpenCV": contender(with_opencv)}


def run_contest(report: Report, title: str, entries: dict[str, Contender], repeats: int) -> float:
    """Add a table, and return our speed-up over the faster peer."""
    with one_core():
        timings = race(entries, repeats)
    best_peer = min(timing.median for who, timing in timings.items() if not who.startswith(OURS))
    for who, timing in timings.items():
        speed_up = best_peer / timing.median
        report.add_row(title, contender=who, **timing.figures(), speed_up_over_best_peer=speed_up)
    return float(best_peer / timings[OURS].median)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, rows=1080, cols=1920, repeats=25)
    parser.add_argument("--drawing", type=Path, help="line art to use in place of generated")
    options = parser.parse_args(arguments)
    machine = describe_machine("connected-components-3d", "opencv-python-headless")
    report = Report("Labelling on one core", machine, {"rows": options.rows, "cols": options.cols})
    for name, mask in masks(options.rows, options.cols, options.drawing).items():
        index = label(mask, device="cpu")
        title = f"{name}: {len(index.runs):,} runs, {index.count:,} regions"
        ratio = run_contest(report, title, contenders(mask), options.repeats)
        report.at_least(f"{name}, speed-up over the faster peer", ratio, TARGETS[name])
        # Regions in four values, and the lines between them in a fifth.
        values = np.where(mask, 1 + index.labels % 4, 5).astype(np.uint8)
        for kind, image in (("8-connected", mask), ("8-connected by value", values)):
            entries = contenders_with_options(image, by_value=image is values)
            run_contest(report, f"{name}, {kind} and measured", entries, options.repeats)
    report.publish(options.json)


if __name__ == "__main__":
    main()
