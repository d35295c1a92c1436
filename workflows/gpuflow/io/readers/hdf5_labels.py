"""A dataset's axes and coordinates, as HDF5, netCDF-4, NeXus, EMD and Velox give them."""

import json
import posixpath
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.description import Description, PixelSize
from gpuflow.io.readers.hdf5_choice import Choice
from gpuflow.io.readers.hdf5_links import Node, h5py
from gpuflow.io.readers.labels import Coordinate, coordinate_names, labelled
from gpuflow.io.readers.layout import Layout

_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_DECTRIS_DATA = re.compile(r"_data_\d{6}\.h5::/entry/data/data$")
_VELOX_IMAGE = re.compile(r"/Data/Image/[^/]+/Data")
_MAX_VELOX_METADATA_BYTES = 1 << 24


class Labels:
    """Those of the chosen array.

    Attributes
    ----------
    names
        Of its axes, and empty where unknown.
    """

    def __init__(self, choice: Choice) -> None:
        self._array, self._shape = choice.datasets[0], choice.shape
        self._groups = [home.group for home in choice.homes] + [self._array.parent]
        #: By name, the axes of each coordinate and the dataset that holds it.
        self._coordinates: dict[str, tuple[tuple[int, ...], Node]] = {}
        self._emd_axes: set[str] = set()
        self.names = _dims(self._array)
        for axis, scale in enumerate(_scales(self._array)):
            if scale and not str(scale.attrs.get("NAME")).startswith(_BARE_DIMENSION):
                self._coordinates[posixpath.basename(scale.path)] = (axis,), scale
        for group in self._groups:
            self._add_nexus(group)
        self._add_emd(self._array.parent)
        self._is_velox = len(self._shape) == 3 and _is_velox_image(self._array)
        if self._is_velox:
            self.names = ["row", "col", "frame"]
        # Only a Dectris master file names the axes, but its data files can be given alone.
        if (
            len(self._shape) == 4
            and not any(self.names)
            and _DECTRIS_DATA.search(self._array.location)
        ):
            self.names[1] = "channel"
        self._add_cf()

    def description(self, location: str, layout: Layout) -> Description:
        """All that they say of `layout`, which may be shorter than the array."""
        coordinates = {}
        for name, (axes, node) in self._coordinates.items():
            attrs = node.attrs
            if name in self._emd_axes:  # They write nanometres as [n_m].
                attrs["units"] = re.sub(r"[][_]", "", str(attrs.get("units", "")))
            lengths = [layout.stored_shape[axis] for axis in axes]
            whole = tuple(self._shape[axis] for axis in axes)
            if node.shape == whole:
                read = partial(_values, node, lengths)
            elif node.shape is None or node.handle.dtype.kind not in "iuf" or len(axes) != 1:
                continue
            elif name in self._emd_axes and node.shape == (2,):
                read = partial(_continued, node, lengths[0])
            elif node.handle.maxshape == (None,) and node.handle.is_scale and node.shape > whole:
                # A netCDF variable may lag behind its unlimited dimension.
                read = partial(_values, node, lengths)
            elif node.shape == (whole[0] + 1,):
                read = partial(_centres, node, lengths[0])
            else:
                continue
            coordinates[name] = Coordinate(tuple(self.names[axis] for axis in axes), attrs, read)
        found = labelled(location, layout, self._array.attrs, coordinates)
        return _with_velox(found, self._array.parent, layout) if self._is_velox else found

    def _add(self, name: str, axis: int, node: Node | None) -> None:
        self.names[axis] = self.names[axis] or name
        if node:
            self._coordinates.setdefault(name, ((axis,), node))

    def _add_nexus(self, group: Node) -> None:
        attrs, rank = group.attrs, len(self._shape)
        signal = group.get(str(attrs.get("signal", "data")))
        # The group's axes are those of its signal, and of no other field.
        is_like_signal = signal is None or signal.shape in (self._shape, self._array.shape)
        attrs = attrs if is_like_signal else {}
        listed = attrs.get("axes", self._array.attrs.get("axes", []))
        if isinstance(listed, str):
            listed = re.split(r"[:,\s]+", re.sub(r"""[]['"]""", "", listed).strip())
        names = [n for n in listed if isinstance(n, str)] if isinstance(listed, list) else []
        indexed = [key.removesuffix("_indices") for key in attrs if key.endswith("_indices")]
        for name in dict.fromkeys([*names, *indexed]):
            node = group.get(name) if name.strip(".") else None
            axis = attrs.get(f"{name}_indices")
            if len(names) == rank and name in names:
                axis = names.index(name)
            elif axis is None and node and node.shape and len(node.shape) == 1:
                axis = self._shape.index(node.shape[0]) if node.shape[0] in self._shape else None
            if name.strip(".") and isinstance(axis, int) and 0 <= axis < rank:
                self._add(name, axis, node)

    def _add_emd(self, group: Node) -> None:
        first = 0 if group.get("dim0") else 1  # EMD 1.0 counts from 0.
        dims = [group.get(f"dim{first + axis}") for axis in range(len(self._shape))]
        if all(dims):
            for axis, node in enumerate(filter(None, dims)):
                name = str(node.attrs.get("name", "")).strip()
                name = name if name and name not in self.names else f"dim{first + axis}"
                self._add(name, axis, node)
                self._emd_axes.add(name)

    def _add_cf(self) -> None:
        for group in self._groups:
            for name in coordinate_names(self.names, self._array.attrs, group.attrs):
                node = group.get(name) if name.strip(".") else None
                if not node or node.shape is None:
                    continue
                if str(node.attrs.get("NAME")).startswith(_BARE_DIMENSION):
                    continue
                dims = [dim or name for dim in _dims(node)]
                if set(dims) <= set(self.names):
                    self._coordinates.setdefault(name, (tuple(map(self.names.index, dims)), node))


