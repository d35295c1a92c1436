"""The conventions by which attributes and coordinates place an array on the map."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

#: Places that differ by less than this part of a pixel are the same.
SLACK = 0.01
_DEGREE_NAMES = {"lon", "lat", "longitude", "latitude"}


class Spacing(NamedTuple):
    """Along one axis. `edge` is the outer one of the first cell."""

    edge: float
    step: float
    unit: str


def spacing_of(values: NDArray[Any], unit: str) -> Spacing | None:
    """From the cells' centres, if they are evenly spaced."""
    if values.dtype.kind not in "iuf" or len(values) < 2:
        return None
    centres = values.astype(np.float64)
    even, step = np.linspace(centres[0], centres[-1], len(centres), retstep=True)
    rounding = np.spacing(np.abs(values).max()) if values.dtype.kind == "f" else 0
    if step and np.abs(centres - even).max() <= SLACK * abs(step) + rounding:
        return Spacing(float(centres[0] - step / 2), float(step), unit)
    return None


def are_degrees(names: Iterable[object], *spacings: Spacing | None) -> bool:
    """By the names of the axes, or their units."""
    is_named = any(str(name).lower() in _DEGREE_NAMES for name in names)
    return is_named or any(each and each.unit.startswith("degree") for each in spacings)


def stated_crs(said: Mapping[str, Any]) -> Any:
    """From the attributes of an array and its grid mapping."""
    return next(
        (said[k] for k in ("crs_wkt", "spatial_ref", "crs", "proj:code") if k in said), None
    )


def stated_transform(said: Mapping[str, Any]) -> tuple[float, ...] | None:
    """Likewise, in rasterio's order. Raises TypeError or ValueError unless it is six numbers."""
    if "GeoTransform" in said:
        left, dx, skew_x, top, skew_y, dy = map(float, str(said["GeoTransform"]).split())
        return dx, skew_x, left, skew_y, dy, top
    given = said.get("transform", said.get("spatial:transform"))
    if given is None:
        return None
    if len(numbers := tuple(map(float, given))) not in (6, 9):
        raise ValueError(f"it has {len(numbers)}")
    return numbers[:6]


def transform_of(
    rows: Spacing, cols: Spacing, shape: Sequence[int], stated: Sequence[float] | None
) -> tuple[float, ...]:
    """A stated transform is exact, but is out of date if the array has been cut since."""
    found = (cols.step, 0.0, cols.edge, 0.0, rows.step, rows.edge)
    reach = np.array([shape[1], 1, 1, 1, shape[0], 1])
    slack = SLACK * min(abs(rows.step), abs(cols.step))
    if stated is not None and np.abs(np.subtract(stated, found) * reach).max() <= slack:
        return tuple(stated)
    return found
