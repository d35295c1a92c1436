"""How well `align` aligns, and how often its status is wrong. Nothing is timed.

--data names a folder with pc12.npz, two_photon.npz and vnc_sections.npz, each holding `frames`.
The movies have motion of their own, so their error is how far the answer's change is from a planted
motion. The sections come in register, and their error is that of each step.
"""

import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
from _correlation import PACKAGES, PEERS, distance
from _harness import Report, argument_parser, describe_machine
from _sift import dead_leaves
from scipy import ndimage

import gpuflow
from gpukernels.correlation import Correlator
from gpukernels.correlation.geometry import DIRECTIONS
from gpukernels.device.arrays import HostArray
from gpukernels.sift import warp_batch

OURS = "gpuflow align"
#: The border that is cut off, and the most that is planted, in pixels and in degrees.
PLANTINGS = {"pc12": (10, 4, 2), "two_photon": (8, 3, 2), "vnc_sections": (24, 8, 3)}
TARGETS = {"pc12": 0.016, "two_photon": 0.054, "vnc_sections": 1.59, "flat": 0.033, "bent": 0.093}
SHAPES = [(48, 48), (64, 96), (128, 128), (192, 192), (128, 320), (256, 256)]
WRONG_PIXELS = 2
PHOTOGRAPHS = ("camera", "grass", "gravel", "moon", "coins", "cell", "text", "page")

Random = np.random.Generator


