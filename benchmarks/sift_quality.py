"""How well our SIFT and OpenCV's match and align. Nothing is timed.

Known motion uses scikit-image's photographs. With --data, matches are also counted on sequences
laid out like the Oxford affine set: folders of img1.png, imgN.png and H1toN.txt.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import skimage.data
from _harness import Report, argument_parser, describe_machine
from _sift import places
from scipy import ndimage

from gpukernels.device.arrays import HostArray
from gpukernels.sift import Aligner, SiftPlan, from_opencv, match, transform_points

SIDE, NOISE = 384, 2
CORNERS = [(x, y) for x in (0, SIDE - 1) for y in (0, SIDE - 1)]
OURS, PEER = "gpukernels, RootSIFT", "OpenCV's defaults"


def opencv_keypoints(image: HostArray, precise: bool = False) -> HostArray:
    """As OpenCV reports them."""
    sift = cv2.SIFT_create(enable_precise_upscale=precise)
    return from_opencv(*sift.detectAndCompute(image, None))


def our_keypoints(image: HostArray, root_sift: bool) -> HostArray:
    """With the default options."""
    return SiftPlan(image.shape, image.dtype, root_sift=root_sift).keypoints(image)


def count_matches(report: Report, folder: Path) -> None:
    """A match is correct if it lies within 3 pixels of the stated homography."""
    detectors = {
        OURS: partial(our_keypoints, root_sift=True),
        "gpukernels": partial(our_keypoints, root_sift=False),
        PEER: opencv_keypoints,
    }
    totals = {}
    for name, detect in detectors.items():
        correct = accepted = 0
        for truth in sorted(folder.glob("*/H1to*.txt")):
            files = (truth.with_name(f"img{n}.png") for n in (1, truth.stem.removeprefix("H1to")))
            first, other = (detect(cv2.imread(str(file), cv2.IMREAD_GRAYSCALE)) for file in files)
            ours, theirs = match(first, other).pairs.T
            misses = transform_points(np.loadtxt(truth), first[ours]) - places(other[theirs])
            correct, accepted = correct + int(np.sum(np.hypot(*misses.T) < 3)), accepted + len(ours)
        if not accepted:
            raise SystemExit(f"No figures: {folder} holds no sequence with matches.")
        totals[name] = {"correct": correct, "precision": correct / accepted}
        report.add_row("matches over all pairs", detector=name, **totals[name])
    for figure, peers in totals[PEER].items():
        report.at_least(f"{figure}, against OpenCV's", totals[OURS][figure], peers)


def known_motions(count: int, degrees: float) -> Iterator[tuple[HostArray, HostArray]]:
    """Noisy pairs of crops, turned and shifted by up to 10 pixels, and the matrix of each."""
    random, middle = np.random.default_rng(0), (SIDE - 1) / 2
    scenes = [
        skimage.data.camera(),
        skimage.data.astronaut() @ [0.299, 0.587, 0.114],
        skimage.data.gravel(),
    ]
    for index in range(count):
        scene = scenes[index % len(scenes)].astype(float)
        turn = cv2.getRotationMatrix2D((middle, middle), random.uniform(-degrees, degrees), 1)
        truth = np.vstack([turn, (0, 0, 1)])
        truth[:2, 2] += random.uniform(-10, 10, 2)
        crops = [
            ndimage.affine_transform(
                scene, back[1::-1, 1::-1], back[1::-1, 2] + 64, (SIDE, SIDE), mode="mirror"
            )
            for back in (np.eye(3), np.linalg.inv(truth))
        ]
        yield crops + random.normal(0, NOISE, (2, SIDE, SIDE)), truth


def in_8_bits(pair: HostArray) -> HostArray:
    """Rounded."""
    return np.rint(pair).clip(0, 255).astype(np.uint8)


def in_16_bits(pair: HostArray) -> HostArray:
    """Twelve bits of signal, and 30 hot pixels that stay put."""
    frames = np.rint(200 + 12 * pair).astype(np.uint16)
    frames[:, *np.random.default_rng(1).integers(SIDE, size=(2, 30))] = 65_535
    return frames


def opencv_motion(pair: HostArray) -> HostArray:
    """Precise upscaling and RANSAC. OpenCV's nearest model to rigid is a similarity."""
    if pair.dtype != np.uint8:
        low, high = np.percentile(pair, (0.1, 99.9))
        pair = in_8_bits(255 * (pair - low) / (high - low))
    first, second = (opencv_keypoints(image, precise=True) for image in pair)
    ours, theirs = match(first, second).pairs.T
    matrix, _ = cv2.estimateAffinePartial2D(places(first[ours]), places(second[theirs]))
    return np.vstack([matrix, (0, 0, 1)])


def our_motion(**options: bool) -> Callable[[HostArray], HostArray]:
    """The rigid model."""
    aligner = Aligner(**options)
    return lambda pair: aligner.register(*pair).matrix


def measure_motion(report: Report, count: int) -> None:
    """The mean distance of the four corners from the truth, over the pairs."""
    methods = {
        "gpukernels": (our_motion(upsample=False), 0.03),
        "gpukernels, upsampled": (our_motion(upsample=True), 0.03),
        "gpukernels, polished": (our_motion(upsample=False, polish=True), 0.005),
        "OpenCV": (opencv_motion, None),
    }
    for title, degrees, record in [
        ("within 5 degrees, 8 bits", 5, in_8_bits),
        ("any rotation, 16 bits with hot pixels", 180, in_16_bits),
    ]:
        pairs = [(record(pair), truth) for pair, truth in known_motions(count, degrees)]
        for name, (register, target) in methods.items():
            misses = [
                transform_points(register(pair), CORNERS) - transform_points(truth, CORNERS)
                for pair, truth in pairs
            ]
            errors = np.linalg.norm(misses, axis=2).mean(axis=1)
            median = float(np.median(errors))
            report.add_row(title, method=name, median_px=median, worst_px=float(errors.max()))
            if target:
                report.at_most(f"{title}: {name}", median, target)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, pairs=12)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="of image sequences")
    options = parser.parse_args(argv)
    machine = describe_machine("opencv-python-headless")
    report = Report("SIFT: matches and accuracy", machine, {"pairs": options.pairs})
    if options.data:
        count_matches(report, options.data)
    measure_motion(report, options.pairs)
    report.publish(options.json)


if __name__ == "__main__":
    main()
