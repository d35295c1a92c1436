"""The terrain that the streamline benchmarks trace on."""

import argparse
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpuflow.jobs.terrain.inputs import open_dem
from gpukernels.streamlines import FlowField


def add_dem_option(parser: argparse.ArgumentParser) -> None:
    """Let a real DEM take the place of the generated one."""
    parser.add_argument("--dem", type=Path, metavar="FILE", help="default: generated, --side wide")


def heights(dem: Path | None, side: int) -> NDArray[np.float32]:
    """A DEM from a file, or fractal hills on a regional slope, with pits to fill."""
    if dem is not None:
        raster = open_dem(dem)
        return raster.fetch(raster.whole)[0]
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))
    spectrum = np.fft.rfft2(np.random.default_rng(0).normal(size=(side, side)))
    hills = np.fft.irfft2(spectrum / np.hypot(frequency, 1 / 150) ** 2.4, (side, side))
    hills *= 0.2 / np.gradient(hills, axis=0).std()
    return (200 + hills + 0.15 * np.arange(side)[:, None]).astype(np.float32)


def rows_of_seeds(field: FlowField, every: int) -> NDArray[np.float64]:
    """The cell centres of every so many rows, in raster order."""
    rows, cols = np.nonzero(field.inside[::every])
    return np.column_stack([cols, rows * every]).astype(np.float64)
