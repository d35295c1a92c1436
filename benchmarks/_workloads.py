"""An input of realistic frame size for each workflow.

``build(folder, n)`` writes one that is about `n` times a second's work or less for a core, and
returns the command's name, its source and its options. Long inputs repeat a short one, because
simulating is slower than the work. A workflow with no input here is timed on that of its test.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from PIL import Image

import gpuflow
from gpuflow import simulate
from gpuflow.jobs import families
from gpukernels.pose import HeightCamera
from tests.gpuflow.cases import all_cases

_QUIETLY: dict[str, Any] = {"workers": 0, "quiet": True}
_BINS = ["--bins", 100, "--range", -40, 260]
Command = list[object]


def repeated(store: Path, copy: Path, times: int) -> Path:
    """A store that repeats the whole chunks of an ingested one, by hard links."""
    frames = zarr.open_array(str(store / "frames"), mode="r")
    whole = max(1, frames.shape[0] // frames.chunks[0])
    shape = (times * whole * frames.chunks[0], *frames.shape[1:])
    settings = {"dtype": frames.dtype, "chunks": frames.chunks, "compressors": frames.compressors}
    zarr.create_array(str(copy), shape=shape, **settings)
    for chunk in range(times * whole):
        (copy / f"c/{chunk}/0").mkdir(parents=True)
        (copy / f"c/{chunk}/0/0").hardlink_to(store / f"frames/c/{chunk % whole}/0/0")
    return copy


def _stack(folder: Path, frames: np.ndarray, times: int, chunks: int | None = None) -> Path:
    gpuflow.ingest(frames, folder / "short.zarr", chunks=chunks, **_QUIETLY)
    return repeated(folder / "short.zarr", folder / "frames.zarr", times)


def _pedestal(folder: Path, n: int) -> Command:
    return ["pedestal", _stack(folder, simulate.Detector(400, 400).darks(104), 30 * n)]


def _histogram(folder: Path, n: int) -> Command:
    frames = _stack(folder, simulate.Detector(400, 400).frames(104), 30 * n)
    return ["histogram", frames, "--bins", 256, "--range", 850, 1362]


def _tracked_histogram(folder: Path, n: int) -> Command:
    detector = simulate.Detector(400, 400)
    gpuflow.measure_pedestal(detector.darks(50), folder / "dark.zarr", device="cpu", **_QUIETLY)
    frames = _stack(folder, detector.frames(104), 15 * n)
    return ["histogram", frames, *_BINS, "--pedestal", folder / "dark.zarr", "--track-drift"]


def _fit_peaks(folder: Path, n: int) -> Command:
    detector, counts, rows = (
        simulate.Detector(20, 400),
        folder / "counts.zarr",
        [*range(20)] * 10 * n,
    )
    maps = {name: getattr(detector, name)[rows] for name in ("pedestal", "noise")}
    bins = {"n_bins": 100, "xmin": -40, "xmax": 260}
    gpuflow.pixel_histogram(detector.frames(600)[:, rows], counts, **bins, **maps, **_QUIETLY)
    return ["fit-peaks", counts, "--window", 90, 210, "--energy", simulate.CU_K_ALPHA]


def _ingest(folder: Path, n: int) -> Command:
    frames = simulate.Detector(400, 400).frames(100)
    with (folder / "frames.bin").open("wb") as file:
        for _ in range(8 * n):
            frames.tofile(file)
    return ["ingest", folder / "frames.bin", "--shape", 400, 400, "--dtype", "uint16"]


def _label(folder: Path, n: int) -> Command:
    paper = simulate.cartoon(2, (1080, 1920), creatures=4, line_width=3).lines[..., 3] == 0
    return ["label", _stack(folder, paper.view(np.uint8), 40 * n, chunks=2)]


def _paint(folder: Path, n: int) -> Command:
    lines, painted = simulate.cartoon(3 * n, (540, 720))
    (folder / "lines").mkdir()
    for number, drawing in enumerate(lines, start=1):
        Image.fromarray(drawing).save(folder / f"lines/A{number:04d}.png")
    Image.fromarray(painted[0]).save(folder / "A0001.png")
    return ["paint", folder / "lines", "--keys", folder / "A0001.png"]


def _depth_video(folder: Path, n_frames: int, side: int) -> tuple[Command, np.ndarray]:
    rig = simulate.make_rodent()
    heights, poses = simulate.simulate_video(rig, HeightCamera((side, side), 2.0), n_frames)
    np.savez(folder / "rig.npz", **rig.arrays())
    np.save(folder / "depth.npy", np.nan_to_num(np.rint(600 - heights)).astype(np.uint16))
    return [folder / "depth.npy", "--rig", folder / "rig.npz", "--pixel-size", 2], poses


def _score_poses(folder: Path, n: int) -> Command:
    scene, poses = _depth_video(folder, 128, 64)
    candidates = np.tile(np.float32(poses[0]), (25_000 * n, 1))
    candidates[:, [0, 1, 5]] += np.random.default_rng(0).normal(0, (8, 8, 40), (25_000 * n, 3))
    np.save(folder / "poses.npy", candidates)
    return ["score-poses", *scene, "--poses", folder / "poses.npy"]


def _track_pose(folder: Path, n: int) -> Command:
    return ["track-pose", *_depth_video(folder, 64 * n, 128)[0], "--scale", 1, "--segment", 32]


def _drifting(folder: Path, times: int) -> tuple[Path, np.ndarray]:
    frames, matrices = simulate.drifting_frames(8, (512, 512))
    return _stack(folder, frames, times, chunks=8), np.tile(matrices, (times, 1, 1))


def _keypoints(folder: Path, n: int) -> Command:
    return ["keypoints", _drifting(folder, 3 * n)[0]]


def _align(folder: Path, n: int) -> Command:
    return ["align", _drifting(folder, 6 * n)[0]]


def _warp(folder: Path, n: int) -> Command:
    (stack, matrices), table = _drifting(folder, 40 * n), folder / "motion.csv"
    names = ",".join(f"m{row}{column}" for row, column in np.ndindex(3, 3))
    np.savetxt(table, matrices.reshape(-1, 9), delimiter=",", header=names, comments="")
    return ["warp", stack, "--transforms", table]


def _dem(folder: Path, n: int) -> Path:
    """Valleys that run along the rows, so that more rows make more lines of the same length."""
    row, col = np.mgrid[: 200 * n, :400]
    noise = np.random.default_rng(0).normal(0, 0.05, row.shape)
    np.save(folder / "dem.npy", np.float32(3 * np.cos(row / 6) - 0.2 * col + noise))
    return folder / "dem.npy"


def from_case(build: Callable[[Path, int], Command], folder: Path, n: int) -> Command:
    """The input of a workflow's test, scaled up."""
    return [argument for argument in build(folder, n) if argument != "{out}"]


WORKLOADS: dict[str, Callable[[Path, int], Command]] = {
    "ingest": _ingest,
    "pedestal": _pedestal,
    "histogram": _histogram,
    "histogram-tracked": _tracked_histogram,
    "fit-peaks": _fit_peaks,
    "score-poses": _score_poses,
    "track-pose": _track_pose,
    "streamlines": lambda folder, n: ["streamlines", _dem(folder, n)],
    "hillslopes": lambda folder, n: ["hillslopes", _dem(folder, n), "--threshold", 100],
    "keypoints": _keypoints,
    "align": _align,
    "warp": _warp,
    "label": _label,
    "paint": _paint,
}
for _family in families():
    for _name in set(_family.workflows) - WORKLOADS.keys():
        WORKLOADS[_name] = partial(from_case, all_cases()[_name])
