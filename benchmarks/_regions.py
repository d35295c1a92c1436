"""The masks that the labelling benchmarks share."""

from pathlib import Path

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.paint.simulation import cartoon

LINE_ART, NOISE = "line art", "50% noise"


def masks(rows: int, cols: int, drawing: Path | None = None) -> dict[str, HostArray]:
    """The paper of a busy drawing, or of `drawing` scaled to the size, and noise."""
    if drawing is None:
        paper = cartoon(1, (rows, cols), creatures=4, line_width=3).lines[0, ..., 3] == 0
    else:
        from PIL import Image

        image = Image.open(drawing).convert("RGBA").resize((cols, rows), Image.Resampling.NEAREST)
        pixels = np.asarray(image)
        paper = (pixels[..., 3] == 0) | (pixels == 255).all(axis=-1)
    return {LINE_ART: paper, NOISE: np.random.default_rng(0).random((rows, cols)) < 0.5}
