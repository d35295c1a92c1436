"""Opens a result's arrays, which a job does for every chunk that it reads or writes."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import zarr

from gpuflow.io.paths import is_local, zarr_store_at


def open_own_array(location: str, mode: str = "r") -> "zarr.Array[Any]":
    """A local one is kept for as long as its description stays the same."""
    if is_local(location) and (description := Path(location, "zarr.json")).is_file():
        return _kept(location, mode, description.read_bytes())
    return _open(location, mode)


@lru_cache(256)
def _kept(location: str, mode: str, description: bytes) -> "zarr.Array[Any]":
    return _open(location, mode)


def _open(location: str, mode: str) -> "zarr.Array[Any]":
    store = zarr_store_at(location, read_only=mode == "r")
    return zarr.open_array(store, mode=mode, zarr_format=3)
