"""Lays out and opens a result's arrays, which a job does hundreds of times.

Zarr's own calls take several turns of its event loop each.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore, MemoryStore, StorePath

from gpuflow.io.chunk_files import codecs
from gpuflow.io.paths import filesystem, is_local, zarr_store_at
from gpuflow.io.root_metadata import write_description
from gpuflow.io.zarr_internals import metadata_document


def create_own_array(
    location: str,
    sides: Sequence[tuple[str, int, int]],
    dtype: np.dtype[Any],
    attributes: Mapping[str, Any],
    *,
    shuffled: bool,
) -> None:
    """Replace whatever is there. `sides` has the name, length and chunk length of each axis."""
    system, path = filesystem(location)
    if system.exists(path):
        system.rm(path, recursive=True)
    chunks = [max(1, int(chunk)) for _, _, chunk in sides]
    own = {
        "shape": [int(length) for _, length, _ in sides],
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "attributes": attributes,
    }
    if sides:
        own["dimension_names"] = [name for name, _, _ in sides]
    write_description(location, _description_for(dtype, shuffled) | own)


@cache
def _description_for(dtype: np.dtype[Any], shuffled: bool) -> dict[str, Any]:
    compressors = codecs(shuffled=shuffled)
    return metadata_document(
        zarr.create_array({}, shape=(1,), dtype=dtype, compressors=compressors, zarr_format=3)
    )


def open_own_array(location: str, mode: str = "r") -> "zarr.Array[Any]":
    """A local one is kept for as long as its description stays the same."""
    if is_local(location) and (description := Path(location, "zarr.json")).is_file():
        return _kept(location, mode, description.read_bytes())
    return _open(location, mode)


@lru_cache(256)
def _kept(location: str, mode: str, description: bytes) -> "zarr.Array[Any]":
    """Zarr is left to say what is wrong with a description."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        store = StorePath(LocalStore(location, read_only=mode == "r"))
        return zarr.Array(zarr.AsyncArray(_parsed(description), store))
    return _open(location, mode)


@lru_cache(256)
def _parsed(description: bytes) -> Any:
    return zarr.Array.from_dict(StorePath(MemoryStore()), json.loads(description)).metadata


def _open(location: str, mode: str) -> "zarr.Array[Any]":
    store = zarr_store_at(location, read_only=mode == "r")
    return zarr.open_array(store, mode=mode, zarr_format=3)
