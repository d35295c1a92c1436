"""From simulated frames to photon counts, and to photons placed within their pixels."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

import gpuflow
from gpuflow.jobs._demos import confirm
from gpukernels.histogram.simulation import CU_K_ALPHA
from gpukernels.photons.simulation import Exposure, SmallPixelDetector

_ROWS, _COLS = 48, 64
_N_DARKS, _N_FRAMES = 500, 2000
# In pixels: from the next photon, and from the centre of a pixel at the frame's edge.
_APART, _MARGIN = 4, 1


def demo(folder: Path, **options: Any) -> tuple[Path, Path]:
    """Apply a calibration, and compare the energy and the places with what was put in."""
    print(f"Simulating {_N_FRAMES:,} frames of a {_ROWS} x {_COLS} detector.", flush=True)
    detector = SmallPixelDetector(_ROWS, _COLS)
    run = detector.expose(_N_FRAMES, rate=0.005)
    stack, dark, energy, result = (
        folder / f"{name}.zarr" for name in ("photon-frames", "photon-dark", "energy", "clusters")
    )
    gpuflow.ingest(run.frames, stack, workers=0, overwrite=True, quiet=True)
    gpuflow.measure_pedestal(detector.darks(_N_DARKS), dark, **options)
    maps: dict[str, Any] = {"pedestal": dark, "gain": detector.gain}
    gpuflow.calibrate_frames(stack, energy, sum=100, **maps, **options)
    gpuflow.find_clusters(stack, result, **maps, **options)

    inside = gpuflow.open_result(energy)["energy"][:, _MARGIN:-_MARGIN, _MARGIN:-_MARGIN]
    photons = float(inside.sum().compute(scheduler="sync")) / CU_K_ALPHA
    miss = abs(photons / _is_inside(run, _MARGIN - 0.5).sum() - 1)
    confirm(bool(miss < 0.02), f"The frames' energy is within {miss:.2%} of that of the photons.")

    frames = gpuflow.open_result(result)["cluster_frame"].compute(scheduler="sync").to_numpy()
    found = _points(frames, *gpuflow.photon_positions(result))
    planted = _points(run.frame, run.x, run.y)
    is_alone = KDTree(planted).query(planted, k=2, p=np.inf)[0][:, 1] > _APART
    planted = planted[is_alone & _is_inside(run, _MARGIN)]
    distance, nearest = KDTree(found).query(planted)
    confirm(distance.max() < 0.5, f"All {len(planted):,} isolated photons were found.")
    rms = np.sqrt(np.mean((found[nearest] - planted)[:, 1:] ** 2))
    confirm(rms < 0.05, f"Their x and y are within {rms:.3f} pixels (rms) of the true ones.")
    gpuflow.plot(result, folder / "clusters.png", overwrite=True)
    return result, folder / "clusters.png"


def _is_inside(run: Exposure, margin: float) -> NDArray[np.bool_]:
    along_x = (run.x >= margin) & (run.x <= _COLS - 1 - margin)
    return along_x & (run.y >= margin) & (run.y <= _ROWS - 1 - margin)


def _points(frame: NDArray[Any], x: NDArray[Any], y: NDArray[Any]) -> NDArray[Any]:
    """Frames lie so far apart that no neighbour is in another."""
    return np.column_stack([2 * _APART * frame, x, y])
