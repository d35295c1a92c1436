"""A digest of a user's function that changes when what it computes may have."""

import hashlib
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from dask.tokenize import TokenizationError, tokenize

from gpuflow.errors import InputError

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def code_digest(value: object) -> str:
    """Covers the user's own code and the values it refers to. Libraries count by name only.

    Pickles would not do: they hold only the name of a function that can be imported, and for
    others the file and line, which differ each time a notebook's cell is run.
    """
    digest = hashlib.sha256()
    for text in _describe(value, []):
        digest.update(f"{text}\0".encode())
    return digest.hexdigest()[:32]


def _describe(value: Any, seen: list[object]) -> Iterator[str]:
    value = getattr(value, "py_func", value) if callable(value) else value  # Numba's wrapper
    if any(value is other for other in seen):
        return
    if isinstance(value, ModuleType):
        yield value.__name__
    elif isinstance(value, np.ndarray) and value.dtype.kind != "O":
        content = hashlib.sha256(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        yield f"{value.dtype}{value.shape}{content.hexdigest()}"
    elif (parts := _parts(value)) is not None:
        yield f"{type(value).__name__} of {len(parts)}"
        for part in parts:
            yield from _describe(part, [*seen, value])
    else:
        try:
            yield tokenize(value, ensure_deterministic=True)
        except TokenizationError:
            raise InputError(
                f"The function uses a {type(value).__name__}, which cannot be checked for changes "
                "or sent to workers; create it inside the function."
            ) from None


def _parts(value: Any) -> list[Any] | None:
    """What `value` is made of, or None if Dask's token of it will do."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, FunctionType) and _is_users(value.__module__):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *_referred_to(value)]
    if isinstance(value, type):
        methods = [m for m in vars(value).values() if isinstance(m, FunctionType)]
        return [value.__name__, *methods] if _is_users(value.__module__) else None
    if _is_users(type(value).__module__) and hasattr(value, "__dict__"):
        return [type(value), vars(value)]
    return None


def _referred_to(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            yield cell.cell_contents
    names = sorted(set(_names(function.__code__)))
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        yield value
        if isinstance(value, ModuleType) and _is_users(value.__name__):
            yield from (vars(value)[name] for name in names if name in vars(value))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _is_users(module: str | None) -> bool:
    if module == "__main__" or module not in sys.modules:
        return True
    file = getattr(sys.modules[module], "__file__", None)
    is_ours = module.partition(".")[0] in ("gpuflow", "gpukernels")
    return file is not None and not is_ours and not file.startswith(_LIBRARY_FOLDERS)
