"""Arrays out of glTF's buffers. Every length is checked against the bytes that are there."""

import base64
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np

from gpuflow.errors import InputError, StorageError
from gpuflow.io.paths import filesystem
from gpukernels.device.arrays import HostArray

MAX_BYTES = 1 << 30
# An accessor with no buffer is all zeros, so no file bounds its length.
_MAX_UNBACKED = 1 << 20
_COMPONENTS = {5120: "<i1", 5121: "<u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}


class GltfError(ValueError):
    """The document breaks the format. The message is a clause that names the place."""


def item(name: str, items: Sequence[Any] | None, index: Any) -> Any:
    """One entry of one of the document's lists."""
    if not (isinstance(index, Integral) and 0 <= int(index) < len(items or ())):
        raise GltfError(f"{name}[{index}] does not exist")
    return (items or ())[int(index)]


def read_accessor(document: Any, index: int, buffer: Callable[[int], bytes]) -> HostArray:
    """The (count, width) values of an accessor. Normalised integers become floats."""
    accessor, name = item("accessors", document.accessors, index), f"accessors[{index}]"
    if accessor.type not in _WIDTHS:
        raise GltfError(f"{name} has the type {accessor.type!r}")
    shape = _length(name, accessor.count), _WIDTHS[accessor.type]
    dtype = _dtype(name, accessor.componentType)
    if accessor.bufferView is not None:
        values = _elements(document, name, accessor, shape, dtype, buffer)
    elif shape[0] > _MAX_UNBACKED:
        raise GltfError(f"{name} claims {shape[0]} elements and has no data")
    else:
        values = np.zeros(shape, dtype)
    if (sparse := accessor.sparse) is not None:
        name += ".sparse"
        count, kind = _length(name, sparse.count), _dtype(name, sparse.indices.componentType)
        rows = _elements(document, name, sparse.indices, (count, 1), kind, buffer).ravel()
        if kind.kind != "u" or (rows >= len(values)).any():
            raise GltfError(f"{name} has an index out of range")
        values[rows] = _elements(document, name, sparse.values, (count, shape[1]), dtype, buffer)
    if accessor.normalized and dtype.kind != "f":
        return np.maximum(values / np.iinfo(dtype).max, -1.0)
    return values


def read_buffer(location: str, document: Any, index: int, embedded: bytes | None) -> bytes:
    """A buffer: the GLB's own, a data URI, or a file in or below the document's folder."""
    uri = item("buffers", document.buffers, index).uri
    if uri is None:
        if index or embedded is None:
            raise GltfError(f"buffers[{index}] has no data")
        return embedded
    if uri.startswith("data:"):
        return base64.b64decode(uri.partition(",")[2])
    path = unquote(uri).replace("\\", "/")
    if urlsplit(path).scheme or path.startswith("/") or ".." in path.split("/") or "::" in path:
        raise InputError(
            f"{location} takes buffers[{index}] from outside its folder ({uri[:80]}); "
            "export it as one .glb file."
        )
    return read_bytes(f"{location.rpartition('/')[0]}/{path}")


def read_bytes(location: str) -> bytes:
    """All of a file that is small enough to be a rig."""
    system, path = filesystem(location)
    try:
        if (size := system.size(path)) > MAX_BYTES:
            raise InputError(f"{location} has {size:,} bytes, too many for a rig; simplify it.")
        return bytes(system.cat_file(path, start=0, end=size))
    except StorageError:
        raise
    except OSError as error:
        reason = error.strerror or type(error).__name__
        raise InputError(f"Cannot read {location} ({reason}); check the path.") from error


def _elements(
    document: Any,
    name: str,
    owner: Any,
    shape: tuple[int, int],
    dtype: np.dtype[Any],
    buffer: Callable[[int], bytes],
) -> HostArray:
    view = item("bufferViews", document.bufferViews, owner.bufferView)
    view_name, data = f"bufferViews[{owner.bufferView}]", buffer(view.buffer)
    start, size = _length(view_name, view.byteOffset or 0), _length(view_name, view.byteLength)
    if start + size > len(data):
        raise GltfError(f"{view_name} ends at byte {start + size} of a buffer of {len(data)}")
    element = shape[1] * dtype.itemsize
    offset, stride = _length(name, owner.byteOffset or 0), _length(name, view.byteStride or element)
    if stride < element:
        raise GltfError(f"{view_name} has a stride of {stride} for elements of {element} bytes")
    if not shape[0]:
        return np.zeros(shape, dtype)
    if (end := offset + (shape[0] - 1) * stride + element) > size:
        raise GltfError(f"{name} claims {end} bytes of {view_name}, which has {size}")
    return np.ndarray(
        shape, dtype, data, start + offset, (min(stride, size), dtype.itemsize)
    ).copy()


def _length(name: str, value: Any) -> int:
    if not isinstance(value, int) or value < 0:
        raise GltfError(f"{name} has the length or offset {value!r}")
    return value


def _dtype(name: str, component: Any) -> np.dtype[Any]:
    if component not in _COMPONENTS:
        raise GltfError(f"{name} has the component type {component!r}")
    return np.dtype(_COMPONENTS[component])
