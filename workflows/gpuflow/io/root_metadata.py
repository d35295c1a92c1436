"""A result's ``zarr.json``: its attributes, and a copy of each array's description.

Zarr's own consolidation takes in whatever lies in the folder. An array of the user's that does
not fit the result's axes would then keep xarray from opening any of it.
"""

import json
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from gpuflow.io.paths import filesystem, is_local


def arrays_in(location: str) -> dict[str, dict[str, Any]]:
    """The description of each Zarr array in the folder, by name."""
    system, root = filesystem(location)
    found = {}
    for entry in system.ls(root, detail=False) if system.exists(root) else ():
        name = entry.rstrip("/").rpartition("/")[2]
        if name not in ("zarr.json", "_progress"):
            with suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
                description = json.loads(system.cat_file(f"{root}/{name}/zarr.json"))
                if description["node_type"] == "array":
                    found[name] = description
    return found


def listed_in(location: str) -> dict[str, dict[str, Any]]:
    """The same as the root has them, also of arrays that have since been lost."""
    system, root = filesystem(location)
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        document = json.loads(system.cat_file(f"{root}/zarr.json"))
        listed = document["consolidated_metadata"]["metadata"]
        return {
            name: listed[name] for name in listed if "/" not in name and "shape" in listed[name]
        }
    return {}


def write_root(location: str, attributes: Mapping[str, Any], own: Collection[str] = ()) -> None:
    """Replace the file in one step. It lists the `own` arrays, and any others that fit them."""
    listed = _fitting(arrays_in(location), own) if own else {}
    document = {
        "attributes": dict(attributes),
        "zarr_format": 3,
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": listed},
        "node_type": "group",
    }
    write_description(location, document)


def write_description(location: str, document: Mapping[str, Any]) -> None:
    """The ``zarr.json`` of a group or an array, whole or not at all."""
    system, root = filesystem(location)
    content = json.dumps(document).encode()  # Indenting would take many times as long.
    if not is_local(location):  # An object store shows an upload only once it is whole.
        system.pipe_file(f"{root}/zarr.json", content)
        return
    draft = f"{root}/zarr.{uuid.uuid4().hex}.partial"
    try:
        system.makedirs(root, exist_ok=True)
        system.pipe_file(draft, content)
        system.mv(draft, f"{root}/zarr.json")
    except BaseException:
        with suppress(OSError):
            system.rm_file(draft)
        raise


def _fitting(arrays: Mapping[str, dict[str, Any]], own: Collection[str]) -> dict[str, Any]:
    listed: dict[str, Any] = {}
    sizes: dict[str, int] = {}
    for name in sorted(arrays, key=lambda name: (name not in own, name)):
        shape, dims = arrays[name]["shape"], arrays[name].get("dimension_names") or ()
        axes = dict(zip(dims, shape, strict=False))
        is_named = len(axes) == len(shape) and None not in axes
        if name in own or (is_named and all(sizes.get(d, n) == n for d, n in axes.items())):
            listed[name] = arrays[name]
            sizes |= axes
    return dict(sorted(listed.items()))
