"""Chooses the reader for a source."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import zarr
from numpy.typing import DTypeLike, NDArray

from gpuflow.errors import InputError
from gpuflow.io.paths import PathLike, absolute, filesystem
from gpuflow.io.readers import zarr_store
from gpuflow.io.readers.binary import open_binary
from gpuflow.io.readers.memory import ArraySource, open_array
from gpuflow.io.readers.npy import open_npy
from gpuflow.io.readers.npz import open_npz
from gpuflow.io.source import Source

if TYPE_CHECKING:
    import dask.array
    import xarray

SourceLike: TypeAlias = Union[
    Source,
    PathLike,
    Sequence[PathLike],
    NDArray[Any],
    "dask.array.Array",
    "xarray.DataArray",
    "xarray.Dataset",
    "zarr.Array[Any]",
    zarr.Group,
]


def open_frames(
    source: SourceLike,
    *,
    frame_shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    offset: int = 0,
) -> Source:
    """Open a stack of frames without reading its pixels."""
    if isinstance(source, Source):
        return source
    if isinstance(source, zarr.Array | zarr.Group):
        if location := zarr_store.location_of(source):
            return zarr_store.open_zarr(location)
        if isinstance(source, zarr.Group):
            return ArraySource(source[zarr_store.choose_array("The group", source)[0]])
    if not isinstance(source, str | os.PathLike):
        return open_array(source)
    text, _, name = os.fspath(source).partition("::")
    location = absolute(text)
    system, path = filesystem(location)
    if zarr_store.is_zarr(location):
        return zarr_store.open_zarr(location, name or None)
    if not system.exists(path):
        raise InputError(f"{location} was not found; check the path.")
    if location.endswith(".npy"):
        return open_npy(location)
    if location.endswith(".npz"):
        return open_npz(location, name or None)
    return open_binary(location, frame_shape, dtype, offset)
