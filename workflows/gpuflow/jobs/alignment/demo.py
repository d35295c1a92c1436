"""The alignment of a simulated, drifting stack."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

import gpuflow
from gpuflow.jobs._demos import confirm
from gpukernels.sift.simulation import drifting_frames

_N_FRAMES, _SIDE = 40, 256
_BLANK_FRAME = 17
_TOLERANCE_PIXELS = 0.01


def demo(folder: Path, name: str, **options: Any) -> tuple[Path, Path]:
    """Align the stack, and compare the matrices with the true motion. `name` is the result's."""
    stack, out, picture = folder / "drifting.zarr", folder / f"{name}.zarr", folder / f"{name}.png"
    print(f"Simulating {_N_FRAMES} drifting 16-bit frames, one of them blank.", flush=True)
    frames, truth = drifting_frames(_N_FRAMES, (_SIDE, _SIDE))
    frames[_BLANK_FRAME] = 0
    gpuflow.ingest(frames, stack, chunks=5, workers=0, overwrite=True, quiet=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "1 of .* could not be registered", gpuflow.GpuflowWarning)
        gpuflow.align_stack(stack, out, **options)

    result = gpuflow.open_result(out)
    good = np.asarray(result["status"]) == 0
    confirm(np.flatnonzero(~good).tolist() == [_BLANK_FRAME], "Only the blank frame is flagged.")
    corners = np.transpose([(x, y, 1) for x in (0, _SIDE - 1) for y in (0, _SIDE - 1)])
    error = np.linalg.norm((np.asarray(result["matrix"]) - truth)[good] @ corners, axis=1).max()
    confirm(error < _TOLERANCE_PIXELS, f"Every corner is within {error:.4f} pixels of the truth.")
    gpuflow.plot(out, picture, overwrite=True)
    return out, picture
