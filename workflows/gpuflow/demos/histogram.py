"""Histograms of simulated detector frames."""

from pathlib import Path
from typing import Any

import numpy as np

import gpuflow
from gpuflow.demos import confirm
from gpuflow.jobs.simulation import photon_frames

_SHAPE = (4000, 128, 128)
_N_BINS = 512
_CHECKED_PIXELS = 256


def demo(folder: Path, **options: Any) -> tuple[Path, Path]:
    """Histogram each pixel, and compare some with NumPy."""
    stack, out = folder / "frames.zarr", folder / "histogram.zarr"
    print(
        f"Simulating {_SHAPE[0]} frames of a {_SHAPE[1]} x {_SHAPE[2]} X-ray detector.", flush=True
    )
    frames = photon_frames(_SHAPE)
    gpuflow.ingest(frames, stack, chunks=250, workers=0, overwrite=True, quiet=True)
    gpuflow.pixel_histogram(stack, out, n_bins=_N_BINS, xmin=-0.5, xmax=_N_BINS - 0.5, **options)

    counts = np.asarray(gpuflow.open_result(out)["counts"])
    pixels = np.random.default_rng(0).integers(frames.shape[1:], size=(_CHECKED_PIXELS, 2))
    expected = [np.bincount(frames[:, r, c], minlength=_N_BINS)[:_N_BINS] for r, c in pixels]
    confirm(
        np.array_equal(counts[tuple(pixels.T)], expected),
        f"The counts of {_CHECKED_PIXELS} random pixels equal NumPy's.",
    )
    gpuflow.plot(out, folder / "histogram.png")
    return out, folder / "histogram.png"