def aligned(frames: HostArray, **options: Any) -> dict[str, HostArray]:
    """The arrays that the command stores."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        how = {"warp": False, "workers": 0, "quiet": True, **options}
        result: Any = gpuflow.align_stack(frames, Path(folder, "out"), **how)
        return {name: result[name].to_numpy() for name in result.data_vars}


def motion(shape: tuple[int, ...], x: float, y: float, degrees: float) -> HostArray:
    """A turn about the centre, and then a shift."""
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    matrix = np.array([[cosine, -sine, x], [sine, cosine, y], [0, 0, 1]])
    centre = (np.array(shape[::-1]) - 1) / 2
    matrix[:2, 2] += centre - matrix[:2, :2] @ centre
    return matrix


def window(scene: HostArray, matrix: HostArray, shape: tuple[int, ...]) -> HostArray:
    """The middle of `scene` after `matrix` has moved it, by cubic splines."""
    back = np.linalg.inv(matrix)
    offset = back[1::-1, 2] + (np.array(scene.shape) - shape) // 2
    return np.asarray(
        ndimage.affine_transform(scene, back[1::-1, 1::-1], offset, shape, float, mode="mirror")
    )


def texture(random: Random, shape: tuple[int, ...], sigma: float) -> HostArray:
    """Smooth noise of deviation 1."""
    noise = ndimage.gaussian_filter(random.normal(size=shape), sigma)
    return np.asarray(noise / noise.std())


def real_error(
    name: str, frames: HostArray, align: Callable[[HostArray, bool], HostArray]
) -> float:
    """`align` takes frames, and whether they are like their neighbours only."""
    border, pixels, degrees = PLANTINGS[name]
    still = frames[:, border:-border, border:-border]
    shape = still.shape[1:]
    draws = np.random.default_rng(0).uniform(-1, 1, (len(frames) - 1, 3))
    motions = np.array([np.eye(3), *(motion(shape, *d) for d in draws * [pixels, pixels, degrees])])
    moved = np.array([window(*both, shape) for both in zip(frames, motions, strict=True)])
    moved = moved.round().clip(0, np.iinfo(frames.dtype).max).astype(frames.dtype)
    if name == "vnc_sections":
        ours, theirs = (m[1:] @ np.linalg.inv(m[:-1]) for m in (align(moved, True), motions))
        return distance(ours, theirs, shape)
    return distance(align(moved, False)[1:], (motions @ align(still, False))[1:], shape)


def scan(wave_pixels: float) -> tuple[HostArray, HostArray]:
    """16 frames at 2 photons a pixel whose rows shift along a wave, and where each pixel went."""
    random, (y, x) = np.random.default_rng(0), np.indices((256, 256), float)
    scene = np.exp(0.6 * texture(np.random.default_rng(0), (320, 320), 2.5))
    frames, places = [], []
    for k in range(16):
        shift, wave = (random.uniform(-m, m, (2, 1, 1)) * (k > 0) for m in (6, wave_pixels))
        phase, row = random.uniform(0, 6.3, (2, 1, 1)), y
        dx, dy = shift + wave * np.sin(2 * np.pi * y / 384 + phase)
        photons = ndimage.map_coordinates(2 * scene / scene.mean(), [y - dy + 32, x - dx + 32])
        frames.append(random.poisson(photons.clip(0)))
        for _ in range(8):
            dx, dy = shift + wave * np.sin(2 * np.pi * row / 384 + phase)
            row = y + dy
        places.append([x + dx, row])
    return np.array(frames, np.uint16), np.array(places)


def scan_error(places: HostArray, matrices: HostArray, **bend: Any) -> float:
    """Away from the edges, and less what all frames share."""
    ramps = np.tile(np.indices(places.shape[2:], float)[::-1, None], (1, len(places), 1, 1))
    found = np.stack([warp_batch(ramp, matrices, **bend) for ramp in ramps], axis=1)
    off = (found - places)[..., 16:-16, 16:-16]
    return float(np.linalg.norm(off - off.mean(axis=0), axis=1).mean())


def by_peer(peer: Callable[..., HostArray], frames: HostArray, is_chain: bool) -> HostArray:
    """Each frame is registered to the first, or in a chain to the one before."""
    matrices = [np.eye(3)]
    for k in range(1, len(frames)):
        reference = k - 1 if is_chain else 0
        matrices.append(peer(frames[reference], frames[k]) @ matrices[reference])
    return np.array(matrices)


def measure_errors(report: Report, data: Path | None) -> None:
    """A row for each method."""
    stacks = {name: np.load(data / f"{name}.npz")["frames"] for name in PLANTINGS} if data else {}
    scans = {"flat": scan(0), "bent": scan(2)}
    methods: dict[str, Callable[[HostArray, bool], HostArray]] = {
        **{name: partial(by_peer, peer) for name, peer in PEERS.items()},
        OURS: lambda frames, is_chain: aligned(frames)["matrix"],
    }
    for method, align in methods.items():
        errors = {name: real_error(name, frames, align) for name, frames in stacks.items()}
        errors |= {name: scan_error(true, align(f, False)) for name, (f, true) in scans.items()}
        report.add_row("mean error in pixels", method=method, **errors)
    patched = {}
    for name, (frames, true) in scans.items():
        found = aligned(frames, patch=64)
        patched[name] = scan_error(true, found["matrix"], field=found["field"], node_spacing=32)
    row = dict.fromkeys(stacks) | patched
    report.add_row("mean error in pixels", method=f"{OURS} --patch 64", **row)
    for name, error in (errors | {"bent": patched["bent"]}).items():
        report.at_most(f"error on {name}", error, TARGETS[name])


def beads(random: Random, shape: tuple[int, ...], pixels_each: int) -> HostArray:
    """Bright spots on a dim ground."""
    scene, count = np.zeros(shape), max(12, np.prod(shape) // pixels_each)
    scene[tuple(random.integers(0, shape, (count, 2)).T)] = 28_000 * random.uniform(0.7, 1.3, count)
    return np.asarray(100 + ndimage.gaussian_filter(scene, 1.5))


def photograph(random: Random, shape: tuple[int, ...], which: int) -> HostArray:
    """A part of one of scikit-image's, enlarged if need be."""
    image = getattr(skimage.data, PHOTOGRAPHS[which % len(PHOTOGRAPHS)])().astype(float)
    image = ndimage.zoom(image, max(1, *np.divide(shape, image.shape) * 1.01), order=1)
    top, left = random.integers(0, np.subtract(image.shape, shape) + 1)
    return np.asarray(20 * image[top : top + shape[0], left : left + shape[1]])


