"""The time and the peak memory of ``gpuflow drainage`` on a DEM far larger than a worker.

The DEM is a GeoTIFF of broad valleys with fine hills on them, so that rivers and lakes cross many
tiles. The peak is that of the largest process, be it the client or a worker.
"""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from _harness import Report, argument_parser, describe_machine, usage_of
from _streamlines import heights
from scipy import ndimage

import gpuflow

LIMIT_BYTES, WORKERS = 2_000_000_000, 2
_BLOCK = 512
_BROAD_SIDE = 1000


def write_dem(path: Path, side: int) -> None:
    """A band at a time."""
    import rasterio

    broad, fine = heights(None, _BROAD_SIDE), heights(None, _BLOCK)
    fine -= np.linspace(fine[0].mean(), fine[-1].mean(), _BLOCK, dtype="f4")[:, None]
    scale = side / (_BROAD_SIDE - 1)
    wide = ndimage.zoom(broad * scale, (1, side / _BROAD_SIDE), order=1)
    place = {"crs": "EPSG:32610", "transform": rasterio.Affine(1, 0, 5e5, 0, -1, 4e6)}
    layout = {"count": 1, "dtype": "float32", "tiled": True, "bigtiff": "if_safer"}
    with rasterio.open(path, "w", "GTiff", side, side, **layout, **place) as file:
        for top in range(0, side, _BLOCK):
            rows = np.arange(top, min(top + _BLOCK, side))
            above, part = np.divmod(rows / scale, 1)
            band = wide[above.astype(int)] * (1 - part[:, None])
            band += wide[above.astype(int) + 1] * part[:, None]
            band += fine[: len(rows)].take(np.arange(side), axis=1, mode="wrap")
            file.write(band.astype("f4"), 1, window=((top, top + len(rows)), (0, side)))


def main(argv: Sequence[str] | None = None) -> None:
    """Run it at a tenth of the cells, and at all of them."""
    options = argument_parser(__doc__, side=20_000).parse_args(argv)
    settings = {"workers": WORKERS, "memory_limit_gb": LIMIT_BYTES / 1e9}
    report = Report("Drainage beyond memory", describe_machine(), settings)
    for side in (round(options.side / 10**0.5), options.side):
        with tempfile.TemporaryDirectory() as folder:
            dem, out = Path(folder, "dem.tif"), Path(folder, "out.zarr")
            write_dem(dem, side)
            command = [sys.executable, "-m", "gpuflow", "drainage", str(dem), str(out), "--quiet"]
            command += ["--device", "cpu", f"--workers={WORKERS}", f"--memory-limit={LIMIT_BYTES}"]
            usage = usage_of(command)
            summary = gpuflow.open_result(out).attrs["summary"]
        report.add_row(
            "the whole command",
            million_cells=side**2 / 1e6,
            seconds=usage.seconds,
            peak_mb=usage.peak_bytes / 1e6,
            raised_percent=100 * summary["cells_raised"] / side**2,
            largest_basin_percent=100 * summary["largest_area"] / side**2,
            links=summary["links"],
        )
    report.at_most("peak, GB", usage.peak_bytes / 1e9, LIMIT_BYTES / 1e9)
    report.publish(options.json)


if __name__ == "__main__":
    main()
