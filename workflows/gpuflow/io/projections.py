"""What a coordinate reference system says about lengths on the ground."""

from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import import_extra

_FOOT = 0.3048
_EARTH_RADIUS_M = 6_371_000
_METRES_BY_NAMES = {
    "m metre meter": 1.0,
    "dm decimetre decimeter": 0.1,
    "cm centimetre centimeter": 0.01,
    "mm millimetre millimeter": 0.001,
    "km kilometre kilometer": 1000.0,
    "ft foot feet internationalfoot internationalfeet footinternational": _FOOT,
    "usft ftus footus usfoot usfeet ussurveyfoot ussurveyfeet": 1200 / 3937,
    "fathom": 6 * _FOOT,
}
_METRES = {name: size for names, size in _METRES_BY_NAMES.items() for name in names.split()}
# Long enough that the error of an iterated inverse projection does not count.
_PROBE_M = 10.0


def load_rasterio(purpose: str) -> ModuleType:
    """Import rasterio, or say how to install it."""
    import_extra("rasterio.warp", "geotiff", purpose)
    return import_extra("rasterio", "geotiff", purpose)


def metres_in(unit: object) -> float | None:
    """The size of a unit of length, by any of its usual names."""
    name = "".join(filter(str.isalpha, str(unit).lower()))
    return _METRES.get(name.removesuffix("s"), _METRES.get(name))


class Projection:
    """A CRS, given as WKT.

    Attributes
    ----------
    is_geographic
        Whether x and y are angles.
    unit_name, unit_size
        Of x and y. The size is in radians or metres.
    """

    def __init__(self, wkt: str) -> None:
        self._rasterio = load_rasterio("A coordinate reference system")
        crs = self._rasterio.crs.CRS.from_wkt(wkt)
        self._parts = _parts_of(crs.to_dict(projjson=True))
        self.is_geographic: bool = crs.is_geographic
        self.is_projected: bool = crs.is_projected
        self.unit_name: str = crs.units_factor[0]
        self.unit_size: float = crs.units_factor[1]

    @property
    def is_on_earth(self) -> bool:
        """Whether the globe has the size of ours."""
        return abs(self._ellipsoid()[0] / _EARTH_RADIUS_M - 1) < 0.01

    @property
    def metres_per_height(self) -> float:
        """The unit of the vertical axis. Without one, a map in feet has its heights in feet."""
        for part in self._parts:
            for axis in part.get("coordinate_system", {}).get("axis", ()):
                if axis["direction"] in ("up", "down"):
                    return _size_of(axis.get("unit", "metre"))
        is_in_feet = not self.is_geographic and abs(self.unit_size - _FOOT) < 1e-3
        return self.unit_size if is_in_feet else 1.0

    def metres_per_radian(self, latitudes: NDArray[np.float64]) -> NDArray[np.float64]:
        """``(..., 2)``: east and north, at latitudes in radians."""
        radius, eccentricity_squared = self._ellipsoid()
        k = 1 - eccentricity_squared * np.sin(latitudes) ** 2
        east = radius * np.cos(latitudes) / np.sqrt(k)
        return np.stack([east, radius * (1 - eccentricity_squared) / k**1.5], axis=-1)

    def stretch(self, x: NDArray[np.float64], y: NDArray[np.float64]) -> NDArray[np.float64]:
        """``(3, ...)``: on the ground, the lengths of a map metre along x and y, and their area.

        Raises ValueError where the projection is not defined.
        """
        x, y = np.broadcast_arrays(x, y)
        half = _PROBE_M / self.unit_size / 2
        along_x = (self._in_space(x + half, y) - self._in_space(x - half, y)) / _PROBE_M
        along_y = (self._in_space(x, y + half) - self._in_space(x, y - half)) / _PROBE_M
        return np.asarray(np.linalg.norm([along_x, along_y, np.cross(along_x, along_y)], axis=-1))

    def angles(self, x: NDArray[np.float64], y: NDArray[np.float64]) -> NDArray[np.float64]:
        """``(2, ...)``: longitude and latitude, in radians, of points of a projected map."""
        from_dict = self._rasterio.crs.CRS.from_dict
        # The map's own globe, since no shift of datum is wanted, and it need not be the Earth.
        base = self._parts[0]["base_crs"]
        axes = [
            {"name": name, "abbreviation": name[:3], "direction": direction, "unit": "degree"}
            for name, direction in (("longitude", "east"), ("latitude", "north"))
        ]
        globe = {key: value for key, value in base.items() if key != "id"}
        globe["type"] = "GeographicCRS"
        globe["coordinate_system"] = {"subtype": "ellipsoidal", "axis": axes}
        systems = from_dict(self._parts[0]), from_dict(globe)
        try:
            found = np.array(self._rasterio.warp.transform(*systems, x.ravel(), y.ravel()))
        except Exception as error:  # GDAL's errors have no public base class.
            raise ValueError(str(error)) from error
        if not np.isfinite(found).all():
            raise ValueError("a point has no longitude and latitude")
        return np.asarray(np.radians(found).reshape(2, *x.shape))

    def _in_space(self, x: NDArray[np.float64], y: NDArray[np.float64]) -> NDArray[np.float64]:
        """Metres from the globe's centre, in which poles and the date line are nothing special."""
        longitude, latitude = self.angles(x, y)
        radius, eccentricity_squared = self._ellipsoid()
        normal = radius / np.sqrt(1 - eccentricity_squared * np.sin(latitude) ** 2)
        from_axis = normal * np.cos(latitude)
        up = normal * (1 - eccentricity_squared) * np.sin(latitude)
        return np.stack([from_axis * np.cos(longitude), from_axis * np.sin(longitude), up], axis=-1)

    def _ellipsoid(self) -> tuple[float, float]:
        """The equator's radius in metres, and the square of the eccentricity."""
        crs = self._parts[0]
        while "base_crs" in crs:
            crs = crs["base_crs"]
        shape = (crs.get("datum") or crs["datum_ensemble"])["ellipsoid"]
        radius = _in_metres(shape.get("radius") or shape["semi_major_axis"])
        if inverse := shape.get("inverse_flattening"):
            return radius, (2 - 1 / inverse) / inverse
        return radius, 1 - (_in_metres(shape.get("semi_minor_axis", radius)) / radius) ** 2


def _parts_of(crs: dict[str, Any]) -> list[dict[str, Any]]:
    """The horizontal system and any vertical one, from PROJJSON."""
    if "source_crs" in crs:
        return _parts_of(crs["source_crs"])
    return [part for each in crs.get("components", ()) for part in _parts_of(each)] or [crs]


def _size_of(unit: str | dict[str, Any]) -> float:
    return 1.0 if isinstance(unit, str) else float(unit["conversion_factor"])


def _in_metres(length: float | dict[str, Any]) -> float:
    return float(length["value"] * _size_of(length["unit"]) if isinstance(length, dict) else length)
