"""Drainage on a real DEM: the Jacksboro Fault, Tennessee, which matplotlib ships."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.cbook import get_sample_data
from numpy.typing import NDArray
from scipy import ndimage

import gpuflow
from gpuflow.jobs._demos import confirm

# In degrees: cells of 3 arc seconds, and the north-west corner.
_CELL, _WEST, _NORTH = 1 / 1200, -84.41375, 36.73291667
_CHANNEL_AREA = 500_000
_WGS84_POLAR_RADIUS, _WGS84_ECCENTRICITY = 6_356_752.314245, 0.0818191908426
# The cells' sides in metres, for when no rasterio is there to read a CRS.
_PIXEL_SIZE = (74.57, -92.48)


def demo(folder: Path, **options: Any) -> tuple[Path, Path]:
    """Drain the DEM, and hold the result against answers that are found in other ways."""
    sample: Any = get_sample_data("jacksboro_fault_dem.npz")
    with sample:
        dem = sample["elevation"]
    rows, cols = dem.shape
    print(f"Draining the {rows} x {cols} cells of a DEM of Tennessee.", flush=True)
    place: dict[str, Any] = {"pixel_size": _PIXEL_SIZE}
    if find_spec("rasterio"):
        place = {"transform": (_CELL, 0, _WEST, 0, -_CELL, _NORTH), "crs": "EPSG:4326"}
    out, picture = folder / "drainage.zarr", folder / "drainage.png"
    gpuflow.measure_drainage(dem, out, channel_area=_CHANNEL_AREA, **place, **options)

    result = gpuflow.open_result(out).load(scheduler="threads")
    confirm(
        np.array_equal(result["elevation"], _flooded(dem)),
        "Every depression is filled to the height at which a slowly falling flood leaves it.",
    )
    whole = _ground_area(_NORTH - rows * _CELL, _NORTH, cols * _CELL)
    leaving = float(result["area"].where(result["receiver"] == 0).sum())
    confirm(
        abs(leaving / whole - 1) < 1e-4,
        f"The water that leaves comes from {whole / 1e6:.1f} km2, the DEM's area on the ellipsoid.",
    )
    order, to = result["link_order"].to_numpy(), result["link_to"].to_numpy()
    streams = np.bincount(order[(to < 0) | (order[to] > order)])[1:]
    ratio = np.exp(-np.polyfit(range(len(streams)), np.log(streams), 1)[0])
    confirm(
        3 < ratio < 5,
        f"Each order has {ratio:.1f} times the streams of the next; real networks have 3 to 5.",
    )
    gpuflow.plot(result, picture, overwrite=True)
    return out, picture


def _flooded(dem: NDArray[Any]) -> NDArray[Any]:
    """Cover all but the border with water, and let it run off a cell at a time."""
    water = dem.copy()
    water[1:-1, 1:-1] = dem.max()
    while not np.array_equal(water, lower := np.maximum(dem, ndimage.minimum_filter(water, 3))):
        water = lower
    return water


def _ground_area(south: float, north: float, width: float) -> float:
    """Square metres of WGS 84 between two parallels, over `width` degrees of longitude."""
    e, sines = _WGS84_ECCENTRICITY, np.sin(np.radians([south, north]))
    zones = sines / (1 - (e * sines) ** 2) + np.arctanh(e * sines) / e
    return float(_WGS84_POLAR_RADIUS**2 * np.radians(width) * (zones[1] - zones[0]) / 2)
