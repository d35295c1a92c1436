"""From simulated single-photon frames to gain, noise and bad-pixel maps."""

from pathlib import Path
from typing import Any

import numpy as np

import gpuflow
from gpuflow.jobs._demos import confirm
from gpukernels.histogram.simulation import CU_K_ALPHA, Detector

_SHAPE = (10_000, 64, 96)
_N_DARKS = 1000
_BINS: dict[str, Any] = {"n_bins": 200, "xmin": -50, "xmax": 350}
_CHECKED_PIXELS = 256


def demo(folder: Path, **options: Any) -> tuple[Path, Path]:
    """Calibrate a simulated detector, and compare the result with what was put in."""
    n_frames, rows, cols = _SHAPE
    darks, stack, pedestal, histogram, fit = (
        folder / f"{name}.zarr" for name in ("darks", "frames", "pedestal", "histogram", "fit")
    )
    print(
        f"Simulating {_N_DARKS:,} dark and {n_frames:,} lit frames of a {rows} x {cols} "
        "X-ray detector.",
        flush=True,
    )
    detector = Detector(rows, cols)
    frames = detector.frames(n_frames)
    for run, store in ((detector.darks(_N_DARKS), darks), (frames, stack)):
        gpuflow.ingest(run, store, chunks=500, workers=0, overwrite=True, quiet=True)

    gpuflow.measure_pedestal(darks, pedestal, **options)
    gpuflow.pixel_histogram(stack, histogram, pedestal=pedestal, **_BINS, **options)
    gpuflow.fit_peaks(histogram, fit, energy=CU_K_ALPHA, **options)

    _check_counts(frames, _read(pedestal, "pedestal"), _read(histogram, "counts"))
    healthy = detector.faults == 0
    misses = (_read(fit, "gain") - detector.gain)[healthy]
    rms = np.sqrt(np.mean((misses / detector.gain[healthy]) ** 2))
    confirm(rms < 0.005, f"The gains are within {rms:.2%} (rms) of the true ones.")
    pulls = np.sqrt(np.mean((misses / _read(fit, "gain_error")[healthy]) ** 2))
    confirm(0.8 < pulls < 1.25, f"Their scatter is {pulls:.2f} times the quoted errors.")
    bad = _read(fit, "bad_pixels")
    planted = ", ".join(
        f"{np.count_nonzero(detector.faults == kind)} {kind.name}".lower()
        for kind in (gpuflow.BadPixel.DEAD, gpuflow.BadPixel.HOT, gpuflow.BadPixel.NOISY)
    )
    confirm(
        np.array_equal(bad & detector.faults, detector.faults) and not bad[healthy].any(),
        f"The planted bad pixels ({planted}) were all found, and no others.",
    )
    gpuflow.plot(fit, folder / "fit.png", overwrite=True)
    return fit, folder / "fit.png"


def _read(result: Path, name: str) -> np.ndarray[Any, Any]:
    return gpuflow.open_result(result)[name].compute(scheduler="sync").to_numpy()


def _check_counts(frames: Any, pedestal: Any, counts: Any) -> None:
    rows, cols = np.random.default_rng(0).integers(frames.shape[1:], size=(_CHECKED_PIXELS, 2)).T
    n_bins = _BINS["n_bins"]
    edges = np.linspace(_BINS["xmin"], _BINS["xmax"], n_bins + 1)
    slots = np.searchsorted(edges, frames[:, rows, cols] - pedestal[rows, cols], side="right")
    expected = [np.bincount(pixel, minlength=n_bins + 2)[1:-1] for pixel in slots.T]
    confirm(
        np.array_equal(counts[rows, cols], expected),
        f"The counts of {_CHECKED_PIXELS} random pixels equal NumPy's.",
    )
