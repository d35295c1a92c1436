"""What a Zarr array and the group around it say, by xarray's conventions or by OME's."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import zarr

from gpuflow.io import zarr_internals
from gpuflow.io.description import Description, PixelSize, in_seconds
from gpuflow.io.readers.labels import Coordinate, coordinate_names, labelled
from gpuflow.io.readers.layout import Layout

# Before version 0.3, OME-Zarr had these five and did not name them.
_OME_AXES = "tczyx"
_NAMES_OF_OME_TYPES = {"channel": "c", "time": "t"}


def multiscale_of(group: Any) -> dict[str, Any] | None:
    """The first image of an OME-Zarr group."""
    images = group.attrs.get("ome", group.attrs).get("multiscales")
    return dict(images[0]) if images else None


class Labels:
    """Those of the array that is called `name` in `group`, which may be None.

    Attributes
    ----------
    names
        Of its axes, as far as they are known.
    """

    def __init__(self, array: Any, group: Any, name: str) -> None:
        self._array = array
        self._group: Any = group if isinstance(group, zarr.Group) else None
        self._image = (self._group is not None and multiscale_of(group)) or {}
        levels = self._image.get("datasets", ())
        self._level = next((level for level in levels if level.get("path") == name), None)
        self._axes: list[dict[str, Any]] = []
        self.names = _dims(array)
        if self._level is not None:
            axes = self._image.get("axes") or _OME_AXES[-array.ndim :]
            self._axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in axes]
            self.names = tuple(
                _NAMES_OF_OME_TYPES.get(a.get("type", ""), a["name"]) for a in self._axes
            )

    def description(self, location: str, layout: Layout) -> Description:
        """All that they say."""
        attrs = dict(self._array.attrs)
        # In version 2, xarray keeps its mark as the fill value. To everyone else that is 0.
        if "_ARRAY_DIMENSIONS" in attrs and self._array.fill_value:
            attrs.setdefault("_FillValue", self._array.fill_value)
        found = labelled(location, layout, attrs, self._coordinates())
        return found if self._level is None else self._with_ome(found, layout, self._level)

    def _coordinates(self) -> dict[str, Coordinate]:
        if self._group is None or self._level is not None or not any(self.names):
            return {}
        found, sizes = {}, dict(zip(self.names, self._array.shape, strict=False))
        for name in coordinate_names(self.names, self._array.attrs, self._group.attrs):
            node = self._group.get(name) if name.strip(".") and "/" not in name else None
            if isinstance(node, zarr.Array):
                dims = _dims(node) or (name,)[: node.ndim]
                if tuple(sizes.get(dim) for dim in dims) == node.shape:
                    found[name] = Coordinate(dims, node.attrs, partial(_values, node))
        return found

    def _with_ome(self, found: Description, layout: Layout, level: dict[str, Any]) -> Description:
        scale, start = np.ones(len(self._axes)), np.zeros(len(self._axes))
        for owner in (level, self._image):
            for step in owner.get("coordinateTransformations", ()):
                if "scale" in step:
                    scale, start = scale * step["scale"], start * step["scale"]
                start = start + step.get("translation", 0)
        units = [axis.get("unit") for axis in self._axes]
        rows, cols = (
            PixelSize.of(scale[a], scale[a], units[a]) for a in layout.axes[1:3] if a is not None
        )
        per_frame, facts = {}, {}
        for axis in layout.frame_axes:
            lengths = [layout.stored_shape[each] for each in layout.frame_axes]
            index = np.indices(lengths)[layout.frame_axes.index(axis)].ravel()
            if (times := in_seconds(start[axis] + scale[axis] * index, units[axis])) is not None:
                per_frame["time"] = times
            elif (step := PixelSize.of(scale[axis], scale[axis], units[axis])) and step.unit == "m":
                facts["slice_spacing_m"] = step.rows
        shown = self._group.attrs.get("ome", self._group.attrs).get("omero", {}).get("channels", ())
        count = layout.shape[3] if len(layout.shape) == 4 else 0
        labels = [each.get("label") for each in shown] if len(shown) == count else [None] * count
        is_sized = rows and cols and rows.unit == cols.unit
        return replace(
            found,
            channels=tuple(str(label or number) for number, label in enumerate(labels)),
            pixel_size=PixelSize(rows.rows, cols.cols, rows.unit)
            if rows and cols and is_sized
            else None,
            per_frame=per_frame,
            facts=facts,
        )


def _dims(array: Any) -> tuple[str, ...]:
    names = zarr_internals.dimension_names(array) or array.attrs.get("_ARRAY_DIMENSIONS") or ()
    return tuple(str(name or "") for name in names)


def _values(array: Any) -> Any:
    return np.asarray(array[...])
