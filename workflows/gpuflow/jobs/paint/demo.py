"""A generated cut, painted from its first drawing."""

from pathlib import Path
from typing import Any

import gpuflow
from gpuflow.jobs._demos import confirm
from gpukernels.paint import accuracy, cartoon

_N_DRAWINGS = 6


def demo(folder: Path, **options: Any) -> tuple[Path, Path]:
    """Paint the cut, and compare it with the colours that it was drawn with."""
    out = folder / "painted.zarr"
    print(f"Drawing a cut of {_N_DRAWINGS} drawings, with the first as its key.", flush=True)
    lines, truth = cartoon(_N_DRAWINGS, (480, 560), seed=101)
    gpuflow.paint_frames(lines, out, keys={1: truth[0]}, **options)

    painted = gpuflow.open_result(out)["painted"].compute(scheduler="synchronous").to_numpy()
    found = accuracy(lines[1:], painted[1:], truth[1:])
    confirm(
        min(found.segments, found.foreground) >= 0.85,
        f"{found.segments:.0%} of the regions, and {found.foreground:.1%} of the figure's area, "
        "have their true colour.",
    )
    gpuflow.plot(out, folder / "paint.png", overwrite=True)
    return out, folder / "paint.png"