def vignetted(random: Random, photons: HostArray) -> HostArray:
    """As a camera sees it: darker corners, and stripes and hot pixels that are always the same."""
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in photons.shape), indexing="ij")
    sensor = np.random.default_rng(0)
    frame = random.poisson(photons * np.exp(-0.5 * (x * x + y * y))) + sensor.normal(
        0, 15, x.shape[1]
    )
    frame.flat[sensor.integers(frame.size, size=frame.size // 2000)] = 60_000
    return np.asarray(frame)


#: Each makes the expected photons of a scene, from a generator, a shape and a scene's number.
SCENES: dict[str, Callable[[Random, tuple[int, ...], int], HostArray]] = {
    "fine texture": lambda random, shape, _: 2000 + 300 * texture(random, shape, 1.5),
    "smooth texture": lambda random, shape, _: 2000 + 300 * texture(random, shape, 4),
    "2 photons a pixel": lambda random, shape, _: 1.7 * np.exp(0.6 * texture(random, shape, 2.5)),
    "dense beads": lambda random, shape, _: beads(random, shape, 120),
    "sparse beads": lambda random, shape, _: beads(random, shape, 1500),
    "overlapping discs": lambda random, s, _: 10.0 * dead_leaves(*s, int(random.integers(1 << 30))),
    "photographs": photograph,
    "vignetted, striped": lambda random, shape, _: 1000 + 100 * texture(random, shape, 2),
}


def pairs(kind: str, count: int, related: bool) -> Iterator[tuple[HostArray, HostArray]]:
    """Two frames, and the motion between them if they are of one scene."""
    random = np.random.default_rng([list(SCENES).index(kind), related])
    for k in range(count):
        shape = SHAPES[k % len(SHAPES)]
        wide = tuple(side * 3 // 2 for side in shape)
        truth = motion(shape, *random.uniform(-1, 1, 3) * [shape[1] / 8, shape[0] / 8, 4])
        scene = SCENES[kind](random, wide, k)
        other = scene if related else SCENES[kind](random, wide, k + 1 + k % 5)
        seen = window(scene, np.eye(3), shape).clip(0), window(other, truth, shape).clip(0)
        record = partial(vignetted, random) if kind.startswith("vignetted") else random.poisson
        yield np.array([record(photons) for photons in seen], np.float32), truth


def count_mistakes(report: Report, count: int) -> None:
    """Unrelated pairs take turns at the models, since a freer one finds more by chance."""
    false_matches = wrong = flagged = right = 0
    for kind in SCENES:
        strangers = []
        for k, (frames, _) in enumerate(pairs(kind, count, related=False)):
            model: Any = list(DIRECTIONS)[k % len(DIRECTIONS)]
            strangers.append(Correlator(frames.shape[1:], model).register(frames[:1], frames[1:]))
        unrelated, outcomes = np.concatenate(strangers), []
        for frames, truth in pairs(kind, count // 2, related=True):
            (link,) = Correlator(frames.shape[1:]).register(frames[:1], frames[1:])
            is_right = distance(link["matrix"], truth, frames.shape[1:]) < WRONG_PIXELS
            outcomes.append((is_right, link["status"] == 0, min(frames.shape[1:]) >= 128))
        is_right, passes, is_large = np.array(outcomes).T
        report.add_row(
            "statuses",
            scene=kind,
            unrelated=count,
            false_matches=int((unrelated["status"] == 0).sum()),
            highest_score=float(unrelated["score"].max()),
            related=len(outcomes),
            wrong_but_passed=int((passes & ~is_right).sum()),
            right=int(is_right.sum()),
            right_but_flagged=int((is_right & ~passes).sum()),
            of_those_128_px_or_more=int((is_right & ~passes & is_large).sum()),
        )
        false_matches += int((unrelated["status"] == 0).sum())
        wrong += int((passes & ~is_right).sum())
        flagged, right = flagged + int((is_right & ~passes).sum()), right + int(is_right.sum())
    report.at_most("false matches, percent", 100 * false_matches / (count * len(SCENES)), 0.1)
    report.at_most("related pairs that are wrong but pass", wrong, 0)
    report.at_most("right pairs that are flagged, percent", 100 * flagged / max(right, 1), 10)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, pairs=126)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="of the three real stacks")
    options = parser.parse_args(argv)
    settings = {"unrelated_pairs": options.pairs * len(SCENES)}
    report = Report("Alignment by intensity: quality", describe_machine(*PACKAGES), settings)
    measure_errors(report, options.data)
    count_mistakes(report, options.pairs)
    report.publish(options.json)


if __name__ == "__main__":
    main()
