"""Where a raster's cells lie on the map."""

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.placing import SLACK
from gpuflow.io.projections import Projection, load_rasterio
from gpuflow.io.readers.labels import GRID_MAPPING
from gpuflow.io.result import Output

if TYPE_CHECKING:
    import xarray as xr

__all__ = ["Grid", "load_rasterio"]

# A map whose lengths are this true is taken at its word, so that cells of 1 m have 1 m².
_TRUE_IF_CONFORMAL = 0.01
_TRUE_IF_EQUAL_AREA = 0.02
# Lengths or areas that differ by less than this are equal, for telling those two kinds.
_EQUAL = 0.003
_MOST_ERROR_ALONG_A_ROW = 0.025
# Of the angle at a cell's corner: 84 degrees, at which a diagonal is 5% off.
_LEAST_SINE = 0.995
_PROBES_PER_SIDE = 9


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
        Of x and y. They are ``"pixel"`` if nothing placed the raster.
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

    @property
    def ground_units(self) -> str:
        """Of `ground_sides`: metres, or with no CRS `units`."""
        return "m" if self.crs else self.units

    def ground_sides(self) -> NDArray[np.float64]:
        """``(rows, 2)``: a cell's sides on the ground, along its row and along its column.

        Their product is its area. Raises `InputError` if one pair cannot stand for a whole row.
        """
        return np.array(np.broadcast_to(_ground_sides(self), (self.shape[0], 2)), order="C")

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


@lru_cache(maxsize=8)
def _ground_sides(grid: Grid) -> NDArray[np.float64]:
    """For each row, or one pair for all."""
    if not grid.crs:
        return np.array(grid.pixel_sides)
    projection = Projection(grid.crs)
    sides: NDArray[np.float64] = np.array(grid.pixel_sides) * projection.unit_size
    if projection.is_geographic:
        return sides * projection.metres_per_radian(_latitudes(grid, projection))
    if not projection.is_projected:  # a site's own grid
        return sides
    try:
        return sides * _stretch_by_row(grid, projection)
    except InputError:
        raise
    except ValueError:
        raise InputError(
            f"The DEM, with a corner at {grid.corner[0]:.10g}, {grid.corner[1]:.10g}, reaches "
            "beyond where its projection is defined; give the right one with --crs, or crop it."
        ) from None


def _centres(grid: Grid, axis: int, cells: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray((cells + 0.5) * grid.pixel_size[axis] + grid.corner[axis], np.float64)


def _latitudes(grid: Grid, projection: Projection) -> NDArray[np.float64]:
    """Of the rows, in radians."""
    y = _centres(grid, 1, np.arange(grid.shape[0]))
    latitudes, side = y * projection.unit_size, grid.pixel_sides[1] * projection.unit_size
    if np.abs(latitudes).max() > np.pi / 2 + SLACK * side:
        raise InputError(
            f"The DEM's CRS is in degrees, but its latitudes reach {y[np.abs(y).argmax()]:.10g}, "
            "beyond the pole; give the right CRS with --crs."
        )
    # Of a row that is centred on a pole, only one half exists.
    highest = np.pi / 2 - side / 8
    return np.asarray(np.clip(latitudes, -highest, highest))


def _stretch_by_row(grid: Grid, projection: Projection) -> NDArray[np.float64]:
    """Metres on the ground for a metre of the map, along the rows and along the columns."""
    rows, cols = grid.shape
    x = _centres(grid, 0, np.linspace(0, cols - 1, _PROBES_PER_SIDE))
    y = _centres(grid, 1, np.linspace(0, rows - 1, _PROBES_PER_SIDE))
    probes = east, north, area = projection.stretch(x, y[:, None])
    error = np.abs(probes[:2] - 1).max()
    if np.abs(east / north - 1).max() < _EQUAL and error <= _TRUE_IF_CONFORMAL:
        return np.ones(2)
    if np.abs(area - 1).max() < _EQUAL and error <= _TRUE_IF_EQUAL_AREA:
        return np.ones(2)
    middle = _PROBES_PER_SIDE // 2
    along_rows = np.abs(probes[:2] / probes[:2, :, middle, None] - 1).max()
    if along_rows <= _MOST_ERROR_ALONG_A_ROW and (area / (east * north)).min() >= _LEAST_SINE:
        east, _, area = projection.stretch(x[[middle]], _centres(grid, 1, np.arange(rows)))
        return np.stack([east, area / east], axis=-1)
    longitude, latitude = np.degrees(projection.angles(x[[middle]], y[[middle]]))[:, 0]
    # Degrees hold at any size, but their cells grow too narrow near a pole.
    target = "EPSG:4326"
    if abs(latitude) > 70 or not projection.is_on_earth:
        radius = projection.metres_per_radian(np.zeros(1))[0, 0]
        globe = "+datum=WGS84" if projection.is_on_earth else f"+R={radius:.0f}"
        target = f"'+proj=laea +lat_0={latitude:.2f} +lon_0={longitude:.2f} {globe}'"
    raise InputError(
        "The DEM's projection distorts its cells, by a shear or a scale that changes along the "
        f"rows; reproject it with: gdalwarp -t_srs {target} -r bilinear -dstnodata -9999 "
        "-ot Float32 dem.tif reprojected.tif"
    )