def _scales(array: Node) -> list[Node | None]:
    """The first dimension scale of each axis."""
    found: list[Node | None] = [None] * array.handle.ndim
    # Read as an attribute: HDF5's own functions crash on references that a copy has broken.
    with suppress(KeyError, OSError, TypeError, ValueError, IndexError):
        for axis, references in enumerate(array.handle.attrs["DIMENSION_LIST"]):
            if len(references) and (path := array.handle.file[references[0]].name):
                found[axis] = array._replace(path=path)
    return found


def _dims(array: Node) -> list[str]:
    labels = np.ravel(array.attrs.get("DIMENSION_LABELS", [])).tolist()
    scales = _scales(array)
    return [
        str(label) or (posixpath.basename(scale.path) if scale else "")
        for label, scale in zip([*labels, *[""] * len(scales)], scales, strict=False)
    ]


def _values(node: Node, lengths: list[int]) -> NDArray[Any]:
    handle = node.handle
    if h5py().check_string_dtype(handle.dtype):
        handle = handle.asstr("utf-8", "replace")
    return np.asarray(handle[tuple(map(slice, lengths))])


def _continued(node: Node, length: int) -> NDArray[Any]:
    """EMD may give only the first two values of an even axis."""
    first, second = node.handle[...].astype(np.float64)
    return np.asarray(first + (second - first) * np.arange(length))


def _centres(node: Node, length: int) -> NDArray[Any]:
    """NeXus may give the edges of the bins."""
    edges = node.handle[: length + 1].astype(np.float64)
    return np.asarray((edges[:-1] + edges[1:]) / 2)


def _is_velox_image(array: Node) -> bool:
    return bool(_VELOX_IMAGE.fullmatch(array.path)) and "Velox" in str(array.value("/Version"))


def _with_velox(found: Description, image: Node, layout: Layout) -> Description:
    """Each column of ``Metadata`` is a frame's JSON text, in which numbers are text too."""
    node, said = image.get("Metadata"), {}
    if node and node.shape and len(node.shape) == 2 and node.shape[1]:
        with suppress(ValueError):
            text = node.handle[:_MAX_VELOX_METADATA_BYTES, 0].tobytes()
            said = json.loads(text.partition(b"\0")[0])
    absent = KeyError, TypeError, ValueError
    with suppress(*absent):
        result = said["BinaryResult"]
        rows, cols = (float(result["PixelSize"][side]) for side in ("height", "width"))
        found = replace(found, pixel_size=PixelSize.of(rows, cols, str(result["PixelUnitX"])))
    with suppress(*absent):
        detector = said["Detectors"][f"Detector-{said['BinaryResult']['DetectorIndex']}"]
        found = replace(found, exposure=float(detector["ExposureTime"]))
    with suppress(*absent):
        if (period := float(said["Scan"]["FrameTime"])) > 0:
            found = replace(found, per_frame={"time": period * np.arange(layout.shape[0])})
    return found
