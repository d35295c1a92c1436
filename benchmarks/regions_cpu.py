"""Labelling with areas and boxes on one core, against cc3d and OpenCV.

Every contender allocates and fills a label image, and measures each region. Compilation is
excluded. It needs the packages connected-components-3d and opencv-python-headless.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from _harness import Contender, Report, argument_parser, describe_machine, one_core, race
from _regions import LINE_ART, NOISE, masks

from gpukernels.device.arrays import HostArray
from gpukernels.regions import label

OURS = "gpukernels"
TARGETS = {LINE_ART: 10.0, NOISE: 0.7}


def contenders(mask: HostArray) -> dict[str, Contender]:
    """Each answers with its sorted areas, since the peers may number regions in another order."""
    import cv2

    cv2.setNumThreads(1)

    def contender(areas: Callable[[], Any]) -> Contender:
        return Contender(areas, lambda: np.sort(areas()[1:]), warm_ups=2)

    def with_opencv() -> Any:
        found = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=4)
        return found[2][:, cv2.CC_STAT_AREA]

    def with_cc3d() -> Any:
        import cc3d

        labels = cc3d.connected_components(mask, connectivity=4, binary_image=True)
        return cc3d.statistics(labels, no_slice_conversion=True)["voxel_counts"]

    return {
        OURS: contender(lambda: label(mask, device="cpu").areas),
        "gpukernels, no label image": contender(
            lambda: label(mask, dense=False, device="cpu").areas
        ),
        "cc3d": contender(with_cc3d),
        "OpenCV": contender(with_opencv),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, rows=1080, cols=1920, repeats=25)
    parser.add_argument("--drawing", type=Path, help="line art to use in place of generated")
    options = parser.parse_args(arguments)
    machine = describe_machine("connected-components-3d", "opencv-python-headless")
    report = Report("Labelling on one core", machine, {"rows": options.rows, "cols": options.cols})
    for name, mask in masks(options.rows, options.cols, options.drawing).items():
        with one_core():
            timings = race(contenders(mask), options.repeats)
        index = label(mask, device="cpu")
        best_peer = min(timings["cc3d"].median, timings["OpenCV"].median)
        for who, timing in timings.items():
            report.add_row(
                f"{name}: {len(index.runs):,} runs, {index.count:,} regions",
                contender=who,
                **timing.figures(),
                speed_up_over_best_peer=best_peer / timing.median,
            )
        ratio = best_peer / timings[OURS].median
        report.at_least(f"{name}, speed-up over the faster peer", ratio, TARGETS[name])
    report.publish(options.json)


if __name__ == "__main__":
    main()
