"""Where a raster's cells lie on the map."""

from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import import_extra
from gpuflow.io.readers.labels import GRID_MAPPING
from gpuflow.io.result import Output

if TYPE_CHECKING:
    import xarray as xr


def load_rasterio(purpose: str) -> ModuleType:
    """Import rasterio, or say how to install it."""
    import_extra("rasterio.warp", "geotiff", purpose)
    return import_extra("rasterio", "geotiff", purpose)


@dataclass(frozen=True)
class Grid:
    """A raster's shape and place. It is not rotated.

    Attributes
    ----------
    corner
        The x and y of the outer corner of the first cell.
    pixel_size
        The change in x from column to column, and in y from row to row.
    crs
        As WKT, if known.
    units
        Of x, y and lengths. They are ``"pixel"`` if nothing placed the raster.
    """

    shape: tuple[int, int]
    corner: tuple[float, float]
    pixel_size: tuple[float, float]
    crs: str | None
    units: str

    @classmethod
    def of_result(cls, result: "xr.Dataset") -> Self:
        """The grid of a result's rasters."""
        attrs = result[GRID_MAPPING].attrs
        left, dx, _, top, _, dy = map(float, attrs["GeoTransform"].split())
        shape = (result.sizes["y"], result.sizes["x"])
        return cls(shape, (left, top), (dx, dy), attrs.get("crs_wkt"), result["x"].attrs["units"])

    @property
    def transform(self) -> tuple[float, ...]:
        """The six numbers of a rasterio ``Affine``."""
        (left, top), (dx, dy) = self.corner, self.pixel_size
        return dx, 0.0, left, 0.0, dy, top

    @property
    def pixel_sides(self) -> tuple[float, float]:
        """`pixel_size` without its signs."""
        return abs(self.pixel_size[0]), abs(self.pixel_size[1])

    @property
    def cell_area(self) -> float:
        """In square map units."""
        return abs(self.pixel_size[0] * self.pixel_size[1])

    def to_map(self, points: NDArray[Any]) -> NDArray[np.float64]:
        """From ``(n, 2)`` columns and rows to x and y."""
        on_map: NDArray[np.float64] = (points + 0.5) * self.pixel_size + self.corner
        return on_map

    def to_pixels(self, points: NDArray[Any]) -> NDArray[np.float64]:
        """From ``(n, 2)`` x and y to columns and rows."""
        in_pixels: NDArray[np.float64] = (points - np.array(self.corner)) / self.pixel_size - 0.5
        return in_pixels

    def coordinates(self) -> list[Output]:
        """``x`` and ``y`` of the cell centres, and `GRID_MAPPING`."""
        (left, top), (dx, dy) = self.corner, self.pixel_size
        attrs = {"GeoTransform": f"{left!r} {dx!r} 0.0 {top!r} 0.0 {dy!r}"}
        attrs |= {"crs_wkt": self.crs} if self.crs else {}
        axes = zip("xy", self.shape[::-1], self.corner, self.pixel_size, strict=True)
        return [
            *(
                Output.coordinate(name, (np.arange(n) + 0.5) * size + start, units=self.units)
                for name, n, start, size in axes
            ),
            Output(GRID_MAPPING, (), (), "int32", (), attrs, np.array(0), is_coordinate=True),
        ]
