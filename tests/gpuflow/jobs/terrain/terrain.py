"""DEMs on disk, and reading results back."""

import dask
import numpy as np

from tests.gpukernels.streamlines.reference import hills

DEM = hills((22, 27))
# Nodata that reaches the border is outside, as it is for the kernels.
DEM[8:11, :14] = DEM[17:, 20] = DEM[0, 5] = np.nan
#: Pixels of 2 x 3 m in UTM zone 10 north.
PLACE = {"transform": (2, 0, 500_000, 0, -3, 4_000_000), "crs": "EPSG:32610"}
QUIET = {"workers": 0, "quiet": True}


def write_geotiff(path, values, transform=PLACE["transform"], crs=PLACE["crs"], **profile):
    import rasterio  # here, since a GPU host may lack it

    bands = values.reshape(-1, *values.shape[-2:])
    profile |= dict(zip(("count", "height", "width"), bands.shape, strict=True))
    profile |= {"crs": crs, "transform": transform and rasterio.Affine(*transform)}
    with rasterio.open(path, "w", driver="GTiff", dtype=values.dtype, **profile) as file:
        file.write(bands)
    return path


def on_map(points):
    return (np.asarray(points) + 0.5) * (2, -3) + (500_000, 4_000_000)


def loaded(result):
    with dask.config.set(scheduler="sync"):
        return result.load()


def assert_same_result(first, second):
    assert loaded(first).equals(loaded(second))
    assert first.attrs["summary"] == second.attrs["summary"]
