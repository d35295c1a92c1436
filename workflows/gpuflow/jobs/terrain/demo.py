"""Streamlines on a real DEM: the Jacksboro Fault, Tennessee, which matplotlib ships."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.cbook import get_sample_data

import gpuflow
from gpuflow.jobs._demos import confirm

# The DEM's cells are 3 arc seconds a side. At 36.6 degrees north that is, in metres:
_PIXEL_SIZE = (74.5, -92.5)


def demo(folder: Path, **options: Any) -> tuple[Path, Path]:
    """Trace both ways from every cell, and check that all water leaves and none is lost."""
    sample: Any = get_sample_data("jacksboro_fault_dem.npz")
    with sample:
        dem = sample["elevation"]
    rows, cols = dem.shape
    print(f"Tracing from each of the {rows} x {cols} cells of a DEM of Tennessee.", flush=True)
    out, picture = folder / "streamlines.zarr", folder / "streamlines.png"
    gpuflow.trace_streamlines(dem, out, pixel_size=_PIXEL_SIZE, **options)

    result = gpuflow.open_result(out)
    confirm(
        gpuflow.streamline_summary(result).loc["down", "edge"] == dem.size,
        f"All {dem.size:,} downslope lines reach the edge.",
    )
    confirm(
        np.allclose(result["sca"].astype(float).sum(("y", "x")), result["length"].sum("seed")),
        "The catchment areas add up to the length of the lines.",
    )
    gpuflow.plot(result, picture, overwrite=True)
    return out, picture
