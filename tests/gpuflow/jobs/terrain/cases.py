"""Small runs of the streamline workflows."""

from pathlib import Path

import numpy as np


def _dem(folder: Path, scale: int) -> str:
    """Valleys that run along the rows, so that more rows make more lines of the same length."""
    row, col = np.mgrid[: 160 * scale, :240]
    noise = np.random.default_rng(0).normal(size=row.shape)
    np.save(folder / "dem.npy", (3 * np.cos(row / 6) - 0.2 * col + 0.05 * noise).astype("float32"))
    return str(folder / "dem.npy")


def drainage(folder: Path, scale: int = 1) -> list[str]:
    return ["drainage", _dem(folder, scale), "{out}", "--channel-area", "50", "--tile-size", "128"]


def streamlines(folder: Path, scale: int = 1) -> list[str]:
    return ["streamlines", _dem(folder, scale), "{out}", "--jitter", "0.1", "--n-paths", "50"]


def hillslopes(folder: Path, scale: int = 1) -> list[str]:
    return ["hillslopes", _dem(folder, scale), "{out}", "--threshold", "100"]


CASES = {"drainage": drainage, "streamlines": streamlines, "hillslopes": hillslopes}
