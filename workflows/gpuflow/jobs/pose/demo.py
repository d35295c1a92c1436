"""Tracking a simulated rodent in raw depth video."""

from pathlib import Path
from typing import Any

import numpy as np

import gpuflow
from gpuflow.jobs._demos import confirm
from gpukernels.pose import HeightCamera, make_rodent, simulate_video, skin

_N_FRAMES = 96
_CAMERA = HeightCamera((160, 200), pixel_size=2.0)
_FLOOR_MM = 650
_SCALE = 1.1
_TOLERANCE_MM = 1.0


def demo(folder: Path, **options: Any) -> tuple[Path, Path]:
    """Track with nothing but the pixel size, and compare with the true poses."""
    video, out = folder / "depth.zarr", folder / "track.zarr"
    print(f"Simulating {_N_FRAMES} depth frames of a rodent that runs round an arena.", flush=True)
    rig = make_rodent()
    heights, poses = simulate_video(rig, _CAMERA, _N_FRAMES, scale=_SCALE, roam=85)
    depth = np.nan_to_num(np.rint(_FLOOR_MM - heights)).astype(np.uint16)
    gpuflow.ingest(depth, video, chunks=24, workers=0, overwrite=True, quiet=True)

    size = _CAMERA.pixel_size
    gpuflow.track_pose(video, out, pixel_size=size, segment=24, overlap=2, **options)
    found = gpuflow.open_result(out)["pose"].to_numpy()
    error = np.linalg.norm(skin(rig, found, device="cpu") - skin(rig, poses, device="cpu"), axis=-1)
    confirm(
        error.mean() < _TOLERANCE_MM,
        f"The fitted vertices are on average {error.mean():.2f} mm from the true ones.",
    )
    gpuflow.plot(out, folder / "pose.png", overwrite=True)
    return out, folder / "pose.png"
