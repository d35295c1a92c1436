"""Remove a result, or put its successor in its place, and lose nothing of the user's.

The folder itself stays, so that its owner, group and permissions do. So do arrays that the user
has added. Every step can be interrupted and repeated.
"""

import os
import shutil
import stat
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from itertools import count
from pathlib import Path
from typing import Any

from gpuflow.errors import InputError, ResultConflictError
from gpuflow.io.paths import filesystem, is_local
from gpuflow.io.result import CREATOR, FORMAT_VERSION, ResultStore
from gpuflow.io.root_metadata import arrays_in, write_root

#: The attribute that marks a successor while it is built beside a result.
REPLACES = "replaces"
_LITTER = ("*.partial", ".DS_Store", "._*", ".nfs*")


def place_for_successor(
    out: ResultStore, is_this_work: Callable[[Mapping[str, Any]], bool]
) -> ResultStore:
    """``OUT.replacement``, or the next such name if gpuflow did not make that for the purpose."""
    for number in count(1):
        store = ResultStore(f"{out.location}.replacement{f'-{number}' if number > 1 else ''}")
        system, path = filesystem(store.location)
        found = store.attributes() or {}
        # Version 0.1 left no mark, so its successors are known only by what they were to hold.
        is_unmarked = found.get("complete") is False and "arrays" not in found
        if REPLACES in found or not system.exists(path) or (is_unmarked and is_this_work(found)):
            return store
    raise AssertionError


def ours_or_nothing(store: ResultStore) -> dict[str, Any] | None:
    """The attributes of a result, or None for an empty place. Anything else is refused."""
    attributes = store.attributes()
    system, path = filesystem(store.location)
    is_taken = attributes is None and system.exists(path)
    if is_taken and (system.isfile(path) or _names_in(store.location, "zarr.*.partial")):
        raise ResultConflictError(
            f"{store.location} exists and is not a gpuflow result, so it is never replaced; "
            "choose another output, or remove it yourself."
        )
    return attributes


def require_replaceable(store: ResultStore) -> None:
    """Users keep notes, pictures and further results inside a result."""
    own, arrays = store.own_arrays(), arrays_in(store.location)
    strays = _names_in(store.location, "zarr.json", "_progress", *_LITTER) - {*own, *arrays}
    for name in own:
        within = _names_in(f"{store.location}/{name}", "zarr.json", "c", *_LITTER)
        strays |= {f"{name}/{stray}" for stray in within}
    if strays:
        raise ResultConflictError(
            f"{store.location} holds {min(strays)}, which is no part of the result and would be "
            "lost; move it, or choose another output."
        )
    path = store.location
    if is_local(path) and Path(path).exists() and not os.access(path, os.W_OK):
        raise InputError(f"Cannot write in {path}; allow that, or choose another output.")


def make_alike(folder: ResultStore, model: ResultStore) -> None:
    """Create `folder`, open to nobody whom `model` keeps out."""
    if not is_local(folder.location):
        return
    path, found = Path(folder.location), Path(model.location).stat()
    path.mkdir(mode=stat.S_IRWXU, exist_ok=True)
    with suppress(OSError):  # It stays private if we are not in the group.
        if path.stat().st_gid != found.st_gid:
            os.chown(path, -1, found.st_gid)
        shutil.copystat(model.location, path)  # with its access lists


def clear(store: ResultStore) -> None:
    """Delete a result's arrays and progress. What is left is known as ours, and trusted by none."""
    if store.attributes():
        own = store.own_arrays()
        _disown(store, own)
        _delete(store, [*own, "_progress"])


def discard(successor: ResultStore) -> None:
    """Delete a successor, with its folder."""
    clear(successor)
    system, path = filesystem(successor.location)
    _delete(successor, _names_in(successor.location) - _names_in(successor.location, *_LITTER))
    _delete(successor, ["zarr.json"])
    if is_local(successor.location):
        with suppress(OSError):  # Something of the user's is in it.
            system.rmdir(path)


def succeed(out: ResultStore, successor: ResultStore) -> None:
    """Move a complete successor into `out`, which is unfinished until all of it is there."""
    attributes, old, new = successor.require_attributes(), out.own_arrays(), successor.own_arrays()
    attributes.pop(REPLACES, None)
    if out.attributes() != attributes:
        ours_or_nothing(out)
        require_replaceable(out)
        out.require_free(new)
        _disown(out, [*old, *new])
        _delete(out, {*old, "_progress"} - set(new))
        (system, source), (_, target) = filesystem(successor.location), filesystem(out.location)
        for name in sorted(_names_in(successor.location).intersection(new)):
            _delete(out, [name])
            if is_local(out.location):
                _share_like(Path(source, name), Path(target))
                shutil.move(f"{source}/{name}", f"{target}/{name}")
            else:  # An object store can only copy.
                keys = system.find(f"{source}/{name}")
                system.copy(keys, [target + key.removeprefix(source) for key in keys])
        write_root(out.location, attributes, new)
    discard(successor)


def remove_progress(store: ResultStore) -> None:
    """Delete the checkpoints and the stages in between."""
    _delete(store, ["_progress"])


def _share_like(array: Path, folder: Path) -> None:
    """A group that could read or write the old arrays, as it can the folder, keeps that."""
    wanted, found = folder.stat(), array.stat()
    rights = wanted.st_mode & stat.S_IRWXG
    if rights and (rights & ~found.st_mode or wanted.st_gid != found.st_gid):
        with suppress(OSError):
            for path in (array, *array.rglob("*")):
                os.chown(path, -1, wanted.st_gid)
                path.chmod(path.stat().st_mode | rights & ~(stat.S_IXGRP if path.is_file() else 0))


def _disown(store: ResultStore, arrays: Iterable[str]) -> None:
    kept = {k: v for k, v in (store.attributes() or {}).items() if k == REPLACES}
    ours = {"creator": CREATOR, "format_version": FORMAT_VERSION, "complete": False}
    write_root(store.location, {**ours, **kept, "arrays": sorted(set(arrays))})


def _delete(store: ResultStore, names: Iterable[str]) -> None:
    system, path = filesystem(store.location)
    for name in names:
        # The list of arrays comes from a file, and must not lead out of the folder.
        if name.strip(".") and "/" not in name and system.exists(f"{path}/{name}"):
            system.rm(f"{path}/{name}", recursive=True)


def _names_in(folder: str, *but: str) -> set[str]:
    system, path = filesystem(folder)
    entries = system.ls(path, detail=False) if system.exists(path) else ()
    names = (entry.rpartition("/")[2] for entry in entries)
    return {name for name in names if name and not any(fnmatch(name, each) for each in but)}
