"""Run the jobs and commands that no demo runs, with a worker per GPU, on known inputs.

python -m deploy.gpu_check.other_jobs FOLDER DEVICE WORKERS
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

import gpuflow
from gpuflow import cli
from gpuflow.jobs._demos import confirm
from gpuflow.runtime.cluster.clients import local_client
from gpuflow.runtime.planning.resources import local_resources
from gpukernels.pose import HeightCamera, make_rodent, simulate_video


def keypoints(out: Path, **options: Any) -> None:
    """A round spot is its own keypoint."""
    y, x = np.mgrid[:64, :96]
    places = [(30, 25), (60, 40)]
    frames = np.uint8([250 * np.exp(-((x - u) ** 2 + (y - v) ** 2) / 32) for u, v in places])
    gpuflow.find_keypoints(frames, out, **options)
    strongest = [gpuflow.frame_keypoints(out, frame)[0] for frame in range(len(frames))]
    found = [(point["x"], point["y"]) for point in strongest]
    confirm(np.allclose(found, places, atol=0.5), "The keypoints lie on the spots.")


def warp(out: Path, **options: Any) -> None:
    """A half turn is exact."""
    frames = np.random.default_rng(0).integers(0, 4096, (4, 40, 56), np.uint16)
    half_turn = [[-1, 0, 55], [0, -1, 39], [0, 0, 1]]
    gpuflow.warp_stack(frames, out, transforms=[half_turn] * len(frames), **options)
    turned = gpuflow.open_result(out)["aligned"]
    confirm(np.array_equal(turned, frames[:, ::-1, ::-1]), "The frames are turned as by NumPy.")


def label(out: Path, **options: Any) -> None:
    """SciPy numbers regions in the same order."""
    masks = np.uint8(np.random.default_rng(0).random((4, 50, 70)) < 0.55)
    gpuflow.label_regions(masks, out, **options)
    expected = [ndimage.label(mask)[0] for mask in masks]
    confirm(np.array_equal(gpuflow.open_result(out)["labels"], expected), "The labels are SciPy's.")


def score_poses(out: Path, **options: Any) -> None:
    """Each frame is drawn from one of the candidates."""
    rig, camera = make_rodent(), HeightCamera((80, 100), pixel_size=2.0)
    frames, poses = (every[::5] for every in simulate_video(rig, camera, 20))
    gpuflow.score_poses(frames, out, rig=rig, poses=poses, pixel_size=camera.pixel_size, **options)
    best = gpuflow.open_result(out)["best_index"][:, 0]
    confirm(np.array_equal(best, range(len(poses))), "Each frame's own pose scores best.")


def hillslopes(out: Path, **options: Any) -> None:
    """Straight valleys lie 20 rows apart."""
    row, col = np.mgrid[:61, :150]
    dem = 0.4 * abs(row % 20 - 10) - 0.3 * col
    gpuflow.measure_hillslopes(dem, out, threshold=300, pixel_size=2, **options)
    middle = np.s_[12:49, 50:100]
    channel = gpuflow.open_result(out)["channel"][middle]
    confirm(np.array_equal(channel, row[middle] % 20 == 10), "The channels follow the valleys.")


def other_commands(result: Path) -> None:
    """Those that run no job, on a result that the cluster has made."""
    files, keys = result.with_name("files"), result.with_name("keys")
    for words in (
        ["info", result, "--verify"],
        ["plot", result],
        ["export", result, files],
        ["credentials", keys],
    ):
        confirm(cli.main(list(map(str, words))) == 0, f"gpuflow {words[0]} succeeds.")
    stored = gpuflow.open_result(result)["labels"]
    confirm(np.array_equal(np.load(files / "labels.npy"), stored), "The export has the labels.")


def main(folder: str, device: Any, workers: str) -> None:
    """Run them all on one cluster."""
    with local_client(local_resources(device, int(workers), None)) as client:
        for check in (keypoints, warp, label, score_poses, hillslopes):
            check(Path(folder, f"{check.__name__}.zarr"), device=device, client=client)
    other_commands(Path(folder, "label.zarr"))


if __name__ == "__main__":
    main(*sys.argv[1:])
