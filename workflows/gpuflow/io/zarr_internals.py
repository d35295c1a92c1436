"""Every use of what Zarr does not document, each with its reason.

Written for zarr 3.1.6 to 3.4.2. Before raising that bound in pyproject.toml, run
tests/gpuflow/io, which holds each of these against the real library.
"""

import json
from collections.abc import Sequence
from typing import Any

import zarr
from zarr.buffer.cpu import buffer_prototype
from zarr.core.sync import collect_aiterator


def chunk_key(array: "zarr.Array[Any]", place: tuple[int, ...]) -> str:
    """The file of a chunk or shard, within its array. Zarr never says which one it read."""
    return array.metadata.encode_chunk_key(place)


def metadata_document(array: "zarr.Array[Any]") -> dict[str, Any]:
    """The array's ``zarr.json`` or ``.zarray`` as Zarr would write it, without attributes.

    Fingerprints hold it, and ``metadata.to_dict`` is not JSON data.
    """
    documents = array.metadata.to_buffer_dict(buffer_prototype)
    name = "zarr.json" if "zarr.json" in documents else ".zarray"
    document: dict[str, Any] = json.loads(documents[name].to_bytes())
    document.pop("attributes", None)
    return document


def dimension_names(array: "zarr.Array[Any]") -> Sequence[str | None] | None:
    """The names of the axes. Only the metadata has them, and only in version 3."""
    return getattr(array.metadata, "dimension_names", None)


def names_in(group: zarr.Group) -> Sequence[str]:
    """All that is in a group's folder. `Group.members` warns of each stray file, as .DS_Store."""
    return collect_aiterator(group.store.list_dir(group.path))
