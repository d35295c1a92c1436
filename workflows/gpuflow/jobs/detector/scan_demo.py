"""From a simulated threshold scan to threshold and noise maps."""

from pathlib import Path
from typing import Any

import numpy as np

import gpuflow
from gpuflow.jobs._demos import confirm
from gpukernels.histogram.scan_simulation import CountingDetector

_ROWS, _COLS = 64, 96
_N_STEPS = 100
_DEAD = (slice(20, 23), slice(40, 44))


def demo(folder: Path, **options: Any) -> tuple[Path, Path]:
    """Fit a scan that runs into the noise edge, and compare the result with what was put in."""
    print(f"Simulating {_N_STEPS} thresholds of a {_ROWS} x {_COLS} photon counter.", flush=True)
    detector = CountingDetector(_ROWS, _COLS)
    frames = detector.scan(np.arange(_N_STEPS), photons=3000, noise_counts=1e6)
    is_dead = np.zeros((_ROWS, _COLS), bool)
    is_dead[_DEAD] = True
    frames[:, is_dead] = 0
    scan, result, picture = folder / "scan.zarr", folder / "scurves.zarr", folder / "scurves.png"
    gpuflow.ingest(frames, scan, workers=0, overwrite=True, quiet=True)
    gpuflow.fit_scurves(scan, result, values=(0, 1), **options)

    fit = gpuflow.open_result(result).drop_dims("scan_value").compute(scheduler="sync")
    confirm(
        np.array_equal(fit["bad_pixels"] != 0, is_dead),
        f"The {is_dead.sum()} dead pixels were found, and no others.",
    )
    misses = (fit["threshold"].to_numpy() - detector.threshold)[~is_dead]
    rms = np.sqrt(np.mean(misses**2)) / detector.energy
    confirm(rms < 0.01, f"The thresholds are within {rms:.2%} (rms) of the true ones.")
    pulls = np.sqrt(np.mean((misses / fit["threshold_error"].to_numpy()[~is_dead]) ** 2))
    confirm(pulls < 1.25, f"Their misses are {pulls:.2f} times the quoted errors.")
    gpuflow.plot(result, picture, overwrite=True)
    return result, picture
