"""The local files behind an array that has not been read yet."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from gpuflow.io.paths import absolute, is_local

ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")
_LONGEST_PATH = 4096


def is_instance(value: object, module: str, name: str) -> bool:
    """Like isinstance, without the import: no object can be of a class that is not loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def files_behind(*given: object) -> list[str]:
    """The files and Zarr stores that these paths, arrays or datasets would read.

    No library says what a lazy array will open, but its graph has to name it. So this looks
    through all that a pickle of it would hold, for paths that exist.
    """
    found = {_existing(path) for path in given if isinstance(path, str | os.PathLike)}
    waiting = list(given)
    seen: dict[int, object] = {}  # Holding each keeps its id from being used again.
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, str) and "/" not in value and "." not in value:
            continue  # Most likely the name of an axis or a task.
        if isinstance(value, str | os.PathLike):
            found.add(_existing(value))
        else:
            waiting += _held_by(value)
    return sorted(filter(None, found))


def _names_used_by(function: FunctionType) -> Iterator[Any]:
    """The constants, defaults and variables that a function refers to itself."""
    codes = [function.__code__]
    for code in codes:  # It grows by the functions within.
        codes += (inner for inner in code.co_consts if isinstance(inner, CodeType))
        yield from (each for each in code.co_consts if isinstance(each, str))
        yield from (function.__globals__[n] for n in code.co_names if n in function.__globals__)
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            yield cell.cell_contents


def _existing(path: "str | os.PathLike[Any]") -> str | None:
    """A plain folder does not count: naming one does not read all that is in it."""
    text = os.fsdecode(path).removeprefix("file://")
    if not text or len(text) > _LONGEST_PATH or not is_local(text):
        return None
    with suppress(OSError, ValueError, RuntimeError):
        for place in map(Path, map(absolute, (text, text.partition("::")[0]))):
            if place.is_file() or any((place / name).is_file() for name in ZARR_METADATA):
                return str(place)
    return None


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, int | float | bytes | slice | type | ModuleType | np.generic | None):
        return ()
    if isinstance(value, np.ndarray):
        names = value.flat if value.dtype.kind in "OU" else ()
        return [getattr(value, "filename", None), value.base, *names]
    if is_instance(value, "h5py", "Dataset"):
        linked = value.virtual_sources() if value.is_virtual else ()
        file = Path(value.file.filename)
        return [file, *(file.parent / source.file_name for source in linked)]
    if is_instance(value, "tifffile", "FileHandle"):
        return [value.path]
    # Attributes may name the files of an earlier job, which this array does not read.
    if is_instance(value, "xarray", "Dataset"):
        return [value.encoding.get("source"), *value.variables.values()]
    if is_instance(value, "xarray", "DataArray"):
        return [value.variable]
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, FunctionType):
        # A function that can be imported belongs to a library, and gets its paths as arguments.
        is_local_one = value.__module__ == "__main__" or "<" in value.__qualname__
        return _names_used_by(value) if is_local_one else ()
    try:
        recipe = value.__reduce_ex__(4)
    except Exception:  # Such as a lock or an open file, each with an error of its own.
        state = getattr(value, "__dict__", {})
        return [getattr(value, "name", None), dict(state) if isinstance(state, Mapping) else None]
    return () if isinstance(recipe, str) else recipe[1:3]
